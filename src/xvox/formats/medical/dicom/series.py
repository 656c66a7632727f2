"""Group files into series, and split each series into the images that can each be one array."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import TypeVar

import numpy as np

from xvox.concurrency.cancellation import map_each
from xvox.formats.medical.dicom.acquisition import TIME_FIELD_COUNT
from xvox.formats.medical.dicom.header import Header, ignore_warnings, read_description, read_header
from xvox.formats.medical.dicom.planes import Plane, compute_axes
from xvox.formats.medical.dicom.stack import number_places
from xvox.formats.medical.dicom.volumes import are_staggered
from xvox.storage.location import Location
from xvox.storage.staging import LEFTOVER
from xvox.storage.urls import strip_secrets, to_local_path

T = TypeVar("T")

_MAX_FILES = 500_000
_GRID_TOLERANCE = 0.05  # pixels, at the far corner
_WORLD_UIDS = (attrgetter("study"), attrgetter("frame_of_reference"))
_PLANE_NAMES = ("sagittal", "coronal", "axial")
_CURRENT_INDEX: ContextVar["tuple[Path | str, SeriesIndex] | None"] = ContextVar(
    "index", default=None
)


@dataclass(frozen=True)
class Series:
    """The planes of one image. It cannot be opened if its series has ``damaged`` files."""

    header: Header
    planes: list[Plane]
    damaged: list[Header] = field(default_factory=list)
    copies: list[Location] = field(default_factory=list)  # duplicate files, which are skipped
    is_stray_slice: bool = False  # a single slice, off the grid of its series' main image
    has_mixed_uids: bool = False

    @property
    def files(self) -> list[Location]:
        with_planes = [plane.pixels.location for plane in self.planes]
        return list(
            dict.fromkeys([*with_planes, *(file.location for file in self.damaged), *self.copies])
        )

    def describe(self) -> str:
        text = read_description(self.header.location)
        parts = [self.header.modality, text and repr(text), "localiser" * self.header.is_localizer]
        if self.planes:
            first = self.planes[0]
            count = len(self.planes)
            if first.cosines and first.has_anatomy and not self.header.is_quadruped:
                parts.append(_PLANE_NAMES[np.abs(compute_axes(first.cosines)[0]).argmax()])
            parts.append(f"{count} slice{'s' * (count > 1)} of {first.shape[0]}x{first.shape[1]}")
        return ", ".join(filter(None, [*parts, "damaged" * bool(self.damaged)]))


@dataclass(frozen=True)
class SeriesIndex:
    """Images by their ``image=`` value, and damaged DICOM files whose series is unknown."""

    images: dict[str, Series]
    unreadable: list[Header]


def group_files(files: Iterable[Location]) -> SeriesIndex:
    """Read each header once, but no pixels, and skip files that are not DICOM images.

    Image names depend on the whole list, so pass `list_files` to get the names for that folder.
    """
    files = list(files)
    threads = files[0].request_threads if files else 1
    with ignore_warnings():
        return group_headers(map_each(_try_read_header, files, threads))


def _try_read_header(location: Location) -> Header:
    try:
        return read_header(location)
    except OSError as error:
        if not location.is_local:
            raise
        return Header(location, fault=f"it cannot be read: {error.strerror or error}")


def group_headers(headers: list[Header]) -> SeriesIndex:
    unreadable = [file for file in headers if file.fault and not file.series]
    usable = [file for file in headers if file.planes or (file.fault and file.series)]
    # Without a UID, files of one folder and number count as one series.
    series = group_by(
        usable, lambda file: file.series or (file.location.parent.address, file.number)
    )
    series.sort(key=lambda files: (files[0].number, files[0].series))
    images = [image for files in series for image in _split_series(files)]
    named = {}
    for alike in group_by(images, lambda image: image.header.number):
        for n, image in enumerate(alike, start=1):
            suffix = f".{n}" if len(alike) > 1 else ""
            named[f"{image.header.number}{suffix}"] = image
    return SeriesIndex(named, unreadable)


def list_files(folder: Location) -> list[Location]:
    found = _walk(folder.address) if folder.is_local else _walk_bucket(folder)
    names = list(itertools.islice(found, _MAX_FILES + 1))
    if len(names) > _MAX_FILES:
        raise ValueError(f"it holds over {_MAX_FILES} files. Open a folder inside it.")
    if not folder.is_local:
        return list(map(folder.child, sorted(names)))
    return [
        replace(folder, address=f"{folder.address}/{name}", shown=str(Path(folder.shown, name)))
        for name in sorted(names)
    ]


def _walk(top: str) -> Iterator[str]:
    """Yield relative paths. Include unlistable folders and broken links, so they are reported."""
    waiting = [""]
    seen = set()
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
            if _is_skipped(entry.name):
                continue
            if entry.is_dir():
                waiting.append(f"{inside}{entry.name}/")
            elif entry.is_file() or not Path(entry).exists():
                yield inside + entry.name


def _walk_bucket(folder: Location) -> Iterator[str]:
    folders, files = folder.list_once()
    yield from itertools.filterfalse(_is_skipped, files)
    for name in itertools.filterfalse(_is_skipped, folders):
        yield from (f"{name}/{path}" for path in _walk_bucket(folder.child(name)))


def _is_skipped(name: str) -> bool:
    """Return True for what is hidden, a Zarr store, or a temporary file of a save in progress."""
    is_hidden = name.startswith((".", "__MACOSX"))
    return is_hidden or name.endswith(".zarr") or bool(LEFTOVER.fullmatch(name))


def group_by(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _split_series(files: list[Header]) -> list[Series]:
    damaged = [file for file in files if file.fault]
    duplicates = group_by((file for file in files if not file.fault), _get_identity)
    copies = [file.location for same in duplicates for file in same[1:]]
    images = []
    worlds = _split_by_world([same[0] for same in duplicates])
    for group in itertools.chain.from_iterable(map(_split_by_segmentation, worlds)):
        image = Series(group[0], [], damaged, copies, has_mixed_uids=_has_mixed_uids(group))
        for stack in _split_by_grid([plane for file in group for plane in file.planes]):
            extents = [stack] if image.header.segmentation else _split_by_extent(stack)
            images += [replace(image, planes=planes) for planes in extents]
    images.sort(key=lambda image: (-len(image.planes), min(plane.moment for plane in image.planes)))
    has_strays = len(images) > 1 and len(images[0].planes) > 2 and len(images[1].planes) == 1
    if has_strays and not images[0].header.segmentation:
        images[1:] = [replace(image, is_stray_slice=True) for image in images[1:]]
    return images or [Series(damaged[0], [], damaged)]


def _get_identity(header: Header) -> Hashable:
    """Return a key that duplicates share. Some anonymisers give all files the same UID."""
    if not header.instance:
        return header.location.address
    first = header.planes[0]
    return header.instance, first.position, first.cosines, first.moment, first.contrast


def _split_by_world(files: list[Header]) -> list[list[Header]]:
    """Split by study and frame of reference, since positions compare only within those."""
    groups = group_by(files, lambda file: (file.is_localizer, file.is_quadruped))
    for uid in _WORLD_UIDS:
        groups = [part for group in groups for part in _split_by_uid(group, uid)]
    return groups


def _split_by_segmentation(files: list[Header]) -> Iterator[list[Header]]:
    """Keep the files of a segmentation together if they describe it alike and repeat no frame."""
    for alike in group_by(files, lambda file: file.segmentation):
        frames = [{(plane.position, plane.segment) for plane in file.planes} for file in alike]
        if alike[0].segmentation and len(set().union(*frames)) < sum(map(len, frames)):
            yield from ([file] for file in alike)
        else:
            yield alike


def _split_by_uid(files: list[Header], uid: Callable[[Header], str]) -> list[list[Header]]:
    """Split by a UID, unless every file has its own, as after some anonymisers."""
    count = _count_uids(uid, files)
    return [files] if count < 2 or 2 < count == len(files) else group_by(files, uid)


def _has_mixed_uids(files: list[Header]) -> bool:
    return any(_count_uids(uid, files) > 1 for uid in _WORLD_UIDS)


def _count_uids(uid: Callable[[Header], str], files: list[Header]) -> int:
    return len(set(map(uid, files)) - {""})


def _split_by_grid(planes: list[Plane]) -> Iterator[list[Plane]]:
    """Split by in-plane grid. Headers round their numbers, so far corners need only be close."""
    for alike in group_by(planes, _get_layout):
        stacks: list[list[Plane]] = []
        stack_edges = np.empty((0, 6))
        for same in group_by(alike, lambda plane: (plane.cosines, plane.spacing)):
            spacing = same[0].spacing or (1.0, 1.0)
            lengths = np.repeat(np.multiply(same[0].shape, spacing)[::-1], 3)
            edges = lengths * (same[0].cosines or 1.0)
            distances = np.abs(stack_edges - edges).max(axis=1)
            near = np.flatnonzero(distances <= _GRID_TOLERANCE * min(spacing))
            if near.size:
                stacks[near[0]] += same
            else:
                stacks.append(same)
                stack_edges = np.vstack([stack_edges, edges])
        yield from stacks


def _get_layout(plane: Plane) -> Hashable:
    inverted = plane.pixels.photometric == "MONOCHROME1"
    placing = plane.is_placed, bool(plane.spacing), plane.has_anatomy
    return plane.shape, plane.pixels.channels, inverted, placing


def _split_by_extent(planes: list[Plane]) -> list[list[Plane]]:
    """Separate volumes that cover different slices, such as an aborted last volume."""
    if not planes[0].is_placed:
        return [planes]
    numbered = list(zip(number_places(planes).tolist(), planes, strict=True))
    places = [[plane for _, plane in same] for same in group_by(numbered, itemgetter(0))]
    is_even = len(set(map(len, places))) == 1
    if is_even and not are_staggered(places):
        return [planes]
    for fields in (0, 1, 2, TIME_FIELD_COUNT):
        volumes = group_by(numbered, lambda pair: (pair[1].contrast, pair[1].moment[:fields]))  # noqa: B023
        if all(len(dict(volume)) == len(volume) for volume in volumes):
            extents = group_by(volumes, lambda volume: frozenset(dict(volume)))
            # Times that differ from slice to slice do not identify volumes.
            if 2 * len(volumes) <= len(planes) or (is_even and fields <= 2):
                return [[plane for volume in same for _, plane in volume] for same in extents]
    return [planes]


@contextmanager
def use_index(folder: str, index: SeriesIndex) -> Iterator[None]:
    """Use ``index`` for the folder, so that opening each series does not reread every header."""
    token = _CURRENT_INDEX.set((to_local_path(folder) or strip_secrets(folder), index))
    try:
        yield
    finally:
        _CURRENT_INDEX.reset(token)


def get_current_index(folder: Location) -> SeriesIndex | None:
    known = _CURRENT_INDEX.get()
    place = Path(folder.address) if folder.is_local else folder.shown
    return known[1] if known and known[0] == place else None


def locate_images(headers: list[Header]) -> Iterator[tuple[Location, str | None, SeriesIndex]]:
    """Yield each image's file or folder, its ``image=`` if needed, and an index of it alone."""
    folders = _assign_folders(headers)
    below: dict[str, list[Header]] = {folder: [] for folder in folders.values()}
    for header in sorted(headers, key=lambda header: header.location.address):
        for parent in below.keys() & map(str, Path(header.location.address).parents):
            below[parent].append(header)
    for folder, files in below.items():
        # An image's name depends on every file below the folder, even those of nested series.
        index = group_headers(files)
        for name, series in index.images.items():
            if own := [file for file in series.files if folders[file.address] == folder]:
                image = name if len(index.images) > 1 else None
                is_file = len(series.files) == 1 and len(series.planes) == len(series.header.planes)
                target = (own[0], None) if is_file else (_locate_ancestor(own[0], folder), image)
                yield *target, SeriesIndex({name: series}, index.unreadable)


