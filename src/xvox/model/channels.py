"""The colours of channels, which an array keeps in its ``color`` coordinate."""

import colorsys
from collections.abc import Hashable
from typing import Any

import xarray as xr

COLOR = "color"
# An attribute. "MONOCHROME1" asks for the lowest value to be shown as white.
PHOTOMETRIC = "photometric_interpretation"

_RGB = {"R": "#FF0000", "G": "#00FF00", "B": "#0000FF", "A": "#000000"}
# Green and magenta first, which all kinds of colour vision tell apart.
_PALETTE = ("#00FF00", "#FF00FF", "#00FFFF", "#FFFF00", "#FF0000", "#0000FF")


def channel_dim(array: xr.DataArray) -> Hashable | None:
    """The dimension that is named like channels, or else has colours."""
    named = [dim for dim in array.dims if str(dim).lower() in ("channel", "c", "rgb", "rgba")]
    colored = array[COLOR].dims if COLOR in array.coords else ()
    return next((dim for dim in (*named, *colored) if dim in array.dims[:-3]), None)


def color_parts(array: xr.DataArray, dim: Hashable) -> str:
    """Such as ``"RGB"`` if the channels are the parts of a colour, and else nothing."""
    if str(dim).lower() in ("rgb", "rgba") and dim not in array.coords:
        return {3: "RGB", 4: "RGBA"}.get(array.sizes[dim], "")
    names = [str(label).upper() for label in array[dim].values.tolist()]
    whole = set(names) <= {*_RGB, "RED", "GREEN", "BLUE", "ALPHA"}
    parts = "".join(name[0] for name in names) if whole else ""
    return parts if sorted(parts) in (list("BGR"), list("ABGR")) else ""


def channel_colors(array: xr.DataArray, dim: Hashable | None) -> list[str]:
    """As ``#RRGGBB``, one for each entry of ``dim``, or one in all without it."""
    count = 1 if dim is None else array.sizes[dim]
    if COLOR in array.coords and set(array[COLOR].dims) <= {dim}:
        stated = [_hexadecimal(color) for color in array[COLOR].values.ravel().tolist()]
        return stated * (count // len(stated))
    if dim is not None and (parts := color_parts(array, dim)):
        return [_RGB[part] for part in parts]
    if count == 3:
        return list(_RGB.values())[:3]
    if count <= len(_PALETTE):
        return ["#FFFFFF"] if count == 1 else list(_PALETTE[:count])
    return [_hexadecimal(colorsys.hsv_to_rgb(n / count, 1.0, 1.0)) for n in range(count)]


def _hexadecimal(color: Any) -> str:
    from cmap import Color

    try:
        return Color(color).hex[:7].upper()
    except (TypeError, ValueError):
        raise ValueError(
            f"The coordinate {COLOR!r} has {color!r}. Use colours such as 'red' or '#00FF00'."
        ) from None
