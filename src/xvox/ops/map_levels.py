"""Apply a voxel-wise function to every stored level."""

import pickle
from collections.abc import Hashable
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
from xvox.model.labels import AxisCoordinates
from xvox.model.meaning import choose_downsampling, is_labels
from xvox.model.placement import index_of, is_regular
from xvox.model.selection import Selection
from xvox.model.stored import StoredLevel, StoredPyramid, stored_array
from xvox.ops.levels import on_grid, stored_levels
from xvox.ops.mixing_check import Function, MixingCheck, apply_function, trial_values, try_on
from xvox.ops.window import forget_meaning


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
