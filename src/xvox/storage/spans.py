"""Join neighbouring byte ranges into one request."""

from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from xvox.storage.location import Location

T = TypeVar("T")

# Long enough to hide a request's latency, and short enough to share a file among connections.
_MAX_RUN = 2**21


class Extent(NamedTuple, Generic[T]):
    offset: int
    size: int
    item: T


def runs_of(extents: Iterable[Extent[T]]) -> list[list[Extent[T]]]:
    """Only extents that touch are joined, so that no byte is fetched in vain."""
    runs: list[list[Extent[T]]] = []
    for extent in sorted(extents, key=lambda one: one.offset):
        if (
            runs
            and runs[-1][-1].offset + runs[-1][-1].size == extent.offset
            and extent.offset + extent.size - runs[-1][0].offset <= _MAX_RUN
        ):
            runs[-1].append(extent)
        else:
            runs.append([extent])
    return runs


def read_run(file: Location, run: list[Extent[T]]) -> Iterator[tuple[T, memoryview]]:
    start = run[0].offset
    data = memoryview(file.read_exactly(start, run[-1].offset + run[-1].size - start))
    for offset, size, item in run:
        yield item, data[offset - start : offset - start + size]
