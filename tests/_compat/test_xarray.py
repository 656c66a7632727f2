"""What xvox assumes about xarray's internals. A failure names the assumption that broke.

These tests use small classes of their own, so that a fault in xvox's model cannot fail them.
"""

import dask.array
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from xarray.backends import BackendEntrypoint
from xarray.core.indexing import LazilyIndexedArray, NumpyIndexingAdapter

from xvox._compat import xarray as compat


def changed(what, behaviour, name, module="_compat/xarray.py"):
    return f"xarray's {what} no longer {behaviour}; see {module}: {name}"


def run(action, cause):
    """Return ``action()``, and report any error that it raises as ``cause``."""
    try:
        return action()
    except Exception as error:
        raise AssertionError(cause) from error


def describe_error(action):
    try:
        action()
    except Exception as error:
        return repr(error)
    return ""


class Spy(compat.ImmutableIndex):
    """An index of the coordinate ``a`` that records how xarray calls it."""

    def __init__(self):
        self.calls = []

    def to_pandas_index(self):
        self.calls.append(compat.find_requested_dim())
        return pd.Index([0, 1])

    def equals(self, other, *, exclude=None):
        self.calls.append({"is_aligning": exclude is not None, "is_exact": compat.is_exact_join()})
        return True


class Undecided(compat.ImmutableIndex):
    def equals(self, other, *, exclude=None):
        raise NotImplementedError


class Kept(compat.ClassKeepingVariable):
    __slots__ = ()

    def broadcast_equals(self, other, *args, **options):
        self.encoding["is_merging"] = compat.is_merging(args, options)
        return True


class Labels(xr.IndexVariable):
    """Labels that equal no others, as those of different grids do."""

    __slots__ = ()

    def equals(self, other, *args, **options):
        return None if options else False  # xarray first asks lazily, with ``equiv``.

    @xr.IndexVariable.data.setter
    def data(self, data):
        raise LookupError("assigned")

    def __repr__(self):
        return "own repr"


class LabelIndex(compat.ImmutableIndex):
    def create_variables(self, variables=None):
        return {"a": Labels("a", [0, 1]), "b": xr.Variable("b", [0])}


class Backend(BackendEntrypoint):
    def open_dataset(self, filename_or_obj, *, drop_variables=None):
        return filename_or_obj["dataset"]


def indexed_by(index, labels=(0, 1)):
    coords = xr.Coordinates({"a": xr.Variable("a", list(labels))}, {"a": index})
    return xr.DataArray([1.0, 2.0], coords, "a")


def with_coordinate(variable):
    return xr.DataArray([1.0, 2.0], dims="a").assign_coords(b=variable)


def with_labels():
    """Return an array with `Labels` that have lost their index in a reduction."""
    coords = xr.Coordinates.from_xindex(LabelIndex())
    return xr.DataArray([[1.0, 2.0]], dims=("b", "a")).assign_coords(coords).sum("b")


def open_with_backend(variables, attrs=None):
    return xr.open_dataarray({"dataset": xr.Dataset(variables, attrs=attrs)}, engine=Backend)


def unread_values():
    """Return values that are wrapped as those of a file which xarray has not read yet."""
    return LazilyIndexedArray(NumpyIndexingAdapter(np.arange(2)))


def test_the_key_of_get_index_is_found():
    cause = changed("get_index", "calls to_pandas_index with a local `key`", "find_requested_dim")
    array = indexed_by(index := Spy())
    run(lambda: array.get_index("a"), cause)
    index.to_pandas_index()
    assert index.calls == ["a", None], cause


@pytest.mark.parametrize("join", ["exact", "inner"])
def test_an_exact_join_is_recognised(join):
    cause = changed("align", "has a local `join` within 12 frames of equals", "is_exact_join")
    first, second = Spy(), Spy()
    run(lambda: xr.align(indexed_by(first), indexed_by(second), join=join), cause)
    assert {call["is_exact"] for call in first.calls + second.calls} == {join == "exact"}, cause


def test_exclude_tells_aligning_from_merging():
    cause = changed("equals", "gets `exclude` only in align", "equals", "model/index.py")
    first, second = Spy(), Spy()
    arrays = indexed_by(first), indexed_by(second)
    run(lambda: xr.align(*arrays), cause)
    assert {call["is_aligning"] for call in first.calls + second.calls} == {True}, cause
    first.calls.clear()
    second.calls.clear()
    run(lambda: arrays[0].__iadd__(arrays[1]), cause)
    assert {call["is_aligning"] for call in first.calls + second.calls} == {False}, cause


def test_an_undecided_index_is_compared_by_its_coordinates():
    cause = changed("merge", "handles NotImplementedError", "_can_merge", "model/index.py")
    array = indexed_by(Undecided())
    run(lambda: array.__iadd__(indexed_by(Undecided())), cause)
    other = indexed_by(Undecided(), labels=(5, 6))
    assert "MergeError" in describe_error(lambda: array.__iadd__(other)), cause


def test_merging_is_recognised_and_keeps_the_first_variable():
    cause = changed("merge", "passes `equiv` to the first's broadcast_equals", "is_merging")
    first, second = Kept("a", [0, 1]), Kept("a", [5, 6])
    merged = run(lambda: (with_coordinate(first) + with_coordinate(second)).b, cause)
    assert merged.encoding.get("is_merging") is True, cause
    assert merged.values.tolist() == [0, 1], cause
    first.broadcast_equals(second)
    assert first.encoding["is_merging"] is False


