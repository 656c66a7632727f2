"""Fuse overlapping tiles or poses into one volume.

This module chooses the grid and the metadata, and resamples each tile onto its part of that grid.
`blend` merges those parts.
"""

import functools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from xvox.geometry.affines import VOXEL_DIMS, Floats, make_scaling, transform_points
from xvox.geometry.grid import Grid
from xvox.model import meaning
from xvox.model.assemble import assemble, assemble_like, make_regular_index, to_canonical
from xvox.model.frame import ATTRIBUTE, Space, WorldFrame, frame_to_frame
from xvox.model.indexing import GEOMETRY_NAMES
from xvox.model.poses import drop_single_pose
from xvox.model.properties import get_grid, get_index
from xvox.model.time import make_sweep_time, with_time_defaults
from xvox.model.validate import require_dataarray
from xvox.model.vectors import express_in_world
from xvox.multiscale.chunks import Box
from xvox.ops.blend import BLENDS, Blend, Tile

_MAX_VOXELS = 2**44
_EPSILON = 1e-6  # of a voxel
_SAME_VOLUME = 1.01  # voxels that differ by less than this factor count as equally fine


def fuse(
    tiles: xr.DataArray | Iterable[xr.DataArray],
    blend: str = "linear",
    *,
    like: xr.DataArray | None = None,
) -> xr.DataArray:
    """Merge tiles or poses into one volume, each where its geometry puts it.

    Intensities become floats, which are NaN where no tile has a value. Labels and masks keep their
    type and are never averaged: a voxel gets the label of the tile that it lies deepest in, among
    those that do not have 0 there. The result is lazy if any input is.

    Parameters
    ----------
    tiles : VoxelData arrays, or one with a ``pose`` dimension
        On regular grids, with the same times and channels. Units, frames, shapes, spacings and
        storage orders may differ.
    blend : {"linear", "mean", "max"}
        How overlapping intensities combine. ``"linear"`` fades each tile out towards its faces.
    like : VoxelData array, optional
        The result's grid. By default, that of the first tile among those with the smallest voxels
        is extended over all of them.

    Examples
    --------
    >>> import xvox
    >>> head = xvox.phantom(32)
    >>> xvox.fuse([head.isel(i=slice(20)), head.isel(i=slice(12, None))]).shape
    (32, 32, 32)
    """
    from xvox.multiscale.blockwise import compute_if_eager, merge_blockwise
    from xvox.ops.smooth import mark_averages

    if blend not in BLENDS:
        raise ValueError(f"blend must be one of {list(BLENDS)}, not {blend!r}.")
    arrays = _list_tiles(tiles)
    are_labels = _are_labels(arrays)
    if blend == "max" and any(array.dtype.kind == "c" for array in arrays):
        raise ValueError('Complex values have no maximum. Use abs(da), or blend="linear".')
    models = arrays if like is None else [_select_grid(like), *arrays]
    frames = [get_index(each).frame for each in models]
    # Frames with other terms fill in nothing, but their units must still be related.
    units = next((frame.units for frame in frames if frame.units), None)
    frame = functools.reduce(WorldFrame.fill_from, frames, replace(frames[0], units=units))
    grids = [
        get_grid(each).transform(frame_to_frame(get_index(each).frame, frame)) for each in models
    ]
    target = _enclose(grids) if like is None else grids.pop(0)
    parts = {}
    for array, grid in zip(arrays, grids, strict=True):
        tile = Tile.place(grid, target)
        if all(cut.start < cut.stop for cut in tile.box):
            onto = _make_blank(tile.box, target, frame)
            # resample_like takes the world's name, such as MNI, from these.
            onto.attrs = dict((array if like is None else like).attrs)
            onto.attrs.pop(ATTRIBUTE, None)
            parts[tile] = _resample_tile(array, tile, onto, are_labels)
    if not parts:
        raise ValueError("No tile overlaps like. Check their units, origins and orientations.")
    model = _drop_differing_coords(list(parts.values()))
    model.attrs = _find_shared_attrs(list(parts.values()))
    shape = (*model.shape[:-3], *target.shape)
    job = Blend(
        shape, _choose_dtype(list(parts.values())), tuple(parts), "labels" if are_labels else blend
    )
    data = merge_blockwise(job, [part.data for part in parts.values()])
    spaces = _find_shared_spaces(arrays if like is None else models[:1], frame)
    index = make_regular_index(target.shape, target.index_to_world, frame, spaces)
    if like is not None:
        index = get_index(models[0]).replace(frame=frame)
    result = assemble_like(model, compute_if_eager(data, *(each.data for each in models)), index)
    if like is not None:
        result = result.isel({dim: 0 for dim in VOXEL_DIMS if dim not in like.dims})
    if are_labels and any(map(meaning.is_labels, arrays)):
        return meaning.mark_labels(result, _merge_label_tables(arrays))
    return meaning.drop_marks(result) if are_labels else mark_averages(result)


