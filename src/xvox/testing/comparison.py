"""Whether two sets of voxels agree, and if not, the simplest account of why."""

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.affines import unit_columns
from xvox.multiscale.sampling import is_whole
from xvox.testing import messages
from xvox.testing.positions import AxisPermutation, VoxelPositions, turns

_SAMPLED_PLANES = 8
# A smaller or plainer region than this may match by chance under one of the 26 shifts.
_CONVINCING_BITS = 10


@dataclass(frozen=True)
class Closeness:
    rtol: float = 0.0
    atol: float = 0.0

    def where(self, actual: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.bool_]:
        """NaN equals NaN."""
        same: NDArray[np.bool_] = (actual == expected) | (actual != actual) & (expected != expected)
        if (self.rtol or self.atol) and {actual.dtype.kind, expected.dtype.kind} <= set("biufc"):
            same = same | np.isclose(actual, expected, self.rtol, self.atol)
        return same

    def everywhere(self, actual: NDArray[Any], expected: NDArray[Any]) -> bool:
        """A sample comes first, since most of the guesses that are tried are wrong."""
        few: Any = (
            ...,
            *(slice(None, None, n // _SAMPLED_PLANES + 1) for n in expected.shape[-3:]),
        )
        return all(self.where(actual[part], expected[part]).all() for part in [few, ...])


def how_moved(mine: VoxelPositions, theirs: VoxelPositions, tolerance: float) -> str:
    pose = int((mine.thickened().gaps(theirs.thickened()) > tolerance).argmax())
    where = f", in the pose at position {pose}," * (len(mine.matrices) > 1)
    moved = messages.describe_displacement(mine.poses([pose]), theirs.poses([pose]), tolerance)
    return f"is{where} {moved}."


@dataclass(frozen=True, eq=False)
class Comparison:
    """Values have the axes (..., pose, k, j, i)."""

    mine: VoxelPositions
    theirs: VoxelPositions
    actual: NDArray[Any]
    expected: NDArray[Any]
    close: Closeness
    tolerance: float

    def fault(self, others: list[Hashable]) -> str | None:
        possible = list(turns(self.mine.shape, self.theirs.shape))
        if not possible:
            mine, theirs = (
                messages.describe_extent(self.mine),
                messages.describe_extent(self.theirs),
            )
            return f"The image has {mine}; expected {theirs}."
        placed = next((turn for turn in possible if self._gap(turn) <= self.tolerance), None)
        if placed is not None and self._same_values(placed):
            return None
        # The turn that pairs equal values shows where each value has gone.
        equal = [turn for turn in possible if self._same_values(turn)]
        if placed is not None and (numbers := _new_numbers(placed.of(self.actual), self.expected)):
            return messages.describe_renumbering(numbers, is_symmetric=bool(equal))
        if equal:
            moved = self.mine.turned(min(equal, key=self._twist))
            return f"The image {how_moved(moved, self.theirs, self.tolerance)}"
        if placed is None:
            moved = self.mine.turned(min(possible, key=self._twist))
            change = how_moved(moved, self.theirs, self.tolerance)
            return f"The values differ, and the grid {change}"
        return self._values_fault(placed.of(self.actual), others)

    def _gap(self, turn: AxisPermutation) -> float:
        return float(self.mine.turned(turn).gaps(self.theirs).max())

    def _twist(self, turn: AxisPermutation) -> float:
        mine, theirs = (unit_columns(one.matrices) for one in (self.mine.turned(turn), self.theirs))
        return float(np.abs(mine - theirs).sum())

    def _same_values(self, turn: AxisPermutation) -> bool:
        return self.close.everywhere(turn.of(self.actual), self.expected)

    def _values_fault(self, actual: NDArray[Any], others: list[Hashable]) -> str:
        wrong = ~self.close.where(actual, self.expected)
        first = np.unravel_index(wrong.argmax(), wrong.shape)
        steps = [steps[n] for steps, n in zip(self.theirs.steps, first[-3:], strict=True)]
        place = messages.format_point(
            self.theirs, self.theirs.matrices[first[-4], :3] @ [*steps, 1]
        )
        place += "".join(f", {dim} position {n}" for dim, n in zip(others, first, strict=False))
        shifted = next(self._find_shifts(actual, wrong), None)
        return (f"The image is {shifted}. " if shifted else "") + (
            f"The voxels are in the same places, but {wrong.sum()} of {wrong.size} values "
            f"differ. At {place} it has {actual[first]}, not {self.expected[first]}."
        )

    def _find_shifts(self, actual: NDArray[Any], wrong: NDArray[np.bool_]) -> Iterator[str]:
        """Yield the shifts by one voxel that explain the values, but for the edge."""
        cuts = {0: slice(None), 1: slice(1, None), -1: slice(None, -1)}
        for by in sorted(itertools.product(cuts, repeat=3), key=np.count_nonzero)[1:]:
            source: Any = (..., *(cuts[-step] for step in by))
            target: Any = (..., *(cuts[step] for step in by))
            if (
                wrong[target].any()
                and self.close.everywhere(actual[target], self.expected[source])
                and _count_bits(self.expected[source]) >= _CONVINCING_BITS
                and not _is_rescaled(actual, self.expected)
            ):
                yield messages.describe_shift(
                    self.theirs.matrices[0, :3, :3] @ by, self.theirs, 0.5
                )


def _new_numbers(actual: NDArray[Any], expected: NDArray[Any]) -> dict[int, int]:
    """Return the new number of each object, if both have the same objects on a background of 0."""
    background = expected == 0
    if not (background.any() and np.array_equal(actual == 0, background)):
        return {}
    if not all(is_whole(values) and np.isfinite(values).all() for values in (actual, expected)):
        return {}
    old, firsts, objects = np.unique(expected, return_index=True, return_inverse=True)
    new = actual.flat[firsts]
    # Any two images whose values are all different would pass for renumbered.
    if 2 * len(old) > expected.size or len(np.unique(new)) < len(old):
        return {}
    if not np.array_equal(new[objects], actual):
        return {}
    return {int(was): int(now) for was, now in zip(old, new, strict=True) if was != now}


def _count_bits(values: NDArray[Any]) -> float:
    """Return how much information the values hold. An even patch has none, and matches anywhere."""
    _, counts = np.unique(values, return_counts=True)
    return float((counts * np.log2(values.size / counts)).sum())


def _is_rescaled(actual: NDArray[Any], expected: NDArray[Any]) -> bool:
    """Return whether a slope and an offset explain the values. On a ramp they look like a shift."""
    if not all(part.dtype.kind in "iuf" and np.isfinite(part).all() for part in (actual, expected)):
        return False
    mine, theirs = (part - part.mean(dtype=np.float64) for part in (actual, expected))
    slope = np.vdot(mine, theirs) / (np.vdot(theirs, theirs) or 1)
    return bool(np.abs(mine - slope * theirs).max() <= 1e-6 * np.abs(mine).max())
