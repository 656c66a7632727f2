"""Apply pointer gestures and control events to a view, and describe its state for the controls.

The widget and the desktop window share this module. Events and descriptions are JSON values.
Pointer positions (``at``, ``start``) and movements (``by``) are (column, row) in the view's pixels.
"""

import math
import warnings
from dataclasses import astuple
from typing import Any

import numpy as np
from dask.utils import format_bytes

from xvox.errors import XvoxWarning
from xvox.geometry.affines import WORLD_AXES, Floats
from xvox.geometry.camera import Camera
from xvox.render.scene import ENTRIES, MAX_CHANNELS
from xvox.scene import appearance
from xvox.scene.annotations import format_unit
from xvox.scene.appearance import CHANNEL_SETTINGS, Appearance, select_channels, split_by_channel
from xvox.scene.cameras import list_cameras, with_perspective
from xvox.scene.panels import Panel
from xvox.scene.settings import MODES, PRESETS, Vector, split_clip
from xvox.scene.volume import DEFAULT_OPACITY
from xvox.viewer.model import ViewModel

_RADIANS_PER_PANEL = 1.1 * math.pi
_COLOR_MAPS = ("gray", "gray_r", "bone", "hot", "magma", "inferno", "viridis", "turbo", "coolwarm")
_MAX_LISTED_CHANNELS = 64
_SETTABLE = ("preset", "perspective", "camera", "mode", "shading", "slices", "time", "size")


def handle_drag(model: ViewModel, start: Vector, at: Vector, by: Vector, panning: bool) -> None:
    """The whole drag acts on the panel in which it started."""
    if (panel := model.layout.find_panel(*start)) is None:
        return
    if not panel.is_slice:
        camera = _translate(panel.camera, -_to_world(panel, by)) if panning else _orbit(panel, by)
        model.update(camera=camera)
    elif model.settings.zoom > 1:
        _move_slices(model, model.layout.position - _to_world(panel, by))
    else:
        handle_click(model, at, panel)


def handle_click(model: ViewModel, at: Vector, panel: Panel | None = None) -> None:
    """A click on a slice moves the point where the slices meet."""
    panel = panel or model.layout.find_panel(*at)
    if panel is not None and panel.is_slice:
        _move_slices(model, panel.scene.projection.eye + _offset_from_middle(panel, at))


def handle_focus(model: ViewModel, at: Vector) -> None:
    """Move the slices to the voxel under the pointer. Without slices, centre the camera on it."""
    layout = model.layout
    if (panel := layout.find_panel(*at)) is None or panel.is_slice:
        return
    found = model.pick(panel, at[0], at[1], exact=False)
    if found is not None and len(layout.panels) > 1:
        model.update(position=found.position)
    elif found is not None:
        shift = np.subtract(found.position, panel.camera.target)
        model.update(position=found.position, camera=_translate(panel.camera, shift))


def handle_wheel(model: ViewModel, at: Vector, notches: float, zooming: bool) -> None:
    """The wheel zooms the 3-D panel. On a slice it steps through slices, unless ``zooming``."""
    factor = 1.15 ** min(max(notches, -20), 20)
    if (panel := model.layout.find_panel(*at)) is None:
        return
    if not panel.is_slice:
        model.update(camera=_zoom(panel, at, factor, float(model.volume.grid.spacing.min())))
    elif zooming:
        model.update(zoom=min(max(model.settings.zoom / factor, 1), max(model.volume.grid.shape)))
    else:
        _step_slices(model, panel, notches)


def _step_slices(model: ViewModel, panel: Panel, notches: float) -> None:
    forward = panel.scene.projection.forward
    voxel = 1 / np.linalg.norm(np.linalg.solve(model.volume.grid.index_to_world[:3, :3], forward))
    # Step by at least a pixel, or it would take too long to scroll through a huge volume.
    step = voxel * max(round(panel.scene.projection.pixel / voxel), 1)
    count = math.copysign(max(round(abs(notches)), 1), notches)
    _move_slices(model, model.layout.position + forward * step * count)


def _move_slices(model: ViewModel, point: Floats) -> None:
    """Make the slices meet at ``point``, clamped to the scene's bounding box."""
    corners = model.layers.corners
    margin = model.volume.grid.spacing.min() / 2
    model.update(position=point.clip(corners.min(axis=0) + margin, corners.max(axis=0) - margin))


def _to_world(panel: Panel, by: Vector) -> Floats:
    """Convert a movement on the screen to the world, at the depth of the camera's target."""
    projection = panel.scene.projection
    return np.asarray((by[0] * projection.right - by[1] * projection.up) * panel.pixel)