def _select_grid(like: xr.DataArray) -> xr.DataArray:
    require_dataarray(like)
    return drop_single_pose(to_canonical(like))


def _list_tiles(given: xr.DataArray | Iterable[xr.DataArray]) -> list[xr.DataArray]:
    """Return each tile or pose in canonical form, with its other dimensions in one order."""
    tiles = []
    for array in [given] if isinstance(given, xr.DataArray) else given:
        require_dataarray(array)
        if not array.size:
            raise ValueError(f"A tile has no voxels: {dict(array.sizes)}. Leave it out.")
        tiles += _split_poses(express_in_world(to_canonical(array)))
    if not tiles:
        raise ValueError("fuse needs at least one tile.")
    sizes = [{dim: tile.sizes[dim] for dim in tile.dims[:-3]} for tile in tiles]
    if other := [each for each in sizes if each != sizes[0]]:
        raise ValueError(
            f"Tiles need the same dimensions besides k, j and i, not {sizes[0]} and {other[0]}."
        )
    return [tile.transpose(*tiles[0].dims) for tile in tiles]


def _split_poses(array: xr.DataArray) -> list[xr.DataArray]:
    if "pose" not in array.dims:
        return [array]
    poses = [array.isel(pose=number) for number in range(array.sizes["pose"])]
    if "time" not in array.dims or "pose" not in array["time"].dims:
        return poses
    time = make_sweep_time(with_time_defaults(array)["time"].variable)
    return [pose.drop_vars("time").assign_coords(time=time) for pose in poses]


def _are_labels(tiles: list[xr.DataArray]) -> bool:
    kinds = {tile.dtype == bool or meaning.is_labels(tile) for tile in tiles}
    if len(kinds) > 1:
        raise ValueError(
            "Only some of these tiles are labels. If all are, mark each with da.vox.as_labels()."
        )
    return kinds.pop()


def _enclose(grids: Sequence[Grid]) -> Grid:
    """Extend the finest grid as far as its voxels' centres lie within the span of all."""
    volumes = np.abs([np.linalg.det(grid.index_to_world) for grid in grids])
    finest = grids[int(np.argmax(volumes <= volumes.min() * _SAME_VOLUME))].index_to_world
    corners = transform_points(np.linalg.inv(finest), np.concatenate([g.corners for g in grids]))
    low, high = np.ceil(corners.min(axis=0) - _EPSILON), np.floor(corners.max(axis=0) + _EPSILON)
    shape = tuple(map(int, high - low + 1))
    if np.prod(high - low + 1) > _MAX_VOXELS:
        raise ValueError(
            f"These tiles span {shape} voxels, and the limit is {_MAX_VOXELS} in all. "
            "Check their units and origins, or pass a coarser grid as like."
        )
    return Grid(shape, finest @ make_scaling((1, 1, 1), low))


def _make_blank(box: Box, target: Grid, frame: WorldFrame) -> xr.DataArray:
    """Return a lazy array on a box of the target."""
    import dask.array

    shape = [cut.stop - cut.start for cut in box]
    affine = target.index_to_world @ make_scaling((1, 1, 1), [cut.start for cut in box])
    blank = xr.Variable(VOXEL_DIMS, dask.array.empty(shape, dtype=bool, chunks=-1))
    return assemble(blank, make_regular_index(shape, affine, frame), {})


def _resample_tile(
    array: xr.DataArray, tile: Tile, onto: xr.DataArray, is_labels: bool
) -> xr.DataArray:
    """Return the tile on the grid of ``onto``. It is NaN or label 0 where it has no voxels."""
    from xvox.ops.resample import resample_like
    from xvox.ops.smooth import make_label_check, mark_averages, smooth_voxels

    if is_labels:
        return resample_like(array, onto, None, "nearest", 0, False)
    check = make_label_check(array, ("labels", "mask"), "Mark each tile with da.vox.as_labels().")
    # Unlike astype, this lets each block read only the voxels that it needs.
    floats = mark_averages(array.copy(False, smooth_voxels(array, 0, check)))
    method = "nearest" if _is_whole(tile.target_to_tile) else "linear"
    return resample_like(floats, onto, None, method, np.nan, True)


