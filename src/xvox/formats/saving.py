"""Check what is to be saved, and choose its writer.
Refuse a save that would destroy its source, or anything else that the caller cannot mean.
"""

import contextlib
import importlib
import os
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path

import xarray as xr

from xvox.concurrency.runner import Runner
from xvox.errors import warn
from xvox.formats.microscopy.ome_zarr import writer as ome_zarr
from xvox.formats.microscopy.ome_zarr.group import read_group
from xvox.formats.microscopy.ome_zarr.label_images import (
    follow_labels,
    list_labels,
    prepare_labels,
    require_portable_name,
)
from xvox.formats.microscopy.ome_zarr.provenance import trace_array
from xvox.formats.microscopy.ome_zarr.writer import pack
from xvox.formats.native.kiln import writer as kiln
from xvox.formats.native.voxeldata.store import holds_one_array
from xvox.formats.registry import detect_by_content, detect_by_name
from xvox.model.meaning import drop_marks, is_labels, mark_labels, require_whole, settle_marks
from xvox.model.validate import ensure_voxeldata
from xvox.multiscale.dask_array import origins_of
from xvox.storage.location import Location, local_path, without_secrets
from xvox.storage.staging import find_leftovers, is_within, naming_disk_errors
from xvox.storage.target import replacing

FORMATS = ("ome-zarr", "bricks", "nifti", "nrrd", "voxeldata")

_ENDINGS = {"ome-zarr": (".zarr", ".ozx"), "nifti": (".nii", ".nii.gz"), "nrrd": (".nrrd",)}
_FILE_FORMATS = ("nifti", "nrrd")
_FORMATS_OF_OPTION = {
    "version": ("ome-zarr", "nifti"),
    "labels": ("ome-zarr",),
    "qform": ("nifti",),
    "sform": ("nifti",),
}

_STORE_MARKS = ("zarr.json", ".zgroup", ".zarray", "volume.json")
_STORES = ("ome-zarr", "voxeldata", "bricks")
_SAVED_FILES = ("nifti", "nrrd", "ome-zarr")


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
    name = without_secrets(os.fspath(target)) if "://" in str(target) else os.fspath(target)
    if (given := local_path(target)) is None:
        raise ValueError(f"Cannot save to the URL {name}. Save to a folder, and upload that.")
    format, zipped = format_for(target, format), given.name.lower().endswith((".ozx", ".zip"))
    options = {"version": version, "labels": labels, "qform": qform, "sform": sform}
    _require_fitting(format, given, name, [option for option in options if options[option]])
    allowed = ("1", "2") if format == "nifti" else ome_zarr.VERSIONS[zipped:]
    if version and (version := str(version)) not in allowed:
        raise ValueError(f"Cannot save {name} as version {version}. Choose one of {allowed}.")
    checked = _marked(_checked(array, name, format == "voxeldata"), downsample)
    array, trace = checked, trace_array(array)
    added = {key: _checked(new, name) for key, new in dict(labels or {}).items() if new is not None}
    added = {key: prepare_labels(label, key) for key, label in added.items()}
    path = given.resolve()
    if format in _FILE_FORMATS and path.is_dir():
        raise FileExistsError(f"{name} is a folder, so it is not replaced. Name a file.")
    is_file = zipped or format in _FILE_FORMATS
    sources = find_sources([array, *added.values()])
    require_replaceable(sources, path, name, overwrite)
    require_saved_volume(path, name, is_file)
    stored = list_labels(array, trace.store) if trace and labels != {} else []
    inherited = [key for key in stored if key not in dict(labels or {})]
    if inherited and format != "ome-zarr":
        warn(f"Only OME-Zarr holds label images, so {inherited} are left out.")
    elif format == "ome-zarr":
        require_distinct_labels([*inherited, *added])
    with naming_disk_errors(name):
        if format == "nifti":
            from xvox.formats.medical.nifti import writer as nifti

            def require_harmless(file: Path) -> None:
                require_replaceable(sources, file.resolve(), str(file), overwrite)

            plan = nifti.plan(array, version, qform, sform)
            nifti.save(plan, given, overwrite, progress, require_harmless)
            return
        with replacing(path, overwrite) as draft:
            runner = Runner(draft.scratch, progress)
            if format == "bricks":
                kiln.write(array, draft.result, runner, given.name, downsample)
            elif format == "ome-zarr":
                folder, version = (
                    draft.scratch / "store" if zipped else draft.result,
                    version or "0.5",
                )
                added = (follow_labels(array, trace, inherited) if trace else {}) | added
                ome_zarr.write(array, trace, folder, runner, version, added, downsample)
                if zipped:
                    pack(folder, draft.result, version)
            else:
                writer = importlib.import_module(
                    f"xvox.formats.{'medical' if format == 'nrrd' else 'native'}.{format}.writer"
                )
                writer.write(array, draft.result, runner)


