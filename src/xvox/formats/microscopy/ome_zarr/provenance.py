"""Trace an array back to the part of the store that it was opened from.

A copy needs that to cut the store's label images and ``omero`` as the image was cut.
Keep a store's metadata that xvox has no use for in one attribute, so that a copy has it too.
"""

import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from xvox.formats import extension
from xvox.formats.microscopy.ome_zarr.group import Group
from xvox.formats.microscopy.ome_zarr.multiscale import TRANSFORMS, listed_axes, systems_of
from xvox.formats.microscopy.ome_zarr.transforms import Axes, Axis
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats, scaling, unit_columns
from xvox.geometry.grid import Grid
from xvox.model.frame import WorldFrame
from xvox.model.meaning import LABEL_MARK
from xvox.model.properties import grid_of, index_of, is_regular, label_steps
from xvox.multiscale.dask_array import is_stored, opened_pyramid
from xvox.multiscale.source import Selection
from xvox.orientation.vocabulary import nearest_world_axes

FOREIGN_ATTRIBUTE = "ome_zarr"
# A key of the xvox attribute. It lists the names that are an earlier store's, and not defaults.
INHERITED = "inherited"

DEFAULT_NAME, DEFAULT_SYSTEM = "image", "intrinsic"
TIME_AXIS, CHANNEL_AXIS = {"name": "t", "type": "time"}, {"name": "c", "type": "channel"}

# These describe the layout of a store, which a copy does not share.
_LAYOUT_KEYS = ("version", "labels", "plate", "well", "scene", "bioformats2raw.layout")
_OME_KEYS = ("multiscales", "omero", LABEL_MARK, *_LAYOUT_KEYS)
_ENTRY_KEYS = ("name", "type", "version", "axes", "datasets", "coordinateSystems", TRANSFORMS)


@dataclass(frozen=True, eq=False, repr=False)
class Store:
    """An image as it was opened. Only of a local store are the label images listed by then.

    ``own_name`` is the multiscale's, unless the array's attribute has that. ``z_axis`` tells which
    of k, j and i is the store's z.
    """

    group: Group
    own_name: object
    stamp: object
    label_names: list[str] | None
    array_name: str | None
    sizes: dict[str, int]
    coords: Mapping[Hashable, xr.Variable]
    channel_dim: str | None
    z_axis: int
    finest: Floats
    frame: WorldFrame


@dataclass(frozen=True, eq=False)
class Trace:
    """``level`` is the stored level that the array is from, in the world of the store.

    ``to_level`` takes the array's positions to that level's. ``picks`` has the stored positions
    along each other dimension of the store. Both have None for what cannot be told.
    """

    store: Store
    level: Grid
    to_level: Floats | None
    picks: dict[str, list[int] | None]


def trace_array(array: xr.DataArray) -> Trace | None:
    """Return None for values that are computed, or from elsewhere.

    ``array`` must be as the user gave it, since restoring a dropped axis hides its selection.
    """
    pyramid = opened_pyramid(array.data, array.encoding)
    if pyramid is None or not isinstance(store := pyramid.store, Store):
        return None
    first, others = pyramid.levels[0], list(store.sizes)[:-3]
    level = Grid(first.source.shape[-3:], first.index_to_world)
    if is_stored(array.data):
        selection = array.data.selection
        picks = {dim: list(pick) for dim, pick in zip(others, selection.picks, strict=False)}
        return Trace(store, level, _selected_positions(array, selection, level), dict(picks))
    # Until the geometry is changed, k, j and i still are the stored positions.
    index = index_of(array)
    is_unmoved = is_regular(array) and np.array_equal(index.voxel_to_world, level.index_to_world)
    found = {dim: match_positions(array, dim, store.coords, store.sizes[dim]) for dim in others}
    return Trace(store, level, scaling(*label_steps(index)) if is_unmoved else None, found)


def _selected_positions(array: xr.DataArray, selection: Selection, level: Grid) -> Floats | None:
    first = len(selection.picks) - 3
    axes = dict(zip(array.dims, selection.axes, strict=True))
    dropped = (axis for axis in range(first, first + 3) if axis not in selection.axes)
    rows = [(axes[dim] if dim in axes else next(dropped, -1)) - first for dim in VOXEL_DIMS]
    if sorted(rows) != [0, 1, 2] or not is_regular(array):
        return None
    matrix = np.diag([0, 0, 0, 1.0])
    agreement = level.index_to_world[:3, :3].T @ grid_of(array).index_to_world[:3, :3]
    for column, row in enumerate(rows):
        pick = selection.picks[first + row]
        if not (isinstance(pick, range) and pick):
            return None
        # One plane has no step, so only the world tells whether it was flipped.
        matrix[row, column] = pick.step if len(pick) > 1 else np.sign(agreement[row, column]) or 1
        matrix[row, 3] = pick.start
    return matrix


def match_positions(
    array: xr.DataArray, dim: Hashable, coords: Mapping[Hashable, xr.Variable], size: int
) -> list[int] | None:
    """Return where the array's entries along ``dim`` are among ``size``, which have ``coords``."""
    for name, coordinate in coords.items():
        if coordinate.dims == (dim,) and name in array.coords:
            known: Sequence[Any] = coordinate.values.tolist()
            positions = {value: position for position, value in enumerate(known)}
            wanted = array[name].values.ravel().tolist()
            fits = len(wanted) == array.sizes.get(dim, 1) and len(positions) == size
            if fits and all(value in positions for value in wanted):
                return [positions[value] for value in wanted]
    return list(range(size)) if array.sizes.get(dim, 1) == size else None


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
