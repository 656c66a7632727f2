"""Keep the bricks of a plan in the atlas, each with a current distance map."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.bricks.layout import BrickKey
from xvox.bricks.loader import Loader
from xvox.bricks.plan import Plan
from xvox.bricks.pyramid import BrickPyramid
from xvox.geometry.affines import Floats
from xvox.render.atlas import Atlas
from xvox.render.distance import Visibility, chebyshev_distances, visible_cells, visible_span
from xvox.render.encode import Encoding, encode
from xvox.render.page_table import Page
from xvox.render.slots import Slots

_BATCH = 64  # bricks whose staging copies are held at a time

# Texels, their meaning, and the visibility for which alone they will do, if there is one.
_Loaded = tuple[NDArray[Any], Encoding, Visibility | None]


class Residency:
    def __init__(self, pyramid: BrickPyramid, atlas: Atlas) -> None:
        self._pyramid, self._atlas = pyramid, atlas
        self.slots = Slots(atlas.capacity, pinned=pyramid.coarsest)
        self.loader = Loader[_Loaded]()
        self.loads = 0
        self.failures: dict[BrickKey, OSError] = {}
        self._encodings: dict[int, Encoding] = {}
        self._only_for: dict[int, Visibility | None] = {}
        # For each slot whose distance map is current: the voxels that hold all that is visible.
        self._visible: dict[int, NDArray[np.int64] | None] = {}
        self._mapped_for: Visibility | None = None

    def __len__(self) -> int:
        return len(self._encodings)

    def forgive(self) -> None:
        """Let bricks that have failed be tried again."""
        self.failures = {}
        self._pyramid.cache.forgive()

    def load(self, plan: Plan, visibility: Visibility) -> bool:
        """Whether the plan's bricks are all resident. False if some failed, or on interruption."""

        def fetch(key: BrickKey) -> _Loaded:
            voxels, exact = self._pyramid.read_brick(key, visibility.shows)
            return *encode(
                voxels, visibility.window, self._atlas.norm16
            ), None if exact else visibility

        self.slots.touch(plan.bricks)
        missing = [key for key in plan.bricks if not self._has(key, visibility)]
        # Filtering rounds a little differently in each slot, so arrival must not choose them.
        for key in missing:
            self._encodings.pop(self.slots.take(key), None)
        self.loader.want(missing, fetch)
        for key, outcome in self.loader.arrivals():
            if isinstance(outcome, OSError):
                self.failures[key] = outcome
            else:
                self._put(key, *outcome)
        return all(self._has(key, visibility) for key in plan.bricks)

    def _has(self, key: BrickKey, visibility: Visibility) -> bool:
        if key not in self.slots or self.slots[key] not in self._encodings:
            return False
        slot = self.slots[key]
        return self._encodings[slot].suits(visibility.window) and self._only_for[slot] in (
            None,
            visibility,
        )

    def _put(
        self, key: BrickKey, texels: NDArray[Any], encoding: Encoding, only_for: Visibility | None
    ) -> None:
        slot = self.slots[key]
        self._encodings[slot], self._only_for[slot] = encoding, only_for
        self._visible.pop(slot, None)
        self._atlas.write(self._atlas.texels, slot, texels)
        self.loads += 1
        if self.loads % _BATCH == 0:
            self._atlas.flush()

    def pages(self, plan: Plan, visibility: Visibility) -> list[Page]:
        """Describe every brick of a plan that is loaded."""
        slots = [self.slots[key] for key in plan.bricks]
        self._map_distances(slots, visibility)
        return [
            Page(
                key,
                self._atlas.place(slot),
                key in plan.refined,
                *self._encodings[slot].windowing(visibility.window),
            )
            for key, slot in zip(plan.bricks, slots, strict=True)
        ]

    def visible_boxes(self, plan: Plan) -> Floats:
        """Boxes in level 0 around all that the latest `pages` found visible."""
        spans = {key: self._visible[self.slots[key]] for key in plan.drawn}
        shown = {key: span for key, span in spans.items() if span is not None}
        keys = np.array(list(shown), np.int64).reshape(-1, 4)
        return self._pyramid.boxes(keys, np.reshape(list(shown.values()), (-1, 2, 3)))

    def _map_distances(self, slots: list[int], visibility: Visibility) -> None:
        if self._mapped_for != visibility:
            self._mapped_for, self._visible = visibility, {}
        for batch in _batches([slot for slot in slots if slot not in self._visible]):
            cells = visible_cells([self._encodings[slot] for slot in batch], visibility)
            for slot, distances in zip(batch, chebyshev_distances(cells), strict=True):
                self._atlas.write(self._atlas.distances, slot, distances)
                self._visible[slot] = visible_span(distances)


def _batches(items: list[Any]) -> Iterator[list[Any]]:
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))
