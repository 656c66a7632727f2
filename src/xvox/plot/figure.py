"""The page of a plot: three pictures, the words around them, and notes below.
Three planes through a point, drawn without a GPU.
"""

import contextlib
import io
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats, transform_points
from xvox.geometry.window import Window
from xvox.multiscale.block_reader import BoxReader
from xvox.ops.intensity import (
    MIN_SIGNAL,
    choose_sampled_window,
    find_background,
    keep_measured,
    sample_array,
    sample_blocks,
    sort_values,
)
from xvox.ops.levels import stored_levels
from xvox.orientation.vocabulary import RIGHT
from xvox.plot.planes import CONVENTIONS, Cut, cuts_of, find_voxels, gather, level_for, probe
from xvox.render.scene import ENTRIES
from xvox.scene.annotations import (
    ALARM_INK,
    CROSSHAIR_INK,
    MARKER_INK,
    NOTE_INK,
    Note,
    ink_notes,
    length_text,
    one_line,
    round_length,
)
from xvox.scene.appearance import Appearance, by_channel, key_color, shown_channels, shows_labels
from xvox.scene.labels import LabelLayer
from xvox.scene.panels import position_of, time_of
from xvox.scene.settings import Settings
from xvox.scene.volume import VolumeLayer
from xvox.storage.staging import replace_file

_PAPER, _RULE_INK = "#202124", "#80848c"

PANEL_SIZES = range(160, 2049)
_TOO_DARK = 0.1  # of the file's window; a still picture has no slider to brighten it with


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


def _with_cross(tile: Tile) -> Image.Image:
    picture = Image.fromarray(tile.picture)
    for way in (*np.eye(2), *-np.eye(2)):
        ends = np.floor(tile.cross.round(6) + np.outer((0.02, 0.06), way) * picture.width)
        ImageDraw.Draw(picture).line(ends.ravel().tolist(), CROSSHAIR_INK)
    return picture


def _described(tile: Tile) -> str:
    return f"{tile.title}; " + ", ".join(f"{edge} {text}" for edge, text in tile.edges.items())


def plot(
    array: xr.DataArray,
    *,
    convention: str,
    labels: xr.DataArray | None,
    panel_size: int,
    **options: Any,
) -> Image.Image:
    _require_sound(convention, panel_size)
    subject, settings, sheet = (
        VolumeLayer(array),
        Settings().changed(options),
        Sheet(int(panel_size)),
    )
    layer = None if labels is None else LabelLayer(labels, subject)
    position, time = _position(subject, settings), time_of(subject, settings)
    cuts, tilt = cuts_of(subject.grid, subject.frame.terms, convention)
    pixel = max(np.ptp(cut.flat(subject.grid.corners), axis=0).max() for cut in cuts) / sheet.side
    pixel = float(f"{pixel:.9g}")  # so that rounding errors of one storage order move nothing
    middles = [_middle(cut, subject, position) for cut in cuts]
    pairs = list(zip(cuts, middles, strict=True))
    points = np.stack([cut.pixel_centres(middle, pixel, sheet.side) for cut, middle in pairs])
    colors, notes = _painted(subject, settings, time, points, pixel)
    if layer is not None:
        _tint(colors, layer, time, points, pixel, settings.label_opacity)
    tiles = [
        Tile(
            np.rint(picture.clip(0, 255)).astype(np.uint8),
            _title(cut, position, pixel, subject.frame.units),
            cut.edges,
            sheet.side / 2 + cut.flat(position - middle) / pixel,
        )
        for (cut, middle), picture in zip(pairs, colors, strict=True)
    ]
    bar = round_length(pixel * sheet.side / 3)
    notes = [*_notes(subject, layer, convention, tilt, time), *notes]
    return sheet.drawn(tiles, notes, bar / pixel, length_text(bar, subject.frame.units))


