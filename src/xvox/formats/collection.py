"""Convert a whole OME-Zarr plate, well or bioformats2raw collection, image by image."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

import xarray as xr
from tqdm.std import tqdm

from xvox.errors import warn
from xvox.formats.destination import COLLECTION_KEYS, Destination
from xvox.formats.microscopy.ome_zarr import writer
from xvox.formats.microscopy.ome_zarr.group import (
    MAX_IMAGES,
    Group,
    list_images_inside,
    omit,
    open_store,
    read_group,
)
from xvox.formats.registry import detect_format
from xvox.formats.saving import inherit_labels, parse_options, prepare_array
from xvox.storage.location import MAX_METADATA_BYTES, Location
from xvox.storage.target import Target

_OME_XML = "OME/METADATA.ome.xml"
_OME_KEYS = (*COLLECTION_KEYS, "series")


@dataclass(frozen=True)
class Collection:
    """``path`` leads from the store ``source`` to ``group``, and ``images`` lead on from there."""

    source: Location
    path: str
    group: Group
    images: list[str]

    @property
    def is_one_series(self) -> bool:
        """bioformats2raw wraps even a single image, which is of more use unwrapped."""
        return len(self.images) == 1 and {"plate", "well"}.isdisjoint(self.group.ome)


def find_collection(source: Location, format: str | None, image: str | None) -> Collection | None:
    if detect_format(source, format) != "ome-zarr":
        return None
    store, path = open_store(source), (image or "").strip("/")
    group = read_group(store.child(path) if path else store)
    if group is None or COLLECTION_KEYS.isdisjoint(group.ome):
        return None
    images = list(dict.fromkeys(name.strip("/") for name in list_images_inside(group, MAX_IMAGES)))
    if len(images) > MAX_IMAGES:
        raise ValueError(f"{source} holds over {MAX_IMAGES} images. Convert it well by well.")
    for name in images:
        if {"", ".", ".."} & set(name.replace("\\", "/").split("/")) or ":" in name:
            raise ValueError(f"{source} lists the image {name!r}, not a plain path. Correct it.")
    return Collection(source, path, group, images)


def save_collection(
    collection: Collection,
    open_image: Callable[[str], xr.DataArray],
    is_whole: bool,
    target: str,
    overwrite: bool,
    *,
    storage_options: Mapping[str, Any] | None = None,
    **arguments: Any,
) -> None:
    """Save every image under its own path. ``is_whole`` says that they keep their sizes."""
    destination = Destination.parse(target, storage_options, overwrite)
    options = parse_options(destination, "ome-zarr", **arguments)
    version = options.version or writer.DEFAULT_VERSION
    is_zipped = options.is_zipped
    sources = (collection.source.resolved,)
    destination = replace(destination, sources=sources, is_file=is_zipped, is_collection=True)
    with destination.open(destination.check()) as staged:
        store = staged.scratch("store") if is_zipped else staged
        for name in tqdm(collection.images, "Writing", unit="image", disable=not options.progress):
            array = open_image(f"{collection.path}/{name}".lstrip("/"))
            array, own = prepare_array(array, "ome-zarr", destination.name, options)
            array, own = inherit_labels(array, "ome-zarr", replace(own, progress=False))
            writer.write_image(array, store.child(name), own)
        _copy_groups(collection, store, version, is_whole)
        if is_zipped:
            staged.put_file("", writer.zip_store(store, version))
        staged.commit()


def _copy_groups(collection: Collection, store: Target, version: str, is_whole: bool) -> None:
    """Copy the groups above the images. The root is last, so an unfinished copy never opens."""
    root = collection.group
    above = {str(path) for name in collection.images for path in PurePosixPath(name).parents[:-1]}
    if "bioformats2raw.layout" in root.ome:
        xml = root.location.child(_OME_XML).read_if_present(MAX_METADATA_BYTES)
        if xml is not None and is_whole:
            store.put(_OME_XML, xml)
        elif xml is not None:
            warn(f"{_OME_XML} describes the images as they were, so it is left out.")
        if (xml is not None and is_whole) or read_group(root.location.child("OME")):
            above.add("OME")
    for path in sorted(above - set(collection.images), reverse=True):
        _copy_group(read_group(root.location.child(path)), store.child(path), version)
    _copy_group(root, store, version)


def _copy_group(group: Group | None, target: Target, version: str) -> None:
    """Up to version 0.5, ``plate`` and ``well`` state the version themselves."""
    attributes = group.attributes if group else {}
    ome = {key: value for key, value in attributes.items() if key in _OME_KEYS}
    if group and group.ome is not attributes:
        ome = omit(group.ome, ("version",))
    for key in ("plate", "well"):
        if isinstance(ome.get(key), dict):
            stated = {} if version == "0.6" else {"version": version}
            ome[key] = omit(ome[key], ("version",)) | stated
    writer.write_group(target, version, ome, omit(attributes, ("ome", *_OME_KEYS)))
