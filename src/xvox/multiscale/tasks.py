"""Run a writer's block tasks on dask's threads or cluster, and show their progress.

A graph needs time and memory for every block before the first one runs. So blocks that can be read
without a graph are written by a `Loop`, or on a cluster by a bounded number of long tasks.
"""

import contextlib
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import dask.array
import numpy as np
from dask.base import compute, persist
from dask.system import CPU_COUNT
from numpy.typing import DTypeLike, NDArray

from xvox._compat.dask import Chunks, has_callbacks, is_scheduled_on_threads
from xvox.multiscale.chunks import (
    Box,
    get_chunk_box,
    to_edges,
)
from xvox.multiscale.dask_array import is_stored
from xvox.multiscale.downsample import as_dask

# Takes the index of a block's first element, and the block's values.
BlockFunction = Callable[[list[int], NDArray[Any]], NDArray[Any] | None]


@dataclass(frozen=True)
class _BlockTask:
    function: BlockFunction
    edges: list[list[int]]
    dtype: np.dtype[Any]

    def __call__(self, block: Any, block_id: tuple[int, ...] = ()) -> NDArray[Any]:
        bounds = [edges[n : n + 2] for edges, n in zip(self.edges, block_id, strict=True)]
        values = _check_block(block, tuple(stop - start for start, stop in bounds), self.dtype)
        result = self.function([start for start, _ in bounds], values)
        return np.zeros((1,) * values.ndim, bool) if result is None else result


def _check_block(block: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Check a block's shape and dtype. dask does not, and a file's header relies on them."""
    values = np.asarray(block)
    if values.shape != shape or not np.can_cast(values.dtype, dtype):
        raise ValueError(
            f"A block was declared as {dtype} {shape}, but computes to {values.dtype} "
            f"{values.shape}. Give map_blocks or apply_ufunc the true dtype and chunks."
        )
    return values.astype(dtype, copy=False)


def map_writes(
    function: BlockFunction, data: Any, chunks: Chunks | None = None, dtype: DTypeLike = bool
) -> Any:
    """Return a dask array that calls ``function`` on each block of ``data``.

    Pass ``chunks`` and ``dtype`` if the function returns a block for further tasks.
    """
    return dask.array.map_blocks(
        _BlockTask(function, to_edges(data.chunks), data.dtype),
        data,
        chunks=chunks or tuple((1,) * count for count in data.numblocks),
        meta=np.empty((0,) * data.ndim, dtype),
        token="xvox-write",
    )


@dataclass(frozen=True)
class _BoxTask:
    function: Callable[[Box], NDArray[Any] | None]
    edges: list[list[int]]

    def __call__(self, block_id: tuple[int, ...] = ()) -> NDArray[Any]:
        result = self.function(get_chunk_box(block_id, self.edges))
        return np.zeros((1,) * len(self.edges), bool) if result is None else result


def map_boxes(
    function: Callable[[Box], NDArray[Any] | None],
    boxes: Chunks,
    chunks: Chunks | None = None,
    dtype: DTypeLike = bool,
) -> Any:
    """Like `map_writes`, for a function that is given each of the ``boxes`` and reads it itself."""
    return dask.array.map_blocks(
        _BoxTask(function, to_edges(boxes)),
        chunks=chunks or tuple((1,) * len(lengths) for lengths in boxes),
        dtype=dtype,
        meta=np.empty((0,) * len(boxes), dtype),
        name=f"xvox-write-{uuid.uuid4().hex}",
    )


def get_direct_source(data: Any) -> Any:
    """Return what gives boxes of ``data`` without a graph, or None if there is no such thing."""
    if is_stored(data):
        return data.selection
    # A cluster would be sent all of an array in memory with every task.
    return data if isinstance(data, np.ndarray) and may_loop() else None


def may_loop() -> bool:
    """Return whether dask would use threads that nobody watches, as a `Loop` does."""
    return is_scheduled_on_threads() and not has_callbacks()


@dataclass(frozen=True)
class Loop:
    """Calls ``function`` on each of ``count`` boxes, in about their order, and then ``finish``."""

    function: Callable[[Box], object]
    boxes: Iterator[Box]
    count: int
    finish: Callable[[], object] = lambda: None

    def run(self, report_box: Callable[[], object] = lambda: None) -> None:
        """A failure or an interrupt stops the rest, and leaves no thread writing."""
        lock, stopped = threading.Lock(), threading.Event()

        def take_box() -> Box | None:
            with lock:
                return None if stopped.is_set() else next(self.boxes, None)

        def work() -> None:
            for box in iter(take_box, None):
                self.function(box)
                with lock:
                    report_box()

        with ThreadPoolExecutor(threads := _count_threads()) as pool:
            try:
                workers = [pool.submit(work) for _ in range(min(threads, self.count))]
                for worker in wait(workers, return_when=FIRST_EXCEPTION).done:
                    worker.result()
            finally:
                stopped.set()
        self.finish()


def _count_threads() -> int:
    return int(dask.config.get("num_workers", None) or CPU_COUNT)


def to_blocks(data: Any, block: tuple[int, ...]) -> Any:
    """Return a dask array in blocks of this shape, rechunked without a cluster's shuffle."""
    return as_dask(data, block).rechunk(block, method="tasks")


def run_writes(writes: Sequence[Any], title: str, progress: bool) -> None:
    """Run each `Loop`, and compute the dask arrays together, so that they share their steps."""
    if graphs := [write for write in writes if not isinstance(write, Loop)]:
        run_tasks(graphs, title, progress)
    loops = [write for write in writes if isinstance(write, Loop)]
    if not (loops and progress):
        for loop in loops:
            loop.run()
        return
    from tqdm.std import tqdm

    with tqdm(total=sum(loop.count for loop in loops), desc=title, unit="block") as bar:
        for loop in loops:
            loop.run(bar.update)


def run_tasks(lazy: Any, title: str, progress: bool) -> Any:
    """Compute ``lazy``. With ``progress``, show a bar on stderr."""
    with contextlib.ExitStack() as stack:
        if progress:
            from tqdm.dask import TqdmCallback
            from tqdm.std import tqdm

            stack.enter_context(TqdmCallback(tqdm_class=tqdm, desc=title, unit="task"))
        if is_scheduled_on_threads():
            # With a pool of our own, no thread is left writing after a failure.
            with ThreadPoolExecutor(_count_threads()) as pool:
                return compute(lazy, scheduler="threads", pool=pool)[0]
        # A cluster ignores callbacks, and has a bar of its own.
        if progress and (distributed := sys.modules.get("distributed")):
            (lazy,) = persist(lazy)
            if futures := distributed.futures_of(lazy):
                with contextlib.redirect_stdout(sys.stderr):
                    distributed.progress(futures, notebook=False)
        return compute(lazy)[0]
