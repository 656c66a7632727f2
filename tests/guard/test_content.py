"""``reference=``: the voxels are compared with a trusted image."""

import base64
import io
import itertools
import re

import nibabel
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from scipy.spatial.transform import Rotation

import xvox
from xvox.guard.volume import read_volume
from xvox.testing import assert_same_place

pytestmark = pytest.mark.slow

RAS = {"k": "inferior-to-superior", "j": "posterior-to-anterior", "i": "left-to-right"}


@pytest.fixture(scope="module")
def head():
    return xvox.phantom(64).compute()


@pytest.fixture(scope="module")
def scan(head):
    """The head in another contrast, with noise, on a tilted and off-centre grid of thick slices."""
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_rotvec([8, -6, 10], degrees=True).as_matrix() * [6, 3.5, 4]
    affine[:3, 3] = [4, -9, 12] - affine[:3, :3] @ [17, 32, 26]
    grid = make(np.zeros((35, 65, 53)), affine)
    values = head.astype(float).vox.resample_like(grid, fill_value=0).values
    noise = np.random.default_rng(0).normal(0, 0.03, values.shape)
    return grid.copy(data=np.cos(values / values.max() * 4) + noise)


def make(values, affine, orientation="RAS"):
    return xvox.create_voxeldata(
        values, dims="kji", voxel_to_world=affine, units="mm", orientation=orientation
    )


def with_voxels(array, values, orientation="RAS"):
    return make(values, array.vox.affine.voxel_to_world, orientation)


def list_codes(findings):
    return [(found.code, found.axis) for found in findings]


def follow_advice(finding, array):
    return eval(re.search(r" with (da\..*\))$", finding.message)[1], {"da": array})


def test_a_healthy_scan_passes_against_a_reference_in_another_frame_and_unit(scan, head):
    lps = head.vox.affine.apply(np.diag([1, -1, -1, 1]), orientation="LPS")
    report = scan.vox.validate_orientation(reference=lps.vox.affine.convert_units("m"), strict=True)
    assert report.ok, report
    assert report.proposed == RAS
    assert next(iter(report.scores)) == "RAS"


def test_flipped_voxels_are_found_shown_and_put_back(scan, head):
    flipped = with_voxels(scan, scan.values[:, :, ::-1])
    assert flipped.vox.validate_orientation().ok
    report = flipped.vox.validate_orientation(reference=head)
    assert list_codes(report.violations) == [("content-mismatch", "i")]
    assert "'i' runs right-to-left, not left-to-right" in report.violations[0].message
    assert report.scores["LAS"] > report.scores["RAS"]
    assert_same_place(follow_advice(report.violations[0], flipped), scan)
    assert flipped.vox.validate_orientation(reference=head) == report
    files = re.findall('base64,(.*?)"', report._repr_html_())
    own, better = (np.asarray(Image.open(io.BytesIO(base64.b64decode(file)))) for file in files)
    # The reference, in green, is the same in both, and the image is not.
    assert np.abs(own[..., 1] - 1.0 * better[..., 1]).mean() < 2
    assert np.abs(own[..., 0] - 1.0 * better[..., 0]).mean() > 2


def test_transposed_voxels_get_back_their_places_and_spacing(scan, head):
    transposed = with_voxels(scan, scan.values.transpose(2, 0, 1)[:, ::-1])
    (finding,) = transposed.vox.validate_orientation(reference=head).violations
    assert_same_place(follow_advice(finding, transposed), scan)


def test_lps_taken_for_ras_is_repaired_by_renaming_the_world(scan, head):
    mistaken = scan.vox.affine.apply(np.diag([1, -1, -1, 1]))
    (finding,) = mistaken.vox.validate_orientation(reference=head).violations
    assert "'j' runs posterior-to-anterior" in finding.message
    assert "'i' runs left-to-right" in finding.message
    assert_same_place(follow_advice(finding, mistaken), scan)


