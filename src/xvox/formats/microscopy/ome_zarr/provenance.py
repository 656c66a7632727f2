"""Remember what a copy of an OME-Zarr image inherits from its store.

A `StoreRegion` tells which part of the store an array is, so that label images and ``omero`` can be
cut to match. *Foreign* metadata, which xvox does not interpret, travels in ``attrs["ome_zarr"]``.
"""

import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from xvox.formats.extension import KEY
from xvox.formats.microscopy.ome_zarr.group import Group, as_object, get_list, omit
from xvox.formats.microscopy.ome_zarr.multiscale import Axes, Axis, get_systems, list_axes
from xvox.formats.microscopy.ome_zarr.transforms import TRANSFORMS
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats, make_scaling, unit_columns
from xvox.geometry.grid import Grid
from xvox.model.frame import WorldFrame
from xvox.model.meaning import LABEL_ATTRIBUTE
from xvox.model.properties import get_grid, get_index, get_label_steps, is_regular
from xvox.multiscale.dask_array import find_opened_pyramid, is_stored
from xvox.multiscale.source import Selection
from xvox.orientation.vocabulary import nearest_world_axes

FOREIGN_ATTRIBUTE = "ome_zarr"
# A key of the xvox attribute. It lists which of "name", "system" and "axes" were copied from a
# source store.
INHERITED = "inherited"

DEFAULT_NAME, DEFAULT_SYSTEM = "image", "intrinsic"
TIME_AXIS, CHANNEL_AXIS = {"name": "t", "type": "time"}, {"name": "c", "type": "channel"}

# These describe the layout of a store, which a copy does not share.
_LAYOUT_KEYS = ("version", "labels", "plate", "well", "scene", "bioformats2raw.layout")
_OME_KEYS = ("multiscales", "omero", LABEL_ATTRIBUTE, *_LAYOUT_KEYS)
_ENTRY_KEYS = ("name", "type", "version", "axes", "datasets", "coordinateSystems", TRANSFORMS)


@dataclass(frozen=True, eq=False, repr=False)
class OpenedImage:
    """An image as it was opened. ``label_names`` is None if the store is remote, or listing them
    failed.

    ``own_name`` is the multiscale's name, or None if ``attrs["ome_zarr"]`` has it. ``z_axis`` tells
    which of k, j and i is the store's z. ``finest`` is the affine of level 0.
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
class StoreRegion:
    """An array's position in its store. ``level`` is the grid of the level that it was read from.

    ``to_level`` maps the array's positions to that level's. ``picks`` has the stored positions
    along each non-spatial dimension of the store. ``to_level``, or a pick, is None if unknown.
    """

    store: OpenedImage
    level: Grid
    to_level: Floats | None
    picks: dict[str, list[int] | None]


def trace_array(array: xr.DataArray) -> StoreRegion | None:
    """Locate an array in its store. Return None after arithmetic, or if not from OME-Zarr.

    ``array`` must be as the user gave it, since `ensure_voxeldata` may add an axis, which loses the
    stored selection.
    """
    pyramid = find_opened_pyramid(array.data, array.encoding)
    if pyramid is None or not isinstance(store := pyramid.store, OpenedImage):
        return None
    first = pyramid.levels[0]
    others = list(store.sizes)[:-3]
    level = Grid(first.source.shape[-3:], first.index_to_world)
    if is_stored(array.data):
        selection = array.data.selection
        picks = {dim: list(pick) for dim, pick in zip(others, selection.picks, strict=False)}
        return StoreRegion(store, level, _trace_selection(array, selection, level), dict(picks))
    # Until the geometry is changed, the index labels are the stored positions.
    index = get_index(array)
    is_unmoved = is_regular(array) and np.array_equal(index.voxel_to_world, level.index_to_world)
    found = {dim: match_positions(array, dim, store.coords, store.sizes[dim]) for dim in others}
    return StoreRegion(
        store, level, make_scaling(*get_label_steps(index)) if is_unmoved else None, found
    )


def _trace_selection(array: xr.DataArray, selection: Selection, level: Grid) -> Floats | None:
    first = len(selection.picks) - 3
    axes = dict(zip(array.dims, selection.axes, strict=True))
    dropped = (axis for axis in range(first, first + 3) if axis not in selection.axes)
    rows = [(axes[dim] if dim in axes else next(dropped, -1)) - first for dim in VOXEL_DIMS]
    if sorted(rows) != [0, 1, 2] or not is_regular(array):
        return None
    matrix = np.diag([0, 0, 0, 1.0])
    agreement = level.index_to_world[:3, :3].T @ get_grid(array).index_to_world[:3, :3]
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
    """Find each entry's stored position by its coordinates, or else by the sizes being equal."""
    for name, coordinate in coords.items():
        if coordinate.dims == (dim,) and name in array.coords:
            known: Sequence[Any] = coordinate.values.tolist()
            positions = {value: position for position, value in enumerate(known)}
            wanted = array[name].values.ravel().tolist()
            fits = len(wanted) == array.sizes.get(dim, 1) and len(positions) == size
            if fits and all(value in positions for value in wanted):
                return [positions[value] for value in wanted]
    return list(range(size)) if array.sizes.get(dim, 1) == size else None


