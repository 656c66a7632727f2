"""The bricks in view, as a tree that goes as deep as the picture's pixels need."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from xvox.bricks.layout import BRICK, BrickKey
from xvox.bricks.pyramid import BrickPyramid
from xvox.geometry.affines import Floats
from xvox.geometry.camera import Projection

# A brick is refined while its voxels look larger than this many pixels.
MAX_VOXEL_PIXELS = 1.0
# Between levels that are further apart than 32 times, the finer is out of reach.
_MAX_CHILDREN = 2**15
_TOUCHING = 1e-6


class Look(NamedTuple):
    """``pixels`` is how large a voxel of the next coarser level looks there."""

    depth: float
    pixels: float
    too_coarse: bool


class Tree:
    """It is built as far as it is walked. A brick may have two parents, if levels do not nest."""

    def __init__(
        self, pyramid: BrickPyramid, projection: Projection, planes: Floats, level: int | None
    ) -> None:
        """What is kept is on the positive side of ``planes``. ``level`` overrides the pixels."""
        self._pyramid, self._projection, self._planes = pyramid, projection, planes
        self._level, self.root = level, pyramid.coarsest
        self._children: dict[BrickKey, list[BrickKey]] = {}
        self.looks: dict[BrickKey, Look | None] = {}
        self._look_at([self.root])

    def levels(self, is_open: Callable[[BrickKey], bool]) -> Iterator[dict[BrickKey, bool]]:
        """Each level's bricks from the coarsest down, and whether their children come next."""
        keys = [self.root]
        while keys:
            parents = [key for key in keys if self.is_too_coarse(key) and is_open(key)]
            self._expand([key for key in parents if key not in self._children])
            refined = {key for key in parents if self._children[key]}
            yield {key: key in refined for key in keys}
            keys = list(dict.fromkeys(child for key in parents for child in self._children[key]))

    def is_too_coarse(self, key: BrickKey) -> bool:
        look = self.looks[key]
        return look is not None and look.too_coarse

    def _expand(self, parents: list[BrickKey]) -> None:
        if not parents:
            return
        pyramid, level = self._pyramid, parents[0].level - 1
        ends = pyramid.boxes(np.array(parents)) * pyramid.scales[level] + pyramid.shifts[level]
        ends = np.floor(ends / BRICK + [[_TOUCHING], [-_TOUCHING]]).clip(
            0, pyramid.counts[level] - 1
        )
        firsts, counts = ends[:, 0].astype(int), (ends[:, 1] - ends[:, 0]).clip(0).astype(int) + 1
        counts[counts.prod(axis=1) > _MAX_CHILDREN] = 0
        families = [
            [BrickKey(level, *number) for number in itertools.product(*map(range, first, stop))]
            for first, stop in zip(firsts.tolist(), (firsts + counts).tolist(), strict=True)
        ]
        self._look_at([key for family in families for key in family if key not in self.looks])
        for parent, family in zip(parents, families, strict=True):
            self._children[parent] = [key for key in family if self.looks[key] is not None]

    def _look_at(self, keys: list[BrickKey]) -> None:
        """They are all of one level. One that is out of view gets None."""
        if not keys:
            return
        pyramid, projection, level = self._pyramid, self._projection, keys[0].level
        corners = pyramid.world_corners(pyramid.boxes(np.array(keys)))
        seen = projection.to_view(corners)
        slack = 1e-3 * pyramid.grids[0].spacing.min()
        lateral, depth = seen[..., :2], seen[..., 2:]
        reach = projection.pixel_at(depth) * projection.size / 2
        clipped = corners @ self._planes[:, :3].T + self._planes[:, 3] < -slack
        beyond = np.concatenate([lateral > reach, lateral < -reach, depth < -slack, clipped], -1)
        hidden, nearest = np.asarray(beyond.all(axis=1)).any(axis=1), depth.min(axis=(1, 2))
        own, coarser = (self._pixels(one, nearest) for one in (level, level + 1))
        too_coarse = own > MAX_VOXEL_PIXELS
        if self._level is not None:
            too_coarse[:] = level > self._level
        looks = map(Look, nearest.tolist(), coarser.tolist(), too_coarse.tolist())
        for key, out, look in zip(keys, hidden.flat, looks, strict=True):
            self.looks[key] = None if out else look

    def _pixels(self, level: int, depths: Floats) -> Floats:
        grids = self._pyramid.grids
        spacing = grids[min(level, len(grids) - 1)].spacing
        # Only an axis that some finer level resolves better can gain from refining.
        voxel = spacing[spacing > grids[0].spacing * 1.01].max(initial=0)
        pixels: Floats = voxel / self._projection.pixel_at(depths.clip(min=spacing.max()))
        return pixels
