"""Write an OME-Zarr pyramid and its labels. All metadata is checked before any voxel is read."""

import contextlib
import json
import shutil
import uuid
import zipfile
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import dask.array
import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats.extension import KEY, attrs_to_json, describe
from xvox.formats.microscopy.ome_zarr import provenance
from xvox.formats.microscopy.ome_zarr.group import as_object, omit, read_group
from xvox.formats.microscopy.ome_zarr.label_images import arrange_like
from xvox.formats.microscopy.ome_zarr.layout import Layout, describe_levels
from xvox.formats.microscopy.ome_zarr.multiscale import describe_geometry
from xvox.formats.microscopy.ome_zarr.omero import plan_omero
from xvox.formats.microscopy.ome_zarr.provenance import StoreRegion, trace_array
from xvox.formats.pyramid_writer import Chunking, PyramidWriter
from xvox.formats.writing import (
    SaveOptions,
    ValueStats,
    measure_tilt,
    to_ome_order,
    warn_uncertain_orientation,
)
from xvox.geometry.affines import WORLD_AXES, make_scaling
from xvox.geometry.grid import Grid
from xvox.model.extra_coordinates import COLOR
from xvox.model.meaning import LABEL_ATTRIBUTE
from xvox.model.properties import get_grid, get_index
from xvox.multiscale.chunks import BRICK
from xvox.multiscale.dask_array import is_stored
from xvox.multiscale.tasks import run_writes
from xvox.storage.target import Target

DEFAULT_VERSION = "0.5"


@dataclass(frozen=True)
class PlannedImage:
    """The plan for one image or label image. ``beside`` has the attributes outside ``ome``."""

    array: xr.DataArray
    version: str
    layout: Layout
    channel: Hashable | None
    halvings: list[tuple[int, ...]]
    ome: dict[str, Any]
    beside: dict[str, Any]

    @classmethod
    def plan(
        cls,
        array: xr.DataArray,
        trace: StoreRegion | None,
        version: str,
        parent: "PlannedImage | None" = None,
        plain: Grid | None = None,
        levels: int | None = None,
    ) -> "PlannedImage":
        array = to_ome_order(array, "OME-Zarr")
        foreign = provenance.copy_foreign(array)
        array.attrs = omit(array.attrs, (provenance.FOREIGN_ATTRIBUTE,))
        axes = as_object(foreign.get("axes"))
        if parent is not None and len(axes.keys() & {"z", "y", "x"}) != 2:
            axes = omit(axes, WORLD_AXES) | parent.layout.axes_by_world
        layout = Layout.from_array(array, axes, plain)
        grid = get_grid(array)
        halvings = _follow_halvings(grid, parent) if parent else _plan_halvings(grid, levels)
        system = str(foreign.get("system") or provenance.DEFAULT_SYSTEM)
        entry = as_object(foreign.get("multiscale")) | {"name": _choose_name(array, foreign, trace)}
        entry |= describe_levels(array, layout, halvings, version, system)
        ome = as_object(foreign.get("ome")) | {"multiscales": [entry]}
        pairs = zip(array.dims, layout.others, strict=False)
        channel = next((dim for dim, axis in pairs if axis.get("type") == "channel"), None)
        held: list[Hashable] = [LABEL_ATTRIBUTE]  # what the standard metadata holds
        inherited: list[str] = [key for key in ("system", "axes") if key in foreign]
        inherited += ["name"] if entry["name"] == foreign.get("name") else []
        notes: dict[str, Any] = {provenance.INHERITED: inherited} if inherited else {}
        if omero := plan_omero(array, channel, foreign.get("omero"), trace):
            ome["omero"] = omero
            channels = omero["channels"]
            held += [channel] if any("label" in entry for entry in channels) else []
            if COLOR in array.coords and set(array[COLOR].dims) <= {channel}:
                held.append(COLOR)
            else:
                notes["default_colors"] = [f"#{entry['color']}".upper() for entry in channels]
        if LABEL_ATTRIBUTE in array.attrs:
            ome[LABEL_ATTRIBUTE] = _describe_label(
                array.attrs[LABEL_ATTRIBUTE], version, parent is not None
            )
        document = describe(array, describe_geometry(entry), held) | notes
        beside = as_object(foreign.get("attributes")) | {KEY: document}
        return cls(array, version, layout, channel, halvings, ome, beside)

    def plan_voxels(
        self, target: Target, downsample: str, chunking: Chunking, progress: bool
    ) -> tuple[Any, Callable[[], None]]:
        """Return the tasks, and a function that completes the metadata from their values."""
        zarr_format: Literal[2, 3] = 2 if self.version == "0.4" else 3
        pyramid = PyramidWriter(
            target, zarr_format, self.layout.names, self.halvings, progress, chunking=chunking
        )
        axis = None if self.channel is None else self.array.dims.index(self.channel)
        channels = self.ome.get("omero", {}).get("channels", ())
        stats = target.scratch(f"stats-{uuid.uuid4().hex}")
        values = ValueStats.from_array(self.array, axis, stats)
        planned = pyramid.plan(self.array, downsample, values if channels else None)

        def finish() -> None:
            self.ome["multiscales"][0]["type"] = planned.finish()
            for number, channel in enumerate(channels):
                channel["window"] = values.complete(number, channel["window"])
            if channels:
                stats.remove()

        return planned.tasks, finish


