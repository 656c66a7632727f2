"""Poses, their timing, and the options of validation."""

import dask.array
import numpy as np
import pytest
import xarray as xr
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import interp1d

import xvox
from support.volumes import OBLIQUE, affine, assert_in_place, numbered, posed, shifted, volume

TIMES = np.add.outer([0.0, 1, 2, 3], [0, 0.5, 0.25])
DURATION = "volume_acquisition_duration"
METHODS = ["linear", "nearest", "nearest-up", "zero", "slinear", "quadratic", "cubic"]


@pytest.mark.parametrize("times", [None, TIMES, np.arange(4.0)])
def test_stacking_undoes_selecting(times):
    lab = np.array([shifted(x=n) for n in range(3)])
    da = posed([0, 4, 2], times=times, attrs={"affines": {"lab": lab, "atlas": OBLIQUE}})
    xr.testing.assert_identical(xvox.stack_poses(da.isel(pose=n) for n in range(3)), da)


def test_durations_may_differ_by_rounding_only():
    def record(start, dt):
        values, time = numbered((2, 1, 3, 4)), start + np.array([0, dt])
        dims = ("time", *"kji")
        return xvox.create_voxeldata(values, dims=dims, voxel_to_world=shifted(z=start), time=time)

    first, second = record(0, 1), record(0.4, 1)
    assert first.time.attrs[DURATION] != second.time.attrs[DURATION]
    assert xvox.stack_poses([first, second]).time.attrs == first.time.attrs
    with pytest.raises(ValueError, match=DURATION):
        xvox.stack_poses([first, record(0.4, 1.001)])


def test_crops_stack_as_poses_in_their_own_places():
    da = volume(numbered((6, 3, 4)), OBLIQUE)
    stacked = xvox.stack_poses([da[4:], da[1::-1]], pose=[3, 7])
    assert_in_place(stacked, da)
    assert stacked.pose.values.tolist() == [3, 7]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (volume(numbered((2, 3, 5))), "one shape"),
        (volume(numbered((2, 3, 4)), units="um"), "'mm' and 'um'"),
        (volume(numbered((2, 3, 4)), orientation="LPS"), "right-to-left"),
        (volume(numbered((2, 3, 4)), affine()), "different voxel sizes"),
    ],
)
def test_unlike_arrays_do_not_stack(other, message):
    with pytest.raises(ValueError, match=message):
        xvox.stack_poses([volume(numbered((2, 3, 4))), other])


@pytest.mark.parametrize("offsets", [[0, 2, 4], [4, 0, 2], [0, 1 / 3, 2 / 3]])
@pytest.mark.parametrize("storage", [{}, {"j": slice(None, None, -2), "i": [0, 1, 3]}])
def test_consolidating_moves_no_voxel(offsets, storage):
    whole = posed(offsets, times=TIMES, name="scan")
    result = xvox.consolidate_poses(whole.isel(storage).expand_dims(run=2).chunk())
    assert (result.dims, result.name) == (("run", "time", "k", "j", "i"), "scan")
    assert result.chunks is not None
    assert_in_place(result, whole)
    xvox.validate_voxeldata(result, allow_pose=False)
    poses = result.values[0, :, :, 0, 0].astype(int) // 24 % 3
    assert_array_equal(result.slice_time, np.take_along_axis(TIMES, poses, axis=1))


def test_one_volume_still_gets_its_slice_times():
    result = xvox.consolidate_poses(posed([0, 2, 4], times=TIMES).isel(time=1))
    assert result.slice_time.values.tolist() == [1, 1, 1.5, 1.5, 1.25, 1.25]
    assert (result.time, result.time.attrs[DURATION]) == (1, 0.75)
    xvox.validate_voxeldata(result)


