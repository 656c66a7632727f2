"""Measure how well a transform aligns two volumes, on a scale of 0 to 1 that suits any pair."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.affines import Floats, transform_points

_MAX_POINTS = 2**17
_MIN_POINTS = 32


@dataclass(frozen=True, eq=False)
class Volume:
    """``values`` run from 0 to 1, and only those that ``mask`` marks are compared."""

    values: NDArray[np.float32]
    mask: NDArray[np.bool_]
    index_to_world: Floats


class Fit(NamedTuple):
    """``agreement`` is 0 for unrelated values and 1 if one image predicts the other.

    ``overlap`` is the share of the smaller image that was compared.
    """

    agreement: float
    overlap: float

    @property
    def score(self) -> float:
        """A sliver of overlap may agree by chance, so it counts for less."""
        return float(self.agreement * self.overlap**0.1)


def measure_fit(fixed: Volume, moving: Volume, fixed_to_moving: Floats, metric: str) -> Fit:
    from scipy.ndimage import map_coordinates

    numbers = _choose_voxels(fixed.mask)
    matrix = np.linalg.solve(moving.index_to_world, fixed_to_moving @ fixed.index_to_world)
    points = transform_points(matrix, np.transpose(np.unravel_index(numbers, fixed.mask.shape)))
    nearest = np.rint(points.clip(-1, moving.mask.shape)).astype(np.int64)
    inside = np.flatnonzero(((nearest >= 0) & (nearest < moving.mask.shape)).all(axis=1))
    inside = inside[moving.mask[tuple(nearest[inside].T)]]
    if len(inside) < _MIN_POINTS:
        return Fit(0.0, 0.0)
    fixed_values = fixed.values.flat[numbers[inside]]
    moving_values = map_coordinates(moving.values, points[inside].T, order=1, mode="nearest")
    sizes = np.count_nonzero(moving.mask), np.count_nonzero(fixed.mask)
    ratio = sizes[0] / sizes[1] / abs(np.linalg.det(matrix))
    overlap = min(len(inside) / len(numbers) / min(ratio, 1), 1.0)
    if min(np.ptp(fixed_values), np.ptp(moving_values)) < 1e-6:
        return Fit(0.0, overlap)
    if metric == "correlation":
        return Fit(abs(float(np.corrcoef(fixed_values, moving_values)[0, 1])), overlap)
    return Fit(_correlate_information(fixed_values, moving_values), overlap)


def _choose_voxels(mask: NDArray[np.bool_]) -> NDArray[np.int64]:
    tries = round(_MAX_POINTS * mask.size / np.count_nonzero(mask))
    if 4 * tries >= mask.size:
        numbers = np.flatnonzero(mask)
        return np.random.default_rng(0).permutation(numbers)[:_MAX_POINTS]
    numbers = np.random.default_rng(0).integers(0, mask.size, tries)
    return np.asarray(numbers[mask.flat[numbers]])


def _correlate_information(first: NDArray[Any], second: NDArray[Any]) -> float:
    """Return the correlation of two normal variables with this much mutual information."""
    # Few bins keep the information of unrelated images near 0.
    bins = int(np.clip(len(first) ** 0.25, 2, 16))
    # The bins end at percentiles, so that a hot pixel does not put all other values in one bin.
    ends = [np.percentile(values, (0.1, 99.9)) for values in (first, second)]
    joint, _, _ = np.histogram2d(first.clip(*ends[0]), second.clip(*ends[1]), bins)
    joint /= joint.sum()
    independent, seen = np.outer(joint.sum(axis=1), joint.sum(axis=0)), joint > 0
    information = max(float((joint[seen] * np.log(joint[seen] / independent[seen])).sum()), 0)
    return float(np.sqrt(1 - np.exp(-2 * information)))
