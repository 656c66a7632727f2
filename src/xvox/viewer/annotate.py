"""Anatomical letters and notes, drawn over a picture."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from xvox.geometry.affines import Floats
from xvox.geometry.camera import Projection
from xvox.orientation.body import named_sides
from xvox.orientation.vocabulary import LETTERS, WorldTerms

_INK = (255, 214, 102)
_NOTE_INK = (220, 220, 220)
# A side this near to the line of sight lies towards no edge of the picture.
_LEAST_SIDEWAYS = 0.35


def side_marks(terms: WorldTerms, projection: Projection) -> list[tuple[str, Floats]]:
    """Each side's label, and its direction in the picture as (right, down)."""
    marks = []
    for side, way in named_sides(terms):
        on_screen = np.array([way @ projection.right, -way @ projection.up])
        if np.linalg.norm(on_screen) >= _LEAST_SIDEWAYS:
            marks.append((LETTERS.get(side, side), on_screen))
    return marks


def annotate(
    picture: NDArray[np.uint8], marks: Sequence[tuple[str, Floats]], notes: Sequence[str]
) -> NDArray[np.uint8]:
    image = Image.fromarray(picture)
    pen, height = ImageDraw.Draw(image), max(9, round(min(image.size) / 26))
    font, half = ImageFont.load_default(height), np.array(image.size) / 2
    outline: dict[str, Any] = {"stroke_width": 1 + height // 16, "stroke_fill": "black"}
    for label, way in marks:
        room = half - (pen.textlength(label, font) / 2, height / 2) - height / 3
        x, y = half + way * (room / np.maximum(np.abs(way), 1e-9)).min()
        pen.text((x, y), label, _INK, font, "mm", **outline)
    small = ImageFont.load_default(max(8, round(height * 0.65)))
    pen.multiline_text((height / 3, height / 3), "\n".join(notes), _NOTE_INK, small, **outline)
    return np.array(image)
