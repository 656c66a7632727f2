"""The reader contract for NIfTI."""

import math
import re
from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr

from xvox.bricks.halve import LABEL_MARK
from xvox.formats.contract import Image, require_no_image
from xvox.formats.nifti.header import (
    anatomy_of,
    geometry_of,
    member_of_pair,
    read_header,
    spaces_of,
)
from xvox.formats.nifti.source import open_source
from xvox.geometry.affines import VOXEL_DIMS
from xvox.geometry.window import Window
from xvox.model.stored import StoredLevel, StoredPyramid
from xvox.model.timing import regular_time
from xvox.orientation.report import OrientationReport, make_report
from xvox.orientation.rules import check_alignment
from xvox.storage.location import Location

_TIME_UNITS = {8: "s", 16: "ms", 24: "us"}
_SPECTRAL_UNITS = {32: "Hz", 40: "ppm", 48: "rad/s"}
_TIME_BITS = 0b111000
_LABEL_INTENTS = (1002, 1003)


def read(location: Location, image: str | None) -> Image:
    header = _header(location, image)
    affine, frame = geometry_of(header, location)
    sizes = _sizes(header)
    source = open_source(member_of_pair(location, "img"), header, tuple(sizes.values()))
    dims, coords = tuple(sizes), _fourth_axis(header, sizes)
    if parts := source.stored_dtype.names:
        dims, coords["channel"] = ("channel", *dims), xr.Variable("channel", list(parts))
    pyramid = StoredPyramid((StoredLevel(source, affine),), windows=(_window(header),))
    name = re.sub(r"\.(nii|hdr|img)(\.gz)?$", "", location.name, flags=re.IGNORECASE)
    attrs: Any = {LABEL_MARK: {}} if int(header["intent_code"]) in _LABEL_INTENTS else {}
    return Image(pyramid, dims, frame, coords, name, spaces_of(header, affine, frame), attrs)


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    affine, frame = geometry_of(_header(location, image), location)
    anatomy = anatomy_of(affine) if any(frame.terms) else {}
    axes = {name: found.term for name, found in anatomy.items()}
    return make_report(axes, frame.evidence, ("i", "j", "k"), check_alignment(anatomy))


def _header(location: Location, image: str | None) -> Any:
    require_no_image(image, "a NIfTI file")
    return read_header(location)


def _sizes(header: Any) -> dict[str, int]:
    """Axes in C order. Writers pad ``dim`` with ones, so only space keeps axes of length 1."""
    spectral = int(header["xyzt_units"]) & _TIME_BITS in _SPECTRAL_UNITS
    names = ("i", "j", "k", "dim3" if spectral else "time", "dim4", "dim5", "dim6")
    sizes = dict(zip(names, (*header.get_data_shape(), 1, 1), strict=False))
    return {dim: int(n) for dim, n in reversed(sizes.items()) if n > 1 or dim in VOXEL_DIMS}


def _fourth_axis(header: Any, sizes: dict[str, int]) -> dict[Hashable, Any]:
    code = int(header["xyzt_units"]) & _TIME_BITS
    start, step = float(header["toffset"]), float(header["pixdim"][4])
    if not (0 < step < math.inf and math.isfinite(start)):
        code, start, step = 0, 0.0, 1.0
    if "time" in sizes:
        return {"time": regular_time(sizes["time"], start, step, _TIME_UNITS.get(code))}
    if "dim3" in sizes and code:
        values = start + step * np.arange(sizes["dim3"])
        return {"dim3": xr.Variable("dim3", values, {"units": _SPECTRAL_UNITS[code]})}
    return {}


def _window(header: Any) -> Window | None:
    low, high = float(header["cal_min"]), float(header["cal_max"])
    return Window.between(low, high) if -math.inf < low < high < math.inf else None
