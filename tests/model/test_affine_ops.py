"""``da.vox.affine``, reference spaces, and naming or rearranging axes."""

import itertools

import nibabel
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.volumes import (
    OBLIQUE,
    STORAGES,
    affine,
    assert_in_place,
    numbered,
    places,
    posed,
    restored,
    shifted,
    swap_order,
    volume,
)
from xvox.orientation.vocabulary import TERMS

VALUES = numbered((3, 4, 5))
ATLAS = affine((1, 2, 3), (4, 5, 6), (10, 20, 30))
LAB = np.array([shifted(x=n) for n in (1, 2, 3)])


def in_space(da, name):
    matrix = da.vox.affine.spaces[name]
    return places(da) @ matrix[:3, :3].T + matrix[:3, 3]


@pytest.fixture
def da():
    return volume(VALUES, OBLIQUE, attrs={"affines": {"atlas": ATLAS}})


@pytest.mark.parametrize(
    "operation",
    [
        lambda da: da.vox.affine.apply(affine(degrees=(5, 6, 7))),
        lambda da: da.vox.affine.convert_units("um"),
        lambda da: da.vox.affine.set_units("um"),
        lambda da: da.vox.reindex_voxels(),
        lambda da: da.vox.set_orientation(i="right-to-left"),
        lambda da: da.vox.crop(z=(-99, 99)),
        lambda da: da.vox.resample(),
        lambda da: da.vox.window(0, 1),
        lambda da: xvox.ensure_voxeldata((da + da).drop_attrs(deep=False)),
    ],
)
def test_voxels_keep_their_place_in_every_space_and_attrs_show_it(da, operation):
    part = da[::-1, 1::2]
    result = operation(part)
    assert_allclose(in_space(result, "atlas"), in_space(part, "atlas"))
    assert result.attrs["affines"] == result.vox.affine.spaces
    assert_array_equal(da.attrs["affines"]["atlas"], ATLAS)


def test_spaces_follow_a_selection_of_poses():
    da = posed([0, 2, 4], attrs={"affines": {"lab": LAB, "atlas": ATLAS}})
    for rows in (1, [2, 0], [2, 1, 0], slice(1, None)):
        part = da.isel(pose=rows) * 2
        assert_array_equal(part.vox.affine.spaces["lab"], LAB[rows])
        assert_array_equal(part.vox.reindex_voxels().attrs["affines"]["lab"], LAB[rows])
        assert_array_equal(part.vox.affine.spaces["atlas"], ATLAS)


def test_an_entry_that_the_user_puts_in_attrs_counts():
    da = posed([0, 2, 4], attrs={"affines": {"atlas": ATLAS}})
    da.attrs["affines"] = {"atlas": OBLIQUE.tolist(), "lab": LAB}
    assert_array_equal(da.vox.affine.spaces["atlas"], OBLIQUE)
    assert_array_equal(da[1:].vox.affine.spaces["lab"], LAB[1:])
    with pytest.raises(ValueError, match="not clear which pose"):
        _ = da[::-1].vox.affine.spaces
    assert_array_equal(xvox.ensure_voxeldata(da)[::-1].vox.affine.spaces["lab"], LAB[::-1])


def test_arithmetic_keeps_spaces_and_reports_a_dispute(da):
    plain, other = volume(VALUES, OBLIQUE), da.assign_attrs(affines={"atlas": shifted(1)})
    for total in (da + plain, plain + da, plain[1:] + da.drop_attrs(deep=False)):
        assert_array_equal(total.vox.affine.spaces["atlas"], ATLAS)
    with pytest.warns(xvox.XvoxWarning, match="disagree on the space 'atlas'"):
        total = da + xvox.ensure_voxeldata(other)
    assert_array_equal(total.vox.affine.spaces["atlas"], ATLAS)


