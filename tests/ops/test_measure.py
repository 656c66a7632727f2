"""`measure` agrees with a loop over labels, with closed formulas and with other libraries."""

import itertools
import pickle
import warnings

import dask.array
import nibabel
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import xvox
from support.volumes import (
    OBLIQUE,
    affine,
    dense_world,
    numbered,
    posed,
    shifted,
    to_simpleitk,
    volume,
    write_nifti,
    write_ome_zarr,
)
from xvox.multiscale import read_chunks
from xvox.ops import tally
from xvox.testing import check_storage_invariance

SHAPE = (5, 6, 7)
STATISTICS = {"mean": np.mean, "std": np.std, "min": np.min, "max": np.max}
CORNERS = np.array(list(itertools.product((-0.5, 0.5), repeat=3)))


def noise(shape=SHAPE, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def regions(shape=SHAPE, seed=1):
    return np.random.default_rng(seed).choice([0, 0, 3, 3, 3, 8, 200], shape)


def series(values, dims=("time",), matrix=OBLIQUE, **options):
    options = {"dt": 2} | options if "time" in dims else options
    return xvox.create_voxeldata(
        values, dims=(*dims, *"kji"), voxel_to_world=matrix, orientation="RAS", **options
    )


def chunked(array, chunks):
    return array.copy(data=dask.array.from_array(array.values, chunks))


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(read_chunks, "_BLOCK_VOXELS", 24)
    monkeypatch.setattr(tally, "_SLAB_VOXELS", 12)


def assert_matches_loop(table, values, labels, matrix):
    assert table.label.values.tolist() == sorted(set(labels.ravel().tolist()) - {0})
    world = dense_world(labels.shape, matrix)
    for n, label in enumerate(table.label.values):
        row, inside = table.isel(label=n), labels == label
        corners = (world[inside][:, np.newaxis] + CORNERS @ matrix[:3, :3].T).reshape(-1, 3)
        assert row["count"] == inside.sum()
        assert_allclose(row["volume"], inside.sum() * abs(np.linalg.det(matrix)))
        assert_allclose(row["centroid"], world[inside].mean(axis=0), atol=1e-9)
        assert_allclose(row["bounds"], [corners.min(axis=0), corners.max(axis=0)], atol=1e-9)
        for at in np.ndindex(values.shape[:-3]):
            known = values[at][inside & ~np.isnan(values[at])]
            assert row["nan_count"][at] == inside.sum() - len(known)
            for name, compute in STATISTICS.items():
                assert_allclose(row[name][at], compute(known) if len(known) else np.nan, atol=1e-12)


@pytest.mark.slow
@settings(max_examples=15)
@given(st.data())
def test_the_table_is_that_of_a_loop_over_labels_in_any_blocks(data):
    shape = data.draw(st.tuples(*[st.integers(1, 6)] * 3))
    seed = data.draw(st.integers(0, 99))
    values, labels = noise((2, 3, *shape), seed), regions(shape, seed)
    values[values > data.draw(st.sampled_from([-0.5, 1, 9]))] = np.nan
    arrays = series(values, ("channel", "time")), volume(labels, OBLIQUE)
    sizes = (st.none() | st.tuples(*[st.integers(2, 4)] * array.ndim) for array in arrays)
    image, atlas = (
        array if chunks is None else chunked(array, chunks)
        for array, chunks in zip(arrays, map(data.draw, sizes), strict=True)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(read_chunks, "_BLOCK_VOXELS", 24)
        patch.setattr(tally, "_SLAB_VOXELS", 12)
        table = image.vox.measure(atlas)
    assert table["mean"].dims == ("channel", "time", "label")
    assert table.time.identical(
        xr.DataArray(image.time.variable, {"time": image.time}, name="time")
    )
    assert_matches_loop(table, values, labels, OBLIQUE)


def test_the_table_does_not_depend_on_how_either_array_is_stored():
    image, atlas = volume(noise(), OBLIQUE), volume(regions(), OBLIQUE)
    other = volume(regions((9, 8, 7)), affine((1.5, 0.7, 0.9), (-7, 10, 3.5), (5, 25, -10)))
    runs = {"max_examples": 6, "seed": 0}
    for labels in (atlas, other):
        check_storage_invariance(image.vox.measure, labels, **runs)
    check_storage_invariance(
        lambda da: da.vox.measure(other), image, units=None, orientation=None, **runs
    )
    check_storage_invariance(lambda da: da.vox.measure(da > 3)[["count", *STATISTICS]], **runs)


def test_positions_and_volumes_are_the_same_in_every_unit_and_frame():
    atlas = volume(regions((9, 8, 7)), affine((1.5, 0.7, 0.9), (-7, 10, 3.5), (5, 25, -10)))
    worlds = set()

    def measure_in_ras_mm(image):
        table = image.vox.measure(atlas)
        scale = {"m": 1e3, "cm": 10, "mm": 1, "um": 1e-3, "nm": 1e-6}[table.attrs["units"]]
        worlds.add((table.attrs["units"], table.attrs["orientation"]))
        to_ras = scale * np.array({"RAS": (1, 1, 1), "LPS": (1, -1, -1)}[table.orientation])
        bounds = np.sort(table["bounds"].values * to_ras, axis=1)
        return table["volume"].values * scale**3, table["centroid"].values * to_ras, bounds

    check_storage_invariance(measure_in_ras_mm, volume(noise(), OBLIQUE), max_examples=10, seed=0)
    assert all(len(set(kinds)) > 1 for kinds in zip(*worlds, strict=True))


def test_a_data_frame_of_one_label_has_one_row_and_names_its_world():
    table = volume(noise()).vox.measure(volume(regions()))
    frame = table.sel(label=8).to_dataframe()
    assert frame.loc[8].to_dict() == table.to_dataframe().loc[8].to_dict()
    assert frame.attrs == {"units": "mm", "orientation": "RAS"}


def test_results_are_in_the_world_of_the_image():
    lps_metres = np.diag([1e-3, -1e-3, -1e-3, 1]) @ OBLIQUE
    image = volume(noise(), lps_metres, "LPS", units="m", attrs={"units": "Bq/ml"})
    table = image.vox.measure(volume(regions(), OBLIQUE))
    assert_matches_loop(table, noise(), regions(), lps_metres)
    assert table["centroid"].attrs == table.attrs == {"units": "m", "orientation": "LPS"}
    assert (table["volume"].units, table["std"].units) == ("m^3", "Bq/ml")


def test_unknown_units_stay_unknown_and_doubt_is_kept(tmp_path):
    image = volume(noise(), OBLIQUE, None, units=None)
    table = image.vox.measure(volume(regions(), OBLIQUE))
    assert table.attrs == table["volume"].attrs == {}
    assert_matches_loop(table, noise(), regions(), OBLIQUE)
    path = tmp_path / "labels.nii"
    write_nifti(path, regions().astype("u1"), np.eye(4), qform_code=1, quatern_d=1)
    with warnings.catch_warnings(action="ignore"):
        doubted = xvox.open(path)
    centroids = volume(noise()).vox.measure(doubted)["centroid"]
    for result in (centroids, image.vox.sample(centroids), doubted.vox.sample((0, 0, 0))):
        assert "qform-sform" in result.attrs["orientation_doubts"]
    projected = doubted.vox.project("z").vox.validate_orientation()
    assert any("qform-sform" in found.code for found in projected.warnings)


@pytest.mark.parametrize("offset", [0, 0.2])
@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("uint64", [2**53 + 1, 2**64 - 2, 2**64 - 1]),
        ("int64", [-(2**63), -1, 2**63 - 1]),
        (">i2", [-3, 1, 256]),
        ("float16", [-2, 1, 1000]),
        ("float64", [-1, 2**40, 2**62]),
    ],
)
def test_labels_keep_every_digit(dtype, values, offset):
    labels = volume(np.array([[[0, *values]]], dtype), shifted(x=offset))
    labels = labels.vox.as_labels(names={values[-1]: "last"})
    table = volume(np.array([[[9.0, 1, 2, 3]]])).vox.measure(chunked(labels, 2))
    assert table.to_dataframe()["mean"].to_dict() == dict(zip(values, [1, 2, 3], strict=True))
    assert table.sel(label=values[-1])["mean"] == 3
    assert table["name"].values.tolist() == ["", "", "last"]


