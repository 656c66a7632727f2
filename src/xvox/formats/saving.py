"""Choose a writer, and make sure that saving destroys nothing."""

import os
from pathlib import Path

import xarray as xr

from xvox.formats.ome_zarr.writer import write
from xvox.model.stored import addresses_read
from xvox.model.validate import ensure_voxeldata
from xvox.storage.atomic import replacing_folder
from xvox.storage.location import Location


def save(
    array: xr.DataArray, target: str | os.PathLike[str], format: str | None, overwrite: bool
) -> None:
    location = Location.of(target)
    if format not in (None, "ome-zarr") or not (format or location.name.lower().endswith(".zarr")):
        raise ValueError(
            f"Cannot save {location}: xvox writes OME-Zarr only. "
            "End the name with .ome.zarr, or pass format='ome-zarr'."
        )
    if not location.is_local:
        raise ValueError(f"Cannot save to the URL {location}. Save to a folder, and upload that.")
    array = ensure_voxeldata(array)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"Cannot save {array.dtype} voxels to {location}. Convert them to numbers.")
    folder = Path(location.resolved)
    if folder.exists():
        _check_replaceable(array, folder, location, overwrite)
    with replacing_folder(folder) as draft:
        write(array, draft)


def _check_replaceable(array: xr.DataArray, folder: Path, name: Location, overwrite: bool) -> None:
    if not overwrite:
        raise FileExistsError(f"{name} exists. Pass overwrite=True to replace it.")
    for source in map(Path, addresses_read(array.data)):
        if source.is_relative_to(folder) or folder.is_relative_to(source):
            raise ValueError(f"This array is read from {name}. Save it under another name.")
    is_store = any((folder / key).exists() for key in ("zarr.json", ".zgroup", ".zarray"))
    if not is_store and (folder.is_file() or any(folder.iterdir())):
        raise FileExistsError(
            f"{name} is not a Zarr store, so it is not replaced. Remove it first."
        )
