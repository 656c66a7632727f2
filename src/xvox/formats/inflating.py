"""Read anywhere in a gzip or deflate stream, without inflating it from its start each time."""

import bisect
import math
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from zlib_ng import zlib_ng

from xvox.formats.chunking import GZIP

_FETCHED, _FED, _MAX_STEP = 2**20, 2**16, 2**18
_MIN_GAP, _MAX_MARKS = 2**20, 1024  # a mark takes up to 100 kB
_MAX_TAIL = 2**26


class _Mark(NamedTuple):
    position: int
    consumed: int
    stream: Any


class Inflater:
    """Keeps copies of the stream's state, its running checksum included. For one thread."""

    def __init__(self, length: int | None, start: int = 0, raw: bool = False) -> None:
        """The stream is at ``start`` in the file. Without its ``length``, no copies are kept."""
        self._gap = math.inf if length is None else max(_MIN_GAP, length // _MAX_MARKS)
        self._raw, self._name = raw, "deflate" if raw else "gzip"
        self._marks = [_Mark(0, start, zlib_ng.decompressobj(-zlib_ng.MAX_WBITS if raw else GZIP))]
        self._held_from, self._held = 0, memoryview(b"")
        self._resume(self._marks[0])

    def _resume(self, mark: _Mark) -> None:
        self._position, self._consumed = mark.position, mark.consumed
        self._stream = mark.stream.copy()

    def approach(self, file: BinaryIO, start: int) -> bool:
        """Go a short way towards ``start``, and tell whether that was all of it."""
        mark = self._marks[bisect.bisect(self._marks, start, key=lambda one: one.position) - 1]
        if not mark.position <= self._position <= start:
            self._resume(mark)
        goal = min(start, self._position + _MIN_GAP)
        while self._position < goal:
            self._step(file, goal - self._position)
        return goal == start

    def fill(self, file: BinaryIO, start: int, buffer: memoryview) -> None:
        while not self.approach(file, start):
            pass
        while (done := self._position - start) < len(buffer):
            piece = self._step(file, len(buffer) - done)
            buffer[done : done + len(piece)] = piece

    def finish(self, file: BinaryIO) -> None:
        """Go on to the checksum."""
        limit = self._position + _MAX_TAIL
        while not self._stream.eof and self._position < limit:
            self._step(file, _MAX_STEP)

    def pieces(self, file: BinaryIO) -> Iterator[bytes]:
        """Yield the rest of a deflate stream, or of a gzip member."""
        while not self._stream.eof:
            yield self._step(file, _MAX_STEP)

    def _input(self, file: BinaryIO) -> memoryview:
        if not 0 <= self._consumed - self._held_from < len(self._held):
            file.seek(self._consumed)
            self._held_from, self._held = self._consumed, memoryview(file.read(_FETCHED))
        return self._held[self._consumed - self._held_from :][:_FED]

    def _start_member(self, file: BinaryIO) -> None:
        """Members may follow one another, with zeros between them."""
        if self._raw:
            raise ValueError("its deflate stream is cut short")
        while (fed := self._input(file)) and not fed[0]:
            self._consumed += len(fed) - len(bytes(fed).lstrip(b"\0"))
        self._stream = zlib_ng.decompressobj(GZIP)

    def _step(self, file: BinaryIO, most: int) -> bytes:
        if self._stream.eof:
            self._start_member(file)
        if self._position >= self._marks[-1].position + self._gap:
            self._marks.append(_Mark(self._position, self._consumed, self._stream.copy()))
        fed = self._input(file)
        try:
            piece: bytes = self._stream.decompress(fed, min(most, _MAX_STEP))
        except zlib_ng.error as error:  # type: ignore[misc]
            raise ValueError(f"its {self._name} stream is damaged: {error}") from error
        if not (piece or fed or self._stream.eof):
            raise ValueError(f"its {self._name} stream is cut short")
        left = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
        self._consumed += len(fed) - len(left)
        self._position += len(piece)
        return piece
