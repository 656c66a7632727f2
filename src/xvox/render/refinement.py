"""Choose the bricks that a scene needs, from coarse to fine.

A `Tree` has the bricks in view, down to the level that the pixels resolve. A `Refinement` loads
them in rounds. Each round adds missing bricks that the rays of the previous round entered. A few
bricks keep loading while the rays are cast, so that a slow link is never idle.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from xvox.geometry.affines import Floats
from xvox.geometry.camera import Projection
from xvox.geometry.grid import Grid
from xvox.multiscale.chunks import BRICK, BrickKey
from xvox.multiscale.pyramid import BrickPyramid
from xvox.render.residency import Residency, is_local
from xvox.render.scene import Node, Scene

_MAX_VOXEL_PIXELS = 1.0  # a brick is refined while its voxels look larger than this
_MAX_CHILDREN = 2**15  # a brick with more children (32 along each axis) is not refined
_EPSILON = 1e-6  # in bricks; a brick that only touches a parent is not its child
_FIRST_BATCH = 32  # bricks
_OVERLAP = 16  # bricks of a batch that are still loading while the next rays are cast
_MAX_SURPLUS = 0.25  # of the chosen bricks; so many more local ones may be loaded without rays

# For each brick of the page table: None if not loaded, True if its children are listed too, else
# False.
Pages = dict[Node, bool | None]


class _Projected(NamedTuple):
    depth: float  # of the brick's nearest corner
    parent_pixels: float  # how large a voxel of the next coarser level looks at that depth
    too_coarse: bool


class Tree:
    """The bricks of one layer that are in view. Children are found when they are first visited.

    Bricks on the negative side of ``planes`` are left out. ``level``, if given, is the finest
    level, whatever the pixel size. If levels do not nest, a brick can have two parents.
    """

    def __init__(
        self, pyramid: BrickPyramid, projection: Projection, planes: Floats, level: int | None
    ) -> None:
        self._pyramid, self._projection, self._planes = pyramid, projection, planes
        self._level = level
        self.root = pyramid.coarsest
        self._children: dict[BrickKey, list[BrickKey]] = {}
        self.projected: dict[BrickKey, _Projected | None] = {}
        self._project([self.root])

    def walk(self, may_refine: Callable[[BrickKey], bool]) -> Iterator[dict[BrickKey, bool]]:
        """Yield ``{brick: is refined}`` for each level, from the coarsest down."""
        keys = [self.root]
        while keys:
            parents = [key for key in keys if self.is_too_coarse(key) and may_refine(key)]
            self._expand([key for key in parents if key not in self._children])
            refined = {key for key in parents if self._children[key]}
            yield {key: key in refined for key in keys}
            keys = list(dict.fromkeys(child for key in parents for child in self._children[key]))

    def is_too_coarse(self, key: BrickKey) -> bool:
        brick = self.projected[key]
        return brick is not None and brick.too_coarse

    def _expand(self, parents: list[BrickKey]) -> None:
        if not parents:
            return
        pyramid = self._pyramid
        level = parents[0].level - 1
        ends = pyramid.boxes(np.array(parents)) * pyramid.scales[level] + pyramid.shifts[level]
        ends = np.floor(ends / BRICK + [[_EPSILON], [-_EPSILON]]).clip(0, pyramid.counts[level] - 1)
        firsts = ends[:, 0].astype(int)
        counts = (ends[:, 1] - ends[:, 0]).clip(0).astype(int) + 1
        counts[counts.prod(axis=1) > _MAX_CHILDREN] = 0
        families = [
            [BrickKey(level, *number) for number in itertools.product(*map(range, first, stop))]
            for first, stop in zip(firsts.tolist(), (firsts + counts).tolist(), strict=True)
        ]
        self._project([key for family in families for key in family if key not in self.projected])
        for parent, family in zip(parents, families, strict=True):
            self._children[parent] = [key for key in family if self.projected[key] is not None]

    def _project(self, keys: list[BrickKey]) -> None:
        """Project bricks of one level onto the picture. Store None for those out of view."""
        if not keys:
            return
        pyramid, projection = self._pyramid, self._projection
        level = keys[0].level
        corners = pyramid.get_world_corners(pyramid.boxes(np.array(keys)))
        seen = projection.to_view(corners)
        tolerance = 1e-3 * pyramid.grids[0].spacing.min()
        lateral, depth = seen[..., :2], seen[..., 2:]
        reach = projection.pixel_at(depth) * projection.size / 2
        clipped = corners @ self._planes[:, :3].T + self._planes[:, 3] < -tolerance
        # A brick is hidden if all eight corners are beyond the same boundary.
        beyond = [lateral > reach, lateral < -reach, depth < -tolerance, clipped]
        hidden = np.asarray(np.concatenate(beyond, -1).all(axis=1)).any(axis=1)
        nearest = depth.min(axis=(1, 2))
        coarser = self._measure_voxels(level + 1, nearest)
        too_coarse = self._measure_voxels(level, nearest) > _MAX_VOXEL_PIXELS
        if self._level is not None:
            too_coarse[:] = level > self._level
        bricks = map(_Projected, nearest.tolist(), coarser.tolist(), too_coarse.tolist())
        for key, is_hidden, brick in zip(keys, hidden.flat, bricks, strict=True):
            self.projected[key] = None if is_hidden else brick

    def _measure_voxels(self, level: int, depths: Floats) -> Floats:
        grids = self._pyramid.grids
        grid = grids[min(level, len(grids) - 1)]
        pixels = self._projection.pixel_at(depths.clip(min=grid.spacing.max()))
        return np.asarray(measure_refinable_voxel(grid, grids[0]) / pixels)


def measure_refinable_voxel(grid: Grid, finest: Grid) -> float:
    """Return the longest edge of a level's voxels that some finer level resolves better."""
    return float(grid.spacing[grid.spacing > finest.spacing * 1.01].max(initial=0))


