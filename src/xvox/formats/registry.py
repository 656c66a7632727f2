"""Which reader opens which source. Readers are imported on first use."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, cast

from xvox.storage.location import LARGEST_METADATA, Location

if TYPE_CHECKING:
    from xvox.formats.contract import Reader

# Format: (module, name endings).
_FORMATS = {
    "nifti": ("xvox.formats.nifti.reader", (".nii", ".hdr", ".img")),
    "ome-zarr": ("xvox.formats.ome_zarr.reader", (".zarr", ".ozx", ".zip", "zarr.json", ".zattrs")),
    "bricks": ("xvox.formats.kiln.reader", ("volume.json",)),
}


def reader_for(location: Location, format: str | None) -> "Reader":
    if format is not None and format not in _FORMATS:
        raise ValueError(f"xvox reads the formats {list(_FORMATS)}, not {format!r}.")
    if location.is_local and not Path(location.address).exists():
        raise FileNotFoundError(f"{location} does not exist. Check the path.")
    return cast("Reader", importlib.import_module(_FORMATS[format or _format_of(location)][0]))


def _format_of(location: Location) -> str:
    if location.is_local and Path(location.address).is_dir():
        return _format_of_folder(location)
    name = location.name.lower().removesuffix(".gz")
    for format, (_, endings) in _FORMATS.items():
        if name.endswith(endings):
            return format
    if location.is_local:
        raise ValueError(
            f"{location} is not named like a NIfTI file or a zipped store, and is no folder. If "
            "it is NIfTI under another name, pass format='nifti'."
        )
    return _format_of_folder(location)


def _format_of_folder(location: Location) -> str:
    try:
        header = location.child("volume.json").read_if_present(LARGEST_METADATA)
    except PermissionError:
        header = None  # as a bucket says "absent"; a real refusal will come again
    return "ome-zarr" if header is None else "bricks"
