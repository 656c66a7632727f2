"""What every reader must do, from a path and over HTTP."""

import os
import pickle
import shutil

import nibabel
import numpy as np
import pytest
from aiohttp import web
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support import (
    analyze,
    bruker,
    dicom,
    fdf,
    minc,
    nrrd_files,
    other_formats,
    svs,
    tiff,
    ultrasound,
)
from support.servers import server_without_ranges
from support.volumes import (
    RAS_TERMS,
    affine,
    dense_world,
    space_axes,
    volume,
    world_of,
    write_nifti,
    write_ome_zarr,
)

VALUES = np.random.default_rng(0).integers(1, 60000, (40, 50, 60), dtype=np.uint16)


def ome(path, **options):
    level = (VALUES, np.diag(affine())[:3], affine()[:3, 3])
    options = {"chunks": (16, 16, 32)} | options
    return write_ome_zarr(path, [level], space_axes(terms=RAS_TERMS), **options)


def saved(path, **options):
    volume(VALUES, affine()).vox.save(path, **options)
    return path


def zipped(path):
    """As a file manager does it: compressed, and with the folder itself inside."""
    store = ome(path.with_suffix(""), shards=(32, 32, 64))
    shutil.make_archive(store, "zip", store.parent, store.name)
    return path


WRITERS = {
    "a.nii": lambda path: write_nifti(path, VALUES),
    "a é.nii.gz": lambda path: write_nifti(path, VALUES),
    "two.nii": lambda path: write_nifti(path, VALUES, kind=nibabel.Nifti2Image),
    "pair.hdr": lambda path: write_nifti(path, VALUES, kind=nibabel.Nifti1Pair),
    "v4.ome.zarr": lambda path: ome(path, version="0.4"),
    "v5 [é].ome.zarr": ome,
    "sharded.zarr": lambda path: ome(path, shards=(32, 32, 64)),
    "ours.ozx": saved,
    "zipped.zarr.zip": zipped,
    "bricks": lambda path: saved(path, format="bricks"),
    "ours.nii.gz": saved,
    "ours.nrrd": saved,
    "ours": lambda path: saved(path, format="voxeldata"),
}
for module in (analyze, bruker, dicom, fdf, minc, nrrd_files, other_formats, svs, tiff, ultrasound):
    for name, write in module.CONTRACT.items():
        WRITERS[name] = lambda path, write=write: write(path, VALUES, affine())

# What a format cannot hold.
DTYPES = {"2dseq": np.int32, "a.fdf": np.float32}
NO_ANATOMY = {"a.fdf", "one.scan", "confusius.zarr", "a.mrc", "a.ims", *tiff.NO_ANATOMY}
UNITS = {"a.mrc": "angstrom"}


@pytest.fixture(params=WRITERS)
def path(request, tmp_path):
    return WRITERS[request.param](tmp_path / request.param)


def assert_is_the_volume(da, name):
    xvox.validate_voxeldata(da)
    if name == "a.svs":  # Its planes are depths of focus, and it has no origin.
        assert_array_equal(pickle.loads(pickle.dumps(da))[:, 0, ::-3], VALUES[:, ::-3])
        assert_allclose(da.vox.spacing["i"], affine()[2, 2])
        return
    assert da.chunks is not None
    assert da.dtype == DTYPES.get(name, VALUES.dtype)
    assert_array_equal(da[30:3:-4, 7, 5:], VALUES[30:3:-4, 7, 5:])
    assert_array_equal(pickle.loads(pickle.dumps(da)), VALUES)
    assert_allclose(world_of(da), dense_world(VALUES.shape, affine()))
    assert da.vox.affine.units == UNITS.get(name, "mm")
    terms = dict(zip("kji", RAS_TERMS.values(), strict=True))
    assert da.vox.orientation == ({} if name in NO_ANATOMY else terms)


@pytest.mark.slow
def test_from_a_path(path):
    assert_is_the_volume(xvox.open(path), path.name)
    assert_is_the_volume(xvox.open(f"file://{path}", chunks={"k": 7}), path.name)


@pytest.mark.slow
def test_over_http(path, server):
    assert_is_the_volume(xvox.open(f"{server.url}/{path.name}"), path.name)


