"""Read a NIfTI or Analyze header, the geometry that it states, and the voxels that it describes.

A file is single (``.nii``) or a pair (``.hdr`` and ``.img``). This module also finds companions,
which are the files with the same stem. ``header`` is one of nibabel's header objects throughout.
"""

import contextlib
import gzip
import math
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.nifti1 import data_type_codes
from nibabel.spatialimages import HeaderDataError
from numpy.typing import NDArray

from xvox.containers.compression import open_decompressed
from xvox.containers.raw import open_raw
from xvox.errors import warn
from xvox.formats.base import OtherFormatError
from xvox.formats.registry import detect_by_content
from xvox.geometry.affines import (
    VOXEL_DIMS,
    Floats,
    as_affine,
    make_scaling,
    reverse_axes,
    unit_columns,
)
from xvox.geometry.window import Window
from xvox.model.frame import Space, WorldFrame
from xvox.multiscale.adapters import ConvertedSource
from xvox.multiscale.chunks import Box
from xvox.multiscale.sampling import LabelRoundingSource, holds_labels, round_near_whole
from xvox.multiscale.source import VoxelSource
from xvox.orientation.report import Evidence, Finding
from xvox.orientation.vocabulary import RAS, UNKNOWN, derive_anatomy
from xvox.storage.location import MAX_METADATA_BYTES, Location

PAIR_ENDING = re.compile(r"\.(hdr|img)(\.gz)?$", re.IGNORECASE)
FORMS = ("sform", "qform")
LENGTH_UNITS = {1: "m", 2: "mm", 3: "um"}
LABEL_INTENTS = (1002, 1003)
MAX_NUMBER = 1e38  # no valid number in a header is larger, and sums of larger ones overflow

_ENDING = re.compile(r"\.(nii|hdr|img)(\.gz)?$", re.IGNORECASE)
_MAX_HEADER_BYTES = 540
_MAX_QUATERNION = 1.01  # rounding errors cannot explain a greater length
_MAX_FORM_OFFSET = 0.25  # voxels; a rounded quaternion can move the far corner by less
_LENGTH_BITS = 0b111
_SPM_TYPES = {130: "int8", 132: "uint16", 136: "uint32"}
_CIFTI_INTENTS = range(3000, 3100)
_NO_FORM = Finding(
    "orientation-absent",
    None,
    "qform_code and sform_code are both 0, so the file does not say which way its axes run. "
    "If you know, state it with da.vox.set_orientation.",
)
_RELATIVE_ROUNDING = 1e-6  # left by the header's float32 slope and intercept
_MIN_CLAIMED_TOLERANCE = 0.05  # for values that the intent declares to be labels
_MAX_LABEL_SLOPE = 0.5  # with a greater one, every value is within half a slope of a whole number


def find_pair_member(location: Location, wanted: str) -> Location:
    """Return the ``hdr`` or ``img`` file of a pair. A single file serves as both."""
    match = PAIR_ENDING.search(location.name)
    if match is None:
        return location
    ending = wanted.upper() if match[1].isupper() else wanted
    member = location.with_ending(match[0], f".{ending}{match[2] or ''}")
    if not member.is_local:
        return member
    # Often only the voxels are compressed.
    endings = (f".{case}{gz}" for gz in ("", ".gz", ".GZ") for case in (wanted, wanted.upper()))
    for file in (member, *(location.with_ending(match[0], other) for other in endings)):
        if Path(file.address).exists():
            return file
    raise FileNotFoundError(f"{location} is half of a pair. Put {member.name} beside it.")


def strip_ending(name: str) -> str:
    return _ENDING.sub("", name)


def spell_ending(ending: str) -> list[str]:
    """Return the ending in each letter case that a companion may have, the preferred one first."""
    start, _, suffix = ending.rpartition(".")
    return [f"{start}.{case(suffix)}" for case in (str.lower, str.upper, str.title)]


def find_companion(location: Location, ending: str) -> Location | None:
    """Return the companion with this ending, or None if the image's name has no NIfTI ending."""
    if (match := _ENDING.search(location.name)) is None:
        return None
    files = [location.with_ending(match[0], spelling) for spelling in spell_ending(ending)]
    if location.is_local:
        return next((file for file in files if os.path.lexists(file.address)), files[0])
    # Each guess costs a request, so try an upper-case ending only if the image has one.
    return next(filter(_is_served, files[:2]), files[0]) if match[1].isupper() else files[0]


