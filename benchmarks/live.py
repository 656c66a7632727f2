"""Frames during a drag and after a change, beside our own steady frame."""

import itertools

import scene
from renderers import xvox_camera, xvox_view
from table import Row
from timing import median_seconds

from xvox.viewer.live import FRAME_SECONDS, Live

STEADY = "a full frame after a turn"


def rows():
    shown = scene.reference("dvr")
    view, count = xvox_view(shown), itertools.count()
    live = Live(view)

    def turned(draw):
        view.update(camera=xvox_camera(shown, 1.7 * next(count)))
        draw()

    def changed(**changes):
        view.update(**changes)
        view.snapshot()

    def nudge():
        """Never the same, so that no table is cached, and small, so that the work is the same."""
        return next(count) / 1e5

    ways = {
        STEADY: lambda: turned(view.snapshot),
        "A dragged frame": lambda: turned(lambda: live.frame(moving=True)),
        "A frame after changing the window": lambda: changed(window=(127.5 + nudge(), 255)),
        "A frame after changing the opacity": lambda: changed(
            opacity=[(0, 0), (60 / 255 + next(count) % 7 / 4000, 0), (1, 0.3 + nudge())]
        ),
    }
    steady, *others = median_seconds(ways, rounds=25).items()
    for (work, seconds), target in zip(others, (0.333, 1.5, 1.5), strict=True):
        yield Row(work, STEADY, seconds, steady[1], at_most=target)
    view.update(shading=True, size=(1280, 1280))
    dragged = median_seconds({"": ways["A dragged frame"]}, rounds=31)[""]
    work = f"A dragged frame, shaded, 1280² (adapts to a scale of {live.scale:.2f})"
    yield Row(work, "15 frames a second", dragged, FRAME_SECONDS, at_most=1)
