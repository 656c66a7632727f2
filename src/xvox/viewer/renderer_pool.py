"""Share GPU memory between views. An idle view loses its renderer when others need the room."""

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

# These limits cover all views together. The view in use keeps its atlas, whatever its size.
MAX_ATLASES, MAX_ATLAS_BYTES = 4, 2**30

# The leases that hold memory, from the least to the most recently used.
_ACTIVE: weakref.WeakKeyDictionary["RendererLease", None] = weakref.WeakKeyDictionary()
_active_lock = threading.Lock()


class RendererLease:
    """One view's claim on a renderer, which is made on demand and locked while it is in use."""

    def __init__(self, volume: VolumeLayer, on_release: weakref.ref[Callable[[], None]]) -> None:
        self._volume = volume
        self._on_release = on_release
        self._lock = threading.RLock()
        self.renderer: Renderer | None = None
        self._memory = 0

    @contextlib.contextmanager
    def acquire(self, layout: PanelLayout) -> Iterator[Renderer]:
        require_own_driver()  # Check first: after a fork, the lock may be held for ever.
        with self._lock:
            slots, memory = _count_slots(layout), layout.settings.memory_bytes
            if self.renderer is None or memory != self._memory:
                Renderer.require_room(layout.panels[0].scene, memory)
                self._close_renderer()
                _make_room(self, min(slots * SLOT_BYTES, memory))
                # The reference is weak, so that a view's memory goes with its last reference.
                free_memory = functools.partial(_release_others, weakref.ref(self))
                self.renderer, self._memory = Renderer(slots, memory, free_memory), memory
            self.renderer.grow(slots)
            self.touch()
            yield self.renderer

    def touch(self) -> None:
        """Count the view as in use. One that a browser draws has no atlas, but it has caches."""
        with _active_lock:
            _ACTIVE.pop(self, None)
            _ACTIVE[self] = None
        _make_room(self, self.renderer.atlas_bytes if self.renderer else 0)

    def drop_atlas(self) -> None:
        with self._lock:
            self._close_renderer()

    def interrupt(self) -> None:
        if (renderer := self.renderer) and not is_driver_inherited():
            renderer.interrupt()

    def release(self, wait: bool = True) -> bool:
        """Free the atlas and caches, and return whether that worked. The next use remakes them."""
        if is_driver_inherited() or not self._lock.acquire(wait):
            return False
        try:
            self._close_renderer()
            self._volume.release()
            if callback := self._on_release():
                callback()
            with _active_lock:
                _ACTIVE.pop(self, None)
        finally:
            self._lock.release()
        return True

    def _close_renderer(self) -> None:
        if self.renderer is not None:
            self.renderer.close()
            self.renderer = None


def _count_slots(layout: PanelLayout) -> int:
    """Count the bricks of all layers at all times. Each slice of a computed array has its own."""
    layers, image = layout.layers, layout.volume
    copies = [min(len(image.channels), MAX_CHANNELS) * image.time_count]
    copies += [overlay.volume.time_count for overlay, _ in layers.list_overlays(layout.time)]
    copies += [layers.labels.time_count] if layers.labels else []
    counts = {
        channels[0].name: channels[0].pyramid.brick_count * count
        for panel in layout.panels
        for channels, count in zip(panel.scene.layers, copies, strict=True)
    }
    return sum(counts.values())


def _list_others(lease: RendererLease | None) -> list[RendererLease]:
    """List the other leases that hold memory, the most recently used first."""
    with _active_lock:
        return [other for other in _ACTIVE if other is not lease][::-1]


def _make_room(lease: RendererLease, atlas_bytes: int) -> None:
    """Release the idle leases that do not fit beside this one."""
    total = atlas_bytes
    for count, other in enumerate(_list_others(lease), start=2):
        total += renderer.atlas_bytes if (renderer := other.renderer) else 0
        if count > MAX_ATLASES or total > MAX_ATLAS_BYTES:
            other.release(wait=False)


def _release_others(lease: weakref.ref[RendererLease]) -> bool:
    """Release every idle lease, and return whether there was one."""
    return sum(other.release(wait=False) for other in _list_others(lease())) > 0
