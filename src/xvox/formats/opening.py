"""Open a source of any format, or check its orientation, through the format's `Reader`."""

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats.base import (
    ImageDescriptor,
    ImageSelectionError,
    OtherFormatError,
    add_level_warnings,
    is_pattern,
)
from xvox.formats.calibration import Spacing
from xvox.formats.registry import (
    FORMATS,
    UnknownFormatError,
    detect_by_content,
    detect_by_name,
    detect_format,
)
from xvox.geometry.affines import VOXEL_DIMS, transform_points
from xvox.geometry.grid import Grid
from xvox.model.assemble import assemble, make_regular_index, to_canonical
from xvox.model.meaning import LABEL_ATTRIBUTE, mark_intensities, mark_stated_labels, mark_unstated
from xvox.orientation.report import Evidence, Finding, OrientationReport, make_report
from xvox.storage.location import Location

if TYPE_CHECKING:
    from xvox.multiscale.dask_array import StoredLevel

T = TypeVar("T")
_ChunkSize = int | str | tuple[int, ...] | None
Chunks = _ChunkSize | Mapping[Any, _ChunkSize]

# Rounding sizes down loses up to one coarse voxel, and a missing translation half of one.
_MAX_LEVEL_OFFSET = 1.5


def open(
    source: str | os.PathLike[str],
    format: str | None = None,
    level: int = 0,
    image: str | None = None,
    chunks: Chunks = "auto",
    storage_options: Mapping[str, Any] | None = None,
    *,
    spacing: Spacing = None,
    units: str | None = None,
    **options: object,
) -> xr.DataArray:
    """Open a volume as a lazy VoxelData array. Only headers are read.

    Parameters
    ----------
    source : path or URL
        A file, a folder or a store, or a pattern such as ``"stack/z*.tif"`` for TIFF planes.
    format : str, optional
        The name of a format in the manual, such as "nifti", "dicom", "tiff" or "ome-zarr". By
        default, it is detected from the name, or else from the content.
    level : int
        The stored pyramid level; 0 is the finest and -1 the coarsest.
    image : str, optional
        One of several images: a path inside a store, such as ``"A/1/0"`` or ``"labels/cells"``,
        a series of a DICOM folder or a TIFF file, or a dataset of an HDF5 file. Without it, the
        error lists them.
    chunks : optional
        Dask chunks, as for `xarray.DataArray.chunk`. By default, large groups of stored chunks.
    storage_options : dict, optional
        Passed to fsspec; for HTTP, ``headers``, ``timeout``, ``retries``, ``connections``,
        ``forbidden_is_absent`` and others that the manual lists.
    spacing : number, three numbers or dict, optional
        The voxel size along k, j and i, for TIFF files and bare arrays. It replaces the file's.
    units : str, optional
        The unit of ``spacing`` and of the result. By default it is the file's, or unknown.
    **options
        Options of one format, such as NIfTI's ``coordinate_affine``. The manual lists them.
    """
    from xvox.formats.directions import upgrade_directions
    from xvox.multiscale.dask_array import SourceInfo, make_encoding, make_stored_array

    location = Location.parse(source, storage_options)
    stated = {"spacing": spacing, "units": units}
    options |= {name: value for name, value in stated.items() if value is not None}

    def read(format: str) -> ImageDescriptor:
        reader = FORMATS[format].load_reader()
        if unknown := sorted(set(options) - set(reader.options)):
            raise TypeError(
                f"Cannot open {location}: the format {format!r} has no option {unknown[0]!r}. "
                f"It has {', '.join(reader.options) or 'none'}."
            )
        return reader.read(location, image, **options)

    found = upgrade_directions(call_with_format(location, format, read))
    levels = found.pyramid.levels
    if not isinstance(level, int | np.integer) or not -len(levels) <= level < len(levels):
        raise IndexError(f"{location} has the levels 0 to {len(levels) - 1}, not {level!r}.")
    # A coordinate along k, j or i fits level 0 only.
    coords = {
        name: coordinate
        for name, coordinate in found.coords.items()
        if level % len(levels) == 0 or set(coordinate.dims).isdisjoint(VOXEL_DIMS)
    }
    if (sizes := levels[level].source.shape[:-3]) != levels[0].source.shape[:-3]:
        raise ValueError(
            f"Level {level} of {location} has the sizes {sizes} along {found.dims[:-3]}, unlike "
            "the finest, whose coordinates therefore do not fit it. Open level 0."
        )
    frame = add_level_warnings(found.frame, levels)
    levels = _drop_misplaced_levels(levels[level:], location)
    members = frozenset(file.resolved for file in found.files)
    origin = SourceInfo(location.resolved, location.transport.meter, members)
    data = make_stored_array(replace(found.pyramid, levels=levels, origin=origin))
    index = found.index or make_regular_index(
        data.shape[-3:], levels[0].index_to_world, frame, found.spaces
    )
    variable = xr.Variable(found.dims, data, encoding=make_encoding(data))
    array = to_canonical(assemble(variable, index, coords, found.name, found.attrs))
    if LABEL_ATTRIBUTE in found.attrs:
        array = mark_stated_labels(array)
    else:
        array = mark_intensities(array) if found.is_intensities else mark_unstated(array)
    return array if chunks is None or chunks == "auto" else array.chunk(chunks)


