"""The GPU atlas: 3-D textures that are cut into slots, each of which stores one brick."""

import contextlib
import itertools
import math
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray

from xvox.multiscale.chunks import PADDED
from xvox.render.device import NORM16, DroppedWorkError, Fence
from xvox.render.encode import CELLS

SLOT_BYTES = 2 * PADDED**3 + 2 * CELLS**3

_MAX_STAGED_ROWS = 8 * PADDED**2  # one submission uploads the texel rows of at most 8 bricks
# The stages of the textures' growth differ by this factor, so a move adds little to the peak.
_GROWTH = 8
_ROW_BYTES = 256  # a brick's row in a buffer, where rows must be multiples of this
_MAX_UNBALANCED_SIDE = 4096  # texels; if a device allows more, the atlas is kept close to a cube

_Columns = dict[tuple[int, int], dict[int, int]]  # for each x and y, the z of each slot there


class SlotAllocator:
    """Assigns slots to bricks. When none is free, it evicts the least recently used brick."""

    def __init__(self, capacity: int) -> None:
        self._free = list(reversed(range(capacity)))
        self._taken: OrderedDict[Hashable, int] = OrderedDict()
        self.evictions = 0

    def __len__(self) -> int:
        """Return the number of slots that are taken. They are always the lowest ones."""
        return len(self._taken)

    def extend(self, capacity: int) -> None:
        self._free[:0] = reversed(range(len(self._free) + len(self._taken), capacity))

    def get(self, brick: Hashable) -> int | None:
        return self._taken.get(brick)

    def touch(self, bricks: Iterable[Hashable]) -> None:
        for brick in bricks:
            if brick in self._taken:
                self._taken.move_to_end(brick)

    def reserve(self, bricks: Iterable[Hashable]) -> None:
        """Give each brick a free slot, if any is left. These bricks are the first to be evicted."""
        for brick in bricks:
            if self._free and brick not in self._taken:
                self._taken[brick] = self._free.pop()
                self._taken.move_to_end(brick, last=False)

    def take(self, brick: Hashable) -> int:
        """Assign a slot to a brick that has none, and return it."""
        if not self._free:
            self._free.append(self._taken.popitem(last=False)[1])
            self.evictions += 1
        self._taken[brick] = self._free.pop()
        return self._taken[brick]


