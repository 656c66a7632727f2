"""Which brick occupies which slot of the atlas.
Two 3-D textures cut into slots: the bricks' texels, and the maps of their cells.
"""

import contextlib
import itertools
import math
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray

from xvox.multiscale.chunks import PADDED
from xvox.render.device import NORM16, DroppedWorkError, Fence
from xvox.render.encode import CELLS

SLOT_BYTES = 2 * PADDED**3 + 2 * CELLS**3

_STAGED_ROWS = 64 * PADDED**2  # that one submission uploads: those of 64 bricks
_MODEST_SIDE = 4096  # texels


class SlotAllocator:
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


def choose_slot_counts(wanted: int, budget: int, longest_side: int) -> tuple[int, int, int]:
    """Slots along x, y and z: the fewest that hold ``wanted``, or the most within ``budget``."""
    allowed, longest = budget // SLOT_BYTES, longest_side // PADDED
    if longest_side > _MODEST_SIDE:
        # The closest fit would often be a rod, whose short sides drivers pad, and whose long one
        # they filter less precisely. So no side may be much over twice that of a cube.
        longest = min(longest, max(8, 2 * math.ceil(math.cbrt(min(wanted, allowed)))))
    options = [
        (x, y, z)
        for x, y in itertools.combinations_with_replacement(range(1, longest + 1), 2)
        if (z := min(math.ceil(wanted / (x * y)), allowed // (x * y), longest))
    ]
    return max(options, key=lambda one: (min(math.prod(one), wanted), -math.prod(one), -max(one)))


class Atlas:
    def __init__(self, device: Any, wanted: int, budget: int) -> None:
        self.device, self._receipt, self._staged_rows = device, Fence(device), 0
        self.writes = 0
        self._mark = device.create_buffer(size=4, usage="COPY_SRC|COPY_DST")
        self.norm16 = NORM16 in device.features
        self.counts = choose_slot_counts(wanted, budget, device.limits["max-texture-dimension-3d"])
        self.capacity = math.prod(self.counts)
        self.texels = self._texture(PADDED, "r16unorm" if self.norm16 else "r16float")
        try:
            self.cells = self._texture(CELLS, "rg8uint")
        except BaseException:
            self.texels.destroy()
            raise

    def _texture(self, edge: int, format: str) -> Any:
        try:
            return self.device.create_texture(
                size=tuple(edge * count for count in self.counts),
                dimension="3d",
                format=format,
                usage=wgpu.TextureUsage.TEXTURE_BINDING | wgpu.TextureUsage.COPY_DST,
            )
        except wgpu.GPUError as error:
            # Drivers refuse a large texture in many words. A loss still shows in the text.
            raise wgpu.GPUOutOfMemoryError(str(error)) from error

    def place(self, slot: int) -> tuple[int, int, int]:
        """A slot's position (x, y, z), counted in slots."""
        across, down, _ = self.counts
        return slot % across, slot // across % down, slot // (across * down)

    def write(self, texture: Any, slot: int, cube: NDArray[Any]) -> None:
        edge = len(cube)
        if self._staged_rows >= _STAGED_ROWS:
            self.flush()
        self._staged_rows += edge**2
        self.writes += 1
        self.device.queue.write_texture(
            {"texture": texture, "origin": tuple(edge * n for n in self.place(slot))},
            np.ascontiguousarray(cube),
            {"bytes_per_row": cube[0, 0].nbytes, "rows_per_image": edge},
            (edge, edge, edge),
        )

    def flush(self) -> None:
        """Wait for the writes so far, each of which holds a staging copy until it has run."""
        if self._staged_rows:
            # wgpu puts all waiting writes into one command buffer, so this one vouches for them.
            number = self._receipt.next_number()
            self.device.queue.write_buffer(self._mark, 0, number.to_bytes(4, "little"))
            if self._receipt.submit(self.device.create_command_encoder(), self._mark) != number:
                raise DroppedWorkError("The graphics driver dropped an upload.")
            self._staged_rows = 0

    def close(self) -> None:
        # Waiting writes would keep the memory. They may fail, since a fault also leads here.
        with contextlib.suppress(wgpu.GPUError, RuntimeError):
            self.flush()
        self.texels.destroy()
        self.cells.destroy()
