"""Apply a voxel-wise function to every stored level."""

import pickle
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
from xvox.model.attach import canonical, with_index
from xvox.model.labels import Labels
from xvox.model.placement import geometry_fault, index_of, is_regular
from xvox.model.selection import Selection
from xvox.model.stored import StoredLevel, StoredPyramid, stored_array
from xvox.ops.levels import on_grid, stored_levels

Function = Callable[[xr.DataArray], Any]


def map_levels(array: xr.DataArray, func: Function) -> xr.DataArray:
    array = canonical(array)
    if not array.size:
        raise ValueError(f"This array has no voxels: {dict(array.sizes)}. Widen the selection.")
    dtype = _checked_dtype(array, func)
    levels = stored_levels(array) if is_regular(array) else []
    result = _applied(func, array) if len(levels) < 2 else _on_each(levels, array, func, dtype)
    result.attrs.pop("units", None)
    return result


def _on_each(
    levels: list[tuple[Any, Grid]], array: xr.DataArray, func: Function, dtype: np.dtype[Any]
) -> xr.DataArray:
    _require_no_use_of_labels(array, func)
    # Now, so that what the function refers to may change before the voxels are read.
    frozen, mapped = cloudpickle.dumps(func), []
    for number, (data, grid) in enumerate(levels):
        blank = np.broadcast_to(np.zeros((), array.dtype), data.shape)
        like = on_grid(array, blank, grid) if number else array.copy(False, blank)
        source = _MappedSource(
            data.selection, like.coords, like.dims, like.name, like.attrs, frozen, dtype
        )
        mapped.append(StoredLevel(source, grid.index_to_world))
    token = tokenize(array, frozen)
    pyramid = StoredPyramid(tuple(mapped), array.data.pyramid.origin, token=token)
    return array.copy(False, stored_array(pyramid, chunks=array.data.chunks))


def _applied(func: Function, array: xr.DataArray) -> xr.DataArray:
    result = func(array)
    if isinstance(result, xr.DataArray) and set(result.dims) == set(array.dims):
        moved = geometry_fault(result) or not index_of(result).equals(index_of(array))
        result = None if moved else result.transpose(*array.dims).data
    if np.shape(result) != array.shape:
        raise ValueError("map_levels needs a function that keeps the shape and the grid.")
    return array.copy(False, result)


def _checked_dtype(array: xr.DataArray, func: Function) -> np.dtype[Any]:
    """The function will see one block at a time, so its result must not depend on the cuts."""
    corner = array.isel(dict.fromkeys(array.dims, slice(2)))
    values = np.random.default_rng(0).integers(0, 100, corner.shape).astype(array.dtype)
    values.flat[0] = 0
    probe = corner.copy(False, values)
    with np.errstate(all="ignore"):
        whole = np.asarray(_applied(func, probe))
        for at in (0, -1):
            alone = _applied(func, probe.isel({dim: [at] for dim in probe.dims})).values
            if not np.allclose(alone, whole.flat[at], equal_nan=True):
                raise ValueError(
                    "map_levels needs a function of each voxel by itself, but this one depends on "
                    "others. Compute statistics such as da.mean() beforehand, as numbers."
                )
    return whole.dtype


def _require_no_use_of_labels(array: xr.DataArray, func: Function) -> None:
    """Each level has labels of its own, so the same places must do under other labels."""
    for dim in VOXEL_DIMS:
        line = array.isel({other: [0] for other in array.dims if other != dim})
        values = np.random.default_rng(0).integers(1, 100, line.shape).astype(array.dtype)
        probe, index = line.copy(False, values), index_of(line)
        doubled = {name: Labels.along(name, 2 * probe[name].values + 1) for name in VOXEL_DIMS}
        affine = index.voxel_to_world @ scaling((0.5,) * 3, -0.5)
        relabelled = with_index(probe, index.replace(affine, index.labels | doubled))
        with np.errstate(all="ignore"):
            results = [np.asarray(_applied(func, one)) for one in (probe, relabelled)]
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
        return np.asarray(_applied(pickle.loads(self.frozen), block), self.dtype)
