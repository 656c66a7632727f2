"""Compare the viewer when the browser draws and when the kernel draws, in Chromium."""

import shutil
import statistics
import subprocess
import sys
import time
from importlib import metadata

from playwright.sync_api import sync_playwright
from scene import SIZE, TEMPLATE
from table import Row

KERNEL = "xvox, drawn by the kernel"
_FLAGS = [
    *("--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader", "--disable-quic"),
    *("--no-first-run", "--disable-background-networking", "--disable-component-update"),
]
_LOOK = "--vmin 0 --vmax 255 --opacity 0.235:0 1:0.3 --no-shading --camera anterior"
_UNITS = {
    "Time to the first picture": "s",
    "Time to the finished picture": "s",
    "Bytes until the picture is finished": "MiB",
    "Time to finish after a turn": "s",
    "Bytes for a drag": "KiB",
}


def measure(playwright, url):
    """Return the figures in the order of `_UNITS`."""
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_FLAGS)
    page, replies = browser.new_page(), []
    page.set_default_timeout(300_000)
    page.on("response", lambda reply: replies.append(int(reply.headers.get("content-length", 0))))
    start = time.perf_counter()
    page.goto(url)
    page.wait_for_selector(".xvox-drawn")
    first = time.perf_counter() - start
    page.wait_for_selector(".xvox[data-state=idle]")
    finished, loaded = time.perf_counter() - start, sum(replies)
    box = page.locator(".xvox-picture").bounding_box()
    page.mouse.move(box["x"] + 100, box["y"] + 200)
    page.mouse.down()
    for step in range(30):
        page.mouse.move(box["x"] + 105 + 5 * step, box["y"] + 200)
        page.wait_for_timeout(66)
    page.mouse.up()
    start = time.perf_counter()
    page.wait_for_selector(".xvox[data-state=idle]")
    turned = time.perf_counter() - start
    assert "level 0" in page.locator(".xvox-status").text_content()
    browser.close()
    return first, finished, loaded / 2**20, turned, (sum(replies) - loaded) / 2**10


def run(playwright, renderer):
    source = str(metadata.distribution("nilearn").locate_file(TEMPLATE))
    options = f"{_LOOK} --size {SIZE} {SIZE} --no-browser --renderer {renderer}".split()
    command = [sys.executable, "-m", "xvox", "view", source, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            return measure(playwright, server.stdout.readline().decode().strip())
        finally:
            server.terminate()


def rows():
    with sync_playwright() as playwright:
        runs = [[run(playwright, name) for name in ("browser", "kernel")] for _ in range(3)]
    for n, (work, unit) in enumerate(_UNITS.items()):
        ours, theirs = (statistics.median(pair[side][n] for pair in runs) for side in (0, 1))
        yield Row(work, KERNEL, ours, theirs, unit=unit)