def test_consolidating_keeps_the_spaces_that_one_matrix_can_hold():
    stretch = [shifted(z=2 * n) for n in range(3)]
    stacks = {"same": [OBLIQUE] * 3, "stretch": stretch, "bent": [shifted(x=n) for n in (0, 5, 0)]}
    da = posed([0, 2, 4], (1, 3, 4), np.eye(4), attrs={"affines": stacks})
    with pytest.warns(xvox.XvoxWarning, match="'bent' moves each pose differently"):
        spaces = xvox.consolidate_poses(da).attrs["affines"]
    assert list(spaces) == ["same", "stretch"]
    assert_allclose(spaces["same"], OBLIQUE)
    assert_allclose(spaces["stretch"], np.diag([2, 1, 1, 1]), atol=1e-12)


def test_sweeps_that_form_no_grid():
    def moved(*matrices):
        return posed([0, 1, 2], (1, 3, 4), np.eye(4)).vox.affine.apply(np.array(matrices))

    with pytest.raises(ValueError, match="rotated"):
        xvox.consolidate_poses(moved(np.eye(4), np.eye(4), affine((1, 1, 1), 0, (0, 0, 5))))
    with pytest.warns(xvox.XvoxWarning, match=r"moves slices by up to 0\.3 mm"):
        xvox.consolidate_poses(moved(np.eye(4), shifted(x=0.3), np.eye(4)))
    for offsets, message in (([0, 0], "two places"), ([0, 1], "same place"), ([0, 5], "resample")):
        with pytest.raises(ValueError, match=message):
            xvox.consolidate_poses(posed(offsets))
    with pytest.raises(ValueError, match="resample"):  # far finer than the usual 0.005 mm
        xvox.consolidate_poses(posed([0, 5], units="um"))


@pytest.mark.slow
@pytest.mark.parametrize("chunk", [None, 1, 50])
@pytest.mark.parametrize("method", [*METHODS, "previous", "next"])
def test_slice_timing_equals_scipy_on_whole_series_however_time_is_chunked(method, chunk):
    times = np.add.outer(np.arange(150.0), [0, 0.6, 0.3])
    da = posed([0, 1, 2], (1, 2, 2), times=times, volume_acquisition_reference="center")
    da = da.copy(data=np.random.default_rng(0).normal(size=da.shape))
    for given in (da, xvox.consolidate_poses(da)):
        result = xvox.correct_slice_timings(given.chunk(time=chunk) if chunk else given, method)
        assert (result.chunks is None) == (chunk is None)
        assert "slice_time" not in result.coords
        assert_allclose(result.time, times[:, 2])
        for n in range(3):
            curve = interp1d(times[:, n], da.values[:, n], method, 0, fill_value="extrapolate")
            assert_allclose(result.values[:, n].ravel(), curve(times[:, 2]).ravel(), atol=1e-9)


def test_slice_timing_of_integers_in_other_units_with_a_fill():
    da = xvox.consolidate_poses(posed([0, 1, 2], (1, 1, 1), times=TIMES))
    da = da.copy(data=(da.slice_time.values * 4).astype("i2").reshape(da.shape) * 3)
    in_ms = da.slice_time.attrs | {"units": "ms", DURATION: 250}
    da = da.assign_coords(slice_time=(("time", "k"), da.slice_time.values * 1000, in_ms))
    result = xvox.correct_slice_timings(da, fill_value=(-0.5, 99))
    assert result.dtype == np.float32
    assert_allclose(result.values.squeeze(), [[0, -0.5, -0.5], [12] * 3, [24] * 3, [36] * 3])


def test_slice_timing_says_what_it_lacks():
    da = posed([0, 2, 4], times=TIMES)
    with pytest.warns(xvox.XvoxWarning, match="too few"):
        xvox.correct_slice_timings(da[:3], "cubic")
    with pytest.raises(ValueError, match="slice_time"):
        xvox.correct_slice_timings(da.isel(pose=0))
    with pytest.raises(ValueError, match="fill_value"):
        xvox.correct_slice_timings(da, fill_value="edge")
    assert xvox.ensure_voxeldata(xvox.correct_slice_timings(da)).time.dims == ("time", "pose")


