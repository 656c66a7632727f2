"""The tutorials run as they stand, and find what their sample files were made from."""

import contextlib
import io
import re
from types import SimpleNamespace

import nibabel
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from numpy.testing import assert_allclose
from PIL import Image, ImageOps
from playwright.sync_api import expect
from scipy.spatial import KDTree

from support.browser import running_chromium
from support.manual import DOCS, look_alike, read_blocks, run_python

pytestmark = pytest.mark.slow

NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
CENTROID = ["centroid_z", "centroid_y", "centroid_x"]


def follow(page, folder):
    """Run a tutorial. Its steps see only the sample's files, as a reader may skip that block."""
    (_, sample), *steps = read_blocks(DOCS / page, ["python"])
    truth, names = {}, {}
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
        run_python(sample, truth)
        for _, code in steps:
            run_python(code, names)
    shown = "".join(text for _, text in read_blocks(DOCS / page, ["text"]))
    return SimpleNamespace(folder=folder, truth=truth, printed=printed.getvalue(), shown=shown)


@pytest.fixture(scope="module")
def atlas(tmp_path_factory):
    return follow("tutorial-atlas.md", tmp_path_factory.mktemp("atlas"))


@pytest.fixture(scope="module")
def light_sheet(tmp_path_factory):
    return follow("tutorial-light-sheet.md", tmp_path_factory.mktemp("light_sheet"))


@pytest.mark.parametrize("name", ["atlas", "light_sheet"])
def test_a_tutorial_shows_what_it_prints(name, request):
    run = request.getfixturevalue(name)
    assert NUMBER.sub("0", run.printed).split() == NUMBER.sub("0", run.shown).split()
    printed, shown = (np.array(NUMBER.findall(text), float) for text in (run.printed, run.shown))
    assert_allclose(printed, shown, rtol=0.05)  # A fit may end a little elsewhere on another CPU.


@pytest.mark.parametrize(
    ("name", "file"), [("atlas", "perfusion.png"), ("light_sheet", "nuclei.png")]
)
def test_a_tutorial_shows_the_figure_that_it_makes(name, file, request):
    path = request.getfixturevalue(name).folder / file
    with Image.open(path) as drawn, Image.open(DOCS / "pictures" / file) as kept:
        assert drawn.size == kept.size, f"Copy {path} to docs/pictures."
        assert look_alike(drawn, kept), f"Copy {path} to docs/pictures."
        assert not look_alike(ImageOps.mirror(drawn), kept)


def test_itk_finds_the_patients_pose_in_the_written_transform(atlas):
    transform = sitk.ReadTransform(atlas.folder / "template_to_t1.mat")
    to_lps = np.array([-1, -1, 1])
    for zyx in np.random.default_rng(0).uniform(-60, 60, (20, 3)):
        moved = np.array(transform.TransformPoint(zyx[::-1] * to_lps)) * to_lps
        assert_allclose(moved[::-1], (atlas.truth["pose"] @ [*zyx, 1])[:3], atol=0.5)


def test_nibabel_finds_the_regions_on_the_patients_own_sides(atlas):
    saved = nibabel.load(atlas.folder / "regions.nii.gz")
    labels = np.asarray(saved.dataobj)
    xyz = nibabel.affines.apply_affine(saved.affine, np.argwhere(labels))
    _, y, x = nibabel.affines.apply_affine(atlas.truth["pose"], xyz[:, ::-1]).T
    assert (labels[labels > 0] == 1 + (x > 0) + 2 * (y < 0)).mean() > 0.99


def test_the_table_has_the_true_regions_and_the_low_perfusion_on_the_left(atlas):
    table = pd.read_csv(atlas.folder / "perfusion.csv")
    assert list(table["name"]) == ["left front", "right front", "left back", "right back"]
    lobes, pose = atlas.truth["lobes"].values, atlas.truth["pose"]
    for row in table.itertuples():
        inside = lobes == row.label
        centre = np.linalg.solve(pose, [*(3 * np.argwhere(inside).mean(axis=0) - 118.5), 1])
        assert_allclose([row.centroid_z, row.centroid_y, row.centroid_x], centre[:3], atol=1)
        assert row.volume == pytest.approx(inside.sum() * 3**3 / np.linalg.det(pose), rel=0.03)
        # The map's voxels at a region's edge mix in its neighbours.
        assert row.mean == pytest.approx(atlas.truth["flow"].values[inside].mean(), rel=0.06)
    assert table["mean"][0] / table["mean"][1] == pytest.approx(0.5, abs=0.06)


def test_the_table_has_every_nucleus_at_its_true_place_and_size(light_sheet):
    table = pd.read_csv(light_sheet.folder / "nuclei.csv")
    centres, radii = light_sheet.truth["centres"], light_sheet.truth["radii"]
    distances, nearest = KDTree(centres).query(table[CENTROID])
    assert sorted(nearest) == list(range(len(centres)))
    assert distances.max() < 0.1  # µm, which is a fifth of a voxel
    assert_allclose(np.cbrt(table["volume"] * 3 / (4 * np.pi)), radii[nearest], atol=0.15)
    assert_allclose(table["mean"], 300, rtol=0.05)


def test_the_shared_page_gives_a_nucleus_its_number_in_the_table(light_sheet):
    table = pd.read_csv(light_sheet.folder / "nuclei.csv")
    _, row = KDTree(table[CENTROID]).query((12, 24, 52))
    with running_chromium() as open_tab:
        # A coarse screen is quicker to draw without a GPU.
        tab = open_tab((light_sheet.folder / "nuclei.html").as_uri(), device_scale_factor=0.5)
        tab.rest()
        tab.point_at(-179, -179)  # the crosshair of the first slice
        expect(tab.text("readout")).to_contain_text(re.compile(f"label {table.label[row]}$"))
