"""A view's renderer and caches, which are given up while newer views need the memory."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator

from xvox.render.renderer import Renderer
from xvox.render.scene import MOST_CHANNELS
from xvox.viewer.panels import Layout
from xvox.viewer.subject import Subject

# For all views together. The one in use keeps its own, whatever its size.
MOST_ATLASES, MOST_ATLAS_BYTES = 4, 2**30

# Those that have a renderer, the one used last at the end.
_ACTIVE: "weakref.WeakKeyDictionary[Stage, None]" = weakref.WeakKeyDictionary()
_active_lock = threading.Lock()


class Stage:
    def __init__(self, subject: Subject, on_release: Callable[[], None]) -> None:
        self._subject, self._on_release = subject, on_release
        self._lock = threading.RLock()
        self.renderer: Renderer | None = None
        self._made_for: tuple[int, int] | None = None

    @contextlib.contextmanager
    def using(self, layout: Layout) -> Iterator[Renderer]:
        with self._lock:
            needs = self._slots_wanted(layout), layout.settings.memory_bytes
            if self.renderer is None or needs != self._made_for:
                Renderer.require_room(layout.panels[0].scene, needs[1])
                self._close_renderer()
                self.renderer, self._made_for = Renderer(*needs), needs
            self._make_room()
            yield self.renderer

    def _slots_wanted(self, layout: Layout) -> int:
        subject, scene = self._subject, layout.panels[0].scene
        channels = min(len(subject.channels), MOST_CHANNELS)
        slots = scene.channels[0].pyramid.brick_count * channels * subject.times
        if layout.labels is not None and scene.labels is not None:
            slots += scene.labels.pyramid.brick_count * layout.labels.volumes
        return slots

    def _make_room(self) -> None:
        with _active_lock:
            _ACTIVE.pop(self, None)
            _ACTIVE[self] = None
            stages = list(_ACTIVE)[::-1]
        total = 0
        for count, stage in enumerate(stages):
            total += renderer.atlas_bytes if (renderer := stage.renderer) else 0
            if count and (count >= MOST_ATLASES or total > MOST_ATLAS_BYTES):
                stage.release(wait=False)

    def interrupt(self) -> None:
        if renderer := self.renderer:
            renderer.interrupt()

    def release(self, wait: bool = True) -> None:
        """The next use makes everything again."""
        if self._lock.acquire(wait):
            try:
                self._close_renderer()
                self._subject.release()
                self._on_release()
                with _active_lock:
                    _ACTIVE.pop(self, None)
            finally:
                self._lock.release()

    def _close_renderer(self) -> None:
        if self.renderer is not None:
            self.renderer.close()
            self.renderer = None
