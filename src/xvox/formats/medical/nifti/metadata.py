"""Convert a NIfTI header's text, extensions and intent to and from attributes and coordinates.

As attributes, they survive in copies of any format. The intent says what the values are. The
fourth axis holds volumes, and the fifth the components of a voxel's value. A displacement (intent
1006) is stored in RAS, as the standard says. A vector (1007) is stored in LPS, as ITK and ANTs do.
"""

import base64
import contextlib
import math
import re
import struct
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from xvox.containers.checks import check_text
from xvox.errors import warn
from xvox.formats.directions import BETWEEN_LPS_AND_RAS, make_stored_coordinate
from xvox.formats.medical.nifti.header import (
    LABEL_INTENTS,
    PAIR_ENDING,
    find_pair_member,
    list_forms,
    read_shape,
    read_start,
)
from xvox.geometry.affines import Floats, unit_columns
from xvox.model import vectors
from xvox.model.meaning import LABEL_ATTRIBUTE, MEASURED_MODALITIES, is_intensities
from xvox.storage.location import Location

Extensions = list[tuple[int, bytes]]  # the code and content of each header extension

EXTENSIONS = "nifti_extensions"
# Extensions that may name the patient are kept as bytes, which no other format saves.
PRIVATE_EXTENSIONS = "nifti_private_extensions"
ENCODED_AXES = "nifti_dim_info"
TEXTS = {"descrip": 80, "aux_file": 24}  # the size of each field in bytes
TEXT_ATTRS = (EXTENSIONS, PRIVATE_EXTENSIONS, ENCODED_AXES, *TEXTS)
_ROLES = ("freq", "phase", "slice")
_MAX_BYTES, _MAX_EXTENSIONS = 2**23, 2**10
_DICOM_CODE = 2
_IDENTIFIER = re.compile(rb"patient'?s?[ _]?(name|id|birth)|accession[ _]?number", re.IGNORECASE)
_MIN_PARALLEL_COSINE = 0.999

INTENT = "nifti_intent"
STATISTICS = range(2, 25)
MATRIX, SYMMETRIC_MATRIX, DISPLACEMENT, VECTOR = 1004, 1005, 1006, 1007
# SPM's and NiftyReg's deformations have the intent of a vector, but conventions of their own.
OTHER_CONVENTIONS = ("Mapping", "NREG_TRANS")
_TIME_SERIES = 2001
_KINDS = {DISPLACEMENT: vectors.DISPLACEMENT, VECTOR: "vector"}
# Most tools measure the components of matrices and of FSL's warps along the voxel axes.
_ALONG_VOXELS = (MATRIX, SYMMETRIC_MATRIX, 2006, 2007, 2008, 2009)
_PARAMETERS = ("intent_p1", "intent_p2", "intent_p3")
_MAX_NAME_LENGTH = 16
_NOT_MEASURED_SUFFIXES = ("mask", "dseg")

FIFTH = "dim4"
_VECTOR_DIMS = ("channel", "vector")
_LATER_DIMS = (*_VECTOR_DIMS, "matrix", FIFTH, "dim5", "dim6")
_LOWER_TRIANGLE = [0, 1, 3, 2, 4, 5]  # NIfTI lists the lower triangle by rows, and NRRD the upper


def _read_text(header: Any, field: str) -> str:
    raw: bytes = header[field].item().partition(b"\0")[0]
    return check_text(raw.decode(errors="surrogateescape"), f"This NIfTI header's {field}")


def _fit_text(text: str, size: int) -> bytes:
    """Encode text in at most ``size`` bytes, without cutting a character in two."""
    return text.encode(errors="replace")[:size].decode(errors="ignore").encode()


def read_extensions(location: Location, header: Any) -> Extensions:
    is_pair = bool(PAIR_ENDING.search(location.name))
    end = math.inf if is_pair else float(header["vox_offset"])
    if not end >= header.sizeof_hdr + 4 + 16:
        return []
    block = read_start(find_pair_member(location, "hdr"), int(min(end, _MAX_BYTES)))
    found = Extensions()
    start = header.sizeof_hdr + 4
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


def read_text_attrs(header: Any, affine: Floats, extensions: Extensions) -> dict[Hashable, Any]:
    attrs: dict[Hashable, Any] = {field: _read_text(header, field) for field in TEXTS}
    attrs[EXTENSIONS], attrs[PRIVATE_EXTENSIONS] = [], []
    for code, content in extensions:
        if code == _DICOM_CODE or _IDENTIFIER.search(content):
            attrs[PRIVATE_EXTENSIONS].append((code, bytes(content)))
        else:
            attrs[EXTENSIONS].append(_to_entry(code, content))
    # The encoding axes are kept as world directions, which stay right when axes are swapped.
    axes = (np.round(unit_columns(affine).T[::-1], 6) + 0.0).tolist()
    stated = dict(zip(_ROLES, header.get_dim_info(), strict=True))
    if stated["freq"] is not None or stated["phase"] is not None or not header["slice_code"]:
        attrs[ENCODED_AXES] = {role: axes[n] for role, n in stated.items() if n is not None}
    return {name: value for name, value in attrs.items() if value}


