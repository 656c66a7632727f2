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
# The scans that can be a subject's reference, the best first.
_ANATOMICAL = ("T1w", "T2w", "FLAIR", "PDw", "UNIT1", "T2starw", "inplaneT1", "inplaneT2")
# Entities that number the images of one kind, or their subjects.
_BIDS_NUMBERING = re.compile(r"(^|_)(sub|ses|run|echo|chunk|sample)-[a-zA-Z0-9+]+")
# T1 and T2 name a kind, so the group keeps them.
_NUMBER = re.compile(r"((?<![A-Za-z])[Tt][12](?!\d))|\d+")
_MIN_MAJORITY, _MIN_MAJORITY_SHARE = 3, 0.75


class _Name(NamedTuple):
    """``subject`` includes the dataset's folder, since each dataset has its own sub-01."""

    subject: tuple[str, ...]
    session: str | None
    others: str
    suffix: str


def _parse_name(entry: Entry) -> _Name | None:
    *folders, name = PurePath(entry.shown).parts or ("",)
    if not (found := _BIDS_NAME.match(name)):
        return None
    folder = f"sub-{found['subject']}"
    root = folders[: folders.index(folder)] if folder in folders else folders
    root = root[: root.index("derivatives")] if "derivatives" in root else root
    return _Name((*root, folder), found["session"], found["others"], found["suffix"])


def pair_entries(entries: Sequence[Entry]) -> list[Entry | None]:
    """Return the anatomical scan of each entry's BIDS subject, if possible of the same session."""
    names = list(map(_parse_name, entries))
    scans: dict[tuple[str, ...], list[tuple[_Name, Entry]]] = defaultdict(list)
    for name, entry in zip(names, entries, strict=True):
        if name and name.suffix in _ANATOMICAL and "part-phase" not in name.others:
            scans[name.subject].append((name, entry))

    def choose(own: _Name) -> Entry | None:
        def rank(scan: tuple[_Name, Entry]) -> tuple[object, ...]:
            name, entry = scan
            is_derived = "derivatives" in PurePath(entry.shown).parts
            kind = _ANATOMICAL.index(name.suffix)
            return is_derived, name.session != own.session, kind, len(name.others)

        return min(scans[own.subject], key=rank)[1] if scans[own.subject] else None

    return [choose(name) if name else None for name in names]


def _drop_numbering(path: str) -> str:
    name = PurePath(path).name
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
