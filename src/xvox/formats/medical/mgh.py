"""Read FreeSurfer's MGH and MGZ, placed in scanner RAS."""

import gzip
import re
import zlib
from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr
from nibabel.freesurfer.mghformat import DATA_OFFSET, header_dtype

from xvox.containers.compression import open_decompressed, read_start
from xvox.containers.raw import RawSource, open_raw
from xvox.formats.base import (
    ImageDescriptor,
    Reader,
    derive_report,
    report_no_anatomy,
    require_no_image,
)
from xvox.formats.registry import MGH_TYPES
from xvox.geometry.affines import VOXEL_DIMS, Floats, as_affine, compose, reverse_axes
from xvox.model.frame import WorldFrame
from xvox.model.meaning import LABEL_ATTRIBUTE
from xvox.model.time import make_regular_time
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid
from xvox.orientation.report import Evidence, OrientationReport
from xvox.orientation.vocabulary import RAS
from xvox.storage.location import Location

# Newer versions of FreeSurfer put an intent in the middle two bytes of the version.
_LABELS, _WARPS = 1, (3, 4)
# FreeSurfer and nibabel assume different directions for such a file.
_NO_ANATOMY = report_no_anatomy("Its header has no directions, or marks them as not valid.")


def read(location: Location, image: str | None, *, read_footer: bool = False) -> ImageDescriptor:
    header = _read_header(location, image)
    affine, frame = _read_geometry(header, location)
    source, intent = _open_voxels(header, location), int(header["version"]) >> 8
    dims: tuple[str, ...] = VOXEL_DIMS
    coords: dict[Hashable, xr.Variable] = {}
    if len(source.shape) > 3:
        dims = ("channel" if intent in _WARPS else "time", *dims)
    if "time" in dims:
        step = _read_repetition_time(source) if read_footer or not source.gzipped else None
        coords["time"] = make_regular_time(source.shape[0], 0.0, step or 1.0, "s" if step else None)
    name = re.sub(r"\.mg[hz](\.gz)?$", "", location.name, flags=re.IGNORECASE)
    attrs: dict[Hashable, Any] = {LABEL_ATTRIBUTE: {}} if intent == _LABELS else {}
    pyramid = StoredPyramid((StoredLevel(source, affine),))
    return ImageDescriptor(pyramid, dims, frame, coords, name, attrs=attrs)


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    return derive_report(*_read_geometry(_read_header(location, image), location))


def _read_header(location: Location, image: str | None) -> Any:
    require_no_image(image, "an MGH file")
    with location.open() as file:
        start = read_start(file)
    if len(start) < DATA_OFFSET:
        raise ValueError("its header is cut short. Copy it again.")
    header = np.frombuffer(start, header_dtype, 1)[0]
    if header["version"] & 0xFF != 1:
        raise ValueError("it does not start as MGH's version 1 does. Check that it is whole.")
    return header


def _open_voxels(header: Any, location: Location) -> RawSource:
    if (code := int(header["type"])) not in MGH_TYPES:
        raise ValueError(
            f"its voxels have the type {code}, not one of {list(MGH_TYPES)}. "
            "Convert it with mri_convert -odt float."
        )
    frames, *sizes = header["dims"][::-1].tolist()
    shape = tuple(sizes) if frames == 1 else (frames, *sizes)
    return open_raw(location, DATA_OFFSET, shape, np.dtype(MGH_TYPES[code]))


def _read_geometry(header: Any, location: Location) -> tuple[Floats, WorldFrame]:
    if header["goodRASFlag"] <= 0 or not header["Mdc"].any():
        evidence = Evidence(str(location), "mgh", warnings=(_NO_ANATOMY,))
        return np.eye(4), WorldFrame(None, evidence=evidence)
    with np.errstate(all="ignore"):
        linear = header["Mdc"].T.astype(float) * header["delta"]
        # The header has the position of the voxel at half the sizes, not that of the first.
        origin = header["Pxyz_c"] - linear @ (header["dims"][:3] / 2)
        matrix = reverse_axes(compose(linear, origin)) + 0.0
        affine = as_affine(matrix, "the matrix of its voxel sizes and directions")
    return affine, WorldFrame("mm", RAS, Evidence(str(location), "mgh"))


def _read_repetition_time(source: RawSource) -> float | None:
    """Return seconds, if the optional footer after the voxels has a time."""
    with source.location.open() as file:
        try:
            content = open_decompressed(file)
            content.seek(source.end)
            footer = content.read(4)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"it is cut short or damaged ({error}). Copy it again.") from error
    milliseconds = float(str(np.frombuffer(footer, ">f4")[0])) if len(footer) == 4 else 0.0
    return milliseconds / 1000 if 0 < milliseconds < np.inf else None


READER = Reader(read, check_orientation)