def copy_foreign(array: xr.DataArray) -> dict[str, Any]:
    """Return a copy of the array's foreign metadata, which the caller may change."""
    return as_object(json.loads(json.dumps(array.attrs.get(FOREIGN_ATTRIBUTE), default=str)))


def read_foreign(group: Group) -> dict[str, Any]:
    """Return the attributes of any group that are neither OME-Zarr's nor xvox's."""
    is_nested = group.ome is not group.attributes
    own = ("ome", "multiscales", "omero", LABEL_ATTRIBUTE, "labels") if is_nested else _OME_KEYS
    parts = {
        "attributes": omit(group.attributes, (*own, KEY)),
        "ome": omit(group.ome, _OME_KEYS) if is_nested else {},
    }
    return {key: part for key, part in parts.items() if part}


def read_image_foreign(
    group: Group, dims: Sequence[str], matrix: Floats, has_extension: bool
) -> dict[str, Any]:
    """Return an image's foreign metadata. ``dims`` and ``matrix`` describe the opened image."""
    entry = group.entry
    system = next(iter(get_systems(entry))) if "coordinateSystems" in entry else None
    names = {
        "name": entry.get("name") != DEFAULT_NAME and entry.get("name"),
        "system": system != DEFAULT_SYSTEM and system,
        "axes": _find_unusual_axes(list_axes(entry, group.minor_version), dims, matrix),
    }
    if has_extension:
        inherited = str(group.attributes[KEY].get(INHERITED))
        names = {key: names[key] for key in names if key in inherited}
    parts = names | {"multiscale": omit(entry, _ENTRY_KEYS), "omero": _find_unusual_omero(group)}
    return read_foreign(group) | {key: part for key, part in parts.items() if part}


def _find_unusual_axes(
    listed: list[dict[str, Any]], dims: Sequence[str], matrix: Floats
) -> dict[str, Any]:
    """Describe non-default axes. Spatial ones are keyed by world axis, to survive reorienting."""

    def describe(axis: Axis) -> dict[str, Any]:
        kind = {"type": axis.type} if axis.type else {}
        return omit(listed[axis.position], ("type", "unit", "orientation")) | kind

    axes = Axes.from_json(listed)
    others = {dim: describe(axis) for dim, axis in zip(dims, axes.others, strict=False)}
    found = {dim: axis for dim, axis in others.items() if axis not in (TIME_AXIS, CHANNEL_AXIS)}
    rows = nearest_world_axes(unit_columns(matrix))[-len(axes.space) :]
    space = {WORLD_AXES[row]: describe(axis) for row, axis in zip(rows, axes.space, strict=True)}
    is_usual = list(space.values()) == [{"name": name, "type": "space"} for name in WORLD_AXES]
    return found if is_usual else found | space


def _find_unusual_omero(group: Group) -> dict[str, Any]:
    """Return the ``omero`` keys that xvox cannot rebuild, except windows, which go stale."""
    omero = as_object(group.ome.get("omero"))
    channels = [omit(as_object(entry), ("window",)) for entry in get_list(omero, "channels")]
    for channel in channels:
        if channel.get("active") is True:
            del channel["active"]
    has_more = any(channel.keys() - {"label", "color"} for channel in channels)
    return omit(omero, ("channels",)) | ({"channels": channels} if has_more else {})
