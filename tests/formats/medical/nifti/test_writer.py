import gzip
import json

import dask.array
import nibabel
import numpy as np
import pytest
import SimpleITK
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.analyze import write_analyze
from support.processes import files_of
from support.volumes import (
    OBLIQUE,
    affine,
    dense_world,
    numbered,
    posed,
    shifted,
    swap_order,
    volume,
    world_of,
    write_nifti,
)

VALUES = numbered((3, 4, 5), "int16")
TURNED = affine(degrees=(20, -10, 8))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.nii"


def save_and_load(array, path, **options):
    array.vox.save(path, **options)
    return nibabel.load(path, mmap=False)


def read_sidecar(path):
    return json.loads(path.with_suffix(".json").read_text())


def series(times, duration=1.0, units="s"):
    attrs = {"units": units, "volume_acquisition_duration": duration}
    return xvox.create_voxeldata(
        numbered((len(times), 3, 4, 5)),
        dims=("time", "k", "j", "i"),
        time=xr.DataArray(times, dims="time", attrs=attrs),
        voxel_to_world=affine(),
        orientation="RAS",
    )


def with_slice_times(da):
    attrs = da.time.attrs | {"volume_acquisition_duration": 0.25}
    return da.assign_coords(
        slice_time=(("time", "k"), np.add.outer(da.time.values, [0, 0.5, 0.25]), attrs)
    )


