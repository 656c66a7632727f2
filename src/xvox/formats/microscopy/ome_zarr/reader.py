"""The reader contract for OME-Zarr."""

import contextlib
import math
import re
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from xvox.concurrency.cancellation import for_each
from xvox.containers.zarr.layout import METADATA_FILES
from xvox.containers.zarr.source import ZarrSource
from xvox.errors import warn
from xvox.formats import extension
from xvox.formats.base import ImageDescriptor, Reader
from xvox.formats.microscopy.ome_zarr import multiscale
from xvox.formats.microscopy.ome_zarr.extension import extension_of, stored_doubts
from xvox.formats.microscopy.ome_zarr.group import (
    MAX_IMAGES,
    Group,
    image_group,
    images_inside,
    label_names,
    read_group,
    store_at,
)
from xvox.formats.microscopy.ome_zarr.multiscale import TRANSFORMS, Placement
from xvox.formats.microscopy.ome_zarr.omero import read_omero
from xvox.formats.microscopy.ome_zarr.provenance import (
    FOREIGN_ATTRIBUTE,
    Store,
    as_object,
    read_image_foreign,
)
from xvox.formats.microscopy.ome_zarr.systems import (
    Link,
    Parent,
    find_parent,
    frame_of_system,
    linked_spaces,
    read_link,
    spaces_of,
)
from xvox.formats.microscopy.ome_zarr.transforms import Axes
from xvox.formats.microscopy.ome_zarr.validation import check_orientation as check_orientation
from xvox.formats.microscopy.ome_zarr.validation import (
    declared_frame,
    refuse_voxeldata,
    required_image,
)
from xvox.geometry.affines import SAME_PLACE, Floats
from xvox.model.extra_coordinates import COLOR
from xvox.model.frame import Space, WorldFrame, frame_to_frame
from xvox.model.meaning import LABEL_MARK
from xvox.model.time import DURATION, regular_time
from xvox.multiscale.adapters import RearrangedSource, SelectedSource
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid
from xvox.multiscale.source import Selection
from xvox.storage.location import Location

# The types of a multiscale whose levels mix values, as writers name them.
_BLENDING = re.compile("mean|average|gauss|linear|cubic|lanczos|laplac|bin_shrink|area")


def read(location: Location, image: str | None, *, fill_missing: bool = False) -> ImageDescriptor:
    store = store_at(location)
    name = store.name if location.name in ("zarr.json", ".zattrs") else location.name
    name = re.sub(r"(\.ome)?(\.zarr)?(\.ozx|\.zip)?$", "", name)
    group = required_image(location, store, image)
    return read_image(replace(group, is_complete=False) if fill_missing else group, location, name)


def read_image(group: Group, location: Location, name: str) -> ImageDescriptor:
    """``location`` is for messages."""
    ours, plain = extension_of(group), replace(_plain_image(group, location), name=name)
    parent = find_parent(group)
    # The image above a folder of labels may be missing or forbidden.
    is_stray = group.location.parent.name == "labels" and extension.KEY not in group.attributes
    if LABEL_MARK in group.ome or parent or is_stray:
        plain = _as_labels(plain, group)
    if ours is None:
        found = replace(plain, spaces=spaces_of(group.ome["multiscales"][0], group))
    else:
        found = ours.applied(_without_default_colors(plain, group), location)
    matrix = found.pyramid.levels[0].index_to_world
    if kept := read_image_foreign(group, found.dims, matrix, ours is not None):
        found = replace(found, attrs={**found.attrs, FOREIGN_ATTRIBUTE: kept})
    if parent and (link := _link(group, parent)):
        found = _in_world_of(_linked(found, plain, link), parent.group)
    elif parent and ours is None:
        found = _in_world_of(found, parent.group)
    store = _store(
        group, found, None if "name" in kept else group.ome["multiscales"][0].get("name")
    )
    return replace(found, pyramid=replace(found.pyramid, store=store))


def stamp_of(group: Group) -> object:
    """Return what changes when a local image is written anew, but not when attributes are set."""
    finest = group.location.child(multiscale.level_paths(group.ome["multiscales"][0])[0])
    return finest.child(METADATA_FILES[group.zarr_format]).stamp()


def _store(group: Group, image: ImageDescriptor, own_name: object) -> Store:
    names: list[str] | None = [] if LABEL_MARK in image.attrs else None
    if names is None and group.location.is_local:
        # A loaded image may outlive its store, and must then know whether labels were lost.
        with contextlib.suppress(OSError, ValueError):
            names = label_names(group)
    axes = Axes.of(multiscale.listed_axes(group.ome["multiscales"][0], group.minor_version))
    finest = image.pyramid.levels[0]
    return Store(
        group,
        own_name,
        stamp_of(group),
        names,
        image.name,
        dict(zip(image.dims, finest.source.shape, strict=True)),
        image.coords,
        dict(zip(axes.dims, image.dims, strict=True)).get("channel"),
        axes.world_rows.index(0),
        finest.index_to_world,
        image.frame,
    )


