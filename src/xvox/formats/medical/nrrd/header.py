"""Read and check a NRRD header: its fields, which pynrrd parses, and its key/value pairs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import nrrd
import numpy as np

from xvox.containers.checks import check_text, decode_header, escape_undecoded, require_sane_shape
from xvox.errors import warn
from xvox.storage.location import Location

MAX_HEADER_BYTES = 2**26
MAX_AXES = 16
MAX_LINES = 2**18

_MAX_FIELD_LENGTH = 2**14
_PER_AXIS = (
    *("sizes", "space directions", "spacings", "axis mins", "axis maxs"),
    *("centerings", "kinds", "units"),
)
_OTHERS = (
    *("dimension", "type", "encoding", "endian", "data file", "line skip", "byte skip"),
    *("space", "space dimension", "space origin", "space units", "measurement frame"),
)
_FIELDS = {name.replace(" ", ""): name for name in (*_PER_AXIS, *_OTHERS)}
_FIELDS["centers"] = "centerings"
_UNUSED = {"content", "number", "blocksize", "min", "max", "oldmin", "oldmax", "sampleunits"}
_UNUSED |= {"thicknesses", "labels"}
_SIGNED = {"char": "i1", "short": "i2", "int": "i4", "longlong": "i8"}
_SIGNED |= {"shortint": "i2", "longlongint": "i8"} | {f"int{8 * n}": f"i{n}" for n in (1, 2, 4, 8)}
_TYPES = {"float": "f4", "double": "f8"} | {
    prefix + name: kind + code[1]
    for name, code in _SIGNED.items()
    for prefix, kind in {"": "i", "signed": "i", "u": "u", "unsigned": "u"}.items()
    if prefix + name != "char"  # C leaves its sign open
}
_ENCODINGS = {"gz": "gzip", "bz2": "bzip2", "ascii": "text", "txt": "text"}
_ENCODINGS |= {name: name for name in ("raw", "gzip", "bzip2", "text", "hex")}


@dataclass(frozen=True)
class Header:
    """``listed`` has the names after ``data file: LIST``. Attached data starts at ``length``."""

    fields: dict[str, Any]
    pairs: dict[str, str]
    listed: list[str]
    length: int

    @property
    def sizes(self) -> tuple[int, ...]:
        """The sizes of the axes, fastest first, which is the order of every field."""
        return tuple(self.fields["sizes"].tolist())

    @property
    def kinds(self) -> list[str]:
        stated = [kind.lower() for kind in self.get_per_axis("kinds", "none")]
        return ["" if kind in ("none", "???") else kind for kind in stated]

    def get_per_axis(self, name: str, default: Any) -> list[Any]:
        return list(self.fields.get(name, [default] * len(self.sizes)))

    @property
    def encoding(self) -> str:
        if (stated := self.fields["encoding"].lower()) not in _ENCODINGS:
            known = sorted(set(_ENCODINGS.values()))
            raise ValueError(f"its encoding {stated!r} is none of {known}. Convert the file.")
        return _ENCODINGS[stated]

    @property
    def dtype(self) -> np.dtype[Any]:
        stated = self.fields["type"]
        if (code := _TYPES.get(stated.lower().replace(" ", "").removesuffix("_t"))) is None:
            raise ValueError(f"its type {stated!r} is none of NRRD's number types. Correct it.")
        if code[1] == "1" or self.encoding == "text":
            return np.dtype(code)
        order = {"little": "<", "big": ">"}.get(self.fields.get("endian", "").lower())
        if order is None:
            raise ValueError("its endian field is neither little nor big. Add or correct it.")
        return np.dtype(order + code)


def read_header(location: Location) -> Header:
    fields, pairs, listed = dict[str, Any](), dict[str, str](), list[str]()
    with location.open() as file:
        lines = _decode_lines(file)
        length, magic = next(lines, (0, ""))
        if not re.fullmatch(r"NRRD(000[1-5]|00\.01)\s*", magic):
            raise ValueError("it does not start with NRRD0001 to NRRD0005. Check that it is whole.")
        for length, line in lines:  # noqa: B007
            if not line.strip():
                break
            if fields.get("data file", "").split()[:1] == ["LIST"]:
                listed.append(_require_utf8(line.strip()))
            elif not line.startswith("#"):
                _parse_line(line, fields, pairs, location)
    _require_consistent(fields)
    return Header(fields, pairs, listed, length)


def read_lines(file: BinaryIO, start: int) -> Iterator[bytes]:
    """Yield the lines from ``start``. Read in blocks, since a remote file has no buffer."""
    file.seek(start)
    unfinished: list[bytes] = []
    while block := file.read(2**14):
        *whole, rest = block.split(b"\n")
        for line in whole:
            yield b"".join([*unfinished, line, b"\n"])
            unfinished = []
        unfinished.append(rest)
        if file.tell() - start > MAX_HEADER_BYTES:
            raise ValueError(f"its header is over {MAX_HEADER_BYTES >> 20} MiB. Check the file.")
    if last := b"".join(unfinished):
        yield last


def _decode_lines(file: BinaryIO) -> Iterator[tuple[int, str]]:
    """Yield the offset of each line's end, and its text."""
    end = 0
    for number, line in enumerate(read_lines(file, 0)):
        if number > MAX_LINES:
            raise ValueError(f"its header has over {MAX_LINES} lines. Check the file.")
        end += len(line)
        yield end, decode_header(line).rstrip("\r\n")


