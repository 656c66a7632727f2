"""Which reader opens which source. Readers are imported on first use."""

import contextlib
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, cast

from xvox.flow.drafts import find_leftovers
from xvox.storage.location import MAX_METADATA_BYTES, Location

if TYPE_CHECKING:
    from xvox.formats.contract import Reader, Signs
    from xvox.orientation.report import OrientationReport

# The package of each format. Of those that share a name ending or a sign, the first is tried.
FORMATS = {
    "nifti": "nifti",
    "analyze": "analyze",
    "ome-zarr": "ome_zarr",
    "voxeldata": "voxeldata",
    "bricks": "kiln",
    "nrrd": "nrrd",
    "minc": "minc",
    "svs": "svs",
    "scan": "scan",
    "echoframe": "echoframe",
    "autc": "autc",
    "bruker": "bruker",
    "fdf": "fdf",
    "dicom": "dicom",
}

_START_BYTES = 4096


class UnknownFormatError(ValueError):
    pass


def reader_of(format: str) -> "Reader":
    return cast("Reader", importlib.import_module(f"xvox.formats.{FORMATS[format]}.reader"))


def checker_of(format: str) -> Callable[[Location, str | None], "OrientationReport"]:
    """A store's check is apart from its reader, whose imports take longer than the check."""
    if format == "ome-zarr":
        from xvox.formats.ome_zarr.checking import check_orientation

        return check_orientation
    return reader_of(format).check_orientation


def format_of(location: Location, format: str | None = None) -> str:
    """The format that was asked for, else the one that the name tells, else the content."""
    if format is not None and format not in FORMATS:
        raise ValueError(f"xvox reads the formats {list(FORMATS)}, not {format!r}.")
    if location.is_local and not (path := Path(location.address)).exists():
        raise FileNotFoundError(f"{location} does not exist. {_advise_on_missing(path)}")
    if format is not None:
        return format
    if location.is_folder:
        # DICOM files may lie at any depth and under any name, so only its reader can tell.
        is_store = location.name.lower().endswith(".zarr")
        return format_by_content(location) or ("ome-zarr" if is_store else "dicom")
    found = format_by_name(location) or _format_of_unnamed(location)
    if found is None:
        raise UnknownFormatError(
            f"Neither the name nor the content of {location} is that of a format that xvox reads "
            f"({', '.join(FORMATS)}). Check that it is whole, or name its format with format=."
        )
    return found


def _advise_on_missing(path: Path) -> str:
    for old, token in find_leftovers(path.parent, [path.name], "old"):
        return (
            f"A save was interrupted, and left the old one at {old}. Save it again, or take "
            f".xvox-{token}.old off every name that ends so."
        )
    return "Check the path."


def format_by_name(location: Location) -> str | None:
    name = location.name.lower().removesuffix(".gz")
    return next((format for format in FORMATS if name.endswith(_signs(format).ENDINGS)), None)


def format_by_content(location: Location) -> str | None:
    if location.is_folder:
        found = (format for format in FORMATS if _signs(format).matches_folder(location))
        return next((name for name in found if name != "bricks" or holds_bricks(location)), None)
    with location.open() as file:
        start = file.read(_START_BYTES)
    return next((one for one in FORMATS if _signs(one).matches_file(location, start)), None)


def holds_bricks(folder: Location) -> bool:
    """The header of bricks is named volume.json, but so is the sidecar of a volume.nii."""
    try:
        header = folder.child("volume.json").read_json()
    except (OSError, ValueError):
        return not folder.has("volume.[nN][iI][iI]*")
    if isinstance(header, dict):
        return "levels" in header or "brickSize" in header
    return header is not None


def _format_of_unnamed(location: Location) -> str | None:
    if location.is_local:
        return format_by_content(location)
    # A URL does not say whether it is a folder. A bucket says "absent" by refusing, and a real
    # refusal will come again.
    with contextlib.suppress(PermissionError):
        if location.child("volume.json").read_if_present(MAX_METADATA_BYTES) is not None:
            return "bricks"
    with contextlib.suppress(OSError):
        return format_by_content(location) or "ome-zarr"
    return "ome-zarr"


def _signs(format: str) -> "Signs":
    return cast("Signs", importlib.import_module(f"xvox.formats.{FORMATS[format]}"))
