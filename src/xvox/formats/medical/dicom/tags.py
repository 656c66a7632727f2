"""Values of a dataset's elements, taken from their bytes.

pydicom's own conversion takes longer than reading the file, and quotes what it finds wrong.
No message here quotes a value, since a damaged length may have swallowed a patient's name.
The private elements that are read, and Siemens' binary header within one of them.
Parse a file up to its pixel data. A deflated one is never held whole.
"""

import functools
import io
import math
import struct
from functools import partial
from typing import Any, BinaryIO, NamedTuple

from pydicom import uid
from pydicom.datadict import dictionary_VR, tag_for_keyword
from pydicom.dataset import Dataset, FileDataset, FileMetaDataset
from pydicom.filereader import read_dataset, read_partial, read_preamble
from pydicom.values import convert_SQ

from xvox.containers.compression import Inflater

_STRUCT_CODES = {"US": "H", "SS": "h", "US or SS": "H", "UL": "L", "SL": "l", "FL": "f", "FD": "d"}
_MAX_NAME_LENGTH = 64

Numbers = tuple[float, ...]

_PIXEL_KEYWORDS = {
    0x7FE00010: "PixelData",
    0x7FE00008: "FloatPixelData",
    0x7FE00009: "DoubleFloatPixelData",
}
_MAX_HEADER_BYTES = 2**26

_DEFLATED = uid.DeflatedExplicitVRLittleEndian
_SYNTAX_ELEMENT = b"\x02\x00\x10\x00UI"


class PrivateTag(NamedTuple):
    """A maker's own element. ``tag`` is its usual place, but the creator's block may be any."""

    maker: str
    creator: str
    tag: int
    vr: str


Key = str | PrivateTag


@functools.cache
def _look_up_keyword(keyword: str) -> tuple[int, str]:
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
            return _look_up_keyword(key)
        if block := self._blocks.get((key.tag >> 16, key.creator)):
            return block | key.tag & 0xFF, key.vr
        # Some anonymisers keep a maker's elements, but not the name of their creator.
        is_orphan = self._maker.startswith(key.maker) and not self._find(
            key.tag & 0xFFFF0000 | key.tag >> 8 & 0xFF
        )
        return key.tag if is_orphan else -1, key.vr

    def __contains__(self, key: Key) -> bool:
        return self._find(self._locate(key)[0]) is not None

    def raw(self, tag: int | PrivateTag) -> bytes:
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
        code = _STRUCT_CODES.get(usual if element.VR in (None, "UN") else element.VR)
        if code and isinstance(element.value, bytes):
            order = "<" if element.is_little_endian else ">"
            count = len(element.value) // struct.calcsize(order + code)
            return struct.unpack(f"{order}{count}{code}", element.value)
        words = self.words(key)
        return tuple(map(float, words)) if any(words) else ()


_GE_ACQUISITION = partial(PrivateTag, "GE", "GEMS_ACQU_01")
_GE_PARAMETERS = partial(PrivateTag, "GE", "GEMS_PARM_01")
GE_B_VALUE = _GE_PARAMETERS(0x00431039, "IS")
GE_GRADIENT = tuple(_GE_ACQUISITION(tag, "DS") for tag in (0x001910BB, 0x001910BC, 0x001910BD))
GE_GROUP_DELAY = _GE_PARAMETERS(0x0043107C, "FL")
GE_MULTIBAND = _GE_PARAMETERS(0x004310B6, "LO")
GE_PROTOCOL = PrivateTag("GE", "GEMS_SERS_01", 0x0025101B, "OB")
GE_TIMER = PrivateTag("GE", "GEMS_RELA_01", 0x0021105E, "DS")

_PHILIPS = partial(PrivateTag, "PHILIPS", "PHILIPS IMAGING DD 001")
_PHILIPS_MR_1 = partial(PrivateTag, "PHILIPS", "PHILIPS MR IMAGING DD 001")
_PHILIPS_MR_5 = partial(PrivateTag, "PHILIPS", "PHILIPS MR IMAGING DD 005")
PHILIPS_B_VALUE = _PHILIPS(0x20011003, "FL")
PHILIPS_DIRECTIONALITY = _PHILIPS(0x20011004, "CS")
PHILIPS_FRAME = _PHILIPS_MR_5(0x2005140F, "SQ")
PHILIPS_GRADIENT = tuple(_PHILIPS_MR_1(tag, "FL") for tag in (0x200510B0, 0x200510B1, 0x200510B2))
PHILIPS_LABEL_TYPE = _PHILIPS_MR_5(0x20051429, "CS")
PHILIPS_TECHNIQUE = _PHILIPS(0x20011020, "LO")

