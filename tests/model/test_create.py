import dask.array
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.volumes import (
    OBLIQUE,
    RAS_TERMS,
    REFUSES_DROP,
    affine,
    dense_world,
    numbered,
    volume,
    world_of,
)

VALUES = numbered((3, 4, 5))
KJI = ("k", "j", "i")


def test_world_coordinates_are_the_affine_applied_to_the_labels():
    da = volume(VALUES, OBLIQUE)
    assert_allclose(world_of(da), dense_world(VALUES.shape, OBLIQUE))
    assert_array_equal(da.vox.affine.voxel_to_world, OBLIQUE)
    assert da.x.attrs["units"] == da.vox.affine.units == "mm"
    assert np.shares_memory(da.data, VALUES)


def test_origin_is_zero_and_anatomy_unknown_by_default():
    da = xvox.create_voxeldata(VALUES, dims=KJI, spacing=(2, 1, 0.5))
    assert da.vox.origin == {"z": 0, "y": 0, "x": 0}
    assert da.vox.spacing == {"k": 2, "j": 1, "i": 0.5}
    assert_array_equal(da.vox.direction, np.eye(3))
    assert da.vox.orientation == {}


def test_origin_spacing_and_direction_rebuild_the_same_grid():
    da = volume(VALUES, OBLIQUE)[1:, ::-2, 1::2]
    parts = {name: getattr(da.vox, name) for name in ("origin", "spacing", "direction")}
    assert_allclose(world_of(xvox.create_voxeldata(da.data, dims=KJI, **parts)), world_of(da))


def test_dimensions_are_completed_and_put_in_order():
    da = xvox.create_voxeldata(VALUES, dims=("i", "time", "echo"), spacing=(1, 1, 1), dt=2, t0=10)
    assert dict(da.sizes) == {"echo": 5, "time": 4, "k": 1, "j": 1, "i": 3}
    assert da.dims == ("echo", "time", "k", "j", "i")
    assert da.sel(echo=4, time=12, k=0, j=0, i=2) == VALUES[2, 1, 4]
    assert da.time.attrs == {
        "units": "s",
        "volume_acquisition_reference": "start",
        "volume_acquisition_duration": 2,
    }
    assert (da.vox.spacing["time"], da.vox.origin["time"]) == (2, 10)


def test_each_pose_has_its_own_place_and_time():
    poses = np.stack([affine(origin=(5 * n, 0, 0), degrees=(4 * n, 0, 0)) for n in range(3)])
    dims = ("time", "pose", *KJI)
    da = xvox.create_voxeldata(
        np.zeros((2, 3, 3, 4, 5)), dims=dims, voxel_to_world=poses, dt=3, t0=[0, 1, 2]
    )
    assert_array_equal(da.time, [[0, 1, 2], [3, 4, 5]])
    assert da.time.attrs["volume_acquisition_duration"] == 1
    assert_allclose(world_of(da), [dense_world((3, 4, 5), pose) for pose in poses])
    assert_array_equal(da.isel(pose=[2, 0]).vox.affine.voxel_to_world, poses[[2, 0]])
    assert da.sel(pose=2).vox.origin == {"time": 2, "z": 10, "y": 0, "x": 0}
    with pytest.raises(ValueError, match=r"isel\(pose=0\)"):
        _ = da.vox.origin


@pytest.mark.parametrize("orientation", ["RAS", "ras", RAS_TERMS])
def test_orientation_names_the_world_and_voxel_terms_follow(orientation):
    mirrored = affine(spacing=(1, 1, -1))
    assert volume(VALUES, mirrored, orientation).vox.orientation == {
        "k": "inferior-to-superior",
        "j": "posterior-to-anterior",
        "i": "right-to-left",
    }


