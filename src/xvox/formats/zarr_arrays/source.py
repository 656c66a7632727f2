"""The voxels of one Zarr array, read on demand."""

import functools
import json
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.flow.cache import indexes
from xvox.flow.errand import for_each
from xvox.formats.chunking import Box, Piece, pieces_under, reading_voxels, shape_of
from xvox.formats.zarr_arrays.decode import Bytes, decoder_for, without_checksum
from xvox.formats.zarr_arrays.layout import METADATA_FILES, Layout, Sharding
from xvox.storage.location import Location
from xvox.storage.spans import Extent, read_run, runs_of

ABSENT = 2**64 - 1

_Number = tuple[int, ...]
# Takes a piece's values, or None for an absent chunk.
_Put = Callable[[Piece, NDArray[Any] | None], None]


class ZarrSource:
    def __init__(self, location: Location, zarr_format: int, nested: bool = False) -> None:
        """``nested`` makes ``/`` the first guess, if the metadata does not state the separator."""
        self._location = location
        self._metadata = location.child(METADATA_FILES[zarr_format])
        document = self._metadata.read_json()
        if document is None:
            raise ValueError(f"it has no {self._metadata.name}")
        self._stamp, self._layout = self._metadata.stamp(), Layout.of(document)
        self._separators = self._layout.separators[:: -1 if nested else 1]
        self._decode = decoder_for(self._layout)
        self.shape, self.chunks = self._layout.shape, self._layout.chunks
        self.dtype: np.dtype[Any] = self._layout.dtype.newbyteorder("=")
        self.is_threaded = location.transport.threads > 1

    def read(self, box: Box) -> NDArray[Any]:
        values, absences = np.empty(shape_of(box, self.shape), self.dtype), list[float]()

        def put(piece: Piece, chunk: NDArray[Any] | None) -> None:
            values[piece.place] = self._layout.fill if chunk is None else chunk[piece.within]

        pieces, threads = (
            pieces_under(box, self.shape, self.chunks),
            self._location.transport.threads,
        )
        with reading_voxels(self._location):
            if self._layout.sharding is None:
                for_each(functools.partial(self._read_file, put, absences), pieces, threads)
            else:
                runs = self._runs(self._layout.sharding, pieces, put, absences)
                for_each(lambda run: self._read_run(put, *run), runs, threads)
            self._metadata.require_unchanged(self._stamp)
            if absences:
                self._require_still_there(max(absences))
        return values

    def _read_file(self, put: _Put, absences: list[float], piece: Piece) -> None:
        for separator in self._separators:
            file = self._location.child(self._layout.key(piece.number, separator))
            if (data := file.read_if_present(self._layout.largest_encoded)) is not None:
                self._separators = (separator,)
                return put(piece, self._decoded(file, data))
        absences.append(time.monotonic())
        return put(piece, None)

    def _runs(
        self, sharding: Sharding, pieces: list[Piece], put: _Put, absences: list[float]
    ) -> list[tuple[Location, list[Extent[Piece]]]]:
        shards: dict[_Number, list[tuple[_Number, Piece]]] = defaultdict(list)
        for piece in pieces:
            shard, inner = zip(*map(divmod, piece.number, sharding.counts), strict=True)
            shards[shard].append((inner, piece))
        runs: list[tuple[Location, list[Extent[Piece]]]] = []

        def look_up(shard: _Number) -> None:
            file = self._location.child(self._layout.key(shard, self._separators[0]))
            index, read_at = indexes().get(
                file.key,
                lambda: (_shard_index(file, sharding), time.monotonic()),
                lambda _: sharding.index_bytes + 2**9,
            )
            if index is None:
                absences.append(read_at)
            extents = []
            for inner, piece in shards[shard]:
                offset, size = (ABSENT, ABSENT) if index is None else index[inner].tolist()
                if offset == size == ABSENT:
                    put(piece, None)
                elif 0 < size <= self._layout.largest_encoded and offset < 2**62:
                    extents.append(Extent(offset, size, piece))
                else:
                    raise ValueError(
                        f"the index of {file} claims {size} bytes at {offset} for a chunk of "
                        f"{self._layout.chunk_bytes}, past the limit of twice that"
                    )
            runs.extend([(file, run) for run in runs_of(extents)])

        for_each(look_up, shards, self._location.transport.threads)
        return runs

    def _read_run(self, put: _Put, file: Location, run: list[Extent[Piece]]) -> None:
        for piece, data in read_run(file, run):
            put(piece, self._decoded(file, data))

    def _decoded(self, file: Location, data: Bytes) -> NDArray[Any]:
        if not len(data):
            raise OSError(f"{file} is empty or cut short")
        try:
            return self._decode(data)
        except MemoryError:
            raise
        except Exception as error:  # each codec has its own class
            raise OSError(f"{file} has a corrupt chunk: {error}") from error

    def _require_still_there(self, since: float) -> None:
        """In a store that has gone, every chunk is absent. Reads at one time share a look."""
        latest = indexes().get((*self._metadata.key, "seen"), lambda: [-1.0], lambda _: 2**9)
        if latest[0] < since:
            started = time.monotonic()
            if not isinstance(document := self._metadata.read_json(), dict):
                raise OSError("it has been moved or deleted since it was opened")
            if _without_attributes(document) != _without_attributes(self._layout.document):
                raise OSError("it has changed since it was opened; open it again")
            latest[0] = max(latest[0], started)


def _without_attributes(document: dict[str, Any]) -> str:
    return json.dumps(document | {"attributes": None}, sort_keys=True)


def _shard_index(file: Location, sharding: Sharding) -> NDArray[np.uint64] | None:
    length = sharding.index_bytes
    try:
        data: Bytes = file.read_exactly(0 if sharding.index_first else -length, length)
        data = without_checksum(data) if sharding.index_checksum else data
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise ValueError(f"the index of {file} is corrupt or cut short: {error}") from error
    return np.frombuffer(data, sharding.index_dtype).reshape(*sharding.counts, 2)
