"""What xarray's own operations do with a VoxelData array."""

import tracemalloc
import warnings

import dask.array
import numpy as np
import pytest
import xarray as xr
from dask.base import tokenize
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.volumes import (
    OBLIQUE,
    REFUSES_DROP,
    affine,
    assert_in_place,
    dense_world,
    numbered,
    places,
    posed,
    shifted,
    volume,
)

TIMES = np.add.outer([0.0, 1, 2, 3], [0, 0.25, 0.5])
DIFFERENT = {"coords": "different", "compat": "equals"}


def series(matrix):
    values = numbered((4, 4, 5, 6), "float64")
    return xvox.create_voxeldata(values, dims=("time", *"kji"), voxel_to_world=matrix, dt=1)


@pytest.fixture(params=["aligned", "oblique", "posed"])
def da(request):
    if request.param == "posed":
        return posed([0, 4, 8], (4, 5, 6), times=TIMES)
    return series(affine() if request.param == "aligned" else OBLIQUE)


SAME_PLACES = {
    "drop_sel": lambda da: da.drop_sel(i=[1, 2]),
    "drop_isel": lambda da: da.drop_isel(k=0),
    "drop": lambda da: da.isel(k=1, drop=True),
    "one voxel": lambda da: xvox.ensure_voxeldata(da.isel(k=1, j=2, i=3, drop=not REFUSES_DROP)),
    "where, drop": lambda da: da.where(da.i > 2, drop=True),
    "with a crop": lambda da: (da + da.isel(i=slice(1, 4), k=slice(2))) / 2,
    "with a flip": lambda da: (da + da.isel(j=slice(None, None, -1))) / 2,
    "with a stride": lambda da: (da.isel(i=slice(1, None)) + da.isel(i=slice(0, 6, 2))) / 2,
    "outer join": lambda da: xr.align(da[..., :2], da[..., 4:], join="outer")[1],
    "left join": lambda da: xr.align(da[..., ::-1], da[..., 4:], join="left")[1],
    "reindex_like": lambda da: da[..., 1:3].reindex_like(da),
    "combine_first": lambda da: da[..., :4].combine_first(da[..., 3:]),
    "concat crops": lambda da: xr.concat([da[..., 3:], da[..., :2]], "i"),
    "concat planes": lambda da: xr.concat([da.isel(k=n) for n in (0, 1, 3)], "k", **DIFFERENT),
    "concat time": lambda da: xr.concat([da[:2], da[2:]], "time"),
    "groupby map": lambda da: da.groupby("k").map(lambda part: part),
    "merge": lambda da: xr.merge([da.rename("a"), da.rename("b").copy()])["b"],
    "shift time": lambda da: da.shift(time=1),
    "rolling": lambda da: da.rolling(time=2).max(),
    "quantile": lambda da: da.quantile(0, "time"),
    "groupby time": lambda da: da.groupby(xr.DataArray([0, 0, 1, 1], dims="time", name="g")).min(),
    "stack": lambda da: da.stack(space=[*"kji"]).min("time").vox.restore_geometry(da),
    "unstack": lambda da: da[..., ::-1].stack(space=[*"kji"]).unstack().vox.restore_geometry(da),
    "masked stack": lambda da: da.stack(space=[*"kji"])[..., 7:40].vox.restore_geometry(da),
    "coarsen time": lambda da: da.coarsen(time=2).min().vox.restore_geometry(da),
    "broadcast": lambda da: da.min("time").broadcast_like(da).vox.restore_geometry(da),
    "pad": lambda da: da[..., 1::2].pad(i=(2, 1)).vox.restore_geometry(da),
    "no labels": lambda da: xr.DataArray(da.values, dims=da.dims).vox.restore_geometry(da),
}


@pytest.mark.slow
@pytest.mark.parametrize("lazy", [False, True], ids=["numpy", "dask"])
@pytest.mark.parametrize("name", SAME_PLACES)
def test_every_voxel_keeps_its_place(da, name, lazy):
    with warnings.catch_warnings():
        # xarray announces new defaults for concat whenever a scalar coordinate differs.
        warnings.filterwarnings("ignore", "In a future version of xarray", FutureWarning)
        if name == "drop" and REFUSES_DROP:
            with pytest.raises(ValueError, match="cannot remove coordinate"):
                SAME_PLACES[name](da)
            return
        result = SAME_PLACES[name](da.chunk(time=-1, k=2) if lazy else da)
    assert_in_place(result, da)
    assert result.vox.affine.units == "mm"
    assert (result.chunks is not None) == (lazy and name != "no labels")


