"""A desktop window."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from xvox.errors import require_extra
from xvox.scene.annotations import draw_overlay
from xvox.scene.cameras import camera_names
from xvox.scene.settings import MODES
from xvox.viewer import interaction
from xvox.viewer.interaction import apply_event, hover_text, status_of
from xvox.viewer.progressive import ProgressiveRenderer
from xvox.viewer.view import View

KEYS = (
    "Drag to turn, shift-drag to pan, scroll to zoom, double-click to centre. 1 to 7: mode. "
    "a, p, l, r, s, i: side. o: perspective. t: slices. Arrows and space: time. q: quit."
)

_AT_REST_SECONDS = 0.15


class DesktopWindow:
    """Shows a view on a canvas of rendercanvas."""

    def __init__(self, view: View, canvas: Any) -> None:
        self._view, self._canvas, self._live = view, canvas, ProgressiveRenderer(view)
        self._context = canvas.get_context("bitmap")
        self._start: tuple[float, float] | None = None
        self._at, self._moved_at, self._playing, self._hover = (0.0, 0.0), -np.inf, False, False
        self._shown: Any = None
        kinds = ("pointer_down", "pointer_up", "pointer_move", "double_click", "wheel")
        canvas.add_event_handler(self._handle, *kinds, "key_down", "resize")
        canvas.request_draw(self._draw)

    def _handle(self, event: dict[str, Any]) -> None:
        view, kind, settings = self._view, event["event_type"], self._view._settings
        at = (event["x"] - 0.5, event["y"] - 0.5) if "x" in event else self._at
        if kind == "pointer_down":
            self._start = at
            interaction.handle_click(view, at)
        elif kind == "pointer_up":
            self._start = None
        elif kind == "pointer_move" and self._start is not None:
            panning = "Shift" in event["modifiers"] or 1 not in event["buttons"]
            interaction.handle_drag(view, self._start, at, np.subtract(at, self._at), panning)
        elif kind == "double_click":
            interaction.handle_focus(view, at)
        elif kind == "wheel":
            interaction.handle_wheel(view, at, event["dy"] / 100, "Control" in event["modifiers"])
        elif kind == "resize":
            view.update(
                size=[min(max(round(event[side]), 16), 4096) for side in ("width", "height")]
            )
        elif kind == "key_down":
            self._press(event["key"])
        if view._settings is not settings and kind in ("pointer_move", "wheel"):
            self._moved_at = time.monotonic()
        self._at, self._hover = at, kind == "pointer_move" and self._start is None
        self._canvas.request_draw()

    def _press(self, key: str) -> None:
        view, subject = self._view, self._view._subject
        sides = {name[0]: name for name in reversed(camera_names(subject.frame.terms))}
        if key in map(str, range(1, len(MODES) + 1)):
            view.update(mode=MODES[int(key) - 1])
        elif key in sides:
            view.update(camera=sides[key])
        elif key == "o":
            flat = view._layout.panels[-1].camera.height is not None
            apply_event(view, {"kind": "set", "name": "perspective", "value": flat})
        elif key == "t":
            view.update(slices=not view._settings.slices)
        elif key in ("ArrowLeft", "ArrowRight"):
            self._step(1 if key == "ArrowRight" else -1)
        elif key == " ":
            self._playing = not self._playing and subject.times > 1
        elif key in ("q", "Escape"):
            self._canvas.close()

    def _step(self, count: int) -> None:
        self._view.update(time=(self._view._layout.time + count) % self._view._subject.times)

    def _draw(self) -> None:
        view, ratio = self._view, self._canvas.get_pixel_ratio()
        moving = time.monotonic() - self._moved_at < _AT_REST_SECONDS
        frame = self._live.frame(ratio, moving, self._playing)
        if frame.picture is not None:
            size = [round(side * ratio) for side in view._settings.picture_size]
            whole = Image.fromarray(frame.picture).resize(
                (size[0], size[1]), Image.Resampling.BILINEAR
            )
            self._shown = draw_overlay(np.asarray(whole), frame.overlay, ratio)
        if self._shown is not None:
            self._context.set_bitmap(self._shown)
        about = hover_text(view, self._at) if self._hover else ""
        status = status_of(view)
        parts = (view._subject.name or "xvox", about, status["error"] or status["text"])
        self._canvas.set_title("  ·  ".join(filter(None, parts)).replace("$", " "))
        if self._playing and frame.settled:
            self._step(1)
        if frame.more:
            self._canvas.request_draw()


def show(view: View, on_open: Callable[[], None]) -> None:
    """Until the window is closed."""
    with require_extra("window", "A window"):
        import glfw
    with warnings.catch_warnings(action="ignore"):
        if not glfw.init():
            raise RuntimeError("There is no display for a window. Use a notebook, or xvox render.")
    from rendercanvas.glfw import RenderCanvas, loop

    window = DesktopWindow(view, RenderCanvas(size=view._settings.picture_size, title="xvox"))
    on_open()
    loop.run()
    window._live.stop()
