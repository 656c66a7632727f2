"""Compute an array block by block, where each block needs one box of an input array.

Operations such as resampling describe their work as a `Job`. `run_blockwise` makes it a dask array.
"""

import math
import threading
from collections.abc import Callable, Sequence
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
from xvox.multiscale.chunks import Box, split_box, split_shape, to_edges
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid, is_stored, make_stored_array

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


def choose_block_voxels(shape: Sequence[int]) -> int:
    """Return the voxels per block: enough blocks to share out, few enough for a small graph."""
    return min(max(math.prod(shape) // 64, _MIN_BLOCK), MAX_BLOCK)


def run_blockwise(job: Job, data: Any, scalar: Any = None) -> Any:
    """Return the job's result as a dask array. ``scalar`` may be lazy."""
    chunks = normalize_chunks(job.block, job.shape)
    if isinstance(data, dask.array.Array) and not is_stored(data):
        return _build_graph(job, data, scalar, chunks)
    # Each box reads its own input, so nothing waits in memory and a crop costs only itself.
    source = _JobSource(job, data.selection if is_stored(data) else data, scalar)
    levels = (StoredLevel(source, np.eye(4)),)
    if not is_stored(data):
        return make_stored_array(StoredPyramid(levels), chunks=chunks)
    token = tokenize(job, data, scalar)
    return make_stored_array(StoredPyramid(levels, data.pyramid.origin, token=token), chunks=chunks)


def compute_if_eager(result: Any, *inputs: Any) -> Any:
    """Compute ``result`` if all inputs are in memory, as xarray would, unless it is too large."""
    is_lazy = any(isinstance(data, dask.array.Array) for data in inputs)
    return result if is_lazy or result.nbytes > _MAX_EAGER_BYTES else np.asarray(result)


class _JobSource:
    """A `VoxelSource` that runs a job on the boxes that are read."""

    is_threaded = True

    def __init__(self, job: Job, data: Any, scalar: Any) -> None:
        self._job, self._data, self._scalar = job, data, scalar
        self.shape, self.dtype, self.chunks = job.shape, job.dtype, job.block
        self._lock = threading.Lock()

    def __reduce__(self) -> Any:
        return type(self), (self._job, self._data, self._scalar)

    def _compute_scalar(self) -> Any:
        with self._lock:
            if isinstance(self._scalar, dask.array.Array):
                self._scalar = self._scalar.compute(scheduler="synchronous")
            return self._scalar

    def read(self, box: Box) -> NDArray[Any]:
        wanted = [range(size)[cut] for cut, size in zip(box, self.shape, strict=True)]
        result = np.empty(list(map(len, wanted)), self.dtype)
        # A job knows no strides, so it computes every voxel and the stride is applied afterwards.
        strides = tuple(slice(None, None, indices.step) for indices in wanted)
        block = [len(range(edge)[cut]) for edge, cut in zip(self.chunks, strides, strict=True)]

        def run(place: Box) -> None:
            ranges = (indices[cut] for indices, cut in zip(wanted, place, strict=True))
            part = tuple(slice(indices[0], indices[-1] + 1) for indices in ranges)
            source, needs_scalar = self._job.needs(part)
            values = None if source is None else np.asarray(self._data[source])
            scalar = self._compute_scalar if needs_scalar else None
            result[place] = self._job.run(part, source, values, scalar)[strides]

        for_each(run, split_shape(result.shape, block), CORES)
        return result


def _build_graph(job: Job, data: Any, scalar: Any, chunks: Chunks) -> Any:
    """Make one task per block, which depends only on the chunks of ``data`` that it needs."""
    name = f"xvox-boxwise-{tokenize(job, data, scalar)}"
    inputs, edges = [data], to_edges(data.chunks)
    if isinstance(scalar, dask.array.Array):
        inputs.append(scalar)
        scalar = TaskRef((scalar.name,))
    tasks = {}
    for number, _, box in split_box((slice(None),) * len(chunks), job.shape, job.block):
        source, needs_scalar = job.needs(box)
        references, copies = [], []
        for chunk, within, place in split_box(source, data.shape, edges) if source else ():
            key: Any = (data.name, *chunk)
            # A large chunk is cut first, so that a block never holds many of them at once.
            if math.prod(map(tuple.__getitem__, data.chunks, chunk)) > _MIN_BLOCK:
                piece = Task((f"{name}-piece", *number, *chunk), _cut_out, TaskRef(key), within)
                tasks[piece.key] = piece
                key, within = piece.key, ()
            references.append(TaskRef(key))
            copies.append((within, place))
        arguments = job, box, source, copies, scalar if needs_scalar else None
        tasks[name, *number] = Task((name, *number), _run_block, *arguments, *references)
    return build_array(name, tasks, chunks, job.dtype, inputs)


def _cut_out(chunk: Any, box: Box) -> NDArray[Any]:
    return np.array(chunk[box])


def _run_block(
    job: Job, box: Box, source: Box | None, copies: list[tuple[Box, Box]], scalar: Any, *pieces: Any
) -> NDArray[Any]:
    values = None
    if source is not None:
        values = np.empty([cut.stop - cut.start for cut in source], pieces[0].dtype)
        for piece, (within, place) in zip(pieces, copies, strict=True):
            values[place] = piece[within]
    return job.run(box, source, values, None if scalar is None else lambda: scalar)
