"""The header's text and extensions. They are attributes, so that every format's copy has them."""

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

from xvox.errors import warn
from xvox.formats.gzipped import unpacking
from xvox.formats.nifti.header import PAIR_ENDING, member_of_pair
from xvox.formats.text import check_text
from xvox.geometry.affines import Floats, unit_columns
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
    from xvox.model.stored import is_stored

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
