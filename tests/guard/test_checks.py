"""``like=``, ``strict=``, ``expect="none"``, and the repair of flipped voxels."""

import itertools

import nibabel
import numpy as np
import pytest

import xvox
from support.volumes import affine, numbered
from xvox.testing import assert_same_grid, assert_same_place


def make(values, orientation="RAS", units="mm"):
    matrix = affine((2, 3, -4), degrees=(10, -5, 8), shear=0.1)
    return xvox.create_voxeldata(
        values, dims="kji", voxel_to_world=matrix, units=units, orientation=orientation
    )


def list_codes(findings):
    return [found.code for found in findings]


def test_like_reports_another_grid_in_the_words_of_assert_same_grid():
    image = xvox.phantom(8)
    mask = (image > 0)[:, :, ::-1]
    with pytest.raises(AssertionError) as raised:
        assert_same_grid(image, mask)
    (finding,) = image.vox.validate_orientation(like=mask).violations
    assert finding.code == "grid-mismatch"
    assert finding.message in str(raised.value)


def test_like_compares_only_the_headers_of_a_run_and_its_mask():
    image = xvox.phantom(16384)
    assert image.expand_dims(time=3).vox.validate_orientation(like=image > 0).ok


def test_a_mask_whose_sides_are_assumed_does_not_vouch_for_them(tmp_path):
    nibabel.AnalyzeImage(np.ones((4, 4, 4), "u1"), None).to_filename(tmp_path / "mask.hdr")
    mask = xvox.open(tmp_path / "mask.hdr")
    image = mask.vox.set_orientation(**mask.vox.orientation)
    assert image.vox.validate_orientation(strict=True).ok
    report = image.vox.validate_orientation(like=mask, strict=True)
    assert (report.ok, list_codes(report.warnings)) == (False, ["orientation-assumed"])


def test_files_are_checked_like_arrays(tmp_path):
    image = xvox.phantom(8)
    image.vox.save(path := tmp_path / "image.nii")
    image[:, 1:].vox.save(cropped := tmp_path / "mask.nrrd")
    assert xvox.validate_orientation(path, like=image).ok
    assert list_codes(xvox.validate_orientation(path, like=cropped).violations) == ["grid-mismatch"]
    path.write_bytes(b"no header")
    assert not xvox.validate_orientation(path, like=cropped, reference=image).ok


@pytest.mark.parametrize("keyword", ["like", "reference"])
def test_a_bare_array_is_refused(keyword):
    with pytest.raises(TypeError, match=f"{keyword} takes a VoxelData array or a path"):
        xvox.phantom(8).vox.validate_orientation(**{keyword: np.zeros((8, 8, 8))})


def test_strict_fails_on_a_warning():
    image = xvox.phantom(8)
    assert image.vox.validate_orientation(strict=True).ok
    bare = image.vox.affine.set_units(None)
    assert bare.vox.validate_orientation().ok
    with pytest.raises(ValueError, match="missing-units"):
        bare.vox.validate_orientation(strict=True).raise_if_invalid()


@pytest.mark.parametrize("name", ["cells.ome.zarr", "cells.nrrd", "cells.ome.tif"])
@pytest.mark.parametrize("terms", [None, {"z": "basal-to-apical"}])
def test_strict_needs_anatomy_unless_none_is_expected(tmp_path, name, terms):
    cells = xvox.create_voxeldata(
        numbered((4, 5, 6), "int16"), dims="kji", spacing=(2, 1, 1), units="mm"
    )
    if terms:
        name, cells = "cells.ome.zarr", cells.vox.set_orientation(**terms)
    cells.vox.save(path := tmp_path / name)
    for check in (cells.vox.validate_orientation, lambda **k: xvox.validate_orientation(path, **k)):
        assert check().ok
        assert not check(strict=True).ok
        assert check(strict=True).warnings
        assert check(strict=True, expect="none").ok
        assert check(strict=True).to_dict() == check().to_dict()


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_move_voxels_undoes_every_flip_and_swap(order):
    image = make(numbered((4, 5, 6), "int16"))
    for signs in itertools.product((1, -1), repeat=3):
        values = image.values.transpose(order)[tuple(slice(None, None, sign) for sign in signs)]
        terms = {}
        for dim, axis, sign in zip("kji", order, signs, strict=True):
            sides = image.vox.orientation["kji"[axis]].split("-to-")
            terms[dim] = "-to-".join(sides[::sign])
        assert_same_place(make(values).vox.set_orientation(**terms, move_voxels=True), image)


def test_a_files_forms_are_renamed_with_the_world_that_they_repeat(tmp_path):
    xvox.phantom(8).vox.save(tmp_path / "a.nii")
    repaired = xvox.open(tmp_path / "a.nii").vox.set_orientation(j="anterior-to-posterior")
    repaired.vox.save(tmp_path / "b.nii")
    for space in repaired.vox.affine.spaces:
        assert_same_place(repaired.vox.affine.apply(space), repaired)
    assert repaired.vox.affine.spaces
    assert_same_place(xvox.open(tmp_path / "b.nii"), repaired)


def test_move_voxels_keeps_a_selection_in_its_own_box():
    image = make(numbered((4, 5, 9), "int16"))[:, :, 7:1:-2]
    flipped = image.copy(data=image.values[:, :, ::-1])
    assert_same_place(flipped.vox.set_orientation(i="-x", move_voxels=True), image)


@pytest.mark.parametrize("terms", [{"i": "inferior-to-superior"}, {"i": "dorsal-to-ventral"}])
def test_move_voxels_refuses_terms_that_the_world_cannot_give(terms):
    with pytest.raises(ValueError, match="cannot run"):
        xvox.phantom(8).vox.set_orientation(**terms, move_voxels=True)
