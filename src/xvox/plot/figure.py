"""Make the figure that ``da.vox.plot`` returns: three pictures, their captions, and notes below.

`_Painter` turns the voxels under the planes into colours, and `_Page` lays out the result.
"""

import contextlib
import io
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats, transform_points
from xvox.geometry.window import Window
from xvox.multiscale.block_reader import BoxReader
from xvox.ops import intensity
from xvox.ops.intensity import Values
from xvox.ops.levels import list_stored_levels
from xvox.orientation.vocabulary import RIGHT
from xvox.plot.planes import Plane, choose_level, choose_planes
from xvox.render.scene import ENTRIES, Picture
from xvox.scene import annotations, appearance
from xvox.scene.annotations import Note
from xvox.scene.drawing import CROSS_COLOR, INK_ON_DARK
from xvox.scene.labels import LabelLayer
from xvox.scene.layers import Layers
from xvox.scene.panels import resolve_position, resolve_time
from xvox.scene.sampling import find_voxels, read_voxels
from xvox.scene.settings import CONVENTIONS, Setting, Settings
from xvox.scene.volume import VolumeLayer
from xvox.storage.staging import replace_file

_File = str | bytes | os.PathLike[str] | os.PathLike[bytes] | IO[bytes]

NOTE_COLOR, LETTER_COLOR, ALARM_COLOR, _ = INK_ON_DARK
_PAGE_COLOR, _RULE_COLOR = "#202124", "#80848c"
_PANEL_SIZES = range(160, 2049)
# A plot has no slider, so it ignores the file's window if all windowed values are below this.
_MIN_BRIGHTNESS = 0.1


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


def plot(
    array: xr.DataArray,
    *,
    convention: str,
    labels: xr.DataArray | None,
    panel_size: int,
    **options: Setting | None,
) -> Image.Image:
    """Draw the figure. `VoxAccessor.plot` documents the arguments."""
    if convention not in list(CONVENTIONS):
        raise ValueError(f"convention must be one of {list(CONVENTIONS)}, not {convention!r}.")
    page = _Page(panel_size)
    volume = VolumeLayer(array)
    settings = Settings().with_changes(options)
    layer = None if labels is None else LabelLayer(labels, volume)
    position, time = _resolve_inside(volume, settings), resolve_time(volume, settings)
    planes, tilt = choose_planes(volume.grid, volume.frame.terms, convention)
    extent = max(np.ptp(plane.project(volume.grid.corners), axis=0).max() for plane in planes)
    # Round, so that the floating-point errors of one storage order cannot move a pixel.
    pixel = float(f"{extent / page.side:.9g}")
    middles = [(plane, _find_middle(plane, volume, position)) for plane in planes]
    points = np.stack([plane.locate_pixels(middle, pixel, page.side) for plane, middle in middles])
    painter = _Painter(volume, settings, time, points, pixel)
    colors, value_notes = painter.paint()
    if layer is not None:
        painter.blend_labels(colors, layer)
    tiles = [
        _Tile(
            np.rint(picture.clip(0, 255)).astype(np.uint8),
            _format_title(plane, position, pixel, volume.frame.units),
            plane.edges,
            page.side / 2 + plane.project(position - middle) / pixel,
        )
        for (plane, middle), picture in zip(middles, colors, strict=True)
    ]
    bar = annotations.round_length(pixel * page.side / 3)
    notes = [*_list_notes(volume, layer, convention, tilt, time), *value_notes]
    return page.draw(tiles, notes, bar / pixel, annotations.format_length(bar, volume.frame.units))


def _resolve_inside(volume: VolumeLayer, settings: Settings) -> Floats:
    position = resolve_position(volume, settings)
    low, high = volume.grid.corners.min(axis=0), volume.grid.corners.max(axis=0)
    if ((position < low) | (position > high)).any():
        spans = ", ".join(f"{axis} {low[n]:g} to {high[n]:g}" for n, axis in enumerate(WORLD_AXES))
        raise ValueError(
            f"position={settings.position} is outside the volume. Give (z, y, x) within {spans}."
        )
    return position


