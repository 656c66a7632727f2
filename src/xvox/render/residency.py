"""Track which bricks are in the atlas, and load the missing ones on background threads."""

import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from xvox.concurrency.cancellation import Cancelled, CancelScope
from xvox.concurrency.pools import CORES, get_pool
from xvox.multiscale.chunks import BrickKey
from xvox.render.atlas import Atlas, SlotAllocator
from xvox.render.encode import Encoding, Visibility, compute_cell_maps, encode
from xvox.render.scene import Channel, Node, Scene

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")
_Name = tuple[Hashable, BrickKey]  # a channel's name, and one of its bricks
_Arrival = tuple[NDArray[Any], Encoding, Visibility | None]  # texels, and fields of `Resident`

_MAX_RUNNING = 16  # bricks that load at once
# Local bricks never wait for a network, and more threads would only fight over the interpreter.
_MAX_RUNNING_LOCALLY = min(CORES + 1, _MAX_RUNNING)
_HELD_PER_RUNNING = 4  # limits the bricks that are loading, or loaded and not yet collected
_GRACE_SECONDS = 0.05  # bricks that have arrived are handed out for this long past a deadline
_BATCH = 32  # bricks whose cells are mapped at a time


class Loader(Generic[K, T]):
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[tuple[K, Callable[[K], T]]] = deque()
        self._running: dict[K, CancelScope] = {}
        self._arrived: dict[K, T | BaseException] = {}
        self._due: set[K] = set()
        self._threads = _MAX_RUNNING
        self._interrupted = False

    def request(
        self,
        keys: Sequence[K],
        load: Callable[[K], T],
        threads: int = _MAX_RUNNING,
        later: Iterable[K] = (),
    ) -> None:
        """Load these bricks in order, and cancel all others, including their reads in flight.

        `collect` does not wait for those that are also in ``later``.
        """
        wanted = set(keys)
        with self._changed:
            self._due, self._threads = wanted.difference(later), threads
            for key in self._running.keys() - wanted:
                self._running.pop(key).cancel()
            self._arrived = {key: value for key, value in self._arrived.items() if key in wanted}
            begun = self._running.keys() | self._arrived.keys()
            self._queue = deque((key, load) for key in keys if key not in begun)
            self._start_more()

    def collect(self, deadline: float | None) -> Iterator[tuple[K, T | OSError]]:
        """Yield each brick or read error as it arrives, until the deadline or an `interrupt`."""
        while True:
            timeout = None if deadline is None else deadline - time.monotonic()
            if timeout is not None and timeout < -_GRACE_SECONDS:
                return
            with self._changed:
                try:
                    self._changed.wait_for(
                        lambda: self._arrived or self._interrupted or not self._due, timeout
                    )
                except KeyboardInterrupt:
                    self.close()
                    raise
                if self._interrupted or not self._arrived:
                    self._interrupted = False
                    return
                key = next(iter(self._arrived))
                outcome = self._arrived.pop(key)
                self._due.discard(key)
                self._start_more()
            if isinstance(outcome, BaseException) and not isinstance(outcome, OSError):
                self.close()
                raise outcome
            yield key, outcome

    @property
    def pending(self) -> int:
        with self._changed:
            return len(self._queue) + len(self._running) + len(self._arrived)

    @property
    def is_waiting(self) -> bool:
        return bool(self._due)

    def interrupt(self) -> None:
        with self._changed:
            self._interrupted = True
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            for scope in self._running.values():
                scope.cancel()
            self._queue, self._running, self._arrived, self._due = deque(), {}, {}, set()

    def _start_more(self) -> None:
        limit = min(self._threads, _HELD_PER_RUNNING * self._threads - len(self._arrived))
        while self._queue and len(self._running) < limit:
            key, load = self._queue.popleft()
            self._running[key] = scope = CancelScope()
            get_pool("bricks", 2 * _MAX_RUNNING).submit(self._run, key, load, scope)

    def _run(self, key: K, load: Callable[[K], T], scope: CancelScope) -> None:
        outcome: T | BaseException
        try:
            outcome = scope.run(load, key)
        except (Exception, Cancelled) as error:
            outcome = error
        with self._changed:
            if self._running.get(key) is scope:
                del self._running[key]
                self._arrived[key] = outcome
                self._start_more()
                self._changed.notify_all()


@dataclass(eq=False)
class Resident:
    slot: int
    encoding: Encoding
    # If the reader substituted invisible voxels, the brick is valid only for this visibility.
    only_for: Visibility | None
    # Only a layer's first channel has these: the inputs of its cell map, and its visible box.
    mapped_for: object = None
    visible: NDArray[np.int64] | None = None


