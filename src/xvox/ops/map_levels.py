"""Refuse a function whose result at one voxel depends on other voxels.

``map_levels`` hands its function one block at a time, so the result of such a function would
depend on where the blocks are cut. A made-up block exposes most of them at once. One that acts
only on certain values, as ``label(a == 517)`` does, is caught when those values are read.
Apply a voxel-wise function to every stored level.
"""

import pickle
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cloudpickle
import numpy as np
import xarray as xr
from dask.base import tokenize
from numpy.typing import NDArray

from xvox.geometry.affines import VOXEL_DIMS, scaling
from xvox.geometry.grid import Grid
from xvox.model.assemble import canonical, with_index
from xvox.model.indexing import AxisCoordinates
from xvox.model.meaning import choose_downsampling, is_labels
from xvox.model.properties import geometry_fault, index_of, is_regular
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid, stored_array
from xvox.multiscale.source import Selection
from xvox.ops.intensity import forget_meaning
from xvox.ops.levels import on_grid, stored_levels

Function = Callable[[xr.DataArray], Any]

_EDGE, _PATCH = 32, 8  # of the made-up block, and of its cubes of one value
_MAX_VOLUMES = 16
_SCANNED = 2**14  # voxels of a real block that are searched for values not yet tried


def apply_function(func: Function, array: xr.DataArray) -> Any:
    """Return the function's values, in the array's order of dimensions."""
    result = func(array)
    if isinstance(result, xr.DataArray) and set(result.dims) == set(array.dims):
        moved = geometry_fault(result) or not index_of(result).equals(index_of(array))
        result = None if moved else result.transpose(*array.dims).data
    if np.shape(result) != array.shape:
        raise ValueError("map_levels needs a function that keeps the shape and the grid.")
    return result


def try_on(func: Function, block: xr.DataArray) -> NDArray[Any] | None:
    """Return None if the function rejects made-up values, as a look-up table may."""
    faults: list[str] = []
    try:
        with np.errstate(all="ignore", invalid="call", call=lambda fault, _: faults.append(fault)):
            result = np.asarray(apply_function(func, block.copy(False, block.values.copy())))
    except Exception:
        return None
    # A float that an integer type cannot hold is cast differently in blocks of different sizes.
    return None if faults and result.dtype.kind in "iu" else result


