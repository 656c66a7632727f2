"""Keep the bricks of a plan in the atlas, each with a current distance map."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.bricks.layout import BrickKey
from xvox.bricks.plan import Plan
from xvox.bricks.pyramid import BrickPyramid
from xvox.geometry.affines import Floats
from xvox.geometry.window import Window
from xvox.render.atlas import Atlas
from xvox.render.distance import chebyshev_distances, visible_cells, visible_span
from xvox.render.encode import Encoding, encode
from xvox.render.page_table import Page
from xvox.render.slots import Slots

_READERS = 8
_BATCH = 64  # bricks held outside the atlas at a time


class Residency:
    def __init__(self, pyramid: BrickPyramid, atlas: Atlas) -> None:
        self._pyramid, self._atlas = pyramid, atlas
        self.slots = Slots(atlas.capacity, pinned=pyramid.coarsest)
        self.loads = 0
        self._encodings: dict[int, Encoding] = {}
        # For each slot whose distance map is current: the voxels that hold all that is visible.
        self._visible: dict[int, NDArray[np.int64] | None] = {}
        self._mapped_for: tuple[Window, bytes] | None = None

    def pages(self, plan: Plan, window: Window, visible_entries: NDArray[np.bool_]) -> list[Page]:
        """Load what is missing, and describe every brick of the plan."""
        self._load(plan.bricks, window)
        slots = [self.slots[key] for key in plan.bricks]
        self._map_distances(slots, window, visible_entries)
        return [
            Page(
                key,
                self._atlas.place(slot),
                key in plan.refined,
                *self._encodings[slot].windowing(window),
            )
            for key, slot in zip(plan.bricks, slots, strict=True)
        ]

    def visible_boxes(self, plan: Plan) -> Floats:
        """Boxes in level 0 around all that the latest `pages` found visible."""
        spans = {key: self._visible[self.slots[key]] for key in plan.drawn}
        shown = {key: span for key, span in spans.items() if span is not None}
        keys = np.array(list(shown), np.int64).reshape(-1, 4)
        return self._pyramid.boxes(keys, np.reshape(list(shown.values()), (-1, 2, 3)))

    def _load(self, keys: Sequence[BrickKey], window: Window) -> None:
        def fetch(key: BrickKey) -> tuple[NDArray[Any], Encoding]:
            return encode(self._pyramid.read_brick(key), window, self._atlas.norm16)

        self.slots.touch(keys)
        missing = [
            key
            for key in keys
            if key not in self.slots or not self._encodings[self.slots[key]].suits(window)
        ]
        # Coarse first; then in storage order, so that neighbours find their chunks cached.
        missing.sort(key=lambda key: (-key.level, key))
        with ThreadPoolExecutor(_READERS) as pool:
            for batch in _batches(missing):
                for key, (texels, encoding) in zip(batch, pool.map(fetch, batch), strict=True):
                    slot = self.slots.take(key)
                    self._encodings[slot] = encoding
                    self._visible.pop(slot, None)
                    self._atlas.write(self._atlas.texels, slot, texels)
                    self.loads += 1
                self._atlas.flush()

    def _map_distances(
        self, slots: list[int], window: Window, visible_entries: NDArray[np.bool_]
    ) -> None:
        if self._mapped_for != (wanted := (window, visible_entries.tobytes())):
            self._mapped_for, self._visible = wanted, {}
        for batch in _batches([slot for slot in slots if slot not in self._visible]):
            cells = visible_cells(
                [self._encodings[slot] for slot in batch], window, visible_entries
            )
            for slot, distances in zip(batch, chebyshev_distances(cells), strict=True):
                self._atlas.write(self._atlas.distances, slot, distances)
                self._visible[slot] = visible_span(distances)


def _batches(items: list[Any]) -> Iterator[list[Any]]:
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))
