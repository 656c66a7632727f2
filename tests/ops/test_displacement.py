"""Resampling through displacement fields and chains, against SimpleITK and SciPy."""

import dask
import dask.array
import numpy as np
import pytest
import SimpleITK as sitk
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import xvox
from support.fields import make_field, make_itk_affine, make_itk_field, make_waves
from support.volumes import affine, places, shifted, to_simpleitk, volume
from xvox.multiscale import blockwise
from xvox.ops import displacement, warp

NOISE = np.random.default_rng(0).normal(size=(16, 30, 22))
SOURCE = affine((1.2, 0.6, 0.9), (-9, -8, -10), (5, 10, -5))
TARGET = affine((1.1, 0.9, 0.8), (-9, -9, -9))
SHAPE = (17, 19, 21)
MOVING, FIXED = volume(NOISE, SOURCE), volume(np.zeros(SHAPE), TARGET)
MOTION = affine((1.05, 0.95, 1), (1, -0.5, 0.7), (8, -6, 4), shear=0.1)
GRIDS = {
    "same": (SHAPE, TARGET),
    "coarse": ((6, 7, 5), affine((2.3, 2.1, 3.1), (-7.1, -8.2, -6.3))),
    "turned over": ((6, 7, 5), affine((2.3, -2.1, 3.1), (-7.1, 8.2, -6.3))[:, [2, 0, 1, 3]]),
    "oblique": ((9, 8, 10), affine((2, 2.2, 1.7), (-8, -7, -8), (10, -15, 20), shear=0.2)),
}
WAVES = make_waves(SHAPE, TARGET)
FIELD = make_field(WAVES, TARGET)


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(blockwise, "_MIN_BLOCK", 2000)
    monkeypatch.setattr(warp, "_MAX_MOVED", 1000)
    monkeypatch.setattr(displacement, "SLAB_VOXELS", 500)


def resample_with_itk(steps, interpolator=sitk.sitkLinear):
    pair = to_simpleitk(NOISE, SOURCE), to_simpleitk(FIXED.values, TARGET)
    chain = sitk.CompositeTransform(steps[::-1])
    truth = sitk.GetArrayFromImage(sitk.Resample(*pair, chain, interpolator, np.nan))
    assert 0.05 < np.isnan(truth).mean() < 0.7
    return truth


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("order", ["f", "fa", "af", "fafa"])
@pytest.mark.parametrize("method", ["linear", "nearest"])
def test_a_chain_equals_simpleitks(grid, order, method):
    waves, matrix = make_waves(*GRIDS[grid]), GRIDS[grid][1]
    ours = {"f": make_field(waves, matrix), "a": MOTION}
    theirs = {"f": make_itk_field(waves, matrix), "a": make_itk_affine(MOTION)}
    found = MOVING.vox.resample_like(FIXED, [ours[step] for step in order], method, smooth=False)
    interpolator = sitk.sitkLinear if method == "linear" else sitk.sitkNearestNeighbor
    assert_allclose(found, resample_with_itk([theirs[n] for n in order], interpolator), atol=1e-9)


@pytest.mark.parametrize("cut", [np.s_[8], np.s_[8, 9], np.s_[:, 9, 10], np.s_[8, 9, 10]])
def test_a_plane_a_row_or_a_voxel_is_that_of_the_whole(cut):
    whole = MOVING.vox.resample_like(FIXED, [FIELD, FIELD], smooth=False)
    found = MOVING.vox.resample_like(FIXED[cut], [FIELD, FIELD], smooth=False)
    assert_allclose(found, whole[cut], atol=1e-12)


def test_a_spline_equals_scipys():
    to_source = np.linalg.inv(SOURCE)
    at = (places(FIXED) + WAVES) @ to_source[:3, :3].T + to_source[:3, 3]
    inside = ((at >= 0) & (at <= np.array(NOISE.shape) - 1)).all(-1)
    found = MOVING.vox.resample_like(FIXED, FIELD, "bspline", smooth=False)
    truth = ndimage.map_coordinates(NOISE, at[inside].T, mode="mirror")
    assert_allclose(found.values[inside], truth, atol=1e-7)


def test_a_constant_field_smooths_and_breaks_ties_as_its_matrix_does():
    da, constant = volume(NOISE, TARGET), make_field(WAVES * 0 + [1.1, 0, 0.8], TARGET)
    coarse = da[:14, :18, :20].vox.resample([2.2, 1.8, 1.6])
    for method in ("linear", "nearest"):
        expected = da.vox.resample_like(coarse, shifted(1.1, 0, 0.8), method)
        assert_allclose(da.vox.resample_like(coarse, constant, method), expected, atol=1e-9)