def _to_entry(code: int, content: bytes) -> dict[str, Any]:
    with contextlib.suppress(UnicodeDecodeError):
        text = content.rstrip(b"\0").decode()
        if text and "".join(text.split()).isprintable():
            return {"code": code, "text": text}
    return {"code": code, "base64": base64.b64encode(content).decode()}


def set_text_fields(header: Any, attrs: Mapping[Hashable, Any], affine: Floats) -> list[str]:
    """Put the attributes in the header, and return the names of those that it holds exactly."""
    held = [EXTENSIONS, PRIVATE_EXTENSIONS, ENCODED_AXES]
    for field, size in TEXTS.items():
        if isinstance(text := attrs.get(field), str):
            header[field] = _fit_text(text, size)
            if text and _read_text(header, field) == text:
                held.append(field)
    for role, direction in attrs.get(ENCODED_AXES, {}).items():
        cosines = np.abs(np.asarray(direction) @ unit_columns(affine))[::-1]
        if cosines.max() > _MIN_PARALLEL_COSINE:
            set_encoded_axis(header, role, int(cosines.argmax()))
    return held


def set_encoded_axis(header: Any, role: str, axis: int) -> None:
    stated = zip(_ROLES, header.get_dim_info(), strict=True)
    header.set_dim_info(**{name: n for name, n in stated if n != axis} | {role: axis})


def collect_extensions(array: xr.DataArray) -> Extensions:
    """Return the extensions to save. Private ones are kept only while the array is stored."""
    from xvox.multiscale.dask_array import is_stored

    extensions = list(array.attrs.get(PRIVATE_EXTENSIONS, ())) if is_stored(array.data) else []
    try:
        for entry in array.attrs.get(EXTENSIONS, ()):
            code = int(entry["code"])
            data = entry["text"].encode() if "text" in entry else base64.b64decode(entry["base64"])
            extensions.append((code, data))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"attrs[{EXTENSIONS!r}] must be a list of dicts, each with a 'code' and a 'text' or "
            f"'base64' ({error!r}). Correct or delete it."
        ) from error
    return extensions


def pack_extensions(extensions: Extensions) -> bytes:
    """Return what follows the header. Each extension takes a multiple of 16 bytes."""
    packed = [bytes([bool(extensions), 0, 0, 0])]
    for code, content in extensions:
        padded = content + bytes(-(len(content) + 8) % 16)
        packed.append(struct.pack("=ii", len(padded) + 8, code) + padded)
    return b"".join(packed)


def read_components(
    header: Any, sizes: Mapping[str, int], dtype: np.dtype[Any]
) -> dict[Hashable, xr.Variable]:
    """Return the intent as the fifth axis's coordinate, so that selecting a component drops it."""
    code = int(header["intent_code"])
    if FIFTH not in sizes or code not in (*_KINDS, MATRIX, SYMMETRIC_MATRIX):
        return {}
    if code not in _KINDS:
        return {FIFTH: xr.Variable(FIFTH, np.arange(sizes[FIFTH]))}
    is_known = code == DISPLACEMENT or _read_text(header, "intent_name") not in OTHER_CONVENTIONS
    to_world = _get_stored_to_world(header) if is_known else None
    return {FIFTH: make_stored_coordinate(FIFTH, _KINDS[code], sizes[FIFTH], dtype, to_world)}


def _get_stored_to_world(header: Any) -> Floats:
    """Return the matrix from the stored components to the world, which is its own inverse."""
    # ITK takes the voxel axes of a file without a form for its own x, y and z.
    is_lps = list_forms(header) and int(header["intent_code"]) in (VECTOR, SYMMETRIC_MATRIX)
    return BETWEEN_LPS_AND_RAS if is_lps else np.eye(3)


def holds_volumes(array: xr.DataArray, dim: Hashable) -> bool:
    return not (dim in _LATER_DIMS or "kind" in array[dim].attrs)


def _choose_intent(array: xr.DataArray, later: list[Hashable]) -> int:
    """Return the intent for ``later``, the dimensions after the fourth. A partial field has 0."""
    if len(later) != 1 or holds_volumes(array, later[0]):
        return 0
    attrs = array[later[0]].attrs
    kind = str(attrs.get("kind", ""))
    if kind.endswith("matrix"):
        is_tensor = kind == "3D-symmetric-matrix" and vectors.find_component_dim(array) == later[0]
        return SYMMETRIC_MATRIX if is_tensor else 0
    if vectors.find_component_dim(array) == later[0]:
        return DISPLACEMENT if kind == vectors.DISPLACEMENT else VECTOR
    is_part = kind == vectors.DISPLACEMENT or vectors.has_frame(array[later[0]].variable)
    return VECTOR if (later[0] in _VECTOR_DIMS or kind) and not is_part else 0