def _is_whole(matrix: Floats) -> bool:
    """Return whether the matrix only shifts by whole voxels, flips and swaps axes."""
    is_integer = np.allclose(matrix, np.rint(matrix), rtol=0, atol=1e-9)
    return is_integer and np.abs(np.rint(matrix[:3, :3])).sum() == 3


def _choose_dtype(parts: list[xr.DataArray]) -> np.dtype[Any]:
    dtypes = {part.dtype for part in parts}
    dtype = np.result_type(*dtypes)
    if dtype.kind == "f" and all(each.kind != "f" for each in dtypes):
        raise ValueError(f"No type holds labels of {sorted(map(str, dtypes))}. Use astype first.")
    return dtype


def _find_shared_attrs(tiles: list[xr.DataArray]) -> dict[Any, Any]:
    if len(units := {str(tile.attrs["units"]) for tile in tiles if "units" in tile.attrs}) > 1:
        raise ValueError(f"The tiles' values are in {sorted(units)}. Convert them to one unit.")
    return {
        name: value
        for name, value in tiles[0].attrs.items()
        if name != ATTRIBUTE and all(_is_same(tile.attrs.get(name), value) for tile in tiles)
    }


def _drop_differing_coords(parts: list[xr.DataArray]) -> xr.DataArray:
    """Return the first part without the scalar coordinates that differ, such as times.

    Channels, and coordinates along a dimension, must agree.
    """
    first = parts[0]
    differing = [
        name
        for name, coordinate in first.coords.variables.items()
        if name not in GEOMETRY_NAMES and set(GEOMETRY_NAMES).isdisjoint(coordinate.dims)
        if not all(_has_coordinate(part, name, coordinate) for part in parts)
    ]
    if unmatched := [name for name in differing if first[name].dims or name == "channel"]:
        raise ValueError(
            f"The tiles have different {unmatched[0]} coordinates. If their volumes match all the "
            f"same, give each tile those of the first, with assign_coords."
        )
    return first.drop_vars(differing)


def _has_coordinate(array: xr.DataArray, name: Hashable, expected: xr.Variable) -> bool:
    own = array.coords.variables.get(name)
    if own is None or own.dims != expected.dims:
        return False
    if own.dtype.kind == expected.dtype.kind == "f":
        is_same_unit = own.attrs.get("units") == expected.attrs.get("units")
        return is_same_unit and np.allclose(own, expected, 1e-9, 1e-6, equal_nan=True)
    return bool(own.equals(expected))


def _is_same(first: Any, second: Any) -> bool:
    """Compare attributes, which may nest arrays and NaN."""
    from dask.base import tokenize

    return first is second or tokenize(first) == tokenize(second)


def _merge_label_tables(tiles: list[xr.DataArray]) -> dict[str, Any]:
    """Join the tiles' names and colours. A number must have the same name in each."""
    merged: dict[str, dict[Any, dict[str, Any]]] = {}
    for tile in filter(meaning.is_labels, tiles):
        for key in ("properties", "colors"):
            for entry in tile.attrs.get(meaning.LABEL_ATTRIBUTE, {}).get(key) or ():
                known = merged.setdefault(key, {}).setdefault(entry.get("label-value"), {})
                if len(names := {each["name"] for each in (known, entry) if "name" in each}) > 1:
                    raise ValueError(
                        f"The label {entry.get('label-value')} is called {sorted(names)} in "
                        "different tiles. Renumber the labels, so that a number means one thing."
                    )
                known.update(entry | known)
    return {key: list(entries.values()) for key, entries in merged.items()}


def _find_shared_spaces(arrays: list[xr.DataArray], frame: WorldFrame) -> dict[str, Space]:
    indexes = [get_index(array) for array in arrays]
    return {
        name: space
        for name, space in indexes[0].spaces.items()
        if all(
            not index.frame.find_conflict(frame)
            and name in index.spaces
            and space.agrees_with(index.spaces[name])
            for index in indexes
        )
    }
