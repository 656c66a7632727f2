"""Read the voxels of one Zarr array on demand, fetching only the chunks that a box needs."""

import functools
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.concurrency.cache import index_cache
from xvox.concurrency.cancellation import for_each
from xvox.containers.checks import explain_read_errors
from xvox.containers.compression import Bytes
from xvox.containers.zarr.decode import ABSENT, decode_chunk, decode_index
from xvox.containers.zarr.layout import METADATA_FILES, ChunkLayout, Sharding
from xvox.containers.zarr.sink import has_own_encoding
from xvox.multiscale.chunks import Box, ChunkPiece, get_box_shape, split_box
from xvox.storage.location import Extent, Location, group_extents, read_run
from xvox.storage.watching import Watch

_Number = tuple[int, ...]
_Run = tuple[Location, list[Extent[ChunkPiece]]]
# Takes a piece's values, or None for an absent chunk.
_Put = Callable[[ChunkPiece, NDArray[Any] | None], None]


def describe_loss(file: Location) -> str:
    return (
        f"{file} is missing, though xvox writes every such file. If a copy was interrupted, copy "
        "the store again. If another tool has removed its empty chunks, open it with "
        "fill_missing=True"
    )


class ZarrSource:
    def __init__(
        self,
        location: Location,
        zarr_format: int,
        nested: bool = False,
        group_file: Location | None = None,
        is_complete: bool = False,
    ) -> None:
        """``nested`` makes ``/`` the first guess, if the metadata does not state the separator.

        ``group_file`` has the array's geometry, and is watched for changes too. ``is_complete``
        says that xvox wrote the group, so a missing chunk file is an error.
        """
        self._location = location
        metadata = location.child(METADATA_FILES[zarr_format])
        if (document := metadata.read_json()) is None:
            raise ValueError(f"it has no {metadata.name}")
        watched = (metadata,) if group_file is None else (metadata, group_file)
        self._watch = Watch(watched, metadata.stamp())
        self._layout = ChunkLayout.parse(document)
        self._separators = self._layout.separators[:: -1 if nested else 1]
        # Another tool that has re-encoded the array may have left out empty chunks.
        self._is_complete = is_complete and has_own_encoding(self._layout)
        self.shape, self.chunks = self._layout.shape, self._layout.chunk.shape
        self.dtype: np.dtype[Any] = self._layout.chunk.dtype
        if self.dtype.kind not in "biufc":
            raise ValueError(f"it holds {self.dtype}, not numbers")
        self.dtype = self.dtype.newbyteorder("=")
        self.is_threaded = location.transport.threads > 1

    def read(self, box: Box) -> NDArray[Any]:
        values = np.zeros(get_box_shape(box, self.shape), self.dtype)
        # New memory is zero anyway. Test the bytes, so that a fill value of -0.0 is written.
        needs_fill = any(np.array(self._layout.fill, self.dtype).tobytes())
        missed_at: list[float] = []  # the times at which files were found to be missing

        def put(piece: ChunkPiece, chunk: NDArray[Any] | None) -> None:
            if chunk is not None:
                values[piece.place] = chunk[piece.within]
            elif needs_fill:
                values[piece.place] = self._layout.fill

        pieces = split_box(box, self.shape, self.chunks)
        threads = self._location.transport.threads
        with explain_read_errors(self._location), self._watch.check_after_read():
            if self._layout.sharding is None:
                for_each(functools.partial(self._read_file, put, missed_at), pieces, threads)
            else:
                runs = self._plan_runs(self._layout.sharding, pieces, put, missed_at)
                for_each(lambda run: self._read_run(put, *run), runs, threads)
            if missed_at:
                # A deleted store looks like missing chunks, so check its metadata again.
                self._watch.require_unchanged(max(missed_at))
        return values

    def _read_file(self, put: _Put, missed_at: list[float], piece: ChunkPiece) -> None:
        for separator in self._separators:
            file = self._location.child(self._layout.key(piece.number, separator))
            if (data := file.read_if_present(self._layout.chunk.max_encoded_bytes)) is not None:
                self._separators = (separator,)
                return put(piece, self._decode(file, data))
        self._allow_missing(file)
        missed_at.append(time.monotonic())
        return put(piece, None)

    def _plan_runs(
        self, sharding: Sharding, pieces: list[ChunkPiece], put: _Put, missed_at: list[float]
    ) -> list[_Run]:
        """Read the shards' indexes, and group the chunks that one request can fetch."""
        shards: dict[_Number, list[tuple[_Number, ChunkPiece]]] = defaultdict(list)
        for piece in pieces:
            shard, inner = zip(*map(divmod, piece.number, sharding.counts), strict=True)
            shards[shard].append((inner, piece))
        runs: list[_Run] = []

        def look_up(shard: _Number) -> None:
            file = self._location.child(self._layout.key(shard, self._separators[0]))
            index, read_at = index_cache().get(
                file.key,
                lambda: (self._read_index(file, sharding), time.monotonic()),
                lambda _: sharding.index_bytes + 2**9,
            )
            if index is None:
                missed_at.append(read_at)
            extents = []
            for inner, piece in shards[shard]:
                offset, size = (ABSENT, ABSENT) if index is None else index[inner].tolist()
                if offset == size == ABSENT:
                    put(piece, None)
                elif 0 < size <= sharding.inner.max_encoded_bytes and offset < 2**62:
                    extents.append(Extent(offset, size, piece))
                else:
                    raise ValueError(
                        f"the index of {file} claims {size} bytes at {offset} for a chunk of "
                        f"{sharding.inner.nbytes} bytes. The limit is about twice its size"
                    )
            runs.extend([(file, run) for run in group_extents(extents)])

        for_each(look_up, shards, self._location.transport.threads)
        return runs

    def _read_run(self, put: _Put, file: Location, run: list[Extent[ChunkPiece]]) -> None:
        for piece, data in read_run(file, run):
            put(piece, self._decode(file, data))

    def _decode(self, file: Location, data: Bytes) -> NDArray[Any]:
        if not len(data):
            raise OSError(f"{file} is empty or cut short")
        try:
            return decode_chunk(self._layout, data)
        except MemoryError:
            raise
        except Exception as error:  # each codec has its own class
            raise OSError(f"{file} has a corrupt chunk: {error}") from error

    def _read_index(self, file: Location, sharding: Sharding) -> NDArray[np.uint64] | None:
        length = sharding.index_bytes
        try:
            data = file.read_exactly(0 if sharding.index_first else -length, length)
        except FileNotFoundError:
            self._allow_missing(file)
            return None
        try:
            return decode_index(sharding, data)
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"the index of {file} is corrupt or cut short: {error}") from error

    def _allow_missing(self, absent: Location) -> None:
        if self._is_complete:
            self._watch.require_unchanged(time.monotonic())
            raise OSError(describe_loss(absent))
