"""Apply a voxel-wise function to every stored level, and refuse one that mixes voxels.

The function gets one block at a time, so if its result at a voxel depended on other voxels, it
would depend on where the blocks are cut. Synthetic blocks expose most such functions at once. One
that acts only on certain values, as ``label(a == 517)`` does, is caught when those values are read.
"""

import pickle
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import xarray as xr
from dask.base import tokenize
from numpy.typing import NDArray

from xvox.geometry.affines import VOXEL_DIMS, make_scaling
from xvox.geometry.grid import Grid
from xvox.model.assemble import to_canonical, with_index
from xvox.model.indexing import AxisCoordinates
from xvox.model.meaning import choose_downsampling, is_labels
from xvox.model.properties import find_geometry_fault, get_index, is_regular
from xvox.model.validate import require_voxels
from xvox.multiscale.adapters import ConvertedSource, SelectedSource
from xvox.multiscale.chunks import Box
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid, make_stored_array
from xvox.ops.intensity import forget_meaning
from xvox.ops.levels import list_stored_levels, place_on_grid

Function = Callable[[xr.DataArray], Any]

_EDGE = 32  # edge length of a synthetic block
_PATCH = 8  # edge length of its cubes of one value
_MAX_VOLUMES = 16
_SCANNED_VOXELS = 2**14  # of a real block, searched for values not yet tried


def map_levels(array: xr.DataArray, func: Function) -> xr.DataArray:
    array = require_voxels(to_canonical(array))
    levels = list_stored_levels(array) if is_regular(array) else []
    if len(levels) < 2:
        # The function gets the whole array, so its result is right whatever it does.
        return forget_meaning(array).copy(False, _apply(func, array))
    if _may_have_averaged_labels(array):
        levels = levels[:1]
    return forget_meaning(array).copy(False, _map_each(levels, array, func))


def _may_have_averaged_labels(array: xr.DataArray) -> bool:
    """An unmarked label image may have been stored with means, which look like other labels."""
    return array.dtype != bool and not is_labels(array) and choose_downsampling(array) != "mean"


def _map_each(levels: list[tuple[Any, Grid]], array: xr.DataArray, func: Function) -> Any:
    check = _MixingCheck(array)
    dtype = check.try_function(func)
    _refuse_use_of_kji(array, func)
    # Pickle at once, so that later changes to what the function refers to have no effect.
    pickled = cloudpickle.dumps(func)
    mapped = []
    for number, (data, grid) in enumerate(levels):
        blank = np.broadcast_to(np.zeros((), array.dtype), data.shape)
        like = place_on_grid(array, blank, grid) if number else array.copy(False, blank)
        stored = SelectedSource(data.selection)
        source = _MappedSource(
            stored, like.coords, like.dims, like.name, like.attrs, pickled, dtype, check
        )
        mapped.append(StoredLevel(source, grid.index_to_world))
    token = tokenize(array, pickled)
    pyramid = StoredPyramid(tuple(mapped), array.data.pyramid.origin, token=token)
    return make_stored_array(pyramid, chunks=array.data.chunks)


def _refuse_use_of_kji(array: xr.DataArray, func: Function) -> None:
    """Each level has its own index labels, so relabelling voxels must not change the result."""
    for dim in VOXEL_DIMS:
        line = array.isel({other: [0] for other in array.dims if other != dim})
        values = np.random.default_rng(0).choice(_make_trial_values(array.dtype), line.shape)
        probe = line.copy(False, values)
        index = get_index(line)
        doubled = {
            name: AxisCoordinates.along(name, 2 * probe[name].values + 1) for name in VOXEL_DIMS
        }
        affine = index.voxel_to_world @ make_scaling((0.5,) * 3, -0.5)
        relabelled = with_index(probe, index.replace(affine, index.labels | doubled))
        results = [_try_apply(func, block) for block in (probe, relabelled)]
        if results[0] is None or results[1] is None:
            continue
        # A position exactly on a threshold may round to either side.
        if (~np.isclose(results[0], results[1], equal_nan=True)).sum() > 1:
            raise ValueError(
                "map_levels needs a function that does not use k, j or i, which mean other "
                "places in each level. Use z, y and x."
            )


@dataclass(frozen=True, eq=False)
class _MappedSource(ConvertedSource):
    """Apply the pickled function to each box that is read from one level."""

    coords: xr.Coordinates
    dims: tuple[Any, ...]
    name: Hashable | None
    attrs: dict[Any, Any]
    pickled: bytes
    dtype: np.dtype[Any]
    check: "_MixingCheck"
    is_computed = True

    def read(self, box: Box) -> NDArray[Any]:
        cuts = dict(zip(self.dims, box, strict=True))
        coords = self.coords.to_dataset().isel(cuts, missing_dims="ignore").coords
        block = xr.DataArray(self.stored.read(box), coords, self.dims, self.name, self.attrs)
        func = pickle.loads(self.pickled)
        # Pass a copy, since the function may write into its block.
        result = np.asarray(_apply(func, block.copy(False, block.values.copy())))
        self.check.try_block(func, block, result)
        return np.asarray(result, self.dtype)


