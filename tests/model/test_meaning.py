"""Labels are never blended, intensities are, and nothing appears where nothing was measured."""

import pickle

import dask
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import xvox
from support.volumes import affine, numbered, posed, shifted, volume, write_nifti, write_ome_zarr
from xvox.model.meaning import mark_intensities
from xvox.multiscale.sampling import classify_values

RANDOM = np.random.default_rng(0)
NAMES = np.array([0, 17, 53, 1001])
ATLAS = RANDOM.choice(NAMES, (4, 5, 18)).repeat(4, 0).repeat(4, 1).repeat(4, 2)
NOISY = RANDOM.choice(NAMES, ATLAS.shape)
LARGER = volume(np.zeros((30, 33, 90)), affine((0.8, 0.9, 1.1), (-4, -5, -9), (3, 2, 5)))


def parcels(shape, count):
    """Each voxel has the number of its nearest seed, inside a ball."""
    seeds = np.zeros(shape, int)
    seeds.flat[np.random.default_rng(1).choice(seeds.size, count, False)] = range(1, count + 1)
    nearest = ndimage.distance_transform_edt(
        seeds == 0, return_distances=False, return_indices=True
    )
    radius = np.linalg.norm(np.indices(shape).T / shape - 0.5, axis=-1).T
    return seeds[tuple(nearest)] * (radius < 0.45)


def off_centre():
    values = np.zeros((160, 160, 160), "f4")
    values[36:50, 36:44, 100:120], values[36:50, 44:52, 100:120] = 4, 9
    return values


def noisy_ct():
    return np.where(parcels((40,) * 3, 5), RANDOM.normal(40, 8, (40,) * 3).round(), -1024)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: parcels((45, 54, 45), 400).astype("f4"), "labels"),
        (lambda: parcels((60, 54, 45), 100)[::3], "labels"),
        (lambda: np.where(ATLAS, ATLAS, np.nan), "labels"),
        (off_centre, "labels"),
        (lambda: np.stack([0 * ATLAS, ATLAS, ATLAS]), "labels"),
        (lambda: (ATLAS == 17).astype("f8"), "mask"),
        (lambda: (RANDOM.random((20,) * 3) < 0.02).astype("u1"), "mask"),
        (noisy_ct, "other"),
        (lambda: xvox.phantom(96).values.astype("f4"), "other"),
        (lambda: RANDOM.poisson(0.1, (30,) * 3).astype("f4"), "other"),
        (lambda: np.broadcast_to(np.arange(9.0), (9, 9, 9)), "other"),
        (lambda: ATLAS + 0.5, "other"),
        (lambda: np.ones((3, 3, 3)), "other"),
        (lambda: np.ones((3, 4, 4, 4)).cumsum(0), "other"),
    ],
)
def test_a_sample_tells_labels_from_intensities(make, expected):
    assert classify_values(make()) == expected


KEEPING = [
    lambda da: da[1:, ::-2].isel(i=[3, 1]),
    lambda da: da.isel(k=2),
    lambda da: da.T.chunk(5).compute(),
    lambda da: pickle.loads(pickle.dumps(da)),
    lambda da: da.expand_dims(run=2),
    lambda da: xr.concat([da[:4], da[4:]], "k"),
    lambda da: da.vox.reorient("PIR").vox.crop(z=(0, 9)),
    lambda da: da.vox.affine.apply(shifted(1)).vox.set_orientation(k=None),
    lambda da: da.vox.resample(0.7),
    lambda da: da.vox.resample_like(LARGER),
    lambda da: da.vox.levels[-1],
    lambda da: xvox.consolidate_poses(xvox.stack_poses([da[:8], da[8:]])),
]
COMPUTING = [
    lambda da: volume(numbered(da.shape, da.dtype)) * (da > 0),
    lambda da: (da > 0) * volume(numbered(da.shape, da.dtype)),
    lambda da: da * 2,
    lambda da: da.where(da > 17, 0),
    lambda da: da.cumsum("k"),
    lambda da: da.expand_dims(run=2).sum("run"),
    lambda da: da.copy(data=da.values / 7),
    lambda da: da.copy(data=(da.values / 7).astype("f4")),
    lambda da: da.vox.resample(0.7, "linear"),
]


@pytest.fixture(params=["u2", "f4", "file"])
def labels(request, tmp_path):
    if request.param == "file":
        path = write_nifti(tmp_path / "a.nii", NOISY.astype("i2"), np.eye(4), intent_code=1002)
        return xvox.open(path)
    return volume(NOISY.astype(request.param)).vox.as_labels()


