"""What a pointer does to a view, in a notebook or a window. Places are in the view's pixels.
What the widget's controls show, and what their events do. All of it is plain data.
"""

import math
import warnings
from typing import Any

import numpy as np

from xvox.errors import XvoxWarning
from xvox.geometry.affines import WORLD_AXES, Floats
from xvox.geometry.camera import Camera
from xvox.render.scene import ENTRIES, MAX_CHANNELS
from xvox.scene.appearance import Appearance, by_channel, key_color, shown_channels
from xvox.scene.cameras import camera_names, clip_parts, with_perspective
from xvox.scene.panels import Panel, PanelLayout
from xvox.scene.settings import MODES, PRESETS
from xvox.scene.volume import DEFAULT_OPACITY
from xvox.viewer.view import View

_RADIANS_PER_PANEL = 1.1 * math.pi

COLOR_MAPS = ("gray", "gray_r", "bone", "hot", "magma", "inferno", "viridis", "turbo", "coolwarm")

_MAX_LISTED_CHANNELS = 64
_LOOKS = ("window", "cmap", "opacity", "threshold")
_SETTABLE = ("preset", "perspective", "camera", "mode", "shading", "slices", "time", "size")


def handle_drag(view: View, start: Any, at: Any, by: Any, panning: bool) -> None:
    """The panel under ``start`` keeps the whole drag."""
    if (panel := view._layout.panel_at(*start)) is None:
        return
    if not panel.is_slice:
        view.update(camera=_panned(panel, by) if panning else _orbited(panel, by))
    elif view._settings.zoom > 1:
        view.update(position=_inside(view, view._layout.position - _shift(panel, by)))
    else:
        handle_click(view, at, panel)


def handle_click(view: View, at: Any, panel: Panel | None = None) -> None:
    """On a slice, it moves the point where the slices meet."""
    panel = panel or view._layout.panel_at(*at)
    if panel is not None and panel.is_slice:
        view.update(position=_inside(view, _under(panel, at)))


def handle_focus(view: View, at: Any) -> None:
    """Take the slices, or else the middle of the picture, to what is seen at a pixel."""
    layout = view._layout
    if (panel := layout.panel_at(*at)) is None or panel.is_slice:
        return
    with view._stage.using(layout) as renderer:
        found = view._pick(renderer, panel, at[0], at[1], exact=False)
    if found is not None and len(layout.panels) > 1:
        view.update(position=found.position)
    elif found is not None:
        shift = np.subtract(found.position, panel.camera.target)
        view.update(position=found.position, camera=_moved(panel.camera, shift))


def handle_wheel(view: View, at: Any, notches: float, zooming: bool) -> None:
    """On a slice it leafs through them, unless ``zooming``."""
    layout, factor = view._layout, 1.15 ** min(max(notches, -20), 20)
    if (panel := layout.panel_at(*at)) is None:
        return
    if not panel.is_slice:
        view.update(camera=_zoomed(panel, at, factor, float(view._subject.grid.spacing.min())))
    elif zooming:
        view.update(zoom=min(max(layout.settings.zoom / factor, 1), max(view._subject.grid.shape)))
    else:
        _leaf(view, layout, panel, notches)


def _leaf(view: View, layout: PanelLayout, panel: Panel, notches: float) -> None:
    forward, grid = panel.scene.projection.forward, view._subject.grid
    voxel = 1 / np.linalg.norm(np.linalg.solve(grid.index_to_world[:3, :3], forward))
    # At least a pixel's worth, or a huge volume would never be got through.
    step = voxel * max(round(panel.scene.projection.pixel / voxel), 1)
    count = math.copysign(max(round(abs(notches)), 1), notches)
    view.update(position=_inside(view, layout.position + forward * step * count))


def _inside(view: View, point: Floats) -> Floats:
    grid = view._subject.grid
    margin = grid.spacing.min() / 2
    inside: Floats = point.clip(
        grid.corners.min(axis=0) + margin, grid.corners.max(axis=0) - margin
    )
    return inside


def _shift(panel: Panel, by: Any) -> Floats:
    """The way in the world of a way on the screen, at the depth of the camera's target."""
    view = panel.scene.projection
    way: Floats = (by[0] * view.right - by[1] * view.up) * panel.pixel
    return way


def _from_middle(panel: Panel, at: Any) -> Floats:
    return _shift(panel, np.subtract(at, panel.box[:2]) - (np.array(panel.box[2:]) - 1) / 2)