@pytest.mark.parametrize("seed", range(24))
def test_nibabel_and_simpleitk_find_each_voxel_where_it_was(tmp_path, seed):
    rng, values = np.random.default_rng(seed), numbered((7, 8, 9))
    spacing = rng.uniform(0.2, 3, 3) * rng.choice([-1, 1], 3)
    matrix = affine(spacing, rng.uniform(-90, 90, 3), rng.uniform(-180, 180, 3))
    world, (units, millimetres) = ("RAS", "LPS", "ASL")[seed % 3], [("mm", 1), ("cm", 10)][seed % 2]
    cuts = tuple(slice(rng.integers(2, 5), None, rng.choice([-2, -1, 1, 2, 3])) for _ in "kji")
    da = volume(values, matrix, world, units=units).chunk(3)[cuts]
    z, y, x = np.moveaxis(dense_world(values.shape, matrix)[cuts], -1, 0) * millimetres
    truth = np.stack({"RAS": (z, y, x), "LPS": (z, -y, -x), "ASL": (y, x, -z)}[world], -1)

    path = tmp_path / ("a.nii", "a.nii.gz")[seed // 12]
    image, itk = save_and_load(da, path), SimpleITK.ReadImage(path)
    assert_array_equal(image.get_fdata().T, values[cuts])
    assert_array_equal(SimpleITK.GetArrayFromImage(itk), values[cuts])
    for form in (image.get_sform(), image.get_qform()):
        assert_allclose(dense_world(da.shape, swap_order(form)), truth, atol=1e-3)
    by_itk = [itk.TransformIndexToPhysicalPoint(n[::-1])[::-1] for n in np.ndindex(da.shape)]
    assert_allclose(np.reshape(by_itk, truth.shape) * [1, -1, -1], truth, atol=1e-3)
    assert_allclose(world_of(xvox.open(path)), truth, atol=1e-3)
    assert list(files_of(tmp_path)) == [path.name]


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", ">i4", "i8", "u8", "f2", "f4", "f8", "c8"])
def test_values_are_exact(path, dtype):
    largest = np.iinfo(dtype).max if np.dtype(dtype).kind in "iu" else 1001
    values = np.resize(np.array([0, 1, 2, largest], dtype), (3, 4, 5))
    assert_array_equal(np.asarray(save_and_load(volume(values), path).dataobj).T, values)
    assert_array_equal(xvox.open(path), values)
    assert xvox.open(path).dtype == ("f4" if dtype == "f2" else values.dtype.newbyteorder("="))


def test_labels_held_as_floats_stay_whole(path):
    image = save_and_load(volume(VALUES * 100.0).astype("int16"), path, downsample="mode")
    assert (image.dataobj.slope, image.header.get_intent()[0]) == (1, "label")
    assert_array_equal(image.get_fdata().T, VALUES * 100)


def test_a_large_file_is_one_gzip_member(tmp_path):
    values = numbered((20, 250, 260)) % 1000
    volume(values).chunk({"k": 7, "j": 100}).vox.save(tmp_path / "a.nii.gz")
    packed = (tmp_path / "a.nii.gz").read_bytes()
    assert gzip.decompress(packed)[352:] == values.tobytes()
    assert int.from_bytes(packed[-4:], "little") == 352 + values.nbytes


def test_shear_goes_to_the_sform_alone(path):
    with pytest.warns(xvox.XvoxWarning, match="qform cannot hold shear"):
        image = save_and_load(volume(VALUES, OBLIQUE), path)
    assert image.header["qform_code"] == 0
    assert_allclose(swap_order(image.affine), OBLIQUE, atol=1e-6)


@pytest.mark.parametrize(
    ("units", "stated", "step"), [("nm", "micron", 0.002), ("m", "meter", 2), (None, "unknown", 2)]
)
def test_units(path, units, stated, step):
    header = save_and_load(volume(VALUES, affine(), units=units), path).header
    assert (header.get_xyzt_units()[0], header.get_zooms()[2]) == (stated, pytest.approx(step))


@pytest.mark.parametrize(
    "array", [volume(numbered((1, 2, 40000))), volume(VALUES, affine((1e-3,) * 3, (9999.1,) * 3))]
)
def test_version_2_serves_where_version_1_cannot(path, array):
    with pytest.raises(ValueError, match="NIfTI-1 cannot hold"):
        array.vox.save(path, version="1")
    assert isinstance(save_and_load(array, path), nibabel.Nifti2Image)
    assert_array_equal(xvox.open(path).vox.affine.voxel_to_world, array.vox.affine.voxel_to_world)


def test_each_form_leads_to_the_space_asked_for(path):
    spaces = {"lab": shifted(z=5), "atlas": shifted(x=-3), "other": shifted(y=1)}
    da = volume(VALUES, TURNED).assign_attrs(affines=spaces)
    with pytest.raises(ValueError, match="sform='moon' is no space"):
        da.vox.save(path, sform="moon")
    with pytest.warns(xvox.XvoxWarning, match="no known anatomy"):
        image = save_and_load(da, path, qform="lab", sform="atlas")
    assert_allclose(swap_order(image.get_qform()), spaces["lab"] @ TURNED, atol=1e-5)
    assert_allclose(swap_order(image.get_sform()), spaces["atlas"] @ TURNED, atol=1e-5)
    for form in ("qform", "sform"):
        back = xvox.open(path, coordinate_affine=form).vox.affine
        assert_allclose(back.apply("other").z, da.z, atol=1e-5)
        assert_allclose(world_of(back.apply("world_to_former_world")), world_of(da), atol=1e-5)


@pytest.fixture
def two_forms(tmp_path):
    image = nibabel.Nifti1Image(VALUES.T, None)
    image.set_sform(swap_order(TURNED), 4)
    image.set_qform(swap_order(affine()), 1)
    image.to_filename(tmp_path / "source.nii")
    return tmp_path / "source.nii"


def test_both_forms_and_their_codes_outlive_a_crop(two_forms, path):
    header = save_and_load(xvox.open(two_forms)[1:], path).header
    assert (header["sform_code"], header["qform_code"]) == (4, 1)
    assert_allclose(swap_order(header.get_sform()), TURNED @ shifted(z=1), atol=1e-5)
    assert_allclose(swap_order(header.get_qform()), affine() @ shifted(z=1), atol=1e-5)


def test_saving_does_not_undo_a_registration(two_forms, path):
    header = save_and_load(xvox.open(two_forms).vox.affine.apply(shifted(x=9)), path).header
    assert (header["sform_code"], header["qform_code"]) == (2, 2)
    for form in (header.get_sform(), header.get_qform()):
        assert_allclose(swap_order(form), shifted(x=9) @ TURNED, atol=1e-5)


def test_an_sform_that_is_not_the_arrays_world_gives_a_warning(two_forms, path):
    da = xvox.open(two_forms, coordinate_affine="qform")
    with pytest.warns(xvox.XvoxWarning, match="sform='world'"):
        assert_allclose(swap_order(save_and_load(da, path).affine), TURNED, atol=1e-5)
    image = save_and_load(da, path, sform="world", overwrite=True)
    assert_allclose(swap_order(image.affine), affine(), atol=1e-5)


def test_no_anatomy_is_invented(path):
    header = save_and_load(volume(VALUES, affine(origin=(0, 0, 0)), None), path).header
    assert (header["sform_code"], header["qform_code"]) == (0, 0)
    with pytest.warns(xvox.XvoxWarning, match="no known anatomy"):
        volume(VALUES, TURNED, None).vox.save(path, overwrite=True)
    assert xvox.open(path).vox.orientation == xvox.validate_orientation(path).axes == {}
    assert_allclose(xvox.open(path).vox.affine.voxel_to_world, TURNED, atol=1e-6)


def test_a_quadrupeds_terms_come_back(path):
    terms = {"z": "caudal-to-cranial", "y": "ventral-to-dorsal", "x": "right-to-left"}
    da = volume(VALUES, affine(), terms)
    with pytest.warns(xvox.XvoxWarning, match="NIfTI's world is RAS"):
        assert nibabel.aff2axcodes(save_and_load(da, path).affine)[0] == "L"
    assert xvox.open(path).vox.orientation == da.vox.orientation


def test_an_assumed_orientation_is_not_passed_off_as_known(path):
    with pytest.warns(xvox.XvoxWarning, match="was assumed"):
        xvox.open(write_analyze(path.with_name("old.hdr"), VALUES)).vox.save(path)


def test_even_times_are_written_in_seconds(path):
    header = save_and_load(series([500, 2500, 4500], 1500, "ms"), path).header
    assert (header["toffset"], header["pixdim"][4], header.get_xyzt_units()[1]) == (0.5, 2, "sec")
    assert read_sidecar(path) == {"RepetitionTime": 2, "DelayAfterTrigger": 0.5, "DelayTime": 0.5}


def test_uneven_times_are_in_the_sidecar_alone(path):
    with pytest.warns(xvox.XvoxWarning, match="uneven times"):
        assert save_and_load(series([0, 1, 5]), path).header["pixdim"][4] == 0
    assert read_sidecar(path) == {"VolumeTiming": [0, 1, 5], "FrameAcquisitionDuration": 1}


@pytest.mark.parametrize(
    "change",
    [
        lambda da: da[:1],
        lambda da: da[1],
        lambda da: da.expand_dims(echo=[1.5, 3], coil=["a"]),
        lambda da: da[1].expand_dims(channel=["dapi", "gfp"]),
        lambda da: da.astype("uint8").expand_dims(channel=list("RGB")),
        lambda da: da.assign_coords(motion=("time", [0.1, np.nan, 0.3])),
        lambda da: with_slice_times(da)[:, ::-1],
        lambda da: with_slice_times(da)[1],
        lambda da: with_slice_times(da)[:, :1],
        lambda da: da.assign_attrs(task_name="répit", note={"a": [1]}, units="HU"),
    ],
)
def test_dimensions_coordinates_and_attributes_come_back(path, change):
    da = change(series([1, 3, 5]))
    da.vox.save(path)
    back = xvox.open(path)
    xr.testing.assert_equal(back.transpose(*da.dims), da.vox.reindex_voxels())
    xvox.validate_voxeldata(back)
    assert all(back.attrs[key] == da.attrs[key] for key in da.attrs if key != "affines")


def test_colour_is_niftis_own_type(path):
    da = xr.concat([volume(VALUES.astype("uint8") + n) for n in range(4)], "channel")
    stored = save_and_load(da.assign_coords(channel=list("RGBA")).chunk(channel=1), path).dataobj
    assert_array_equal(np.asarray(stored)["B"].T, VALUES + 2)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (posed([0, 5]), "cannot hold poses"),
        (volume(VALUES)[:, [0, 1, 3]], "resample"),
        (volume(VALUES).expand_dims(a=2, b=2, c=2, d=2, e=2), "room for 3 dimensions"),
    ],
)
def test_what_it_cannot_hold_is_refused(path, array, cause):
    with pytest.raises(ValueError, match=cause):
        array.vox.save(path)
    assert not list(path.parent.iterdir())


