"""The strategies draw what they promise, obey their arguments, shrink, and stay healthy."""

import itertools
import json
import subprocess
import sys
from random import Random

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, find, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.volumes import OBLIQUE, RAS_TERMS, numbered, places, volume, write_ome_zarr
from xvox.testing import strategies as xst

SHRINKING = settings(max_examples=200, phases=[Phase.generate, Phase.shrink])


def drawn(strategy, count=100):
    """Draw examples under all of hypothesis's health checks, except that for speed."""
    examples = []

    @settings(max_examples=count, suppress_health_check=[HealthCheck.too_slow])
    @given(strategy)
    def collect(example):
        examples.append(example)

    collect()
    return examples


def kind_of(matrix):
    linear = matrix[:3, :3] / np.linalg.norm(matrix[:3, :3], axis=0)
    if not np.allclose(linear.T @ linear, np.eye(3)):
        return "sheared"
    if not np.allclose(np.abs(linear).max(axis=0), 1):
        return "oblique"
    if (linear < 0).any():
        return "mirrored"
    return "aligned" if np.allclose(linear, np.eye(3)) else "permuted"


KINDS = {"aligned", "permuted", "mirrored", "oblique", "sheared"}


@pytest.mark.parametrize("kind", sorted(KINDS))
def test_affines_are_of_the_kind_and_size_asked_for(kind):
    for matrix in drawn(xst.affines(kind=kind, spacing=(3, 2, 1), origin=(4, 5, 6)), 30):
        assert kind_of(matrix) == kind or (kind, kind_of(matrix)) == ("mirrored", "permuted")
        assert kind != "mirrored" or np.linalg.det(matrix) < 0
        assert_allclose(np.linalg.norm(matrix[:3, :3], axis=0), (3, 2, 1))
        assert matrix[:, 3].tolist() == [4, 5, 6, 1]


def test_orientations_have_all_24_terms_and_no_pair_twice():
    examples = drawn(xst.orientations())
    assert len({term for terms in examples for term in terms.values()}) == 24
    for terms in examples:
        assert len({frozenset(term.split("-to-")) for term in terms.values()}) == 3


def test_orientations_keep_what_is_fixed():
    ways = st.sampled_from(["left-to-right", "right-to-left"])
    for terms in drawn(xst.orientations(y=None, x=ways), 30):
        assert list(terms) == ["z", "x"]
        assert ["left" in term for term in terms.values()] == [False, True]


def test_default_arrays_are_regular_and_of_every_kind():
    examples = drawn(xst.voxel_arrays())
    for array in examples:
        xvox.validate_voxeldata(array, allow_pose=False, require_regular_spacing=True)
    assert {kind_of(array.vox.affine.voxel_to_world) for array in examples} == KINDS
    assert {array.dtype.kind for array in examples} == set("fiu")
    assert {array.chunks is None for array in examples} == {True, False}
    assert {dim for array in examples for dim in array.dims} >= {"time", "channel", "echo"}
    assert {array.vox.affine.units for array in examples} == {"mm", "um", "m", None}
    assert {len(array.vox.orientation) for array in examples} == {0, 1, 2, 3}
    labels = [array[dim].values for array in examples for dim in "kji" if array.sizes[dim] > 1]
    assert {axis[1] - axis[0] for axis in labels} == {1, 2, -1, -3}
    assert {axis[0] > 0 for axis in labels} == {True, False}


def test_every_part_of_an_array_can_be_fixed():
    strategy = xst.voxel_arrays(
        shape=(2, 3, 4),
        dtype="complex64",
        values=arrays,
        voxel_to_world=OBLIQUE,
        units="nm",
        orientation="LPS",
        labels=(5, -2),
        times=3,
        poses=2,
        extra_dims={"angle": 2},
        chunks={"i": 3},
        attrs={"task": "rest"},
    )
    for array in drawn(strategy, 10):
        assert dict(array.sizes) == {"angle": 2, "time": 3, "pose": 2, "k": 2, "j": 3, "i": 4}
        assert (array.dtype, array.vox.affine.units) == ("complex64", "nm")
        assert (array.i.values.tolist(), array.chunks[-1]) == ([5, 3, 1, -1], (3, 1))
        assert (array.time.dims, array.attrs) == (("time", "pose"), {"task": "rest"})
        assert_array_equal(array.vox.affine.voxel_to_world[0], OBLIQUE)
        assert array.isel(pose=0).vox.orientation["i"] == "left-to-right"


@pytest.mark.parametrize("seed", range(2))
def test_arrays_shrink_to_tiny_aligned_ones(seed):
    def fails(array):
        return array.sizes["i"] > 1

    array = find(xst.voxel_arrays(), fails, settings=SHRINKING, random=Random(seed))
    assert (array.values.tolist(), array.chunks, array.i.values.tolist()) == (
        [[[1, 2]]],
        None,
        [0, 1],
    )
    assert_array_equal(array.vox.affine.voxel_to_world, np.eye(4))
    assert list(array.vox.orientation.values()) == list(RAS_TERMS.values())


def test_the_parts_shrink_to_the_plainest():
    moved = find(xst.affines(), lambda matrix: matrix[0, 3] > 4, settings=SHRINKING)
    assert_array_equal(moved, np.eye(4) + 5 * np.eye(4, k=3))
    deep = find(xst.orientations(), lambda terms: "deep" in terms["y"], settings=SHRINKING)
    assert deep == RAS_TERMS | {"y": "superficial-to-deep"}


def by_value(array):
    """The place of each value in RAS and mm, in the order of the values."""
    frame = array.xindexes["z"].frame
    signs = [1 if term.endswith(("superior", "anterior", "right")) else -1 for term in frame.terms]
    world = places(array) * signs * {"mm": 1, "um": 1e-3, "m": 1e3}[frame.units]
    return world.reshape(-1, 3)[array.values.argsort(axis=None)]


