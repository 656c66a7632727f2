"""To and from nibabel and SimpleITK. The truth is each library's own map from index to point."""

import sys
import warnings

import nibabel
import nibabel.testing
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.volumes import (
    OBLIQUE,
    affine,
    numbered,
    posed,
    swap_order,
    volume,
    world_of,
    write_nifti,
)
from xvox.testing import assert_same_grid, assert_same_place
from xvox.testing.strategies import affines, voxel_arrays

TILTED = affine(degrees=(20, -10, 8))
VALUES = numbered((2, 3, 4), "int16")
MILLIMETRES = {"mm": 1, "um": 1e-3, "m": 1e3, "cm": 10}
ANATOMICAL = voxel_arrays(
    orientation=st.sampled_from(["RAS", "LPS", "LAI"]),
    units=st.sampled_from(list(MILLIMETRES)),
    extra_dims=st.sampled_from([{}, {"channel": 2}]),
    dtype=st.sampled_from(["float32", "int64", "uint8", "bool", "float16", ">i2"]),
)
UPRIGHT = affines(kind=st.sampled_from(["permuted", "mirrored", "oblique"]))
allow_shear = pytest.mark.filterwarnings("ignore:.*shear:xvox.XvoxWarning")


def ras_in_mm(array):
    terms = array.xindexes["z"].frame.terms
    signs = [1 if term.endswith(("superior", "anterior", "right")) else -1 for term in terms]
    return world_of(array) * signs * MILLIMETRES[array.vox.affine.units]


def codes(array):
    return [finding.code for finding in array.vox.validate_orientation().warnings]


def series(**timing):
    data = numbered((3, 2, 3, 4), "float32")
    return xvox.create_voxeldata(
        data, dims=("time", *"kji"), voxel_to_world=TILTED, orientation="RAS", **timing
    )


@allow_shear
@given(ANATOMICAL)
def test_nibabel_finds_each_value_in_its_place(array):
    image = array.vox.to_nibabel()
    unit = {"mm": 1, "micron": 1e-3, "meter": 1e3}[image.header.get_xyzt_units()[0]]
    ijk = np.moveaxis(np.indices(image.shape[:3]), 0, -1)
    found = nibabel.affines.apply_affine(image.affine, ijk).transpose(2, 1, 0, 3)[..., ::-1]
    assert_allclose(found * unit, ras_in_mm(array), atol=1e-9 * unit)
    assert_array_equal(np.asarray(image.dataobj).T.reshape(array.shape), array.values)
    assert_allclose(image.header.get_sform(), image.affine, rtol=1e-6, atol=1e-12)
    assert_same_grid(xvox.from_nibabel(image), array)


@allow_shear
@given(ANATOMICAL)
def test_simpleitk_finds_each_value_in_its_place(array):
    image, truth = array.vox.to_sitk(), ras_in_mm(array)
    last, values = [array.sizes["time"] - 1] if "time" in array.dims else [], array.values
    for kji in np.ndindex(array.shape[-3:]):
        index = [*kji[::-1], *last]
        x, y, z = image.TransformIndexToPhysicalPoint(index)[:3]
        assert_allclose((z, -y, -x), truth[kji], atol=1e-9 * np.abs(truth).max() + 1e-12)
        assert_array_equal(image[index], values[(..., *last, *kji)])
    assert_same_place(xvox.from_sitk(image), array)


@settings(max_examples=10)
@given(matrix=UPRIGHT)
def test_a_file_comes_out_the_same_by_every_way(tmp_path_factory, matrix):
    path = write_nifti(tmp_path_factory.mktemp("ways") / "scan.nii", VALUES, matrix)
    opened = xvox.open(path)
    by_nibabel, by_itk = xvox.from_nibabel(nibabel.load(path)), xvox.from_sitk(sitk.ReadImage(path))
    assert by_nibabel.identical(opened)
    assert_array_equal(by_itk - opened, 0)
    nibabel.save(opened.vox.to_nibabel(), path.with_name("nibabel.nii"))
    sitk.WriteImage(opened.vox.to_sitk(), path.with_name("itk.nii"))
    for name in ("nibabel.nii", "itk.nii"):
        assert_same_place(xvox.open(path.with_name(name)), opened)


def test_a_real_scan_agrees_with_nibabels_own_reorientation():
    image = nibabel.load(nibabel.testing.data_path / "anatomical.nii")
    theirs = xvox.from_nibabel(nibabel.as_closest_canonical(image))
    assert theirs.dtype.isnative
    assert_same_grid(theirs, xvox.from_nibabel(image).vox.reorient("RAS"))
    assert_same_place(theirs, xvox.from_nibabel(image))


