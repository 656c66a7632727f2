"""Values of a dataset's elements, taken from their bytes.

pydicom's own conversion takes longer than reading the file, and quotes what it finds wrong.
No message here quotes a value, since a damaged length may have swallowed a patient's name.
"""

import functools
import math
import struct
from typing import Any, NamedTuple

from pydicom.datadict import dictionary_VR, tag_for_keyword
from pydicom.dataset import Dataset
from pydicom.values import convert_SQ

_BINARY = {"US": "H", "SS": "h", "US or SS": "H", "UL": "L", "SL": "l", "FL": "f", "FD": "d"}
_MAX_NAME_LENGTH = 64

Numbers = tuple[float, ...]


class Private(NamedTuple):
    """A maker's own element. ``tag`` is its usual place, but the creator's block may be any."""

    maker: str
    creator: str
    tag: int
    vr: str


Key = str | Private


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

    @functools.cached_property
    def _blocks(self) -> dict[tuple[int, str], int]:
        """The first tag of each private block, by its group and its creator."""
        creators = (tag for tag in self._elements if tag & 0x1FF00 == 0x10000)
        own = {
            (tag >> 16, self._text(tag).upper()): tag & 0xFFFF0000 | (tag & 0xFF) << 8
            for tag in creators
        }
        return own if self._under is None else self._under._blocks | own

    @functools.cached_property
    def _maker(self) -> str:
        return self.text("Manufacturer")

    def _locate(self, key: Key) -> tuple[int, str]:
        """Return the tag and its usual VR. The tag is -1 if the file lacks the private block."""
        if isinstance(key, str):
            return _entry(key)
        if block := self._blocks.get((key.tag >> 16, key.creator)):
            return block | key.tag & 0xFF, key.vr
        # Some anonymisers keep a maker's elements, but not the name of their creator.
        is_orphan = self._maker.startswith(key.maker) and not self._find(
            key.tag & 0xFFFF0000 | key.tag >> 8 & 0xFF
        )
        return key.tag if is_orphan else -1, key.vr

    def __contains__(self, key: Key) -> bool:
        return self._find(self._locate(key)[0]) is not None

    def raw(self, tag: int | Private) -> bytes:
        found = self._find(tag if isinstance(tag, int) else self._locate(tag)[0])
        value = b"" if found is None else found[1].value
        return value if isinstance(value, bytes) else str(value).encode("latin-1", "replace")

    def _text(self, tag: int) -> str:
        return self.raw(tag).decode("latin-1").strip(" \0")

    def text(self, key: Key) -> str:
        """For codes and UIDs, which are ASCII."""
        return self._text(self._locate(key)[0]).upper()

    def name(self, key: Key) -> str:
        """Return a short ASCII text as it is spelled, or nothing if it is not such."""
        text = self._text(self._locate(key)[0])
        return (
            text if len(text) <= _MAX_NAME_LENGTH and text.isascii() and text.isprintable() else ""
        )

    def words(self, key: Key) -> tuple[str, ...]:
        return tuple(word.strip() for word in self.text(key).split("\\"))

    def items(self, key: Key) -> list[Dataset]:
        tag = self._locate(key)[0]
        if (found := self._find(tag)) is None:
            return []
        value = found[0][tag].value
        # Without a VR in the file, pydicom does not know that a private element is a sequence.
        return list(convert_SQ(value, True, True) if isinstance(value, bytes) else value)

    def first(self, key: Key) -> "Tags":
        """Return the elements of a sequence's first item; none if it is absent."""
        return Tags(*self.items(key)[:1])

    def numbers(self, key: Key, count: int | None = None) -> Numbers:
        """Empty if absent. For elements that values or places depend on, so a bad one raises."""
        try:
            numbers = self._parse(key)
        except (ValueError, struct.error):
            numbers = (math.nan,)
        if numbers and not (count in (None, len(numbers)) and all(map(math.isfinite, numbers))):
            wanted = {None: "a list of numbers", 1: "a number"}.get(count, f"{count} numbers")
            raise ValueError(f"its {key} is not {wanted}")
        return numbers

    def number(self, key: Key, default: float) -> float:
        return (self.numbers(key, 1) or (default,))[0]

    def hints(self, key: Key, count: int | None = None) -> Numbers:
        """For elements that an image can do without, so a bad one counts as absent."""
        try:
            return self.numbers(key, count)
        except ValueError:
            return ()

    def hint(self, *keys: Key) -> float:
        """The first that is there, or 0."""
        for key in keys:
            if found := self.hints(key):
                return found[0]
        return 0.0

    def _parse(self, key: Key) -> Numbers:
        tag, usual = self._locate(key)
        if (found := self._find(tag)) is None:
            return ()
        element = found[1]
        code = _BINARY.get(usual if element.VR in (None, "UN") else element.VR)
        if code and isinstance(element.value, bytes):
            order = "<" if element.is_little_endian else ">"
            count = len(element.value) // struct.calcsize(order + code)
            return struct.unpack(f"{order}{count}{code}", element.value)
        words = self.words(key)
        return tuple(map(float, words)) if any(words) else ()