def make_world_to_stored(header: Any, coordinate: xr.Variable) -> Floats:
    """Return the matrix from a whole field's components to those in the file."""
    matrix = vectors.compute_mix_matrix(coordinate, _get_stored_to_world(header))
    is_tensor = (int(header["intent_code"]), len(matrix)) == (SYMMETRIC_MATRIX, 6)
    return matrix[_LOWER_TRIANGLE] if is_tensor else matrix


def read_intent_attrs(
    header: Any, affine: Floats, fifth: xr.Variable | None
) -> dict[Hashable, Any]:
    """Return the label mark, and the intent unless the array itself implies all of it."""
    code, name = int(header["intent_code"]), _read_text(header, "intent_name")
    parameters = [float(str(header[field][()])) for field in _PARAMETERS]
    parameters = [number if math.isfinite(number) else 0.0 for number in parameters]
    attrs: dict[Hashable, Any] = {LABEL_ATTRIBUTE: {}} if code in LABEL_INTENTS else {}
    is_field = fifth is not None and vectors.is_whole_field(fifth)
    is_implied = code in (0, LABEL_INTENTS[0]) or is_field
    is_implied |= code == VECTOR and fifth is not None
    if is_implied and not name and not any(parameters):
        return attrs
    intent: dict[str, Any] = {"code": code, "parameters": parameters, "name": name}
    if code > LABEL_INTENTS[-1] or len(_read_further_sizes(header)) > 1:
        intent["sizes"] = _read_further_sizes(header)
    if code in _ALONG_VOXELS:
        intent["axes"] = (np.round(unit_columns(affine), 6) + 0.0).tolist()
    return attrs | {INTENT: intent}


def _read_further_sizes(header: Any) -> list[int]:
    """Return the sizes after the third, without trailing ones. With a fifth, the fourth is 1."""
    sizes = np.trim_zeros(np.subtract(read_shape(header)[3:], 1), "b") + 1
    return [1, *map(int, sizes[1:])] if len(sizes) > 1 else list(map(int, sizes))


def states_intensities(
    header: Any, attrs: Mapping[Any, Any], dtype: np.dtype[Any], stem: str = ""
) -> bool:
    """Return whether the intent or the sidecar says that the values were measured or estimated."""
    if (code := int(header["intent_code"])) in LABEL_INTENTS:
        return False
    if code and (code not in _KINDS or INTENT in attrs):
        return True
    # A mask is often saved with the sidecar of its image, but in a type that no scanner writes.
    is_mask = dtype.itemsize == 1 or dtype == np.int64
    is_mask |= stem.rpartition("_")[2].lower() in _NOT_MEASURED_SUFFIXES
    return is_measured(attrs.get("Modality")) and not is_mask


def is_measured(modality: object) -> bool:
    return str(modality).strip().upper() in {*MEASURED_MODALITIES, "MRI", "PET"}


def set_intent(header: Any, array: xr.DataArray, later: list[Hashable], affine: Floats) -> None:
    """Write the intent. The source's own is kept unless the values were computed from it."""
    intent = array.attrs.get(INTENT)
    code, parameters, name = _parse_intent(intent)
    if LABEL_ATTRIBUTE in array.attrs:
        written = code if code in LABEL_INTENTS else LABEL_INTENTS[0]
    else:
        written = _choose_intent(array, later)
        may_keep = code and code not in LABEL_INTENTS and vectors.find_component_dim(array) is None
        if may_keep and _has_all_components(header, array, later) and is_intensities(array):
            written = code
    header["intent_code"] = written
    if written == SYMMETRIC_MATRIX:
        header["intent_p1"] = 3  # the number of rows, unless the source says otherwise
    if intent is None or written != code:
        return
    header["intent_name"] = _fit_text(name, _MAX_NAME_LENGTH)
    for field, number in zip(_PARAMETERS, parameters, strict=False):
        header[field] = number
    if "axes" in intent and not np.allclose(intent["axes"], unit_columns(affine), atol=1e-4):
        warn(
            f"NIfTI gives the components of intent {code} no frame, so they were not turned. Most "
            "tools measure them along the voxel axes, which now run differently."
        )


def _parse_intent(intent: Any) -> tuple[int, list[float], str]:
    if intent is None:
        return 0, [], ""
    try:
        parameters = list(map(float, intent.get("parameters", ())))
        return int(intent["code"]), parameters, str(intent.get("name", ""))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"attrs[{INTENT!r}] must be a dict with a 'code' ({error!r}). Correct or delete it."
        ) from error


def _has_all_components(header: Any, array: xr.DataArray, later: list[Hashable]) -> bool:
    """Return whether each voxel still has all the components of its intent, in their order."""
    if (stated := array.attrs[INTENT].get("sizes")) is None:
        return True
    sizes = _read_further_sizes(header)
    if array.attrs[INTENT]["code"] == _TIME_SERIES:
        return bool(sizes) or not stated
    is_in_order = all(np.array_equal(array[dim], np.arange(array.sizes[dim])) for dim in later)
    return stated == sizes and is_in_order
