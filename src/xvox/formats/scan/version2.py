"""SCAN version 2: a binary header, and then float64 voxels."""

import math
import struct

import numpy as np
from scipy.spatial.transform import Rotation

from xvox.errors import warn
from xvox.formats.chunking import require_sane_shape
from xvox.formats.packed import PackedSource, size_of, strides_of
from xvox.formats.scan import fields
from xvox.formats.scan.recording import Recording
from xvox.geometry.affines import VOXEL_DIMS, Floats, compose
from xvox.storage.location import Location

MAX_HEADER_BYTES = 2**26
MAX_FILTERS = 2**12

_FIXED = struct.Struct("<32x2Q44x6Q")
_STORED_DIMS = ("dim6", "pose", "time", "j", "k", "i")
_PLANE_MODE, _CUSTOM_MODE, _LAST_MODE = 0, 3, 5
_PHASED_PROBE = 3


def read(location: Location) -> Recording:
    stamp = location.stamp()
    offset, sizes = _layout(location)
    header = fields.Fields(location.read_exactly(0, offset), _FIXED.size)
    attrs, filters = fields.read_filters(header, sizes["dim6"])
    steps, table = header.floats(6)[:3], (sizes["time"], sizes["pose"], sizes["k"])
    times = header.floats(math.prod(table)).reshape(table)
    header.raw(4 * times.size)
    probe_to_lab = _poses(*header.floats(6 * sizes["pose"]).reshape(2, -1, 3))
    mode, probe = header.take("4xI4xI")
    attrs |= fields.read_probe(header) | fields.read_sequence(header) | fields.read_study(header)
    attrs |= {"iconeus_scan_format": "v2", "iconeus_scan_mode": _mode_name(mode, sizes["time"])}
    voxel_to_probe = _voxel_to_probe(steps, attrs["imaging_depth"][0], sizes)
    if probe == _PHASED_PROBE:
        warn(f"{location} is from a phased array. Its grid is taken to be Cartesian; check that.")
    always = {*VOXEL_DIMS, "time"} if mode == _PLANE_MODE else {*VOXEL_DIMS}
    dims = tuple(d for d in ("dim6", "time", "pose", *VOXEL_DIMS) if sizes[d] > 1 or d in always)
    window = attrs["power_doppler_integration_duration"]
    return Recording(
        _source(location, stamp, offset, sizes, dims),
        dims,
        voxel_to_probe,
        probe_to_lab,
        times,
        window if 0 < window < np.inf else None,
        {key: value for key, value in attrs.items() if value != ""},
        filters,
    )


def _layout(location: Location) -> tuple[int, dict[str, int]]:
    """Where the voxels start, and the size of each dimension."""
    if (size := size_of(location)) < _FIXED.size:
        raise ValueError(f"it is cut short: {size} bytes hold no header. Copy it again.")
    offset, stated, *counts = _FIXED.unpack(location.read_exactly(0, _FIXED.size))
    require_sane_shape(counts, "its shape")
    sizes = dict(zip(("i", "k", "j", "time", "pose", "dim6"), counts, strict=True))
    if not _FIXED.size <= offset <= MAX_HEADER_BYTES or sizes["dim6"] > MAX_FILTERS:
        raise ValueError(
            f"its header claims {offset} bytes and {sizes['dim6']} filters, and the limits are "
            f"{MAX_HEADER_BYTES >> 20} MiB and {MAX_FILTERS}. Export it again."
        )
    needed = 8 * math.prod(counts)
    if stated in (0, needed) and size < offset + needed:
        raise ValueError(f"it is cut short: {size} of {offset + needed} bytes. Copy it again.")
    if (stated := stated or size - offset) != needed:
        raise ValueError(
            f"it has {stated} bytes of voxels, where its shape {sizes} needs {needed}. Export it "
            "again."
        )
    return offset, sizes


def _poses(translations: Floats, angles: Floats) -> Floats:
    if not ((np.abs(translations) < 1).all() and (np.abs(angles) <= 2 * np.pi).all()):
        raise ValueError(
            "a pose has a translation of 1 m or more, or an angle beyond a full turn, so its "
            "header is damaged. Export it again."
        )
    matrices = np.tile(np.eye(4), (len(angles), 1, 1))
    matrices[:, :3, :3] = Rotation.from_euler("xyz", angles).as_matrix()
    matrices[:, :3, 3] = translations
    return matrices


def _voxel_to_probe(steps: Floats, near_mm: float, sizes: dict[str, int]) -> Floats:
    if not (((steps > 1e-9) & (steps < 1)).all() and abs(near_mm) < 1000):
        raise ValueError(
            f"its voxel size is {steps.tolist()} m and its near depth {near_mm} mm, so its header "
            "is damaged. Export it again."
        )
    dx, dy, dz = steps
    corner = (-dx * (sizes["i"] - 1) / 2, -dy * (sizes["k"] - 1) / 2, -near_mm / 1000)
    return compose([[0, 0, dx], [dy, 0, 0], [0, -dz, 0]], corner)


def _mode_name(code: int, volumes: int) -> str:
    if code > _LAST_MODE:
        raise ValueError(
            f"its mode is {code}, and xvox reads 0 to {_LAST_MODE}. Export it as NIfTI."
        )
    if code == _PLANE_MODE:
        return "2Dscan"
    return "3Dscan" if volumes == 1 else "4DscanCustom" if code == _CUSTOM_MODE else "4Dscan"


def _source(
    location: Location, stamp: object, offset: int, sizes: dict[str, int], dims: tuple[str, ...]
) -> PackedSource:
    return PackedSource(
        (location,),
        (stamp,),
        np.array([[0, offset]]),
        tuple(sizes[dim] for dim in dims),
        strides_of(_STORED_DIMS, sizes, dims, 8),
        np.dtype(np.float64),
        tuple(sizes[dim] if dim in VOXEL_DIMS else 1 for dim in dims),
    )
