"""Render a view's panels, either in one go or as frames that improve while the user watches.

A live view gets quick previews while it moves, then a full picture, and last a smoothed picture.
"""

import contextlib
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from xvox.concurrency.cancellation import Cancelled, CancelScope
from xvox.concurrency.pools import get_pool
from xvox.render.renderer import Renderer
from xvox.render.scene import MAX_PICTURE_SIDE, Node, Picture, Scene
from xvox.scene.appearance import select_channels
from xvox.scene.panels import Panel, PanelLayout, join_panels
from xvox.viewer.model import ViewModel

FRAME_SECONDS = 1 / 15

_PASSES = 8
_MIN_SCALE, _MAX_SCALE = 0.1, 0.45  # a preview's width, as a fraction of the picture's
_MAX_LOAD_SECONDS = 0.12  # Loading returns after this long, so that input is handled.
_PREFETCHED_TIMES = 3


@dataclass(frozen=True)
class Frame:
    picture: Picture | None  # None if the previous picture still stands
    settled: bool  # whether all the bricks are loaded
    more: bool  # whether the caller should ask for another frame


@dataclass
class _Progress:
    """The work done so far on one layout at one pixel ratio."""

    layout: PanelLayout
    ratio: float
    panels: list[Panel]
    pictures: list[Picture] = field(default_factory=list)
    errors: list[OSError] = field(default_factory=list)
    levels: set[int] = field(default_factory=set)
    shows_preview: bool = False
    passes: list[Picture] = field(default_factory=list)
    loads_shown: int = -1

    @property
    def settled(self) -> bool:
        return len(self.pictures) == len(self.panels)

    @property
    def finished(self) -> bool:
        has_rings = self.panels[-1].scene.mode in ("dvr", "lod")
        return self.settled and (not has_rings or len(self.passes) == _PASSES)

    def add(self, picture: Picture, renderer: Renderer) -> None:
        self.pictures.append(picture)
        self.errors += renderer.failures
        self.levels.update(renderer.levels_drawn)
        self.shows_preview |= renderer.shows_preview

    def publish(self, model: ViewModel) -> Picture:
        """Record the failures and levels in the model, and return the whole picture."""
        model.errors, model.levels_drawn = self.errors, sorted(self.levels)
        model.shows_preview = self.shows_preview
        return join_panels(self.panels, self.pictures)


def render_still(model: ViewModel, layout: PanelLayout, samples: int) -> Picture | None:
    """Return the final picture, or None if another thread changes or closes the view first."""
    progress = _Progress(layout, 1, list(layout.panels))
    with model.lease.acquire(layout) as renderer:
        renderer.forget_failures()
        for panel in layout.panels:
            while (picture := renderer.render_final(panel.scene)) is None:
                if model.settings is not layout.settings or model.is_closed:
                    return None
            if samples > 1 and not panel.is_slice:
                passes = (_render_pass(renderer, panel.scene, n, samples) for n in range(samples))
                picture = _average(passes)
            progress.add(picture, renderer)
    return progress.publish(model)


