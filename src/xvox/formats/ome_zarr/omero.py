"""``omero``: the channels' labels, colours and windows."""

import math
import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.geometry.window import Window
from xvox.model.channels import COLOR, channel_colors
from xvox.model.stored import channel_windows
from xvox.ops.data_range import PERCENTILES


def read_omero(
    omero: Any, dims: Sequence[str], shape: Sequence[int]
) -> tuple[dict[Hashable, xr.Variable], dict[str, Any]]:
    """Coordinates, and the fields of a StoredPyramid. Real stores leave parts out."""
    listed = omero.get("channels") if isinstance(omero, dict) else None
    axis = dims.index("channel") if "channel" in dims else None
    if not isinstance(listed, list) or len(listed) != (1 if axis is None else shape[axis]):
        return {}, {}

    def per_channel(values: list[Any]) -> xr.Variable:
        return xr.Variable((), values[0]) if axis is None else xr.Variable("channel", values)

    channels = [channel if isinstance(channel, dict) else {} for channel in listed]
    coords: dict[Hashable, xr.Variable] = {}
    labels = [channel.get("label") for channel in channels]
    if _are_names(labels):
        coords["channel"] = per_channel(labels)
    found = [re.fullmatch("#?([0-9A-F]{6})", str(one.get("color")).upper()) for one in channels]
    if len(colors := [f"#{color[1]}" for color in found if color]) == len(channels):
        coords[COLOR] = per_channel(colors)
    stated = [channel.get("window") for channel in channels]
    return coords, {
        "windows": tuple(_window(one, "start", "end") for one in stated),
        "ranges": tuple(_window(one, "min", "max") for one in stated),
        "window_axis": axis,
    }


def _are_names(labels: list[Any]) -> bool:
    return all(isinstance(label, str) for label in labels)


def _window(stated: Any, *keys: str) -> Window | None:
    ends = [stated.get(key) for key in keys] if isinstance(stated, dict) else []
    numbers = [end for end in ends if isinstance(end, int | float) and abs(end) < 1e300]
    return Window.between(*numbers) if len(numbers) == 2 and numbers[1] - numbers[0] > 0 else None


def planned_channels(array: xr.DataArray, dim: Hashable | None) -> list[dict[str, Any]]:
    """What is known before the voxels are read; nothing, if the array has nothing to say."""
    named = "channel" if dim is None else dim
    labels = array[named].values.ravel().tolist() if named in array.coords else []
    labels = labels if len(labels) == array.sizes.get(dim, 1) else []
    labels = labels if _are_names(labels) else []
    windows, ranges = (channel_windows(array.data, kind) for kind in ("windows", "ranges"))
    if not (labels or any(windows) or any(ranges) or COLOR in array.coords):
        return []
    channels: list[dict[str, Any]] = []
    for number, color in enumerate(channel_colors(array, dim)):
        window: dict[str, float] = {}
        for stated, keys in ((ranges, ("min", "max")), (windows, ("start", "end"))):
            if stated and (one := stated[min(number, len(stated) - 1)]):
                window |= zip(keys, (one.low, one.high), strict=True)
        label = {"label": labels[number]} if labels else {}
        channels.append({**label, "color": color[1:], "window": window, "active": True})
    return channels


def complete_window(channel: dict[str, Any], coarsest: NDArray[Any]) -> None:
    """The schema wants all four ends."""
    values = np.real(coarsest[np.isfinite(coarsest)]).astype(np.float64)
    values = values if values.size else np.zeros(1)
    low, high = float(values.min()), float(values.max())
    high = high if high > low else math.nextafter(low + 1, math.inf)
    start, end = np.percentile(values, PERCENTILES).tolist()
    start, end = (start, end) if start < end else (low, high)
    window = {"start": start, "end": end} | channel["window"]
    channel["window"] = {"min": min(low, window["start"]), "max": max(high, window["end"])} | window
