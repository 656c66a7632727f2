"""Two 3-D textures cut into slots: the bricks' texels, and the maps of their cells."""

import itertools
import math
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray

from xvox.bricks.layout import PADDED
from xvox.render.device import NORM16
from xvox.render.encode import CELLS

SLOT_BYTES = 2 * PADDED**3 + 2 * CELLS**3


def slot_counts(wanted: int, budget: int, longest_side: int) -> tuple[int, int, int]:
    """Slots along x, y and z: the fewest that hold ``wanted``, or the most within ``budget``."""
    allowed, sides = budget // SLOT_BYTES, range(1, longest_side // PADDED + 1)
    options = [
        (x, y, z)
        for x, y in itertools.combinations_with_replacement(sides, 2)
        if (z := min(math.ceil(wanted / (x * y)), allowed // (x * y), sides[-1]))
    ]
    return max(options, key=lambda one: (min(math.prod(one), wanted), -math.prod(one), -max(one)))


class Atlas:
    def __init__(self, device: Any, wanted: int, budget: int) -> None:
        self._device = device
        self.norm16 = NORM16 in device.features
        self.counts = slot_counts(wanted, budget, device.limits["max-texture-dimension-3d"])
        self.capacity = math.prod(self.counts)
        self.texels = self._texture(PADDED, "r16unorm" if self.norm16 else "r16float")
        self.cells = self._texture(CELLS, "rg8uint")

    def _texture(self, edge: int, format: str) -> Any:
        try:
            return self._device.create_texture(
                size=tuple(edge * count for count in self.counts),
                dimension="3d",
                format=format,
                usage=wgpu.TextureUsage.TEXTURE_BINDING | wgpu.TextureUsage.COPY_DST,
            )
        except wgpu.GPUError as error:
            raise MemoryError(
                f"The graphics device refused an atlas of {self.capacity * SLOT_BYTES >> 20} MiB. "
                "Pass a smaller memory=, or close other views."
            ) from error

    def place(self, slot: int) -> tuple[int, int, int]:
        """A slot's position (x, y, z), counted in slots."""
        across, down, _ = self.counts
        return slot % across, slot // across % down, slot // (across * down)

    def write(self, texture: Any, slot: int, cube: NDArray[Any]) -> None:
        edge = len(cube)
        self._device.queue.write_texture(
            {"texture": texture, "origin": tuple(edge * n for n in self.place(slot))},
            np.ascontiguousarray(cube),
            {"bytes_per_row": cube[0, 0].nbytes, "rows_per_image": edge},
            (edge, edge, edge),
        )

    def flush(self) -> None:
        """Wait for the writes so far, each of which holds a staging copy until it has run."""
        self._device.queue.submit([])
        self._device.queue.on_submitted_work_done_sync()

    def close(self) -> None:
        self.texels.destroy()
        self.cells.destroy()
