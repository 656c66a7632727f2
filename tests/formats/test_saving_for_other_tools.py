"""What xvox writes, as xvox and as other tools read it."""

import collections
import json
import zipfile
from pathlib import Path

import dask.array
import ngff_zarr
import nibabel.testing
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from ome_zarr.io import parse_url
from ome_zarr.reader import Reader
from ome_zarr_models import open_ome_zarr

import xvox
from support.processes import python
from support.stores import ignore_tilt
from support.volumes import OBLIQUE, affine, block_means, numbered, volume, world_of, write_ome_zarr

FORMS = [("a.ome.zarr", "0.4"), ("a.ome.zarr", None), ("a.ome.zarr", "0.6"), ("a.ozx", None)]
MIRRORED = OBLIQUE @ np.diag([1, -1, 1, 1])
CELLS = np.random.default_rng(0).choice(np.array([0, 3, 200], "u1"), (5, 70, 6))


@pytest.fixture(scope="module")
def everything():
    return xvox.create_voxeldata(
        numbered((2, 3, 5, 70, 6), "int16"),
        dims=("channel", "time", *"kji"),
        voxel_to_world=MIRRORED,
        orientation="LPS",
        units="um",
        dt=0.25,
        t0=3,
        extra_coords={
            "channel": ["DAPI", "<b>é"],
            "wavelength": ("channel", [405.5, np.nan], {"units": "nm"}),
            "day": np.datetime64("2020-01-02", "ns"),
        },
        name="a",
        attrs={"affines": {"world_to_lab": affine(degrees=(3, 4, 5))}, "echo": [1.5, 3]},
    )


@pytest.mark.parametrize(("name", "version"), FORMS)
@ignore_tilt
def test_everything_comes_back(tmp_path, everything, name, version):
    everything.vox.save(tmp_path / name, version=version)
    back = xvox.open(tmp_path / name)
    xr.testing.assert_identical(back, everything)
    assert np.abs(world_of(back) - world_of(everything)).max() < 1e-9
    assert back.vox.orientation == everything.vox.orientation


@pytest.mark.filterwarnings("ignore:::(ngff_zarr|ome_zarr|ome_zarr_models|pydantic_zarr)")
@pytest.mark.parametrize(("name", "version"), FORMS)
@ignore_tilt
def test_other_tools_open_it(tmp_path, everything, name, version):
    path, stored = tmp_path / name, everything.transpose("time", ...).values
    cells = volume(CELLS, MIRRORED, "LPS", units="um")
    everything.vox.save(path, version=version, labels={"cells": cells})
    images = ngff_zarr.from_ngff_zarr(str(path), validate=True).images
    assert_array_equal(images[0].data, stored)
    assert_array_equal(images[1].data, xvox.open(path, level=1).transpose("time", ...))
    assert_allclose([images[0].scale[axis] for axis in "tyx"], [0.25, 0.5, 1.25])
    if path.is_file():
        with zipfile.ZipFile(path) as archive:
            archive.extractall(path := tmp_path / "unpacked.zarr")
    nodes = list(Reader(parse_url(path))())
    assert_array_equal(nodes[0].data[0], stored)
    assert_array_equal(nodes[-1].data[0], CELLS)
    if version == "0.6":
        pytest.importorskip("ome_zarr_models.v06", reason="it needs Python 3.12 or later")
    model = open_ome_zarr(zarr.open_group(path, mode="r"))
    assert (type(model).__name__, model.ome_zarr_version) == ("Image", version or "0.5")


def test_in_06_the_standard_keys_alone_hold_the_affine(tmp_path, everything):
    everything.vox.save(path := tmp_path / "a.zarr", version="0.6")
    del zarr.open_group(path).attrs["xvox"]
    for space, expected in (
        ("world", everything),
        ("lab", everything.vox.affine.apply("world_to_lab")),
    ):
        found = xvox.open(path).vox.affine.apply(f"world_to_{space}")
        assert np.abs(world_of(found) - world_of(expected)).max() < 1e-9
        assert found.vox.orientation == expected.vox.orientation


