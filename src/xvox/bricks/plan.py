"""Choose the bricks for a view, by screen-space error."""

import heapq
import itertools
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from xvox.bricks.layout import BRICK, BrickKey
from xvox.bricks.pyramid import BrickPyramid
from xvox.geometry.affines import Floats
from xvox.geometry.camera import Projection

# A brick is refined while its voxels look larger than this many pixels.
LARGEST_VOXEL_PIXELS = 1.0
_TOUCHING = 1e-6


@dataclass(frozen=True)
class Plan:
    """``bricks`` in view, coarse and near ones first; ``refined`` ones have finer in the plan."""

    bricks: tuple[BrickKey, ...]
    refined: frozenset[BrickKey]
    limited_by_memory: bool

    @property
    def drawn(self) -> list[BrickKey]:
        return [key for key in self.bricks if key not in self.refined]

    @property
    def base_level(self) -> int:
        """The coarsest level that is drawn anywhere. Every ray finds a brick of it."""
        return max((key.level for key in self.drawn), default=0)


def plan_bricks(
    pyramid: BrickPyramid,
    projection: Projection,
    capacity: int,
    unavailable: Collection[BrickKey] = (),
) -> Plan:
    """Refine the worst bricks first, until every one is fine enough or the atlas is full.

    In a volume that is many atlases deep, none gets there. Half then goes to the nearest first.
    """
    plan = _refined(pyramid, projection, capacity, unavailable, capacity)
    finest = min(key.level for key in plan.bricks)
    best = [key for key in plan.bricks if key.level == finest]
    if plan.limited_by_memory and len(_too_coarse(pyramid, projection, best)) == len(best):
        return _refined(pyramid, projection, capacity, unavailable, capacity // 2)
    return plan


def _refined(
    pyramid: BrickPyramid,
    projection: Projection,
    capacity: int,
    unavailable: Collection[BrickKey],
    evenly: int,
) -> Plan:
    chosen, refined, limited = {pyramid.coarsest: None}, set(), False
    queue, nearest_first = _too_coarse(pyramid, projection, [pyramid.coarsest]), False
    while queue:
        if not nearest_first and len(chosen) > evenly:
            queue, nearest_first = sorted(map(_by_depth, queue)), True
        *_, parent = heapq.heappop(queue)
        children = [
            key for key in _children_in_view(pyramid, projection, parent) if key not in chosen
        ]
        if len(chosen) + len(children) > capacity:
            limited = True
        elif not any(key in unavailable for key in children):
            refined.add(parent)
            chosen.update(dict.fromkeys(children))
            for entry in _too_coarse(pyramid, projection, children):
                heapq.heappush(queue, _by_depth(entry) if nearest_first else entry)
    keys = list(chosen)
    depths = _view_corners(pyramid, projection, keys)[..., 2].min(axis=1).tolist()
    order = sorted(zip((-key.level for key in keys), depths, keys, strict=True))
    return Plan(tuple(key for *_, key in order), frozenset(refined), limited)


def _by_depth(entry: tuple[float, float, BrickKey]) -> tuple[float, float, BrickKey]:
    error, depth, key = entry
    return depth, error, key


def _view_corners(pyramid: BrickPyramid, projection: Projection, keys: list[BrickKey]) -> Floats:
    return projection.to_view(pyramid.world_corners(pyramid.boxes(np.array(keys))))


def _children_in_view(
    pyramid: BrickPyramid, projection: Projection, parent: BrickKey
) -> list[BrickKey]:
    level = parent.level - 1
    box = pyramid.boxes(np.array([parent]))[0]
    low, high = (box * pyramid.scales[level] + pyramid.shifts[level]) / BRICK
    first, last = np.floor([low + _TOUCHING, high - _TOUCHING]).clip(0, pyramid.counts[level] - 1)
    spans = (range(int(a), int(max(a, b)) + 1) for a, b in zip(first, last, strict=True))
    children = [BrickKey(level, *number) for number in itertools.product(*spans)]
    corners = _view_corners(pyramid, projection, children)
    lateral, depth = corners[..., :2], corners[..., 2:]
    reach = projection.pixel_at(depth) * projection.size / 2
    beyond = np.concatenate([lateral > reach, lateral < -reach, depth < 0], axis=-1)
    hidden = np.any(np.all(beyond, axis=1), axis=1)
    return [key for key, out in zip(children, hidden, strict=True) if not out]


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
    nearest = _view_corners(pyramid, projection, keys)[..., 2].min(axis=1)
    errors = voxel / projection.pixel_at(nearest.clip(min=voxel))
    return [
        (-error, depth, key)
        for error, depth, key in zip(errors.tolist(), nearest.tolist(), keys, strict=True)
        if error > LARGEST_VOXEL_PIXELS
    ]
