"""Check an array against the VoxelData model, and repair what can be repaired."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import DTypeLike

from xvox.geometry.affines import VOXEL_DIMS, column_norms
from xvox.model.assemble import CORE_DIMS, get_geometry, sort_dims, to_canonical
from xvox.model.index import VoxelToWorldIndex
from xvox.model.properties import (
    MAKE_REGULAR,
    find_geometry_fault,
    find_uniform_step,
    get_index,
    get_numeric_coords,
)
from xvox.model.time import find_time_faults, with_time_defaults

_VELOCITY_ATTRS = ("transmit_frequency", "beamforming_sound_velocity")


def validate_voxeldata(
    data: xr.DataArray,
    *,
    require_time: bool = False,
    require_unchunked_time: bool = False,
    require_uniform_time: bool = False,
    uniformity_tolerance: float = 0.01,
    allow_pose: bool = True,
    allow_extra_dims: bool = True,
    require_regular_spacing: bool = False,
    regular_spacing_tolerance: float = 0.01,
    regular_spacing_dims: str | Sequence[Hashable] = "space",
    require_velocity_attrs: bool = False,
    require_dtype: DTypeLike | None = None,
) -> None:
    """Raise a ValueError that lists every way in which ``data`` breaks the VoxelData model.

    Parameters
    ----------
    require_time, require_unchunked_time, require_uniform_time : bool
        Demand a time dimension; one in a single dask chunk; one with even steps.
    uniformity_tolerance, regular_spacing_tolerance : float
        How far a step may be from the median step, as a fraction of it.
    allow_pose, allow_extra_dims : bool
    require_regular_spacing : bool
        Demand even steps along ``regular_spacing_dims``: ``"space"``, ``"core"`` (with time and
        pose), ``"all"``, or names.
    require_velocity_attrs : bool
        Demand the attributes ``transmit_frequency`` and ``beamforming_sound_velocity``.
    require_dtype : dtype, optional
        A dtype, or a kind such as ``np.complexfloating``. If only this fails, it is a TypeError.

    Examples
    --------
    >>> validate_voxeldata(xr.DataArray(np.zeros((2, 2, 2)), dims=("k", "j", "i")))
    Traceback (most recent call last):
    ValueError: This is not a valid VoxelData array:
    - It has no VoxelToWorldIndex, ...
    """
    require_dataarray(data)
    faults = [*_find_dimension_faults(data), *_find_geometry_faults(data), *find_time_faults(data)]
    if (require_time or require_unchunked_time or require_uniform_time) and "time" not in data.dims:
        faults.append("It has no time dimension.")
    if require_unchunked_time and len(data.variable.chunksizes.get("time", ())) > 1:
        faults.append("Its time is split into chunks. Use chunk(time=-1).")
    if require_uniform_time:
        faults += _find_uneven_steps(data, ["time"], uniformity_tolerance)
    if require_regular_spacing:
        dims = _parse_dims(data, regular_spacing_dims)
        faults += _find_uneven_steps(data, dims, regular_spacing_tolerance)
    if not allow_pose and "pose" in data.dims:
        faults.append("It has a pose dimension. Select a pose, or use consolidate_poses.")
    if not allow_extra_dims and (extra := [dim for dim in data.dims if dim not in CORE_DIMS]):
        faults.append(f"It has the extra dimensions {extra}. Select from them with isel.")
    if require_velocity_attrs and (absent := [n for n in _VELOCITY_ATTRS if n not in data.attrs]):
        faults.append(f"It lacks the attributes {absent}.")
    kind = ValueError if faults else TypeError
    if require_dtype is not None and not np.issubdtype(data.dtype, require_dtype):
        wanted = getattr(require_dtype, "__name__", require_dtype)
        faults.append(f"Its dtype is {data.dtype}, not {wanted}. Convert it with astype.")
    if faults:
        raise kind("\n- ".join(["This is not a valid VoxelData array:", *faults]))


def ensure_voxeldata(data: xr.DataArray, **requirements: Any) -> xr.DataArray:
    """Return ``data`` in canonical form, or raise as `validate_voxeldata` does with these options.

    Dimensions are put in order, a k, j or i that a scalar selection removed comes back with
    length 1, poses share a 1-D time, and missing time attributes get defaults, with a warning.
    """
    require_dataarray(data)
    data = with_time_defaults(data)
    if find_geometry_fault(data) is None and not any(_find_space_faults(data)):
        data = to_canonical(data)
    validate_voxeldata(data, **requirements)
    return data


def require_voxels(array: xr.DataArray) -> xr.DataArray:
    if not array.size:
        raise ValueError(f"This array has no voxels: {dict(array.sizes)}. Widen the selection.")
    return array


def require_dataarray(data: object) -> None:
    if not isinstance(data, xr.DataArray):
        raise TypeError(
            f"Expected an xarray.DataArray, not {type(data).__name__}. "
            "Build one with xvox.create_voxeldata."
        )


def _find_dimension_faults(array: xr.DataArray) -> Iterator[str]:
    if missing := [dim for dim in VOXEL_DIMS if dim not in array.dims]:
        yield f"It lacks the dimensions {missing}. ensure_voxeldata restores scalar ones."
    if array.dims != (order := sort_dims(array.dims)):
        yield f"Its dimensions are {array.dims}, not {order}. ensure_voxeldata reorders them."
    if empty := [dim for dim, size in array.sizes.items() if not size]:
        yield f"Its dimensions {empty} are empty."


def _find_geometry_faults(array: xr.DataArray) -> Iterator[str]:
    if fault := find_geometry_fault(array):
        yield fault
        return
    index = get_index(array)
    for dim in VOXEL_DIMS:
        if not index.labels[dim].sense:
            yield f"Its {dim} labels neither strictly ascend nor descend. Use sortby({dim!r})."
    if "pose" in array.dims:
        yield from _find_pose_faults(index)
    yield from _find_space_faults(array)


def _find_space_faults(array: xr.DataArray) -> Iterator[str]:
    try:
        get_geometry(array)
    except (TypeError, ValueError) as error:
        yield str(error)


def _find_pose_faults(index: VoxelToWorldIndex) -> Iterator[str]:
    if index.voxel_to_world.ndim != 3:
        yield "It has a pose dimension, but not one affine per pose. Build it with stack_poses."
        return
    if index.labels["pose"].sense != 1:
        yield "Its pose labels do not strictly increase. Use sortby('pose')."
    norms = column_norms(index.voxel_to_world)
    if not np.allclose(norms, norms[:1], rtol=1e-6, atol=0):
        sizes = f"from {norms.min(axis=0).tolist()} to {norms.max(axis=0).tolist()}"
        yield f"Its poses have different voxel sizes, {sizes}. Resample them first."


def _parse_dims(array: xr.DataArray, names: str | Sequence[Hashable]) -> Sequence[Hashable]:
    groups = {"space": VOXEL_DIMS, "core": CORE_DIMS, "all": array.dims}
    if isinstance(names, str) and names in groups:
        return groups[names]
    dims = [names] if isinstance(names, str) else names
    if unknown := [dim for dim in dims if dim not in array.dims]:
        raise ValueError(f"regular_spacing_dims must be in {[*groups, *array.dims]}: {unknown}.")
    return dims


def _find_uneven_steps(
    array: xr.DataArray, dims: Sequence[Hashable], tolerance: float
) -> Iterator[str]:
    for dim in dims:
        if array.sizes.get(dim, 0) < 2:
            continue
        columns = get_numeric_coords(array, dim)
        if any(find_uniform_step(column, tolerance) is None for column in columns):
            remedy = MAKE_REGULAR if dim in VOXEL_DIMS else "Select an even run, or use interp."
            yield f"Its {dim} steps differ by more than {100 * tolerance:g}%. {remedy}"
