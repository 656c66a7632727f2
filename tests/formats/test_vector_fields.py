"""Fields keep their physical meaning. The truth is how ITK's transform moves points."""

import json

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.volumes import affine, swap_order, write_nifti

PLACE = affine(degrees=(20, -10, 8))
MOTION = affine((1.2, 0.9, 1.1), (3, -2, 5), (30, 15, -40), shear=0.1)
FLIP = np.array([-1, -1, 1])
RAS = np.random.default_rng(0).normal(size=(4, 5, 6, 3)).astype("float32")
INSIDE = (swap_order(PLACE) @ [[1, 2.5, 4], [1, 2.2, 3], [1, 1.5, 2], [1, 1, 1]])[:3].T


def itk_field():
    image, matrix = sitk.GetImageFromArray(RAS * FLIP, isVector=True), swap_order(PLACE)[:3]
    matrix = matrix * FLIP[:, np.newaxis]
    spacing = np.linalg.norm(matrix[:, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((matrix[:, :3] / spacing).ravel().tolist())
    image.SetOrigin(matrix[:, 3].tolist())
    return image


def moved(image, points=INSIDE):
    transform = sitk.DisplacementFieldTransform(sitk.Cast(image, sitk.sitkVectorFloat64))
    return np.array([transform.TransformPoint(point * FLIP) for point in points]) * FLIP


def write_framed_nrrd(path, values, kind, frame):
    matrix = swap_order(PLACE)
    header = {
        "space": "RAS",
        "space directions": np.vstack([[np.nan] * 3, matrix[:3, :3].T]),
        "space origin": matrix[:3, 3],
        "space units": ["mm"] * 3,
        "kinds": [kind, "space", "space", "space"],
        "measurement frame": frame.T,
    }
    nrrd.write(str(path), values.T, header)
    return path


FRAME = swap_order(affine((1, 1, 1), degrees=(50, 20, -30)))[:3, :3]


@pytest.fixture(params=["1006", "1007", "itk.nrrd", "framed.nrrd", "sitk", "nibabel"])
def field(request, tmp_path):
    path = tmp_path / f"source{request.param}{'' if '.' in request.param else '.nii'}"
    if request.param == "sitk":
        return xvox.from_sitk(itk_field())
    if request.param == "framed.nrrd":
        return xvox.open(write_framed_nrrd(path, RAS @ FRAME, "vector", FRAME))
    if request.param == "1006":
        values = np.moveaxis(RAS, -1, 0)[:, np.newaxis]
        return xvox.open(write_nifti(path, values, PLACE, intent_code=1006))
    sitk.WriteImage(itk_field(), path)
    if request.param == "nibabel":
        return xvox.from_nibabel(nibabel.load(path))
    return xvox.open(path).vox.affine.set_units("mm")


def exports(da, folder):
    yield da.vox.to_sitk()
    yield xvox.from_sitk(da.vox.to_sitk()).vox.to_sitk()
    yield xvox.from_nibabel(da.vox.to_nibabel()).vox.to_sitk()
    for name in ("a.nii", "a.nrrd"):
        da.vox.save(folder / name, overwrite=True)
        yield sitk.ReadImage(folder / name)
        yield xvox.open(folder / name).vox.to_sitk()
    da.vox.save(folder / "a.zarr", format="voxeldata", overwrite=True)
    yield xvox.open(folder / "a.zarr").vox.to_sitk()


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda da: da,
        lambda da: da.vox.reorient("PIL")[[2, 0, 1]],
        lambda da: da.vox.affine.convert_units("m"),
        lambda da: da.vox.affine.apply(np.diag([1, -1, -1, 1]), orientation="LPS"),
    ],
)
def test_points_move_alike_through_every_way_out(field, change, tmp_path):
    da = change(field)
    for image in exports(da, tmp_path):
        assert_allclose(moved(image), moved(itk_field()), atol=1e-3)


@pytest.mark.parametrize("inplace", [False, True])
def test_a_field_moves_with_the_subject(field, inplace):
    def carry(points):
        return points @ swap_order(MOTION)[:3, :3].T + swap_order(MOTION)[:3, 3]

    da = field.vox.affine.apply(MOTION, inplace)
    with pytest.warns(xvox.XvoxWarning, match="shear"):
        image = da.vox.to_sitk()
    assert_allclose(moved(image, carry(INSIDE)), carry(moved(itk_field())), atol=1e-3)
    assert_allclose(np.moveaxis(da.values, 0, -1), RAS @ swap_order(MOTION)[:3, :3].T, atol=1e-5)
    assert (da.chunks is None) == (field.chunks is None)
    assert "world_to_measurement" not in da.vox.affine.spaces


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nrrd", "a.ome.zarr"])
def test_a_copy_opens_with_the_same_numbers_and_frame(field, name, tmp_path):
    field.vox.save(tmp_path / name, **({"version": "0.6"} if "zarr" in name else {}))
    copy, dim = xvox.open(tmp_path / name), field.dims[0]
    assert_allclose(copy, field, atol=1e-5)
    assert copy[dim].attrs == field[dim].attrs


def test_displacements_take_the_unit_and_the_frame_of_the_world():
    da = xvox.from_sitk(itk_field())
    assert_allclose(np.moveaxis(da.vox.affine.convert_units("um").values, 0, -1), 1000 * RAS)
    reference = da[0].vox.affine.apply(np.diag([1, -1, -1, 1]), orientation="LPS")
    assert_allclose(
        np.moveaxis(da.vox.affine.reindex_voxels_like(reference).values, 0, -1), RAS * FLIP
    )


