"""The browser's code, and the HTML page that runs it outside a notebook."""

import base64
import functools
import html
import json
from importlib import resources
from typing import Any

from xvox.render.raycast import describe_uniforms, read_shaders

_STATIC = resources.files("xvox.viewer") / "static"
# The page may run its own code, and reach nothing but its own server, if it has one.
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' blob:; style-src 'unsafe-inline'; "
    "img-src data: blob:; connect-src {connect}; base-uri 'none'; form-action 'none'"
)
_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="referrer" content="no-referrer">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>{style}</style>
</head>
<body class="xvox-page">
<main></main>
{still}
<script type="application/json" id="assets">{assets}</script>
<script type="text/plain" id="packet">{packet}</script>
<script type="module">
{boot}
const assets = JSON.parse(document.getElementById("assets").textContent);
(await loadViewer(assets)).mountPage(assets);
</script>
</body>
</html>
"""
_STILL = """<img class="xvox-still" alt="A still picture" src="data:image/png;base64,{}">
<noscript><p>This is a still picture, because JavaScript is turned off.</p></noscript>"""


def read_static(name: str) -> str:
    return (_STATIC / name).read_text(encoding="utf-8")


@functools.cache
def read_assets() -> dict[str, Any]:
    """Return the modules that static/boot.js loads, and the shaders with their uniforms."""
    names = {file.name for file in _STATIC.iterdir() if file.name.endswith(".js")}
    modules = {name: read_static(name) for name in sorted(names - {"boot.js", "types.js"})}
    return {"modules": modules, "shaders": read_shaders(), "uniforms": describe_uniforms()}


def make_page(title: str, packet: bytes = b"", still: str = "") -> bytes:
    """A page without a ``packet`` gets everything from its server. ``still`` is a base64 PNG."""
    return _PAGE.format(
        policy=_POLICY.format(connect="'none'" if packet else "'self'"),
        title=html.escape(title or "xvox"),
        style=read_static("viewer.css"),
        still=still and _STILL.format(still),
        assets=json.dumps(read_assets()).replace("<", "\\u003c"),
        packet=base64.b64encode(packet).decode(),
        boot=read_static("boot.js"),
    ).encode(errors="replace")
