"""``.values`` may read without dask, which must show in nothing but speed and memory."""

from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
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
