"""Check what is to be saved, and then call the format's writer."""

import contextlib
import operator
import os
import unicodedata
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import xarray as xr

from xvox.errors import warn
from xvox.formats.destination import Destination, find_sources
from xvox.formats.microscopy.ome_zarr.group import as_object
from xvox.formats.microscopy.ome_zarr.label_images import (
    follow_labels,
    list_labels,
    prepare_labels,
    require_portable_name,
)
from xvox.formats.microscopy.ome_zarr.provenance import copy_foreign, trace_array
from xvox.formats.registry import WRITERS
from xvox.formats.writing import SaveOptions
from xvox.model.assemble import to_canonical
from xvox.model.meaning import drop_marks, is_labels, mark_labels, normalize_marks, require_whole
from xvox.model.poses import drop_single_pose
from xvox.model.time import DURATION, REFERENCE, UNKNOWN_UNITS, infer_duration, make_regular_time
from xvox.model.validate import ensure_voxeldata
from xvox.storage.location import ZIP_ENDINGS
from xvox.storage.urls import strip_secrets

Edges = int | Sequence[int] | None

# `open` treats these endings as headers, data files or sidecars, so refuse them.
_PART_ENDINGS = (".hdr", ".img", ".nhdr", ".json")


def save(
    array: xr.DataArray,
    target: str | os.PathLike[str],
    format: str | None,
    overwrite: bool,
    *,
    labels: Mapping[str, xr.DataArray | None] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **arguments: Any,
) -> None:
    destination = Destination.parse(target, storage_options, overwrite)
    name, format = destination.name, choose_format(target, format)
    _check_options(format, name, {"labels": labels})
    options = parse_options(destination, format, **arguments)
    prepared, options = prepare_array(array, format, name, options, labels)
    destination = replace(
        destination,
        sources=find_sources([prepared, *options.labels.values()]),
        is_file=WRITERS[format].is_file or options.is_zipped,
    )
    exists = destination.check()
    prepared, options = inherit_labels(prepared, format, options, labels)
    with destination.open(exists) as staged:
        path = options.path if destination.location.is_local else staged.destination
        options = replace(options, path=path, check_overwrite=destination.check_companion)
        WRITERS[format].write(prepared, staged, options)


def parse_options(
    destination: Destination,
    format: str,
    *,
    version: str | None = None,
    downsample: str = "auto",
    qform: str | None = None,
    sform: str | None = None,
    progress: bool = False,
    chunks: Edges = None,
    shards: Edges = None,
    compression: str | None = None,
    levels: int | None = None,
) -> SaveOptions:
    """Check the arguments of ``save`` that do not depend on the array."""
    name, path = destination.name, Path(destination.location.address)
    version = str(version) if version else None
    if downsample not in ("auto", "mean", "mode"):
        raise ValueError(f"downsample must be 'auto', 'mean' or 'mode', not {downsample!r}.")
    if not isinstance(compression, str | None):
        raise TypeError(
            f"compression must be a name such as 'zstd' or 'none', not {compression!r}."
        )
    layout: dict[str, Any] = {
        "chunks": _parse_edges(chunks, "chunks"),
        "shards": _parse_edges(shards, "shards"),
        "compression": compression and compression.lower(),
        "levels": None if levels is None else _parse_count(levels, "levels"),
    }
    _check_options(format, name, {"qform": qform, "sform": sform, **layout})
    _check_ending(format, path, name)
    _check_version(format, name, version, path.name.lower().endswith(ZIP_ENDINGS))
    check = destination.check_companion
    return SaveOptions(path, version, {}, downsample, qform, sform, progress, None, check, **layout)


def _parse_count(value: Any, option: str) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and operator.index(value) > 0:
            return operator.index(value)
    raise ValueError(f"{option}= takes whole numbers of at least 1, not {value!r}.")


