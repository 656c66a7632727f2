"""Put an index on an array, and keep ``attrs["affines"]`` consistent with the index."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats, as_affine
from xvox.model.extra_coordinates import mark_volume_coordinates, shift_slice_times
from xvox.model.frame import ATTRIBUTE, Space, SpaceMatrices, WorldFrame
from xvox.model.index import VoxelToWorldIndex
from xvox.model.indexing import GEOMETRY_NAMES, AxisCoordinates
from xvox.model.meaning import get_marks
from xvox.model.properties import get_index
from xvox.model.time import with_pose_time_index
from xvox.model.vectors import MEASUREMENT, find_component_dim, with_component_index

CORE_DIMS = ("time", "pose", *VOXEL_DIMS)


def sort_dims(dims: Sequence[Hashable]) -> tuple[Hashable, ...]:
    return tuple(sorted(dims, key=lambda dim: CORE_DIMS.index(dim) if dim in CORE_DIMS else -1))


def make_regular_index(
    shape: Sequence[int],
    affine: Floats,
    frame: WorldFrame,
    spaces: Mapping[str, Space] | None = None,
) -> VoxelToWorldIndex:
    """Return an index whose labels are the array positions."""
    sizes = zip(VOXEL_DIMS, shape, strict=True)
    labels = {dim: AxisCoordinates((dim,), np.arange(size)) for dim, size in sizes}
    return VoxelToWorldIndex(affine, labels, frame, spaces)


def assemble(
    variable: xr.Variable,
    index: VoxelToWorldIndex,
    coords: Mapping[Hashable, Any],
    name: Hashable | None = None,
    attrs: Mapping[Hashable, Any] | None = None,
) -> xr.DataArray:
    array = xr.DataArray(variable.data, dims=variable.dims, coords=coords, attrs=attrs)
    # Set afterwards, since xarray would take a dask array's key for a missing name.
    array.name = name
    array.encoding = dict(variable.encoding)
    return with_index(array, index)


def assemble_like(array: xr.DataArray, data: Any, index: VoxelToWorldIndex) -> xr.DataArray:
    """Return an array like the canonical ``array``, with new voxels and a new geometry."""
    replaced = set(GEOMETRY_NAMES)
    coords = {
        name: coordinate
        for name, coordinate in array.coords.variables.items()
        if name not in replaced and replaced.isdisjoint(coordinate.dims)
    }
    dims = (*(dim for dim in array.dims if dim not in replaced), *index.sizes)
    variable = xr.Variable(dims, data, encoding=get_marks(array))
    return assemble(variable, index, coords, array.name, array.attrs)


def drop_geometry(array: xr.DataArray) -> xr.DataArray:
    return array.drop_vars(GEOMETRY_NAMES, errors="ignore")


def with_index(array: xr.DataArray, index: VoxelToWorldIndex) -> xr.DataArray:
    """Replace the array's geometry by ``index``, and the spaces in attrs by those of ``index``."""
    index = index.replace(spaces={n: Space(s.matrix, s.frame) for n, s in index.spaces.items()})
    # The old index may have a selected pose that the new one lacks.
    old = array.xindexes.get("z")
    former = old.labels if isinstance(old, VoxelToWorldIndex) else {}
    bare = array.drop_vars([*(former | index.labels), *WORLD_AXES], errors="ignore")
    bare = with_component_index(with_pose_time_index(bare))
    bare = shift_slice_times(mark_volume_coordinates(bare))
    placed = bare.assign_coords(xr.Coordinates.from_xindex(index))
    if index.spaces or ATTRIBUTE in array.attrs:
        placed.attrs = {**array.attrs, ATTRIBUTE: make_spaces_attr(index)}
    return placed


def drop_stale_measurement(array: xr.DataArray) -> xr.DataArray:
    """Drop a NRRD file's measurement space once the components are expressed in the world."""
    dim = find_component_dim(array)
    if dim is None or str(array[dim].attrs.get("frame")) != "world":
        return array
    index = get_geometry(array)
    spaces = {name: space for name, space in index.spaces.items() if name != MEASUREMENT}
    return with_index(array, index.replace(spaces=spaces))