def list_label_images(location: Location, image: str | None) -> dict[str, str]:
    """The ``image=`` that opens each label image of an image."""
    store = store_at(location)
    if (group := image_group(store, image)) is None:
        return {}
    inside = group.location.shown.removeprefix(store.shown)
    return {name: f"{inside}/labels/{name}".lstrip("/") for name in label_names(group)}


def list_images(location: Location) -> dict[str, str]:
    """Those of a plate, a well or another collection. A single image lists none."""
    group = read_group(store_at(location))
    if group is None or "multiscales" in group.ome:
        return {}
    refuse_voxeldata(group)
    return dict.fromkeys(images_inside(group, MAX_IMAGES), "an OME-Zarr image")


def _without_default_colors(image: ImageDescriptor, group: Group) -> ImageDescriptor:
    """``omero`` must have colours, so the writer may have made some up."""
    made_up = group.attributes[extension.KEY].get("default_colors")
    if COLOR not in image.coords or image.coords[COLOR].values.ravel().tolist() != made_up:
        return image
    return replace(image, coords={name: one for name, one in image.coords.items() if name != COLOR})


def _as_labels(image: ImageDescriptor, group: Group) -> ImageDescriptor:
    """Blended levels have values that are no labels, so they show level 0's nearest voxels."""
    entry, levels = group.ome["multiscales"][0], image.pyramid.levels
    if _BLENDING.search(str(entry.get("type")).lower()):
        levels = (levels[0], *(_nearest_voxels(levels[0], level) for level in levels[1:]))
    attrs: Any = {LABEL_MARK: group.ome.get(LABEL_MARK) or {}}
    return replace(image, pyramid=replace(image.pyramid, levels=levels), attrs=attrs)


def _nearest_voxels(finest: StoredLevel, level: StoredLevel) -> StoredLevel:
    to_finest, picks = np.linalg.solve(finest.index_to_world, level.index_to_world), []
    for axis, size in enumerate(level.source.shape[-3:]):
        places = np.arange(size) * to_finest[axis, axis] + to_finest[axis, 3]
        last = finest.source.shape[-3:][axis] - 1
        picks.append(np.ceil(places - 0.5 - SAME_PLACE).clip(0, last).astype(int))
    others = (slice(None),) * (len(finest.source.shape) - 3)
    return replace(
        level, source=SelectedSource(Selection.of_all(finest.source).narrowed((*others, *picks)))
    )


def _link(group: Group, parent: Parent) -> Link | None:
    try:
        return read_link(group, parent)
    except ValueError as error:
        cause = str(error).partition(". ")[0]
        warn(f"{group.location} may lie off its image, whose link to it is not applied: {cause}.")
        return None


def _linked(label: ImageDescriptor, plain: ImageDescriptor, link: Link) -> ImageDescriptor:
    """Return the label image in its image's coordinates. ``plain`` has it in its own."""
    levels = tuple(
        replace(level, index_to_world=link.space.matrix @ stated.index_to_world)
        for level, stated in zip(label.pyramid.levels, plain.pyramid.levels, strict=True)
    )
    back = label.pyramid.levels[0].index_to_world @ np.linalg.inv(levels[0].index_to_world)
    spaces = {name: Space(space.matrix @ back, space.frame) for name, space in label.spaces.items()}
    coords = dict(label.coords)
    if "time" in label.dims and link.time_scale > 0:
        time = plain.coords["time"]
        start, step = time.values[0] * link.time_scale, time.attrs[DURATION] * link.time_scale
        coords["time"] = regular_time(time.size, start + link.time_shift, step, link.time_unit)
    frame = replace(link.space.frame, evidence=label.frame.evidence)
    pyramid = replace(label.pyramid, levels=levels)
    return replace(label, pyramid=pyramid, frame=frame, spaces=spaces, coords=coords)


def _in_world_of(label: ImageDescriptor, parent: Group) -> ImageDescriptor:
    """Another tool's labels are in the coordinates that it saw, without our attribute."""
    if ours := extension_of(parent):
        return ours.placed(label, multiscale.finest_matrix(parent))
    evidence = label.frame.evidence.with_doubts(stored_doubts(parent))
    label = replace(label, frame=replace(label.frame, evidence=evidence))
    with contextlib.suppress(ValueError):
        entry = as_object(parent.ome["multiscales"][0])
        if spaces := linked_spaces(entry, parent)[0]:
            listed = multiscale.listed_axes(entry, parent.minor_version)
            to_image = frame_to_frame(label.frame, frame_of_system(listed))
            spaces = {name: Space(s.matrix @ to_image, s.frame) for name, s in spaces.items()}
            return replace(label, spaces={**spaces, **label.spaces})
    return label


