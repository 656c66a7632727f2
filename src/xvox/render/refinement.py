"""The bricks in view, as a tree that goes as deep as the picture's pixels need.
Find the bricks that a scene needs, round by round, from the ones that its rays enter.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from xvox.geometry.affines import Floats
from xvox.geometry.camera import Projection
from xvox.multiscale.chunks import BRICK, BrickKey
from xvox.multiscale.pyramid import BrickPyramid
from xvox.render.residency import Residency
from xvox.render.scene import Node, Scene

# A brick is refined while its voxels look larger than this many pixels.
MAX_VOXEL_PIXELS = 1.0
# Between levels that are further apart than 32 times, the finer is out of reach.
_MAX_CHILDREN = 2**15
_TOUCHING = 1e-6

_FIRST_BATCH = 32

# For each brick of the page table: None if it is not loaded, else whether it is refined.
Pages = dict[Node, bool | None]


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


def trees_of(scene: Scene) -> list[Tree]:
    planes = scene.planes
    if scene.mode == "plane":
        view = scene.projection
        planes = np.array([[*-view.forward, view.forward @ view.eye]])
    return [
        Tree(channels[0].pyramid, scene.projection, planes, None if layer else scene.level)
        for layer, channels in enumerate(scene.layers)
    ]


def pages_of(trees: list[Tree], is_loaded: Callable[[Node], bool]) -> Pages:
    pages: Pages = {}
    for layer, tree in enumerate(trees):
        for level in tree.levels(lambda key, layer=layer: is_loaded(Node(layer, key))):  # type: ignore[misc]
            for key, refined in level.items():
                node = Node(layer, key)
                pages[node] = refined if refined or is_loaded(node) else None
    return pages


class Search:
    """No brick that it takes is given up again, so it ends, and the atlas cannot thrash.

    What it ends with depends on the scene and the atlas's size alone. So if the bricks in view
    do not all fit, it goes by its own choices, and not by what happens to be resident.
    """

    def __init__(self, scene: Scene, residency: Residency) -> None:
        self.scene, self._residency, self.trees = scene, residency, trees_of(scene)
        self._room = residency.atlas.capacity
        self._taken: dict[Node, None] = {}
        self.failures: dict[Node, OSError] = {}
        self.limited = False
        self._class, self._batch = 0, _FIRST_BATCH
        everything, self._is_deep = self._survey()
        self._all_fit = everything is not None
        residency.reserve(scene, everything or ())
        for channels in scene.layers:
            channels[0].pyramid.cache.forgive()
        in_memory = all(one.pyramid.in_memory for channels in scene.layers for one in channels)
        roots = [Node(layer, tree.root) for layer, tree in enumerate(self.trees)]
        # Asking the rays is not worth its time for voxels that are at hand.
        self._take(everything if everything and in_memory else roots)

    def _survey(self) -> tuple[list[Node] | None, bool]:
        """All bricks in view, if they fit; and whether even refinement would leave all coarse."""
        nodes, room = [], self._room
        for layer, tree in enumerate(self.trees):
            for level in tree.levels(lambda key: True):
                nodes += [Node(layer, key) for key in level]
                room -= len(level) * len(self.scene.layers[layer])
                if room < 0:
                    return None, all(map(tree.is_too_coarse, level))
        return nodes, False

    def pages(self) -> Pages:
        residency, scene = self._residency, self.scene

        def is_loaded(node: Node) -> bool:
            return (self._all_fit or node in self._taken) and residency.is_current(scene, node)

        return pages_of(self.trees, is_loaded)

    def receive(self, deadline: float | None) -> bool:
        """Whether this round's bricks have all come, or failed."""
        for (name, key), error in self._residency.receive(deadline).items():
            layer = int(all(one.name != name for one in self.scene.channels))
            self.failures[Node(layer, key)] = error
            if key == self.trees[layer].root:
                raise error
        if self._residency.loader.pending:
            return False
        # A brick that was on its way for an earlier window may not do for this one.
        self._ask([node for node in self._latest if node not in self.failures])
        return not self._residency.loader.pending

    def is_open(self, node: Node) -> bool:
        return not (self.limited or node in self._taken)

    def take_next(self, entered: Iterable[Node], pages: Pages) -> bool:
        """Ask for some of the missing bricks that rays entered. False if none is left."""
        wanted = sorted(filter(self.is_open, entered), key=self._urgency)
        if not wanted:
            return False
        self._residency.touch(self.scene, (node for node in pages if pages[node] is not None))
        if not self._nearest_first:
            worst = self._urgency(wanted[0])[0]
            self._batch = 2 * self._batch if worst == self._class else _FIRST_BATCH
            self._class = worst
            if not self._all_fit:
                wanted = [node for node in wanted if self._urgency(node)[0] == worst]
        # Near bricks may turn out to hide the others, so rays are asked again before those.
        hides = self._nearest_first or not self.scene.is_projection
        self._take(
            wanted[: _FIRST_BATCH if self._nearest_first else self._batch] if hides else wanted
        )
        return True

    @property
    def _nearest_first(self) -> bool:
        """Even refinement would never reach level 0 of a volume that is many atlases deep."""
        return self._is_deep and 2 * self._room <= self._residency.atlas.capacity

    def _urgency(self, node: Node) -> tuple[int, float, Node]:
        look = self.trees[node.layer].looks[node.key]
        assert look is not None
        coarseness = 0 if self._nearest_first else round(math.log2(max(look.pixels, 1e-9)))
        return -coarseness, look.depth, node

    def _take(self, nodes: list[Node]) -> None:
        self._latest: list[Node] = []
        evenly = self._is_deep and not self._nearest_first
        for node in nodes:
            if (cost := len(self.scene.layers[node.layer])) > self._room:
                self.limited = True
                break
            self._room -= cost
            self._taken[node] = None
            self._latest.append(node)
            if evenly and self._nearest_first and node.key != self.trees[node.layer].root:
                break
        self._ask(self._latest)

    def _ask(self, nodes: list[Node]) -> None:
        self._residency.touch(self.scene, self._taken)
        self._residency.request(self.scene, nodes)
