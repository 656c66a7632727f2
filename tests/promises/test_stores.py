"""Stores written by any release open in every later one.

The files are never written again, and what they hold is stated here, apart from their writer.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import xvox
from xvox.cli.main import main

STORES = Path(__file__).parent / "stores"
OME_ZARRS = ["0.4.ome.zarr", "0.5.ome.zarr", "0.6.ome.zarr", "zipped.ozx"]
# The sizes of the dimensions before k, j and i.
OTHER_SIZES = {
    **{name: {"channel": 2, "time": 2} for name in OME_ZARRS},
    "bricks": {},
    "volume.nrrd": {},
    "series.nii.gz": {"time": 2},
    "poses.zarr": {"time": 2, "pose": 2},
}
TERMS = {"k": "inferior-to-superior", "j": "posterior-to-anterior", "i": "right-to-left"}
K, J, I = np.arange(2), np.arange(4), np.arange(66)  # noqa: E741


@pytest.fixture(params=sorted(one.name for one in STORES.iterdir() if one.is_dir()))
def release(request):
    return STORES / request.param


def values_at(sizes, k, j, i):
    k, j, i = np.ix_(k, j, i)
    volume = np.arange(np.prod(sizes, dtype=int)).reshape(*sizes, 1, 1, 1)
    return 1056 * volume + 528 * k + 132 * j + 2 * i


def assert_placed(array, k, j, i, shift=(0, 0, 0), atol=1e-9):
    k, j, i = np.meshgrid(k, j, i, indexing="ij")
    places = 10 + 1.92 * k - 0.42 * j, -20 + 0.56 * k + 1.44 * j, 30 - 0.5 * i
    for axis, place, step in zip("zyx", places, shift, strict=True):
        assert_allclose(array[axis].values, place + step, rtol=0, atol=atol)
    assert array.vox.affine.units == "mm"
    assert array.vox.orientation == TERMS


def test_this_version_has_stores():
    folder = STORES / xvox.__version__
    assert folder.is_dir(), "Run: python tests/promises/write_stores.py"


@pytest.mark.parametrize("name", OTHER_SIZES)
def test_values_places_and_attributes(release, name):
    array, sizes = xvox.open(release / name), OTHER_SIZES[name]
    j = [0, 1, 3] if "pose" in sizes else J
    assert array.dims == (*sizes, "k", "j", "i")
    assert array.dtype == np.uint16
    assert_array_equal(
        array.values, values_at(list(sizes.values()), K, j, I).astype("u2"), strict=True
    )
    first = array.isel(pose=0) if "pose" in sizes else array
    atol = 1e-6 if name == "series.nii.gz" else 1e-9  # NIfTI-1 has its matrix in float32
    assert_placed(first, K, j, I, atol=atol)
    assert array.attrs["subject"] == "Zoë"
    world_to_atlas = [[1, 0, 0, 5], [0, 0, -1, 6], [0, 1, 0, 7], [0, 0, 0, 1]]
    assert_allclose(first.vox.affine.spaces["atlas"], world_to_atlas, rtol=0, atol=atol)
    if "time" in sizes:
        assert first.time.values.tolist() == [3, 4.5]
        assert first.time.attrs == {
            "units": "s",
            "volume_acquisition_reference": "start",
            "volume_acquisition_duration": 0.25,
        }
    if "channel" in sizes:
        assert array.channel.values.tolist() == ["DAPI", "GFP"]


def test_poses(release):
    array = xvox.open(release / "poses.zarr")
    assert array.name == "power"
    assert array.j.values.tolist() == [0, 1, 3]
    assert array.time.values.tolist() == [[3, 3.5], [4.5, 5]]
    assert_placed(array.isel(pose=1), K, [0, 1, 3], I, shift=(4, 0, 1))


@pytest.mark.parametrize("name", [*OME_ZARRS, "bricks"])
def test_coarser_level(release, name):
    between = I[::2] + 0.5
    centres = ([0.5], [0.5, 2.5], between) if name == "bricks" else (K, J, between)
    array = xvox.open(release / name, level=1)
    assert_array_equal(array.values, values_at(list(OTHER_SIZES[name].values()), *centres))
    assert_placed(array, *centres)


@pytest.mark.parametrize("name", OME_ZARRS)
def test_labels(release, name):
    labels = xvox.open(release / name, image="labels/parts").squeeze()
    assert_array_equal(labels.values, values_at([], K, J, I) // 100)
    assert_placed(labels, K, J, I)


@pytest.mark.usefixtures("gpu")
def test_state_of_a_view(release, tmp_path):
    """A red projection on blue from above, x = 13.5 mm in column 40, at 2.1 columns a mm."""
    picture, state = tmp_path / "picture.png", tmp_path / "state.json"
    flags = ["--state", release / "view.json", "--save-state", state, "-o", picture]
    assert main(list(map(str, ["render", release / "volume.nrrd", *flags]))) == 0
    saved = json.loads((release / "view.json").read_bytes())
    assert saved.items() <= json.loads(state.read_bytes()).items()

    with Image.open(picture) as image:
        assert image.size == (81, 21)
        row = np.asarray(image)[10]
    # The clip is at x = 5, and the volume ends at x = 30.25.
    assert (row[:22] == (0, 0, 255)).all()
    assert (row[76:] == (0, 0, 255)).all()
    assert not row[23:75, 1:].any()
    # The ray of column 61 meets k = 1 at j = 1.61, i = 13. The window is 0 to 1200.
    assert row[61, 0] == pytest.approx(255 * (528 + 132 * 1.61 + 2 * 13) / 1200, abs=8)
