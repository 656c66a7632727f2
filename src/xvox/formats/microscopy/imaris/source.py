"""Read one level of an Imaris file, which has a padded dataset for each time and channel.

Chunks are decoded here, since h5py lacks Imaris's LZ4 and decodes on one thread at a time.
"""

import itertools
import math
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.concurrency.cancellation import for_each
from xvox.containers.checks import explain_read_errors, require_sane_shape
from xvox.containers.compression import unlz4, unzlib
from xvox.containers.hdf5 import open_hdf5, require_readable
from xvox.multiscale.chunks import Box, ChunkPiece, get_box_shape, split_box
from xvox.storage.location import Location

_DEFLATE, _SHUFFLE, _LZ4 = 1, 2, 32004  # HDF5's numbers for filters


def get_text(group: Any, key: str) -> str:
    """Return an attribute, which Imaris stores as an array of single bytes, or else ""."""
    value = np.asarray(b"" if group is None else group.attrs.get(key, b""))
    if value.dtype.kind != "S":
        return " ".join(map(str, value.ravel().tolist()))
    return value.tobytes().partition(b"\0")[0].decode(errors="surrogateescape").strip()


def open_dataset(level: Any, time: int, channel: int) -> tuple[Any, tuple[int, ...]]:
    """Return the dataset of one volume, and the volume's shape without the padding."""
    path = f"TimePoint {time}/Channel {channel}"
    name, group = f"{level.name}/{path}", level.get(path)
    data = group.get("Data") if hasattr(group, "get") else None
    if len(getattr(data, "shape", None) or ()) != 3 or data is None or data.dtype.kind not in "iuf":
        raise ValueError(f"it has no volume at {name}. It may be unfinished; export it again.")
    require_readable(data, name, data.chunks)
    texts = [get_text(group, f"ImageSize{axis}") for axis in "ZYX"]
    shape = tuple(int(text) if text.isdecimal() and len(text) < 20 else 0 for text in texts)
    if not all(0 < size <= stored for size, stored in zip(shape, data.shape, strict=True)):
        raise ValueError(
            f"its {name} states the sizes {texts!r:.80}, and stores {data.shape}. Export it again."
        )
    require_sane_shape(shape, f"the shape of its {name}")
    return data, shape


@dataclass(frozen=True, eq=False)
class LevelSource:
    """The axes are time, channel, z, y and x. Unwritten chunks need ``fill_missing``."""

    location: Location
    stamp: object
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...]
    fill_missing: bool

    def read(self, box: Box) -> NDArray[Any]:
        values = np.empty(get_box_shape(box, self.shape), self.dtype)
        picks = (
            enumerate(range(size)[cut]) for size, cut in zip(self.shape, box[:2], strict=False)
        )
        with explain_read_errors(self.location, "If the file is damaged, copy it again."):
            self.location.require_unchanged(self.stamp)
            with open_hdf5(self.location) as root:
                for (t, time), (c, channel) in itertools.product(*picks):
                    data, shape = open_dataset(root[self.path], time, channel)
                    if (shape, data.dtype.newbyteorder("=")) != (self.shape[2:], self.dtype):
                        raise ValueError(f"its {data.name} differs from the first in size or type")
                    self._fill(data, box[2:], values[t, c])
        return values

    def _fill(self, data: Any, box: Box, values: NDArray[Any]) -> None:
        properties, chunks, dtype = data.id.get_create_plist(), data.chunks, data.dtype
        filters = [properties.get_filter(n)[0] for n in range(properties.get_nfilters())]
        is_known = chunks and set(filters) <= {_DEFLATE, _SHUFFLE, _LZ4}

        def read_piece(piece: ChunkPiece) -> None:
            first = tuple(n * size for n, size in zip(piece.number, chunks, strict=True))
            if (found := _read_chunk(data, first)) is None:
                values[piece.place] = self._get_fill_value(data)
            elif is_known:
                used = [code for n, code in enumerate(filters) if not found[0] >> n & 1]
                values[piece.place] = _decode(found[1], used, chunks, dtype)[piece.within]
            else:
                whole = tuple(slice(n, n + size) for n, size in zip(first, chunks, strict=True))
                values[piece.place] = data[whole][piece.within]

        if chunks:
            pieces = split_box(box, self.shape[2:], chunks)
            for_each(read_piece, pieces, self.location.transport.threads)
        elif data.id.get_storage_size():
            cuts = zip(box, self.shape[2:], strict=True)
            values[...] = data[tuple(slice(*cut.indices(size)) for cut, size in cuts)]
        else:
            values[...] = self._get_fill_value(data)

    def _get_fill_value(self, data: Any) -> Any:
        if not self.fill_missing:
            raise ValueError(
                f"a part of its {data.name} was never written; if its writer leaves out empty "
                "parts, pass fill_missing=True"
            )
        return data.fillvalue


def _read_chunk(data: Any, first: tuple[int, ...]) -> tuple[int, bytes] | None:
    """Return the mask of skipped filters and the stored bytes, or None if there are none."""
    try:
        found: tuple[int, bytes] = data.id.read_direct_chunk(first)
    except (OSError, RuntimeError, ValueError):
        # This search takes long in a large dataset, so it is not made first.
        if data.id.get_chunk_info_by_coord(first).byte_offset is None:
            return None
        raise
    return found


def _decode(
    data: bytes, filters: list[int], shape: tuple[int, ...], dtype: np.dtype[Any]
) -> NDArray[Any]:
    size = math.prod(shape) * dtype.itemsize
    for code in reversed(filters):
        if code != _SHUFFLE:
            data = unzlib(data, size) if code == _DEFLATE else _unlz4_blocks(data, size)
        elif len(data) == size:
            data = np.stack(np.frombuffer(data, np.uint8).reshape(dtype.itemsize, -1), 1).tobytes()  # type: ignore[call-overload]
    if len(data) != size:
        raise ValueError(f"a chunk has {len(data)} bytes, not {size}")
    return np.frombuffer(data, dtype).reshape(shape)


def _unlz4_blocks(data: bytes, size: int) -> bytes:
    """Decode HDF5's LZ4: the whole size and the blocks' size, then each block after its length."""
    try:
        whole, step = struct.unpack_from(">QI", data)
        if whole != size or not step:
            raise ValueError(f"a chunk claims {whole} bytes in blocks of {step}, not {size}")
        blocks, position = [], 12
        for start in range(0, size, step):
            (length,), wanted = struct.unpack_from(">I", data, position), min(step, size - start)
            block, position = data[position + 4 : position + 4 + length], position + 4 + length
            # A block that would not shrink is stored as it is.
            is_plain = length == wanted
            blocks.append(block if is_plain else unlz4(wanted.to_bytes(4, "little") + block, size))
    except struct.error as error:
        raise ValueError("an LZ4 chunk is cut short") from error
    return b"".join(blocks)
