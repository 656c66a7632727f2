"""Find the voxel that a pixel shows, starting from the point where the renderer's ray hit."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.affines import Floats, transform_points
from xvox.multiscale.pyramid import BrickPyramid
from xvox.render.scene import ENTRIES, Channel, Scene

# The search takes these steps along the ray, in voxels of the level drawn. It is needed because
# an interpolated sample may lie in the empty voxel before the one that gave it its value.
_RAY_STEPS = np.array([0, 0.25, -0.25, 0.5, -0.5, 0.75, -0.75, 1, -1, 1.5, -1.5])
_NEIGHBOURS = np.array(sorted(itertools.product((0, 1, -1), repeat=3), key=np.count_nonzero))


@dataclass(frozen=True)
class Pick:
    """The voxel that contributes most to a pixel.

    Attributes
    ----------
    position : (z, y, x)
        The voxel's centre in the world.
    value : number, or dict by channel
        The image's value. It is None where there is a label but no image.
    label : int or None
        The value of ``labels``, or of the image if that is a label image.
    """

    position: tuple[float, ...]
    value: float | dict[str, float | None] | None
    label: int | None


def refine_hit(scene: Scene, point: Floats, direction: Floats, drawn: int, level: int) -> Floats:
    """Move a hit on the ``drawn`` level to the most visible voxel near it, down to ``level``."""
    grids = scene.channels[0].pyramid.grids
    density = np.linalg.norm(np.linalg.solve(grids[drawn].index_to_world[:3, :3], direction))
    point = _find_most_visible(scene, point + np.outer(_RAY_STEPS, direction) / density, drawn)
    # A coarse voxel may owe its brightness to any of the finer voxels in it.
    for finer in range(drawn - 1, level - 1, -1):
        neighbours = point + _NEIGHBOURS @ grids[finer].index_to_world[:3, :3].T
        point = _find_most_visible(scene, neighbours, finer)
    return point


def read_pick(scene: Scene, layer: int, point: Floats, level: int, names: list[str]) -> Pick:
    """Read the voxel of ``layer`` that contains ``point``. ``names`` are the shown channels'."""
    pyramid = scene.layers[layer][0].pyramid
    index = _find_index(pyramid, point, level).clip(0, np.subtract(pyramid.grids[level].shape, 1))
    centre = transform_points(pyramid.grids[level].index_to_world, index)
    values = [_read_value(channel.pyramid, centre, level) for channel in scene.channels]
    label = None if scene.labels is None else _read_value(scene.labels.pyramid, point, level)
    if scene.nearest and scene.labels is None:
        label = next((value for value in values if value), 0)
    label = None if label is None or not np.isfinite(label) else round(label)
    value = dict(zip(names, values, strict=True)) if names != [""] else values[0]
    return Pick(tuple(centre.tolist()), value, label)


def _find_index(pyramid: BrickPyramid, point: Floats, level: int) -> NDArray[Any]:
    edges = transform_points(np.linalg.inv(pyramid.grids[level].edge_to_world), point)
    return np.floor(edges).astype(int)


def _read_value(pyramid: BrickPyramid, point: Floats, level: int) -> Any:
    level = min(level, pyramid.coarsest.level)
    index = _find_index(pyramid, point, level)
    inside = ((index >= 0) & (index < pyramid.grids[level].shape)).all()
    return pyramid.read_voxel(level, index.tolist()) if inside else None


def _find_most_visible(scene: Scene, points: Floats, level: int) -> Floats:
    """Clipped points are skipped, and the first point wins a tie."""

    def score(point: Floats) -> float:
        return max(_score(scene.mode, channel, point, level) for channel in scene.channels)

    kept = [point for point in points if (scene.planes @ [*point, 1] >= 0).all()]
    return np.asarray(max(kept or [points[0]], key=score))


def _score(mode: str, channel: Channel, point: Floats, level: int) -> float:
    """Rate how strongly the voxel at ``point`` shows in this mode."""
    value = _read_value(channel.pyramid, point, level)
    if value is None or value != value:
        return -np.inf
    if channel.recode is not None:
        value = channel.recode(np.array(value))
    windowed = float(value - channel.window.low) / channel.window.width
    if mode == "iso":
        return float(windowed >= channel.threshold)
    if mode in ("dvr", "lod"):
        entry = round(min(max(windowed, 0), 1) * (ENTRIES - 1))
        return float(channel.transfer.extinction[entry] > 0)
    return -windowed if mode == "minip" else windowed
