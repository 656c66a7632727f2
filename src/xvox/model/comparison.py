"""Compare the world positions of two arrays' voxels, and put their difference into words.

Only geometry is read. The testing kit and the orientation check share these words.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.geometry.affines import (
    SAME_PLACE,
    VOXEL_DIMS,
    WORLD_AXES,
    Floats,
    make_scaling,
    unit_columns,
)
from xvox.model.frame import WorldFrame, frame_to_frame
from xvox.model.index import VoxelToWorldIndex
from xvox.model.properties import find_geometry_fault, get_index
from xvox.orientation.vocabulary import RAS, TERMS, nearest_world_axes, split_term, to_pair

_ROUNDING = 1e-5  # a relative error that is larger than that of float32 headers
_AMOUNTS = {"0.5": "half a voxel", "1": "one voxel"}
_SWAPS_LPS_AND_RAS = {to_pair(str(term)) for term in RAS[1:]}


class AxisPermutation(NamedTuple):
    """Axis n of the result is axis ``order[n]``, reversed where ``signs[n]`` is -1."""

    order: tuple[int, ...] = (0, 1, 2)
    signs: tuple[int, ...] = (1, 1, 1)

    def apply(self, values: NDArray[Any]) -> NDArray[Any]:
        moved = np.moveaxis(values, [axis - 3 for axis in self.order], (-3, -2, -1))
        return np.flip(moved, tuple(axis - 3 for axis in range(3) if self.signs[axis] < 0))


def list_permutations(shape: tuple[int, ...], wanted: tuple[int, ...]) -> Iterator[AxisPermutation]:
    """Yield the permutations and flips that turn ``shape`` into ``wanted``, simplest first."""
    for order in itertools.permutations(range(3)):
        if tuple(shape[axis] for axis in order) == wanted:
            for signs in sorted(itertools.product((1, -1), repeat=3), key=sum, reverse=True):
                yield AxisPermutation(order, signs)


@dataclass(frozen=True, eq=False)
class VoxelPositions:
    """Each pose has a matrix to the world from ``steps``, which count voxels along each axis."""

    matrices: Floats
    steps: tuple[NDArray[Any], ...]
    frame: WorldFrame

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.steps))

    @cached_property
    def centres(self) -> Floats:
        middle = [(steps.min() + steps.max()) / 2 for steps in self.steps]
        return np.asarray(self.matrices[:, :3] @ [*middle, 1])

    @cached_property
    def _to_voxels(self) -> Floats:
        return np.linalg.inv(self.matrices[:, :3, :3])

    def select_poses(self, chosen: list[int]) -> "VoxelPositions":
        return VoxelPositions(self.matrices[chosen], self.steps, self.frame)

    def permute(self, permutation: AxisPermutation) -> "VoxelPositions":
        steps = [self.steps[axis][::sign] for axis, sign in zip(*permutation, strict=True)]
        firsts = [line[0] for line in steps]
        matrices = self.matrices[..., [*permutation.order, 3]] @ make_scaling(
            permutation.signs, firsts
        )
        counted = tuple((steps[n] - firsts[n]) * permutation.signs[n] for n in range(3))
        return VoxelPositions(matrices, counted, self.frame)

    def thicken(self) -> "VoxelPositions":
        """Give a single plane a neighbour, so that its thickness and direction are compared."""
        steps = tuple(line if len(line) > 1 else np.arange(2) for line in self.steps)
        return VoxelPositions(self.matrices, steps, self.frame)

    def measure_gaps(self, other: "VoxelPositions") -> Floats:
        """Return each pose's largest distance between paired voxels, in voxels of ``other``."""
        mine = other._to_voxels @ self.matrices[:, :3]
        theirs = other._to_voxels @ other.matrices[:, :3]
        low = high = mine[..., 3] - theirs[..., 3]
        for axis, (own, others) in enumerate(zip(self.steps, other.steps, strict=True)):
            apart = mine[..., axis, np.newaxis] * own - theirs[..., axis, np.newaxis] * others
            low, high = low + apart.min(axis=-1), high + apart.max(axis=-1)
        return np.asarray(np.maximum(-low, high).max(axis=-1))


