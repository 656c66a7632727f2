"""Memory, defaults, annotations and arguments of a view."""

import base64
import io

import dask.array
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import xvox
from support.raymarch import raymarch
from support.volumes import (
    affine,
    block_means,
    numbered,
    space_axes,
    volume,
    write_nifti,
    write_ome_zarr,
)

SMALL = {"size": (96, 96), "annotations": False, "shading": False}


def close_up(target, height=40):
    return xvox.Camera(np.add(target, (0, 300, 0)), target, (1, 0, 0), height=height)


@pytest.fixture(scope="module")
def head():
    return xvox.phantom(256).compute()


def test_the_atlas_is_sized_to_the_data():
    view = volume(numbered((10, 10, 10))).vox.render(size=(9, 9))
    view.snapshot()
    assert view.stats["atlas_slots"] == 1


@pytest.mark.slow
def test_a_volume_eight_times_the_budget_renders_and_shows_full_detail_up_close(head):
    budget = head.nbytes // 8
    options = {"window": (2000, 4000), "opacity": [(0.3, 0), (1, 0.3)], "size": (256, 256)}
    whole = xvox.Camera((0, 300, 0), (0, 0, 0), (1, 0, 0), height=250)
    view = head.vox.render(memory=budget, camera=whole, **SMALL | options)
    matrix = head.vox.affine.voxel_to_world
    mixed = view.snapshot()[..., 0]
    assert view.stats["atlas_bytes"] <= budget
    assert view.stats["limited_by_memory"]
    view.update(level=2)
    coarse = view.snapshot()[..., 0]
    assert view.stats["levels_drawn"] == [2]
    coarse_matrix = matrix @ affine(spacing=(4, 4, 4), origin=(1.5, 1.5, 1.5))
    means = block_means(head.values, 4)
    expected = raymarch(means, coarse_matrix, whole, finest=matrix[0, 0], **options)
    assert_allclose(coarse, expected, atol=2)
    truth = head.vox.render(camera=whole, **SMALL | options).snapshot()[..., 0].astype(int)
    assert np.abs(mixed - truth).mean() < np.abs(coarse - truth).mean()

    near = xvox.Camera((30, 61, -30), (30, 100, -30), (1, 0, 0), height=30)
    view.update(camera=near, level=None)
    detail = view.snapshot()[..., 0]
    assert view.stats["levels_drawn"] == [0]
    assert detail.std() > 10
    assert_allclose(detail, raymarch(head.values, matrix, near, **options), atol=2)


def test_eviction_leaves_no_trace_in_the_picture():
    """Rays run through voxel centres, so each pixel is a stored value."""
    values = (np.random.default_rng(0).random((256, 64, 256)) ** 40 * 255).astype(np.uint8)
    view = volume(values).vox.render("mip", memory="5MiB", window=(127.5, 255), **SMALL)
    for k, i in [(16, 16), (144, 144), (16, 144), (144, 16), (16, 16)]:
        view.update(camera=close_up((k + 47.5, 0, i + 47.5), height=96))
        expected = values[k : k + 96, :, i : i + 96].max(axis=1)[::-1, ::-1]
        assert_array_equal(view.snapshot()[..., 0], expected)
        loaded = view.stats["loaded_bricks"]
        assert_array_equal(view.snapshot()[..., 0], expected)
        assert view.stats["loaded_bricks"] == loaded
    assert view.stats["evicted_bricks"] > 0


@pytest.mark.slow
def test_terabytes_cost_only_what_is_in_view():
    view = xvox.phantom(16384).vox.render(memory="64MiB", **SMALL)
    assert view.snapshot().std() > 10
    assert view.stats["loaded_bricks"] <= 9
    view.update(camera=xvox.Camera((30, 77, 0), (30, 0, 0), (1, 0, 0), fov=5), size=(32, 32))
    view.snapshot()
    assert view.stats["levels_drawn"][0] == 0


def test_deriving_levels_from_too_much_is_refused_with_the_remedy():
    huge = xvox.phantom(16384)
    with pytest.raises(ValueError, match=r"8192 GiB.*at most 16 GiB.*vox\.save"):
        huge.copy(data=huge.data.map_blocks(np.sort)).vox.render()


@pytest.mark.slow
def test_a_lazy_array_too_large_to_keep_is_drawn_like_a_loaded_one(head, monkeypatch):
    expected = head.vox.render(camera=close_up((30, 0, -30)), **SMALL).snapshot()
    monkeypatch.setattr("xvox.multiscale.pyramid._MAX_KEPT_BYTES", 2**20)
    lazy = head.copy(data=dask.array.from_array(head.values, (50, 99, 256)))
    assert_array_equal(lazy.vox.render(camera=close_up((30, 0, -30)), **SMALL).snapshot(), expected)


def brightest(da):
    return da.vox.render("mip", **SMALL).snapshot()[..., 0].max()


def test_the_default_window_is_the_files_while_the_values_are(tmp_path):
    values = np.full((8, 8, 8), 100, np.int16)
    da = xvox.open(write_nifti(tmp_path / "a.nii", values, cal_min=0, cal_max=500))
    assert brightest(da[1:]) == 51
    assert brightest(da * 2) == 255


