"""Find what is visible in a scene, so that the default camera can fill the picture with it."""

import contextlib
import weakref

import numpy as np

from xvox.geometry.affines import Floats, transform_points
from xvox.geometry.grid import UNIT_CUBE_CORNERS
from xvox.multiscale.pyramid import BrickPyramid
from xvox.render.encode import NO_MIRROR
from xvox.render.scene import ENTRIES, Channel, Scene

_MAX_FAINT = 0.15  # in a MIP, a lower windowed value is taken for background
_DIMMING = 4  # a coarse level may dim what is visible by this factor
_MAX_ROWS = 64  # along k and along j

# For each pyramid, the latest range of invisible values and the points that it gave.
_LATEST = weakref.WeakKeyDictionary[BrickPyramid, tuple[tuple[float, float], Floats]]()


def outline_volumes(scene: Scene) -> Floats:
    """Return world points whose convex hull contains what the scene's volumes show."""
    if not scene.empty_looks_like_background or scene.mode == "minip":
        return scene.boxes[: len(scene.layers)].reshape(-1, 3)
    parts = []
    for number, channels in enumerate(scene.layers):
        for channel in channels:
            points = scene.boxes[number]
            # The renderer reports a failed read.
            with contextlib.suppress(OSError):
                if gap := _find_gap(channel, scene.mode if number == 0 else "dvr"):
                    points = _outline_channel(channel.pyramid, gap)
            parts.append(points)
    return np.concatenate(parts)


def _find_gap(channel: Channel, mode: str) -> tuple[float, float] | None:
    """Return the ends of the range of invisible values around the background's, if there is one."""
    if channel.recode is not None:
        return -0.5, 0.5
    windowed = np.linspace(0, 1, ENTRIES)
    if mode in ("iso", "mip"):
        shows = windowed >= (channel.threshold if mode == "iso" else _MAX_FAINT)
    else:
        shows = channel.transfer.extinction > 0
    shows &= (windowed <= channel.hidden[0]) | (windowed >= channel.hidden[1])
    background = 0 if channel.mirror == NO_MIRROR else min(max(channel.mirror / 2, 0), 1)
    if shows[round(background * (ENTRIES - 1))]:
        return None
    below = windowed[shows & (windowed < background)].max(initial=-np.inf)
    above = windowed[shows & (windowed > background)].min(initial=np.inf)
    ends = np.array([below + 1 / ENTRIES, above - 1 / ENTRIES])
    if not (channel.pyramid.is_finest_cheap or channel.pyramid.coarsest.level == 0):
        ends = background + (ends - background) / _DIMMING
    low, high = (channel.window.low + ends * channel.window.width).tolist()
    return low, high


def _outline_channel(pyramid: BrickPyramid, gap: tuple[float, float]) -> Floats:
    if (latest := _LATEST.get(pyramid)) is not None and latest[0] == gap:
        return latest[1]
    level = 0 if pyramid.is_finest_cheap else -1
    grid = pyramid.grids[level]
    values, _ = pyramid.readers[level].read(tuple(slice(0, size) for size in grid.shape))
    steps = [-(-size // _MAX_ROWS) for size in grid.shape[:2]]
    boxes = []
    for k in range(0, grid.shape[0], steps[0]):
        slab = values[k : k + steps[0]]
        shows = np.fmax.reduce(slab).astype(float) >= gap[1]
        if gap[0] > -np.inf:
            shows |= np.fmin.reduce(slab).astype(float) <= gap[0]
        rows = np.logical_or.reduceat(shows, np.arange(0, grid.shape[1], steps[1]))
        for row in np.flatnonzero(rows.any(axis=1)).tolist():
            first, stop = rows[row].argmax(), grid.shape[2] - rows[row, ::-1].argmax()
            boxes.append([(k, row * steps[1], first), (k + steps[0], (row + 1) * steps[1], stop)])
    # Interpolation reaches half a voxel further.
    ends = (np.array(boxes).reshape(-1, 2, 3) + np.array([[-0.5], [0.5]])).clip(0, grid.shape)
    corners = ends[:, :1] + UNIT_CUBE_CORNERS * (ends[:, 1:] - ends[:, :1])
    points = transform_points(grid.edge_to_world, corners.reshape(-1, 3))
    _LATEST[pyramid] = gap, points
    return points
