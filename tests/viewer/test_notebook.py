"""The widget, in JupyterLab in Chromium, on a store that is served over HTTP.

The store is a block with a bright spot near its left side, which moves up as time goes on.
"""

import json
import os
import shutil
import time

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from playwright.sync_api import expect

import xvox
from support.browser import chromium_page, decoded, pixels_of, run_cell, running_lab, write_notebook
from support.servers import RangeServer, wait_until

pytestmark = pytest.mark.slow

RATIO, SIZE, PIXELS_PER_MM = 2, (560, 240), 4
NAME = "<img src=x onerror=\"document.title='run'\">"
BLOCK, SPOT = 50, 200
SHOW = """
import xvox
camera = xvox.Camera((0, 200, 0), (0, 0, 0), (1, 0, 0), height=60)
start = dict(mode="mip", window=(127.5, 255), camera=camera, size={size}, annotations=False, time=0)
view = xvox.open({url!r}).rename({name!r}).vox.render(**start)
view
"""
RESET, RECOLOR = "view.update(**start, cmap=None)", 'view.update(cmap=["black", "red"])'


def write_store(path):
    values = np.full((3, 41, 41, 41), BLOCK, np.uint8)
    for n, frame in enumerate(values):
        frame[18 + 6 * n : 23 + 6 * n, 18:23, 6:11] = SPOT  # at z = 6 n, y = 0, x = -12
    times = xr.DataArray([0.0, 1.0, 2.0], dims="time", attrs={"units": "s"})
    place = {"spacing": (1, 1, 1), "origin": (-20,) * 3, "units": "mm", "orientation": "RAS"}
    xvox.create_voxeldata(values, dims=("time", *"kji"), time=times, **place).vox.save(path)


class WidgetPage:
    def __init__(self, page, folder):
        self.page, self.folder, self.canvas = page, folder, page.locator(".xvox-picture")

    def control(self, label):
        return self.page.locator(".xvox").get_by_label(label, exact=True)

    def picture(self):
        """Wait until the widget is idle, and return its pixels."""
        self.page.wait_for_selector(".xvox[data-state=idle]")
        return pixels_of(self.canvas)

    def spot(self):
        """Return the spot's (right, up) offset and its width, in mm at the initial zoom."""
        grey = self.picture()[..., 0]
        rows, columns = np.nonzero(grey > (BLOCK + SPOT) / 2)
        middle = np.array([columns.mean(), rows.mean()]) - (np.array(grey.shape[::-1]) - 1) / 2
        return np.array([*middle * (1, -1), np.ptp(columns) + 1]) / (RATIO * PIXELS_PER_MM)

    def point_at(self, right, down):
        box = self.canvas.bounding_box()
        self.page.mouse.move(box["x"] + SIZE[0] / 2 + right, box["y"] + SIZE[1] / 2 + down, steps=4)

    def drag(self, right, down):
        self.point_at(0, 0)
        self.picture()  # or the drag may be over before the hover has its answer
        self.page.mouse.down()
        self.point_at(right, down)
        self.page.mouse.up()

    def run(self, cell):
        before = self.page.evaluate("paintings")
        run_cell(self.page, cell)
        self.page.wait_for_function(f"paintings > {before}")


@pytest.fixture(scope="module")
def notebook(tmp_path_factory, gpu):
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if program is None and not os.environ.get("CI"):
        pytest.skip("chromium is not installed")
    folder = tmp_path_factory.mktemp("lab")
    write_store(folder / "a.zarr")
    with RangeServer(folder) as server, running_lab(folder) as url:
        show = SHOW.format(url=f"{server.url}/a.zarr", name=NAME, size=SIZE)
        write_notebook(folder / "a.ipynb", RESET, RECOLOR, show)
        with chromium_page(program, RATIO) as page:
            errors = []
            page.goto(url("a.ipynb"))
            run_cell(page, 2)
            (shown := WidgetPage(page, folder)).picture()
            page.on("pageerror", lambda error: errors.append(error))
            shown.canvas.evaluate(
                """canvas => {
                    Object.assign(window, {paintings: 0, sizes: []});
                    const count = () => (paintings++, sizes.push(canvas.dataset.pixels));
                    new MutationObserver(count).observe(canvas, {attributeFilter: ["data-pixels"]});
                }"""
            )
            yield shown
            assert not errors


@pytest.fixture
def shown(notebook):
    notebook.run(0)
    notebook.picture()
    expect(notebook.page.locator(".xvox-problem")).to_be_hidden()
    return notebook


def test_the_picture_has_the_screens_pixels_and_the_left_on_the_right(shown):
    assert shown.canvas.get_attribute("data-pixels") == f"{SIZE[0] * RATIO}x{SIZE[1] * RATIO}"
    assert_allclose(shown.spot(), (12, 0, 5), atol=0.15)
    assert shown.picture()[SIZE[1], SIZE[0]].tolist() == [BLOCK] * 3
    assert "requests" in shown.page.locator(".xvox-status").text_content()


