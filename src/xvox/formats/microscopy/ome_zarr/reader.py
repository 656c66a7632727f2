"""Open an OME-Zarr image or label image, reading only its metadata.

The standard metadata gives a *plain* image, as other tools see it. The ``xvox`` attribute then
refines it, and a label image is moved into the world of its image.
"""

import contextlib
import math
import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from xvox.concurrency.cancellation import for_each
from xvox.containers.zarr.layout import METADATA_FILES
from xvox.containers.zarr.source import ZarrSource
from xvox.errors import warn
from xvox.formats.bare import BareArray
from xvox.formats.base import ImageDescriptor, Reader
from xvox.formats.calibration import Spacing
from xvox.formats.extension import KEY
from xvox.formats.microscopy.ome_zarr import multiscale, systems, validation
from xvox.formats.microscopy.ome_zarr.group import (
    MAX_IMAGES,
    Group,
    as_object,
    find_image_group,
    list_images_inside,
    list_label_names,
    omit,
    open_store,
    read_group,
)
from xvox.formats.microscopy.ome_zarr.multiscale import Axes, Placement
from xvox.formats.microscopy.ome_zarr.omero import read_omero
from xvox.formats.microscopy.ome_zarr.provenance import (
    FOREIGN_ATTRIBUTE,
    OpenedImage,
    read_image_foreign,
)
from xvox.formats.microscopy.ome_zarr.systems import Link, Parent
from xvox.formats.microscopy.ome_zarr.transforms import TRANSFORMS
from xvox.geometry.affines import SAME_PLACE, Floats
from xvox.model.extra_coordinates import COLOR
from xvox.model.frame import Space, WorldFrame, frame_to_frame
from xvox.model.meaning import LABEL_ATTRIBUTE
from xvox.model.time import DURATION, make_regular_time
from xvox.multiscale.adapters import RearrangedSource, SelectedSource
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid
from xvox.multiscale.source import Selection
from xvox.storage.location import Location

# The types of a multiscale whose levels mix values, as writers name them.
_BLENDING = re.compile("mean|average|gauss|linear|cubic|lanczos|laplac|bin_shrink|area")


def read(
    location: Location,
    image: str | None,
    *,
    fill_missing: bool = False,
    spacing: Spacing = None,
    units: str | None = None,
    dims: Sequence[str] | None = None,
) -> ImageDescriptor:
    store = open_store(location)
    name = store.name if location.name in ("zarr.json", ".zattrs") else location.name
    name = re.sub(r"(\.ome)?(\.zarr)?(\.ozx|\.zip)?$", "", name)
    group = validation.find_ome_group(store, image)
    if array := validation.find_plain_array(store, image, group):
        source = ZarrSource(array.location, array.group.zarr_format)
        names = ["" if dim == "None" else dim for dim in array.dims]
        bare = BareArray(source, names, array.location.name if image else name)
        return bare.describe(location, "ome-zarr", spacing, units, dims)
    group = validation.require_multiscales(location, store, image, group)
    if not (spacing is None and units is None and dims is None):
        raise TypeError(
            f"{location} is an OME-Zarr image, which states its own geometry. spacing=, units= "
            "and dims= are for plain arrays."
        )
    return read_image(replace(group, is_complete=False) if fill_missing else group, location, name)


def read_image(group: Group, location: Location, name: str) -> ImageDescriptor:
    """Describe the image in a group. ``location`` is used in messages."""
    extension = multiscale.read_extension(group)
    plain = replace(_read_plain_image(group, location), name=name)
    parent = systems.find_parent(group)
    # The image above a folder of labels may be missing or forbidden.
    is_stray = group.location.parent.name == "labels" and KEY not in group.attributes
    if LABEL_ATTRIBUTE in group.ome or parent or is_stray:
        plain = _as_labels(plain, group)
    if extension is None:
        spaces, skipped = systems.read_spaces(group.entry, group)
        for message in skipped:
            warn(f"{group.location}: {message}")
        found = replace(plain, spaces=spaces)
    else:
        found = extension.apply(_drop_default_colors(plain, group), location)
    matrix = found.pyramid.levels[0].index_to_world
    if foreign := read_image_foreign(group, found.dims, matrix, extension is not None):
        found = replace(found, attrs={**found.attrs, FOREIGN_ATTRIBUTE: foreign})
    if parent and (link := _try_read_link(group, parent)):
        found = _move_to_parent(_apply_link(found, plain, link), parent.group)
    elif parent and extension is None:
        found = _move_to_parent(found, parent.group)
    store = _describe_store(group, found, None if "name" in foreign else group.entry.get("name"))
    return replace(found, pyramid=replace(found.pyramid, store=store))


