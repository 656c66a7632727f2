"""The page of a plot: three pictures, the words around them, and notes below."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from xvox.flow.drafts import replace_file
from xvox.geometry.affines import Floats

MARKER_INK, NOTE_INK, ALARM_INK, CROSSHAIR_INK = "#ffd666", "#dcdcdc", "#ff8a80", "#4fc3f7"
_PAPER, _RULE_INK = "#202124", "#80848c"
_MAX_NOTE = 80

Note = tuple[str, str]  # its text and colour


class Tile(NamedTuple):
    """``cross`` is a column and a row of ``picture``, counted from its corner."""

    picture: NDArray[np.uint8]
    title: str
    edges: dict[str, str]
    cross: Floats


class Figure(Image.Image):
    """A Pillow image whose ``save`` replaces a file whole or not at all."""

    def save(self, fp: Any, format: str | None = None, **options: Any) -> None:
        if not isinstance(fp, str | os.PathLike):
            return super().save(fp, format, **options)
        target = Path(fp)
        is_appended = options.get("append") and target.exists()
        content = io.BytesIO(target.read_bytes() if is_appended else b"")
        content.name = target.name  # Pillow takes the format from it.
        super().save(content, format, **options)
        return replace_file(target, content.getvalue())


class Sheet:
    """Words go around the pictures, so that they hide no voxel."""

    def __init__(self, panel_size: int) -> None:
        self._panel, self._size = panel_size, max(9, round(panel_size / 25))
        self._font, self._line = ImageFont.load_default(self._size), round(1.7 * self._size)
        self.side = panel_size - 2 * self._line

    def drawn(
        self, tiles: Sequence[Tile], notes: Sequence[Note], bar: float, bar_text: str
    ) -> Image.Image:
        """``bar`` is the scale bar's length in pixels."""
        line, width, top = self._line, len(tiles) * self._panel, self._panel + self._line
        placed = self._flowed(notes, width - 3 * line - bar - self._font.getlength(bar_text))
        page = Image.new("RGB", (width, top + line * (placed[-1][1] + 1) + line // 4), _PAPER)
        for number, tile in enumerate(tiles):
            self._draw_tile(page, tile, number * self._panel + line, 2 * line)
        pen, middle = ImageDraw.Draw(page), top + line // 2
        for gap in range(self._panel, width, self._panel):
            # Else a marker could be taken for that of the next picture.
            pen.line((gap, line // 2, gap, top - line // 2), _RULE_INK)
        for left, row, (text, ink) in placed:
            pen.text((line + left, middle + row * line), text, ink, self._font, "lm")
        start = width - line - round(bar)
        pen.rectangle((start, middle - 1, width - line - 1, middle + 1), NOTE_INK)
        pen.text((start - line // 3, middle), bar_text, NOTE_INK, self._font, "rm")
        said = [*map(_described, tiles), *(note[0] for *_, note in placed)]
        page.info["description"] = "\n".join(said)
        page.__class__ = Figure
        return page

    def _flowed(self, notes: Sequence[Note], width: float) -> list[tuple[float, int, Note]]:
        placed, left, row = [], 0.0, 0
        for text, ink in notes:
            text = one_line(text)
            length = self._font.getlength(text)
            if left and left + length > width:
                left, row = 0.0, row + 1
            placed.append((left, row, (text, ink)))
            left += length + self._line
        return placed

    def _draw_tile(self, page: Image.Image, tile: Tile, left: int, top: int) -> None:
        page.paste(_with_cross(tile), (left, top))
        middle, reach = np.add((left, top), self.side / 2), (self.side + self._line) / 2
        title_at = (float(middle[0]), 0.6 * self._line)
        ImageDraw.Draw(page).text(title_at, tile.title, NOTE_INK, self._font, "mm")
        ways = {"left": (-1, 0), "right": (1, 0), "top": (0, -1), "bottom": (0, 1)}
        for edge, way in ways.items():
            mask = self._marker(tile.edges[edge], way[0])
            corner = middle + np.multiply(way, reach) - np.divide(mask.size, 2)
            page.paste(MARKER_INK, tuple(np.rint(corner).astype(int).tolist()), mask)

    def _marker(self, text: str, sideways: int) -> Image.Image:
        """A word beside a picture runs along it."""
        font = ImageFont.load_default(round(self._size * (1.3 if len(text) == 1 else 1)))
        mask = Image.new("L", (round(font.getlength(text)) + 2, self._line))
        ImageDraw.Draw(mask).text((mask.width / 2, mask.height / 2), text, 255, font, "mm")
        return mask.rotate(-90 * sideways, expand=True) if len(text) > 2 else mask


def one_line(note: str) -> str:
    return " ".join(note.split())[:_MAX_NOTE]


def _with_cross(tile: Tile) -> Image.Image:
    picture = Image.fromarray(tile.picture)
    for way in (*np.eye(2), *-np.eye(2)):
        ends = np.floor(tile.cross.round(6) + np.outer((0.02, 0.06), way) * picture.width)
        ImageDraw.Draw(picture).line(ends.ravel().tolist(), CROSSHAIR_INK)
    return picture


def _described(tile: Tile) -> str:
    return f"{tile.title}; " + ", ".join(f"{edge} {text}" for edge, text in tile.edges.items())
