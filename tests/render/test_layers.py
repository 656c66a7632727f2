"""Channels, colour volumes, labels, times and poses."""

import nibabel
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.raymarch import centroid, project
from support.volumes import affine, shifted, space_axes, volume, write_ome_zarr

PLAIN = {"size": (32, 32), "annotations": False, "shading": False}
FRONT, BACK = (xvox.Camera((7.5, y, 7.5), (7.5, 0, 7.5), (1, 0, 0), height=16) for y in (99, -99))


def stacked(values, dim, labels=None):
    da = xvox.create_voxeldata(
        values,
        dims=(dim, *"kji"),
        spacing=(1, 1, 1),
        orientation="RAS",
        time=np.arange(len(values)) if dim == "time" else None,
    )
    return da if labels is None else da.assign_coords({dim: labels})


def colors(da, *mode, **options):
    return da.vox.render(*mode, **PLAIN | {"camera": FRONT} | options).snapshot()[..., :3]


@pytest.mark.slow
def test_five_channels_mix_by_depth_in_their_stored_colours_and_windows(tmp_path):
    hues = ["FF0000", "00FF00", "0000FF", "FFFF00", "00FFFF"]
    values = np.zeros((5, 16, 40, 16), np.uint16)
    for n in range(5):
        values[n, :, 8 * n + 2 : 8 * n + 6] = 100 * (n + 1)
    channels = [
        {"color": hue, "window": {"start": 0, "end": 100 * (n + 1)}} for n, hue in enumerate(hues)
    ]
    axes = [{"name": "c", "type": "channel"}, *space_axes()]
    level, extra = (values, (1,) * 4, None), {"omero": {"channels": channels}}
    da = xvox.open(
        write_ome_zarr(tmp_path / "a.zarr", [level], axes, extra=extra, chunks=(1, 16, 40, 16))
    )
    rgb, clear = np.array([list(bytes.fromhex(hue)) for hue in hues]), 0.9**4
    for camera, order in [(BACK, rgb), (FRONT, rgb[::-1])]:
        picture = colors(da, camera=camera, opacity=[(0, 0), (1, 0.1)])
        assert_allclose(picture[16, 16], (1 - clear) * clear ** np.arange(5) @ order, atol=1)
    assert colors(da, "mip", channels=[0, 2])[16, 16].tolist() == [255, 0, 255]


def test_a_colour_volume_keeps_its_colours():
    values = np.random.default_rng(0).integers(0, 256, (3, 16, 1, 16), dtype=np.uint8)
    picture = colors(stacked(values, "channel", list("RGB")), size=(16, 16))
    assert_array_equal(picture, values[:, ::-1, 0, ::-1].transpose(1, 2, 0))


def test_each_time_shows_its_own_voxels():
    da = stacked(np.ones((3, 16, 16, 16)) * np.reshape([50, 100, 150], (3, 1, 1, 1)), "time")
    view = da.vox.render("mip", window=(127.5, 255), **PLAIN)
    for time, value in [(2, 150), (0, 50), (-2, 100), (2, 150)]:
        view.update(time=time)
        assert view.snapshot()[16, 16, 0] == value
    assert view.stats["loaded_bricks"] == 3


def test_labels_are_never_blended_and_keep_their_stated_colours():
    names = np.tile(np.array([1, 70001, 0, 3], np.int32), (4, 4, 1))
    labels = volume(names, affine((4, 4, 4), (1.5, 1.5, 1.5)))
    stated = {1: (255, 0, 0), 3: (0, 255, 0), 70001: (0, 0, 255)}
    labels.attrs["image-label"] = {
        "colors": [{"label-value": name, "rgba": [*rgb, 255]} for name, rgb in stated.items()]
    }
    options = {"labels": labels, "label_opacity": 1, "window": (1, 1)}
    picture = colors(volume(np.zeros((16, 16, 16))), **options)
    expected = np.repeat([stated[3], (0, 0, 0), stated[70001], stated[1]], 8, axis=0)
    assert_array_equal(picture, np.broadcast_to(expected, picture.shape))


def test_labels_from_another_frame_and_unit_land_in_their_place():
    mask, to_lps = np.zeros((20, 20, 20), np.uint8), np.diag([1000, -1000, -1000, 1])
    mask[4:7, 9:12, 14:17] = 7
    matrix = affine((0.7, 0.7, 0.7), (0, 2, 1), degrees=(10, 20, 5))
    labels = volume(mask, to_lps @ matrix, "LPS", units="um")
    options = PLAIN | {"labels": labels, "camera": FRONT, "size": (128, 128), "label_opacity": 0.2}
    view = volume(np.zeros((16, 16, 16)), units="mm").vox.render(window=(1, 1), **options)
    expected = project((matrix @ [5, 10, 15, 1])[:3], FRONT, (128, 128))
    assert_allclose(
        centroid(view.snapshot()[..., :3].max(axis=-1, keepdims=True)), expected, atol=0.5
    )
    assert view.pick(*np.rint(expected)).label == 7


