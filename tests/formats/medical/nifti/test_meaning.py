"""NIfTI and NRRD files state what their values mean, and their copies keep that."""

import json
import warnings

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.analyze import write_analyze
from support.nrrd_files import write_by_hand
from support.volumes import affine, numbered, volume, write_nifti
from xvox.model.meaning import is_intensities

NOISE = np.random.default_rng(0).normal(size=(4, 5, 6)).astype("float32")
ATLAS = np.kron(np.float32([[[0, 2], [17, 53]], [[1035, 2035], [3, 0]]]), np.ones((4, 4, 4), "f4"))
NAMES, COLORS = {2: "white matter", 17: "hippocampus é"}, {17: "#FF8000"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.nii"


def save_and_load(array, path, name="b.nii"):
    array.vox.save(path.with_name(name), overwrite=True)
    return nibabel.load(path.with_name(name), mmap=False)


def save_and_open(array, path, name):
    array.vox.save(path.with_name(name), overwrite=True)
    return xvox.open(path.with_name(name))


def with_sidecar(path, values, **keys):
    path.with_suffix(".json").write_text(json.dumps(keys))
    return xvox.open(write_nifti(path, values))


def save_and_read_keys(array, path):
    array.vox.save(path.with_name("b.nii"), overwrite=True)
    return json.loads(path.with_name("b.json").read_text())


def through(way, array, path):
    if way == "nibabel":
        return xvox.from_nibabel(array.vox.to_nibabel())
    return xvox.from_sitk(array.vox.to_sitk()) if way == "sitk" else save_and_open(array, path, way)


def doubts(report):
    found = {finding.code for finding in (*report.warnings, *report.violations)}
    return found & {"orientation-assumed", "qform-sform-mirrored"}


def write_mirrored(path):
    image = nibabel.Nifti1Image(NOISE, None)
    image.set_sform(np.eye(4), 4)
    image.set_qform(np.diag([-1.0, 1, 1, 1]), 1)
    image.to_filename(path)
    return path


@pytest.mark.parametrize("way", ["b.nii", "b.nrrd", "nibabel", "sitk"])
@pytest.mark.parametrize("code", ["orientation-assumed", "qform-sform-mirrored"])
def test_doubt_survives_a_copy(path, way, code):
    if code == "orientation-assumed":
        write_analyze(source := path.with_suffix(".hdr"), NOISE)
        da = xvox.open(source)
    else:
        da = xvox.open(write_mirrored(path), coordinate_affine="qform")
    with warnings.catch_warnings(record=True, action="always") as caught:
        copy = through(way, da.vox.affine.apply(affine((1, 1, 1))), path)
    assert doubts(copy.vox.validate_orientation()) == {code}
    assert way == "sitk" or "other tools" in str(caught[0].message)
    assert "." not in way or doubts(xvox.validate_orientation(path.with_name(way))) == {code}


@pytest.mark.parametrize("form", ["sform", "qform"])
@pytest.mark.parametrize("term", ["left-to-right", "right-to-left"])
def test_a_settled_conflict_does_not_come_back(path, form, term):
    da = xvox.open(write_mirrored(path), coordinate_affine=form).vox.set_orientation(i=term)
    image = save_and_load(da, path)
    assert_allclose(image.get_qform(), image.get_sform())
    assert nibabel.aff2axcodes(image.affine)[0] == ("R" if term == "left-to-right" else "L")
    assert not doubts(xvox.validate_orientation(path.with_name("b.nii")))


def test_a_move_is_not_undone_by_forms_that_came_through_another_format(path):
    da = save_and_open(xvox.open(write_nifti(path, NOISE, np.eye(4))), path, "b.nrrd")
    assert_allclose(
        save_and_load(da.vox.affine.apply(affine((1, 1, 1))), path).affine[:3, 3], (3.5, 10, -7)
    )


@pytest.mark.parametrize("intent", ["label", "none"])
@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_scaled_labels_are_whole(path, intent, kind):
    image = kind(ATLAS.T, np.eye(4), dtype="int16")
    image.header.set_intent(intent)
    image.to_filename(path)
    assert (nibabel.load(path).get_fdata() % 1).any()
    assert_array_equal(xvox.open(path)[::-1, 3:], ATLAS[::-1, 3:])
    assert_array_equal(xvox.from_nibabel(nibabel.load(path)), ATLAS)


@pytest.mark.parametrize("intent", ["label", "none"])
@pytest.mark.parametrize("values", [np.clip(NOISE, -1, 1), numbered((4, 5, 6), "float32") / 7])
def test_scaled_fractions_are_left_alone(path, intent, values):
    image = nibabel.Nifti1Image(values.T, np.eye(4), dtype="int16")
    image.header.set_intent(intent)
    image.to_filename(path)
    assert_allclose(xvox.open(path), nibabel.load(path).get_fdata().T, rtol=0, atol=3e-6)


@pytest.mark.parametrize("way", ["b.nii", "b.nrrd", "nibabel", "sitk"])
def test_labels_keep_their_names_and_what_is_computed_is_not_labels(path, way):
    atlas = volume(ATLAS, affine()).vox.as_labels(NAMES, COLORS)
    copy = through(way, atlas, path)
    assert copy.vox.is_labels
    assert copy.attrs["image-label"] == atlas.attrs["image-label"]
    assert not through(way, copy.compute() * 2, path).vox.is_labels


def test_many_names_survive_a_file_that_itk_writes(path):
    names = {label: f"region number {label}" for label in range(1000)}
    atlas = volume(numbered((10, 10, 10)), affine()).vox.as_labels(names)
    sitk.WriteImage(atlas.vox.to_sitk(), path.with_suffix(".mha"))
    copy = xvox.from_sitk(sitk.ReadImage(path.with_suffix(".mha")))
    assert copy.attrs["image-label"] == atlas.attrs["image-label"]


def read_segments(path):
    header = nrrd.read_header(str(path))
    numbers = [key[7:-3] for key in header if key.endswith("_ID")]
    fields = ("Layer", "LabelValue", "Name")
    return [tuple(header[f"Segment{n}_{field}"] for field in fields) for n in numbers], header


def test_slicer_sees_every_label_with_its_name_and_colour(path):
    volume(ATLAS[:4]).vox.as_labels(NAMES, COLORS).chunk(3).vox.save(
        target := path.with_suffix(".nrrd")
    )
    listed, header = read_segments(target)
    assert [(value, name[:8]) for _, value, name in listed] == [
        ("2", "white ma"),
        ("17", "hippocam"),
        ("53", "Label_53"),
    ]
    assert (header["Segment1_Color"], header["Segment1_Extent"]) == ("1 0.501961 0", "0 7 0 7 0 3")
    names = xvox.from_sitk(sitk.ReadImage(target)).attrs["image-label"]["properties"]
    assert names[0] == {"label-value": 2, "name": "white matter"}


def test_new_labels_do_not_take_the_segments_of_their_source(path):
    volume(ATLAS).vox.as_labels(NAMES).vox.save(path.with_suffix(".nrrd"))
    keys = read_segments(path.with_suffix(".nrrd"))[1]
    stale = {key: keys[key] for key in keys if key.startswith("Segment")}
    save_and_open(volume(ATLAS).assign_attrs(stale).vox.as_labels({17: "lesion"}), path, "b.nrrd")
    listed = read_segments(path.with_name("b.nrrd"))[0]
    assert [name for _, _, name in listed[:3]] == ["Label_2", "Label_3", "lesion"]


def test_slicers_layers_follow_a_selection(path):
    pairs = [
        f"Segment{n}_{field}:={text}"
        for n, segment in enumerate([(0, 1, "rib"), (0, 2, "lung"), (1, 1, "sphere")])
        for field, text in zip(("Layer", "LabelValue", "Name"), segment, strict=True)
    ]
    pairs += [f"Segment{n}_ID:=s{n}" for n in range(3)] + ["Segment1_Color:=0 0.5 1"]
    place = {"space": "LPS", "space_directions": "none (1,0,0) (0,1,0) (0,0,1)"}
    data = np.tile(np.uint8([1, 0, 2, 1]), 6)
    source = write_by_hand(
        path.with_suffix(".nrrd"), data, pairs, type="uint8", sizes="2 2 2 3", **place
    )
    da, target = xvox.open(source), path.with_name("b.nrrd")
    assert da.attrs["image-label"] == {
        "properties": [{"label-value": 2, "name": "lung"}],
        "colors": [{"label-value": 2, "rgba": [0, 128, 255, 255]}],
    }
    assert_array_equal(save_and_open(da[::-1], path, "b.nrrd"), da[::-1])
    assert read_segments(target)[0] == [("0", "1", "sphere"), ("1", "1", "rib"), ("1", "2", "lung")]
    assert read_segments(target)[1]["sizes"].tolist() == [2, 2, 2, 3]
    save_and_open(save_and_open(da[1], path, "c.nii"), path, "b.nrrd")
    assert read_segments(target)[0] == [("0", "1", "sphere")]
    assert not save_and_open(da * 0.5, path, "b.nrrd").vox.is_labels
    assert b"Segment" not in target.read_bytes()


def test_a_modality_says_intensities_but_not_of_a_mask_made_from_them(path):
    ct = with_sidecar(path, (100 * NOISE).astype("int16"), Modality="CT")
    for name in ("b.nii", "b.nrrd"):
        assert is_intensities(save_and_open(ct[1:], path, name))
        mask = (ct > 0).astype("int16").assign_attrs(ct.attrs)
        assert not is_intensities(save_and_open(mask, path, name))
    assert not is_intensities(with_sidecar(path, (NOISE > 0).astype("uint8"), Modality="CT"))


def write_annotated(path, kind=nibabel.Nifti1Image, endianness="<"):
    image = kind(NOISE.T, np.eye(4), kind.header_class(endianness=endianness))
    image.header.set_intent("f test", (3, 17.5), "main effect")
    image.header["descrip"], image.header["aux_file"] = "SPM{F} é".encode(), b"colours.lut"
    image.header.set_dim_info(0, 1, 2)
    for entry in [(6, b"a comment\nof two lines"), (40, b"\xff\0\x01" * 9)]:
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension(*entry))
    image.to_filename(path)
    return path