@settings(max_examples=25)
@given(st.data())
def test_restorages_leave_each_value_in_its_place(data):
    poses, frames = st.none() | st.integers(1, 2), st.sampled_from(["RAS", "LPS"])
    array = data.draw(xst.voxel_arrays(dtype=float, poses=poses, orientation=frames, units="mm"))
    array = array.isel(i=[0, 1, 3]) if array.sizes["i"] == 4 else array
    other = data.draw(xst.restorages(array))
    xvox.validate_voxeldata(other)
    assert_allclose(by_value(other), by_value(array), atol=1e-9)
    xvox.testing.assert_same_place(other, array)


def test_restorages_vary_each_part_and_carry_coordinates_and_spaces():
    array = volume(numbered((1, 3, 4)), OBLIQUE, attrs={"affines": {"atlas": OBLIQUE}})
    array = array.assign_coords(row=("j", [0, 1, 2]))
    examples = drawn(xst.restorages(array), 50)
    assert {other.shape for other in examples} == set(itertools.permutations(array.shape))
    assert {other.vox.affine.units for other in examples} == {"mm", "um", "m"}
    assert {other.chunks is None for other in examples} == {True, False}
    assert len({other.xindexes["z"].frame.terms for other in examples}) == 2
    for other in examples:
        assert (other.values // 4 == other.row.variable.set_dims(other.sizes).values).all()
        in_atlas = [da.vox.affine.apply("atlas").vox.affine.bounding_box for da in (other, array)]
        assert_allclose(*in_atlas)


def test_every_part_of_a_restorage_can_be_fixed():
    array = volume(numbered((2, 3, 4))).chunk(1)
    parts = {"order": "ikj", "flips": "j", "labels": (3, 2), "units": "cm", "orientation": "SRA"}
    (other,) = drawn(xst.restorages(array, **parts, chunks=False))
    assert_array_equal(other.data, array.values[:, ::-1].transpose(2, 0, 1))
    assert (other.j.values.tolist(), other.chunks) == ([3, 5], None)
    assert_allclose(places(other)[3, 1, 0], (0.2, 0.3, 0.1))
    (same,) = drawn(xst.restorages(array, **dict.fromkeys([*parts, "chunks"])))
    assert same.identical(array)


def test_restorages_invent_no_unit_and_no_anatomy():
    for other in drawn(xst.restorages(volume(numbered((2, 3, 4)), None, None, units=None)), 10):
        assert (other.vox.orientation, other.vox.affine.units) == ({}, None)


UNKNOWN = volume(numbered((2, 3, 4)), None, None, units=None)


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (xst.affines(kind="tilted"), "kind must be one of"),
        (xst.affines(spacing=(1, 0, 1)), "three positive steps"),
        (xst.orientations(x="left"), "not an anatomical term"),
        (xst.voxel_arrays(labels=(0, 0)), "labels must be"),
        (xst.invalid_rfc4_axes(code="bad"), "code must be one of"),
        (xst.restorages(UNKNOWN, order="zyx"), "order must name"),
        (xst.restorages(UNKNOWN, flips="x"), "flips must be"),
        (xst.restorages(UNKNOWN, units="mm"), "unit is unknown"),
        (xst.restorages(UNKNOWN, orientation="LPS"), "cannot be restated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named(strategy, message):
    with pytest.raises(ValueError, match=message):
        find(strategy, lambda _: False, settings=settings(phases=[Phase.generate]))


@pytest.fixture
def report_on(tmp_path):
    def report(axes):
        store, ones = tmp_path / f"{len(axes)}.zarr", (1,) * len(axes)
        if not store.exists():
            write_ome_zarr(store, [(np.zeros(ones), ones, None)], axes)
        document = json.loads((store / "zarr.json").read_text())
        document["attributes"]["ome"]["multiscales"][0]["axes"] = axes
        (store / "zarr.json").write_text(json.dumps(document))
        return xvox.validate_orientation(store)

    return report


def test_valid_axes_raise_no_code(report_on):
    for axes in drawn(xst.rfc4_axes(), 50):
        report = report_on(axes)
        assert (report.violations, report.warnings) == ([], [])
        assert report.axes == {
            a["name"]: a["orientation"]["value"] for a in axes if "orientation" in a
        }


def test_invalid_axes_raise_their_code_and_no_other(report_on):
    examples = drawn(xst.invalid_rfc4_axes())
    assert len({code for _, code in examples}) == 7
    for axes, code in examples:
        assert [finding.code for finding in report_on(axes).violations] == [code]


WITHOUT_HYPOTHESIS = """
import sys
sys.modules["hypothesis"] = None
import xvox
assert not {"xvox.testing", "nibabel", "SimpleITK"} & set(sys.modules)
da = xvox.create_voxeldata([[[1]]], dims="kji", spacing=(1, 1, 1))
xvox.testing.assert_same_place(da, da)
xvox.testing.assert_same_grid(da, da)
for use in (lambda: xvox.testing.strategies, lambda: xvox.testing.check_storage_invariance(len)):
    try:
        use()
    except ImportError as error:
        print(error)
del sys.modules["hypothesis"]
print(xvox.testing.strategies.affines.__name__)
"""


@pytest.mark.slow
def test_the_kit_loads_lazily_and_names_its_extra():
    command = [sys.executable, "-c", WITHOUT_HYPOTHESIS]
    *errors, name = subprocess.check_output(command, text=True).splitlines()
    assert ["xvox[testing]. Run: pip install hypothesis" in line for line in errors] == [True, True]
    assert name == "affines"
