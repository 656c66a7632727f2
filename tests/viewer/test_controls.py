"""The viewer's controls and gestures, with the browser drawing and with the kernel drawing.

The volume is a block with a bright spot near its left side, which moves up as time goes on.
"""

import http.server
import json
import re
import threading

import numpy as np
import pytest
import xarray as xr
from aiohttp import web
from numpy.testing import assert_allclose
from PIL import Image
from playwright.sync_api import expect

import xvox
from support.browser import pixels_of, running_chromium
from support.servers import wait_until
from support.volumes import volume
from xvox.viewer.page import make_page
from xvox.viewer.session import Session

pytestmark = pytest.mark.slow

SIZE, PIXELS_PER_MM = (320, 120), 2
BLOCK, SPOT = 50, 200
CAMERA = xvox.Camera((0, 200, 0), (0, 0, 0), (1, 0, 0), height=SIZE[1] / PIXELS_PER_MM)
START = {"mode": "mip", "window": (127.5, 255), "camera": CAMERA, "size": SIZE}
LOSABLE = """
const request = GPUAdapter.prototype.requestDevice;
GPUAdapter.prototype.requestDevice = async function (...all) {
    return (window.device = await request.apply(this, all));
};
// It passes for a real GPU, so that the browser draws by default.
Object.defineProperty(GPUAdapter.prototype, "info", {get: () => ({})});
"""


def make_series():
    values = np.full((3, 41, 41, 41), BLOCK, np.uint8)
    for n, frame in enumerate(values):
        frame[18 + 6 * n : 23 + 6 * n, 18:23, 6:11] = SPOT  # at z = 6 n, y = 0, x = -12
    place = {"spacing": (1, 1, 1), "origin": (-20,) * 3, "units": "mm", "orientation": "RAS"}
    return xvox.create_voxeldata(values, dims=("time", *"kji"), dt=1, name="block", **place)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(make_page(""), "text/html")

    def do_POST(self):
        host, asked = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        host.is_awake.wait()
        packet = host.session.answer(asked)
        reply = json.loads(packet[4 : 4 + int.from_bytes(packet[:4], "little")])
        host.sent += [item["name"] for item in reply["items"]]
        self.reply(packet, "application/octet-stream")

    def reply(self, body, kind):
        self.send_response_only(200)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(body)


class Host(http.server.ThreadingHTTPServer):
    """Serves one view at a time. While ``is_awake`` is clear, it is like a busy kernel."""

    def __init__(self, open_tab):
        super().__init__(("127.0.0.1", 0), Handler)
        self.open_tab, self.is_awake = open_tab, threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def show(self, array, script="", tab=None, **options):
        self.view = array.vox.render(annotations=False, shading=False, **START | options)
        self.session, self.sent = Session(self.view._model), []
        self.is_awake.set()
        opened = self.open_tab(f"http://127.0.0.1:{self.server_port}", script, **tab or {})
        opened.rest()
        return opened


@pytest.fixture(scope="module")
def host(gpu):
    with running_chromium() as open_tab, Host(open_tab) as running:
        yield running
        running.is_awake.set()
        running.shutdown()


@pytest.fixture(params=["browser", "kernel"])
def show(host, request):
    def open_view(array=None, **options):
        tab = host.show(
            make_series() if array is None else array, renderer=request.param, **options
        )
        expect(tab.text("status")).to_contain_text(f"drawn by the {request.param}")
        return tab

    return open_view


def find_spot(picture, ratio=1):
    """Return the spot's (right, up) offset and its width, in mm at the initial zoom."""
    rows, columns = np.nonzero(picture[..., 0] > (BLOCK + SPOT) / 2)
    middle = np.array([columns.mean(), rows.mean()]) - (np.array(picture.shape[1::-1]) - 1) / 2
    return np.array([*middle * (1, -1), np.ptp(columns) + 1]) / (ratio * PIXELS_PER_MM)