def test_a_mask_is_label_one_and_takes_no_name_from_its_atlas():
    atlas = volume(np.array([[[0, 1, 2, 2]]])).vox.as_labels(names={1: "cortex"})
    table = volume(np.array([[[9.0, 1, 2, 3]]])).vox.measure(atlas == 2)
    assert table.to_dataframe()[["name", "mean"]].to_dict("index") == {1: {"name": "", "mean": 2.5}}
    assert (atlas == 1).vox.measure(atlas > 0)["mean"] == 1 / 3


def test_nan_is_the_background_of_float_labels():
    labels = np.where(regions() == 0, np.nan, regions())
    assert_matches_loop(volume(noise()).vox.measure(volume(labels)), noise(), regions(), np.eye(4))


def test_std_keeps_its_digits_under_a_large_mean(small_blocks):
    table = volume(noise() + 1e9).vox.measure(volume(regions()))
    expected = [noise()[regions() == label].std() for label in (3, 8, 200)]
    assert_allclose(table["std"], expected, rtol=1e-6)


def test_small_integers_do_not_overflow_and_infinity_is_a_value(small_blocks):
    mask = volume(np.ones(SHAPE, bool))
    assert volume(np.full(SHAPE, 255, "u1")).vox.measure(mask)["mean"] == 255
    values = np.ones(SHAPE)
    values[0, 0, :2] = np.inf, np.nan
    row = volume(values).vox.measure(mask).to_dataframe().loc[1]
    assert row[["mean", "min", "max", "nan_count"]].tolist() == [np.inf, 1, np.inf, 1]