def with_axes_from(
    array: xr.DataArray, order: Sequence[str], index: VoxelToWorldIndex
) -> xr.DataArray:
    """Rename the axes in ``order`` to k, j and i, and give the result the geometry ``index``."""
    bare = array.drop_vars([*index.labels, *WORLD_AXES])
    bare = bare.rename({old: new for old, new in zip(order, VOXEL_DIMS, strict=True) if old != new})
    return with_index(bare.transpose(*sort_dims(bare.dims)), index)


def make_spaces_attr(index: VoxelToWorldIndex) -> SpaceMatrices:
    return SpaceMatrices({name: space.matrix.copy() for name, space in index.spaces.items()})


def get_geometry(array: xr.DataArray) -> VoxelToWorldIndex:
    """Return the array's index, including the spaces that the user has put in attrs."""
    return merge_attr_spaces(array.attrs, get_index(array))


def merge_attr_spaces(attrs: Mapping[Hashable, Any], index: VoxelToWorldIndex) -> VoxelToWorldIndex:
    entries = attrs.get(ATTRIBUTE, {})
    if not isinstance(entries, Mapping):
        raise TypeError(f"attrs[{ATTRIBUTE!r}] must be a dict of matrices by name.")
    spaces = dict(index.spaces)
    for name, entry in entries.items():
        if name in spaces and spaces[name].has_had(entry):
            continue
        if name in spaces and isinstance(entries, SpaceMatrices) and entries.is_untouched(name):
            warn(
                f"attrs[{ATTRIBUTE!r}] was copied from an array that has another matrix for "
                f"{name!r}. This array keeps its own; to replace it, assign a plain dict."
            )
            continue
        frame = spaces[name].frame if name in spaces else WorldFrame(index.frame.units)
        matrix = _parse_space_matrix(f"attrs[{ATTRIBUTE!r}][{name!r}]", entry, index)
        spaces[name] = Space(matrix, frame)
    return index.replace(spaces=spaces)


def _parse_space_matrix(name: str, entry: Any, index: VoxelToWorldIndex) -> Floats:
    """The user may have stored a stack of matrices before or after selecting poses."""
    matrix = as_affine(entry, name)
    if matrix.ndim == 2:
        return matrix
    candidates = [matrix] if matrix.shape == index.voxel_to_world.shape else []
    if index.pose_rows is not None and len(matrix) == index.poses_before_selection:
        candidates.append(matrix[index.pose_rows.values])
    if not candidates or not np.array_equal(candidates[0], candidates[-1]):
        raise ValueError(
            f"{name} has {len(matrix)} matrices, and it is not clear which pose each is for. Set "
            "it on an array from ensure_voxeldata, with one per pose, and call that again."
        )
    return candidates[0]


def to_canonical(array: xr.DataArray) -> xr.DataArray:
    """Return the array with all of k, j and i, ordered dimensions, and up-to-date spaces."""
    index = get_geometry(array)
    scalars = [dim for dim in VOXEL_DIMS if not index.labels[dim].dims]
    index = index.with_labels(
        {dim: AxisCoordinates.along(dim, index.labels[dim].values) for dim in scalars}
    )
    bare = array.drop_vars([*index.labels, *WORLD_AXES])
    # expand_dims makes a dimension of a scalar pose without telling the index.
    if "pose" in array.dims and "pose" in index.labels and not index.labels["pose"].dims:
        labels = index.labels | {"pose": AxisCoordinates.along("pose", index.labels["pose"].values)}
        index = index.replace(index.voxel_to_world[np.newaxis], labels)
    if missing := [dim for dim in scalars if dim not in bare.dims]:
        bare = bare.expand_dims(missing)
    order = sort_dims(bare.dims)
    return with_index(bare if bare.dims == order else bare.transpose(*order), index)
