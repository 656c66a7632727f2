"""Read MRC and CCP4 files: maps, tomograms and stacks, placed in ångströms.

Columns, rows and sections become i, j and k. The affine says which of x, y and z each runs along.
"""

import re
from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr
from mrcfile.dtypes import HEADER_DTYPE

from xvox.containers.compression import read_start
from xvox.containers.raw import open_raw
from xvox.errors import warn
from xvox.formats.base import (
    ImageDescriptor,
    Reader,
    derive_report,
    report_no_anatomy,
    require_no_image,
)
from xvox.formats.calibration import Calibration, Spacing, calibrate, to_size
from xvox.geometry.affines import SAME_PLACE, VOXEL_DIMS, Floats, as_affine, compose, reverse_axes
from xvox.geometry.units import LENGTHS, length_ratio
from xvox.model.frame import WorldFrame
from xvox.multiscale.adapters import RearrangedSource
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid
from xvox.multiscale.source import VoxelSource
from xvox.orientation.report import Evidence, OrientationReport
from xvox.storage.location import Location

_RGB = [(part, "u1") for part in "RGB"]
_TYPES: dict[int, Any] = {0: "i1", 1: "i2", 2: "f4", 4: "c8", 6: "u2", 12: "f2", 16: _RGB}
_UNREAD_MODES = {3: "complex integers", 101: "4-bit numbers"}
_VOLUME_STACKS = range(401, 631)  # of space groups
_STACK_NAME = re.compile(r"\.(mrcs|st|ali)(\.gz)?$", re.IGNORECASE)
_ENDING = re.compile(r"\.(mrcs?|map|ccp4|rec|st|ali)(\.gz)?$", re.IGNORECASE)

_IMOD_STAMP = 1146047817
_IMOD_SIGNED_BYTES, _IMOD_STANDARD_ORIGIN, _IMOD_PACKED_BYTES = 1, 4, 16
_DELTAVISION_MAGICS = (b"\xa0\xc0", b"\xc0\xa0")
_MAX_ORIGIN = 2**24  # in voxels. Beyond it, float32 cannot tell one voxel from the next.

_NO_ANATOMY = report_no_anatomy("An MRC file does not record how its specimen lay.")


def read(
    location: Location,
    image: str | None,
    *,
    stack: bool | None = None,
    spacing: Spacing = None,
    units: str | None = None,
) -> ImageDescriptor:
    header = _read_header(location, image)
    source, others = _open_voxels(header, location, stack)
    affine, frame = _read_geometry(header, source.shape[-3], spacing, units, location)
    coords: dict[Hashable, xr.Variable] = {}
    if "channel" in others:
        coords["channel"] = xr.Variable("channel", list("RGB"))
    pyramid = StoredPyramid((StoredLevel(source, affine),))
    name = _ENDING.sub("", location.name)
    return ImageDescriptor(pyramid, (*others, *VOXEL_DIMS), frame, coords, name)


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    found = read(location, image)
    return derive_report(found.pyramid.levels[0].index_to_world, found.frame)


def _read_header(location: Location, image: str | None) -> Any:
    require_no_image(image, "an MRC file")
    with location.open() as file:
        start = read_start(file)
    if start.startswith(b"BZh") and start[4:10] == b"1AY&SY":
        raise ValueError("it is compressed with bzip2, which cannot be read in parts. Unpack it.")
    if len(start) < HEADER_DTYPE.itemsize:
        raise ValueError("its header is cut short. Copy it again.")
    if start[96:98] in _DELTAVISION_MAGICS:
        raise ValueError(
            "it is DeltaVision's variant of MRC, with other units and axes. Open it with bioio."
        )
    # Many programs leave the machine stamp empty or wrong, so it only says what to try first.
    for order in "><" if start[212] == 0x11 else "<>":
        header = np.frombuffer(start, HEADER_DTYPE.newbyteorder(order), 1)[0]
        has_mode = int(header["mode"]) in (*_TYPES, *_UNREAD_MODES)
        if has_mode and sorted(_get_fields(header, "mapc mapr maps")) in ([1, 2, 3], [0, 0, 0]):
            return header
    raise ValueError(
        "its header has no known mode and order of axes, so it is damaged or is not MRC. "
        "Check it with mrcfile-validate."
    )


def _get_fields(header: Any, names: str) -> list[int]:
    return [int(header[name]) for name in names.split()]


def _parse_words(header: Any, field: str) -> list[int]:
    """Return the numbers in a part of the header that MRC2014 leaves to programs."""
    return list(map(int, np.frombuffer(header[field].tobytes(), header.dtype["nx"])))


def _get_imod_flags(header: Any) -> int | None:
    stamp, flags = _parse_words(header, "extra2")[10:12]
    return flags if stamp == _IMOD_STAMP else None


def _choose_dtype(header: Any) -> np.dtype[Any]:
    mode, flags = int(header["mode"]), _get_imod_flags(header)
    if mode == 0 and (flags or 0) & _IMOD_PACKED_BYTES:
        mode = 101
    if mode in _UNREAD_MODES:
        raise ValueError(
            f"it holds {_UNREAD_MODES[mode]} (mode {mode}), which xvox does not read. "
            f"Convert it to mode {4 if mode == 3 else 1}, as with IMOD's newstack."
        )
    # Bytes were unsigned before MRC2014. IMOD says which they are, and else their range may.
    is_beyond_signed = header["dmin"] >= 0 and 127 < header["dmax"] <= 255
    if mode == 0 and (is_beyond_signed if flags is None else not flags & _IMOD_SIGNED_BYTES):
        return np.dtype("u1")
    dtype: np.dtype[Any] = np.dtype(_TYPES[mode])
    return dtype.newbyteorder(header.dtype["nx"].byteorder)


