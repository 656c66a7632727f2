"""Build a VoxelData array from plain values, and check the arguments that give its geometry."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from xvox._compat.dask import refuse_query_planning
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats, as_affine, compose
from xvox.geometry.units import to_short_name
from xvox.model.assemble import CORE_DIMS, assemble, merge_attr_spaces, sort_dims
from xvox.model.frame import WorldFrame
from xvox.model.index import VoxelToWorldIndex
from xvox.model.indexing import AxisCoordinates
from xvox.model.time import DURATION, REFERENCE, make_time_coordinate
from xvox.model.validate import validate_voxeldata
from xvox.multiscale.on_disk import keep_lazy
from xvox.orientation.vocabulary import parse_world_terms

_Triple = ArrayLike | Mapping[str, float]


def create_voxeldata(
    data: Any,
    *,
    dims: Sequence[Hashable],
    voxel_to_world: ArrayLike | None = None,
    spacing: _Triple | None = None,
    origin: _Triple | None = None,
    direction: ArrayLike | None = None,
    units: str | None = "mm",
    orientation: str | Mapping[str, str | None] | None = None,
    k: ArrayLike | None = None,
    j: ArrayLike | None = None,
    i: ArrayLike | None = None,
    pose: ArrayLike | None = None,
    time: ArrayLike | None = None,
    dt: float | None = None,
    t0: ArrayLike = 0.0,
    volume_acquisition_reference: str = "start",
    volume_acquisition_duration: float | None = None,
    extra_coords: Mapping[Hashable, Any] | None = None,
    name: Hashable | None = None,
    attrs: Mapping[Hashable, Any] | None = None,
) -> xr.DataArray:
    """Give an array a place in the world. No voxel is copied or read.

    Parameters
    ----------
    data : array
        A dask array, a Zarr array or an HDF5 dataset stays lazy, so its file must stay open.
    dims : sequence of names
        One per axis of ``data``, in any order. Missing ones of k, j, i get length 1.
    voxel_to_world : (4, 4) or (pose, 4, 4) array, optional
        Maps labels (k, j, i, 1) to (z, y, x, 1). Give this or ``spacing``.
    spacing, origin, direction : optional
        Steps along k, j, i; the world (z, y, x) of label 0, which is 0 by default; and the
        voxel axes as unit columns, which is the identity by default.
    units : str or None
        The unit of z, y and x; None if unknown.
    orientation : str or dict, optional
        Where the world's x, y and z point, as in ``"RAS"``, or RFC-4 terms by world axis.
    k, j, i, pose : integer arrays, optional
        Labels, 0 to n - 1 by default.
    time, dt, t0 : optional
        Timestamps in seconds, or their step and start. With poses, ``time`` may be
        (time, pose) and ``t0`` one per pose. The attributes of a ``time`` DataArray win.
    volume_acquisition_reference : {"start", "center", "end"}
        The moment of a volume's acquisition that its timestamp marks.
    volume_acquisition_duration : float, optional
        By default the time step, or the smallest gap between poses.
    extra_coords, name, attrs : optional
        Passed on to the DataArray. ``attrs["affines"]`` names reference spaces.

    Returns
    -------
    xarray.DataArray
        With dimensions (..., time, pose, k, j, i).

    Examples
    --------
    >>> da = create_voxeldata(np.zeros((2, 3, 4)), dims="kji", spacing=(2, 1, 0.5))
    >>> da.x.values[0, 0].tolist()
    [0.0, 0.5, 1.0, 1.5]
    """
    variable = _make_variable(data, tuple(dims))
    sizes = dict(variable.sizes)
    affines = _parse_affines(voxel_to_world, spacing, origin, direction, sizes.get("pose"))
    labels = _parse_labels({"pose": pose, "k": k, "j": j, "i": i}, sizes)
    frame = WorldFrame(units and to_short_name(units), parse_world_terms(orientation))
    coords = dict(extra_coords or {})
    if taken := [key for key in coords if key in (*CORE_DIMS, *WORLD_AXES)]:
        raise ValueError(f"extra_coords may not name {taken}; they have their own arguments.")
    if "time" in sizes:
        timing = {REFERENCE: volume_acquisition_reference, DURATION: volume_acquisition_duration}
        coords["time"] = make_time_coordinate(sizes, time, dt, t0, {"units": "s", **timing})
    elif time is not None or dt is not None:
        raise ValueError(f"time= and dt= need a 'time' dimension, but dims is {tuple(dims)}.")
    index = merge_attr_spaces(attrs or {}, VoxelToWorldIndex(affines, labels, frame))
    array = assemble(variable, index, coords, name, attrs)
    validate_voxeldata(array)
    return array


def _make_variable(data: Any, dims: tuple[Hashable, ...]) -> xr.Variable:
    if world := [dim for dim in dims if dim in WORLD_AXES]:
        raise ValueError(f"{world} are world coordinates. Name the voxel dimensions k, j and i.")
    if hasattr(data, "dask"):
        refuse_query_planning()
    if len(set(dims)) != len(dims) or len(dims) != np.ndim(data):
        raise ValueError(f"dims must name each of the {np.ndim(data)} axes once, but is {dims}.")
    missing = tuple(dim for dim in VOXEL_DIMS if dim not in dims)
    values = xr.Variable(dims, keep_lazy(data)).data
    if missing:
        values = values[(np.newaxis,) * len(missing)]
    return xr.Variable(missing + dims, values).transpose(*sort_dims(missing + dims))


def _parse_affines(
    voxel_to_world: ArrayLike | None,
    spacing: _Triple | None,
    origin: _Triple | None,
    direction: ArrayLike | None,
    poses: int | None,
) -> Floats:
    parts_given = any(part is not None for part in (spacing, origin, direction))
    if voxel_to_world is None and spacing is not None:
        voxel_to_world = _compose_affine(spacing, origin, direction)
    elif voxel_to_world is None or parts_given:
        raise ValueError("Give either voxel_to_world, or spacing (with origin and direction).")
    affines = as_affine(voxel_to_world, "voxel_to_world")
    expected = (4, 4) if poses is None else (poses, 4, 4)
    if affines.shape != expected:
        raise ValueError(
            f"voxel_to_world has shape {affines.shape}, but needs {expected}: "
            "a pose dimension goes with one matrix per pose."
        )
    return affines


def _compose_affine(
    spacing: _Triple, origin: _Triple | None, direction: ArrayLike | None
) -> Floats:
    steps = _parse_triple(spacing, "spacing", VOXEL_DIMS)
    if not (steps > 0).all():
        raise ValueError(f"spacing must be positive, not {steps.tolist()}. Flip with direction=.")
    columns = np.eye(3) if direction is None else np.asarray(direction, dtype=np.float64)
    if columns.shape != (3, 3) or not np.allclose(np.linalg.norm(columns, axis=0), 1, atol=1e-3):
        raise ValueError(f"direction must be (3, 3) with unit columns, not {columns.tolist()}.")
    shift = 0 if origin is None else _parse_triple(origin, "origin", WORLD_AXES)
    return compose(columns * steps, shift)


def _parse_triple(values: _Triple, name: str, keys: Sequence[str]) -> Floats:
    ordered = [values.get(key) for key in keys] if isinstance(values, Mapping) else values
    triple = np.asarray(ordered, dtype=np.float64)
    if triple.shape != (3,) or not np.isfinite(triple).all():
        raise ValueError(f"{name} must be three numbers for {', '.join(keys)}, not {values!r}.")
    return triple


def _parse_labels(
    given: Mapping[str, ArrayLike | None], sizes: Mapping[Any, int]
) -> dict[str, AxisCoordinates]:
    labels = {}
    for dim, values in given.items():
        if dim not in sizes:
            if values is not None:
                raise ValueError(f"{dim}= labels a dimension that the data does not have.")
            continue
        size = sizes[dim]
        numbers = np.arange(size) if values is None else np.asarray(values)
        if numbers.dtype.kind not in "iu":
            raise TypeError(f"{dim} labels must be integers, not {numbers.dtype}.")
        if numbers.shape != (size,):
            raise ValueError(f"{dim} has {size} entries, but labels of shape {numbers.shape}.")
        labels[dim] = AxisCoordinates((dim,), numbers.astype(np.int64))
    return labels