def _assign_folders(headers: list[Header]) -> dict[str, str]:
    """Map each file to the folder that holds its whole series, or its own copy of the series."""
    by_series = defaultdict(list)
    for header in headers:
        # Paths on different drives of Windows, or in different buckets, have no common folder.
        path = Path(header.location.address)
        drive = path.drive if header.location.is_local else path.parts[0]
        by_series[header.series or _get_folder(header), drive].append(header)
    folders: dict[str, str] = {}
    for files in by_series.values():
        placed = {(file.instance, _get_folder(file)) for file in files if file.instance}
        has_copies = len(dict(placed)) < len(placed)
        shared = os.path.commonpath(list(map(_get_folder, files)))
        for file in files:
            folders[file.location.address] = _get_folder(file) if has_copies else shared
    return folders


def _get_folder(header: Header) -> str:
    return str(Path(header.location.address).parent)


def _locate_ancestor(file: Location, folder: str) -> Location:
    """Return a folder above ``file``, spelled as in the file's displayed path if possible."""
    if not file.is_local:
        above = file
        for _ in Path(file.address).relative_to(folder).parts:
            above = above.parent
        return above.child("")  # The final slash marks a folder, whatever its name.
    spellings = (path for path in Path(file.shown).parents if to_local_path(path) == Path(folder))
    return Location(folder, str(next(spellings, folder)), file.transport)
