"""A voxel never moves silently."""

import copy
import pickle
import tracemalloc

import dask.array
import numpy as np
import pytest
import xarray as xr
from dask.base import tokenize
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.volumes import OBLIQUE, STORAGES, affine, dense_world, numbered, volume, world_of

SHAPE = (4, 5, 6)
TRUTH = dense_world(SHAPE, OBLIQUE).reshape(-1, 3)


def assert_voxels_in_place(da, truth=TRUTH):
    """Each value is the number of the voxel that it came from."""
    for column, axis in enumerate("zyx"):
        claimed = da[axis].variable.set_dims(da.sizes).values
        assert_allclose(claimed, truth[da.values.astype(int), column], atol=1e-9)


@given(data=st.data())
def test_chains_of_crops_strides_and_flips_leave_voxels_where_they_were(data):
    da = volume(numbered(SHAPE), OBLIQUE)
    for _ in range(3):
        cuts = {dim: data.draw(st.slices(size), label=dim) for dim, size in da.sizes.items()}
        if not da.isel(cuts).size:
            continue
        da = da.isel(cuts).transpose(*data.draw(st.permutations("kji")))
        assert_voxels_in_place(da)
        ordered = xvox.ensure_voxeldata(da)
        positions = np.moveaxis(np.indices(ordered.shape), 0, -1)
        steps = positions * [da.vox.spacing[dim] for dim in "kji"]
        rebuilt = [da.vox.origin[axis] for axis in "zyx"] + steps @ da.vox.direction.T
        assert_allclose(rebuilt, TRUTH[ordered.values], atol=1e-9)


def points(*positions):
    return xr.DataArray(list(positions), dims="point")


KEEPS_GEOMETRY = {
    "scalar": lambda da: da.isel(j=2),
    "all scalar": lambda da: da.isel(k=1, j=2, i=-1),
    "list": lambda da: da.isel(i=[4, 0, 1], k=[3, 1]),
    "mask": lambda da: da.isel(i=da.i > 2),
    "pointwise": lambda da: da.isel(k=points(0, 3), i=points(5, 1)),
    "sel": lambda da: da[:, :, 2:].sel(i=slice(3, 4), k=2),
    "sortby": lambda da: da.sortby("j", ascending=False),
    "squeeze": lambda da: da[1:2].squeeze(),
    "expand again": lambda da: da.isel(k=1).expand_dims("k")[:, 1:],
    "roll": lambda da: da.roll(i=2, roll_coords=True),
    "arithmetic": lambda da: (da + da) / 2,
    "where": lambda da: da.where(da.x < 1e9),
    "chunk": lambda da: da.chunk(2).compute(),
    "pickle": lambda da: pickle.loads(pickle.dumps(da[::-1])),
    "deepcopy": copy.deepcopy,
    "concat": lambda da: xr.concat([da, da.copy()], "run").mean("run"),
    "dataset": lambda da: da.to_dataset(name="v").isel(i=slice(1, None))["v"],
    "apply_ufunc": lambda da: xr.apply_ufunc(np.abs, da),
}


@pytest.mark.parametrize("name", KEEPS_GEOMETRY)
def test_operations_that_keep_the_geometry(name):
    result = KEEPS_GEOMETRY[name](volume(numbered(SHAPE), OBLIQUE))
    assert isinstance(result.xindexes["z"], xvox.VoxelToWorldIndex)
    assert_voxels_in_place(result)


@pytest.mark.parametrize(
    "operation",
    [
        lambda da: da.mean("k"),
        lambda da: da.coarsen(i=2).mean(),
        lambda da: da.pad(i=1),
        lambda da: da.stack(space=["k", "j", "i"]),
        lambda da: da.interp(i=[0.5, 1.5]),
        lambda da: da.isel(k=points(0, 3), i=points(5, 1)),
        lambda da: da.swap_dims(i="column"),
    ],
)
def test_where_the_grid_is_gone_vox_says_so(operation):
    result = operation(volume(numbered(SHAPE), OBLIQUE))
    with pytest.raises(ValueError, match="not a VoxelData array"):
        _ = result.vox.origin


