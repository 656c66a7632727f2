"""Random chains of operations move no voxel, name no wrong side and leave no stale level.

The twin is dense: for each voxel its value and its place in RAS millimetres, in plain NumPy. The
stored value is a linear function of position, so a level shows by its values where it is.
"""

import pickle

import numpy as np
import pytest
import xarray as xr
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from numpy.testing import assert_allclose

import xvox
from support.volumes import affine, dense_world, places, volume
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid, make_stored_array

SHAPE = (6, 8, 72)  # long enough for levels to be derived
SLOPE = np.array([3.0, -7, 0.5])
SIDES = [("inferior", "superior"), ("posterior", "anterior"), ("left", "right")]
dims = st.sampled_from("kji")


class InMemory:
    def __init__(self, values):
        self.values, self.shape, self.dtype = values, values.shape, values.dtype
        self.chunks = (4, 4, 16)

    def read(self, box):
        return self.values[box]


class Chain(RuleBasedStateMachine):
    @initialize(degrees=st.sampled_from([(0, 0, 0), (9, -6, 4)]), shear=st.sampled_from([0, 0.2]))
    def open(self, degrees, shear):
        fine = affine((2, 1.5, 1), degrees=degrees, shear=shear)
        coarse = fine @ affine((2, 2, 2), (0.5, 0.5, 0.5))
        self.world = dense_world(SHAPE, fine)
        self.values, self.gain, self.offset = self.world @ SLOPE, 1.0, 0.0
        halved = dense_world([size // 2 for size in SHAPE], coarse) @ SLOPE
        levels = StoredLevel(InMemory(self.values), fine), StoredLevel(InMemory(halved), coarse)
        self.da = volume(
            make_stored_array(StoredPyramid(levels)), fine, attrs={"affines": {"start": np.eye(4)}}
        )
        self.to_ras, self.start = np.eye(4), self.world

    def each(self, change):
        self.values, self.world, self.start = map(change, (self.values, self.world, self.start))

    def take(self, dim, positions):
        self.each(lambda one: one[(*[slice(None)] * "kji".index(dim), positions)])

    def revalue(self, da, gain, offset):
        self.da, self.values = da, self.values * gain + offset
        self.gain, self.offset = self.gain * gain, self.offset * gain + offset

    @rule(
        dim=dims, start=st.integers(0, 2), stop=st.integers(0, 2), step=st.sampled_from([1, -1, 2])
    )
    def cut(self, dim, start, stop, step):
        if self.da.sizes[dim] > start + stop:
            for cut in (slice(start, self.da.sizes[dim] - stop), slice(None, None, step)):
                self.da = self.da.isel({dim: cut})
                self.take(dim, cut)

    @rule(dim=dims)
    def drop_a_label(self, dim):
        if self.da.sizes[dim] > 3:
            self.take(dim, np.delete(np.arange(self.da.sizes[dim]), 1))
            self.da = self.da.drop_sel({dim: self.da[dim].values[1]})

    @rule(dim=dims, scalar=st.booleans())
    def align_with_a_part(self, dim, scalar):
        if scalar and dim != "i":
            self.da = xvox.ensure_voxeldata(self.da.isel({dim: -1}))
            self.take(dim, [-1])
        elif self.da.sizes[dim] > 1:
            self.da, _ = xr.align(self.da, self.da.isel({dim: slice(None, 0, -1)}))
            self.take(dim, slice(1, None))

    @rule(dim=dims)
    def split_and_concatenate(self, dim):
        if self.da.sizes[dim] > 1:
            self.da = xr.concat([self.da[{dim: [0]}], self.da[{dim: slice(1, None)}]], dim)

    @rule(code=st.sampled_from(["RAS", "LPS", "SAR", "PIL", "ALS"]))
    def reorient(self, code):
        before = self.da.vox.orientation
        self.da = self.da.vox.reorient(code)
        terms = list(self.da.vox.orientation.values())
        assert [term.split("-")[-1][0].upper() for term in terms] == list(code[::-1])
        pairs = [set(before[dim].split("-")) for dim in "kji"]
        order = [pairs.index(set(term.split("-"))) for term in terms]
        flips = [n for n, old in enumerate(order) if before["kji"[old]] != terms[n]]
        self.each(lambda one: np.flip(one.transpose(*order, *range(3, one.ndim)), flips))

    @rule(axis=st.sampled_from("zyx"))
    def crop_off_a_side(self, axis):
        along = places(self.da)[..., "zyx".index(axis)]
        limit = np.quantile(along, 0.1, method="lower")
        found = np.argwhere(along >= limit - 1e-3 * min(self.voxel_sizes()))
        self.da = self.da.vox.crop(**{axis: (limit, None)})
        self.each(lambda one: one[tuple(map(slice, found.min(0), found.max(0) + 1))])

    def voxel_sizes(self):
        return np.linalg.norm(self.da.vox.affine.voxel_to_world[:3, :3], axis=0)

    @rule(units=st.sampled_from(["um", "mm", "m"]))
    def convert_units(self, units):
        millimetres = {"um": 1e-3, "mm": 1, "m": 1e3}
        ratio = millimetres[units] / millimetres[self.da.vox.affine.units]
        self.da = self.da.vox.affine.convert_units(units)
        self.to_ras = self.to_ras @ np.diag([ratio, ratio, ratio, 1])

    @rule()
    def switch_between_ras_and_lps(self):
        mirror, code = np.diag([1, -1, -1, 1]), "LPS" if self.to_ras[2, 2] > 0 else "RAS"
        self.da, self.to_ras = (
            self.da.vox.affine.apply(mirror, orientation=code),
            self.to_ras @ mirror,
        )

    @rule(signs=st.sampled_from([(1, 1, 1), (1, 1, -1)]))
    def move_the_subject(self, signs):
        motion = affine(signs, (1, 2, 3))
        self.da = self.da.vox.affine.apply(np.linalg.solve(self.to_ras, motion @ self.to_ras))
        self.world = self.world @ motion[:3, :3].T + motion[:3, 3]

    @rule(
        harmless=st.sampled_from(
            [
                lambda da: da.chunk(k=1, i=5),
                lambda da: da.copy(),
                lambda da: pickle.loads(pickle.dumps(da)),
                lambda da: xvox.ensure_voxeldata(da.transpose("i", "k", "j")),
                lambda da: da.compute(),
                lambda da: da.stack(space=[*"kji"]).vox.restore_geometry(da),
                lambda da: da.vox.resample_like(da, smooth=False),
                lambda da: da.vox.set_orientation(**da.vox.orientation),
            ]
        )
    )
    def change_nothing(self, harmless):
        self.da = harmless(self.da)

    @precondition(lambda self: None not in self.da.vox.spacing.values())
    @rule()
    def reindex(self):
        self.da = self.da.vox.reindex_voxels()

    @rule(how=st.sampled_from(["times", "where", "copy", "in place", "assign", "map_levels"]))
    def change_values(self, how):
        da = self.da.copy()
        if how == "in place":
            da *= 2
        elif how == "assign":
            da[...] = self.values * 2
        else:
            da = {
                "times": lambda: da + da,
                "where": lambda: da.where(da.x > 1e12, self.values * 2),
                "copy": lambda: da.copy(data=self.values * 2),
                "map_levels": lambda: da.vox.map_levels(lambda block: block * 2),
            }[how]()
        self.revalue(da + 100 if how == "times" else da, 2, 100 * (how == "times"))

    @invariant()
    def voxels_are_where_the_twin_has_them(self):
        assert_allclose(self.da.values, self.values, atol=1e-6)
        assert_allclose(places(self.da) @ self.to_ras[:3, :3].T, self.world, atol=1e-6)
        assert_allclose(places(self.da.vox.affine.apply("start")), self.start, atol=1e-6)

    @invariant()
    def terms_say_which_way_the_twin_runs(self):
        for axis, dim in enumerate("kji"):
            if self.values.shape[axis] > 1:
                way = np.diff(self.world, axis=axis)[0, 0, 0]
                row = np.abs(way).argmax()
                assert self.da.vox.orientation[dim] == "-to-".join(
                    SIDES[row][:: int(np.sign(way[row]))]
                )

    @invariant()
    def levels_show_the_present_values_in_their_place(self):
        if None in self.da.vox.spacing.values():
            return
        for level in self.da.vox.levels[1:]:
            expected = places(level.vox.affine.apply("start")) @ SLOPE * self.gain + self.offset
            # A last voxel that overhangs the array is not centred on what it averages.
            inner = tuple(slice(-1 if size > 1 else None) for size in level.shape)
            assert_allclose(level.values[inner], expected[inner], atol=1e-6)


TestChain = pytest.mark.slow(Chain.TestCase)
TestChain.settings = settings(max_examples=30, stateful_step_count=12)