def _parse_edges(edges: Any, option: str) -> tuple[int, ...] | None:
    if edges is None:
        return None
    is_listed = isinstance(edges, Iterable) and not isinstance(edges, str | Mapping)
    listed = list(edges) if is_listed else [edges]
    if len(listed) not in (1, 3):
        raise ValueError(f"{option}= takes one size, or three for k, j and i, not {edges!r}.")
    return tuple(_parse_count(edge, option) for edge in listed) * (3 // len(listed))


def prepare_array(
    array: xr.DataArray,
    format: str,
    name: str,
    options: SaveOptions,
    labels: Mapping[str, xr.DataArray | None] | None = None,
) -> tuple[xr.DataArray, SaveOptions]:
    """Return the array in canonical form, and the options with its trace and the user's labels."""
    prepared = check_array(array, name, WRITERS[format].holds_poses)
    prepared = _apply_downsample_option(prepared, options.downsample)
    added = {
        key: prepare_labels(check_array(label, name), key)
        for key, label in dict(labels or {}).items()
        if label is not None
    }
    return prepared, replace(options, labels=added, trace=trace_array(array))


def inherit_labels(
    array: xr.DataArray,
    format: str,
    options: SaveOptions,
    labels: Mapping[str, xr.DataArray | None] | None = None,
) -> tuple[xr.DataArray, SaveOptions]:
    """Add the label images of the array's store. Then give all the dimensions their full names."""
    trace, added = options.trace, dict(options.labels)
    stored = list_labels(array, trace.store) if trace and labels != {} else []
    inherited = [key for key in stored if key not in dict(labels or {})]
    if "labels" in WRITERS[format].options:
        require_distinct_labels([*inherited, *added])
        added = (follow_labels(array, trace, inherited) if trace else {}) | added
    elif inherited:
        warn(f"Only OME-Zarr holds label images, so {inherited} are left out.")
    added = {key: expand_short_dims(label) for key, label in added.items()}
    # The format voxeldata stores any array just as it is.
    array = array if format == "voxeldata" else expand_short_dims(array)
    return array, replace(options, labels=added)


def expand_short_dims(array: xr.DataArray) -> xr.DataArray:
    """Take t for time and c for channel, unless they are custom axes of the array's store."""
    custom = as_object(copy_foreign(array).get("axes"))
    names: dict[Hashable, str] = {
        short: full
        for short, full in (("t", "time"), ("c", "channel"))
        if short in array.dims and short not in custom and full not in (*array.dims, *array.coords)
    }
    renamed = array.rename(names) if names else array
    if "t" not in names:
        return to_canonical(renamed) if names else array
    time = make_regular_time(array.sizes["t"], 0.0, 1.0, None)
    if "t" in array.coords:
        time = renamed["time"].variable.copy()
        defaults: dict[str, Any] = {"units": UNKNOWN_UNITS, REFERENCE: "start"}
        if time.dtype.kind in "iuf" and time.size > 1:
            defaults[DURATION] = infer_duration(time.values)
        time.attrs = defaults | time.attrs
    try:
        return ensure_voxeldata(renamed.assign_coords(time=time))
    except ValueError as error:
        raise ValueError(
            f"The dimension t is taken for time; if it is not, rename it. {error}"
        ) from error


def choose_format(target: str | os.PathLike[str], format: str | None) -> str:
    """Return ``format`` if it is given, or else the format that the target's ending stands for."""
    if format and format not in WRITERS:
        raise ValueError(f"xvox saves the formats {list(WRITERS)}, not {format!r}.")
    format = format or _detect_by_ending(Path(strip_secrets(os.fspath(target))))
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


def check_array(array: xr.DataArray, name: str, keeps_poses: bool = False) -> xr.DataArray:
    array = ensure_voxeldata(array)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"Cannot save {array.dtype} voxels to {name}. Convert them to numbers.")
    return array if keeps_poses else drop_single_pose(array)


def _apply_downsample_option(array: xr.DataArray, downsample: str) -> xr.DataArray:
    array = normalize_marks(array)
    if downsample == "mode":
        # Fractional values are downsampled by their mode too, but are not marked as labels.
        with contextlib.suppress(TypeError, ValueError):
            require_whole(array, "A label image")
            return mark_labels(array)
    return drop_marks(array) if downsample == "mean" and is_labels(array) else array


def require_distinct_labels(names: Iterable[str], stored: Iterable[str] = ()) -> None:
    """Refuse names that collide if case, Unicode form or a final dot is ignored."""

    def fold(name: str) -> str:
        folded = unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).casefold())
        return folded.rstrip(". ")

    seen = {fold(name): name for name in stored}
    for name in names:
        for part in name.split("/"):
            require_portable_name(part)
        if (other := seen.setdefault(fold(name), name)) != name:
            raise ValueError(
                f"The label images {other!r} and {name!r} would be one folder on Windows or macOS. "
                f"Rename one, or leave it out with labels={{{other!r}: None}}."
            )
