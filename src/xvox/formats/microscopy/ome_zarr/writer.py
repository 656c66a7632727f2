"""Write an OME-Zarr pyramid, with its label images.
Pack a store into one file, as RFC-9 recommends.
"""

import contextlib
import json
import shutil
import zipfile
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats import extension
from xvox.formats.microscopy.ome_zarr import provenance
from xvox.formats.microscopy.ome_zarr.extension import geometry_keys
from xvox.formats.microscopy.ome_zarr.group import read_group
from xvox.formats.microscopy.ome_zarr.label_images import arrange_like
from xvox.formats.microscopy.ome_zarr.metadata import StoreLayout, multiscale_entry
from xvox.formats.microscopy.ome_zarr.omero import plan_omero
from xvox.formats.microscopy.ome_zarr.provenance import Trace, as_object, trace_array
from xvox.formats.pyramid_writer import PyramidWriter
from xvox.formats.registry import ZIP_ENDINGS
from xvox.formats.writing import SaveOptions, ValueStats, measure_tilt, warn_of_doubts
from xvox.geometry.affines import VOXEL_DIMS, scaling
from xvox.geometry.grid import Grid
from xvox.model.extra_coordinates import COLOR
from xvox.model.meaning import LABEL_MARK
from xvox.model.properties import grid_of, index_of
from xvox.multiscale.chunks import BRICK
from xvox.multiscale.dask_array import is_stored
from xvox.storage.target import Target

_ASK_FOR_06 = 'Save with version="0.6" (--ome-version 0.6), which can state that.'


@dataclass(frozen=True)
class _Image:
    """All that can be refused without reading has been, by the time that one of these exists."""

    array: xr.DataArray
    version: str
    layout: StoreLayout
    channel: Hashable | None
    halvings: list[tuple[int, ...]]
    ome: dict[str, Any]
    beside: dict[str, Any]

    @classmethod
    def of(
        cls,
        array: xr.DataArray,
        trace: Trace | None,
        version: str,
        parent: "_Image | None" = None,
        plain: Grid | None = None,
    ) -> "_Image":
        array, kept = _in_stored_order(array), provenance.foreign_of(array)
        array.attrs = {
            key: value for key, value in array.attrs.items() if key != provenance.FOREIGN_ATTRIBUTE
        }
        axes = as_object(kept.get("axes"))
        if parent is not None and len(axes.keys() & {"z", "y", "x"}) != 2:
            axes = {key: axes[key] for key in axes.keys() - {"z", "y", "x"}}
            axes |= parent.layout.axes_by_world
        layout = StoreLayout.of(array, axes, plain)
        halvings = _halvings(grid_of(array), None if parent is None else len(parent.halvings))
        system = str(kept.get("system") or provenance.DEFAULT_SYSTEM)
        entry = as_object(kept.get("multiscale")) | {"name": _name(array, kept, trace)}
        entry |= multiscale_entry(array, layout, halvings, version, system)
        ome = as_object(kept.get("ome")) | {"multiscales": [entry]}
        pairs = zip(array.dims, layout.others, strict=False)
        channel = next((dim for dim, axis in pairs if axis.get("type") == "channel"), None)
        held: list[Hashable] = [LABEL_MARK]
        inherited: list[str] = [key for key in ("system", "axes") if key in kept]
        inherited += ["name"] if entry["name"] == kept.get("name") else []
        notes: dict[str, Any] = {provenance.INHERITED: inherited} if inherited else {}
        if omero := plan_omero(array, channel, kept.get("omero"), trace):
            ome["omero"], channels = omero, omero["channels"]
            held += [channel] if any("label" in entry for entry in channels) else []
            if COLOR in array.coords and set(array[COLOR].dims) <= {channel}:
                held.append(COLOR)
            else:
                notes["default_colors"] = [f"#{entry['color']}".upper() for entry in channels]
        if LABEL_MARK in array.attrs:
            ome[LABEL_MARK] = _label_keys(array.attrs[LABEL_MARK], version, parent is not None)
        ours = extension.describe(array, geometry_keys(entry), held) | notes
        beside = as_object(kept.get("attributes")) | {extension.KEY: ours}
        return cls(array, version, layout, channel, halvings, ome, beside)

    def write_voxels(self, target: Target, title: str, downsample: str, progress: bool) -> None:
        """This also completes the metadata that depends on the values."""
        zarr_format: Literal[2, 3] = 2 if self.version == "0.4" else 3
        pyramid = PyramidWriter(target, zarr_format, self.layout.names, self.halvings, progress)
        axis = None if self.channel is None else self.array.dims.index(self.channel)
        channels = self.ome.get("omero", {}).get("channels", ())
        stats = ValueStats.of(self.array, axis, target.scratch("stats"))
        method = pyramid.write(self.array, downsample, title, stats if channels else None)
        self.ome["multiscales"][0]["type"] = method
        for number, channel in enumerate(channels):
            channel["window"] = stats.complete(number, channel["window"])
        stats.target.remove()


