"""Tiles fuse into the image that they were cut from."""

import dask.array
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.volumes import OBLIQUE, affine, dense_world, places, restored, shifted, volume
from xvox.model.properties import get_index
from xvox.ops import blend
from xvox.testing import check_storage_invariance

VALUES = np.random.default_rng(0).integers(0, 1000, (6, 20, 22), "u2")
WHOLE = volume(VALUES, OBLIQUE, units="mm")
CUTS = [np.s_[:, 8:, 9:], np.s_[:, :12, :13], np.s_[:, :12, 9:], np.s_[:, 8:, :13]]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blend, "_BLOCK_VOXELS", 700)


def row(value, x, length=10, dtype="f4", **options):
    return volume(np.full((2, 3, length), value, dtype), shifted(x=x), **options)


@pytest.mark.parametrize("method", blend.BLENDS)
@pytest.mark.parametrize("is_lazy", [False, True])
def test_tiles_in_any_unit_frame_and_storage_give_back_the_whole(method, is_lazy, small_blocks):
    tiles = [WHOLE[cut].vox.reindex_voxels() for cut in CUTS]
    values, matrix = restored(
        tiles[1].values, tiles[1].vox.affine.voxel_to_world, (2, 0, 1), (1, -1, -1)
    )
    tiles[1] = volume(values, np.diag([1e3, -1e3, -1e3, 1]) @ matrix, "LPS", units="um")
    tiles[2] = tiles[2].chunk(j=5) if is_lazy else tiles[2]
    fused = xvox.fuse(iter(tiles), method)
    assert (fused.dtype, fused.chunks is not None) == ("float32", is_lazy)
    assert_array_equal(fused, VALUES)
    assert_allclose(places(fused), places(WHOLE), atol=1e-9)


def test_blends_and_gaps():
    tiles = [row(-10, 0), row(-2, 6), row(7, 18, 2)]
    overlaps = {"linear": [-9, -7, -5, -3], "mean": [-6] * 4, "max": [-2] * 4}
    for method, overlap in overlaps.items():
        expected = [-10] * 6 + overlap + [-2] * 6 + [np.nan] * 2 + [7] * 2
        assert_allclose(xvox.fuse(tiles, method), np.broadcast_to(expected, (2, 3, 20)), 1e-6)


def test_nan_and_padding_are_filled_from_other_tiles():
    padded = row(-2000, 0, dtype="i2", attrs={"padding_range": [-2000, -2000]})
    fused = xvox.fuse([padded, row(np.nan, 0), row(3, 5)])
    assert_array_equal(fused[0, 0], [np.nan] * 5 + [3] * 10)


def ramp(points):
    return points @ [1.0, -2.0, 0.5]


