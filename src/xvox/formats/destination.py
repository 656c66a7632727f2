"""Check what a save would replace, on a disk or in a bucket, and open the `Target` there."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xarray as xr

from xvox.formats.microscopy.ome_zarr.group import read_group
from xvox.formats.native.voxeldata.store import holds_one_array
from xvox.formats.registry import WRITERS, detect_by_content, detect_by_name
from xvox.multiscale.dask_array import find_origins
from xvox.storage import bucket
from xvox.storage.location import Location
from xvox.storage.remote_target import open_remote_target
from xvox.storage.staging import explain_disk_errors, find_leftovers, is_within
from xvox.storage.target import Target, open_target
from xvox.storage.urls import strip_secrets, to_local_path

COLLECTION_KEYS = frozenset(("plate", "well", "bioformats2raw.layout"))

_STORE_FILES = ("zarr.json", ".zgroup", ".zarray", "volume.json")


@dataclass(frozen=True)
class Destination:
    """Where a save goes. ``name`` is for messages, and ``sources`` are the addresses being read."""

    location: Location
    name: str
    overwrite: bool
    sources: tuple[str, ...] = ()
    is_file: bool = False
    is_collection: bool = False

    @classmethod
    def parse(
        cls, target: str | os.PathLike[str], options: Mapping[str, Any] | None, overwrite: bool
    ) -> "Destination":
        text = os.fspath(target)
        is_local = to_local_path(text) is not None
        location = Location.parse(text) if is_local else bucket.locate_writable(text, options)
        return cls(location, strip_secrets(text) if "://" in text else text, overwrite)

    def check(self) -> bool:
        """Raise unless the save may go ahead. Return True if it replaces something."""
        return self._check_path() if self.location.is_local else self._check_url()

    def check_companion(self, file: Path) -> None:
        self._check_overwrite(file.resolve(), str(file))

    @contextlib.contextmanager
    def open(self, exists: bool) -> Iterator[Target]:
        """``exists`` is what `check` returned."""
        with explain_disk_errors(self.name):
            if self.location.is_local:
                opened = open_target(Path(self.location.address).resolve(), self.overwrite)
            else:
                is_in_place = not (exists or self.is_file)
                opened = open_remote_target(self.location, self.overwrite, is_in_place)
            with opened as target:
                yield target

    def _check_path(self) -> bool:
        path = Path(self.location.address).resolve()
        if self.is_file and path.is_dir():
            raise FileExistsError(f"{self.name} is a folder, so it is not replaced. Name a file.")
        self._check_overwrite(path, self.name)
        if self.is_file and path.is_file():
            self._require_known_file(Location.parse(path))
        elif path.exists() and (not path.is_dir() or any(path.iterdir())):
            self._require_known_store(Location.parse(path), path.is_dir())
        return path.exists()

    def _check_url(self) -> bool:
        goal = self.location
        is_object = bucket.is_file(goal)
        folders, files = ([], []) if is_object else goal.list_once()
        is_unfinished = bucket.UNFINISHED in files and set(files).isdisjoint(bucket.ROOT_FILES)
        # Some servers go on listing a folder whose files are deleted.
        is_store = bool(files or (folders and bucket.list_keys(goal)))
        if self.is_file and is_store:
            raise FileExistsError(f"{self.name} is a folder, so it is not replaced. Name a file.")
        if not (is_object or is_store):
            self._require_no_object_above()
            return False
        if not is_unfinished:
            self._require_overwrite(self.name)
        own = _strip_scheme(goal.shown)
        for source in map(_strip_scheme, self.sources):
            is_in_store = own.startswith(source) and source.lower().endswith(".zarr/")
            if source.startswith(own) or is_in_store:
                raise _make_overlap_error(self.name)
        if is_unfinished:
            return False
        if self.is_file:
            self._require_known_file(goal)
        else:
            self._require_known_store(goal, is_store)
        return True

    def _require_no_object_above(self) -> None:
        """Some servers would turn that object into a folder, and so delete it."""
        above = self.location.parent
        while "/" in above.address.strip("/"):
            # A user may have rights only below some folder.
            with contextlib.suppress(PermissionError):
                if bucket.is_file(above):
                    raise FileExistsError(f"{above} is a file, so nothing can be saved below it.")
            above = above.parent

    def _require_overwrite(self, name: str) -> None:
        if not self.overwrite:
            raise FileExistsError(
                f"{name} exists. Pass overwrite=True (--overwrite) to replace it."
            )

    def _check_overwrite(self, path: Path, name: str) -> None:
        """Refuse to replace a path without ``overwrite``, or one that a saved array reads from."""
        if path.exists():
            self._require_overwrite(name)
        sources = list(filter(Path.is_absolute, map(Path, self.sources)))
        replaced = {path: name} if path.exists() else {}
        if self.overwrite and sources:
            leftovers = find_leftovers(path.parent, [path.name], "old")
            replaced |= {old: str(old) for old, _ in leftovers}
        for old, shown in replaced.items():
            if any(_overlaps_source(old, source) for source in sources):
                raise _make_overlap_error(shown)

    def _require_known_file(self, file: Location) -> None:
        """Refuse to replace anything but what a save could have written."""
        writer = WRITERS.get(detect_by_content(file) or detect_by_name(self.location) or "")
        if file.transport.size(file.address) and not (
            writer and (writer.is_file or writer.zip_versions)
        ):
            raise FileExistsError(
                f"{self.name} is not a NIfTI, a NRRD, a TIFF or a zipped store, so it is not "
                "replaced. Save under another name."
            )

    def _require_known_store(self, folder: Location, is_folder: bool) -> None:
        is_known: Callable[[Location], bool] = _is_one_image
        kind = "a Zarr store of one image, or bricks"
        if self.is_collection:
            is_known, kind = _is_collection, "a plate or collection"
        with contextlib.suppress(ValueError):
            if is_folder and is_known(folder):
                return
        raise FileExistsError(f"{self.name} is not {kind}, so it is not replaced. Remove it first.")


def find_sources(arrays: Iterable[xr.DataArray]) -> tuple[str, ...]:
    """Return the files, folders and URLs that the arrays are read from."""
    origins = {origin for array in arrays for origin in find_origins(array.data)}
    found = {address for origin in origins for address in origin.addresses}
    return tuple(
        path[: -len(name) - 1] if (name := Path(path).name) in _STORE_FILES else path
        for path in found
    )


def _strip_scheme(url: str) -> str:
    return url.rpartition("://")[2].strip("/") + "/"


def _make_overlap_error(name: str) -> ValueError:
    return ValueError(f"This array is read from {name}. Save it under another name.")


def _overlaps_source(path: Path, source: Path) -> bool:
    """Return True if ``source`` is at or under ``path``, or is a store that contains ``path``."""
    if is_within(source, path):
        return True
    stores = [format for format in WRITERS if not WRITERS[format].is_file]
    return is_within(path, source) and detect_by_content(Location.parse(source)) in stores


def _is_one_image(folder: Location) -> bool:
    """Return True for bricks, a voxeldata store or one OME-Zarr image; False for a plate."""
    # Require "levels", since a volume.nii's sidecar is also volume.json.
    index = folder.child("volume.json").read_json()
    if (isinstance(index, dict) and "levels" in index) or holds_one_array(folder):
        return True
    group = read_group(folder)
    return group is not None and "multiscales" in group.ome


def _is_collection(folder: Location) -> bool:
    group = read_group(folder)
    return group is not None and not COLLECTION_KEYS.isdisjoint(group.ome)
