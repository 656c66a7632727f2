"""Sort files into images: series, and within those the stacks that can be one array.
The series of a whole tree, each under the folder from which `xvox.open` opens it.
"""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

import numpy as np

from xvox.formats.medical.dicom.acquisition import TIME_FIELD_COUNT
from xvox.formats.medical.dicom.header import Header, ignore_warnings, read_description, read_header
from xvox.formats.medical.dicom.planes import Plane, compute_axes
from xvox.formats.medical.dicom.stack import number_places
from xvox.formats.medical.dicom.volumes import are_staggered
from xvox.storage.location import Location, local_path
from xvox.storage.staging import LEFTOVER

T = TypeVar("T")

_MAX_FILES = 500_000

_GRID_TOLERANCE = 0.05  # pixels, at the far corner
_WORLD_UIDS = (attrgetter("study"), attrgetter("frame_of_reference"))
_PLANE_NAMES = ("sagittal", "coronal", "axial")


@dataclass(frozen=True)
class Series:
    """One image. ``damaged`` are files of its series that cannot be read, and keep it shut."""

    header: Header
    planes: list[Plane]
    damaged: list[Header] = field(default_factory=list)
    copies: list[Location] = field(default_factory=list)
    is_lone_plane: bool = False
    has_several_worlds: bool = False

    @property
    def files(self) -> list[Location]:
        found = [plane.pixels.location for plane in self.planes]
        return list(dict.fromkeys([*found, *(one.location for one in self.damaged), *self.copies]))

    def describe(self) -> str:
        text = read_description(self.header.location)
        parts = [self.header.modality, text and repr(text), "localiser" * self.header.is_localizer]
        if self.planes:
            first, count = self.planes[0], len(self.planes)
            if first.cosines and first.has_anatomy and not self.header.is_quadruped:
                parts.append(_PLANE_NAMES[np.abs(compute_axes(first.cosines)[0]).argmax()])
            parts.append(f"{count} slice{'s' * (count > 1)} of {first.shape[0]}x{first.shape[1]}")
        return ", ".join(filter(None, [*parts, "damaged" * bool(self.damaged)]))


@dataclass(frozen=True)
class SeriesIndex:
    """``images`` by their ``image=``; ``unreadable`` are DICOM files of no known series."""

    images: dict[str, Series]
    unreadable: list[Header]


def group_files(files: Iterable[Location]) -> SeriesIndex:
    """Read each header once, and no pixels. What is no DICOM image is passed over.

    Names depend on the whole list: those for `list_files` a folder open from that folder.
    """
    with ignore_warnings():
        return group_headers(list(map(_try_read_header, files)))


def _try_read_header(location: Location) -> Header:
    try:
        return read_header(location)
    except OSError as error:
        if not location.is_local:
            raise
        return Header(location, fault=f"it cannot be read: {error.strerror or error}")


def group_headers(headers: list[Header]) -> SeriesIndex:
    unreadable = [one for one in headers if one.fault and not one.series]
    usable = [one for one in headers if one.planes or (one.fault and one.series)]
    # Without a UID, files of one folder and number are taken for a series.
    series = group_by(usable, lambda one: one.series or (one.location.parent.address, one.number))
    series.sort(key=lambda files: (files[0].number, files[0].series))
    images = [image for files in series for image in _split_series(files)]
    named = {}
    for alike in group_by(images, lambda image: image.header.number):
        for n, image in enumerate(alike, start=1):
            named[f"{image.header.number}{f'.{n}' * (len(alike) > 1)}"] = image
    return SeriesIndex(named, unreadable)


def list_files(folder: Location) -> list[Location]:
    names = list(itertools.islice(_walk(folder.address), _MAX_FILES + 1))
    if len(names) > _MAX_FILES:
        raise ValueError(f"it holds over {_MAX_FILES} files. Open a folder inside it.")
    return [
        replace(folder, address=f"{folder.address}/{name}", shown=str(Path(folder.shown, name)))
        for name in sorted(names)
    ]


