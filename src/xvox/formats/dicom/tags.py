"""Values of a dataset's elements, taken from their bytes.

pydicom's own conversion takes longer than reading the file, and quotes what it finds wrong.
No message here quotes a value, since a damaged length may have swallowed a patient's name.
"""

import functools
import math
import struct
from typing import Any

from pydicom.datadict import dictionary_VR, tag_for_keyword
from pydicom.dataset import Dataset

_BINARY = {"US": "H", "SS": "h", "UL": "L", "SL": "l", "FL": "f", "FD": "d"}

Numbers = tuple[float, ...]


@functools.cache
def _entry(keyword: str) -> tuple[int, str]:
    tag = tag_for_keyword(keyword)
    assert tag is not None, keyword
    return tag, dictionary_VR(tag)


class Tags:
    """Of elements that several datasets have, the last one's counts. An empty one is absent."""

    def __init__(self, *datasets: Dataset, under: "Tags | None" = None) -> None:
        self._under = under
        self._elements = {
            int(tag): (dataset, element) for dataset in datasets for tag, element in dataset.items()
        }

    def _find(self, tag: int) -> tuple[Dataset, Any] | None:
        found = self._elements.get(tag)
        if found is not None and found[1].value:
            return found
        return None if self._under is None else self._under._find(tag)

    def __contains__(self, keyword: str) -> bool:
        return self._find(_entry(keyword)[0]) is not None

    def raw(self, tag: int) -> bytes:
        found = self._find(tag)
        value = b"" if found is None else found[1].value
        return value if isinstance(value, bytes) else str(value).encode("latin-1", "replace")

    def text(self, keyword: str) -> str:
        """For codes and UIDs, which are ASCII."""
        return self.raw(_entry(keyword)[0]).decode("latin-1").strip(" \0").upper()

    def words(self, keyword: str) -> tuple[str, ...]:
        return tuple(word.strip() for word in self.text(keyword).split("\\"))

    def items(self, keyword: str) -> list[Dataset]:
        tag = _entry(keyword)[0]
        return [] if (found := self._find(tag)) is None else list(found[0][tag].value)

    def numbers(self, keyword: str, count: int | None = None) -> Numbers:
        """Empty if absent. For elements that values or places depend on, so a bad one raises."""
        try:
            numbers = self._parse(keyword)
        except (ValueError, struct.error):
            numbers = (math.nan,)
        if not all(map(math.isfinite, numbers)) or (numbers and count not in (None, len(numbers))):
            wanted = {None: "a list of numbers", 1: "a number"}.get(count, f"{count} numbers")
            raise ValueError(f"its {keyword} is not {wanted}")
        return numbers

    def number(self, keyword: str, default: float) -> float:
        return (self.numbers(keyword, 1) or (default,))[0]

    def hints(self, keyword: str) -> Numbers:
        """For elements that an image can do without, so a bad one counts as absent."""
        try:
            return self.numbers(keyword)
        except ValueError:
            return ()

    def hint(self, *keywords: str) -> float:
        """The first that is there, or 0."""
        return next((found[0] for found in map(self.hints, keywords) if found), 0.0)

    def _parse(self, keyword: str) -> Numbers:
        tag, usual = _entry(keyword)
        if (found := self._find(tag)) is None:
            return ()
        element = found[1]
        code = _BINARY.get(usual if element.VR in (None, "UN") else element.VR)
        if code and isinstance(element.value, bytes):
            order = "<" if element.is_little_endian else ">"
            count = len(element.value) // struct.calcsize(order + code)
            return struct.unpack(f"{order}{count}{code}", element.value)
        words = self.words(keyword)
        return tuple(map(float, words)) if any(words) else ()
