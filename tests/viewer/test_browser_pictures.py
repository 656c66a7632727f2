"""A saved page draws, in Chromium, the pictures that Python draws."""

import base64
import json
import re
import warnings

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from playwright.sync_api import expect

import xvox
from support import terabytes
from support.browser import running_chromium
from support.thresholds import FIRST_VALUES, assert_thresholds_hold, render_thresholds
from support.volumes import affine, volume
from xvox.render.encode import compute_cell_maps, encode
from xvox.render.refinement import build_trees
from xvox.scene.annotations import build_annotations
from xvox.viewer.packets import list_volumes

pytestmark = pytest.mark.slow

HEAD = xvox.phantom((80, 72, 66)).compute()
TILTED = HEAD.vox.affine.apply(affine((1, 1, 1), (3, -8, 5), (10, 0, 20))).vox.affine.set_units(
    "mm"
)
SIGNED = xvox.Overlay((TILTED[::3, ::3, ::3] - 1500.0).where(lambda z: z > -1400), threshold=700)
ATLAS = (HEAD[::2, ::2, ::2].astype("i8") // 1000 * 2**55).vox.as_labels(names={2**56: "brain"})
POINTS = xvox.Points([(40, 90, 0), (0, 0, -90)], 18, ["cyan", "lime"], ["front", "left"])
MESH = xvox.Mesh([(-90, 60, -99), (99, 0, 0), (-90, -40, 99)], [(0, 1, 2)], "orange", 0.5)
DYES = xr.concat([HEAD, HEAD.copy(data=HEAD.values[:, ::-1] // 16)], "channel")
EVERYTHING = {"overlays": [SIGNED, POINTS, MESH], "labels": ATLAS, "label_opacity": 0.1}
SCENES = {
    "dvr": (HEAD, {"perspective": True, "clip": [{"z": (None, 60)}, [(0, 0, 0), (0, -1, 2)]]}),
    "mip": (HEAD / 7, {"mode": "mip", "cmap": "magma", "gamma": 2}),
    "minip": (4000 - HEAD, {"mode": "minip", "camera": "left"}),
    "mean": (HEAD, {"mode": "mean", "vmin": 0, "vmax": 1500, "level": 1}),
    "iso": (HEAD, {"mode": "iso", "threshold": 600, "background": None}),
    "lod": (HEAD, {"mode": "lod", "shading": False, "background": "white"}),
    "channels": (DYES, {"shading": False, "slices": True}),
    "label image": (ATLAS, {"mode": "mip", "label_colors": {2**56: "red"}}),
    "layers in 3-D": (HEAD, {"shading": False, "opacity": [(0, 0), (1, 0.02)], **EVERYTHING}),
    "layers in a projection": (HEAD, {"mode": "mip", "overlays": [SIGNED, HEAD > 3000]}),
    "layers in slices": (
        HEAD,
        {"mode": "slices", "size": (390, 130), "label_outlines": True, **EVERYTHING},
    ),
}


@pytest.fixture(scope="module")
def open_tab():
    with running_chromium() as opener:
        yield opener


@pytest.fixture
def show(open_tab, tmp_path):
    def save_and_open(view, **options):
        view.save(tmp_path / "scene.html", **options)
        return open_tab((tmp_path / "scene.html").as_uri())

    return save_and_open


def premultiply(picture):
    return picture[..., :3] * (picture[..., 3:] / 255)


@pytest.mark.parametrize("name", SCENES)
def test_each_mode_and_kind_of_layer_is_within_2_grey_levels_of_pythons_picture(show, name):
    array, options = SCENES[name]
    view = array.vox.render(**{"size": (96, 80), "annotations": False} | options)
    with show(view) as tab:
        drawn = tab.picture()
        expect(tab.text("problem")).to_be_hidden()
    # At rest, the viewer averages eight passes of a volume rendering.
    truth = view.snapshot(8 if view._model.layout.panels[-1].scene.mode in ("dvr", "lod") else 1)
    shows = (truth != truth[0, 0]).any(axis=-1) | (drawn != truth[0, 0]).any(axis=-1)
    assert shows.mean() > 0.1
    assert np.abs(premultiply(drawn) - premultiply(truth))[shows].mean() < 2
    assert np.abs(drawn[..., 3].astype(int) - truth[..., 3])[shows].mean() < 2
    assert np.abs(premultiply(drawn[:, ::-1]) - premultiply(truth))[shows].mean() > 4


@pytest.mark.parametrize("first", FIRST_VALUES)
def test_a_value_at_the_threshold_is_shown_and_one_just_below_it_is_not(show, first):
    with show(render_thresholds(first)) as tab:
        assert_thresholds_hold(tab.picture())


def call(tab, module, code, argument=None):
    """Run ``code`` with a module of the viewer as ``own``, and with the view's ``state``."""
    return tab.page.evaluate(
        f"""async (argument) => {{
            const load = (name) => import([...xvoxModules].find(([code]) => code.startsWith(
                JSON.parse(assets.textContent).modules[name].slice(0, 60)))[1]);
            const own = await load("{module}");
            const bytes = Uint8Array.fromBase64(argument.packet);
            const packet = (await load("link.js")).readPacket(bytes);
            const state = packet.description;
            const panels = (await load("layout.js")).layOut(state);
            const scene = (await load("scene.js")).buildScene(state, panels.at(-1));
            {code}
        }}""",
        argument,
    )


def read_page(path):
    """Return the packet of a saved page in base64, and its JSON."""
    text = re.search(r'id="packet">([^<]*)<', path.read_text())[1]
    packet = base64.b64decode(text)
    return text, json.loads(packet[4 : 4 + int.from_bytes(packet[:4], "little")])


@pytest.fixture(scope="module")
def twin(open_tab, tmp_path_factory):
    """Gives a function that runs JavaScript on a view's description."""
    path = tmp_path_factory.mktemp("twins") / "a.html"
    volume(np.ones((2, 2, 2))).vox.render("slices", size=(30, 30)).save(path)
    with open_tab(path.as_uri()) as tab:
        tab.rest()

        def run(view, module, code):
            with warnings.catch_warnings(action="ignore", category=xvox.XvoxWarning):
                view.save(path, budget="700kB")
            return call(tab, module, code, {"packet": read_page(path)[0]})

        yield run


VIEWS = [
    {"slices": True, "camera": "superior", "size": (500, 300), "perspective": True},
    {"mode": "slices", "zoom": 3, "position": (9, -20, 30), "size": (250, 600)},
    {"mode": "mip", "size": (300, 260), "camera": "left", "colorbar": True},
]


@pytest.mark.parametrize("options", VIEWS)
def test_panels_and_annotations_agree_with_their_python_twins(twin, options):
    view = TILTED.vox.affine.apply(np.diag([1, 1, -1, 1])).vox.render(shading=False, **options)
    layout = view._model.layout
    code = "return [panels, own.listAnnotations(state, {levels: [], errors: []})];"
    panels, shapes = twin(view, "annotations.js", code)
    assert [tuple(panel["box"]) for panel in panels] == [panel.box for panel in layout.panels]
    for found, panel in zip(panels, layout.panels, strict=True):
        for name in ("eye", "right", "up", "forward", "pixel"):
            assert_allclose(found["view"][name], getattr(panel.scene.projection, name), atol=1e-9)
    truth = build_annotations(layout, [], "", False)
    assert [shape.get("text") for shape in shapes] == [shape.get("text") for shape in truth]
    for found, shape in zip(shapes, truth, strict=True):
        place = next(key for key in ("at", "line", "box") if key in shape)
        assert_allclose(found[place], shape[place], atol=3 if "is_tick" in shape else 1e-6)


def test_the_bricks_in_view_agree_with_their_python_twin(twin):
    camera = xvox.Camera((20, 150, -60), (0, 0, 0), (1, 0, 0), fov=20)
    view = xvox.phantom((600, 130, 260)).vox.render(
        "mip", camera=camera, clip={"y": (-40, None)}, size=(60, 50), level=None, vmin=0, vmax=1
    )
    code = (
        "return [...new own.Tree(scene).listPages(() => true)].map(([n]) => [n.level, ...n.index]);"
    )
    [tree] = build_trees(view._model.layout.panels[0].scene)
    truth = [list(key) for level in tree.walk(lambda key: True) for key in level]
    assert len({key[0] for key in truth}) > 3
    assert sorted(twin(view, "pages.js", code)) == sorted(truth)


def test_a_bricks_values_and_cell_map_agree_with_their_python_twins(twin):
    values = HEAD.values[::2, ::2, ::2] // 2
    view = volume(values).vox.render(vmin=0, vmax=2000, opacity=[(0.6, 0), (1, 1)], size=(9, 9))
    code = """
        const [channel] = scene.layers[0].channels;
        const [, encoding] = await own.encodeBrick(packet.items[0], channel);
        const {findVisibleEntries} = await load("scene.js");
        const counts = own.countVisible(findVisibleEntries(scene, 0, channel));
        const {codes} = await own.unpackBrick(packet.items[0]);
        return [own.mapCells([{encoding, channel, counts}], false), codes].map(String);"""
    cells, codes = (np.array(text.split(","), int) for text in twin(view, "bricks.js", code))
    layout = view._model.layout
    pyramid, visibilities = list_volumes(layout, 0)[0].pyramid, layout.panels[0].scene.visibilities
    voxels, _ = pyramid.read_brick(pyramid.coarsest)
    assert_array_equal(codes, voxels.ravel())
    _, encoding = encode(voxels, visibilities[0][0].window, norm16=True)
    [(truth, _)] = compute_cell_maps([[encoding]], visibilities[0])
    assert truth[..., 0].max() > 3
    assert_array_equal(cells, truth.ravel())


def test_every_shader_compiles_without_a_message(twin):
    code = """
        const device = await (await navigator.gpu.requestAdapter()).requestDevice();
        const module = device.createShaderModule({code: JSON.parse(assets.textContent).shaders});
        return (await module.getCompilationInfo()).messages.map(({message}) => message);"""
    assert twin(volume(np.ones((2, 2, 2))).vox.render("slices"), "device.js", code) == []


def test_a_page_asks_nothing_of_the_network_and_keeps_names_as_text(open_tab, server, tmp_path):
    name = "</title></script><img src=x onerror=\"document.title='run'\">"
    HEAD.assign_attrs(PatientName="Secret").vox.save(tmp_path / "patients.zarr", "voxeldata")
    remote = xvox.open(f"{server.url}/patients.zarr?key=Secret").rename(name)
    layer = xvox.Points([(0, 0, 0)], 30, names=[name], name=name)
    remote.vox.render("slices", plane="z", overlays=layer, size=(200, 200)).save(
        tmp_path / "a.html"
    )
    whole = (tmp_path / "a.html").read_text() + json.dumps(read_page(tmp_path / "a.html")[1])
    assert not [
        part for part in ("Secret", "patients", "127.0.0.1", str(tmp_path)) if part in whole
    ]
    with open_tab("about:blank") as tab:
        asked = []
        tab.page.on("request", lambda request: asked.append(request.url.partition(":")[0]))
        tab.page.goto((tmp_path / "a.html").as_uri())
        tab.control("Layers").click()
        tab.point_at(0, 0)
        expect(tab.text("readout")).to_contain_text(f"{name}  ·  z 0.0")
        assert (tab.page.title(), tab.page.locator("img").count()) == (name, 0)
    assert [scheme for scheme in asked if scheme not in ("blob", "data")] == ["file"]


def test_a_page_leaves_out_what_is_unticked(show, tmp_path):
    layers = [(HEAD > 3000).rename("shown"), HEAD.rename("hidden")]
    options = {"show_image": False, "overlay_styles": {"hidden": {"visible": False}}}
    view = HEAD.vox.render("slices", plane="z", overlays=layers, size=(80, 80), **options)
    with show(view) as tab:
        tab.rest()
        tab.point_at(0, 0)
        expect(tab.text("readout")).to_contain_text("value nan  ·  shown 0")
    packet = read_page(tmp_path / "scene.html")[1]
    assert "hidden" not in json.dumps(packet)
    assert max(item["top"] for item in packet["items"]) == 1


def test_a_page_keeps_to_its_budget_and_says_what_it_left_out(show, server, tmp_path):
    server.fault = terabytes.answer
    view = xvox.open(f"{server.url}/huge.zarr").vox.render("slices", plane="z", size=(100, 100))
    with pytest.warns(xvox.XvoxWarning, match="leaves out detail finer than level 7"):
        tab = show(view, budget="1MB")
    with tab:
        assert_allclose(tab.picture()[30:70, 30:70], view.snapshot()[30:70, 30:70], atol=2)
        expect(tab.text("status")).to_contain_text("leaves out detail finer than level 7")
    assert 0.3e6 < (tmp_path / "scene.html").stat().st_size <= 1e6
    with pytest.raises(ValueError, match=r"needs at least \d+ bytes"):
        view.save(tmp_path / "small.html", budget=1000)


def test_a_time_that_a_page_lacks_shows_no_other_times_voxels(show):
    values = np.random.default_rng(0).integers(100, 256, (9, 40, 40, 40), np.uint8)
    series = xvox.create_voxeldata(values, dims=("time", *"kji"), spacing=(1, 1, 1), dt=1)
    view = series.vox.render("slices", plane="z", size=(60, 60), annotations=False, vmin=0)
    with pytest.warns(xvox.XvoxWarning, match=r"leaves out \d of 9 times"):
        tab = show(view, budget="600kB")
    with tab:
        assert tab.picture()[30, 30, 0] > 90
        tab.control("Previous time").click()
        assert tab.picture()[30, 30, 0] == 0
        expect(tab.text("status")).to_contain_text("no voxels for t = 8")
