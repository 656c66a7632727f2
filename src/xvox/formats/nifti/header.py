"""A NIfTI header, and the geometry that it states."""

import contextlib
import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import nibabel
import numpy as np
from nibabel.spatialimages import HeaderDataError

from xvox.errors import warn
from xvox.geometry.affines import VOXEL_DIMS, Floats, as_affine, reverse_axes, scaling, unit_columns
from xvox.model.frame import WorldFrame
from xvox.model.spaces import Space
from xvox.orientation.derive import AxisAnatomy, derive_anatomy
from xvox.orientation.report import Evidence, Finding
from xvox.orientation.vocabulary import RAS, UNKNOWN
from xvox.storage.location import Location

PAIR_ENDING = re.compile(r"\.(hdr|img)(\.gz)?$", re.IGNORECASE)

_LONGEST_HEADER = 540
_LENGTH_UNITS = {1: "m", 2: "mm", 3: "um"}
_LENGTH_BITS = 0b111
_CIFTI_INTENTS = range(3000, 3100)


def is_gzip(file: BinaryIO) -> bool:
    """Browsers unpack a download and keep its name, so the name cannot be trusted."""
    file.seek(0)
    magic = file.read(2)
    file.seek(0)
    return magic == b"\x1f\x8b"


def member_of_pair(location: Location, wanted: str) -> Location:
    """The ``hdr`` or ``img`` file of a pair. A single file is both."""
    match = PAIR_ENDING.search(location.name)
    if match is None:
        return location
    ending = wanted.upper() if match[1].isupper() else wanted
    member = location.with_ending(match[0], f".{ending}{match[2] or ''}")
    if member.is_local and not Path(member.address).exists():
        # Often only the voxels are compressed.
        other = location.with_ending(match[0], f".{ending}{'' if match[2] else '.gz'}")
        if Path(other.address).exists():
            return other
        raise FileNotFoundError(f"{location} is half of a pair. Put {member.name} beside it.")
    return member


def read_header(location: Location) -> Any:
    with member_of_pair(location, "hdr").open() as file:
        try:
            block = (gzip.GzipFile(fileobj=file) if is_gzip(file) else file).read(_LONGEST_HEADER)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"its gzip stream is damaged ({error}). Copy it again.") from error
    header = _parse(block)
    if int(header["intent_code"]) in _CIFTI_INTENTS:
        raise ValueError("it is a CIFTI file, which holds no volume. Open it with nibabel.")
    if not 1 <= header["dim"][0] <= 7 or min(header.get_data_shape()) < 1:
        raise ValueError(f"its header is damaged: dim is {header['dim'].tolist()}.")
    return header


def _parse(block: bytes) -> Any:
    kind: Any
    for kind in (nibabel.Nifti1Header, nibabel.Nifti2Header):
        if kind.may_contain_header(block):
            # Unchecked, because nibabel's check repairs fields without telling the caller.
            return kind(block[: kind.sizeof_hdr], check=False)
    if nibabel.AnalyzeHeader.may_contain_header(block):
        raise ValueError("it is an Analyze file, which xvox does not read. Convert it to NIfTI.")
    raise ValueError("it does not start with a whole NIfTI header. Check that it is complete.")


def geometry_of(header: Any, location: Location) -> tuple[Floats, WorldFrame]:
    """The sform if it is set, else the qform, else plain voxel sizes without anatomy."""
    findings: tuple[Finding, ...] = ()
    if header["sform_code"] > 0:
        affine = _form(header, "sform")
        if header["qform_code"] > 0:
            findings = tuple(_disagreements(affine, header))
    else:
        stated = header["pixdim"][1 : 1 + min(header["dim"][0], 3)]
        if not (stated > 0).all():
            warn(
                f"{location} has the voxel sizes {stated.tolist()}, which must be positive. "
                f"Using {_voxel_sizes(header).tolist()}; check left and right."
            )
        plain = scaling(_voxel_sizes(header)[::-1], 0)
        affine = _form(header, "qform") if header["qform_code"] > 0 else plain
    units = _LENGTH_UNITS.get(int(header["xyzt_units"]) & _LENGTH_BITS)
    terms = RAS if max(header["sform_code"], header["qform_code"]) > 0 else UNKNOWN
    return affine, WorldFrame(units, terms, Evidence(str(location), "nifti", warnings=findings))


def spaces_of(header: Any, affine: Floats, frame: WorldFrame) -> dict[str, Space]:
    """The way to each form's world. An unusable qform is left to the orientation report."""
    spaces = {}
    for name in ("sform", "qform"):
        if header[f"{name}_code"] > 0:
            with contextlib.suppress(ValueError):
                form = _form(header, name)
                way = np.eye(4) if (form == affine).all() else form @ np.linalg.inv(affine) + 0.0
                spaces[f"world_to_{name}"] = Space(way, frame)
    return spaces


def _voxel_sizes(header: Any) -> Floats:
    sizes = np.abs(header["pixdim"][1:4].astype(np.float64))
    return np.where(np.isfinite(sizes) & (sizes > 0), sizes, 1.0)


def _form(header: Any, name: str) -> Floats:
    tidy = header.copy()
    tidy["pixdim"][:4] = [-1 if header["pixdim"][0] < 0 else 1, *_voxel_sizes(header)]
    try:
        matrix = tidy.get_sform() if name == "sform" else tidy.get_qform()
        return as_affine(reverse_axes(matrix), "the matrix")
    except (ValueError, HeaderDataError) as error:
        raise ValueError(
            f"its {name} is unusable ({error}). Repair it, or set its code to 0, with nibabel."
        ) from error


def anatomy_of(affine: Floats) -> dict[str, AxisAnatomy]:
    """The terms of i, j and k, in the file's order."""
    return dict(reversed(derive_anatomy(unit_columns(affine), RAS, VOXEL_DIMS).items()))


def _disagreements(sform: Floats, header: Any) -> Iterator[Finding]:
    advice = "xvox uses the sform; tools that use the qform will place this image differently."
    try:
        qform = _form(header, "qform")
    except ValueError:
        yield Finding("qform-sform-matrix-mismatch", None, f"The qform is unusable. {advice}")
        return
    s_terms, q_terms = ([found.term for found in anatomy_of(f).values()] for f in (sform, qform))
    if s_terms != q_terms:
        message = f"By the sform i, j, k run {s_terms}, by the qform {q_terms}. {advice}"
        yield Finding("qform-sform-axcode-mismatch", None, message)
    if not np.allclose(qform, sform, rtol=1e-5, atol=1e-4):
        message = f"The qform and sform differ by up to {np.abs(qform - sform).max():.3g}. {advice}"
        yield Finding("qform-sform-matrix-mismatch", None, message)