def _under(panel: Panel, at: Any) -> Floats:
    return panel.scene.projection.eye + _from_middle(panel, at)


def _moved(camera: Camera, way: Floats) -> Camera:
    return Camera(way + camera.position, way + camera.target, camera.up, camera.height, camera.fov)


def _panned(panel: Panel, by: Any) -> Camera:
    return _moved(panel.camera, -_shift(panel, by))


def _orbited(panel: Panel, by: Any) -> Camera:
    """The near side follows the pointer. No cross product is taken, so any handedness will do."""
    camera, view = panel.camera, panel.scene.projection
    yaw, pitch = np.multiply(by, _RADIANS_PER_PANEL / min(panel.box[2:]))
    back = -view.forward * math.cos(yaw) - view.right * math.sin(yaw)
    up = view.up * math.cos(pitch) - back * math.sin(pitch)
    back = back * math.cos(pitch) + view.up * math.sin(pitch)
    distance = math.dist(camera.position, camera.target)
    return Camera(back * distance + camera.target, camera.target, up, camera.height, camera.fov)


def _zoomed(panel: Panel, at: Any, factor: float, voxel: float) -> Camera:
    """What is under the pointer stays there."""
    camera = panel.camera
    extent = camera.height or math.dist(camera.position, camera.target)
    factor = min(max(factor, voxel / extent), 1e9 * voxel / extent)
    camera = _moved(camera, _from_middle(panel, at) * (1 - factor))
    if camera.height is not None:
        return Camera(camera.position, camera.target, camera.up, camera.height * factor)
    eye = np.subtract(camera.position, camera.target) * factor + camera.target
    return Camera(eye, camera.target, camera.up, fov=camera.fov)


def controls_of(view: View) -> dict[str, Any]:
    subject, layout = view._subject, view._layout
    settings, main, time = layout.settings, layout.panels[-1], layout.time
    shown, corners = shown_channels(subject, settings), subject.grid.corners
    boxes = [part for part in clip_parts(settings.clip) if isinstance(part, dict)]
    listed = sorted({*range(min(len(subject.channels), _MAX_LISTED_CHANNELS)), *shown})
    return {
        "title": subject.name,
        "size": settings.picture_size,
        "choices": {
            "mode": MODES,
            "preset": list(PRESETS),
            "cmap": COLOR_MAPS,
            "camera": camera_names(subject.frame.terms),
        },
        "mode": settings.mode,
        "preset": settings.preset,
        "camera": settings.camera if isinstance(settings.camera, str) else None,
        "perspective": settings.perspective if main.is_slice else main.camera.height is None,
        "shading": settings.shading,
        "slices": settings.slices,
        "channels": [_channel(view, number, number in shown) for number in listed],
        "time": {"count": subject.times, "index": time, "text": subject.time_text(time)},
        "bounds": {
            axis: [corners[:, n].min(), corners[:, n].max()] for n, axis in enumerate(WORLD_AXES)
        },
        "box": boxes[0] if boxes else {},
        "cuts": len(clip_parts(settings.clip)) - len(boxes),
    }


