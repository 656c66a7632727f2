"""Text, lines and colour ramps as JSON shapes, which both Pillow and the widget's canvas draw.

A shape has ``color``, and one of these:

- ``text``, ``at``, ``size`` and ``anchor``, which is "l", "m" or "r": ``at`` is the text's left
  end, middle or right end.
- ``line`` (two points) and ``width``.
- ``ramp``, a list of colours from left to right, and ``box`` (left, top, width, height).

Text and lines may have a ``halo``, the colour of an outline that keeps them legible on any picture.
"""

import functools
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageColor, ImageDraw, ImageFont

from xvox.render.scene import Picture

Shape = dict[str, Any]

# Source Sans is small for its size. This makes it as wide as the fonts of browsers.
_FONT_SCALE = 1.1
_LUMA = (0.3, 0.6, 0.1)  # how bright red, green and blue look


class Ink(NamedTuple):
    """The colours of annotations."""

    text: str
    letter: str
    alarm: str
    halo: str


INK_ON_DARK = Ink("#dcdcdc", "#ffd666", "#ff8a80", "#000000")
INK_ON_LIGHT = Ink("#202020", "#202020", "#b3261e", "#ffffff")
CROSS_COLOR = "#4fc3f7"


def choose_ink(background: Sequence[float]) -> Ink:
    """``background`` is RGBA from 0 to 1. A transparent picture will probably lie on paper."""
    *rgb, alpha = background
    is_light = np.dot(rgb, _LUMA) * alpha + 1 - alpha > 0.5
    return INK_ON_LIGHT if is_light else INK_ON_DARK


def make_legible(color: str, ink: Ink) -> str:
    """Pure blue cannot be read on a dark page, nor green on a light one."""
    rgb = bytes.fromhex(color[1:])
    if ink == INK_ON_LIGHT:
        return format_color([part // 2 for part in rgb])
    is_dark = np.dot(list(rgb), _LUMA) < 100
    return format_color([85 + 2 * part // 3 for part in rgb]) if is_dark else color


@functools.lru_cache(32)
def load_font(size: float) -> ImageFont.FreeTypeFont:
    """Pillow's own font lacks µ, Greek and accented letters."""
    file = resources.files("font_source_sans_pro") / "files" / "SourceSansPro-Regular.ttf"
    return ImageFont.truetype(str(file), size * _FONT_SCALE)


def measure_text(text: str, size: float) -> float:
    return load_font(size).getlength(text)


def fit_text(text: str, size: float, width: float) -> str:
    """Put the text on one line, and cut it short if it is wider than ``width``."""
    text = " ".join(text.split())[:200]
    while len(text) > 1 and measure_text(text, size) > width:
        text = text[:-2] + "…"
    return text


def format_color(color: ArrayLike) -> str:
    """Return ``#RRGGBB`` for RGB or RGBA from 0 to 255."""
    return "#" + bytes(np.asarray(color, np.uint8)[:3]).hex().upper()


def make_text(text: str, at: Iterable[float], anchor: str, size: int, color: str) -> Shape:
    return {"text": text, "at": [*map(float, at)], "anchor": anchor, "size": size, "color": color}


def make_line(start: Iterable[float], end: Iterable[float], width: int, color: str) -> Shape:
    return {"line": [*map(float, start), *map(float, end)], "width": width, "color": color}


def move_down(shapes: Iterable[Shape], by: float) -> list[Shape]:
    shifts = {"at": (0, by), "line": (0, by, 0, by), "box": (0, by, 0, 0)}
    return [
        shape | {key: np.add(shape[key], shifts[key]).tolist() for key in shifts.keys() & shape}
        for shape in shapes
    ]


def draw_shapes(picture: Picture, shapes: Sequence[Shape]) -> Picture:
    if not shapes:
        return picture
    image = Image.fromarray(picture)
    pen = ImageDraw.Draw(image)
    for shape in shapes:
        halo = shape.get("halo")
        if "line" in shape:
            ends = np.floor(shape["line"]).tolist()
            width = round(shape["width"])
            if halo:
                pen.line(ends, halo, width + 2)
            pen.line(ends, shape["color"], width)
        elif "ramp" in shape:
            left, top, width, height = (max(round(n), 1) for n in shape["box"])
            colors = np.array([[ImageColor.getrgb(color) for color in shape["ramp"]]], np.uint8)
            pen.rectangle((left - 1, top - 1, left + width, top + height), shape["color"])
            ramp = Image.fromarray(colors).resize((width, height), Image.Resampling.NEAREST)
            image.paste(ramp, (left, top))
        else:
            size, at = shape["size"], tuple(shape["at"])
            stroke: dict[str, Any] = {"stroke_width": 1 + int(size // 16), "stroke_fill": halo}
            anchor, font = f"{shape['anchor']}m", load_font(size)
            pen.text(at, shape["text"], shape["color"], font, anchor, **(stroke if halo else {}))
    return np.array(image)


def to_image(picture: Picture) -> Image.Image:
    """Return RGBA as a Pillow image, which has an alpha channel only if it needs one."""
    image = Image.fromarray(picture)
    return image if picture[..., 3].min() < 255 else image.convert("RGB")
