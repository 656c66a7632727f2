"""Run a writer's tasks on dask's threads or cluster, and show how far they are."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask
import numpy as np
from dask.base import compute, get_scheduler
from dask.system import CPU_COUNT
from numpy.typing import ArrayLike, NDArray


def check_block(block: Any, shape: ArrayLike, dtype: np.dtype[Any]) -> NDArray[Any]:
    """dask does not check that a task gives what was promised, and a file's header trusts that."""
    values, expected = np.asarray(block), tuple(np.asarray(shape).tolist())
    if values.shape != expected or not np.can_cast(values.dtype, dtype):
        raise ValueError(
            f"A block was declared as {dtype} {expected}, but computes to {values.dtype} "
            f"{values.shape}. Give map_blocks or apply_ufunc the true dtype and chunks."
        )
    return values.astype(dtype, copy=False)


@dataclass(frozen=True)
class Runner:
    """Workers may be other machines, so each finished task adds a byte to a file."""

    scratch: Path
    progress: bool

    def tick(self) -> None:
        if self.progress:
            # A scanner that holds this file must not end the save.
            with contextlib.suppress(OSError), (self.scratch / "progress").open("ab") as file:
                file.write(b".")

    def compute(self, lazy: Any, what: str, ticks: int) -> Any:
        from dask.threaded import get as threaded

        with self.bar(what, ticks):
            if get_scheduler() not in (None, threaded):
                return compute(lazy)[0]
            # Our own pool, so that after a failure no thread is left writing.
            with ThreadPoolExecutor(dask.config.get("num_workers", None) or CPU_COUNT) as pool:
                return compute(lazy, scheduler="threads", pool=pool)[0]

    def bar(self, what: str, ticks: int) -> contextlib.AbstractContextManager[None]:
        return self._bar(what, ticks) if self.progress else contextlib.nullcontext()

    @contextlib.contextmanager
    def _bar(self, what: str, ticks: int) -> Iterator[None]:
        from tqdm import tqdm

        file, ended = self.scratch / "progress", threading.Event()
        file.write_bytes(b"")

        def follow() -> None:
            while not ended.wait(0.25):
                bar.update(min(file.stat().st_size, ticks) - bar.n)

        with tqdm(desc=what, total=ticks, unit="block") as bar:
            follower = threading.Thread(target=follow, daemon=True)
            follower.start()
            try:
                yield
            finally:
                ended.set()
                follower.join()
            bar.update(ticks - bar.n)
