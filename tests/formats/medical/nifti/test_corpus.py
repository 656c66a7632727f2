"""Real NIfTI, Analyze and MINC files."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import xvox
from support.volumes import swap_order, world_of

FORMATS = ("nifti", "analyze", "minc")


@pytest.mark.slow
@pytest.mark.corpus(where=lambda case: case["format"] in FORMATS and "probes" in case)
def test_it_matches_its_record_and_renders(shared, case, gpu):
    da = xvox.open(shared / "corpus" / case["path"]).compute()
    assert list(da.shape) == [*case["extra_dims"].values(), *case["shape_kji"]]
    assert_allclose(swap_order(da.vox.affine.voxel_to_world), case["affine_ras_ijk"], atol=1e-4)
    assert [da.vox.orientation[dim] for dim in "ijk"] == case["orientation_ijk"]
    assert da.values.sum(dtype=float) == pytest.approx(case["sum_all"], rel=1e-6)
    for probe in case["probes"]:
        voxel = da[(0,) * (da.ndim - 3) + tuple(probe["ijk"][::-1])]
        assert voxel.item() == pytest.approx(probe["value"], rel=1e-5)
        assert_allclose(world_of(voxel), probe["ras_mm"][::-1], atol=1e-3)
    picture = da.vox.render(size=(32, 32), annotations=False).snapshot()
    assert np.ptp(picture[..., :3]) > 20


# The suite's validator does not know the ending .hdr.gz.
@pytest.mark.corpus(where=lambda case: case["format"] in FORMATS and "air" not in case["path"])
def test_its_report_is_that_of_the_rfc4_suite(shared, case):
    report = xvox.validate_orientation(shared / "corpus" / case["path"]).to_dict()
    expected = case["upstream"]
    ours = ["orientation-assumed"] if case["format"] == "analyze" else []
    assert sorted(report["warnings"]) == sorted(expected["warnings"] + ours)
    assert all(report[key] == expected[key] for key in ("format", "axes", "violations"))
