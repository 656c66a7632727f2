"""Describe how one file stores its frames, and decode the stored values of single frames."""

import itertools
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import uid
from pydicom.encaps import encapsulate, generate_fragments, get_frame
from pydicom.pixels import apply_color_lut, apply_modality_lut, get_decoder, pixel_array  # type: ignore[attr-defined]
from pydicom.pixels.decoders.base import Decoder

from xvox.concurrency.cache import index_cache
from xvox.containers.codestream import parse_codestream
from xvox.containers.compression import Inflater
from xvox.errors import describe_missing_extra
from xvox.formats.medical.dicom.decoders import can_decode, choose_decoder
from xvox.formats.medical.dicom.tags import PixelElement, Tags, parse_header
from xvox.storage.location import Location

_PALETTE = "PALETTE COLOR"
_MAX_FRAME_PIXELS = 2**28
_UNDEFINED_LENGTH = 0xFFFFFFFF
_ITEM, _END = b"\xfe\xff\x00\xe0", b"\xfe\xff\xdd\xe0"
_CUT_SHORT = "its pixel data is cut short"


@dataclass(frozen=True)
class Pixels:
    """A file's pixel data. ``table_bits`` is the depth of its palette or modality table, or 0."""

    location: Location
    stamp: object
    syntax: uid.UID
    element: PixelElement
    frames: int
    rows: int
    columns: int
    samples: int
    allocated: int
    bits: int
    signed: bool
    planar: int
    photometric: str
    table_bits: int

    @classmethod
    def read(cls, location: Location, syntax: uid.UID, element: PixelElement, tags: Tags) -> Self:
        def get_int(keyword: str, default: float = 0) -> int:
            return int(tags.get_number(keyword, default))

        samples = get_int("SamplesPerPixel", 1)
        allocated = get_int("BitsAllocated")
        bits = get_int("BitsStored", allocated)
        photometric = tags.get_text("PhotometricInterpretation")
        if photometric == _PALETTE and tags.get_text("SegmentationType") == "LABELMAP":
            photometric = "MONOCHROME2"  # the palette only suggests colours for the numbers
        if element.keyword == "PixelData" and get_int("HighBit") >= bits > 0:
            raise ValueError("its HighBit is not below BitsStored, so its values are ambiguous")
        pixels = cls(
            location=location,
            stamp=location.stamp(),
            syntax=syntax,
            element=element,
            frames=get_int("NumberOfFrames") or 1,
            rows=get_int("Rows"),
            columns=get_int("Columns"),
            samples=samples,
            allocated=allocated,
            bits=bits,
            signed=bool(get_int("PixelRepresentation")),
            planar=get_int("PlanarConfiguration"),
            photometric=photometric or ("MONOCHROME2" if samples == 1 else "RGB"),
            table_bits=_read_table_bits(tags, photometric),
        )
        pixels._check_sizes()
        pixels._check_length()
        return pixels

    def _check_sizes(self) -> None:
        if min(self.frames, self.rows, self.columns) < 1:
            raise ValueError("its Rows, Columns and NumberOfFrames are not all positive")
        if self.rows * self.columns > _MAX_FRAME_PIXELS:
            raise ValueError(f"its frames of {self.rows}x{self.columns} are over 2**28 pixels")
        depths = {"PixelData": (1, 8, 16, 32, 64), "FloatPixelData": (32,)}
        is_valid_depth = self.allocated in depths.get(self.element.keyword, (64,))
        if not (is_valid_depth and 0 < self.bits <= self.allocated):
            raise ValueError(f"its BitsStored and BitsAllocated are {self.bits}, {self.allocated}")
        is_color = self.photometric == "RGB" or self.photometric.startswith("YBR")
        is_known = is_color or self.photometric in ("MONOCHROME1", "MONOCHROME2", _PALETTE)
        if not is_known or self.samples != (3 if is_color else 1):
            raise ValueError(
                f"its PhotometricInterpretation does not suit SamplesPerPixel {self.samples}"
            )

    def _check_length(self) -> None:
        _, start, length, size, _ = self.element
        if self.syntax.is_transfer_syntax and self.syntax.is_encapsulated != self.is_compressed:
            raise ValueError("its transfer syntax and its pixel data disagree on compression")
        if self.is_compressed:
            if 8 * self.frames > size - start:
                raise ValueError(f"{_CUT_SHORT}: it cannot hold {self.frames} frames")
            if self.location.is_local and not self.is_video:
                self._find_frames()
            return
        needed = -(-self.frames * self._frame_bits // 8)
        if (present := min(length, size - start)) < needed:
            raise ValueError(f"{_CUT_SHORT}: it has {present} bytes of {needed}")
        # Some writers pad to a block. A greater excess means that the stated shape is wrong.
        if length - needed >= min(max(needed // self.frames, 2), 512):
            raise ValueError(f"its pixel data has {length} bytes, but its sizes call for {needed}")

    @property
    def is_compressed(self) -> bool:
        return self.element.length == _UNDEFINED_LENGTH

    @property
    def is_video(self) -> bool:
        return self.syntax in uid.MPEGTransferSyntaxes

    @property
    def _frame_bits(self) -> int:
        samples = 2 if self.photometric == "YBR_FULL_422" else self.samples
        return self.rows * self.columns * samples * self.allocated

    @property
    def channels(self) -> int:
        return 3 if self.photometric == _PALETTE else self.samples

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.table_bits:
            return np.dtype(np.uint8 if self.table_bits <= 8 else np.uint16)
        kind = "f" if self.element.keyword != "PixelData" else "i" if self.signed else "u"
        return np.dtype(f"{kind}{max(self.allocated // 8, 1)}")

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and highest value that a frame of integers can have."""
        if self.signed and not self.table_bits:
            return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1
        return 0, 2 ** (self.table_bits or self.bits) - 1

    def require_decoder(self) -> None:
        try:
            available = get_decoder(self.syntax).is_native or can_decode(self.syntax)
        except NotImplementedError:
            name = self.syntax.name if self.syntax.is_transfer_syntax else "a private one"
            raise ValueError(
                f"its transfer syntax ({name}) cannot be decoded. Export it uncompressed."
            ) from None
        if not available:
            needed_by = f"{self.location} is stored as {self.syntax.name}, which"
            raise ImportError(describe_missing_extra("dicom-codecs", needed_by))

    def decode(self, frames: Iterable[int]) -> Iterator[NDArray[Any]]:
        """Yield each frame with the shape (rows, columns), or (rows, columns, 3) for RGB."""
        self.location.require_unchanged(self.stamp)
        try:
            yield from map(self._make_lookup(), self._read_frames(frames))
        except (OSError, ValueError):
            raise
        except Exception as error:
            raise ValueError(f"its pixel data cannot be decoded: {error}") from error

    def _make_lookup(self) -> Callable[[NDArray[Any]], NDArray[Any]]:
        """Return the function that applies the file's palette or modality table."""
        if not self.table_bits:
            return np.asarray
        with self.location.open() as file:
            dataset, _ = parse_header(file)
        dataset.file_meta.TransferSyntaxUID = self.syntax
        if self.photometric == _PALETTE:
            return lambda values: apply_color_lut(values, dataset)[..., :3]
        return lambda values: apply_modality_lut(values, dataset)

    def _read_frames(self, frames: Iterable[int]) -> Iterator[NDArray[Any]]:
        with self._open_reader() as read:
            if self.allocated == 1 and not self.is_compressed:
                yield from (self._unpack_bits(read, frame) for frame in frames)
            elif (bounds := self._get_frame_bounds()) is None:
                yield from self._read_whole_file(frames)
            else:
                for start, stop in (bounds[frame : frame + 2] for frame in frames):
                    self._check_frame_length(stop - start)
                    data = read(start, stop - start)
                    if self.is_compressed:
                        data = b"".join(generate_fragments(data))
                    yield self._decode_frame(data)

    @contextmanager
    def _open_reader(self) -> Iterator[Callable[[int, int], bytes]]:
        """Yield a function ``read(start, length)``, which inflates the file if necessary."""
        if self.element.deflated_at is None:
            yield self.location.read_exactly
            return
        inflater = Inflater(self.element.size, self.element.deflated_at, "deflate")

        def read(start: int, length: int) -> bytes:
            inflater.fill(file, start, buffer := memoryview(bytearray(length)))
            return bytes(buffer)

        with self.location.open() as file:
            yield read

    def _check_frame_length(self, length: int) -> None:
        """Reject huge frames. JPEG may carry profiles and comments; RLE may expand 64-fold."""
        margin = 2**16 if self.syntax == uid.RLELossless else 2**24
        decoded_length = self.rows * self.columns * self.samples * -(-self.allocated // 8)
        if length > (limit := 2 * decoded_length + margin):
            raise ValueError(f"a compressed frame has {length} bytes, over the limit of {limit}")

    def _get_frame_bounds(self) -> range | list[int] | None:
        """Return each frame's start, then the last one's end, or None if they are not known."""
        if self.is_compressed:
            key = ("dicom frames", self.location.key)
            return index_cache().get(key, self._find_frames, lambda _: 40 * self.frames + 400)
        # Big-endian bytes come in swapped pairs, which may straddle two frames.
        if self.allocated == 8 and not self.syntax.is_little_endian:
            return None
        step = self._frame_bits // 8
        return range(self.element.start, self.element.start + step * self.frames + 1, step)

    def _find_frames(self) -> list[int] | None:
        table, items = self._walk_items()
        if (count := len(items) - 1) < self.frames:
            raise ValueError(f"{_CUT_SHORT}: it has {count} parts for {self.frames} frames")
        if self.frames == 1:
            return [items[0], items[-1]]
        if count == self.frames:
            return items
        starts = [items[0] + offset for offset in table]
        usable = len(starts) == self.frames and starts == sorted(set(starts) & set(items))
        return [*starts, items[-1]] if usable else None

    def _walk_items(self) -> tuple[list[int], list[int]]:
        """Return the offset table, and the start of each fragment followed by the last's end."""
        starts = [self.element.start]
        with self.location.open() as file:
            while True:
                file.seek(starts[-1])
                if len(head := file.read(8)) < 8 or head[:4] not in (_ITEM, _END):
                    raise ValueError(f"{_CUT_SHORT} or damaged")
                if head[:4] == _END:
                    break
                starts.append(starts[-1] + 8 + int.from_bytes(head[4:], "little"))
            count = sum(b - a - 8 for a, b in itertools.pairwise(starts[:2])) // 4
            file.seek(starts[0] + 8)
            table = list(struct.unpack(f"<{count}L", file.read(4 * count)))
        return table, starts[1:] or starts

    def _decode_frame(self, data: bytes) -> NDArray[Any]:
        if not self.is_compressed:
            return self._run_decoder(data, get_decoder(self.syntax))
        stream = parse_codestream(data, self.syntax)
        stream.require((self.rows, self.columns, self.samples), self.allocated)
        decoder, plugin = choose_decoder(self.syntax, stream, self.allocated)
        values = self._run_decoder(encapsulate([data]), decoder, plugin)
        if self.signed and not stream.is_signed:
            # pydicom takes the sign from the stream's top bit, which may be above BitsStored.
            unused = 8 * values.itemsize - self.bits
            values = values << unused >> unused
        return values

    def _run_decoder(self, data: bytes, decoder: Decoder, plugin: str = "") -> NDArray[Any]:
        layout: dict[str, Any] = {
            "pixel_keyword": self.element.keyword,
            "number_of_frames": 1,
            "rows": self.rows,
            "columns": self.columns,
            "samples_per_pixel": self.samples,
            "bits_allocated": self.allocated,
            "bits_stored": self.bits,
            "pixel_representation": int(self.signed),
            "planar_configuration": self.planar,
            "photometric_interpretation": self.photometric,
        }
        return decoder.as_array(data, index=0, decoding_plugin=plugin, **layout)[0]

    def _read_whole_file(self, frames: Iterable[int]) -> Iterator[NDArray[Any]]:
        with self.location.open() as file:
            dataset = pydicom.dcmread(file, force=True)
        dataset.file_meta.TransferSyntaxUID = self.syntax
        for frame in frames:
            if self.is_compressed:
                data = get_frame(dataset.PixelData, frame, number_of_frames=self.frames)
                self._check_frame_length(len(data))
                yield self._decode_frame(data)
            else:
                yield pixel_array(dataset, index=frame)

    def _unpack_bits(self, read: Callable[[int, int], bytes], frame: int) -> NDArray[np.uint8]:
        """Unpack a 1-bit frame here, since pydicom loses a bit if it starts inside a byte."""
        start, skipped = divmod(frame * self._frame_bits, 8)
        end = skipped + self._frame_bits
        packed = np.frombuffer(read(self.element.start + start, -(-end // 8)), np.uint8)
        bits = np.unpackbits(packed, bitorder="little")[skipped:end]
        return bits.reshape(self.rows, self.columns)


def _read_table_bits(tags: Tags, photometric: str) -> int:
    if photometric == _PALETTE:
        descriptor = tags.get_bytes(0x00281101)  # RedPaletteColorLookupTableDescriptor
        if len(descriptor) != 6:
            raise ValueError("its colour palette is missing")
        return max(descriptor[4:])
    return 16 if "ModalityLUTSequence" in tags else 0
