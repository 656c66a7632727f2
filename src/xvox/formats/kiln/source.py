"""The voxels of one level of bricks, read on demand."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.flow.cache import index_cache
from xvox.flow.errand import for_each
from xvox.formats.chunking import Box, ChunkPiece, pieces_under, reading_voxels, shape_of
from xvox.formats.decompress import ungzip
from xvox.formats.watching import Watch
from xvox.storage.location import Location
from xvox.storage.spans import Extent, read_run, runs_of

MAX_INDEX = 2**28

_Number = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class BrickSource:
    """Numbers and shapes are (z, y, x) here, and (x, y, z) in the files."""

    header: Location
    stamp: object
    payloads: Location
    index: Location
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    edge: int
    compressed: bool

    @property
    def chunks(self) -> tuple[int, ...]:
        return (self.edge,) * 3

    @property
    def _brick_bytes(self) -> int:
        return (self.edge + 2) ** 3 * self.dtype.itemsize

    @property
    def _watch(self) -> Watch:
        return Watch((self.header,), self.stamp)

    def read(self, box: Box) -> NDArray[Any]:
        values, extents = np.empty(shape_of(box, self.shape), self.dtype), []

        def read_into_place(run: list[Extent[ChunkPiece]]) -> None:
            for piece, data in read_run(self.payloads, run):
                core = self._decoded(piece.number, data)[1:-1, 1:-1, 1:-1]
                values[piece.place] = core[piece.within]

        with reading_voxels(self.header.parent), self._watch.reading():
            for piece in pieces_under(box, self.shape, self.chunks):
                low, high = self._range(piece.number)
                if low == high:
                    values[piece.place] = low
                else:
                    extents.append(Extent(*self._extent(piece.number), piece))
            for_each(read_into_place, runs_of(extents), self.payloads.transport.threads)
        return values

    def brick_range(self, number: _Number) -> tuple[float, float]:
        with reading_voxels(self.header.parent):
            return self._range(number)

    def read_bordered(self, number: _Number) -> NDArray[Any]:
        with reading_voxels(self.header.parent), self._watch.reading():
            data = self.payloads.read_exactly(*self._extent(number))
            return self._decoded(number, data)

    def _document(self) -> dict[str, Any]:
        return index_cache().get(
            self.index.key, self._read_index, lambda one: 500 * len(one["entries"])
        )

    def _read_index(self) -> dict[str, Any]:
        document = self.index.read_json(MAX_INDEX)
        if document is None:
            raise OSError(f"its index {self.index.name} is missing")
        if not (isinstance(document, dict) and isinstance(document.get("entries"), dict)):
            raise ValueError(f"its index {self.index.name} has no 'entries'")
        return document

    def _entry(self, number: _Number) -> dict[str, Any]:
        entry = self._document()["entries"].get(_key(number))
        return entry if isinstance(entry, dict) else {}

    def _range(self, number: _Number) -> tuple[float, float]:
        """Of the core; unbounded unless the index states two values that it could have."""
        entry = self._entry(number)
        low, high = entry.get("min"), entry.get("max")
        whole = self.dtype.kind != "f"
        limits: Any = np.iinfo(self.dtype) if whole else np.finfo(self.dtype)
        if (
            isinstance(low, int | float)
            and isinstance(high, int | float)
            and float(limits.min) <= low <= high <= float(limits.max)
            and not (whole and (low % 1 or high % 1))
        ):
            return low, high
        return -np.inf, np.inf

    def _extent(self, number: _Number) -> tuple[int, int]:
        if not (entry := self._entry(number)):
            raise OSError(f"brick {_key(number)} is missing from {self.index.name}")
        offset, size, limit = entry.get("offset"), entry.get("size"), 2 * self._brick_bytes + 2**10
        if (
            isinstance(offset, int)
            and isinstance(size, int)
            and 0 <= offset < 2**62
            and 0 < size <= limit
        ):
            return offset, size
        raise ValueError(
            f"{self.index.name} claims the size {size!r} at offset {offset!r} for brick "
            f"{_key(number)}, and the limit is 1 to {limit} bytes"
        )

    def _decoded(self, number: _Number, data: bytes | memoryview) -> NDArray[Any]:
        try:
            if self._document().get("compressed", self.compressed):
                data = ungzip(data, self._brick_bytes)
            if len(data) != self._brick_bytes:
                raise ValueError(
                    f"it is corrupt: its length is {len(data)}, not {self._brick_bytes}"
                )
        except ValueError as error:
            raise OSError(f"brick {_key(number)} of {self.payloads.name}: {error}") from error
        return np.frombuffer(data, self.dtype.newbyteorder("<")).reshape((self.edge + 2,) * 3)


def _key(number: _Number) -> str:
    return "/".join(map(str, reversed(number)))