def format_for(target: str | os.PathLike[str], format: str | None) -> str:
    format = format or _format_by_name(Path(target))
    if format not in FORMATS:
        raise ValueError(
            f"Cannot tell how to save {without_secrets(str(target))}. End the name with .ome.zarr, "
            f".ozx, .nii, .nii.gz or .nrrd, or pass a format, one of {FORMATS}."
        )
    return format


def _format_by_name(path: Path) -> str | None:
    return next((one for one in _ENDINGS if path.name.lower().endswith(_ENDINGS[one])), None)


def _require_fitting(format: str, path: Path, name: str, options: Iterable[str]) -> None:
    for option in options:
        if format not in (formats := _FORMATS_OF_OPTION[option]):
            raise ValueError(f"Cannot save {name}: {option}= is for {' and '.join(formats)} only.")
    ending = path.name.lower()
    if format != "ome-zarr" and ending.endswith((".ozx", ".zip")):
        raise ValueError(f"Cannot save {name}: .ozx and .zip are for OME-Zarr only.")
    # A file is opened by its name first, a folder by its content.
    other = _format_by_name(path) not in (None, format)
    halves = ending.removesuffix(".gz").endswith((".hdr", ".img", ".nhdr", ".json"))
    if format in _FILE_FORMATS and (other or halves):
        endings = " or ".join(_ENDINGS[format])
        raise ValueError(f"Cannot save {name} as {format}. End the name with {endings}.")


def _checked(array: xr.DataArray, name: str, keeps_poses: bool = False) -> xr.DataArray:
    array = ensure_voxeldata(array)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"Cannot save {array.dtype} voxels to {name}. Convert them to numbers.")
    return array.isel(pose=0) if array.sizes.get("pose") == 1 and not keeps_poses else array


def _marked(array: xr.DataArray, downsample: str) -> xr.DataArray:
    if downsample not in ("auto", "mean", "mode"):
        raise ValueError(f"downsample must be 'auto', 'mean' or 'mode', not {downsample!r}.")
    array = settle_marks(array)
    if downsample == "mode":
        # Fractions get their commonest value too, but are not called labels for it.
        with contextlib.suppress(TypeError, ValueError):
            require_whole(array, "A label image")
            return mark_labels(array)
    return drop_marks(array) if downsample == "mean" and is_labels(array) else array


def find_sources(arrays: Iterable[xr.DataArray]) -> list[Path]:
    """Return the local files and folders that the arrays are read from."""
    paths = {Path(origin.address) for array in arrays for origin in origins_of(array.data)}
    local = filter(Path.is_absolute, paths)
    return [path.parent if path.name in _STORE_MARKS else path for path in local]


def require_replaceable(sources: list[Path], path: Path, name: str, overwrite: bool) -> None:
    """Refuse to replace a file or a folder unasked, or while an array is read from it."""
    if path.exists() and not overwrite:
        raise FileExistsError(f"{name} exists. Pass overwrite=True (--overwrite) to replace it.")
    olds = find_leftovers(path.parent, [path.name], "old") if overwrite and sources else ()
    for doomed in [path] * path.exists() + [old for old, _ in olds]:
        if any(_is_read(doomed, source) for source in sources):
            shown = name if doomed == path else doomed
            raise ValueError(f"This array is read from {shown}. Save it under another name.")


def _is_read(path: Path, source: Path) -> bool:
    """All of a store is read. A folder of DICOM or raw files may hold other things too."""
    if is_within(source, path):
        return True
    return is_within(path, source) and detect_by_content(Location.of(source)) in _STORES


def require_saved_volume(path: Path, name: str, is_file: bool) -> None:
    """Refuse to replace anything but what a save could have written."""
    if is_file and path.is_file():
        file, named = Location.of(path), Location.of(name)
        format = detect_by_content(file) or detect_by_name(named)
        if path.stat().st_size and format not in _SAVED_FILES:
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
    """A plate, or a group of anything else, holds more than the caller can have meant."""
    location = Location.of(folder)
    with contextlib.suppress(ValueError):
        # The sidecar of a volume.nii has that name too.
        index = location.child("volume.json").read_json()
        if (isinstance(index, dict) and "levels" in index) or holds_one_array(location):
            return True
        group = read_group(location)
        return group is not None and "multiscales" in group.ome
    return False


def require_distinct_labels(names: Iterable[str]) -> None:
    """Windows and macOS ignore letter case, macOS the Unicode form, and Windows a final dot."""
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
