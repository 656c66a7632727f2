"""Which channels are shown, and the window, colours and opacity of each."""

import functools
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from xvox.geometry.window import Window
from xvox.render.scene import MAX_CHANNELS, Channel, Transfer, opacity_points
from xvox.scene.settings import PRESETS, Settings
from xvox.scene.volume import DEFAULT_OPACITY, VolumeLayer


@dataclass(frozen=True)
class Appearance:
    window: Window
    cmap: Any
    opacity: Any
    threshold: float

    @classmethod
    def of(cls, subject: VolumeLayer, settings: Settings, channel: int, flat: bool) -> "Appearance":
        """``flat`` pictures, such as slices, take only the window of a preset."""
        window, cmap, opacity, threshold = (
            by_channel(subject, settings, name).get(channel)
            for name in ("window", "cmap", "opacity", "threshold")
        )
        if preset := PRESETS.get(settings.preset or ""):
            window = settings.preset if window is None else window
            cmap = preset.cmap if cmap is None and not flat else cmap
            opacity = preset.opacity if opacity is None else opacity
            threshold = preset.threshold if threshold is None else threshold
        solid = not flat and opacity is None
        with subject.sampling():
            if solid and window is None:
                opacity = subject.default_opacity(channel)
            window = subject.default_window(channel, solid) if window is None else Window.of(window)
        threshold = window.center if threshold is None else threshold
        if not (isinstance(threshold, int | float) and abs(threshold) < 1e300):
            raise ValueError(f"threshold must be a number, not {threshold!r}.")
        if cmap is None and solid and opacity not in (None, DEFAULT_OPACITY):
            # What is seen of sparse signal is its dim rim, so the colours start halfway.
            half = bytes(part // 2 for part in bytes.fromhex(subject.colors[channel][1:]))
            cmap = [f"#{half.hex()}", subject.colors[channel]]
        elif cmap is None:
            cmap = ["black", subject.colors[channel]][:: -1 if flat and subject.is_inverted else 1]
        return cls(window, cmap, DEFAULT_OPACITY if opacity is None else opacity, threshold)

    @property
    def transfer(self) -> Transfer:
        return _transfer(json.dumps([self.cmap, self.opacity]))

    def channel(self, subject: VolumeLayer, time: int, number: int) -> Channel:
        threshold = (self.threshold - self.window.low) / self.window.width
        pyramid = subject.pyramid(time, number)
        return Channel((time, number), pyramid, self.window, self.transfer, threshold)


def shows_labels(subject: VolumeLayer, settings: Settings) -> bool:
    """A label image is drawn in its labels' colours, unless the settings ask for its values."""
    threshold = settings.threshold if settings.mode == "iso" else None
    asked = (settings.window, settings.cmap, settings.preset, threshold)
    return subject.is_labels and all(setting is None for setting in asked)


def label_channel(
    subject: VolumeLayer, settings: Settings, time: int, number: int, is_opaque: bool
) -> Channel:
    """An opacity curve has no window to go by, so its highest alpha holds for every label."""
    curve, palette = by_channel(subject, settings, "opacity").get(number), subject.palette(number)
    alpha = settings.label_opacity if curve is None else opacity_points(curve)[:, 1].max()
    pyramid, transfer = subject.pyramid(time, number), palette.transfer(1 if is_opaque else alpha)
    name = (time, number, "labels")
    return Channel(name, pyramid, palette.window, transfer, recode=palette.entries)


@functools.lru_cache(32)
def _transfer(arguments: str) -> Transfer:
    return Transfer.of(*json.loads(arguments))


def key_color(subject: VolumeLayer, settings: Settings, channel: int) -> str:
    """The colour that stands for a channel in a legend: the brightest that it is drawn in."""
    if shows_labels(subject, settings):
        rgb = subject.palette(channel).colors(np.array(1))[:3]
        return "#" + bytes(np.rint(rgb * 255).astype(np.uint8)).hex().upper()
    if (cmap := by_channel(subject, settings, "cmap").get(channel)) is None:
        return subject.colors[channel]
    colors = _transfer(json.dumps([cmap, DEFAULT_OPACITY])).colors[:, :3]
    return "#" + bytes(colors[colors.sum(axis=1).argmax()].tolist()).hex().upper()


def by_channel(subject: VolumeLayer, settings: Settings, name: str) -> dict[int, Any]:
    """A setting is one for all channels, or a dict by channel. Windows may also be listed."""
    given = getattr(settings, name)
    if isinstance(given, dict):
        return {channel_number(subject, key): one for key, one in given.items()}
    if name == "window" and isinstance(given, list) and given and isinstance(given[0], list | str):
        if len(given) != len(subject.channels):
            raise ValueError(
                f"{len(given)} windows are listed for {len(subject.channels)} channels."
            )
        return dict(enumerate(given))
    return dict.fromkeys(range(len(subject.channels)), given)


def channel_number(subject: VolumeLayer, key: Any) -> int:
    """Where labels are numbers, a number is never a position."""
    names, positions = subject.channels, list(map(str, range(len(subject.channels))))
    numbered = any(name.isdigit() for name in names)
    for keys in (names, [] if numbered else positions):
        if str(key) in keys:
            return keys.index(str(key))
    either = "" if numbered else "a position, or "
    raise ValueError(f"There is no channel {key!r}. Give {either}one of {names}.")


def shown_channels(subject: VolumeLayer, settings: Settings) -> list[int]:
    if settings.channels is None:
        parts = subject.color_parts or subject.channels
        alpha = subject.color_parts.find("A")
        return [number for number in range(len(parts)) if number != alpha][:MAX_CHANNELS]
    keys = settings.channels if isinstance(settings.channels, list) else [settings.channels]
    numbers = sorted({channel_number(subject, key) for key in keys})
    if not 0 < len(numbers) <= MAX_CHANNELS:
        raise ValueError(f"channels must name 1 to {MAX_CHANNELS}, not {settings.channels!r}.")
    return numbers
