"""Channels, colour volumes, labels, times and poses."""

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
    before, behind = (colors(volume(wall), mode, camera=one, **options) for one in (FRONT, BACK))
    assert (before == 255).all()
    assert (np.ptp(behind, axis=-1) > 100).all()


def test_poses_are_drawn_each_in_its_place():
    values = np.ones((2, 4, 16, 16)) * np.reshape([80, 200], (2, 1, 1, 1))
    da = xvox.create_voxeldata(
        values, dims=("pose", *"kji"), voxel_to_world=[shifted(z=12), shifted()], orientation="RAS"
    )
    column = colors(da, "mip", window=(127.5, 255), size=(16, 16))[:, 8, 0]
    assert column.tolist() == [80] * 4 + [0] * 8 + [200] * 4
