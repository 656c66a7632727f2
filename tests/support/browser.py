"""The viewer in a real Chromium, and JupyterLab on loopback."""

import base64
import contextlib
import io
import json
import os
import shutil
import subprocess
import sys

import nbformat
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from support.servers import wait_until

FLAGS = [
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
WEBGPU_FLAGS = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]
TIMEOUT_MS = 90_000
# Vulkan and EGL then find no driver.
NO_DRIVER = dict.fromkeys(
    ["VK_ICD_FILENAMES", "VK_DRIVER_FILES", "__EGL_VENDOR_LIBRARY_FILENAMES"], os.devnull
)
# Nothing that would reach past this machine.
LAB_OPTIONS = [
    "--no-browser",
    "--allow-root",
    "--ip=127.0.0.1",
    "--port=0",
    "--LabApp.news_url=None",
    "--LabApp.extension_manager=readonly",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.expose_app_in_browser=True",
    "--JupyterNotebookApp.expose_app_in_browser=True",
]


@contextlib.contextmanager
def running_lab(folder):
    """Gives a function from a path to its URL. The server has Notebook 7 as well."""
    kinds = ("RUNTIME", "CONFIG", "DATA")
    private = {f"JUPYTER_{kind}_DIR": str(folder / f".{kind}") for kind in kinds}
    settings = folder / ".CONFIG/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    command = [sys.executable, "-m", "jupyterlab", *LAB_OPTIONS]
    with (
        (folder / ".log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=os.environ | private, stderr=log) as process,
    ):
        try:
            # The page that opens the browser is written last, after the server's address.
            wait_until(lambda: any(folder.glob(".RUNTIME/jpserver-*-open.html")), 120)
            about = json.loads(next(folder.glob(".RUNTIME/jpserver-*.json")).read_text())
            yield lambda path: f"{about['url']}{path}?token={about['token']}"
        finally:
            process.terminate()


@contextlib.contextmanager
def running_chromium(has_webgpu=True):
    """Gives a function that opens a `Tab`. No tab may have an uncaught error."""
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if program is None and not os.environ.get("CI"):
        pytest.skip("chromium is not installed")
    expect.set_options(timeout=TIMEOUT_MS)
    errors = []
    with sync_playwright() as playwright:
        flags = FLAGS + (WEBGPU_FLAGS if has_webgpu else ["--disable-gpu"])
        browser = playwright.chromium.launch(executable_path=program, args=flags)

        def open_tab(url, script="", **options):
            page = browser.new_page(**{"viewport": {"width": 1100, "height": 1300}} | options)
            page.set_default_timeout(TIMEOUT_MS)
            # The notebooks have errors of their own, but only xvox's code comes from blobs.
            page.on(
                "pageerror", lambda error: "blob:" in error.stack and errors.append(error.stack)
            )
            page.add_init_script(COUNT_PAINTINGS + script)
            page.goto(url)
            return Tab(page)

        yield open_tab
        browser.close()
    assert not errors


COUNT_PAINTINGS = """
window.paintings = [];
new MutationObserver((all) => paintings.push(...all.map(({target}) => target.dataset.pixels)))
    .observe(document, {subtree: true, attributeFilter: ["data-pixels"]});
"""


class Tab:
    def __init__(self, page):
        self.page, self.root = page, page.locator(".xvox")
        self.canvas = page.locator(".xvox-picture")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.page.close()

    def control(self, label):
        return self.root.get_by_label(label, exact=True)

    def text(self, part):
        return self.page.locator(f".xvox-{part}")

    def rest(self):
        self.page.wait_for_selector(".xvox[data-state=idle]")

    def picture(self):
        """Wait until the viewer is idle, and return its pixels."""
        self.rest()
        return pixels_of(self.canvas)

    def count_paintings(self):
        return self.page.evaluate("paintings.length")

    def wait_for_painting(self, count):
        self.page.wait_for_function(f"() => paintings.length > {count}")

    def locate(self, right=0, down=0, target=None):
        """Return the place on the page that is this far from the middle of the picture."""
        box = (target or self.canvas).bounding_box()
        return box["x"] + box["width"] / 2 + right, box["y"] + box["height"] / 2 + down

    def point_at(self, right, down):
        self.page.mouse.move(*self.locate(right, down), steps=2)

    def drag(self, right, down, target=None):
        x, y = self.locate(target=target)
        self.page.mouse.move(x, y)
        self.page.mouse.down()
        self.page.mouse.move(x + right, y + down, steps=4)
        self.page.mouse.up()

    def turn_wheel(self, *pixels, at=(0, 0)):
        x, y = self.locate(*at)
        self.canvas.evaluate(
            """(canvas, [steps, clientX, clientY]) => steps.forEach((deltaY) =>
                canvas.dispatchEvent(new WheelEvent("wheel", {deltaY, clientX, clientY})))""",
            [pixels, x, y],
        )


def write_notebook(path, *cells):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(one) for one in cells])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, path)


def run_cell(page, number):
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'"
    )
    page.evaluate(
        """async (number) => {
            jupyterapp.shell.currentWidget.content.activeCellIndex = number;
            await jupyterapp.commands.execute("notebook:run-cell");
        }""",
        number,
    )


def pixels_of(canvas):
    return decoded(canvas.evaluate("canvas => canvas.toDataURL()").partition(",")[2])


def decoded(text):
    return np.array(Image.open(io.BytesIO(base64.b64decode(text))).convert("RGBA"))
