"""Compare two arrays in the world, and say what went wrong."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.geometry.affines import SAME_PLACE, VOXEL_DIMS
from xvox.geometry.units import duration_ratio_if_known
from xvox.model.properties import geometry_fault, index_of
from xvox.model.validate import require_dataarray
from xvox.model.vectors import GRADIENTS, component_dim, express_in_world, has_gradients
from xvox.testing.comparison import Closeness, Comparison, how_moved
from xvox.testing.messages import describe_extent, describe_storage_change
from xvox.testing.positions import AxisPermutation, VoxelPositions, turns
from xvox.testing.storage import turn_to_frame, with_grid_dims

_GRID_DIMS = ("pose", *VOXEL_DIMS)
_SAME_DIRECTION = 1e-4  # files keep about that many decimals of a gradient


def assert_same_grid(
    actual: xr.DataArray, expected: xr.DataArray, *, tolerance: float = SAME_PLACE
) -> None:
    """Assert that each array position along pose, k, j and i is the same voxel of the world.

    Units and anatomical frames are converted. No value is read, and labels may differ.
    ``tolerance`` is in voxels.

    Examples
    --------
    >>> import xvox
    >>> head = xvox.phantom(8)
    >>> assert_same_grid(head.vox.affine.convert_units("m"), head)
    >>> assert_same_grid(head[:, :, ::-1], head)
    Traceback (most recent call last):
    AssertionError: The grid is mirrored left to right...
    """
    __tracebackhide__ = True
    mine, theirs = _lattices(_placed(actual, "actual"), _placed(expected, "expected"))
    fitting = (
        turn
        for turn in turns(mine.shape, theirs.shape)
        if mine.turned(turn).thickened().gaps(theirs.thickened()).max() <= tolerance
    )
    if (turn := next(fitting, None)) == AxisPermutation():
        return
    if mine.shape == theirs.shape:
        message = f"The grid {how_moved(mine, theirs, tolerance)}"
    else:
        message = f"The grid has {describe_extent(mine)}; expected {describe_extent(theirs)}."
    if turn is not None:
        message += f" It has the same voxels, stored another way: {describe_storage_change(turn)}."
    raise AssertionError(message)


def assert_same_place(
    actual: xr.DataArray,
    expected: xr.DataArray,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    tolerance: float = SAME_PLACE,
) -> None:
    """Assert equal values at equal world positions, however the two are stored.

    The order and direction of axes, the order of poses, labels, units, anatomical frames, dtypes
    and chunks may differ. Vectors and diffusion gradients are compared in one frame. Both
    arrays are read into memory.

    Parameters
    ----------
    rtol, atol : float
        For values, as in `numpy.isclose`. NaN equals NaN.
    tolerance : float
        For positions, in voxels.

    Examples
    --------
    >>> import xvox
    >>> head = xvox.phantom(16)
    >>> assert_same_place(head.vox.reorient("PIL"), head)
    >>> assert_same_place(head.copy(data=head.values[:, :, ::-1]), head)
    Traceback (most recent call last):
    AssertionError: The image is mirrored left to right...
    """
    __tracebackhide__ = True
    actual, expected = _placed(actual, "actual"), _placed(expected, "expected")
    mine, theirs = _lattices(actual, expected)
    if len(mine.matrices) > 1:
        poses = _matching_poses(mine, theirs, tolerance)
        actual, mine = actual.isel(pose=poses), mine.poses(poses)
    others = [dim for dim in expected.dims if dim not in _GRID_DIMS]
    own_units, units = (index_of(array).frame.units for array in (actual, expected))
    actual = express_in_world(turn_to_frame(actual, index_of(expected).frame))
    expected = express_in_world(expected)
    if own_units != units and component_dim(actual) is not None:
        # Displacements that are converted to another unit and back are rounded twice.
        rtol = max(rtol, 4 * float(np.finfo(np.result_type(actual.dtype, np.float32)).eps))
    fault = _other_dims_fault(actual, expected, others) or _gradients_fault(actual, expected)
    if fault is None:
        values = _values(actual, others), _values(expected, others)
        fault = Comparison(mine, theirs, *values, Closeness(rtol, atol), tolerance).fault(others)
    if fault is not None:
        raise AssertionError(fault)


def _placed(array: xr.DataArray, role: str) -> xr.DataArray:
    require_dataarray(array)
    if fault := geometry_fault(array):
        raise AssertionError(f"The {role} array is not a VoxelData array. {fault}")
    if not array.size:
        raise AssertionError(f"The {role} array is empty: its sizes are {dict(array.sizes)}.")
    return with_grid_dims(array)


def _lattices(
    actual: xr.DataArray, expected: xr.DataArray
) -> tuple[VoxelPositions, VoxelPositions]:
    """Both in the frame of ``expected``."""
    frame = index_of(expected).frame
    try:
        mine, theirs = (VoxelPositions.of(index_of(array), frame) for array in (actual, expected))
    except ValueError as error:
        raise AssertionError(f"The two are in different worlds. {error}") from None
    if (count := len(mine.matrices)) != len(theirs.matrices):
        raise AssertionError(f"The number of poses is {count}, not {len(theirs.matrices)}.")
    return mine, theirs


def _matching_poses(mine: VoxelPositions, theirs: VoxelPositions, tolerance: float) -> list[int]:
    """The first unused pose with the same centre, for each; as stored if one has none."""
    stored, matched = list(range(len(mine.matrices))), list[int]()
    for centre, matrix in zip(theirs.centres, theirs.matrices, strict=True):
        apart = np.abs(np.linalg.solve(matrix[:3, :3], (mine.centres - centre).T)).max(axis=0)
        near = [pose for pose in stored if apart[pose] <= tolerance and pose not in matched]
        # Poses that turn about one centre are told apart by their axes.
        fitting = (
            pose
            for pose in near
            for turn in turns(mine.shape, theirs.shape)
            if mine.poses([pose]).turned(turn).gaps(theirs.poses([len(matched)]))[0] <= tolerance
        )
        if (pose := next(fitting, None)) is None:
            return stored
        matched.append(pose)
    return matched


def _values(array: xr.DataArray, others: list[Hashable]) -> NDArray[Any]:
    return np.asarray(array.variable.set_dims([*others, *_GRID_DIMS]).values)


def _other_dims_fault(
    actual: xr.DataArray, expected: xr.DataArray, others: list[Hashable]
) -> str | None:
    mine, theirs = (
        {dim: size for dim, size in array.sizes.items() if dim not in _GRID_DIMS}
        for array in (actual, expected)
    )
    if mine != theirs:
        return f"Beside space, the array has the dimensions {mine}, not {theirs}."
    for dim in others:
        if dim in actual.coords and dim in expected.coords:
            own, wanted = actual[dim].variable, expected[dim].variable
            if not _same_coordinate(own, wanted):
                own_text, wanted_text = (
                    f"{one.values} {one.attrs.get('units', '')}".rstrip() for one in (own, wanted)
                )
                return f"Its {dim} is {own_text}, not {wanted_text}."
    return None


def _gradients_fault(actual: xr.DataArray, expected: xr.DataArray) -> str | None:
    if not all(has_gradients(array.coords.variables) for array in (actual, expected)):
        return None
    for name in GRADIENTS:
        own, wanted = actual[name].variable, expected[name].variable
        if (abs(own - wanted) > _SAME_DIRECTION).any():
            return f"Its {name} is {own.values}, not {wanted.values}."
    return None


def _same_coordinate(actual: xr.Variable, expected: xr.Variable) -> bool:
    sizes = {**actual.sizes, **expected.sizes}
    mine, theirs = (one.set_dims(sizes).values for one in (actual, expected))
    if not {mine.dtype.kind, theirs.dtype.kind} <= set("iuf"):
        return bool(np.array_equal(mine, theirs))
    if (ratio := duration_ratio_if_known(*(v.attrs.get("units") for v in (actual, expected)))) != 1:
        mine = mine * ratio
    steps = np.diff(np.unique(theirs))
    slack = SAME_PLACE * steps.min() if steps.size else 1e-6 * np.abs(theirs).max()
    return bool(Closeness(atol=slack).where(mine, theirs).all())
