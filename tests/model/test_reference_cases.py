"""The cases that ConfUSIus 0.8.0 recorded, and the example of the model's description."""

import json

import nibabel
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.paths import SHARED_DATA
from support.volumes import swap_order

LISTING = SHARED_DATA / "voxeldata/model-cases.json"
CASES = json.loads(LISTING.read_text())["cases"] if LISTING.exists() else [{"id": "absent"}]


def assert_close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    assert_allclose(np.array(actual, float), np.array(expected, float), rtol=1e-9, atol=1e-9)


def build(shape, data=None, time=None, affines=None, **geometry):
    values = np.arange(np.prod(shape), dtype=float).reshape(shape) ** (2 if data else 1)
    time = time and xr.DataArray(time["values"], dims=time["dims"], attrs=time["attrs"])
    return xvox.create_voxeldata(
        values, time=time, attrs=affines and {"affines": affines}, **geometry
    )


def perform(da, op, **given):
    if op in ("isel", "sel"):
        cuts = given.pop("indexers").items()
        indexers = {n: slice(*one["slice"]) if isinstance(one, dict) else one for n, one in cuts}
        return getattr(da, op)(indexers, **given)
    if op == "apply":
        return da.vox.affine.apply(given.get("key") or given["matrix"])
    if op == "to":
        other = build([1, 1, 1], dims="kji", spacing=(1, 1, 1), affines=given["other_affines"])
        return da.vox.affine.to(other, via=given["via"])
    return da.vox.reindex_voxels() if op == "reindex_voxels" else getattr(xvox, op)(da, **given)


def outcome(case, lazy):
    da = build(**case["input"])
    da = da.chunk(1) if lazy else da
    for step in case["ops"]:
        da = perform(da, **step)
    return da


def as_designed(case):
    """xvox starts at the origin by default, and drops a space once it is the world."""
    expected = json.loads(json.dumps(case["expected"]))
    if case["id"] == "default-origin":
        expected["origin"] = {"z": 0, "y": 0, "x": 0}
        expected["voxel_to_world"] = np.diag([*case["input"]["spacing"], 1])
        expected["world_last"] = np.subtract(expected["shape"], 1) * case["input"]["spacing"]
    for step in case["ops"]:
        if "key" in step:
            assert_close(expected["affines"].pop(step["key"]), np.eye(4))
    return expected


@pytest.mark.slow
@pytest.mark.parametrize("lazy", [False, True], ids=["numpy", "dask"])
@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_recorded_case(shared, case, lazy):
    if "error" in case:
        assert case["error"] == "ValueError"
        with pytest.raises(ValueError, match="resample"):
            outcome(case, lazy)
        return
    da, expected = outcome(case, lazy), as_designed(case)
    if "matrix" in expected:
        assert_close(da, expected["matrix"])
        return
    assert (list(da.dims), list(da.shape)) == (expected["dims"], expected["shape"])
    assert (da.chunks is not None) == lazy
    assert_close(da.values.ravel(), expected["values"])
    assert_close(da.vox.affine.voxel_to_world, expected["voxel_to_world"])
    assert_close([da[axis].values.flat[-1] for axis in "zyx"], expected["world_last"])
    assert_close([da.vox.spacing[dim] for dim in "kji"], [expected["spacing"][d] for d in "kji"])
    if "origin" in expected:
        assert_close([da.vox.origin[n] for n in "zyx"], [expected["origin"][n] for n in "zyx"])
        assert_close(da.vox.direction, expected["direction"])
    assert set(da.coords) == {*expected["coords"], *"zyx"}
    for name, coordinate in expected["coords"].items():
        assert list(da[name].dims) == coordinate["dims"]
        assert_close(da[name].values, coordinate["values"])
        assert da[name].attrs == pytest.approx(coordinate.get("attrs", {}))
    for spaces in (da.attrs.get("affines", {}), da.vox.affine.spaces):
        assert spaces.keys() == expected.get("affines", {}).keys()
        for name, matrix in spaces.items():
            assert_close(matrix, expected["affines"][name])


def test_the_qform_example_of_the_description(tmp_path):
    sform = np.array([[1, 0, 0, -1], [0, 1, 0, 0.5], [0, 0, 1, 0], [0, 0, 0, 1]])
    turn = np.array([[0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    image = nibabel.Nifti2Image(np.zeros((1, 4, 3), "f4"), swap_order(sform))
    image.set_qform(swap_order(turn @ sform), code=1)
    image.to_filename(tmp_path / "a.nii")
    z, y = np.repeat([-1.0, 0, 1], 4), np.tile([0.5, 1.5, 2.5, 3.5], 3)
    opened = xvox.open(tmp_path / "a.nii")
    spaces = {"world_to_sform": np.eye(4), "world_to_qform": turn}
    exact = build([3, 4, 1], dims="kji", voxel_to_world=sform, affines=spaces)
    # A file keeps its qform as a quaternion, which cannot hold a quarter turn exactly.
    for da, slack in ((exact, 0), (opened, 1e-14)):
        assert_array_equal(da.coords["z"].values.flatten(), z)
        assert_array_equal(da.coords["y"].values.flatten(), y)
        assert_allclose(da.attrs["affines"]["world_to_qform"], turn, rtol=0, atol=slack)
        da_q = da.vox.affine.apply("world_to_qform")
        assert_allclose(da_q.coords["z"].values.flatten(), -y, rtol=0, atol=slack)
        assert_allclose(da_q.coords["y"].values.flatten(), z, rtol=0, atol=slack)
        assert list(da_q.attrs["affines"]) == ["world_to_sform"]
        assert_allclose(da_q.attrs["affines"]["world_to_sform"], turn.T, rtol=0, atol=slack)
    assert repr(exact.vox.affine.apply("world_to_qform").attrs["affines"]) == repr(
        {"world_to_sform": turn.T.astype(float)}
    )
    assert opened.vox.affine.apply("world_to_qform").vox.orientation["j"] == "superior-to-inferior"
