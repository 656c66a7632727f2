"""From where a ray hit to the voxel that is seen there."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from xvox.geometry.affines import Floats, transform_points
from xvox.multiscale.pyramid import BrickPyramid
from xvox.render.raycast import Hit
from xvox.render.scene import ENTRIES, Channel, Scene

# Around the hit, in voxels of the level drawn. A sample that is seen may lie in the empty voxel
# before the one that it has its value from.
_AROUND = np.array([0, 0.25, -0.25, 0.5, -0.5, 0.75, -0.75, 1, -1, 1.5, -1.5])
_NEIGHBOURS = np.array(sorted(itertools.product((0, 1, -1), repeat=3), key=np.count_nonzero))


@dataclass(frozen=True)
class Pick:
    """The voxel that a pixel shows most of.

    Attributes
    ----------
    position : (z, y, x)
        Of the voxel's centre.
    value : number, or dict by channel
        None where there is a label but no image.
    label : int or None
        Of the layer of labels, or of the image if that is labels.
    """

    position: tuple[float, ...]
    value: Any
    label: int | None


def resolve_pick(scene: Scene, hit: Hit, heading: Floats, names: list[str], exact: bool) -> Pick:
    """Unless ``exact``, it keeps to the level that was drawn, whose voxels are at hand."""
    pyramid = scene.layers[hit.layer][0].pyramid
    level, point = 0 if exact else hit.level, hit.point
    if not hit.layer and scene.mode != "plane":
        linear = pyramid.grids[hit.level].index_to_world[:3, :3]
        along = np.outer(_AROUND, heading) / np.linalg.norm(np.linalg.solve(linear, heading))
        point = _most_prominent(scene, point + along, hit.level)
        # A coarse voxel may owe its brightness to any of the finer ones in it.
        for finer in range(hit.level - 1, level - 1, -1):
            linear = pyramid.grids[finer].index_to_world[:3, :3]
            point = _most_prominent(scene, point + _NEIGHBOURS @ linear.T, finer)
    index = _index_at(pyramid, point, level).clip(0, np.subtract(pyramid.grids[level].shape, 1))
    centre = transform_points(pyramid.grids[level].index_to_world, index)
    values = [_value_at(one.pyramid, centre, level) for one in scene.channels]
    label = None if scene.labels is None else _value_at(scene.labels.pyramid, point, level)
    if scene.nearest and scene.labels is None:
        label = next((value for value in values if value), 0)
    value = dict(zip(names, values, strict=True)) if names != [""] else values[0]
    return Pick(
        tuple(centre.tolist()),
        value,
        None if label is None or not np.isfinite(label) else round(label),
    )


def _most_prominent(scene: Scene, points: Floats, level: int) -> Floats:
    """Of equals, the first."""
    kept = [one for one in points if (scene.planes @ [*one, 1] >= 0).all()] or [points[0]]
    best: Floats = max(kept, key=lambda one: _prominence(scene, one, level))
    return best


def _index_at(pyramid: BrickPyramid, point: Floats, level: int) -> Any:
    edges = transform_points(np.linalg.inv(pyramid.grids[level].edge_to_world), point)
    return np.floor(edges).astype(int)


def _value_at(pyramid: BrickPyramid, point: Floats, level: int) -> Any:
    level = min(level, pyramid.coarsest.level)
    index = _index_at(pyramid, point, level)
    inside = ((index >= 0) & (index < pyramid.grids[level].shape)).all()
    return pyramid.read_voxel(level, index.tolist()) if inside else None


def _prominence(scene: Scene, point: Floats, level: int) -> float:
    return max(
        _shown(scene.mode, one, _value_at(one.pyramid, point, level)) for one in scene.channels
    )


def _shown(mode: str, channel: Channel, value: Any) -> float:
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
