"""Run a filter on each volume of an array, in blocks that overlap by the filter's reach.

`smooth` and `map_overlap` describe their work as a `Filter`. If the array has stored levels, the
result carries the same filter of each as a preview, which only pictures use.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.geometry.affines import VOXEL_DIMS, Floats
from xvox.geometry.grid import Grid, RectilinearGrid
from xvox.model.assemble import to_canonical
from xvox.model.poses import drop_single_pose
from xvox.model.properties import get_index, is_regular
from xvox.model.validate import require_voxels
from xvox.multiscale.block_reader import CachedSource
from xvox.multiscale.blockwise import JobSource, Scalar, compute_if_eager, run_blockwise
from xvox.multiscale.chunks import BRICK, Box, locate_box, shrink_block
from xvox.multiscale.dask_array import StoredLevel, is_stored, make_stored_array
from xvox.ops.levels import list_stored_levels
from xvox.ops.preview import with_preview_levels
from xvox.ops.resample import make_rectilinear_grid

# This does not grow with the array, so neither does the memory that a filter needs.
_BLOCK_VOXELS = 2**21
_MAX_READ_VOXELS = 2**29  # of one block with its halo
_VIEW_EDGE = 2 * BRICK

VolumeFunction = Callable[[NDArray[Any]], NDArray[Any]]


class Filter(Protocol):
    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def halo(self) -> Sequence[int]:
        """How many voxels on each side a result depends on, along k, j and i."""

    def prepare(self, source: Box, core: Box) -> VolumeFunction:
        """Return the function from a volume's values in ``source`` to the results in ``core``.

        ``source`` is a box of the volume, and ``core`` is a box within that one.
        """


def as_filterable(array: xr.DataArray, caller: str) -> xr.DataArray:
    """Return the array in canonical form, if its voxels have neighbours on one grid."""
    array = require_voxels(to_canonical(array))
    if array.sizes.get("pose", 1) > 1:
        raise ValueError(
            f"{caller} needs one grid, but this array has {array.sizes['pose']} poses. Merge a "
            "sweep with xvox.consolidate_poses or da.vox.resample(), merge overlapping poses with "
            "xvox.fuse, or select one, as in isel(pose=0)."
        )
    if shuffled := [dim for dim in VOXEL_DIMS if not get_index(array).labels[dim].sense]:
        raise ValueError(f"The {shuffled[0]} labels are shuffled or repeated. Use sortby.")
    return array


def get_rectilinear_grid(array: xr.DataArray) -> RectilinearGrid:
    index = get_index(drop_single_pose(array))
    return make_rectilinear_grid(index, index.voxel_to_world)


def parse_length(name: str, given: Any) -> float:
    is_number = isinstance(given, int | float | np.integer | np.floating)
    if not is_number or isinstance(given, bool) or not 0 <= given < np.inf:
        raise ValueError(f"{name} must be one length in the array's unit, 0 or more: {given!r}.")
    return float(given)


def measure_ball(grid: RectilinearGrid, radius: float) -> Floats:
    """Return how many voxels a ball in the world reaches along each axis, within the grid."""
    axes = np.array(grid.shape) > 1
    reach = np.zeros(3)
    reach[axes] = radius * np.linalg.norm(np.linalg.pinv(grid.to_world[:3, :3][:, axes]), axis=1)
    return np.minimum(reach, grid.extent - 1)


def require_bounded_blocks(array: xr.DataArray, rule: Filter) -> None:
    job = _FilterJob(array.shape, rule, False)
    if job.count_read(job.block) > _MAX_READ_VOXELS:
        raise ValueError(
            f"This filter reaches {list(rule.halo)} voxels along k, j, i, so a block would need "
            f"over {_MAX_READ_VOXELS} voxels. Check the length's unit, which is the array's "
            f"({get_index(array).frame.units or 'unknown'}), or filter one of da.vox.levels."
        )


def run_filter(
    array: xr.DataArray, make_filter: Callable[[RectilinearGrid], Filter], check: Any = None
) -> Any:
    """Return the filtered voxels of a canonical array, as a dask array.

    ``check`` is a lazy scalar that is computed before any block, and may raise an error.
    """
    job = _FilterJob(array.shape, make_filter(get_rectilinear_grid(array)), check is not None)
    require_bounded_blocks(array, job.rule)
    # A voxel-wise result of stored arrays becomes one that can be read box by box, on any level.
    array = with_preview_levels(array)
    result = run_blockwise(job, array.data, check)
    levels = list_stored_levels(array) if is_regular(array) else []
    if len(levels) < 2:
        return result
    previews = []
    for data, grid in levels:
        rule = make_filter(RectilinearGrid.regular(grid.shape, grid.index_to_world))
        previews.append(_make_preview(replace(job, shape=data.shape, rule=rule), data, grid, check))
    pyramid = replace(result.pyramid, previews=tuple(previews))
    return make_stored_array(pyramid, chunks=result.chunks)


def _make_preview(job: "_FilterJob", data: Any, grid: Grid, check: Any) -> StoredLevel:
    assert is_stored(data)
    cached = replace(data.selection, source=CachedSource(data.selection.source))
    edges = [max(_VIEW_EDGE, 2 * halo) for halo in job.rule.halo]
    chunks = (1,) * (data.ndim - 3) + tuple(map(min, edges, grid.shape))
    return StoredLevel(JobSource(job, cached, check, chunks), grid.index_to_world)


def with_filtered(array: xr.DataArray, canonical: xr.DataArray, data: Any) -> xr.DataArray:
    """Return ``array`` with new values, which have the dimensions of ``canonical``."""
    values = xr.Variable(canonical.dims, compute_if_eager(data, array.data))
    values = values.isel({dim: 0 for dim in values.dims if dim not in array.dims})
    result = array.copy(deep=False, data=values.transpose(*array.dims).data)
    result.encoding = {}
    return result


@dataclass(frozen=True, eq=False)
class _FilterJob:
    shape: tuple[int, ...]
    rule: Filter
    has_check: bool

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.rule.dtype

    @cached_property
    def block(self) -> tuple[int, ...]:
        # A block that is thinner than its halo would spend its time on the halo.
        least = [max(4 * halo, 1) for halo in self.rule.halo]
        block = shrink_block(self.shape[-3:], lambda b: math.prod(b) <= _BLOCK_VOXELS, least)
        least = [max(halo, 1) for halo in self.rule.halo]
        block = shrink_block(block, lambda b: self.count_read(b) <= _MAX_READ_VOXELS, least)
        volumes = shrink_block(self.shape[:-3], lambda n: math.prod([*n, *block]) <= _BLOCK_VOXELS)
        return (*volumes, *block)

    def count_read(self, block: Sequence[int]) -> int:
        edges = zip(block[-3:], self.rule.halo, self.shape[-3:], strict=True)
        return math.prod(min(edge + 2 * halo, size) for edge, halo, size in edges)

    def needs(self, box: Box) -> tuple[Box, bool]:
        source = [
            slice(max(cut.start - halo, 0), min(cut.stop + halo, size))
            for cut, halo, size in zip(box[-3:], self.rule.halo, self.shape[-3:], strict=True)
        ]
        return (*box[:-3], *source), self.has_check

    def run(self, box: Box, source: Box | None, values: Any, scalar: Scalar) -> NDArray[Any]:
        assert source is not None
        if scalar is not None:
            scalar()
        apply = self.rule.prepare(source[-3:], locate_box(box[-3:], source[-3:]))
        result = np.empty([cut.stop - cut.start for cut in box], self.dtype)
        for number in np.ndindex(result.shape[:-3]):
            result[number] = apply(values[number])
        return result
