"""Find the images in folders or a bucket, whatever their formats, for ``xvox validate``."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xvox.formats.base import ImageSelectionError
from xvox.formats.opening import call_with_format
from xvox.formats.registry import FORMATS, detect_by_content, detect_by_name
from xvox.storage.bucket import UNFINISHED
from xvox.storage.location import Location
from xvox.storage.staging import LEFTOVER
from xvox.storage.urls import strip_secrets, to_local_path

if TYPE_CHECKING:
    from xvox.formats.medical.dicom.header import Header
    from xvox.formats.medical.dicom.series import SeriesIndex

_HIDDEN = (".", "__MACOSX")
_ZIPPED_STORES = (".ozx", ".zarr.zip")
_PAIR = re.compile(r"(.*)\.(hdr|img)(\.gz)?", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class Entry:
    """A file or folder that may be an image. ``fault`` says why it cannot be read.

    ``is_loose`` marks a file that no format has claimed by its folder. It may be an image, one
    slice of a DICOM series, or anything else. ``series_index`` saves scanning a series again.
    """

    source: str
    format: str | None = None
    image: str | None = None
    fault: str | None = None
    is_loose: bool = False
    series_index: "SeriesIndex | None" = None

    @property
    def shown(self) -> str:
        return self.source if to_local_path(self.source) else strip_secrets(self.source)


def find_entries(source: str, seen: set[str]) -> Iterator[Entry]:
    """Walk folders and follow links, reading names only. ``seen`` collects the visited folders."""
    if to_local_path(source) is None or not os.path.isdir(Location.parse(source).address):  # noqa: PTH112
        yield Entry(source)
        return
    waiting = [Location.parse(source)]
    while waiting:
        folder = waiting.pop()
        if (real := folder.resolved) in seen:
            continue
        seen.add(real)
        try:
            if _is_store(folder):
                yield Entry(folder.shown)
                continue
            folders, files = _list_visible(folder)
        except OSError as error:
            yield Entry(folder.shown, fault=_describe_read_error(error))
            continue
        yield from _list_entries(folder, files)
        waiting += [Location.parse(_join(folder, name)) for name in reversed(folders)]


def search_bucket(url: str, storage_options: Mapping[str, Any]) -> Iterator[Entry]:
    """Yield the URL itself unless it is a folder. A store's own files are never listed."""
    try:
        top = Location.parse(url, storage_options)
    except (ImportError, OSError, TypeError, ValueError):
        top = None  # The error recurs when the entry is checked, and is reported then.
    # Entries are opened by their shown names, which lack a URL's password and a chain's order.
    if top is None or top.shown != url or "::" in url or not top.is_folder:
        yield Entry(url)
        return
    waiting = [top]
    while waiting:
        folder = waiting.pop()
        try:
            if _is_store(folder) or folder.has(UNFINISHED):
                yield Entry(folder.shown.rstrip("/"))
                continue
            folders, files = _list_visible(folder)
        except OSError as error:
            yield Entry(folder.shown, fault=f"It cannot be listed: {error}")
            continue
        for entry in _list_entries(folder, files):
            # The final slash marks a folder, whatever its name.
            name = "" if entry.source == folder.shown else Path(entry.source).name
            yield replace(entry, source=folder.child(name).shown)
        waiting += map(folder.child, reversed(folders))


def _describe_read_error(error: OSError) -> str:
    cause = error.strerror or getattr(error.__cause__, "strerror", None) or error
    return f"It cannot be read: {cause}. Check its permissions or, for a link, its target."


def _is_store(folder: Location) -> bool:
    is_named = folder.name.lower().endswith(".zarr")
    return is_named or any(
        FORMATS[name].sniffer.folder(folder) for name in ("ome-zarr", "voxeldata")
    )


def _list_visible(folder: Location) -> list[list[str]]:
    """Return the folders and the files, without hidden ones and the leftovers of saves."""
    return [
        [name for name in names if not (name.startswith(_HIDDEN) or LEFTOVER.fullmatch(name))]
        for names in folder.list_folder()
    ]


def _join(folder: Location, name: str) -> str:
    """Join paths in the user's spelling, unless the result would look like a URL or like ``~``."""
    path = str(Path(folder.shown, name))
    is_misread = "://" in folder.shown or (path.startswith("~") and path[0] != folder.shown[:1])
    return str(Path(folder.address, name)) if is_misread else path