def _is_served(file: Location) -> bool:
    try:
        return file.read_if_present(MAX_METADATA_BYTES) is not None
    except PermissionError:
        return False  # Buckets deny access to files that do not exist.


def read_start(location: Location, count: int) -> bytes:
    """Read up to ``count`` bytes from the start of a file, which may be gzipped."""
    with location.open() as file:
        try:
            return open_decompressed(file).read(count)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"its gzip stream is damaged ({error}). Copy it again.") from error


def read_header(location: Location, format: str = "nifti") -> Any:
    """Read a header of the given ``format``, which is "nifti" or "analyze"."""
    try:
        member = find_pair_member(location, "hdr")
    except FileNotFoundError:
        # Some scanners name their own files .img.
        if (other := detect_by_content(location)) not in (None, format):
            raise OtherFormatError(str(other)) from None
        raise
    found, header = _parse(read_start(member, _MAX_HEADER_BYTES), format)
    if found == "analyze" and not PAIR_ENDING.search(location.name):
        raise ValueError(
            "its header lacks NIfTI's magic. If it is Analyze, name its two files .hdr and .img."
        )
    if found != format:
        raise OtherFormatError(found)
    if format == "nifti" and int(header["intent_code"]) in _CIFTI_INTENTS:
        raise ValueError("it is a CIFTI file, which holds no volume. Open it with nibabel.")
    if not 1 <= header["dim"][0] <= 7 or min(read_shape(header)) < 1:
        raise ValueError(f"its header is damaged: dim is {header['dim'].tolist()}.")
    return header


def _parse(block: bytes, wanted: str) -> tuple[str, Any]:
    kind: Any
    for kind in (nibabel.Nifti1Header, nibabel.Nifti2Header, nibabel.Spm2AnalyzeHeader):
        if kind.may_contain_header(block):
            format = "analyze" if kind is nibabel.Spm2AnalyzeHeader else "nifti"
            # Unchecked, because nibabel's check repairs fields without telling the caller.
            return format, kind(block[: kind.sizeof_hdr], check=False)
    name = "NIfTI" if wanted == "nifti" else "Analyze"
    raise ValueError(f"it does not start with a whole {name} header. Check that it is complete.")


def read_shape(header: Any) -> tuple[int, ...]:
    """Return the sizes of the axes, fastest first, or ``(0,)`` if they are invalid."""
    try:
        return tuple(map(int, header.get_data_shape()))
    except HeaderDataError:
        return (0,)


def read_window(header: Any) -> Window | None:
    low, high = float(header["cal_min"]), float(header["cal_max"])
    return Window.between(low, high) if -math.inf < low < high < math.inf else None


def list_forms(header: Any) -> list[str]:
    """Return the forms whose code is set, the sform first."""
    return [form for form in FORMS if header[f"{form}_code"] > 0]


def read_geometry(header: Any, location: object, wanted: str = "auto") -> tuple[Floats, WorldFrame]:
    """Return the affine and its frame. "auto" prefers the sform, then the qform, then pixdim."""
    forms = list_forms(header)
    if wanted not in ("auto", *forms):
        cause = f"its {wanted}_code is 0" if wanted in FORMS else f"there is no form {wanted!r}"
        raise ValueError(f"{cause}. coordinate_affine may be one of {['auto', *forms]}.")
    used = next(iter(forms), None) if wanted == "auto" else wanted
    if used != "sform":
        warn_of_voxel_sizes(header, location)
    affine = _read_form(header, used) if used else make_scaling(read_voxel_sizes(header)[::-1], 0)
    findings = tuple(_compare_forms(header, str(used))) if len(forms) == 2 else ()
    evidence = Evidence(
        str(location),
        "nifti",
        warnings=findings if forms else (_NO_FORM,),
        is_qform_for_itk=bool(findings) and wanted == "auto" and _is_moved_by_itk(header, affine),
    )
    units = LENGTH_UNITS.get(int(header["xyzt_units"]) & _LENGTH_BITS)
    return affine, WorldFrame(units, RAS if forms else UNKNOWN, evidence)


