"""Intensity windows, and pixel padding: values that fill the space outside a scanned region."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# In Hounsfield units, as (center, width).
CT_PRESETS = {
    "abdomen": (40, 400),
    "bone": (400, 1800),
    "brain": (40, 80),
    "liver": (30, 150),
    "lung": (-600, 1500),
    "mediastinum": (50, 350),
    "soft-tissue": (40, 400),
    "stroke": (40, 40),
    "subdural": (75, 215),
    "vessels": (300, 600),
}

Padding = Sequence[float] | None  # the lowest and the highest padding value


@dataclass(frozen=True)
class Window:
    """The range of voxel values that is mapped onto [0, 1]."""

    center: float
    width: float

    def __post_init__(self) -> None:
        if not (math.isfinite(self.center) and math.isfinite(self.width) and self.width > 0):
            raise ValueError(
                "A window needs a finite center and a positive width, "
                f"not center={self.center}, width={self.width}."
            )

    @classmethod
    def parse(cls, given: Any) -> "Window":
        """Parse ``(center, width)``, or the name of a CT preset."""
        try:
            if isinstance(given, str):
                return cls(*CT_PRESETS[re.sub("[ _]", "-", given.lower())])
            center, width = map(float, given)
        except (KeyError, TypeError, ValueError):
            raise ValueError(
                f"A window is two numbers, (center, width), or one of {list(CT_PRESETS)}; "
                f"not {given!r}."
            ) from None
        return cls(center, width)

    @classmethod
    def between(cls, low: float, high: float) -> "Window":
        return cls(low / 2 + high / 2, high - low)

    def with_ends(self, low: float | None, high: float | None) -> "Window":
        """Replace the ends that are given, which users know as ``vmin`` and ``vmax``."""
        given = [end for end in (low, high) if end is not None]
        if not given:
            return self
        if all(isinstance(end, int | float) for end in given):
            # An end that is not given makes way for the one that is.
            if low is None:
                low = self.low if self.low < given[0] else given[0] - self.width
            if high is None:
                high = self.high if self.high > low else low + self.width
            if low < high:
                return Window.between(low, high)
        raise ValueError(f"vmin must be a number below vmax, but they are {low!r} and {high!r}.")

    @property
    def low(self) -> float:
        return self.center - self.width / 2

    @property
    def high(self) -> float:
        return self.center + self.width / 2


def find_padding(values: NDArray[Any], padding: Padding) -> NDArray[np.bool_] | None:
    """Return where the values are padding, or None if none is."""
    if padding is None or values.dtype.kind not in "iuf":
        return None
    # Round the ends in the same way as float voxels were rounded.
    low, high = np.array(padding, values.dtype if values.dtype.kind == "f" else None)
    found: NDArray[np.bool_] = (low <= values) & (values <= high)
    return found if found.any() else None


def is_measured(values: NDArray[Any], padding: Padding) -> NDArray[np.bool_]:
    """Return where the values are finite and are not padding."""
    measured: NDArray[np.bool_] = np.isfinite(values)
    found = find_padding(values, padding)
    return measured if found is None else measured & ~found
