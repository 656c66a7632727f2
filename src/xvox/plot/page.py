"""Lay out a plot as a Pillow image: rows of tiles, then notes and a scale bar, then the legend.

The text goes around the tiles, so that it hides no voxel.
"""

import io
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageDraw

from xvox.geometry.affines import Floats
from xvox.plot.tiles import Tile
from xvox.render.scene import Picture
from xvox.scene.annotations import Note, format_length, round_length
from xvox.scene.drawing import (
    CROSS_COLOR,
    choose_ink,
    draw_shapes,
    load_font,
    measure_text,
    move_down,
)
from xvox.scene.legend import ColorBar, Entry, lay_out_legend
from xvox.scene.shapes import Cut, draw_cuts
from xvox.storage.staging import replace_file

_File = str | bytes | os.PathLike[str] | os.PathLike[bytes] | IO[bytes]

_FRAME_COLOR, _RULE_COLOR = (32, 33, 36, 255), "#80848c"
_PANEL_SIZES = range(160, 2049)
_MAX_COLUMNS = 6
_LINE_HEIGHT = 1.7  # in font sizes
_ROW_WIDTH = 62  # in font sizes, at most; this gives about 8 points when a row is 180 mm wide


class Figure(Image.Image):
    """A Pillow image whose ``save`` leaves the old file untouched if it fails."""

    def save(self, fp: _File, format: str | None = None, **options: object) -> None:
        if not isinstance(fp, str | os.PathLike):
            return super().save(fp, format, **options)
        target = Path(os.fsdecode(fp))
        is_appended = options.get("append") and target.exists()
        content = io.BytesIO(target.read_bytes() if is_appended else b"")
        content.name = target.name  # Pillow takes the format from the name.
        super().save(content, format, **options)
        return replace_file(target, content.getvalue())


def measure_side(panel_size: int) -> int:
    """Return the pixels along a tile's longest edge. The rest of a panel is for its letters."""
    if not isinstance(panel_size, int | np.integer) or panel_size not in _PANEL_SIZES:
        span = f"{_PANEL_SIZES[0]} to {_PANEL_SIZES[-1]}"
        raise ValueError(f"panel_size must be {span} pixels, not {panel_size!r}.")
    return int(panel_size) - 2 * round(_LINE_HEIGHT * _choose_font_size(panel_size))


def _choose_font_size(panel_size: int) -> int:
    return max(9, round(int(panel_size) / 25))


def to_straight_alpha(picture: Picture) -> Image.Image:
    return Image.frombytes("RGBa", picture.shape[1::-1], picture.tobytes()).convert("RGBA")


def _arrange_rows(tiles: list[Tile]) -> Iterator[list[Tile]]:
    """If there are too many for one row, each plane's tiles get rows of about equal length."""
    if len(tiles) <= _MAX_COLUMNS:
        yield tiles
        return
    for run in _split_runs(tiles):
        columns = math.ceil(len(run) / math.ceil(len(run) / _MAX_COLUMNS))
        yield from (run[start : start + columns] for start in range(0, len(run), columns))


def _split_runs(tiles: list[Tile]) -> list[list[Tile]]:
    return [list(run) for _, run in itertools.groupby(tiles, lambda tile: tile.plane)]


