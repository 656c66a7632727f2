"""The overlay of a picture: anatomical letters, scale bars, cross hairs and notes.

An overlay is a list of JSON shapes, so that both Pillow and the widget's canvas can draw it.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from xvox.geometry.units import LENGTHS
from xvox.orientation.vocabulary import LETTERS, WorldTerms, list_sides
from xvox.render.scene import Picture, get_level_color
from xvox.scene.appearance import choose_legend_color, select_channels
from xvox.scene.labels import LabelLayer
from xvox.scene.panels import Panel, PanelLayout
from xvox.scene.volume import VolumeLayer

# A shape has ``color``, and either ``text``, ``at``, ``anchor`` and ``size`` or ``line`` and
# ``width``. ``anchor`` is "l", "m" or "r": ``at`` is the text's left end, middle or right end.
Shape = dict[str, Any]
Note = tuple[str, str]  # text and colour
_Bounds = tuple[float, float, float, float]  # left, top, right and bottom

LETTER_COLOR, NOTE_COLOR, ALARM_COLOR, CROSS_COLOR = "#ffd666", "#dcdcdc", "#ff8a80", "#4fc3f7"

_MIN_SIDEWAYS = 0.35  # A side that is closer to the line of sight than this gets no letter.
# A letter tries these fractions of the way from the centre to the edge, and ends at the edge.
_LETTER_FRACTIONS = (*(n / 20 for n in range(20, 9, -1)), 1)
_BAR_UNITS = ("km", "m", "mm", "um", "nm", "pm")
_MAX_NOTE_LENGTH = 80


def build_overlay(layout: PanelLayout, levels: Sequence[int], alarm: str) -> list[Shape]:
    """``levels`` are the pyramid levels that were drawn, and ``alarm`` is shown in red."""
    if not layout.settings.annotations:
        return []
    letter_size = max(9, round(min(min(panel.box[2:]) for panel in layout.panels) ** 0.5 * 0.9))
    note_size = max(8, round(letter_size * 0.62))
    shapes: list[Shape] = []
    for panel in layout.panels:
        if panel.is_slice:
            shapes += _make_cross_hairs(panel, layout)
        if panel is layout.panels[0] or not panel.is_slice:
            shapes += _make_scale_bar(panel, layout.volume.frame.units, note_size)
    for row, (note, color) in enumerate(_list_notes(layout, levels, alarm)):
        at = (note_size / 2, note_size * (1 + 1.25 * row))
        shapes.append(_make_text(shorten_note(note), at, "l", note_size, color))
    for panel in layout.panels:
        shapes += _place_letters(layout.volume.frame.terms, panel, letter_size, shapes)
    return shapes


def draw_overlay(picture: Picture, shapes: Sequence[Shape], scale: float = 1) -> Picture:
    if not shapes:
        return picture
    image = Image.fromarray(picture)
    pen = ImageDraw.Draw(image)
    for shape in shapes:
        if "line" in shape:
            ends = np.floor(np.multiply(shape["line"], scale)).tolist()
            width = round(shape["width"] * scale)
            pen.line(ends, "black", width + 2)
            pen.line(ends, shape["color"], width)
        else:
            size = shape["size"] * scale
            at = tuple(np.multiply(shape["at"], scale).tolist())
            outline: dict[str, Any] = {"stroke_width": 1 + int(size // 16), "stroke_fill": "black"}
            font = ImageFont.load_default(size)
            pen.text(at, shape["text"], shape["color"], font, f"{shape['anchor']}m", **outline)
    return np.array(image)


def list_layer_notes(volume: VolumeLayer, labels: LabelLayer | None) -> Iterator[Note]:
    """Yield the notes on the image and its labels. Notes on orientation are red."""
    for note in volume.notes + (labels.notes if labels else []):
        yield note, ALARM_COLOR if note.startswith("orientation") else NOTE_COLOR


def shorten_note(note: str) -> str:
    return " ".join(note.split())[:_MAX_NOTE_LENGTH]


def round_length(limit: float) -> float:
    """Round down to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(limit * (1 + 1e-9)))
    return max(step * power for step in (1, 2, 5) if step * power <= limit * (1 + 1e-9))


def format_length(length: float, units: str | None) -> str:
    if units not in LENGTHS or units == "inch":
        return f"{length:g} {units or '(unit unknown)'}"
    metres = length * LENGTHS[units][1] * (1 + 1e-9)
    unit = next((name for name in _BAR_UNITS if LENGTHS[name][1] <= metres), _BAR_UNITS[-1])
    return f"{metres / LENGTHS[unit][1]:g} {unit}"


