"""Real HTTP servers on loopback."""

import asyncio
import contextlib
import functools
import http.server
import threading

from aiohttp import web


class RangeServer:
    """aiohttp's file server. ``fault(request)`` may return a response to send instead."""

    def __init__(self, root):
        self.root, self.requests, self.fault = root, [], lambda request: None

    async def _handle(self, request):
        self.requests.append(request.path)
        faulty = self.fault(request)
        if faulty is not None:
            return faulty
        path = self.root / request.match_info["path"]
        return web.FileResponse(path) if path.is_file() else web.Response(status=404)

    async def _start(self):
        app = web.Application()
        app.router.add_get("/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *error):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class _Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


@contextlib.contextmanager
def server_without_ranges(root):
    """What ``python -m http.server`` runs: it answers a Range request with the whole file."""
    handler = functools.partial(_Quiet, directory=root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