def write(array: xr.DataArray, target: Target, options: SaveOptions) -> None:
    store = target.scratch("store") if options.is_zipped else target
    write_image(array, store, options)
    if options.is_zipped:
        target.put_file("", zip_store(store, options.version or DEFAULT_VERSION))
    target.commit()


def write_image(array: xr.DataArray, store: Target, options: SaveOptions) -> None:
    version = options.version or DEFAULT_VERSION
    image = PlannedImage.plan(array, options.trace, version, levels=options.levels)
    _warn_of_losses(image, options.trace)
    labels = {name: plan_label_image(name, label, image) for name, label in options.labels.items()}
    if any(_is_derived(label, array) for label in options.labels.values()):
        # A stored array would take new chunks by reading anew, beside the reads for its labels.
        data = array.data
        plain = dask.array.Array(data.dask, data.name, data.chunks, dtype=data.dtype)
        shared = to_ome_order(array.copy(deep=False, data=plain), "OME-Zarr").data
        image = replace(image, array=image.array.copy(deep=False, data=shared))
    parts = [(label, store.child(f"labels/{name}"), "auto") for name, label in labels.items()]
    chunking = Chunking(options.chunks, options.shards, options.compression)
    write_voxels([*parts, (image, store, options.downsample)], chunking, options.progress)
    for name, label in labels.items():
        write_label_group(store.child(f"labels/{name}"), label)
        for between in Path(name).parents[:-1]:
            write_group(store.child(f"labels/{between.as_posix()}"), version, {}, {})
    if labels:
        foreign = _read_labels_foreign(options.trace)
        ome = foreign.get("ome", {}) | {"labels": list(labels)}
        write_group(store.child("labels"), version, ome, foreign.get("attributes", {}))
    # The root group comes last, so that an interrupted write leaves nothing that opens.
    write_group(store, version, image.ome, image.beside)


def write_voxels(
    parts: Sequence[tuple[PlannedImage, Target, str]], chunking: Chunking, progress: bool
) -> None:
    """Write images, each with its ``downsample``, and compute the steps that they share once."""
    planned = [
        image.plan_voxels(target, downsample, chunking, progress)
        for image, target, downsample in parts
    ]
    run_writes([tasks for tasks, _ in planned], "Writing", progress)
    for _, finish in planned:
        finish()


def _is_derived(label: xr.DataArray, image: xr.DataArray) -> bool:
    """Return True if lazy labels are computed from a stored image's own blocks."""
    is_lazy = is_stored(image.data) and label.chunks is not None
    return is_lazy and image.data.name in label.data.dask.layers


def _choose_name(array: xr.DataArray, foreign: dict[str, Any], trace: StoreRegion | None) -> str:
    """Return the store's own name for the image, unless the user has renamed the array."""
    if trace is None:
        # Computed values are a new image. Stored ones are a copy from another format.
        name = foreign.get("name") if is_stored(array.data) else None
    elif array.name != trace.store.array_name:
        name = None
    else:
        name = foreign.get("name") or trace.store.own_name
    return str(name or array.name or provenance.DEFAULT_NAME)


def _warn_of_losses(image: PlannedImage, trace: StoreRegion | None) -> None:
    source = trace.store.group.ome["multiscales"] if trace else [{}]
    if len(source) > 1:
        warn(f"The source has {len(source)} multiscales, and only the first is saved.")
    if any((frame := get_index(image.array).frame).terms):
        warn_uncertain_orientation(frame, "OME-Zarr")
    if image.version == "0.6":
        return
    lost = []
    if degrees := measure_tilt(get_grid(image.array)):
        lost.append(f"without its tilt or shear of {degrees:.2g} degrees")
    elif flips := image.layout.unnamed_flips:
        lost.append(f"mirrored along {' and '.join(flips)}")
    if "coordinateSystems" in source[0] and (spaces := list(get_index(image.array).spaces)):
        lost.append(f"without its spaces {spaces}")
    if lost:
        warn(
            f"In OME-Zarr {image.version}, other tools than xvox will see this image "
            f"{', and '.join(lost)}. "
            'Save with version="0.6" (--ome-version 0.6), which can state that.'
        )


