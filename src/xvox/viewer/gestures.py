"""What a pointer does to a view, in a notebook or a window. Places are in the view's pixels."""

import math
from typing import Any

import numpy as np

from xvox.geometry.affines import Floats
from xvox.geometry.camera import Camera
from xvox.viewer.panels import Panel, PanelLayout
from xvox.viewer.view import View

_RADIANS_PER_PANEL = 1.1 * math.pi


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