def _is_moved_by_itk(header: Any, sform: Floats) -> bool:
    """Of two forms, ITK takes the sform only if it is the scanner's and has no shear."""
    directions = unit_columns(sform)
    if header["sform_code"] == 1 and np.allclose(directions.T @ directions, np.eye(3), atol=1e-4):
        return False
    try:
        change = np.linalg.solve(sform, _read_form(header, "qform")) - np.eye(4)
    except ValueError:
        return False
    far_corner = [*(*read_shape(header), 1, 1)[2::-1], 1]
    return bool((np.abs(change) @ far_corner).max() > _MAX_FORM_OFFSET)


def warn_of_voxel_sizes(header: Any, location: object) -> None:
    stated = header["pixdim"][1 : 1 + min(header["dim"][0], 3)]
    if not ((stated > 0) & (stated < MAX_NUMBER)).all():
        warn(
            f"{location} has the voxel sizes {stated.tolist()}, which must be positive. "
            f"Using {read_voxel_sizes(header).tolist()}; check left and right."
        )


def read_spaces(header: Any, affine: Floats, frame: WorldFrame) -> dict[str, Space]:
    """Return a reference space for each usable form. The orientation report names the others."""
    spaces = {}
    for name in list_forms(header):
        with contextlib.suppress(ValueError):
            form = _read_form(header, name)
            to_form = np.eye(4) if (form == affine).all() else form @ np.linalg.inv(affine) + 0.0
            spaces[f"world_to_{name}"] = Space(to_form, frame)
    return spaces


def read_voxel_sizes(header: Any) -> Floats:
    sizes = np.abs(header["pixdim"][1:4])
    return np.where((sizes > 0) & (sizes < MAX_NUMBER), sizes, 1).astype(np.float64)


def _read_form(header: Any, name: str) -> Floats:
    repaired = type(header)(header.binaryblock, header.endianness, check=False)
    repaired["pixdim"][:4] = [-1 if header["pixdim"][0] < 0 else 1, *read_voxel_sizes(header)]
    try:
        with np.errstate(all="ignore"):
            _shorten_quaternion(repaired)
            matrix = repaired.get_sform() if name == "sform" else repaired.get_qform()
        if np.abs(matrix).max() > MAX_NUMBER:
            raise ValueError("it holds huge numbers")
        return as_affine(reverse_axes(matrix), "the matrix")
    except (ValueError, HeaderDataError) as error:
        raise ValueError(
            f"its {name} is unusable ({error}). Repair it, or choose with coordinate_affine=."
        ) from error


def _shorten_quaternion(header: Any) -> None:
    """Normalize a (b, c, d) that rounding made too long. As in NIfTI's library, it is 180°."""
    fields = [f"quatern_{part}" for part in "bcd"]
    length = math.hypot(*(float(header[field]) for field in fields))
    if 1 < length < _MAX_QUATERNION:
        for field in fields:
            header[field] = float(header[field]) / length


def warn_if_mirrored(frame: WorldFrame, source: object) -> None:
    for found in frame.evidence.warnings:
        if found.code == "qform-sform-mirrored":
            warn(f"{source}: {found.message}")


def _compare_forms(header: Any, used: str) -> Iterator[Finding]:
    other = "qform" if used == "sform" else "sform"
    advice = (
        f"xvox uses the {used}; tools that use the {other} will place this image differently. "
        "Choose a form with coordinate_affine=."
    )
    advice_on_sides = f"{advice[:-1]}, then confirm its sides with da.vox.set_orientation."
    try:
        sform, qform = (_read_form(header, name) for name in FORMS)
    except ValueError:
        message = f"The {other} is unusable, so xvox uses the {used}. Set its code to 0."
        yield Finding("qform-sform-matrix-mismatch", None, message)
        return
    s_terms, q_terms = (
        [found.term for found in derive_anatomy(unit_columns(form), RAS, VOXEL_DIMS).values()][::-1]
        for form in (sform, qform)
    )
    if s_terms != q_terms:
        message = f"By the sform i, j, k run {s_terms}, by the qform {q_terms}. {advice_on_sides}"
        yield Finding("qform-sform-axcode-mismatch", None, message)
    if not np.allclose(qform, sform, rtol=1e-5, atol=1e-4):
        message = f"The qform and sform differ by up to {np.abs(qform - sform).max():.3g}. {advice}"
        yield Finding("qform-sform-matrix-mismatch", None, message)
    if np.linalg.det(unit_columns(sform)) * np.linalg.det(unit_columns(qform)) < 0:
        message = (
            "The qform and sform are mirror images, so one of them swaps the body's sides. "
            f"Check against a known landmark. {advice_on_sides}"
        )
        yield Finding("qform-sform-mirrored", None, message)


