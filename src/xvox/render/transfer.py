"""The transfer function: a colour and an opacity for each windowed value."""

import colorsys
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from xvox.geometry.affines import Floats

ENTRIES = 4096
TABLE_WIDTH = 64  # the table is stored as a square, which every device can hold
_MAX_OPACITY = 1 - 1e-12


@dataclass(frozen=True, eq=False)
class Transfer:
    """``extinction`` is how often light is halved along one finest spacing."""

    colors: NDArray[np.uint8]
    extinction: NDArray[np.float32]

    @classmethod
    def of(cls, cmap: Any, opacity: ArrayLike) -> "Transfer":
        values = np.linspace(0, 1, ENTRIES)
        alpha = np.interp(values, *opacity_points(opacity).T)
        return cls(_colors(cmap, values), extinction_of(alpha))

    @functools.cached_property
    def table(self) -> NDArray[np.uint32]:
        """Two words an entry: packed RGBA, and the bits of the extinction."""
        words = [self.colors.view(np.uint32)[:, 0], self.extinction.view(np.uint32)]
        return np.stack(words, axis=-1).reshape(-1, TABLE_WIDTH, 2)


def level_color(level: int) -> tuple[int, ...]:
    """Red for the finest. Neighbours differ clearly, and the eighth is red again."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(level * 2 / 7 % 1, 0.75, 1))


@functools.cache
def level_colors() -> Transfer:
    """The labels' table before it has labels. Its last entries are the colours of the levels."""
    colors = np.zeros((ENTRIES, 4), np.uint8)
    colors[:-65:-1, :3] = [level_color(level) for level in range(64)]
    return Transfer(colors, np.zeros(ENTRIES, np.float32))


def extinction_of(alpha: ArrayLike) -> NDArray[np.float32]:
    return np.asarray(-np.log2(1 - np.minimum(alpha, _MAX_OPACITY)) + 0, np.float32)


def opacity_points(opacity: ArrayLike) -> Floats:
    try:
        points = np.array(opacity, dtype=np.float64)
    except (TypeError, ValueError):
        points = np.empty(0)
    shaped = points.ndim == 2 and points.shape[1] == 2 and len(points) > 0
    if not (
        shaped and ((points >= 0) & (points <= 1)).all() and (np.diff(points[:, 0]) >= 0).all()
    ):
        raise ValueError(
            "opacity must list (windowed value, alpha) pairs in rising order of value, with both "
            f"in [0, 1], such as [(0, 0), (1, 0.3)]; got {opacity!r}."
        )
    return points


def _colors(cmap: Any, values: Floats) -> NDArray[np.uint8]:
    from cmap import Colormap

    try:
        rgba = Colormap(cmap)(values, N=ENTRIES)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{cmap!r} is not a colour map. Use a name such as 'gray', 'bone', 'magma' or "
            "'viridis', or a list of colours."
        ) from error
    return np.rint(rgba * 255).astype(np.uint8)


def parse_color(color: Any) -> tuple[float, ...]:
    from cmap import Color

    try:
        return tuple(Color(color))[:3]
    except (ValueError, TypeError) as error:
        raise ValueError(f"{color!r} is not a colour. Use 'white' or '#203040', say.") from error
