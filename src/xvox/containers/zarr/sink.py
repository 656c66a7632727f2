"""Write a Zarr array file by file. Writes may come from any worker, in any order, and repeat."""

import itertools
import json
import operator
import struct
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import google_crc32c
import numpy as np
from numcodecs import get_codec
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from xvox.concurrency.cancellation import for_each
from xvox.concurrency.pools import CORES
from xvox.containers.compression import GZIP_WBITS
from xvox.containers.zarr.decode import ABSENT
from xvox.containers.zarr.layout import METADATA_FILES, ChunkLayout
from xvox.multiscale.chunks import ChunkPiece, split_box
from xvox.storage.target import Target, require_shared_disk

_Number = tuple[int, ...]

_APPEND_BYTES = 2**19
_MIN_THREADED_BYTES = 2**24
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_BLOSC = {"cname": "zstd", "clevel": 2, "blocksize": 0}
# Each compression's settings in Zarr 2, which are also those of its codec in numcodecs.
COMPRESSORS: dict[str, dict[str, Any] | None] = {
    "zstd": {"id": "zstd", "level": 1},
    "gzip": {"id": "gzip", "level": 3},
    "blosc": {"id": "blosc", **_BLOSC, "shuffle": 1},
    "none": None,
}


def _describe_codecs(compression: str, dtype: np.dtype[Any]) -> list[dict[str, Any]]:
    """Return the codecs of Zarr 3 that follow ``bytes``."""
    known: dict[str, dict[str, Any]] = {
        "zstd": {"level": 1, "checksum": True},
        "gzip": {"level": 3},
        "blosc": _BLOSC | {"shuffle": "shuffle", "typesize": dtype.itemsize},
    }
    settings = known.get(compression)
    return [{"name": compression, "configuration": settings}] if settings else []


def has_own_encoding(layout: ChunkLayout) -> bool:
    """Return whether the array has an encoding that any release of `ZarrSink` writes."""
    if layout.document["zarr_format"] == 2:
        compressor = layout.document.get("compressor")
        return compressor in (*COMPRESSORS.values(), {"id": "zstd", "level": 1, "checksum": False})
    own = [_describe_codecs(name, layout.chunk.dtype) for name in COMPRESSORS]
    return layout.sharding is not None and layout.chunk.codecs[1:] in own


def require_storable(dtype: np.dtype[Any]) -> None:
    if dtype.kind not in "biufc" or (dtype.kind in "fc" and np.finfo(dtype).bits > 64):
        raise ValueError(f"Zarr cannot hold voxels of {dtype}. Convert them with astype.")


@dataclass(frozen=True)
class ZarrSink:
    """Zarr 2 has no shards, so there a shard is written as a file for each chunk."""

    target: Target
    zarr_format: Literal[2, 3]
    chunks: tuple[int, ...]
    shards: tuple[int, ...]
    compression: str = "zstd"

    def create(self, shape: Sequence[int], dtype: np.dtype[Any], names: Sequence[str]) -> None:
        """Write the metadata by hand, since zarr would let its global settings change it.

        Call this after the voxels are written, so that no array opens with chunks missing.
        """
        fill = [0.0, 0.0] if dtype.kind == "c" else dtype.type(0).item()
        document = {"zarr_format": self.zarr_format, "shape": list(shape), "fill_value": fill}
        if self.zarr_format == 3:
            document |= self._describe_version_3(dtype, names)
        else:
            document |= {
                "chunks": self.chunks,
                "dtype": dtype.newbyteorder("<").str,
                "order": "C",
                "filters": None,
                "dimension_separator": "/",
                "compressor": COMPRESSORS[self.compression],
            }
            self.target.put(".zattrs", b"{}")
        text = json.dumps(document, indent=2, default=int).encode()
        self.target.put(METADATA_FILES[self.zarr_format], text)

    def _describe_version_3(self, dtype: np.dtype[Any], names: Sequence[str]) -> dict[str, Any]:
        sharding = {
            "chunk_shape": self.chunks,
            "codecs": [_BYTES, *_describe_codecs(self.compression, dtype)],
            "index_codecs": [_BYTES, {"name": "crc32c"}],
            "index_location": "end",
        }
        return {
            "node_type": "array",
            "data_type": dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.shards}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "attributes": {},
            "dimension_names": list(names),
        }

    def write(self, start: Sequence[int], values: NDArray[Any]) -> None:
        """Write ``values``, which must be whole shards, except at the end of the array."""
        ChunkWriter(self, np.add(start, values.shape).tolist()).write(start, values)

    def encode_chunk(self, values: NDArray[Any]) -> bytes:
        if values.shape != self.chunks:
            values = np.pad(values, [(0, n) for n in np.subtract(self.chunks, values.shape)])
        chunk = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
        if (settings := COMPRESSORS[self.compression]) is None:
            return chunk.tobytes()
        if self.compression == "gzip":  # This is faster than numcodecs, and states no date.
            return zlib_ng.compress(chunk.view(np.uint8).data, settings["level"], GZIP_WBITS)
        checksum = {"checksum": True} if self.compression == "zstd" else {}
        return bytes(get_codec(settings | checksum).encode(chunk))