@pytest.mark.slow
def test_over_http_with_a_query_and_headers(path, server):
    def needs_credentials(request):
        allowed = request.query.get("sig") == "1" and request.headers.get("X-Key") == "2"
        return None if allowed else web.Response(status=403)

    server.fault, url = needs_credentials, f"{server.url}/{path.name}?sig=1"
    assert_is_the_volume(xvox.open(url, storage_options={"headers": {"X-Key": "2"}}), path.name)
    with pytest.raises(PermissionError, match="HTTP 403"):
        xvox.open(url)


@pytest.mark.slow
def test_through_nginx(path, nginx):
    assert_is_the_volume(xvox.open(f"{nginx(path.parent)}/{path.name}"), path.name)


@pytest.mark.slow
def test_from_s3(path, server):
    options = {"anon": True, "endpoint_url": server.url}
    (bucket := path.parent / "bucket").mkdir()
    for file in path.parent.iterdir():
        if file != bucket:
            file.rename(bucket / file.name)
    da = xvox.open(f"s3://bucket/{path.name}", storage_options=options)
    assert_is_the_volume(da, path.name)
    assert da.vox.network.total_bytes > VALUES.nbytes


@pytest.mark.slow
def test_from_a_server_that_ignores_ranges(path):
    with server_without_ranges(path.parent) as url:
        assert_is_the_volume(xvox.open(f"{url}/{path.name}"), path.name)


@pytest.mark.slow
@pytest.mark.parametrize("status", [403, 500, 503])
def test_a_failed_read_is_an_error_never_zeros(path, server, status):
    da = xvox.open(f"{server.url}/{path.name}", storage_options={"retries": 1})
    server.fault = lambda request: web.Response(status=status)
    with pytest.raises(OSError, match=f"Cannot read the voxels of {server.url}.*HTTP {status}"):
        da.compute()
    server.fault = lambda request: None
    assert_array_equal(da.squeeze(), VALUES)


def test_a_relative_path_survives_a_change_of_directory(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    da = xvox.open(path.name)
    monkeypatch.chdir(path.anchor)
    assert_array_equal(da.squeeze(), VALUES)


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["deleted", "rewritten"])
def test_a_source_that_is_no_longer_the_one_opened_is_an_error(path, fate):
    da = xvox.open(path)
    for file in path.parent.rglob("*"):
        os.utime(file, (0, 0))
    if fate == "deleted":
        shutil.rmtree(path.parent)
    with pytest.raises(OSError, match="Cannot read the voxels"):
        da.compute()


def test_an_absent_source_is_named(path, server):
    for absent in (path.with_name(f"no-{path.name}"), f"{server.url}/no-{path.name}"):
        with pytest.raises(FileNotFoundError, match="no-"):
            xvox.open(absent)


def test_an_absent_level_or_format_is_named(path):
    with pytest.raises(IndexError, match="levels 0 to 0, not 1"):
        xvox.open(path, level=1)
    with pytest.raises(ValueError, match="not 'jpeg'"):
        xvox.open(path, format="jpeg")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(lacks a unit|no translations)")
@pytest.mark.corpus(where=lambda c: c["format"] in ("nifti", "ome-zarr") and "probes" in c)
@pytest.mark.parametrize("served", [False, True])
def test_real_files_match_their_probes(shared, case, served, request):
    root = request.getfixturevalue("shared_url") if served else shared
    da = xvox.open(f"{root}/corpus/{case['path']}")
    assert list(da.shape[-3:]) == case["shape_kji"]
    assert sorted(da.shape[:-3]) == sorted(case["extra_dims"].values())
    first = da[(0,) * (da.ndim - 3)]
    to_voxel = np.linalg.inv(da.vox.affine.voxel_to_world)
    for probe in case["probes"]:
        index = tuple(probe["ijk"][::-1])
        if probe["ras_mm"] is not None:
            world = probe["ras_mm"][::-1]
            index = tuple(np.rint(to_voxel @ [*world, 1]).astype(int)[:3])
            assert_allclose(world_of(first[index]), world, atol=0.05)
        assert abs(first[index].values - probe["value"]) <= 1e-5 * np.abs(case["range"]).max()
    if case.get("orientation_ijk"):
        assert [da.vox.orientation[dim] for dim in "ijk"] == case["orientation_ijk"]
    if da.size < 10**8:
        values = da.values.astype(float)
        assert abs(values.sum() - case["sum_all"]) <= 1e-6 * np.abs(values).sum()