def test_padding_is_left_out_and_counted():
    ct = volume(np.array([[[-2000, 10, 30]]], "i2"), attrs={"padding_range": [-2000, -2000]})
    row = ct.vox.measure(volume(np.ones((1, 1, 3), bool))).to_dataframe().loc[1]
    assert row[["count", "nan_count", "mean", "min"]].tolist() == [3, 1, 20, 10]


def test_a_label_that_no_voxel_falls_in_has_an_empty_row(small_blocks):
    fine = np.zeros((9, 9, 12), "u1")
    fine[:3, :3, :6], fine[8, 8, 8], fine[:, :, 9:] = 1, 2, 3  # 2 is too small, and 3 is outside
    table = volume(numbered((3, 3, 3)), affine((3, 3, 3), (1, 1, 1))).vox.measure(volume(fine))
    assert table["count"].to_series().to_dict() == {1: 2, 2: 0, 3: 0}
    assert_array_equal(table["volume"], [54, 0, 0])
    assert_array_equal(table["mean"], [0.5, np.nan, np.nan])
    assert_array_equal(table["centroid"], [[1, 1, 2.5], [np.nan] * 3, [np.nan] * 3])


def test_labels_elsewhere_are_reported():
    with pytest.warns(xvox.XvoxWarning, match="nothing is measured"):
        table = volume(noise()).vox.measure(volume(regions(), shifted(z=100)))
    assert table["count"].values.tolist() == [0, 0, 0]


