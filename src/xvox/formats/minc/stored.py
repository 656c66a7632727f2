"""What MINC 1 and 2 both hold, whichever container it came from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.formats.chunking import Box
from xvox.formats.views import Converted
from xvox.model.selection import VoxelSource

MOST_SMALL_VALUES = 2**24  # of image-min, image-max or a dimension's own values


@dataclass(frozen=True, eq=False)
class Variable:
    """Nothing is read or checked until ``source`` or ``values`` is called."""

    name: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    attrs: Mapping[str, Any]
    source: Callable[[], VoxelSource]
    values: Callable[[], NDArray[Any]]

    def text(self, key: str) -> str:
        """In lower case, without the underscores that pad MINC's words."""
        value = self.attrs.get(key, "")
        text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
        return text.strip("\0_ ").lower()

    def numbers(self, key: str, *default: float) -> NDArray[np.float64]:
        value = self.attrs.get(key, default)
        numbers = np.ravel(value)
        if numbers.dtype.kind in "iuf" and len(numbers) == len(default):
            with np.errstate(invalid="ignore"):
                if np.isfinite(numbers := numbers.astype(np.float64)).all():
                    return numbers
        raise ValueError(
            f"its {self.name}:{key} is {value!r:.60}, not {len(default)} finite numbers. "
            "Correct it with minc_modify_header."
        )

    def small_values(self) -> NDArray[np.float64]:
        if np.prod(self.shape, dtype=float) > MOST_SMALL_VALUES:
            raise ValueError(f"its {self.name} has the shape {self.shape}; it must be damaged.")
        with np.errstate(invalid="ignore"):
            return self.values().astype(np.float64)


@dataclass(frozen=True, eq=False)
class Rescaled(Converted):
    """``slopes`` and ``intercepts`` have the image's axes, of length 1 where they do not vary."""

    valid: tuple[float, float]
    slopes: NDArray[np.float64]
    intercepts: NDArray[np.float64]

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(self.stored.dtype, np.float32)

    def read(self, box: Box) -> NDArray[Any]:
        stored = self.stored.read(box)
        slopes, intercepts = (
            np.broadcast_to(one, self.shape)[box] for one in (self.slopes, self.intercepts)
        )
        values = np.empty(stored.shape, self.dtype)
        # In float64, so that labels come out whole, and by planes, so that it takes no room.
        for plane in np.ndindex(stored.shape[:1] if stored.shape[-1] <= 4 else stored.shape[:-2]):
            valid = stored[plane].astype(np.float64).clip(*self.valid)
            values[plane] = valid * slopes[plane] + intercepts[plane]
        return values
