"""Plan the frames of an animation: a turntable, a time series, or a sweep through slices."""

from typing import Any

import numpy as np

from xvox.geometry.affines import WORLD_AXES
from xvox.scene.cameras import make_turntable
from xvox.scene.panels import PanelLayout

_MAX_FRAMES = 3600
_MAX_DEFAULT_SLICES = 256


def plan_animation(
    layout: PanelLayout, turntable: int | None, animate: str | None, frames: int | None
) -> list[dict[str, Any]]:
    """Return the settings to change for each frame, or an empty list for a still picture."""
    if animate not in (None, "time", *WORLD_AXES):
        raise ValueError(f"animate must be one of {['time', *WORLD_AXES]}, not {animate!r}.")
    if turntable is not None and animate is not None:
        raise ValueError("Pass turntable= or animate=, not both.")
    if frames is not None and animate is None:
        raise ValueError("frames= is for animate=. A turntable takes its frames as turntable=.")
    for name, count in (("turntable", turntable), ("frames", frames)):
        if count is not None and not (isinstance(count, int) and 1 < count <= _MAX_FRAMES):
            raise ValueError(f"{name} must be 2 to {_MAX_FRAMES} frames, not {count!r}.")
    if turntable is not None:
        return _plan_turn(layout, turntable)
    if animate is None:
        return []
    return (
        _plan_times(layout, frames) if animate == "time" else _plan_sweep(layout, animate, frames)
    )


def _plan_turn(layout: PanelLayout, frames: int) -> list[dict[str, Any]]:
    if (panel := layout.panels[-1]).is_slice:
        raise ValueError("Slices do not turn. Choose another mode for a turntable.")
    is_given = isinstance(layout.settings.camera, dict)
    points = None if is_given else layout.list_framed_points(panel.scene)
    cameras = make_turntable(panel.camera, panel.scene.projection, frames, points)
    return [{"camera": camera} for camera in cameras]


def _plan_times(layout: PanelLayout, frames: int | None) -> list[dict[str, Any]]:
    count = layout.layers.clock.time_count
    if count == 1:
        raise ValueError("animate='time' needs an image or an overlay with several volumes.")
    if frames is None and count > _MAX_FRAMES:
        raise ValueError(f"{count} volumes are over the limit of {_MAX_FRAMES}. Pass frames=.")
    times = np.rint(np.linspace(0, count - 1, frames or count)).astype(int).tolist()
    # The default camera would follow what each volume shows, so frame the whole box instead.
    camera = layout.settings.camera or layout.aim_camera(
        layout.layers.corners, layout.panels[-1].box
    )
    return [{"time": time, "camera": camera} for time in times]


def _plan_sweep(layout: PanelLayout, axis: str, frames: int | None) -> list[dict[str, Any]]:
    direction = np.eye(3)[WORLD_AXES.index(axis)]
    planes = [panel.scene.projection.forward for panel in layout.panels if panel.is_slice]
    if not any(forward @ direction for forward in planes):
        raise ValueError(
            f"animate={axis!r} moves a slice along {axis}, and this view has no such slice. Pass "
            f"mode='slices', with plane={axis!r} or without a plane."
        )
    grid = layout.volume.grid
    heights = grid.corners @ direction
    voxels = np.ptp(heights) * np.linalg.norm(
        np.linalg.solve(grid.index_to_world[:3, :3], direction)
    )
    count = frames or min(max(round(voxels), 2), _MAX_DEFAULT_SLICES)
    # With a frame for each slice of an upright grid, these are the slices' middles.
    stops = heights.min() + (np.arange(count) + 0.5) / count * np.ptp(heights)
    return [{"position": np.where(direction, stop, layout.position)} for stop in stops]
