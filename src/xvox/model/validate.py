"""Check an array against the VoxelData model, and repair what can be repaired."""

from collections.abc import Hashable, Iterable, Iterator
from numbers import Real

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, column_norms
from xvox.model.index import VoxelToWorldIndex
from xvox.model.labels import Labels
from xvox.model.placement import geometry_fault, index_of
from xvox.model.timing import DURATION, REFERENCE, REFERENCES, TIME_ATTRS, default_duration

CORE_DIMS = ("time", "pose", *VOXEL_DIMS)


def canonical_order(dims: Iterable[Hashable]) -> tuple[Hashable, ...]:
    return tuple(sorted(dims, key=lambda dim: CORE_DIMS.index(dim) if dim in CORE_DIMS else -1))


def validate_voxeldata(data: xr.DataArray) -> None:
    """Raise a ValueError that lists every way in which ``data`` breaks the VoxelData model.

    Examples
    --------
    >>> validate_voxeldata(xr.DataArray(np.zeros((2, 2, 2)), dims=("k", "j", "i")))
    Traceback (most recent call last):
    ValueError: This is not a valid VoxelData array:
    - It has no VoxelToWorldIndex, ...
    """
    _require_dataarray(data)
    faults = [*_dimension_faults(data), *_geometry_faults(data), *_time_faults(data)]
    if faults:
        raise ValueError("\n- ".join(["This is not a valid VoxelData array:", *faults]))


def ensure_voxeldata(data: xr.DataArray) -> xr.DataArray:
    """Return ``data`` in canonical form, or raise as `validate_voxeldata` does.

    Dimensions are put in order, a k, j or i that a scalar selection removed comes back with
    length 1, and missing time attributes get defaults, with a warning.
    """
    _require_dataarray(data)
    if geometry_fault(data) is None:
        data = with_voxel_dims(data)
    data = _with_time_attrs(data)
    validate_voxeldata(data)
    return data


def with_voxel_dims(array: xr.DataArray) -> xr.DataArray:
    """``array`` with all of k, j and i, and its dimensions in canonical order."""
    index = index_of(array)
    scalars = [dim for dim in VOXEL_DIMS if not index.labels[dim].dims]
    if scalars:
        restored = index.with_labels(
            {dim: Labels((dim,), index.labels[dim].values.reshape(1)) for dim in scalars}
        )
        bare = array.drop_vars([*index.labels, *WORLD_AXES])
        bare = bare.expand_dims([dim for dim in scalars if dim not in bare.dims])
        array = bare.assign_coords(restored.to_coordinates())
    order = canonical_order(array.dims)
    return array if array.dims == order else array.transpose(*order)


def _require_dataarray(data: object) -> None:
    if not isinstance(data, xr.DataArray):
        raise TypeError(
            f"Expected an xarray.DataArray, not {type(data).__name__}. "
            "Build one with xvox.create_voxeldata."
        )


def _with_time_attrs(array: xr.DataArray) -> xr.DataArray:
    if "time" not in array.dims or "time" not in array.coords:
        return array
    time = array.coords["time"].variable
    missing = [name for name in TIME_ATTRS if name not in time.attrs]
    if not missing or time.dtype.kind not in "iuf":
        return array
    duration = default_duration(time.transpose("time", ...).values)
    defaults = {"units": "s", REFERENCE: "start", DURATION: duration}
    filled = {name: defaults[name] for name in missing if defaults[name] is not None}
    if filled:
        warn(f"The time coordinate lacks attributes; assuming {filled}.")
    return array.assign_coords(time=(time.dims, time.values, time.attrs | filled))


def _dimension_faults(array: xr.DataArray) -> Iterator[str]:
    if missing := [dim for dim in VOXEL_DIMS if dim not in array.dims]:
        yield f"It lacks the dimensions {missing}. ensure_voxeldata restores scalar ones."
    if array.dims != (order := canonical_order(array.dims)):
        yield f"Its dimensions are {array.dims}, not {order}. ensure_voxeldata reorders them."
    if empty := [dim for dim, size in array.sizes.items() if not size]:
        yield f"Its dimensions {empty} are empty."


def _geometry_faults(array: xr.DataArray) -> Iterator[str]:
    if fault := geometry_fault(array):
        yield fault
        return
    index = index_of(array)
    for dim in VOXEL_DIMS:
        if not index.labels[dim].sense:
            yield f"Its {dim} labels neither strictly ascend nor descend. Use sortby({dim!r})."
    if "pose" in array.dims:
        yield from _pose_faults(index)


def _pose_faults(index: VoxelToWorldIndex) -> Iterator[str]:
    if index.voxel_to_world.ndim != 3:
        yield "It has a pose dimension, but not one voxel-to-world affine per pose."
        return
    if index.labels["pose"].sense != 1:
        yield "Its pose labels do not strictly increase. Use sortby('pose')."
    norms = column_norms(index.voxel_to_world)
    if not np.allclose(norms, norms[:1], rtol=1e-6, atol=0):
        yield f"Its poses have different voxel sizes: {norms.tolist()}."


def _time_faults(array: xr.DataArray) -> Iterator[str]:
    if "time" not in array.dims:
        return
    if "time" not in array.coords:
        yield "Its time dimension has no coordinate."
        return
    time = array.coords["time"].variable
    if time.dims != (dims := ("time", "pose") if "pose" in array.dims else ("time",)):
        yield f"Its time coordinate has dimensions {time.dims}, not {dims}."
    elif time.dtype.kind not in "iuf" or not np.isfinite(time.values).all():
        yield "Its timestamps are not all finite numbers."
    elif not (time.values[1:] > time.values[:-1]).all():
        yield "Its timestamps do not strictly increase."
    if missing := [name for name in TIME_ATTRS if name not in time.attrs]:
        yield f"Its time coordinate lacks the attributes {missing}."
    if (reference := time.attrs.get(REFERENCE, "start")) not in REFERENCES:
        yield f"Its {REFERENCE} is {reference!r}, not one of {REFERENCES}."
    duration = time.attrs.get(DURATION, 1.0)
    if not (isinstance(duration, Real) and 0 < float(duration) < np.inf):
        yield f"Its {DURATION} is {duration!r}, not a positive number."