def test_dask_input_stays_lazy_and_unnamed():
    da = volume(dask.array.zeros((4096,) * 3, chunks=1024))
    assert da.chunks == ((1024,) * 4,) * 3
    assert da.name is None


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({}, ValueError, "either voxel_to_world, or spacing"),
        ({"voxel_to_world": np.eye(4), "origin": (0, 0, 0)}, ValueError, "either voxel_to_world"),
        ({"voxel_to_world": np.diag([1, 0, 1, 1])}, ValueError, "singular"),
        ({"voxel_to_world": OBLIQUE.T}, ValueError, "transpose"),
        ({"voxel_to_world": OBLIQUE * np.nan}, ValueError, "finite"),
        ({"voxel_to_world": [OBLIQUE] * 2}, ValueError, "pose dimension"),
        ({"spacing": (1, -1, 1)}, ValueError, "positive"),
        ({"spacing": (1, 1)}, ValueError, "three numbers"),
        ({"spacing": (1, 1, 1), "direction": 2 * np.eye(3)}, ValueError, "unit columns"),
        ({"spacing": (1, 1, 1), "orientation": "RLS"}, ValueError, "same anatomical axis"),
        ({"spacing": (1, 1, 1), "orientation": "XYZ"}, ValueError, "not an orientation code"),
        ({"spacing": (1, 1, 1), "orientation": {"x": "left"}}, ValueError, "not an anatomical"),
        ({"spacing": (1, 1, 1), "orientation": {"i": "left-to-right"}}, ValueError, "world axes"),
        ({"spacing": (1, 1, 1), "dims": "zyx"}, ValueError, "k, j and i"),
        ({"spacing": (1, 1, 1), "dims": "kj"}, ValueError, "each of the 3 axes"),
        ({"spacing": (1, 1, 1), "dims": ("time", "j", "i")}, ValueError, "time= or dt="),
        ({"spacing": (1, 1, 1), "k": [0.0, 1.0, 2.0]}, TypeError, "integers"),
        ({"spacing": (1, 1, 1), "k": [0, 2, 1]}, ValueError, "neither strictly ascend"),
    ],
)
def test_bad_arguments_are_refused_with_their_cause(arguments, error, cause):
    with pytest.raises(error, match=cause):
        xvox.create_voxeldata(VALUES, **{"dims": KJI} | arguments)


def test_a_grid_of_nanometres_in_metres_is_not_singular():
    da = volume(VALUES, np.diag([4e-9, 4e-9, 4e-9, 1]), units="m")
    assert da.vox.spacing["k"] == 4e-9


def test_validation_lists_every_fault_at_once():
    plain = xr.DataArray(VALUES, dims=("j", "time", "i"), coords={"time": [0, 2, 1, 3]})
    with pytest.raises(ValueError, match="not a valid VoxelData") as caught:
        xvox.validate_voxeldata(plain)
    for cause in ("lacks the dimensions ['k']", "reorders", "no VoxelToWorldIndex", "increase"):
        assert cause in str(caught.value)


@pytest.mark.parametrize("drop", [False] if REFUSES_DROP else [False, True])
def test_ensure_restores_scalar_dimensions_in_place(drop):
    da = volume(VALUES, OBLIQUE)
    back = xvox.ensure_voxeldata(da.isel(k=2, i=3, drop=drop))
    xr.testing.assert_identical(back, da[2:3, :, 3:4])
    assert_allclose(world_of(back), dense_world(VALUES.shape, OBLIQUE)[2:3, :, 3:4])
    assert xvox.ensure_voxeldata(da.transpose("i", "k", "j")).dims == KJI


def test_ensure_fills_in_time_attributes_and_says_so():
    da = volume(VALUES).expand_dims(time=[0.0, 0.5])
    with pytest.warns(xvox.XvoxWarning, match="assuming"):
        assert xvox.ensure_voxeldata(da).time.attrs["volume_acquisition_duration"] == 0.5
    assert da.time.attrs == {}


def test_window_is_lazy_float32_and_keeps_narrow_ranges_of_large_values():
    da = volume(10**9 + numbered((1, 1, 5), "int64"), OBLIQUE).chunk()
    windowed = da.vox.window(10**9 + 2, 2)
    assert windowed.chunks is not None
    assert windowed.dtype == windowed.values.dtype == np.float32
    assert windowed.values.ravel().tolist() == [0, 0, 0.5, 1, 1]
    assert windowed.vox.origin == da.vox.origin
    with pytest.raises(ValueError, match="positive width"):
        da.vox.window(0, 0)