def test_a_symmetric_template_settles_the_front_but_not_the_sides(scan, head):
    template = head.copy(data=head.values / 2 + head.values[:, :, ::-1] / 2)
    flipped = with_voxels(scan, scan.values[:, ::-1, ::-1])
    report = flipped.vox.validate_orientation(reference=template)
    assert list_codes(report.violations) == [("content-mismatch", "j")]
    assert list_codes(report.warnings) == [("content-undecided", "i")]
    assert "'i' may be wrong too" in report.violations[0].message
    assert report.proposed == {"k": RAS["k"], "j": "anterior-to-posterior"}


def test_a_repair_leaves_unknown_a_side_that_it_cannot_tell(scan, head):
    template = head.copy(data=head.values / 2 + head.values[:, :, ::-1] / 2)
    transposed = with_voxels(scan, scan.values.T)
    (finding,) = transposed.vox.validate_orientation(reference=template).violations
    assert follow_advice(finding, transposed).vox.orientation == {"j": RAS["j"], "i": RAS["k"]}


def test_terms_are_proposed_for_an_image_without_anatomy(scan, head):
    values = scan.values.transpose(1, 2, 0)[::-1]
    unknown = xvox.create_voxeldata(values, dims="kji", spacing=(3.5, 4, 6), units="mm")
    report = unknown.vox.validate_orientation(reference=head)
    truth = {"k": "anterior-to-posterior", "j": RAS["i"], "i": RAS["k"]}
    assert report.ok
    assert report.proposed == truth
    assert list_codes(report.warnings) == [("orientation-proposed", None)]
    assert follow_advice(report.warnings[0], unknown).vox.orientation == truth


def test_two_images_without_anatomy_are_compared_by_their_worlds(scan, head):
    bare, reference = with_voxels(scan, scan.values, None), with_voxels(head, head.values, None)
    flipped = with_voxels(scan, scan.values[::-1], None)
    (finding,) = flipped.vox.validate_orientation(reference=reference).violations
    assert "'k' runs -z, not +z" in finding.message
    assert_same_place(follow_advice(finding, flipped), bare)


def test_a_reference_without_anatomy_accuses_no_anatomy(scan, head):
    report = scan.vox.validate_orientation(reference=with_voxels(head, head.values[::-1], None))
    assert report.ok
    assert list_codes(report.warnings) == [("content-undecided", "k")]


def test_one_half_of_a_body_is_not_accused_of_mirroring_the_other(head):
    body = head.copy(data=head.values / 2 + head.values[:, :, ::-1] / 2)
    report = body[:, :, :30].vox.validate_orientation(reference=body[:, :, 34:])
    assert next(iter(report.scores)) == "LAS"
    assert report.ok
    assert ("content-undecided", "i") in list_codes(report.warnings)


@pytest.mark.parametrize(("back", "front"), [(32, 32), (24, 40)])
def test_the_front_of_a_head_is_not_accused_of_mirroring_its_back(head, back, front):
    report = head[:, front:].vox.validate_orientation(reference=head[:, :back])
    assert next(iter(report.scores))[1] == "P"
    assert report.ok
    assert ("content-undecided", "j") in list_codes(report.warnings)


def test_the_top_of_a_real_head_is_not_accused_wherever_it_lies(shared):
    brain = xvox.open(shared / "corpus/minc/small.mnc").vox.reorient("RAS").compute()
    bottom = brain[:9].vox.reindex_voxels()
    report = bottom.copy(data=brain.values[9:]).vox.validate_orientation(reference=bottom)
    assert next(iter(report.scores))[2] == "I"
    assert report.ok


def test_a_part_that_is_really_flipped_is_found_by_the_same_part(scan, head):
    top = scan[17:]
    report = top.copy(data=top.values[::-1]).vox.validate_orientation(reference=head[32:])
    assert list_codes(report.violations) == [("content-mismatch", "k")]


