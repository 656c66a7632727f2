"""``xvox validate``: find every image in some folders, and check them in worker processes."""

import json
import multiprocessing
import queue
import signal
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from xvox.cli.audit_groups import pair_entries, point_out_oddities
from xvox.cli.audit_results import (
    Auditor,
    AuditResult,
    Job,
    format_page,
    format_summary,
    format_table,
)
from xvox.cli.io import require_output, say
from xvox.concurrency.pools import CORES
from xvox.formats.discovery import (
    Entry,
    find_entries,
    group_dicom_files,
    identify_entry,
    search_bucket,
)
from xvox.orientation.report import NONE_EXPECTED, Finding, parse_expected_terms
from xvox.storage.staging import replace_file
from xvox.storage.urls import may_share_options, to_local_path

T = TypeVar("T")
R = TypeVar("R")

# The fork server imports these once, since that takes longer than checking a hundred files.
_PRELOADED = ["xvox.cli.audit", "xvox.multiscale.dask_array"]

_MAX_JOBS = 256
_MAX_DEFAULT_JOBS = 16  # each has its own copy of the libraries
_CRASHED = "The process that read it died: a decoder crashed, or memory ran out. Copy it again."
_NO_REFERENCE = Finding(
    "no-reference",
    None,
    "Its voxels were not checked, since it has no BIDS name, or the audit has no anatomical scan "
    "of its subject, or no other image. Add the subject's other folders, or pass --reference.",
)


class Workers:
    """Give each process its own pool, since a crash in a shared pool loses all of its jobs."""

    def __init__(self, count: int) -> None:
        self._count, self._threads = count, ThreadPoolExecutor(count)
        self._idle: queue.LifoQueue[ProcessPoolExecutor] = queue.LifoQueue()

    def map(
        self, job: Callable[[T], R], items: Sequence[T], crashed: Callable[[T], R]
    ) -> Iterator[R]:
        """Yield the results in order. With a count of 1, the jobs run in this process."""
        if self._count == 1:
            return map(job, items)
        return self._threads.map(lambda item: self._run(job, item, crashed), items)

    def _run(self, job: Callable[[T], R], item: T, crashed: Callable[[T], R]) -> R:
        try:
            pool = self._idle.get_nowait()
        except queue.Empty:
            pool = _start_process()
        try:
            return pool.submit(job, item).result()
        except BrokenProcessPool:
            pool.shutdown()
            pool = _start_process()
            return crashed(item)
        finally:
            self._idle.put(pool)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        while not self._idle.empty():
            self._idle.get().shutdown()


def _start_process() -> ProcessPoolExecutor:
    """Start a pool of one process, which Ctrl-C ends at once and without a traceback."""
    # Windows cannot fork, and the system libraries of macOS may crash in a forked child.
    can_fork = sys.platform not in ("win32", "darwin")
    context: Any = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    if can_fork:
        context.set_forkserver_preload(_PRELOADED)
    return ProcessPoolExecutor(1, context, signal.signal, (signal.SIGINT, signal.SIG_DFL))


def add_options(command: ArgumentParser) -> ArgumentParser:
    option = command.add_argument
    option("paths", nargs="+", metavar="PATH", help="a folder, a file or a URL")
    option("--json", action="store_true", help="print JSON instead of the table")
    option("--strict", action="store_true", help="fail on warnings and unknown orientation too")
    option("--expect", type=_parse_expected, metavar="CODE", help="such as RAS; or none, for cells")
    option("--reference", metavar="FILE", help="compare the voxels with this trusted image")
    option("--pairs", action="store_true", help="compare each BIDS subject's images with its T1w")
    option("--html", type=_parse_page_path, metavar="FILE", help="write a page with pictures")
    option("--jobs", type=_parse_job_count, metavar="N", help="processes (default: one per core)")
    return command