def test_a_failed_write_leaves_the_old_file_and_its_sidecar(path):
    series([0, 2]).vox.save(path)
    before, failing = files_of(path.parent), dask.array.ones((3, 4, 5), chunks=2)
    failing = failing.map_blocks(lambda block: 1 // 0, meta=failing)
    with pytest.raises(ZeroDivisionError):
        volume(failing).vox.save(path, overwrite=True)
    assert files_of(path.parent) == before


def test_a_stale_sidecar_goes_only_with_overwrite(path):
    path.with_suffix(".json").write_text('{"SliceTiming": [0, 1, 0]}')
    with pytest.raises(FileExistsError, match=r"a\.json exists"):
        volume(VALUES).vox.save(path)
    volume(VALUES).vox.save(path, overwrite=True)
    assert list(files_of(path.parent)) == ["a.nii"]


def test_another_images_sidecar_and_the_source_are_never_replaced(path):
    series([0, 2]).vox.save(path)
    before = files_of(path.parent)
    with pytest.raises(FileExistsError, match=r"would share a\.json with a\.nii"):
        series([0, 3]).vox.save(path.with_name("a.nii.gz"), overwrite=True)
    with pytest.raises(ValueError, match="is read from"):
        (xvox.open(path) + 1).vox.save(path, overwrite=True)
    assert files_of(path.parent) == before
    xvox.open(path).vox.save(path.with_name("a.nii.gz"))
    assert xvox.open(path.with_name("a.nii.gz")).equals(xvox.open(path))


def test_our_key_is_ignored_once_another_tool_has_moved_the_image(path):
    volume(VALUES, affine()).assign_attrs(affines={"lab": shifted(z=5)}).vox.save(path)
    write_nifti(path, VALUES, TURNED)
    with pytest.warns(xvox.XvoxWarning, match="another shape or sform"):
        assert list(xvox.open(path).vox.affine.spaces) == ["world_to_sform"]


@pytest.mark.parametrize("ending", ["nii.gz", "nrrd"])
def test_vectors_stay_vectors(path, ending):
    values, source = numbered((3, 4, 5, 3), "float32"), path.with_name(f"v.{ending}")
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(values, isVector=True), source)
    da = xvox.open(source)
    header, itk = save_and_load(da, path).header, SimpleITK.ReadImage(path)
    assert (header["intent_code"], header.get_data_shape()) == (1007, (5, 4, 3, 1, 3))
    assert (itk.GetSize(), itk.GetNumberOfComponentsPerPixel()) == ((5, 4, 3), 3)
    assert_array_equal(SimpleITK.GetArrayFromImage(itk), values)
    assert path.with_suffix(".json").exists() == (ending == "nrrd")
    xr.testing.assert_equal(xvox.open(path), da)
    assert save_and_load(da[0], path, overwrite=True).header["intent_code"] == 0


