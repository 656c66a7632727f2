"""Parse a MetaImage header: lines of ``key = value``, of which ``ElementDataFile`` is the last."""

import io
import re
from dataclasses import dataclass

import numpy as np

from xvox.containers.checks import decode_header, require_sane_shape
from xvox.geometry.affines import Floats
from xvox.storage.location import Location

_FIRST_READ_BYTES = 2**14
_MAX_HEADER_BYTES = 2**22
_LAST_LINE = re.compile(rb"(?m)^[ \t]*ElementDataFile[ \t]*[=:]([^\n]*)(\n|\Z)")


@dataclass(frozen=True)
class Header:
    """``length`` is in bytes. ``listed`` has the lines after ``ElementDataFile = LIST``."""

    fields: dict[str, str]
    length: int
    listed: list[str]

    def get_numbers(self, count: int, *keys: str) -> Floats | None:
        """Return the value of the first of ``keys`` that the header has, or None."""
        if (key := next((key for key in keys if key in self.fields), None)) is None:
            return None
        try:
            numbers = np.array(self.fields[key].split(), float)
        except ValueError:
            numbers = np.empty(0)
        # ITK ignores further numbers in a list. In a matrix they would shift its rows.
        is_too_long = count > 1 and key.endswith(("Matrix", "Direction", "Rotation", "Orientation"))
        numbers = numbers if is_too_long else numbers[:count]
        if len(numbers) != count or not (np.abs(numbers) < 1e100).all():
            raise ValueError(
                f"its {key} is {self.fields[key]!r:.80}, not {count} finite numbers. Correct it."
            )
        return numbers

    def get_integers(self, count: int, key: str, default: int | None = None) -> list[int]:
        numbers = self.get_numbers(count, key)
        if numbers is None and default is not None:
            return [default] * count
        if numbers is None or (numbers % 1).any():
            raise ValueError(f"its header has no {key} of whole numbers. Correct it.")
        return list(map(int, numbers))

    def get_flag(self, *keys: str, default: bool = False) -> bool:
        stated = (self.fields[key] for key in keys if key in self.fields)
        return next((text.startswith(("T", "t", "1")) for text in stated), default)

    @property
    def sizes(self) -> list[int]:
        """The lengths of the axes, fastest first."""
        if (count := self.get_integers(1, "NDims")[0]) not in (2, 3, 4):
            raise ValueError(f"its NDims is {count}, but xvox reads 2 to 4. Split it with ITK.")
        sizes = self.get_integers(count, "DimSize")
        require_sane_shape(sizes, "its DimSize")
        return sizes


def read_header(location: Location) -> Header:
    with location.open() as file:
        size = file.seek(0, io.SEEK_END)
        for limit in (_FIRST_READ_BYTES, _MAX_HEADER_BYTES):
            file.seek(0)
            data = file.read(min(limit, size))
            last = _LAST_LINE.search(data)
            is_list = bool(last and re.fullmatch(rb"LIST(\s+\d+D?)?", last[1].strip()))
            if last and (len(data) == size or (last[2] and not is_list)):
                break
        else:
            raise ValueError(
                "it has no line ElementDataFile, or its header is over the limit of "
                f"{_MAX_HEADER_BYTES >> 20} MiB. Check that it is whole, and is saved as UTF-8."
            )
    lines = (re.split("[=:]", line, maxsplit=1) for line in _split_lines(data[: last.end()]))
    fields = {line[0].strip(): line[1].strip() for line in lines if len(line) == 2}
    if (kind := fields.get("ObjectType", "Image")) != "Image":
        raise ValueError(f"it holds a {kind!r:.40}, not an image. Open it with ITK.")
    return Header(fields, last.end(), _split_lines(data[last.end() :]) if is_list else [])


def _split_lines(data: bytes) -> list[str]:
    return [line.strip() for line in decode_header(data).split("\n") if line.strip()]
