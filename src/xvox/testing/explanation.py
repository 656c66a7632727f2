"""Find the simplest change that turns one image into another, and name it only if it fits.

A shift or a mirror is named after it has been undone and the values then agree, and only if the
image has enough detail that this is no coincidence.
"""

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.affines import unit_columns
from xvox.model import comparison
from xvox.model.comparison import AxisPermutation, VoxelPositions, list_permutations
from xvox.testing.values import (
    Closeness,
    SameObjects,
    describe_objects,
    describe_renumbering,
    find_worst,
)

# A region with less information may match one of the 26 shifts or 47 flips and swaps by chance.
_MIN_BITS = 16


@dataclass(frozen=True, eq=False)
class ImagePair:
    """The positions and values of two arrays. The values have the axes (*others, pose, k, j, i)."""

    mine: VoxelPositions
    theirs: VoxelPositions
    actual: NDArray[Any]
    expected: NDArray[Any]
    others: list[Hashable]
    close: Closeness
    tolerance: float

    @cached_property
    def placed(self) -> NDArray[Any] | None:
        """The actual values in the order of the expected ones, or None if the voxels differ."""
        for permutation in self._list_permutations():
            if self.mine.permute(permutation).measure_gaps(self.theirs).max() <= self.tolerance:
                return permutation.apply(self.actual)
        return None

    def explain(self) -> str | None:
        """Return how the arrays differ, or None."""
        if self.placed is None:
            return self._explain_positions()
        if self.close.is_close(self.placed, self.expected):
            return None
        return self._explain_values(self.placed)

    def _list_permutations(self) -> list[AxisPermutation]:
        return list(list_permutations(self.mine.shape, self.theirs.shape))

    def _list_matches(self) -> list[AxisPermutation]:
        """Return the permutations that pair equal values. They show where each value has gone."""
        return [
            permutation
            for permutation in self._list_permutations()
            if self.close.is_close(permutation.apply(self.actual), self.expected)
        ]

    def _describe_move(self, permutations: list[AxisPermutation]) -> str:
        moved = self.mine.permute(min(permutations, key=self._measure_rotation))
        return comparison.describe_move(moved, self.theirs, self.tolerance)

    def _measure_rotation(self, permutation: AxisPermutation) -> float:
        mine = unit_columns(self.mine.permute(permutation).matrices)
        return float(np.abs(mine - unit_columns(self.theirs.matrices)).sum())

    def _keeps_handedness(self, permutation: AxisPermutation) -> bool:
        sides = self.mine.permute(permutation).matrices[0], self.theirs.matrices[0]
        return len({np.linalg.slogdet(matrix).sign for matrix in sides}) == 1

    def _explain_positions(self) -> str:
        if not (possible := self._list_permutations()):
            return f"The image {comparison.describe_extents(self.mine, self.theirs)}"
        matches = self._list_matches()
        if 0 < len(matches) < len(possible):
            return f"The image {self._describe_move(matches)}"
        # The values do not show which voxel went where, so there is no evidence of a mirror.
        change = self._describe_move(list(filter(self._keeps_handedness, possible)))
        return f"The image {change}" if matches else f"The values differ, and the grid {change}"

    def _explain_values(self, actual: NDArray[Any]) -> str:
        matches = self._list_matches()
        if numbers := describe_renumbering(actual, self.expected):
            note = " They lie symmetrically, so reversing or swapping axes would do that too."
            return (
                f"The objects are in the same places, but are numbered differently: it has "
                f"{numbers}.{note if matches else ''} To allow this, pass compare='labels'."
            )
        wrong = ~self.close.compare(actual, self.expected)
        shift = next(map(self._describe_shift, self._find_shifts(actual, wrong)), None)
        if matches and _count_bits(self.expected[_find_box(self.expected, margin=1)]) >= _MIN_BITS:
            note = f" Its content is symmetric, so it may as well be {shift}." if shift else ""
            return f"The image {self._describe_move(matches)}{note}"
        cause = f"The image is {shift}. " if shift else ""
        return cause + self._describe_wrong_values(actual, wrong)

    def _describe_wrong_values(self, actual: NDArray[Any], wrong: NDArray[np.bool_]) -> str:
        if isinstance(self.close, SameObjects):
            return f"The objects differ: {describe_objects(actual, self.expected)}."
        worst = find_worst(actual, self.expected, wrong)
        steps = [steps[n] for steps, n in zip(self.theirs.steps, worst[-3:], strict=True)]
        point = self.theirs.matrices[worst[-4], :3] @ [*steps, 1]
        place = comparison.format_point(self.theirs, point)
        for dim, position in zip(self.others, worst, strict=False):
            place += f", {dim} position {position}"
        return (
            f"The voxels are in the same places, but {wrong.sum()} of {wrong.size} values "
            f"differ. At {place} it has {actual[worst]}, not {self.expected[worst]}."
        )

    def _describe_shift(self, voxels: tuple[int, ...]) -> str:
        offset = self.theirs.matrices[0, :3, :3] @ voxels
        return comparison.describe_shift(offset, self.theirs, 0.5)

    def _find_shifts(
        self, actual: NDArray[Any], wrong: NDArray[np.bool_]
    ) -> Iterator[tuple[int, ...]]:
        """Yield the shifts by whole voxels that explain the values, except at the edge."""
        shown = [actual, self.expected]
        if isinstance(self.close, SameObjects):
            shown = [values != 0 for values in shown]
        if not _may_have_moved(*shown):
            return
        # On uneven planes, a shift in the array is not one in the world.
        is_even = [bool((np.diff(steps) == 1).all()) for steps in self.theirs.steps]
        # Objects on a background of 0 show how far they went. Otherwise, try the neighbours.
        boxes = _find_box(actual), _find_box(self.expected)
        far = tuple(boxes[0][axis].start - boxes[1][axis].start for axis in (-3, -2, -1))
        near = sorted(itertools.product((0, 1, -1), repeat=3), key=np.count_nonzero)
        for by in filter(any, [*near, far]):
            if any(n and not even for n, even in zip(by, is_even, strict=True)):
                continue
            source, target = _cut_overlap([-n for n in by]), _cut_overlap(list(by))
            kept = self.expected[source]
            if (
                # What has left or entered the array is unexplained, so it must be the lesser part.
                2 * np.count_nonzero(kept) > max(map(np.count_nonzero, shown))
                and wrong[target].any()
                and self.close.is_close(actual[target], kept)
                and _count_bits(kept[_find_box(kept, margin=1)]) >= _MIN_BITS
            ):
                yield by


