"""Write voxels contiguously into a single file, block by block, and optionally gzip it."""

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
from tqdm import tqdm
from zlib_ng import zlib_ng

from xvox.concurrency.pools import CORES
from xvox.multiscale.chunks import to_edges
from xvox.multiscale.downsample import as_dask
from xvox.multiscale.tasks import map_writes, run_tasks
from xvox.storage.target import Target, require_shared_disk

_SLAB_BYTES = 2**24
_GZIP_PIECE_BYTES = 2**22
_GZIP_LEVEL = 3
_GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"  # Deflate, with no name and no date.


def write_raw(
    target: Target,
    header: bytes,
    data: Any,
    dtype: np.dtype[Any],
    progress: bool,
    gzip: bool = False,
) -> None:
    """Write the header, then the voxels in C order. The source is read only once."""
    strides = [dtype.itemsize * math.prod(data.shape[axis + 1 :]) for axis in range(data.ndim)]
    lazy = as_dask(data, tuple(max(_SLAB_BYTES // stride, 1) for stride in strides))
    if lazy.numblocks[-1] > 1 and lazy.shape[-1] <= 4:
        # Otherwise every colour component of every voxel would take a write of its own.
        lazy = lazy.rechunk({lazy.ndim - 1: -1})
    path = target.make_temporary_path()
    with path.open("wb") as file:
        file.truncate(len(header) + math.prod(data.shape) * dtype.itemsize)
    sink = _RawSink(path, len(header), data.shape, strides, dtype)
    if target.is_shared:
        run_tasks(map_writes(sink.write, lazy), "Writing", progress)
    else:
        _write_through(target.scratch("blocks"), sink, lazy, progress)
    # The header comes last, so that an interrupted write leaves nothing that opens.
    with path.open("r+b") as file:
        file.write(header)
    if gzip:
        _compress(path, compressed := target.make_temporary_path(), progress)
    target.put_file("", compressed if gzip else path)


@dataclass(frozen=True)
class _RawSink:
    path: Path
    offset: int
    shape: tuple[int, ...]
    strides: list[int]
    dtype: np.dtype[Any]

    def write(self, start: list[int], values: NDArray[Any]) -> None:
        # From this axis on, the block is one contiguous run of the file.
        axis = max((n for n, size in enumerate(self.shape) if values.shape[n] < size), default=0)
        offsets = self.offset + np.dot(start, self.strides)
        for length, stride in zip(values.shape[:axis], self.strides, strict=False):
            offsets = np.add.outer(offsets, stride * np.arange(length))
        runs = np.ascontiguousarray(values, self.dtype).reshape(np.size(offsets), -1)
        with require_shared_disk(self.path.parents[1]), self.path.open("r+b") as file:
            for offset, run in zip(np.ravel(offsets).tolist(), runs.view(np.uint8), strict=True):
                file.seek(offset)
                file.write(run.data)


def _write_through(scratch: Target, sink: _RawSink, lazy: Any, progress: bool) -> None:
    """Let workers leave their blocks in ``scratch``, and then fetch those one by one."""
    run_tasks(map_writes(functools.partial(_put_block, scratch), lazy), "Writing", progress)
    for box in itertools.product(*map(itertools.pairwise, to_edges(lazy.chunks))):
        start, shape = [low for low, _ in box], [high - low for low, high in box]
        if size := math.prod(shape) * lazy.dtype.itemsize:
            data = scratch.location.child(_name_block(start)).read_exactly(0, size)
            sink.write(start, np.frombuffer(data, lazy.dtype).reshape(shape))


def _put_block(scratch: Target, start: list[int], values: NDArray[Any]) -> None:
    if values.size:
        scratch.put(_name_block(start), values.tobytes())


def _name_block(start: list[int]) -> str:
    return "_".join(map(str, start))


def _compress(source: Path, destination: Path, progress: bool) -> None:
    """Deflate pieces in parallel, and join them into one gzip member, which any tool reads."""
    checksum, size = 0, source.stat().st_size
    with (
        source.open("rb") as raw,
        destination.open("wb") as compressed,
        ThreadPoolExecutor(CORES) as pool,
        tqdm(None, "Compressing", size, unit="B", unit_scale=True, disable=not progress) as bar,
    ):
        compressed.write(_GZIP_HEADER)
        pieces = iter(functools.partial(raw.read, _GZIP_PIECE_BYTES), b"")
        while batch := list(itertools.islice(pieces, 2 * CORES)):
            for piece, deflated in zip(batch, pool.map(_deflate, batch), strict=True):
                checksum = zlib_ng.crc32(piece, checksum)
                compressed.write(deflated)
                bar.update(len(piece))
        compressed.write(_make_deflater().flush() + struct.pack("<II", checksum, size % 2**32))


def _make_deflater() -> Any:
    return zlib_ng.compressobj(_GZIP_LEVEL, wbits=-zlib_ng.MAX_WBITS)


def _deflate(piece: bytes) -> bytes:
    deflater = _make_deflater()
    return bytes(deflater.compress(piece) + deflater.flush(zlib_ng.Z_SYNC_FLUSH))
