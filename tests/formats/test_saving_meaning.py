"""Saved levels, ranges and doubts mean what those of the array did."""

import collections
import json
import warnings

import dask.array
import nibabel
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import xvox
from support.analyze import write_analyze
from support.processes import NO_DASHBOARD
from support.stores import add_labels, editing, entry_of
from support.volumes import affine, numbered, space_axes, volume, write_ome_zarr
from xvox.cli.main import main

FORMATS = ["ome-zarr", "bricks"]
# Patches of three voxels a side, so that blocks of two straddle them.
ATLAS = np.kron(np.random.default_rng(0).choice([0, 17, 200], (2, 47, 3)), np.ones((3, 3, 3)))
MEMBRANE = np.zeros(ATLAS.shape, "uint8")
MEMBRANE[:, 101] = 1
NOISE = np.random.default_rng(0).integers(0, 200, ATLAS.shape).astype("uint8")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out"


def omero_windows(path):
    channels = zarr.open_group(path, mode="r").attrs["ome"]["omero"]["channels"]
    return [channel["window"] for channel in channels]


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize(
    ("values", "method"),
    [
        (ATLAS.astype("float32"), "mode"),
        (ATLAS.astype("uint8"), "mode"),
        (MEMBRANE, "max"),
        (MEMBRANE > 0, "max"),
        (NOISE, "mean"),
    ],
)
def test_saved_levels_are_those_previewed_and_the_source_is_computed_once(
    path, values, method, is_lazy
):
    calls = collections.Counter()

    def counted(block, block_id=None):
        calls[block_id] += 1
        return block

    lazy = dask.array.from_array(values, 40).map_blocks(counted, meta=values[:0, :0, :0])
    volume(lazy if is_lazy else values).vox.save(path, "ome-zarr")
    assert set(calls.values()) == ({1} if is_lazy else set())
    assert entry_of(zarr.open_group(path).attrs.asdict())["type"] == method
    for saved, previewed in zip(xvox.open(path).vox.levels, volume(values).vox.levels, strict=True):
        assert_array_equal(saved.values, previewed.values, strict=True)


@pytest.mark.parametrize("format", FORMATS)
def test_an_unmarked_atlas_gains_no_values_and_a_membrane_stays(tmp_path, format):
    for name, values in {"atlas": ATLAS.astype("uint8"), "membrane": MEMBRANE}.items():
        volume(values).chunk(40).vox.save(tmp_path / name, format)
        for level in xvox.open(tmp_path / name).vox.levels:
            assert set(np.unique(level)) <= set(np.unique(values))
            assert level.max() == values.max()


@pytest.mark.parametrize("format", FORMATS)
def test_an_explicit_method_is_obeyed(tmp_path, format):
    def coarse(values, downsample):
        volume(values).vox.save(tmp_path / "a", format, True, downsample=downsample)
        return xvox.open(tmp_path / "a", level=1).values

    assert set(np.unique(coarse(ATLAS.astype("uint8"), "mean"))) > {0, 17, 200}
    thread = np.zeros_like(MEMBRANE)
    thread[:, 101, 3] = 1
    assert [coarse(thread, method).max() for method in ("auto", "mode")] == [1, 0]


def test_fractions_take_their_commonest_value_without_becoming_labels(path):
    volume(ATLAS / 7).vox.save(path, "ome-zarr", downsample="mode")
    assert set(np.unique(xvox.open(path, level=1))) == {0, 17 / 7, 200 / 7}
    assert not xvox.open(path).vox.is_labels


@pytest.mark.parametrize("chunks", [None, 40])
def test_float_labels_are_stored_as_integers_and_fractions_are_refused(tmp_path, path, chunks):
    def save(values):
        labels = volume(values) if chunks is None else volume(values).chunk(chunks)
        volume(NOISE).vox.save(path, "ome-zarr", labels={"atlas": labels})

    nearly = ATLAS.copy()
    nearly[-1, -1, -1] = 1.999
    with pytest.raises(ValueError, match="'atlas' have fractions"):
        save(nearly)
    assert not list(tmp_path.iterdir())
    save(np.where(ATLAS == 0, np.nan, ATLAS))
    assert_array_equal(zarr.open_array(path / "labels/atlas/0")[:], ATLAS.astype("i4"), strict=True)
    assert set(np.unique(zarr.open_array(path / "labels/atlas/2"))) <= {0, 17, 200}


