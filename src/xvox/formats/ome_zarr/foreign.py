"""Keep a store's metadata that xvox has no use for in one attribute, so that a copy has it too."""

import json
from collections.abc import Sequence
from typing import Any

import xarray as xr

from xvox.formats import extension
from xvox.formats.ome_zarr.axes import Axes, Axis
from xvox.formats.ome_zarr.group import Group
from xvox.formats.ome_zarr.multiscale import TRANSFORMS, listed_axes, systems_of
from xvox.geometry.affines import WORLD_AXES, Floats, unit_columns
from xvox.model.meaning import LABEL_MARK
from xvox.orientation.derive import nearest_world_axes

FOREIGN_ATTRIBUTE = "ome_zarr"
# A key of the xvox attribute. It lists the names that are an earlier store's, and not defaults.
INHERITED = "inherited"

DEFAULT_NAME, DEFAULT_SYSTEM = "image", "intrinsic"
TIME_AXIS, CHANNEL_AXIS = {"name": "t", "type": "time"}, {"name": "c", "type": "channel"}

# These describe the layout of a store, which a copy does not share.
_LAYOUT_KEYS = ("version", "labels", "plate", "well", "scene", "bioformats2raw.layout")
_OME_KEYS = ("multiscales", "omero", LABEL_MARK, *_LAYOUT_KEYS)
_ENTRY_KEYS = ("name", "type", "version", "axes", "datasets", "coordinateSystems", TRANSFORMS)


def as_object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def foreign_of(array: xr.DataArray) -> dict[str, Any]:
    """Return a copy of the array's attribute that the caller may change."""
    text = json.dumps(array.attrs.get(FOREIGN_ATTRIBUTE), default=str)
    return as_object(json.loads(text))


def read_foreign(group: Group) -> dict[str, Any]:
    """Return the attributes of any group that are neither OME-Zarr's nor ours."""
    is_nested = group.ome is not group.attributes
    own = ("ome", "multiscales", "omero", LABEL_MARK, "labels") if is_nested else _OME_KEYS
    parts = {
        "attributes": _without(group.attributes, (*own, extension.KEY)),
        "ome": _without(group.ome, _OME_KEYS) if is_nested else {},
    }
    return {key: part for key, part in parts.items() if part}


def read_image_foreign(
    group: Group, dims: Sequence[str], matrix: Floats, is_ours: bool
) -> dict[str, Any]:
    """``dims`` and ``matrix`` are those of the opened image."""
    entry = group.ome["multiscales"][0]
    system = next(iter(systems_of(entry))) if "coordinateSystems" in entry else None
    names = {
        "name": entry.get("name") != DEFAULT_NAME and entry.get("name"),
        "system": system != DEFAULT_SYSTEM and system,
        "axes": _unusual_axes(listed_axes(entry, group.minor_version), dims, matrix),
    }
    if is_ours:
        inherited = str(group.attributes[extension.KEY].get(INHERITED))
        names = {key: names[key] for key in names if key in inherited}
    parts = names | {"multiscale": _without(entry, _ENTRY_KEYS), "omero": _unusual_omero(group)}
    return read_foreign(group) | {key: part for key, part in parts.items() if part}


def _without(keys: dict[str, Any], known: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if key not in known}


def _unusual_axes(
    listed: list[dict[str, Any]], dims: Sequence[str], matrix: Floats
) -> dict[str, Any]:
    """Axes of space go by the world axis that they follow, which reorienting does not change."""

    def describe(axis: Axis) -> dict[str, Any]:
        kind = {"type": axis.type} if axis.type else {}
        return _without(listed[axis.position], ("type", "unit", "orientation")) | kind

    axes = Axes.of(listed)
    others = {dim: describe(axis) for dim, axis in zip(dims, axes.others, strict=False)}
    found = {dim: axis for dim, axis in others.items() if axis not in (TIME_AXIS, CHANNEL_AXIS)}
    rows = nearest_world_axes(unit_columns(matrix))[-len(axes.space) :]
    space = {WORLD_AXES[row]: describe(axis) for row, axis in zip(rows, axes.space, strict=True)}
    is_usual = list(space.values()) == [{"name": name, "type": "space"} for name in WORLD_AXES]
    return found if is_usual else found | space


def _unusual_omero(group: Group) -> dict[str, Any]:
    """Windows are left out, since xarray copies attributes onto results that they do not suit."""
    omero = as_object(group.ome.get("omero"))
    listed = omero["channels"] if isinstance(omero.get("channels"), list) else []
    channels = [_without(as_object(channel), ("window",)) for channel in listed]
    for channel in channels:
        if channel.get("active") is True:
            del channel["active"]
    has_more = any(channel.keys() - {"label", "color"} for channel in channels)
    return _without(omero, ("channels",)) | ({"channels": channels} if has_more else {})