def _parse_line(line: str, fields: dict[str, Any], pairs: dict[str, str], source: Location) -> None:
    name, colon, text = line.partition(":")
    field = _FIELDS.get(plain := "".join(name.lower().split()))
    if ":=" in line and (field is None or text.startswith("=")):
        key, _, value = check_text(line, source).partition(":=")
        pairs[_unescape(key)] = _unescape(value)
    elif not colon:
        raise ValueError(
            f"its header has the line {line[:40]!r}, which is no field. It may be cut short, or "
            "lack the empty line before the data."
        )
    elif field in fields:
        raise ValueError(f"its header states {field!r} twice. Remove one.")
    elif field is not None:
        fields[field] = _parse_field(field, _require_utf8(text.strip()))
    elif plain not in _UNUSED:
        # It may be a misspelt field of the geometry.
        warn(f"{source}: {name[:40]!r} is no field of NRRD, so it is ignored. Check its spelling.")


def _require_utf8(text: str) -> str:
    """Reject undecodable text, because a unit or a file name is useless with escapes in it."""
    if (shown := escape_undecoded(text)) != text:
        raise ValueError(
            f"its header has '{shown[:80]}', which is not UTF-8. Write that in UTF-8 or ASCII."
        )
    return text


def _parse_field(field: str, text: str) -> Any:
    try:
        if len(text) > _MAX_FIELD_LENGTH:
            raise ValueError(f"it is over {_MAX_FIELD_LENGTH} characters")
        if field == "sizes" and not all(re.fullmatch(r"\+?\d{1,18}", n) for n in text.split()):
            raise ValueError("sizes are whole numbers")  # pynrrd would round them
        if field in ("space directions", "space origin", "measurement frame"):
            text = " ".join(re.findall(r"\([^()]*\)|none|.", "".join(text.lower().split())))
        if field == "space directions":
            return [nrrd.parse_optional_vector(word, float) for word in text.split()]
        return nrrd.read_header(["NRRD0005", f"{field}: {text}"])[field]
    except (nrrd.NRRDError, IndexError, ValueError) as error:
        raise ValueError(f"its {field!r} is {text[:80]!r} ({error}). Correct it.") from error


def _require_consistent(fields: dict[str, Any]) -> None:
    if absent := [n for n in ("type", "dimension", "sizes", "encoding") if n not in fields]:
        raise ValueError(f"its header lacks {', '.join(absent)}. Check that it is whole.")
    if not 2 <= (count := fields["dimension"]) <= MAX_AXES:
        raise ValueError(f"its dimension is {count}, but an image has 2 to {MAX_AXES} axes.")
    for name in _PER_AXIS:
        if name in fields and len(fields[name]) != count:
            raise ValueError(
                f"its dimension is {count}, but {name!r} has {len(fields[name])} entries. "
                "Give it one for each axis."
            )
    require_sane_shape(fields["sizes"].tolist(), "its 'sizes'")


def is_field(name: str) -> bool:
    return "".join(name.lower().split()) in (*_FIELDS, *_UNUSED)


def escape(text: str) -> str:
    return text.replace("\\", "\\\\").replace("\n", "\\n")


def _unescape(text: str) -> str:
    return re.sub(r"\\([\\n])", lambda found: "\n" if found[1] == "n" else "\\", text)