def test_a_matrix_moves_the_subject_and_a_key_changes_the_world(da):
    mirror = np.diag([1, -1, -1, 1])
    assert da.vox.affine.apply(mirror).vox.orientation["i"] == "right-to-left"
    assert da.vox.affine.apply(mirror, orientation="LPS").vox.orientation == da.vox.orientation
    there = da.vox.affine.convert_units("um").vox.affine.apply("atlas")
    assert (there.vox.orientation, there.vox.affine.units) == ({}, "mm")
    assert there.attrs["affines"] == {}
    assert_allclose(places(there), in_space(da, "atlas"))
    with pytest.raises(KeyError, match=r"no space named 'lab'; it has \['atlas'\]"):
        da.vox.affine.apply("lab")
    with pytest.raises(ValueError, match="needs as many poses"):
        da.vox.affine.apply(LAB)


def test_to_leads_from_one_world_to_another(da):
    motion = affine(degrees=(5, 6, 7))
    assert_allclose(da.vox.affine.to(da.vox.affine.apply(motion), "atlas"), motion, atol=1e-12)


def test_units(da):
    assert_allclose(places(da.vox.affine.convert_units("micron")), places(da) * 1000)
    relabelled = da.vox.affine.set_units("um")
    assert_array_equal(places(relabelled), places(da))
    assert relabelled.x.attrs["units"] == relabelled.vox.affine.units == "um"
    with pytest.raises(ValueError, match="set_units"):
        da.vox.affine.set_units(None).vox.affine.convert_units("mm")
    with pytest.raises(ValueError, match="known units"):
        da.vox.affine.convert_units("furlong")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda da: da.vox.affine.set_units(1), "units must be text"),
        (lambda da: da.vox.affine.convert_units(None), "units must be text"),
        (lambda da: da.vox.affine.apply(np.eye(4), units=1), "units must be text"),
        (lambda da: da.vox.affine.to(da.values, "atlas"), "Expected an xarray.DataArray"),
        (lambda da: da.vox.affine.reindex_voxels_like(da.values), "Expected an xarray.DataArray"),
        (lambda da: da.vox.restore_geometry(da.values), "Expected an xarray.DataArray"),
    ],
)
def test_an_argument_of_the_wrong_type_is_explained(da, call, message):
    with pytest.raises(TypeError, match=message):
        call(da)


def test_methods_work_on_a_plane_and_in_place(da):
    plane = da.isel(k=2)
    assert_in_place(plane.vox.reindex_voxels().vox.affine.set_units("um"), da)
    before = places(plane)
    assert plane.vox.affine.apply(shifted(x=1), inplace=True) is plane
    assert_allclose(places(plane), before + np.array([0, 0, 1]))
    assert_allclose(in_space(plane, "atlas"), in_space(da, "atlas")[2])


def test_set_voxel_to_world_replaces_or_attaches(da):
    replaced = da[1:].vox.affine.set_voxel_to_world(affine())
    assert_array_equal(places(replaced), places(volume(VALUES, affine()))[1:])
    assert replaced.vox.orientation == da.vox.orientation
    assert_array_equal(replaced.attrs["affines"]["atlas"], ATLAS)
    plain = xr.DataArray(VALUES[1:], {"k": [1, 2]}, ("k", "j", "i"))
    attached = plain.vox.affine.set_voxel_to_world(OBLIQUE, units="um")
    assert_in_place(attached, da)
    assert (attached.vox.affine.units, attached.vox.orientation) == ("um", {})


def test_reindex_voxels_like(da):
    part = da[1:, ::-2]
    copy = part.vox.reindex_voxels().vox.affine.convert_units("um")
    assert_in_place((part + copy.vox.affine.reindex_voxels_like(part)) / 2, da)
    assert_allclose(copy.vox.affine.reindex_voxels_like(part).attrs["affines"]["atlas"], ATLAS)
    moved = part.vox.affine.apply(shifted(x=0.01))
    with pytest.raises(ValueError, match=r"up to 0\.01 from.*resample_like"):
        moved.vox.affine.reindex_voxels_like(part)
    assert moved.vox.affine.reindex_voxels_like(part, atol=0.02).equals(part)