def test_a_slice_must_lie_in_its_volumes_window_and_gets_default_attributes():
    da = xvox.consolidate_poses(posed([0, 2, 4], times=TIMES))
    late = da.assign_coords(slice_time=da.slice_time.variable.copy(data=da.slice_time + 1e-3))
    with pytest.raises(ValueError, match="8 of its slice_time windows"):
        xvox.validate_voxeldata(late)
    bare = da.assign_coords(slice_time=(("time", "k"), da.slice_time.values))
    with pytest.warns(xvox.XvoxWarning, match="slice_time coordinate lacks"):
        assert xvox.ensure_voxeldata(bare).slice_time.attrs == da.slice_time.attrs


REQUIREMENTS = {
    "require_unchunked_time": (True, "split into chunks"),
    "require_uniform_time": (True, "time steps differ"),
    "allow_pose": (False, "a pose dimension"),
    "allow_extra_dims": (False, r"extra dimensions \['run'\]"),
    "require_regular_spacing": (True, "i steps differ.*resample"),
    "require_velocity_attrs": (True, "transmit_frequency"),
    "require_dtype": (np.complexfloating, "float64, not complexfloating"),
}


def test_every_requirement_is_checked_and_all_failures_are_listed_at_once():
    da = posed([0, 2, 4], times=TIMES).isel(time=[0, 1, 3], i=[0, 1, 3])
    da = da.expand_dims("run").chunk(time=1)
    xvox.validate_voxeldata(da, require_time=True)
    for name, (value, message) in REQUIREMENTS.items():
        with pytest.raises(TypeError if "dtype" in name else ValueError, match=message):
            xvox.ensure_voxeldata(da, **{name: value})
    everything = {name: value for name, (value, _) in REQUIREMENTS.items()}
    with pytest.raises(ValueError, match="(?s)" + r"\n- ".join([".*"] * (len(everything) + 1))):
        xvox.validate_voxeldata(da, **everything)
    good = da.isel(run=0, pose=0, time=[0, 1], i=[0, 1]).chunk(-1).astype("c8")
    good.attrs.update(transmit_frequency=1, beamforming_sound_velocity=1)
    xvox.validate_voxeldata(good, **everything)
    xvox.validate_voxeldata(da, require_uniform_time=True, uniformity_tolerance=0.4)
    xvox.validate_voxeldata(da, require_regular_spacing=True, regular_spacing_dims=["k", "pose"])
    with pytest.raises(ValueError, match="no time dimension"):
        xvox.validate_voxeldata(da.isel(time=0), require_time=True)


class OnDevice(NDArrayOperatorsMixin):
    """Like a CuPy array, it speaks NumPy's protocols and refuses to become an ndarray."""

    def __init__(self, values):
        self.held, self.shape, self.dtype = values, values.shape, values.dtype
        self.ndim, self.size, self.real = values.ndim, values.size, None

    def __array__(self, *args, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_function__(self, func, types, args, options):
        def held(arg):
            return list(map(held, arg)) if isinstance(arg, list) else getattr(arg, "held", arg)

        result = func(*map(held, args), **options)
        return OnDevice(result) if isinstance(result, np.ndarray) else result

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return self.__array_function__(getattr(ufunc, method), (), inputs, options)

    def __getitem__(self, key):
        return OnDevice(self.held[key])

    def transpose(self, order):
        return OnDevice(self.held.transpose(order))

    def astype(self, dtype, **options):
        return OnDevice(self.held.astype(dtype))


@pytest.mark.parametrize("wrap", [OnDevice, dask.array.from_array])
def test_duck_arrays_pass_through_unconverted(wrap):
    data = wrap(numbered((4, 3)))
    da = xvox.create_voxeldata(data, dims=("i", "j"), spacing=(1, 1, 1), orientation="RAS")
    stacked = xvox.stack_poses([da, da.vox.affine.apply(shifted(z=1))])
    results = [
        xvox.ensure_voxeldata(da.isel(j=1)),
        xvox.consolidate_poses(stacked),
        da + da[..., 1:],
    ]
    results += [da.vox.reorient("LPS"), da.vox.crop(x=(0, 1)), da.vox.window(1, 2)]
    assert {type(result.data) for result in results} == {type(data)}
