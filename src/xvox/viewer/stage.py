"""A view's renderer and caches, which are given up while newer views need the memory."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from PIL import Image

from xvox.render.renderer import Picture, Renderer
from xvox.render.scene import MOST_CHANNELS
from xvox.viewer.panels import Layout, Panel
from xvox.viewer.subject import Subject

# For all views together. The one in use keeps its own, whatever its size.
MOST_ATLASES, MOST_ATLAS_BYTES = 4, 2**30

_GUTTER = (40, 40, 40, 255)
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


def averaged(pictures: Iterable[Picture]) -> Picture:
    total, count = np.zeros((), np.float32), 0
    for picture in pictures:
        total, count = total + picture, count + 1
    return np.asarray(np.rint(total / count), np.uint8)


def phases(count: int) -> list[float]:
    return [(n + 0.5) / count for n in range(count)]


def composed(panels: Sequence[Panel], pictures: Sequence[Picture]) -> Picture:
    """Each picture is stretched over its panel's box."""
    if len(panels) == 1 and pictures[0].shape[1::-1] == panels[0].box[2:]:
        return pictures[0]
    width, height = np.max([np.add(one.box[:2], one.box[2:]) for one in panels], axis=0).tolist()
    background = (*(round(255 * part) for part in panels[0].scene.background), 255)
    whole = Image.new("RGBA", (width, height), background)
    for panel, picture in zip(panels, pictures, strict=True):
        whole.paste(
            Image.fromarray(picture).resize(panel.box[2:], Image.Resampling.BILINEAR), panel.box[:2]
        )
    pixels = np.array(whole)
    if len(panels) > 1:
        pixels[:, [one.box[0] for one in panels if one.box[0]]] = _GUTTER
        pixels[[one.box[1] for one in panels if one.box[1]]] = _GUTTER
    return pixels
