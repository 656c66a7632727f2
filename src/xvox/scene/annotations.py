"""The annotations of a view's picture: letters, scale bars, cross hairs and notes."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from xvox.geometry.affines import Floats
from xvox.geometry.units import LENGTHS
from xvox.orientation.vocabulary import LETTERS, list_sides
from xvox.render.scene import get_level_color
from xvox.scene.appearance import choose_legend_color, select_channels
from xvox.scene.cameras import AXIS_SIDES
from xvox.scene.drawing import (
    CROSS_COLOR,
    Ink,
    Shape,
    choose_ink,
    format_color,
    make_legible,
    make_line,
    make_text,
)
from xvox.scene.layers import Layers
from xvox.scene.panels import Panel, PanelLayout
from xvox.scene.volume import VolumeLayer

Note = tuple[str, str]  # text and colour
_Bounds = tuple[float, float, float, float]  # left, top, right and bottom

PREVIEW_NOTE = "preview, computed from a coarse level"

_MIN_SIDEWAYS = 0.35  # A side that is closer to the line of sight than this gets no letter.
# A letter tries these fractions of the way from the centre to the edge, and ends at the edge.
_LETTER_FRACTIONS = (*(n / 20 for n in range(20, 9, -1)), 1)
BAR_UNITS = ("km", "m", "mm", "um", "nm", "pm")
_MAX_NOTE_LENGTH = 80


def build_annotations(
    layout: PanelLayout, levels: Sequence[int], alarm: str, is_preview: bool
) -> list[Shape]:
    """``levels`` are the pyramid levels that were drawn, and ``alarm`` is shown in red."""
    if not layout.settings.annotations:
        return list(layout.legend)
    volume, ink = layout.volume, choose_ink(layout.panels[0].scene.background)
    letter_size = max(9, round(min(min(panel.box[2:]) for panel in layout.panels) ** 0.5 * 0.9))
    note_size = max(8, round(letter_size * 0.62))
    shapes: list[Shape] = []
    for panel in layout.panels:
        if panel.is_slice and len(layout.panels) > 1:
            shapes += _make_cross_hairs(panel, layout)
        if panel is layout.panels[0] or not panel.is_slice:
            shapes += _make_scale_bar(panel, volume.frame.units, round(letter_size * 0.8), ink)
    notes = [(alarm, ink.alarm)] * bool(alarm) + [(PREVIEW_NOTE, ink.text)] * is_preview
    for row, (note, color) in enumerate([*notes, *_list_notes(layout, levels, ink)]):
        at = (note_size / 2, note_size * (1 + 1.25 * row))
        shapes.append(make_text(shorten_note(note), at, "l", note_size, color))
    sides = list_marked_sides(volume)
    for panel in layout.panels:
        shapes += _place_letters(sides, panel, letter_size, ink, shapes)
    shapes = [shape | {"halo": ink.halo} for shape in shapes]
    return [*shapes, *layout.legend]


def list_marked_sides(volume: VolumeLayer) -> list[tuple[str, Floats]]:
    """Return the text for each side that a picture marks, and the side's direction."""
    sides = AXIS_SIDES.items() if volume.has_no_anatomy else list_sides(volume.frame.terms)
    return [(LETTERS.get(side, side), direction) for side, direction in sides]


def list_view_notes(layers: Layers, time: int, ink: Ink) -> Iterator[Note]:
    for note, color in list_layer_notes(layers, time, ink):
        # Red warns that the letters may be wrong, and an image without anatomy has no letters.
        yield shorten_note(note), color if any(layers.image.frame.terms) else ink.text


def list_layer_notes(layers: Layers, time: int, ink: Ink) -> Iterator[Note]:
    """Yield the notes on every layer, and on the time. Notes on orientation are red."""
    clock = layers.clock
    notes = layers.image.notes + (layers.labels.notes if layers.labels else [])
    notes += [clock.format_time(time)] * (clock.time_count > 1)
    for overlay in layers.overlays:
        volume, own = overlay.volume, overlay.find_time(clock, time)
        about = [note for note in volume.notes if note not in layers.image.notes]
        if own is None:
            about.append("no volume at this time")
        elif volume.time_count > 1 and volume.format_time(own) != clock.format_time(time):
            about.append(volume.format_time(own))
        notes += [f"{note} ({overlay.name})" for note in about]
    for note in notes:
        yield note, ink.alarm if note.startswith("orientation") else ink.text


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
    unit = next((name for name in BAR_UNITS if LENGTHS[name][1] <= metres), BAR_UNITS[-1])
    return f"{metres / LENGTHS[unit][1]:g} {format_unit(unit)}"


def format_unit(units: str | None) -> str:
    return {None: "", "um": "\N{MICRO SIGN}m"}.get(units, str(units))


def _list_notes(layout: PanelLayout, levels: Sequence[int], ink: Ink) -> Iterator[Note]:
    volume, settings = layout.volume, layout.settings
    yield from list_view_notes(layout.layers, layout.time, ink)
    if len(volume.channels) > 1 and not volume.color_parts:
        shown = select_channels(volume, settings)
        for n in shown:
            yield volume.channels[n], make_legible(choose_legend_color(volume, settings, n), ink)
        if len(shown) < len(volume.channels):
            yield f"{len(shown)} of {len(volume.channels)} channels", ink.text
    if settings.mode == "lod":
        yield from ((f"level {n}", format_color(get_level_color(n))) for n in levels)


def _place_letters(
    sides: list[tuple[str, Floats]], panel: Panel, size: int, ink: Ink, others: list[Shape]
) -> list[Shape]:
    """Put each letter as far out as no shape covers it. An L with a covered foot reads as an I."""
    right, up = panel.scene.projection.right, panel.scene.projection.up
    half = np.divide(panel.box[2:], 2)
    directions = {side: np.array([axis @ right, -axis @ up]) for side, axis in sides}
    letters = []
    taken = [_estimate_bounds(shape) for shape in others]
    ranks = {label: -round(math.hypot(*on_screen), 9) for label, on_screen in directions.items()}
    for label, on_screen in sorted(directions.items(), key=lambda item: ranks[item[0]]):
        if math.hypot(*on_screen) >= _MIN_SIDEWAYS:
            height = size if len(label) == 1 else max(8, round(size * 0.75))
            room = half - (0.28 * height * len(label), height / 2) - size / 3
            offset = on_screen * (room / np.maximum(np.abs(on_screen), 1e-9)).min()
            for fraction in _LETTER_FRACTIONS:
                at = panel.box[:2] + half + offset * fraction
                letter = make_text(label, at, "m", height, ink.letter)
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
            yield make_line(corner + start, corner + end, 1, CROSS_COLOR)


def _make_scale_bar(panel: Panel, units: str | None, size: int, ink: Ink) -> Iterator[Shape]:
    """With a perspective camera, the bar is true only at the depth of the camera's target."""
    left, top, width, height = panel.box
    length = round_length(panel.pixel * width / 4)
    end = np.array([left + width - size, top + height - size * 0.8])
    yield make_line(end - (length / panel.pixel, 0), end, max(2, size // 4), ink.text)
    where = " at centre" if panel.scene.projection.pixel_growth else ""
    yield make_text(
        format_length(length, units) + where, end - (0, size * 0.9), "r", size, ink.text
    )