def read_middle(tab, right=0):
    return tab.picture()[SIZE[1] // 2, SIZE[0] // 2 + right * PIXELS_PER_MM, :3].astype(int)


def assert_python_agrees(tab, host):
    assert np.abs(tab.picture().astype(int) - host.view.snapshot()).mean() < 0.5


def test_gestures_turn_pan_zoom_and_resize(show, host):
    with show(tab={"device_scale_factor": 2}) as tab:
        assert tab.canvas.get_attribute("data-pixels") == f"{2 * SIZE[0]}x{2 * SIZE[1]}"
        assert_allclose(find_spot(tab.picture(), 2), (12, 0, 5), atol=0.3)
        tab.drag(40, 0)
        turned = 12 * np.cos(1.1 * np.pi * 40 / SIZE[1])
        assert_allclose(find_spot(tab.picture(), 2)[:2], (turned, 0), atol=0.3)
        assert_allclose(find_spot(host.view.snapshot())[:2], (turned, 0), atol=0.3)
        tab.control("Reset the view").click()
        tab.page.keyboard.down("Shift")
        tab.drag(-20, 10)
        tab.page.keyboard.up("Shift")
        assert_allclose(find_spot(tab.picture(), 2), (2, -5, 5), atol=0.3)
        tab.control("Reset the view").click()
        tab.turn_wheel(-400)
        assert_allclose(find_spot(tab.picture(), 2), np.array([12, 0, 5]) * 1.15**4, atol=0.5)
        tab.control("Reset the view").click()
        tab.drag(40, 60, tab.control("Resize"))
        assert_allclose(find_spot(tab.picture(), 2), (18, 0, 7.5), atol=0.3)
        assert host.view.state["size"] == [SIZE[0] + 40, SIZE[1] + 60]


def test_two_fingers_zoom_and_a_narrow_page_fits(show):
    with show(tab={"has_touch": True, "viewport": {"width": 316, "height": 700}}) as tab:
        touch, (x, y) = tab.page.context.new_cdp_session(tab.page), tab.locate()
        for kind, reach in [("touchStart", 30), ("touchMove", 45), ("touchMove", 60)]:
            fingers = [{"x": x + side * reach, "y": y, "id": side + 1} for side in (-1, 1)]
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        tab.page.wait_for_timeout(50)
        assert_allclose(find_spot(tab.picture()), (24, 0, 10), atol=1)
        for drawer in ("Layers", "Window", "Clip"):
            tab.control(drawer).tap()
            assert tab.root.evaluate("root => [root.clientWidth, root.scrollWidth]") == [300, 300]


def test_the_window_is_typed_or_dragged(show, host):
    with show() as tab:
        expect(tab.control("CT preset")).to_be_hidden()
        tab.control("Window").click()
        # The low end passes the high one on its way.
        for end, value in [("low", "300"), ("high", "1500"), ("high", ""), ("low", "0")]:
            tab.control(f"Window {end}").fill(value)
            tab.control(f"Window {end}").press("Enter")
        expect(tab.control("Window high")).to_have_value("1500")
        assert_allclose(read_middle(tab), 255 * BLOCK / 1500, atol=1)
        assert host.view.state["window"] == [750, 1500]
        tab.control("Window high").fill("150")
        tab.control("Window high").press("Tab")
        tab.drag(30, 0, tab.text("histogram"))
        grey, low = read_middle(tab), float(tab.control("Window low").input_value())
        assert 10 < low < BLOCK
        assert_allclose(grey, 255 * (BLOCK - low) / 150, atol=1)


def test_modes_and_times_are_chosen_and_a_picture_is_saved(show, host):
    with show() as tab:
        tab.control("Mode").select_option("mean")
        assert_allclose(read_middle(tab, 12), (5 * SPOT + 36 * BLOCK) / 41, atol=1)
        tab.control("Mode").select_option("mip")
        tab.control("Previous time").click()
        assert_allclose(find_spot(tab.picture()), (12, 12, 5), atol=0.3)
        tab.control("Time").press("ArrowLeft")
        assert_allclose(find_spot(tab.picture()), (12, 6, 5), atol=0.3)
        tab.control("Play").click()
        tab.page.wait_for_function(
            "() => document.querySelector('[aria-label=Time]').value === '0'"
        )
        tab.control("Play").click()
        up = find_spot(tab.picture())[1]
        assert up == pytest.approx(6 * host.view.state["time"], abs=0.3)
        with tab.page.expect_download() as download:
            tab.control("Save a picture").click()
        assert download.value.suggested_filename == "block.png"
        with Image.open(download.value.path()) as saved:
            assert (np.asarray(saved.convert("RGBA")) == tab.picture()).all()


def test_the_readout_follows_the_pointer_and_the_wheel(show, host):
    with show() as tab:
        tab.point_at(12 * PIXELS_PER_MM, 0)
        expect(tab.text("readout")).to_contain_text(f"x -12.0 mm  ·  value {SPOT}")
    ramp = volume(np.broadcast_to(np.arange(40.5, 0, -1)[:, None, None], (41, 41, 41)))
    with show(ramp, mode="slices", plane="axial") as tab:
        tab.point_at(1, 1)
        expect(tab.text("readout")).to_contain_text("z 20.0")
        tab.turn_wheel(*[2] * 20)
        tab.turn_wheel(120, 53, *[20] * 5)
        expect(tab.text("readout")).to_contain_text("z 23.0")
        expect(tab.text("readout")).to_contain_text(re.compile("value (≈ )?17.5$"))
        tab.rest()
        assert host.view.state["position"][0] == 23


def test_a_cut_is_added_once_and_is_dragged_and_removed(show, host):
    with show() as tab:
        tab.control("Clip").click()
        for _ in range(2):
            tab.control("Cut away the near half").click()
        assert (read_middle(tab, 12)[0], len(host.view.state["clip"])) == (SPOT, 1)
        tab.control("Depth of cut 1").fill("0.7")
        assert read_middle(tab, 12)[0] == BLOCK
        tab.page.keyboard.down("Alt")
        tab.drag(0, 30)
        tab.page.keyboard.up("Alt")
        assert read_middle(tab, 12)[0] == SPOT
        assert_allclose(host.view.state["clip"][0][0], (0, 15 - 0.2 * 41, 0), atol=0.01)
        tab.control("Clip x from").fill("0.4")
        assert read_middle(tab, 12)[0] == 0
        tab.control("Remove cut 1").click()
        assert_python_agrees(tab, host)
        assert [list(part) for part in host.view.state["clip"]] == [["x"]]


def test_the_list_of_layers_hides_colours_and_fades(show, host):
    block = make_series()[0].drop_vars("time")
    dyes = xr.concat([block, block * 0 + 100], xr.DataArray(["GFP", "DAPI"], dims="channel"))
    layers = [
        xvox.Overlay(block.vox.crop(x=(0, 8)) / 10, threshold=1, cmap="gray", vmax=9, name="map"),
        xvox.Points([(0, 0, 16)], 3, name="dots"),
    ]
    labels = (block > 100).vox.as_labels(names={1: "spot"})
    options = {"mode": "slices", "plane": "coronal", "overlays": layers, "labels": labels}
    with show(dyes, label_opacity=1, **options) as tab:
        tab.control("Layers").click()
        tab.control("Show DAPI").uncheck()
        tab.control("Colour of GFP").fill("#ff0000")
        expect(tab.control("Show GFP")).to_have_css("accent-color", "rgb(255, 0, 0)")
        assert read_middle(tab, 4).tolist() == [BLOCK, 0, 0]
        tab.control("Colour of spot").fill("#0000ff")
        tab.control("Colour of dots").fill("#00ff00")
        tab.control("map high").fill("5")
        tab.control("map high").press("Enter")
        tab.control("Opacity of map").fill("0.5")
        seen = [read_middle(tab, right) for right in (16, -22, -6)]
        assert_allclose(seen, [(0, 0, 255), (0, 255, 0), (101, 64, 64)], atol=1)
        assert_python_agrees(tab, host)
        for name in ("spot", "dots", "map", "GFP"):
            tab.control(f"Show {name}").uncheck()
        assert not tab.picture()[..., :3].any()
        again = dyes.vox.render(overlays=layers, labels=labels, **host.view.state)
        assert not again.snapshot()[..., :3].any()


def test_the_browser_needs_no_answer_for_any_change_of_the_look_or_the_camera(host):
    with host.show(make_series(), renderer="browser") as tab:
        host.is_awake.clear()

        def wait_for(condition):
            wait_until(lambda: condition(pixels_of(tab.canvas)))

        tab.drag(SIZE[1] / 1.1, 0)
        wait_for(lambda picture: abs(find_spot(picture)[0] + 12) < 0.3)
        tab.point_at(-12 * PIXELS_PER_MM, 0)
        expect(tab.text("readout")).to_contain_text(f"value {SPOT}")
        tab.control("Layers").click()
        tab.control("Colour of block").fill("#00ff00")
        tab.control("block high").fill("100")
        tab.control("block high").press("Enter")
        wait_for(lambda picture: abs(picture[60, 160, :3] - [0, 127.5, 0]).max() < 1)
        tab.control("Clip").click()
        tab.control("Clip z from").fill("0.6")
        wait_for(lambda picture: picture[60, 160, 1] == 0)
        expect(tab.text("status")).to_contain_text("waiting for Python")
        assert host.view.state["cmap"] is None
        host.is_awake.set()
        assert_python_agrees(tab, host)


def test_the_camera_turns_on_while_another_time_is_awaited(host):
    with host.show(make_series(), renderer="browser") as tab:
        host.is_awake.clear()
        tab.control("Next time").click()
        tab.drag(SIZE[1] / 1.1, 0)
        wait_until(lambda: np.allclose(find_spot(pixels_of(tab.canvas))[:2], (-12, 0), atol=0.3))
        host.is_awake.set()
        assert_allclose(find_spot(tab.picture())[:2], (-12, 6), atol=0.3)


def test_the_browser_follows_python_in_every_change(host):
    block = make_series()[0].drop_vars("time")
    layers = {"overlays": xvox.Overlay(block, threshold=20, cmap="hot", vmin=0, vmax=300)}
    with host.show(block.chunk(16) * 1, mode="slices", plane="coronal", renderer="browser") as tab:
        tab.control("Window").click()
        for changes in [
            layers,
            {"overlays": xvox.Overlay(block, threshold=100, cmap="hot", vmin=0, vmax=300)},
            {
                "labels": block.astype(int),
                "label_colors": {BLOCK: "transparent", SPOT: "#ff000040"},
            },
        ]:
            host.view.update(**changes)
            # This makes the browser ask. From the second time on, it changes nothing in Python.
            tab.control("Reset window and opacity").click()
            assert_python_agrees(tab, host)
        tab.turn_wheel(500)
        assert_python_agrees(tab, host)
        host.view.update(label_opacity=0.3)
        tab.control("Reset the view").click()
        tab.rest()
        assert host.view.state["position"] == [0, 0, 0]


def test_a_far_window_keeps_its_precision(host):
    values = np.broadcast_to(60000 + np.arange(40), (40, 40, 40)).copy()
    values[0] = 0
    options = {"mode": "slices", "plane": "axial", "window": (100, 200), "renderer": "browser"}
    with host.show(volume(values), **options) as tab:
        tab.control("Window").click()
        for end, value in [("low", "60000"), ("high", "60040")]:
            tab.control(f"Window {end}").fill(value)
            tab.control(f"Window {end}").press("Enter")
        assert_python_agrees(tab, host)
        assert len(host.sent) == 1


def test_bricks_come_coarse_first_and_once_and_a_failed_one_is_reported(host, server, tmp_path):
    xvox.phantom(160).vox.save(tmp_path / "a.zarr")
    array = xvox.open(f"{server.url}/a.zarr")
    options = {"mode": "slices", "plane": "z", "size": (200, 200), "window": (2000, 4000)}
    with host.show(array, renderer="browser", **options) as tab:
        tab.turn_wheel(100, -100, 100)
        assert_python_agrees(tab, host)
        levels = [int(name.split("/")[3]) for name in host.sent]
        assert (levels[0], levels[-1], levels) == (2, 0, sorted(levels, reverse=True))
        assert len(set(host.sent)) == len(host.sent) < 20
    server.fault = lambda request: web.Response(status=403) if "/0/c" in request.path else None
    with host.show(xvox.open(f"{server.url}/a.zarr"), renderer="browser", **options) as tab:
        expect(tab.text("problem")).to_contain_text("HTTP 403")
        expect(tab.text("status")).to_contain_text("level 1")


def test_the_kernel_draws_by_default_for_a_software_adapter_and_after_a_lost_device(host):
    with host.show(make_series()) as tab:
        expect(tab.text("status")).to_contain_text("drawn by the kernel")
    with host.show(make_series(), LOSABLE) as tab:
        expect(tab.text("status")).to_contain_text("drawn by the browser")
        tab.page.evaluate("device.destroy()")
        expect(tab.text("status")).to_contain_text("drawn by the kernel")
        tab.control("Next time").click()
        assert_allclose(find_spot(tab.picture()), (12, 6, 5), atol=0.3)
        expect(tab.text("problem")).to_be_hidden()