@pytest.mark.parametrize("operation", KEEPING)
def test_labels_stay_labels_and_gain_no_values(labels, operation):
    result = operation(labels)
    assert result.vox.is_labels
    assert set(np.unique(result)) <= set(NAMES)


@pytest.mark.parametrize("operation", COMPUTING)
def test_what_is_computed_from_labels_is_not_labels(labels, operation):
    assert not operation(labels).vox.is_labels
    assert not operation(labels).compute().vox.is_labels


def test_an_attribute_of_the_users_marks_labels_but_not_an_image_masked_by_them():
    marked = volume(NOISY).assign_attrs({"image-label": {}})
    assert marked.vox.is_labels
    assert not (volume(numbered(NOISY.shape)) * (marked > 0)).vox.is_labels


def test_a_file_with_fractions_is_not_labels_whatever_its_header_says(tmp_path):
    for values, expected in ((ATLAS, True), (ATLAS / 7, False)):
        path = write_nifti(tmp_path / "a.nii", values.astype("f4"), intent_code=1002)
        assert xvox.open(path).vox.is_labels == expected
        assert xvox.open(path).vox.resample(1.3).vox.is_labels == expected


def test_names_and_colours_are_laid_out_as_in_ome_zarr():
    plain = volume(ATLAS)
    named = plain.vox.as_labels(names={np.int64(17): "hippocampus"}, colors={53: "#ff000080"})
    assert named.vox.as_labels(names={53.0: "thalamus"}).attrs["image-label"] == {
        "properties": [
            {"label-value": 17, "name": "hippocampus"},
            {"label-value": 53, "name": "thalamus"},
        ],
        "colors": [{"label-value": 53, "rgba": [255, 0, 0, 128]}],
    }
    assert (named + 1).vox.as_labels().attrs["image-label"] == {}
    assert not plain.vox.is_labels


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda da: (da / 7).vox.as_labels(), "has fractions"),
        (lambda da: (da.chunk(9) / 7).vox.as_labels(), "has fractions"),
        (lambda da: (da * 1j).vox.as_labels(), "not complex"),
        (lambda da: da.vox.as_labels(names=["a"]), "dicts by label"),
        (lambda da: da.vox.as_labels(names={"a": 1}), "dicts by label"),
        (lambda da: da.vox.as_labels(colors={1: "reddish"}), "not a colour"),
    ],
)
def test_what_cannot_be_labels_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(volume(ATLAS))


def test_marking_labels_gives_up_stored_levels_that_are_means(tmp_path):
    means = NOISY.reshape(8, 2, 10, 2, 36, 2).mean(axis=(1, 3, 5)).astype("u2")
    levels = [(NOISY.astype("u2"), (1, 1, 1), None), (means, (2, 2, 2), (0.5, 0.5, 0.5))]
    opened = xvox.open(write_ome_zarr(tmp_path / "a.zarr", levels))
    assert set(np.unique(opened.vox.as_labels().vox.levels[1])) <= set(NAMES)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "i2"])
@pytest.mark.parametrize("kind", ["memory", "dask", "file"])
def test_an_unmarked_atlas_gains_no_values_and_is_not_read_early(tmp_path, kind, dtype):
    def refuse(*args, **options):
        raise AssertionError("computed")

    atlas = volume(np.where(ATLAS, ATLAS, 5).astype(dtype))
    if kind == "file":
        atlas = xvox.open(write_nifti(tmp_path / "a.nii", atlas.values, np.eye(4)))
    atlas = atlas.chunk(7) if kind == "dask" else atlas
    with dask.config.set(scheduler=None if kind == "memory" else refuse):
        results = [atlas.vox.resample(step) for step in (0.7, 3, (1, 1, 9))]
        results += [atlas[[0, 1, 5, 9]].vox.resample(step) for step in (None, 3)]
        results.append(atlas.vox.levels[1])
        wide = atlas.vox.resample_like(LARGER)
    for result in results:
        assert set(np.unique(pickle.loads(pickle.dumps(result)))) <= {5, *NAMES[1:]}
    assert_array_equal(wide, atlas.vox.as_labels().vox.resample_like(LARGER))
    assert wide[0, 0, 0] == 0


@pytest.mark.parametrize("chunks", [None, 9])
def test_a_ct_that_is_stored_as_floats_is_interpolated(chunks):
    ct = volume(noisy_ct())
    ct = ct.chunk(chunks) if chunks else ct
    assert_allclose(
        ct.vox.resample_like(ct, shifted(x=0.5))[..., :-1],
        (ct.values[..., 1:] + ct.values[..., :-1]) / 2,
    )
    assert_array_equal(ct.vox.resample(0.7), ct.vox.resample(0.7, "linear"))