def read_stamp(group: Group) -> object:
    """Return what changes when a local image is written anew, but not when attributes are set."""
    finest = group.location.child(multiscale.list_level_paths(group.entry)[0])
    return finest.child(METADATA_FILES[group.zarr_format]).stamp()


def _describe_store(group: Group, image: ImageDescriptor, own_name: object) -> OpenedImage:
    names: list[str] | None = [] if LABEL_ATTRIBUTE in image.attrs else None
    if names is None and group.location.is_local:
        # A loaded image may outlive its store, and must then know whether labels were lost.
        with contextlib.suppress(OSError, ValueError):
            names = list_label_names(group)
    axes = multiscale.read_axes(group)
    finest = image.pyramid.levels[0]
    return OpenedImage(
        group,
        own_name,
        read_stamp(group),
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
    """Map the name of each label image to the ``image=`` that opens it."""
    store = open_store(location)
    if (group := find_image_group(store, image)) is None:
        return {}
    inside = group.location.shown.removeprefix(store.shown)
    return {name: f"{inside}/labels/{name}".lstrip("/") for name in list_label_names(group)}


def list_images(location: Location) -> dict[str, str]:
    """List the images of a plate, a well or another collection. A single image lists none."""
    group = read_group(open_store(location))
    if group is None or "multiscales" in group.ome:
        return {}
    validation.refuse_voxeldata(group)
    return dict.fromkeys(list_images_inside(group, MAX_IMAGES), "an OME-Zarr image")


def _drop_default_colors(image: ImageDescriptor, group: Group) -> ImageDescriptor:
    """Drop the colours that the writer made up because ``omero`` requires some."""
    made_up = group.attributes[KEY].get("default_colors")
    if COLOR not in image.coords or image.coords[COLOR].values.ravel().tolist() != made_up:
        return image
    return replace(image, coords=omit(image.coords, (COLOR,)))


def _as_labels(image: ImageDescriptor, group: Group) -> ImageDescriptor:
    """Mark a label image. Averaged levels hold false labels, so sample them from level 0."""
    levels = image.pyramid.levels
    if _BLENDING.search(str(group.entry.get("type")).lower()):
        levels = (levels[0], *(_sample_nearest(levels[0], level) for level in levels[1:]))
    attrs: dict[Hashable, Any] = {LABEL_ATTRIBUTE: group.ome.get(LABEL_ATTRIBUTE) or {}}
    return replace(image, pyramid=replace(image.pyramid, levels=levels), attrs=attrs)


def _sample_nearest(finest: StoredLevel, level: StoredLevel) -> StoredLevel:
    to_finest = np.linalg.solve(finest.index_to_world, level.index_to_world)
    picks = []
    for axis, size in enumerate(level.source.shape[-3:]):
        places = np.arange(size) * to_finest[axis, axis] + to_finest[axis, 3]
        last = finest.source.shape[-3:][axis] - 1
        picks.append(np.ceil(places - 0.5 - SAME_PLACE).clip(0, last).astype(int))
    others = (slice(None),) * (len(finest.source.shape) - 3)
    selection = Selection.from_source(finest.source).narrow((*others, *picks))
    return replace(level, source=SelectedSource(selection))


def _try_read_link(group: Group, parent: Parent) -> Link | None:
    try:
        return systems.read_link(group, parent)
    except ValueError as error:
        cause = str(error).partition(". ")[0]
        warn(f"{group.location} may lie off its image, whose link to it is not applied: {cause}.")
        return None


def _apply_link(label: ImageDescriptor, plain: ImageDescriptor, link: Link) -> ImageDescriptor:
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
        coords["time"] = make_regular_time(time.size, start + link.time_shift, step, link.time_unit)
    frame = replace(link.space.frame, evidence=label.frame.evidence)
    pyramid = replace(label.pyramid, levels=levels)
    return replace(label, pyramid=pyramid, frame=frame, spaces=spaces, coords=coords)


def _move_to_parent(label: ImageDescriptor, parent: Group) -> ImageDescriptor:
    """Move labels into their image's world. Other tools place them on the plain image."""
    if extension := multiscale.read_extension(parent):
        return extension.place(label, multiscale.read_finest_affine(parent))
    evidence = label.frame.evidence.with_doubts(multiscale.read_uncertainty(parent))
    label = replace(label, frame=replace(label.frame, evidence=evidence))
    with contextlib.suppress(ValueError):
        entry = as_object(parent.entry)
        if spaces := systems.read_spaces(entry, parent)[0]:
            listed = multiscale.list_axes(entry, parent.minor_version)
            to_image = frame_to_frame(label.frame, systems.to_frame(listed))
            spaces = {name: Space(s.matrix @ to_image, s.frame) for name, s in spaces.items()}
            return replace(label, spaces={**spaces, **label.spaces})
    return label


def _read_plain_image(group: Group, location: Location) -> ImageDescriptor:
    axes = multiscale.read_axes(group)
    sources = _open_levels(group, multiscale.list_level_paths(group.entry), len(axes))
    placements = multiscale.place_levels(group, [source.shape for source in sources])
    if multiscale.has_transforms(group):
        _warn_of_omissions(group, axes, placements)
    in_order = axes.order == tuple(range(len(axes)))
    levels = tuple(
        StoredLevel(
            source if in_order else RearrangedSource(source, axes.order),
            multiscale.to_affine(axes, placement, placements[0]),
        )
        for source, placement in zip(sources, placements, strict=True)
    )
    finest = max(range(len(levels)), key=lambda n: math.prod(levels[n].source.shape[-3:]))
    if finest:
        warn(f"{location} lists a coarse level first. Its finest opens with level={finest}.")
    shape = levels[0].source.shape
    coords, windows = read_omero(group.ome.get("omero"), axes.dims, shape)
    if "time" in axes.dims:
        coords["time"] = _read_time(group, axes, placements[0], shape)
    if KEY not in group.attributes:
        coords |= _read_custom_coordinates(axes, placements[0], shape)
    frame = _read_frame(group, location, axes, levels[0].index_to_world)
    return ImageDescriptor(StoredPyramid(levels, **windows), axes.dims, frame, coords)


def _read_custom_coordinates(
    axes: Axes, finest: Placement, shape: tuple[int, ...]
) -> dict[Hashable, xr.Variable]:
    """Return coordinates for the custom axes, such as wavelength, that have a scale or a unit."""
    coords: dict[Hashable, xr.Variable] = {}
    for dim, axis, size in zip(axes.dims, axes.others, shape, strict=False):
        start, step = finest.translation[axis.position], finest.scale[axis.position]
        if axis.type not in ("time", "channel") and (axis.unit or (start, step) != (0, 1)):
            attrs = {"units": axis.unit} if axis.unit else {}
            coords[dim] = xr.Variable(dim, start + step * np.arange(size), attrs)
    return coords


def _open_levels(group: Group, paths: list[str], ndim: int) -> list[ZarrSource]:
    sources = {}

    def open_level(path: str) -> None:
        try:
            nested = group.minor_version in (2, 3)
            sources[path] = ZarrSource(
                group.location.child(path), group.zarr_format, nested, group.file, group.is_complete
            )
            if len(sources[path].shape) != ndim:
                raise ValueError(f"it has the shape {sources[path].shape} for {ndim} axes")
        except ValueError as error:
            raise ValueError(
                f"its level {path!r} is not a readable Zarr array ({str(error).rstrip('.')}). "
                "Check that the store was copied whole."
            ) from error

    for_each(open_level, paths, group.location.request_threads)
    return [sources[path] for path in paths]


def _warn_of_omissions(group: Group, axes: Axes, placements: list[Placement]) -> None:
    if KEY in group.attributes:
        return
    if axes.units is None:
        stated = {axis.name: axis.unit for axis in axes.space}
        warn(f"{group.location} lacks a unit on an axis, {stated}, so its units are unknown.")
    coarser = any((level.scale != placements[0].scale).any() for level in placements)
    transforms = [dataset[TRANSFORMS] for dataset in group.entry["datasets"]]
    if coarser and "'translation'" not in str(transforms):
        warn(
            f"{group.location} has scales but no translations. That is right for levels that take "
            "every f-th voxel; if they are averages, they lie (f - 1) / 2 fine voxels off."
        )


def _read_frame(group: Group, location: Location, axes: Axes, finest: Floats) -> WorldFrame:
    frame = validation.read_declared_frame(group, location, axes, finest)
    if violations := frame.evidence.violations:
        codes = ", ".join(dict.fromkeys(found.code for found in violations))
        warn(
            f"{location} has an invalid orientation ({codes}), so its anatomy is taken as "
            "unknown. da.vox.validate_orientation() says what to correct."
        )
    return frame


def _read_time(group: Group, axes: Axes, finest: Placement, shape: tuple[int, ...]) -> xr.Variable:
    dim = axes.dims.index("time")
    axis = axes.others[dim]
    start, step = float(finest.translation[axis.position]), float(finest.scale[axis.position])
    time = make_regular_time(shape[dim], start, step, axis.unit)
    if step > 0 and (np.diff(time.values) > 0).all():
        return time
    warn(f"{group.location} has a time step of {step:g} from {start:g}, so time counts volumes.")
    return make_regular_time(shape[dim], 0.0, 1.0, None)


READER = Reader(read, validation.check_orientation, list_images, list_label_images)
