"""Whether two sets of voxels agree, and if not, the simplest account of why."""

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.affines import unit_columns
from xvox.testing import wording
from xvox.testing.lattice import Lattice, Turn, turns

_SAMPLED_PLANES = 8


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


def how_moved(mine: Lattice, theirs: Lattice, tolerance: float) -> str:
    pose = int((mine.thickened().gaps(theirs.thickened()) > tolerance).argmax())
    where = f", in the pose at position {pose}," * (len(mine.matrices) > 1)
    return f"is{where} {wording.displacement(mine.poses([pose]), theirs.poses([pose]), tolerance)}."


@dataclass(frozen=True, eq=False)
class Comparison:
    """Values have the axes (..., pose, k, j, i)."""

    mine: Lattice
    theirs: Lattice
    actual: NDArray[Any]
    expected: NDArray[Any]
    close: Closeness
    tolerance: float

    def fault(self, others: list[Hashable]) -> str | None:
        possible = list(turns(self.mine.shape, self.theirs.shape))
        if not possible:
            mine, theirs = wording.extent(self.mine), wording.extent(self.theirs)
            return f"The image has {mine}; expected {theirs}."
        placed = next((turn for turn in possible if self._gap(turn) <= self.tolerance), None)
        if placed is not None and self._same_values(placed):
            return None
        # The turn that pairs equal values shows where each value has gone.
        if equal := [turn for turn in possible if self._same_values(turn)]:
            moved = self.mine.turned(min(equal, key=self._twist))
            return f"The image {how_moved(moved, self.theirs, self.tolerance)}"
        if placed is None:
            moved = self.mine.turned(min(possible, key=self._twist))
            change = how_moved(moved, self.theirs, self.tolerance)
            return f"The values differ, and the grid {change}"
        return self._values_fault(placed.of(self.actual), others)

    def _gap(self, turn: Turn) -> float:
        return float(self.mine.turned(turn).gaps(self.theirs).max())

    def _twist(self, turn: Turn) -> float:
        mine, theirs = (unit_columns(one.matrices) for one in (self.mine.turned(turn), self.theirs))
        return float(np.abs(mine - theirs).sum())

    def _same_values(self, turn: Turn) -> bool:
        return self.close.everywhere(turn.of(self.actual), self.expected)

    def _values_fault(self, actual: NDArray[Any], others: list[Hashable]) -> str:
        wrong = ~self.close.where(actual, self.expected)
        first = np.unravel_index(wrong.argmax(), wrong.shape)
        steps = [steps[n] for steps, n in zip(self.theirs.steps, first[-3:], strict=True)]
        place = wording.point(self.theirs, self.theirs.matrices[first[-4], :3] @ [*steps, 1])
        place += "".join(f", {dim} position {n}" for dim, n in zip(others, first, strict=False))
        slid = "".join(f"The image is {one}. " for one in itertools.islice(self._slides(actual), 1))
        return (
            f"{slid}The voxels are in the same places, but {wrong.sum()} of {wrong.size} values "
            f"differ. At {place} it has {actual[first]}, not {self.expected[first]}."
        )

    def _slides(self, actual: NDArray[Any]) -> Iterator[str]:
        """Shifts of the values by one voxel that explain them, but for the edge."""
        cuts = {0: slice(None), 1: slice(1, None), -1: slice(None, -1)}
        for by in sorted(itertools.product(cuts, repeat=3), key=np.count_nonzero)[1:]:
            kept = self.expected[..., cuts[-by[0]], cuts[-by[1]], cuts[-by[2]]]
            moved = actual[..., cuts[by[0]], cuts[by[1]], cuts[by[2]]]
            # An even patch matches anywhere.
            varied = kept.size > 1 and (kept != kept.flat[0]).any()
            if varied and self.close.everywhere(moved, kept):
                yield wording.shift(self.theirs.matrices[0, :3, :3] @ by, self.theirs, 0.5)
