"""Choose the range of values that stands for 0 to 1, for pictures and for ``data_range``."""

import math
from typing import Any

import numpy as np
import xarray as xr

from xvox.bricks.cache import BlockCache
from xvox.bricks.pyramid import BrickPyramid
from xvox.geometry.grid import Grid
from xvox.geometry.padding import Padding
from xvox.model.attach import canonical
from xvox.model.meaning import padding_of
from xvox.model.placement import is_regular
from xvox.model.stored import stored_range
from xvox.ops.levels import stored_levels
from xvox.ops.value_sample import (
    SAMPLE_VOXELS,
    Values,
    find_background,
    sample_array,
    sample_pyramid,
    sort_values,
)

PERCENTILES = (0.1, 99.9)
MIN_SIGNAL = 8  # fewer voxels than this that stand out are hot pixels
_SATURATED = 0.005  # the share of sparse signal that may lie beyond each end of a window
_MAX_VOLUMES = 64
_MAX_LOADED_BYTES = 2**29
_TYPE_RANGES: dict[Any, tuple[float, float]] = {
    np.bool_: (0.0, 1.0),
    np.uint8: (0.0, 255.0),
    np.uint16: (0.0, 65535.0),
}


def choose_window(values: Values) -> tuple[float, float]:
    """Return the ends of a default window for finite, full-resolution values; low is below high.

    The ends are percentiles 0.1 and 99.9. If few voxels stand out from the background, those
    percentiles would saturate them, so the ends move out until they span nearly all of them.
    """
    if not values.size:
        return 0.0, 1.0
    ordered = sort_values(values)
    start, stop, signal = find_background(ordered)
    if signal >= MIN_SIGNAL:
        kept, beyond = ordered, max(_SATURATED * signal, MIN_SIGNAL / 2)
    else:
        kept, beyond = ordered[start if start < MIN_SIGNAL else 0 : stop], math.inf
    beyond = min(beyond, PERCENTILES[0] / 100 * (len(kept) - 1))
    low, high = _value_at(kept, beyond), _value_at(kept[::-1], beyond)
    if low >= high:
        low, high = float(ordered[0]), float(ordered[-1])
    return (low, high) if low < high else (min(low, 0.0), max(low, 0.0) or float(low == 0))


def _value_at(ordered: Values, rank: float) -> float:
    before, after = float(ordered[math.floor(rank)]), float(ordered[math.ceil(rank)])
    return before if before == after else before * (1 - rank % 1) + after * (rank % 1)


def choose_sampled_window(sample: Values, coarse: Values) -> tuple[float, float]:
    """A few blocks of a large image may miss a tissue, so the window also spans coarse values.

    Those are means, which never reach beyond the values that they were made from.
    """
    varied = [values for values in (sample, coarse) if values.size and values.min() < values.max()]
    if len(varied) == 2 and (coarse.max() < sample.min() or coarse.min() > sample.max()):
        varied = [coarse]  # The levels were scaled apart, and the first picture is a coarse one.
    ends = [choose_window(values) for values in varied or [sample]]
    return min(low for low, _ in ends), max(high for _, high in ends)


def data_range(array: xr.DataArray) -> tuple[float, float]:
    array = canonical(array)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{array.dtype} voxels have no range. Make them real, as abs(da) does.")
    if stated := _TYPE_RANGES.get(array.dtype.type) or stored_range(array.data):
        return stated
    sample, coarse = _survey(_few_volumes(array, _MAX_VOLUMES), padding_of(array))
    if not (values := np.append(sample, coarse)).size:
        raise ValueError("This array has no finite value that is not padding, so it has no range.")
    if values.min() == values.max():
        return float(values[0]), float(values[0])
    return choose_sampled_window(sample, coarse)


def _survey(array: xr.DataArray, padding: Padding) -> tuple[Values, Values]:
    is_affordable = array.nbytes <= _MAX_LOADED_BYTES and len(_levels(array)) == 1
    if array.chunks is None or is_affordable or array.size <= SAMPLE_VOXELS:
        sample = sample_array(np.asarray(array.data), padding)
        return sample, sample[:0]
    array = _few_volumes(array, _MAX_VOLUMES // 8)
    budget = SAMPLE_VOXELS // math.prod(array.shape[:-3])
    parts = [
        sample_pyramid(BrickPyramid(_levels(array[at]), "mean", BlockCache(2**24)), padding, budget)
        for at in np.ndindex(array.shape[:-3])
    ]
    samples, coarse = zip(*parts, strict=True)
    return np.concatenate(samples), np.concatenate(coarse)


def _levels(array: xr.DataArray) -> list[tuple[Any, Grid]]:
    if is_regular(array):
        return stored_levels(array)
    return [(array.data, Grid(array.shape[-3:], np.eye(4)))]


def _few_volumes(array: xr.DataArray, most: int) -> xr.DataArray:
    while math.prod(array.shape[:-3]) > most:
        longest = max(array.dims[:-3], key=array.sizes.__getitem__)
        array = array.isel({longest: slice(None, None, 2)})
    return array