def test_a_vector_field_is_interpolated_and_turns_with_the_frame():
    steps = np.stack([ATLAS, 2 * ATLAS, 3 * ATLAS]).astype("f4")
    components = {"vector": xr.Variable("vector", [0, 1, 2], {"kind": "displacement"})}
    field = xvox.create_voxeldata(
        steps,
        dims=("vector", *"kji"),
        spacing=(1, 1, 1),
        orientation="RAS",
        extra_coords=components,
    )
    assert_array_equal(field.vox.resample(0.7), field.vox.resample(0.7, "linear"))
    in_lps = volume(ATLAS, np.diag([1000.0, -1000, -1000, 1]), "LPS", units="um")
    assert_allclose(field.vox.resample_like(in_lps).values.T, steps.T * [-1000, -1000, 1000])


def test_fields_whose_components_are_in_different_frames_are_not_added(tmp_path):
    values = RANDOM.normal(size=(3, 1, 4, 5, 6))
    in_ras = xvox.open(write_nifti(tmp_path / "a.nii", values, intent_code=1006))
    in_lps = xvox.open(write_nifti(tmp_path / "b.nii", values, intent_code=1007))
    for first, second in ((in_ras, in_lps), (in_lps[::-1] * 2, in_ras.compute())):
        with pytest.raises(ValueError, match="measured in different frames"):
            first + second
    total = in_ras + in_lps.vox.affine.apply(np.eye(4))
    assert_allclose(total.values.T, values[:, 0].T * [0, 0, 2], atol=1e-12)


@pytest.mark.parametrize(
    "join",
    [
        lambda first, second: xr.concat([first, second], first.dims[0]),
        lambda first, second: first.combine_first(second),
    ],
    ids=["concat", "outer join"],
)
def test_components_that_are_joined_again_keep_their_frame(tmp_path, join):
    values = np.arange(360.0).reshape(3, 1, 4, 5, 6)
    in_ras = xvox.open(write_nifti(tmp_path / "a.nii", values, intent_code=1006))
    in_lps = xvox.open(write_nifti(tmp_path / "b.nii", values, intent_code=1007))
    joined = join(in_lps[:1], in_lps[1:])
    assert_array_equal(joined + in_lps, 2 * values[:, 0])
    with pytest.raises(ValueError, match="measured in different frames"):
        joined + in_ras
    with pytest.raises(ValueError, match="measured in different frames"):
        join(in_lps[:1], in_ras[1:])


@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_an_atlas_that_has_the_sidecar_of_its_image_gains_no_values(tmp_path, dtype):
    (tmp_path / "a.json").write_text('{"Modality": "MR"}')
    atlas = xvox.open(write_nifti(tmp_path / "a.nii", ATLAS.astype(dtype)))
    for result in (atlas.vox.resample(0.7), atlas.vox.levels[1]):
        assert set(np.unique(result)) == set(NAMES)


