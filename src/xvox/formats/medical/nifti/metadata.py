"""The header's text and extensions. They are attributes, so that every format's copy has them.
The fourth axis holds volumes, and the fifth the components of a voxel's value.

A displacement (intent 1006) is stored in RAS, as the standard says. A vector (1007) is stored in
LPS, because ITK and ANTs write and read it so.
What the header says that the values are, and whether that still holds when they are saved.
"""

import base64
import gzip
import math
import re
import struct
import zlib
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from xvox.containers.checks import check_text
from xvox.containers.compression import unpacking
from xvox.errors import warn
from xvox.formats.directions import BETWEEN_LPS_AND_RAS, make_stored_coordinate
from xvox.formats.medical.nifti.header import (
    FORMS,
    LABEL_INTENTS,
    PAIR_ENDING,
    member_of_pair,
    shape_of,
)
from xvox.geometry.affines import Floats, unit_columns
from xvox.model import vectors
from xvox.model.meaning import LABEL_MARK, MEASURED_MODALITIES, is_intensities
from xvox.model.vectors import component_dim, is_whole_field
from xvox.storage.location import Location

EXTENSIONS = "nifti_extensions"
# Those that may name the patient are kept as bytes, which no other format's copy takes.
PRIVATE_EXTENSIONS = "nifti_private_extensions"
ENCODED_AXES = "nifti_dim_info"
TEXTS = {"descrip": 80, "aux_file": 24}
TEXT_ATTRS = (EXTENSIONS, PRIVATE_EXTENSIONS, ENCODED_AXES, *TEXTS)

_ROLES = ("freq", "phase", "slice")
_MAX_BYTES, _MAX_EXTENSIONS = 2**23, 2**10
_DICOM_CODE = 2
_IDENTIFIER = re.compile(rb"patient'?s?[ _]?(name|id|birth)|accession[ _]?number", re.IGNORECASE)
_PARALLEL = 0.999  # the cosine

Extensions = list[tuple[int, bytes]]

FIFTH = "dim4"
MATRIX, SYMMETRIC_MATRIX, DISPLACEMENT, VECTOR = 1004, 1005, 1006, 1007
# SPM's and NiftyReg's deformations have the intent of a vector, and conventions of their own.
OTHER_CONVENTIONS = ("Mapping", "NREG_TRANS")

_KINDS = {DISPLACEMENT: vectors.DISPLACEMENT, VECTOR: "vector"}
_VECTOR_DIMS = ("channel", "vector")
_LATER_DIMS = (*_VECTOR_DIMS, "matrix", FIFTH, "dim5", "dim6")
# NIfTI lists the lower triangle by rows, and NRRD the upper one.
_LOWER_TRIANGLE = [0, 1, 3, 2, 4, 5]

INTENT = "nifti_intent"
STATISTICS = range(2, 25)

_PARAMETERS = ("intent_p1", "intent_p2", "intent_p3")
_MAX_NAME_LENGTH = 16
_TIME_SERIES = 2001
_FIELDS = (DISPLACEMENT, VECTOR)
# Matrices and FSL's warps, whose components most tools measure along the voxel axes.
_ALONG_VOXELS = (MATRIX, SYMMETRIC_MATRIX, 2006, 2007, 2008, 2009)
_NOT_MEASURED_SUFFIXES = ("mask", "dseg")


def text_of(header: Any, field: str) -> str:
    raw: bytes = header[field].item().partition(b"\0")[0]
    return check_text(raw.decode(errors="surrogateescape"), f"This NIfTI header's {field}")


def fit_text(text: str, size: int) -> bytes:
    """Cut between characters, and not inside one."""
    return text.encode(errors="replace")[:size].decode(errors="ignore").encode()


def read_extensions(location: Location, header: Any) -> Extensions:
    is_pair = bool(PAIR_ENDING.search(location.name))
    end = math.inf if is_pair else float(header["vox_offset"])
    if not end >= header.sizeof_hdr + 4 + 16:
        return []
    with member_of_pair(location, "hdr").open() as file:
        try:
            block = unpacking(file).read(int(min(end, _MAX_BYTES)))
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"its gzip stream is damaged ({error}). Copy it again.") from error
    found, start = Extensions(), header.sizeof_hdr + 4
    # The first byte after the header says whether extensions follow.
    while block[header.sizeof_hdr :][:1].strip(b"\0") and start + 8 <= len(block):
        size, code = struct.unpack_from(f"{header.endianness}ii", block, start)
        if size == 0:
            break
        if size < 8 or start + size > len(block) or len(found) == _MAX_EXTENSIONS:
            warn(f"{location} has a header extension that is damaged or too large. It is ignored.")
            break
        found.append((code, block[start + 8 : start + size]))
        start += size
    return found


