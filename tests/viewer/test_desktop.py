"""The desktop window: its events on an offscreen canvas, and `xvox view` on a virtual screen."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import ImageGrab
from rendercanvas.offscreen import RenderCanvas

import xvox
from support.raymarch import centroid
from support.servers import wait_until
from support.volumes import volume, write_nifti
from xvox.viewer.desktop import DesktopWindow

SPOT = np.zeros((21, 21, 21), np.uint8)
SPOT[9:12, 9:12, 1:4] = 255  # 8 voxels to the subject's left


def test_keys_and_drags_move_the_picture():
    camera = xvox.Camera((10, 99, 10), (10, 10, 10), (1, 0, 0), height=32)
    view = volume(SPOT).vox.render(camera=camera, size=(64, 64), annotations=False)
    canvas = RenderCanvas(size=(64, 64))
    window = DesktopWindow(view._model, canvas)

    def spot_after(*events):
        for event in events:
            canvas.submit_event({"modifiers": (), "buttons": (1,), "button": 1} | event)
        canvas._events.flush()
        window._moved_at = -np.inf
        return centroid([canvas.draw() for _ in range(3)][-1]) - 31.5

    assert_allclose(spot_after({"event_type": "key_down", "key": "2"}), (16, 0), atol=0.2)
    assert view.state["mode"] == "mip"
    half_turn = 64 / 1.1
    drag = [
        {"event_type": "pointer_down", "x": 2, "y": 32},
        {"event_type": "pointer_move", "x": 2 + half_turn, "y": 32},
        {"event_type": "pointer_up", "x": 2 + half_turn, "y": 32},
    ]
    assert_allclose(spot_after(*drag), (-16, 0), atol=0.2)
    assert spot_after({"event_type": "key_down", "key": "a"})[0] > 10
    canvas.close()


@pytest.fixture
def display():
    if shutil.which("Xvfb") is None and not os.environ.get("CI"):
        pytest.skip("Xvfb is not installed")
    command = ["Xvfb", "-displayfd", "1", "-screen", "0", "200x200x24", "-noreset"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        yield f":{server.stdout.readline().strip()}"
        server.terminate()


@pytest.mark.slow
def test_the_command_opens_a_window_with_the_left_on_the_right(tmp_path, display):
    path = write_nifti(tmp_path / "a.nii", SPOT)
    options = ["--camera", "anterior", "--mode", "mip", "--cmap", "green", "--size", "200", "200"]
    command = [sys.executable, "-m", "xvox", "view", path, *options]

    def green_columns():
        red, green, _ = np.moveaxis(np.array(ImageGrab.grab(xdisplay=display)), -1, 0)
        return np.nonzero((green > 100) & (red < 20))[1]

    with subprocess.Popen(command, env=os.environ | {"DISPLAY": display}) as process:
        try:
            wait_until(lambda: green_columns().size or process.poll() is not None)
            assert green_columns().min() > 120
        finally:
            process.terminate()


@pytest.mark.slow
def test_without_a_display_the_command_says_what_to_use(tmp_path):
    if sys.platform != "linux":
        pytest.skip("only Linux can lack a display")
    command = [sys.executable, "-m", "xvox", "view", write_nifti(tmp_path / "a.nii", SPOT)]
    bare = {name: value for name, value in os.environ.items() if "DISPLAY" not in name}
    done = subprocess.run(command, env=bare, capture_output=True, text=True)
    assert done.returncode
    assert done.stderr.splitlines()[-1].endswith("Use a notebook, or xvox render.")
