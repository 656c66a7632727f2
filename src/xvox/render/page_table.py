"""The page table: a hash table from a brick to its slots, as large as the view needs.

``shaders/page_table.wgsl`` reads it, and must hash alike.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.affines import Floats
from xvox.render.refinement import Pages
from xvox.render.residency import Residency, Resident
from xvox.render.scene import Node, Scene

TABLE_WIDTH = 64  # pages in a row of the texture

_IN_USE, _LOADED, _REFINED, _HAS_NAN = 1, 2, 4, 8
_HASH_FACTORS = (1, 19349663, 83492791, 2654435761)
_WHOLE = np.array([(-1,) * 3, (65,) * 3])


@dataclass(frozen=True, eq=False)
class PageTable:
    """``texels`` is (page, 1 + channels, 4). ``boxes`` are world corners around all that shows."""

    texels: NDArray[np.uint32]
    nodes: dict[int, Node]
    base_levels: list[int]
    has_nan: bool
    boxes: Floats

    @classmethod
    def of(cls, scene: Scene, pages: Pages, residency: Residency) -> "PageTable":
        loaded = {
            node: residents
            for node, state in pages.items()
            if state is not None and (residents := residency.residents(scene, node))
        }
        for layer, visibilities in enumerate(scene.visibilities):
            residency.map_cells([loaded[n] for n in loaded if n.layer == layer], visibilities)
        # A power of two, at most a quarter full, so that few lookups need a second try.
        size = max(TABLE_WIDTH, 1 << (4 * len(pages) - 1).bit_length())
        texels, rows = np.zeros((size, 1 + len(scene.channels), 4), np.uint32), _rows(pages, size)
        texels[list(rows.values()), 0] = [_key(node) for node in rows]
        texels[list(rows.values()), 1, 1] = _IN_USE
        places, words, windowings = [], [], []
        for node, residents in loaded.items():
            for number, one in enumerate(residents):
                x, y, z = residency.atlas.place(one.slot)
                flags = _REFINED * bool(pages[node]) | _HAS_NAN * one.encoding.has_nan
                places.append((rows[node], 1 + number))
                words.append((x | y << 8 | z << 16, _IN_USE | _LOADED | flags))
                windowings.append(one.encoding.windowing(scene.layers[node.layer][number].window))
        gains = np.array(windowings, np.float32).view(np.uint32)
        texels[tuple(np.transpose(places))] = np.hstack([np.array(words, np.uint32), gains])
        leaves = [node for node, refined in pages.items() if not refined]
        return cls(
            texels,
            {row: node for node, row in rows.items()},
            [max(key.level for of, key in leaves if of == n) for n in range(len(scene.layers))],
            any(one.encoding.has_nan for residents in loaded.values() for one in residents),
            _boxes(scene, leaves, loaded),
        )


def _key(node: Node) -> tuple[int, int, int, int]:
    level, k, j, i = node.key
    return i, j, k, level | node.layer << 8


def _rows(pages: Pages, size: int) -> dict[Node, int]:
    hashes = np.array([_key(node) for node in pages]) @ _HASH_FACTORS % size
    rows, taken = {}, set()
    for node, row in zip(pages, hashes.tolist(), strict=True):
        while row in taken:
            row = (row + 1) % size
        taken.add(row)
        rows[node] = row
    return rows


def _boxes(scene: Scene, leaves: list[Node], loaded: dict[Node, list[Resident]]) -> Floats:
    """A brick that is not loaded may hold anything."""
    corners = []
    for layer, (channel, *_) in enumerate(scene.layers):
        spans = {
            node.key: span
            for node in leaves
            if node.layer == layer
            and (span := loaded[node][0].visible if node in loaded else _WHOLE) is not None
        }
        keys = np.array(list(spans), np.int64).reshape(-1, 4)
        boxes = channel.pyramid.boxes(keys, np.reshape(list(spans.values()), (-1, 2, 3)))
        corners.append(channel.pyramid.world_corners(boxes))
    return np.concatenate(corners)
