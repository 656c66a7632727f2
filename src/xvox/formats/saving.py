"""Check what is to be saved and what it would replace, and then call the format's writer."""

import contextlib
import os
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path

import xarray as xr

from xvox.errors import warn
from xvox.formats.microscopy.ome_zarr.group import read_group
from xvox.formats.microscopy.ome_zarr.label_images import (
    follow_labels,
    list_labels,
    prepare_labels,
    require_portable_name,
)
from xvox.formats.microscopy.ome_zarr.provenance import trace_array
from xvox.formats.native.voxeldata.store import holds_one_array
from xvox.formats.registry import WRITERS, detect_by_content, detect_by_name
from xvox.formats.writing import SaveOptions
from xvox.model.meaning import drop_marks, is_labels, mark_labels, normalize_marks, require_whole
from xvox.model.poses import drop_single_pose
from xvox.model.validate import ensure_voxeldata
from xvox.multiscale.dask_array import find_origins
from xvox.storage.location import ZIP_ENDINGS, Location
from xvox.storage.staging import explain_disk_errors, find_leftovers, is_within
from xvox.storage.target import open_target
from xvox.storage.urls import strip_secrets, to_local_path

_STORE_FILES = ("zarr.json", ".zgroup", ".zarray", "volume.json")
# `open` treats these endings as headers, data files or sidecars, so refuse them.
_PART_ENDINGS = (".hdr", ".img", ".nhdr", ".json")


def save(
    array: xr.DataArray,
    target: str | os.PathLike[str],
    format: str | None,
    overwrite: bool,
    *,
    version: str | None = None,
    labels: Mapping[str, xr.DataArray | None] | None = None,
    downsample: str = "auto",
    qform: str | None = None,
    sform: str | None = None,
    progress: bool = False,
) -> None:
    name = strip_secrets(os.fspath(target)) if "://" in str(target) else os.fspath(target)
    if (given := to_local_path(target)) is None:
        raise ValueError(f"Cannot save to the URL {name}. Save to a folder, and upload that.")
    format = choose_format(target, format)
    writer, version = WRITERS[format], str(version) if version else None
    is_zipped = given.name.lower().endswith(ZIP_ENDINGS)
    _check_options(format, name, {"labels": labels, "qform": qform, "sform": sform})
    _check_ending(format, given, name)
    _check_version(format, name, version, is_zipped)
    prepared = _apply_downsample_option(_check_array(array, name, writer.holds_poses), downsample)
    trace = trace_array(array)
    added = {
        key: prepare_labels(_check_array(label, name), key)
        for key, label in dict(labels or {}).items()
        if label is not None
    }
    path = given.resolve()
    if writer.is_file and path.is_dir():
        raise FileExistsError(f"{name} is a folder, so it is not replaced. Name a file.")
    sources = _find_sources([prepared, *added.values()])
    _check_overwrite(sources, overwrite, path, name)
    _require_replaceable(path, name, is_zipped or writer.is_file)
    stored = list_labels(prepared, trace.store) if trace and labels != {} else []
    inherited = [key for key in stored if key not in dict(labels or {})]
    if "labels" in writer.options:
        _require_distinct_labels([*inherited, *added])
        added = (follow_labels(prepared, trace, inherited) if trace else {}) | added
    elif inherited:
        warn(f"Only OME-Zarr holds label images, so {inherited} are left out.")

    def check_overwrite(file: Path) -> None:
        _check_overwrite(sources, overwrite, file.resolve(), str(file))

    options = SaveOptions(
        given, version, added, downsample, qform, sform, progress, trace, check_overwrite
    )
    with explain_disk_errors(name), open_target(path, overwrite) as staged:
        writer.write(prepared, staged, options)


def choose_format(target: str | os.PathLike[str], format: str | None) -> str:
    """Return ``format`` if it is given, or else the format that the target's ending stands for."""
    if format and format not in WRITERS:
        raise ValueError(f"xvox saves the formats {list(WRITERS)}, not {format!r}.")
    format = format or _detect_by_ending(Path(target))
    if format is None:
        endings = ", ".join(ending for writer in WRITERS.values() for ending in writer.endings)
        raise ValueError(
            f"Cannot tell how to save {strip_secrets(str(target))}. End the name with one of "
            f"{endings.replace('.zarr', '.ome.zarr')}, or pass a format, one of {tuple(WRITERS)}."
        )
    return format


def _detect_by_ending(path: Path) -> str | None:
    name = path.name.lower()
    return next((key for key, writer in WRITERS.items() if name.endswith(writer.endings)), None)


def _check_options(format: str, name: str, options: Mapping[str, object]) -> None:
    for option, value in options.items():
        if value and option not in WRITERS[format].options:
            formats = " and ".join(key for key in WRITERS if option in WRITERS[key].options)
            raise ValueError(f"Cannot save {name}: {option}= is for {formats} only.")


