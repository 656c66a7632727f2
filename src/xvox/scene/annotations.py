"""Letters, scale bars, cross hairs and notes, as shapes that Pillow or a browser can draw."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from xvox.geometry.units import LENGTHS
from xvox.orientation.vocabulary import LETTERS, WorldTerms, named_sides
from xvox.render.scene import level_color
from xvox.scene.appearance import key_color, shown_channels
from xvox.scene.labels import LabelLayer
from xvox.scene.panels import Panel, PanelLayout
from xvox.scene.volume import VolumeLayer

# Either ``text``, ``at``, ``anchor`` and ``size``; or ``line`` and ``width``. Both have ``color``.
Shape = dict[str, Any]
# Left, top, right and bottom.
_Bounds = tuple[float, float, float, float]

# A side this near to the line of sight lies towards no edge of the picture.
_MIN_SIDEWAYS = 0.35
# Parts of the way from the middle to the edge. If none is clear, the edge is best after all.
_REACHES = (*(n / 20 for n in range(20, 9, -1)), 1)
_BAR_UNITS = ("km", "m", "mm", "um", "nm", "pm")

MARKER_INK, NOTE_INK, ALARM_INK, CROSSHAIR_INK = "#ffd666", "#dcdcdc", "#ff8a80", "#4fc3f7"
_MAX_NOTE = 80

Note = tuple[str, str]  # its text and colour


def overlay_of(
    subject: VolumeLayer, layout: PanelLayout, levels: Sequence[int], alarm: str
) -> list[Shape]:
    if not layout.settings.annotations:
        return []
    size = max(9, round(min(min(panel.box[2:]) for panel in layout.panels) ** 0.5 * 0.9))
    small, shapes = max(8, round(size * 0.62)), list[Shape]()
    for panel in layout.panels:
        if panel.is_slice:
            shapes += _cross_hairs(panel, layout)
        if panel is layout.panels[0] or not panel.is_slice:
            shapes += _scale_bar(panel, subject.frame.units, small)
    for row, (note, color) in enumerate(_notes(subject, layout, levels, alarm)):
        at = (small / 2, small * (1 + 1.25 * row))
        shapes.append(_text(one_line(note), at, "l", small, color))
    for panel in layout.panels:
        shapes += _letters(subject.frame.terms, panel, size, shapes)
    return shapes


def _notes(
    subject: VolumeLayer, layout: PanelLayout, levels: Sequence[int], alarm: str
) -> Iterator[Note]:
    if alarm:
        yield alarm, ALARM_INK
    for note, ink in ink_notes(subject, layout.labels):
        # Red warns of letters that may be wrong, and without anatomy there are none.
        yield note, ink if any(subject.frame.terms) else NOTE_INK
    if subject.times > 1:
        yield subject.time_text(layout.time), NOTE_INK
    if len(subject.channels) > 1 and not subject.color_parts:
        shown = shown_channels(subject, layout.settings)
        yield from ((subject.channels[n], key_color(subject, layout.settings, n)) for n in shown)
        if len(shown) < len(subject.channels):
            yield f"{len(shown)} of {len(subject.channels)} channels", NOTE_INK
    if layout.settings.mode == "lod":
        yield from ((f"level {n}", "#{:02x}{:02x}{:02x}".format(*level_color(n))) for n in levels)


def ink_notes(subject: VolumeLayer, labels: LabelLayer | None) -> Iterator[Note]:
    """Yield the notes on the image and its labels. Those on orientation are red."""
    for note in subject.notes + (labels.notes if labels else []):
        yield note, ALARM_INK if note.startswith("orientation") else NOTE_INK


def _text(text: str, at: Any, anchor: str, size: int, color: str) -> Shape:
    """``anchor`` says whether ``at`` is the text's left, middle or right."""
    return {
        "text": text,
        "at": list(map(float, at)),
        "anchor": anchor,
        "size": size,
        "color": color,
    }


def _line(start: Any, end: Any, width: int, color: str) -> Shape:
    return {"line": [*map(float, start), *map(float, end)], "width": width, "color": color}


