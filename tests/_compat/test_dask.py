"""Each test covers one thing that xvox takes from dask beyond its stable interface.

If one fails after an upgrade, its message says what changed. The code is in ``xvox._compat.dask``.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import dask.array
import dask.threaded
import numpy as np
import pytest
import xarray as xr
from dask.callbacks import Callback
from dask.task_spec import Task, TaskRef
from numpy.testing import assert_array_equal

import xvox
from xvox._compat import dask as compat

VALUES = np.arange(24.0).reshape(4, 6)


class Subclass(dask.array.Array, metaclass=compat.EqualToBase):
    pass


def wrap(name="wrapped", origin="a file"):
    return compat.wrap_as_subclass(Subclass, VALUES, ((2, 2), (6,)), name, origin)


def run_python(code, **environment):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", code]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=120
    )


@pytest.mark.slow
def test_the_constructor_builds_a_subclass_that_takes_attributes():
    try:
        array = wrap()
        array.selection = "all"
    except (TypeError, AttributeError, KeyError) as error:
        pytest.fail(f"dask changed Array(graph, name, chunks, meta=) or its layers: {error!r}")
    assert type(array) is Subclass, "dask's Array.__new__ no longer returns the subclass"
    assert_array_equal(array.compute(), VALUES)


@pytest.mark.parametrize(
    "operation",
    [lambda a: a + 1, lambda a: a.astype("f4"), lambda a: a.persist(), lambda a: a.map_blocks(abs)],
)
def test_a_computation_returns_a_plain_array(operation):
    cause = "dask now keeps the subclass, so computed values could pass for stored ones"
    assert type(operation(wrap())) is dask.array.Array, cause


@pytest.mark.parametrize("change", [lambda a: a.__setitem__(0, 1), lambda a: np.add(a, 1, out=a)])
def test_a_change_in_place_renames_the_array(change):
    change(array := wrap())
    assert array.name != "wrapped", "is_stored detects changed values only by dask's new name"


def test_xarray_takes_the_subclass_and_a_plain_array_together():
    ours, plain = xr.DataArray(wrap()), xr.DataArray(dask.array.from_array(VALUES, (2, 6)))
    try:
        total = xr.apply_ufunc(np.add, ours, plain, dask="parallelized")
    except TypeError as error:
        pytest.fail(f"xarray no longer compares chunked types in a set (EqualToBase): {error}")
    assert_array_equal(total, 2 * VALUES)
    assert not isinstance(plain.data, Subclass)


@pytest.mark.parametrize(
    "operation",
    [
        lambda a: a,
        lambda a: (a + 1).T[::2],
        lambda a: a.rechunk(3).sum(),
        lambda a: dask.array.concatenate([a, a]).map_blocks(abs),
        lambda a: a.copy(),
    ],
)
def test_the_origin_stays_in_the_graph(operation):
    assert compat.read_origins(operation(wrap())) == {"a file"}, (
        "dask dropped the layer's collection_annotations, on which the guard against saving over "
        "an array's own source rests"
    )


def test_the_origins_of_several_inputs_are_all_found():
    total = wrap("a", "first") + wrap("b", "second") + wrap("c", None)
    assert compat.read_origins(total) == {"first", "second"}, "dask merged the graph's layers"


def test_saving_over_the_source_of_a_computed_array_is_refused(tmp_path):
    xvox.phantom(8).vox.save(path := tmp_path / "a.ome.zarr")
    try:
        (xvox.open(path) + 1).vox.save(path, overwrite=True)
    except ValueError:
        assert_array_equal(xvox.open(path), xvox.phantom(8))
    else:
        pytest.fail("save did not find the source in dask's collection_annotations")


def test_an_array_is_built_from_tasks():
    source = wrap()
    tasks = {
        ("flipped", n, 0): Task(("flipped", n, 0), np.flipud, TaskRef((source.name, 1 - n, 0)))
        for n in range(2)
    }
    try:
        array = compat.build_array("flipped", tasks, source.chunks, source.dtype, [source])
        values = array.compute()
    except Exception as error:
        pytest.fail(f"dask changed HighLevelGraph.from_collections or its chunk keys: {error!r}")
    assert_array_equal(values, VALUES[::-1])
    assert compat.read_origins(array) == {"a file"}, "from_collections dropped the input's layers"


def test_the_users_scheduling_is_detected():
    cause = "dask changed get_scheduler, Callback.active or the names of its settings"
    assert not compat.has_custom_scheduling(), cause
    assert compat.is_scheduled_on_threads(), cause
    with Callback():
        assert compat.has_custom_scheduling(), cause
    with ThreadPoolExecutor(1) as pool:
        for setting in ({"scheduler": "threads"}, {"num_workers": 1}, {"pool": pool}):
            with dask.config.set(setting):
                assert compat.has_custom_scheduling(), cause
                assert compat.is_scheduled_on_threads(), cause
    with dask.config.set(scheduler="synchronous"):
        assert not compat.is_scheduled_on_threads(), cause


def test_dask_keeps_its_pools_where_xvox_resets_them():
    missing = {"default_pool", "pools", "pools_lock"} - set(vars(dask.threaded))
    assert not missing, f"dask.threaded lost {missing}, so update forget_thread_pools"


FORKING = """
import os, signal, xvox, dask.array

def compute():
    dask.array.ones(64, chunks=1).sum().compute()
    dask.array.ones(64, chunks=1).sum().compute(num_workers=2)

compute()
if not os.fork():
    signal.alarm(30)
    compute()
    os._exit(0)
