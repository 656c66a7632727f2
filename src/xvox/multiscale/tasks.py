"""Run a writer's block tasks on dask's threads or cluster, and show their progress."""

import contextlib
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import dask.array
import numpy as np
from dask.base import compute, persist
from dask.system import CPU_COUNT
from numpy.typing import DTypeLike, NDArray

from xvox._compat.dask import Chunks, is_scheduled_on_threads
from xvox.multiscale.chunks import to_edges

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


def run_tasks(lazy: Any, title: str, progress: bool) -> Any:
    """Compute ``lazy``. With ``progress``, show a bar on stderr."""
    with contextlib.ExitStack() as stack:
        if progress:
            from tqdm.dask import TqdmCallback
            from tqdm.std import tqdm

            stack.enter_context(TqdmCallback(tqdm_class=tqdm, desc=title, unit="task"))
        if is_scheduled_on_threads():
            # With a pool of our own, no thread is left writing after a failure.
            with ThreadPoolExecutor(dask.config.get("num_workers", None) or CPU_COUNT) as pool:
                return compute(lazy, scheduler="threads", pool=pool)[0]
        # A cluster ignores callbacks, and has a bar of its own.
        if progress and (distributed := sys.modules.get("distributed")):
            (lazy,) = persist(lazy)
            if futures := distributed.futures_of(lazy):
                with contextlib.redirect_stdout(sys.stderr):
                    distributed.progress(futures, notebook=False)
        return compute(lazy)[0]
