"""The one 3-D volume of an array that a view shows, and its default window."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.bricks.halve import method_for
from xvox.bricks.pyramid import BrickPyramid
from xvox.flow.meter import Network
from xvox.geometry.affines import VOXEL_DIMS
from xvox.geometry.window import Window
from xvox.model.attach import canonical
from xvox.model.placement import grid_of, index_of
from xvox.model.stored import network_of, stored_window
from xvox.ops.data_range import PERCENTILES
from xvox.ops.levels import stored_levels
from xvox.orientation.vocabulary import WorldTerms

_UNSEEN = 0.02  # of a window


@dataclass(frozen=True, eq=False)
class Volume:
    """``notes`` say what a picture of it cannot show by itself."""

    pyramid: BrickPyramid
    terms: WorldTerms
    default_window: Window
    notes: tuple[str, ...]
    network: Network

    @classmethod
    def of(cls, array: xr.DataArray) -> "Volume":
        array, notes = _first_volume(canonical(array))
        pyramid = BrickPyramid(stored_levels(array), method_for(array.attrs))
        terms = index_of(array).frame.terms
        if not all(terms):
            notes.insert(0, "orientation partly unknown" if any(terms) else "orientation unknown")
        window = stored_window(array.data)
        if window is None or _hides_everything(window, pyramid):
            window = _percentile_window(pyramid.read_coarsest())
        return cls(pyramid, terms, window, tuple(notes), network_of(array.data))


def _first_volume(array: xr.DataArray) -> tuple[xr.DataArray, list[str]]:
    if array.dtype.kind not in "biuf":
        raise TypeError(f"Cannot render {array.dtype} voxels. Make them real, as abs(da) does.")
    if not array.size:
        raise ValueError(f"Cannot render an empty array of sizes {dict(array.sizes)}.")
    if array.sizes.get("pose", 0) > 1 and array.sizes["k"] == 1:
        grid_of(array)  # One slice of many would be no picture of the volume.
    others = {dim: size for dim, size in array.sizes.items() if dim not in VOXEL_DIMS}
    notes = [f"{dim}: first of {size}" for dim, size in others.items() if size > 1]
    return array.isel(dict.fromkeys(others, 0)), notes


def _hides_everything(window: Window, pyramid: BrickPyramid) -> bool:
    """Even if a coarse voxel's brightness all came from one fine voxel."""
    coarsest = pyramid.read_coarsest()
    values = coarsest[np.isfinite(coarsest)].astype(np.float64)
    if not values.size or not np.ptp(values):
        return False
    brightest = values.min() + np.ptp(values) * math.prod(pyramid.grids[0].shape) / coarsest.size
    return bool(brightest < window.low + _UNSEEN * window.width)


def _percentile_window(coarsest: NDArray[Any]) -> Window:
    values = coarsest[np.isfinite(coarsest)].astype(np.float64)
    if not values.size:
        return Window.between(0, 1)
    # In a mask, or a few beads, the percentiles may both be the background.
    for low, high in (np.percentile(values, PERCENTILES), (values.min(), values.max())):
        if low < high:
            return Window.between(float(low), float(high))
    return Window.between(min(float(low), 0), max(float(low), 0) or float(low == 0))
