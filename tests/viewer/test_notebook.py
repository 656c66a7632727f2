"""The widget in JupyterLab, Notebook 7, marimo and nbconvert. test_controls.py has its controls."""

import json
import re
import socket

import nbconvert
import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient
from playwright.sync_api import expect

import xvox
from support.browser import (
    decoded,
    pixels_of,
    run_cell,
    running_chromium,
    running_lab,
    write_notebook,
)
from support.processes import started
from support.servers import wait_until

pytestmark = pytest.mark.slow

# A block with a bright spot on its left, which is on the picture's right.
MAKE = """
import gc, pathlib, time, weakref
import numpy as np, xvox

def render(**options):
    values = np.full((3, 41, 41, 41), 50, np.uint8)
    values[:, 18:23, 18:23, 6:11] = 200
    place = dict(spacing=(1, 1, 1), origin=(-20,) * 3, orientation="RAS", dt=1)
    block = xvox.create_voxeldata(values, dims=("time", *"kji"), **place)
    camera = xvox.Camera((0, 200, 0), (0, 0, 0), (1, 0, 0), height=60)
    start = dict(vmin=0, vmax=255, camera=camera, size=(560, 120), annotations=False)
    return block.vox.render("mip", **start, **options)
"""
CELLS = {
    "make": MAKE,
    "show": 'view = render(renderer="browser")\nview',
    "recolor": 'view.update(cmap=["black", "red"])',
    "sleep": """
view.update(vmax=200)
pathlib.Path("asleep").touch()
while not pathlib.Path("wake").exists():
    time.sleep(0.05)""",
    "state": "pathlib.Path('state.json').write_text(__import__('json').dumps(view.state));",
    "unnamed": """
made = globals().get("made", [])
made.append(weakref.ref((unnamed := [render()])[0]._model.array.data))
unnamed.pop()""",
    "count": "print('alive:', sum(voxels() is not None for voxels in made))",
}
HALF_TURN = 120 / 1.1


def find_side(picture):
    return np.sign(np.nonzero(picture[..., 0] > 125)[1].mean() - picture.shape[1] / 2)


@pytest.fixture(scope="module")
def open_tab():
    with running_chromium() as opener:
        yield opener


@pytest.fixture(scope="module")
def lab(tmp_path_factory, gpu):
    folder = tmp_path_factory.mktemp("lab")
    with running_lab(folder) as url:
        yield folder, url


def run(tab, *names):
    for name in names:
        run_cell(tab.page, list(CELLS).index(name))


@pytest.fixture(scope="module")
def notebook(lab, open_tab):
    write_notebook(lab[0] / "a.ipynb", *CELLS.values())
    with open_tab(lab[1]("doc/tree/a.ipynb"), viewport={"width": 1100, "height": 2000}) as tab:
        run(tab, "make")
        yield tab


@pytest.fixture
def shown(notebook):
    run(notebook, "show")
    notebook.root = notebook.page.locator(".xvox").first
    notebook.canvas = notebook.page.locator(".xvox-picture").first
    notebook.rest()
    return notebook


def test_a_drag_draws_frames_while_the_kernel_sleeps_and_python_then_catches_up(shown, lab):
    folder, page = lab[0], shown.page
    expect(shown.text("status")).to_contain_text("drawn by the browser")
    assert find_side(shown.picture()) == 1
    page.evaluate(
        """(number) => {
            jupyterapp.shell.currentWidget.content.activeCellIndex = number;
            jupyterapp.commands.execute("notebook:run-cell");
        }""",
        list(CELLS).index("sleep"),
    )
    wait_until((folder / "asleep").exists)
    wait_until(lambda: pixels_of(shown.canvas)[..., 0].max() == 255)
    before = shown.count_paintings()
    shown.drag(HALF_TURN, 0)
    wait_until(lambda: find_side(pixels_of(shown.canvas)) == -1)
    assert shown.count_paintings() > before
    expect(shown.text("status")).to_contain_text("waiting for Python")
    (folder / "wake").touch()
    shown.rest()
    run(shown, "state")
    assert json.loads((folder / "state.json").read_text())["camera"]["position"][1] < -199


