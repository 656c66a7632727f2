"""Relate the images of an audit: to their subject's anatomical scan, and to their own kind."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from xvox.cli.audit_results import AuditResult
from xvox.formats.discovery import Entry
from xvox.orientation.report import Finding

_BIDS_NAME = re.compile(
    r"sub-(?P<subject>[a-zA-Z0-9+]+)(_ses-(?P<session>[a-zA-Z0-9+]+))?"
    r"(?P<others>(_[a-zA-Z]+-[a-zA-Z0-9+]+)*)_(?P<suffix>[a-zA-Z0-9]+)\."
)
_BODY_PART = re.compile(r"_(?:sample|hemi|voi|chunk)-[a-zA-Z0-9+]+")
# The scans that can be a subject's reference, the best first.
_ANATOMICAL = ("T1w", "T2w", "FLAIR", "PDw", "UNIT1", "T2starw", "inplaneT1", "inplaneT2")
# Entities that number the images of one kind, or their subjects.
_BIDS_NUMBERING = re.compile(r"(^|_)(sub|ses|run|echo|chunk|sample)-[a-zA-Z0-9+]+")
# T1 and T2 name a kind, so the group keeps them.
_NUMBER = re.compile(r"((?<![A-Za-z])[Tt][12](?!\d))|\d+")
_MIN_MAJORITY, _MIN_MAJORITY_SHARE = 3, 0.75


class _Name(NamedTuple):
    """``body`` is the subject, with the entities that name a part of it."""

    dataset: tuple[str, ...]
    body: tuple[str, ...]
    session: str | None
    others: str
    suffix: str


def _parse_name(entry: Entry) -> _Name | None:
    *folders, name = PurePath(entry.shown).parts or ("",)
    if not (found := _BIDS_NAME.match(name)):
        return None
    subject = f"sub-{found['subject']}"
    dataset = folders[: folders.index(subject)] if subject in folders else folders
    body = subject, *_BODY_PART.findall(found["others"])
    return _Name(tuple(dataset), body, found["session"], found["others"], found["suffix"])


def pair_entries(entries: Sequence[Entry]) -> list[Entry | None]:
    """Return the anatomical scan of each entry's BIDS subject, if possible of the same session.

    A session's own scan gets the subject's best one, which links the sessions.
    """
    names = list(map(_parse_name, entries))
    scans: dict[object, list[tuple[_Name, Entry]]] = defaultdict(list)
    for name, entry in zip(names, entries, strict=True):
        if name and name.suffix in _ANATOMICAL and "part-phase" not in name.others:
            scans[name.dataset, name.body].append((name, entry))

    def rank(scan: tuple[_Name, Entry]) -> tuple[int, int]:
        return _ANATOMICAL.index(scan[0].suffix), len(scan[0].others)

    def choose(own: _Name, entry: Entry) -> Entry | None:
        raw = [own.dataset[:n] for n, folder in enumerate(own.dataset) if folder == "derivatives"]
        for dataset in (*raw, own.dataset):
            if found := scans.get((dataset, own.body)):
                nearest = min(found, key=lambda scan: (scan[0].session != own.session, rank(scan)))
                return (min(found, key=rank) if nearest[1] is entry else nearest)[1]
        return None

    return [name and choose(name, entry) for name, entry in zip(names, entries, strict=True)]


def _drop_numbering(path: str) -> str:
    name = PurePath(path).name.removesuffix(".gz")
    return _BIDS_NUMBERING.sub("", name) if name.startswith("sub-") else _NUMBER.sub(r"\1", name)


def point_out_oddities(results: Sequence[AuditResult]) -> None:
    """Warn of each image whose axes run otherwise than in most images of its kind."""
    kinds: dict[tuple[str | None, str, str], list[AuditResult]] = defaultdict(list)
    for result in results:
        if result.voxel_axes:
            kinds[result.format, result.series, _drop_numbering(result.input)].append(result)
    for group in kinds.values():
        usual, count = Counter(result.directions for result in group).most_common(1)[0]
        if count < max(_MIN_MAJORITY, _MIN_MAJORITY_SHARE * len(group)):
            continue
        example = next(result.name for result in group if result.directions == usual)
        for result in group:
            if result.directions != usual:
                message = (
                    f"Its axes point {result.directions}, but those of {count} of the "
                    f"{len(group)} images of its kind, such as {example}, point {usual}. It may "
                    "have been converted another way. Check it with --pairs or --reference, and "
                    "if it is right, make it like the others with da.vox.reorient."
                )
                result.warnings.append(Finding("orientation-differs", None, message))