def test_a_variable_is_made_without_converting_its_data():
    cause = changed("Variable", "takes its data as it is with fastpath=True", "make_variable")
    data = np.ma.masked_array([1, 2], [True, False])  # xarray's checks would fill this with NaN.
    variable = run(lambda: compat.make_variable(xr.Variable, "a", data, {"u": 1}, {"e": 2}), cause)
    assert variable.data is data, cause
    assert (variable.attrs, variable.encoding) == ({"u": 1}, {"e": 2}), cause


def test_a_pandas_index_is_wrapped_as_it_is():
    cause = changed("PandasIndex", "takes fastpath=True", "wrap_pandas_index")
    index = pd.Index([5, 6], name="a")
    wrapped = run(lambda: compat.wrap_pandas_index(index, "a"), cause)
    assert wrapped.sel({"a": 6}).dim_indexers == {"a": 1}, cause


def test_the_pandas_index_of_a_variable_is_recognised():
    cause = changed("IndexVariable", "keeps its pandas index in _data.array", "holds_index")
    index = pd.Index([5, 6], name="a")
    variable = compat.make_variable(xr.IndexVariable, "a", index, None)
    assert run(lambda: compat.holds_index(variable, index), cause), cause
    assert not compat.holds_index(variable, index.copy()), cause


@pytest.mark.parametrize("deep", [False, True])
def test_copies_share_an_immutable_index(deep):
    cause = changed("copy", "copies indexes through Index._copy", "ImmutableIndex")
    array = indexed_by(index := Spy())
    assert run(lambda: array.copy(deep=deep).xindexes["a"], cause) is index, cause


@pytest.mark.parametrize(
    "operation",
    [lambda da: da[::-1], lambda da: da.copy(), lambda da: da.roll(a=1, roll_coords=True)],
    ids=["isel", "copy", "roll"],
)
def test_a_pandas_index_keeps_extra_attributes(operation):
    cause = changed("PandasIndex", "derives indexes through _replace", "ExtensiblePandasIndex")
    index = compat.ExtensiblePandasIndex([0, 1], "a")
    index.extra = "kept"
    result = run(lambda: operation(indexed_by(index)), cause)
    assert getattr(result.xindexes["a"], "extra", None) == "kept", cause
    assert result.xindexes["a"].index.tolist() == result.a.values.tolist(), cause


@pytest.mark.parametrize(
    "operation",
    [
        lambda da: da.expand_dims(c=2).stack(s=["c", "a"]),
        lambda da: xr.DataArray(da.values, {"b": da.b.variable}, "a"),
        lambda da: da + da.copy(),
        lambda da: da[::-1].copy(),
    ],
    ids=["stack", "construct", "merge", "copy"],
)
def test_a_variable_keeps_its_class(operation):
    cause = changed(
        "Variable", "loses its class only in set_dims and to_base_variable", "ClassKeepingVariable"
    )
    result = run(lambda: operation(with_coordinate(Kept("a", [0, 1]))), cause)
    assert type(result.b.variable) is Kept, cause


@pytest.mark.parametrize(
    ("operation", "behaviour", "message"),
    [
        (
            lambda a, b: xr.concat([a, b], "c", coords="different", compat="equals"),
            "assigns to unequal labels",
            "assigned",
        ),
        (lambda a, b: a.__setitem__(..., b), "shows the repr of unequal labels", "own repr"),
    ],
    ids=["concat", "__setitem__"],
)
def test_labels_can_explain_a_refusal(operation, behaviour, message, request):
    cause = changed(request.node.callspec.id, behaviour, "LabelVariable", "model/coordinates.py")
    assert message in describe_error(lambda: operation(with_labels(), with_labels())), cause


def test_set_dims_reads_no_values():
    cause = changed("Variable", "keeps unread values in _data", "ClassKeepingVariable")
    wide = run(lambda: Kept("a", unread_values()).set_dims(["a"])._data, cause)
    assert isinstance(wide, LazilyIndexedArray), cause


def test_a_variable_given_as_data_is_not_read():
    cause = changed(
        "Variable", "unwraps a Variable", "mark_volume_coordinates", "model/extra_coordinates.py"
    )
    data = run(lambda: xr.Variable("a", xr.Variable("a", unread_values()))._data, cause)
    assert isinstance(data, LazilyIndexedArray), cause


def test_an_engine_can_return_a_dask_array():
    cause = changed("open_dataset", "adds its cache by assigning to .data", "UncachedVariable")
    data = dask.array.arange(2)
    array = run(lambda: open_with_backend({"v": compat.UncachedVariable("a", data)}), cause)
    assert array.chunks is not None, cause
    assert array.data is data, cause
    array.data = np.array([5, 6])
    assert array.values.tolist() == [5, 6], cause


@pytest.mark.parametrize("name", [None, "a"])
def test_an_engine_can_return_any_name(name):
    cause = changed("open_dataarray", "knows these names", "UNNAMED_VARIABLE, NAME_ATTRIBUTE")
    attrs = {compat.NAME_ATTRIBUTE: name} if name else {}
    array = run(lambda: open_with_backend({compat.UNNAMED_VARIABLE: ("a", [0, 1])}, attrs), cause)
    assert array.name == name, cause