def test_each_channel_has_its_own_default_window(tmp_path):
    omero = {"channels": [{"window": {"start": 0, "end": end}} for end in (500, 125)]}
    level = (np.full((2, 8, 8, 8), 100, np.int16), (1, 1, 1, 1), None)
    axes = [{"name": "c", "type": "channel"}, *space_axes()]
    da = xvox.open(write_ome_zarr(tmp_path / "a.zarr", [level], axes, extra={"omero": omero}))
    assert [brightest(da.isel(channel=n)) for n in (0, 1)] == [51, 204]


def test_twelve_bits_in_sixteen_are_not_black_and_constants_do_not_fail():
    assert brightest(volume(numbered((16, 16, 16), "uint16"))) == 255
    assert (
        brightest(volume(np.zeros((4, 4, 4)))) == brightest(volume(np.full((4, 4, 4), np.nan))) == 0
    )


def test_a_single_plane_is_seen_face_on():
    picture = volume(np.ones((9, 30, 30))).isel(k=4).vox.render("mip", **SMALL).snapshot()
    assert (picture[..., 0] == 255).mean() > 0.8


def ink(picture):
    return picture[..., 0].astype(int) - picture[..., 2] > 60


def test_letters_stand_at_the_edges_of_their_sides():
    def strokes(camera, edge):
        view = volume(np.zeros((4, 4, 4))).vox.render(camera=camera, size=(400, 400))
        mask = ink(view.snapshot())[170:230, edge]
        return mask[np.ix_(mask.any(axis=1), mask.any(axis=0))]

    def is_an_l(mask):
        return mask[:, :2].any(axis=1).all() and not mask[: len(mask) // 2, 3:].any()

    left, right = np.s_[:40], np.s_[-40:]
    assert [is_an_l(strokes("anterior", edge)) for edge in (left, right)] == [False, True]
    assert [is_an_l(strokes("superior", edge)) for edge in (left, right)] == [True, False]


@pytest.mark.parametrize(
    ("da", "letters", "note"),
    [
        (volume(np.zeros((4, 4, 4))), True, False),
        (volume(np.zeros((4, 4, 4)), orientation=None), False, True),
        (volume(np.zeros((4, 4, 4))).expand_dims(echo=3), True, True),
    ],
    ids=["known", "unknown", "first of several"],
)
def test_what_a_picture_cannot_show_is_noted_on_it(da, letters, note):
    picture = da.vox.render(size=(400, 400)).snapshot()
    assert (ink(picture).any(), picture[:25, :100, 2].any()) == (letters, note)


def test_saving_and_a_notebook_give_the_snapshot(tmp_path):
    view = xvox.phantom(32).vox.render(size=(70, 50))
    picture = view.snapshot()
    assert (picture.shape, picture.dtype) == ((50, 70, 4), np.uint8)
    view.save(tmp_path / "a.png")
    still = view._repr_mimebundle_()["image/png"]
    for file in (tmp_path / "a.png", io.BytesIO(base64.b64decode(still))):
        with Image.open(file) as image:
            assert_array_equal(image.convert("RGBA"), picture)
    with pytest.raises(ValueError, match=r"\.png"):
        view.save(tmp_path / "a.nii")
    view.close()
    with pytest.raises(ValueError, match="closed"):
        view.snapshot()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mode": "xray"}, "'dvr', 'mip'"),
        ({"window": (0, 0)}, "positive width"),
        ({"window": 40}, "center, width"),
        ({"cmap": "no such"}, "not a colour map"),
        ({"opacity": [(0, 0), (255, 1)]}, r"in \[0, 1\]"),
        ({"opacity": 0.5}, "pairs"),
        ({"camera": "front"}, "anterior"),
        ({"size": (10**6, 1)}, "1 to 4096"),
        ({"background": "no such"}, "not a colour"),
    ],
)
def test_a_bad_argument_is_named_and_leaves_the_view_as_it_was(options, cause):
    da = volume(numbered((4, 4, 4)))
    with pytest.raises(ValueError, match=cause):
        da.vox.render(**options)
    view = da.vox.render(**SMALL)
    before = view.snapshot()
    with pytest.raises(ValueError, match=cause):
        view.update(**options)
    assert_array_equal(view.snapshot(), before)


@pytest.mark.parametrize(("memory", "cause"), [(1000, "at least"), ("lots", "512MiB")])
def test_a_useless_budget_is_refused(memory, cause):
    with pytest.raises(ValueError, match=cause):
        volume(numbered((4, 4, 4))).vox.render(memory=memory)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(lacks a unit|no translations)")
@pytest.mark.parametrize(
    "path",
    [
        "nifti/ct_skull_hu.nii.gz",
        "nifti/CT_AVM.nii.gz",
        "nifti/spm152.nii.gz",
        "ome-zarr/mni152_coarse.ome.zarr",
    ],
)
def test_real_volumes_are_neither_dark_nor_washed_out_by_default(shared, path):
    view = xvox.open(shared / "corpus" / path).vox.render(size=(256, 256), annotations=False)
    # The subject's share of the volume's box tells whether the background shows too.
    layout = view._model.layout
    view.update(camera=layout.aim_camera(layout.layers.corners, layout.panels[0].box))
    grey = view.snapshot()[..., 0]
    subject = grey[grey > 10]
    assert 0.04 < subject.size / grey.size < 0.6
    assert 60 < np.median(subject) < 200
    assert subject.std() > 25
