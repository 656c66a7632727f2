"""Assert that two arrays agree in the world, and if they do not, give the simplest explanation."""

import itertools
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.geometry.affines import SAME_PLACE, VOXEL_DIMS, unit_columns
from xvox.geometry.units import duration_ratio_if_known
from xvox.model import comparison
from xvox.model.comparison import AxisPermutation, VoxelPositions, join_and, list_permutations
from xvox.model.properties import get_index
from xvox.model.validate import require_dataarray
from xvox.model.vectors import GRADIENTS, express_in_world, find_component_dim, has_gradients
from xvox.multiscale.sampling import is_whole
from xvox.testing.storage import restore_grid_dims, turn_to_frame

_GRID_DIMS = ("pose", *VOXEL_DIMS)
_SAME_DIRECTION = 1e-4  # files keep about that many decimals of a gradient
_SAMPLED_PLANES = 8
_MIN_SHIFT_BITS = 10  # a region with less information may match one of the 26 shifts by chance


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
        rtol = max(rtol, 4 * float(np.finfo(np.result_type(actual.dtype, np.float32)).eps))
    fault = _compare_other_dims(actual, expected, others) or _compare_gradients(actual, expected)
    if fault is None:
        values = _read_values(actual, others), _read_values(expected, others)
        fault = _Comparison(mine, theirs, *values, Closeness(rtol, atol), tolerance).explain(others)
    if fault is not None:
        raise AssertionError(fault)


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
    steps = np.diff(np.unique(theirs))
    atol = SAME_PLACE * steps.min() if steps.size else 1e-6 * np.abs(theirs).max()
    return bool(Closeness(atol=atol).compare(mine, theirs).all())


