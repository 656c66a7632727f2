"""One event loop and its kept-alive connections, on a thread of their own."""

import asyncio
import atexit
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

import aiohttp

from xvox.flow.errand import result_of
from xvox.flow.process import per_process

T = TypeVar("T")


class Client:
    """The caller's own loop, if it has one, is never touched."""

    def __init__(self) -> None:
        self._loop, self._pid = asyncio.new_event_loop(), os.getpid()
        self._sessions: dict[tuple[int, bool], aiohttp.ClientSession] = {}
        threading.Thread(target=self._loop.run_forever, name="xvox-http", daemon=True).start()
        atexit.register(self._close)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return result_of(future)
        finally:
            future.cancel()

    def session(self, connections: int, trust_env: bool) -> aiohttp.ClientSession:
        """Call this on the loop."""
        if (key := (connections, trust_env)) not in self._sessions:
            connector = aiohttp.TCPConnector(limit=0, limit_per_host=connections)
            self._sessions[key] = aiohttp.ClientSession(
                connector=connector, trust_env=trust_env, read_bufsize=2**20
            )
        return self._sessions[key]

    def _close(self) -> None:
        if os.getpid() == self._pid:
            for session in list(self._sessions.values()):
                self.run(session.close())


client = per_process(Client)
