"""A synthetic head of any size, computed where it is read."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.bricks.layout import BRICK
from xvox.geometry.affines import VOXEL_DIMS, scaling
from xvox.geometry.grid import Grid
from xvox.model.attach import assemble, regular_index
from xvox.model.frame import WorldFrame
from xvox.ops.head import FIELD_OF_VIEW, head_values
from xvox.orientation.vocabulary import RAS

MAX_AXIS_LENGTH = 2**16
_BLOCK = 48


def phantom(shape: int | Sequence[int] = (256, 256, 256)) -> xr.DataArray:
    """A lazy synthetic head in a 240 mm cube, with levels that cost no more than they show.

    The values are uint16 and the world is RAS. The subject's left is unlike its right: there the
    skull is cut away over the brain, which holds a bright lesion, and the ear has a ring.

    Parameters
    ----------
    shape : int or three ints
        Voxels along k, j and i, each up to 65536.

    Examples
    --------
    >>> phantom((120, 240, 480)).vox.spacing
    {'k': 2.0, 'j': 1.0, 'i': 0.5}
    """
    from xvox.model.stored import StoredLevel, StoredPyramid, stored_array

    sizes = _sizes(shape)
    spacing = FIELD_OF_VIEW / np.array(sizes)
    grids = [Grid(sizes, scaling(spacing, (spacing - FIELD_OF_VIEW) / 2))]
    while factors := grids[-1].halving_factors(BRICK):
        grids.append(grids[-1].coarsened(factors))
    levels = tuple(StoredLevel(_HeadSource(grid), grid.index_to_world) for grid in grids)
    data = stored_array(StoredPyramid(levels, token=f"phantom-{sizes}"))
    index = regular_index(sizes, grids[0].index_to_world, WorldFrame("mm", RAS))
    return assemble(xr.Variable(VOXEL_DIMS, data), index, {}, "phantom")


def _sizes(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, np.broadcast_to(shape, 3)))
    except (TypeError, ValueError):
        sizes = (0,)
    if not all(0 < size <= MAX_AXIS_LENGTH for size in sizes):
        raise ValueError(
            f"shape must be three integers from 1 to {MAX_AXIS_LENGTH}, not {shape!r}."
        )
    return sizes


@dataclass(frozen=True)
class _HeadSource:
    grid: Grid
    dtype = np.dtype(np.uint16)
    chunks = (BRICK // 2,) * 3

    @property
    def shape(self) -> tuple[int, ...]:
        return self.grid.shape

    def read(self, box: tuple[slice, ...]) -> NDArray[np.uint16]:
        affine = self.grid.index_to_world
        z, y, x = (
            (np.arange(*cut.indices(size)) * affine[axis, axis] + affine[axis, 3]).astype("f4")
            for axis, (cut, size) in enumerate(zip(box, self.shape, strict=True))
        )
        values = np.empty((len(z), len(y), len(x)), self.dtype)
        # In small blocks, whose temporaries stay in the processor's cache.
        for corner in np.ndindex(*(-(-length // _BLOCK) for length in values.shape)):
            k, j, i = (slice(n * _BLOCK, (n + 1) * _BLOCK) for n in corner)
            values[k, j, i] = head_values(z[k], y[j], x[i], float(self.grid.spacing.max()))
        return values