def _check_version(format: str, name: str, version: str | None, is_zipped: bool) -> None:
    allowed = WRITERS[format].zip_versions if is_zipped else WRITERS[format].versions
    if version and not allowed:
        formats = " and ".join(key for key in WRITERS if WRITERS[key].versions)
        raise ValueError(f"Cannot save {name}: version= is for {formats} only.")
    if version and version not in allowed:
        raise ValueError(f"Cannot save {name} as version {version}. Choose one of {allowed}.")


def _check_ending(format: str, path: Path, name: str) -> None:
    writer, ending = WRITERS[format], path.name.lower()
    if ending.endswith(ZIP_ENDINGS) and not writer.zip_versions:
        raise ValueError(f"Cannot save {name}: .ozx and .zip are for OME-Zarr only.")
    # `open` goes by a file's name first, so the name must not mislead. It identifies folders by
    # their content.
    is_misleading = _detect_by_ending(path) not in (None, format)
    if writer.is_file and (is_misleading or ending.removesuffix(".gz").endswith(_PART_ENDINGS)):
        endings = " or ".join(writer.endings)
        raise ValueError(f"Cannot save {name} as {format}. End the name with {endings}.")


def _check_array(array: xr.DataArray, name: str, keeps_poses: bool = False) -> xr.DataArray:
    array = ensure_voxeldata(array)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"Cannot save {array.dtype} voxels to {name}. Convert them to numbers.")
    return array if keeps_poses else drop_single_pose(array)


def _apply_downsample_option(array: xr.DataArray, downsample: str) -> xr.DataArray:
    if downsample not in ("auto", "mean", "mode"):
        raise ValueError(f"downsample must be 'auto', 'mean' or 'mode', not {downsample!r}.")
    array = normalize_marks(array)
    if downsample == "mode":
        # Fractional values are downsampled by their mode too, but are not marked as labels.
        with contextlib.suppress(TypeError, ValueError):
            require_whole(array, "A label image")
            return mark_labels(array)
    return drop_marks(array) if downsample == "mean" and is_labels(array) else array


def _find_sources(arrays: Iterable[xr.DataArray]) -> list[Path]:
    """Return the local files and folders that the arrays are read from."""
    paths = {Path(origin.address) for array in arrays for origin in find_origins(array.data)}
    local = filter(Path.is_absolute, paths)
    return [path.parent if path.name in _STORE_FILES else path for path in local]


def _check_overwrite(sources: list[Path], overwrite: bool, path: Path, name: str) -> None:
    """Refuse to replace a path without ``overwrite``, or one that a saved array reads from."""
    if path.exists() and not overwrite:
        raise FileExistsError(f"{name} exists. Pass overwrite=True (--overwrite) to replace it.")
    replaced = {path: name} if path.exists() else {}
    if overwrite and sources:
        replaced |= {old: str(old) for old, _ in find_leftovers(path.parent, [path.name], "old")}
    for old, shown in replaced.items():
        if any(_overlaps_source(old, source) for source in sources):
            raise ValueError(f"This array is read from {shown}. Save it under another name.")


def _overlaps_source(path: Path, source: Path) -> bool:
    """Return True if ``source`` is at or under ``path``, or is a store that contains ``path``."""
    if is_within(source, path):
        return True
    stores = [format for format in WRITERS if not WRITERS[format].is_file]
    return is_within(path, source) and detect_by_content(Location.parse(source)) in stores


def _require_replaceable(path: Path, name: str, is_file: bool) -> None:
    """Refuse to replace anything but what a save could have written."""
    if is_file and path.is_file():
        file, named = Location.parse(path), Location.parse(name)
        writer = WRITERS.get(detect_by_content(file) or detect_by_name(named) or "")
        if path.stat().st_size and not (writer and (writer.is_file or writer.zip_versions)):
            raise FileExistsError(
                f"{name} is not a NIfTI, a NRRD or a zipped store, so it is not replaced. Save "
                "under another name."
            )
    elif path.exists() and (not path.is_dir() or (any(path.iterdir()) and not _is_one_image(path))):
        raise FileExistsError(
            f"{name} is not a Zarr store of one image, or bricks, so it is not replaced. Remove "
            "it first."
        )


def _is_one_image(folder: Path) -> bool:
    """Return True for bricks, a voxeldata store or one OME-Zarr image; False for a plate."""
    location = Location.parse(folder)
    with contextlib.suppress(ValueError):
        # Require "levels", since a volume.nii's sidecar is also volume.json.
        index = location.child("volume.json").read_json()
        if (isinstance(index, dict) and "levels" in index) or holds_one_array(location):
            return True
        group = read_group(location)
        return group is not None and "multiscales" in group.ome
    return False


def _require_distinct_labels(names: Iterable[str]) -> None:
    """Refuse names that collide if case, Unicode form or a final dot is ignored."""
    seen: dict[str, str] = {}
    for name in names:
        for part in name.split("/"):
            require_portable_name(part)
        folded = unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).casefold())
        if (other := seen.setdefault(folded.rstrip(". "), name)) != name:
            raise ValueError(
                f"The label images {other!r} and {name!r} would be one folder on Windows or macOS. "
                f"Rename one, or leave it out with labels={{{other!r}: None}}."
            )