def test_a_rolled_head_that_is_upside_down_is_found_by_a_symmetric_template(head):
    template = head.copy(data=head.values / 2 + head.values[:, :, ::-1] / 2)
    turn = np.eye(4)
    turn[:3, :3] = Rotation.from_rotvec([0, 30, 0], degrees=True).as_matrix()
    rolled = head.vox.affine.apply(turn).vox.resample_like(head, fill_value=0)
    report = rolled.copy(data=rolled.values[::-1]).vox.validate_orientation(reference=template)
    assert list_codes(report.violations) == [("content-mismatch", "k")]
    assert list_codes(report.warnings) == [("content-undecided", "i")]


def test_a_left_and_a_right_specimen_in_one_place_are_both_healthy(shared):
    brain = xvox.open(shared / "corpus/nifti/spm152.nii.gz")[::2, ::2, ::2].compute()
    left = brain[:, :, :52].vox.reindex_voxels()
    assert left.copy(data=brain.values[:, :, 52:]).vox.validate_orientation(reference=left).ok


def test_two_hemispheres_that_were_masked_on_one_grid_are_both_healthy(head):
    body = head.copy(data=head.values / 2 + head.values[:, :, ::-1] / 2)
    left, right = body.where(body.x < 0, 0), body.where(body.x > 0, 0)
    assert left.vox.validate_orientation(reference=right).ok


def test_the_flipped_top_of_a_real_head_is_found_by_the_whole(shared):
    whole = xvox.open(shared / "corpus/nrrd/brain1_image.nrrd")[:, ::2, ::2].compute()
    top = whole[12:]
    report = top.copy(data=top.values[::-1]).vox.validate_orientation(reference=whole)
    assert list_codes(report.violations) == [("content-mismatch", "k")]


def test_an_uncertain_reference_does_not_vouch_for_the_sides(scan, head, tmp_path):
    nibabel.AnalyzeImage(
        head.values.T.astype("int16"), np.diag([-3.75, 3.75, 3.75, 1])
    ).to_filename(path := tmp_path / "mirrored.hdr")
    report = scan.vox.validate_orientation(reference=path)
    assert report.ok
    assert list_codes(report.warnings) == [("content-undecided", "i")]
    assert "i" not in report.proposed


def test_uneven_slices_are_reversed_in_their_own_places(head):
    uneven = head.isel(k=[*range(30), *range(30, 64, 2)])
    flipped = uneven.copy(data=uneven.values[::-1])
    (finding,) = flipped.vox.validate_orientation(reference=head).violations
    assert follow_advice(finding, flipped).identical(uneven)


@pytest.mark.filterwarnings("ignore:.*unevenly spaced")
def test_a_real_tilted_ct_of_poses_is_repaired(shared):
    ct = xvox.open(shared / "corpus/dicom/ct_head_tilt_uneven")[..., ::4, ::4].compute()
    flipped = ct.copy(data=ct.values[::-1, :, ::-1])
    (finding,) = flipped.vox.validate_orientation(reference=ct).violations
    assert follow_advice(finding, flipped).identical(ct)


def test_axes_that_neither_image_names_are_compared_by_their_worlds(scan, head):
    terms = {"z": RAS["k"]}
    flipped = with_voxels(scan, scan.values[:, ::-1, ::-1], terms)
    report = flipped.vox.validate_orientation(reference=with_voxels(head, head.values, terms))
    assert_same_place(
        follow_advice(*report.violations, flipped), with_voxels(scan, scan.values, terms)
    )


def test_a_thick_plane_is_not_tried_with_an_absurd_spacing():
    values = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(1, 512, 512)), (0, 6, 6))
    plane = xvox.create_voxeldata(values, dims="kji", spacing=(1e5, 0.5, 0.5), units="um")
    assert plane.vox.validate_orientation(reference=plane).ok


def test_a_head_that_lies_askew_is_healthy(head):
    turn = np.eye(4)
    turn[:3, :3] = Rotation.from_rotvec([0, 0, 52], degrees=True).as_matrix()
    assert head.vox.affine.apply(turn).vox.validate_orientation(reference=head).ok