def _offset_from_middle(panel: Panel, at: Vector) -> Floats:
    return _to_world(panel, np.subtract(at, panel.box[:2]) - (np.array(panel.box[2:]) - 1) / 2)


def _translate(camera: Camera, by: Floats) -> Camera:
    return Camera(by + camera.position, by + camera.target, camera.up, camera.height, camera.fov)


def _orbit(panel: Panel, by: Vector) -> Camera:
    """The near side follows the pointer. No cross product is taken, so any handedness will do."""
    camera, projection = panel.camera, panel.scene.projection
    yaw, pitch = np.multiply(by, _RADIANS_PER_PANEL / min(panel.box[2:]))
    back = -projection.forward * math.cos(yaw) - projection.right * math.sin(yaw)
    up = projection.up * math.cos(pitch) - back * math.sin(pitch)
    back = back * math.cos(pitch) + projection.up * math.sin(pitch)
    distance = math.dist(camera.position, camera.target)
    return Camera(back * distance + camera.target, camera.target, up, camera.height, camera.fov)


def _zoom(panel: Panel, at: Vector, factor: float, voxel: float) -> Camera:
    """Zoom about the pointer, so that the point under it stays in place."""
    camera = panel.camera
    extent = camera.height or math.dist(camera.position, camera.target)
    factor = min(max(factor, voxel / extent), 1e9 * voxel / extent)
    camera = _translate(camera, _offset_from_middle(panel, at) * (1 - factor))
    if camera.height is not None:
        return Camera(camera.position, camera.target, camera.up, camera.height * factor)
    eye = np.subtract(camera.position, camera.target) * factor + camera.target
    return Camera(eye, camera.target, camera.up, fov=camera.fov)


def describe_controls(model: ViewModel) -> dict[str, Any]:
    """Return the values that the widget's controls show."""
    layout = model.layout
    volume, settings, time = layout.volume, layout.settings, layout.time
    main = layout.panels[-1]
    shown = select_channels(volume, settings)
    lows, highs = layout.layers.corners.min(axis=0), layout.layers.corners.max(axis=0)
    clock = layout.layers.clock
    boxes = [part for part in split_clip(settings.clip) if isinstance(part, dict)]
    listed = sorted({*range(min(len(volume.channels), _MAX_LISTED_CHANNELS)), *shown})
    return {
        "title": volume.name,
        "size": settings.picture_size,
        "choices": {
            "mode": MODES,
            "preset": list(PRESETS),
            "cmap": _COLOR_MAPS,
            "camera": list_cameras(volume.frame.terms),
        },
        "mode": settings.mode,
        "preset": settings.preset,
        "camera": settings.camera if isinstance(settings.camera, str) else None,
        "perspective": settings.perspective if main.is_slice else main.camera.height is None,
        "shading": settings.shading,
        "slices": settings.slices,
        "channels": [_describe_channel(model, number, number in shown) for number in listed],
        "time": {"count": clock.time_count, "index": time, "text": clock.format_time(time)},
        "bounds": {axis: [lows[n], highs[n]] for n, axis in enumerate(WORLD_AXES)},
        "box": boxes[0] if boxes else {},
        "cuts": len(split_clip(settings.clip)) - len(boxes),
    }


