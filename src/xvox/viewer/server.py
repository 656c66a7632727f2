"""The server of ``xvox view``. It listens on loopback, and answers only under a random token."""

import asyncio
import os
import secrets
import sys
import webbrowser
from collections.abc import Callable

from aiohttp import web
from yarl import URL

from xvox.storage.serve import run_application
from xvox.viewer.model import ViewModel
from xvox.viewer.page import make_page
from xvox.viewer.session import Session

_HEADERS = {"Cache-Control": "no-store", "X-Frame-Options": "DENY"}


def serve_view(
    model: ViewModel, port: int, opens_browser: bool, announce: Callable[[str, int], None]
) -> None:
    """Run until interrupted. ``announce`` gets the address and the port once the server answers."""
    session, token = Session(model), secrets.token_urlsafe(24)
    # Other users can read a browser's command line, so that gets a ticket which works only once.
    tickets = [secrets.token_urlsafe(24)] * opens_browser

    async def handle(request: web.Request) -> web.Response:
        given = request.match_info["token"].encode(errors="replace")
        if tickets and secrets.compare_digest(given, tickets[0].encode()):
            tickets.clear()
            raise web.HTTPSeeOther(f"/{token}")
        if not secrets.compare_digest(given, token.encode()):
            raise web.HTTPForbidden(text="Open the whole address that xvox view printed.")
        if request.method == "GET":
            page = make_page(model.volume.name)
            return web.Response(body=page, content_type="text/html", headers=_HEADERS)
        packet = await asyncio.to_thread(session.answer, await request.json())
        return web.Response(body=packet, headers=_HEADERS)

    def start(url: str) -> None:
        announce(url + token, URL(url).port or port)
        if tickets and _has_screen():
            asyncio.get_running_loop().run_in_executor(None, webbrowser.open, url + tickets[0])

    application = web.Application()
    application.add_routes([web.get("/{token:.*}", handle), web.post("/{token:.*}", handle)])
    try:
        run_application(application, "127.0.0.1", port, start)
    finally:
        session.close()


def _has_screen() -> bool:
    """Without one, Python would start a text browser in this terminal."""
    names = ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")
    return sys.platform != "linux" or any(map(os.environ.get, names))