def trial_values(dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return values of every size that the type holds, so that any threshold parts them."""
    if dtype.kind not in "iuf":
        return np.array([0, 1], dtype)
    limits: Any = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    sizes = [*(10.0**n for n in range(-12, 0, 3)), *(4**n for n in range(16))]
    values = [n for n in (0, *sizes, *(-size for size in sizes)) if limits.min < n < limits.max]
    return np.unique(np.array([limits.min, *values, limits.max], dtype))


class MixingCheck:
    """It remembers the values that it has tried, so that most blocks cost it little."""

    def __init__(self, array: xr.DataArray) -> None:
        cuts, volumes = dict.fromkeys(array.dims[-3:], slice(_EDGE)), 1
        for dim in array.dims[:-3]:
            cuts[dim] = slice(4 if volumes * 4 <= _MAX_VOLUMES else 2)
            volumes *= min(array.sizes[dim], cuts[dim].stop)
        corner = array.isel(cuts)
        self._blank = corner.copy(False, np.broadcast_to(np.zeros((), array.dtype), corner.shape))
        self._tried: set[int] = set()

    def try_function(self, func: Function) -> np.dtype[Any]:
        """Try made-up values, and return the dtype of the function's results."""
        dtype, every = self._blank.dtype, trial_values(self._blank.dtype)
        small = np.random.default_rng(0).integers(0, 100, self._blank.shape).astype(dtype)
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            result = try_on(func, self._blank.copy(False, small))
            if result is None:
                result = np.asarray(apply_function(func, self._blank.copy(False, small % 2)))
            gaps = [np.array([np.nan, 1, 1000], dtype)] if dtype.kind == "f" else []
            for values in (np.unique(small), every, every[:1], every[-1:], *gaps):
                self._try_values(func, values)
        return result.dtype

    def try_block(self, func: Function, block: xr.DataArray, result: NDArray[Any]) -> None:
        """Check a real block's result, and try those of its values that are new."""
        values, places = block.values, _find_extremes(result)
        _compare_alone(func, block, result, places)
        few = values.flat[np.arange(0, values.size, values.size // _SCANNED | 1)]
        few = np.append(values.flat[[*places, *_find_extremes(values)]], few)
        # Eleven bits tell whole numbers apart up to 2048, and bound the count of other values.
        with np.errstate(all="ignore"):
            kinds = few.real.astype(np.float32).view(np.uint32) >> 13
        kinds, firsts, counts = np.unique(kinds, return_index=True, return_counts=True)
        new = np.flatnonzero([kind not in self._tried for kind in kinds.tolist()])
        # Of too many, the extremes go first and then the commonest.
        order = np.lexsort((-counts[new], firsts[new] > len(places) + 1))
        new = new[order[: (_EDGE // _PATCH) ** 3]]
        if new.size:
            self._try_values(func, few[firsts[new]])
            self._tried.update(kinds[new].tolist())

    def _try_values(self, func: Function, values: NDArray[Any]) -> None:
        """Voxels that are dealt from two blocks into a third must keep their results."""
        shape, rng = self._blank.shape, np.random.default_rng(0)
        solid = np.resize(values, [-(-size // _PATCH) for size in shape[-3:]])
        for axis in range(3):
            solid = solid.repeat(_PATCH, axis)
        solid = np.broadcast_to(solid[tuple(map(slice, shape[-3:]))], shape)
        scattered = rng.choice(np.append(values, np.zeros(1, values.dtype)), shape)
        is_solid = rng.integers(0, 2, shape, dtype=bool)
        dealt = np.where(is_solid, solid, scattered)
        blocks = [self._blank.copy(False, voxels) for voxels in (solid, scattered, dealt)]
        first, second, third = (try_on(func, block) for block in blocks)
        if first is not None and second is not None and third is not None:
            _require_equal(third, np.where(is_solid, first, second))
            _compare_alone(func, blocks[2], third, _find_extremes(third))


def _find_extremes(result: NDArray[Any]) -> list[int]:
    """Return the flat positions of the highest and the lowest result."""
    numbers = np.nan_to_num(result) if result.dtype.kind == "f" else result
    return list({int(numbers.argmax()), int(numbers.argmin())})


def _compare_alone(
    func: Function, block: xr.DataArray, result: NDArray[Any], places: list[int]
) -> None:
    for place in places:
        box = tuple(slice(n, n + 1) for n in np.unravel_index(place, block.shape))
        if (alone := try_on(func, block[box])) is not None:
            _require_equal(alone, result[box])


def _require_equal(found: NDArray[Any], expected: NDArray[Any]) -> None:
    # Vectorised arithmetic may round differently in a block of another size.
    with np.errstate(all="ignore"):
        is_inexact = found.dtype.kind in "fc"
        same = np.isclose(found, expected, equal_nan=True) if is_inexact else found == expected
    if not same.all():
        raise ValueError(
            "map_levels needs a function of each voxel by itself, but this one depends on others. "
            "Compute statistics such as da.mean() beforehand, as numbers. Apply a filter or a "
            "labelling to the whole array, as in func(da.compute())."
        )


def map_levels(array: xr.DataArray, func: Function) -> xr.DataArray:
    array = canonical(array)
    if not array.size:
        raise ValueError(f"This array has no voxels: {dict(array.sizes)}. Widen the selection.")
    levels = stored_levels(array) if is_regular(array) else []
    if len(levels) < 2:
        # The function gets the whole array, so its result is right whatever it does.
        return forget_meaning(array).copy(False, apply_function(func, array))
    if _may_have_averaged_labels(array):
        levels = levels[:1]
    return forget_meaning(array).copy(False, _map_each(levels, array, func))


def _may_have_averaged_labels(array: xr.DataArray) -> bool:
    """An atlas that is not marked as labels may be stored with means, which are other labels."""
    return array.dtype != bool and not is_labels(array) and choose_downsampling(array) != "mean"


def _map_each(levels: list[tuple[Any, Grid]], array: xr.DataArray, func: Function) -> Any:
    check = MixingCheck(array)
    dtype = check.try_function(func)
    _require_no_use_of_labels(array, func)
    # Now, so that what the function refers to may change before the voxels are read.
    frozen, mapped = cloudpickle.dumps(func), []
    for number, (data, grid) in enumerate(levels):
        blank = np.broadcast_to(np.zeros((), array.dtype), data.shape)
        like = on_grid(array, blank, grid) if number else array.copy(False, blank)
        source = _MappedSource(
            data.selection, like.coords, like.dims, like.name, like.attrs, frozen, dtype, check
        )
        mapped.append(StoredLevel(source, grid.index_to_world))
    token = tokenize(array, frozen)
    pyramid = StoredPyramid(tuple(mapped), array.data.pyramid.origin, token=token)
    return stored_array(pyramid, chunks=array.data.chunks)


def _require_no_use_of_labels(array: xr.DataArray, func: Function) -> None:
    """Each level has labels of its own, so the same places must do under other labels."""
    for dim in VOXEL_DIMS:
        line = array.isel({other: [0] for other in array.dims if other != dim})
        values = np.random.default_rng(0).choice(trial_values(array.dtype), line.shape)
        probe, index = line.copy(False, values), index_of(line)
        doubled = {
            name: AxisCoordinates.along(name, 2 * probe[name].values + 1) for name in VOXEL_DIMS
        }
        affine = index.voxel_to_world @ scaling((0.5,) * 3, -0.5)
        relabelled = with_index(probe, index.replace(affine, index.labels | doubled))
        results = [try_on(func, block) for block in (probe, relabelled)]
        if results[0] is None or results[1] is None:
            continue
        # A place right on a threshold may round to either side.
        if (~np.isclose(results[0], results[1], equal_nan=True)).sum() > 1:
            raise ValueError(
                "map_levels needs a function that does not use k, j or i, which mean other "
                "places in each level. Use z, y and x."
            )


@dataclass(frozen=True, eq=False)
class _MappedSource:
    selection: Selection
    coords: xr.Coordinates
    dims: tuple[Any, ...]
    name: Hashable | None
    attrs: dict[Any, Any]
    frozen: bytes
    dtype: np.dtype[Any]
    check: MixingCheck

    @property
    def shape(self) -> tuple[int, ...]:
        return self.selection.shape

    @cached_property
    def chunks(self) -> tuple[int, ...]:
        return tuple(map(max, self.selection.block_lengths(self.selection.source.chunks)))

    def read(self, box: tuple[slice, ...]) -> NDArray[Any]:
        cuts = dict(zip(self.dims, box, strict=True))
        coords = self.coords.to_dataset().isel(cuts, missing_dims="ignore").coords
        block = xr.DataArray(self.selection[box], coords, self.dims, self.name, self.attrs)
        func = pickle.loads(self.frozen)
        # A copy, since the function may write into its block.
        result = np.asarray(apply_function(func, block.copy(False, block.values.copy())))
        self.check.try_block(func, block, result)
        return np.asarray(result, self.dtype)