class ChunkWriter:
    """Takes each chunk of an array of ``shape`` once, in any order and from any thread."""

    def __init__(self, sink: ZarrSink, shape: Sequence[int]) -> None:
        self._sink, self._lock = sink, threading.Lock()
        self._counts = -(-np.array(shape) // sink.chunks)
        self._in_shard = np.floor_divide(sink.shards, sink.chunks)
        self._shards: dict[_Number, _Shard] = {}

    def write(self, start: Sequence[int], values: NDArray[Any]) -> None:
        """Write ``values``, which must be whole chunks, except at the end of the array."""
        sink = self._sink
        first = np.floor_divide(start, sink.chunks).tolist()

        def write_chunk(piece: ChunkPiece) -> None:
            number = tuple(map(operator.add, first, piece.number))
            chunk = np.ascontiguousarray(values[piece.place])
            if sink.zarr_format == 2:
                sink.target.put("/".join(map(str, number)), sink.encode_chunk(chunk))
            else:
                # A chunk of zeros is left out. Test the bytes, so that -0.0 is kept.
                has_content = chunk.flat[0] or chunk.view(np.uint8).max()
                self._add_to_shard(number, sink.encode_chunk(chunk) if has_content else b"")

        threads = 1
        if sink.zarr_format == 2:
            # Small files wait for the network more than for a core.
            threads = sink.target.location.request_threads
        elif values.nbytes >= _MIN_THREADED_BYTES:
            # The last blocks of a pyramid come one at a time, and would leave the other cores idle.
            threads = CORES
        pieces = split_box((slice(None),) * values.ndim, values.shape, sink.chunks)
        for_each(write_chunk, pieces, threads)

    def _add_to_shard(self, chunk: _Number, data: bytes) -> None:
        number, inner = zip(*map(divmod, chunk, self._in_shard.tolist()), strict=True)
        with self._lock:
            if number not in self._shards:
                used = np.minimum(self._in_shard, self._counts - self._in_shard * number)
                self._shards[number] = _Shard(self._sink.target, self._in_shard, used)
            shard = self._shards[number]
        if shard.add(inner, data):
            del self._shards[number]
            # Even an empty shard is stored, so that a reader can tell that a missing one was lost.
            shard.store("/".join(map(str, ("c", *number))))


class _Shard:
    """A shard of ``counts`` chunks, of which ``used`` lie in the array.

    Chunks are stored in C order however they arrive, so that the same voxels give the same file.
    On a disk they are appended to a temporary file, and only a bucket's shard is held in memory.
    """

    def __init__(self, target: Target, counts: NDArray[Any], used: NDArray[Any]) -> None:
        self._target, self._lock = target, threading.Lock()
        self._index = np.full((*counts, 2), ABSENT, "<u8")
        self._order = itertools.product(*map(range, used))
        self._next: _Number | None = next(self._order)
        self._early: dict[_Number, bytes] = {}
        self._pieces: list[bytes] = []
        self._size = self._appended = 0
        self._path = target.make_temporary_path() if target.location.is_local else None

    def add(self, number: _Number, data: bytes) -> bool:
        """Take a chunk, which is empty if it is left out. Return whether that was the last one."""
        with self._lock:
            self._early[number] = data
            while self._next in self._early:
                if piece := self._early.pop(self._next):
                    self._index[self._next] = self._size, len(piece)
                    self._pieces.append(piece)
                    self._size += len(piece)
                self._next = next(self._order, None)
            if self._path and self._size - self._appended >= _APPEND_BYTES:
                self._append(self._path)
            return self._next is None

    def _append(self, path: Path) -> None:
        # Only the first write may create the file, or its loss would go unnoticed.
        mode = "r+b" if self._appended else "wb"
        with require_shared_disk(path.parents[1]), path.open(mode) as file:
            file.seek(self._appended)
            file.writelines(self._pieces)
        self._pieces, self._appended = [], self._size

    def store(self, key: str) -> None:
        index = self._index.tobytes()
        self._pieces += index, struct.pack("<I", google_crc32c.value(index))
        if self._path and self._appended:
            self._append(self._path)
            self._target.put_file(key, self._path)
        else:
            self._target.put(key, *self._pieces)
