"""`VoxelSource`, through which every format supplies voxels, and a lazy `Selection` from one."""

import operator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from xvox.multiscale.chunks import Box

# The stored indices that are selected along one axis: a range if their steps are even.
Pick: TypeAlias = range | tuple[int, ...]


class VoxelSource(Protocol):
    """Voxels that are read on demand, from any thread. A source must be picklable.

    A source that spreads a large read over threads by itself, as far as it can be, sets
    ``is_threaded = True``. One whose first chunks are cut short sets ``chunk_offsets`` to the
    voxels they lack on each axis. One whose reads run a computation, which is dearer to repeat than
    reading a file, sets ``is_computed = True``.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values, in native byte order."""

    @property
    def chunks(self) -> tuple[int, ...]:
        """The shape of the parts that must be read whole."""

    def read(self, box: Box) -> NDArray[Any]:
        """Read one non-empty, ascending slice per axis. A failure raises, and is never filled."""


@dataclass(frozen=True, eq=False)
class Selection:
    """An indexed and transposed view of a source, which reads nothing until it is asked to.

    ``picks`` has one entry per stored axis. ``axes`` lists the stored axes that remain, in order.
    """

    source: VoxelSource
    picks: tuple[Pick, ...]
    axes: tuple[int, ...]

    @classmethod
    def from_source(cls, source: VoxelSource) -> "Selection":
        return cls(source, tuple(map(range, source.shape)), tuple(range(len(source.shape))))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(self.picks[axis]) for axis in self.axes)

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.source.dtype

    @cached_property
    def chunk_shape(self) -> tuple[int, ...]:
        """The most voxels that the selection takes from one stored chunk, along each axis."""
        return tuple(map(max, self.get_block_lengths(self.source.chunks)))

    def narrow(self, key: tuple[Any, ...]) -> "Selection":
        """Apply an integer, a slice or a list of integers to each axis independently."""
        picks, kept = list(self.picks), []
        for axis, part in zip(self.axes, key, strict=True):
            if isinstance(part, slice):
                picks[axis] = picks[axis][part]
            else:
                picks[axis] = to_pick([picks[axis][operator.index(n)] for n in np.ravel(part)])
            if isinstance(part, slice) or np.ndim(part):
                kept.append(axis)
        return replace(self, picks=tuple(picks), axes=tuple(kept))

    def __getitem__(self, key: tuple[Any, ...]) -> NDArray[Any]:
        return self.narrow(key + (slice(None),) * (self.ndim - len(key))).read()

    def read(self) -> NDArray[Any]:
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        dropped = [axis for axis in range(len(self.picks)) if axis not in self.axes]
        values = _read_picks(self.source, self.picks)
        return values.transpose(*dropped, *self.axes).reshape(self.shape)

    def get_block_lengths(self, block: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        """Return dask chunks that break where the source's blocks of shape ``block`` do."""
        offsets = getattr(self.source, "chunk_offsets", (0,) * len(block))
        return tuple(
            count_runs((_to_indices(self.picks[axis]) + offsets[axis]) // block[axis])
            for axis in self.axes
        )


def count_runs(values: NDArray[Any]) -> tuple[int, ...]:
    """Return the length of each run of equal values."""
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    return tuple(np.diff([0, *changes, len(values)]).tolist())


def _to_indices(pick: Pick) -> NDArray[np.int64]:
    if isinstance(pick, range):
        return np.arange(pick.start, pick.stop, pick.step)
    return np.array(pick, dtype=np.int64)


def to_pick(indices: list[int]) -> Pick:
    steps = set(np.diff(indices).tolist()) or {1}
    if not indices or len(steps) > 1 or 0 in steps:
        return tuple(indices)
    step = steps.pop()
    return range(indices[0], indices[-1] + step, step)


def _read_picks(source: VoxelSource, picks: tuple[Pick, ...]) -> NDArray[Any]:
    ranges = []
    for axis, pick in enumerate(picks):
        if isinstance(pick, tuple):
            return _read_listed(source, picks, axis)
        ranges.append(pick)
    ascending = [pick if pick.step > 0 else pick[::-1] for pick in ranges]
    values = source.read(tuple(slice(pick[0], pick[-1] + 1, pick.step) for pick in ascending))
    return np.flip(values, tuple(axis for axis, pick in enumerate(ranges) if pick.step < 0))


def _read_listed(source: VoxelSource, picks: tuple[Pick, ...], axis: int) -> NDArray[Any]:
    """Read each stored chunk along ``axis`` once, however often the list returns to it."""
    listed = _to_indices(picks[axis])
    order = np.argsort(listed, kind="stable")
    ends = np.cumsum(count_runs(listed[order] // source.chunks[axis]))
    parts = []
    for indices in np.split(listed[order], ends[:-1]):
        step = int(np.gcd.reduce(np.diff(indices))) or 1
        span = range(indices[0], indices[-1] + 1, step)
        values = _read_picks(source, (*picks[:axis], span, *picks[axis + 1 :]))
        parts.append(values.take((indices - span.start) // step, axis))
    return np.concatenate(parts, axis).take(np.argsort(order), axis)