def _open_voxels(
    header: Any, location: Location, stack: bool | None
) -> tuple[VoxelSource, list[str]]:
    """Return the voxels, and the names of their dimensions before k, j and i."""
    sections, rows, columns, depth, group, skipped = _get_fields(header, "nz ny nx mz ispg nsymbt")
    if skipped < 0:
        raise ValueError(f"its extended header has {skipped} bytes. Correct nsymbt.")
    dtype = _choose_dtype(header)
    others, shape = ["channel"] if dtype.names else [], [sections, rows, columns]
    if stack is None:
        # Older tomograms have the space group of a stack too, but sample z more than once.
        is_named = bool(_STACK_NAME.search(location.name))
        is_stack = sections > 1 and (is_named or (group == 0 and depth == 1))
    else:
        is_stack = stack
    if group in _VOLUME_STACKS and stack is not False:
        if depth < 1 or sections % depth:
            raise ValueError(
                f"its {sections} sections do not make volumes of {depth}. Correct mz, or pass "
                "stack=False."
            )
        others, shape, is_stack = [*others, "volume"], [sections // depth, depth, *shape[1:]], False
    source = open_raw(location, HEADER_DTYPE.itemsize + skipped, tuple(shape), dtype)
    if not is_stack:
        return source, others
    *before, j, i = range(len(source.shape))
    return RearrangedSource(source, (*before, None, j, i)), [*others, "section"]


def _read_geometry(
    header: Any, planes: int, spacing: Spacing, units: str | None, location: Location
) -> tuple[Floats, WorldFrame]:
    axes = [axis - 1 for axis in _get_fields(header, "mapc mapr maps") if axis] or [0, 1, 2]
    with np.errstate(all="ignore"):
        steps = np.divide(header["cella"].tolist(), _get_fields(header, "mx my mz"))
        sizes = tuple(map(to_size, steps[axes[::-1]]))
        stated = Calibration(sizes, "angstrom" if any(sizes) else None)
        scaling, units = calibrate(stated, planes, spacing, units, location)
        linear = _read_directions(header)[:, axes] * scaling.diagonal()[2::-1]
        as_affine(compose(linear, 0), "the matrix of its cell's lengths and angles")
        ratio = length_ratio("angstrom", units) if units in LENGTHS else 1.0
        origin = _read_origin(header, linear / ratio, location) * ratio
    is_turned = any(label.startswith(b"Chimera rotation") for label in header["label"])
    if is_turned or _parse_words(header, "extra1")[0] == 1:
        warn(f"{location} has a rotation by Chimera or a skew matrix of CCP4, which is left out.")
    evidence = Evidence(str(location), "mrc", warnings=(_NO_ANATOMY,))
    return reverse_axes(compose(linear, origin)) + 0.0, WorldFrame(units, evidence=evidence)


def _read_directions(header: Any) -> Floats:
    """Return the cell's edges as columns. As in the PDB, a is along x, and b in the xy plane."""
    angles = np.array(header["cellb"].tolist())
    if not angles.any():
        return np.eye(3)
    alpha, beta, gamma = np.where(angles == 90, 0, np.cos(np.radians(angles)))
    try:
        # The cosines are the edges' dot products, so their triangular factor has the edges.
        return np.linalg.cholesky([[1, gamma, beta], [gamma, 1, alpha], [beta, alpha, 1]]).T
    except np.linalg.LinAlgError:
        raise ValueError(f"no cell has its angles {angles.tolist()}. Correct them.") from None


def _read_origin(header: Any, linear: Floats, location: Location) -> Floats:
    """Return the first voxel's position: ORIGIN if it is set, and else that of its indices."""
    by_indices: Floats = linear @ _get_fields(header, "nxstart nystart nzstart")
    if not header["map"].startswith(b"MAP"):
        # Before the year 2000, programs kept an origin here, each in its own way.
        if header["map"] or header["machst"].any() or header["rms"]:
            warn(f"{location} has an old kind of header, so any origin in it is left out.")
        return by_indices
    stated = np.array(header["origin"].tolist())
    if not stated.any():
        return by_indices
    flags = _get_imod_flags(header)
    if flags is not None and not flags & _IMOD_STANDARD_ORIGIN and header["nversion"] < 20140:
        stated = -stated  # IMOD's own origin is the place of zero, seen from the first voxel.
    in_voxels = np.linalg.solve(linear, stated)
    if not (np.abs(in_voxels) < _MAX_ORIGIN).all():
        warn(f"{location} has the unusable origin {stated.tolist()}, which is left out.")
        return by_indices
    if by_indices.any() and np.abs(np.linalg.solve(linear, stated - by_indices)).max() > SAME_PLACE:
        warn(
            f"{location} puts its first voxel at x, y, z = {stated.tolist()} by its origin, but at "
            f"{by_indices.tolist()} by its start indices. The origin is used, as in ChimeraX. "
            "Set the wrong one to zero."
        )
    return stated


READER = Reader(read, check_orientation)