def _require_sound(convention: object, panel_size: object) -> None:
    if convention not in list(CONVENTIONS):
        raise ValueError(f"convention must be one of {list(CONVENTIONS)}, not {convention!r}.")
    if not isinstance(panel_size, int | np.integer) or panel_size not in PANEL_SIZES:
        raise ValueError(
            f"panel_size must be {PANEL_SIZES[0]} to {PANEL_SIZES[-1]} pixels, not {panel_size!r}."
        )


def _position(subject: VolumeLayer, settings: Settings) -> Floats:
    position, corners = position_of(subject, settings), subject.grid.corners
    low, high = corners.min(axis=0), corners.max(axis=0)
    if ((position < low) | (position > high)).any():
        spans = zip(WORLD_AXES, low, high, strict=True)
        raise ValueError(
            f"position={settings.position} is outside the volume. Give (z, y, x) within "
            + ", ".join(f"{axis} {start:g} to {end:g}" for axis, start, end in spans)
            + "."
        )
    return position


def _middle(cut: Cut, subject: VolumeLayer, position: Floats) -> Floats:
    """The point of the plane that is nearest to the volume's middle."""
    across, down = cut.flat(subject.grid.corners.mean(axis=0) - position)
    middle: Floats = position + across * cut.right - down * cut.up
    return middle


def _painted(
    subject: VolumeLayer, settings: Settings, time: int, points: Floats, pixel: float
) -> tuple[NDArray[np.float32], list[Note]]:
    """The colours of ``points``, from 0 to 255, and notes on how values became those."""
    shown = shown_channels(subject, settings)
    levels = stored_levels(subject.volume(time, shown).transpose(..., *VOXEL_DIMS))
    level = level_for(levels, pixel)
    (data, grid), colors = levels[level], np.zeros(points.shape, np.float32)
    voxels, repeats, inside = find_voxels(grid, points)
    values = gather(data, voxels).reshape(len(shown), voxels.shape[1])
    if shows_labels(subject, settings):
        tints = [subject.palette(n).colors(own) for n, own in zip(shown, values, strict=True)]
        colors[inside] = sum(255 * tint[repeats, :3] * tint[repeats, 3:] for tint in tints)
        spans = ["labels"] * len(shown)
    else:
        places = transform_points(grid.index_to_world, voxels.T) if level else None
        windows = _windows(subject, settings, time, dict(zip(shown, values, strict=True)), places)
        for channel, own, window in zip(shown, values, windows, strict=True):
            colors[inside] += _window_colors(subject, settings, channel, own, window)[repeats]
        spans = [f"{window.low:.6g} to {window.high:.6g}" for window in windows]
    notes = list(_value_notes(subject, settings, shown, spans))
    return colors, notes + [(f"level {level}", NOTE_INK)] * bool(level)


def _window_colors(
    subject: VolumeLayer, settings: Settings, channel: int, values: NDArray[Any], window: Window
) -> NDArray[Any]:
    chosen = replace(settings, window=(window.center, window.width))
    table = Appearance.of(subject, chosen, channel, flat=True).transfer.colors[:, :3]
    share = np.clip((values.astype(np.float64) - window.low) / window.width, 0, 1)
    entries = np.rint(np.nan_to_num(share) * (ENTRIES - 1)).astype(np.int64)
    return np.asarray(table[entries] * ~np.isnan(share)[:, np.newaxis])


def _windows(
    subject: VolumeLayer,
    settings: Settings,
    time: int,
    planes: dict[int, NDArray[Any]],
    places: Floats | None,
) -> list[Window]:
    """``planes`` has each channel's voxels. ``places`` says where they lie, if they are coarse."""
    given = by_channel(subject, settings, "window")
    windows = {n: Window.of(given[n]) for n in planes if given.get(n) is not None}
    if subject.color_parts and all(values.dtype == np.uint8 for values in planes.values()):
        return [windows.get(n, Window.between(0, 255)) for n in planes]
    usual = {
        n: _default_window(subject, time, n, values, places)
        for n, values in planes.items()
        if n not in windows
    }
    if subject.color_parts and usual:
        top = max(1e-30, *(window.high for window in usual.values()))
        usual = dict.fromkeys(usual, Window.between(0, top))
    return [(usual | windows)[n] for n in planes]


