"""Turn the voxels under a plot's tiles into colours: the image, its overlays, then its labels.

All tiles are sampled together, so that a chunk which several of them cross is read once.
"""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.affines import VOXEL_DIMS, Floats, transform_points
from xvox.geometry.grid import Grid
from xvox.geometry.window import Window, is_measured
from xvox.multiscale.block_reader import BoxReader
from xvox.multiscale.dask_array import is_stored
from xvox.ops import intensity
from xvox.ops.intensity import Values
from xvox.plot.planes import choose_level
from xvox.plot.tiles import Tile
from xvox.render.scene import ENTRIES, Picture
from xvox.scene import appearance
from xvox.scene.appearance import Appearance
from xvox.scene.labels import LabelLayer
from xvox.scene.layers import Layers
from xvox.scene.legend import ColorBar, list_overlay_bars
from xvox.scene.overlay_layer import OverlayLayer
from xvox.scene.sampling import find_voxels, is_computed, read_voxels
from xvox.scene.settings import Settings

# A plot has no slider, so it ignores the file's window if all windowed values are below this.
_MIN_BRIGHTNESS = 0.1
_PIXELS_PER_OUTLINE = 400  # As in a view, outlines get a pixel wider for each this many of a side.


class _Sample(NamedTuple):
    values: Values  # of each voxel under the tiles, once, along the last axis
    inverse: NDArray[np.int64]  # the position in ``values`` of each pixel that is inside
    inside: NDArray[np.bool_]
    level: int
    centres: Floats | None  # the voxels' world positions, if they come from a coarse level