def choose_slot_counts(wanted: int, budget: int, longest_side: int) -> tuple[int, int, int]:
    """Return the slots along x, y and z: just enough for ``wanted``, as far as ``budget`` goes."""
    allowed = budget // SLOT_BYTES
    longest = longest_side // PADDED
    if longest_side > _MAX_UNBALANCED_SIDE:
        # The closest fit is often a long, thin texture. Drivers pad its short sides and filter its
        # long side less precisely, so limit each side to about twice that of a cube.
        longest = min(longest, max(8, 2 * math.ceil(math.cbrt(min(wanted, allowed)))))
    options = [
        (x, y, z)
        for x, y in itertools.combinations_with_replacement(range(1, longest + 1), 2)
        if (z := min(math.ceil(wanted / (x * y)), allowed // (x * y), longest))
    ]
    best = max(options, key=lambda xyz: (min(math.prod(xyz), wanted), -math.prod(xyz), -max(xyz)))
    # Drivers pad each row, which wastes least if the rows are long.
    across, down, deep = sorted(best, reverse=True)
    return across, down, deep


class Atlas:
    """Two textures with the same slots: ``texels`` has the voxels, and ``cells`` the cell maps.

    There are ``capacity`` slots, but the textures start with the first few. A new texture is
    cleared as a whole, which would hold up the first picture.
    """

    def __init__(self, device: wgpu.GPUDevice, wanted: int, budget: int) -> None:
        self.device = device
        self._fence = Fence(device)
        self._staged_rows = self.writes = 0
        self._fence_buffer = device.create_buffer(size=4, usage="COPY_SRC|COPY_DST")
        self.norm16 = NORM16 in device.features
        self._longest_side = device.limits["max-texture-dimension-3d"]
        self.capacity = 0
        self.raise_capacity(wanted, budget)
        self._allocate(self._choose_counts(1))

    def raise_capacity(self, wanted: int, budget: int) -> None:
        counts = choose_slot_counts(wanted, budget, self._longest_side)
        if math.prod(counts) > self.capacity:
            self._full_counts, self.capacity = counts, math.prod(counts)

    def has_slot(self, slot: int) -> bool:
        return slot < math.prod(self.counts)

    def grow(self, slots: int, used: Iterable[int]) -> None:
        """Move to textures with at least so many slots. The ``used`` ones keep their content."""
        counts = self._choose_counts(slots)
        self.flush()
        old_textures = self.texels, self.cells
        columns: _Columns = defaultdict(dict)
        for slot in used:
            x, y, z = self.locate(slot)
            columns[x, y][slot] = z
        encoder = self.device.create_command_encoder()
        try:
            self._allocate(counts)
            new_textures = self.texels, self.cells
            for old, new, edge in zip(old_textures, new_textures, (PADDED, CELLS), strict=True):
                self._copy_slots(encoder, old, new, edge, columns)
            self._submit(encoder)
        finally:
            for old in old_textures:
                old.destroy()

    def _copy_slots(
        self,
        encoder: wgpu.GPUCommandEncoder,
        old: wgpu.GPUTexture,
        new: wgpu.GPUTexture,
        edge: int,
        columns: _Columns,
    ) -> None:
        """Copy through a buffer, a whole column of slots at a time.

        wgpu's OpenGL backend silently reads from the first plane, wherever a copy should start.
        Between two textures, it also copies only that plane.
        """
        depth, plane_bytes = old.size[2], _ROW_BYTES * edge
        buffer = self.device.create_buffer(size=plane_bytes * depth, usage="COPY_SRC|COPY_DST")
        staging = {"buffer": buffer, "bytes_per_row": _ROW_BYTES, "rows_per_image": edge}
        for (x, y), slots in columns.items():
            column = {"texture": old, "origin": (edge * x, edge * y, 0)}
            encoder.copy_texture_to_buffer(column, staging, (edge, edge, depth))
            for slot, z in slots.items():
                source = staging | {"offset": plane_bytes * edge * z}
                target = {"texture": new, "origin": tuple(edge * n for n in self.locate(slot))}
                encoder.copy_buffer_to_texture(source, target, (edge, edge, edge))

    def _choose_counts(self, slots: int) -> tuple[int, int, int]:
        """Return the slots along x, y and z of the smallest stage of growth that has so many."""
        size = self.capacity
        while size // _GROWTH >= max(slots, _GROWTH):
            size //= _GROWTH
        if size == self.capacity:
            return self._full_counts
        return choose_slot_counts(size, self.capacity * SLOT_BYTES, self._longest_side)

    def _allocate(self, counts: tuple[int, int, int]) -> None:
        self.counts = counts
        self.texels = self._create_texture(PADDED, "r16unorm" if self.norm16 else "r16float")
        try:
            self.cells = self._create_texture(CELLS, "rg8uint")
        except BaseException:
            self.texels.destroy()
            raise
        self.views = [texture.create_view() for texture in (self.texels, self.cells)]

    def _create_texture(self, edge: int, format: str) -> wgpu.GPUTexture:
        try:
            return self.device.create_texture(
                size=tuple(edge * count for count in self.counts),
                dimension="3d",
                format=format,
                usage="TEXTURE_BINDING|COPY_SRC|COPY_DST",
            )
        except wgpu.GPUError as error:
            # Each driver words its refusal differently. The text is kept, as it reveals a loss.
            raise wgpu.GPUOutOfMemoryError(str(error)) from error

    def locate(self, slot: int) -> tuple[int, int, int]:
        """Return a slot's position (x, y, z), counted in slots."""
        across, down, _ = self.counts
        return slot % across, slot // across % down, slot // (across * down)

    def write(self, texture: wgpu.GPUTexture, slot: int, cube: NDArray[Any]) -> None:
        edge = len(cube)
        if self._staged_rows >= _MAX_STAGED_ROWS:
            self.flush()
        self._staged_rows += edge**2
        self.writes += 1
        self.device.queue.write_texture(
            {"texture": texture, "origin": tuple(edge * n for n in self.locate(slot))},
            np.ascontiguousarray(cube),
            {"bytes_per_row": cube[0, 0].nbytes, "rows_per_image": edge},
            (edge, edge, edge),
        )

    def flush(self) -> None:
        """Run the pending writes and wait for them, which frees their staging copies."""
        if self._staged_rows:
            self._submit(self.device.create_command_encoder())
            self._staged_rows = 0

    def _submit(self, encoder: wgpu.GPUCommandEncoder) -> None:
        # wgpu puts all waiting writes into one command buffer, so if this one ran, all did.
        number = self._fence.next_number()
        self.device.queue.write_buffer(self._fence_buffer, 0, number.to_bytes(4, "little"))
        if self._fence.submit(encoder, self._fence_buffer) != number:
            raise DroppedWorkError("The graphics driver dropped an upload.")

    def close(self) -> None:
        # Pending writes hold on to memory. They may fail, as `close` also follows device faults.
        with contextlib.suppress(wgpu.GPUError, RuntimeError):
            self.flush()
        self.texels.destroy()
        self.cells.destroy()
