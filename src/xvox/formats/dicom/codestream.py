"""What a compressed frame says of itself. Decoders trust the DICOM header, and may crash."""

import struct
from typing import NamedTuple

from pydicom import uid
from pydicom.pixels.decoders.base import get_decoder

_JPEG_FRAME_MARKERS = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}
_JPEG_2000_START = b"\xff\x4f\xff\x51"
_SCAN, _END = b"\xff\xda", b"\xff\xd9"


class Codestream(NamedTuple):
    """``shape`` is (rows, columns, samples), or empty where the stream does not say."""

    shape: tuple[int, ...] = ()
    bits: int = 1
    is_signed: bool = False
    plugin: str = ""

    def require(self, shape: tuple[int, ...], allocated: int) -> None:
        if self.shape not in ((), shape) or not 0 < self.bits <= allocated:
            raise ValueError(
                f"a compressed frame has {self.shape} values of {self.bits} bits, but the header "
                f"says {shape} of up to {allocated}"
            )


def codestream_of(data: bytes, syntax: uid.UID) -> Codestream:
    if syntax == uid.RLELossless:
        return Codestream()
    is_2000 = syntax in uid.JPEG2000TransferSyntaxes
    # Decoders fill in the rest of a frame that stops early. Writers may pad after the end.
    if _END not in data[-1024:]:
        raise ValueError("a compressed frame is cut short")
    try:
        found = _jpeg_2000(data) if is_2000 else _jpeg(data)
    except (IndexError, ValueError, struct.error):
        raise ValueError(f"a frame is damaged, or is not {syntax.name}") from None
    # Pillow where it can: it reports damage that GDCM passes over or crashes on.
    deepest = 16 if is_2000 and found.shape[2] == 1 else 8
    able = found.bits <= deepest and "pillow" in get_decoder(syntax).available_plugins
    # It fails on some frames in a JP2 wrapper, which DICOM forbids and some writers add.
    is_wrapped = is_2000 and not data.startswith(_JPEG_2000_START)
    return found._replace(plugin="pillow" if able and not is_wrapped else "")


def _jpeg(data: bytes) -> Codestream:
    """GDCM ends the process over stray bytes between markers, or an unknown JFIF version."""
    place, frames = data.index(b"\xff\xd8", 0, 2) + 2, []
    while data[place : place + 2] != _SCAN:
        marker, content = data[place + 1], data[place + 4 : place + 10]
        if data[place] != 0xFF or not marker or (content[:5] == b"JFIF\0" and content[5] != 1):
            raise ValueError
        if marker in _JPEG_FRAME_MARKERS:
            frames.append(struct.unpack(">BHHB", content))
        place += 1 if marker == 0xFF else 2 + int.from_bytes(data[place + 2 : place + 4])
    return Codestream(frames[0][1:], frames[0][0])


def _jpeg_2000(data: bytes) -> Codestream:
    start = data.index(_JPEG_2000_START)
    right, bottom, left, top, samples, depth = struct.unpack_from(">8x4L16xHB", data, start)
    return Codestream((bottom - top, right - left, samples), depth % 128 + 1, depth >= 128)
