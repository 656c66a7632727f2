"""Write a Zarr array file by file. Writes may come from any worker, in any order, and repeat."""

import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass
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
from xvox.storage.target import Target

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
        is_sharded = self.zarr_format == 3
        file_shape = self.shards if is_sharded else self.chunks

        def put(piece: ChunkPiece) -> None:
            part = values[piece.place]
            data = self._encode_shard(part) if is_sharded else [self._encode_chunk(part)]
            key = "/".join(map(str, np.floor_divide(start, file_shape) + piece.number))
            self.target.put(f"c/{key}" if is_sharded else key, *data)

        # Small files wait for the network more than for a core.
        threads = 1 if is_sharded else self.target.location.request_threads
        for_each(put, _split_values(values, file_shape), threads)

    def _encode_shard(self, values: NDArray[Any]) -> list[bytes]:
        """Encode even an empty shard, so that a reader can tell that a missing one was lost."""
        counts = np.floor_divide(self.shards, self.chunks).tolist()
        encoded: dict[tuple[int, ...], bytes] = {}

        def encode(piece: ChunkPiece) -> None:
            chunk = np.ascontiguousarray(values[piece.place])
            # A chunk of zeros is left out. Test the bytes, so that -0.0 is kept.
            if chunk.flat[0] or chunk.view(np.uint8).max():
                encoded[piece.number] = self._encode_chunk(chunk)

        # The last shards of a pyramid come one at a time, and would leave the other cores idle.
        for_each(encode, _split_values(values, self.chunks), CORES)
        index = np.full((*counts, 2), ABSENT, "<u8")
        pieces, offset = [], 0
        for number in sorted(encoded):
            pieces.append(encoded[number])
            index[number] = offset, len(pieces[-1])
            offset += len(pieces[-1])
        return [*pieces, index.tobytes(), struct.pack("<I", google_crc32c.value(index.tobytes()))]

    def _encode_chunk(self, values: NDArray[Any]) -> bytes:
        if values.shape != self.chunks:
            values = np.pad(values, [(0, n) for n in np.subtract(self.chunks, values.shape)])
        chunk = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
        if (settings := COMPRESSORS[self.compression]) is None:
            return chunk.tobytes()
        if self.compression == "gzip":  # This is faster than numcodecs, and states no date.
            return zlib_ng.compress(chunk.view(np.uint8).data, settings["level"], GZIP_WBITS)
        checksum = {"checksum": True} if self.compression == "zstd" else {}
        return bytes(get_codec(settings | checksum).encode(chunk))


def _split_values(values: NDArray[Any], chunks: Sequence[int]) -> list[ChunkPiece]:
    return split_box((slice(None),) * values.ndim, values.shape, chunks)
