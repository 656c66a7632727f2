"""Choose a writer, and make sure that saving destroys nothing."""

import contextlib
import errno
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import xarray as xr

from xvox.bricks.halve import LABEL_MARK
from xvox.formats.kiln import writer as kiln
from xvox.formats.ome_zarr import writer as ome_zarr
from xvox.formats.ome_zarr.group import read_group
from xvox.formats.ome_zarr.zipped import pack
from xvox.formats.running import Runner
from xvox.model.stored import origins_of
from xvox.model.validate import ensure_voxeldata
from xvox.storage.atomic import Draft, replacing
from xvox.storage.location import Location, local_path, without_secrets

FORMATS = ("ome-zarr", "bricks")

_STORE_MARKS = ("zarr.json", ".zgroup", ".zarray", "volume.json")


def save(
    array: xr.DataArray,
    target: str | os.PathLike[str],
    format: str | None,
    overwrite: bool,
    *,
    version: str | None = None,
    labels: Mapping[str, xr.DataArray] | None = None,
    downsample: str = "auto",
    progress: bool = False,
) -> None:
    name = without_secrets(os.fspath(target)) if "://" in str(target) else os.fspath(target)
    if (given := local_path(target)) is None:
        raise ValueError(f"Cannot save to the URL {name}. Save to a folder, and upload that.")
    format, zipped = format_for(target, format), given.name.lower().endswith((".ozx", ".zip"))
    if format != "ome-zarr" and (version or labels or zipped):
        raise ValueError(f"Cannot save {name}: versions, labels and .ozx are for OME-Zarr only.")
    version = str(version or "0.5")
    if version not in (allowed := ome_zarr.VERSIONS[zipped:]):
        raise ValueError(f"Cannot save {name} as version {version}. Choose one of {allowed}.")
    array = _marked(_checked(array, name), downsample)
    labels = {key: _checked(one, name) for key, one in dict(labels or {}).items()}
    path = given.resolve()
    _require_harmless([array, *labels.values()], path, name, overwrite, zipped)
    try:
        with replacing(path, overwrite) as draft:
            runner = Runner(draft.scratch, progress)
            if format == "bricks":
                kiln.write(array, draft.result, runner, given.name)
            else:
                _write_ome_zarr(array, draft, runner, version, labels, zipped)
    except OSError as error:
        if error.errno is None:
            raise
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Make room, or save elsewhere" if full else "Check the path and its rights"
        message = f"Cannot write {name} ({error.strerror}); nothing was changed. {remedy}."
        raise OSError(error.errno, message) from error


def format_for(target: str | os.PathLike[str], format: str | None) -> str:
    if format is None and Path(target).name.lower().endswith((".zarr", ".ozx")):
        return "ome-zarr"
    if format not in FORMATS:
        raise ValueError(
            f"Cannot tell how to save {target}. End the name with .ome.zarr or .ozx, or pass a "
            f"format, one of {FORMATS}."
        )
    return format


def _write_ome_zarr(
    array: xr.DataArray,
    draft: Draft,
    runner: Runner,
    version: str,
    labels: Mapping[str, xr.DataArray],
    zipped: bool,
) -> None:
    folder = draft.scratch / "store" if zipped else draft.result
    ome_zarr.write(array, folder, runner, version, labels)
    if zipped:
        pack(folder, draft.result, version)


def _checked(array: xr.DataArray, name: str) -> xr.DataArray:
    array = ensure_voxeldata(array)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"Cannot save {array.dtype} voxels to {name}. Convert them to numbers.")
    return array.isel(pose=0) if array.sizes.get("pose") == 1 else array


def _marked(array: xr.DataArray, downsample: str) -> xr.DataArray:
    if downsample not in ("auto", "mean", "mode"):
        raise ValueError(f"downsample must be 'auto', 'mean' or 'mode', not {downsample!r}.")
    array = array.copy(deep=False)
    if downsample == "mode":
        array.attrs.setdefault(LABEL_MARK, {})
    elif downsample == "mean":
        array.attrs.pop(LABEL_MARK, None)
    return array


def _require_harmless(
    arrays: Iterable[xr.DataArray], path: Path, name: str, overwrite: bool, is_file: bool
) -> None:
    if not path.exists():
        return
    if not overwrite:
        raise FileExistsError(f"{name} exists. Pass overwrite=True (--overwrite) to replace it.")
    for source in (Path(one.address) for array in arrays for one in origins_of(array.data)):
        source = source.parent if source.name in _STORE_MARKS else source
        if source.is_relative_to(path) or path.is_relative_to(source):
            raise ValueError(f"This array is read from {name}. Save it under another name.")
    if is_file and path.is_file():
        return
    if path.is_file() or (any(path.iterdir()) and not _is_one_image(path)):
        raise FileExistsError(
            f"{name} is not a Zarr store of one image, or bricks, so it is not replaced. Remove "
            "it first."
        )


def _is_one_image(folder: Path) -> bool:
    """A plate, or a group of anything else, holds more than the caller can have meant."""
    if (folder / "volume.json").exists():
        return True
    with contextlib.suppress(ValueError):
        group = read_group(Location.of(folder))
        return group is not None and "multiscales" in group.ome
    return False