def read_text_attrs(
    header: Any, affine: Floats, extensions: Iterable[tuple[int, bytes]]
) -> dict[Hashable, Any]:
    attrs: dict[Hashable, Any] = {field: text_of(header, field) for field in TEXTS}
    attrs[EXTENSIONS], attrs[PRIVATE_EXTENSIONS] = [], []
    for code, content in extensions:
        if code == _DICOM_CODE or _IDENTIFIER.search(content):
            attrs[PRIVATE_EXTENSIONS].append((code, bytes(content)))
        else:
            attrs[EXTENSIONS].append(_to_entry(code, content))
    # As directions in the world, these stay right when axes are swapped.
    axes = (np.round(unit_columns(affine).T[::-1], 6) + 0.0).tolist()
    stated = dict(zip(_ROLES, header.get_dim_info(), strict=True))
    if stated["freq"] is not None or stated["phase"] is not None or not header["slice_code"]:
        attrs[ENCODED_AXES] = {role: axes[n] for role, n in stated.items() if n is not None}
    return {name: value for name, value in attrs.items() if value}


def _to_entry(code: int, content: bytes) -> dict[str, Any]:
    try:
        text = content.rstrip(b"\0").decode()
        if text and "".join(text.split()).isprintable():
            return {"code": code, "text": text}
    except UnicodeDecodeError:
        pass
    return {"code": code, "base64": base64.b64encode(content).decode()}


def set_text_fields(header: Any, attrs: Mapping[Hashable, Any], affine: Floats) -> list[str]:
    """Put the attributes in the header, and return those that it holds whole."""
    held = [EXTENSIONS, PRIVATE_EXTENSIONS, ENCODED_AXES]
    for field, size in TEXTS.items():
        if isinstance(text := attrs.get(field), str):
            header[field] = fit_text(text, size)
            held += [field] * (bool(text) and text_of(header, field) == text)
    for role, direction in attrs.get(ENCODED_AXES, {}).items():
        cosines = np.abs(np.asarray(direction) @ unit_columns(affine))[::-1]
        if cosines.max() > _PARALLEL:
            set_encoded_axis(header, role, int(cosines.argmax()))
    return held


def set_encoded_axis(header: Any, role: str, axis: int) -> None:
    stated = zip(_ROLES, header.get_dim_info(), strict=True)
    header.set_dim_info(**{name: n for name, n in stated if n != axis} | {role: axis})


def extensions_of(array: xr.DataArray) -> Extensions:
    """Extensions that may name the patient go only with the voxels of their own file."""
    from xvox.multiscale.dask_array import is_stored

    attrs = array.attrs
    private = list(attrs.get(PRIVATE_EXTENSIONS, ())) if is_stored(array.data) else []
    try:
        return private + [
            (
                int(entry["code"]),
                entry["text"].encode() if "text" in entry else base64.b64decode(entry["base64"]),
            )
            for entry in attrs.get(EXTENSIONS, ())
        ]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"attrs[{EXTENSIONS!r}] must be a list of dicts, each with a 'code' and a 'text' or "
            f"'base64' ({error!r}). Correct or delete it."
        ) from error


def pack_extensions(extensions: Extensions) -> bytes:
    """Return what follows the header. Each extension takes a multiple of 16 bytes."""
    packed = [bytes([bool(extensions), 0, 0, 0])]
    for code, content in extensions:
        padded = content + bytes(-(len(content) + 8) % 16)
        packed.append(struct.pack("=ii", len(padded) + 8, code) + padded)
    return b"".join(packed)


def coordinate_of(
    header: Any, sizes: Mapping[str, int], dtype: np.dtype[Any]
) -> dict[Hashable, xr.Variable]:
    """As a coordinate, the intent goes when a component is selected."""
    code = int(header["intent_code"])
    if FIFTH not in sizes or code not in (*_KINDS, MATRIX, SYMMETRIC_MATRIX):
        return {}
    if code not in _KINDS:
        return {FIFTH: xr.Variable(FIFTH, np.arange(sizes[FIFTH]))}
    is_known = code == DISPLACEMENT or text_of(header, "intent_name") not in OTHER_CONVENTIONS
    to_world = _stored_frame(header) if is_known else None
    return {FIFTH: make_stored_coordinate(FIFTH, _KINDS[code], sizes[FIFTH], dtype, to_world)}


def _stored_frame(header: Any) -> Floats:
    """ITK takes the voxel axes of a file without a form for its own x, y and z."""
    has_form = any(header[f"{form}_code"] > 0 for form in FORMS)
    is_lps = has_form and int(header["intent_code"]) in (VECTOR, SYMMETRIC_MATRIX)
    return BETWEEN_LPS_AND_RAS if is_lps else np.eye(3)


def holds_volumes(array: xr.DataArray, dim: Hashable) -> bool:
    return not (dim in _LATER_DIMS or "kind" in array[dim].attrs)


def intent_of(array: xr.DataArray, later: list[Hashable]) -> int:
    """``later`` are the dimensions after the fourth. A part of a field has no intent."""
    if len(later) != 1 or holds_volumes(array, later[0]):
        return 0
    attrs = array[later[0]].attrs
    kind = str(attrs.get("kind", ""))
    if kind.endswith("matrix"):
        is_tensor = kind == "3D-symmetric-matrix" and vectors.component_dim(array) == later[0]
        return SYMMETRIC_MATRIX * is_tensor
    if vectors.component_dim(array) == later[0]:
        return DISPLACEMENT if kind == vectors.DISPLACEMENT else VECTOR
    is_part = kind == vectors.DISPLACEMENT or vectors.has_frame(array[later[0]].variable)
    return VECTOR if (later[0] in _VECTOR_DIMS or kind) and not is_part else 0


