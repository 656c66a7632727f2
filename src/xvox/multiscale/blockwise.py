"""Compute an array block by block, where each block needs one box of an input array.

Operations such as resampling describe their work as a `Job`. `run_blockwise` makes it a dask array.
`Merge` and `merge_blockwise` do the same for several inputs.
"""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import dask.array
import numpy as np
from dask.array.core import normalize_chunks
from dask.base import tokenize
from dask.task_spec import Task, TaskRef
from numpy.typing import NDArray

from xvox._compat.dask import Chunks, build_array
from xvox.concurrency.cancellation import for_each
from xvox.concurrency.pools import CORES
from xvox.multiscale.chunks import Box, Edges, split_box, split_shape, to_edges
from xvox.multiscale.dask_array import (
    StoredLevel,
    StoredPyramid,
    find_origins,
    is_stored,
    make_stored_array,
)
from xvox.multiscale.source import Selection

# Returns the one value that all boxes share, such as a fill value. The first call may compute it.
Scalar = Callable[[], Any] | None

MAX_BLOCK = 2**24
_MIN_BLOCK = 2**21
_MAX_EAGER_BYTES = 2**30


class Job(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def block(self) -> tuple[int, ...]:
        """The shape of an output box whose input fits in memory."""

    def needs(self, box: Box) -> tuple[Box | None, bool]:
        """Return the box of the input that ``box`` needs, and whether it may need the scalar."""

    def run(self, box: Box, source: Box | None, values: Any, scalar: Scalar) -> NDArray[Any]:
        """Compute ``box`` from the ``values`` in ``source``. Whatever it does not need is None."""


class Merge(Protocol):
    """Like a `Job`, but a block needs boxes of some of several inputs."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def block(self) -> tuple[int, ...]: ...

    def needs(self, box: Box) -> dict[int, Box]:
        """Return the box that is needed of each input, by the input's number."""

    def run(self, box: Box, parts: Iterable[NDArray[Any]]) -> NDArray[Any]:
        """Compute ``box`` from the values of the boxes that it needs, in their order."""


def choose_block_voxels(shape: Sequence[int]) -> int:
    """Return the voxels per block: enough blocks to share out, few enough for a small graph."""
    return min(max(math.prod(shape) // 64, _MIN_BLOCK), MAX_BLOCK)


def run_blockwise(job: Job, data: Any, scalar: Any = None) -> Any:
    """Return the job's result as a dask array. ``scalar`` may be lazy."""
    chunks = normalize_chunks(job.block, job.shape)
    if isinstance(data, dask.array.Array) and not is_stored(data):
        return _build_graph(job, data, scalar, chunks)
    # Each box reads its own input, so nothing waits in memory and a crop costs only itself.
    source = JobSource(job, data.selection if is_stored(data) else data, scalar)
    levels = (StoredLevel(source, np.eye(4)),)
    if not is_stored(data):
        return make_stored_array(StoredPyramid(levels), chunks=chunks)
    token = tokenize(job, data, scalar)
    return make_stored_array(StoredPyramid(levels, data.pyramid.origin, token=token), chunks=chunks)


def merge_blockwise(merge: Merge, inputs: Sequence[Any]) -> Any:
    """Return the result of merging dask arrays, as a dask array."""
    chunks, token = normalize_chunks(merge.block, merge.shape), tokenize(merge, *inputs)
    if not all(map(is_stored, inputs)):
        return _build_merge_graph(merge, inputs, chunks, token)
    level = StoredLevel(_MergeSource(merge, [data.selection for data in inputs]), np.eye(4))
    origins = frozenset().union(*map(find_origins, inputs))
    return make_stored_array(StoredPyramid((level,), origins, token=token), chunks=chunks)


def compute_if_eager(result: Any, *inputs: Any) -> Any:
    """Compute ``result`` if all inputs are in memory, as xarray would, unless it is too large."""
    is_lazy = any(isinstance(data, dask.array.Array) for data in inputs)
    return result if is_lazy or result.nbytes > _MAX_EAGER_BYTES else np.asarray(result)


class _ComputedSource:
    """A `VoxelSource` that computes the boxes that are read, at most one block at a time."""

    is_threaded = is_computed = True

    def __init__(self, job: Job | Merge, chunks: tuple[int, ...] | None = None) -> None:
        self.shape, self.dtype, self.chunks = job.shape, job.dtype, chunks or job.block

    def compute(self, box: Box) -> NDArray[Any]:
        raise NotImplementedError

    def read(self, box: Box) -> NDArray[Any]:
        wanted = [range(size)[cut] for cut, size in zip(box, self.shape, strict=True)]
        result = np.empty(list(map(len, wanted)), self.dtype)
        # A job knows no strides, so it computes every voxel and the stride is applied afterwards.
        strides = tuple(slice(None, None, indices.step) for indices in wanted)
        block = [len(range(edge)[cut]) for edge, cut in zip(self.chunks, strides, strict=True)]

        def run(place: Box) -> None:
            ranges = (indices[cut] for indices, cut in zip(wanted, place, strict=True))
            part = tuple(slice(indices[0], indices[-1] + 1) for indices in ranges)
            result[place] = self.compute(part)[strides]

        for_each(run, split_shape(result.shape, block), CORES)
        return result


class JobSource(_ComputedSource):
    """Runs a job on ``data``, which is a NumPy array or a `Selection`."""

    def __init__(
        self, job: Job, data: Any, scalar: Any, chunks: tuple[int, ...] | None = None
    ) -> None:
        super().__init__(job, chunks)
        self._job, self._data, self._scalar = job, data, scalar
        self._lock = threading.Lock()

    def __reduce__(self) -> Any:
        return type(self), (self._job, self._data, self._scalar, self.chunks)

    def _compute_scalar(self) -> Any:
        with self._lock:
            if isinstance(self._scalar, dask.array.Array):
                self._scalar = self._scalar.compute(scheduler="synchronous")
            return self._scalar

    def compute(self, box: Box) -> NDArray[Any]:
        source, needs_scalar = self._job.needs(box)
        values = None if source is None else np.asarray(self._data[source])
        return self._job.run(box, source, values, self._compute_scalar if needs_scalar else None)


class _MergeSource(_ComputedSource):
    def __init__(self, merge: Merge, inputs: Sequence[Selection]) -> None:
        super().__init__(merge)
        self._merge, self._inputs = merge, inputs

    def compute(self, box: Box) -> NDArray[Any]:
        needed = self._merge.needs(box).items()
        return self._merge.run(box, (self._inputs[number][part] for number, part in needed))


def _build_graph(job: Job, data: Any, scalar: Any, chunks: Chunks) -> Any:
    """Make one task per block, which depends only on the chunks of ``data`` that it needs."""
    name = f"xvox-boxwise-{tokenize(job, data, scalar)}"
    inputs, edges = [data], to_edges(data.chunks)
    if isinstance(scalar, dask.array.Array):
        inputs.append(scalar)
        scalar = TaskRef((scalar.name,))
    tasks: dict[Any, Task] = {}
    for number, _, box in split_box((slice(None),) * len(chunks), job.shape, job.block):
        source, needs_scalar = job.needs(box)
        values = source and _gather(data, edges, source, (f"{name}-piece", *number), tasks)
        arguments = job, box, source, values, scalar if needs_scalar else None
        tasks[name, *number] = Task((name, *number), _run_block, *arguments)
    return build_array(name, tasks, chunks, job.dtype, inputs)


def _build_merge_graph(merge: Merge, inputs: Sequence[Any], chunks: Chunks, token: str) -> Any:
    name = f"xvox-merge-{token}"
    edges = [to_edges(data.chunks) for data in inputs]
    tasks: dict[Any, Task] = {}
    for number, _, box in split_box((slice(None),) * len(chunks), merge.shape, merge.block):
        parts = [
            _gather(inputs[n], edges[n], part, (f"{name}-piece", n, *number), tasks)
            for n, part in merge.needs(box).items()
        ]
        tasks[name, *number] = Task((name, *number), _run_merge, merge, box, *parts)
    return build_array(name, tasks, chunks, merge.dtype, inputs)


def _gather(
    data: Any, edges: list[Edges], box: Box, prefix: tuple[Any, ...], tasks: dict[Any, Task]
) -> Task:
    """Return the task that joins a box of ``data`` from its chunks. This may add to ``tasks``."""
    references, copies = [], []
    for chunk, within, place in split_box(box, data.shape, edges):
        key: Any = (data.name, *chunk)
        # A large chunk is cut first, so that a block never holds many of them at once.
        if math.prod(map(tuple.__getitem__, data.chunks, chunk)) > _MIN_BLOCK:
            piece = Task((*prefix, *chunk), _cut_out, TaskRef(key), within)
            tasks[piece.key] = piece
            key, within = piece.key, ()
        references.append(TaskRef(key))
        copies.append((within, place))
    return Task(None, _join, box, copies, *references)


def _cut_out(chunk: Any, box: Box) -> NDArray[Any]:
    return np.array(chunk[box])


def _join(box: Box, copies: list[tuple[Box, Box]], *pieces: Any) -> NDArray[Any]:
    values = np.empty([cut.stop - cut.start for cut in box], pieces[0].dtype)
    for piece, (within, place) in zip(pieces, copies, strict=True):
        values[place] = piece[within]
    return values


def _run_block(job: Job, box: Box, source: Box | None, values: Any, scalar: Any) -> NDArray[Any]:
    return job.run(box, source, values, None if scalar is None else lambda: scalar)


def _run_merge(merge: Merge, box: Box, *parts: NDArray[Any]) -> NDArray[Any]:
    return merge.run(box, parts)