def describe_grid_mismatch(
    actual: xr.DataArray,
    expected: xr.DataArray,
    *,
    tolerance: float = SAME_PLACE,
    names: tuple[str, str] = ("actual array", "expected array"),
) -> str | None:
    """Return how the grid of ``actual`` differs from that of ``expected``, or None if it does not.

    Grids are the same if each array position along pose, k, j and i is the same voxel of the
    world, within ``tolerance`` voxels. Other dimensions are ignored, so a run and its mask can
    match. ``names`` says what to call an array that cannot be compared at all.
    """
    if fault := describe_incomparable(actual, expected, names):
        return fault
    mine, theirs = locate_both(actual, expected)
    fitting = (
        permutation
        for permutation in list_permutations(mine.shape, theirs.shape)
        if mine.permute(permutation).thicken().measure_gaps(theirs.thicken()).max() <= tolerance
    )
    if (permutation := next(fitting, None)) == AxisPermutation():
        return None
    if mine.shape == theirs.shape:
        message = f"The grid {describe_move(mine, theirs, tolerance)}"
    else:
        message = f"The grid {describe_extents(mine, theirs)}"
    if permutation is not None:
        change = _describe_storage_change(permutation)
        message += f" It has the same voxels, stored another way: {change}."
    return message


def describe_incomparable(
    actual: xr.DataArray,
    expected: xr.DataArray,
    names: tuple[str, str] = ("actual array", "expected array"),
) -> str | None:
    """Return why the voxels of the two cannot be paired at all, or None if they can."""
    for array, name in zip((actual, expected), names, strict=True):
        if fault := find_geometry_fault(array):
            return f"The {name} is not a VoxelData array. {fault}"
        if not array.size:
            return f"The {name} is empty: its sizes are {dict(array.sizes)}."
    try:
        mine, theirs = locate_both(actual, expected)
    except ValueError as error:
        return f"The two are in different worlds. {error}"
    if (count := len(mine.matrices)) != len(theirs.matrices):
        return f"The number of poses is {count}, not {len(theirs.matrices)}."
    return None


def locate_both(
    actual: xr.DataArray, expected: xr.DataArray
) -> tuple[VoxelPositions, VoxelPositions]:
    """Return the voxel positions of both arrays, in the world frame of ``expected``."""
    mine, theirs = get_index(actual), get_index(expected)
    return _locate_voxels(mine, theirs.frame), _locate_voxels(theirs, theirs.frame)


