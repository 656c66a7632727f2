"""A view's renderer and caches, which are given up while newer views need the memory."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator

from xvox.render.atlas import SLOT_BYTES
from xvox.render.device import is_driver_inherited, require_own_driver
from xvox.render.renderer import Renderer
from xvox.render.scene import MAX_CHANNELS
from xvox.scene.panels import PanelLayout
from xvox.scene.volume import VolumeLayer

# For all views together. The one in use keeps its own, whatever its size.
MAX_ATLASES, MAX_ATLAS_BYTES = 4, 2**30

# Those that have a renderer, the one used last at the end.
_ACTIVE: "weakref.WeakKeyDictionary[RendererLease, None]" = weakref.WeakKeyDictionary()
_active_lock = threading.Lock()


class RendererLease:
    def __init__(self, subject: VolumeLayer, on_release: Callable[[], None]) -> None:
        self._subject, self._on_release = subject, on_release
        self._lock = threading.RLock()
        self.renderer: Renderer | None = None
        self._made_for: tuple[int, int] | None = None

    @contextlib.contextmanager
    def using(self, layout: PanelLayout) -> Iterator[Renderer]:
        require_own_driver()  # before the lock, which a thread of a fork's parent may hold
        with self._lock:
            slots, memory = needs = self._slots_wanted(layout), layout.settings.memory_bytes
            if self.renderer is None or needs != self._made_for:
                Renderer.require_room(layout.panels[0].scene, memory)
                self._close_renderer()
                _make_room(self, min(slots * SLOT_BYTES, memory))
                # The reference is weak, so that a view's memory goes with its last reference.
                free_memory = functools.partial(_release_others, weakref.ref(self))
                self.renderer, self._made_for = Renderer(slots, memory, free_memory), needs
            with _active_lock:
                _ACTIVE.pop(self, None)
                _ACTIVE[self] = None
            _make_room(self, self.renderer.atlas_bytes)
            yield self.renderer

    def _slots_wanted(self, layout: PanelLayout) -> int:
        subject, scene = self._subject, layout.panels[0].scene
        channels = min(len(subject.channels), MAX_CHANNELS)
        slots = scene.channels[0].pyramid.brick_count * channels * subject.times
        if layout.labels is not None and scene.labels is not None:
            slots += scene.labels.pyramid.brick_count * layout.labels.volumes
        return slots

    def interrupt(self) -> None:
        if (renderer := self.renderer) and not is_driver_inherited():
            renderer.interrupt()

    def release(self, wait: bool = True) -> bool:
        """Return whether the memory was freed. The next use makes everything again."""
        if is_driver_inherited() or not self._lock.acquire(wait):
            return False
        try:
            self._close_renderer()
            self._subject.release()
            self._on_release()
            with _active_lock:
                _ACTIVE.pop(self, None)
        finally:
            self._lock.release()
        return True

    def _close_renderer(self) -> None:
        if self.renderer is not None:
            self.renderer.close()
            self.renderer = None


def _others(stage: RendererLease | None) -> list[RendererLease]:
    """List the other stages that have a renderer, the one used last first."""
    with _active_lock:
        return [other for other in _ACTIVE if other is not stage][::-1]


def _make_room(stage: RendererLease, atlas_bytes: int) -> None:
    """Release the idle stages that do not fit beside this one."""
    total = atlas_bytes
    for count, other in enumerate(_others(stage), start=2):
        total += renderer.atlas_bytes if (renderer := other.renderer) else 0
        if count > MAX_ATLASES or total > MAX_ATLAS_BYTES:
            other.release(wait=False)


def _release_others(stage: "weakref.ref[RendererLease]") -> bool:
    """Release every idle stage, and return whether there was one."""
    return sum(other.release(wait=False) for other in _others(stage())) > 0
