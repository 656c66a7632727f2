"""A block of voxels whose planes may be unevenly spaced."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from xvox.geometry.affines import SAME_PLACE, Floats, column_norms, scaling


@dataclass(frozen=True, eq=False)
class RectilinearGrid:
    """Plane n of an axis is at ``marks[axis][n]``, which ascend from 0. A voxel is 1 wide."""

    marks: tuple[Floats, ...]
    to_world: Floats

    @classmethod
    def of(
        cls, places: Sequence[ArrayLike], widths: ArrayLike, to_world: Floats
    ) -> "RectilinearGrid":
        """From monotonic ``places`` along each axis, and the voxel width in the same terms."""
        given = [np.asarray(one, dtype=np.float64) for one in places]
        steps = np.copysign(widths, [one[-1] - one[0] for one in given])
        marks = []
        for one, step in zip(given, steps, strict=True):
            own, even = (one - one[0]) / step, np.arange(len(one), dtype=np.float64)
            marks.append(even if np.abs(own - even).max() <= SAME_PLACE else own)
        return cls(tuple(marks), to_world @ scaling(steps, [one[0] for one in given]))

    @classmethod
    def regular(cls, shape: Sequence[int], to_world: Floats) -> "RectilinearGrid":
        return cls(tuple(np.arange(size, dtype=np.float64) for size in shape), to_world)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.marks))

    @property
    def even(self) -> list[bool]:
        return [bool((one == np.arange(len(one))).all()) for one in self.marks]

    @property
    def extent(self) -> Floats:
        """From outer edge to outer edge, in voxel widths."""
        return np.array([one[-1] + 1 for one in self.marks])

    def respaced(self, spacing: Sequence[float | None], longest: int) -> "RectilinearGrid":
        """A regular one with the same outer edges. None keeps an axis's voxel width."""
        widths = column_norms(self.to_world)
        wanted = np.array([new or old for new, old in zip(spacing, widths, strict=True)])
        shape = np.maximum(np.floor(self.extent * widths / wanted + 0.5), 1)
        if shape.max() > longest:
            raise ValueError(
                f"A spacing of {wanted.tolist()} needs {shape.max():g} voxels along one axis, and "
                f"the limit is {longest}. Check its unit: the voxels are {widths.tolist()} wide."
            )
        steps = self.extent / shape
        return RectilinearGrid.regular(
            shape.astype(int), self.to_world @ scaling(steps, (steps - 1) / 2)
        )