def _list_notes(layout: PanelLayout, levels: Sequence[int], alarm: str) -> Iterator[Note]:
    volume, settings = layout.volume, layout.settings
    if alarm:
        yield alarm, ALARM_COLOR
    for note, color in list_layer_notes(volume, layout.labels):
        # Red warns that the letters may be wrong, and an image without anatomy has no letters.
        yield note, color if any(volume.frame.terms) else NOTE_COLOR
    if volume.time_count > 1:
        yield volume.format_time(layout.time), NOTE_COLOR
    if len(volume.channels) > 1 and not volume.color_parts:
        shown = select_channels(volume, settings)
        yield from ((volume.channels[n], choose_legend_color(volume, settings, n)) for n in shown)
        if len(shown) < len(volume.channels):
            yield f"{len(shown)} of {len(volume.channels)} channels", NOTE_COLOR
    if settings.mode == "lod":
        yield from ((f"level {n}", "#" + bytes(get_level_color(n)).hex()) for n in levels)


def _make_text(text: str, at: Iterable[float], anchor: str, size: int, color: str) -> Shape:
    return {"text": text, "at": [*map(float, at)], "anchor": anchor, "size": size, "color": color}


def _make_line(start: Iterable[float], end: Iterable[float], width: int, color: str) -> Shape:
    return {"line": [*map(float, start), *map(float, end)], "width": width, "color": color}


def _place_letters(terms: WorldTerms, panel: Panel, size: int, others: list[Shape]) -> list[Shape]:
    """Put each letter as far out as no shape covers it. An L with a covered foot reads as an I."""
    right, up = panel.scene.projection.right, panel.scene.projection.up
    half = np.divide(panel.box[2:], 2)
    directions = {side: np.array([axis @ right, -axis @ up]) for side, axis in list_sides(terms)}
    letters = []
    taken = [_estimate_bounds(shape) for shape in others]
    for side, on_screen in sorted(directions.items(), key=lambda item: -math.hypot(*item[1])):
        if math.hypot(*on_screen) >= _MIN_SIDEWAYS:
            label = LETTERS.get(side, side)
            height = size if len(label) == 1 else max(8, round(size * 0.75))
            room = half - (0.28 * height * len(label), height / 2) - size / 3
            offset = on_screen * (room / np.maximum(np.abs(on_screen), 1e-9)).min()
            for fraction in _LETTER_FRACTIONS:
                at = panel.box[:2] + half + offset * fraction
                letter = _make_text(label, at, "m", height, LETTER_COLOR)
                if not any(_overlap(_estimate_bounds(letter), bounds) for bounds in taken):
                    break
            letters.append(letter)
            taken.append(_estimate_bounds(letter))
    return letters


def _estimate_bounds(shape: Shape) -> _Bounds:
    """The bounds are generous, to allow for the outline and for a browser's own font."""
    if "line" in shape:
        xs, ys = shape["line"][::2], shape["line"][1::2]
        margin = shape["width"] / 2 + 2
        return min(xs) - margin, min(ys) - margin, max(xs) + margin, max(ys) + margin
    x, y = shape["at"]
    width, height = 0.65 * shape["size"] * len(shape["text"]), shape["size"]
    left = x - width * "lmr".index(shape["anchor"]) / 2
    return left - 2, y - height / 2 - 2, left + width + 2, y + height / 2 + 2


def _overlap(first: _Bounds, second: _Bounds) -> bool:
    return all(first[axis] < second[axis + 2] and second[axis] < first[axis + 2] for axis in (0, 1))


def _make_cross_hairs(panel: Panel, layout: PanelLayout) -> Iterator[Shape]:
    projection = panel.scene.projection
    corner, size = np.reshape(panel.box, (2, 2))
    at = size / 2 + projection.to_view(layout.position)[:2] * (1, -1) / projection.pixel
    for arm in (*np.eye(2), *-np.eye(2)):
        start, end = at + arm * size.min() * 0.02, at + arm * size.min() * 0.07
        if ((end > 0) & (end < size)).all():
            yield _make_line(corner + start, corner + end, 1, CROSS_COLOR)


def _make_scale_bar(panel: Panel, units: str | None, size: int) -> Iterator[Shape]:
    """With a perspective camera, the bar is true only at the depth of the camera's target."""
    left, top, width, height = panel.box
    length = round_length(panel.pixel * width / 4)
    end = np.array([left + width - size, top + height - size * 0.8])
    yield _make_line(end - (length / panel.pixel, 0), end, max(2, size // 5), NOTE_COLOR)
    where = " at centre" if panel.scene.projection.pixel_growth else ""
    yield _make_text(
        format_length(length, units) + where, end - (0, size * 0.9), "r", size, NOTE_COLOR
    )