@pytest.mark.skipif(not REFUSES_DROP, reason="Before 2026.12, xarray keeps the labels")
def test_a_voxel_whose_labels_were_all_dropped_is_given_no_place():
    da = series(OBLIQUE)
    bare = da.isel(k=1, j=2, i=3, drop=True)
    assert list(bare.coords) == ["time"]
    assert_array_equal(bare, da.values[:, 1, 2, 3])
    with pytest.raises(ValueError, match="its voxels have no place"):
        xvox.ensure_voxeldata(bare)


@pytest.mark.parametrize(
    "operation",
    [
        lambda da: da.cumsum("k"),
        lambda da: da.astype("u1"),
        lambda da: xr.zeros_like(da),
        lambda da: da.differentiate("k"),
        lambda da: da.expand_dims(run=2).isel(run=0),
        lambda da: da.dot(xr.DataArray(np.ones(4), dims="time")),
        lambda da: da - da.isel(k=0).variable,
        lambda da: da - da.mean("k"),
        lambda da: da - da.isel(time=0),
        lambda da: xr.where(da.x > 0, da, 0),
    ],
)
def test_new_values_stay_on_the_grid(da, operation):
    result = operation(da)
    assert_array_equal(result.vox.affine.voxel_to_world, da.vox.affine.voxel_to_world)
    assert result.z.variable.transpose(*da.z.dims).equals(da.z.variable)


@pytest.mark.parametrize(
    "operation", [lambda da: da.coarsen(i=2, k=4).mean(), lambda da: da.interp(j=[0.5, 1, 1.5])]
)
def test_fractional_labels_are_folded_into_the_affine(operation):
    da = volume(dense_world((4, 5, 6), OBLIQUE)[..., 1], OBLIQUE)
    result = operation(da).vox.restore_geometry(da)
    assert_allclose(result.values, result.y.values)
    assert result.vox.orientation == da.vox.orientation


def test_map_blocks_names_its_way_round():
    da = series(OBLIQUE).chunk(k=2)
    with pytest.raises(TypeError, match=r"drop_vars.*restore_geometry"):
        da.map_blocks(np.abs)
    result = da.drop_vars([*"kjizyx"]).map_blocks(np.abs).vox.restore_geometry(da)
    assert_in_place(result, da)


def test_stacking_copies_no_voxel_and_gives_a_table_world_columns():
    da = series(OBLIQUE).rename("value")
    stacked = da.stack(space=[*"kji"])
    assert np.shares_memory(stacked.values, da.values)
    assert_allclose(stacked.to_dataframe()[[*"zyx"]], places(da).reshape(-1, 3))
    assert da[..., 2:].to_dataframe().loc[(1.0, 2, 3, 4), "value"] == da.values[1, 2, 3, 4]


def test_poses_concatenate_with_their_affines_times_and_spaces():
    lab = np.array([shifted(x=n) for n in range(3)])
    da = posed([0, 2, 4], times=TIMES, attrs={"affines": {"lab": lab}})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "In a future version of xarray", FutureWarning)
        scalars = xr.concat([da.isel(pose=n) for n in range(3)], "pose", **DIFFERENT)
    runs = xr.concat([xvox.ensure_voxeldata(da[:, :1]), da[:, 1:]], "pose")
    for result in (scalars, runs):
        assert_in_place(result, da)
        assert_array_equal(result.vox.affine.spaces["lab"], lab)
        xr.testing.assert_identical(xvox.ensure_voxeldata(result), da)


def test_selections_of_poses_align():
    da = posed([0, 2, 4])
    assert_in_place((da[[2, 0]] + da[1:]) / 2, da)
    assert_in_place(xr.align(da[:1], da[2:], join="outer")[1], da)


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda da: da - da.isel(k=0), r"only one of them extends along k.*b\.variable"),
        (lambda da: da.isel(k=1) - da.isel(k=0), r"k=1 and k=0.*b\.variable"),
        (lambda da: da + da.vox.affine.apply(shifted(x=1)), "affines differ.*resample_like"),
        (lambda da: da[..., 1:] + da[..., 1:].vox.reindex_voxels(), "affines differ"),
        (lambda da: xr.concat([da, da.vox.affine.set_units("um")], "run"), "'mm' and 'um'"),
        (lambda da: xr.concat([da, da.vox.affine.apply(shifted(1))], "k"), "affines differ"),
        (lambda da: xr.concat([da[..., :2, 1:], da[..., 2:, :]], "j"), "Select the same i"),
        (lambda da: da.reindex(i=[1, 0]), "conflicting"),
    ],
)
def test_refusals_name_the_remedy(da, operation, message):
    with pytest.raises(ValueError, match=message):
        operation(da)


