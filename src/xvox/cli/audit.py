"""``xvox validate``: check every image in some folders."""

import json
from argparse import ArgumentTypeError, Namespace
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from xvox.cli.audit_text import page, summary, table
from xvox.cli.paths import require_output
from xvox.cli.printing import say
from xvox.cli.verdict import AuditResult, audit_image
from xvox.cli.workers import Workers
from xvox.flow.drafts import replace_file
from xvox.flow.process import CORES
from xvox.formats.walk import Entry, dicom_entries, entries_under, identified
from xvox.storage.location import local_path

T = TypeVar("T")

_MAX_JOBS = 256
_USUAL_JOBS = 16  # each has its own copy of the libraries
_CRASHED = "The process that read it died: a decoder crashed, or memory ran out. Copy it again."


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