def annotations(header):
    extensions = [(entry.get_code(), entry.content.rstrip(b"\0")) for entry in header.extensions]
    texts = header["descrip"].item(), header["aux_file"].item()
    return header.get_intent(), texts, header.get_dim_info(), extensions


@pytest.mark.parametrize("way", ["c.nii.gz", "c.nrrd", "c.ome.zarr", "nibabel"])
@pytest.mark.parametrize(
    ("name", "kind", "endianness"),
    [
        ("a.nii.gz", nibabel.Nifti1Image, "<"),
        ("a.nii", nibabel.Nifti2Image, ">"),
        ("a.hdr", nibabel.Nifti1Pair, "<"),
    ],
)
def test_a_copy_keeps_what_the_header_said(path, way, name, kind, endianness):
    source = write_annotated(path.with_name(name), kind, endianness)
    image = save_and_load(through(way, xvox.open(source)[1:].compute(), path), path)
    assert annotations(image.header) == annotations(nibabel.load(source).header)
    assert_array_equal(image.get_fdata().T, NOISE[1:])


def test_an_intent_goes_with_the_values_that_it_described(path):
    da = xvox.open(write_annotated(path))
    save_and_load(da, path)
    assert not path.with_name("b.json").exists()
    for result in (da**2, da > 1, save_and_open(da**2, path, "c.nrrd")):
        assert save_and_load(result.assign_attrs(da.attrs), path).header.get_intent() == (
            "none",
            (),
            "",
        )
    assert save_and_load(da.vox.reorient("ASR"), path).header.get_dim_info() == (2, 0, 1)


