"""Answer the requests of the browsers that show a view, in a notebook or from ``xvox view``.

A browser has one request in flight, and each reply is limited in time and size. A request has the
user's events since the last one, and asks either for bricks or, if the kernel draws, for a frame.
static/link.js is the other side.
"""

import contextlib
import io
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from dask.utils import format_bytes

from xvox.geometry.window import Window
from xvox.multiscale.chunks import BrickKey
from xvox.render.device import get_device, take_notice
from xvox.render.residency import Loader
from xvox.scene.drawing import to_image
from xvox.scene.settings import Settings
from xvox.viewer.description import Description, describe_view
from xvox.viewer.events import apply_event
from xvox.viewer.model import ViewModel
from xvox.viewer.packets import Item, list_shape_parts, list_sources, list_volumes, make_packet
from xvox.viewer.progressive import ProgressiveRenderer

Message = dict[str, Any]

_MAX_CLIENTS = 8  # Each reload of a page is a new client.
_MAX_REPLY_BYTES, _MAX_REPLY_SECONDS = 2**22, 0.1


@dataclass
class _Client:
    sent: Description = field(default_factory=dict)
    loader: Loader[str, Item] = field(default_factory=Loader)
    renderer: ProgressiveRenderer | None = None


class Session:
    """``push`` sends a packet when Python changes the view. The session does not keep it alive."""

    def __init__(self, model: ViewModel, push: Callable[[bytes], None] | None = None) -> None:
        self._model, self._push = weakref.ref(model), push
        self._lock = threading.RLock()
        self._answering_thread: int | None = None
        self._clients: dict[str, _Client] = {}
        self._described: tuple[Settings, Description] | None = None
        model.on_change.append(self._follow_change)
        model.on_release.append(self._release)

    def make_first_packet(self) -> bytes:
        """Return the description and the coarsest bricks, which are enough for a picture."""
        model = self._require_model()
        volumes = list_volumes(model.layout, model.layout.time)
        items = [volume.read_brick(volume.pyramid.coarsest) for volume in volumes]
        return make_packet({"description": self._describe(model)}, items)

    def answer(self, request: Message) -> bytes:
        """Always reply, even after an error, or the browser would wait for ever."""
        reply: Message = {"client": request.get("client")}
        items: list[Item] = []
        with self._lock:
            self._answering_thread = threading.get_ident()
            try:
                self._answer(request, reply, items)
            except Exception as error:
                reply["error"] = str(error) or repr(error)
            finally:
                self._answering_thread = None
        return make_packet(reply, items)

    def close(self) -> None:
        self._release()
        self._clients.clear()
        if (model := self._model()) is not None:
            model.on_change.remove(self._follow_change)
            model.on_release.remove(self._release)

    def _require_model(self) -> ViewModel:
        if (model := self._model()) is None or model.is_closed:
            raise ValueError("This view is closed. Run its cell again.")
        return model

    def _answer(self, request: Message, reply: Message, items: list[Item]) -> None:
        model = self._require_model()
        client = self._get_client(str(request.get("client")))
        model.lease.touch()
        reply["has_changed"] = bool(request.get("events"))
        try:
            for event in request.get("events", ()):
                apply_event(model, event)
        finally:
            # After a refused event, this takes the browser back to the view's true state.
            described = self._describe(model)
            reply["description"], client.sent = _find_changes(client.sent, described), described
        if request.get("probe"):
            reply["kernel"] = _probe_kernel()
        if "frame" in request:
            self._draw_frame(model, client, request, reply, items)
        else:
            self._read_items(model, client, request.get("wanted", ()), reply, items)
        if (network := model.layers.network).requests:
            reply["network"] = f"{format_bytes(network.total_bytes)} in {network.requests} requests"

    def _get_client(self, name: str) -> _Client:
        self._clients[name] = client = self._clients.pop(name, None) or _Client()
        for old in list(self._clients)[:-_MAX_CLIENTS]:
            self._clients.pop(old).loader.close()
        return client

    def _describe(self, model: ViewModel) -> Description:
        if self._described is None or self._described[0] is not model.settings:
            described = describe_view(model.layout, model.layers) | {"home": model.home}
            self._described = model.settings, described
        return self._described[1]

    def _read_items(
        self, model: ViewModel, client: _Client, wanted: Any, reply: Message, items: list[Item]
    ) -> None:
        """``wanted`` lists a name and a window for each item, the most urgent first."""
        layout = model.layout
        sources = {source.name: source for layer in list_sources(layout) for source in layer}
        parts = dict(pair for layer in layout.layers.shapes for pair in list_shape_parts(layer))
        jobs: dict[str, Callable[[], Item]] = {}
        for name, low, high in wanted:
            source, *numbers = name.split("/")
            if name in parts:
                jobs[name] = parts[name]
            elif source in sources:
                own_time, channel, *key = map(int, numbers)
                volume = sources[source].select(own_time, channel, Window.between(low, high))
                jobs[name] = partial(volume.read_brick, BrickKey(*key))
        if jobs and not client.loader.pending:
            model.volume.blocks.forget_failures()
        # Reads that are no longer wanted are cancelled, and the others go on between requests.
        client.loader.request(list(jobs), lambda name: jobs[name]())
        reply["failed"], size = {}, 0
        for name, outcome in client.loader.collect(time.monotonic() + _MAX_REPLY_SECONDS):
            if isinstance(outcome, OSError):
                reply["failed"][name] = str(outcome)
                continue
            items.append(outcome)
            if (size := size + len(outcome.data)) > _MAX_REPLY_BYTES:
                break

    def _draw_frame(
        self, model: ViewModel, client: _Client, request: Message, reply: Message, items: list[Item]
    ) -> None:
        client.loader.close()
        client.renderer = client.renderer or ProgressiveRenderer(weakref.proxy(model))
        # If it were logged, this notice would be a red box that is saved with the notebook.
        notice = take_notice(get_device())
        asked = request["frame"]
        ratio = min(max(float(asked["ratio"]), 0.25), 4)
        frame = client.renderer.frame(ratio, asked["moving"], asked["playing"])
        if frame.picture is not None:
            file, image = io.BytesIO(), to_image(frame.picture)
            if (frame.settled and not asked["playing"]) or image.has_transparency_data:
                image.save(file, "PNG", compress_level=1)
            else:
                image.save(file, "JPEG", quality=85)
            items.append(Item({"name": "picture"}, file.getvalue()))
        stats = model.stats
        reply["frame"] = {
            "has_more": frame.more,
            "is_settled": frame.settled,
            "levels": stats["levels_drawn"],
            "is_preview": model.shows_preview,
            "is_limited": stats["limited_by_memory"],
            "loading": stats["loading_bricks"],
            "errors": list(map(str, model.errors)),
            "notice": notice,
        }
        if request.get("hover"):
            reply["pick"] = _describe_pick(model, *request["hover"])

    def _follow_change(self) -> None:
        """Send the change at once, since a running cell keeps the browser from asking for it."""
        if self._push is None or self._answering_thread == threading.get_ident():
            return
        changes = {}
        # The browser asks next, and the reply then reports any error.
        with self._lock, contextlib.suppress(OSError, ValueError):
            before = self._described[1] if self._described else {}
            changes = _find_changes(before, self._describe(self._require_model()))
        self._push(make_packet({"description": changes}))

    def _release(self) -> None:
        """Drop all references to voxels."""
        for client in list(self._clients.values()):
            client.loader.close()
            if client.renderer is not None:
                client.renderer.release()


def _find_changes(before: Description, after: Description) -> Description:
    return {key: part for key, part in after.items() if key not in before or before[key] != part}


def _probe_kernel() -> Message:
    try:
        get_device()
    except RuntimeError as error:
        return {"can_draw": False, "problem": str(error)}
    return {"can_draw": True}


def _describe_pick(model: ViewModel, column: float, row: float) -> Message | None:
    """Values are text, because JSON has no NaN."""
    panel = model.layout.find_panel(column, row)
    if panel is None or (pick := model.pick(panel, column, row, exact=False)) is None:
        return None

    def format_values(values: dict[str, Any]) -> list[tuple[str, str]]:
        pairs = ((name, value) for name, value in values.items() if value is not None)
        return [(name, f"{value:{'.6g' if value % 1 else '.0f'}}") for name, value in pairs]

    values = pick.value if isinstance(pick.value, dict) else {"value": pick.value}
    return asdict(pick) | {
        "value": format_values(values),
        "overlays": format_values(pick.overlays),
        "label": str(pick.label or ""),
    }
