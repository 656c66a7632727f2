"""Open a source of any format."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats.registry import reader_for
from xvox.geometry.affines import VOXEL_DIMS, transform_points
from xvox.geometry.grid import Grid
from xvox.model.attach import assemble, canonical, regular_index
from xvox.orientation.report import OrientationReport
from xvox.storage.location import Location

if TYPE_CHECKING:
    from xvox.model.stored import StoredLevel

# In coarse voxels: rounding sizes down loses up to one, and a missing translation half of one.
_LEVEL_MISFIT = 1.5


def open(
    source: str | os.PathLike[str],
    format: str | None = None,
    level: int = 0,
    image: str | None = None,
    chunks: Any = "auto",
    storage_options: Mapping[str, Any] | None = None,
) -> xr.DataArray:
    """Open a volume as a lazy VoxelData array. Only headers are read.

    Parameters
    ----------
    source : path or URL
        A NIfTI file, an OME-Zarr store (a folder or zipped), or a folder of Kiln bricks.
    format : {"nifti", "ome-zarr", "bricks"}, optional
        For a source whose name does not tell.
    level : int
        The stored pyramid level; 0 is the finest and -1 the coarsest.
    image : str, optional
        The path of an image inside a store that holds several, such as ``"A/1/0"`` or
        ``"labels/cells"``.
    chunks : optional
        Dask chunks, as for `xarray.DataArray.chunk`. By default, large groups of stored chunks.
    storage_options : dict, optional
        Passed to fsspec; for HTTP, ``headers``, ``timeout``, ``retries``, ``connections``,
        ``forbidden_is_absent`` and others that the manual lists.
    """
    from xvox.model.stored import Origin, stored_array

    location = Location.of(source, storage_options)
    reader = reader_for(location, format)
    with _naming(location):
        found = reader.read(location, image)
    levels = found.pyramid.levels
    if not isinstance(level, int | np.integer) or not -len(levels) <= level < len(levels):
        raise IndexError(f"{location} has the levels 0 to {len(levels) - 1}, not {level!r}.")
    # A coordinate along k, j or i is for the first level alone.
    coords = {
        name: coordinate
        for name, coordinate in found.coords.items()
        if level % len(levels) == 0 or set(coordinate.dims).isdisjoint(VOXEL_DIMS)
    }
    levels = _consistent_levels(levels[level:], location)
    origin = Origin(location.resolved, location.transport.meter)
    data = stored_array(replace(found.pyramid, levels=levels, origin=origin))
    index = regular_index(data.shape[-3:], levels[0].index_to_world, found.frame, found.spaces)
    array = assemble(xr.Variable(found.dims, data), index, coords, found.name, found.attrs)
    array = canonical(array)
    return array if chunks is None or chunks == "auto" else array.chunk(chunks)


def validate_orientation(
    source: str | os.PathLike[str],
    format: str | None = None,
    image: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> OrientationReport:
    """Check a file's orientation from its header alone. The arguments are those of `open`.

    Axes have the format's own names, and ``to_dict()`` is the RFC-4 suite's canonical JSON.
    """
    location = Location.of(source, storage_options)
    reader = reader_for(location, format)
    with _naming(location):
        return reader.check_orientation(location, image)


def label_images(
    source: str, format: str | None, image: str | None, storage_options: Mapping[str, Any]
) -> dict[str, str]:
    """The ``image=`` that opens each label image, in a format that has such."""
    location = Location.of(source, storage_options)
    listing = getattr(reader_for(location, format), "label_images", None)
    with _naming(location):
        return {} if listing is None else dict(listing(location, image))


@contextmanager
def _naming(location: Location) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot open {location}: {error}") from error


def _consistent_levels(
    levels: tuple["StoredLevel", ...], location: Location
) -> tuple["StoredLevel", ...]:
    """The first level, and those that show the same image in the same place."""
    kept = [levels[0]]
    for level in levels[1:]:
        if _same_extent(levels[0], level):
            kept.append(level)
        else:
            warn(
                f"{location}: the level of shape {level.source.shape} does not cover the same "
                "region as the finest, so it is left out of the pyramid. Check its scale."
            )
    return tuple(kept)


def _same_extent(fine: "StoredLevel", coarse: "StoredLevel") -> bool:
    grid, coarse_grid = (Grid(one.source.shape[-3:], one.index_to_world) for one in (fine, coarse))
    ends = transform_points(np.linalg.inv(coarse_grid.edge_to_world), grid.corners[[0, -1]])
    return bool(
        fine.source.shape[:-3] == coarse.source.shape[:-3]
        and np.abs(ends - [(0, 0, 0), coarse_grid.shape]).max() <= _LEVEL_MISFIT
        and (ends[1] > ends[0]).all()
    )