def _find_middle(plane: Plane, volume: VolumeLayer, position: Floats) -> Floats:
    """Return the point of the plane that is nearest to the volume's middle."""
    across, down = plane.project(volume.grid.corners.mean(axis=0) - position)
    return np.asarray(position + across * plane.right - down * plane.up)


def _format_title(plane: Plane, position: Floats, pixel: float, units: str | None) -> str:
    decimals = 1 - math.floor(math.log10(pixel))
    at = round(float(f"{position[plane.axis]:.12g}"), decimals) + 0.0  # Adding 0.0 turns -0 into 0.
    where = f"{WORLD_AXES[plane.axis]} = {at:.12g} {units or ''}".rstrip()
    return f"{plane.name}, {where}" if plane.name else where


def _list_notes(
    volume: VolumeLayer, labels: LabelLayer | None, convention: str, tilt: float, time: int
) -> Iterator[Note]:
    if RIGHT in volume.body.known:
        side = "right" if CONVENTIONS[convention] < 0 else "left"
        yield f"{convention}: subject's left on the {side}", NOTE_COLOR
    elif any(volume.frame.terms):
        yield "left and right unknown", ALARM_COLOR
    yield from annotations.list_layer_notes(Layers(volume, labels), time, INK_ON_DARK)
    if min(volume.grid.shape) == 1:
        yield "a single plane", NOTE_COLOR
    if tilt:
        yield f"planes tilted {tilt:.1f}° to follow the slices", NOTE_COLOR


