"""Read the voxel sizes, the stage positions and the times in an OME ``Pixels`` element."""

import math
from xml.etree.ElementTree import Element

import numpy as np
import xarray as xr

from xvox.formats.calibration import Calibration, to_size
from xvox.formats.extension import MAX_NUMBER
from xvox.geometry.affines import Floats
from xvox.geometry.units import DURATIONS, LENGTHS, duration_ratio, length_ratio, to_short_name
from xvox.model.time import DURATION, infer_duration, make_regular_time

# OME's symbols for units, where they are not xvox's short names.
SYMBOLS = {
    "um": "\N{MICRO SIGN}m",
    "us": "\N{MICRO SIGN}s",
    "angstrom": "\N{LATIN CAPITAL LETTER A WITH RING ABOVE}",
    "inch": "in",
}
_NAMES = {symbol: name for name, symbol in SYMBOLS.items()} | {"\N{ANGSTROM SIGN}": "angstrom"}


def _get_unit(element: Element, name: str, default: str) -> str:
    symbol = element.get(f"{name}Unit", default)
    return _NAMES.get(symbol) or to_short_name(symbol)


def _read_number(element: Element, name: str, default_unit: str, unit: str) -> float:
    """Return an attribute in ``unit``, or NaN if it is absent or cannot be converted."""
    convert = duration_ratio if unit in DURATIONS else length_ratio
    try:
        number = float(element.attrib[name]) * convert(_get_unit(element, name, default_unit), unit)
    except (KeyError, ValueError):
        return math.nan
    return number if abs(number) < MAX_NUMBER else math.nan


def _list_indices(planes: list[Element], axis: str, size: int) -> Floats:
    texts = [plane.get(f"The{axis}", "") for plane in planes]
    indices = np.array([float(text) if text.isdecimal() else math.nan for text in texts])
    return np.where(indices < size, indices, math.nan)


def read_calibration(pixels: Element, depth: int) -> tuple[Calibration, list[str]]:
    """Return the geometry and its warnings. The first plane's position is its first voxel's."""
    units = _get_unit(pixels, "PhysicalSizeX", "um")
    units = units if units in LENGTHS else "um"
    sizes = [to_size(_read_number(pixels, f"PhysicalSize{axis}", "um", units)) for axis in "ZYX"]
    planes, notes = pixels.findall("Plane"), list[str]()
    origin, direction = np.zeros(3), np.eye(3)
    # The schema's default for positions is "reference frame", which is no length.
    rows = [
        [_read_number(plane, f"Position{axis}", "", units) for axis in "ZYX"] for plane in planes
    ]
    positions, ks = np.reshape(rows, (-1, 3)), _list_indices(planes, "Z", depth)
    for axis, name in enumerate("ZYX"):
        is_known = ~np.isnan(positions[:, axis] + ks)
        if not is_known.any():
            if any(plane.get(f"Position{name}", "").strip("-0.") for plane in planes):
                notes.append(f"gives Position{name} in no unit of length, so it is not applied.")
            continue
        places, along = positions[is_known, axis], ks[is_known] * (axis == 0)
        first, last = along.argmin(), along.argmax()
        # A stage stands still while a piezo moves the focus. Its position then says nothing of Z.
        if first != last and places[first] == places[last]:
            along = np.zeros_like(along)
        elif first != last:
            step = (places[last] - places[first]) / (along[last] - along[first])
            is_even = np.abs(places - places[first] - step * (along - along[first])) < abs(step) / 2
            sizes[0] = sizes[0] or (to_size(abs(step)) if is_even.all() else None)
            direction[0, 0] = np.sign(step)
        if size := sizes[axis] or (axis == 0 and depth == 1 and sizes[2]):
            expected = along * size * direction[axis, axis]
            origin[axis] = places[first] - expected[first]
            if (miss := np.abs(places - origin[axis] - expected).max()) > size / 2:
                notes.append(
                    f"has planes whose Position{name} is up to {miss:.3g} {units} off the regular "
                    "grid that starts at the first plane. They are placed on that grid."
                )
        else:
            origin[axis] = places[first]
    is_stated = any(sizes) or origin.any()
    return Calibration(
        tuple(sizes), units if is_stated else None, origin.tolist(), direction
    ), notes


def read_time(pixels: Element, count: int) -> xr.Variable | None:
    """Return when each volume began, or else the nominal times. Return None if neither is known."""
    planes = pixels.findall("Plane[@DeltaT]")
    unit = (
        _get_unit(planes[0], "DeltaT", "s") if planes else _get_unit(pixels, "TimeIncrement", "s")
    )
    starts, indices = np.full(count, math.nan), _list_indices(planes, "T", count)
    stamps = np.array([_read_number(plane, "DeltaT", "s", unit) for plane in planes])
    is_listed = ~np.isnan(indices)
    np.fmin.at(starts, indices[is_listed].astype(int), stamps[is_listed])
    if (np.diff(starts) > 0).all():
        time = make_regular_time(count, 0, 1, unit).copy(data=starts)
        time.attrs[DURATION] = infer_duration(starts)
        return time
    step = to_size(_read_number(pixels, "TimeIncrement", "s", unit))
    return make_regular_time(count, float(np.nan_to_num(starts[0])), step, unit) if step else None
