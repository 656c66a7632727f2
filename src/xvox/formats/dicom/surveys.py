"""The series of a whole tree, each under the folder from which `xvox.open` opens it."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from xvox.formats.dicom.header import Header
from xvox.formats.dicom.series import SeriesIndex, group_headers
from xvox.storage.location import Location, local_path

_KNOWN: ContextVar[tuple[Path, SeriesIndex] | None] = ContextVar("survey", default=None)


@contextmanager
def surveyed(folder: str, survey: SeriesIndex) -> Iterator[None]:
    """Take ``survey`` for the folder's. Else each of its series would read every header again."""
    token = _KNOWN.set((Path(Location.of(folder).address), survey))
    try:
        yield
    finally:
        _KNOWN.reset(token)


def known_survey(folder: Location) -> SeriesIndex | None:
    known = _KNOWN.get()
    return known[1] if known and known[0] == Path(folder.address) else None


def series_in(headers: list[Header]) -> Iterator[tuple[Location, str | None, SeriesIndex]]:
    """Each image's only file or its folder, its ``image=`` if needed, and a survey of it alone."""
    homes = _homes(headers)
    below: dict[str, list[Header]] = {home: [] for home in homes.values()}
    for header in sorted(headers, key=lambda one: one.location.address):
        for folder in below.keys() & map(str, Path(header.location.address).parents):
            below[folder].append(header)
    for home, files in below.items():
        # A name depends on all that lies below the folder, including what has a folder of its own.
        survey = group_headers(files)
        for name, series in survey.images.items():
            if own := [file for file in series.files if homes[file.address] == home]:
                image = name if len(survey.images) > 1 else None
                is_file = len(series.files) == 1 and len(series.planes) == len(series.header.planes)
                place = (own[0], None) if is_file else (_above(own[0], home), image)
                yield *place, SeriesIndex({name: series}, survey.unreadable)


def _homes(headers: list[Header]) -> dict[str, str]:
    """A series may be spread over folders. If they repeat its files, each holds a copy."""
    by_series = defaultdict(list)
    for header in headers:
        # Two drives of Windows have no folder in common.
        drive = Path(header.location.address).drive
        by_series[header.series or _folder_of(header), drive].append(header)
    homes: dict[str, str] = {}
    for files in by_series.values():
        placed = {(one.instance, _folder_of(one)) for one in files if one.instance}
        has_copies = len(dict(placed)) < len(placed)
        shared = os.path.commonpath(list(map(_folder_of, files)))
        homes |= {one.location.address: _folder_of(one) if has_copies else shared for one in files}
    return homes


def _folder_of(header: Header) -> str:
    return str(Path(header.location.address).parent)


def _above(file: Location, folder: str) -> Location:
    """Spelled as the file is, if that reaches so far."""
    shown = next(
        (one for one in Path(file.shown).parents if local_path(one) == Path(folder)), folder
    )
    return Location(folder, str(shown), file.transport)