class ProgressiveRenderer:
    def __init__(self, model: ViewModel) -> None:
        self._model = model
        self.scale = _MAX_SCALE
        self._progress: _Progress | None = None
        self._finished: tuple[object, float] | None = None  # the settings and the pixel ratio
        self._prefetch = CancelScope()
        self._time = model.layout.time

    def frame(self, ratio: float = 1.0, moving: bool = False, playing: bool = False) -> Frame:
        """Do a little more work. ``ratio`` is the number of screen pixels per pixel of the view."""
        model, done = self._model, self._finished
        ratio = min(ratio, MAX_PICTURE_SIDE / max(model.settings.picture_size))
        if done and done[0] is model.settings and done[1] == ratio and not (moving or playing):
            return Frame(None, settled=True, more=False)
        self._finished = None
        with model.lease.acquire(layout := model.layout) as renderer:
            if moving and (picture := self._preview(renderer, layout, ratio)) is not None:
                self._progress = None
                return Frame(picture, settled=False, more=True)
            progress = self._resume(renderer, layout, ratio * (0.5 if playing else 1))
            step = self._smooth if progress.settled else self._load
            picture = step(renderer, progress)
        more = playing or not progress.finished
        if not more:
            self._finished = layout.settings, ratio
        return Frame(picture, progress.settled, more)

    def release(self) -> None:
        """Drop all references to voxels. A finished picture is not drawn again."""
        self.cancel_prefetch()
        self._progress = None

    def cancel_prefetch(self) -> None:
        self._prefetch.cancel()
        self._prefetch = CancelScope()

    def _resume(self, renderer: Renderer, layout: PanelLayout, ratio: float) -> _Progress:
        progress = self._progress
        if progress is None or (progress.layout, progress.ratio) != (layout, ratio):
            renderer.forget_failures()
            panels = [panel if ratio == 1 else panel.rescale(ratio) for panel in layout.panels]
            self._progress = progress = _Progress(layout, ratio, panels)
        return progress

    def _preview(self, renderer: Renderer, layout: PanelLayout, ratio: float) -> Picture | None:
        start = time.perf_counter()
        picture = _render_preview(renderer, layout, ratio * self.scale)
        if picture is not None:
            # Cost grows with the square of the scale. Correcting only halfway avoids oscillation.
            better = self.scale * (0.8 * FRAME_SECONDS / (time.perf_counter() - start)) ** 0.25
            self.scale = min(max(better, _MIN_SCALE / math.sqrt(ratio)), _MAX_SCALE)
        return picture

    def _load(self, renderer: Renderer, progress: _Progress) -> Picture | None:
        deadline = time.monotonic() + _MAX_LOAD_SECONDS
        for panel in progress.panels[len(progress.pictures) :]:
            if (picture := renderer.render_final(panel.scene, deadline)) is None:
                if progress.loads_shown == renderer.loads:
                    return None
                progress.loads_shown = renderer.loads
                return _render_preview(renderer, progress.layout, progress.ratio * self.scale)
            progress.add(picture, renderer)
        if progress.layout.time != self._time:
            self._prefetch_times(progress.layout, renderer.list_loaded_nodes())
        return progress.publish(self._model)

    def _smooth(self, renderer: Renderer, progress: _Progress) -> Picture | None:
        """A few jittered passes look worse than none, so only the average of all is shown."""
        scene = progress.panels[-1].scene
        if progress.finished:
            return None
        if not renderer.is_settled(scene):
            renderer.render_final(scene, time.monotonic() + _MAX_LOAD_SECONDS)
            return None
        progress.passes.append(_render_pass(renderer, scene, len(progress.passes), _PASSES))
        if not progress.finished:
            return None
        return join_panels(progress.panels, [*progress.pictures[:-1], _average(progress.passes)])

    def _prefetch_times(self, layout: PanelLayout, nodes: list[Node]) -> None:
        """Read the same bricks of the next few time frames into the chunk cache."""
        volume = layout.volume
        step = -1 if layout.time == self._time - 1 else 1
        # Reads in flight for the next time frame are still wanted, unless the time has jumped.
        if abs(layout.time - self._time) != 1:
            self.cancel_prefetch()
        self._time = layout.time
        scope = self._prefetch

        def read(time: int, channel: int, node: Node) -> None:
            # A read that fails will fail again, and be reported, when that time frame is shown.
            with contextlib.suppress(Exception, Cancelled):
                scope.run(lambda: volume.get_pyramid(time, channel).read_brick(node.key))

        if not layout.panels[0].scene.channels[0].pyramid.in_memory:
            channels = select_channels(volume, layout.settings)
            for ahead in range(1, min(_PREFETCHED_TIMES + 1, volume.time_count)):
                later = (layout.time + step * ahead) % volume.time_count
                for node in (node for node in nodes if not node.layer):
                    for channel in channels:
                        get_pool("prefetch", 4).submit(read, later, channel, node)


def _render_preview(renderer: Renderer, layout: PanelLayout, scale: float) -> Picture | None:
    panels = [panel.rescale(scale) for panel in layout.panels]
    pictures = [renderer.render_preview(panel.scene) for panel in panels]
    drawn = [picture for picture in pictures if picture is not None]
    return join_panels(panels, drawn) if len(drawn) == len(panels) else None


def _render_pass(renderer: Renderer, scene: Scene, number: int, count: int) -> Picture:
    return renderer.render_jittered(scene, (number + 0.5) / count)


def _average(pictures: Iterable[Picture]) -> Picture:
    total, count = np.zeros((), np.float32), 0
    for picture in pictures:
        total, count = total + picture, count + 1
    return np.asarray(np.rint(total / count), np.uint8)
