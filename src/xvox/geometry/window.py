"""A range of values that is mapped onto [0, 1]."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Window:
    center: float
    width: float

    def __post_init__(self) -> None:
        if not (math.isfinite(self.center) and math.isfinite(self.width) and self.width > 0):
            raise ValueError(
                "A window needs a finite center and a positive width, "
                f"not center={self.center}, width={self.width}."
            )

    @classmethod
    def between(cls, low: float, high: float) -> "Window":
        return cls(low / 2 + high / 2, high - low)

    @property
    def low(self) -> float:
        return self.center - self.width / 2

    @property
    def high(self) -> float:
        return self.center + self.width / 2
