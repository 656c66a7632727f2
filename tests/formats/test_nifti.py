import gzip

import nibabel
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.volumes import OBLIQUE, affine, numbered, swap_order, write_nifti

VALUES = numbered((3, 4, 5), "int16")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.nii"


def qform_fields(matrix):
    header = nibabel.Nifti1Header()
    header.set_qform(swap_order(matrix), code=1)
    names = [name for name in header if name.startswith(("quatern", "qoffset", "qform", "pixdim"))]
    return {name: header[name] for name in names}


def test_a_sheared_sform_is_kept(path):
    da = xvox.open(write_nifti(path, VALUES, OBLIQUE))
    assert_allclose(da.vox.affine.voxel_to_world, OBLIQUE, atol=1e-6)


@pytest.mark.parametrize("spacing", [(2, 0.5, 1.25), (-2, 0.5, 1.25)])
def test_the_qform_serves_when_there_is_no_sform(path, spacing):
    matrix = affine(spacing, degrees=(10, 5, 0))
    da = xvox.open(write_nifti(path, VALUES, sform_code=0, **qform_fields(matrix)))
    assert_allclose(da.vox.affine.voxel_to_world, matrix, atol=1e-5)


def test_a_qfac_of_zero_counts_as_one(path):
    fields = qform_fields(affine()) | {"pixdim": [0, 1.25, 0.5, 2, 1, 1, 1, 1], "sform_code": 0}
    assert_allclose(
        xvox.open(write_nifti(path, VALUES, **fields)).vox.affine.voxel_to_world, affine()
    )


def test_a_qform_that_mirrors_the_sform_is_flagged(path):
    da = xvox.open(write_nifti(path, VALUES, **qform_fields(affine((2, 0.5, -1.25)))))
    assert da.vox.orientation["i"] == "left-to-right"
    assert da.vox.validate_orientation().to_dict()["warnings"] == [
        "qform-sform-axcode-mismatch",
        "qform-sform-matrix-mismatch",
        "qform-sform-mirrored",
    ]


def test_with_both_codes_zero_no_anatomy_is_invented(path):
    da = xvox.open(write_nifti(path, VALUES, sform_code=0, qform_code=0))
    assert_array_equal(da.vox.affine.voxel_to_world, np.diag([2, 0.5, 1.25, 1]))
    assert da.vox.orientation == xvox.validate_orientation(path).axes == {}


def test_a_negative_pixdim_matters_only_without_an_sform(path):
    pixdim = [1, -1.25, 0.5, 2, 1, 1, 1, 1]
    assert (
        xvox.open(write_nifti(path, VALUES, pixdim=pixdim)).vox.orientation["i"] == "left-to-right"
    )
    with pytest.warns(xvox.XvoxWarning, match="check left and right"):
        xvox.open(write_nifti(path, VALUES, pixdim=pixdim, sform_code=0, qform_code=1))


@pytest.mark.parametrize(
    ("slope", "intercept", "expected", "dtype"),
    [(0, 5, VALUES, "int16"), (np.nan, np.nan, VALUES, "int16"), (2, 5, VALUES * 2 + 5, "float32")],
)
def test_scaling(path, slope, intercept, expected, dtype):
    da = xvox.open(write_nifti(path, VALUES, scl_slope=slope, scl_inter=intercept))
    assert_array_equal(da, expected)
    assert da.dtype == da.values.dtype == dtype


@pytest.mark.parametrize(("code", "units"), [(0, None), (1, "m"), (3, "um")])
def test_units_are_carried_and_never_converted(path, code, units):
    da = xvox.open(write_nifti(path, VALUES, xyzt_units=code))
    assert (da.vox.affine.units, da.vox.spacing["k"]) == (units, 2)


def test_time_counts_from_toffset(path):
    series = numbered((2, 3, 4, 5))
    fields = {"toffset": 7, "pixdim": [1, 1, 1, 1, 500, 1, 1, 1], "xyzt_units": 2 | 16}
    da = xvox.open(write_nifti(path, series, **fields))
    assert_array_equal(da.sel(time=507), series[1])
    assert da.time.attrs["units"] == "ms"
    unitless = xvox.open(write_nifti(path, series, xyzt_units=2))
    assert unitless.time.attrs["units"] == "unknown"


