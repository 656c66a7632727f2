"""Compare frames during a drag or after a change of settings with a full frame of xvox."""

import itertools

import scene
from renderers import xvox_camera, xvox_view
from table import Row, SoloRow
from timing import median_seconds

from xvox.viewer.progressive import FRAME_SECONDS, ProgressiveRenderer

STEADY = "xvox's full frame after a rotation"


def rows():
    shown = scene.reference("dvr")
    view, count = xvox_view(shown), itertools.count()
    live = ProgressiveRenderer(view._model)

    def turned(draw):
        view.update(camera=xvox_camera(shown, 1.7 * next(count)))
        draw()

    def changed(**changes):
        view.update(**changes)
        view.snapshot()

    def nudge():
        """Return a new, tiny offset, which defeats cached tables without changing the work."""
        return next(count) / 1e5

    ways = {
        STEADY: lambda: turned(view.snapshot),
        "A frame while dragging": lambda: turned(lambda: live.frame(moving=True)),
        "A frame after changing the window": lambda: changed(window=(127.5 + nudge(), 255)),
        "A frame after changing the opacity": lambda: changed(
            opacity=[(0, 0), (60 / 255 + next(count) % 7 / 4000, 0), (1, 0.3 + nudge())]
        ),
    }
    steady, *others = median_seconds(ways, rounds=25).items()
    for (work, seconds), target in zip(others, (1 / 0.333, 1 / 1.5, 1 / 1.5), strict=True):
        yield Row(work, STEADY, seconds, steady[1], target=target)
    view.update(shading=True, size=(1280, 1280))
    dragged = median_seconds({"": ways["A frame while dragging"]}, rounds=31)[""]
    work = f"A shaded 1280² frame while dragging (resolution scaled by {live.scale:.2f})"
    yield SoloRow(work, dragged, limit=FRAME_SECONDS)
