"""Which reader opens which source. Readers are imported on first use."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, cast

from xvox.storage.location import Location

if TYPE_CHECKING:
    from xvox.formats.contract import Reader

# Format: (module, name endings).
_FORMATS = {
    "nifti": ("xvox.formats.nifti.reader", (".nii", ".hdr", ".img")),
    "ome-zarr": ("xvox.formats.ome_zarr.reader", (".zarr",)),
}


def reader_for(location: Location, format: str | None) -> "Reader":
    if format is not None and format not in _FORMATS:
        raise ValueError(f"xvox reads the formats {list(_FORMATS)}, not {format!r}.")
    if location.is_local and not Path(location.address).exists():
        raise FileNotFoundError(f"{location} does not exist. Check the path.")
    return cast("Reader", importlib.import_module(_FORMATS[format or _format_of(location)][0]))


def _format_of(location: Location) -> str:
    name = location.name.lower().removesuffix(".gz")
    for format, (_, endings) in _FORMATS.items():
        if name.endswith(endings):
            return format
    if location.is_local and Path(location.address).is_file():
        raise ValueError(
            f"{location} is not named like a NIfTI file and is not an OME-Zarr folder, which are "
            "what xvox reads. If it is NIfTI under another name, pass format='nifti'."
        )
    return "ome-zarr"
