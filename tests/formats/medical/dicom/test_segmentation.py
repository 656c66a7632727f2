"""Segmentations that highdicom wrote open as the masks that it was given."""

import pickle

import highdicom
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import uid
from pydicom.sr.codedict import codes

import xvox
from support.dicom import geometry, image, write
from support.volumes import affine, dense_world, world_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:highdicom")

TURNED = affine(degrees=(20, -10, 8))
COLORS = [(221, 130, 101), (0, 0, 255), (20, 200, 90)]


def segmentation(mask, kind="BINARY", ks=None, thickness=2, count=None, **options):
    """Slice n of ``mask`` is at ``ks[n]`` of TURNED, whose step is 2."""
    blank = dict.fromkeys(("PatientSex", "StudyTime", "StudyID"), "")
    sources = [
        image(
            np.zeros(mask.shape[1:3], "int16"),
            *geometry(TURNED, k),
            SliceThickness=thickness,
            **blank,
        )
        for k in (range(len(mask)) if ks is None else ks)
    ]
    count = count or (mask.shape[3] if mask.ndim == 4 else int(mask.max()))
    colored = "palette_color_lut_transformation" not in options
    segments = [
        highdicom.seg.SegmentDescription(
            n + 1,
            f"Läsion {n + 1}",
            codes.SCT.Tissue,
            codes.SCT.Tissue,
            "MANUAL",
            display_color=highdicom.color.CIELabColor.from_rgb(*COLORS[n % 3]) if colored else None,
        )
        for n in range(count)
    ]
    names = ("1.2.3.4", 2, uid.generate_uid(), 1, "maker", "model", "1", "1")
    made = highdicom.seg.Segmentation(sources, mask, kind, segments, *names, **options)
    made.SpecificCharacterSet = "ISO_IR 100"
    return made


def save_and_open(tmp_path, dataset):
    dataset.save_as(tmp_path / "seg.dcm")
    da = pickle.loads(pickle.dumps(xvox.open(tmp_path / "seg.dcm")))
    xvox.validate_voxeldata(da)
    return da


def without_step(dataset):
    dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].pop(0x00180088, None)
    return dataset


def lesions(ks, size=12):
    mask = np.zeros((size, 5, 7), "uint8")
    for n, k in enumerate(ks):
        mask[k, 1:4, n % 5 : n % 5 + 2] = 1
    return mask


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["BINARY", "LABELMAP"])
@pytest.mark.parametrize("states_step", [True, False])
@pytest.mark.parametrize("ks", [[1, 2, 3, 9, 10], [2, 9], [1, 5, 9], [4]])
def test_omitted_frames_are_empty_slices(tmp_path, ks, states_step, kind):
    dataset = segmentation(mask := lesions(ks), kind)
    da = save_and_open(tmp_path, dataset if states_step else without_step(dataset))
    kept = slice(ks[0], ks[-1] + 1)
    assert_array_equal(da, mask[kept])
    assert_allclose(world_of(da), dense_world(mask.shape, TURNED)[kept], atol=1e-4)
    assert da.vox.is_labels


@pytest.mark.parametrize("thickness", [1, 1.6, 4])
def test_the_thickness_is_not_taken_for_another_step(tmp_path, thickness):
    mask = lesions([0, 1, 2, 5], 6)
    assert_array_equal(
        save_and_open(tmp_path, without_step(segmentation(mask, thickness=thickness))), mask
    )


def test_lesions_on_uneven_slices_stay_apart(tmp_path):
    mask = lesions([0, 1, 2, 6, 7], 8)
    with pytest.warns(xvox.XvoxWarning, match="unevenly"):
        da = save_and_open(tmp_path, segmentation(mask, ks=[0, 1, 2.3, 3.3, 4.3, 5.3, 6.3, 7.3]))
    assert_array_equal(da.isel(k=0), mask)


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
def test_segments_share_one_image_with_their_names_and_colours(tmp_path, syntax):
    mask = np.zeros((9, 5, 7), "uint8")
    mask[:4, :2], mask[2:6, 3:], mask[8, 2] = 1, 2, 3
    da = save_and_open(tmp_path, segmentation(mask, transfer_syntax_uid=syntax))
    assert_array_equal(da, mask)
    assert_array_equal(da[2:8:3, 1:, ::2], mask[2:8:3, 1:, ::2])
    table = da.attrs["image-label"]
    assert table["properties"] == [{"label-value": n, "name": f"Läsion {n}"} for n in (1, 2, 3)]
    assert_allclose([entry["rgba"][:3] for entry in table["colors"]], COLORS, atol=1)