def test_the_bounding_box_is_that_of_the_outer_corners():
    box = posed([0, 9], (3, 4, 5))[..., ::-2].vox.affine.bounding_box
    assert box.dims == ("pose", "bound", "component")
    corners = [OBLIQUE @ [*c, 1] for c in itertools.product((8.5, 11.5), (-0.5, 3.5), (-1, 5))]
    assert_allclose(box.sel(pose=1, bound="min"), np.min(corners, axis=0)[:3])
    assert_allclose(box.sel(pose=1, bound="max"), np.max(corners, axis=0)[:3])


@pytest.mark.parametrize(("order", "signs"), STORAGES)
def test_reorienting_to_ras_equals_nibabels_closest_canonical(order, signs):
    values, matrix = restored(VALUES, OBLIQUE, order, signs)
    truth = nibabel.as_closest_canonical(nibabel.Nifti1Image(values.T, swap_order(matrix)))
    result = volume(values, matrix).vox.reorient("RAS")
    assert_array_equal(result.values.T, truth.dataobj)
    assert_allclose(swap_order(result.vox.affine.voxel_to_world), truth.affine, atol=1e-12)


@pytest.mark.parametrize("term", TERMS)
def test_every_term_can_be_stated_and_turned_to(term):
    da = volume(VALUES, OBLIQUE, None)[:, ::-1]
    stated = da.vox.set_orientation(j=term)
    assert stated.vox.orientation == {"j": term}
    back = "-to-".join(term.split("-to-")[::-1])
    turned = stated.vox.reorient(i=back)
    assert turned.vox.orientation == {"i": back}
    assert_array_equal(turned, da.values[:, ::-1].transpose(0, 2, 1))
    assert_in_place(turned, volume(VALUES, OBLIQUE))


def test_reorient_carries_planes_gaps_poses_and_coordinates():
    whole = posed([0, 9], (3, 4, 5))
    da = whole.isel(k=[1], i=[0, 1, 4]).assign_coords(gain=("i", [7, 8, 9]))
    result = da.vox.reorient("IAL")
    assert_in_place(result, whole)
    assert result.vox.orientation["i"] == "superior-to-inferior"
    assert (result.gain.dims, result.gain.values.tolist()) == (("k",), [9, 8, 7])


def test_anatomy_that_is_unknown_or_contradictory_is_refused(da):
    with pytest.raises(ValueError, match="set_orientation"):
        volume(VALUES, orientation=None).vox.reorient("RAS")
    with pytest.raises(ValueError, match="one anatomical axis"):
        da.vox.set_orientation(k="left-to-right")
    with pytest.raises(ValueError, match="not an anatomical term"):
        da.vox.set_orientation(k="up")
    assert da.vox.set_orientation(k="left-to-right", i=None).vox.orientation == {
        "k": "left-to-right",
        "j": "posterior-to-anterior",
    }


def test_saving_keeps_spaces(da, tmp_path):
    da.vox.affine.convert_units("um").vox.save(tmp_path / "a.zarr", version="0.6")
    there = xvox.open(tmp_path / "a.zarr").vox.affine.apply("atlas")
    assert_allclose(places(there), in_space(da, "atlas"))
    assert there.vox.affine.units == "mm"


def test_attrs_copied_from_another_array_do_not_move_a_space():
    da = volume(np.zeros((2, 3, 4)), attrs={"affines": {"atlas": OBLIQUE}})
    small = da.vox.affine.convert_units("um")
    before = small.vox.affine.spaces["atlas"]
    small.attrs.update(da.attrs)
    with pytest.warns(xvox.XvoxWarning, match="copied from"):
        np.testing.assert_array_equal(small.vox.affine.spaces["atlas"], before)
    small.attrs["affines"] = dict(da.attrs["affines"])
    np.testing.assert_array_equal(small.vox.affine.spaces["atlas"], OBLIQUE)