@pytest.mark.parametrize("mode", ["dvr", "iso"])
def test_labels_are_hidden_by_what_is_before_them(mode):
    wall, mask = np.zeros((2, 16, 16, 16), np.uint8)
    wall[:, 10:14], mask[:, 2:6] = 1, 1
    options = {"labels": volume(mask), "label_opacity": 1, "window": (0.5, 1)}
    options["opacity"] = [(0.5, 0), (1, 1)]
    before, behind = (colors(volume(wall), mode, camera=eye, **options) for eye in (FRONT, BACK))
    assert (before == 255).all()
    assert (np.ptp(behind, axis=-1) > 100).all()


def test_poses_are_drawn_each_in_its_place():
    values = np.ones((2, 4, 16, 16)) * np.reshape([80, 200], (2, 1, 1, 1))
    da = xvox.create_voxeldata(
        values, dims=("pose", *"kji"), voxel_to_world=[shifted(z=12), shifted()], orientation="RAS"
    )
    column = colors(da, "mip", window=(127.5, 255), size=(16, 16))[:, 8, 0]
    assert column.tolist() == [80] * 4 + [0] * 8 + [200] * 4


def test_the_labels_of_each_pose_are_kept_whatever_their_sign():
    values = np.ones((2, 4, 16, 16), int) * np.reshape([-3, 5], (2, 1, 1, 1))
    labels = xvox.create_voxeldata(
        values, dims=("pose", *"kji"), voxel_to_world=[shifted(z=13), shifted()], orientation="RAS"
    )
    with volume(np.zeros((16,) * 3)).vox.render(labels=labels, camera=FRONT, **PLAIN) as view:
        assert [view.pick(16, row).label for row in (2, 30)] == [-3, 5]


@pytest.mark.parametrize("mode", ["dvr", "mip", "slices"])
def test_a_plane_without_anatomy_is_shown_as_an_image_viewer_shows_it(mode):
    values = np.zeros((1, 16, 16), np.uint8)
    values[0, 2, 3] = 255
    size = (96, 32) if mode == "slices" else (32, 32)
    da = volume(values, orientation=None)
    picture = da.vox.render(mode, window=(127.5, 255), **PLAIN | {"size": size}).snapshot()
    column, row = centroid(picture[:, :32])
    assert row < column < 10


@pytest.mark.slow
@pytest.mark.parametrize("spot", [(66, 100, 100), (67, 103, 97)])
def test_a_pick_on_a_coarse_level_finds_the_fine_voxel_that_lights_it(spot):
    values = np.zeros((130, 130, 130), np.uint16)
    values[spot] = 1000
    view = volume(values).vox.render("mip", camera="superior", **PLAIN)
    row, column = np.unravel_index(view.snapshot()[..., 0].argmax(), (32, 32))
    assert view.stats["levels_drawn"] == [2]
    assert view.pick(column, row).value == 1000


@pytest.mark.slow
def test_channels_with_one_name_or_numbers_for_names_stay_apart():
    values = np.arange(1, 4).reshape(3, 1, 1, 1) * np.ones((16, 16, 16))
    view = stacked(values, "channel", ["a", "b", "a"]).vox.render("mip", window=(2, 4), **PLAIN)
    assert view.pick(16, 16).value == {"a": 1, "b": 2, "a (2)": 3}
    with pytest.raises(ValueError, match="no channel 0"):
        stacked(values, "channel", [1, 2, 3]).vox.render(channels=[0, 1])


def test_labels_are_matched_by_their_times():
    series = stacked(np.arange(1, 5).reshape(4, 1, 1, 1) * np.ones((16, 16, 16)), "time")
    assert series[2:].vox.render(labels=series, time=1, **PLAIN).pick(16, 16).label == 4
    assert series[2].vox.render(labels=series, **PLAIN).pick(16, 16).label == 3
    with pytest.raises(ValueError, match="but the image is at"):
        series[2:].vox.render(labels=series[:2])


@pytest.mark.slow
def test_a_slice_that_labels_lack_has_none():
    image = volume(np.ones((16, 16, 16), np.uint8))
    view = image.vox.render(
        "slices", labels=image.isel(k=[0, 1, 2, 14]), **PLAIN | {"size": (96, 32)}
    )
    for z, label in [(2, 1), (3, 0), (13, 0), (14, 1)]:
        view.update(position=(z, 8, 8))
        assert view.pick(16, 16).label == label


@pytest.mark.slow
def test_a_blank_first_time_does_not_set_the_window():
    values = np.zeros((3, 16, 16, 16))
    values[1:, 4:12, 4:12, 4:12] = 1e-3
    assert stacked(values, "time").vox.render(time=1, **PLAIN).snapshot()[16, 16, 0] > 200


def test_a_files_wide_window_is_kept_for_slices_but_does_not_leave_a_volume_unseen(tmp_path):
    image = nibabel.Nifti1Image(np.pad(np.full((8, 8, 8), 100, "i2"), 4), np.eye(4))
    image.header["cal_max"] = 1000
    image.to_filename(tmp_path / "a.nii")
    da = xvox.open(tmp_path / "a.nii")
    assert da.vox.render(**PLAIN).snapshot()[16, 16, 0] > 200
    assert da.vox.render("mip", **PLAIN).snapshot()[16, 16, 0] in (25, 26)
