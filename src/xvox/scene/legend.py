"""The strip below a picture, with its colour bars and its legend of labels, points and meshes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.window import Window
from xvox.scene.appearance import shows_labels
from xvox.scene.drawing import Ink, Shape, fit_text, format_color, make_text, measure_text
from xvox.scene.layers import Layers
from xvox.scene.palette import Palette
from xvox.scene.settings import Settings

_MAX_ENTRIES, _MAX_ENTRIES_UNASKED = 24, 12
_RAMP_STEPS = 256
_HIDDEN_COLOR = (128, 128, 128)
_MIN_BAR_WIDTH, _MAX_BAR_WIDTH = 9, 22  # in font sizes


# The kind and the name of what a colour belongs to. A browser follows changes to it by itself.
Owner = tuple[str, str] | None


class ColorBar(NamedTuple):
    name: str
    units: str
    window: Window
    colors: NDArray[np.uint8]  # a transfer function's, from the window's low end to its high end
    hidden: tuple[float, float] = (0, 0)  # The values between these two are not drawn.
    owner: Owner = None

    @property
    def title(self) -> str:
        return (
            f"{self.name} ({self.units})" if self.name and self.units else self.name or self.units
        )

    @property
    def ramp(self) -> NDArray[np.uint8]:
        """RGB at even steps. The values that the threshold hides are grey."""
        windowed = (np.arange(_RAMP_STEPS) + 0.5) / _RAMP_STEPS
        colors = self.colors[np.rint(windowed * (len(self.colors) - 1)).astype(int), :3]
        values = self.window.low + windowed * self.window.width
        colors[(self.hidden[0] < values) & (values < self.hidden[1])] = _HIDDEN_COLOR
        return colors

    @property
    def ticks(self) -> list[float]:
        """The values to mark, the most important first."""
        low, high = self.window.low, self.window.high
        inner = dict.fromkeys((*self.hidden[::-1], 0.0))
        return [low, high, *(value for value in inner if low < value < high)]


class Entry(NamedTuple):
    text: str
    color: str | None  # None for a remark, which has no swatch
    owner: Owner = None


def list_overlay_bars(layers: Layers) -> Iterator[ColorBar]:
    for overlay in layers.overlays:
        if not (overlay.shows_labels or overlay.volume.dtype == bool):
            style, owner = overlay.style, ("overlay", overlay.name)
            colors = style.flat.colors
            yield ColorBar(overlay.name, overlay.units, style.window, colors, style.hidden, owner)


def list_entries(layers: Layers, settings: Settings) -> list[Entry]:
    """Unless ``legend`` says otherwise, there is one if it is short and its entries have names."""
    is_asked = settings.legend is True
    if not (is_asked or (settings.legend is None and settings.annotations)):
        return []
    entries = []
    if shows_labels(layers.image, settings):
        palette = layers.image.get_palette(0).apply(layers.get_image_settings(settings))
        entries += _list_labels(palette, is_editable=not layers.labels)
    if layers.labels:
        entries += _list_labels(layers.labels.palette.apply(settings), is_editable=True)
    for overlay in layers.overlays:
        if overlay.shows_labels:
            entries += _list_labels(overlay.volume.get_palette(0), is_editable=False)
        elif overlay.volume.dtype == bool and (is_asked or overlay.overlay.name):
            color = format_color(overlay.style.flat.colors[-1])
            entries.append(Entry(overlay.name, color, ("overlay", overlay.name)))
    for layer in layers.shapes:
        colors = layer.shape.color if layer.color is None else np.array([layer.color])
        if (is_asked or layer.shape.name) and (colors == colors[0]).all():
            entries.append(Entry(layer.name, format_color(colors[0]), ("shape", layer.name)))
    if len(entries) > _MAX_ENTRIES and is_asked:
        return [*entries[:_MAX_ENTRIES], Entry(f"and {len(entries) - _MAX_ENTRIES} more", None)]
    return entries if is_asked or len(entries) <= _MAX_ENTRIES_UNASKED else []


def _list_labels(palette: Palette, is_editable: bool) -> list[Entry]:
    labels = sorted(palette.names) if palette.shown is None else palette.shown
    colors = np.rint(palette.to_rgba(np.array(labels, np.int64)) * 255)
    return [
        Entry(
            palette.names.get(label, f"label {label}"),
            format_color(color),
            ("label", str(label)) if is_editable else None,
        )
        for label, color in zip(labels, colors, strict=True)
    ]


def lay_out_legend(
    bars: list[ColorBar], entries: list[Entry], width: int, size: int, ink: Ink
) -> tuple[list[Shape], int]:
    """Return the shapes of a strip whose corner is at (0, 0), and its height in pixels.

    ``size`` is the font's.
    """
    shapes: list[Shape] = []
    margin, line = 1.5 * size, 1.4 * size
    columns = max(min(len(bars), int(width / (_MIN_BAR_WIDTH * size + 2 * margin))), 1)
    length = max(min(width / columns - 2 * margin, _MAX_BAR_WIDTH * size), 1)
    top = 0.3 * size if bars or entries else 0
    for start in range(0, len(bars), columns):
        row = bars[start : start + columns]
        for column, bar in enumerate(row):
            middle = width / 2 + (column - (len(row) - 1) / 2) * (length + 2 * margin)
            shapes += _make_bar(bar, middle - length / 2, top, length, size, ink)
        top += 2 * line + size
    rows: list[list[tuple[Entry, float]]] = []
    for entry in entries:
        entry = entry._replace(text=fit_text(entry.text, size, width - 3 * size))
        advance = measure_text(entry.text, size) + 2.4 * size
        if not rows or sum(used for _, used in rows[-1]) + advance > width:
            rows.append([])
        rows[-1].append((entry, advance))
    for placed in rows:
        left = (width - sum(used for _, used in placed) + 1.2 * size) / 2
        for (text, color, owner), advance in placed:
            if color:
                swatch = [left, top + 0.3 * size, 0.8 * size, 0.8 * size]
                shapes.append({"ramp": [color], "box": swatch, "color": ink.text, "owner": owner})
            shapes.append(make_text(text, (left + 1.2 * size, top + line / 2), "l", size, ink.text))
            left += advance
        top += line
    return shapes, round(top + 0.3 * size * bool(rows))


def _make_bar(
    bar: ColorBar, left: float, top: float, length: float, size: int, ink: Ink
) -> Iterator[Shape]:
    title = fit_text(bar.title, size, length + 2 * size)
    yield make_text(title, (left + length / 2, top + 0.6 * size), "m", size, ink.text)
    box = [left, top + 1.35 * size, length, 0.9 * size]
    ramp = list(map(format_color, bar.ramp))
    yield {"ramp": ramp, "box": box, "color": ink.text, "owner": bar.owner, "size": size}
    taken: list[tuple[float, float]] = []
    for value in bar.ticks:
        text = format_tick(value, bar.window)
        half = measure_text(text, size) / 2
        at = left + (value - bar.window.low) / bar.window.width * length
        # A long number at an end moves inwards, to keep clear of the next bar.
        at = min(max(at, left + half - 1.2 * size), left + length - half + 1.2 * size)
        if all(abs(at - other) > half + reach + size / 3 for other, reach in taken):
            taken.append((at, half))
            yield make_text(text, (at, top + 3 * size), "m", size, ink.text) | {"is_tick": True}


def format_tick(value: float, window: Window) -> str:
    """Round to about a thousandth of the window's width."""
    decimals = 2 - int(np.floor(np.log10(window.width)))
    return f"{round(value, max(decimals, 0) if abs(value) < 1e6 else decimals) + 0.0:.10g}"