def _apply(func: Function, array: xr.DataArray) -> Any:
    """Return the function's values, in the array's order of dimensions."""
    result = func(array)
    if isinstance(result, xr.DataArray) and set(result.dims) == set(array.dims):
        moved = find_geometry_fault(result) or not get_index(result).equals(get_index(array))
        result = None if moved else result.transpose(*array.dims).data
    if np.shape(result) != array.shape:
        raise ValueError("map_levels needs a function that keeps the shape and the grid.")
    return result


def _try_apply(func: Function, block: xr.DataArray) -> NDArray[Any] | None:
    """Return None if the function rejects synthetic values, as a look-up table may."""
    faults: list[str] = []
    try:
        with np.errstate(all="ignore", invalid="call", call=lambda fault, _: faults.append(fault)):
            result = np.asarray(_apply(func, block.copy(False, block.values.copy())))
    except Exception:
        return None
    # A float that an integer type cannot hold is cast differently in blocks of different sizes.
    return None if faults and result.dtype.kind in "iu" else result


def _make_trial_values(dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return values of every magnitude that the type holds, so that any threshold splits them."""
    if dtype.kind not in "iuf":
        return np.array([0, 1], dtype)
    limits: Any = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    sizes = [*(10.0**n for n in range(-12, 0, 3)), *(4**n for n in range(16))]
    values = [n for n in (0, *sizes, *(-size for size in sizes)) if limits.min < n < limits.max]
    return np.unique(np.array([limits.min, *values, limits.max], dtype))


class _MixingCheck:
    """Detect a function that mixes voxels. Each value is tried once, so most blocks are cheap."""

    def __init__(self, array: xr.DataArray) -> None:
        cuts = dict.fromkeys(array.dims[-3:], slice(_EDGE))
        volumes = 1
        for dim in array.dims[:-3]:
            cuts[dim] = slice(4 if volumes * 4 <= _MAX_VOLUMES else 2)
            volumes *= min(array.sizes[dim], cuts[dim].stop)
        corner = array.isel(cuts)
        self._blank = corner.copy(False, np.broadcast_to(np.zeros((), array.dtype), corner.shape))
        self._tried: set[int] = set()

    def try_function(self, func: Function) -> np.dtype[Any]:
        """Try synthetic values, and return the dtype of the function's results."""
        dtype = self._blank.dtype
        trials = _make_trial_values(dtype)
        small = np.random.default_rng(0).integers(0, 100, self._blank.shape).astype(dtype)
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            result = _try_apply(func, self._blank.copy(False, small))
            if result is None:
                result = np.asarray(_apply(func, self._blank.copy(False, small % 2)))
            nans = [np.array([np.nan, 1, 1000], dtype)] if dtype.kind == "f" else []
            for values in (np.unique(small), trials, trials[:1], trials[-1:], *nans):
                self._try_values(func, values)
        return result.dtype

    def try_block(self, func: Function, block: xr.DataArray, result: NDArray[Any]) -> None:
        """Check a real block's result, and try those of its values that are new."""
        values = block.values
        places = _find_extremes(result)
        _compare_alone(func, block, result, places)
        sample = values.flat[np.arange(0, values.size, values.size // _SCANNED_VOXELS | 1)]
        sample = np.append(values.flat[[*places, *_find_extremes(values)]], sample)
        # Bin by 11 significant bits, which keeps integers up to 2048 apart and limits the bins.
        with np.errstate(all="ignore"):
            bins = sample.real.astype(np.float32).view(np.uint32) >> 13
        bins, firsts, counts = np.unique(bins, return_index=True, return_counts=True)
        new = np.flatnonzero([key not in self._tried for key in bins.tolist()])
        # If there are too many, try the extremes first and then the commonest.
        order = np.lexsort((-counts[new], firsts[new] > len(places) + 1))
        new = new[order[: (_EDGE // _PATCH) ** 3]]
        if new.size:
            self._try_values(func, sample[firsts[new]])
            self._tried.update(bins[new].tolist())

    def _try_values(self, func: Function, values: NDArray[Any]) -> None:
        """Check that voxels keep their results when two blocks are interleaved at random."""
        shape = self._blank.shape
        rng = np.random.default_rng(0)
        solid = np.resize(values, [-(-size // _PATCH) for size in shape[-3:]])
        for axis in range(3):
            solid = solid.repeat(_PATCH, axis)
        solid = np.broadcast_to(solid[tuple(map(slice, shape[-3:]))], shape)
        scattered = rng.choice(np.append(values, np.zeros(1, values.dtype)), shape)
        is_solid = rng.integers(0, 2, shape, dtype=bool)
        mixed = np.where(is_solid, solid, scattered)
        blocks = [self._blank.copy(False, voxels) for voxels in (solid, scattered, mixed)]
        first, second, third = (_try_apply(func, block) for block in blocks)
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
        if (alone := _try_apply(func, block[box])) is not None:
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