def report_source(
    source: str | os.PathLike[str],
    format: str | None,
    image: str | None,
    storage_options: Mapping[str, Any] | None,
) -> OrientationReport:
    """Check a file's orientation from its header alone. A malformed file gives a violation."""
    location, tried = Location.parse(source, storage_options), list[str]()

    def check(format: str) -> OrientationReport:
        tried.append(format)
        return FORMATS[format].check_orientation(location, image)

    try:
        return call_with_format(location, format, check)
    except (OSError, ValueError) as error:
        if (code := _find_violation_code(error, location, was_read=bool(tried))) is None:
            raise
        found = tried[-1] if code == "input-unreadable" else None
        evidence = Evidence(
            str(location), found, found == "ome-zarr", (Finding(code, None, str(error)),)
        )
        return make_report({}, evidence, ())


def _find_violation_code(error: Exception, location: Location, was_read: bool) -> str | None:
    """Return the violation code for an error that the file's content caused, or else None."""
    causes = (error, error.__cause__)
    if any(isinstance(cause, UnknownFormatError) for cause in causes):
        return "unknown-format"
    if isinstance(error, OSError):
        # xvox's own OSErrors have no errno. For a URL, damage looks the same as a failed transfer.
        is_damage = type(error) is OSError and location.is_local
        is_damage &= not any(getattr(cause, "errno", None) for cause in causes)
    else:
        is_damage = not any(isinstance(cause, ImageSelectionError) for cause in causes)
    return "input-unreadable" if was_read and is_damage else None


def list_label_images(
    source: str, format: str | None, image: str | None, storage_options: Mapping[str, Any]
) -> dict[str, str]:
    """Map the name of each label image in a source to the ``image=`` that opens it."""
    location = Location.parse(source, storage_options)

    def list_labels(format: str) -> dict[str, str]:
        return dict(FORMATS[format].load_reader().list_label_images(location, image))

    return call_with_format(location, format, list_labels)


def call_with_format(location: Location, format: str | None, job: Callable[[str], T]) -> T:
    """Call ``job`` with the source's format, and add the source's name to its errors."""
    is_planes = is_pattern(location) and (format or detect_by_name(location)) == "tiff"
    chosen = "tiff" if is_planes else detect_format(location, format)
    try:
        try:
            return job(chosen)
        except OtherFormatError as other:
            if format is not None:
                raise
            chosen = other.format
        return job(chosen)
    except ValueError as error:
        hint = "" if isinstance(error, OtherFormatError) else _suggest_format(location, chosen)
        raise ValueError(f"Cannot open {location}: {error}{hint}") from error


def _suggest_format(location: Location, tried: str) -> str:
    with contextlib.suppress(OSError):
        if location.is_local and (found := detect_by_content(location)) not in (None, tried):
            return f" Its content looks like {found}: pass format={found!r}, or rename it."
    return ""


def _drop_misplaced_levels(
    levels: tuple["StoredLevel", ...], location: Location
) -> tuple["StoredLevel", ...]:
    """Return the first level, and the coarser ones that cover the same region."""
    kept = [levels[0]]
    for level in levels[1:]:
        if _has_same_extent(levels[0], level):
            kept.append(level)
        else:
            warn(
                f"{location}: the level of shape {level.source.shape} does not cover the same "
                "region as the finest, so it is left out of the pyramid. Check its scale."
            )
    return tuple(kept)


def _has_same_extent(fine: "StoredLevel", coarse: "StoredLevel") -> bool:
    grid = Grid(fine.source.shape[-3:], fine.index_to_world)
    coarse_grid = Grid(coarse.source.shape[-3:], coarse.index_to_world)
    ends = transform_points(np.linalg.inv(coarse_grid.edge_to_world), grid.corners[[0, -1]])
    return bool(
        fine.source.shape[:-3] == coarse.source.shape[:-3]
        and np.abs(ends - [(0, 0, 0), coarse_grid.shape]).max() <= _MAX_LEVEL_OFFSET
        and (ends[1] > ends[0]).all()
    )
