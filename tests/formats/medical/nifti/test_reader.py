import contextlib
import gzip
import warnings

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
    with pytest.warns(xvox.XvoxWarning, match="mirror images.*set_orientation"):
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


@pytest.mark.parametrize("field", ["srow_x", "scl_slope", "scl_inter"])
def test_huge_numbers_in_a_nifti2_header_are_refused(path, field):
    write_nifti(path, VALUES, kind=nibabel.Nifti2Image, **{"scl_slope": 2, field: 1e300})
    with pytest.raises(ValueError, match=r"a\.nii.*(huge|damaged)"):
        xvox.open(path)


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


def test_either_form_can_be_the_world_and_leads_to_the_other(path):
    qform = affine((2, 0.5, -1.25), degrees=(10, 5, 0))
    write_nifti(path, VALUES, OBLIQUE, **qform_fields(qform))
    for chosen, matrix in [("auto", OBLIQUE), ("sform", OBLIQUE), ("qform", qform)]:
        mirrored = pytest.warns(xvox.XvoxWarning, match="mirror images")
        with mirrored if chosen == "auto" else contextlib.nullcontext():
            placed = xvox.open(path, coordinate_affine=chosen).vox.affine
        assert_allclose(placed.voxel_to_world, matrix, atol=1e-5)
        for space, form in [("world_to_sform", OBLIQUE), ("world_to_qform", qform)]:
            assert_allclose(placed.apply(space).vox.affine.voxel_to_world, form, atol=1e-5)


def test_a_form_that_is_not_set_cannot_be_chosen(path):
    with pytest.raises(ValueError, match=r"qform_code is 0.*\['auto', 'sform'\]"):
        xvox.open(write_nifti(path, VALUES), coordinate_affine="qform")


def test_an_implausible_step_is_kept_with_a_warning(path):
    write_nifti(path, numbered((2, 3, 4, 5)), pixdim=[1, 1, 1, 1, 2000, 1, 1, 1])
    with pytest.warns(xvox.XvoxWarning, match="may be meant as ms"):
        assert xvox.open(path).time.values.tolist() == [0, 2000]


@pytest.mark.parametrize("parts", ["RGB", "RGBA"])
def test_colour_is_a_channel_and_is_not_scaled(path, parts):
    values = numbered((3, 4, 5, len(parts)), "uint8")
    voxels = values.view([(part, "u1") for part in parts])[..., 0]
    da = xvox.open(write_nifti(path, voxels, scl_slope=2))
    assert da.channel.values.tolist() == list(parts)
    assert_array_equal(da.sel(channel="B")[1:, ::2], values[1:, ::2, :, 2])


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_any_box_has_its_values(tmp_path, name):
    values, rng = numbered((4, 5, 6, 7)), np.random.default_rng(0)
    da = xvox.open(write_nifti(tmp_path / name, values))
    for _ in range(40):
        box = tuple(slice(rng.integers(3), None, rng.choice([1, 1, 2, 3, -1])) for _ in range(4))
        assert_array_equal(da[box], values[box])


def test_gzip_members_may_follow_one_another(path):
    raw = write_nifti(path, VALUES).read_bytes()
    members = [gzip.compress(raw[n : n + 100]) for n in range(0, len(raw), 100)]
    path.write_bytes(b"".join(members) + bytes(64))
    assert_array_equal(xvox.open(path), VALUES)


def test_a_whole_read_in_many_parts(path, monkeypatch):
    monkeypatch.setattr("xvox.containers.compression._PART_BYTES", 10_001)
    values = numbered((20, 50, 60)) + 1
    path.write_bytes(gzip.compress(write_nifti(path, values).read_bytes(), 1))
    assert_array_equal(xvox.open(path), values)


def test_a_members_header_may_lie_across_two_reads(path, monkeypatch):
    raw = write_nifti(path, VALUES).read_bytes()
    first, second = gzip.compress(raw[:360]), gzip.compress(raw[360:])
    # The second member gets an extra field and a name.
    named = second[:3] + b"\x0c" + second[4:10] + b"\4\0ab\0\0" + b"a.nii\0" + second[10:]
    path.write_bytes(first + named)
    for length in range(len(first), len(first) + 24):
        monkeypatch.setattr("xvox.containers.compression._READ_BYTES", length)
        assert_array_equal(xvox.open(path), VALUES)


def test_a_whole_read_notices_any_cut_or_flipped_bit_up_to_the_last_byte(path):
    values = np.random.default_rng(0).integers(0, 64, (40, 64, 64), "u2")
    whole = gzip.compress(write_nifti(path, values).read_bytes(), 1)
    for at in [*range(len(whole) // 2, len(whole), 5000), *range(len(whole) - 8, len(whole))]:
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            da = xvox.open(path)
            with pytest.raises((OSError, ValueError), match=r"a\.nii.*(damaged|cut short)"):
                np.asarray(da)


@pytest.mark.parametrize(("order", "passes"), [(1, 1.05), (-1, 2.5)])
def test_frames_read_one_by_one_inflate_the_file_about_once(path, monkeypatch, order, passes):
    from xvox.containers.compression import Inflater

    values, step, inflated = numbered((12, 8, 128, 256)) // 999, Inflater._step, []
    path.write_bytes(gzip.compress(write_nifti(path, values).read_bytes(), 1))

    def count_bytes(*arguments):
        inflated.append(len(piece := step(*arguments)))
        return piece

    monkeypatch.setattr(Inflater, "_step", count_bytes)
    da = xvox.open(path)
    assert not inflated
    for time in range(12)[::order]:
        assert np.array_equal(da[time].values, values[time])
    assert values.nbytes <= sum(inflated) <= passes * values.nbytes


def test_many_threads_share_one_gzip_stream(path):
    values = numbered((24, 128, 512))
    path.write_bytes(gzip.compress(write_nifti(path, values).read_bytes(), 1))
    assert np.array_equal(xvox.open(path, chunks={"k": 2, "j": 64}).compute(num_workers=8), values)


def test_a_fuzzed_header_opens_or_is_refused_by_name(path):
    whole = write_nifti(path, numbered((2, 3, 4, 5)), **qform_fields(affine())).read_bytes()
    rng, refusals = np.random.default_rng(0), []
    for _ in range(80):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[rng.choice(np.r_[39:140, 252:328], 4)] = rng.choice([0, 1, 7, 127, 128, 255], 4)
        path.write_bytes(damaged)
        try:
            with warnings.catch_warnings(action="ignore", category=xvox.XvoxWarning):
                xvox.open(path).compute()
        except ValueError as error:
            refusals.append(str(error))
    assert refusals
    assert all("a.nii" in message for message in refusals)
