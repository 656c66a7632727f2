"""The colours and names of labels, for both label images and overlays."""

import colorsys
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.window import Window
from xvox.model.meaning import describe_fractions
from xvox.multiscale.sampling import is_whole
from xvox.render.scene import ENTRIES, Transfer, get_level_colors, to_extinction

# The atlas stores each label's palette entry, and half floats are exact only up to 2048.
_HUE_COUNT, _MAX_STATED = 251, 1790
_HUE_STEP = 0.618034  # The golden ratio keeps the hues of nearby labels far apart.


class Palette:
    """``table`` is an ``image-label`` attribute. ``hue_shift`` rotates the default colours."""

    window = Window.between(0, ENTRIES - 1)

    def __init__(self, table: object, hue_shift: int = 0) -> None:
        stated = _read_colors(table)
        self.names = {label: str(name) for label, name in _read_table(table, "properties", "name")}
        self._stated = np.array(sorted(stated)[:_MAX_STATED], dtype=np.int64)
        hues = [
            (*colorsys.hsv_to_rgb((0.04 + (n + hue_shift) * _HUE_STEP) % 1, 0.8, 1), 1)
            for n in range(-1, _HUE_COUNT - 1)
        ]
        self._rgba = np.array([(0,) * 4, *hues, *map(stated.get, self._stated.tolist())])

    def to_rgba(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Return RGBA from 0 to 1, along a new last axis."""
        return np.asarray(self._rgba[self.entries(values)], np.float64)

    def entries(self, values: NDArray[Any]) -> NDArray[np.uint16]:
        """Return each label's position in the palette. NaN counts as background."""
        # Check here too, because only a sample of a lazy array was checked before.
        if not is_whole(values):
            raise ValueError(describe_fractions("labels"))
        labels = np.nan_to_num(values).astype(np.int64)
        entries = np.where(labels, 1 + labels % _HUE_COUNT, 0)
        if len(self._stated):
            at = self._stated.searchsorted(labels).clip(max=len(self._stated) - 1)
            entries = np.where(self._stated[at] == labels, 1 + _HUE_COUNT + at, entries)
        return entries.astype(np.uint16)

    def transfer(self, opacity: float, steps: float = 1) -> Transfer:
        """``opacity`` is one voxel's alpha. The image's finest spacing is ``steps`` such voxels."""
        colors = get_level_colors().colors.copy()
        extinction = np.zeros(ENTRIES, np.float32)
        colors[: len(self._rgba)] = np.rint(self._rgba * 255)
        extinction[: len(self._rgba)] = to_extinction(opacity * self._rgba[:, 3]) * steps
        return Transfer(colors, extinction)


def _read_colors(table: object) -> dict[int, tuple[float, ...]]:
    colors = {}
    for label, rgba in _read_table(table, "colors", "rgba"):
        with contextlib.suppress(TypeError, ValueError):
            colors[label] = tuple(np.array(rgba, dtype=float).reshape(4).clip(0, 255) / 255)
    return colors


def _read_table(table: object, part: str, key: str) -> Iterator[tuple[int, Any]]:
    """Yield ``(label, value)``. Skip malformed entries, and 0, which is always the background."""
    entries = table.get(part) if isinstance(table, Mapping) else None
    for entry in entries if isinstance(entries, list) else ():
        try:
            label, value = int(entry["label-value"]), entry[key]
        except (KeyError, TypeError, ValueError):
            continue
        if 0 < abs(label) < 2**63:
            yield label, value