def test_simpleitks_own_reorientation_moves_nothing():
    array = volume(VALUES, TILTED)
    turned = xvox.from_sitk(sitk.DICOMOrient(array.vox.to_sitk(), "SLA"))
    assert_same_grid(turned, array.vox.reorient("SLA"))
    assert_same_place(turned, array)


def test_scaling_applies_and_memory_is_shared(tmp_path):
    path = write_nifti(tmp_path / "a.nii", VALUES, scl_slope=2, scl_inter=5)
    assert_array_equal(xvox.from_nibabel(nibabel.load(path)), 2 * VALUES + 5)
    assert np.shares_memory(xvox.from_nibabel(volume(VALUES).vox.to_nibabel()).values, VALUES)


def test_an_affine_that_was_edited_in_place_wins_over_the_header():
    image = nibabel.Nifti1Image(VALUES.T, np.eye(4))
    image.set_qform(np.eye(4), 1)
    image.affine[0] = (-1, 0, 0, 7)
    array = xvox.from_nibabel(image)
    assert array.x.values[0, 0].tolist() == [7, 6, 5, 4]
    assert list(array.vox.affine.spaces) == ["world_to_sform"]
    assert array.vox.affine.units is None
    assert image.header["qform_code"] == 1


def test_both_forms_survive_a_crop():
    image = nibabel.Nifti1Image(VALUES.T, None)
    image.set_qform(swap_order(TILTED), 1)
    image.set_sform(swap_order(OBLIQUE), 4)
    ours, theirs = xvox.from_nibabel(image)[1:, :, 2:].vox.to_nibabel(), image.slicer[2:, :, 1:]
    assert_allclose(ours.affine, theirs.affine, atol=1e-6)
    assert_allclose(ours.get_qform()[:, 3], image.get_qform() @ (2, 0, 1, 1), atol=1e-5)
    assert (ours.header["qform_code"], ours.header["sform_code"]) == (1, 4)


def test_the_affine_is_the_arrays_world_whatever_its_spaces():
    array = volume(VALUES, TILTED, attrs={"affines": {"world_to_sform": OBLIQUE}, "f": print})
    assert_allclose(array.vox.to_nibabel().affine, swap_order(TILTED))


@pytest.mark.parametrize("matrix", [None, "read"])
def test_nifti_without_forms_keeps_nibabels_places_but_not_its_guess_of_anatomy(matrix):
    image = nibabel.Nifti1Image(VALUES.T, None)
    image = image if matrix is None else nibabel.Nifti1Image.from_bytes(image.to_bytes())
    array = xvox.from_nibabel(image)
    assert_allclose(swap_order(array.vox.affine.voxel_to_world), image.header.get_best_affine())
    assert (array.vox.orientation, codes(array)) == ({}, ["orientation-absent", "missing-units"])


@pytest.mark.parametrize(
    "kind", [nibabel.Nifti2Image, nibabel.Nifti1Pair, nibabel.MGHImage, nibabel.Spm2AnalyzeImage]
)
def test_other_classes_of_nibabel(kind):
    array = xvox.from_nibabel(kind(series(dt=1).values.T, swap_order(TILTED)))
    assert_same_place(array, series(dt=1))
    assert array.vox.orientation == series(dt=1).vox.orientation
    assert ("orientation-assumed" in codes(array)) == (kind is nibabel.Spm2AnalyzeImage)
    assert xvox.from_nibabel(kind(VALUES[0].T, np.eye(4))).shape == (1, 3, 4)


def test_minc_is_placed_as_xvox_opens_it_but_not_guessed_at_in_four_dimensions():
    folder = nibabel.testing.data_path
    array = xvox.from_nibabel(nibabel.load(folder / "tiny.mnc"))
    assert_same_place(array, xvox.open(folder / "tiny.mnc"), rtol=1e-5)
    with pytest.raises(ValueError, match=r"4 axes.*xvox\.open"):
        xvox.from_nibabel(nibabel.load(folder / "minc1_4d.mnc"))


def test_times_become_onsets_in_seconds():
    array = series(time=[1500, 3500, 5500], volume_acquisition_reference="center")
    array["time"].attrs["units"] = "ms"
    header, image = array.vox.to_nibabel().header, array.vox.to_sitk()
    assert (header["toffset"], header["pixdim"][4], header.get_xyzt_units()[1]) == (0.5, 2, "sec")
    assert (image.GetOrigin()[3], image.GetSpacing()[3]) == (0.5, 2)
    back = xvox.from_sitk(image).time
    assert (back.values.tolist(), back.attrs["units"]) == ([0.5, 2.5, 4.5], "unknown")


