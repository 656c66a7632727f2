"""The colours and names of labels."""

import colorsys
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.window import Window
from xvox.model.meaning import describe_fractions
from xvox.multiscale.sampling import is_whole
from xvox.render.scene import ENTRIES, Transfer, extinction_of, level_colors

# A texel holds a number in the palette, which half floats can do exactly up to 2048.
_HUES, _MAX_STATED = 251, 1790
_GOLDEN = 0.618034


class Palette:
    """``table`` is an ``image-label`` attribute. Each ``turn`` gives labels other default hues."""

    window = Window.between(0, ENTRIES - 1)

    def __init__(self, table: Any, turn: int = 0) -> None:
        stated = _stated_colors(table)
        self.names = {label: str(name) for label, name in _listed(table, "properties", "name")}
        self._stated = np.array(sorted(stated)[:_MAX_STATED], dtype=np.int64)
        hues = [
            (*colorsys.hsv_to_rgb((0.04 + (n + turn) * _GOLDEN) % 1, 0.8, 1), 1)
            for n in range(-1, _HUES - 1)
        ]
        self._rgba = np.array([(0,) * 4, *hues, *map(stated.get, self._stated.tolist())])

    def colors(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Return RGBA from 0 to 1, along a new last axis."""
        return np.asarray(self._rgba[self.entries(values)], np.float64)

    def entries(self, values: NDArray[Any]) -> NDArray[np.uint16]:
        """Return each label's number in the palette. NaN is no label."""
        # Of a lazy array, only a sample was checked before.
        if not is_whole(values):
            raise ValueError(describe_fractions("labels"))
        labels = np.nan_to_num(values).astype(np.int64)
        entries = np.where(labels, 1 + labels % _HUES, 0)
        if len(self._stated):
            at = self._stated.searchsorted(labels).clip(max=len(self._stated) - 1)
            entries = np.where(self._stated[at] == labels, 1 + _HUES + at, entries)
        return entries.astype(np.uint16)

    def transfer(self, opacity: float, steps: float = 1) -> Transfer:
        """``opacity`` is that of one voxel, and the image's finest spacing is ``steps`` voxels."""
        colors, extinction = level_colors().colors.copy(), np.zeros(ENTRIES, np.float32)
        colors[: len(self._rgba)] = np.rint(self._rgba * 255)
        extinction[: len(self._rgba)] = extinction_of(opacity * self._rgba[:, 3]) * steps
        return Transfer(colors, extinction)


def _stated_colors(table: Any) -> dict[int, tuple[float, ...]]:
    colors = {}
    for label, rgba in _listed(table, "colors", "rgba"):
        with contextlib.suppress(TypeError, ValueError):
            colors[label] = tuple(np.array(rgba, dtype=float).reshape(4).clip(0, 255) / 255)
    return colors


def _listed(table: Any, part: str, key: str) -> Iterator[tuple[int, Any]]:
    """Skip malformed entries, and 0, which is the background whatever the table says."""
    entries = table.get(part) if isinstance(table, Mapping) else None
    for entry in entries if isinstance(entries, list) else ():
        try:
            label, value = int(entry["label-value"]), entry[key]
        except (KeyError, TypeError, ValueError):
            continue
        if 0 < abs(label) < 2**63:
            yield label, value
