"""Serve a folder over HTTP, for ``xvox serve``. Only allowed origins' pages may read it."""

import asyncio
import contextlib
import functools
import ipaddress
import itertools
import re
import socket
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from aiohttp import web
from yarl import URL

from xvox.storage.urls import is_loopback

_ZARR_FILES = (".zarray", ".zattrs", ".zgroup", ".zmetadata")
_CORS = {
    "Access-Control-Allow-Methods": "GET, HEAD, OPTIONS",
    "Access-Control-Allow-Headers": "Range, *",
    "Access-Control-Allow-Private-Network": "true",
    "Access-Control-Expose-Headers": "Accept-Ranges, Content-Length, Content-Range, ETag",
}
_SAFETY = {
    "X-Content-Type-Options": "nosniff",
    # This keeps other pages from embedding a file as a script or a picture.
    "Cross-Origin-Resource-Policy": "same-origin",
    "Vary": "Origin",
}


class _ExactFile(web.FileResponse):
    """Send the file itself. aiohttp would prefer a ``.gz`` beside it, which may be a link."""

    async def prepare(self, request: web.BaseRequest) -> Any:
        headers = request.headers.copy()
        headers.popall("Accept-Encoding", None)
        return await super().prepare(request.clone(headers=headers))


def _is_hidden(name: str) -> bool:
    *folders, last = re.split(r"[/\\]", name)
    parts = folders if last in _ZARR_FILES else [*folders, last]
    return any(part.startswith(".") for part in parts)


def _is_hidden_target(path: Path) -> bool:
    """DataLad keeps every file's content in git-annex's store, behind a link with its name."""
    return _is_hidden(re.sub(r"(^|/)\.git/annex/objects/", r"\1", path.as_posix()))


def _find_file(root: Path, name: str) -> Path | None:
    # Windows would connect to the host in //host/share merely to resolve it.
    if _is_hidden(name) or Path(name).anchor:
        return None
    try:
        path = (root / name).resolve()
        return path if path.is_relative_to(root) and path.is_file() else None
    except (OSError, ValueError, RuntimeError):
        return None


def _has_bad_link(root: Path, name: str) -> bool:
    """Detect a broken link, or one out of the root. Readers would take 404 for an empty chunk."""
    path = root
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        for part in itertools.takewhile(lambda part: part != "..", filter(None, name.split("/"))):
            path /= part
            if path.is_symlink() and not (path.exists() and path.resolve().is_relative_to(root)):
                return True
    return False


def _parse_origin(text: str) -> str:
    """Spell an origin as browsers send it."""
    if text in ("*", "null"):
        return text
    with contextlib.suppress(ValueError):
        if (url := URL(text)).host:
            return str(url.origin())
    raise ValueError(f"--cors needs an origin such as https://viewer.example, not {text!r}.")


def _is_own_host(header: str, host: str) -> bool:
    """Guard against DNS rebinding: a page that uses it sends its own name as the Host."""
    found = re.fullmatch(r"(?:\[(.*)\]|([^:]*?))\.?(?::\d*)?", header.lower())
    name = (found[1] or found[2] or "") if found else ""
    if is_loopback(name) or name == host.lower().removesuffix("."):
        return bool(name)
    if is_loopback(host) and host not in ("0.0.0.0", "::"):
        return False
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    machine = socket.gethostname().lower()
    return name in (machine, machine.partition(".")[0], f"{machine}.local") or (
        name == _look_up_full_name()
    )


@functools.cache
def _look_up_full_name() -> str:
    return socket.getfqdn().lower()


def _make_application(root: Path, host: str, origins: Collection[str]) -> web.Application:
    async def send(request: web.Request) -> web.StreamResponse:
        name = request.match_info["name"]
        # Clients that expect a bucket would take 403 for an absent chunk.
        if not _is_own_host(request.headers.get("Host", host), host):
            return web.Response(status=421, reason="Unknown host, give this name to --host")
        path = _find_file(root, name)
        if path is not None and _is_hidden_target(path.relative_to(root)):
            return web.Response(status=409, reason="Link leads to a hidden file")
        if path is not None:
            return _ExactFile(path)
        if not _is_hidden(name) and _has_bad_link(root, name):
            return web.Response(status=409, reason="Link leads out of the folder or nowhere")
        return web.Response(status=404)

    async def preflight(request: web.Request) -> web.StreamResponse:
        return web.Response(status=204)

    async def allow(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_SAFETY)
        origin = "*" if "*" in origins else request.headers.get("Origin")
        if origin in origins:
            response.headers.update(_CORS | {"Access-Control-Allow-Origin": str(origin)})

    application = web.Application()
    application.add_routes([web.get("/{name:.*}", send), web.options("/{name:.*}", preflight)])
    application.on_response_prepare.append(allow)
    return application


def serve_folder(
    folder: str, host: str, port: int, announce: Callable[[str], None], cors: Collection[str] = ()
) -> None:
    """Run until interrupted. ``announce`` gets the URL once it answers.

    Pages of the origins in ``cors`` may read the files.
    """
    root = Path(folder).expanduser().resolve()
    if not root.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder. Give the one that holds the data.")
    application = _make_application(root, host, [_parse_origin(origin) for origin in cors])
    run_application(application, host, port, announce)


def run_application(
    application: web.Application, host: str, port: int, announce: Callable[[str], None]
) -> None:
    if not 0 <= port < 2**16:
        raise ValueError(f"The port must be from 0 to 65535, not {port}.")

    async def run() -> None:
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, host, port).start()
            except OSError as error:
                raise OSError(
                    f"Cannot listen on {host}:{port} ({error.strerror}). Choose another "
                    "with --port, or 0 for a free one."
                ) from error
            announce(f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}/")
            await asyncio.Event().wait()
        finally:
            await runner.cleanup()

    asyncio.run(run())