print(os.wait()[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_dask_computes_in_a_forked_child():
    done = run_python(FORKING)
    assert done.stdout == "0\n", f"dask keeps a pool that forget_thread_pools misses. {done.stderr}"


PLANNING = """
import numpy as np, xvox

loaded = xvox.create_voxeldata(np.ones((4, 4, 70)), dims="kji", spacing=(1, 1, 1), units="mm")
for call in (
    lambda: xvox.phantom(8),
    lambda: xvox.open(f"{FOLDER}/a.ome.zarr"),
    lambda: loaded.vox.resample(spacing=2),
    lambda: loaded.vox.levels,
    lambda: loaded.vox.save(f"{FOLDER}/b.nii"),
    lambda: loaded.chunk().vox.save(f"{FOLDER}/c.ome.zarr"),
):
    try:
        print("worked", type(call()))
    except Exception as error:
        print(type(error).__name__, error)
loaded.vox.save(f"{FOLDER}/b.ome.zarr")  # This needs no dask array.
"""


@pytest.mark.slow
def test_query_planning_is_refused_clearly(tmp_path):
    xvox.phantom(8).vox.save(tmp_path / "a.ome.zarr")
    done = run_python(f"FOLDER = {str(tmp_path)!r}{PLANNING}", DASK_ARRAY__QUERY_PLANNING="True")
    refusal = "RuntimeError xvox does not support dask's experimental setting array.query-planning"
    lines = done.stdout.splitlines()
    assert [line[: len(refusal)] for line in lines] == [refusal] * 6, done.stdout + done.stderr
    assert xvox.open(tmp_path / "b.ome.zarr").sum() == 4 * 4 * 70


def test_query_planning_is_off_by_default():
    assert not dask.array.array_expr_enabled(), "dask turned on query planning, which xvox refuses"


def read_step(array):
    return compat.read_step(array, array.name)


def select(values, operand, ndim):
    """Return what an operand takes from ``values``, with the axes of the step's result."""
    taken = values[np.ix_(*operand.indices)]
    kept = [n for n, axis in enumerate(operand.axes) if axis is not None]
    taken = taken.reshape([taken.shape[n] for n in kept] + [1] * (ndim - len(kept)))
    return np.moveaxis(taken, range(len(kept)), [operand.axes[n] for n in kept])


def test_the_record_stays_in_the_graph():
    array = compat.wrap_as_subclass(Subclass, VALUES, ((4,), (6,)), "recorded", None, "a record")
    step = compat.read_step(array + 1, "recorded")
    assert step, "dask no longer puts chunks in a layer's collection_annotations"
    assert step.record == "a record", "dask dropped the layer's collection_annotations"


@pytest.mark.parametrize(
    "operation",
    [
        lambda a: 3 - a,
        lambda a: a > 3,
        lambda a: a.astype("i2"),
        lambda a: a.clip(2, 9),
        lambda a: np.add(a, 1, dtype="f8"),
        lambda a: np.where(a, 1, a),
    ],
)
def test_an_elementwise_step_is_read(operation):
    cause = "dask changed Blockwise's task or indices, chunk.astype or _enforce_dtype"
    step = read_step(operation(wrap()))
    assert step, cause
    assert_array_equal(step.func(*[VALUES] * len(step.operands)), operation(VALUES), cause)


@pytest.mark.parametrize(
    ("operation", "cause"),
    [
        (lambda a: a.T, "the Blockwise layer of transpose"),
        (lambda a: a[::-1, 1:5:2], "the name or tasks of the getitem layer"),
        (lambda a: a[3, None], "the getitem layer's tasks for integers and new axes"),
        (lambda a: a[[3, 0, 1, 3]], "how a list is selected: with np.concatenate and np.take"),
        (lambda a: a[[3, 0], 2:], "how a list and a slice are selected in one layer"),
        (lambda a: np.broadcast_to(a, (2, 4, 6)), "the name of the broadcast_to layer"),
        (lambda a: a.rechunk(3) if hasattr(a, "dask") else a, "the name of the rechunk layer"),
    ],
)
def test_a_rearranging_step_is_read(operation, cause):
    expected = operation(VALUES)
    try:
        (operand,) = read_step(operation(wrap())).operands
    except Exception as error:
        pytest.fail(f"dask changed {cause}: {error!r}")
    found = np.broadcast_to(select(VALUES, operand, expected.ndim), expected.shape)
    assert_array_equal(found, expected, f"dask changed {cause}")


@pytest.mark.parametrize("axis", [0, 1])
def test_a_concatenation_is_read(axis):
    cause = "dask changed the concatenate layer's name, or its chunks are no longer plain keys"
    try:
        step = read_step(dask.array.concatenate([wrap("b"), wrap("a"), wrap("b")], axis))
        found = step.join_axis, [operand.name for operand in step.operands]
    except Exception as error:
        pytest.fail(f"{cause}: {error!r}")
    assert found == (axis, ["b", "a", "b"]), cause


@pytest.mark.parametrize(
    ("make", "expected", "cause"),
    [
        (lambda: dask.array.from_array(VALUES, 3), VALUES, "from_array's chunks of NumPy arrays"),
        (lambda: dask.array.full_like(wrap(), 7), [[7]], "the name or the task of full_like"),
        (lambda: dask.array.zeros_like(wrap()), [[0]], "the name or the task of zeros_like"),
    ],
)
def test_a_constant_is_read(make, expected, cause):
    try:
        values = read_step(make()).values
    except Exception as error:
        pytest.fail(f"dask changed {cause}: {error!r}")
    assert_array_equal(values, expected, f"dask changed {cause}")