@pytest.mark.parametrize("version", ["0.4", "0.5", "0.6"])
@ignore_tilt
def test_a_real_oblique_series(tmp_path, version):
    with pytest.warns(xvox.XvoxWarning, match="2000 s apart"):
        da = xvox.open(Path(nibabel.testing.data_path) / "example4d.nii.gz")
    da.vox.save(tmp_path / "a.zarr", version=version)
    back = xvox.open(tmp_path / "a.zarr")
    assert_array_equal(back, da)
    assert np.abs(world_of(back) - world_of(da)).max() < 1e-9


def test_an_ozx_is_laid_out_as_rfc_9_recommends(tmp_path):
    volume(CELLS).vox.save(tmp_path / "a.ozx")
    with zipfile.ZipFile(tmp_path / "a.ozx") as archive:
        assert json.loads(archive.comment) == {"ome": {"version": "0.5"}}
        assert archive.namelist()[:3] == ["zarr.json", "0/zarr.json", "1/zarr.json"]
        assert {member.compress_type for member in archive.infolist()} == {zipfile.ZIP_STORED}
        assert "sharding_indexed" in archive.read("0/zarr.json").decode()
    with pytest.raises(ValueError, match=r"version 0\.4"):
        volume(CELLS).vox.save(tmp_path / "b.ozx", version="0.4")


def test_finer_axes_are_halved_first(tmp_path):
    volume(np.ones((40, 160, 160), "u1"), affine((4, 1, 1))).vox.save(tmp_path / "a.zarr")
    shapes = [level.shape for level in xvox.open(tmp_path / "a.zarr").vox.levels]
    assert shapes == [(40, 160, 160), (40, 80, 80), (40, 40, 40)]


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", ">i2", "u4", "i8", "f2", "f8", "c8", "bool"])
def test_every_dtype_comes_back_and_its_levels_are_rounded_means(tmp_path, dtype):
    values = np.random.default_rng(0).integers(-100, 100, (4, 66, 4)).astype(dtype)
    volume(values).vox.save(tmp_path / "a.zarr")
    fine, coarse = xvox.open(tmp_path / "a.zarr").vox.levels
    assert_array_equal(fine.values, values.astype(values.dtype.newbyteorder("=")), strict=True)
    means = block_means(values.astype(complex if dtype == "c8" else float))
    assert_array_equal(coarse, np.rint(means) if values.dtype.kind in "iu" else means.astype(dtype))


@pytest.mark.parametrize("format", ["ome-zarr", "bricks"])
def test_labels_keep_their_values_at_every_level(tmp_path, format):
    labels = np.pad(CELLS, [(0, 1), (0, 70), (0, 0)], "wrap")
    volume(labels).vox.save(tmp_path / "a", format, downsample="mode")
    xvox.open(tmp_path / "a").vox.save(tmp_path / "b", format)
    levels = xvox.open(tmp_path / "b").vox.levels
    assert [set(np.unique(level)) - {0, 3, 200} for level in levels] == [set()] * 3
    blocks = labels.reshape(3, 2, 70, 2, 3, 2).transpose(0, 2, 4, 1, 3, 5).reshape(-1, 8).tolist()
    commonest = [max(block, key=lambda value: (block.count(value), value)) for block in blocks]
    assert levels[1].values.ravel().tolist() == commonest


@pytest.mark.slow
@pytest.mark.parametrize("chunks", [(64, 64, 64), (1, 300, 280), (32, 128, 16), (150, 300, 280)])
@pytest.mark.parametrize("format", ["ome-zarr", "bricks"])
def test_a_stored_source_is_read_once(server, chunks, format):
    values = numbered((150, 300, 280), "uint8") | 1
    write_ome_zarr(server.root / "in.zarr", [(values, (1, 1, 1), None)], chunks=chunks)
    xvox.open(f"{server.url}/in.zarr").vox.save(server.root / "out", format)
    assert len(server.chunks) == len(set(server.chunks))
    assert_array_equal(xvox.open(server.root / "out"), values)


