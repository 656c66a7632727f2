"""Frames for someone who is watching: quick while things move, then better, then none."""

import contextlib
import math
import time
from dataclasses import dataclass, field

from xvox.concurrency.cancellation import Cancelled, CancelScope
from xvox.concurrency.pools import pool
from xvox.render.renderer import Renderer
from xvox.render.scene import MAX_PICTURE_SIDE, Node, Picture
from xvox.scene.annotations import Shape
from xvox.scene.appearance import shown_channels
from xvox.scene.panels import Panel, PanelLayout, averaged, composed, phases
from xvox.viewer.view import View

FRAME_SECONDS = 1 / 15
PASSES = 8

# Of the pixels along a side, while moving.
_MIN_SCALE, _MAX_SCALE = 0.1, 0.45
_PATIENCE = 0.12  # seconds of loading between two looks at the input
_TIMES_AHEAD = 3


@dataclass(frozen=True)
class Frame:
    """No ``picture`` means that the last one stands. ``settled`` ones have all their bricks."""

    picture: Picture | None
    overlay: list[Shape]
    settled: bool
    more: bool


@dataclass
class _Progress:
    """Of one layout at one pixel ratio."""

    layout: PanelLayout
    ratio: float
    panels: list[Panel]
    pictures: list[Picture] = field(default_factory=list)
    errors: list[OSError] = field(default_factory=list)
    levels: set[int] = field(default_factory=set)
    passes: list[Picture] = field(default_factory=list)
    loads_shown: int = -1

    @property
    def settled(self) -> bool:
        return len(self.pictures) == len(self.panels)

    @property
    def finished(self) -> bool:
        rings = self.panels[-1].scene.mode in ("dvr", "lod")
        return self.settled and (not rings or len(self.passes) == PASSES)


class ProgressiveRenderer:
    def __init__(self, view: View) -> None:
        self.view, self.scale = view, _MAX_SCALE
        self._progress: _Progress | None = None
        self._finished: tuple[object, float] = None, 0.0
        self._prefetch, self._time = CancelScope(), view._layout.time

    def restart(self) -> None:
        """Give the next picture even if nothing has changed."""
        self._progress, self._finished = None, (None, 0.0)

    def rest(self) -> None:
        """Let go of the voxels. A picture that is finished stays so."""
        self.stop()
        self._progress = None

    def frame(self, ratio: float = 1.0, moving: bool = False, playing: bool = False) -> Frame:
        """``ratio`` is the screen's pixels for each of the view's."""
        settings = self.view._settings
        ratio = min(ratio, MAX_PICTURE_SIDE / max(settings.picture_size))
        if not (moving or playing) and self._finished[0] is settings and self._finished[1] == ratio:
            return Frame(None, [], True, False)
        layout, self._finished = self.view._layout, (None, 0.0)
        with self.view._stage.using(layout) as renderer:
            if moving and (picture := self._quick(renderer, layout, ratio)) is not None:
                self._progress = None
                return Frame(picture, self.view._overlay(layout), False, True)
            progress = self._progress_of(renderer, layout, ratio * (0.5 if playing else 1))
            picture = (
                self._smooth(renderer, progress)
                if progress.settled
                else self._load(renderer, progress)
            )
        if progress.finished and not playing:
            self._finished = layout.settings, ratio
        return Frame(
            picture, self.view._overlay(layout), progress.settled, playing or not progress.finished
        )

    def _progress_of(self, renderer: Renderer, layout: PanelLayout, ratio: float) -> _Progress:
        if (old := self._progress) is None or (old.layout, old.ratio) != (layout, ratio):
            renderer.forget_failures()
            panels = [panel if ratio == 1 else panel.scaled(ratio) for panel in layout.panels]
            self._progress = old = _Progress(layout, ratio, panels)
        return old

    def _quick(self, renderer: Renderer, layout: PanelLayout, ratio: float) -> Picture | None:
        start = time.perf_counter()
        picture = _sketched(renderer, layout, ratio * self.scale)
        if picture is not None:
            # Cost goes with the square of the scale. Half of the correction keeps it steady.
            better = self.scale * (0.8 * FRAME_SECONDS / (time.perf_counter() - start)) ** 0.25
            self.scale = min(max(better, _MIN_SCALE / math.sqrt(ratio)), _MAX_SCALE)
        return picture

    def _load(self, renderer: Renderer, progress: _Progress) -> Picture | None:
        deadline = time.monotonic() + _PATIENCE
        for panel in progress.panels[len(progress.pictures) :]:
            if (picture := renderer.render_final(panel.scene, deadline)) is None:
                if progress.loads_shown == renderer.loads:
                    return None
                progress.loads_shown = renderer.loads
                return _sketched(renderer, progress.layout, progress.ratio * self.scale)
            progress.pictures.append(picture)
            progress.errors += renderer.failures
            progress.levels.update(renderer.levels_drawn)
        self.view._errors, self.view._levels = progress.errors, sorted(progress.levels)
        if progress.layout.time != self._time:
            self._look_ahead(progress.layout, renderer.loaded_nodes())
        return composed(progress.panels, progress.pictures)

    def _smooth(self, renderer: Renderer, progress: _Progress) -> Picture | None:
        """A few jittered passes look worse than none, so only their whole average is shown."""
        scene = progress.panels[-1].scene
        if progress.finished:
            return None
        if not renderer.is_settled(scene):
            renderer.render_final(scene, time.monotonic() + _PATIENCE)
            return None
        progress.passes.append(renderer.jittered(scene, phases(PASSES)[len(progress.passes)]))
        if not progress.finished:
            return None
        return composed(progress.panels, [*progress.pictures[:-1], averaged(progress.passes)])

    def _look_ahead(self, layout: PanelLayout, nodes: list[Node]) -> None:
        """Read the same bricks of the next few times into the cache of chunks."""
        subject = self.view._subject
        backwards = layout.time == self._time - 1
        ahead = range(1, min(_TIMES_AHEAD + 1, subject.times))
        times = [(layout.time + (-n if backwards else n)) % subject.times for n in ahead]
        channels = shown_channels(subject, layout.settings)
        # What is on its way for the next time is still wanted, unless the time has jumped.
        if abs(layout.time - self._time) != 1:
            self.stop()
        self._time, errand = layout.time, self._prefetch

        def read(time: int, channel: int, node: Node) -> None:
            # A failure will be met again, and shown, when that time is.
            with contextlib.suppress(Exception, Cancelled):
                errand.run(lambda: subject.pyramid(time, channel).read_brick(node.key))

        if not layout.panels[0].scene.channels[0].pyramid.in_memory:
            for one in times:
                for node in (node for node in nodes if not node.layer):
                    for channel in channels:
                        pool("prefetch", 4).submit(read, one, channel, node)

    def stop(self) -> None:
        self._prefetch.cancel()
        self._prefetch = CancelScope()


def _sketched(renderer: Renderer, layout: PanelLayout, scale: float) -> Picture | None:
    panels = [panel.scaled(scale) for panel in layout.panels]
    pictures = [renderer.render_preview(panel.scene) for panel in panels]
    drawn = [picture for picture in pictures if picture is not None]
    return composed(panels, drawn) if len(drawn) == len(panels) else None
