"""Fit new label images to a stored image, and list them in its ``labels`` group."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import xarray as xr

from xvox.formats.microscopy.ome_zarr import multiscale
from xvox.formats.microscopy.ome_zarr.group import Group, as_object, list_label_names, read_group
from xvox.formats.microscopy.ome_zarr.layout import Layout
from xvox.formats.microscopy.ome_zarr.provenance import copy_foreign, trace_array
from xvox.formats.microscopy.ome_zarr.writer import PlannedImage
from xvox.geometry.grid import Grid
from xvox.model.meaning import LABEL_ATTRIBUTE
from xvox.storage import bucket
from xvox.storage.archive import Archive
from xvox.storage.location import Location
from xvox.storage.staging import replace_file
from xvox.storage.transport import Remote

_MAX_DEPTH = 3  # of an image below the root of a plate


def describe_stored_image(array: xr.DataArray) -> tuple[Group, PlannedImage]:
    """Return the group of a newly opened image, and its layout as other tools see it."""
    if (trace := trace_array(array)) is None:
        raise ValueError("it is not an OME-Zarr image. Make one with xvox convert.")
    group = trace.store.group
    if isinstance(group.location.transport, Archive):
        raise ValueError(
            "a zipped store cannot be changed. Unpack it, or save a copy with labels=."
        )
    if LABEL_ATTRIBUTE in group.ome and group.location.parent.name == "labels":
        raise ValueError("it is a label image itself. Name the image that it belongs to.")
    if (group.minor_version, group.zarr_format) not in ((4, 2), (5, 3), (6, 3)):
        raise ValueError("only OME-Zarr 0.4 to 0.6 can state where they lie. Convert it first.")
    axes, shape = multiscale.read_axes(group), array.shape[-3:]
    placements = multiscale.place_levels(
        group, [(1,) * len(axes)] * len(multiscale.list_level_paths(group.entry))
    )
    # Reordering the rows takes the world's axes back to the stored ones.
    levels = [
        Grid(shape, multiscale.to_affine(axes, placement, placements[0])[[*axes.world_rows, 3]])
        for placement in placements
    ]
    volume = array.isel(dict.fromkeys(array.dims[:-3], 0), drop=True)
    layout = Layout.from_array(volume, as_object(copy_foreign(array).get("axes")), levels[0])
    version = f"0.{group.minor_version}"
    return group, PlannedImage(volume, version, layout, None, _read_halvings(levels), {}, {})


def _read_halvings(levels: list[Grid]) -> list[tuple[int, ...]]:
    """Halve each axis that the image's next level shrinks, since xvox downsamples only by two."""
    ratios = (coarse.spacing / fine.spacing for fine, coarse in itertools.pairwise(levels))
    return [tuple(2 if ratio >= 1.4 else 1 for ratio in row) for row in ratios]


def list_stored_names(image: Group) -> list[str]:
    return list_label_names(replace(image, location=_reopen(image.location)))


def register_label_image(image: Group, version: str, name: str) -> None:
    """List a finished label image. The list is read anew, and all else in its group is kept."""
    folder = _reopen(image.location).child("labels")
    is_nested = image.zarr_format == 3
    file = folder.child("zarr.json" if is_nested else ".zattrs")
    empty = {"zarr_format": 3, "node_type": "group"} if is_nested else {}
    document: Any = file.read_json() or empty
    names = list_stored_names(image)
    ome = document.setdefault("attributes", {}).setdefault("ome", {}) if is_nested else document
    ome["labels"] = list(dict.fromkeys([*names, name]))
    if is_nested:
        ome.setdefault("version", image.ome.get("version", version))
    else:
        _write_json(folder.child(".zgroup"), {"zarr_format": 2})
    _write_json(file, document)
    for root, prefix in _walk_up(_reopen(folder)):
        _update_consolidated(_reopen(root), prefix, name, image.zarr_format)


def _walk_up(folder: Location) -> Iterator[tuple[Location, str]]:
    """Yield ``labels`` and each folder of the store above it, with the path from there to it."""
    prefix = ""
    for _ in range(_MAX_DEPTH + 2):
        yield folder, prefix
        if folder.name.lower().endswith(".zarr") or not _is_in_group(folder):
            return
        folder, prefix = folder.parent, f"{folder.name}/{prefix}"


def _is_in_group(folder: Location) -> bool:
    try:
        return bool(read_group(folder.parent) or folder.parent.child(".zgroup").read_json())
    except (PermissionError, ValueError):
        return False  # This is the store's root, and the folder above is not ours to read.


def _update_consolidated(root: Location, prefix: str, name: str, zarr_format: int) -> None:
    """zarr trusts a group's copy of the metadata below it, and would not see the new labels."""
    file = root.child("zarr.json" if zarr_format == 3 else ".zmetadata")
    document = as_object(file.read_json())
    holder = as_object(document.get("consolidated_metadata")) if zarr_format == 3 else document
    if not isinstance(copies := holder.get("metadata"), dict):
        return
    path = prefix + name
    for key in [key for key in copies if f"{key}/".startswith(f"{path}/")]:
        del copies[key]
    label = read_group(root.child(path))
    assert label is not None
    nodes = [path, *(f"{path}/{level}" for level in multiscale.list_level_paths(label.entry))]
    for node in [prefix.rstrip("/"), *nodes]:
        for part in ("zarr.json",) if zarr_format == 3 else (".zgroup", ".zattrs", ".zarray"):
            key = f"{node}/{part}".lstrip("/")
            if (node or zarr_format == 2) and (found := root.child(key).read_json()) is not None:
                found.pop("consolidated_metadata", None)
                copies[node if zarr_format == 3 else key] = found
    _write_json(file, document)


def _reopen(location: Location) -> Location:
    """Return the location without its transport's memory of metadata, which is being edited."""
    if not isinstance(location.transport, Remote):
        return location
    return replace(location, transport=location.transport.start_afresh())


def _write_json(file: Location, document: Any) -> None:
    content = json.dumps(document, indent=2).encode()
    if file.is_local:
        replace_file(Path(file.address), content)
    else:
        bucket.write_bytes(file, content)