@pytest.mark.parametrize("kind", ["itkwasm_gaussian", "dask_image_mode"])
def test_a_label_images_levels_are_trusted_unless_they_were_blended(path, kind):
    fine = ATLAS[:, :140, :8].astype("uint8")
    levels = [(fine, (1, 1, 1), None), (np.full((3, 70, 4), 9, "uint8"), (2, 2, 2), (0.5,) * 3)]
    write_ome_zarr(path, levels, extra={"image-label": {}}, more={"type": kind})
    expected = levels[1][0] if "mode" in kind else fine[::2, ::2, ::2]
    assert_array_equal(xvox.open(path, level=1), expected)
    assert_array_equal(xvox.open(path)[:, 20:].vox.levels[1], expected[:, 10:])


def test_an_image_in_a_plain_folder_named_labels_is_no_label_image(tmp_path):
    (tmp_path / "labels").mkdir()
    volume(NOISE).vox.save(tmp_path / "labels/scan.zarr")
    assert not xvox.open(tmp_path / "labels/scan.zarr").vox.is_labels


def spots():
    """Two times and two channels. The first channel has 40 bright voxels, all at the last time."""
    rng = np.random.default_rng(0)
    values = rng.normal(100, 10, (2, 2, 24, 256, 300)).astype("float32")
    values[0, 1].flat[rng.choice(values[0, 1].size, 40, replace=False)] = np.linspace(1e3, 3e3, 40)
    values[0, 0, 0, 0, :3], values[1, 1, 5, 5, 5] = (np.nan, np.inf, -np.inf), -20
    options = {"spacing": (1, 1, 1), "dt": 1, "extra_coords": {"channel": ["spots", "noise"]}}
    return xvox.create_voxeldata(values, dims=("channel", "time", *"kji"), **options)


def assert_windows_suit(path, da):
    first, second = omero_windows(path)
    for window, values in zip((first, second), da.values, strict=True):
        finite = values[np.isfinite(values)]
        assert (window["min"], window["max"]) == (finite.min(), finite.max())
    assert 2500 < first["end"] <= 3000
    assert [second["start"], second["end"]] == pytest.approx([69.1, 130.9], abs=1)


def test_the_range_has_every_value_and_the_window_spans_sparse_signal(path):
    (da := spots()).vox.save(path, "ome-zarr")
    assert_windows_suit(path, da)


@pytest.mark.slow
def test_the_range_is_gathered_from_other_processes(path):
    distributed = pytest.importorskip("distributed")
    da = spots()
    with (
        distributed.Client(n_workers=2, threads_per_worker=1, **NO_DASHBOARD),
        pytest.warns(UserWarning, match="large graph"),
    ):
        da.chunk(time=1, channel=1).vox.save(path, "ome-zarr")
    assert_windows_suit(path, da)


def test_padding_sets_no_range(path):
    values = numbered((4, 10, 10), "int16")
    values[0], values[1, 0] = -2000, -1990
    da = volume(values, attrs={"padding_range": [-2000, -1990]}).assign_coords(channel="CT")
    da.vox.save(path, "ome-zarr")
    [window] = omero_windows(path)
    assert (window["min"], window["max"]) == (110, 399)
    assert 110 <= window["start"] < window["end"] <= 399


