"""Place an image whose file may leave its sizes out, with the ``spacing=`` and ``units=`` given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from xvox.errors import warn
from xvox.geometry.affines import VOXEL_DIMS, Floats, compose
from xvox.geometry.units import length_ratio, to_short_name

_MAX_SIZE = 1e30

Spacing: TypeAlias = float | Sequence[float | None] | Mapping[str, float] | None
Sizes: TypeAlias = tuple[float | None, ...]


@dataclass(frozen=True, eq=False)
class Calibration:
    """What a file states. ``sizes`` are along k, j and i, and None where they are unknown."""

    sizes: Sizes = (None, None, None)
    units: str | None = None
    origin: Sequence[float] = (0.0, 0.0, 0.0)
    direction: Floats = field(default_factory=lambda: np.eye(3))
    # The voxel at the world's zero. If the file states that, the origin follows the sizes.
    zero: Sequence[float] = (0.0, 0.0, 0.0)

    def list_unknown(self, planes: int) -> list[str]:
        """A single plane needs no thickness."""
        pairs = zip(VOXEL_DIMS, self.sizes, strict=True)
        return [dim for dim, size in pairs if size is None and (dim != "k" or planes > 1)]

    def override(self, spacing: Spacing, units: str | None) -> "Calibration":
        """``spacing`` is in ``units``, or else in the file's. The file's sizes are converted."""
        units = self.units if units is None else to_short_name(units)
        stated = _parse_spacing(spacing)
        is_replaced = None not in stated and not any(self.origin)
        ratio = length_ratio(self.units, units) if self.units and units and not is_replaced else 1.0
        pairs = zip(stated, self.sizes, strict=True)
        sizes = tuple(given or (own and own * ratio) for given, own in pairs)
        return replace(self, sizes=sizes, units=units, origin=[ratio * at for at in self.origin])

    def place(self, planes: int) -> tuple[Floats, str | None]:
        """Return the affine and its unit. One unknown size makes the unit unknown."""
        depth, *sizes = self.sizes
        steps = [depth or (planes == 1 and sizes[-1]) or 1.0, *(size or 1.0 for size in sizes)]
        units = None if self.list_unknown(planes) else self.units
        linear = self.direction * steps + 0.0
        return compose(linear, self.origin - linear @ self.zero), units


def calibrate(
    stated: Calibration, planes: int, spacing: Spacing, units: str | None, source: object
) -> tuple[Floats, str | None]:
    """Return the affine and its unit, and warn of sizes that nobody has stated."""
    found = stated.override(spacing, units)
    if unknown := ", ".join(found.list_unknown(planes)):
        if units is not None:
            raise TypeError(f"{source} states no size along {unknown}, so units= needs spacing=.")
        known = f" (the others are in {found.units})" if found.units and any(found.sizes) else ""
        warn(
            f"{source} states no voxel size along {unknown}{known}, so the spacing there is 1 and "
            "the unit is unknown. State them with xvox.open(..., spacing=, units=)."
        )
    return found.place(planes)


def to_size(value: Any) -> float | None:
    """Return a file's number if it can be a size."""
    try:
        return float(value) if 1 / _MAX_SIZE < float(value) < _MAX_SIZE else None
    except (OverflowError, TypeError, ValueError):
        return None


def _parse_spacing(spacing: Any) -> Sizes:
    if isinstance(spacing, Mapping):
        sizes = [spacing.get(dim) for dim in VOXEL_DIMS] if set(spacing) <= set(VOXEL_DIMS) else []
    else:
        sizes = list(spacing) if np.iterable(spacing) else [spacing] * 3
    if len(sizes) != 3 or not all(n is None or (isinstance(n, Real) and to_size(n)) for n in sizes):
        raise ValueError(
            "spacing must be a positive number, three for k, j and i, or a dict by those names, "
            f"not {spacing!r}."
        )
    return tuple(map(to_size, sizes))
