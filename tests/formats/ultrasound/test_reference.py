"""The results that ConfUSIus recorded for synthetic files, or what their notes ask for."""

import copy
import json

import h5py
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.paths import SHARED_DATA
from support.ultrasound import TO_VOXEL, TO_WORLD

LISTING = SHARED_DATA / "voxeldata/expected.json"
ENTRIES = json.loads(LISTING.read_text("utf-8"))["entries"] if LISTING.exists() else []
ENTRIES = [entry for entry in ENTRIES if not entry["file"].endswith(".nii")]
RCA = "scan-v1-4drca.scan"


def recorded(file, **options):
    (entry,) = (item for item in ENTRIES if (item["file"], item["options"]) == (file, options))
    return copy.deepcopy(entry["result"])


def wanted(entry):
    """Return the record, changed as its notes ask and without xarray's or dask's default names."""
    file, options = entry["file"], entry["options"]
    if file.startswith("echoframe-current"):
        result = recorded("echoframe-v1-padded/bf_acq.dat")
        del result["attrs"]["beamforming_method"]
    elif "bps_path" in options:
        result = recorded(file, bps_path="brain-v1.bps")
    else:
        result = recorded(file, **options)
    if file.startswith("echoframe"):
        result["name"] = "bf_acq"
    if file.startswith("echoframe-cropped"):
        for row, shift in zip(result["voxel_to_world"], [0, 1.1, -0.1], strict=False):
            row[3] = shift
    if file == "multipose.zarr":
        result["name"] = None
    if file == "autc":
        # The model demands one, and ConfUSIus fills in the same when it validates.
        result["coords"]["time"]["attrs"].setdefault("volume_acquisition_duration", 0.002)
    return result


def assert_matches(da, result):
    xvox.validate_voxeldata(da)
    assert da.chunks is not None
    assert [da.name, list(da.dims), list(da.shape), da.dtype] == [
        result[key] for key in ("name", "dims", "shape", "dtype")
    ]
    values = da.values.astype(complex)
    weighted = (values.ravel() * np.arange(1, values.size + 1)).sum()
    pairs = [(values.sum(), result["sum"]), (weighted, result["weighted_sum"])]
    pairs += [(da[tuple(probe["index"])].values, probe["value"]) for probe in result["probes"]]
    for found, expected in pairs:
        assert_allclose(found, complex(*np.atleast_1d(expected)), rtol=1e-9)
    assert_allclose(da.vox.affine.voxel_to_world, result["voxel_to_world"], 1e-9, 1e-9)
    assert (da.vox.affine.units, da.vox.orientation) == (result["units"], {})
    assert set(da.vox.affine.spaces) == set(result["affines"] or {})
    for name, matrix in da.vox.affine.spaces.items():
        assert_allclose(matrix, result["affines"][name], 1e-9, 1e-9)
    assert set(da.coords) - set("zyx") == set(result["coords"])
    for name, coordinate in result["coords"].items():
        assert list(da[name].dims) == coordinate["dims"]
        assert_allclose(da[name], coordinate["values"], 1e-9, 1e-9)
        assert_same_attrs(da[name].attrs, coordinate["attrs"])
    assert_same_attrs(da.attrs, result["attrs"])


def assert_same_attrs(found, expected):
    assert set(found) - {"affines"} == set(expected)
    for key, value in expected.items():
        assert found[key] == (value if isinstance(value, str | int) else pytest.approx(value, 1e-9))


@pytest.mark.slow
@pytest.mark.parametrize(
    "entry",
    [entry for entry in ENTRIES if entry["file"] != RCA] or [None],
    ids=lambda entry: entry and "-".join([entry["file"], *map(str, entry["options"].values())]),
)
def test_recorded_results(shared, entry, tmp_path):
    source, options = shared / "voxeldata" / entry["file"], dict(entry["options"])
    if "bps_path" in options:
        options["bps_path"] = source.with_name(options["bps_path"])
    if source.name == "autc":
        da = xvox.convert_autc_dats_to_zarr(source, tmp_path / "iq.zarr", **options)
        assert_matches(xvox.open(source, **options), wanted(entry))
    else:
        da = xvox.open(source, **options)
    if options or source.suffix == ".zarr":
        assert xr.open_dataarray(source, engine="xvox", **options).identical(da)
    if source.suffix == ".scan":
        da = da.vox.affine.apply("world_to_lab")
    assert_matches(da, wanted(entry))


def test_the_row_column_mode_follows_the_formula_of_a_plane(shared):
    da = xvox.open(shared / "voxeldata" / RCA).vox.affine.apply("world_to_lab")
    with h5py.File(shared / "voxeldata" / RCA) as top:
        meta = top["acqMetaData"]
        matrix = TO_WORLD @ meta["probeToLab"][()] @ meta["voxelsToProbe"][()] @ TO_VOXEL
    assert_array_equal(da, np.arange(360).reshape(3, 6, 4, 5).swapaxes(1, 2))
    assert_allclose(da.vox.affine.voxel_to_world, matrix, atol=1e-12)
    plane = recorded("scan-v1-2d.scan")["coords"]["time"]
    assert_allclose(da.time, plane["values"][:3])
    assert da.time.attrs == plane["attrs"]


@pytest.mark.parametrize(
    "file", ["scan-v1-4d.scan", "scan-v2-dim6.scan", "echoframe-v0/bf_acq.dat", "cropped.zarr"]
)
def test_over_http(shared, shared_url, file):
    remote = xvox.open(f"{shared_url}/voxeldata/{file}")
    assert remote.identical(xvox.open(shared / "voxeldata" / file))


def test_an_interleaved_sweep_consolidates_and_keeps_its_way_to_the_lab(shared):
    da = xvox.open(shared / "voxeldata/scan-v1-4d-multiarray.scan")
    merged = xvox.consolidate_poses(da).vox.affine.apply("world_to_lab")
    placed = da.vox.affine.apply("world_to_lab")
    assert merged.sizes["k"] == 16
    order = np.argsort(placed.values[0].ravel())[np.argsort(np.argsort(merged.values[0].ravel()))]
    for axis in "zyx":
        assert_allclose(merged[axis].values.ravel(), placed[axis].values.ravel()[order], atol=1e-9)
