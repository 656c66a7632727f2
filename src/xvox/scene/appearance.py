"""Work out from the settings which channels are shown, and each one's window and colours."""

import functools
import json
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from xvox.geometry.window import Window
from xvox.render.scene import MAX_CHANNELS, Channel, Transfer, parse_opacity
from xvox.scene.drawing import format_color
from xvox.scene.sampling import SlicePlane
from xvox.scene.settings import PRESETS, ChannelKey, ColormapLike, OpacityLike, Settings
from xvox.scene.volume import DEFAULT_OPACITY, VolumeLayer

CHANNEL_SETTINGS = ("window", "cmap", "opacity", "threshold")


@dataclass(frozen=True)
class Appearance:
    """The settings of one channel, with the preset and the defaults filled in."""

    window: Window
    cmap: ColormapLike
    opacity: OpacityLike
    threshold: float
    gamma: float

    @classmethod
    def resolve(cls, volume: VolumeLayer, settings: Settings, channel: int, flat: bool) -> Self:
        """A ``flat`` picture is a slice or a projection. It takes only the window of a preset."""
        given = (split_by_channel(volume, settings, name) for name in CHANNEL_SETTINGS)
        window, cmap, opacity, threshold = (values.get(channel) for values in given)
        given = (split_by_channel(volume, settings, name) for name in ("vmin", "vmax", "gamma"))
        vmin, vmax, gamma = (values.get(channel) for values in given)
        if not (gamma is None or (isinstance(gamma, int | float) and 0 < gamma < 1e3)):
            raise ValueError(f"gamma must be a positive number, not {gamma!r}.")
        if vmin is not None and vmax is not None:
            window = (0, 1)  # Both ends are replaced below.
        if preset := PRESETS.get(settings.preset or ""):
            window = settings.preset if window is None else window
            cmap = preset.cmap if cmap is None and not flat else cmap
            opacity = preset.opacity if opacity is None else opacity
            threshold = preset.threshold if threshold is None else threshold
        solid = not flat and opacity is None
        with volume.batch_reads():
            if solid and window is None:
                opacity = volume.choose_opacity(channel)
            window = (
                volume.choose_window(channel, solid) if window is None else Window.parse(window)
            )
        window = window.with_ends(vmin, vmax)
        threshold = window.center if threshold is None else threshold
        if not (isinstance(threshold, int | float) and abs(threshold) < 1e300):
            raise ValueError(f"threshold must be a number, not {threshold!r}.")
        color = volume.colors[channel]
        if cmap is None and solid and opacity not in (None, DEFAULT_OPACITY):
            # Only the dim rim of sparse signal is visible, so the colours start at half brightness.
            cmap = ["#" + bytes(part // 2 for part in bytes.fromhex(color[1:])).hex(), color]
        elif cmap is None:
            cmap = [color, "black"] if flat and volume.is_inverted else ["black", color]
        opacity = DEFAULT_OPACITY if opacity is None else opacity
        return cls(window, cmap, opacity, threshold, gamma or 1)

    @property
    def transfer(self) -> Transfer:
        return _build_transfer(json.dumps([self.cmap, self.opacity, self.gamma]))

    def to_channel(
        self, volume: VolumeLayer, time: int, number: int, plane: SlicePlane | None
    ) -> Channel:
        threshold = (self.threshold - self.window.low) / self.window.width
        name = volume.name_pyramid(time, number, plane)
        pyramid = volume.get_pyramid(time, number, plane)
        return Channel(name, pyramid, self.window, self.transfer, threshold)


def shows_labels(volume: VolumeLayer, settings: Settings) -> bool:
    """A label image is drawn in its labels' colours, unless the settings ask for its values."""
    threshold = settings.threshold if settings.mode == "iso" else None
    asked = (
        settings.window,
        settings.vmin,
        settings.vmax,
        settings.cmap,
        settings.preset,
        threshold,
    )
    return volume.is_labels and all(setting is None for setting in asked)


def make_label_channel(
    volume: VolumeLayer,
    settings: Settings,
    time: int,
    number: int,
    is_opaque: bool,
    plane: SlicePlane | None,
) -> Channel:
    """Labels have no window, so the highest alpha of an opacity curve applies to them all."""
    curve = split_by_channel(volume, settings, "opacity").get(number)
    alpha = settings.label_opacity if curve is None else parse_opacity(curve)[:, 1].max()
    palette = volume.get_palette(number).apply(settings)
    pyramid = volume.get_pyramid(time, number, plane)
    transfer = palette.transfer(1 if is_opaque else alpha)
    name = (volume.name_pyramid(time, number, plane), "labels", palette.key)
    return Channel(name, pyramid, palette.window, transfer, recode=palette.entries)


def choose_legend_color(volume: VolumeLayer, settings: Settings, channel: int) -> str:
    """Return the brightest colour in which a channel is drawn."""
    if shows_labels(volume, settings):
        rgb = volume.get_palette(channel).to_rgba(np.array(1))[:3]
        return format_color(np.rint(rgb * 255))
    if (cmap := split_by_channel(volume, settings, "cmap").get(channel)) is None:
        return volume.colors[channel]
    colors = _build_transfer(json.dumps([cmap, DEFAULT_OPACITY])).colors[:, :3]
    return format_color(colors[colors.sum(axis=1).argmax()])


def split_by_channel(volume: VolumeLayer, settings: Settings, name: str) -> dict[int, Any]:
    """Expand a setting that is one value for all channels, a dict, or a list of windows."""
    given = getattr(settings, name)
    count = len(volume.channels)
    if isinstance(given, dict):
        return {_find_channel(volume, key): value for key, value in given.items()}
    if name == "window" and isinstance(given, list) and given and isinstance(given[0], list | str):
        if len(given) != count:
            raise ValueError(f"{len(given)} windows are listed for {count} channels.")
        return dict(enumerate(given))
    return dict.fromkeys(range(count), given)


def select_channels(volume: VolumeLayer, settings: Settings) -> list[int]:
    """Return the positions of the channels that are shown."""
    if settings.channels is None:
        parts = volume.color_parts or volume.channels
        alpha = volume.color_parts.find("A")
        return [number for number in range(len(parts)) if number != alpha][:MAX_CHANNELS]
    keys = settings.channels if isinstance(settings.channels, list) else [settings.channels]
    numbers = sorted({_find_channel(volume, key) for key in keys})
    if not 0 < len(numbers) <= MAX_CHANNELS:
        raise ValueError(f"channels must name 1 to {MAX_CHANNELS}, not {settings.channels!r}.")
    return numbers


def _find_channel(volume: VolumeLayer, key: ChannelKey) -> int:
    """If any channel is labelled with a number, a number is never taken as a position."""
    names = volume.channels
    is_numbered = any(name.isdigit() for name in names)
    positions = [] if is_numbered else list(map(str, range(len(names))))
    for keys in (names, positions):
        if str(key) in keys:
            return keys.index(str(key))
    either = "" if is_numbered else "a position, or "
    raise ValueError(f"There is no channel {key!r}. Give {either}one of {names}.")


@functools.lru_cache(32)
def _build_transfer(arguments_json: str) -> Transfer:
    return Transfer.from_colormap(*json.loads(arguments_json))