def test_a_matrix_of_unknown_frame_keeps_its_intent_while_it_is_whole(path):
    values = numbered((6, 1, 3, 4, 5), "float32")
    da = xvox.open(write_nifti(path, values, intent_code=1005, intent_p1=3))
    image = save_and_load(da[:, 1:], path)
    assert image.header.get_intent() == ("symmetric matrix", (3,), "")
    assert_array_equal(image.get_fdata().T, values[:, :, 1:])
    for part in (da[0], da[:3], da[::-1]):
        assert save_and_load(part, path).header["intent_code"] == 0
    with pytest.warns(xvox.XvoxWarning, match="were not turned"):
        save_and_load(da.vox.reorient("LAS"), path)


def test_a_damaged_extension_is_named(path):
    raw = bytearray(write_annotated(path).read_bytes())
    raw[352:356] = (2**30).to_bytes(4, "little")
    path.write_bytes(raw)
    with pytest.warns(xvox.XvoxWarning, match="header extension"):
        assert_array_equal(xvox.open(path), NOISE.astype("float32"))


def test_a_quaternion_that_rounding_made_too_long_is_a_half_turn(path):
    fields = {"sform_code": 0, "qform_code": 1, "quatern_b": 0.6001, "quatern_c": 0.8001}
    da = xvox.open(write_nifti(path, NOISE, np.eye(4), **fields))
    by_itk = np.reshape(sitk.ReadImage(path).GetDirection(), (3, 3)) * [[-1], [-1], [1]]
    assert_allclose(da.vox.affine.voxel_to_world[2::-1, 2::-1], by_itk, atol=1e-6)


