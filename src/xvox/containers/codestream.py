"""Read the size from a JPEG or JPEG 2000 header, since a decoder allocates whatever it claims."""

import math
import struct
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pydicom.uid import UID

_JPEG_FRAME_MARKERS = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}
_JPEG_2000_START = b"\xff\x4f\xff\x51"
_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
_MAX_PADDING_BYTES = 1024


class Codestream(NamedTuple):
    """A stream's header. ``shape`` is (rows, columns, samples), or empty if it is not stated."""

    shape: tuple[int, ...] = ()
    bits: int = 1
    is_signed: bool = False
    is_wrapped: bool = False  # in a JP2 container

    def require(self, shape: tuple[int, ...], allocated: int) -> None:
        if self.shape not in ((), shape) or not 0 < self.bits <= allocated:
            raise ValueError(
                f"a compressed frame has {self.shape} values of {self.bits} bits, but the header "
                f"says {shape} of up to {allocated}"
            )


def parse_codestream(data: bytes, syntax: "UID") -> Codestream:
    from pydicom import uid  # It is slow to import, and TIFF files need none of it.

    if syntax == uid.RLELossless:
        return Codestream()
    is_2000 = syntax in uid.JPEG2000TransferSyntaxes
    # Decoders fill in the rest of a frame that stops early. Writers may pad after the end.
    if _END_OF_IMAGE not in data[-_MAX_PADDING_BYTES:]:
        raise ValueError("a compressed frame is cut short")
    try:
        return _parse_jpeg_2000(data) if is_2000 else _parse_jpeg(data)
    except (IndexError, ValueError, struct.error):
        raise ValueError(f"a frame is damaged, or is not {syntax.name}") from None


def count_claimed_values(data: bytes) -> int:
    """Return how many values a JPEG or JPEG 2000 stream claims; 0 for any other bytes."""
    if data.startswith(b"\xff\xd8"):
        return math.prod(_parse_jpeg(data).shape)
    is_2000 = data.startswith(_JPEG_2000_START) or data.startswith(b"jP  ", 4)
    return math.prod(_parse_jpeg_2000(data).shape) if is_2000 else 0


def _parse_jpeg(data: bytes) -> Codestream:
    position, frames = data.index(b"\xff\xd8", 0, 2) + 2, []
    while data[position : position + 2] != _START_OF_SCAN:
        marker, content = data[position + 1], data[position + 4 : position + 10]
        if data[position] != 0xFF or not marker:
            raise ValueError
        if marker in _JPEG_FRAME_MARKERS:
            frames.append(struct.unpack(">BHHB", content))
        position += 1 if marker == 0xFF else 2 + int.from_bytes(data[position + 2 : position + 4])
    # A decoder stops at the first end marker, which coded data cannot hold.
    if data.index(_END_OF_IMAGE, position) < len(data) - _MAX_PADDING_BYTES:
        raise ValueError("it ends in the middle")
    return Codestream(frames[0][1:], frames[0][0])


def _parse_jpeg_2000(data: bytes) -> Codestream:
    # Check the boxes of a JP2 wrapper, since pydicom loops for ever on an empty one.
    box = 0
    while data.startswith(b"jP  ", 4) and data[box + 4 : box + 8] != b"jp2c":
        if (length := struct.unpack_from(">L", data, box)[0]) < 8:
            raise ValueError
        box += length
    start = data.index(_JPEG_2000_START, box)
    right, bottom, left, top, samples, depth = struct.unpack_from(">8x4L16xHB", data, start)
    shape = (bottom - top, right - left, samples)
    return Codestream(shape, depth % 128 + 1, is_signed=depth >= 128, is_wrapped=start > 0)
