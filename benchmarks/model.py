"""Compare indexing with a plain DataArray, and resampling with SimpleITK and SciPy."""

import dask.array
import numpy as np
import SimpleITK as sitk
import xarray as xr
from scipy import ndimage
from scipy.spatial.transform import Rotation
from table import Row
from timing import median_seconds

import xvox


def pair(data):
    """Return the voxels as an array with geometry, and as a plain array with k, j, i labels."""
    labels = {dim: np.arange(size) for dim, size in zip("kji", data.shape, strict=True)}
    ours = xvox.create_voxeldata(data, dims="kji", spacing=(2, 1, 0.5))
    return ours, xr.DataArray(data, labels)


def overheads(data):
    (ours, plain), (ours_too, plain_too) = pair(data), pair(data)
    jobs = {
        "`isel`, slice": (lambda: ours.isel(i=slice(4, 20)), lambda: plain.isel(i=slice(4, 20))),
        "`isel`, scalar": (lambda: ours.isel(k=3), lambda: plain.isel(k=3)),
        "`sel`, labels": (lambda: ours.sel(i=slice(4, 20)), lambda: plain.sel(i=slice(4, 20))),
        "`sel`, world": (lambda: ours.sel(x=slice(2, 10)), lambda: plain.sel(i=slice(4, 20))),
        "`a + b`": (lambda: ours + ours_too, lambda: plain + plain_too),
    }
    for name, (mine, theirs) in jobs.items():
        np.testing.assert_array_equal(*(job().data[:3, :3] for job in (mine, theirs)))
        yield name, median_seconds({"xvox": mine, "peer": theirs}, rounds=21, calls=20)


def resampling():
    values = np.random.default_rng(0).random((256, 256, 256), dtype=np.float32)
    turn = np.eye(4)
    turn[:3, :3] = Rotation.from_euler("xyz", (20, -10, 8), degrees=True).as_matrix()
    turn[:3, 3] = 127.5 - turn[:3, :3].sum(axis=1) * 127.5
    moving = xvox.create_voxeldata(values, dims="kji", spacing=(1, 1, 1))
    fixed = xvox.create_voxeldata(values, dims="kji", voxel_to_world=turn)
    image, grid = sitk.GetImageFromArray(values), sitk.GetImageFromArray(values)
    grid.SetDirection(turn[2::-1, 2::-1].ravel())
    grid.SetOrigin(turn[2::-1, 3])
    ways = {
        "xvox": lambda: (
            moving.vox.resample_like(fixed, interpolation="linear", fill_value=0).values
        ),
        "peer": lambda: sitk.Resample(image, grid, interpolator=sitk.sitkLinear),
        "scipy": lambda: ndimage.affine_transform(values, turn, order=1),
    }
    np.testing.assert_allclose(ways["xvox"](), sitk.GetArrayFromImage(ways["peer"]()), atol=1e-5)
    return median_seconds(ways, rounds=5)


def rows():
    work = "Linear `resample_like`, 256³ oblique"
    ours, with_itk, with_scipy = resampling().values()
    yield Row(work, "SimpleITK", ours, with_itk, target=1 / 1.5)
    yield Row(work, "SciPy", ours, with_scipy, target=1)
    arrays = {
        "NumPy 32³": np.random.default_rng(0).random((32, 32, 32)),
        "dask 4096³": dask.array.ones((4096,) * 3, dtype="u1", chunks=256),
    }
    for kind, data in arrays.items():
        for name, seconds in overheads(data):
            yield Row(f"{name}, {kind}", "a plain DataArray", *seconds.values(), target=1 / 2)
