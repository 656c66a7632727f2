"""Parse a file up to its pixel data. A deflated one is never held whole."""

import io
from typing import Any, BinaryIO, NamedTuple

from pydicom import uid
from pydicom.dataset import FileDataset, FileMetaDataset
from pydicom.filereader import read_dataset, read_partial, read_preamble

from xvox.formats.inflating import Inflater

PIXEL_KEYWORDS = {
    0x7FE00010: "PixelData",
    0x7FE00008: "FloatPixelData",
    0x7FE00009: "DoubleFloatPixelData",
}
MAX_DEFLATED_HEADER = 2**26

_DEFLATED = uid.DeflatedExplicitVRLittleEndian
_SYNTAX_ELEMENT = b"\x02\x00\x10\x00UI"


class Element(NamedTuple):
    """The pixel data: its value is ``length`` bytes at ``start``, in a file of ``size``.

    In a deflated file these count inflated bytes, of the stream that begins at ``deflated_at``.
    """

    keyword: str
    start: int
    length: int
    size: int
    deflated_at: int | None


def parse_header(file: BinaryIO) -> tuple[FileDataset, Element | None]:
    found: list[tuple[str, int, int]] = []

    def is_pixels(tag: int, vr: str | None, length: int) -> bool:
        if keyword := PIXEL_KEYWORDS.get(int(tag)):
            found.append((keyword, 8 if vr is None else 12, length))
        return bool(keyword)

    stream: Any = file
    if (meta := _meta_if_deflated(file)) is None:
        file.seek(0)
        dataset, deflated_at = read_partial(file, is_pixels, force=True), None
    else:
        deflated_at, stream = file.tell(), _InflatedHeader(file)
        elements = read_dataset(stream, False, True, stop_when=is_pixels)
        dataset = FileDataset("", elements, None, meta, False, True)
        if stream.failure:  # pydicom passes over some errors.
            raise stream.failure
    if not found:
        return dataset, None
    (keyword, head, length), start = found[-1], stream.tell()
    size = file.seek(0, io.SEEK_END) if meta is None else stream.measure()
    return dataset, Element(keyword, start + head, length, size, deflated_at)


def _meta_if_deflated(file: BinaryIO) -> FileMetaDataset | None:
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


class _InflatedHeader(io.BytesIO):
    """The start of a deflate stream, which is inflated as far as it is read."""

    def __init__(self, file: BinaryIO) -> None:
        self._pieces, self._held = Inflater(None, file.tell(), raw=True).pieces(file), 0
        self.failure: Exception | None = None

    def read(self, size: int | None = -1, /) -> bytes:
        start = self.tell()
        try:
            if size is None or not 0 <= size <= MAX_DEFLATED_HEADER - start:
                raise ValueError(
                    f"its deflated header is over the limit of {MAX_DEFLATED_HEADER >> 20} MiB"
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