_SIEMENS = partial(PrivateTag, "SIEMENS", "SIEMENS MR HEADER")
SIEMENS_B_MATRIX = _SIEMENS(0x00191027, "FD")
SIEMENS_B_VALUE = _SIEMENS(0x0019100C, "IS")
SIEMENS_CSA = PrivateTag("SIEMENS", "SIEMENS CSA HEADER", 0x00291010, "OB")
SIEMENS_DIRECTIONALITY = _SIEMENS(0x0019100D, "CS")
SIEMENS_GRADIENT = _SIEMENS(0x0019100E, "FD")
SIEMENS_SLICE_TIMES = _SIEMENS(0x00191029, "FD")

_UIH = partial(PrivateTag, "UIH", "IMAGE PRIVATE HEADER")
UIH_B_VALUE = _UIH(0x00651009, "FD")
UIH_GRADIENT = _UIH(0x00651037, "FD")
UIH_TILES = _UIH(0x00651051, "SQ")

_CSA_COUNT = slice(76, 80)  # where an entry has its number of items


def read_csa(tags: Tags, *names: str) -> list[Numbers]:
    """Return the numbers of each named entry of Siemens' CSA image header."""
    data = tags.raw(SIEMENS_CSA)
    starts = (data.find(name.encode() + b"\0") for name in names)
    # Parsing takes longer than reading the file, and most files have none of these entries.
    if not any(start >= 0 and any(data[start:][_CSA_COUNT]) for start in starts):
        return [() for _ in names]
    from nibabel.nicom import csareader

    try:
        entries = csareader.read(data)["tags"]
        return [tuple(map(float, entries.get(name, {}).get("items", ()))) for name in names]
    except (AssertionError, ValueError, csareader.CSAError, struct.error):
        return [() for _ in names]  # an anonymiser has overwritten parts of it


class PixelElement(NamedTuple):
    """The pixel data: its value is ``length`` bytes at ``start``, in a file of ``size``.

    In a deflated file these count inflated bytes, of the stream that begins at ``deflated_at``.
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
    if (meta := _read_meta_if_deflated(file)) is None:
        file.seek(0)
        dataset, deflated_at = read_partial(file, is_pixels, force=True), None
    else:
        deflated_at, stream = file.tell(), _DeflatedHeader(file)
        elements = read_dataset(stream, False, True, stop_when=is_pixels)
        dataset = FileDataset("", elements, None, meta, False, True)
        if stream.failure:  # pydicom passes over some errors.
            raise stream.failure
    if not found:
        return dataset, None
    (keyword, head, length), start = found[-1], stream.tell()
    size = file.seek(0, io.SEEK_END) if meta is None else stream.measure()
    return dataset, PixelElement(keyword, start + head, length, size, deflated_at)


def _read_meta_if_deflated(file: BinaryIO) -> FileMetaDataset | None:
    """This leaves a deflated file at the start of its stream."""
    file.seek(0)
    start = file.read(1024)
    # Most files are spared a second parse of their meta information.
    if _SYNTAX_ELEMENT in start and _DEFLATED.encode() not in start:
        return None
    file.seek(0)
    read_preamble(file, force=True)
    meta = read_dataset(file, False, True, stop_when=lambda tag, *_: tag >> 16 != 2)
    return FileMetaDataset(meta) if meta.get("TransferSyntaxUID") == _DEFLATED else None


class _DeflatedHeader(io.BytesIO):
    """The start of a deflate stream, which is inflated as far as it is read."""

    def __init__(self, file: BinaryIO) -> None:
        self._pieces, self._held = Inflater(None, file.tell(), raw=True).pieces(file), 0
        self.failure: Exception | None = None

    def read(self, size: int | None = -1, /) -> bytes:
        start = self.tell()
        try:
            if size is None or not 0 <= size <= _MAX_HEADER_BYTES - start:
                raise ValueError(
                    f"its deflated header is over the limit of {_MAX_HEADER_BYTES >> 20} MiB"
                )
            self.seek(self._held)
            while self._held < start + size and (piece := self._next_piece()) is not None:
                self._held += self.write(piece)
        except (OSError, ValueError) as error:
            self.failure = error
            raise
        self.seek(start)
        return super().read(size)

    def measure(self) -> int:
        """Return the size of the whole stream, of which no more is kept."""
        return self._held + sum(map(len, iter(self._next_piece, None)))

    def _next_piece(self) -> bytes | None:
        return next(self._pieces, None)
