"""The notebook widget. The browser sums up input and asks for one frame at a time.

Only custom messages are used, because a kernel that is awaiting stops taking trait updates.
"""

import base64
import io
import threading
import time
import weakref
from collections import deque
from importlib import resources
from typing import Any

import anywidget
import numpy as np
from PIL import Image

from xvox.render.device import shared_device, take_notice
from xvox.render.scene import Picture
from xvox.scene.annotations import draw_overlay
from xvox.viewer.interaction import apply_event, controls_of, hover_text, status_of
from xvox.viewer.progressive import ProgressiveRenderer
from xvox.viewer.view import View

# A widget outlives its cell. Only the latest keep their views, and so their arrays, alive.
_KEPT: deque[View] = deque(maxlen=6)
# How long a cell waits for the picture that is saved with the notebook to get better.
_LOCAL_SECONDS, _REMOTE_SECONDS = 3.0, 0.1


def _static(*names: str) -> str:
    folder = resources.files("xvox.viewer") / "static"
    return "\n".join((folder / name).read_text(encoding="utf-8") for name in names)


class Widget(anywidget.AnyWidget):
    _esm = _static("elements.js", "levels.js", "clip.js", "bar.js", "picture.js", "widget.js")
    _css = _static("widget.css")

    def __init__(self, view: View) -> None:
        super().__init__()
        self._view, self._lock = weakref.ref(view), threading.Lock()
        self._answering: int | None = None
        self._sent: dict[str, Any] = {}
        # In the log it would be a red box in the cell, and be saved with the notebook.
        self._notice = take_notice(shared_device())
        view._listeners.append(self._nudge)
        self.on_msg(self._answer)

    def _nudge(self) -> None:
        if self._answering != threading.get_ident():
            self.send({"nudge": True})

    def _answer(self, _: Any, request: dict[str, Any], buffers: Any) -> None:
        """There is always a reply, or the browser would wait for it for ever."""
        reply: dict[str, Any] = {"client": request.get("client"), "more": False}
        with self._lock:
            self._answering, pictures = threading.get_ident(), list[bytes]()
            try:
                view = self._view()
                if view is None or view._open is None:
                    reply["ended"] = "This view is closed. Run its cell again."
                else:
                    reply |= self._frame(view, request, pictures)
            except Exception as error:
                reply["status"] = {"text": "", "error": str(error) or repr(error)}
            finally:
                self._answering = None
        self.send(reply, pictures)

    def _frame(self, view: View, request: dict[str, Any], pictures: list[bytes]) -> dict[str, Any]:
        live = _live_of(view)
        if request.get("first"):
            live.restart()
            self._sent = {}
        for event in request.get("events", ()):
            apply_event(view, event)
        moving, playing = bool(request.get("moving")), bool(request.get("playing"))
        frame = live.frame(min(max(float(request.get("ratio", 1)), 0.25), 4), moving, playing)
        reply: dict[str, Any] = {"more": frame.more, "settled": frame.settled}
        if frame.picture is not None:
            pictures.append(_encoded(frame.picture, frame.settled and not playing))
            reply |= {"overlay": frame.overlay, "size": view._settings.picture_size}
        if "hover" in request:
            reply["hover"] = hover_text(view, request["hover"])
        if self._sent.get("for") is not view._settings:
            controls = controls_of(view)
            reply |= {} if controls == self._sent.get("controls") else {"controls": controls}
            self._sent = {"for": view._settings, "controls": controls}
        status = status_of(view)
        status["text"] = "  ·  ".join(filter(None, (status["text"], self._notice)))
        return reply | {"status": status}


def _live_of(view: View) -> ProgressiveRenderer:
    if view._live is None:
        view._live = ProgressiveRenderer(weakref.proxy(view))
    live: ProgressiveRenderer = view._live
    return live


def _encoded(picture: Picture, exactly: bool) -> bytes:
    file, image = io.BytesIO(), Image.fromarray(picture).convert("RGB")
    if exactly:
        image.save(file, "PNG", compress_level=1)
    else:
        image.save(file, "JPEG", quality=85)
    return file.getvalue()


def bundle_of(view: View) -> dict[str, Any]:
    if view._widget is None:
        view._widget = Widget(view)
    if not any(view is one for one in _KEPT):
        _KEPT.append(view)
    bundle, _ = view._widget._repr_mimebundle_()
    still = base64.b64encode(_encoded(_first_picture(view), exactly=True)).decode()
    return {**bundle, "text/plain": repr(view), "image/png": still}


def _first_picture(view: View) -> Picture:
    live, best = ProgressiveRenderer(view), None
    deadline = time.monotonic() + (_REMOTE_SECONDS if view.stats["requests"] else _LOCAL_SECONDS)
    while True:
        frame = live.frame()
        best = best if frame.picture is None else frame.picture
        if best is not None and (frame.settled or time.monotonic() > deadline):
            whole = Image.fromarray(best).resize(view._settings.picture_size)
            return draw_overlay(np.asarray(whole), frame.overlay)