def world_to_stored(header: Any, coordinate: xr.Variable) -> Floats:
    """Return the matrix from a whole field's components to those in the file."""
    matrix = vectors.matrix_for(coordinate, _stored_frame(header))
    is_tensor = (int(header["intent_code"]), len(matrix)) == (SYMMETRIC_MATRIX, 6)
    return matrix[_LOWER_TRIANGLE] if is_tensor else matrix


def read_intent_attrs(
    header: Any, affine: Floats, fifth: xr.Variable | None
) -> dict[Hashable, Any]:
    """Return the mark of labels, and the intent unless the array itself implies all of it."""
    code, name = int(header["intent_code"]), text_of(header, "intent_name")
    parameters = [float(str(header[field][()])) for field in _PARAMETERS]
    parameters = [number if math.isfinite(number) else 0.0 for number in parameters]
    attrs: dict[Hashable, Any] = {LABEL_MARK: {}} if code in LABEL_INTENTS else {}
    is_field = fifth is not None and is_whole_field(fifth)
    is_implied = code in (0, LABEL_INTENTS[0]) or is_field
    is_implied |= code == VECTOR and fifth is not None
    if is_implied and not name and not any(parameters):
        return attrs
    intent: dict[str, Any] = {"code": code, "parameters": parameters, "name": name}
    if code > LABEL_INTENTS[-1] or len(_further_sizes(header)) > 1:
        intent["sizes"] = _further_sizes(header)
    if code in _ALONG_VOXELS:
        intent["axes"] = (np.round(unit_columns(affine), 6) + 0.0).tolist()
    return attrs | {INTENT: intent}


def _further_sizes(header: Any) -> list[int]:
    """Of a fifth axis and later ones, the fourth does not count."""
    sizes = np.trim_zeros(np.subtract(shape_of(header)[3:], 1), "b") + 1
    return [1, *map(int, sizes[1:])] if len(sizes) > 1 else list(map(int, sizes))


def states_intensities(
    header: Any, attrs: Mapping[Any, Any], dtype: np.dtype[Any], stem: str = ""
) -> bool:
    """Return whether the intent or the sidecar says that the values were measured or estimated."""
    if (code := int(header["intent_code"])) in LABEL_INTENTS:
        return False
    if code and (code not in _FIELDS or INTENT in attrs):
        return True
    # A mask is often saved with the sidecar of its image. No scanner gives these types.
    is_mask = dtype.itemsize == 1 or dtype == np.int64
    is_mask |= stem.rpartition("_")[2].lower() in _NOT_MEASURED_SUFFIXES
    return is_measured(attrs.get("Modality")) and not is_mask


def is_measured(modality: object) -> bool:
    return str(modality).strip().upper() in {*MEASURED_MODALITIES, "MRI", "PET"}


def set_intent(header: Any, array: xr.DataArray, later: list[Hashable], affine: Floats) -> None:
    """The source's intent is kept while the values are its own, which computing ends."""
    intent = array.attrs.get(INTENT)
    code, parameters, name = _parse(intent)
    if LABEL_MARK in array.attrs:
        written = code if code in LABEL_INTENTS else LABEL_INTENTS[0]
    else:
        written = intent_of(array, later)
        is_free = code and code not in LABEL_INTENTS and component_dim(array) is None
        if is_free and _is_whole(header, array, later) and is_intensities(array):
            written = code
    header["intent_code"] = written
    if written == SYMMETRIC_MATRIX:
        header["intent_p1"] = 3  # the number of rows, unless the source says otherwise
    if intent is None or written != code:
        return
    header["intent_name"] = fit_text(name, _MAX_NAME_LENGTH)
    for field, number in zip(_PARAMETERS, parameters, strict=False):
        header[field] = number
    if "axes" in intent and not np.allclose(intent["axes"], unit_columns(affine), atol=1e-4):
        warn(
            f"NIfTI gives the components of intent {code} no frame, so they were not turned. Most "
            "tools measure them along the voxel axes, which now run differently."
        )


def _parse(intent: Any) -> tuple[int, list[float], str]:
    if intent is None:
        return 0, [], ""
    try:
        parameters = list(map(float, intent.get("parameters", ())))
        return int(intent["code"]), parameters, str(intent.get("name", ""))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"attrs[{INTENT!r}] must be a dict with a 'code' ({error!r}). Correct or delete it."
        ) from error


def _is_whole(header: Any, array: xr.DataArray, later: list[Hashable]) -> bool:
    """Return whether a value of several numbers still has all of them, in their order."""
    stated, sizes = array.attrs[INTENT].get("sizes"), _further_sizes(header)
    if stated is None:
        return True
    if array.attrs[INTENT]["code"] == _TIME_SERIES:
        return bool(sizes) or not stated
    is_in_order = all(np.array_equal(array[dim], np.arange(array.sizes[dim])) for dim in later)
    return stated == sizes and is_in_order
