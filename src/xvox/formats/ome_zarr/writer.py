"""Write an OME-Zarr 0.5 pyramid."""

from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import dask.array
import numpy as np
import xarray as xr
import zarr
from dask.system import CPU_COUNT

from xvox.bricks.halve import aligned_chunks, as_dask, halve
from xvox.bricks.layout import BRICK
from xvox.formats.ome_zarr import extension
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, scaling, unit_columns
from xvox.geometry.grid import Grid
from xvox.geometry.units import spelled_name
from xvox.model.frame import WorldFrame
from xvox.model.placement import grid_of, index_of, uniform_step
from xvox.model.timing import DURATION, TIME_ATTRS, UNKNOWN_UNITS
from xvox.orientation.derive import derive_anatomy, nearest_world_axes
from xvox.orientation.rules import check_alignment

_TASK_EDGE = 4 * BRICK


def write(array: xr.DataArray, folder: Path) -> None:
    """Write a canonical VoxelData array into an empty folder."""
    grid, frame = grid_of(array), index_of(array).frame
    others = _other_dims(array)
    array = array.transpose(*others, *VOXEL_DIMS)
    axes = [_other_axis(array, dim) for dim in others] + _space_axes(grid, frame)
    coords = {str(dim): _coord_json(array, dim) for dim in others}
    steps, starts = _other_transform(array, others)
    data, level = as_dask(array.data), _axis_aligned(grid)
    datasets: list[dict[str, Any]] = []
    if data.dtype == bool:
        data = data.astype(np.uint8)
    while True:
        path = str(len(datasets))
        stored = _write_level(data, folder / path, [axis["name"] for axis in axes])
        transforms = [
            {"type": "scale", "scale": [*steps, *level.spacing.tolist()]},
            {
                "type": "translation",
                "translation": [*starts, *level.index_to_world[:3, 3].tolist()],
            },
        ]
        datasets.append({"path": path, "coordinateTransformations": transforms})
        if (factors := level.halving_factors(BRICK)) is None:
            break
        data, level = halve(stored, factors), level.coarsened(factors)
    multiscale = {
        "name": str(array.name or "image"),
        "type": "mean",
        "axes": axes,
        "datasets": datasets,
    }
    ours = extension.Extension(grid.index_to_world, frame.terms, coords, index_of(array).spaces)
    # Last, so that an interrupted write leaves nothing that opens.
    attributes: dict[str, Any] = {
        "ome": {"version": "0.5", "multiscales": [multiscale]},
        extension.KEY: ours.to_json(multiscale),
    }
    zarr.create_group(folder, attributes=attributes)


def _write_level(data: Any, folder: Path, names: list[str]) -> Any:
    """Write whole chunks per task, and return the level as read back."""
    leading = (1,) * (data.ndim - 3)
    chunks = (*leading, *(min(size, BRICK) for size in data.shape[-3:]))
    dtype = data.dtype.newbyteorder("=")
    target: Any = zarr.create_array(
        folder, shape=data.shape, dtype=dtype, chunks=chunks, dimension_names=names
    )
    aligned = tuple(map(aligned_chunks, data.chunks, chunks))
    # Our own pool, so that after a failure no thread is still writing when the draft is removed.
    with ThreadPoolExecutor(dask.config.get("num_workers", None) or CPU_COUNT) as pool:
        dask.array.store(data.rechunk(aligned), target, lock=False, pool=pool)
    return dask.array.from_array(target, (*leading, *(_TASK_EDGE,) * 3), name=False)


def _other_dims(array: xr.DataArray) -> list[Hashable]:
    extra = [dim for dim in array.dims if dim not in ("time", *VOXEL_DIMS)]
    if len(extra) > 1:
        raise ValueError(
            f"OME-Zarr holds time and one channel axis, not {extra}. Select from them with isel."
        )
    return ["time", *extra] if "time" in array.dims else extra


def _other_axis(array: xr.DataArray, dim: Hashable) -> dict[str, Any]:
    if dim != "time":
        return {"name": "c", "type": "channel"}
    unit = array.coords["time"].attrs["units"]
    return {"name": "t", "type": "time"} | _unit_key(None if unit == UNKNOWN_UNITS else unit)


def _unit_key(unit: str | None) -> dict[str, str]:
    return {} if unit is None else {"unit": spelled_name(unit)}


def _space_axes(grid: Grid, frame: WorldFrame) -> list[dict[str, Any]]:
    """RFC-4 allows a term only where the axis is roughly aligned with it."""
    anatomy = derive_anatomy(unit_columns(grid.index_to_world), frame.terms, WORLD_AXES)
    oblique = {found.axis for found in check_alignment(anatomy)}
    axes: list[dict[str, Any]] = []
    for name in WORLD_AXES:
        axes.append({"name": name, "type": "space", **_unit_key(frame.units)})
        if name in anatomy and name not in oblique:
            axes[-1]["orientation"] = {"type": "anatomical", "value": anatomy[name].term}
    return axes


def _axis_aligned(grid: Grid) -> Grid:
    """The nearest grid with positive scales, each axis measured along its own term."""
    direction = unit_columns(grid.index_to_world)
    rows = nearest_world_axes(direction)
    starts = grid.index_to_world[rows, 3] * np.copysign(1, direction[rows, range(3)])
    return Grid(grid.shape, scaling(grid.spacing, starts + 0.0))


def _other_transform(array: xr.DataArray, dims: list[Hashable]) -> tuple[list[float], list[float]]:
    steps, starts = [1.0] * len(dims), [0.0] * len(dims)
    if "time" in dims:
        time = array.coords["time"]
        step = uniform_step(time.values) if time.size > 1 else time.attrs[DURATION]
        if step is None:
            raise ValueError("OME-Zarr needs evenly spaced times. Select some that are.")
        steps[0], starts[0] = float(step), float(time[0])
    return steps, starts


def _coord_json(array: xr.DataArray, dim: Hashable) -> dict[str, Any]:
    if dim not in array.coords:
        return {"values": None, "attrs": {}}
    coord = array.coords[dim]
    values = coord.values.tolist()
    if (
        not all(isinstance(value, str | int | float) for value in values)
        or coord.dtype.kind in "mM"
    ):
        raise ValueError(f"The {dim} labels must be numbers or text to be saved. Convert them.")
    attrs = {key: np.asarray(coord.attrs[key]).item() for key in TIME_ATTRS if key in coord.attrs}
    return {"values": values, "attrs": attrs}