def test_stated_intensities_are_interpolated_but_not_what_is_made_from_them():
    ct = mark_intensities(volume(noisy_ct().astype("i2")))
    assert_array_equal(ct.vox.resample(0.7), ct.vox.resample(0.7, "linear"))
    for made in (ct // 20, ct.copy(data=parcels(ct.shape, 9).astype("i2") * 10)):
        assert set(np.unique(made.vox.resample(0.7))) <= set(np.unique(made))


@pytest.mark.parametrize("method", ["auto", "nearest", "linear", "bspline"])
@pytest.mark.parametrize("dtype", ["f2", "f4", "c8"])
@pytest.mark.parametrize("chunks", [None, 2])
def test_floats_are_nan_outside_their_field_of_view(method, dtype, chunks):
    scores = volume(RANDOM.normal(size=(3, 4, 5)).astype(dtype))
    scores = scores.chunk(chunks) if chunks else scores
    result = scores.vox.resample_like(volume(np.zeros((6, 6, 6))), None, method)
    assert int(result.count()) == int(result[:3, :4, :5].count()) == scores.size


@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_labels_are_zero_outside_their_field_of_view(dtype):
    labels = volume(numbered((3, 4, 5), dtype) + 7).vox.as_labels()
    assert labels.vox.resample_like(volume(np.zeros((6, 6, 6)))).sum(skipna=False) == labels.sum()
    with pytest.warns(xvox.XvoxWarning, match="do not overlap"):
        assert labels.vox.resample_like(posed([0, 50]), fill_value=3)[1].max() == 3


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bool", "u1", "f4"])
@pytest.mark.parametrize("plane", [5, 101])
@pytest.mark.parametrize("chunks", [None, 100])
def test_the_levels_of_a_mask_keep_a_thread_wherever_it_lies(dtype, plane, chunks):
    values = np.zeros((160, 160, 160), dtype)
    values[plane, 103, :] = 1
    mask = volume(values).chunk(chunks) if chunks else volume(values)
    for level in mask.vox.levels:
        assert level.sum() == level.sizes["i"]
        assert_allclose(level.z.where(level).mean(), plane, atol=level.vox.spacing["k"] / 2)


def test_what_a_sample_misses_is_not_taken_for_part_of_a_mask():
    values = np.zeros((182, 218, 182), "f4")
    values[40:60, 40:60, 40:60], values[101:121, 71:91, 101:121] = 1, 2
    level = volume(values).chunk(91).vox.as_labels().vox.levels[1]
    assert int((level == 2).sum()) == 9**3 + 6 * 9**2  # the faces tie, and the edges lose
    values[101:121, 71:91, 101:121] = RANDOM.random((20, 20, 20))
    assert_allclose(volume(values).vox.levels[1].sum() * 8, values.sum(), rtol=1e-4)


def test_an_opened_float_atlas_between_the_sampled_boxes_gains_no_values(tmp_path):
    values = np.zeros((182, 218, 182), "f4")
    values[100:110, 70:90, 100:120], values[110:120, 70:90, 100:120] = 53, 54
    atlas = xvox.open(write_nifti(tmp_path / "a.nii", values, np.eye(4)))
    assert np.unique(atlas.vox.resample(1.3)[70:95, 50:75, 70:95]).tolist() == [0, 53, 54]


@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_pixel_padding_is_not_blended_into_the_image(tmp_path, dtype):
    inside = parcels((12, 70, 70), 1) > 0
    values = np.where(inside, RANDOM.integers(30, 50, inside.shape), -2000).astype(dtype)
    ct = mark_intensities(volume(values, attrs={"padding_range": [-2000, -2000]}))
    ct.vox.save(tmp_path / "a.zarr")
    results = [ct.vox.resample(step, "linear") for step in (0.7, 3, (1, 1, 9))]
    for result in (*results, ct.vox.levels[1], xvox.open(tmp_path / "a.zarr", level=1)):
        measured = result.values[result.values != -2000]
        assert 29.999 <= measured.min() <= measured.max() <= 49.001
        assert measured.size / result.size == pytest.approx(inside.mean(), abs=0.06)


def test_zero_is_a_value_in_what_is_computed_from_a_padded_image():
    image = mark_intensities(volume(numbered((4, 5, 6), "f4"), attrs={"padding_range": [0, 0]}))
    assert image.vox.data_range[0] >= 1
    assert (image > 50).astype("f4").vox.data_range == (0, 1)


@pytest.mark.parametrize(
    "operation",
    [
        lambda run: run / run[0] * (run[0] > 0),
        lambda run: (run[1] > 0) * run,
        lambda run: run.where(run[-1] > 0, 0),
        lambda run: xr.where(run.compute()[0] > 0, run, 0).transpose(*run.dims),
    ],
)
def test_a_series_keeps_its_coordinates_beside_one_of_its_volumes(operation):
    extra = {"b_value": ("volume", [0.0, 1000, 2000]), "context": ("volume", ["a", "b", "c"])}
    run = xvox.create_voxeldata(
        np.ones((3, 2, 2, 2)), dims=("volume", *"kji"), spacing=(1, 1, 1), extra_coords=extra
    )
    result = operation(pickle.loads(pickle.dumps(run)))
    assert result.b_value.values.tolist() == [0, 1000, 2000]
    assert result.context.values.tolist() == ["a", "b", "c"]
    assert "b_value" not in (run[0] - run[1]).coords
    assert "b_value" not in xvox.ensure_voxeldata(run.drop_vars("b_value") * run[0]).coords


def test_slice_times_follow_a_shift_of_time(tmp_path):
    (tmp_path / "a.json").write_text('{"RepetitionTime": 2, "SliceTiming": [0, 1, 0.5]}')
    run = xvox.open(
        write_nifti(tmp_path / "a.nii", numbered((5, 3, 2, 2)), pixdim=[1] * 4 + [2] * 4)
    )
    late = run[2:, 1:] / run[0, 1:]
    shifted_run = xvox.ensure_voxeldata(late.assign_coords(time=late.time - 4))
    assert_allclose(shifted_run.slice_time, np.add.outer([0, 2, 4], [1, 0.5]))
    joined = xr.concat([xvox.ensure_voxeldata(run[:2]), run[2:]], "time")
    assert_allclose(xvox.ensure_voxeldata(joined).slice_time, run.slice_time)
    assert_allclose(xvox.ensure_voxeldata(late).slice_time, np.add.outer([4, 6, 8], [1, 0.5]))
