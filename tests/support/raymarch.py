"""A slow, obvious raymarcher over one dense array. It shares no code with xvox.

Points are (x, y, z) here, so that cross products are the schoolbook ones.
"""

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


def centroid(picture):
    """The (column, row) of a picture's centre of brightness."""
    grey = picture[..., 0].astype(float)
    assert grey.max() > 20, "the picture is black"
    rows, columns = np.indices(grey.shape)
    return np.array([(columns * grey).sum(), (rows * grey).sum()]) / grey.sum()