def test_lists_by_volume_and_by_slice_follow_a_selection(path):
    by_volume = {key: [1, 2, 3.5, 4] for key in ("DecayCorrectionFactor", "EchoTime", "OwnFactor")}
    others = {"ShimSetting": [5, 6, 7, 8], "ImageType": list("abcd")}
    values = numbered((4, 3, 4, 5), "float32")
    da = with_sidecar(path, values, SliceGain=[7, 8, 9], **by_volume, **others)
    assert da.decay_correction_factor.values.tolist() == [1, 2, 3.5, 4]
    for source in (da, save_and_open(da, path, "c.nrrd")):
        keys = save_and_read_keys(source[2:, ::-2], path)
        assert [keys[key] for key in by_volume] == [[3.5, 4]] * 3
        assert (keys["SliceGain"], {key: keys[key] for key in others}) == ([9, 7], others)
    keys = save_and_read_keys(da[2], path)
    assert (keys["EchoTime"], keys["DecayCorrectionFactor"]) == (3.5, [3.5])
    assert "EchoTime" not in save_and_read_keys(da.mean("time", keep_attrs=True), path)
    assert save_and_open(da.assign_attrs(Weights=[1, 2, 3, 4]), path, "c.nii").attrs["Weights"] == [
        1,
        2,
        3,
        4,
    ]
    with pytest.warns(xvox.XvoxWarning, match="ScaleFactor"):
        assert "ScaleFactor" not in save_and_read_keys(da.assign_attrs(ScaleFactor=[1] * 9), path)


def test_the_asl_context_follows_a_selection(tmp_path):
    (tmp_path / "a_aslcontext.tsv").write_text("volume_type\r\nm0scan\r\ncontrol\r\nlabel\r\n")
    da = xvox.open(write_nifti(tmp_path / "a_asl.nii", numbered((3, 3, 4, 5))))
    da[1:].vox.save(tmp_path / "b_asl.nii")
    assert (tmp_path / "b_aslcontext.tsv").read_text() == "volume_type\ncontrol\nlabel\n"


def test_attributes_from_dicom_get_their_bids_keys(path):
    da = volume(NOISE).assign_attrs(modality="PT", units="Bq/mL")
    da = da.assign_coords(
        echo_time=((), 2.46, {"units": "ms"}), frame_duration=((), 60.0, {"units": "s"})
    )
    keys = save_and_read_keys(da, path)
    assert [keys[key] for key in ("Modality", "Units", "EchoTime")] == ["PT", "Bq/mL", 0.00246]
    assert (keys["FrameDuration"], "modality" in keys) == ([60], False)
    attrs = xvox.open(path.with_name("b.nii")).attrs
    assert attrs.keys() - {"affines", "sform_code", "qform_code"} == {"modality", "units"}


@pytest.mark.parametrize("code", range(1, 7))
def test_slice_order_in_the_header(path, code):
    fields = {"slice_code": code, "slice_duration": 0.2, "dim_info": 3 << 4}
    da = xvox.open(write_nifti(path, numbered((2, 5, 4, 3)), **fields))
    expected = nibabel.load(path).header.get_slice_times()
    assert_allclose(da.slice_time[1] - 1, expected, atol=1e-6)
    assert save_and_load(da, path, "a.nii.gz").header["slice_code"] == code
    header = save_and_load(da[:, ::-1], path).header
    assert_allclose(header.get_slice_times(), expected[::-1], atol=1e-6)


def test_nrrd_keys_stay_keys_and_those_by_volume_follow_a_selection(path):
    pairs = [
        "scanner:=Zoë\\nsecond line",
        "axis 0 index type:=numeric",
        "axis 0 index values:=0 5 9",
    ]
    pairs += ["qform_code:=1", "space:=y"]
    place = {"space": "LPS", "space_directions": "none (1,0,0) (0,1,0) (0,0,1)"}
    da = xvox.open(
        write_by_hand(path.with_suffix(".nrrd"), bytes(48), pairs, sizes="3 2 2 2", **place)
    )
    assert save_and_open(da[1:], path, "b.nrrd").attrs == {
        "scanner": "Zoë\nsecond line",
        "space": "y",
    }
    image = sitk.ReadImage(path.with_name("b.nrrd"))
    assert image.GetMetaData("scanner") == "Zoë\nsecond line"
    assert image.GetMetaData("axis 3 index values") == "5 9"


def test_an_extension_that_names_the_patient_stays_with_its_own_voxels(tmp_path):
    image = nibabel.Nifti1Image(NOISE.astype("f4"), np.eye(4))
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension(6, b'{"PatientName": "Doe"}'))
    image.to_filename(tmp_path / "a.nii")
    opened = xvox.open(tmp_path / "a.nii")
    opened.vox.save(tmp_path / "copy.nii")
    (opened > 0).vox.save(tmp_path / "mask.nii")
    with pytest.warns(xvox.XvoxWarning, match="Not saved.*nifti_private_extensions"):
        opened.vox.save(tmp_path / "a.zarr")
    named = [file for file in tmp_path.rglob("*") if file.is_file() and b"Doe" in file.read_bytes()]
    assert sorted(file.name for file in named) == ["a.nii", "copy.nii"]