@pytest.mark.parametrize("intent", [0, 1006, 1007])
def test_the_intent_of_a_fifth_axis_is_kept(path, intent):
    source = write_nifti(path.with_name("v.nii"), numbered((3, 1, 3, 4, 5)), intent_code=intent)
    da = xvox.open(source).assign_attrs(affines={"lab": shifted(z=5)})
    assert save_and_load(da[:, 1:], path).header["intent_code"] == intent
    image = xvox.from_nibabel(xvox.open(path).vox.to_nibabel()).vox.to_nibabel()
    assert (image.header["intent_code"], image.shape) == (intent, (5, 4, 2, 1, 3))


@pytest.mark.parametrize(
    ("sizes", "stored"),
    [
        ({"volume": 2}, (2,)),
        ({"echo": 1}, (1,)),
        ({"echo": 3, "volume": 2}, (2, 3)),
        ({"volume": 2, "channel": 3}, (2, 3)),
        ({"channel": 3}, (1, 3)),
    ],
)
def test_volumes_that_are_no_times_are_the_fourth_axis(path, sizes, stored):
    values = numbered((*sizes.values(), 3, 4, 5))
    da = volume(VALUES).expand_dims(sizes).copy(data=values)
    header = save_and_load(da, path).header
    assert (header.get_data_shape()[3:], header.get_xyzt_units()[1]) == (stored, "unknown")
    xr.testing.assert_equal(xvox.open(path).transpose(*da.dims), da)


def test_diffusion_dicom_becomes_four_dimensions(shared, path):
    da = xvox.open(shared / "corpus/dicom/mr_4d_oblique")
    assert_array_equal(save_and_load(da, path).get_fdata().T, da)
    assert xvox.open(path).b_value.values.tolist() == [0, 1500]


def test_the_codes_are_those_of_the_image_resampled_onto(two_forms, path):
    atlas, scan = xvox.open(two_forms), volume(VALUES, affine())
    header = save_and_load(scan.assign_attrs(sform_code=1).vox.resample_like(atlas), path).header
    assert (header["sform_code"], header["qform_code"]) == (4, 1)
    header = save_and_load(atlas.vox.resample_like(scan), path, overwrite=True).header
    assert (header["sform_code"], header["qform_code"]) == (2, 2)