@pytest.mark.slow
def test_a_computed_source_is_computed_once_and_every_level_is_aligned(tmp_path):
    calls = collections.Counter()

    def counted(block, block_id=None):
        calls[block_id] += 1
        return block

    k, j, i = np.ogrid[:40, :1200, :520]
    ramp = dask.array.from_array((8 * k + 16 * j + 32 * i).astype("f4"), (30, 170, 100))
    volume(ramp.map_blocks(counted, meta=ramp._meta)).vox.save(tmp_path / "a.zarr")
    assert set(calls.values()) == {1}
    for level in xvox.open(tmp_path / "a.zarr").vox.levels[:4]:
        assert_array_equal(level, 8 * level.z + 16 * level.y + 32 * level.x)


def test_windows_and_colours_are_kept_for_the_channels_selected(tmp_path):
    channels = [
        {"label": name, "color": color, "window": {"min": 0, "max": 99, "start": n, "end": 50}}
        for n, (name, color) in enumerate([("a", "FF0000"), ("b", "00FF7F")])
    ]
    axes = [{"name": "c", "type": "channel"}, *({"name": n, "unit": "meter"} for n in "zyx")]
    level = (numbered((2, 3, 3, 3), "u1"), (1, 1, 1, 1), None)
    write_ome_zarr(tmp_path / "in.zarr", [level], axes, extra={"omero": {"channels": channels}})
    xvox.open(tmp_path / "in.zarr")[::-1].vox.save(tmp_path / "out.zarr")
    written = zarr.open_group(tmp_path / "out.zarr").attrs["ome"]["omero"]["channels"]
    assert written == [channel | {"active": True} for channel in channels[::-1]]
    assert xvox.open(tmp_path / "out.zarr").color.values.tolist() == ["#00FF7F", "#FF0000"]


def test_what_has_no_place_is_pointed_out(tmp_path):
    options = {"dims": ("time", *"kji"), "spacing": (1, 1, 1), "time": [0, 1, 5]}
    da = xvox.create_voxeldata(np.ones((3, 2, 2, 2)), attrs={"odd": object()}, **options)
    with pytest.warns(xvox.XvoxWarning) as caught:
        da.vox.save(tmp_path / "a.zarr")
    assert ["uneven" in str(caught[0].message), "'odd'" in str(caught[1].message)] == [True] * 2
    assert xvox.open(tmp_path / "a.zarr").time.values.tolist() == [0, 1, 5]


@pytest.mark.slow
@ignore_tilt
def test_the_command_converts_with_labels_and_shows_progress(tmp_path, everything):
    cells = volume(CELLS, MIRRORED, "LPS", units="um")
    everything.vox.save(tmp_path / "in.ozx", labels={"cells": cells})

    def convert(line):
        return python("-m", "xvox", "convert", "in.ozx", *line.split(), cwd=tmp_path)

    done = convert("out.zarr --ome-version 0.4")
    assert (done.returncode, done.stdout, "100%" in done.stderr) == (0, "out.zarr\n", True)
    assert xvox.open(tmp_path / "out.zarr").equals(everything)
    assert xvox.open(tmp_path / "out.zarr", image="labels/cells").equals(cells)
    for line, remedy in (("out.zarr", "--overwrite"), ("out --to bricks", "--select")):
        done = convert(line)
        assert (done.returncode, remedy in done.stderr.splitlines()[-1]) == (1, True)
    assert convert("out --to bricks --select time=-1 --select channel=1").returncode == 0
    assert_array_equal(xvox.open(tmp_path / "out"), everything[1, -1])
