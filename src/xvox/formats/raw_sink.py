"""Write voxels one after another in a file, block by block, and gzip that file."""

import functools
import itertools
import math
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from xvox.bricks.halve import as_dask
from xvox.flow.process import CORES
from xvox.formats.running import Runner, check_block

_PIECE = 2**22
_LEVEL = 3
_GZIP_START = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"  # deflate, with no name and no date


def write_raw(path: Path, start: bytes, data: Any, dtype: np.dtype[Any], runner: Runner) -> None:
    """Blocks are written in whatever order they come, so the source is read once."""
    lazy = as_dask(data, _slab(data.shape, dtype.itemsize))
    if lazy.numblocks[-1] > 1 and lazy.shape[-1] <= 4:
        lazy = lazy.rechunk({lazy.ndim - 1: -1})  # else each colour would take a write a voxel
    with path.open("wb") as file:
        file.truncate(len(start) + math.prod(data.shape) * dtype.itemsize)
    step = _Step(path, len(start), lazy.chunks, lazy.dtype, dtype, runner)
    chunks = tuple((1,) * count for count in lazy.numblocks)
    meta = np.empty((0,) * lazy.ndim, bool)
    written = lazy.map_blocks(step, chunks=chunks, meta=meta, token="xvox-write")
    runner.compute(written, "Writing", lazy.npartitions)
    # The header comes last, so that an interrupted write leaves nothing that opens.
    with path.open("r+b") as file:
        file.write(start)


def _slab(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    inner = (itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return tuple(max(4 * _PIECE // size, 1) for size in inner)


@dataclass(frozen=True)
class _Step:
    path: Path
    offset: int
    chunks: tuple[tuple[int, ...], ...]
    declared: np.dtype[Any]
    stored: np.dtype[Any]
    runner: Runner

    def __call__(self, block: Any, block_id: tuple[int, ...] = ()) -> NDArray[np.bool_]:
        along = list(zip(self.chunks, block_id, strict=True))
        values = check_block(block, [lengths[n] for lengths, n in along], self.declared)
        shape, corner = tuple(map(sum, self.chunks)), [sum(lengths[:n]) for lengths, n in along]
        # From this axis on, the block is one run of the file.
        axis = max((n for n in range(len(shape)) if values.shape[n] < shape[n]), default=0)
        strides = np.cumprod([self.stored.itemsize, *shape[:0:-1]])[::-1]
        starts = self.offset + np.dot(corner, strides)
        for length, stride in zip(values.shape[:axis], strides, strict=False):
            starts = np.add.outer(starts, stride * np.arange(length))
        runs = np.ascontiguousarray(values, self.stored).reshape(np.size(starts), -1)
        with self._open() as file:
            for start, run in zip(np.ravel(starts).tolist(), runs.view(np.uint8), strict=True):
                file.seek(start)
                file.write(run)
        self.runner.tick()
        return np.ones((1,) * values.ndim, bool)

    def _open(self) -> Any:
        try:
            return self.path.open("r+b")
        except FileNotFoundError:
            raise OSError(
                f"{self.path.parent} is not there. On a cluster, every worker must see the "
                "target's folder under the same path."
            ) from None


def compress(source: Path, target: Path, runner: Runner) -> None:
    """Pieces are deflated side by side, and joined in one gzip member, which any tool reads."""
    checksum, size = 0, source.stat().st_size
    with (
        source.open("rb") as raw,
        target.open("wb") as packed,
        ThreadPoolExecutor(CORES) as pool,
        runner.bar("Compressing", -(-size // _PIECE)),
    ):
        packed.write(_GZIP_START)
        pieces = iter(functools.partial(raw.read, _PIECE), b"")
        while batch := list(itertools.islice(pieces, 2 * CORES)):
            for piece, deflated in zip(batch, pool.map(_deflated, batch), strict=True):
                checksum = zlib_ng.crc32(piece, checksum)
                packed.write(deflated)
                runner.tick()
        packed.write(_deflater().flush() + struct.pack("<II", checksum, size % 2**32))


def _deflater() -> Any:
    return zlib_ng.compressobj(_LEVEL, wbits=-zlib_ng.MAX_WBITS)


def _deflated(piece: bytes) -> bytes:
    deflater = _deflater()
    return bytes(deflater.compress(piece) + deflater.flush(zlib_ng.Z_SYNC_FLUSH))