def get_view_planes(scene: Scene) -> Floats:
    """A slice has no clip planes, but it shows nothing that lies beyond it."""
    view = scene.projection
    behind = np.array([[*-view.forward, view.forward @ view.eye]])
    return behind if scene.mode == "plane" else scene.planes


def build_trees(scene: Scene) -> list[Tree]:
    planes = get_view_planes(scene)
    return [
        Tree(channels[0].pyramid, scene.projection, planes, None if layer else scene.level)
        for layer, channels in enumerate(scene.layers)
    ]


def collect_pages(trees: list[Tree], is_loaded: Callable[[Node], bool]) -> Pages:
    pages: Pages = {}
    for layer, tree in enumerate(trees):
        for level in tree.walk(lambda key, layer=layer: is_loaded(Node(layer, key))):  # type: ignore[misc]
            for key, refined in level.items():
                node = Node(layer, key)
                pages[node] = refined if refined or is_loaded(node) else None
    return pages


class Refinement:
    """The loading of one scene. It never evicts a brick that it chose, so it ends without
    thrashing.

    The result depends only on the scene and the size of the atlas. To that end, if the bricks in
    view do not all fit, it ignores resident bricks that it has not chosen itself.
    """

    def __init__(self, scene: Scene, residency: Residency) -> None:
        self.scene = scene
        self._residency = residency
        self.trees = build_trees(scene)
        self._room = residency.atlas.capacity
        self._chosen: dict[Node, None] = {}
        self.failures: dict[Node, OSError] = {}
        self.limited = False  # true once a needed brick has found no room
        self._last_rank = 0
        self._batch = _FIRST_BATCH
        everything, self._is_deep = self._list_all()
        self._all_fit, self._everything = everything is not None, everything or []
        self._latest: list[Node] = []  # the bricks of this round
        self._later: list[Node] = []  # chosen, but the next rays are cast without them
        residency.reserve(scene, self._everything)
        for channels in scene.layers:
            channels[0].pyramid.cache.forget_failures()
        in_memory = all(channel.pyramid.in_memory for layer in scene.layers for channel in layer)
        self._roots = [Node(layer, tree.root) for layer, tree in enumerate(self.trees)]
        # For in-memory voxels, loading all bricks is faster than finding the needed ones.
        self._choose(everything if everything and in_memory else self._roots)

    def _list_all(self) -> tuple[list[Node] | None, bool]:
        """Return ``(bricks, is_deep)``: all the bricks in view, or None if they do not fit.

        ``is_deep`` means that every brick is still too coarse at the first level that overflows the
        atlas, so that refining all of them evenly would never reach level 0.
        """
        nodes: list[Node] = []
        room = self._room
        for layer, tree in enumerate(self.trees):
            for level in tree.walk(lambda key: True):
                nodes += [Node(layer, key) for key in level]
                room -= len(level) * len(self.scene.layers[layer])
                if room < 0:
                    return None, all(map(tree.is_too_coarse, level))
        return nodes, False

    def list_pages(self) -> Pages:
        return collect_pages(self.trees, self._is_loaded)

    def _is_loaded(self, node: Node) -> bool:
        is_usable = (self._all_fit or node in self._chosen) and node not in self._later
        return is_usable and self._residency.is_current(self.scene, node)

    def receive(self, deadline: float | None) -> bool:
        """Upload the bricks that arrive, and return whether all of this round's are done."""
        for (name, key), error in self._residency.receive(deadline).items():
            names = [[channel.name for channel in layer] for layer in self.scene.layers]
            layer = next(number for number, own in enumerate(names) if name in own)
            self.failures[Node(layer, key)] = error
            if key == self.trees[layer].root:
                raise error
        if self._residency.loader.is_waiting:
            return False
        # A brick that was encoded for an earlier display window may not suit this one, so ask
        # again.
        self._request()
        if self._residency.loader.is_waiting:
            return False
        if deadline is None and self._has_only_roots:
            # No preview is due, so more bricks can load while the shader compiles.
            self._choose_with_finer([], self._roots)
        return True

    @property
    def _has_only_roots(self) -> bool:
        return len(self._chosen) == len(self._roots)

    def can_load(self, node: Node) -> bool:
        return node in self._later or self._can_choose(node)

    def _can_choose(self, node: Node) -> bool:
        return not (self.limited or node in self._chosen)

    def request_next(self, entered: Iterable[Node], pages: Pages) -> bool:
        """Request the most urgent bricks that rays entered. Return whether any was wanted."""
        wanted = sorted(filter(self._can_choose, entered), key=self._rank)
        if not wanted:
            if loading := self._later:
                self._choose_with_finer([], loading)
            return bool(loading)
        self._residency.touch(self.scene, (node for node in pages if pages[node] is not None))
        if not self._nearest_first:
            worst = self._rank(wanted[0])[0]
            self._batch = 2 * self._batch if worst == self._last_rank else _FIRST_BATCH
            self._last_rank = worst
            if not self._all_fit:
                wanted = [node for node in wanted if self._rank(node)[0] == worst]
        # Near bricks may turn out to hide the others, so load a few and then cast rays again.
        batch = wanted
        if self._nearest_first or not self.scene.is_projection:
            batch = wanted[: _FIRST_BATCH if self._nearest_first else self._batch]
        if rest := self._list_surplus(batch):
            # In one sweep, neighbours load together and so release their chunks sooner.
            self._choose(sorted(batch + rest, key=self._rank))
        elif len(batch) < len(wanted):
            self._choose(batch, _OVERLAP)
        elif self._has_only_roots:
            self._choose(batch)  # more would compete with the first preview
        else:
            self._choose_with_finer(batch, batch)
        return True

    def _choose_with_finer(self, batch: list[Node], parents: list[Node]) -> None:
        """Also start on the nearest bricks below ``parents``, which rays will likely enter next."""
        level = min(node.key.level for node in parents) - 1
        finer = (node for node in self._everything if node.key.level == level)
        missing = (node for node in finer if self._can_choose(node) and not self._is_loaded(node))
        if nearest := sorted(missing, key=self._rank)[:_OVERLAP]:
            self._choose(batch + nearest, len(nearest))
        elif batch or self._later:
            self._choose(batch)

    def _list_surplus(self, batch: list[Node]) -> list[Node]:
        """Return all other bricks in view, if reading them costs less than casting more rays."""
        taken = self._chosen.keys() | batch
        is_little = len(self._everything) <= (1 + _MAX_SURPLUS) * len(taken)
        if not (is_little and is_local(self.scene)):
            return []
        return [node for node in self._everything if node not in taken]

    @property
    def _nearest_first(self) -> bool:
        """True once a deep volume fills half the atlas. The rest goes to the nearest bricks."""
        return self._is_deep and 2 * self._room <= self._residency.atlas.capacity

    def _rank(self, node: Node) -> tuple[int, float, Node]:
        """Return a sort key that puts the coarsest-looking bricks first, and then the nearest."""
        brick = self.trees[node.layer].projected[node.key]
        assert brick is not None
        coarseness = 0 if self._nearest_first else round(math.log2(max(brick.parent_pixels, 1e-9)))
        return -coarseness, brick.depth, node

    def _choose(self, nodes: list[Node], overlap: int = 0) -> None:
        """Request these bricks. The next round does not wait for the last ``overlap`` of them."""
        self._latest = list(self._later)
        was_first_half = self._is_deep and not self._nearest_first
        for node in nodes:
            if (cost := len(self.scene.layers[node.layer])) > self._room:
                self.limited = True
                break
            self._room -= cost
            self._chosen[node] = None
            self._latest.append(node)
            if was_first_half and self._nearest_first and node.key != self.trees[node.layer].root:
                break
        is_whole = self._latest[-1:] == nodes[-1:]
        self._later = nodes[-overlap:] if overlap and is_whole else []
        self._request()

    def _request(self) -> None:
        self._residency.touch(self.scene, self._chosen)
        nodes = [node for node in self._latest if node not in self.failures]
        self._residency.request(self.scene, nodes, self._later)
