"""An FDF header: declarations in the manner of C, up to a NUL byte."""

import io
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from xvox.formats.chunking import require_sane_shape
from xvox.formats.raw_source import RawSource
from xvox.formats.text import check_text, decode_header
from xvox.geometry.affines import Floats
from xvox.storage.location import Location

MAX_HEADER_BYTES = 2**16

_TOKEN = re.compile(r'"[^"\n]*"?|/\*.*?(?:\*/|\Z)|#[^\r\n]*|[=;]|[^\s=;{},"]+', re.DOTALL)
_KINDS = {"float": "f", "double": "f", "integer": "i", "int": "i", "short": "i"}
_CODES = {"f32": "f4", "f64": "f8", "i8": "u1", "i16": "i2", "i32": "i4"}


@dataclass(frozen=True, eq=False)
class Header:
    """``fields`` has the words of each declaration, as often as it was made."""

    location: Location
    fields: dict[str, set[tuple[str, ...]]]
    length: int
    padding: bytes
    file_size: int

    def bad(self, name: str, wanted: str) -> ValueError:
        stated = " and ".join(sorted(str(list(words))[:120] for words in self.fields[name])[:2])
        return ValueError(
            f"the {name} of {self.location.name} is {stated}, which is not {wanted}. Correct it."
        )

    def words(self, name: str) -> tuple[str, ...]:
        """Empty if it is absent."""
        first, *others = self.fields.get(name, [()])
        if others:
            raise self.bad(name, "one value")
        return tuple(check_text(word, self.location) for word in first)

    def word(self, name: str) -> str:
        return " ".join(self.words(name)).strip().lower()

    def numbers(self, name: str, count: int, default: Any = None) -> Floats:
        if name not in self.fields:
            if default is None:
                raise ValueError(f"{self.location.name} lacks {name}. Check that it is FDF.")
            return np.array(default, float).ravel()
        words = self.words(name)
        try:
            numbers = np.array(words, float)
        except ValueError:
            numbers = np.empty(0)
        if len(numbers) != count or not (np.abs(numbers) < 1e15).all():
            raise self.bad(name, f"{count} of the finite numbers")
        return numbers

    def whole(self, name: str, count: int = 1, default: int | None = None) -> tuple[int, ...]:
        numbers = self.numbers(name, count, default)
        if (numbers % 1).any():
            raise self.bad(name, "whole")
        return tuple(map(int, numbers))

    @property
    def shape(self) -> tuple[int, ...]:
        """As k, j, i."""
        if (rank := self.whole("rank")[0]) not in (2, 3):
            raise self.bad("rank", "2 or 3, that of an image")
        shape = (*self.whole("matrix", rank), 1)[2::-1]
        require_sane_shape(shape, f"the matrix of {self.location.name}")
        return shape

    @property
    def dtype(self) -> np.dtype[Any]:
        storage, (bits,) = self.word("storage"), self.whole("bits")
        code = _CODES.get(f"{_KINDS.get(storage)}{bits}")
        if self.word("type") == "complex":
            code = {"f4": "c8", "f8": "c16"}.get(str(code))
        if code is None:
            raise ValueError(
                f"{self.location.name} stores {storage!r} of {bits} bits and the type "
                f"{self.word('type')!r}, which is no number type of FDF. Correct it."
            )
        # The field came with Linux consoles; the Suns before them were big-endian.
        if (big := self.whole("bigendian", default=1)[0]) not in (0, 1):
            raise self.bad("bigendian", "0 or 1")
        return np.dtype("<>"[big] + code)


def read_header(location: Location) -> Header:
    with location.open() as file:
        block, size = file.read(MAX_HEADER_BYTES), file.seek(0, io.SEEK_END)
    text, ended, rest = block.partition(b"\0")
    if not ended:
        hint = "" if location.is_local else " A folder of slices must be a local one."
        raise ValueError(
            f"{location.name} does not start with an FDF header, which ends with a NUL byte "
            f"within {MAX_HEADER_BYTES >> 10} KiB. Check that it is whole.{hint}"
        )
    fields = _declarations(decode_header(text))
    return Header(location, fields, len(text) + 1, rest[:8], size)


def _declarations(text: str) -> dict[str, set[tuple[str, ...]]]:
    fields: dict[str, set[tuple[str, ...]]] = {}
    tokens: list[str] = []
    for token in _TOKEN.findall(text):
        if token != ";":
            tokens += [] if token.startswith(("#", "/*")) else [token]
            continue
        if tokens.count("=") > 1:
            raise ValueError(f"a header lacks a ';' in {' '.join(tokens)[:60]!r}. Add it.")
        if "=" in tokens:
            at = tokens.index("=")
            names = re.findall(r"[a-z_]\w*", " ".join(tokens[:at]).lower())
            # Units tell TE from te, and letter case is all that tells them apart.
            capitals = (name for name in ("TE", "TI", "TR") if name in tokens[:at])
            name = next(capitals, "".join(names[-1:]))
            fields.setdefault(name, set()).add(tuple(one.strip('"') for one in tokens[at + 1 :]))
        tokens = []
    return fields


def open_voxels(header: Header, leading: int) -> RawSource:
    """With ``leading`` axes of length 1 before k."""
    shape, dtype, file = header.shape, header.dtype, header.location
    needed = math.prod(shape) * dtype.itemsize
    spare = header.file_size - header.length - needed
    aligns = spare == -header.length % dtype.itemsize and not header.padding[:spare].strip(b"\0\n ")
    if spare and not aligns:
        raise ValueError(
            f"the header of {file.name} describes {needed} bytes, but {needed + spare} follow it. "
            "The file is truncated or damaged; copy it again, in binary mode."
        )
    shape = (*(1,) * leading, *shape)
    return RawSource(file, header.length + spare, shape, dtype, None, None, False, file.stamp())
