"""The hash table in which shaders/page_table.wgsl finds a brick's slots. Both must hash alike."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.affines import Floats
from xvox.render.refinement import Pages
from xvox.render.residency import Residency, Resident
from xvox.render.scene import Node, Scene

PAGES_IN_ROW = 64  # of the texture that stores the table

_IN_USE, _LOADED, _REFINED, _HAS_NAN, _ROUNDED = 1, 2, 4, 8, 16
_HASH_FACTORS = (1, 19349663, 83492791, 2654435761)
_WHOLE_BRICK = np.array([(-1,) * 3, (65,) * 3])


@dataclass(frozen=True, eq=False)
class PageTable:
    texels: NDArray[np.uint32]  # (page, 1 + channels, 4): a key, then an entry for each channel
    nodes: dict[int, Node]  # by row
    base_levels: list[int]  # for each layer, the level at which lookups start
    has_nan: bool
    boxes: Floats  # (box, 8, 3) world corners, around everything that may be visible


def build_page_table(scene: Scene, pages: Pages, residency: Residency) -> PageTable:
    loaded = {
        node: residents
        for node, state in pages.items()
        if state is not None and (residents := residency.get_residents(scene, node))
    }
    for layer, visibilities in enumerate(scene.visibilities):
        residency.map_cells([loaded[node] for node in loaded if node.layer == layer], visibilities)
    # The size is a power of two. The table is at most a quarter full, so few lookups collide.
    size = max(PAGES_IN_ROW, 1 << (4 * len(pages) - 1).bit_length())
    rows = _assign_rows(pages, size)
    texels = np.zeros((size, 1 + len(scene.channels), 4), np.uint32)
    texels[list(rows.values()), 0] = [_to_key(node) for node in rows]
    texels[list(rows.values()), 1, 1] = _IN_USE
    places, words, gains = [], [], []
    for node, residents in loaded.items():
        for number, resident in enumerate(residents):
            x, y, z = residency.atlas.locate(resident.slot)
            flags = (_REFINED * bool(pages[node])) | (_HAS_NAN * resident.encoding.has_nan)
            flags |= _ROUNDED * (not resident.encoding.lossless)
            places.append((rows[node], 1 + number))
            words.append((x | (y << 8) | (z << 16), _IN_USE | _LOADED | flags))
            window = scene.layers[node.layer][number].window
            gains.append(resident.encoding.to_gain_and_bias(window))
    gain_bits = np.array(gains, np.float32).view(np.uint32)
    texels[tuple(np.transpose(places))] = np.hstack([np.array(words, np.uint32), gain_bits])
    leaves = [node for node, refined in pages.items() if not refined]
    return PageTable(
        texels,
        {row: node for node, row in rows.items()},
        [max(key.level for layer, key in leaves if layer == n) for n in range(len(scene.layers))],
        any(resident.encoding.has_nan for residents in loaded.values() for resident in residents),
        _find_boxes(scene, leaves, loaded),
    )


def _to_key(node: Node) -> tuple[int, int, int, int]:
    level, k, j, i = node.key
    return i, j, k, level | (node.layer << 8)


def _assign_rows(pages: Pages, size: int) -> dict[Node, int]:
    hashes = np.array([_to_key(node) for node in pages]) @ _HASH_FACTORS % size
    rows, taken = {}, set()
    for node, row in zip(pages, hashes.tolist(), strict=True):
        while row in taken:
            row = (row + 1) % size
        taken.add(row)
        rows[node] = row
    return rows


def _find_boxes(scene: Scene, leaves: list[Node], loaded: dict[Node, list[Resident]]) -> Floats:
    """Return a box around the visible part of each leaf, or all of a leaf that is not loaded."""
    corners = []
    for layer, (channel, *_) in enumerate(scene.layers):
        spans = {
            node.key: span
            for node in leaves
            if node.layer == layer
            and (span := loaded[node][0].visible if node in loaded else _WHOLE_BRICK) is not None
        }
        keys = np.array(list(spans), np.int64).reshape(-1, 4)
        boxes = channel.pyramid.boxes(keys, np.reshape(list(spans.values()), (-1, 2, 3)))
        corners.append(channel.pyramid.get_world_corners(boxes))
    return np.concatenate(corners)
