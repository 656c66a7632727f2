"""The desktop window of ``xvox view``. It shares its gestures with the notebook widget."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from xvox.errors import require_extra
from xvox.render.scene import Picture
from xvox.scene.cameras import list_cameras
from xvox.scene.drawing import draw_shapes
from xvox.scene.settings import MODES
from xvox.viewer import interaction
from xvox.viewer.model import ViewModel
from xvox.viewer.progressive import ProgressiveRenderer
from xvox.viewer.view import View

KEYS = (
    "Drag to turn, shift-drag to pan, scroll to zoom, double-click to centre. 1 to 7: mode. "
    "a, p, l, r, s, i: side. o: perspective. t: slices. Arrows and space: time. q: quit."
)

_AT_REST_SECONDS = 0.15


class DesktopWindow:
    """Show a view on a canvas of the ``rendercanvas`` package."""

    def __init__(self, model: ViewModel, canvas: Any) -> None:
        self._model = model
        self._canvas = canvas
        self.renderer = ProgressiveRenderer(model)
        self._context = canvas.get_context("bitmap")
        self._drag_start: tuple[float, float] | None = None
        self._at = (0.0, 0.0)
        self._moved_at = -np.inf
        self._playing = self._hovering = False
        self._shown: Picture | None = None
        kinds = ("pointer_down", "pointer_up", "pointer_move", "double_click", "wheel")
        canvas.add_event_handler(self._handle, *kinds, "key_down", "resize")
        canvas.request_draw(self._draw)

    def _handle(self, event: dict[str, Any]) -> None:
        model, settings = self._model, self._model.settings
        kind = event["event_type"]
        at = (event["x"] - 0.5, event["y"] - 0.5) if "x" in event else self._at
        if kind == "pointer_down":
            self._drag_start = at
            interaction.handle_click(model, at)
        elif kind == "pointer_up":
            self._drag_start = None
        elif kind == "pointer_move" and self._drag_start is not None:
            panning = "Shift" in event["modifiers"] or 1 not in event["buttons"]
            interaction.handle_drag(model, self._drag_start, at, np.subtract(at, self._at), panning)
        elif kind == "double_click":
            interaction.handle_focus(model, at)
        elif kind == "wheel":
            interaction.handle_wheel(model, at, event["dy"] / 100, "Control" in event["modifiers"])
        elif kind == "resize":
            model.update(size=np.rint([event["width"], event["height"]]).clip(16, 4096).astype(int))
        elif kind == "key_down":
            self._press(event["key"])
        if model.settings is not settings and kind in ("pointer_move", "wheel"):
            self._moved_at = time.monotonic()
        self._at = at
        self._hovering = kind == "pointer_move" and self._drag_start is None
        self._canvas.request_draw()

    def _press(self, key: str) -> None:
        model, volume = self._model, self._model.volume
        sides = {name.lstrip("+")[0]: name for name in reversed(list_cameras(volume.frame.terms))}
        if key in map(str, range(1, len(MODES) + 1)):
            model.update(mode=MODES[int(key) - 1])
        elif key in sides:
            model.update(camera=sides[key])
        elif key == "o":
            interaction.set_perspective(model, model.layout.panels[-1].camera.height is not None)
        elif key == "t":
            model.update(slices=not model.settings.slices)
        elif key in ("ArrowLeft", "ArrowRight"):
            self._step(1 if key == "ArrowRight" else -1)
        elif key == " ":
            self._playing = not self._playing and model.layers.clock.time_count > 1
        elif key in ("q", "Escape"):
            self._canvas.close()

    def _step(self, count: int) -> None:
        time = (self._model.layout.time + count) % self._model.layers.clock.time_count
        interaction.apply_event(self._model, {"kind": "set", "name": "time", "value": time})

    def _draw(self) -> None:
        model = self._model
        ratio = self._canvas.get_pixel_ratio()
        moving = time.monotonic() - self._moved_at < _AT_REST_SECONDS
        frame = self.renderer.frame(ratio, moving, self._playing)
        if frame.picture is not None:
            width, height = model.settings.picture_size
            size = (round(width * ratio), round(height * ratio))
            whole = Image.fromarray(frame.picture).resize(size, Image.Resampling.BILINEAR)
            self._shown = draw_shapes(np.asarray(whole), frame.annotations, ratio)
        if self._shown is not None:
            self._context.set_bitmap(self._shown)
        hover = interaction.describe_hover(model, self._at) if self._hovering else ""
        status = interaction.describe_status(model)
        parts = (model.volume.name or "xvox", hover, status["error"] or status["text"])
        self._canvas.set_title("  ·  ".join(filter(None, parts)).replace("$", " "))
        if self._playing and frame.settled:
            self._step(1)
        if frame.more:
            self._canvas.request_draw()


def show(view: View, on_open: Callable[[], None]) -> None:
    """Open a window, and return when it is closed."""
    with require_extra("window", "A window"):
        import glfw
    with warnings.catch_warnings(action="ignore"):
        if not glfw.init():
            raise RuntimeError("There is no display for a window. Use a notebook, or xvox render.")
    from rendercanvas.glfw import RenderCanvas, loop

    model = view._model
    window = DesktopWindow(model, RenderCanvas(size=model.settings.picture_size, title="xvox"))
    on_open()
    loop.run()
    window.renderer.cancel_prefetch()