@pytest.mark.parametrize("fill", [7.0, np.nan])
def test_a_blank_image_settles_nothing(head, fill):
    blank = head.copy(data=np.full(head.shape, fill))
    for image, reference in ((blank, head), (head, blank)):
        report = image.vox.validate_orientation(reference=reference)
        assert report.ok
        assert list_codes(report.warnings) == [("content-undecided", dim) for dim in "kji"]


def test_noise_settles_nothing(head):
    noise = head.copy(data=np.random.default_rng(0).normal(size=head.shape))
    report = noise.vox.validate_orientation(reference=head)
    assert report.ok
    assert not report.proposed


def test_all_48_storages_give_the_same_coarse_copy(scan):
    expected = read_volume(scan, "image")
    for sides in itertools.product("RL", "AP", "SI"):
        for code in itertools.permutations(sides):
            found = read_volume(scan.vox.reorient("".join(code)), "image")
            np.testing.assert_array_equal(found.values, expected.values)
            np.testing.assert_allclose(found.grid.index_to_world, expected.grid.index_to_world)


def test_a_huge_pyramid_is_checked_from_a_coarse_level(head):
    huge = xvox.phantom(8192)
    flipped = huge.copy(data=huge.data[:, :, ::-1])
    report = (flipped * 2).vox.validate_orientation(reference=head)
    assert list_codes(report.violations) == [("content-mismatch", "i")]


def test_a_huge_array_without_levels_is_refused(head):
    import dask.array

    huge = make(dask.array.zeros((4096,) * 3, chunks=1024), np.eye(4))
    with pytest.raises(ValueError, match=r"no stored level smaller than 512 GiB.*da\.vox\.save"):
        huge.vox.validate_orientation(reference=head)


def test_a_swap_of_two_axes_is_not_taken_for_a_mirror(shared):
    slab = xvox.open(shared / "corpus/dicom/mosaic_coronal")[0].compute()
    template = xvox.open(shared / "corpus/nifti/spm152.nii.gz")[::2, ::2, ::2]
    for sign in (1, -1):
        swap = np.array([[0, 0, sign, 0], [0, 1, 0, 0], [sign, 0, 0, 0], [0, 0, 0, 1]])
        assert not slab.vox.affine.apply(swap).vox.validate_orientation(reference=template).ok


def test_real_scans_of_one_head_tell_left_from_right(shared):
    folder = shared / "corpus" / "nifti"
    scan, other = folder / "canon_DTI_oblique_20d.nii.gz", folder / "canon_DTI_axial.nii.gz"
    assert xvox.validate_orientation(scan, reference=other).proposed["i"] == "right-to-left"
    run = xvox.open(scan)
    flipped = run.copy(data=run.data[..., ::-1])
    report = flipped.vox.validate_orientation(reference=other)
    assert list_codes(report.violations) == [("content-mismatch", "i")]
    assert_same_place(follow_advice(report.violations[0], flipped), run)


@pytest.mark.parametrize(
    ("image", "reference"),
    [
        ("dicom/mr_decubitus_right", "dicom/mr_decubitus_left"),  # slabs of opposite sides
        ("dicom/ct_head_tilt_uneven", "nrrd/fixed.nrrd"),  # poses, and another person's MRI
        ("minc/mincex_diff-B0.mnc", "nifti/spm152.nii.gz"),  # strongly pitched
    ],
)
@pytest.mark.filterwarnings("ignore:.*unevenly spaced")
def test_real_healthy_images_leave_the_sides_undecided(shared, image, reference):
    corpus = shared / "corpus"
    report = xvox.validate_orientation(corpus / image, reference=corpus / reference)
    assert report.ok, report
    assert "content-undecided" in [found.code for found in report.warnings]
    assert not any("left" in term for term in report.proposed.values())
