"""The colours and names of labels, and the default colours of channels."""

import colorsys
import contextlib
import copy
import itertools
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.window import Window
from xvox.model.meaning import describe_fractions, read_label_table
from xvox.multiscale.sampling import is_whole
from xvox.render.scene import ENTRIES, Transfer, get_level_colors, parse_color, to_extinction
from xvox.scene.settings import Settings

# The atlas stores each label's palette entry, and half floats are exact only up to 2048.
_HUE_COUNT, _MAX_STATED = 251, 1790
_HUE_STEP = 0.618034  # The golden ratio keeps the hues of nearby labels far apart.
_MAX_LISTED = 20

# The first five stay apart for readers with any kind of colour blindness. So red dyes get magenta.
_GREEN, _MAGENTA, _BLUE, _WHITE = "#00FF00", "#FF00FF", "#0040FF", "#FFFFFF"
_CHANNEL_COLORS = (_GREEN, _MAGENTA, _BLUE, _WHITE, "#C04000", "#00FFFF", "#FFFF00", "#A0A0A0")
_WARM_MAGENTA = "#FF30B0"  # Beside blue, pure magenta looks blue too if red is not seen.
# Dyes, stains, and the wavelengths that excite them. The first pattern that matches counts.
_COLORS_BY_NAME = {
    r"far.?red|cy5|cy7|irfp|draq|\bapc\b|(?<!\d)6[3-8]\d(?!\d)": _WHITE,
    r"dapi|hoechst|nucle|bfp|blue|(?<!\d)(3[5-9]\d|405)(?!\d)": _BLUE,
    r"gfp|fitc|gcamp|yfp|venus|cy2|green|(?<!\d)(4[7-9]\d|514)(?!\d)": _GREEN,
    r"rfp|cherry|tomato|scarlet|tritc|rhodamine|cy3|(ds|tx|texas|\b)red|magenta": _MAGENTA,
    r"(?<!\d)5[3-9]\d(?!\d)": _MAGENTA,
    r"bright|trans|phase|\bdic\b|\bbf\b|gr[ae]y|white": _WHITE,
    r"cfp|cyan|turquoise|cerulean": "#00FFFF",
}


class Palette:
    """``table`` is an ``image-label`` attribute. ``hue_shift`` rotates the default colours."""

    window = Window.between(0, ENTRIES - 1)

    def __init__(self, table: object, hue_shift: int = 0) -> None:
        self.hue_shift = hue_shift
        self.shown: tuple[int, ...] | None = None  # if set, all other labels count as background
        self.names = {label: str(name) for label, name in _read_table(table, "properties", "name")}
        self._set_colors(dict(sorted(_read_colors(table).items())))

    def _set_colors(self, stated: dict[int, tuple[float, ...]]) -> None:
        """Only the first labels of ``stated`` fit in the palette."""
        self.stated = dict(sorted(itertools.islice(stated.items(), _MAX_STATED)))
        self._stated = np.array(list(self.stated), dtype=np.int64)
        hues = [
            (*colorsys.hsv_to_rgb((0.04 + (n + self.hue_shift) * _HUE_STEP) % 1, 0.8, 1), 1)
            for n in range(-1, _HUE_COUNT - 1)
        ]
        self.rgba = np.array([(0,) * 4, *hues, *self.stated.values()])

    @property
    def key(self) -> Hashable:
        """Two palettes of one layer give each label the same entry if their keys are equal."""
        return self.shown, self._stated.tobytes()

    def apply(self, settings: Settings) -> Self:
        """Return a palette with the settings' ``label_colors`` and ``show_labels``."""
        palette = copy.copy(self)
        if settings.label_colors:
            try:
                given = {int(n): parse_color(color) for n, color in settings.label_colors.items()}
            except (AttributeError, ValueError) as error:
                raise ValueError(
                    f"label_colors must be a dict such as {{17: 'red'}}. {error}"
                ) from None
            given.pop(0, None)
            palette._set_colors(given | self.stated | given)
        if settings.show_labels is not None:
            palette.shown = self._find_labels(settings.show_labels)
        return palette

    def _find_labels(self, show_labels: Any) -> tuple[int, ...]:
        """The labels may be given by value or by name."""
        shown: list[int] = []
        for key in show_labels if isinstance(show_labels, list) else [show_labels]:
            is_value = isinstance(key, int | float) and key % 1 == 0 and abs(key) < 2**63
            found = [int(key)] if is_value else [n for n in self.names if self.names[n] == key]
            if not found:
                raise ValueError(
                    f"show_labels takes whole numbers or the labels' names, not {key!r}. The names "
                    f"are {list(self.names.values())[:_MAX_LISTED] or 'not known'}."
                )
            shown += found
        return tuple(dict.fromkeys(shown))

    def to_rgba(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Return RGBA from 0 to 1, along a new last axis."""
        return np.asarray(self.rgba[self.entries(values)], np.float64)

    def entries(self, values: NDArray[Any]) -> NDArray[np.uint16]:
        """Return each label's position in the palette. NaN counts as background."""
        # Check here too, because only a sample of a lazy array was checked before.
        if not is_whole(values):
            raise ValueError(describe_fractions("labels"))
        labels = np.nan_to_num(values).astype(np.int64)
        if self.shown is not None:
            labels = np.where(np.isin(labels, self.shown), labels, 0)
        entries = np.where(labels, 1 + labels % _HUE_COUNT, 0)
        if len(self._stated):
            at = self._stated.searchsorted(labels).clip(max=len(self._stated) - 1)
            entries = np.where(self._stated[at] == labels, 1 + _HUE_COUNT + at, entries)
        return entries.astype(np.uint16)

    def transfer(self, opacity: float) -> Transfer:
        """``opacity`` is one voxel's alpha."""
        colors = get_level_colors().colors.copy()
        extinction = np.zeros(ENTRIES, np.float32)
        colors[: len(self.rgba)] = np.rint(self.rgba * 255)
        extinction[: len(self.rgba)] = to_extinction(opacity * self.rgba[:, 3])
        return Transfer(colors, extinction)


def choose_colors_by_name(names: Sequence[str]) -> list[str]:
    """Return a colour for each of several channels. Among the first eight, no two are equal."""
    colors: dict[int, str] = {}
    for number, name in enumerate(names):
        words = name.lower().replace("_", " ")
        suited = (color for pattern, color in _COLORS_BY_NAME.items() if re.search(pattern, words))
        if (color := next(suited, None)) and color not in colors.values():
            colors[number] = color
    free = [color for color in _CHANNEL_COLORS if color not in colors.values()]
    spare = itertools.chain(free, itertools.cycle(_CHANNEL_COLORS))
    chosen = [colors.get(number) or next(spare) for number in range(len(names))]
    return [_WARM_MAGENTA if color == _MAGENTA and _BLUE in chosen else color for color in chosen]


def _read_colors(table: object) -> dict[int, tuple[float, ...]]:
    colors = {}
    for label, rgba in _read_table(table, "colors", "rgba"):
        with contextlib.suppress(TypeError, ValueError):
            colors[label] = tuple(np.array(rgba, dtype=float).reshape(4).clip(0, 255) / 255)
    return colors


def _read_table(table: object, part: str, key: str) -> Iterator[tuple[int, Any]]:
    """Yield ``(label, value)``. Skip malformed entries, and 0, which is always the background."""
    for label, value in read_label_table(table, part, key):
        if 0 < abs(label) < 2**63:
            yield label, value
