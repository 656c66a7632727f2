"""Maintain the coordinates outside the geometry: per-volume values, slice times and colours."""

import colorsys
from collections.abc import Hashable
from typing import Any, Self

import numpy as np
import xarray as xr

from xvox._compat.xarray import ClassKeepingVariable, is_merging
from xvox.model.indexing import GEOMETRY_NAMES
from xvox.model.time import DURATION, REFERENCE

# Keys in a coordinate's encoding.
_SERIES_DIMS = "xvox_series_dims"  # The dimensions that the volumes lay along.
_OWN_DIMS = "xvox_own_dims"  # The dimensions before xarray broadcast the coordinate.
_VOLUME_STARTS = "xvox_volume_starts"  # The times that slice_time was made for.
_TIME_TOLERANCE = 1e-9

COLOR = "color"
# An attribute. "MONOCHROME1" asks for the lowest value to be shown as white.
PHOTOMETRIC = "photometric_interpretation"

_RGB = {"R": "#FF0000", "G": "#00FF00", "B": "#0000FF", "A": "#000000"}
# Green and magenta first, which all kinds of colour vision tell apart.
_PALETTE = ("#00FF00", "#FF00FF", "#00FFFF", "#FFFF00", "#FF0000", "#0000FF")


class _VolumeVariable(ClassKeepingVariable):
    """A coordinate with a value per volume, such as b-values, that wins over a single value.

    ``dwi / dwi[0]`` merges it with one volume's value. xarray would drop both as conflicting,
    and the next operation would adopt the single value for all volumes.
    """

    __slots__ = ()

    def set_dims(self, dim: Any, shape: Any = None) -> Self:
        wide = super().set_dims(dim, shape)
        wide.encoding = {**self.encoding, _OWN_DIMS: self.dims}
        return wide

    def broadcast_equals(self, other: Any, *args: Any, **options: Any) -> Any:
        # To merge, xarray broadcasts a copy of the first variable, and keeps it if this is true.
        own_dims = self.encoding.pop(_OWN_DIMS, None)
        if own_dims is not None and is_merging(args, options):
            series = set(self.encoding.get(_SERIES_DIMS, ()))
            mine, theirs = series.intersection(own_dims), series.intersection(other.dims)
            if mine < theirs:
                self.data = other.set_dims(self.sizes)
            if mine < theirs or theirs < mine:
                return True
        return super().broadcast_equals(other, *args, **options)


def mark_volume_coordinates(array: xr.DataArray) -> xr.DataArray:
    """Mark the per-volume coordinates, and drop any that a series got from a single volume."""
    marked: dict[Hashable, xr.Variable] = {}
    stale = []
    for name, coordinate in array.coords.variables.items():
        if name in GEOMETRY_NAMES or name in array.dims:
            continue
        lost = set(coordinate.encoding.get(_SERIES_DIMS, ())).difference(coordinate.dims)
        series = tuple(dim for dim in coordinate.dims if dim not in GEOMETRY_NAMES)
        if any(array.sizes.get(dim, 1) > 1 for dim in lost):
            stale.append(name)
        elif series and type(coordinate) is xr.Variable and name not in array.xindexes:
            encoding = {**coordinate.encoding, _SERIES_DIMS: series}
            marked[name] = _VolumeVariable(coordinate.dims, coordinate, coordinate.attrs, encoding)
    return array.drop_vars(stale).assign_coords(marked) if marked or stale else array


def shift_slice_times(array: xr.DataArray) -> xr.DataArray:
    """Keep ``slice_time`` with its volumes after ``assign_coords`` has given them new times."""
    stamps, time = (array.coords.variables.get(name) for name in ("slice_time", "time"))
    if stamps is None or time is None or time.dims != ("time",) or "time" not in stamps.dims:
        return array
    if not (time.size and stamps.size) or {time.dtype.kind, stamps.dtype.kind} - set("iuf"):
        return array
    is_comparable = all(
        stamps.attrs.get(key) == time.attrs.get(key, stamps.attrs.get(key))
        for key in ("units", REFERENCE)
    )
    if not is_comparable or stamps.attrs.get(REFERENCE) != "start":
        return array
    starts = stamps.encoding.get(_VOLUME_STARTS)
    if starts is not None and np.array_equal(starts, time.values):
        return array
    result = stamps.copy(deep=False)
    if starts is not None:
        # Each volume began at the last of the former times that is not after its first slice.
        firsts = stamps.transpose("time", ...).values.reshape(time.size, -1).min(axis=1)
        starts = np.sort(starts)
        former = starts[(starts.searchsorted(firsts + _TIME_TOLERANCE, "right") - 1).clip(0)]
        # Volumes that concat added have no former time, and are left as they are.
        is_known = firsts - former < time.attrs.get(DURATION, np.inf) - _TIME_TOLERANCE
        shifts = np.where(is_known, time.values - former, 0)
        result.data = (stamps + xr.Variable("time", shifts)).data
    result.encoding[_VOLUME_STARTS] = time.values
    return array.assign_coords(slice_time=result)


def find_channel_dim(array: xr.DataArray) -> Hashable | None:
    """Return the first dimension with a name such as "channel", or else with colours."""
    named = [dim for dim in array.dims if str(dim).lower() in ("channel", "c", "rgb", "rgba")]
    colored = array[COLOR].dims if COLOR in array.coords else ()
    return next((dim for dim in (*named, *colored) if dim in array.dims[:-3]), None)


def get_color_parts(array: xr.DataArray, dim: Hashable) -> str:
    """Return letters such as "RGB" if the channels are the parts of one colour, and else ""."""
    if str(dim).lower() in ("rgb", "rgba") and dim not in array.coords:
        return {3: "RGB", 4: "RGBA"}.get(array.sizes[dim], "")
    names = [str(label).upper() for label in array[dim].values.tolist()]
    is_rgb = set(names) <= {*_RGB, "RED", "GREEN", "BLUE", "ALPHA"}
    parts = "".join(name[0] for name in names) if is_rgb else ""
    return parts if sorted(parts) in (list("BGR"), list("ABGR")) else ""


def choose_channel_colors(array: xr.DataArray, dim: Hashable | None) -> list[str]:
    """Return a ``#RRGGBB`` colour for each entry of ``dim``, or a single one if it is None."""
    count = 1 if dim is None else array.sizes[dim]
    if COLOR in array.coords and set(array[COLOR].dims) <= {dim}:
        stated = [_to_hex(color) for color in array[COLOR].values.ravel().tolist()]
        return stated * (count // len(stated))
    if dim is not None and (parts := get_color_parts(array, dim)):
        return [_RGB[part] for part in parts]
    if count == 3:
        return list(_RGB.values())[:3]
    if count <= len(_PALETTE):
        return ["#FFFFFF"] if count == 1 else list(_PALETTE[:count])
    return [_to_hex(colorsys.hsv_to_rgb(n / count, 1.0, 1.0)) for n in range(count)]


def _to_hex(color: Any) -> str:
    from cmap import Color

    try:
        return Color(color).hex[:7].upper()
    except (TypeError, ValueError):
        raise ValueError(
            f"The coordinate {COLOR!r} has {color!r}. Use colours such as 'red' or '#00FF00'."
        ) from None
