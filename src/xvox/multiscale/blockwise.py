"""Compute an array box by box, where each box needs one box of another array."""

import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import dask.array
import numpy as np
from dask.array.core import normalize_chunks, slices_from_chunks
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from numpy.typing import NDArray

from xvox.concurrency.cancellation import for_each
from xvox.concurrency.pools import CORES
from xvox.multiscale.block_reader import pieces_of
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid, is_stored, stored_array

Box = tuple[slice, ...]
# Returns the one value that all boxes share, such as a fill value. The first call may compute it.
Scalar = Callable[[], Any] | None

MAX_BLOCK = 2**24
_MIN_BLOCK = 2**21
_MAX_EAGER_BYTES = 2**30


class Job(Protocol):
    """``block`` is a shape of box whose input fits in memory."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def block(self) -> tuple[int, ...]: ...

    def needs(self, box: Box) -> tuple[Box | None, bool]:
        """The box of the input, if any, and whether the scalar may be needed."""

    def run(self, box: Box, source: Box | None, values: Any, scalar: Scalar) -> NDArray[Any]:
        """``scalar`` is None if `needs` did not ask for it."""


def block_budget(shape: Sequence[int]) -> int:
    """Voxels per block: enough blocks to share out, and few enough to keep graphs small."""
    return min(max(math.prod(shape) // 64, _MIN_BLOCK), MAX_BLOCK)


def fitted_block(shape: Sequence[int], fits: Callable[[list[int]], bool]) -> list[int]:
    block = list(shape)
    while not fits(block) and max(block, default=1) > 1:
        longest = block.index(max(block))
        block[longest] = -(-block[longest] // 2)
    return block


def boxwise(job: Job, data: Any, scalar: Any = None) -> Any:
    """The job's result as a dask array. ``scalar`` may be lazy."""
    chunks = normalize_chunks(job.block, job.shape)
    if isinstance(data, dask.array.Array) and not is_stored(data):
        return _as_graph(job, data, scalar, chunks)
    # Each box reads its own input, so nothing waits in memory and a crop costs only itself.
    source = _ReadingJob(job, data.selection if is_stored(data) else data, scalar)
    levels = (StoredLevel(source, np.eye(4)),)
    if not is_stored(data):
        return stored_array(StoredPyramid(levels), chunks=chunks)
    token = tokenize(job, data, scalar)
    return stored_array(StoredPyramid(levels, data.pyramid.origin, token=token), chunks=chunks)


def like_inputs(result: Any, *inputs: Any) -> Any:
    """Computed if all inputs are in memory, as xarray would have it, unless that is too large."""
    lazy = any(isinstance(one, dask.array.Array) for one in inputs)
    return result if lazy or result.nbytes > _MAX_EAGER_BYTES else np.asarray(result)


class _ReadingJob:
    is_threaded = True

    def __init__(self, job: Job, data: Any, scalar: Any) -> None:
        self._job, self._data, self._scalar, self._lock = job, data, scalar, threading.Lock()
        self.shape, self.dtype, self.chunks = job.shape, job.dtype, job.block

    def __reduce__(self) -> Any:
        return type(self), (self._job, self._data, self._scalar)

    def _compute_scalar(self) -> Any:
        with self._lock:
            if isinstance(self._scalar, dask.array.Array):
                self._scalar = self._scalar.compute(scheduler="synchronous")
            return self._scalar

    def read(self, box: Box) -> NDArray[Any]:
        wanted = [range(*cut.indices(size)) for cut, size in zip(box, self.shape, strict=True)]
        result = np.empty([len(one) for one in wanted], self.dtype)

        def run(parts: tuple[tuple[slice, range], ...]) -> None:
            part = tuple(slice(one[0], one[-1] + 1) for _, one in parts)
            source, needs_scalar = self._job.needs(part)
            values = None if source is None else np.asarray(self._data[source])
            done = self._job.run(
                part, source, values, self._compute_scalar if needs_scalar else None
            )
            strides = tuple(slice(None, None, one.step) for _, one in parts)
            result[tuple(place for place, _ in parts)] = done[strides]

        for_each(run, itertools.product(*map(_parts, wanted, self.chunks)), CORES)
        return result


def _parts(wanted: range, block: int) -> list[tuple[slice, range]]:
    count = -(-block // wanted.step)
    places = (slice(start, start + count) for start in range(0, len(wanted), count))
    return [(place, wanted[place]) for place in places]


def _as_graph(job: Job, data: Any, scalar: Any, chunks: tuple[tuple[int, ...], ...]) -> Any:
    name = f"xvox-boxwise-{tokenize(job, data, scalar)}"
    is_lazy = isinstance(scalar, dask.array.Array)
    edges = [np.cumsum([0, *lengths]) for lengths in data.chunks]
    runner = _Runner(job)
    tasks: dict[Any, Any] = {}
    for numbers, box in zip(np.ndindex(*map(len, chunks)), slices_from_chunks(chunks), strict=True):
        source, needs_scalar = job.needs(box)
        keys, places = [], []
        for chunk, within, place in _pieces(edges, source):
            key: Any = (data.name, *chunk)
            # A large chunk is cut first, so that a box never holds many of them at once.
            lengths = (along[n] for along, n in zip(data.chunks, chunk, strict=True))
            if math.prod(lengths) > _MIN_BLOCK:
                whole, key = key, (f"{name}-piece", *numbers, *chunk)
                tasks[key], within = (_cut_out, whole, _Literal(within)), ()
            keys.append(key)
            places.append((within, place))
        given = ((scalar.name,) if is_lazy else _Literal(scalar)) if needs_scalar else None
        tasks[(name, *numbers)] = (runner, _Literal((box, source, places)), keys, given)
    graph = HighLevelGraph.from_collections(name, tasks, [data, scalar] if is_lazy else [data])
    return dask.array.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), job.dtype))


def _pieces(edges: list[NDArray[np.int64]], box: Box | None) -> Iterator[Any]:
    if box is not None:
        for parts in itertools.product(*map(pieces_of, edges, box)):
            yield zip(*parts, strict=True)


class _Literal:
    """Keeps dask from searching a value for keys."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _cut_out(chunk: Any, box: _Literal) -> NDArray[Any]:
    return np.array(chunk[box.value])


class _Runner:
    def __init__(self, job: Job) -> None:
        self._job = job

    def __call__(self, plan: _Literal, pieces: list[Any], scalar: Any) -> NDArray[Any]:
        box, source, places = plan.value
        values = None
        if source is not None:
            values = np.empty([cut.stop - cut.start for cut in source], pieces[0].dtype)
            for piece, (within, place) in zip(pieces, places, strict=True):
                values[place] = piece[within]
        value = scalar.value if type(scalar) is _Literal else scalar
        return self._job.run(box, source, values, None if scalar is None else lambda: value)
