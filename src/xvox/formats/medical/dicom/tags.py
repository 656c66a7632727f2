"""Parse a file up to its pixel data, and read the values of its elements from their bytes.

pydicom's own conversion takes longer than reading the file, and quotes what it finds wrong. No
message here quotes a value, since an element with a damaged length may include a patient's name.
"""

import functools
import io
import math
import struct
from typing import Any, BinaryIO, NamedTuple

from pydicom import uid
from pydicom.datadict import dictionary_VR, tag_for_keyword
from pydicom.dataset import Dataset, FileDataset, FileMetaDataset
from pydicom.filereader import read_dataset, read_partial, read_preamble
from pydicom.values import convert_SQ

from xvox.containers.compression import Inflater

_STRUCT_CODES = {"US": "H", "SS": "h", "US or SS": "H", "UL": "L", "SL": "l", "FL": "f", "FD": "d"}
_MAX_NAME_LENGTH = 64
_PIXEL_KEYWORDS = {
    0x7FE00010: "PixelData",
    0x7FE00008: "FloatPixelData",
    0x7FE00009: "DoubleFloatPixelData",
}
_MAX_HEADER_BYTES = 2**26
_DEFLATED = uid.DeflatedExplicitVRLittleEndian
_SYNTAX_ELEMENT = b"\x02\x00\x10\x00UI"


class PrivateTag(NamedTuple):
    """A vendor's private element. ``tag`` is its usual tag, but a file may use another block."""

    vendor: str
    creator: str
    tag: int
    vr: str


Key = str | PrivateTag
Numbers = tuple[float, ...]


@functools.cache
def _look_up_keyword(keyword: str) -> tuple[int, str]:
    tag = tag_for_keyword(keyword)
    assert tag is not None, keyword
    return tag, dictionary_VR(tag)


class Tags:
    """The elements of several datasets, where later ones win. Empty elements count as absent."""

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
        """The first tag of each private block, keyed by its group and its creator."""
        creators = (tag for tag in self._elements if tag & 0x1FF00 == 0x10000)
        own = {
            (tag >> 16, self._decode(tag).upper()): tag & 0xFFFF0000 | (tag & 0xFF) << 8
            for tag in creators
        }
        return own if self._under is None else self._under._blocks | own

    @functools.cached_property
    def _vendor(self) -> str:
        return self.get_text("Manufacturer")

    def _locate(self, key: Key) -> tuple[int, str]:
        """Return the tag and its usual VR. The tag is -1 if the file lacks the private block."""
        if isinstance(key, str):
            return _look_up_keyword(key)
        if block := self._blocks.get((key.tag >> 16, key.creator)):
            return block | key.tag & 0xFF, key.vr
        # Some anonymisers keep a vendor's elements, but not the name of their creator.
        creator_tag = key.tag & 0xFFFF0000 | key.tag >> 8 & 0xFF
        is_orphan = self._vendor.startswith(key.vendor) and not self._find(creator_tag)
        return key.tag if is_orphan else -1, key.vr

    def __contains__(self, key: Key) -> bool:
        return self._find(self._locate(key)[0]) is not None

    def get_bytes(self, tag: int | PrivateTag) -> bytes:
        found = self._find(tag if isinstance(tag, int) else self._locate(tag)[0])
        value = b"" if found is None else found[1].value
        return value if isinstance(value, bytes) else str(value).encode("latin-1", "replace")

    def _decode(self, tag: int) -> str:
        return self.get_bytes(tag).decode("latin-1").strip(" \0")

    def get_text(self, key: Key) -> str:
        """Return an ASCII value, such as a code or a UID, in upper case."""
        return self._decode(self._locate(key)[0]).upper()

    def get_name(self, key: Key) -> str:
        """Return a value in its own letter case, or "" unless it is short, printable ASCII."""
        text = self._decode(self._locate(key)[0])
        is_name = len(text) <= _MAX_NAME_LENGTH and text.isascii() and text.isprintable()
        return text if is_name else ""

    def get_words(self, key: Key) -> tuple[str, ...]:
        return tuple(word.strip() for word in self.get_text(key).split("\\"))

    def get_items(self, key: Key) -> list[Dataset]:
        tag = self._locate(key)[0]
        if (found := self._find(tag)) is None:
            return []
        value = found[0][tag].value
        # Without a VR in the file, pydicom does not know that a private element is a sequence.
        return list(convert_SQ(value, True, True) if isinstance(value, bytes) else value)

    def get_first_item(self, key: Key) -> "Tags":
        """Return the elements of a sequence's first item. They are empty if there is no item."""
        return Tags(*self.get_items(key)[:1])

    def get_numbers(self, key: Key, count: int | None = None) -> Numbers:
        """Return () if absent, and raise if invalid. Use it where voxels or positions need it."""
        try:
            numbers = self._parse(key)
        except (ValueError, struct.error):
            numbers = (math.nan,)
        if numbers and not (count in (None, len(numbers)) and all(map(math.isfinite, numbers))):
            wanted = {None: "a list of numbers", 1: "a number"}.get(count, f"{count} numbers")
            raise ValueError(f"its {key} is not {wanted}")
        return numbers

    def get_number(self, key: Key, default: float) -> float:
        return (self.get_numbers(key, 1) or (default,))[0]

    def try_numbers(self, key: Key, count: int | None = None) -> Numbers:
        """Return () if absent or invalid. Use it for elements that an image can do without."""
        try:
            return self.get_numbers(key, count)
        except ValueError:
            return ()

    def try_number(self, *keys: Key) -> float:
        """Return the first number of the first valid element among ``keys``, or 0."""
        for key in keys:
            if found := self.try_numbers(key):
                return found[0]
        return 0.0

    def _parse(self, key: Key) -> Numbers:
        tag, usual_vr = self._locate(key)
        if (found := self._find(tag)) is None:
            return ()
        element = found[1]
        code = _STRUCT_CODES.get(usual_vr if element.VR in (None, "UN") else element.VR)
        if code and isinstance(element.value, bytes):
            order = "<" if element.is_little_endian else ">"
            count = len(element.value) // struct.calcsize(order + code)
            return struct.unpack(f"{order}{count}{code}", element.value)
        words = self.get_words(key)
        return tuple(map(float, words)) if any(words) else ()