def _plain_image(group: Group, location: Location) -> ImageDescriptor:
    entry, version = group.ome["multiscales"][0], group.minor_version
    axes = Axes.of(multiscale.listed_axes(entry, version))
    sources = _sources(group, multiscale.level_paths(entry), len(axes))
    placements = multiscale.level_placements(group, [source.shape for source in sources])
    if multiscale.has_transforms(entry, version):
        _point_out_gaps(group, axes, placements)
    in_order = axes.order == tuple(range(len(axes)))
    levels = tuple(
        StoredLevel(
            source if in_order else RearrangedSource(source, axes.order),
            multiscale.index_to_world(axes, placement, placements[0]),
        )
        for source, placement in zip(sources, placements, strict=True)
    )
    finest = max(range(len(levels)), key=lambda n: math.prod(levels[n].source.shape[-3:]))
    if finest:
        warn(f"{location} lists a coarse level first. Its finest opens with level={finest}.")
    shape = levels[0].source.shape
    coords, windows = read_omero(group.ome.get("omero"), axes.dims, shape)
    if "time" in axes.dims:
        coords["time"] = _time(group, axes, placements[0], shape)
    if extension.KEY not in group.attributes:
        coords |= _custom_coordinates(axes, placements[0], shape)
    frame = _frame(group, location, axes, levels[0].index_to_world)
    return ImageDescriptor(StoredPyramid(levels, **windows), axes.dims, frame, coords)


def _custom_coordinates(
    axes: Axes, finest: Placement, shape: tuple[int, ...]
) -> dict[Hashable, xr.Variable]:
    """An axis of the store's own type, such as one of wavelengths, may have a scale and a unit."""
    coords: dict[Hashable, xr.Variable] = {}
    for dim, axis, size in zip(axes.dims, axes.others, shape, strict=False):
        start, step = finest.translation[axis.position], finest.scale[axis.position]
        if axis.type not in ("time", "channel") and (axis.unit or (start, step) != (0, 1)):
            attrs = {"units": axis.unit} if axis.unit else {}
            coords[dim] = xr.Variable(dim, start + step * np.arange(size), attrs)
    return coords


def _sources(group: Group, paths: list[str], ndim: int) -> list[ZarrSource]:
    sources = {}

    def open_level(path: str) -> None:
        try:
            nested = group.minor_version in (2, 3)
            level = group.location.child(path), group.zarr_format, nested
            sources[path] = ZarrSource(*level, group.file, group.is_complete)
            if len(sources[path].shape) != ndim:
                raise ValueError(f"it has the shape {sources[path].shape} for {ndim} axes")
        except ValueError as error:
            raise ValueError(
                f"its level {path!r} is not a readable Zarr array ({str(error).rstrip('.')}). "
                "Check that the store was copied whole."
            ) from error

    for_each(open_level, paths, 1 if group.location.is_local else group.location.transport.threads)
    return [sources[path] for path in paths]


def _point_out_gaps(group: Group, axes: Axes, placements: list[Placement]) -> None:
    if extension.KEY in group.attributes:
        return
    if axes.units is None:
        stated = {axis.name: axis.unit for axis in axes.space}
        warn(f"{group.location} lacks a unit on an axis, {stated}, so its units are unknown.")
    coarser = any((one.scale != placements[0].scale).any() for one in placements)
    datasets = group.ome["multiscales"][0]["datasets"]
    if coarser and "'translation'" not in str([one[TRANSFORMS] for one in datasets]):
        warn(
            f"{group.location} has scales but no translations. That is right for levels that take "
            "every f-th voxel; if they are averages, they lie (f - 1) / 2 fine voxels off."
        )


def _frame(group: Group, location: Location, axes: Axes, finest: Floats) -> WorldFrame:
    frame = declared_frame(group, location, axes, finest)
    if violations := frame.evidence.violations:
        codes = ", ".join(dict.fromkeys(found.code for found in violations))
        warn(
            f"{location} has an invalid orientation ({codes}), so its anatomy is taken as "
            "unknown. da.vox.validate_orientation() says what to correct."
        )
    return frame


def _time(group: Group, axes: Axes, finest: Placement, shape: tuple[int, ...]) -> xr.Variable:
    axis = axes.others[dim := axes.dims.index("time")]
    start, step = (
        float(np.take(part, axis.position)) for part in (finest.translation, finest.scale)
    )
    time = regular_time(shape[dim], start, step, axis.unit)
    if step > 0 and (np.diff(time.values) > 0).all():
        return time
    warn(f"{group.location} has a time step of {step:g} from {start:g}, so time counts volumes.")
    return regular_time(shape[dim], 0.0, 1.0, None)


READER = Reader(read, check_orientation, list_images, list_label_images)
