"""Real DICOM files."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_allclose

import xvox
from support.volumes import world_of

each_case = pytest.mark.corpus(where=lambda case: case["format"] == "dicom")


def open_case(shared, case):
    uneven = "slice_origins_ras_mm" in case
    expected = pytest.warns(xvox.XvoxWarning, match="from 1.14 to 7.38 mm apart")
    with expected if uneven else contextlib.nullcontext():
        return xvox.open(shared / "corpus" / case["path"])


@pytest.mark.slow
@each_case
def test_shape_sum_and_probes(shared, case):
    da = open_case(shared, case)
    xvox.validate_voxeldata(da)
    slices = da.sizes.get("pose", 1) * da.sizes["k"]
    others = [dim for dim in da.dims[:-3] if dim != "pose"]
    assert [slices, *da.shape[-2:]] == case["shape_kji"]
    assert [da.sizes[dim] for dim in others] == list(case["extra_dims"].values())
    assert ("time" in da.dims) == ("time" in case["extra_dims"])
    assert [da.vox.orientation[dim] for dim in "ijk"] == case["orientation_ijk"]
    da = da.compute()
    first = da.isel(dict.fromkeys(others, 0))
    for values, total in ((da.values, case["sum_all"]), (first.values, case["sum"])):
        assert abs(values.sum(dtype=float) - total) <= 1e-6 * np.abs(values).sum(dtype=float)
    for probe in case["probes"]:
        i, j, k = probe["ijk"]
        voxel = first[k, 0, j, i] if "pose" in da.dims else first[k, j, i]
        assert_allclose(world_of(voxel), probe["ras_mm"][::-1], atol=0.01, rtol=0)
        assert abs(voxel.item() - probe["value"]) <= 1e-5 * np.abs(case["range"]).max()


@pytest.mark.slow
@each_case
def test_it_renders(shared, case, gpu):
    with contextlib.closing(open_case(shared, case).vox.render(size=(32, 32))) as view:
        assert view.snapshot()[..., :3].any()


@each_case
def test_the_report_has_the_terms_of_the_stored_axes(shared, case):
    report = xvox.validate_orientation(shared / "corpus" / case["path"]).to_dict()
    assert report["axes"] == dict(zip("xyz", case["orientation_ijk"], strict=True))
    misaligned = sum(degrees > 15 for degrees in case["off_axis_deg_ijk"])
    assert report["warnings"] == ["not-roughly-aligned"] * misaligned


# The validator does not look into functional groups, or at a mosaic's own slice direction.
@pytest.mark.corpus(
    where=lambda case: (
        case["format"] == "dicom"
        and not case["path"].startswith(("dicom/enhanced", "dicom/mosaic_sagittal"))
    )
)
def test_the_report_on_one_file_is_that_of_the_reference_validator(shared, case):
    expected = case.get("upstream_one_file", case["upstream"])
    report = xvox.validate_orientation(shared / "corpus" / expected["input"]).to_dict()
    assert report | {"input": expected["input"]} == expected


@pytest.mark.parametrize(("name", "step"), [("mosaic_axial", 3.0), ("mr_4d_ge", 2.5)])
def test_volumes_are_a_repetition_time_apart(shared, name, step):
    time = xvox.open(shared / "corpus" / "dicom" / name).time
    assert (time.values.tolist(), time.units) == ([0, step], "s")