def _locate_voxels(index: VoxelToWorldIndex, frame: WorldFrame) -> VoxelPositions:
    axes = [index.labels[dim] for dim in VOXEL_DIMS]
    pitches = [axis.pitch * (axis.sense or 1) for axis in axes]
    firsts = [axis.values.flat[0] for axis in axes]
    steps = tuple((axis.values.ravel() - firsts[n]) // pitches[n] for n, axis in enumerate(axes))
    matrices = index.voxel_to_world.reshape(-1, 4, 4) @ make_scaling(pitches, firsts)
    return VoxelPositions(frame_to_frame(index.frame, frame) @ matrices, steps, frame)


def join_and(words: Iterable[str]) -> str:
    *most, last = words
    return f"{', '.join(most)} and {last}" if most else last


def format_point(voxels: VoxelPositions, place: Floats) -> str:
    parts = (f"{axis} {value + 0.0:.6g}" for axis, value in zip(WORLD_AXES, place, strict=True))
    return f"{', '.join(parts)} {voxels.frame.units or ''}".rstrip()


def describe_extents(actual: VoxelPositions, expected: VoxelPositions) -> str:
    return f"has {_describe_extent(actual)}; expected {_describe_extent(expected)}."


def _describe_extent(voxels: VoxelPositions) -> str:
    reach = np.abs(voxels.matrices[:, :3, :3]) @ [np.ptp(steps) / 2 for steps in voxels.steps]
    low, high = (voxels.centres - reach).min(axis=0), (voxels.centres + reach).max(axis=0)
    start, end = format_point(voxels, low), format_point(voxels, high)
    return f"{voxels.shape} voxels, from {start} to {end}"


def _describe_storage_change(permutation: AxisPermutation) -> str:
    """Describe how an array is stored, given the permutation to the expected order."""
    parts = []
    if permutation.order != AxisPermutation().order:
        dims = ", ".join(VOXEL_DIMS[n] for n in permutation.order)
        parts.append(f"its {dims} are the expected k, j, i")
    if flipped := sorted(axis for axis, sign in zip(*permutation, strict=True) if sign < 0):
        parts.append(f"it runs the other way along {join_and(VOXEL_DIMS[n] for n in flipped)}")
    return ", and ".join(parts)


def describe_move(mine: VoxelPositions, theirs: VoxelPositions, tolerance: float) -> str:
    pose = int((mine.thicken().measure_gaps(theirs.thicken()) > tolerance).argmax())
    where = f", in the pose at position {pose}," if len(mine.matrices) > 1 else ""
    moved = _describe_transform(mine.select_poses([pose]), theirs.select_poses([pose]), tolerance)
    return f"is{where} {moved}."


def _describe_transform(actual: VoxelPositions, expected: VoxelPositions, tolerance: float) -> str:
    """Name the transform that has moved the voxels of one pose from their expected places."""
    mine, theirs = actual.matrices[0, :3, :3], expected.matrices[0, :3, :3]
    pairs = zip(VOXEL_DIMS, actual.steps, expected.steps, strict=True)
    if uneven := [dim for dim, own, other in pairs if not np.array_equal(own, other)]:
        dims = join_and(uneven)
        return f"spaced differently along {dims}, where at least one of the two has gaps"
    drift = np.abs(np.linalg.solve(theirs, mine) - np.eye(3)) @ expected.shape
    offset = actual.centres[0] - expected.centres[0]
    is_shifted = _is_shifted(offset, theirs, tolerance / 2)
    if drift.max() <= tolerance and is_shifted:
        return describe_shift(offset, expected, tolerance / 2)
    change = ", and ".join(_describe_linear_change(mine, theirs, expected))
    # On a long axis, a change that is too small to name still adds up.
    change = change or f"slightly stretched or turned, by up to {drift.max():.3g} voxels"
    if is_shifted:
        here, there = (format_point(side, side.centres[0]) for side in (actual, expected))
        change += f"; its centre is at {here}, not {there}"
    return change


def _is_shifted(offset: Floats, linear: Floats, tolerance: float) -> bool:
    return bool(np.abs(np.linalg.solve(linear, offset)).max() > tolerance)


def describe_shift(offset: Floats, expected: VoxelPositions, tolerance: float) -> str:
    voxels = np.abs(np.linalg.solve(expected.matrices[0, :3, :3], offset))
    dims_by_amount: dict[str, list[str]] = {}
    for dim, amount in zip(VOXEL_DIMS, voxels, strict=True):
        if amount > tolerance or amount == voxels.max():
            dims_by_amount.setdefault(f"{amount:.3g}", []).append(dim)
    parts = (
        f"{_AMOUNTS.get(amount, f'{amount} voxels')} along {join_and(dims)}"
        for amount, dims in dims_by_amount.items()
    )
    offset = np.where(np.abs(offset) > _ROUNDING * np.abs(offset).max(), offset, 0)
    return f"shifted by {', and '.join(parts)} ({format_point(expected, offset)})"


def _describe_linear_change(
    mine: Floats, theirs: Floats, expected: VoxelPositions
) -> Iterator[str]:
    in_world, in_voxels = mine @ np.linalg.inv(theirs), np.linalg.solve(theirs, mine)
    if _is_quarter_turn(in_voxels) or _is_quarter_turn(in_world):
        yield from _describe_rotation(in_world)
    elif _is_axis_aligned(in_voxels):
        nearest = nearest_world_axes(unit_columns(theirs))
        yield from _describe_axis_change(in_voxels, VOXEL_DIMS, nearest, expected)
    elif _is_axis_aligned(in_world):
        yield from _describe_axis_change(in_world, WORLD_AXES, range(3), expected)
    else:
        yield from _describe_rotation(in_world)
        if _is_close(mine, theirs.T) or _is_close(unit_columns(mine), unit_columns(theirs).T):
            yield "its matrix is the transpose of the expected one"
        elif _is_diagonal(mine):
            yield "its matrix has lost its direction"


def _is_close(first: Floats, second: Floats) -> bool:
    return bool(np.abs(first - second).max() <= _ROUNDING * np.abs(second).max())


def _is_diagonal(linear: Floats) -> bool:
    return _is_close(linear, np.diag(np.diag(linear)))


def _is_axis_aligned(linear: Floats) -> bool:
    """Return whether the matrix only swaps, flips and stretches axes."""
    return int((np.abs(unit_columns(linear)) > _ROUNDING).sum()) == 3


def _is_quarter_turn(linear: Floats) -> bool:
    """Return whether swaps and flips add up to a rotation, which must not be called a mirror."""
    if not _is_axis_aligned(linear) or _is_diagonal(linear):
        return False
    directions = unit_columns(linear)
    return bool(np.linalg.det(directions) > 0 and directions.min() < -_ROUNDING)


def _describe_axis_change(
    linear: Floats, names: Sequence[str], world_axes: Sequence[int], expected: VoxelPositions
) -> Iterator[str]:
    rows = np.abs(linear).argmax(axis=0)
    factors = linear[rows, range(3)]
    if swapped := [names[n] for n in range(3) if rows[n] != n]:
        yield f"transposed, with {join_and(swapped)} changing places"
    if flipped := [n for n in (2, 1, 0) if factors[n] < 0]:
        terms = [expected.frame.terms[world_axes[n]] for n in flipped]
        ways = [_name_axis(term, names[n]) for term, n in zip(terms, flipped, strict=True)]
        confused = {to_pair(str(term)) for term in terms} == _SWAPS_LPS_AND_RAS and not swapped
        yield f"mirrored {join_and(ways)}{', as when LPS is taken for RAS' if confused else ''}"
    sizes = np.abs(factors)
    stretched = [n for n in range(3) if abs(sizes[n] - 1) > _ROUNDING]
    if stretched and _is_close(sizes, np.full(3, sizes[0])):
        yield _describe_scale(sizes[0])
    elif stretched:
        yield "stretched " + join_and(f"by {sizes[n]:.6g} along {names[n]}" for n in stretched)


def _name_axis(term: str | None, name: str) -> str:
    if term is None:
        return f"along {name}"
    # A mirror has no direction, so a pair is always named the same way round.
    return " to ".join(
        split_term(next(first for first in TERMS if to_pair(first) == to_pair(term)))
    )


def _describe_scale(factor: float) -> str:
    decades = np.log10(factor)
    is_unit_ratio = round(decades) != 0 and abs(decades - round(decades)) < _ROUNDING
    return f"scaled by {factor:.6g}" + (", as when units are mixed" if is_unit_ratio else "")


def _describe_rotation(linear: Floats) -> Iterator[str]:
    left, sizes, right = np.linalg.svd(linear)
    rotation = left @ right
    if not _is_close(sizes, np.full(3, sizes[0])):
        yield f"sheared or stretched, by factors from {sizes[2]:.4g} to {sizes[0]:.4g}"
    elif abs(sizes[0] - 1) > _ROUNDING:
        yield _describe_scale(sizes[0])
    if np.linalg.det(rotation) < 0:
        is_mirror = _is_close(rotation, rotation.T) and not _is_diagonal(rotation)
        yield "mirrored in an oblique plane" if is_mirror else "of the opposite handedness"
    elif not _is_close(rotation, np.eye(3)):
        cosine = np.clip((np.trace(rotation) - 1) / 2, -1, 1)
        yield f"rotated by {np.degrees(np.arccos(cosine)):.3g} degrees"