def _describe_channel(model: ViewModel, number: int, shown: bool) -> dict[str, Any]:
    volume, layout = model.volume, model.layout
    color = appearance.choose_legend_color(volume, layout.settings, number)
    about = {"number": number, "name": volume.channels[number], "color": color}
    if not shown:
        return about | {"shown": False}
    is_flat = layout.panels[-1].scene.is_projection
    resolved = Appearance.resolve(volume, layout.settings, number, is_flat)
    return about | {
        "shown": True,
        "window": [resolved.window.low, resolved.window.high],
        "cmap": resolved.cmap if isinstance(resolved.cmap, str) else None,
        "colors": resolved.transfer.colors[:: ENTRIES // 15, :3].tolist(),
        "opacity": resolved.opacity,
        "threshold": resolved.threshold,
        "histogram": volume.get_stats(number).histogram,
    }


def apply_event(model: ViewModel, event: dict[str, Any]) -> None:
    if event.get("kind") in ("look", "toggle") or event.get("name") == "time":
        _pin_camera(model)
    match event:
        case {"kind": "drag", "start": start, "at": at, "by": by, "pan": panning}:
            handle_drag(model, start, at, by, panning)
        case {"kind": "click", "at": at}:
            handle_click(model, at)
        case {"kind": "focus", "at": at}:
            handle_focus(model, at)
        case {"kind": "wheel", "at": at, "notches": notches, "zoom": zooming}:
            handle_wheel(model, at, notches, zooming)
        case {"kind": "set", "name": name, "value": value} if name in _SETTABLE:
            _set(model, name, value)
        case {"kind": "look", "channel": n, "name": key, "value": value} if key in CHANNEL_SETTINGS:
            _set_for_channel(model, n, key, value)
        case {"kind": "toggle", "channel": number}:
            _toggle_channel(model, number)
        case {"kind": "box", "value": box}:
            parts = split_clip(model.settings.clip)
            model.update(clip=[box, *(part for part in parts if not isinstance(part, dict))])
        case {"kind": "cut"}:
            panel = model.layout.panels[-1]
            plane = [panel.camera.target, panel.scene.projection.forward]
            model.update(clip=[*split_clip(model.settings.clip), plane])
        case {"kind": "unclip"}:
            model.update(clip=None)
        case _:
            raise ValueError(f"The widget sent an event that is not known: {event!r}.")


def _pin_camera(model: ViewModel) -> None:
    """The default camera follows what is visible, so it would jump about under a slider."""
    if model.settings.camera is None and not (panel := model.layout.panels[-1]).is_slice:
        model.update(camera=panel.camera)


def _set(model: ViewModel, name: str, value: Any) -> None:
    if name == "preset":
        model.update(preset=value, **dict.fromkeys(CHANNEL_SETTINGS))
    elif name == "perspective":
        set_perspective(model, bool(value))
    elif name == "camera":
        # The picture already has a note if the orientation is unknown.
        with warnings.catch_warnings(action="ignore", category=XvoxWarning):
            model.update(camera=value)
    else:
        model.update(**{name: value})


def set_perspective(model: ViewModel, wanted: bool) -> None:
    camera = model.settings.camera
    panel = model.layout.panels[-1]
    if isinstance(camera, dict) and not panel.is_slice:
        camera = with_perspective(panel.camera, wanted, model.layers.corners)
    model.update(perspective=wanted, camera=camera)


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


def _toggle_channel(model: ViewModel, number: int) -> None:
    numbers = set(select_channels(model.volume, model.settings)) ^ {number}
    if 0 < len(numbers) <= MAX_CHANNELS:
        model.update(channels=[model.volume.channels[n] for n in sorted(numbers)])


def describe_hover(model: ViewModel, at: Vector) -> str:
    """Describe the position, values and label of the voxel under the pointer."""
    layout = model.layout
    if (panel := layout.find_panel(*at)) is None:
        return ""
    found = model.pick(panel, at[0], at[1], exact=False)
    if found is None:
        return ""
    digits = max(1 - math.floor(math.log10(model.volume.grid.spacing.min())), 0)
    place = "  ".join(f"{axis} {found.position[n]:.{digits}f}" for n, axis in enumerate(WORLD_AXES))
    values = found.value if isinstance(found.value, dict) else {"value": found.value}
    parts = [f"{place} {format_unit(model.volume.frame.units)}".strip()]
    if found.point is not None:
        parts.insert(0, found.point_name or f"{found.layer}: point {found.point}")
    elif found.layer is not None and found.layer not in found.overlays:
        parts.insert(0, found.layer)
    if not (model.volume.is_labels and layout.layers.labels is None and len(values) == 1):
        parts += [f"{name} {value:.6g}" for name, value in values.items() if value is not None]
    for overlay in layout.layers.overlays:
        if (value := found.overlays[overlay.name]) is not None:
            is_label = overlay.shows_labels and math.isfinite(value)
            name = overlay.volume.get_palette(0).names.get(int(value), "") if is_label else ""
            parts.append(f"{overlay.name} {value:.6g} {name}".rstrip())
    if found.label:
        parts.append(f"label {found.label} {found.label_name or ''}".rstrip())
    return "  ·  ".join(parts)


def describe_status(model: ViewModel) -> dict[str, Any]:
    stats = model.stats
    parts = []
    if levels := stats["levels_drawn"]:
        span = f"level {levels[0]}" if len(levels) == 1 else f"levels {levels[0]} to {levels[-1]}"
        parts.append(span + (" (memory is full)" if stats["limited_by_memory"] else ""))
    if stats["requests"]:
        parts.append(f"{format_bytes(stats['total_bytes'])} in {stats['requests']} requests")
    if stats["loading_bricks"]:
        speed = f" at {format_bytes(int(stats['throughput']))}/s" if stats["requests"] else ""
        parts.insert(0, f"loading {stats['loading_bricks']} bricks{speed}")
    return {"text": "  ·  ".join(parts), "error": next(iter(stats["errors"]), "")}
