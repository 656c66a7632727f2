"""The kernel's side of the notebook widget. The browser's side is in ``static/``.

The browser merges input events and asks for one frame at a time. Only custom messages are used,
because a kernel that is awaiting stops taking trait updates.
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

from xvox.render.device import get_device, take_notice
from xvox.render.scene import Picture
from xvox.scene.drawing import draw_shapes, to_image
from xvox.viewer.interaction import apply_event, describe_controls, describe_hover, describe_status
from xvox.viewer.model import ViewModel
from xvox.viewer.progressive import ProgressiveRenderer

# A widget outlives its cell, so it must hold no voxels. Only the latest models are kept alive,
# and a model's progressive renderer is freed with it.
_RECENT_MODELS: deque[ViewModel] = deque(maxlen=6)
_RENDERERS = weakref.WeakKeyDictionary[ViewModel, ProgressiveRenderer]()
# A cell waits this long for the picture that is saved with the notebook to improve.
_MAX_LOCAL_SECONDS, _MAX_REMOTE_SECONDS = 3.0, 0.1


def _read_static(*names: str) -> str:
    folder = resources.files("xvox.viewer") / "static"
    return "\n".join((folder / name).read_text(encoding="utf-8") for name in names)


class Widget(anywidget.AnyWidget):
    _esm = _read_static("elements.js", "levels.js", "clip.js", "bar.js", "picture.js", "widget.js")
    _css = _read_static("widget.css")

    def __init__(self, model: ViewModel) -> None:
        super().__init__()
        self._view_model = weakref.ref(model)
        self._lock = threading.Lock()
        self._answering_thread: int | None = None
        self._sent: dict[str, Any] = {}
        # If it were logged, this notice would be a red box that is saved with the notebook.
        self._notice = take_notice(get_device())
        model.on_change.append(self._nudge)
        self.on_msg(self._answer)

    def make_bundle(self, model: ViewModel) -> dict[str, Any]:
        """Return the MIME bundle of the widget, with a still picture for a saved notebook."""
        if model not in _RECENT_MODELS:
            _RECENT_MODELS.append(model)
        bundle, _ = self._repr_mimebundle_() or ({}, {})
        still = _encode(_render_first_picture(model), lossless=True)
        return {**bundle, "image/png": base64.b64encode(still).decode()}

    def _nudge(self) -> None:
        """Tell the browser to ask for a frame, unless its own request made the change."""
        if self._answering_thread != threading.get_ident():
            self.send({"nudge": True})

    def _answer(self, _: object, request: dict[str, Any], buffers: object) -> None:
        """Always reply, even after an error, or the browser would wait for ever."""
        reply: dict[str, Any] = {"client": request.get("client"), "more": False}
        pictures: list[bytes] = []
        with self._lock:
            self._answering_thread = threading.get_ident()
            try:
                if (model := self._view_model()) is None or model.is_closed:
                    reply["ended"] = "This view is closed. Run its cell again."
                else:
                    reply |= self._frame(model, request, pictures)
            except Exception as error:
                reply["status"] = {"text": "", "error": str(error) or repr(error)}
            finally:
                self._answering_thread = None
        self.send(reply, pictures)

    def _frame(self, model: ViewModel, request: dict[str, Any], out: list[bytes]) -> dict[str, Any]:
        """Apply the request's events and return the reply. A new picture is appended to ``out``."""
        if (renderer := _RENDERERS.get(model)) is None:
            renderer = _RENDERERS[model] = ProgressiveRenderer(weakref.proxy(model))
            model.on_release.append(renderer.release)
        if request.get("first"):
            renderer.restart()
            self._sent = {}
        for event in request.get("events", ()):
            apply_event(model, event)
        moving, playing = bool(request.get("moving")), bool(request.get("playing"))
        frame = renderer.frame(min(max(float(request.get("ratio", 1)), 0.25), 4), moving, playing)
        reply: dict[str, Any] = {"more": frame.more, "settled": frame.settled}
        if frame.picture is not None:
            out.append(_encode(frame.picture, lossless=frame.settled and not playing))
            reply |= {"annotations": frame.annotations, "size": model.settings.picture_size}
        if "hover" in request:
            reply["hover"] = describe_hover(model, request["hover"])
        if self._sent.get("settings") is not model.settings:
            if (controls := describe_controls(model)) != self._sent.get("controls"):
                reply["controls"] = controls
            self._sent = {"settings": model.settings, "controls": controls}
        status = describe_status(model)
        status["text"] = "  ·  ".join(filter(None, (status["text"], self._notice)))
        return reply | {"status": status}


def _encode(picture: Picture, lossless: bool) -> bytes:
    file = io.BytesIO()
    image = to_image(picture)
    is_png = lossless or image.has_transparency_data
    format, options = ("PNG", {"compress_level": 1}) if is_png else ("JPEG", {"quality": 85})
    image.save(file, format, **options)
    return file.getvalue()


def _render_first_picture(model: ViewModel) -> Picture:
    renderer = ProgressiveRenderer(model)
    seconds = _MAX_REMOTE_SECONDS if model.stats["requests"] else _MAX_LOCAL_SECONDS
    deadline = time.monotonic() + seconds
    best = None
    while True:
        frame = renderer.frame()
        best = best if frame.picture is None else frame.picture
        if best is not None and (frame.settled or time.monotonic() > deadline):
            whole = Image.fromarray(best).resize(model.settings.picture_size)
            return draw_shapes(np.asarray(whole), frame.annotations)
