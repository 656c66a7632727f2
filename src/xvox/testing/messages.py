"""Say in words how one lattice lies against another."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats, unit_columns
from xvox.orientation.vocabulary import RAS, TERMS, ends, nearest_world_axes, pair_of
from xvox.testing.positions import AxisPermutation, VoxelPositions

_ROUNDING = 1e-5  # of a ratio; float32 headers leave less
_AMOUNTS = {"0.5": "half a voxel", "1": "one voxel"}
_SWAPS_LPS_AND_RAS = {pair_of(str(term)) for term in RAS[1:]}


def listed(words: Iterable[str]) -> str:
    *most, last = words
    return f"{', '.join(most)} and {last}" if most else last


def format_point(lattice: VoxelPositions, place: Floats) -> str:
    parts = (f"{axis} {value + 0.0:.6g}" for axis, value in zip(WORLD_AXES, place, strict=True))
    return f"{', '.join(parts)} {lattice.frame.units or ''}".rstrip()


def describe_extent(lattice: VoxelPositions) -> str:
    reach = np.abs(lattice.matrices[:, :3, :3]) @ [np.ptp(steps) / 2 for steps in lattice.steps]
    low, high = (lattice.centres - reach).min(axis=0), (lattice.centres + reach).max(axis=0)
    start, end = format_point(lattice, low), format_point(lattice, high)
    return f"{lattice.shape} voxels, from {start} to {end}"


def describe_storage_change(turn: AxisPermutation) -> str:
    """Of the array that ``turn`` brings into the expected order."""
    parts = []
    if turn.order != AxisPermutation().order:
        parts.append(f"its {', '.join(VOXEL_DIMS[n] for n in turn.order)} are the expected k, j, i")
    if flipped := sorted(axis for axis, sign in zip(*turn, strict=True) if sign < 0):
        parts.append(f"it runs the other way along {listed(VOXEL_DIMS[n] for n in flipped)}")
    return ", and ".join(parts)


def describe_renumbering(numbers: Mapping[int, int], *, is_symmetric: bool) -> str:
    changes = [f"{new} for {old}" for old, new in numbers.items()]
    shown = changes if len(changes) <= 4 else [*changes[:3], f"{len(changes) - 3} more"]
    return (
        f"The objects are in the same places, but are numbered differently: it has {listed(shown)}."
        + " They lie symmetrically, so reversing or swapping axes would do that too." * is_symmetric
    )


def describe_displacement(
    actual: VoxelPositions, expected: VoxelPositions, tolerance: float
) -> str:
    """What has moved the voxels of one pose from their expected places."""
    mine, theirs = actual.matrices[0, :3, :3], expected.matrices[0, :3, :3]
    pairs = zip(VOXEL_DIMS, actual.steps, expected.steps, strict=True)
    if uneven := [dim for dim, own, other in pairs if not np.array_equal(own, other)]:
        return f"spaced differently along {listed(uneven)}, where at least one of the two has gaps"
    drift = np.abs(np.linalg.solve(theirs, mine) - np.eye(3)) @ expected.shape
    if drift.max() > tolerance:
        change = ", and ".join(_linear_change(mine, theirs, expected))
        if _is_shifted(actual.centres[0] - expected.centres[0], theirs, tolerance):
            here, there = (format_point(one, one.centres[0]) for one in (actual, expected))
            change += f"; its centre is at {here}, not {there}"
        if change:
            return change.removeprefix("; ")
    return describe_shift(actual.centres[0] - expected.centres[0], expected, tolerance / 2)


def _is_shifted(offset: Floats, linear: Floats, tolerance: float) -> bool:
    return bool(np.abs(np.linalg.solve(linear, offset)).max() > tolerance)


def describe_shift(offset: Floats, expected: VoxelPositions, tolerance: float) -> str:
    voxels = np.abs(np.linalg.solve(expected.matrices[0, :3, :3], offset))
    dims_by_amount: dict[str, list[str]] = {}
    for dim, amount in zip(VOXEL_DIMS, voxels, strict=True):
        if amount > tolerance or amount == voxels.max():
            dims_by_amount.setdefault(f"{amount:.3g}", []).append(dim)
    parts = (
        f"{_AMOUNTS.get(amount, f'{amount} voxels')} along {listed(dims)}"
        for amount, dims in dims_by_amount.items()
    )
    offset = np.where(np.abs(offset) > _ROUNDING * np.abs(offset).max(), offset, 0)
    return f"shifted by {', and '.join(parts)} ({format_point(expected, offset)})"


def _linear_change(mine: Floats, theirs: Floats, expected: VoxelPositions) -> Iterator[str]:
    in_world, in_voxels = mine @ np.linalg.inv(theirs), np.linalg.solve(theirs, mine)
    if _is_shuffle(in_voxels):
        nearest = nearest_world_axes(unit_columns(theirs))
        yield from _shuffle(in_voxels, VOXEL_DIMS, nearest, expected)
    elif _is_shuffle(in_world):
        yield from _shuffle(in_world, WORLD_AXES, range(3), expected)
    else:
        yield from _turn(in_world)
        if _close(mine, theirs.T) or _close(unit_columns(mine), unit_columns(theirs).T):
            yield "its matrix is the transpose of the expected one"
        elif _is_diagonal(mine):
            yield "its matrix has lost its direction"


def _close(first: Floats, second: Floats) -> bool:
    return bool(np.abs(first - second).max() <= _ROUNDING * np.abs(second).max())


def _is_diagonal(linear: Floats) -> bool:
    return _close(linear, np.diag(np.diag(linear)))


def _is_shuffle(linear: Floats) -> bool:
    """Whether it only swaps, flips and stretches axes."""
    return int((np.abs(unit_columns(linear)) > _ROUNDING).sum()) == 3


def _shuffle(
    linear: Floats, names: Sequence[str], world_axes: Sequence[int], expected: VoxelPositions
) -> Iterator[str]:
    rows = np.abs(linear).argmax(axis=0)
    factors = linear[rows, range(3)]
    if swapped := [names[n] for n in range(3) if rows[n] != n]:
        yield f"transposed, with {listed(swapped)} changing places"
    if flipped := [n for n in (2, 1, 0) if factors[n] < 0]:
        terms = [expected.frame.terms[world_axes[n]] for n in flipped]
        ways = [_way(term, names[n]) for term, n in zip(terms, flipped, strict=True)]
        confused = {pair_of(str(term)) for term in terms} == _SWAPS_LPS_AND_RAS and not swapped
        yield f"mirrored {listed(ways)}{', as when LPS is taken for RAS' * confused}"
    sizes = np.abs(factors)
    stretched = [n for n in range(3) if abs(sizes[n] - 1) > _ROUNDING]
    if stretched and _close(sizes, np.full(3, sizes[0])):
        yield _scaled(sizes[0])
    elif stretched:
        yield f"stretched {listed(f'by {sizes[n]:.6g} along {names[n]}' for n in stretched)}"


def _way(term: str | None, name: str) -> str:
    if term is None:
        return f"along {name}"
    # A mirror has no direction, so a pair is always named the same way round.
    return " to ".join(ends(next(one for one in TERMS if pair_of(one) == pair_of(term))))


def _scaled(factor: float) -> str:
    decades = np.log10(factor)
    is_unit_ratio = round(decades) != 0 and abs(decades - round(decades)) < _ROUNDING
    return f"scaled by {factor:.6g}" + ", as when units are mixed" * bool(is_unit_ratio)


def _turn(linear: Floats) -> Iterator[str]:
    left, sizes, right = np.linalg.svd(linear)
    rotation = left @ right
    if not _close(sizes, np.full(3, sizes[0])):
        yield f"sheared or stretched, by factors from {sizes[2]:.4g} to {sizes[0]:.4g}"
    elif abs(sizes[0] - 1) > _ROUNDING:
        yield _scaled(sizes[0])
    if np.linalg.det(rotation) < 0:
        is_mirror = _close(rotation, rotation.T) and not _is_diagonal(rotation)
        yield "mirrored in an oblique plane" if is_mirror else "of the opposite handedness"
    elif not _close(rotation, np.eye(3)):
        cosine = np.clip((np.trace(rotation) - 1) / 2, -1, 1)
        yield f"rotated by {np.degrees(np.arccos(cosine)):.3g} degrees"
