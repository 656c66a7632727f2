"""`add_labels`, which adds label images to an OME-Zarr image that is already stored."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import xarray as xr

from xvox.formats import opening
from xvox.storage.bucket import keep_refusals


def add_labels(
    store: str | os.PathLike[str],
    labels: Mapping[str, xr.DataArray],
    overwrite: bool = False,
    *,
    image: str | None = None,
    chunks: int | Sequence[int] | None = None,
    shards: int | Sequence[int] | None = None,
    compression: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> None:
    """Add label images to an OME-Zarr image, without reading or rewriting any of its voxels.

    Parameters
    ----------
    store : path or URL
        An OME-Zarr of version 0.4 to 0.6, from any tool, in a folder or a bucket.
    labels : dict of VoxelData arrays
        Label images by name, on any grid in the image's world. They get the store's version, and
        as many levels as the image.
    overwrite : bool
        Replace label images that have these names. Others are always kept.
    image : str, optional
        The image's path in a plate or collection, such as ``"A/1/0"``.
    chunks, shards, compression, storage_options, progress : optional
        As for ``da.vox.save``.
    """
    # These import dask, which `import xvox` must not.
    from xvox.formats import saving
    from xvox.formats.destination import Destination
    from xvox.formats.microscopy.ome_zarr import label_groups, writer
    from xvox.formats.microscopy.ome_zarr.label_images import prepare_labels
    from xvox.formats.pyramid_writer import Chunking

    if not isinstance(labels, Mapping):
        raise TypeError("labels must map names to arrays, as in {'nuclei': labels}.")
    top = Destination.parse(store, storage_options, overwrite)
    given = saving.parse_options(
        top, "ome-zarr", chunks=chunks, shards=shards, compression=compression
    )
    array = opening.open(
        store, "ome-zarr", image=image, storage_options=keep_refusals(storage_options)
    )
    try:
        group, parent = label_groups.describe_stored_image(array)
        listed = label_groups.list_stored_names(group)
    except ValueError as error:
        raise ValueError(f"Cannot add labels to {top.name}: {error}") from error
    planned = {}
    for name, label in labels.items():
        label = prepare_labels(saving.check_array(label, top.name), name)
        planned[name] = writer.plan_label_image(name, saving.expand_short_dims(label), parent)
    saving.require_distinct_labels(planned, listed)
    folders = {name: group.location.child(f"labels/{name}") for name in planned}
    places = {name: replace(top, location=at, name=str(at)) for name, at in folders.items()}
    exists = {name: place.check() for name, place in places.items()}
    with contextlib.ExitStack() as stack:
        targets = {name: stack.enter_context(places[name].open(exists[name])) for name in places}
        chunking = Chunking(given.chunks, given.shards, given.compression)
        parts = [(planned[name], targets[name], "auto") for name in planned]
        writer.write_voxels(parts, chunking, progress)
        for name, target in targets.items():
            writer.write_label_group(target, planned[name])
            target.commit()
            label_groups.register_label_image(group, parent.version, name)
