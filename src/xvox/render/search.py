"""Find the bricks that a scene needs, round by round, from the ones that its rays enter."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from xvox.bricks.tree import Tree
from xvox.render.residency import Residency
from xvox.render.scene import Node, Scene

_FIRST_BATCH = 32

# For each brick of the page table: None if it is not loaded, else whether it is refined.
Pages = dict[Node, bool | None]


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