def test_segment_numbers_over_255_do_not_wrap(tmp_path):
    mask = np.zeros((2, 5, 7), "uint16")
    mask[0, 0], mask[0, 1], mask[1] = 300, 2, 256
    assert_array_equal(save_and_open(tmp_path, segmentation(mask)), mask)


def make_overlapping_masks():
    masks = np.zeros((6, 5, 7, 2), "uint8")
    masks[:4, :3, :, 0] = masks[2:, 2:, :, 1] = 1
    return masks


@pytest.mark.parametrize("stated", ["YES", "UNDEFINED", ""])
def test_segments_that_may_overlap_each_stay_whole(tmp_path, stated):
    (dataset := segmentation(masks := make_overlapping_masks())).SegmentsOverlap = stated
    da = save_and_open(tmp_path, dataset)
    assert da.segment_name.values.tolist() == ["Läsion 1", "Läsion 2"]
    for number in (1, 2):
        assert_array_equal(da.sel(segment=number), number * masks[..., number - 1])
        assert da.sel(segment=number).vox.is_labels


def test_an_overlap_that_the_file_denies_gives_a_warning(tmp_path):
    (dataset := segmentation(masks := make_overlapping_masks())).SegmentsOverlap = "NO"
    with pytest.warns(xvox.XvoxWarning, match="do not overlap, but some do"):
        assert_array_equal(save_and_open(tmp_path, dataset), (masks * [1, 2]).max(axis=-1))


@pytest.mark.parametrize("count", [1, 2])
def test_fractions_run_from_0_to_1_and_are_no_labels(tmp_path, count):
    fractions = np.random.default_rng(0).integers(0, 101, (4, 5, 7, count)) / 100
    fractions[1:3] = 0
    da = save_and_open(tmp_path, segmentation(fractions, "FRACTIONAL", max_fractional_value=100))
    assert_allclose(da, np.moveaxis(fractions, -1, 0).squeeze(), atol=1e-6)
    assert not da.vox.is_labels


def test_a_palette_gives_colours_and_leaves_the_numbers(tmp_path):
    mask = np.random.default_rng(0).integers(0, 3, (3, 5, 7), dtype="uint8")
    palette = highdicom.PaletteColorLUTTransformation.from_colors(["black", "red", "navy"])
    da = save_and_open(
        tmp_path, segmentation(mask, "LABELMAP", palette_color_lut_transformation=palette)
    )
    assert_array_equal(da, mask)
    assert da.attrs["image-label"]["colors"] == [
        {"label-value": 1, "rgba": [255, 0, 0, 255]},
        {"label-value": 2, "rgba": [0, 0, 128, 255]},
    ]


def test_two_segmentations_in_one_series_are_two_images(tmp_path):
    masks = [lesions([0, 1, 2], 3), lesions([2, 1, 0], 3)]
    for n, mask in enumerate(masks):
        (dataset := segmentation(mask)).InstanceNumber = n
        write(tmp_path / f"{n}.dcm", dataset)
    assert_array_equal([xvox.open(tmp_path, image=name) for name in ("2.1", "2.2")], masks)


def test_a_solid_segment_on_slices_of_two_spacings_gets_no_holes(tmp_path):
    mask = lesions([2, 3, 4, 5, 6, 7], 8)
    with pytest.warns(xvox.XvoxWarning, match="unevenly"):
        da = save_and_open(tmp_path, segmentation(mask, ks=[0, 1, 2, 3, 5, 7, 9, 11]))
    assert_array_equal(da.isel(k=0), mask[2:])
