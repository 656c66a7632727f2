"""Which brick occupies which slot of the atlas."""

from collections import OrderedDict
from collections.abc import Iterable

from xvox.bricks.layout import BrickKey


class Slots:
    """When the atlas is full, the least recently used brick goes, but never the pinned one."""

    def __init__(self, capacity: int, pinned: BrickKey) -> None:
        self._free = list(reversed(range(capacity)))
        self._taken: OrderedDict[BrickKey, int] = OrderedDict()
        self._pinned = pinned
        self.evictions = 0

    def __contains__(self, key: BrickKey) -> bool:
        return key in self._taken

    def __getitem__(self, key: BrickKey) -> int:
        return self._taken[key]

    def __len__(self) -> int:
        return len(self._taken)

    def touch(self, keys: Iterable[BrickKey]) -> None:
        for key in keys:
            if key in self._taken:
                self._taken.move_to_end(key)

    def take(self, key: BrickKey) -> int:
        """The slot that ``key`` has, or else a new one for it."""
        if key not in self._taken:
            if not self._free:
                oldest = next(other for other in self._taken if other != self._pinned)
                self._free.append(self._taken.pop(oldest))
                self.evictions += 1
            self._taken[key] = self._free.pop()
        self._taken.move_to_end(key)
        return self._taken[key]
