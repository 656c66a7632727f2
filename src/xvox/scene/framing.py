"""Find what is visible in a scene, so that the default camera can fill the picture with it.

The coarsest level decides, so a store and its loaded copy are framed alike. That level may hide
sparse signal, so level 0 is searched as well if it is in memory.
"""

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

_Gap = tuple[float, float]  # The values between these two are invisible.

# For each pyramid, the latest gaps and the points that they gave.
_LATEST = weakref.WeakKeyDictionary[BrickPyramid, tuple[list[_Gap], Floats]]()


def outline_volumes(scene: Scene) -> Floats:
    """Return world points whose convex hull contains what the scene's volumes show."""
    is_picture = min(scene.channels[0].pyramid.grids[0].shape) == 1
    if is_picture or scene.mode == "minip" or not scene.empty_looks_like_background:
        return scene.boxes[: len(scene.layers)].reshape(-1, 3)
    parts = []
    for number, channels in enumerate(scene.layers):
        for channel in channels:
            points = scene.boxes[number]
            # The renderer reports a failed read.
            with contextlib.suppress(OSError):
                if gaps := _find_gaps(channel, scene.mode if number == 0 else "dvr"):
                    points = _outline_channel(channel.pyramid, gaps)
            parts.append(points)
    return np.concatenate(parts)


def _find_gaps(channel: Channel, mode: str) -> list[_Gap]:
    """Return the gap around the background in level 0 and in a coarse level, if there is one."""
    if channel.recode is not None:
        return [(-0.5, 0.5)] * 2
    windowed = np.linspace(0, 1, ENTRIES)
    if mode in ("iso", "mip"):
        shows = windowed >= (channel.threshold if mode == "iso" else _MAX_FAINT)
    else:
        shows = channel.transfer.extinction > 0
    shows &= (windowed <= channel.hidden[0]) | (windowed >= channel.hidden[1])
    background = 0 if channel.mirror == NO_MIRROR else min(max(channel.mirror / 2, 0), 1)
    if shows[round(background * (ENTRIES - 1))]:
        return []
    below = windowed[shows & (windowed < background)].max(initial=-np.inf)
    above = windowed[shows & (windowed > background)].min(initial=np.inf)
    ends = np.array([below + 1 / ENTRIES, above - 1 / ENTRIES])
    both = np.stack([ends, background + (ends - background) / _DIMMING])
    return list(map(tuple, (channel.window.low + both * channel.window.width).tolist()))


def _outline_channel(pyramid: BrickPyramid, gaps: list[_Gap]) -> Floats:
    if (latest := _LATEST.get(pyramid)) is not None and latest[0] == gaps:
        return latest[1]
    parts = []
    if coarsest := pyramid.coarsest.level:
        parts.append(_outline_level(pyramid, coarsest, gaps[1]))
    if pyramid.is_finest_cheap or not coarsest:
        parts.append(_outline_level(pyramid, 0, gaps[0]))
    _LATEST[pyramid] = gaps, (points := np.concatenate(parts))
    return points


def _outline_level(pyramid: BrickPyramid, level: int, gap: _Gap) -> Floats:
    """Return the corners of boxes that run along i, from the first visible voxel to the last."""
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
    # Interpolation reaches half a voxel further, and a coarse level may lose a thin rim.
    margin = 1 if level else 0.5
    ends = (np.array(boxes).reshape(-1, 2, 3) + np.array([[-margin], [margin]])).clip(0, grid.shape)
    corners = ends[:, :1] + UNIT_CUBE_CORNERS * (ends[:, 1:] - ends[:, :1])
    return transform_points(grid.edge_to_world, corners.reshape(-1, 3))
