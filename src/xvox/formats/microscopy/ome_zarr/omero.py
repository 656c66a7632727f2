"""Read and write the ``omero`` metadata, which holds each channel's label, colour and window."""

import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from xvox.formats.microscopy.ome_zarr.group import as_object, get_list, omit
from xvox.formats.microscopy.ome_zarr.provenance import StoreRegion, match_positions
from xvox.geometry.affines import make_scaling
from xvox.geometry.window import Window
from xvox.model.extra_coordinates import COLOR, choose_channel_colors
from xvox.model.properties import get_index, get_label_steps
from xvox.multiscale.dask_array import get_channel_windows

_ENDS = {"ranges": ("min", "max"), "windows": ("start", "end")}


def read_omero(
    omero: Any, dims: Sequence[str], shape: Sequence[int]
) -> tuple[dict[Hashable, xr.Variable], dict[str, Any]]:
    """Return coordinates, and window fields for a `StoredPyramid`. Any part may be missing."""
    channels = _get_channels(omero)
    axis = dims.index("channel") if "channel" in dims else None
    if len(channels) != (1 if axis is None else shape[axis]):
        return {}, {}
    coords = _to_coordinates(channels, "channel")
    if axis is None:
        coords = {name: coordinate[0] for name, coordinate in coords.items()}
    windows = {
        kind: tuple(_parse_window(channel.get("window"), keys) for channel in channels)
        for kind, keys in _ENDS.items()
    }
    return coords, {**windows, "window_axis": axis}


def _get_channels(omero: Any) -> list[dict[str, Any]]:
    return list(map(as_object, get_list(omero, "channels")))


def _to_coordinates(channels: list[dict[str, Any]], dim: Hashable) -> dict[Hashable, xr.Variable]:
    """Return the labels and colours. If only some channels have a label, the others get ""."""
    coords = {}
    labels = [channel.get("label") for channel in channels]
    if any(isinstance(label, str) for label in labels):
        coords[dim] = xr.Variable([dim], [name if isinstance(name, str) else "" for name in labels])
    if all(colors := list(map(_parse_color, channels))):
        coords[COLOR] = xr.Variable([dim], colors)
    return coords


def _parse_color(channel: dict[str, Any]) -> str | None:
    found = re.fullmatch("#?([0-9A-F]{6})", str(channel.get("color")).upper())
    return f"#{found[1]}" if found else None


def _parse_window(stated: Any, keys: Sequence[str]) -> Window | None:
    ends = map(as_object(stated).get, keys)
    numbers = [end for end in ends if isinstance(end, int | float) and abs(end) < 1e300]
    return Window.between(*numbers) if len(numbers) == 2 and numbers[1] - numbers[0] > 0 else None


def get_stated_windows(array: xr.DataArray, count: int) -> list[dict[str, Any]]:
    """Return the ends that the array's file states for each channel, by ``omero``'s keys."""
    windows: list[dict[str, Any]] = [{} for _ in range(count)]
    for kind, keys in _ENDS.items():
        stated = get_channel_windows(array.data, kind)
        for number, window in enumerate(windows if stated else []):
            if ends := stated[min(number, len(stated) - 1)]:
                window |= zip(keys, (ends.low, ends.high), strict=True)
    return windows


def plan_omero(
    array: xr.DataArray, dim: Hashable | None, foreign: Any, trace: StoreRegion | None
) -> dict[str, Any] | None:
    """Return ``omero`` as far as it is known before reading voxels, or None if it is not needed."""
    omero = as_object(foreign)
    count = array.sizes.get(dim, 1)
    channels = _inherit_channels(array, dim, _get_channels(omero), trace)
    if trace is None:
        for channel, window in zip(channels, get_stated_windows(array, count), strict=True):
            channel |= {"window": window} if window else {}
    named = "channel" if dim is None else dim
    labels = array[named].values.ravel().tolist() if named in array.coords else []
    if len(labels) == count and all(isinstance(label, str) for label in labels):
        for channel, label in zip(channels, labels, strict=True):
            if label or not any(labels):
                channel["label"] = label
    has_colors = COLOR in array.coords and set(array[COLOR].dims) <= {dim}
    if not (omero or any(channels) or has_colors):
        return None
    for channel, color in zip(channels, choose_channel_colors(array, dim), strict=True):
        color = color if has_colors else _parse_color(channel) or color
        if f"#{channel.get('color')}".upper() != color:
            channel["color"] = color[1:]
        channel |= {"color": str(channel["color"]), "window": channel.get("window", {})}
        channel.setdefault("active", True)
    if "rdefs" in omero:
        omero["rdefs"] = _update_defaults(array, as_object(omero["rdefs"]), trace)
    return omero | {"channels": channels}


def _inherit_channels(
    array: xr.DataArray,
    dim: Hashable | None,
    foreign: list[dict[str, Any]],
    trace: StoreRegion | None,
) -> list[dict[str, Any]]:
    """Return the source's entry for each channel. Computed values inherit no window."""
    count = array.sizes.get(dim, 1)
    picks = None
    if trace is not None:
        stored = _get_channels(trace.store.group.ome.get("omero"))
        axis = trace.store.channel_dim
        picks = [0] * count if axis is None else trace.picks[axis]
        picks = picks if len(stored) == trace.store.sizes.get(str(axis), 1) else None
    elif foreign:
        named = "channel" if dim is None else dim
        picks = match_positions(array, named, _to_coordinates(foreign, named), len(foreign))
    if picks is None or len(picks) != count:
        return [{} for _ in range(count)]
    # Labels come from the array's coordinate, which the user may have changed or dropped.
    foreign = [omit(channel, ("label",)) for channel in foreign]
    if trace is None:
        return [dict(foreign[number]) for number in picks]
    foreign = foreign if len(foreign) == len(stored) else [{}] * len(stored)
    return [foreign[number] | _get_display_keys(stored[number]) for number in picks]


def _get_display_keys(channel: dict[str, Any]) -> dict[str, Any]:
    stated = as_object(channel.get("window"))
    unusable = [key for keys in _ENDS.values() if not _parse_window(stated, keys) for key in keys]
    return {"color": channel.get("color"), "window": omit(stated, unusable)}


def _update_defaults(
    array: xr.DataArray, rdefs: dict[str, Any], trace: StoreRegion | None
) -> dict[str, Any]:
    """Keep the default plane and time on the same data, or on the nearest that is left."""
    times: Sequence[int] = range(array.sizes.get("time", 1))
    to_source = make_scaling(*get_label_steps(get_index(array)))
    row = 0
    if trace is not None:
        times = trace.picks.get("time") or times
        row = trace.store.z_axis
        if trace.to_level is not None:
            to_source = np.linalg.solve(trace.store.finest, trace.level.index_to_world)
            to_source = to_source @ trace.to_level
    column = np.abs(to_source[row, :3]).argmax()
    planes = to_source[row, column] * np.arange(array.shape[-3:][column]) + to_source[row, 3]
    for key, positions in (("defaultT", times), ("defaultZ", planes)):
        if type(rdefs.get(key)) is int and abs(rdefs[key]) < 2**62:
            rdefs[key] = int(np.abs(np.subtract(positions, rdefs[key])).argmin())
    return rdefs