def _default_window(
    subject: VolumeLayer, time: int, channel: int, planes: NDArray[Any], places: Floats | None
) -> Window:
    stored, values = subject.stored_window(channel), keep_measured(planes, subject.padding)
    is_varied = values.size and values.min() < values.max()
    if stored and not (is_varied and values.max() < stored.low + _TOO_DARK * stored.width):
        return stored
    volume, sample = subject.volume(time, channel).transpose(*VOXEL_DIMS), values
    if places is not None:
        to_index = np.linalg.inv(subject.grid.index_to_world)
        fine = np.rint(transform_points(to_index, places)).clip(0, np.subtract(volume.shape, 1))
        reader = BoxReader(volume.data, subject.blocks)
        # No pixel comes from these voxels, so the planes' own values will do if they fail.
        with contextlib.suppress(OSError):
            sample = sample_blocks(reader, planes, fine.astype(int).__getitem__, subject.padding)
    elif is_varied and volume.chunks is None and _has_few_outliers(values):
        sample = sample_array(volume.values, subject.padding)
    # Coarse voxels mix padding with the image.
    is_mixed = places is not None and subject.padding is not None
    return Window.between(*choose_sampled_window(sample, values[:0] if is_mixed else values))


def _has_few_outliers(values: NDArray[Any]) -> bool:
    """Only the whole volume tells a few beads in the planes from hot pixels."""
    return 0 < find_background(sort_values(values)).signal < MIN_SIGNAL


def _tint(
    colors: NDArray[np.float32],
    labels: LabelLayer,
    time: int,
    points: Floats,
    pixel: float,
    opacity: float,
) -> None:
    levels = labels.levels(time % labels.volumes)
    values, inside = probe(*levels[level_for(levels, pixel)], points)
    tints = labels.palette.colors(values)
    colors[inside] += (255 * tints[:, :3] - colors[inside].clip(0, 255)) * tints[:, 3:] * opacity


def _title(cut: Cut, position: Floats, pixel: float, units: str | None) -> str:
    places = 1 - math.floor(math.log10(pixel))
    at = round(float(f"{position[cut.axis]:.12g}"), places) + 0.0
    where = f"{WORLD_AXES[cut.axis]} = {at:.12g} {units or ''}".rstrip()
    return f"{cut.name}, {where}" if cut.name else where


def _notes(
    subject: VolumeLayer, labels: LabelLayer | None, convention: str, tilt: float, time: int
) -> Iterator[Note]:
    if RIGHT in subject.body.known:
        side = "right" if CONVENTIONS[convention] < 0 else "left"
        yield f"{convention}: subject's left on the {side}", NOTE_INK
    elif any(subject.frame.terms):
        yield "left and right unknown", ALARM_INK
    yield from ink_notes(subject, labels)
    if min(subject.grid.shape) == 1:
        yield "a single plane", NOTE_INK
    if tilt:
        yield f"planes tilted {tilt:.1f}° to follow the slices", NOTE_INK
    if subject.times > 1:
        yield subject.time_text(time), NOTE_INK


def _value_notes(
    subject: VolumeLayer, settings: Settings, shown: list[int], spans: list[str]
) -> Iterator[Note]:
    if len(subject.channels) == 1 or (subject.color_parts and len(set(spans)) == 1):
        kind = "" if shows_labels(subject, settings) else subject.color_parts or "window"
        yield f"{kind} {spans[0]}".lstrip(), NOTE_INK
        return
    for channel, span in zip(shown, spans, strict=True):
        color = _legible(key_color(subject, settings, channel))
        yield f"{subject.channels[channel][:40]}: {span}", color
    if len(shown) < len(subject.channels):
        yield f"{len(shown)} of {len(subject.channels)} channels", NOTE_INK


def _legible(color: str) -> str:
    """A third of the way to white, since pure blue cannot be read on a dark page."""
    return "#" + bytes(85 + 2 * part // 3 for part in bytes.fromhex(color[1:])).hex()