def test_python_changes_the_view_and_a_saved_notebook_shows_it_as_last_seen(shown, lab):
    before = shown.count_paintings()
    run(shown, "recolor")
    shown.wait_for_painting(before)
    shown.drag(HALF_TURN, 0)
    seen = shown.picture()
    assert (seen[..., :3].max(axis=(0, 1)).tolist(), find_side(seen)) == ([200, 0, 0], -1)
    still = shown.page.locator("img[class^=xvox-still]")
    expect(still).to_be_hidden()
    wait_until(lambda: find_side(decoded(still.get_attribute("src").partition(",")[2])) == -1)
    shown.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    saved = nbformat.read(lab[0] / "a.ipynb", 4)
    assert (decoded(saved.cells[1].outputs[-1].data["image/png"]) == seen).all()
    page, _ = nbconvert.HTMLExporter().from_notebook_node(saved)
    [embedded] = re.findall(r'class="xvox-still[^>]*base64,([^"]*)"', page)
    assert (decoded(embedded) == seen).all()


def test_keys_in_the_bar_do_not_reach_jupyterlab(shown):
    shown.control("Mode").press("m")
    shown.control("Mode").select_option("mip")
    shown.control("Time").press("ArrowRight")
    expect(shown.control("Time")).to_have_value("1")
    shown.control("Window").click()
    shown.control("Window high").fill("100")
    shown.control("Window high").press("Enter")
    assert abs(shown.picture()[60, 280, 0] - 127.5) < 1
    assert shown.page.locator(".jp-MarkdownCell").count() == 0


def test_a_cell_that_runs_again_frees_its_view_and_a_reload_brings_the_views_back(shown):
    run(shown, "unnamed", "unnamed", "unnamed", "count")
    expect(shown.page.get_by_text(re.compile(r"alive: \d"))).to_have_text("alive: 1")
    shown.drag(HALF_TURN, 0)
    shown.rest()
    shown.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    shown.page.reload()
    expect(shown.page.locator(".xvox-drawn[data-state=idle]")).to_have_count(2)
    pictures = map(pixels_of, shown.page.locator(".xvox-picture").all())
    assert list(map(find_side, pictures)) == [-1, 1]


def test_notebook_7(lab, open_tab):
    write_notebook(lab[0] / "b.ipynb", MAKE + CELLS["show"])
    with open_tab(lab[1]("notebooks/b.ipynb")) as tab:
        run_cell(tab.page, 0)
        tab.rest()
        tab.drag(HALF_TURN, 0)
        assert find_side(tab.picture()) == -1


def test_marimo(open_tab, tmp_path, monkeypatch):
    monkeypatch.setenv("MARIMO_SKIP_UPDATE_CHECK", "1")
    cell = "\n".join(f"    {line}" for line in (MAKE + CELLS["show"]).splitlines())
    code = f"import marimo\napp = marimo.App()\n\n@app.cell\ndef _():{cell}\n    return\n"
    (tmp_path / "app.py").write_text(code)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = f"-m marimo run app.py --headless --no-token --host 127.0.0.1 --port {port}"
    with started(*arguments.split(), cwd=tmp_path):
        wait_until(lambda: not socket_is_closed(port), 120)
        with open_tab("about:blank") as tab:
            tab.page.route(re.compile("^https:"), lambda route: route.abort())
            tab.page.goto(f"http://127.0.0.1:{port}")
            tab.rest()
            tab.drag(HALF_TURN, 0)
            assert find_side(tab.picture()) == -1


def socket_is_closed(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port))


def test_a_notebook_that_runs_without_a_browser_keeps_the_finished_picture(gpu):
    code = "xvox.phantom(130).vox.render('mip', size=(150, 150))"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(f"import xvox\n{code}")])
    NotebookClient(notebook, kernel_name="python3").execute()
    still = decoded(notebook.cells[0].outputs[-1].data["image/png"])
    assert (still == eval(code, {"xvox": xvox}).snapshot()).all()