@dataclass(frozen=True, eq=False)
class _Painter:
    volume: VolumeLayer
    settings: Settings
    time: int
    points: Floats  # the world position of every pixel, as (plane, row, column, 3)
    pixel: float  # the width of a pixel in the world

    def paint(self) -> tuple[NDArray[np.float32], list[Note]]:
        """Return the pixels' RGB from 0 to 255, and notes on the windows and the level used."""
        volume = self.volume
        shown = appearance.select_channels(volume, self.settings)
        levels = list_stored_levels(volume.select(self.time, shown).transpose(..., *VOXEL_DIMS))
        level = choose_level(levels, self.pixel)
        data, grid = levels[level]
        voxels, inverse, inside = find_voxels(grid, self.points)
        rows = read_voxels(data, voxels).reshape(len(shown), voxels.shape[1])
        values = dict(zip(shown, rows, strict=True))
        colors = np.zeros(self.points.shape, np.float32)
        if appearance.shows_labels(volume, self.settings):
            tints = [volume.get_palette(n).to_rgba(values[n]) for n in shown]
            colors[inside] = sum(255 * tint[inverse, :3] * tint[inverse, 3:] for tint in tints)
            spans = dict.fromkeys(shown, "labels")
        else:
            centres = transform_points(grid.index_to_world, voxels.T) if level else None
            windows = self._resolve_windows(values, centres)
            for n in shown:
                colors[inside] += self._to_colors(n, values[n], windows[n])[inverse]
            spans = {n: f"{windows[n].low:.6g} to {windows[n].high:.6g}" for n in shown}
        level_notes = [(f"level {level}", NOTE_COLOR)] if level else []
        return colors, [*self._list_value_notes(spans), *level_notes]

    def blend_labels(self, colors: NDArray[np.float32], labels: LabelLayer) -> None:
        levels = labels.list_levels(self.time % labels.time_count)
        data, grid = levels[choose_level(levels, self.pixel)]
        voxels, inverse, inside = find_voxels(grid, self.points)
        tints = labels.palette.to_rgba(read_voxels(data, voxels)[..., inverse])
        difference = 255 * tints[:, :3] - colors[inside].clip(0, 255)
        colors[inside] += difference * tints[:, 3:] * self.settings.label_opacity

    def _to_colors(self, channel: int, values: Values, window: Window) -> NDArray[Any]:
        settings = replace(self.settings, window=(window.center, window.width))
        transfer = appearance.Appearance.resolve(self.volume, settings, channel, flat=True).transfer
        windowed = np.clip((values.astype(np.float64) - window.low) / window.width, 0, 1)
        entries = np.rint(np.nan_to_num(windowed) * (ENTRIES - 1)).astype(np.int64)
        return np.asarray(transfer.colors[entries, :3] * ~np.isnan(windowed)[:, np.newaxis])

    def _resolve_windows(
        self, values: dict[int, Values], centres: Floats | None
    ) -> dict[int, Window]:
        """``centres`` gives the voxels' world positions if they come from a coarse level."""
        asked = appearance.split_by_channel(self.volume, self.settings, "window")
        given = {n: Window.parse(asked[n]) for n in values if asked.get(n) is not None}
        if self.volume.color_parts and all(row.dtype == np.uint8 for row in values.values()):
            return dict.fromkeys(values, Window.between(0, 255)) | given
        chosen = {n: self._choose_window(n, values[n], centres) for n in values if n not in given}
        if self.volume.color_parts and chosen:
            top = max(1e-30, *(window.high for window in chosen.values()))
            chosen = dict.fromkeys(chosen, Window.between(0, top))
        return chosen | given

    def _choose_window(self, channel: int, voxels: Values, centres: Floats | None) -> Window:
        padding = self.volume.padding
        stored = self.volume.get_stored_window(channel)
        sample = values = intensity.keep_measured(voxels, padding)
        varies = values.size and values.min() < values.max()
        if stored and not (varies and values.max() < stored.low + _MIN_BRIGHTNESS * stored.width):
            return stored
        array = self.volume.select(self.time, channel).transpose(*VOXEL_DIMS)
        if centres is not None:
            indices = transform_points(np.linalg.inv(self.volume.grid.index_to_world), centres)
            fine = np.rint(indices).clip(0, np.subtract(array.shape, 1)).astype(int)
            reader = BoxReader(array.data, self.volume.blocks)
            # No pixel shows these fine voxels, so if they fail, the planes' own values will do.
            with contextlib.suppress(OSError):
                sample = intensity.sample_blocks(reader, voxels, fine.__getitem__, padding)
        elif varies and array.chunks is None:
            # A few bright voxels may be beads or hot pixels. Only the whole volume can tell.
            signal = intensity.find_background(intensity.sort_values(values)).signal
            if 0 < signal < intensity.MIN_SIGNAL:
                sample = intensity.sample_array(array.values, padding)
        if centres is not None and padding is not None:
            values = values[:0]  # Coarse voxels mix padding with the image.
        return Window.between(*intensity.choose_sampled_window(sample, values))

    def _list_value_notes(self, spans: dict[int, str]) -> Iterator[Note]:
        volume, settings = self.volume, self.settings
        first, *others = set(spans.values())
        if len(volume.channels) == 1 or (volume.color_parts and not others):
            is_labels = appearance.shows_labels(volume, settings)
            yield first if is_labels else f"{volume.color_parts or 'window'} {first}", NOTE_COLOR
            return
        for channel, span in spans.items():
            rgb = bytes.fromhex(appearance.choose_legend_color(volume, settings, channel)[1:])
            # Go a third of the way to white, because pure blue cannot be read on a dark page.
            color = "#" + bytes(85 + 2 * part // 3 for part in rgb).hex()
            yield f"{volume.channels[channel][:40]}: {span}", color
        if len(spans) < len(volume.channels):
            yield f"{len(spans)} of {len(volume.channels)} channels", NOTE_COLOR


class _Tile(NamedTuple):
    picture: Picture
    title: str
    edges: dict[str, str]
    cross: Floats  # the cross hairs' column and row, counted from the picture's corner

    def describe(self) -> str:
        return f"{self.title}; " + ", ".join(f"{edge} {text}" for edge, text in self.edges.items())


class _Page:
    """Each picture is ``side`` pixels wide. The text goes around it, so that it hides no voxel."""

    def __init__(self, panel_size: int) -> None:
        if not isinstance(panel_size, int | np.integer) or panel_size not in _PANEL_SIZES:
            span = f"{_PANEL_SIZES[0]} to {_PANEL_SIZES[-1]}"
            raise ValueError(f"panel_size must be {span} pixels, not {panel_size!r}.")
        self._panel = int(panel_size)
        self._font_size = max(9, round(self._panel / 25))
        self._font = ImageFont.load_default(self._font_size)
        self._line = round(1.7 * self._font_size)  # the height of a line of text
        self.side = self._panel - 2 * self._line

    def draw(self, tiles: list[_Tile], notes: list[Note], bar: float, bar_text: str) -> Image.Image:
        """``bar`` is the scale bar's length in pixels."""
        line = self._line
        width, top = len(tiles) * self._panel, self._panel + line
        placed = self._wrap(notes, width - 3 * line - bar - self._font.getlength(bar_text))
        page = Image.new("RGB", (width, top + line * (placed[-1][1] + 1) + line // 4), _PAGE_COLOR)
        for number, tile in enumerate(tiles):
            self._draw_tile(page, tile, number * self._panel + line, 2 * line)
        pen = ImageDraw.Draw(page)
        middle = top + line // 2
        for gap in range(self._panel, width, self._panel):
            # Without a rule, a letter could seem to belong to the next picture.
            pen.line((gap, line // 2, gap, top - line // 2), _RULE_COLOR)
        for left, row, (text, color) in placed:
            pen.text((line + left, middle + row * line), text, color, self._font, "lm")
        start = width - line - round(bar)
        pen.rectangle((start, middle - 1, width - line - 1, middle + 1), NOTE_COLOR)
        pen.text((start - line // 3, middle), bar_text, NOTE_COLOR, self._font, "rm")
        texts = [tile.describe() for tile in tiles] + [text for _, _, (text, _) in placed]
        page.info["description"] = "\n".join(texts)
        page.__class__ = Figure
        return page

    def _wrap(self, notes: Sequence[Note], width: float) -> list[tuple[float, int, Note]]:
        """Fill rows with the notes, and return each one's left edge and row."""
        placed = []
        left, row = 0.0, 0
        for text, color in notes:
            text = annotations.shorten_note(text)
            length = self._font.getlength(text)
            if left and left + length > width:
                left, row = 0.0, row + 1
            placed.append((left, row, (text, color)))
            left += length + self._line
        return placed

    def _draw_tile(self, page: Image.Image, tile: _Tile, left: int, top: int) -> None:
        picture = Image.fromarray(tile.picture)
        for arm in (*np.eye(2), *-np.eye(2)):
            ends = np.floor(tile.cross.round(6) + np.outer((0.02, 0.06), arm) * picture.width)
            ImageDraw.Draw(picture).line(ends.ravel().tolist(), CROSS_COLOR)
        page.paste(picture, (left, top))
        middle = np.add((left, top), self.side / 2)
        title_at = (float(middle[0]), 0.6 * self._line)
        ImageDraw.Draw(page).text(title_at, tile.title, NOTE_COLOR, self._font, "mm")
        directions = {"left": (-1, 0), "right": (1, 0), "top": (0, -1), "bottom": (0, 1)}
        for edge, direction in directions.items():
            mask = self._draw_edge_text(tile.edges[edge], sideways=direction[0])
            centre = middle + np.multiply(direction, (self.side + self._line) / 2)
            corner = np.rint(centre - np.divide(mask.size, 2)).astype(int)
            page.paste(LETTER_COLOR, tuple(corner.tolist()), mask)

    def _draw_edge_text(self, text: str, sideways: int) -> Image.Image:
        """Return a mask of the text. A word beside a picture is turned to run along it."""
        font = ImageFont.load_default(round(self._font_size * (1.3 if len(text) == 1 else 1)))
        mask = Image.new("L", (round(font.getlength(text)) + 2, self._line))
        ImageDraw.Draw(mask).text((mask.width / 2, mask.height / 2), text, 255, font, "mm")
        return mask.rotate(-90 * sideways, expand=True) if len(text) > 2 else mask
