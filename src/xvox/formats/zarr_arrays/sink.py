"""Write a Zarr array in whole files, from any thread or worker, in any order, more than once."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import google_crc32c
import numpy as np
import zarr
from numcodecs import Zstd
from numpy.typing import NDArray
from zarr.codecs import ZstdCodec

from xvox.flow.errand import for_each
from xvox.flow.process import CORES
from xvox.formats.zarr_arrays.source import ABSENT
from xvox.storage.atomic import write_file

ZSTD_LEVEL = 1


@dataclass(frozen=True)
class ZarrSink:
    """Zarr 2 has no shards, so there a shard is written as a file for each chunk."""

    folder: Path
    scratch: Path
    zarr_format: Literal[2, 3]
    chunks: tuple[int, ...]
    shards: tuple[int, ...]

    def create(self, shape: Sequence[int], dtype: np.dtype[Any], names: Sequence[str]) -> None:
        options: dict[str, Any] = {
            "compressors": {"id": "zstd", "level": ZSTD_LEVEL},
            "chunk_key_encoding": {"name": "v2", "separator": "/"},
        }
        if self.zarr_format == 3:
            compressor = ZstdCodec(level=ZSTD_LEVEL, checksum=True)
            options = {"compressors": compressor, "shards": self.shards, "dimension_names": names}
        zarr.create_array(
            self.folder,
            shape=tuple(shape),
            dtype=dtype.newbyteorder("<"),
            chunks=self.chunks,
            fill_value=0,
            zarr_format=self.zarr_format,
            **options,
        )

    def write(self, start: Sequence[int], values: NDArray[Any]) -> None:
        """``values`` are whole shards, but for those that the array's end cuts off."""
        files = self.shards if self.zarr_format == 3 else self.chunks
        prefix, first = ["c"] if self.zarr_format == 3 else [], np.floor_divide(start, files)
        counts = [-(-length // size) for length, size in zip(values.shape, files, strict=True)]
        for number, part in _tiles(values, files, counts):
            pieces = self._shard(part) if self.zarr_format == 3 else [self._encoded(part)]
            path = self.folder.joinpath(*prefix, *map(str, first + number))
            write_file(path, self.scratch, pieces)

    def _shard(self, values: NDArray[Any]) -> list[bytes]:
        """Even an empty shard is written, since some servers will not say that one is absent."""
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
