"""The range of values that stands for 0 to 1."""

import math
from typing import Any

import numpy as np
import xarray as xr

from xvox.bricks.layout import BRICK
from xvox.bricks.pyramid import down_to_one_brick
from xvox.geometry.grid import Grid
from xvox.model.attach import canonical
from xvox.model.placement import is_regular
from xvox.model.stored import stored_range
from xvox.ops.levels import stored_levels

PERCENTILES = (0.1, 99.9)
_MOST_VOLUMES = 64
_TYPE_RANGES: dict[Any, tuple[float, float]] = {
    np.bool_: (0.0, 1.0),
    np.uint8: (0.0, 255.0),
    np.uint16: (0.0, 65535.0),
}


def data_range(array: xr.DataArray) -> tuple[float, float]:
    array = canonical(array)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{array.dtype} voxels have no range. Make them real, as abs(da) does.")
    if stated := _TYPE_RANGES.get(array.dtype.type) or stored_range(array.data):
        return stated
    values = np.asarray(_coarsest(_few_volumes(array)))
    values = values[np.isfinite(values)].astype(np.float64)
    if not values.size:
        raise ValueError("This array has no finite value, so it has no range.")
    low, high = np.percentile(values, PERCENTILES).tolist()
    return low, high


def _few_volumes(array: xr.DataArray) -> xr.DataArray:
    while math.prod(array.shape[:-3]) > _MOST_VOLUMES:
        longest = max(array.dims[:-3], key=array.sizes.__getitem__)
        array = array.isel({longest: slice(None, None, 2)})
    return array


def _coarsest(array: xr.DataArray) -> Any:
    plain = [(array.data, Grid(array.shape[-3:], np.eye(4)))]
    levels = stored_levels(array) if is_regular(array) else plain
    data, grid = levels[-1]
    if len(levels) > 1 and math.prod(grid.shape) <= (4 * BRICK) ** 3:
        return data
    return down_to_one_brick(levels[-1:])[-1][0]