@pytest.mark.parametrize("library", ["nibabel", "sitk"])
class TestBoth:
    @pytest.fixture
    def there(self, library):
        return lambda array: getattr(array.vox, f"to_{library}")()

    @pytest.fixture
    def back(self, library):
        return getattr(xvox, f"from_{library}")

    def test_uneven_times_are_not_passed_off_as_even(self, there, back):
        with pytest.warns(xvox.XvoxWarning, match="uneven times"):
            time = back(there(series(time=[0, 1, 5]))).time
        assert (time.values.tolist(), time.attrs["units"]) == ([0, 1, 2], "unknown")

    def test_colours(self, there, back):
        array = xvox.create_voxeldata(
            numbered((3, 2, 3, 4), "uint8"),
            dims=("channel", *"kji"),
            voxel_to_world=TILTED,
            orientation="RAS",
            extra_coords={"channel": ["R", "G", "B"]},
        )
        assert_same_place(back(there(array)), array)

    def test_complex_values_a_plane_and_a_single_pose(self, there, back):
        for array in (volume(VALUES * 1j), volume(VALUES)[1], posed([3], matrix=TILTED)):
            assert_same_place(back(there(array)), array)

    def test_a_quadruped_keeps_its_left_and_its_handedness(self, there, back):
        terms = {"z": "ventral-to-dorsal", "y": "caudal-to-rostral", "x": "right-to-left"}
        with pytest.warns(xvox.XvoxWarning, match="will take this one for that"):
            array = back(there(volume(VALUES, TILTED, terms)))
        assert_allclose(world_of(array), world_of(volume(VALUES, TILTED)) * (1, 1, -1))

    def test_what_does_not_fit_is_refused_with_a_remedy(self, there, back):
        with pytest.raises(ValueError, match="consolidate_poses"):
            there(posed([0, 2]))
        with pytest.raises(ValueError, match="resample"):
            there(volume(VALUES).isel(i=[0, 1, 3]))
        with pytest.raises(TypeError, match="numbers"):
            there(volume(VALUES.astype(str)))
        with pytest.raises(TypeError, match=r"not str.*xvox\.open"):
            back("scan.nii")

    def test_shear_is_kept_with_a_warning(self, there, back):
        with pytest.warns(xvox.XvoxWarning, match="shear"):
            assert_same_grid(back(there(volume(VALUES, OBLIQUE))), volume(VALUES, OBLIQUE))


@pytest.mark.parametrize("matrix", [np.diag([2.0, 1, 3, 1]), TILTED])
def test_without_anatomy_the_numbers_stay_with_a_warning(matrix):
    array = volume(VALUES, matrix, None)
    with warnings.catch_warnings(record=True, action="always") as caught:
        nifti, image = array.vox.to_nibabel(), array.vox.to_sitk()
    assert ["no known anatomy" in str(one.message) for one in caught] == [True, True]
    assert_allclose(nibabel.Nifti1Image.from_bytes(nifti.to_bytes()).affine, swap_order(matrix))
    back = xvox.from_sitk(image, anatomical=False, units="micron")
    assert_allclose(back.vox.affine.voxel_to_world, matrix)
    assert (back.vox.orientation, back.vox.affine.units) == ({}, "um")


def test_itks_default_geometry_is_reported_as_assumed():
    assert codes(xvox.from_sitk(sitk.GetImageFromArray(VALUES))) == ["orientation-assumed"]
    assert codes(xvox.from_sitk(volume(VALUES).vox.to_sitk())) == []


def test_a_flat_itk_image_is_one_plane_without_anatomy():
    image = sitk.GetImageFromArray(numbered((3, 4, 2), "uint8"), isVector=True)
    image.SetOrigin((5, 7))
    image.SetDirection((0, -1, 1, 0))
    array = xvox.from_sitk(image)
    assert (array.shape, array.vox.orientation) == ((2, 1, 3, 4), {})
    assert tuple(world_of(array)[0, 2, 1, :0:-1]) == image.TransformIndexToPhysicalPoint((1, 2))
    assert tuple(array.values[:, 0, 2, 1]) == image[1, 2]


def test_simpleitks_limits():
    mixed = sitk.Image([2, 2, 2, 2], sitk.sitkUInt8)
    mixed.SetDirection(np.eye(4)[::-1].ravel().tolist())
    with pytest.raises(ValueError, match="mixes it with space"):
        xvox.from_sitk(mixed)
    with pytest.raises(ValueError, match="2 to 4 dimensions"):
        xvox.from_sitk(sitk.Image())
    with pytest.raises(ValueError, match=r"not for \['a', 'b'\]"):
        volume(VALUES).expand_dims(["a", "b"]).vox.to_sitk()


def test_a_missing_simpleitk_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "SimpleITK", None)
    with pytest.raises(ImportError, match=r"to_sitk needs.*pip install SimpleITK"):
        volume(VALUES).vox.to_sitk()
