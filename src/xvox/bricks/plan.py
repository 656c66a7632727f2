"""Choose the bricks for a view, by screen-space error."""

import heapq
import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xvox.bricks.layout import BRICK, BrickKey
from xvox.bricks.pyramid import BrickPyramid
from xvox.geometry.affines import Floats, transform_points
from xvox.geometry.camera import Projection
from xvox.geometry.grid import UNIT_CUBE_CORNERS

# A brick is refined while its voxels look larger than this many pixels.
LARGEST_VOXEL_PIXELS = 1.0
_TOUCHING = 1e-6


@dataclass(frozen=True)
class Plan:
    """``bricks`` in view, each after its parent; ``refined`` ones have finer bricks in the plan."""

    bricks: tuple[BrickKey, ...]
    refined: frozenset[BrickKey]
    limited_by_memory: bool

    @property
    def base_level(self) -> int:
        """The coarsest level that is drawn anywhere. Every ray finds a brick of it."""
        return max((key.level for key in self.bricks if key not in self.refined), default=0)


def plan_bricks(pyramid: BrickPyramid, projection: Projection, capacity: int) -> Plan:
    """Refine the worst brick first, nearer ones before their equals, until all fit or are fine."""
    chosen, refined, limited = {pyramid.coarsest: None}, set(), False
    queue = _too_coarse(pyramid, projection, [pyramid.coarsest])
    while queue:
        *_, parent = heapq.heappop(queue)
        children = [
            key for key in _children_in_view(pyramid, projection, parent) if key not in chosen
        ]
        if len(chosen) + len(children) > capacity:
            limited = True
            continue
        refined.add(parent)
        chosen.update(dict.fromkeys(children))
        for entry in _too_coarse(pyramid, projection, children):
            heapq.heappush(queue, entry)
    return Plan(tuple(chosen), frozenset(refined), limited)


def _boxes(pyramid: BrickPyramid, level: int, numbers: NDArray[np.int64]) -> tuple[Floats, Floats]:
    """The part of level 0 that each brick draws. Outer bricks reach the volume's faces."""
    shape = np.array(pyramid.grids[0].shape)
    low, high = (
        (((numbers + end) * BRICK - pyramid.shifts[level]) / pyramid.scales[level]).clip(0, shape)
        for end in (0, 1)
    )
    return np.where(numbers == 0, 0, low), np.where(
        numbers + 1 == pyramid.counts[level], shape, high
    )


def _view_corners(
    pyramid: BrickPyramid, projection: Projection, level: int, numbers: NDArray[np.int64]
) -> Floats:
    low, high = (ends[:, np.newaxis] for ends in _boxes(pyramid, level, numbers))
    corners = low + UNIT_CUBE_CORNERS * (high - low)
    return projection.to_view(transform_points(pyramid.grids[0].edge_to_world, corners))


def _children_in_view(
    pyramid: BrickPyramid, projection: Projection, parent: BrickKey
) -> list[BrickKey]:
    level = parent.level - 1
    low, high = (
        (ends[0] * pyramid.scales[level] + pyramid.shifts[level]) / BRICK
        for ends in _boxes(pyramid, parent.level, np.array([parent[1:]]))
    )
    first, last = np.floor([low + _TOUCHING, high - _TOUCHING]).clip(0, pyramid.counts[level] - 1)
    spans = (range(int(a), int(max(a, b)) + 1) for a, b in zip(first, last, strict=True))
    numbers = np.array(list(itertools.product(*spans)))
    corners = _view_corners(pyramid, projection, level, numbers)
    lateral, depth = corners[..., :2], corners[..., 2:]
    reach = projection.pixel_at(depth) * projection.size / 2
    beyond = np.concatenate([lateral > reach, lateral < -reach, depth < 0], axis=-1)
    in_view = ~beyond.all(axis=1).any(axis=1)
    return [BrickKey(level, *number) for number in numbers[in_view].tolist()]


def _too_coarse(
    pyramid: BrickPyramid, projection: Projection, keys: list[BrickKey]
) -> list[tuple[float, float, BrickKey]]:
    """Queue entries for those of ``keys``, all of one level, that need refining."""
    if not keys or keys[0].level == 0:
        return []
    level = keys[0].level
    spacing = pyramid.grids[level].spacing
    # Only an axis that some finer level resolves better can gain from refining.
    voxel = spacing[spacing > pyramid.grids[0].spacing * 1.01].max(initial=0)
    corners = _view_corners(pyramid, projection, level, np.array(keys)[:, 1:])
    nearest = corners[..., 2].min(axis=1)
    errors = voxel / projection.pixel_at(nearest.clip(min=voxel))
    return [
        (-error, depth, key)
        for error, depth, key in zip(errors.tolist(), nearest.tolist(), keys, strict=True)
        if error > LARGEST_VOXEL_PIXELS
    ]
