"""A stored array behaves like any dask array, although ``.values`` may read without dask."""

from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
import xarray as xr
from dask.callbacks import Callback

import xvox

VALUES = np.random.default_rng(0).integers(0, 999, (9, 70, 130), "i2")


@pytest.fixture
def stored(tmp_path):
    made = xvox.create_voxeldata(VALUES, dims="kji", spacing=(1, 1, 1), units="mm")
    made.vox.save(tmp_path / "a.ome.zarr")
    return xvox.open(tmp_path / "a.ome.zarr")


@pytest.mark.parametrize("key", [np.s_[:], np.s_[::-2, 60:, ::3], np.s_[[5, 1]], np.s_[2:2]])
def test_values_are_those_that_dask_computes(stored, key):
    part = stored.data[key].transpose(2, 0, 1)
    for found in (np.asarray(part), part.compute()):
        np.testing.assert_array_equal(found, VALUES[key].transpose(2, 0, 1), strict=True)
    assert np.asarray(part, "f4").dtype == "f4"


def test_values_are_the_callers_own(stored):
    stored.values[...] = 0
    np.testing.assert_array_equal(stored.values, VALUES)


def test_a_chosen_scheduler_reads_the_values(stored):
    calls = []

    def scheduler(*arguments, **options):
        calls.append(arguments)
        return dask.get(*arguments, **options)

    with dask.config.set(scheduler=scheduler):
        np.testing.assert_array_equal(stored.values, VALUES)
    assert len(calls) == 1


def test_a_chosen_pool_reads_the_values(stored):
    threads = []
    pool = ThreadPoolExecutor(1, initializer=threads.append, initargs=["started"])
    with pool, dask.config.set(pool=pool):
        np.testing.assert_array_equal(stored.values, VALUES)
    assert threads == ["started"]


def test_a_progress_bar_sees_the_read(stored):
    done = []
    with Callback(posttask=lambda key, *_: done.append(key)):
        np.testing.assert_array_equal(stored.values, VALUES)
    assert done


def test_a_stored_time_series_is_interpolated(tmp_path):
    frames = np.stack([VALUES * factor for factor in (1.0, 3.0, 7.0)])
    series = xvox.create_voxeldata(
        frames, dims=("time", *"kji"), spacing=(1, 1, 1), dt=1, units="mm"
    )
    series.vox.save(tmp_path / "a.ome.zarr")
    found = xvox.open(tmp_path / "a.ome.zarr").interp(time=[0.5, 1.5])
    np.testing.assert_allclose(found, [2 * VALUES, 5 * VALUES])


MIXING_CALLS = {
    "apply_ufunc": lambda a, b: xr.apply_ufunc(np.subtract, a, b, dask="parallelized"),
    "unify_chunks": lambda a, b: xr.unify_chunks(a, b)[0],
    "Dataset.compute": lambda a, b: xr.Dataset({"a": a, "b": b}).compute().to_dataarray(),
    "Dataset.persist": lambda a, b: xr.Dataset({"a": a, "b": b}).persist().to_dataarray(),
    "where": lambda a, b: xr.where(a > 500, a, b),
    "concat": lambda a, b: xr.concat([a, b], "channel"),
    "dot": lambda a, b: xr.dot(a, b, dim="k"),
    "subtract": lambda a, b: a - b,
}


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1], ids=["stored first", "computed first"])
@pytest.mark.parametrize("name", MIXING_CALLS)
def test_xarray_mixes_a_stored_array_with_a_computed_one(stored, name, order):
    arrays = [stored, stored // 2][::order]
    expected = MIXING_CALLS[name](*(array.compute() for array in arrays))
    np.testing.assert_array_equal(MIXING_CALLS[name](*arrays), expected)