def test_a_drag_turns_it_coarsely_and_then_it_is_refined_and_rests(shown):
    shown.page.evaluate("sizes.length = 0")
    shown.drag(80, 0)
    assert_allclose(shown.spot()[:2], (12 * np.cos(1.1 * np.pi * 80 / SIZE[1]), 0), atol=0.3)
    widths = [int(size.split("x")[0]) for size in shown.page.evaluate("sizes")]
    assert widths[0] < SIZE[0] * RATIO / 2
    assert widths[-1] == SIZE[0] * RATIO
    sent = shown.page.evaluate(
        """async () => {
            let sent = 0;
            const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel;
            kernel.anyMessage.connect((_, { msg }) => (sent += msg.header.msg_type === "comm_msg"));
            await new Promise((done) => setTimeout(done, 700));
            return sent;
        }"""
    )
    assert sent == 0


def test_a_drag_with_shift_pans(shown):
    shown.page.keyboard.down("Shift")
    shown.drag(-40, 20)
    shown.page.keyboard.up("Shift")
    assert_allclose(shown.spot(), (12 - 10, -5, 5), atol=0.3)
    assert shown.page.locator(".jp-mod-multiSelected").count() == 0


def test_the_wheel_zooms(shown):
    shown.point_at(0, 0)
    before = shown.page.evaluate("paintings")
    shown.canvas.dispatch_event("wheel", {"deltaY": -400, **find_center(shown.canvas)})
    shown.page.wait_for_function(f"paintings > {before}")
    assert_allclose(shown.spot(), np.array([12, 0, 5]) * 1.15**4, atol=0.3)


def find_center(target):
    box = target.bounding_box()
    return {"clientX": box["x"] + box["width"] / 2, "clientY": box["y"] + box["height"] / 2}


def test_the_window_is_typed_or_dragged(shown):
    shown.control("Window").click()
    shown.control("Window high").fill("100")
    shown.control("Window high").press("Tab")
    assert abs(int(shown.picture()[SIZE[1], SIZE[0], 0]) - 255 * BLOCK / 100) <= 1
    box = shown.page.locator(".xvox-histogram").bounding_box()
    shown.page.mouse.move(box["x"] + 8, box["y"] + 40)
    shown.page.mouse.down()
    shown.page.mouse.move(box["x"] + 68, box["y"] + 40, steps=3)
    shown.page.mouse.up()
    grey, low = (
        shown.picture()[SIZE[1], SIZE[0], 0],
        float(shown.control("Window low").input_value()),
    )
    assert 10 < low < BLOCK
    assert abs(grey - 255 * (BLOCK - low) / (100 - low)) <= 1
    shown.control("Window").click()


@pytest.mark.parametrize(
    ("mode", "grey"), [("minip", BLOCK), ("mean", (5 * SPOT + 36 * BLOCK) / 41)]
)
def test_the_mode_menu(shown, mode, grey):
    shown.control("Mode").select_option(mode)
    assert abs(shown.picture()[SIZE[1], SIZE[0] + 12 * RATIO * PIXELS_PER_MM, 0] - float(grey)) <= 1


def test_time_slides_and_plays(shown):
    shown.control("Time").fill("2")
    assert_allclose(shown.spot(), (12, 12, 5), atol=0.15)
    shown.control("Play").click()
    expect(shown.control("Time")).to_have_value("1", timeout=60_000)
    shown.control("Play").click()
    up = shown.spot()[1]
    time.sleep(0.3)
    assert abs(up - 6 * int(shown.control("Time").input_value())) < 0.15


def test_hovering_tells_the_place_and_the_value(shown):
    shown.point_at(12 * PIXELS_PER_MM, 0)
    expect(shown.page.locator(".xvox-readout")).to_contain_text(
        f"x -12.0 mm  ·  value {SPOT}", timeout=60_000
    )


def test_the_grip_resizes_it(shown):
    grip = find_center(shown.control("Resize"))
    shown.page.mouse.move(grip["clientX"], grip["clientY"])
    shown.page.mouse.down()
    shown.page.mouse.move(grip["clientX"] + 40, grip["clientY"] + 120, steps=3)
    shown.page.mouse.up()
    assert shown.picture().shape[:2] == ((SIZE[1] + 120) * RATIO, (SIZE[0] + 40) * RATIO)
    assert_allclose(shown.spot(), (18, 0, 7.5), atol=0.2)


def test_python_moves_the_live_view(shown):
    shown.run(1)
    assert shown.picture().max(axis=(0, 1)).tolist() == [SPOT, 0, 0]


def test_a_name_is_text(shown):
    shown.point_at(0, 0)
    shown.point_at(0, -SIZE[1])
    expect(shown.page.locator(".xvox-readout")).to_have_text(NAME)
    assert shown.page.locator(".xvox img").count() == 0


def test_a_saved_notebook_keeps_a_picture(shown):
    shown.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    wait_until(lambda: "image/png" in (shown.folder / "a.ipynb").read_text())
    [output] = json.loads((shown.folder / "a.ipynb").read_text())["cells"][2]["outputs"]
    assert decoded(output["data"]["image/png"]).max() == SPOT