class Page:
    """In a frame, each tile is a panel with a title and four letters.

    Without one, neighbouring tiles of the same plane make up one panel and share its letters.
    """

    def __init__(
        self, tiles: list[Tile], panel_size: int, has_frame: bool, background: Sequence[float]
    ) -> None:
        self._tiles, self._has_frame, self._rows = tiles, has_frame, list(_arrange_rows(tiles))
        color = tuple(round(255 * part) for part in background)
        # On black, the frame is a little lighter, which shows where the pictures end.
        self._color = _FRAME_COLOR if has_frame and color == (0, 0, 0, 255) else color
        self.ink = choose_ink(background)
        self._size = _choose_font_size(panel_size)
        if len(tiles) > 3 or not has_frame:
            widest = max(sum(tile.size[0] for tile in row) for row in self._rows)
            self._size = max(self._size, round(widest / _ROW_WIDTH))
        self._line = round(_LINE_HEIGHT * self._size)

    def draw(
        self,
        pictures: list[Picture],
        cuts: list[list[Cut]],
        cross: Floats | None,
        notes: list[Note],
        bars: list[ColorBar],
        entries: list[Entry],
    ) -> Image.Image:
        """``pictures`` are premultiplied, and ``cross`` is the world point of the cross hairs."""
        line, size, first = self._line, self._size, self._tiles[0]
        length = round_length(first.pixel * max(max(tile.size) for tile in self._tiles) / 3)
        scale_text = format_length(length, first.units)
        reserved = 3 * line + length / first.pixel + measure_text(scale_text, size)
        longest = max((measure_text(text, size) for text, _ in notes), default=0)
        width = max(*map(self._measure_row, self._rows), math.ceil(reserved + longest))
        tops = [0, *itertools.accumulate(map(self._measure_height, self._rows))]
        placed = self._wrap(notes, width - reserved)
        bottom = tops[-1] + line * (placed[-1][1] + 1 if placed else 1) + line // 4
        legend, legend_height = lay_out_legend(bars, entries, width, size, self.ink)
        page = Image.new("RGBA", (width, bottom + legend_height), self._color)
        images = {
            tile: self._finish_picture(tile, draw_cuts(picture, own, tile.pixel), cross)
            for tile, picture, own in zip(self._tiles, pictures, cuts, strict=True)
        }
        for row, top in zip(self._rows, tops, strict=False):
            self._draw_row(page, row, top, images)
        pen, middle = ImageDraw.Draw(page), tops[-1] + line // 2
        for left, number, (text, color) in placed:
            pen.text((line + left, middle + number * line), text, color, load_font(size), "lm")
        start, half = width - line - round(length / first.pixel), max(size // 10, 1)
        pen.rectangle((start, middle - half, width - line - 1, middle + half), self.ink.text)
        pen.text((start - line // 3, middle), scale_text, self.ink.text, load_font(size), "rm")
        page = Image.fromarray(draw_shapes(np.asarray(page), move_down(legend, bottom)))
        page = page.convert("RGB") if self._color[3] == 255 else page
        texts = [tile.describe() for tile in self._tiles] + [text for text, _ in notes]
        texts += [f"{bar.title}: {bar.window.low:.6g} to {bar.window.high:.6g}" for bar in bars]
        page.info["description"] = "\n".join(texts + [entry.text for entry in entries])
        page.__class__ = Figure
        return page

    def _split_panels(self, row: list[Tile]) -> list[list[Tile]]:
        return [[tile] for tile in row] if self._has_frame else _split_runs(row)

    def _measure_slot(self, tile: Tile) -> int:
        """Return the width between a tile's letters. A narrow tile gets room for its title."""
        if self._has_frame:
            return max(tile.size[0], round(measure_text(tile.title, self._size)) - self._line)
        title = round(measure_text(tile.place, self._size)) + self._size
        return max(tile.size[0] + self._size // 4, title)

    def _measure_row(self, row: list[Tile]) -> int:
        return sum(map(self._measure_slot, row)) + 2 * self._line * len(self._split_panels(row))

    def _measure_height(self, row: list[Tile]) -> int:
        words = [tile.plane.edges[edge] for tile in row for edge in ("left", "right")]
        longest = round(max(measure_text(word, self._size) for word in words))
        return max(longest, *(tile.size[1] for tile in row)) + (2 + self._has_frame) * self._line

    def _wrap(self, notes: Sequence[Note], width: float) -> list[tuple[float, int, Note]]:
        """Fill rows with the notes, and return each one's left edge and row."""
        placed = []
        left, row = 0.0, 0
        for text, color in notes:
            length = measure_text(text, self._size)
            if left and left + length > width:
                left, row = 0.0, row + 1
            placed.append((left, row, (text, color)))
            left += length + self._line
        return placed

    def _finish_picture(self, tile: Tile, picture: Picture, cross: Floats | None) -> Image.Image:
        image = to_straight_alpha(picture)
        if cross is not None:
            at = np.divide(tile.size, 2) + tile.plane.project(cross - tile.middle) / tile.pixel
            for arm in (*np.eye(2), *-np.eye(2)):
                ends = np.floor(at.round(6) + np.outer((0.02, 0.06), arm) * max(tile.size))
                ImageDraw.Draw(image).line(ends.ravel().tolist(), CROSS_COLOR)
        return image

    def _draw_row(
        self, page: Image.Image, row: list[Tile], top: int, images: dict[Tile, Image.Image]
    ) -> None:
        pen, line, font = ImageDraw.Draw(page), self._line, load_font(self._size)
        bottom = top + self._measure_height(row)
        middle = (top + bottom + self._has_frame * line) / 2
        left = (page.width - max(map(self._measure_row, self._rows))) // 2
        for number, panel in enumerate(self._split_panels(row)):
            if number and self._has_frame:
                # Without a rule, a letter could seem to belong to the next picture.
                pen.line((left, top + line // 2, left, bottom - line // 2), _RULE_COLOR)
            left += line
            for tile in panel:
                slot = self._measure_slot(tile)
                centre = np.array([left + slot / 2, middle])
                page.paste(images[tile], tuple((centre - np.divide(tile.size, 2)).astype(int)))
                if self._has_frame:
                    pen.text((centre[0], top + 0.6 * line), tile.title, self.ink.text, font, "mm")
                else:
                    pen.text((centre[0], bottom - line / 2), tile.place, self.ink.text, font, "mm")
                edges = ["left", "top"] * (tile is panel[0]) + ["right"] * (tile is panel[-1])
                for edge in edges + ["bottom"] * self._has_frame:
                    self._draw_edge_text(page, tile, edge, centre)
                left += slot
            left += line

    def _draw_edge_text(self, page: Image.Image, tile: Tile, edge: str, centre: Floats) -> None:
        """A word beside a picture is turned to run along it."""
        text = tile.plane.edges[edge]
        direction = {"left": (-1, 0), "right": (1, 0), "top": (0, -1), "bottom": (0, 1)}[edge]
        font = load_font(round(self._size * (1.3 if len(text) == 1 else 1)))
        mask = Image.new("L", (round(font.getlength(text)) + 2, self._line))
        ImageDraw.Draw(mask).text((mask.width / 2, mask.height / 2), text, 255, font, "mm")
        mask = mask.rotate(-90 * direction[0], expand=True) if len(text) > 2 else mask
        at = centre + np.add(tile.size, self._line) / 2 * direction
        corner = np.rint(at - np.divide(mask.size, 2)).astype(int)
        page.paste(self.ink.letter, tuple(corner.tolist()), mask)
