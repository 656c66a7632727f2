"""Three planes through a point, drawn without a GPU."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from PIL import Image

from xvox.bricks.blocks import BoxReader
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats, transform_points
from xvox.geometry.window import Window
from xvox.ops.data_range import MIN_SIGNAL, choose_sampled_window
from xvox.ops.levels import stored_levels
from xvox.ops.value_sample import (
    find_background,
    keep_measured,
    sample_array,
    sample_blocks,
    sort_values,
)
from xvox.orientation.body import RIGHT
from xvox.render.transfer import ENTRIES
from xvox.viewer.appearance import Appearance, by_channel, key_color, shown_channels, shows_labels
from xvox.viewer.cuts import CONVENTIONS, Cut, cuts_of
from xvox.viewer.labels import LabelLayer
from xvox.viewer.overlay import ink_notes, length_text, round_length
from xvox.viewer.panels import position_of, time_of
from xvox.viewer.probing import find_voxels, gather, level_for, probe
from xvox.viewer.settings import Settings
from xvox.viewer.sheet import ALARM_INK, NOTE_INK, Note, Sheet, Tile
from xvox.viewer.subject import VolumeLayer

PANEL_SIZES = range(160, 2049)
_TOO_DARK = 0.1  # of the file's window; a still picture has no slider to brighten it with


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