@pytest.mark.parametrize("offset", [0, 1])
def test_no_labels_give_an_empty_table_with_every_column(offset, small_blocks):
    image = series(noise((2, *SHAPE)))
    empty = image.vox.measure(volume(np.zeros(SHAPE, "u1"), OBLIQUE @ shifted(offset)))
    assert empty["mean"].shape == (2, 0)
    full = image.vox.measure(volume(regions(), OBLIQUE))
    assert list(empty.to_dataframe()) == list(full.to_dataframe())


def test_uneven_slices_count_by_their_thickness():
    # The slices are at 0, 1, 2 and 6, so they reach from -0.5 over 0.5, 1.5 and 4 to 6.5.
    values = np.array([1.0, 2, 3, 4])
    thickness, places = np.array([1, 1, 2.5, 2.5]), np.array([0, 1, 2, 6])
    mean = np.average(values, weights=thickness)
    mask = volume(np.ones((7, 7, 7), bool))
    poses = posed(places, (1, 1, 1), np.eye(4)).copy(data=values.reshape(4, 1, 1, 1))
    gaps = volume(np.interp(range(7), places, values)[np.newaxis, np.newaxis]).isel(i=places)
    for image, axis in ((poses, "z"), (gaps, "x"), (gaps.isel(i=[2, 0, 3, 1]), "x")):
        for labels in (mask, image > 0):
            row = image.vox.measure(labels).to_dataframe().loc[1]
            assert row[["count", "volume", f"bounds_max_{axis}"]].tolist() == [4, 7, 6.5]
            assert_allclose(row[f"centroid_{axis}"], np.average(places, weights=thickness))
            assert_allclose(row["mean"], mean)
            assert_allclose(row["std"] ** 2, np.average((values - mean) ** 2, weights=thickness))


def test_a_sweep_is_one_volume_and_keeps_its_time():
    sweep = posed([0, 2], times=[[0, 0.5], [1, 1.5], [2, 2.5]])
    labels = regions((4, 3, 4))
    table = sweep.vox.measure(volume(labels, OBLIQUE))
    assert_matches_loop(table, sweep.values.reshape(3, 4, 3, 4), labels, OBLIQUE)
    assert_array_equal(table.time, [0, 1, 2])


def test_a_single_plane_is_one_voxel_thick():
    image, labels = volume(noise(), OBLIQUE), volume(regions(), OBLIQUE)
    table = image.isel(k=2).transpose().vox.measure(labels.isel(k=2))
    assert_matches_loop(table, noise()[2:3], regions()[2:3], OBLIQUE @ shifted(2))


def test_labels_that_change_are_paired_with_the_volumes(small_blocks):
    values, labels = noise((2, 3, *SHAPE)), regions((3, *SHAPE))
    labels[1][labels[1] == 8] = 0
    table = chunked(series(values, ("channel", "time")), 2).vox.measure(series(labels))
    assert (table["count"].dims, table["max"].dims) == (
        ("time", "label"),
        ("channel", "time", "label"),
    )
    for n in range(3):
        present = table.isel(time=n).sel(label=np.unique(labels[n])[1:])
        assert_matches_loop(present, values[:, n], labels[n], OBLIQUE)
    assert table["count"].sel(label=8)[1] == 0
    assert table["mean"].sel(label=8)[:, 1].isnull().all()


def test_a_dimension_of_the_labels_alone_is_added_and_one_of_length_one_is_dropped():
    values, labels = noise((3, *SHAPE)), regions((2, *SHAPE))
    image = series(values, ("channel",))
    table = image.vox.measure(series(labels, ("segment",), OBLIQUE @ shifted(0.1)))
    assert table["mean"].dims == ("segment", "channel", "label")
    assert_matches_loop(table.isel(segment=1), values, labels[1], OBLIQUE)
    single = image.vox.measure(series(labels[:1, np.newaxis], ("channel", "time")))
    assert_matches_loop(single, values, labels[0], OBLIQUE)


