"""Draw scenes: load their bricks into one atlas, cast rays, and recover from device faults."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from xvox._compat.wgpu import is_loss_error, is_lost, is_memory_error
from xvox.geometry.camera import Projection
from xvox.render.atlas import SLOT_BYTES, Atlas
from xvox.render.device import (
    DroppedWorkError,
    discard_device,
    find_device,
    get_device,
    require_own_driver,
)
from xvox.render.page_table import PageTable, build_page_table
from xvox.render.raycast import Marcher, Trace
from xvox.render.refinement import Pages, Refinement, build_trees, collect_pages
from xvox.render.residency import Residency
from xvox.render.scene import Hit, Node, Picture, Scene

# A scouting pass only finds out which bricks rays enter. It casts a ray for every fourth pixel,
# but at least 48 along each side of the picture.
_SCOUT_SPACING, _MIN_SCOUTS = 4, 48
_MAX_FAULTS = 3  # device faults in a row before the error reaches the caller

T = TypeVar("T")


class Renderer:
    """Draws scenes. Only one thread may use it at a time, but any thread may call `interrupt`.

    ``free_memory`` is called when the device is full, and returns whether it freed any.
    """

    def __init__(self, wanted_slots: int, memory: int, free_memory: Callable[[], bool]) -> None:
        self._wanted_slots, self._memory, self._free_memory = wanted_slots, memory, free_memory
        self._device: Any = None
        self._refinement: Refinement | None = None
        self._is_open = self._scouted = self._settled = False
        self._faults = self._page_count = 0
        self.levels_drawn: list[int] = []
        self.failures: list[OSError] = []  # one for each brick that the latest picture lacks
        self.shows_preview = False  # true if a coarse level stands in for a computed array
        self._run_with_recovery(lambda: None)  # opens the device

    def _open(self) -> None:
        self._device = get_device()
        self._atlas = Atlas(self._device, self._wanted_slots, self._memory)
        self._residency = Residency(self._atlas)
        self._is_open = True
        self.marcher = Marcher(self._atlas)

    def grow(self, wanted_slots: int) -> None:
        """Enlarge the atlas if it has fewer slots and ``memory`` allows. Its bricks are kept."""
        if wanted_slots > self._wanted_slots:
            self._wanted_slots, self._refinement = wanted_slots, None
            self._run_with_recovery(lambda: self._residency.grow(wanted_slots, self._memory))

    def _run_with_recovery(self, work: Callable[[], T]) -> T:
        """Call ``work``. After a device fault, call it again with a new, empty atlas."""
        while True:
            try:
                if not self._is_open:
                    self._open()
                return work()
            except Exception as error:
                if not self._recover(error):
                    raise

    def _recover(self, error: Exception) -> bool:
        """Prepare for another attempt. Return False if the device did not cause the error."""
        lost = is_loss_error(error) or (self._device is not None and is_lost(self._device))
        full = not lost and is_memory_error(error)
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
            size = min(self._wanted_slots * SLOT_BYTES, self._memory)
            raise MemoryError(
                f"The graphics device has no room to draw with an atlas of {size / 2**20:.0f} MiB. "
                "Pass a smaller memory= or size=, or close other programs that use the device."
            ) from error
        raise RuntimeError(
            f"The graphics device {'was lost' if lost else 'dropped its work'} repeatedly. "
            "Update its driver, or choose another adapter with WGPUPY_WGPU_ADAPTER_NAME."
        ) from error

    def render_final(self, scene: Scene, deadline: float | None = None) -> Picture | None:
        """Load and draw the scene. Return None if interrupted or late; another call resumes."""
        picture = self._run_with_recovery(lambda: self._settle(scene, deadline))
        if picture is not None:
            self._faults = 0
        return picture

    def _settle(self, scene: Scene, deadline: float | None) -> Picture | None:
        """Alternate loading and casting rays, until the rays enter no brick that can be added."""
        refinement = self._get_refinement(scene)
        view = scene.projection
        while self._receive(refinement, deadline):
            pages = refinement.list_pages()
            missing = {node for node in pages if pages[node] is None and refinement.can_load(node)}
            size = view.size if self._scouted or not missing else _choose_scouting_size(view.size)
            table = self._build_table(scene, pages)
            if is_final := size == view.size:
                trace = self.marcher.trace(scene, view, table)
            else:
                # Lighting takes most of a ray's time, and does not change its path.
                trace = self.marcher.trace(replace(scene, shading=False), view.resize(size), table)
            self._scouted = not refinement.request_next(missing.intersection(trace.entered), pages)
            if self._scouted and is_final:
                self._settled = True
                # Bricks are also loaded ahead of the rays, which may turn out not to need them.
                failures = refinement.failures
                self.failures = [failures[node] for node in trace.entered if node in failures]
                drawn = _list_drawn(trace, pages)
                self.levels_drawn = sorted({key.level for layer, key in drawn if not layer})
                self.shows_preview = any(
                    key.level and scene.layers[layer][0].pyramid.is_preview for layer, key in drawn
                )
                return trace.picture
            if deadline is not None and time.monotonic() > deadline:
                break
        return None

    def _get_refinement(self, scene: Scene) -> Refinement:
        if self._refinement is None or self._refinement.scene is not scene:
            self._refinement = Refinement(scene, self._residency)
            self._scouted = self._settled = False
        return self._refinement

    def _receive(self, refinement: Refinement, deadline: float | None) -> bool:
        try:
            return refinement.receive(deadline)
        except BaseException:
            self._refinement = None
            raise

    def forget_failures(self) -> None:
        """Make the next `render_final` retry the bricks that could not be read."""
        if self._refinement is not None and self._refinement.failures:
            self._refinement = None

    def is_settled(self, scene: Scene) -> bool:
        """Return whether `render_final` has finished this scene, and its bricks are loaded."""
        return self._settled and self._refinement is not None and self._refinement.scene is scene

    def render_jittered(self, scene: Scene, phase: float) -> Picture:
        """Draw a settled scene again, with its samples shifted along the rays by ``phase``."""

        def draw() -> Picture:
            table = self._build_table(scene, self._get_refinement(scene).list_pages())
            return self.marcher.trace(scene, scene.projection, table, phase).picture

        return self._redraw(scene, draw)

    def render_preview(self, scene: Scene) -> Picture | None:
        """Draw the bricks that are in the atlas. Return None if even the coarsest are missing."""
        trace = self._run_with_recovery(lambda: self._trace_resident(scene, scene.projection))
        return None if trace is None else trace.picture

    def pick(self, scene: Scene, ray: Projection) -> Hit | None:
        trace = self._redraw(scene, lambda: self._trace_resident(scene, ray, picking=True))
        return None if trace is None else trace.hit

    def _redraw(self, scene: Scene, draw: Callable[[], T]) -> T:
        """Call ``draw``. If a fault empties the atlas, first load a settled scene again."""
        was_settled = self.is_settled(scene)

        def work() -> T:
            while was_settled and not self.is_settled(scene):
                self._settle(scene, None)
            return draw()

        result = self._run_with_recovery(work)
        self._faults = 0
        return result

    def _trace_resident(
        self, scene: Scene, view: Projection, picking: bool = False
    ) -> Trace | None:
        if (pages := self._list_resident_pages(scene)) is None:
            return None
        return self.marcher.trace(scene, view, self._build_table(scene, pages), picking=picking)

    def _list_resident_pages(self, scene: Scene) -> Pages | None:
        trees = build_trees(scene)
        pages = collect_pages(trees, lambda node: bool(self._residency.get_residents(scene, node)))
        roots = [Node(layer, tree.root) for layer, tree in enumerate(trees)]
        return None if any(pages[root] is None for root in roots) else pages

    def _build_table(self, scene: Scene, pages: Pages) -> PageTable:
        self._residency.touch(scene, (node for node in pages if pages[node] is not None))
        table = build_page_table(scene, pages, self._residency)
        self._page_count = len(table.texels)
        return table

    def interrupt(self) -> None:
        self._residency.loader.interrupt()

    def list_loaded_nodes(self) -> list[Node]:
        """Return the bricks that the latest scene is drawn from."""
        pages = {} if self._refinement is None else self._refinement.list_pages()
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
    def collect_stats(renderer: "Renderer | None") -> dict[str, Any]:
        """Return the figures for ``View.stats``, which are 0 for a view without a renderer."""
        require_own_driver()
        device = find_device() if renderer is None else renderer._device
        getters: dict[str, Callable[[Renderer], int]] = {
            "atlas_bytes": lambda self: self.atlas_bytes,
            "atlas_slots": lambda self: self._atlas.capacity,
            "page_table_entries": lambda self: self._page_count,
            "resident_bricks": lambda self: len(self._residency),
            "loaded_bricks": lambda self: self.loads,
            "loading_bricks": lambda self: self._residency.loader.pending,
            "evicted_bricks": lambda self: self._residency.slots.evictions,
            "limited_by_memory": lambda self: bool(self._refinement and self._refinement.limited),
        }
        figures = {name: 0 if renderer is None else get(renderer) for name, get in getters.items()}
        return {"adapter": device and device.adapter.info["device"], **figures}

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._refinement = None
            self._residency.loader.close()
            self._atlas.close()


def _choose_scouting_size(size: tuple[int, int]) -> tuple[int, int]:
    factor = min(max(1 / _SCOUT_SPACING, _MIN_SCOUTS / min(size)), 1)
    return math.ceil(size[0] * factor), math.ceil(size[1] * factor)


def _list_drawn(trace: Trace, pages: Pages) -> list[Node]:
    """List the bricks in use. Leaves count even if they are empty and got no rays."""
    drawn = {*trace.entered, *(node for node in pages if pages[node] is False)}
    return [node for node in drawn if pages[node] is not None]