def test_tilted_tiles_put_each_value_in_its_place():
    matrices = [affine((1, 1, 1), (0, 0, 0)), affine((1.2, 0.9, 1), (3, 4, 5), (25, 10, -30), 0.2)]
    fused = xvox.fuse([volume(ramp(dense_world((9, 9, 9), m)), m) for m in matrices])
    # How far each voxel is outside the outermost centres of each tile, in that tile's voxels.
    within = [(places(fused) - m[:3, 3]) @ np.linalg.inv(m[:3, :3]).T for m in matrices]
    outside = np.abs(np.array(within) - 4).max(axis=-1) - 4
    assert_array_equal(fused.notnull(), (outside <= 0.5).any(axis=0))
    exact = (outside <= 0).any(axis=0) & ~((outside > 0) & (outside <= 0.5)).any(axis=0)
    assert exact.sum() > 1000
    assert_allclose(fused.values[exact], ramp(places(fused))[exact], atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("labels", [False, True])
def test_storage_changes_nothing(labels):
    other = volume(VALUES[:4, :5, :6] * 1.0, OBLIQUE @ shifted(1.5, 2, 0.5), units="mm")

    def fuse_both_ways(da):
        tiles = [tile.vox.as_labels() if labels else tile for tile in (da, other)]
        return xvox.fuse(tiles), xvox.fuse(tiles[::-1])

    check_storage_invariance(fuse_both_ways, WHOLE[2:, :5, :6], max_examples=6, seed=0)


def test_labels_are_never_averaged():
    left, right = row(2**63 + 1, 0, dtype="u8"), row(9, 6, dtype="u8")
    right[0] = 0
    named = [left.vox.as_labels(), right.vox.as_labels({9: "nine"}), row(4, 18, 1, "u1")]
    with pytest.raises(ValueError, match="Only some"):
        xvox.fuse(named)
    named[2] = named[2].vox.as_labels({4: "four"})
    fused = xvox.fuse(named)
    assert fused.vox.is_labels
    assert fused[1, 0].values.tolist() == [2**63 + 1] * 8 + [9] * 8 + [0, 0, 4]
    assert fused[0, 0].values.tolist() == [2**63 + 1] * 10 + [0] * 8 + [4]
    assert [each["name"] for each in fused.attrs["image-label"]["properties"]] == ["nine", "four"]
    with pytest.raises(ValueError, match="label 9 is called"):
        xvox.fuse([named[1], right.vox.as_labels({9: "neuf"})])
    with pytest.raises(ValueError, match="No type holds"):
        xvox.fuse([named[0], row(-1, 0, dtype="i1").vox.as_labels()])
    masks = xvox.fuse([left > 0, right > 0])
    assert (masks.dtype, int(masks.sum())) == (bool, 3 * (10 + 16))


def test_unmarked_labels_are_refused():
    atlas = volume(VALUES[:3, :3, :3].repeat(6, 0).repeat(6, 1).repeat(6, 2))
    with pytest.raises(ValueError, match="as_labels"):
        xvox.fuse([atlas, atlas])


def test_poses_keep_their_times_and_channels():
    values = np.random.default_rng(0).random((2, 3, 1, 4, 9)) * (1 + 1j)
    poses = [
        xvox.create_voxeldata(
            values[..., x : x + 6],
            dims=("channel", "time", *"kji"),
            voxel_to_world=OBLIQUE @ shifted(x=x),
            time=np.arange(3) + x / 8,
        ).assign_coords(channel=["a", "b"])
        for x in (0, 3)
    ]
    fused = xvox.fuse(xvox.stack_poses(poses))
    assert_array_equal(fused, values)
    assert (fused.dims, list(fused.channel)) == (poses[0].dims, ["a", "b"])
    assert_allclose(fused.time, [0, 1, 2])
    with pytest.raises(ValueError, match="different time coordinates"):
        xvox.fuse(poses)
    with pytest.raises(ValueError, match="different channel coordinates"):
        xvox.fuse([poses[0], poses[0].isel(channel=[1, 0])])
    with pytest.raises(ValueError, match="same dimensions"):
        xvox.fuse([poses[0], poses[0].isel(time=0)])


def test_vectors_turn_with_the_frame():
    def field(vector, matrix, orientation):
        values = np.broadcast_to(np.reshape(vector, (3, 1, 1, 1)), (3, 2, 2, 4))
        da = xvox.create_voxeldata(
            values, dims=("component", *"kji"), voxel_to_world=matrix, orientation=orientation
        )
        attrs = {"kind": "vector", "frame": "world"}
        return da.assign_coords(component=xr.Variable("component", range(3), attrs))

    in_lps = field([-1.0, -2, 3], np.diag([1, -1, -1, 1]) @ shifted(x=2), "LPS")
    fused = xvox.fuse([field([1.0, 2, 3], np.eye(4), "RAS"), in_lps])
    assert_allclose(fused.values.reshape(3, -1).T, [[1, 2, 3]] * 24)


def test_metadata_is_kept_only_if_it_holds_for_all():
    first = row(
        1, 0, orientation=None, units=None, attrs={"scanner": "A", "tile": 1}
    ).assign_coords(well=1)
    second = row(1, 5, units="um", attrs={"scanner": "A", "tile": 2}).assign_coords(well=2)
    fused = xvox.fuse([first, second])
    assert fused.attrs == {"scanner": "A"}
    assert "well" not in fused.coords
    assert fused.vox.orientation == second.vox.orientation


def test_real_tiles_keep_their_world_and_their_doubt(shared):
    def open_halves(path):
        return [xvox.open(shared / "corpus" / path).isel(k=cut) for cut in np.s_[:50, 40:]]

    def has_doubt(da):
        return bool(get_index(da).frame.evidence.doubts)

    halves = open_halves("nifti/avg152T1_LR_nifti.nii.gz")
    fused = xvox.fuse(halves)
    assert_array_equal(fused, np.concatenate([halves[0][:40], halves[1]]))
    assert fused.attrs["sform_code"] == halves[0].attrs["sform_code"]
    assert not has_doubt(fused)
    doubtful = open_halves("analyze/avg152T1.hdr")[1].squeeze()
    assert has_doubt(xvox.fuse([halves[0], doubtful]))
    assert has_doubt(doubtful.vox.smooth(4))


def test_a_block_computes_only_the_tiles_under_it(small_blocks):
    def fail(block):
        raise OSError("This tile was read.")

    broken = row(0, 500, 100).chunk()
    broken = broken.copy(data=dask.array.map_blocks(fail, broken.data, meta=broken.data._meta))
    fused = xvox.fuse([row(1, 0, 100), broken])
    assert_array_equal(fused[..., :100], 1)
    with pytest.raises(OSError, match="was read"):
        fused.compute()


def test_the_finest_tile_gives_the_grid():
    fine = volume(np.full((4, 6, 4), 3.0), affine((0.5,) * 3, (-0.25, -0.25, 1.75)))
    fused = xvox.fuse([row(1, 0, 2), fine])
    assert_array_equal(fused, np.broadcast_to([1] * 4 + [3] * 4, (4, 6, 8)))


def test_like_gives_the_grid():
    like = WHOLE[1:4, 10:2:-1, :5]
    fused = xvox.fuse([WHOLE[cut] for cut in CUTS], like=like)
    xr.testing.assert_equal(fused, like)


def test_bad_input():
    for tiles, options, message in [
        ([], {}, "at least one tile"),
        ([WHOLE[:0]], {}, "no voxels"),
        ([WHOLE], {"blend": "cosine"}, "blend must be"),
        ([WHOLE * 1j], {"blend": "max"}, "no maximum"),
        ([WHOLE[[0, 1, 3]]], {}, "regular grid"),
        ([row(1, 0)], {"like": row(1, 50)}, "No tile overlaps"),
        ([row(1, 0), volume(VALUES, shifted(1e6, 1e6, 1e6))], {}, "Check their units"),
        ([row(1, 0, attrs={"units": unit}) for unit in ("HU", "SUV")], {}, "one unit"),
    ]:
        with pytest.raises(ValueError, match=message):
            xvox.fuse(tiles, **options)


def test_a_tile_without_a_unit_does_not_stop_the_others_from_being_converted():
    tile = volume(VALUES[:2, :2, :2] * 1.0, units="mm")
    bare = volume(tile.values, np.diag([1.0, -1, -1, 1]), "LPS", units=None)
    fused = xvox.fuse([bare, tile, tile.vox.affine.convert_units("um")])
    assert (fused.shape, fused.z.units) == ((2, 2, 2), "mm")


def test_two_channels_are_not_blended():
    dyes = WHOLE.expand_dims(channel=["red", "green"])
    with pytest.raises(ValueError, match="different channel"):
        xvox.fuse([dyes[0], dyes[1]])