def open_voxels(
    location: Location, header: Any, shape: tuple[int, ...], slope: float, intercept: float
) -> tuple[VoxelSource, tuple[str, ...]]:
    """Return the voxel source, and the names of its colour channels if it has any."""
    offset = float(header["vox_offset"])
    if not 0 <= offset < 2**62:
        raise ValueError(f"its header is damaged: vox_offset is {offset}.")
    if not PAIR_ENDING.search(location.name):
        if header["magic"] in (b"ni1", b"ni2") and not _ENDING.search(location.name):
            raise ValueError("it is the header of a pair. Name the two files .hdr and .img.")
        offset = max(offset, header.single_vox_offset)
    code = int(header["datatype"])
    try:
        listed: Any = data_type_codes.dtype[_SPM_TYPES.get(code, code)]
        dtype: np.dtype[Any] = listed.newbyteorder(header.endianness)
    except KeyError:
        dtype = np.dtype("V0")
    if not dtype.itemsize:
        raise ValueError(f"its datatype {code} cannot be read. Convert the file.")
    intercept = intercept if math.isfinite(intercept) else 0.0
    is_scaled = math.isfinite(slope) and slope != 0 and (slope, intercept) != (1, 0)
    rescale = (slope, intercept) if is_scaled and not dtype.names else None
    if rescale and max(abs(slope), abs(intercept)) > MAX_NUMBER:
        raise ValueError(f"its header is damaged: it scales by {slope:g} and adds {intercept:g}.")
    source = open_raw(find_pair_member(location, "img"), int(offset), shape, dtype, rescale)
    is_claimed = "intent_code" in header and int(header["intent_code"]) in LABEL_INTENTS
    if tolerance := estimate_label_tolerance(dtype, rescale, is_claimed):
        return LabelRoundingSource(source, _RoundedSource(source, tolerance), is_claimed), ()
    return source, dtype.names or ()


def estimate_label_tolerance(
    stored: np.dtype[Any], rescale: tuple[float, float] | None, is_claimed: bool
) -> float:
    """Return how far scaling may have moved a label, or 0 if the header rules that out."""
    if rescale is None or stored.kind not in "iuf" or not any(part % 1 for part in rescale):
        return 0.0
    slope, intercept = rescale
    if stored.kind == "f":
        return _MIN_CLAIMED_TOLERANCE if is_claimed else 0.0
    highest = float(np.iinfo(stored).max) * slope + intercept
    rounding = _RELATIVE_ROUNDING * (abs(highest) + abs(intercept))
    if is_claimed:
        return max(abs(slope) / 2 + rounding, _MIN_CLAIMED_TOLERANCE)
    # nibabel and SPM give the highest stored number to the highest label.
    is_likely = abs(slope) < _MAX_LABEL_SLOPE and abs(highest - round(highest)) <= rounding
    return abs(slope) / 2 + rounding if is_likely else 0.0


def round_scaled_labels(values: NDArray[Any], tolerance: float, is_claimed: bool) -> NDArray[Any]:
    """Round scaled labels that are already in memory, as `open_voxels` does for a file's."""
    if tolerance and holds_labels(_RoundedSource(_LoadedSource(values), tolerance), is_claimed):
        return round_near_whole(values, tolerance)
    return values


class _LoadedSource:
    def __init__(self, values: NDArray[Any]) -> None:
        self._values = values
        self.shape = self.chunks = values.shape
        self.dtype = values.dtype

    def read(self, box: Box) -> NDArray[Any]:
        return self._values[box]


@dataclass(frozen=True, eq=False)
class _RoundedSource(ConvertedSource):
    tolerance: float

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stored.dtype

    def read(self, box: Box) -> NDArray[Any]:
        return round_near_whole(self.stored.read(box), self.tolerance)
