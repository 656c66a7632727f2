"""Run jobs in processes, of which any may die without stopping the others.
``xvox validate``: check every image in some folders.
"""

import json
import multiprocessing
import queue
import signal
import sys
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from xvox.cli.audit_results import AuditResult, audit_image, page, summary, table
from xvox.cli.io import require_output, say
from xvox.concurrency.pools import CORES
from xvox.formats.discovery import Entry, dicom_entries, entries_under, identified
from xvox.storage.location import local_path
from xvox.storage.staging import replace_file

T = TypeVar("T")
R = TypeVar("R")

# Imported once for all processes, since that takes longer than checking a hundred files.
_PRELOADED = ["xvox.cli.audit", "xvox.multiscale.dask_array"]

_MAX_JOBS = 256
_USUAL_JOBS = 16  # each has its own copy of the libraries
_CRASHED = "The process that read it died: a decoder crashed, or memory ran out. Copy it again."


class Workers:
    """A pool for each process, since a shared one loses all its jobs when one of them crashes."""

    def __init__(self, count: int) -> None:
        self._count, self._threads = count, ThreadPoolExecutor(count)
        self._idle: queue.LifoQueue[ProcessPoolExecutor] = queue.LifoQueue()

    def map(
        self, job: Callable[[T], R], items: Sequence[T], crashed: Callable[[T], R]
    ) -> Iterator[R]:
        """In order. With a count of 1, the jobs run in this process."""
        if self._count == 1:
            return map(job, items)
        return self._threads.map(lambda item: self._run(job, item, crashed), items)

    def _run(self, job: Callable[[T], R], item: T, crashed: Callable[[T], R]) -> R:
        try:
            pool = self._idle.get_nowait()
        except queue.Empty:
            pool = _process()
        try:
            return pool.submit(job, item).result()
        except BrokenProcessPool:
            pool.shutdown()
            pool = _process()
            return crashed(item)
        finally:
            self._idle.put(pool)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        while not self._idle.empty():
            self._idle.get().shutdown()


def _process() -> ProcessPoolExecutor:
    """Ctrl-C ends it at once, and without a traceback."""
    # Windows cannot fork, and the system libraries of macOS may crash in a forked child.
    can_fork = sys.platform not in ("win32", "darwin")
    context: Any = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    if can_fork:
        context.set_forkserver_preload(_PRELOADED)
    return ProcessPoolExecutor(1, context, signal.signal, (signal.SIGINT, signal.SIG_DFL))


def validate(arguments: Namespace) -> int:
    """Check the orientation of every image in folders, from headers alone."""
    options = dict(arguments.storage_option)
    if arguments.html is not None:
        require_output(arguments.html)
    found = _walked(arguments.paths)
    judge = partial(audit_image, storage_options=options, with_picture=arguments.html is not None)
    count = arguments.jobs or min(CORES, _USUAL_JOBS, max(len(found), 1))
    with closing(Workers(count)) as workers:
        entries, skipped = _images_among(found, options, workers)
        results = workers.map(judge, entries, lambda entry: AuditResult.of(entry, _CRASHED))
        verdicts = list(_with_progress(results, "Checking", len(entries)))
    if not verdicts:
        raise FileNotFoundError(
            f"No image of a format that xvox reads is in {', '.join(arguments.paths)}. "
            "Check the path."
        )
    failing = ("error", "warning") if arguments.strict else ("error",)
    passed = not any(one.status in failing for one in verdicts)
    if arguments.html is not None:
        replace_file(arguments.html, page(verdicts, skipped).encode())
    if arguments.json:
        document = {"ok": passed, "items": list(map(_as_json, verdicts)), "skipped": skipped}
        print(json.dumps(document, indent=2))
    else:
        say(f"{table(verdicts)}\n\n{summary(verdicts, skipped)}")
    return 0 if passed else 1


def _walked(paths: list[str]) -> list[Entry]:
    entries: dict[tuple[str, str | None], Entry] = {}
    seen: set[str] = set()
    for path in paths:
        for entry in entries_under(path, seen):
            entries.setdefault((str(local_path(entry.source) or entry.source), entry.format), entry)
    return list(entries.values())


def _images_among(
    found: list[Entry], options: dict[str, Any], workers: Workers
) -> tuple[list[Entry], list[str]]:
    """With the files that are no images."""
    entries, headers, skipped = [], [], []
    identify = partial(identified, storage_options=options)
    results = workers.map(identify, found, lambda entry: [replace(entry, fault=_CRASHED)])
    for result, entry in zip(_with_progress(results, "Finding", len(found)), found, strict=True):
        if not isinstance(result, list):
            headers.append(result)
        elif result:
            entries += result
        else:
            skipped.append(entry.shown)
    if headers:
        entries += dicom_entries(headers)
    return sorted(entries, key=lambda entry: Path(entry.shown).parts), skipped


def _with_progress(results: Iterator[T], title: str, total: int) -> Iterable[T]:
    from tqdm.std import tqdm

    return tqdm(results, title, total, leave=False, delay=1, disable=None)


def _as_json(verdict: AuditResult) -> dict[str, Any]:
    fields = asdict(replace(verdict, picture=b""))
    del fields["picture"], fields["caption"]
    return {"status": verdict.status, **fields}


def page_path(text: str) -> Path:
    """Checked first, so that no audit runs in vain, and no image is taken for the page."""
    path = Path(text).expanduser()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise ArgumentTypeError(f"{text!r} is not the name of a page, such as audit.html")
    if not path.parent.is_dir():
        raise ArgumentTypeError(f"there is no folder {str(path.parent)!r}")
    return path


def job_count(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) <= _MAX_JOBS):
        raise ArgumentTypeError(f"{text!r} is not a number from 1 to {_MAX_JOBS}")
    return int(text)