def _list_entries(folder: Location, files: list[str]) -> Iterator[Entry]:
    taken: set[str] = set()
    for format in sorted(FORMATS):
        if members := FORMATS[format].sniffer.members(folder, files):
            taken.update(members)
            is_lone = format == "fdf" and len(members) == 1
            yield Entry(_join(folder, members[0]) if is_lone else folder.shown, format)
    # Numbered TIFF files may be the planes of one image, which only their headers can tell.
    tiffs = [name for name in files if name.lower().endswith(FORMATS["tiff"].endings)]
    if len(tiffs) > 1 and not taken:
        taken.update(tiffs)
        yield Entry(folder.shown, "tiff")
    pairs = [found for name in files if (found := _PAIR.fullmatch(name))]
    has_header = {pair[1] for pair in pairs if pair[2].lower() == "hdr"}
    taken.update(pair[0] for pair in pairs if pair[2].lower() == "img" and pair[1] in has_header)
    yield from (Entry(_join(folder, name), is_loose=True) for name in files if name not in taken)


def identify_entry(entry: Entry, storage_options: Mapping[str, Any]) -> "list[Entry] | Header":
    """Return the entry's images, if any. For a DICOM file, return its header for grouping."""
    # An error that is suppressed here recurs when the entry is checked, and is reported then.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        location = Location.parse(entry.source, storage_options)
        try:
            if entry.is_loose and (format := _detect_loose_format(location)) in (None, "dicom"):
                return [] if format is None else _read_dicom_header(location)
        except OSError as error:
            return [replace(entry, fault=_describe_read_error(error))]
        if entry.format == "tiff" and entry.image is None and location.is_folder:
            return _identify_tiff_files(entry, location, storage_options)
        if entry.fault is None and len(names := _list_images(location, entry.format)) > 1:
            return [replace(entry, image=name) for name in names]
    return [entry]


def _identify_tiff_files(
    entry: Entry, folder: Location, storage_options: Mapping[str, Any]
) -> list[Entry]:
    """Return the folder's images if its TIFF files belong together, and else each file's."""
    reader = FORMATS["tiff"].load_reader()
    with contextlib.suppress(ImageSelectionError):
        names = list(reader.list_images(folder))
        return [replace(entry, image=name) for name in names] if len(names) > 1 else [entry]
    found = []
    for name in _list_visible(folder)[1]:
        if name.lower().endswith(FORMATS["tiff"].endings):
            source = _join(folder, name) if folder.is_local else folder.child(name).shown
            own = identify_entry(Entry(source, is_loose=True), storage_options)
            found += own if isinstance(own, list) else []
    return found


def _detect_loose_format(file: Location) -> str | None:
    named, found = detect_by_name(file), detect_by_content(file)
    if found == "dicom" or named == "dicom":
        return found or named
    if (named and FORMATS[named].trusts_ending) or file.name.lower().endswith(_ZIPPED_STORES):
        return named
    if file.name.lower().endswith(".companion.ome"):
        return named
    # Many files are zips, most netCDF is not MINC, and most HDF5 is not an image.
    if (
        found == "hdf5"
        or (found == "ome-zarr" and not _zips_a_store(file))
        or file.name.lower().endswith(".nc")
    ):
        return None
    return found


def _zips_a_store(file: Location) -> bool:
    try:
        file.inside_zip(("zarr.json", ".zattrs"))
    except (OSError, ValueError):
        return False
    return True


def _read_dicom_header(file: Location) -> "list[Entry] | Header":
    from xvox.formats.medical.dicom.header import read_header

    header = read_header(file)
    return header if header.planes or header.fault else []


def _list_images(location: Location, format: str | None) -> list[str]:
    def list_images(format: str) -> list[str]:
        return list(FORMATS[format].load_reader().list_images(location))

    return call_with_format(location, format, list_images)


def group_dicom_files(headers: "list[Header]") -> Iterator[Entry]:
    from xvox.formats.medical.dicom.series import locate_images

    for header in headers:
        if header.fault and not header.series:
            fault = f"It is unusable: {header.fault}. Copy or export it again."
            yield Entry(header.location.shown, "dicom", fault=fault)
    for place, image, series_index in locate_images(headers):
        yield Entry(place.shown, "dicom", image, series_index=series_index)