def plan_label_image(name: str, array: xr.DataArray, parent: PlannedImage) -> PlannedImage:
    try:
        array = arrange_like(array, parent.array).rename(Path(name).name)
    except ValueError as error:
        raise ValueError(f"The labels {name!r} cannot be placed on the image. {error}") from error
    grid = get_grid(array)
    seen = Grid(grid.shape, np.linalg.solve(parent.layout.to_world, grid.index_to_world))
    if degrees := measure_tilt(seen):
        warn(
            f"The labels {name!r} are {degrees:.2g} degrees off their image's axes, so other tools "
            "than xvox will misplace them. Put them on its grid first, with resample_like."
        )
    # Other tools take a label image to be in its image's coordinates.
    scale = np.copysign(seen.spacing, np.diag(parent.layout.plain.index_to_world)[:3])
    plain = Grid(grid.shape, make_scaling(scale, seen.index_to_world[:3, 3] + 0.0))
    if np.array_equal(grid.index_to_world, get_grid(parent.array).index_to_world):
        plain = Grid(grid.shape, parent.layout.plain.index_to_world)
    return PlannedImage.plan(array, trace_array(array), parent.version, parent, plain)


def _read_labels_foreign(trace: StoreRegion | None) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        if trace and (group := read_group(trace.store.group.location.child("labels"))):
            return provenance.read_foreign(group)
    return {}


def _describe_label(given: Any, version: str, has_parent: bool) -> dict[str, Any]:
    keys = attrs_to_json(given if isinstance(given, Mapping) else {}, [])
    keys = omit(keys, ("source", "version"))
    keys |= {"source": {"image": "../../"}} if has_parent else {}
    return keys | ({"version": version} if version == "0.4" else {})


def _plan_halvings(grid: Grid, levels: int | None) -> list[tuple[int, ...]]:
    """Halve until one brick is left, or else until there are ``levels`` or one voxel is left."""
    halvings: list[tuple[int, ...]] = []
    while max(grid.shape) > (1 if levels else BRICK) and len(halvings) + 1 != levels:
        halvings.append(grid.choose_halving_factors(1) or (1, 1, 1))
        grid = grid.coarsen(halvings[-1])
    return halvings


def _follow_halvings(grid: Grid, parent: PlannedImage) -> list[tuple[int, ...]]:
    """Give labels as many levels as their image, and the very same ones if they share its shape."""
    is_alike = grid.shape == parent.layout.plain.shape
    halvings: list[tuple[int, ...]] = []
    for factors in parent.halvings:
        halvings.append(factors if is_alike else grid.choose_halving_factors(1) or (1, 1, 1))
        grid = grid.coarsen(halvings[-1])
    return halvings


def write_label_group(target: Target, label: PlannedImage) -> None:
    ome = label.ome
    if not target.location.is_local:
        # "../../" is the default source. At an s3:// URL, ome-zarr-py may follow it without end.
        ome = ome | {LABEL_ATTRIBUTE: omit(ome[LABEL_ATTRIBUTE], ("source",))}
    write_group(target, label.version, ome, label.beside)


def write_group(target: Target, version: str, ome: dict[str, Any], beside: dict[str, Any]) -> None:
    files: dict[str, Any] = {".zgroup": {"zarr_format": 2}, ".zattrs": beside | ome}
    if version != "0.4":
        attributes = beside | ({"ome": ome | {"version": version}} if ome else {})
        files = {"zarr.json": {"zarr_format": 3, "node_type": "group", "attributes": attributes}}
    for name, document in files.items():
        target.put(name, json.dumps(document, indent=2).encode())


def zip_store(store: Target, version: str) -> Path:
    """Zip a store as RFC-9 recommends. Each file is removed once it is packed, to save room."""
    keys = [key.split("/") for key in store.location.list_files()]
    keys.sort(key=lambda parts: (parts[-1] != "zarr.json", len(parts), parts))
    with zipfile.ZipFile(path := store.make_temporary_path(), "w") as archive:
        archive.comment = json.dumps({"ome": {"version": version}}).encode()
        for key in map("/".join, keys):
            member = zipfile.ZipInfo(key)
            member.external_attr = 0o644 << 16
            with (
                store.location.child(key).open() as source,
                archive.open(member, "w", force_zip64=True) as sink,
            ):
                shutil.copyfileobj(source, sink, 2**20)
            store.remove(key)
    return path