@pytest.mark.parametrize("max_read", [2**26, 1500])
def test_lazy_volumes_keep_their_dimensions_and_compute_nothing(max_read, monkeypatch):
    monkeypatch.setattr(warp, "_MAX_READ", max_read)
    expected = MOVING.vox.resample_like(FIXED, FIELD)[8:10]
    run = MOVING.expand_dims(channel=["a"], time=[0.0, 2.0]).chunk(12) * [[[[[1]]], [[[2]]]]]
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("It computed.")):
        found = run.vox.resample_like(FIXED[8:10], FIELD.chunk(12))
    assert found.dims == run.dims
    assert_allclose(found[0], [expected, 2 * expected], atol=1e-9)


def test_a_crop_of_a_huge_warp_reads_only_its_part():
    head = xvox.phantom(8192)
    vectors = dask.array.full((1024, 1024, 1024, 3), 2.0, chunks=(128, 128, 128, 3))
    field = make_field(vectors, affine((0.25,) * 3, (-128,) * 3))
    middle = (slice(4000, 4010),) * 3
    found = head.vox.resample_like(head[::8, ::8, ::8], field, "nearest")[500:502, 500:502, 500:502]
    expected = head.vox.resample_like(head[middle][::8, ::8, ::8], shifted(2, 2, 2), "nearest")
    assert_array_equal(found, expected)


def test_labels_stay_labels_and_nan_in_a_field_leads_nowhere():
    labels = volume((NOISE > 0) * 7 + 2, SOURCE).vox.as_labels()
    holed = FIELD.copy(deep=True)
    holed[1, 8, 9, 10] = holed[:, 0] = np.nan
    expected = labels.vox.resample_like(FIXED, [FIELD, FIELD]).values
    assert expected[8, 9, 10]
    expected[8, 9, 10] = expected[0] = 0
    found = labels.vox.resample_like(FIXED, [holed, FIELD])
    assert found.vox.is_labels
    assert_array_equal(found, expected)
    assert_array_equal(np.unique(found), [0, 2, 9])


@pytest.mark.parametrize("role", ["moving", "fixed", "field"])
def test_a_warp_does_not_depend_on_storage(role):
    given = {"moving": MOVING[4:9, 9:20, 5:14], "fixed": FIXED[5:11, 5:12, 6:13], "field": FIELD}

    def resample(array):
        moving, fixed, field = (given | {role: array}).values()
        return moving.vox.resample_like(fixed, field)

    xvox.testing.check_storage_invariance(resample, given[role], max_examples=8, seed=0)


def test_vectors_turn_with_a_chain_of_matrices_and_are_refused_by_a_field():
    turn = affine((1, 1, 1), (0, 0, 0), (30, 0, 0))
    found = FIELD.vox.resample_like(FIXED, [turn, MOTION.tolist()])
    assert_allclose(found, FIELD.vox.resample_like(FIXED, MOTION @ turn), atol=1e-12)
    gradients = {f"gradient_{axis}": ("volume", [float(axis == "x")]) for axis in "xyz"}
    for array in (FIELD, MOVING.expand_dims("volume").assign_coords(gradients)):
        with pytest.raises(ValueError, match="differently in each voxel"):
            array.vox.resample_like(FIXED, FIELD)


def test_what_is_no_transform_is_refused():
    with pytest.raises(ValueError, match="not a displacement field"):
        MOVING.vox.resample_like(FIXED, FIELD.drop_vars("component"))
    with pytest.raises(TypeError, match="read_transform"):
        MOVING.vox.resample_like(FIXED, ["warp.nii.gz", MOTION])
    with pytest.warns(xvox.XvoxWarning, match="field moves nothing"):
        MOVING.vox.resample_like(FIXED, FIELD.vox.affine.apply(shifted(x=99)))


@pytest.mark.slow
def test_a_warp_runs_on_a_cluster(tmp_path):
    from distributed import Client

    FIELD.vox.save(tmp_path / "warp.nii")
    MOVING.vox.save(tmp_path / "moving.nrrd")
    expected = MOVING.vox.resample_like(FIXED, FIELD)
    with Client(processes=False, n_workers=1, threads_per_worker=2, dashboard_address=None):
        stored = xvox.open(tmp_path / "moving.nrrd"), xvox.read_transform(tmp_path / "warp.nii")
        for moving, field in [stored, (MOVING.chunk(12).persist(), FIELD.chunk(12).persist())]:
            assert_allclose(moving.vox.resample_like(FIXED, field).compute(), expected, atol=1e-4)
