"""Decide whether two NumPy arrays agree: as numbers, or as objects that may be renumbered."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from xvox.model.comparison import join_and
from xvox.multiscale.sampling import is_whole

Compare = Literal["values", "labels"]

_SAMPLED_PLANES = 8


def check_compare(compare: str) -> None:
    if compare not in get_args(Compare):
        raise ValueError(f"compare must be 'values' or 'labels', not {compare!r}.")


@dataclass(frozen=True, eq=False)
class Closeness:
    """The tolerances of `numpy.isclose`. ``atol`` may have a value for each volume."""

    rtol: float = 0.0
    atol: float | NDArray[Any] = 0.0

    def compare(self, actual: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.bool_]:
        """Return where the values are close. NaN equals NaN."""
        both_nan = (actual != actual) & (expected != expected)
        same: NDArray[np.bool_] = np.asarray((actual == expected) | both_nan)
        is_numeric = {actual.dtype.kind, expected.dtype.kind} <= set("biufc")
        if is_numeric and (self.rtol or np.any(self.atol)):
            with np.errstate(over="ignore"):
                same = same | np.isclose(actual, expected, self.rtol, self.atol)
        return same

    def is_close(self, actual: NDArray[Any], expected: NDArray[Any]) -> bool:
        """Return whether all values are close. Test a sample first, since most calls fail."""
        strides = (slice(None, None, n // _SAMPLED_PLANES + 1) for n in expected.shape[-3:])
        few: Any = (..., *strides)
        return all(self.compare(actual[part], expected[part]).all() for part in [few, ...])


class SameObjects(Closeness):
    """Accepts any one-to-one change of the labels that leaves 0, the background, as it is."""

    def compare(self, actual: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.bool_]:
        """Return where the background agrees, and the object is neither merged nor split."""
        own, wanted = _list_overlaps(actual, expected)
        is_torn = np.isin(actual, _find_repeated(own)) | np.isin(expected, _find_repeated(wanted))
        return np.asarray(((actual == 0) == (expected == 0)) & ~is_torn)


def find_worst(
    actual: NDArray[Any], expected: NDArray[Any], wrong: NDArray[np.bool_]
) -> tuple[int, ...]:
    """Return the position of the largest difference, since a smaller one may be only noise."""
    errors: NDArray[Any] = wrong
    if actual.dtype.kind in "fc" and expected.dtype.kind in "fc":
        with np.errstate(all="ignore"):
            errors = np.where(wrong, np.abs(actual - expected), -1)
    return tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))


def can_be_labels(values: NDArray[Any]) -> bool:
    if values.dtype.kind not in "biuf" or not (np.isfinite(values).all() and is_whole(values)):
        return False
    # Any two images whose voxels all differ would pass for renumbered.
    return not values.all() or len(np.unique(values)) < values.size


def _list_overlaps(actual: NDArray[Any], expected: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    """Return the two labels of each pair of objects that share a voxel."""
    shared = (actual != 0) & (expected != 0)
    own, rows = np.unique(actual[shared], return_inverse=True)
    wanted, columns = np.unique(expected[shared], return_inverse=True)
    rows, columns = np.divmod(np.unique(rows * len(wanted) + columns), len(wanted) or 1)
    return own[rows], wanted[columns]


def _find_repeated(labels: NDArray[Any]) -> NDArray[Any]:
    found, counts = np.unique(labels, return_counts=True)
    return np.asarray(found[counts > 1])


def describe_objects(actual: NDArray[Any], expected: NDArray[Any]) -> str:
    """Say how two segmentations differ, apart from their numbering."""
    own, wanted = _list_overlaps(actual, expected)
    faults = []
    for label in _find_repeated(own)[:1]:
        parts = _abridge([str(int(part)) for part in wanted[own == label]])
        faults.append(f"its object {int(label)} joins voxels of the expected objects {parts}")
    for label in _find_repeated(wanted)[:1]:
        parts = _abridge([str(int(part)) for part in own[wanted == label]])
        faults.append(f"the expected object {int(label)} is split among its objects {parts}")
    if lost := np.count_nonzero((actual == 0) & (expected != 0)):
        faults.append(f"it has background in {lost} of the expected objects' voxels")
    if gained := np.count_nonzero((actual != 0) & (expected == 0)):
        faults.append(f"it has objects in {gained} of the expected background's voxels")
    return "; ".join(faults)


def describe_renumbering(actual: NDArray[Any], expected: NDArray[Any]) -> str | None:
    """List the new numbers, if both have the same objects on a background of 0."""
    if expected.all() or not (can_be_labels(actual) and can_be_labels(expected)):
        return None
    # An image with nearly as many values as voxels shows intensities, not objects.
    if 2 * len(np.unique(expected)) > expected.size or not SameObjects().is_close(actual, expected):
        return None
    pairs = sorted(zip(*_list_overlaps(expected, actual), strict=True))
    return _abridge([f"{int(new)} for {int(old)}" for old, new in pairs if old != new])


def _abridge(words: list[str]) -> str:
    return join_and(words if len(words) <= 4 else [*words[:3], f"{len(words) - 3} more"])