@pytest.mark.parametrize(
    "operation",
    [
        lambda da: da.assign_coords(i=da.i + 10),
        lambda da: da.reindex(i=[5, 4, 3, 2, 1, 0]),
        lambda da: da.rename(x="lateral"),
        lambda da: da.rename(i="column"),
    ],
)
def test_relabelling_behind_the_geometrys_back_is_refused(operation):
    with pytest.raises(ValueError, match=r"corrupt|conflicting|needs these names"):
        operation(volume(numbered(SHAPE), OBLIQUE))


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"units": "um"}, "units are 'mm' and 'um'"),
        ({"orientation": "LPS"}, "right-to-left"),
        ({"matrix": affine(origin=(-7, 10, 3.6))}, "affines differ"),
    ],
)
def test_arrays_in_different_places_do_not_combine(other, cause):
    with pytest.raises(ValueError, match=cause):
        volume(numbered(SHAPE), affine()) + volume(numbered(SHAPE), **{"matrix": affine()} | other)


def test_grids_are_compared_in_voxels_not_in_units():
    fine, coarse = (volume(numbered(SHAPE), np.diag([s, s, s, 1]), units="m") for s in (4e-9, 8e-9))
    with pytest.raises(ValueError, match="affines differ"):
        fine + coarse
    rounded = volume(numbered(SHAPE), OBLIQUE.astype(np.float32))
    assert (volume(numbered(SHAPE), OBLIQUE) - rounded).values.max() == 0


@pytest.mark.parametrize(("order", "signs"), STORAGES[::5])
def test_terms_follow_flips_with_no_bookkeeping(order, signs):
    matrix = np.eye(4)[:, [*order, 3]]
    da = volume(numbered(SHAPE), matrix)[tuple(slice(None, None, sign) for sign in signs)]
    ends = [("inferior", "superior"), ("posterior", "anterior"), ("left", "right")]
    expected = ["-to-".join(ends[row][::sign]) for row, sign in zip(order, signs, strict=True)]
    assert da.vox.orientation == dict(zip("kji", expected, strict=True))


def test_uneven_labels_have_no_spacing_and_shuffled_ones_no_term():
    da = volume(numbered(SHAPE))
    assert da.isel(i=[0, 1, 3]).vox.spacing["i"] is None
    assert "i" not in da.isel(i=[0, 3, 1]).vox.orientation


class TestWorldSelection:
    da = volume(numbered(SHAPE), np.diag([2, -1, 0.1, 1]))

    def test_slices_include_both_ends_despite_rounding(self):
        assert_array_equal(self.da.sel(x=slice(0.1, 0.3)).i, [1, 2, 3])
        assert_array_equal(self.da.sel(y=slice(-1, -3)).j, [1, 2, 3])
        assert_array_equal(self.da[:, :, ::-1].sel(x=slice(0.3, 0.1)).i, [3, 2, 1])

    def test_points_match_exactly_or_by_nearest(self):
        assert self.da.sel(z=4, y=-3, x=0.3) == numbered(SHAPE)[2, 3, 3]
        assert self.da.sel(z=4.9, method="nearest").k == 2
        with pytest.raises(KeyError, match="nearest"):
            self.da.sel(z=4.9)

    @pytest.mark.parametrize("z", [-1.1, 7.1, np.nan])
    def test_a_point_outside_is_neither_wrapped_nor_clamped(self, z):
        with pytest.raises(KeyError, match="from 0 to 6"):
            self.da.sel(z=z, method="nearest")


@pytest.mark.slow
def test_a_huge_array_builds_no_dense_coordinates():
    tracemalloc.start()
    try:
        da = volume(dask.array.zeros((4096,) * 3, dtype="u1", chunks=1024), OBLIQUE)
        part = (da[10:, ::-2] + 1).chunk({"k": 512})
        for render in (repr, xr.DataArray._repr_html_):
            assert "VoxelToWorldIndex" in render(part)
        assert tokenize(da) == tokenize(pickle.loads(pickle.dumps(da))) != tokenize(da[1:])
        assert xr.concat([part, part.copy()], "run").sizes["run"] == 2
        assert da.where(da.x > 0).chunks is not None
        assert_allclose(part.z[5, 0, 7], OBLIQUE[0] @ [15, 4095, 7, 1])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**28  # one dense coordinate is 2**39 bytes


def test_computing_leaves_coordinates_lazy():
    da = volume(dask.array.zeros((64,) * 3), OBLIQUE).chunk(32).compute()
    assert not isinstance(da.z.data, np.ndarray)
    assert_allclose(world_of(da), dense_world(da.shape, OBLIQUE))
