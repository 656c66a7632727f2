"""Labels that were scaled to fill an integer type come back as 1.999. Make them whole again."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.formats.views import ConvertedSource
from xvox.model.patches import classify_values, is_whole, sample_patches

_ROUNDING = 1e-6  # of a value, by the header's float32 slope and intercept
_NEAR_LABEL = 0.05
_COARSEST_STEP = 0.5  # with a coarser one, every value is within half a step of a whole number


def label_tolerance(
    stored: np.dtype[Any], rescale: tuple[float, float] | None, is_claimed: bool
) -> float:
    """Return how far scaling may have moved a label; 0 if the header rules out such labels."""
    if rescale is None or stored.kind not in "iuf" or not any(part % 1 for part in rescale):
        return 0.0
    slope, intercept = rescale
    if stored.kind == "f":
        return _NEAR_LABEL * is_claimed
    highest = float(np.iinfo(stored).max) * slope + intercept
    dust = _ROUNDING * (abs(highest) + abs(intercept))
    if is_claimed:
        return max(abs(slope) / 2 + dust, _NEAR_LABEL)
    # nibabel and SPM give the highest stored number to the highest label.
    is_likely = abs(slope) < _COARSEST_STEP and abs(highest - round(highest)) <= dust
    return abs(slope) / 2 + dust if is_likely else 0.0


@dataclass(frozen=True)
class _Snapped:
    """Enough of an array for `sample_patches`, whose values near whole numbers are those."""

    source: Any
    tolerance: float

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.source.shape)

    @property
    def dtype(self) -> Any:
        return self.source.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, key: tuple[Any, ...]) -> NDArray[Any]:
        parts = [slice(part, part + 1) if isinstance(part, int) else part for part in key]
        box = tuple(slice(*part.indices(n)) for part, n in zip(parts, self.shape, strict=True))
        is_loaded = isinstance(self.source, np.ndarray)
        values = self.source[box] if is_loaded else self.source.read(box)
        return _snap(values.reshape(values.shape[-3:]), self.tolerance)

    def holds_labels(self, is_claimed: bool) -> bool:
        if is_claimed:
            return all(map(is_whole, sample_patches(self)))
        return classify_values(self) != "other"


def _snap(values: NDArray[Any], tolerance: float) -> NDArray[Any]:
    whole = np.rint(values) + 0
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(values - whole) <= tolerance, whole, values)


def make_whole(values: NDArray[Any], tolerance: float, is_claimed: bool) -> NDArray[Any]:
    """Return loaded values as `WholeLabels` would read them."""
    is_labels = tolerance and _Snapped(values, tolerance).holds_labels(is_claimed)
    return _snap(values, tolerance) if is_labels else values


@dataclass(frozen=True, eq=False)
class WholeLabels(ConvertedSource):
    """The first read takes a sample, and the values are rounded only if it shows labels."""

    tolerance: float
    is_claimed: bool

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stored.dtype

    @functools.cached_property
    def _holds_labels(self) -> bool:
        return _Snapped(self.stored, self.tolerance).holds_labels(self.is_claimed)

    def read(self, box: tuple[slice, ...]) -> NDArray[Any]:
        is_labels, values = self._holds_labels, self.stored.read(box)
        return _snap(values, self.tolerance) if is_labels else values
