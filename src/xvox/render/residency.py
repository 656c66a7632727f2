"""Load the bricks that are wanted now, in order, in the background.
The bricks in the atlas: loading them, and keeping their distance maps current.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from xvox.concurrency.cancellation import Cancelled, CancelScope
from xvox.concurrency.pools import pool
from xvox.multiscale.chunks import BrickKey
from xvox.render.atlas import Atlas, SlotAllocator
from xvox.render.encode import Encoding, Visibility, compute_cell_maps, encode
from xvox.render.scene import Channel, Node, Scene

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

_AT_ONCE = 16
_OVERTIME = 0.05  # seconds past a deadline in which bricks that are there are still taken
_MAX_HELD = 64  # loaded or loading, and not yet taken

_BATCH = 64  # bricks whose cells are mapped at a time

_Name = tuple[Hashable, BrickKey]


class Loader(Generic[K, T]):
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[tuple[K, Callable[[K], T]]] = deque()
        self._running: dict[K, CancelScope] = {}
        self._arrived: dict[K, T | BaseException] = {}
        self._interrupted = False

    def request(self, keys: Sequence[K], load: Callable[[K], T]) -> None:
        """Bricks that were wanted before and are not now are called off, with their requests."""
        wanted = set(keys)
        with self._changed:
            for key in self._running.keys() - wanted:
                self._running.pop(key).cancel()
            self._arrived = {key: one for key, one in self._arrived.items() if key in wanted}
            begun = self._running.keys() | self._arrived.keys()
            self._queue = deque((key, load) for key in keys if key not in begun)
            self._start_more()

    def arrivals(self, deadline: float | None) -> Iterator[tuple[K, T | OSError]]:
        """Each wanted brick as it comes, or why it cannot be read. `interrupt` ends it early."""
        while True:
            patience = None if deadline is None else deadline - time.monotonic()
            if patience is not None and patience < -_OVERTIME:
                return
            with self._changed:
                try:
                    self._changed.wait_for(
                        lambda: self._arrived or self._interrupted or not self._running, patience
                    )
                except KeyboardInterrupt:
                    self.close()
                    raise
                if self._interrupted or not self._arrived:
                    self._interrupted = False
                    return
                outcome = self._arrived.pop(key := next(iter(self._arrived)))
                self._start_more()
            if isinstance(outcome, BaseException) and not isinstance(outcome, OSError):
                self.close()
                raise outcome
            yield key, outcome

    @property
    def pending(self) -> int:
        with self._changed:
            return len(self._queue) + len(self._running) + len(self._arrived)

    def interrupt(self) -> None:
        with self._changed:
            self._interrupted = True
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            for errand in self._running.values():
                errand.cancel()
            self._queue, self._running, self._arrived = deque(), {}, {}

    def _start_more(self) -> None:
        while self._queue and len(self._running) < min(_AT_ONCE, _MAX_HELD - len(self._arrived)):
            key, load = self._queue.popleft()
            self._running[key] = errand = CancelScope()
            pool("bricks", 2 * _AT_ONCE).submit(self._run, key, load, errand)

    def _run(self, key: K, load: Callable[[K], T], errand: CancelScope) -> None:
        outcome: T | BaseException
        try:
            outcome = errand.run(load, key)
        except (Exception, Cancelled) as error:
            outcome = error
        with self._changed:
            if self._running.get(key) is errand:
                del self._running[key]
                self._arrived[key] = outcome
                self._start_more()
                self._changed.notify_all()


@dataclass(eq=False)
class Resident:
    slot: int
    encoding: Encoding
    # If some voxels were stood in for: what made them invisible.
    only_for: Visibility | None
    # Of a layer's first channel: what its cells were mapped for, and a box around the visible.
    mapped_for: object = None
    visible: NDArray[np.int64] | None = None


_Arrival = tuple[NDArray[Any], Encoding, Visibility | None]


class Residency:
    def __init__(self, atlas: Atlas) -> None:
        self.atlas, self.slots = atlas, SlotAllocator(atlas.capacity)
        self.loader = Loader[_Name, _Arrival]()
        self.loads = 0
        self._residents: dict[int, Resident] = {}

    def __len__(self) -> int:
        return len(self._residents)

    def residents(self, scene: Scene, node: Node) -> list[Resident] | None:
        """One for each channel, if all are there; though perhaps loaded for another window."""
        found = []
        for channel in scene.layers[node.layer]:
            slot = self.slots.get((channel.name, node.key))
            if slot is None or slot not in self._residents:
                return None
            found.append(self._residents[slot])
        return found

    def is_current(self, scene: Scene, node: Node) -> bool:
        found = self.residents(scene, node)
        return found is not None and all(map(_suits, found, scene.visibilities[node.layer]))

    def touch(self, scene: Scene, nodes: Iterable[Node]) -> None:
        self.slots.touch(_names(scene, nodes))

    def reserve(self, scene: Scene, nodes: Iterable[Node]) -> None:
        """Filtering rounds a little differently in each slot, so loading must not choose it."""
        self.slots.reserve(_names(scene, nodes))

    def request(self, scene: Scene, nodes: Sequence[Node]) -> None:
        """Start loading these, and call off all others. Touch what must stay first."""
        self.touch(scene, nodes)
        jobs: dict[_Name, tuple[Channel, Visibility, bool]] = {}
        for layer, key in nodes:
            for channel, visibility in zip(
                scene.layers[layer], scene.visibilities[layer], strict=True
            ):
                if (slot := self.slots.get(name := (channel.name, key))) is None:
                    self._residents.pop(slot := self.slots.take(name), None)
                if slot not in self._residents or not _suits(self._residents[slot], visibility):
                    jobs[name] = channel, visibility, scene.rgb or channel.recode is not None
        norm16 = self.atlas.norm16

        def load(name: _Name) -> _Arrival:
            channel, visibility, needs_all = jobs[name]
            voxels, exact = channel.pyramid.read_brick(
                name[1], None if needs_all else visibility.shows
            )
            voxels = voxels if channel.recode is None else channel.recode(voxels)
            return *encode(voxels, visibility.window, norm16), None if exact else visibility

        self.loader.request(list(jobs), load)

    def receive(self, deadline: float | None) -> dict[_Name, OSError]:
        """Take in bricks until all have come or the time is up. Returns those that failed."""
        failures = {}
        for name, outcome in self.loader.arrivals(deadline):
            if isinstance(outcome, OSError):
                failures[name] = outcome
            elif (slot := self.slots.get(name)) is not None:
                self.atlas.write(self.atlas.texels, slot, outcome[0])
                self._residents[slot] = Resident(slot, *outcome[1:])
                self.loads += 1
        return failures

    def map_cells(self, bricks: list[list[Resident]], visibilities: tuple[Visibility, ...]) -> None:
        """The channels of a brick share one map, in the slot of the first."""

        def purpose(channels: list[Resident]) -> object:
            return visibilities, [one.encoding for one in channels]

        stale = [channels for channels in bricks if channels[0].mapped_for != purpose(channels)]
        for start in range(0, len(stale), _BATCH):
            batch = stale[start : start + _BATCH]
            maps = compute_cell_maps(
                [[one.encoding for one in channels] for channels in batch], visibilities
            )
            for channels, (cells, visible) in zip(batch, maps, strict=True):
                self.atlas.write(self.atlas.cells, channels[0].slot, cells)
                channels[0].mapped_for, channels[0].visible = purpose(channels), visible


def _names(scene: Scene, nodes: Iterable[Node]) -> Iterable[_Name]:
    return ((one.name, key) for layer, key in nodes for one in scene.layers[layer])


def _suits(resident: Resident, visibility: Visibility) -> bool:
    return resident.encoding.suits(visibility.window) and resident.only_for in (None, visibility)