@dataclass(frozen=True)
class Closeness:
    rtol: float = 0.0
    atol: float = 0.0

    def compare(self, actual: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.bool_]:
        """Return where the values are close. NaN equals NaN."""
        both_nan = (actual != actual) & (expected != expected)
        same: NDArray[np.bool_] = (actual == expected) | both_nan
        if (self.rtol or self.atol) and {actual.dtype.kind, expected.dtype.kind} <= set("biufc"):
            same = same | np.isclose(actual, expected, self.rtol, self.atol)
        return same

    def is_close(self, actual: NDArray[Any], expected: NDArray[Any]) -> bool:
        """Return whether all values are close. Test a sample first, since most calls fail."""
        strides = (slice(None, None, n // _SAMPLED_PLANES + 1) for n in expected.shape[-3:])
        few: Any = (..., *strides)
        return all(self.compare(actual[part], expected[part]).all() for part in [few, ...])


@dataclass(frozen=True, eq=False)
class _Comparison:
    """The positions and values of two arrays. The values have the axes (..., pose, k, j, i)."""

    mine: VoxelPositions
    theirs: VoxelPositions
    actual: NDArray[Any]
    expected: NDArray[Any]
    close: Closeness
    tolerance: float

    def explain(self, others: list[Hashable]) -> str | None:
        """Return how the arrays differ, or None. ``others`` names the leading dimensions."""
        possible = list(list_permutations(self.mine.shape, self.theirs.shape))
        if not possible:
            return f"The image {comparison.describe_extents(self.mine, self.theirs)}"
        placed = next(filter(self._has_same_positions, possible), None)
        if placed is not None and self._has_same_values(placed):
            return None
        # The permutation that pairs equal values shows where each value has gone.
        equal = list(filter(self._has_same_values, possible))
        if placed and (numbers := _find_renumbering(placed.apply(self.actual), self.expected)):
            return _describe_renumbering(numbers, is_symmetric=bool(equal))
        if equal or placed is None:
            moved = self.mine.permute(min(equal or possible, key=self._measure_rotation))
            change = comparison.describe_move(moved, self.theirs, self.tolerance)
            return f"The image {change}" if equal else f"The values differ, and the grid {change}"
        return self._explain_values(placed.apply(self.actual), others)

    def _has_same_positions(self, permutation: AxisPermutation) -> bool:
        gaps = self.mine.permute(permutation).measure_gaps(self.theirs)
        return bool(gaps.max() <= self.tolerance)

    def _measure_rotation(self, permutation: AxisPermutation) -> float:
        mine = unit_columns(self.mine.permute(permutation).matrices)
        return float(np.abs(mine - unit_columns(self.theirs.matrices)).sum())

    def _has_same_values(self, permutation: AxisPermutation) -> bool:
        return self.close.is_close(permutation.apply(self.actual), self.expected)

    def _explain_values(self, actual: NDArray[Any], others: list[Hashable]) -> str:
        wrong = ~self.close.compare(actual, self.expected)
        first = np.unravel_index(wrong.argmax(), wrong.shape)
        steps = [steps[n] for steps, n in zip(self.theirs.steps, first[-3:], strict=True)]
        point = self.theirs.matrices[first[-4], :3] @ [*steps, 1]
        place = comparison.format_point(self.theirs, point)
        place += "".join(f", {dim} position {n}" for dim, n in zip(others, first, strict=False))
        shifted = next(self._find_shifts(actual, wrong), None)
        return (f"The image is {shifted}. " if shifted else "") + (
            f"The voxels are in the same places, but {wrong.sum()} of {wrong.size} values "
            f"differ. At {place} it has {actual[first]}, not {self.expected[first]}."
        )

    def _find_shifts(self, actual: NDArray[Any], wrong: NDArray[np.bool_]) -> Iterator[str]:
        """Yield the shifts by one voxel that explain the values, except at the edge."""
        cuts = {0: slice(None), 1: slice(1, None), -1: slice(None, -1)}
        for by in sorted(itertools.product(cuts, repeat=3), key=np.count_nonzero)[1:]:
            source: Any = (..., *(cuts[-step] for step in by))
            target: Any = (..., *(cuts[step] for step in by))
            if (
                wrong[target].any()
                and self.close.is_close(actual[target], self.expected[source])
                and _count_bits(self.expected[source]) >= _MIN_SHIFT_BITS
                and not _is_rescaled(actual, self.expected)
            ):
                offset = self.theirs.matrices[0, :3, :3] @ by
                yield comparison.describe_shift(offset, self.theirs, 0.5)


def _find_renumbering(actual: NDArray[Any], expected: NDArray[Any]) -> dict[int, int]:
    """Return the new number of each object, if both have the same objects on a background of 0."""
    background = expected == 0
    if not (background.any() and np.array_equal(actual == 0, background)):
        return {}
    if not all(is_whole(values) and np.isfinite(values).all() for values in (actual, expected)):
        return {}
    old, firsts, objects = np.unique(expected, return_index=True, return_inverse=True)
    new = actual.flat[firsts]
    # Any two images whose values are all different would look renumbered.
    if 2 * len(old) > expected.size or len(np.unique(new)) < len(old):
        return {}
    if not np.array_equal(new[objects], actual):
        return {}
    return {int(was): int(now) for was, now in zip(old, new, strict=True) if was != now}


def _describe_renumbering(numbers: Mapping[int, int], *, is_symmetric: bool) -> str:
    changes = [f"{new} for {old}" for old, new in numbers.items()]
    shown = changes if len(changes) <= 4 else [*changes[:3], f"{len(changes) - 3} more"]
    note = " They lie symmetrically, so reversing or swapping axes would do that too."
    return (
        "The objects are in the same places, but are numbered differently: "
        f"it has {join_and(shown)}.{note if is_symmetric else ''}"
    )


def _count_bits(values: NDArray[Any]) -> float:
    """Return the information in the values. A uniform patch has none, and matches anywhere."""
    _, counts = np.unique(values, return_counts=True)
    return float((counts * np.log2(values.size / counts)).sum())


def _is_rescaled(actual: NDArray[Any], expected: NDArray[Any]) -> bool:
    """Return whether a slope and an offset explain the values. On a ramp they look like a shift."""
    if not all(part.dtype.kind in "iuf" and np.isfinite(part).all() for part in (actual, expected)):
        return False
    mine, theirs = (part - part.mean(dtype=np.float64) for part in (actual, expected))
    slope = np.vdot(mine, theirs) / (np.vdot(theirs, theirs) or 1)
    return bool(np.abs(mine - slope * theirs).max() <= 1e-6 * np.abs(mine).max())