def _letters(terms: WorldTerms, panel: Panel, size: int, others: Sequence[Shape]) -> list[Shape]:
    """Each stands as far out as is clear, since an L whose foot is covered reads as an I."""
    view, half = panel.scene.projection, np.divide(panel.box[2:], 2)
    ways = {side: np.array([way @ view.right, -way @ view.up]) for side, way in named_sides(terms)}
    letters, taken = [], [_bounds(shape) for shape in others]
    for side, on_screen in sorted(ways.items(), key=lambda item: -math.hypot(*item[1])):
        if math.hypot(*on_screen) >= _MIN_SIDEWAYS:
            label = LETTERS.get(side, side)
            height = size if len(label) == 1 else max(8, round(size * 0.75))
            room = half - (0.28 * height * len(label), height / 2) - size / 3
            offset = on_screen * (room / np.maximum(np.abs(on_screen), 1e-9)).min()
            for reach in _REACHES:
                letter = _text(
                    label, panel.box[:2] + half + offset * reach, "m", height, MARKER_INK
                )
                if not any(_overlap(_bounds(letter), bounds) for bounds in taken):
                    break
            letters.append(letter)
            taken.append(_bounds(letter))
    return letters


def _bounds(shape: Shape) -> _Bounds:
    """Generous, for the outline and because a browser has its own font."""
    if "line" in shape:
        xs, ys, margin = shape["line"][::2], shape["line"][1::2], shape["width"] / 2 + 2
        return min(xs) - margin, min(ys) - margin, max(xs) + margin, max(ys) + margin
    (x, y), size = shape["at"], shape["size"]
    width = 0.65 * size * len(shape["text"])
    left = x - width * "lmr".index(shape["anchor"]) / 2
    return left - 2, y - size / 2 - 2, left + width + 2, y + size / 2 + 2


def _overlap(one: _Bounds, other: _Bounds) -> bool:
    return all(one[axis] < other[axis + 2] and other[axis] < one[axis + 2] for axis in (0, 1))


def _cross_hairs(panel: Panel, layout: PanelLayout) -> Iterator[Shape]:
    view, corner, size = panel.scene.projection, np.array(panel.box[:2]), np.array(panel.box[2:])
    at = size / 2 + view.to_view(layout.position)[:2] * (1, -1) / view.pixel
    for way in (*np.eye(2), *-np.eye(2)):
        start, end = at + way * size.min() * 0.02, at + way * size.min() * 0.07
        if ((end > 0) & (end < size)).all():
            yield _line(corner + start, corner + end, 1, CROSSHAIR_INK)


def _scale_bar(panel: Panel, units: str | None, size: int) -> Iterator[Shape]:
    """In perspective it holds at the camera's target."""
    view, (left, top, width, height) = panel.scene.projection, panel.box
    length = round_length(panel.pixel * width / 4)
    end = np.array([left + width - size, top + height - size * 0.8])
    yield _line(end - (length / panel.pixel, 0), end, max(2, size // 5), NOTE_INK)
    label = length_text(length, units) + (" at centre" if view.pixel_growth else "")
    yield _text(label, end - (0, size * 0.9), "r", size, NOTE_INK)


def round_length(longest: float) -> float:
    power = 10.0 ** math.floor(math.log10(longest * (1 + 1e-9)))
    return max(step * power for step in (1, 2, 5) if step * power <= longest * (1 + 1e-9))


def length_text(length: float, units: str | None) -> str:
    if units not in LENGTHS or units == "inch":
        return f"{length:g} {units or '(unit unknown)'}"
    metres = length * LENGTHS[units][1] * (1 + 1e-9)
    unit = next((one for one in _BAR_UNITS if LENGTHS[one][1] <= metres), _BAR_UNITS[-1])
    return f"{metres / LENGTHS[unit][1]:g} {unit}"


def draw_overlay(
    picture: NDArray[np.uint8], shapes: Sequence[Shape], scale: float = 1
) -> NDArray[np.uint8]:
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
            size, (x, y) = shape["size"] * scale, np.multiply(shape["at"], scale).tolist()
            outline: dict[str, Any] = {"stroke_width": 1 + int(size // 16), "stroke_fill": "black"}
            font, anchor = ImageFont.load_default(size), f"{shape['anchor']}m"
            pen.text((x, y), shape["text"], shape["color"], font, anchor, **outline)
    return np.array(image)


def one_line(note: str) -> str:
    return " ".join(note.split())[:_MAX_NOTE]
