"""Show a view in a notebook, as a live widget with a still picture that is saved in its place.

The still is a second output of the cell. The widget hides it, and updates it whenever the view
comes to rest. Only custom messages are used, since an awaiting kernel takes no trait updates.
"""

import base64
import gc
import inspect
import secrets
import weakref
from collections import deque
from typing import Any

import anywidget
import traitlets
from IPython.core.getipython import get_ipython
from IPython.display import display

from xvox.viewer.model import ViewModel
from xvox.viewer.page import read_assets, read_static
from xvox.viewer.session import Session
from xvox.viewer.still import draw_still, to_base64

# A widget outlives its output, so it holds no voxels itself. A view is kept while its cell shows
# it. If the front end names no cells, or the output is gone, only the latest views are kept.
_BY_CELL: dict[str, list["Widget"]] = {}
_RECENT_MODELS: deque[ViewModel] = deque(maxlen=6)
# How long a cell waits for its still to improve. A browser soon sends a better one.
_LIVE_SECONDS, _BATCH_SECONDS = 0.1, 60.0


class Widget(anywidget.AnyWidget):
    _esm = read_static("boot.js")
    _css = read_static("viewer.css")

    assets = traitlets.Dict().tag(sync=True)
    first_packet = traitlets.Bytes().tag(sync=True)  # so that a busy kernel delays no picture
    still_id = traitlets.Unicode().tag(sync=True)

    def __init__(self, model: ViewModel, still_id: str = "") -> None:
        self._session = Session(model, lambda packet: self.send({}, [packet]))
        packet = self._session.make_first_packet()
        super().__init__(assets=read_assets(), first_packet=packet, still_id=still_id)
        self.kept: ViewModel | None = None
        self._view_model = weakref.ref(model)
        self._finalizer = weakref.finalize(model, self.close)
        self._finalizer.atexit = False
        self.on_msg(self._receive)
        if not still_id:
            _keep_recent(model)

    def _receive(self, _: object, request: dict[str, Any], buffers: list[Any]) -> None:
        if request.get("still"):
            png = base64.b64encode(buffers[0]).decode()
            self.show_still(png, int(request["width"]), is_update=True)
        elif request.get("removed"):
            if (model := self._view_model()) is not None and self.kept is not None:
                _keep_recent(model)
            self.kept = None
        else:
            self.send({}, [self._session.answer(request)])

    def show_still(self, png: str, width: int, is_update: bool = False) -> None:
        image = (
            f'<img class="{self.still_id}" width="{width}" alt="A still picture of the view" '
            f'src="data:image/png;base64,{png}">'
        )
        bundle = {"text/html": image, "image/png": png}
        about = {"image/png": {"width": width}}
        display(bundle, raw=True, metadata=about, display_id=self.still_id, update=is_update)

    def close(self) -> None:
        if self.comm is not None:
            self._finalizer.detach()
            self._session.close()
        self.kept = None
        super().close()


def display_view(view: object, model: ViewModel) -> None:
    shell: Any = get_ipython()
    # Only a kernel has the request that runs the cell. A terminal shows no pictures.
    if model.is_closed or not hasattr(shell, "get_parent"):
        display({"text/plain": repr(view)}, raw=True)
        return
    request = shell.get_parent()
    widget = Widget(model, f"xvox-still-{secrets.token_hex(8)}")
    if cell := request.get("metadata", {}).get("cellId"):
        widget.kept = model
        _BY_CELL.setdefault(cell, []).append(widget)
        if _forget_old_outputs not in shell.events.callbacks["pre_run_cell"]:
            shell.events.register("pre_run_cell", _forget_old_outputs)
    else:
        _keep_recent(model)
    bundle, metadata = widget._repr_mimebundle_() or ({}, {})
    display(bundle | {"text/plain": repr(view)}, raw=True, metadata=metadata)
    # nbconvert and papermill allow no input, and have no browser that would send a picture.
    is_batch = request.get("content", {}).get("allow_stdin") is False
    still = draw_still(model, _BATCH_SECONDS if is_batch else _LIVE_SECONDS)
    widget.show_still(to_base64(still), still.width)


def _keep_recent(model: ViewModel) -> None:
    if model not in _RECENT_MODELS:
        _RECENT_MODELS.append(model)


def _forget_old_outputs(info: Any) -> None:
    """Free the views of a cell that runs again or was deleted, unless a variable holds them."""
    shell: Any = get_ipython()
    deleted = shell.get_parent().get("metadata", {}).get("deletedCells") or []
    widgets = [widget for cell in (info.cell_id, *deleted) for widget in _BY_CELL.pop(cell, ())]
    for widget in widgets:
        _forget_view(shell, widget._view_model())
        widget.close()
    if widgets:
        gc.collect()  # A DataArray and its accessor refer to each other.


def _forget_view(shell: Any, model: ViewModel | None) -> None:
    if model is None:
        return
    model.lease.release(wait=False)
    if model in _RECENT_MODELS:
        _RECENT_MODELS.remove(model)
    # IPython keeps each cell's result for ever, in `Out`, `_1`, `_` and so on.
    if (latest := shell.last_execution_result) is not None and _holds(latest.result, model):
        latest.result = None
    history = shell.user_ns.get("_oh", {})
    numbers = [n for n, result in history.items() if _holds(result, model)]
    for number in numbers:
        view = history.pop(number)
        for names in (shell.user_ns, shell.user_ns_hidden):
            names.pop(f"_{number}", None)
        for name in ("_", "__", "___"):
            for names in (shell.user_ns, shell.user_ns_hidden, vars(shell.displayhook)):
                if names.get(name) is view:
                    names[name] = ""


def _holds(result: object, model: ViewModel) -> bool:
    """Other results may be anything, so this calls none of their own code."""
    return inspect.getattr_static(result, "_model", None) is model
