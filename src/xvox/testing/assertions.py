"""Assert that two arrays agree in the world, and if they do not, give the simplest explanation."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.geometry.affines import SAME_PLACE, VOXEL_DIMS
from xvox.geometry.units import duration_ratio_if_known
from xvox.model import comparison
from xvox.model.comparison import VoxelPositions, list_permutations
from xvox.model.properties import get_index
from xvox.model.validate import require_dataarray
from xvox.model.vectors import GRADIENTS, express_in_world, find_component_dim, has_gradients
from xvox.testing.explanation import ImagePair
from xvox.testing.storage import restore_grid_dims, turn_to_frame
from xvox.testing.values import Closeness, Compare, SameObjects, can_be_labels, check_compare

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
    require_dataarray(actual)
    require_dataarray(expected)
    if fault := comparison.describe_grid_mismatch(actual, expected, tolerance=tolerance):
        raise AssertionError(fault)


def assert_same_place(
    actual: xr.DataArray,
    expected: xr.DataArray,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    tolerance: float = SAME_PLACE,
    compare: Compare = "values",
) -> None:
    """Assert equal values at equal world positions, however the two are stored.

    The order and direction of axes, the order of poses, labels, units, anatomical frames, dtypes
    and chunks may differ. Vectors and diffusion gradients are compared in one frame. Both
    arrays are read into memory.

    Parameters
    ----------
    rtol, atol : float
        The tolerances for values, as in `numpy.isclose`. NaN equals NaN.
    tolerance : float
        The tolerance for positions, in voxels.
    compare : {"values", "labels"}
        With "labels", images of whole numbers may number their objects in any way, but 0 stays 0.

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
    require_dataarray(actual)
    require_dataarray(expected)
    check_compare(compare)
    if fault := pair_images(actual, expected, Closeness(rtol, atol), compare, tolerance).explain():
        raise AssertionError(fault)


def pair_images(
    actual: xr.DataArray,
    expected: xr.DataArray,
    close: Closeness,
    compare: Compare,
    tolerance: float = SAME_PLACE,
) -> ImagePair:
    """Read both arrays in one frame. Raise AssertionError if they differ beside space."""
    __tracebackhide__ = True
    if fault := comparison.describe_incomparable(actual, expected):
        raise AssertionError(fault)
    actual, expected = restore_grid_dims(actual), restore_grid_dims(expected)
    mine, theirs = comparison.locate_both(actual, expected)
    if len(mine.matrices) > 1:
        poses = _match_poses(mine, theirs, tolerance)
        actual = actual.isel(pose=poses)
        mine = mine.select_poses(poses)
    others = [dim for dim in expected.dims if dim not in _GRID_DIMS]
    own_units, units = (get_index(array).frame.units for array in (actual, expected))
    actual = express_in_world(turn_to_frame(actual, get_index(expected).frame))
    expected = express_in_world(expected)
    if own_units != units and find_component_dim(actual) is not None:
        # Displacements that are converted to another unit and back are rounded twice.
        eps = float(np.finfo(np.result_type(actual.dtype, np.float32)).eps)
        close = Closeness(max(close.rtol, 4 * eps), close.atol)
    fault = _compare_other_dims(actual, expected, others) or _compare_gradients(actual, expected)
    if fault is not None:
        raise AssertionError(fault)
    values = _read_values(actual, others), _read_values(expected, others)
    if compare == "labels" and all(map(can_be_labels, values)):
        close = SameObjects()
    return ImagePair(mine, theirs, *values, others, close, tolerance)


def _match_poses(mine: VoxelPositions, theirs: VoxelPositions, tolerance: float) -> list[int]:
    """Return the pose of ``mine`` for each of ``theirs``, or the stored order if one has none."""
    stored = list(range(len(mine.matrices)))
    matched: list[int] = []
    for centre, matrix in zip(theirs.centres, theirs.matrices, strict=True):
        apart = np.abs(np.linalg.solve(matrix[:3, :3], (mine.centres - centre).T)).max(axis=0)
        near = [pose for pose in stored if apart[pose] <= tolerance and pose not in matched]
        # Poses that rotate about the same centre differ only in their axes.
        wanted = theirs.select_poses([len(matched)])
        fitting = (
            pose
            for pose in near
            for permutation in list_permutations(mine.shape, theirs.shape)
            if mine.select_poses([pose]).permute(permutation).measure_gaps(wanted)[0] <= tolerance
        )
        if (pose := next(fitting, None)) is None:
            return stored
        matched.append(pose)
    return matched


def _read_values(array: xr.DataArray, others: list[Hashable]) -> NDArray[Any]:
    return np.asarray(array.variable.set_dims([*others, *_GRID_DIMS]).values)


def _compare_other_dims(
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
            if not _is_same_coordinate(own, wanted):
                texts = (f"{v.values} {v.attrs.get('units', '')}".rstrip() for v in (own, wanted))
                return f"Its {dim} is {', not '.join(texts)}."
    return None


def _compare_gradients(actual: xr.DataArray, expected: xr.DataArray) -> str | None:
    if not all(has_gradients(array.coords.variables) for array in (actual, expected)):
        return None
    for name in GRADIENTS:
        own, wanted = actual[name].variable, expected[name].variable
        if (abs(own - wanted) > _SAME_DIRECTION).any():
            return f"Its {name} is {own.values}, not {wanted.values}."
    return None


def _is_same_coordinate(actual: xr.Variable, expected: xr.Variable) -> bool:
    sizes = {**actual.sizes, **expected.sizes}
    mine, theirs = (variable.set_dims(sizes).values for variable in (actual, expected))
    if not {mine.dtype.kind, theirs.dtype.kind} <= set("iuf"):
        return bool(np.array_equal(mine, theirs))
    ratio = duration_ratio_if_known(actual.attrs.get("units"), expected.attrs.get("units"))
    if ratio != 1:
        mine = mine * ratio
    known = np.unique(theirs[np.isfinite(theirs)])
    steps = np.diff(known)
    atol = SAME_PLACE * steps.min() if steps.size else 1e-6 * np.abs(known).max(initial=0)
    return bool(Closeness(atol=atol).compare(mine, theirs).all())