@pytest.mark.parametrize("format", FORMATS)
def test_a_stated_range_is_widened_to_the_values(tmp_path, path, format):
    stated = {"min": -5, "max": 100, "start": 10, "end": 90}
    extra = {"omero": {"channels": [{"color": "FFFFFF", "window": stated}]}}
    write_ome_zarr(tmp_path / "in.zarr", [(NOISE, (1, 1, 1), None)], extra=extra)
    xvox.open(tmp_path / "in.zarr").vox.save(path, format)
    if format == "bricks":
        ours = json.loads((path / "volume.json").read_text())["xvox"]
        assert (ours["window"], ours["range"]) == ([50, 80], [97, 204])
    else:
        assert omero_windows(path) == [stated | {"max": 199}]


@pytest.fixture(params=["orientation-assumed", "qform-sform-mirrored"])
def doubtful(request, tmp_path):
    values = numbered((2, 3, 4), "uint8")
    if request.param == "orientation-assumed":
        write_analyze(file := tmp_path / "in.hdr", values)
    else:
        image = nibabel.Nifti1Image(values.T, np.eye(4))
        image.set_qform(np.diag([-1, 1, 1, 1]), code=1)
        image.header.set_xyzt_units("mm")
        image.to_filename(file := tmp_path / "in.nii")
    with warnings.catch_warnings(action="ignore"):
        return xvox.open(file), request.param


def findings(report):
    return {found.code for found in (*report.violations, *report.warnings)}


def is_doubted(path, code, image=None):
    in_header = code in findings(xvox.validate_orientation(path, image=image))
    assert in_header == (code in findings(xvox.open(path, image=image).vox.validate_orientation()))
    return in_header


def save_doubtful(da, path, **options):
    with pytest.warns(
        xvox.XvoxWarning, match="other tools will take that of the OME-Zarr"
    ) as caught:
        da.vox.save(path, "ome-zarr", **options)
    assert len(caught) == 1


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.4", "0.5", "0.6"])
def test_doubt_survives_copies_until_left_and_right_are_stated(tmp_path, doubtful, version):
    (da, code), path = doubtful, tmp_path / "b.zarr"
    save_doubtful(da, tmp_path / "a.zarr", labels={"cells": da > 3})
    save_doubtful(xvox.open(tmp_path / "a.zarr"), path, version=version)
    for term, remains in (("z=inferior-to-superior", True), ("x=left-to-right", False)):
        assert main(["orient", str(path), term]) == 0
        assert [is_doubted(path, code, image) for image in (None, "labels/cells")] == [remains] * 2
        assert main(["validate", str(path), "--strict", "--jobs", "1"]) == remains


def test_set_orientation_settles_the_doubt_of_the_label_images_too(tmp_path, doubtful):
    da, code = doubtful
    save_doubtful(da, tmp_path / "a.zarr", labels={"cells": da > 3})
    xvox.open(tmp_path / "a.zarr").vox.set_orientation(i="left-to-right").vox.save(
        tmp_path / "b.zarr"
    )
    assert not is_doubted(tmp_path / "b.zarr", code, "labels/cells")


def test_bricks_keep_doubt_without_a_warning(path, doubtful):
    doubtful[0].vox.save(path, "bricks")
    assert is_doubted(path, doubtful[1])


@pytest.mark.filterwarnings("ignore:.*changed after xvox wrote it")
def test_doubt_outlives_an_edit_that_leaves_the_terms(path, doubtful):
    da, code = doubtful
    save_doubtful(da, path)
    add_labels(path, (da.values, (1, 1, 1), None), space_axes())
    with editing(path) as attributes:
        entry_of(attributes)["datasets"][0]["coordinateTransformations"][0]["scale"] = [3, 3, 3]
    assert is_doubted(path, code)
    assert is_doubted(path, code, "labels/cells")
    assert main(["orient", str(path), "x=left-to-right"]) == 0
    assert not is_doubted(path, code)


def test_doubt_about_an_axis_too_oblique_for_a_term_is_kept(path, doubtful):
    da, code = doubtful
    save_doubtful(da.vox.affine.apply(affine(degrees=(30, 0, 0))), path, version="0.6")
    assert main(["orient", str(path), "z=inferior-to-superior"]) == 0
    assert is_doubted(path, code)