class Painting:
    """The tiles' pictures, as premultiplied RGBA, and what a caption must say about them."""

    def __init__(self, layers: Layers, settings: Settings, time: int, tiles: list[Tile]) -> None:
        self._layers, self._settings, self._tiles = layers, settings, tiles
        self._image_time = time % layers.image.time_count
        self._points = np.concatenate([tile.locate_pixels() for tile in tiles])
        self._rgba = np.zeros((len(self._points), 4), np.float32)  # from 0 to 255
        self.channels = appearance.select_channels(layers.image, settings)
        self.looks: dict[int, Appearance] = {}  # stays empty for a label image
        self.is_preview = False
        self.level = self._paint_image()
        self._overlays = layers.list_overlays(time)
        for overlay, own_time in self._overlays:
            self._paint_overlay(overlay, own_time)
        if layers.labels:
            self._paint_labels(layers.labels)
        *rgb, alpha = settings.background_rgba
        self._rgba += (255 - self._rgba[:, 3:]) * np.array([*rgb, 1], np.float32) * alpha
        self.pictures = self._split(np.rint(self._rgba).astype(np.uint8))

    def list_bars(self) -> list[ColorBar]:
        if not self._settings.colorbar:
            return []
        volume = self._layers.image
        bars = [
            ColorBar(volume.channels[n] or volume.name, volume.units, look.window, colors)
            for n, look in self.looks.items()
            for colors in [look.transfer.colors]
            if not volume.color_parts and self._settings.colorbar != "overlays"
        ]
        shown = replace(self._layers, overlays=tuple(overlay for overlay, _ in self._overlays))
        return [*bars, *list_overlay_bars(shown)]

    def _split(self, pixels: NDArray[Any]) -> list[NDArray[Any]]:
        """Cut an array with a row for each pixel into one for each tile."""
        ends = np.cumsum([math.prod(tile.size) for tile in self._tiles])
        parts = zip(np.split(pixels, ends[:-1]), self._tiles, strict=True)
        return [part.reshape(*tile.size[::-1], *pixels.shape[1:]) for part, tile in parts]

    def _sample(self, levels: Sequence[tuple[Any, Grid]]) -> _Sample:
        level = choose_level(levels, self._tiles[0].pixel)
        data, grid = levels[level]
        self.is_preview |= bool(level and is_stored(data) and data.pyramid.is_preview)
        voxels, inverse, inside = find_voxels(grid, self._points)
        centres = transform_points(grid.index_to_world, voxels.T) if level else None
        return _Sample(read_voxels(data, voxels), inverse, inside, level, centres)

    def _lay_over(self, where: NDArray[np.bool_], rgba: Floats) -> None:
        """``rgba`` is from 0 to 1, and is not premultiplied."""
        opaque = np.where([True, True, True, False], 255 * rgba, 255)
        self._rgba[where] += (opaque - self._rgba[where]) * rgba[:, 3:]

    def _paint_image(self) -> int:
        """Add up the channels' colours, and return the level that was read."""
        volume, settings = self._layers.image, self._settings
        sample = self._sample(volume.list_levels(self._image_time, self.channels))
        rows = sample.values.reshape(len(self.channels), sample.values.shape[-1])
        values = dict(zip(self.channels, rows, strict=True))
        total = np.zeros((rows.shape[1], 4))
        if appearance.shows_labels(volume, settings):
            own = self._layers.get_image_settings(settings)
            for n, row in values.items():
                tint = volume.get_palette(n).apply(own).to_rgba(row)
                total += np.column_stack([255 * tint[:, :3], np.full(len(row), 255)]) * tint[:, 3:]
        else:
            for n, window in self._resolve_windows(values, sample.centres).items():
                own = replace(settings, window=(window.center, window.width))
                self.looks[n] = Appearance.resolve(volume, own, n, flat=True)
                total += _to_colors(values[n], self.looks[n])
        self._rgba[sample.inside] = total.clip(0, 255)[sample.inverse]
        return sample.level

    def _paint_overlay(self, overlay: OverlayLayer, time: int) -> None:
        volume = overlay.volume
        levels = volume.list_levels(time, 0)
        sample, data = self._sample(levels), levels[0][0]
        # A view chooses the window from the whole volume, which a plot reads only if it is cheap.
        if is_computed(data) or (hasattr(data, "dask") and data.size > intensity.SAMPLE_VOXELS):
            volume.set_sample(0, sample.values)
        values = sample.values
        rgba = overlay.style.to_rgba(
            volume.get_palette(0).entries(values) if overlay.shows_labels else values
        )
        if volume.padding is not None:
            rgba[:, 3] *= is_measured(values, volume.padding)
        self._lay_over(sample.inside, rgba[sample.inverse])

    def _paint_labels(self, labels: LabelLayer) -> None:
        settings = self._settings
        palette = labels.palette.apply(settings)
        sample = self._sample(labels.list_levels(self._image_time % labels.time_count))
        rgba = palette.to_rgba(sample.values)[sample.inverse]
        if settings.label_outlines:
            values = np.zeros(len(self._points), sample.values.dtype)
            values[sample.inside] = sample.values[sample.inverse]
            outlines = [_find_outlines(part).ravel() for part in self._split(values)]
            rgba[:, 3] *= np.concatenate(outlines)[sample.inside]
        else:
            rgba[:, 3] *= settings.label_opacity
        self._lay_over(sample.inside, rgba)

    def _resolve_windows(
        self, values: dict[int, Values], centres: Floats | None
    ) -> dict[int, Window]:
        """Return each channel's window, before ``vmin`` and ``vmax`` replace its ends."""
        volume = self._layers.image
        asked, lows, highs = (
            appearance.split_by_channel(volume, self._settings, name)
            for name in ("window", "vmin", "vmax")
        )
        given = {n: Window.parse(asked[n]) for n in values if asked.get(n) is not None}
        # With both ends given, any window will do, and choosing one might read more voxels.
        given |= {
            n: Window.between(0, 1) for n in values if None not in (lows.get(n), highs.get(n))
        }
        if volume.color_parts and all(row.dtype == np.uint8 for row in values.values()):
            return dict.fromkeys(values, Window.between(0, 255)) | given
        chosen = {n: self._choose_window(n, values[n], centres) for n in values if n not in given}
        if volume.color_parts and chosen:
            top = max(1e-30, *(window.high for window in chosen.values()))
            chosen = dict.fromkeys(chosen, Window.between(0, top))
        return dict(sorted((chosen | given).items()))

    def _choose_window(self, channel: int, voxels: Values, centres: Floats | None) -> Window:
        volume = self._layers.image
        padding = volume.padding
        stored = volume.get_stored_window(channel)
        sample = values = intensity.keep_measured(voxels, padding)
        varies = values.size and values.min() < values.max()
        if stored and not (varies and values.max() < stored.low + _MIN_BRIGHTNESS * stored.width):
            return stored
        array = volume.select(self._image_time, channel).transpose(*VOXEL_DIMS)
        if centres is not None:
            indices = transform_points(np.linalg.inv(volume.grid.index_to_world), centres)
            fine = np.rint(indices).clip(0, np.subtract(array.shape, 1)).astype(int)
            reader = BoxReader(array.data, volume.blocks)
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


def _to_colors(values: Values, look: Appearance) -> Picture:
    """Return opaque RGBA, or nothing where a value is NaN."""
    windowed = np.clip((values.astype(np.float64) - look.window.low) / look.window.width, 0, 1)
    colors = look.transfer.colors[np.rint(np.nan_to_num(windowed) * (ENTRIES - 1)).astype(np.intp)]
    colors[:, 3] = 255
    colors[np.isnan(windowed)] = 0
    return colors


def _find_outlines(labels: Values) -> NDArray[np.bool_]:
    """Mark the pixels that have another label nearby, to the left, right, top or bottom."""
    width = 1 + min(labels.shape) // _PIXELS_PER_OUTLINE
    padded = np.pad(labels, width)
    differs = [np.roll(padded, by, axis) != padded for axis in (0, 1) for by in (width, -width)]
    return np.asarray(np.any(differs, axis=0))[width:-width, width:-width]
