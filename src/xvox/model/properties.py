"""Read the grid, origin, spacing, direction and orientation of an array from its index."""

from collections.abc import Hashable

import numpy as np
import xarray as xr

from xvox.geometry.affines import (
    VOXEL_DIMS,
    WORLD_AXES,
    Floats,
    column_norms,
    make_scaling,
    transform_points,
    unit_columns,
)
from xvox.geometry.grid import Grid
from xvox.model.index import VoxelToWorldIndex
from xvox.orientation.report import OrientationReport, make_report
from xvox.orientation.rules import check_alignment, check_shear, check_units
from xvox.orientation.vocabulary import AxisAnatomy, derive_anatomy

MAKE_REGULAR = "da.vox.resample() makes the grid regular."
_REBUILD = (
    "If an operation dropped the geometry, result.vox.restore_geometry(original) brings it back. "
    "Otherwise use xvox.open or xvox.create_voxeldata."
)


def find_geometry_fault(array: xr.DataArray) -> str | None:
    """Return why the array has no usable geometry, or None if it has one."""
    indexes = array.xindexes
    index = indexes.get("z")
    if not isinstance(index, VoxelToWorldIndex):
        return f"It has no VoxelToWorldIndex, so its voxels have no place. {_REBUILD}"
    for name, labels in index.labels.items():
        if labels.dims not in ((), (name,)):
            return f"It holds scattered points along {labels.dims}, not a grid. Use its z, y, x."
        if name not in array.coords or (
            indexes.get(name) is not index
            and not np.array_equal(array[name].values.ravel(), labels.values.ravel())
        ):
            return f"Its {name} labels are not those that its geometry was made for. {_REBUILD}"
    return None


def get_index(array: xr.DataArray) -> VoxelToWorldIndex:
    if fault := find_geometry_fault(array):
        raise ValueError(f"This is not a VoxelData array. {fault}")
    index = array.xindexes["z"]
    assert isinstance(index, VoxelToWorldIndex)
    return index


def _get_single_affine(index: VoxelToWorldIndex, wanted: str) -> Floats:
    if index.voxel_to_world.ndim > 2:
        raise ValueError(
            f"Each pose has its own {wanted}. Select one first, as in isel(pose=0), or merge them "
            "with xvox.consolidate_poses or, if their steps are uneven, da.vox.resample()."
        )
    return index.voxel_to_world


def _get_first_labels(index: VoxelToWorldIndex) -> list[int]:
    if empty := [dim for dim in VOXEL_DIMS if not index.labels[dim].values.size]:
        raise ValueError(f"This array has no voxels: {empty[0]} is empty. Widen the selection.")
    return [int(index.labels[dim].values.flat[0]) for dim in VOXEL_DIMS]


def get_label_steps(index: VoxelToWorldIndex) -> tuple[list[int], list[int]]:
    """Return the steps of the k, j and i labels, and their first values."""
    steps = {dim: step for dim in VOXEL_DIMS if (step := index.labels[dim].step)}
    if uneven := [dim for dim in VOXEL_DIMS if dim not in steps]:
        raise ValueError(
            f"This needs a regular grid, but the {uneven[0]} labels are unevenly spaced. "
            f"{MAKE_REGULAR}"
        )
    return list(steps.values()), _get_first_labels(index)


def is_regular(array: xr.DataArray) -> bool:
    index = get_index(array)
    return index.voxel_to_world.ndim == 2 and all(index.labels[dim].step for dim in VOXEL_DIMS)


def get_grid(array: xr.DataArray) -> Grid:
    """Return the regular grid, with an affine that maps array positions instead of labels."""
    index = get_index(array)
    shape = tuple(index.labels[dim].values.size for dim in VOXEL_DIMS)
    return Grid(shape, _get_single_affine(index, "grid") @ make_scaling(*get_label_steps(index)))


def get_numeric_coords(array: xr.DataArray, dim: Hashable) -> list[Floats]:
    """Return the coordinate of ``dim``, once per pose if it has poses, or [] if not numeric."""
    coordinate = array[dim].variable
    if coordinate.dtype.kind not in "iuf" or not coordinate.size:
        return []
    return list(coordinate.transpose(..., dim).values.astype(float).reshape(-1, array.sizes[dim]))


def get_origin(array: xr.DataArray) -> dict[Hashable, float]:
    index = get_index(array)
    world = transform_points(_get_single_affine(index, "origin"), _get_first_labels(index))
    others = {dim: get_numeric_coords(array, dim) for dim in array.dims if dim not in VOXEL_DIMS}
    firsts = {dim: float(values[0][0]) for dim, values in others.items() if values}
    return firsts | dict(zip(WORLD_AXES, world.tolist(), strict=True))


def find_uniform_step(values: Floats | None, tolerance: float = 0.01) -> float | None:
    """Return the median step if every step is within the fraction ``tolerance`` of it."""
    if values is None or len(values) < 2:
        return None
    steps = np.diff(values)
    median = float(np.median(steps))
    return median if (np.abs(steps - median) <= tolerance * abs(median)).all() else None


def get_spacing(array: xr.DataArray) -> dict[Hashable, float | None]:
    index = get_index(array)
    spacing = {
        dim: find_uniform_step(next(iter(get_numeric_coords(array, dim)), None))
        for dim in array.dims
        if dim not in VOXEL_DIMS
    }
    norms = column_norms(index.voxel_to_world).reshape(-1, 3)[0]
    for dim, norm in zip(VOXEL_DIMS, norms.tolist(), strict=True):
        step = index.labels[dim].step
        spacing[dim] = None if step is None else abs(step) * norm
    return spacing


def get_pose_directions(index: VoxelToWorldIndex) -> Floats:
    senses = [index.labels[dim].sense or 1 for dim in VOXEL_DIMS]
    return unit_columns(index.voxel_to_world) * senses + 0.0


def get_direction(array: xr.DataArray) -> Floats:
    index = get_index(array)
    if shuffled := [dim for dim in VOXEL_DIMS if not index.labels[dim].sense]:
        raise ValueError(f"{shuffled[0]} has no direction: its labels are shuffled. Use sortby.")
    _get_single_affine(index, "direction")
    return get_pose_directions(index)


def _derive_axis_anatomy(index: VoxelToWorldIndex) -> dict[str, AxisAnatomy]:
    """An axis has a term if all poses agree on it; its angle is that of the worst pose."""
    directions = get_pose_directions(index).reshape(-1, 3, 3)
    poses = [derive_anatomy(direction, index.frame.terms, VOXEL_DIMS) for direction in directions]
    return {
        dim: max(pose[dim] for pose in poses)
        for dim in VOXEL_DIMS
        if index.labels[dim].sense
        and all(dim in pose for pose in poses)
        and len({pose[dim].term for pose in poses}) == 1
    }


def get_orientation(array: xr.DataArray) -> dict[str, str]:
    return {dim: found.term for dim, found in _derive_axis_anatomy(get_index(array)).items()}


def report_orientation(array: xr.DataArray) -> OrientationReport:
    index = get_index(array)
    findings = [
        *check_alignment(_derive_axis_anatomy(index)),
        *check_shear(get_pose_directions(index), VOXEL_DIMS),
        *check_units(index.frame.units),
    ]
    return make_report(get_orientation(array), index.frame.evidence, VOXEL_DIMS, findings)
