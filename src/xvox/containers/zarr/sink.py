"""Write a Zarr array in whole files, from any thread or worker, in any order, more than once."""

import json
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import google_crc32c
import numpy as np
from numcodecs import Zstd
from numpy.typing import NDArray

from xvox.concurrency.cancellation import for_each
from xvox.concurrency.pools import CORES
from xvox.containers.zarr.decode import ABSENT
from xvox.containers.zarr.layout import METADATA_FILES, ChunkLayout
from xvox.storage.target import Target

ZSTD_LEVEL = 1

_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_ZSTD = {"name": "zstd", "configuration": {"level": ZSTD_LEVEL, "checksum": True}}
_COMPRESSOR = {"id": "zstd", "level": ZSTD_LEVEL}


def has_own_encoding(layout: ChunkLayout) -> bool:
    """Whether the array is encoded as a `ZarrSink` of any release encodes it."""
    if layout.document["zarr_format"] == 2:
        return layout.document.get("compressor") in (_COMPRESSOR, _COMPRESSOR | {"checksum": False})
    return layout.sharding is not None and layout.chunk.codecs[1:] == [_ZSTD]


@dataclass(frozen=True)
class ZarrSink:
    """Zarr 2 has no shards, so there a shard is written as a file for each chunk."""

    target: Target
    zarr_format: Literal[2, 3]
    chunks: tuple[int, ...]
    shards: tuple[int, ...]

    def create(self, shape: Sequence[int], dtype: np.dtype[Any], names: Sequence[str]) -> None:
        """Write the metadata. zarr would let its global settings into it."""
        if dtype.kind not in "biufc" or (dtype.kind in "fc" and np.finfo(dtype).bits > 64):
            raise ValueError(f"Zarr cannot hold voxels of {dtype}. Convert them with astype.")
        fill = [0.0, 0.0] if dtype.kind == "c" else dtype.type(0).item()
        document = {"zarr_format": self.zarr_format, "shape": list(shape), "fill_value": fill}
        if self.zarr_format == 3:
            document |= self._version_3_keys(dtype, names)
        else:
            document |= {
                "chunks": self.chunks,
                "dtype": dtype.newbyteorder("<").str,
                "order": "C",
                "filters": None,
                "dimension_separator": "/",
                "compressor": _COMPRESSOR,
            }
            self.target.put(".zattrs", b"{}")
        text = json.dumps(document, indent=2, default=int).encode()
        self.target.put(METADATA_FILES[self.zarr_format], text)

    def _version_3_keys(self, dtype: np.dtype[Any], names: Sequence[str]) -> dict[str, Any]:
        sharding = {
            "chunk_shape": self.chunks,
            "codecs": [_BYTES, _ZSTD],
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
        """``values`` are whole shards, but for those that the array's end cuts off."""
        files = self.shards if self.zarr_format == 3 else self.chunks
        prefix, first = ["c"] if self.zarr_format == 3 else [], np.floor_divide(start, files)
        counts = [-(-length // size) for length, size in zip(values.shape, files, strict=True)]
        for number, part in _tiles(values, files, counts):
            pieces = self._shard(part) if self.zarr_format == 3 else [self._encoded(part)]
            self.target.put("/".join([*prefix, *map(str, first + number)]), *pieces)

    def _shard(self, values: NDArray[Any]) -> list[bytes]:
        """Even an empty shard is written, so that a reader knows an absent one to be lost."""
        counts = np.floor_divide(self.shards, self.chunks).tolist()
        encoded: dict[tuple[int, ...], bytes] = {}

        def encode(tile: tuple[tuple[int, ...], NDArray[Any]]) -> None:
            chunk = np.ascontiguousarray(tile[1])
            # By its bytes, so that -0.0 is kept.
            if chunk.size and chunk.view(np.uint8).max():
                encoded[tile[0]] = self._encoded(chunk)

        # The last shards of a pyramid come one at a time, and would leave the other cores idle.
        for_each(encode, _tiles(values, self.chunks, counts), CORES)
        index, pieces, offset = np.full((*counts, 2), ABSENT, "<u8"), [], 0
        for number in sorted(encoded):
            pieces.append(encoded[number])
            index[number] = offset, len(pieces[-1])
            offset += len(pieces[-1])
        return [*pieces, index.tobytes(), struct.pack("<I", google_crc32c.value(index.tobytes()))]

    def _encoded(self, values: NDArray[Any]) -> bytes:
        if values.shape != self.chunks:
            values = np.pad(values, [(0, n) for n in np.subtract(self.chunks, values.shape)])
        chunk = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
        return bytes(Zstd(ZSTD_LEVEL, checksum=True).encode(chunk))


def _tiles(
    values: NDArray[Any], tile: Sequence[int], counts: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], NDArray[Any]]]:
    for number in np.ndindex(*counts):
        pairs = zip(number, tile, strict=True)
        yield number, values[tuple(slice(n * size, (n + 1) * size) for n, size in pairs)]
