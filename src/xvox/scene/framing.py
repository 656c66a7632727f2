"""Find what is visible in a scene, so that the default camera can fill the picture with it.

The coarsest level decides, so a store and its loaded copy are framed alike. That level may hide
sparse signal, so level 0 is searched as well if it is at hand. If a side does not halve evenly, the
coarsest level depends on the storage order, so level 0 then decides alone.
"""

import contextlib
import math
import weakref

import numpy as np

from xvox.geometry.affines import Floats, transform_points
from xvox.geometry.grid import UNIT_CUBE_CORNERS
from xvox.multiscale.pyramid import BrickPyramid
from xvox.ops.intensity import SAMPLE_VOXELS
from xvox.render.encode import NO_MIRROR
from xvox.render.scene import ENTRIES, Channel, Scene

_MAX_FAINT = 0.15  # in a MIP, a lower windowed value is taken for background
_DIMMING = 4  # a coarse level may dim what is visible by this factor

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
    shape, coarsest = pyramid.grids[0].shape, pyramid.coarsest.level
    is_even = np.allclose(pyramid.scales[-1] * shape, pyramid.grids[-1].shape)
    is_small = math.prod(shape) <= SAMPLE_VOXELS
    has_finest = pyramid.is_finest_cheap or not coarsest or (is_small and not is_even)
    parts = [_outline_level(pyramid, 0, gaps[0])] if has_finest else []
    if coarsest and (is_even or not has_finest):
        parts.append(_outline_level(pyramid, coarsest, gaps[1]))
    _LATEST[pyramid] = gaps, (points := np.concatenate(parts))
    return points


def _outline_level(pyramid: BrickPyramid, level: int, gap: _Gap) -> Floats:
    """Return the corners of the outermost visible voxels."""
    grid = pyramid.grids[level]
    values, _ = pyramid.readers[level].read(tuple(slice(0, size) for size in grid.shape))
    # For each row along i: how far its visible voxels stay from its start, and from its end.
    insets = np.full((2, *grid.shape[:2]), np.inf)
    for number, plane in enumerate(values):
        shows = plane >= np.float64(gap[1])
        if gap[0] > -np.inf:
            shows |= plane <= np.float64(gap[0])
        rows = shows.any(axis=1)
        insets[:, number, rows] = shows[rows].argmax(axis=1), shows[rows, ::-1].argmax(axis=1)
    # An end that does not stick out between its neighbours is no corner of the convex hull.
    padded = np.pad(insets, [(0, 0), (1, 1), (1, 1)], constant_values=np.inf)
    sticks_out = 2 * insets < padded[:, :-2, 1:-1] + padded[:, 2:, 1:-1]
    sticks_out &= 2 * insets < padded[:, 1:-1, :-2] + padded[:, 1:-1, 2:]
    end, k, j = np.nonzero(sticks_out)
    i = np.where(end, grid.shape[2] - 1 - insets[sticks_out], insets[sticks_out])
    # Interpolation reaches half a voxel further, and a coarse level may lose a thin rim.
    margin = 1 if level else 0.5
    voxels = np.stack([k, j, i], axis=-1)[:, np.newaxis]
    corners = (voxels - margin + UNIT_CUBE_CORNERS * (1 + 2 * margin)).clip(0, grid.shape)
    return transform_points(grid.edge_to_world, corners.reshape(-1, 3))