def test_a_field_is_turned_into_the_world_of_the_sform(tmp_path):
    turn = affine((1, 1, 1), degrees=(0, 90, 0))
    da = xvox.from_sitk(itk_field()).assign_attrs(affines={"world_to_sform": turn})
    with pytest.warns(xvox.XvoxWarning, match="no known anatomy"):
        da.vox.save(tmp_path / "a.nii")
    stored = nibabel.load(tmp_path / "a.nii").get_fdata()[:, :, :, 0].transpose(2, 1, 0, 3)
    assert_allclose(stored, RAS @ swap_order(turn)[:3, :3].T, atol=1e-6)


def test_parts_of_a_field_are_never_a_vector(field, tmp_path):
    dim, plane = field.dims[0], field[:2]
    plane.vox.save(tmp_path / "a.nii")
    plane.vox.save(tmp_path / "a.nrrd")
    assert nibabel.load(tmp_path / "a.nii").header["intent_code"] == 0
    assert nrrd.read_header(str(tmp_path / "a.nrrd"))["kinds"][-1] == "list"
    turn = affine((1, 1, 1), degrees=(0, 90, 0))
    joined = xr.concat([part.vox.affine.apply(turn) for part in (plane, field[2:])], dim)
    assert_array_equal(joined, field)
    assert joined[dim].attrs["frame"] == "unknown"


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_three_channels_stay_channels(dtype, tmp_path):
    image = sitk.GetImageFromArray((50 * np.abs(RAS)).astype(dtype), isVector=True)
    image.CopyInformation(itk_field())
    da = xvox.from_sitk(image)
    assert_array_equal(np.moveaxis(da.values, 0, -1), sitk.GetArrayFromImage(image))
    signed = da - np.float32(20)
    signed.vox.save(tmp_path / "a.nii")
    copies = xvox.from_nibabel(signed.vox.to_nibabel()), xvox.from_sitk(signed.vox.to_sitk())
    for copy in (xvox.open(tmp_path / "a.nii"), *copies):
        assert_array_equal(copy.vox.affine.apply(MOTION), signed)


def test_the_caller_can_say_what_three_numbers_are():
    assert_allclose(xvox.from_sitk(itk_field(), vectors=False)[0], -RAS[..., 0])
    with pytest.raises(ValueError, match="3 signed numbers"):
        xvox.from_sitk(sitk.Image([2, 2, 2], sitk.sitkVectorUInt8), vectors=True)


def test_a_deformation_of_spm_is_not_taken_for_itks(tmp_path):
    values = np.moveaxis(RAS, -1, 0)[:, np.newaxis]
    da = xvox.open(write_nifti(tmp_path / "y.nii", values, intent_code=1007, intent_name="Mapping"))
    assert_array_equal(da.vox.affine.apply(MOTION), values[:, 0])
    assert da.vox.to_nibabel().header.get_intent() == ("vector", (), "Mapping")


def test_tensors_turn_and_are_not_stretched(tmp_path):
    tensors = np.einsum("...a,...b->...ab", RAS, RAS)
    upper, lower = np.triu_indices(3), np.tril_indices(3)
    stored = (FRAME.T @ tensors @ FRAME)[(..., *upper)]
    da = xvox.open(write_framed_nrrd(tmp_path / "a.nrrd", stored, "3D-symmetric-matrix", FRAME))
    doubled = affine((2, 2, 2), degrees=(30, 15, -40))
    turn = swap_order(doubled)[:3, :3] / 2
    turned = np.moveaxis(da.vox.affine.apply(doubled).values, 0, -1)
    assert_allclose(turned, (turn @ tensors @ turn.T)[(..., *upper)], atol=1e-5)
    da.vox.save(tmp_path / "b.nii")
    image = nibabel.load(tmp_path / "b.nii")
    in_lps = (tensors * np.outer(FLIP, FLIP))[(..., *lower)]
    assert_allclose(image.get_fdata()[:, :, :, 0].transpose(2, 1, 0, 3), in_lps, atol=1e-5)
    assert image.header.get_intent()[:2] == ("symmetric matrix", (3,))
    assert_allclose(xvox.open(tmp_path / "b.nii"), da, atol=1e-5)
    da.vox.save(tmp_path / "b.nrrd")
    values, header = nrrd.read(str(tmp_path / "b.nrrd"))
    assert_array_equal(values.T, np.moveaxis(stored, -1, 0))
    assert_allclose(header["measurement frame"].T, FRAME * FLIP[:, np.newaxis], atol=1e-9)


def test_a_covariant_vector_keeps_its_product_with_a_displacement(tmp_path):
    slope = xvox.open(write_framed_nrrd(tmp_path / "a.nrrd", RAS, "covariant-vector", np.eye(3)))
    shift = xvox.from_sitk(itk_field())
    product = slope.vox.affine.apply(MOTION).values * shift.vox.affine.apply(MOTION).values
    assert_allclose(product.sum(axis=0), np.square(RAS).sum(axis=-1), atol=1e-4)


def test_an_early_copy_whose_components_name_no_frame_keeps_its_meaning(tmp_path):
    source = xvox.open(write_framed_nrrd(tmp_path / "a.nrrd", RAS @ FRAME, "vector", FRAME))
    source.assign_coords(vector=("vector", [0, 1, 2], {"kind": "vector"})).vox.save(
        tmp_path / "a.nii"
    )
    assert "world_to_measurement" in json.loads((tmp_path / "a.json").read_text())["xvox"]["spaces"]
    assert_allclose(
        moved(xvox.open(tmp_path / "a.nii").vox.to_sitk()), moved(itk_field()), atol=1e-3
    )