def test_vectors_are_averaged_along_the_axes_of_the_world():
    swapped = {"kind": "vector", "frame": [[0, 1, 0], [1, 0, 0], [0, 0, 1]]}
    field = series(np.ones((3, *SHAPE)) * np.reshape([1, 2, 3], (3, 1, 1, 1)), ("component",))
    field = field.assign_coords(component=("component", [0, 1, 2], swapped))
    table = field.vox.measure(volume(np.ones(SHAPE, bool), OBLIQUE))
    assert table["mean"].dims == ("image_component", "label")
    assert_array_equal(table["mean"][:, 0], [2, 1, 3])


def test_the_data_frame_has_a_row_for_each_region_and_volume():
    atlas = volume(regions(), OBLIQUE).vox.as_labels(names={8: "pons"})
    table = volume(noise(), OBLIQUE).vox.measure(atlas)
    frame = pickle.loads(pickle.dumps(table.sel(label=[3, 8]))).to_dataframe()
    assert frame.index.tolist() == [3, 8]
    assert list(frame)[:5] == ["name", "count", "volume", "centroid_z", "centroid_y"]
    assert frame.loc[8, "name"] == "pons"
    assert frame.loc[8, "bounds_max_y"] == table["bounds"].loc[8, "max", "y"]
    courses = series(noise((2, *SHAPE))).vox.measure(atlas).to_dataframe()
    assert courses.index.tolist() == list(itertools.product([3, 8, 200], [0, 2]))


def test_each_chunk_is_fetched_once(server, tmp_path, small_blocks):
    values, labels = noise((16, 16, 16)), regions((16, 16, 16))
    write_ome_zarr(tmp_path / "image.zarr", [(values, (1, 1, 1), None)], chunks=(4, 16, 4))
    write_ome_zarr(tmp_path / "labels.zarr", [(labels, (1, 1, 1), None)])
    image, atlas = (xvox.open(f"{server.url}/{name}.zarr") for name in ("image", "labels"))
    assert_matches_loop(image.vox.measure(atlas), values, labels, np.eye(4))
    assert len(server.chunks) == len(set(server.chunks)) == 16 + 8


def test_labels_that_are_computed_from_the_image_share_its_one_pass(small_blocks):
    calls = []
    data = dask.array.from_array(noise(), 3).map_blocks(
        lambda block: calls.append(1) or block, meta=np.empty(0)
    )
    image = volume(data)
    assert image.vox.measure(image > 0)["count"] == (noise() > 0).sum()
    assert len(calls) == data.npartitions


@pytest.mark.slow
def test_a_million_objects():
    ids = np.random.default_rng(0).permutation(10**6).astype("u8").reshape(100, 100, 100) + 2**63
    values = noise((100, 100, 200))
    table = volume(values).vox.measure(chunked(volume(ids.repeat(2, axis=2)), 64))
    order = ids.ravel().argsort()
    assert_array_equal(table.label, ids.ravel()[order])
    assert_allclose(table["std"], values.reshape(-1, 2).std(axis=1)[order], atol=1e-12)


@pytest.mark.slow
def test_measuring_sampling_and_projecting_run_on_a_cluster(tmp_path):
    import distributed

    image = xvox.open(write_nifti(tmp_path / "a.nii", noise().round(), OBLIQUE))
    labels = chunked(volume(regions((9, 9, 9)), affine(origin=(-7, 10, 3))), 4)
    points = dense_world(SHAPE, OBLIQUE).reshape(-1, 3) + 0.1

    def run():
        arrays = image.vox.sample(points), image.astype("i2").vox.project("z", "mean")
        return image.vox.measure(labels), *(array.compute() for array in arrays)

    with distributed.Client(n_workers=1, dashboard_address=None, host="127.0.0.1"):
        results = run()
    for result, expected in zip(results, run(), strict=True):
        xr.testing.assert_identical(result, expected)


