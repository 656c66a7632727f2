"""Slow, obvious raymarchers over dense arrays. They share no code with xvox.

Points are (x, y, z) here, so that cross products are the schoolbook ones.
"""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import map_coordinates


def _unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def _basis(camera):
    eye, target, up = (np.array(v[::-1]) for v in (camera.position, camera.target, camera.up))
    forward = _unit(target - eye)
    right = _unit(np.cross(forward, up))
    return eye, right, np.cross(right, forward), forward


def _half_height(camera, depth):
    if camera.height is not None:
        return camera.height / 2
    return depth * np.tan(np.radians(camera.fov or 30) / 2)


def project(point_zyx, camera, size):
    """The (column, row) of a point of a right-handed world; pixel centres are whole numbers."""
    eye, right, up, forward = _basis(camera)
    offset = np.array(point_zyx)[::-1] - eye
    pixels_per_unit = size[1] / 2 / _half_height(camera, offset @ forward)
    return (np.array(size) - 1) / 2 + np.array([offset @ right, -offset @ up]) * pixels_per_unit


def rays(camera, size):
    eye, right, up, forward = _basis(camera)
    columns, rows = np.meshgrid(*((np.arange(n) - (n - 1) / 2) / (size[1] / 2) for n in size))
    across = (columns[..., None] * right - rows[..., None] * up) * _half_height(camera, 1.0)
    if camera.height is not None:
        return eye + across, np.broadcast_to(forward, across.shape)
    return np.broadcast_to(eye, across.shape), _unit(forward + across)


def raymarch(
    values,
    matrix,
    camera,
    size,
    window,
    mode="dvr",
    opacity=None,
    step_in_voxels=1.0,
    finest=None,
    clip=(),
):
    """Grey values from 0 to 255, as (height, width) floats.

    Samples are in the middles of steps from where the ray enters, as docs/rendering.md says.
    """
    origins, directions = (part.reshape(-1, 3)[:, ::-1] for part in rays(camera, size))
    to_index = np.linalg.inv(matrix)
    start, heading = origins @ to_index[:3, :3].T + to_index[:3, 3], directions @ to_index[:3, :3].T
    with np.errstate(divide="ignore"):
        faces = (np.array([(0, 0, 0), values.shape])[:, None] - 0.5 - start) / heading
    enter, leave = faces.min(axis=0).max(axis=1).clip(min=0), faces.max(axis=0).min(axis=1)
    for point, normal in clip:
        crossing, slope = (point - origins) @ normal / (directions @ normal), directions @ normal
        enter = np.where(slope > 0, np.maximum(enter, crossing), enter)
        leave = np.where(slope < 0, np.minimum(leave, crossing), leave)
    step = step_in_voxels / np.linalg.norm(heading, axis=1)
    finest = finest or np.linalg.norm(matrix[:3, :3], axis=0).min()
    field = values.astype(np.float64)
    grey, clear, taken = np.zeros(len(start)), np.ones(len(start)), 0
    while (live := np.flatnonzero(enter + taken * step < leave - 1e-6)).size:
        begin = enter[live] + taken * step[live]
        points = start[live] + (begin + step[live] / 2)[:, None] * heading[live]
        sample = map_coordinates(field, points.T, order=1, mode="nearest")
        unclipped = (sample - window[0]) / window[1] + 0.5
        windowed = unclipped.clip(0, 1)
        length = np.minimum(step[live], leave[live] - begin) / finest
        if mode == "mip":
            grey[live] = np.maximum(grey[live], windowed)
        elif mode == "minip":
            grey[live] = np.minimum(grey[live], windowed) if taken else windowed
        elif mode == "mean":
            grey[live] += unclipped * length * finest / (leave - enter)[live]
        else:
            alpha = 1 - (1 - np.interp(windowed, *np.transpose(opacity))) ** length
            grey[live] += clear[live] * alpha * windowed
            clear[live] *= 1 - alpha
        taken += 1
    return 255 * grey.clip(0, 1).reshape(size[::-1])


class Solid(NamedTuple):
    """A volume in one flat colour. ``alpha`` maps a value to the opacity of one finest voxel."""

    values: np.ndarray
    matrix: np.ndarray
    color: tuple
    alpha: object

    def sample(self, points):
        """The trilinear values at world points (z, y, x), and NaN outside the volume."""
        index = (points - self.matrix[:3, 3]) @ np.linalg.inv(self.matrix[:3, :3]).T
        inside = ((index >= -0.5) & (index <= np.subtract(self.values.shape, 0.5))).all(axis=-1)
        field = self.values.astype(np.float64)
        found = map_coordinates(field, np.moveaxis(index, -1, 0), order=1, mode="nearest")
        return np.where(inside, found, np.nan)

    def extinction(self, points):
        alpha = np.nan_to_num(self.alpha(self.sample(points)))
        return -np.log1p(-alpha) / np.linalg.norm(self.matrix[:3, :3], axis=0).min()


def points_along(camera, size, depths):
    """World points (z, y, x) on every ray, as (depth, height, width, 3)."""
    origins, directions = (part[..., ::-1] for part in rays(camera, size))
    return origins + np.reshape(depths, (-1, 1, 1, 1)) * directions


def sphere_depths(camera, size, centre, radius):
    """Where each ray first meets a sphere, and infinity if it misses."""
    origins, directions = rays(camera, size)
    offsets = np.array(centre)[::-1] - origins
    nearest = (offsets * directions).sum(axis=-1)
    squared = radius**2 - (offsets**2).sum(axis=-1) + nearest**2
    return np.where(squared > 0, nearest - np.sqrt(np.abs(squared)), np.inf)


def triangle_depths(camera, size, corners):
    origins, directions = rays(camera, size)
    a, b, c = np.array(corners, float)[:, ::-1]
    systems = np.stack(np.broadcast_arrays(b - a, c - a, -directions), axis=-1)
    u, v, depth = np.moveaxis(np.linalg.solve(systems, (origins - a)[..., None])[..., 0], -1, 0)
    return np.where((u >= 0) & (v >= 0) & (u + v <= 1), depth, np.inf)


def mix_solids(solids, camera, size, depths, surfaces=()):
    """RGB from 0 to 255. ``depths`` are even steps, and a surface is (depths, colour, alpha)."""
    step = depths[1] - depths[0]
    light, clear = np.zeros((*size[::-1], 3)), np.ones((*size[::-1], 1))
    for depth, points in zip(depths, points_along(camera, size, depths), strict=True):
        for met, color, alpha in surfaces:
            here = alpha * ((depth - step < met) & (met <= depth))[..., None]
            light, clear = light + clear * here * color, clear * (1 - here)
        parts = [solid.extinction(points)[..., None] for solid in solids]
        emitted = sum(part * solid.color for part, solid in zip(parts, solids, strict=True))
        here = 1 - np.exp(-sum(parts) * step)
        light += clear * here * emitted / np.maximum(sum(parts), 1e-30)
        clear *= 1 - here
    return 255 * light


def centroid(picture):
    """The (column, row) of a picture's centre of brightness."""
    grey = picture[..., 0].astype(float)
    assert grey.max() > 20, "the picture is black"
    rows, columns = np.indices(grey.shape)
    return np.array([(columns * grey).sum(), (rows * grey).sum()]) / grey.sum()