class PixelElement(NamedTuple):
    """Locates the pixel data, which is ``length`` bytes at ``start`` in a file of ``size`` bytes.

    In a deflated file, these count inflated bytes of the stream that begins at ``deflated_at``.
    """

    keyword: str
    start: int
    length: int
    size: int
    deflated_at: int | None


def parse_header(file: BinaryIO) -> tuple[FileDataset, PixelElement | None]:
    found: list[tuple[str, int, int]] = []

    def is_pixels(tag: int, vr: str | None, length: int) -> bool:
        if keyword := _PIXEL_KEYWORDS.get(int(tag)):
            found.append((keyword, 8 if vr is None else 12, length))
        return bool(keyword)

    stream: Any = file
    deflated_at = None
    if (meta := _read_meta_if_deflated(file)) is None:
        file.seek(0)
        dataset = read_partial(file, is_pixels, force=True)
    else:
        deflated_at = file.tell()
        stream = _DeflatedHeader(file)
        elements = read_dataset(stream, False, True, stop_when=is_pixels)
        dataset = FileDataset("", elements, None, meta, False, True)
        if stream.failure:  # pydicom swallows some errors.
            raise stream.failure
    if not found:
        return dataset, None
    keyword, prefix_length, length = found[-1]
    start = stream.tell() + prefix_length
    size = file.seek(0, io.SEEK_END) if meta is None else stream.measure()
    return dataset, PixelElement(keyword, start, length, size, deflated_at)


def _read_meta_if_deflated(file: BinaryIO) -> FileMetaDataset | None:
    """Return a deflated file's meta information, and leave the file at the start of its stream."""
    file.seek(0)
    start = file.read(1024)
    # This check saves most files from having their meta information parsed twice.
    if _SYNTAX_ELEMENT in start and _DEFLATED.encode() not in start:
        return None
    file.seek(0)
    read_preamble(file, force=True)
    meta = read_dataset(file, False, True, stop_when=lambda tag, *_: tag >> 16 != 2)
    return FileMetaDataset(meta) if meta.get("TransferSyntaxUID") == _DEFLATED else None


class _DeflatedHeader(io.BytesIO):
    """The start of a deflate stream. It is inflated only as far as it is read, to save memory."""

    def __init__(self, file: BinaryIO) -> None:
        self._pieces = Inflater(None, file.tell(), "deflate").read_pieces(file)
        self._length = 0
        self.failure: Exception | None = None

    def read(self, size: int | None = -1, /) -> bytes:
        start = self.tell()
        try:
            if size is None or not 0 <= size <= _MAX_HEADER_BYTES - start:
                limit = _MAX_HEADER_BYTES >> 20
                raise ValueError(f"its deflated header is over the limit of {limit} MiB")
            self.seek(self._length)
            while self._length < start + size and (piece := next(self._pieces, None)) is not None:
                self._length += self.write(piece)
        except (OSError, ValueError) as error:
            self.failure = error
            raise
        self.seek(start)
        return super().read(size)

    def measure(self) -> int:
        """Return the inflated size of the whole stream, without keeping the rest of it."""
        return self._length + sum(map(len, self._pieces))
