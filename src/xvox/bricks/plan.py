"""Choose the bricks for a view, by screen-space error."""

import heapq
import itertools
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
    """``bricks`` in view, each after its parent; ``refined`` ones have finer bricks in the plan."""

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