@pytest.mark.parametrize(
    ("shape", "fields", "sizes"),
    [
        ((2, 1, 3, 4, 5), {}, {"dim4": 2, "k": 3, "j": 4, "i": 5}),
        ((2, 3, 4, 5), {"xyzt_units": 2 | 40}, {"dim3": 2, "k": 3, "j": 4, "i": 5}),
        ((1, 3, 4, 5), {}, {"k": 3, "j": 4, "i": 5}),
        ((4, 5), {}, {"k": 1, "j": 4, "i": 5}),
    ],
)
def test_axes_that_are_not_time(path, shape, fields, sizes):
    da = xvox.open(write_nifti(path, numbered(shape), **fields))
    assert list(da.sizes.items()) == list(sizes.items())
    assert_array_equal(da.values.ravel(), numbered(shape).ravel())


def test_big_endian_values_come_in_native_order(path):
    header = nibabel.Nifti1Header(endianness=">")
    nibabel.Nifti1Image(VALUES.T, np.eye(4), header, dtype="int16").to_filename(path)
    values = xvox.open(path).values
    assert values.dtype.isnative
    assert_array_equal(values, VALUES)


@pytest.mark.parametrize(("name", "pack"), [("b.nii.gz", bytes), ("B.NII", gzip.compress)])
def test_compression_is_told_by_content(path, name, pack):
    renamed = path.with_name(name)
    renamed.write_bytes(pack(write_nifti(path, VALUES).read_bytes()))
    assert_array_equal(xvox.open(renamed), VALUES)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("name", ["scan", "scan.gz", "scan.bak"])
def test_another_name_is_recognised_by_content(path, name, kind, pack):
    path.with_name(name).write_bytes(pack(write_nifti(path, VALUES, kind=kind).read_bytes()))
    assert_array_equal(xvox.open(path.with_name(name)), VALUES)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dim": [3, 30000, 30000, 30000, 1, 1, 1, 1]}, "truncated"),
        ({"dim": [3, 5, 0, 3, 1, 1, 1, 1]}, "dim is"),
        ({"datatype": 77}, "datatype 77"),
        ({"srow_x": 0}, "sform is unusable"),
        ({"intent_code": 3006}, "CIFTI"),
        ({"magic": b""}, "Analyze"),
        ({"vox_offset": np.nan}, "vox_offset"),
    ],
)
def test_a_bad_header_is_refused_by_name_and_cause(path, fields, cause):
    with pytest.raises(ValueError, match=rf"a\.nii.*{cause}"):
        xvox.open(write_nifti(path, VALUES, **fields))


@pytest.mark.parametrize("length", [0, 100, 400])
def test_a_truncated_file_is_refused(path, length):
    path.write_bytes(write_nifti(path, VALUES).read_bytes()[:length])
    with pytest.raises(ValueError, match=r"a\.nii.*(truncated|complete)"):
        xvox.open(path)


@pytest.mark.parametrize("damage", ["cut", "flipped bit"])
@pytest.mark.parametrize("side", [64, 200])  # the larger has several seek points
def test_damaged_gzip_opens_from_its_header_but_gives_no_values(tmp_path, damage, side):
    noise = np.random.default_rng(0).integers(0, 256, (side,) * 3, dtype=np.uint8)
    path = write_nifti(tmp_path / "a.nii.gz", noise)
    raw = bytearray(path.read_bytes())
    raw[len(raw) // 2] ^= 1
    path.write_bytes(raw[: len(raw) // 2] if damage == "cut" else raw)
    da = xvox.open(path)
    with pytest.raises(OSError, match=r"a\.nii\.gz.*copy it again"):
        da.compute()


def test_a_single_file_with_a_pairs_magic_does_not_read_its_header_as_voxels(tmp_path):
    path = write_nifti(tmp_path / "a.nii", numbered((4, 5, 6)), magic=b"ni1", vox_offset=0)
    assert_array_equal(xvox.open(path), numbered((4, 5, 6)))


def test_a_pair_may_have_only_its_voxels_compressed(tmp_path):
    write_nifti(tmp_path / "a.img", numbered((4, 5, 6)), kind=nibabel.Nifti1Pair)
    (tmp_path / "a.img.gz").write_bytes(gzip.compress((tmp_path / "a.img").read_bytes()))
    (tmp_path / "a.img").unlink()
    for name in ("a.hdr", "a.img.gz"):
        assert_array_equal(xvox.open(tmp_path / name), numbered((4, 5, 6)))
    (tmp_path / "a.img.gz").unlink()
    with pytest.raises(FileNotFoundError, match=r"Put a\.img beside it"):
        xvox.open(tmp_path / "a.hdr")
