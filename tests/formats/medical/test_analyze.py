import gzip

import nibabel
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import savemat

import xvox
from support.analyze import CONTRACT, write_analyze, write_spm
from support.volumes import OBLIQUE, numbered, swap_order, write_nifti

VALUES = numbered((3, 4, 5), "int16")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.hdr"


def assert_as_nibabel(path):
    da, peer = xvox.open(path), nibabel.load(path)
    assert_allclose(da.vox.affine.voxel_to_world, swap_order(peer.affine), atol=1e-9)
    assert_array_equal(da, peer.get_fdata().T)


@pytest.mark.parametrize("endianness", "<>")
@pytest.mark.parametrize("origin", [(0, 0, 0), (2, 4, 1), (-3, 0, 5), (20000, 20000, 20000)])
def test_it_opens_as_nibabel_places_it(path, origin, endianness):
    assert_as_nibabel(write_analyze(path, VALUES, endianness=endianness, origin=[*origin, 0, 0]))


def test_the_spm_origin_counts_from_one(path):
    voxel = xvox.open(write_analyze(path, VALUES, origin=[2, 4, 1, 0, 0]))[0, 3, 1]
    assert [voxel[axis] for axis in "zyx"] == [0, 0, 0]


@pytest.mark.parametrize(
    "fields",
    [
        {"scl_slope": 2.5},
        {"scl_slope": 2, "scl_inter": 5},
        {"scl_slope": 0, "scl_inter": 5},
        {"scl_slope": 0, "glmax": 100, "glmin": 0, "cal_max": 30, "cal_min": 5},
    ],
)
def test_scaling(path, fields):
    assert_as_nibabel(write_analyze(path, VALUES, **fields))


@pytest.mark.parametrize("name", ["a.hdr", "a.img"])
def test_every_report_says_assumed(path, name):
    path = write_analyze(path, VALUES).with_name(name)
    for report in (xvox.validate_orientation(path), xvox.open(path).vox.validate_orientation()):
        assert report.to_dict()["warnings"] == ["orientation-assumed"]
        assert (report.to_dict()["format"], report.axes["i"]) == ("analyze", "right-to-left")


def test_a_negative_voxel_size_is_not_trusted_as_a_flip(path):
    usual = xvox.open(write_analyze(path, VALUES, (1, 2, 3))).compute()
    assert xvox.open(write_analyze(path, VALUES, (-1, 2, 3))).equals(usual)
    with pytest.warns(xvox.XvoxWarning, match="check left and right"):
        assert xvox.open(write_analyze(path, VALUES, (1, -2, 3))).equals(usual)


@pytest.mark.parametrize(("code", "dtype"), [(130, "int8"), (132, "uint16"), (136, "uint32")])
def test_spms_own_datatypes(path, code, dtype):
    stored = (VALUES - 30).astype({"int8": "u1", "uint16": "i2", "uint32": "i4"}[dtype])
    da = xvox.open(write_analyze(path, stored, endianness=">", datatype=code))
    assert_array_equal(da, stored.view(dtype))


@pytest.mark.parametrize("key", ["mat", "M"])
def test_the_mat_file_places_it(path, key):
    write_analyze(path, VALUES)
    savemat(path.with_suffix(".mat"), {key: swap_order(OBLIQUE)})
    assert_as_nibabel(path)


def test_an_m_for_each_volume_is_mirrored_as_one_is(path):
    write_analyze(path, VALUES)
    savemat(path.with_suffix(".mat"), {"M": swap_order(OBLIQUE)})
    expected = swap_order(nibabel.load(path).affine)
    savemat(path.with_suffix(".mat"), {"M": np.dstack([swap_order(OBLIQUE)] * 2)})
    assert_allclose(xvox.open(path).vox.affine.voxel_to_world, expected, atol=1e-9)


def test_a_mat_file_of_another_kind_is_named(path):
    write_spm(path, VALUES, OBLIQUE).with_suffix(".mat").write_text("1 0 0 0\n" * 4)
    with pytest.warns(xvox.XvoxWarning, match=r"a\.mat holds no matrix"):
        assert xvox.open(path).vox.orientation["i"] == "right-to-left"


def test_uint16_over_http(path, server):
    values = VALUES.astype("uint16") + 40000
    CONTRACT["analyze.hdr"](path, values, OBLIQUE)
    da = xvox.open(f"{server.url}/a.img")
    assert_array_equal(da, values)
    assert_allclose(da.vox.affine.voxel_to_world, OBLIQUE)


def test_time_has_no_unit(path):
    da = xvox.open(write_analyze(path, numbered((2, 3, 4, 5)), pixdim=[0, 1, 1, 1, 3, 0, 0, 0]))
    assert (da.time.values.tolist(), da.time.attrs["units"]) == ([0, 3], "unknown")


def test_voxels_that_start_like_gzip_are_not_inflated(path):
    values = np.frombuffer(b"\x1f\x8b\x08" + bytes(9), np.uint8).reshape(2, 2, 3)
    assert_array_equal(xvox.open(write_analyze(path, values)), values)
    with path.with_suffix(".img").open("ab") as file:
        file.write(bytes(500))
    assert_array_equal(xvox.open(path), values)
    path.with_suffix(".img").write_bytes(gzip.compress(values.tobytes()))
    assert_array_equal(xvox.open(path), values)


def test_the_content_tells_it_from_a_nifti_pair(path):
    write_nifti(path, VALUES, kind=nibabel.Nifti1Pair)
    with pytest.raises(ValueError, match="format 'nifti'"):
        xvox.open(path, format="analyze")
    with pytest.raises(ValueError, match="format 'analyze'"):
        xvox.open(write_analyze(path, VALUES), format="nifti")


@pytest.mark.parametrize("ending", [".hdr", ".img"])
@pytest.mark.parametrize("length", [0, 100])
def test_a_truncated_half_is_refused(path, ending, length):
    half = write_analyze(path, VALUES).with_suffix(ending)
    half.write_bytes(half.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"a\.hdr.*(truncated|complete)"):
        xvox.open(path)
