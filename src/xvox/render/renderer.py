"""Draw scenes from one atlas, which is made again if the device fails."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from xvox.geometry.camera import Projection
from xvox.render.atlas import SLOT_BYTES, Atlas
from xvox.render.device import (
    DroppedWorkError,
    discard_device,
    is_lost,
    reports_loss,
    reports_no_memory,
    require_own_driver,
    shared_device,
)
from xvox.render.page_table import PageTable
from xvox.render.raycast import Hit, Marcher, Trace
from xvox.render.refinement import Pages, Search, pages_of, trees_of
from xvox.render.residency import Residency
from xvox.render.scene import Node, Picture, Scene

# Rays that only scout for bricks are this many pixels apart, unless that leaves too few.
_SCOUT_SPACING, _MIN_SCOUTS = 4, 48
_MAX_FAULTS = 3  # of the device, between two settled pictures

T = TypeVar("T")


class Renderer:
    """One thread at a time may use it, but any may `interrupt`.

    ``free_memory`` is called when the device is full, and returns whether it freed any.
    """

    def __init__(self, wanted_slots: int, memory: int, free_memory: Callable[[], bool]) -> None:
        self._needs, self._free_memory = (wanted_slots, memory), free_memory
        self._device: Any = None
        self._is_open, self._faults = False, 0
        self._search: Search | None = None
        self._scouted = False
        self._settled = False
        self.levels_drawn: list[int] = []
        self._page_count = 0
        self._recovering(lambda: None)

    def _open(self) -> None:
        self._device = shared_device()
        self._atlas = Atlas(self._device, *self._needs)
        self._residency, self._is_open = Residency(self._atlas), True
        self.marcher = Marcher(self._atlas)

    def _recovering(self, work: Callable[[], T]) -> T:
        """Do ``work``. After a fault of the device, do it again with an empty atlas."""
        while True:
            try:
                if not self._is_open:
                    self._open()
                return work()
            except Exception as error:
                if not self._recover(error):
                    raise

    def _recover(self, error: Exception) -> bool:
        """Prepare another try. Return False if the device is not at fault."""
        lost = reports_loss(error) or (self._device is not None and is_lost(self._device))
        full = not lost and reports_no_memory(error)
        if not (lost or full or isinstance(error, DroppedWorkError)):
            return False
        self.close()
        if lost:
            discard_device(self._device)
        self._faults += 1
        if self._faults < _MAX_FAULTS and (not full or self._free_memory()):
            return True
        self._faults = 0
        if full:
            size = min(self._needs[0] * SLOT_BYTES, self._needs[1])
            raise MemoryError(
                f"The graphics device has no room to draw with an atlas of {size / 2**20:.0f} MiB. "
                "Pass a smaller memory= or size=, or close other programs that use the device."
            ) from error
        raise RuntimeError(
            f"The graphics device {'was lost' if lost else 'dropped its work'} repeatedly. "
            "Update its driver, or choose another adapter with WGPUPY_WGPU_ADAPTER_NAME."
        ) from error

    def render_final(self, scene: Scene, deadline: float | None = None) -> Picture | None:
        """Load what the scene needs and draw it. None if interrupted or out of time; call again."""
        picture = self._recovering(lambda: self._settle(scene, deadline))
        if picture is not None:
            self._faults = 0
        return picture

    def _settle(self, scene: Scene, deadline: float | None) -> Picture | None:
        search = self._search_for(scene)
        while self._receive(search, deadline):
            pages = search.pages()
            missing = [node for node in pages if pages[node] is None and search.is_open(node)]
            view, final = scene.projection, self._scouted or not missing
            size = view.size if final else _scouting_size(view.size)
            table, final = self._table(scene, pages), size == view.size
            if final:
                trace = self.marcher.trace(scene, view, table)
            else:
                # Light changes no ray's path, and is most of its cost.
                trace = self.marcher.trace(replace(scene, shading=False), view.resized(size), table)
            self._scouted = not search.take_next(set(missing).intersection(trace.entered), pages)
            if self._scouted and final:
                self._settled, self.levels_drawn = True, _levels_drawn(trace, pages)
                return trace.picture
            if deadline is not None and time.monotonic() > deadline:
                break
        return None

    def _search_for(self, scene: Scene) -> Search:
        if self._search is None or self._search.scene is not scene:
            self._search = Search(scene, self._residency)
            self._scouted = self._settled = False
        return self._search

    def _receive(self, search: Search, deadline: float | None) -> bool:
        try:
            return search.receive(deadline)
        except BaseException:
            self._search = None
            raise

    def forget_failures(self) -> None:
        """Let the next `settle` try again the bricks that failed."""
        if self._search is not None and self._search.failures:
            self._search = None

    def is_settled(self, scene: Scene) -> bool:
        return self._settled and self._search is not None and self._search.scene is scene

    def jittered(self, scene: Scene, phase: float) -> Picture:
        """Another pass over a scene that is settled."""

        def draw() -> Picture:
            table = self._table(scene, self._search_for(scene).pages())
            return self.marcher.trace(scene, scene.projection, table, phase).picture

        return self._redrawing(scene, draw)

    def render_preview(self, scene: Scene) -> Picture | None:
        """A picture from the bricks that are resident. None if not even the coarsest are."""
        trace = self._recovering(lambda: self._trace_resident(scene, scene.projection, False))
        return None if trace is None else trace.picture

    def pick(self, scene: Scene, ray: Projection) -> Hit | None:
        trace = self._redrawing(scene, lambda: self._trace_resident(scene, ray, True))
        return None if trace is None else trace.hit

    def _redrawing(self, scene: Scene, draw: Callable[[], T]) -> T:
        """A fault empties the atlas, so a scene that was settled is loaded again first."""
        was_settled = self.is_settled(scene)

        def work() -> T:
            while was_settled and not self.is_settled(scene):
                self._settle(scene, None)
            return draw()

        result = self._recovering(work)
        self._faults = 0
        return result

    def _trace_resident(self, scene: Scene, view: Projection, picking: bool) -> Trace | None:
        if (pages := self._resident_pages(scene)) is None:
            return None
        return self.marcher.trace(scene, view, self._table(scene, pages), picking=picking)

    def _resident_pages(self, scene: Scene) -> Pages | None:
        trees = trees_of(scene)
        pages = pages_of(trees, lambda node: self._residency.residents(scene, node) is not None)
        roots = [Node(layer, tree.root) for layer, tree in enumerate(trees)]
        return None if any(pages[root] is None for root in roots) else pages

    def _table(self, scene: Scene, pages: Pages) -> PageTable:
        self._residency.touch(scene, (node for node in pages if pages[node] is not None))
        table = PageTable.of(scene, pages, self._residency)
        self._page_count = len(table.texels)
        return table

    def interrupt(self) -> None:
        self._residency.loader.interrupt()

    @property
    def failures(self) -> list[OSError]:
        """One for each brick that the latest scene lacks."""
        return [] if self._search is None else list(self._search.failures.values())

    def loaded_nodes(self) -> list[Node]:
        """Those that the latest scene is drawn from."""
        pages = {} if self._search is None else self._search.pages()
        return [node for node in pages if pages[node] is not None]

    @property
    def loads(self) -> int:
        return self._residency.loads

    @property
    def atlas_bytes(self) -> int:
        return self._atlas.capacity * SLOT_BYTES if self._is_open else 0

    @staticmethod
    def require_room(scene: Scene, memory: int) -> None:
        if memory < (needed := sum(map(len, scene.layers)) * SLOT_BYTES):
            raise ValueError(
                f"memory must be at least {needed} bytes, a brick for each layer, not {memory}."
            )

    @staticmethod
    def stats_of(renderer: "Renderer | None") -> dict[str, Any]:
        """A view that has given up its renderer counts nothing."""
        require_own_driver()
        device = shared_device() if renderer is None else renderer._device
        figures: dict[str, Callable[[Renderer], Any]] = {
            "atlas_bytes": lambda one: one.atlas_bytes,
            "atlas_slots": lambda one: one._atlas.capacity,
            "page_table_entries": lambda one: one._page_count,
            "resident_bricks": lambda one: len(one._residency),
            "loaded_bricks": lambda one: one.loads,
            "loading_bricks": lambda one: one._residency.loader.pending,
            "evicted_bricks": lambda one: one._residency.slots.evictions,
            "limited_by_memory": lambda one: one._search is not None and one._search.limited,
        }
        found = {name: 0 if renderer is None else get(renderer) for name, get in figures.items()}
        return {"adapter": device.adapter.info["device"], **found}

    def close(self) -> None:
        if self._is_open:
            self._is_open, self._search = False, None
            self._residency.loader.close()
            self._atlas.close()


def _scouting_size(size: tuple[int, int]) -> tuple[int, int]:
    factor = min(max(1 / _SCOUT_SPACING, _MIN_SCOUTS / min(size)), 1)
    return math.ceil(size[0] * factor), math.ceil(size[1] * factor)


def _levels_drawn(trace: Trace, pages: Pages) -> list[int]:
    """No ray is cast where all is empty, so the finest bricks count without being entered."""
    drawn = {*trace.entered, *(node for node in pages if pages[node] is False)}
    return sorted({node.key.level for node in drawn if not node.layer and pages[node] is not None})
