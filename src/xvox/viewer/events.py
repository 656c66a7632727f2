"""Apply the events of a browser's controls and gestures to a view.

static/state.js applies the same events to the browser's own copy, so that it need not wait.
"""

import warnings
from dataclasses import astuple
from typing import Any

from xvox.errors import XvoxWarning
from xvox.scene.appearance import CHANNEL_SETTINGS, Appearance, select_channels, split_by_channel
from xvox.scene.volume import DEFAULT_OPACITY
from xvox.viewer.model import ViewModel

_PLAIN_SETTINGS = (
    *("mode", "perspective", "shading", "slices", "position", "zoom", "size", "time", "clip"),
    *("show_image", "label_opacity", "label_outlines", "label_colors"),
)


def apply_event(model: ViewModel, event: dict[str, Any]) -> None:
    match event:
        case {"kind": "set", "name": name, "value": value}:
            _set(model, name, value)
        case {"kind": "look", "channel": n, "name": key, "value": value} if key in CHANNEL_SETTINGS:
            _set_for_channel(model, n, key, value)
        case {"kind": "style", "layer": layer, "value": changes}:
            styles = model.settings.overlay_styles or {}
            model.update(overlay_styles=styles | {layer: styles.get(layer, {}) | changes})
        case _:
            raise ValueError(f"The browser sent an event that is not known: {event!r}.")


def _set(model: ViewModel, name: str, value: Any) -> None:
    if name in _PLAIN_SETTINGS:
        model.update(**{name: value})
    elif name == "camera":
        # The picture already has a note if the orientation is unknown.
        with warnings.catch_warnings(action="ignore", category=XvoxWarning):
            model.update(camera=value)
    elif name == "preset":
        # The user's own settings would hide a preset. Choosing none leaves them alone.
        cleared: dict[str, Any] = dict.fromkeys(CHANNEL_SETTINGS if value else ())
        model.update(preset=value, **cleared)
    elif name == "channels":
        model.update(channels=[model.volume.channels[number] for number in value])
    elif name == "show_labels":
        # Labels travel as text, since JavaScript's numbers end at 2**53.
        model.update(show_labels=value and list(map(int, value)))
    else:
        raise ValueError(f"The browser cannot set {name!r}.")


def _set_for_channel(model: ViewModel, number: int, name: str, value: Any) -> None:
    volume = model.volume
    is_flat = model.layout.panels[-1].scene.is_projection
    if name == "window" and (model.settings.vmin, model.settings.vmax) != (None, None):
        # A new window clears these, so turn them into windows for the other channels first.
        numbers = select_channels(volume, model.settings)
        windows = {
            n: Appearance.resolve(volume, model.settings, n, is_flat).window for n in numbers
        }
        model.update(window={volume.channels[n] or n: astuple(windows[n]) for n in numbers})
    if name == "window" and split_by_channel(volume, model.settings, name).get(number) is None:
        # Sparse signal gets its own colours and opacity only with the default window. Pin them,
        # so that they do not jump when the window is dragged.
        resolved = Appearance.resolve(volume, model.settings, number, is_flat)
        if resolved.opacity == volume.choose_opacity(number) != DEFAULT_OPACITY:
            _set_for_channel(model, number, "cmap", resolved.cmap)
            _set_for_channel(model, number, "opacity", resolved.opacity)
    if len(volume.channels) > 1 and (name == "cmap" or not volume.color_parts):
        values = split_by_channel(volume, model.settings, name) | {number: value}
        value = {volume.channels[n]: item for n, item in values.items() if item is not None}
    model.update(**{name: value})