def _walk(top: str) -> Iterator[str]:
    """A folder that cannot be listed, and a broken link, are given too, so as to be reported."""
    waiting, seen = [""], set()
    while waiting:
        here = Path(top, inside := waiting.pop())
        if (real := here.resolve()) in seen:
            continue
        seen.add(real)
        try:
            entries = sorted(os.scandir(here), key=lambda entry: entry.name, reverse=True)
        except OSError:
            yield inside
            continue
        for entry in entries:
            if entry.name.startswith((".", "__MACOSX")) or entry.name.endswith(".zarr"):
                continue
            if LEFTOVER.fullmatch(entry.name):
                continue  # The files of a running save come and go.
            if entry.is_dir():
                waiting.append(f"{inside}{entry.name}/")
            elif entry.is_file() or not Path(entry).exists():
                yield inside + entry.name


def group_by(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _split_series(files: list[Header]) -> list[Series]:
    damaged = [one for one in files if one.fault]
    twins = group_by((one for one in files if not one.fault), _get_identity)
    copies = [one.location for same in twins for one in same[1:]]
    images = []
    worlds = _split_by_world([same[0] for same in twins])
    for alike in (group for world in worlds for group in _split_by_segmentation(world)):
        image = Series(alike[0], [], damaged, copies, has_several_worlds=_has_mixed_uids(alike))
        for stack in _split_by_grid([plane for one in alike for plane in one.planes]):
            extents = [stack] if image.header.segmentation else _split_by_extent(stack)
            images += [replace(image, planes=planes) for planes in extents]
    images.sort(key=lambda image: (-len(image.planes), min(one.moment for one in image.planes)))
    has_strays = len(images) > 1 and len(images[0].planes) > 2 and len(images[1].planes) == 1
    if has_strays and not images[0].header.segmentation:
        images[1:] = [replace(image, is_lone_plane=True) for image in images[1:]]
    return images or [Series(damaged[0], [], damaged)]


def _get_identity(header: Header) -> Hashable:
    """More than the UID, since some anonymisers give all files the same."""
    if not header.instance:
        return header.location.address
    first = header.planes[0]
    return header.instance, first.position, first.cosines, first.moment, first.contrast


def _split_by_world(files: list[Header]) -> list[list[Header]]:
    """Positions compare only within a study's frame of reference."""
    groups = group_by(files, lambda one: (one.is_localizer, one.is_quadruped))
    for uid in _WORLD_UIDS:
        groups = [part for group in groups for part in _split_by_uid(group, uid)]
    return groups


def _split_by_segmentation(files: list[Header]) -> Iterator[list[Header]]:
    """Files are parts of one segmentation if they describe it alike, and repeat no frame."""
    for alike in group_by(files, lambda file: file.segmentation):
        frames = [{(plane.position, plane.segment) for plane in file.planes} for file in alike]
        if alike[0].segmentation and len(set().union(*frames)) < sum(map(len, frames)):
            yield from ([file] for file in alike)
        else:
            yield alike


def _split_by_uid(files: list[Header], uid: Callable[[Header], str]) -> list[list[Header]]:
    """Some anonymisers give each file a UID of its own, which tells nothing."""
    count = _count_uids(uid, files)
    return [files] if count < 2 or 2 < count == len(files) else group_by(files, uid)


def _has_mixed_uids(files: list[Header]) -> bool:
    return any(_count_uids(uid, files) > 1 for uid in _WORLD_UIDS)


def _count_uids(uid: Callable[[Header], str], files: list[Header]) -> int:
    return len(set(map(uid, files)) - {""})


def _split_by_grid(planes: list[Plane]) -> Iterator[list[Plane]]:
    """Headers round their numbers, so planes go together if their far corners nearly agree."""
    for alike in group_by(planes, _get_layout):
        stacks: list[list[Plane]] = []
        known = np.empty((0, 6))
        for same in group_by(alike, lambda plane: (plane.cosines, plane.spacing)):
            spacing = same[0].spacing or (1.0, 1.0)
            lengths = np.repeat(np.multiply(same[0].shape, spacing)[::-1], 3)
            edges = lengths * (same[0].cosines or 1.0)
            near = np.flatnonzero(
                np.abs(known - edges).max(axis=1) <= _GRID_TOLERANCE * min(spacing)
            )
            if near.size:
                stacks[near[0]] += same
            else:
                stacks.append(same)
                known = np.vstack([known, edges])
        yield from stacks


def _get_layout(plane: Plane) -> Hashable:
    inverted = plane.pixels.photometric == "MONOCHROME1"
    placing = plane.is_placed, bool(plane.spacing), plane.has_anatomy
    return plane.shape, plane.pixels.channels, inverted, placing


def _split_by_extent(planes: list[Plane]) -> list[list[Plane]]:
    """Volumes that cover different slices, such as an aborted last one, are different images."""
    if not planes[0].is_placed:
        return [planes]
    numbered = list(zip(number_places(planes).tolist(), planes, strict=True))
    places = [[plane for _, plane in same] for same in group_by(numbered, lambda one: one[0])]
    is_even = len(set(map(len, places))) == 1
    if is_even and not are_staggered(places):
        return [planes]
    for fields in (0, 1, 2, TIME_FIELD_COUNT):
        volumes = group_by(numbered, lambda one: (one[1].contrast, one[1].moment[:fields]))  # noqa: B023
        if all(len(dict(volume)) == len(volume) for volume in volumes):
            alike = group_by(volumes, lambda volume: frozenset(dict(volume)))
            # Times that differ from slice to slice tell no volumes apart.
            if 2 * len(volumes) <= len(planes) or (is_even and fields <= 2):
                return [[plane for volume in same for _, plane in volume] for same in alike]
    return [planes]


_CURRENT_INDEX: ContextVar[tuple[Path, SeriesIndex] | None] = ContextVar("survey", default=None)


@contextmanager
def surveyed(folder: str, survey: SeriesIndex) -> Iterator[None]:
    """Take ``survey`` for the folder's. Else each of its series would read every header again."""
    token = _CURRENT_INDEX.set((Path(Location.of(folder).address), survey))
    try:
        yield
    finally:
        _CURRENT_INDEX.reset(token)


def get_current_index(folder: Location) -> SeriesIndex | None:
    known = _CURRENT_INDEX.get()
    return known[1] if known and known[0] == Path(folder.address) else None


def series_in(headers: list[Header]) -> Iterator[tuple[Location, str | None, SeriesIndex]]:
    """Each image's only file or its folder, its ``image=`` if needed, and a survey of it alone."""
    homes = _assign_folders(headers)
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
                place = (own[0], None) if is_file else (_locate_ancestor(own[0], home), image)
                yield *place, SeriesIndex({name: series}, survey.unreadable)


def _assign_folders(headers: list[Header]) -> dict[str, str]:
    """A series may be spread over folders. If they repeat its files, each holds a copy."""
    by_series = defaultdict(list)
    for header in headers:
        # Two drives of Windows have no folder in common.
        drive = Path(header.location.address).drive
        by_series[header.series or _get_folder(header), drive].append(header)
    homes: dict[str, str] = {}
    for files in by_series.values():
        placed = {(one.instance, _get_folder(one)) for one in files if one.instance}
        has_copies = len(dict(placed)) < len(placed)
        shared = os.path.commonpath(list(map(_get_folder, files)))
        homes |= {one.location.address: _get_folder(one) if has_copies else shared for one in files}
    return homes


def _get_folder(header: Header) -> str:
    return str(Path(header.location.address).parent)


def _locate_ancestor(file: Location, folder: str) -> Location:
    """Spelled as the file is, if that reaches so far."""
    shown = next(
        (one for one in Path(file.shown).parents if local_path(one) == Path(folder)), folder
    )
    return Location(folder, str(shown), file.transport)