def test_per_pose_times_are_not_mixed_up():
    da = posed([0, 2, 4], times=TIMES)
    with pytest.raises(ValueError, match=r"isel\(pose=0\)"):
        da.sel(time=1.25)
    assert da.isel(pose=1).sel(time=1.25).values.min() == da[1, 1].values.min()
    with pytest.raises(ValueError, match="different timestamps"):
        da[:2] + da[2:]
    with pytest.raises(ValueError, match="conflicting"):
        da.reindex(pose=[2, 1, 0])


def test_what_one_array_does_not_know_is_taken_from_the_other():
    known, unknown = (
        volume(numbered((2, 3, 4))),
        volume(numbered((2, 3, 4)), None, None, units=None),
    )
    for total in (known + unknown, unknown + known):
        assert (total.vox.orientation, total.vox.affine.units) == (known.vox.orientation, "mm")


def test_equality_and_tokens_see_units_anatomy_and_spaces():
    def make(**options):
        return volume(numbered((2, 3, 4)), **{"matrix": OBLIQUE} | options)

    lab = {"affines": {"lab": shifted(1)}}
    assert make(attrs=lab).identical(make(attrs=lab))
    assert make().equals(make(matrix=OBLIQUE.astype("f4")))
    assert tokenize(make()) == tokenize(make()) != tokenize(make(attrs=lab).drop_attrs(deep=False))
    for other in (make(units="um"), make(orientation="LPS"), make(matrix=OBLIQUE @ shifted(0.01))):
        assert not make().equals(other)
        assert tokenize(make()) != tokenize(other)


@pytest.mark.parametrize("dims", [None, "k", ("j", "i"), "pose"])
@pytest.mark.parametrize("reduction", ["min", "max", "mean"])
def test_reductions_of_a_coordinate_equal_the_dense_ones(reduction, dims):
    da = posed([0, 7, 3])[..., [3, 0, 1]]
    dense = xr.DataArray(places(da)[..., 1], dims=da.dims)
    assert_allclose(getattr(da.y, reduction)(dims), getattr(dense, reduction)(dims))


def peak_bytes(operation):
    operation()  # so that imports do not count
    tracemalloc.start()
    try:
        operation()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "operation",
    [
        lambda da: da.z.equals(da.vox.reindex_voxels().z),
        lambda da: da.z.max().item(),
        lambda da: da.where(da.x > 3),
        lambda da: xr.concat([da, da.vox.affine.apply(np.eye(4))], "run"),
        lambda da: xr.concat([da[:50], da[50:]], "k"),
        lambda da: da + da[5:],
        lambda da: da.vox.affine.reindex_voxels_like(da),
    ],
)
def test_no_dense_coordinate_is_built(operation):
    da = volume(dask.array.ones((128,) * 3, dtype="u1", chunks=64), OBLIQUE)
    assert peak_bytes(lambda: operation(da)) < da.size * 8 / 2  # half of one coordinate


def test_computing_takes_less_than_three_times_the_voxels():
    da = volume(dask.array.ones((128,) * 3, dtype="u1", chunks=64) + 1, OBLIQUE)
    assert peak_bytes(da.compute) < 3 * da.nbytes


def test_comparing_a_coordinate_slab_by_slab_equals_the_dense_result():
    da = volume(np.zeros((50, 60, 70), "u1"), OBLIQUE)
    world = dense_world(da.shape, OBLIQUE)
    assert_array_equal(da.x > da.y + 0.01, world[..., 2] > world[..., 1] + 0.01)


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_padding_that_repeats_labels_is_not_put_back_in_the_wrong_place(mode):
    da = volume(numbered((3, 4, 5)), OBLIQUE)
    padded = da.pad(i=2, mode=mode)
    with pytest.raises(ValueError, match="labels repeat"):
        padded.vox.restore_geometry(da)
    relabelled = padded.drop_vars(list("zyx")).assign_coords(i=np.arange(-2, 7))
    assert_in_place(relabelled.vox.restore_geometry(da).isel(i=slice(2, 7)), da)


def test_geometry_is_not_restored_from_another_array():
    da, other = (volume(numbered((4, 4, 6)), matrix) for matrix in (OBLIQUE, shifted(x=3)))
    for lost in (da.coarsen(i=2).mean(), da.stack(space=list("kji"))):
        with pytest.raises(ValueError, match="where the reference has"):
            lost.vox.restore_geometry(other)


def test_timing_comes_back_from_a_stack_as_it_was():
    da = posed([0, 2, 4], times=TIMES)
    for one, dims in ((da, ["pose", *"kji"]), (xvox.consolidate_poses(da), list("kji"))):
        back = one.stack(space=dims).vox.restore_geometry(one)
        xvox.validate_voxeldata(back)
        assert back.equals(one)


def test_a_dataset_takes_a_new_variable_by_merging():
    da = volume(numbered((3, 4, 5)), OBLIQUE)
    assert_in_place(xr.Dataset({"a": da * 2}).merge(da.rename("b"))["b"], da)