def _cut_overlap(by: list[int]) -> Any:
    """Return the slices of the voxels that a shift fills with values from within the array."""
    return (..., *(slice(n, None) if n >= 0 else slice(n) for n in by))


def _find_box(values: NDArray[Any], margin: int = 0) -> Any:
    """Return the slices along k, j and i that hold all values other than 0."""
    filled = (values != 0).reshape(-1, *values.shape[-3:]).any(axis=0)
    lines = (filled.any(axis=others) for others in [(1, 2), (0, 2), (0, 1)])
    ends = ((int(line.argmax()), len(line) - int(line[::-1].argmax())) for line in lines)
    return (..., *(slice(max(start - margin, 0), stop + margin) for start, stop in ends))


def _count_bits(values: NDArray[Any]) -> float:
    """Return the information in the values. A uniform patch has none, and matches anywhere."""
    _, counts = np.unique(values, return_counts=True)
    return float((counts * np.log2(values.size / counts)).sum())


def _may_have_moved(actual: NDArray[Any], expected: NDArray[Any]) -> bool:
    """Return False for changes of value that can pass for a shift.

    These are an offset on a ramp, a region that grows from the edge, and inverted stripes.
    """
    if not {actual.dtype.kind, expected.dtype.kind} <= set("biuf"):
        return False
    known = np.isfinite(actual) & np.isfinite(expected)
    mine, theirs = (values[known].astype(np.float64) for values in (actual, expected))
    if not ((mine > theirs).any() and (mine < theirs).any()):
        return False
    mine, theirs = ((part - part.mean()) / (np.ptp(part) or 1) for part in (mine, theirs))
    slope = np.vdot(mine, theirs) / (np.vdot(theirs, theirs) or 1)
    return bool(np.abs(mine - slope * theirs).max() > 1e-6)