def validate(arguments: Namespace) -> int:
    """Check the orientation of every image in folders."""
    options = dict(arguments.storage_option)
    if arguments.html is not None:
        require_output(arguments.html)
    with_pictures = arguments.html is not None
    reference = None if arguments.reference is None else Entry(arguments.reference)
    is_foreign = reference is not None and not may_share_options(arguments.paths, reference.source)
    foreign_reference = arguments.reference if is_foreign else None
    auditor = Auditor(options, arguments.expect, with_pictures, foreign_reference)
    if reference is not None:
        auditor.open(reference)  # A reference that does not open is an error before any work.
    found = _walk(arguments.paths, options)
    count = arguments.jobs or min(CORES, _MAX_DEFAULT_JOBS, max(len(found), 1))
    with closing(Workers(count)) as workers:
        entries, skipped = _identify_images(found, options, workers)
        scans = pair_entries(entries) if arguments.pairs else [None] * len(entries)
        jobs = [
            Job(entry, reference if scan is None or scan is entry else scan)
            for entry, scan in zip(entries, scans, strict=True)
        ]
        checked = workers.map(
            auditor, jobs, lambda job: AuditResult.from_entry(job.entry, _CRASHED)
        )
        results = list(_show_progress(checked, "Checking", len(entries)))
    trusted = {job.reference.shown for job in jobs if job.reference}
    for result in results:
        if (
            arguments.pairs
            and reference is None
            and not (result.reference or result.input in trusted)
        ):
            result.warnings.append(_NO_REFERENCE)
    point_out_oddities(results)
    if not results:
        shown = ", ".join(Entry(path).shown for path in arguments.paths)
        raise FileNotFoundError(
            f"No image of a format that xvox reads is in {shown}. Check the path."
        )
    failing = ("error", "warning") if arguments.strict else ("error",)
    passed = not any(result.status in failing for result in results)
    if arguments.html is not None:
        replace_file(arguments.html, format_page(results, skipped).encode())
    if arguments.json:
        document = {"ok": passed, "items": list(map(_as_json, results)), "skipped": skipped}
        print(json.dumps(document, indent=2))
    else:
        say(f"{format_table(results)}\n\n{format_summary(results, skipped)}")
    return 0 if passed else 1


def _walk(paths: list[str], options: dict[str, Any]) -> list[Entry]:
    entries: dict[tuple[str, str | None], Entry] = {}
    seen: set[str] = set()
    for path in paths:
        is_local = to_local_path(path) is not None
        for entry in find_entries(path, seen) if is_local else search_bucket(path, options):
            entries.setdefault(
                (str(to_local_path(entry.source) or entry.source), entry.format), entry
            )
    return list(entries.values())


def _identify_images(
    found: list[Entry], options: dict[str, Any], workers: Workers
) -> tuple[list[Entry], list[str]]:
    """Return the images, and the names of the files that are not images."""
    entries, headers, skipped = [], [], []
    identify = partial(identify_entry, storage_options=options)
    results = workers.map(identify, found, lambda entry: [replace(entry, fault=_CRASHED)])
    for result, entry in zip(_show_progress(results, "Finding", len(found)), found, strict=True):
        if not isinstance(result, list):
            headers.append(result)
        elif result:
            entries += result
        else:
            skipped.append(entry.shown)
    if headers:
        entries += group_dicom_files(headers)
    return sorted(entries, key=lambda entry: Path(entry.shown).parts), skipped


def _show_progress(results: Iterator[T], title: str, total: int) -> Iterable[T]:
    from tqdm.std import tqdm

    return tqdm(results, title, total, leave=False, delay=1, disable=None)


def _as_json(result: AuditResult) -> dict[str, Any]:
    fields = asdict(replace(result, pictures=[]))
    del fields["pictures"], fields["series"]
    return {"status": result.status, **fields}


def _parse_page_path(text: str) -> Path:
    """Check --html before the audit runs, so that a typo wastes no time and replaces no image."""
    path = Path(text).expanduser()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise ArgumentTypeError(f"{text!r} is not the name of a page, such as audit.html")
    if not path.parent.is_dir():
        raise ArgumentTypeError(f"there is no folder {str(path.parent)!r}")
    return path


def _parse_expected(text: str) -> str:
    if text.lower() == NONE_EXPECTED:
        return NONE_EXPECTED
    try:
        parse_expected_terms(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is neither a code such as RAS, nor none") from None
    return text


def _parse_job_count(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) <= _MAX_JOBS):
        raise ArgumentTypeError(f"{text!r} is not a number from 1 to {_MAX_JOBS}")
    return int(text)
