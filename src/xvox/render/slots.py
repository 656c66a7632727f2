"""Which brick occupies which slot of the atlas."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable


class Slots:
    """When the atlas is full, the least recently used brick goes."""

    def __init__(self, capacity: int) -> None:
        self._free = list(reversed(range(capacity)))
        self._taken: OrderedDict[Hashable, int] = OrderedDict()
        self.evictions = 0

    def get(self, brick: Hashable) -> int | None:
        return self._taken.get(brick)

    def touch(self, bricks: Iterable[Hashable]) -> None:
        for brick in bricks:
            if brick in self._taken:
                self._taken.move_to_end(brick)

    def reserve(self, bricks: Iterable[Hashable]) -> None:
        """Give these a slot each while some are free. They are the first to lose it again."""
        for brick in bricks:
            if self._free and brick not in self._taken:
                self._taken[brick] = self._free.pop()
                self._taken.move_to_end(brick, last=False)

    def take(self, brick: Hashable) -> int:
        """A slot for a brick that has none."""
        if not self._free:
            self._free.append(self._taken.popitem(last=False)[1])
            self.evictions += 1
        self._taken[brick] = self._free.pop()
        return self._taken[brick]