def write(array: xr.DataArray, target: Target, options: SaveOptions) -> None:
    version, trace = options.version or "0.5", options.trace
    image = _Image.of(array, trace, version)
    _warn_of_unseen(image, trace)
    labels = {name: _label_image(name, label, image) for name, label in options.labels.items()}
    is_zipped = options.path.name.lower().endswith(ZIP_ENDINGS)
    store = target.scratch("store") if is_zipped else target
    # Labels go first, since fractions in lazy labels are found only as they are written.
    for name, label in labels.items():
        group = store.child(f"labels/{name}")
        label.write_voxels(group, "Writing labels", "auto", options.progress)
        _write_group(group, version, label.ome, label.beside)
        for between in Path(name).parents[:-1]:
            _write_group(store.child(f"labels/{between.as_posix()}"), version, {}, {})
    image.write_voxels(store, "Writing", options.downsample, options.progress)
    if labels:
        kept = _foreign_of_labels(trace)
        ome = kept.get("ome", {}) | {"labels": list(labels)}
        _write_group(store.child("labels"), version, ome, kept.get("attributes", {}))
    # The root group comes last, so that an interrupted write leaves nothing that opens.
    _write_group(store, version, image.ome, image.beside)
    if is_zipped:
        target.put_file("", _zip_store(store, version))
    target.commit()


def _name(array: xr.DataArray, kept: dict[str, Any], trace: Trace | None) -> str:
    """An opened array is named after its file. The store's own name stays, unless it is renamed."""
    if trace is None:
        # The values are computed, and so a new image, or else a copy in another format.
        name = kept.get("name") if is_stored(array.data) else None
    elif array.name != trace.store.array_name:
        name = None
    else:
        name = kept.get("name") or trace.store.own_name
    return str(name or array.name or provenance.DEFAULT_NAME)


def _warn_of_unseen(image: _Image, trace: Trace | None) -> None:
    source = trace.store.group.ome["multiscales"] if trace else [{}]
    if len(source) > 1:
        warn(f"The source has {len(source)} multiscales, and only the first is saved.")
    if any((frame := index_of(image.array).frame).terms):
        warn_of_doubts(frame, "OME-Zarr")
    if image.version == "0.6":
        return
    lost = []
    if degrees := measure_tilt(grid_of(image.array)):
        lost.append(f"without its tilt or shear of {degrees:.2g} degrees")
    elif flips := image.layout.unnamed_flips:
        lost.append(f"mirrored along {' and '.join(flips)}")
    if "coordinateSystems" in source[0] and (spaces := list(index_of(image.array).spaces)):
        lost.append(f"without its spaces {spaces}")
    if lost:
        warn(
            f"In OME-Zarr {image.version}, other tools than xvox will see this image "
            f"{', and '.join(lost)}. {_ASK_FOR_06}"
        )


def _label_image(name: str, array: xr.DataArray, parent: _Image) -> _Image:
    try:
        array = arrange_like(array, parent.array).rename(Path(name).name)
    except ValueError as error:
        raise ValueError(f"The labels {name!r} cannot be placed on the image. {error}") from error
    grid = grid_of(array)
    seen = Grid(grid.shape, np.linalg.solve(parent.layout.to_world, grid.index_to_world))
    if degrees := measure_tilt(seen):
        warn(
            f"The labels {name!r} are {degrees:.2g} degrees off their image's axes, so other tools "
            "than xvox will misplace them. Put them on its grid first, with resample_like."
        )
    # Other tools take a label image to be in its image's coordinates.
    plain = Grid(grid.shape, scaling(seen.spacing, seen.index_to_world[:3, 3] + 0.0))
    if np.array_equal(grid.index_to_world, grid_of(parent.array).index_to_world):
        plain = Grid(grid.shape, parent.layout.plain.index_to_world)
    return _Image.of(array, trace_array(array), parent.version, parent, plain)


def _foreign_of_labels(trace: Trace | None) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        if trace and (group := read_group(trace.store.group.location.child("labels"))):
            return provenance.read_foreign(group)
    return {}


def _label_keys(given: Any, version: str, has_parent: bool) -> dict[str, Any]:
    keys = extension.plain_attrs(given if isinstance(given, Mapping) else {}, [])
    keys = {key: keys[key] for key in keys if key not in ("source", "version")}
    keys |= {"source": {"image": "../../"}} if has_parent else {}
    return keys | ({"version": version} if version == "0.4" else {})


def _in_stored_order(array: xr.DataArray) -> xr.DataArray:
    grid_of(array)  # Its refusal of poses names the remedies.
    extra = [dim for dim in array.dims if dim not in ("time", *VOXEL_DIMS)]
    if len(extra) > 1:
        raise ValueError(
            f"OME-Zarr holds time and one channel axis, not {extra}. Select from them with isel."
        )
    return array.transpose("time", *extra, *VOXEL_DIMS, missing_dims="ignore")


def _halvings(grid: Grid, count: int | None) -> list[tuple[int, ...]]:
    """Down to one brick; or ``count`` of them, since labels need as many levels as their image."""
    halvings: list[tuple[int, ...]] = []
    while max(grid.shape) > BRICK if count is None else len(halvings) < count:
        halvings.append(grid.halving_factors(1) or (1, 1, 1))
        grid = grid.coarsened(halvings[-1])
    return halvings


def _write_group(target: Target, version: str, ome: dict[str, Any], beside: dict[str, Any]) -> None:
    files: dict[str, Any] = {".zgroup": {"zarr_format": 2}, ".zattrs": beside | ome}
    if version != "0.4":
        attributes = beside | ({"ome": ome | {"version": version}} if ome else {})
        files = {"zarr.json": {"zarr_format": 3, "node_type": "group", "attributes": attributes}}
    for name, document in files.items():
        target.put(name, json.dumps(document, indent=2).encode())


def _zip_store(store: Target, version: str) -> Path:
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