class Residency:
    def __init__(self, atlas: Atlas) -> None:
        self.atlas = atlas
        self.slots = SlotAllocator(atlas.capacity)
        self.loader = Loader[_Name, _Arrival]()
        self.loads = 0
        self._residents: dict[int, Resident] = {}

    def __len__(self) -> int:
        return len(self._residents)

    def grow(self, wanted: int, budget: int) -> None:
        self.atlas.raise_capacity(wanted, budget)
        self.slots.extend(self.atlas.capacity)

    def get_residents(self, scene: Scene, node: Node) -> list[Resident] | None:
        """Return the brick of each channel, or None if one is missing. They may be outdated."""
        found = []
        for channel in scene.layers[node.layer]:
            slot = self.slots.get((channel.name, node.key))
            if slot is None or slot not in self._residents:
                return None
            found.append(self._residents[slot])
        return found

    def is_current(self, scene: Scene, node: Node) -> bool:
        found = self.get_residents(scene, node)
        return found is not None and all(map(_suits, found, scene.visibilities[node.layer]))

    def touch(self, scene: Scene, nodes: Iterable[Node]) -> None:
        self.slots.touch(_list_names(scene, nodes))

    def reserve(self, scene: Scene, nodes: Iterable[Node]) -> None:
        """Assign slots up front. Rounding differs by slot, so arrival order must not decide."""
        self.slots.reserve(_list_names(scene, nodes))

    def request(self, scene: Scene, nodes: Sequence[Node], later: Collection[Node]) -> None:
        """Start loading these bricks, and cancel all others. First `touch` those that must stay.

        `receive` does not wait for those that are also in ``later``.
        """
        self.touch(scene, nodes)
        jobs: dict[_Name, tuple[Channel, Visibility, bool]] = {}
        for layer, key in nodes:
            channels = zip(scene.layers[layer], scene.visibilities[layer], strict=True)
            for channel, visibility in channels:
                name = (channel.name, key)
                if (slot := self.slots.get(name)) is None:
                    slot = self.slots.take(name)
                    self._residents.pop(slot, None)
                if slot not in self._residents or not _suits(self._residents[slot], visibility):
                    jobs[name] = channel, visibility, scene.rgb or channel.recode is not None
        norm16 = self.atlas.norm16

        def load(name: _Name) -> _Arrival:
            channel, visibility, needs_all = jobs[name]
            shows = None if needs_all else visibility.shows
            voxels, exact = channel.pyramid.read_brick(name[1], shows)
            voxels = voxels if channel.recode is None else channel.recode(voxels)
            texels, encoding = encode(voxels, visibility.window, norm16)
            # These texels suit every window, so the voxels will not be read again.
            if encoding.lossless and channel.recode is None:
                channel.pyramid.release_brick(name[1])
            return texels, encoding, None if exact else visibility

        threads = _MAX_RUNNING_LOCALLY if is_local(scene) else _MAX_RUNNING
        self.loader.request(list(jobs), load, threads, _list_names(scene, later))

    def receive(self, deadline: float | None) -> dict[_Name, OSError]:
        """Upload bricks until all have arrived or the time is up. Return the read errors."""
        failures = {}
        for name, outcome in self.loader.collect(deadline):
            if isinstance(outcome, OSError):
                failures[name] = outcome
            elif (slot := self.slots.get(name)) is not None:
                if not self.atlas.has_slot(slot):
                    self.atlas.grow(len(self.slots), self._residents)
                self.atlas.write(self.atlas.texels, slot, outcome[0])
                self._residents[slot] = Resident(slot, *outcome[1:])
                self.loads += 1
        return failures

    def map_cells(self, bricks: list[list[Resident]], visibilities: tuple[Visibility, ...]) -> None:
        """Update stale cell maps. A brick's channels share one map, in the slot of the first."""
        stale = []
        for channels in bricks:
            encodings = [resident.encoding for resident in channels]
            if channels[0].mapped_for != (visibilities, encodings):
                stale.append((channels[0], encodings))
        for start in range(0, len(stale), _BATCH):
            batch = stale[start : start + _BATCH]
            maps = compute_cell_maps([encodings for _, encodings in batch], visibilities)
            for (first, encodings), (cells, visible) in zip(batch, maps, strict=True):
                self.atlas.write(self.atlas.cells, first.slot, cells)
                first.mapped_for, first.visible = (visibilities, encodings), visible


def is_local(scene: Scene) -> bool:
    return all(channel.pyramid.is_local for layer in scene.layers for channel in layer)


def _list_names(scene: Scene, nodes: Iterable[Node]) -> Iterable[_Name]:
    return ((channel.name, key) for layer, key in nodes for channel in scene.layers[layer])


def _suits(resident: Resident, visibility: Visibility) -> bool:
    return resident.encoding.suits(visibility.window) and resident.only_for in (None, visibility)