def _channel(view: View, number: int, shown: bool) -> dict[str, Any]:
    subject, layout = view._subject, view._layout
    color = key_color(subject, layout.settings, number)
    about = {"number": number, "name": subject.channels[number], "color": color}
    if not shown:
        return about | {"shown": False}
    look = Appearance.of(subject, layout.settings, number, layout.panels[-1].scene.is_projection)
    return about | {
        "shown": True,
        "window": [look.window.low, look.window.high],
        "cmap": look.cmap if isinstance(look.cmap, str) else None,
        "colors": look.transfer.colors[:: ENTRIES // 15, :3].tolist(),
        "opacity": look.opacity,
        "threshold": look.threshold,
        "histogram": subject.histogram(number),
    }


def apply_event(view: View, event: dict[str, Any]) -> None:
    match event:
        case {"kind": "drag", "start": start, "at": at, "by": by, "pan": panning}:
            handle_drag(view, start, at, by, panning)
        case {"kind": "click", "at": at}:
            handle_click(view, at)
        case {"kind": "focus", "at": at}:
            handle_focus(view, at)
        case {"kind": "wheel", "at": at, "notches": notches, "zoom": zooming}:
            handle_wheel(view, at, notches, zooming)
        case {"kind": "set", "name": name, "value": value} if name in _SETTABLE:
            _set(view, name, value)
        case {"kind": "look", "channel": number, "name": name, "value": value} if name in _LOOKS:
            _set_look(view, number, name, value)
        case {"kind": "toggle", "channel": number}:
            _toggle(view, number)
        case {"kind": "box", "value": box}:
            planes = [one for one in clip_parts(view._settings.clip) if not isinstance(one, dict)]
            view.update(clip=[box, *planes])
        case {"kind": "cut"}:
            panel = view._layout.panels[-1]
            plane = [panel.camera.target, panel.scene.projection.forward]
            view.update(clip=[*clip_parts(view._settings.clip), plane])
        case {"kind": "unclip"}:
            view.update(clip=None)
        case _:
            raise ValueError(f"The widget sent an event that is not known: {event!r}.")


def _set(view: View, name: str, value: Any) -> None:
    if name == "preset":
        view.update(preset=value, **dict.fromkeys(_LOOKS))
    elif name == "perspective":
        _set_perspective(view, bool(value))
    elif name == "camera":
        # The picture already says if the sides are only a convention.
        with warnings.catch_warnings(action="ignore", category=XvoxWarning):
            view.update(camera=value)
    else:
        view.update(**{name: value})


def _set_perspective(view: View, wanted: bool) -> None:
    camera, panel = view._settings.camera, view._layout.panels[-1]
    if isinstance(camera, dict) and not panel.is_slice:
        camera = with_perspective(panel.camera, wanted, view._subject.grid)
    view.update(perspective=wanted, camera=camera)


def _set_look(view: View, number: int, name: str, value: Any) -> None:
    subject, is_flat = view._subject, view._layout.panels[-1].scene.is_projection
    if name == "window" and by_channel(subject, view._settings, name).get(number) is None:
        # The look for sparse signal comes with the default window, and must not jump with a drag.
        look = Appearance.of(subject, view._settings, number, is_flat)
        if look.opacity == subject.default_opacity(number) != DEFAULT_OPACITY:
            _set_look(view, number, "cmap", look.cmap)
            _set_look(view, number, "opacity", look.opacity)
    if len(subject.channels) > 1 and not (subject.color_parts and name != "cmap"):
        values = by_channel(subject, view._settings, name) | {number: value}
        value = {subject.channels[n]: one for n, one in values.items() if one is not None}
    view.update(**{name: value})


def _toggle(view: View, number: int) -> None:
    numbers = set(shown_channels(view._subject, view._settings)) ^ {number}
    if 0 < len(numbers) <= MAX_CHANNELS:
        view.update(channels=[view._subject.channels[n] for n in sorted(numbers)])


def hover_text(view: View, at: Any) -> str:
    layout = view._layout
    if (panel := layout.panel_at(*at)) is None:
        return ""
    with view._stage.using(layout) as renderer:
        found = view._pick(renderer, panel, at[0], at[1], exact=False)
    if found is None:
        return ""
    digits = max(1 - math.floor(math.log10(view._subject.grid.spacing.min())), 0)
    place = "  ".join(
        f"{axis} {one:.{digits}f}" for axis, one in zip(WORLD_AXES, found.position, strict=True)
    )
    values = found.value if isinstance(found.value, dict) else {"value": found.value}
    parts = [f"{place} {view._subject.frame.units or ''}".strip()]
    if not (view._subject.is_labels and layout.labels is None and len(values) == 1):
        parts += [f"{name} {value:.6g}" for name, value in values.items() if value is not None]
    if found.label:
        palette = view._subject.palette(0) if layout.labels is None else layout.labels.palette
        parts.append(f"label {found.label} {palette.names.get(found.label, '')}".rstrip())
    return "  ·  ".join(parts)


def status_of(view: View) -> dict[str, Any]:
    from dask.utils import format_bytes

    stats, parts = view.stats, []
    if levels := stats["levels_drawn"]:
        span = f"level {levels[0]}" if len(levels) == 1 else f"levels {levels[0]} to {levels[-1]}"
        parts.append(span + (" (memory is full)" if stats["limited_by_memory"] else ""))
    if stats["requests"]:
        parts.append(f"{format_bytes(stats['total_bytes'])} in {stats['requests']} requests")
    if stats["loading_bricks"]:
        speed = f" at {format_bytes(int(stats['throughput']))}/s" if stats["requests"] else ""
        parts.insert(0, f"loading {stats['loading_bricks']} bricks{speed}")
    return {"text": "  ·  ".join(parts), "error": next(iter(stats["errors"]), "")}