@pytest.mark.parametrize(
    ("image", "labels", "message"),
    [
        (volume(noise() * 1j), volume(regions()), r"abs\(da\)"),
        (volume(noise()), regions(), r"image.copy\(data=labels\)"),
        (volume(noise()), volume(regions() * 1j), "whole numbers or bool"),
        (volume(noise()), chunked(volume(regions() / 2), 2), "has fractions"),
        (volume(noise()), volume(regions() * 1e30), "too large"),
        (volume(noise()), xr.DataArray(regions()), "not a VoxelData array"),
        (volume(noise())[:0], volume(regions()), "no voxels"),
        (volume(noise(), OBLIQUE), volume(regions(), units=None), "no voxel size or unit"),
        (series(noise((2, *SHAPE))), series(regions((3, *SHAPE))), "3 volumes along time"),
        (series(noise((2, *SHAPE))), series(regions((2, *SHAPE)), t0=2), "differ in their time"),
        (series(noise((2, *SHAPE)))[1], series(regions((2, *SHAPE))), "the image has 1"),
        (posed([0, 0]), volume(regions()), "Select one with isel"),
    ],
)
def test_what_cannot_be_measured_is_refused(image, labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        image.vox.measure(labels)


def parcellate(values):
    """Label the brighter half of an image by the block that each voxel is in."""
    k, j, i = np.indices(values.shape) // np.reshape([5, 23, 17], (3, 1, 1, 1))
    return ((1 + k * 400 + j * 20 + i) * (values > np.median(values))).astype("i4")


@pytest.mark.parametrize("path", ["nifti/zstat1_big_endian.nii.gz", "dicom/mr_double_oblique"])
def test_real_images_agree_with_scipy_scikit_image_and_simpleitk(shared, path):
    import SimpleITK
    from skimage.measure import regionprops_table

    image = xvox.open(shared / "corpus" / path)
    values, matrix = image.values.astype(float), image.vox.affine.voxel_to_world
    labels = parcellate(values)
    table = image.vox.measure(image.copy(data=labels))
    ids = table.label.values
    assert_allclose(table["mean"], ndimage.mean(values, labels, ids))
    with np.errstate(invalid="ignore"):
        assert_allclose(table["std"], ndimage.standard_deviation(values, labels, ids), atol=1e-9)
    found = regionprops_table(labels, values, ("label", "area", "intensity_min", "intensity_max"))
    for name, column in zip(("label", "count", "min", "max"), found.values(), strict=True):
        assert_array_equal(table[name], column)
    shapes = SimpleITK.LabelShapeStatisticsImageFilter()
    shapes.ComputePerimeterOff()
    shapes.Execute(to_simpleitk(labels, matrix))
    assert_allclose(table["centroid"], [shapes.GetCentroid(n)[::-1] for n in ids.tolist()])
    assert_allclose(table["volume"], list(map(shapes.GetPhysicalSize, ids.tolist())), rtol=1e-6)


@pytest.mark.slow
def test_a_real_run_and_an_atlas_on_another_grid_agree_with_nilearn(shared, tmp_path):
    from nilearn.maskers import NiftiLabelsMasker

    run, other = (shared / f"corpus/nifti/canon_DTI_{n}.nii.gz" for n in ("oblique_20d", "axial"))
    straight = nibabel.load(other)
    # nilearn drops the outer half of the outermost voxels, so leave those blank.
    labels = np.pad(parcellate(straight.dataobj[..., 0])[1:-1, 1:-1, 1:-1], 1)
    nibabel.Nifti1Image(labels, straight.affine).to_filename(atlas := tmp_path / "atlas.nii")
    floats = nibabel.Nifti1Image(nibabel.load(run).get_fdata(), nibabel.load(run).affine)
    with warnings.catch_warnings(action="ignore"):
        expected = NiftiLabelsMasker(atlas, standardize=None, reports=False).fit_transform(floats)
    table = xvox.open(run).vox.measure(xvox.open(atlas))
    assert_allclose(table["mean"].dropna("label"), expected)
