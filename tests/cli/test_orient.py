"""``xvox orient``: the terms change, and nothing else does."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import xvox
from support.stores import (
    LEVEL,
    VALUES,
    add_labels,
    editing,
    ignore_tilt,
    own_axes,
    with_second_system,
)
from support.volumes import RAS_TERMS, affine, restored, space_axes, volume, write_ome_zarr
from xvox.cli.main import main

RAS_AXES = space_axes(terms=RAS_TERMS)
LAS_TERMS = RAS_TERMS | {"x": "right-to-left"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.ome.zarr"


def orient(path, *flags, **terms):
    return main(["orient", str(path), *(f"{axis}={term}" for axis, term in terms.items()), *flags])


def files_in(folder):
    return {
        file.relative_to(folder).as_posix(): file.is_file() and file.read_bytes()
        for file in folder.rglob("*")
    }


def assert_sound(path, terms):
    report = xvox.validate_orientation(path)
    assert (report.axes, report.violations, report.warnings) == (terms, [], [])


@pytest.mark.parametrize(("version", "name"), [("0.4", ".zattrs"), ("0.5", "zarr.json")])
def test_only_the_terms_change(path, capsys, version, name):
    axes = [{"name": "t", "type": "time", "orientation": None}, *space_axes(terms={"x": "LPS"})]
    extra = {"note": ["µ", 0.1 + 0.2, 2**70]}
    write_ome_zarr(path, [(VALUES[None], (1, 1, 1, 1), None)], axes, version, extra)
    (path / name).chmod(0o640)
    before, mode = files_in(path), (path / name).stat().st_mode
    assert orient(path, t="none", **RAS_TERMS) == 0
    assert "x: left-to-right" in capsys.readouterr().out
    after, expected = files_in(path), json.loads(before.pop(name))
    own_axes(expected.get("attributes", expected))[:] = [{"name": "t", "type": "time"}, *RAS_AXES]
    assert json.loads(after.pop(name)) == expected
    assert (after, (path / name).stat().st_mode) == (before, mode)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("z=up", "not an anatomical term"),
        ("k=left-to-right", "no axis 'k'"),
        ("z=right-to-left", "already runs that way"),
        ("z=none z=none", "named twice"),
        ("z=none --system atlas", "no coordinate system"),
        ("z=none --image 3", "not an OME-Zarr image"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(path, capsys, words, cause):
    before = files_in(write_ome_zarr(path, [LEVEL], RAS_AXES))
    assert main(["orient", str(path), *words.split()]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
    assert files_in(path) == before


def test_a_url_is_refused(path, server, capsys):
    write_ome_zarr(path, [LEVEL])
    assert orient(f"{server.url}/{path.name}", **RAS_TERMS) == 1
    assert "Download it" in capsys.readouterr().err


def test_a_full_disk_leaves_the_image_and_its_labels_as_they_were(path, monkeypatch):
    add_labels(write_ome_zarr(path, [LEVEL], RAS_AXES), axes=RAS_AXES)
    before, write, room = files_in(path), Path.write_bytes, [True, False]

    def write_until_full(file, data):
        if not room.pop(0):
            write(file, data[:9])
            raise OSError("No space left on device")
        write(file, data)

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    assert orient(path, x="right-to-left") == 1
    assert (files_in(path), room) == (before, [])


@pytest.mark.parametrize(
    ("name", "version"), [("a.zarr", "0.4"), ("a.zarr", "0.6"), ("a.ozx", "0.5")]
)
@ignore_tilt
def test_a_store_of_ours_keeps_its_tilt_and_its_labels_follow(tmp_path, name, version):
    array = volume(*restored(VALUES, affine(degrees=(5, 3, 0)), (1, 2, 0), (1, -1, -1)))
    array.vox.save(path := tmp_path / name, version=version, labels={"cells": array})
    assert orient(path, y="left-to-right") == 0
    terms = ["posterior-to-anterior", "left-to-right", "superior-to-inferior"]
    assert_sound(path, dict(zip("zyx", terms, strict=True)))
    for da in (xvox.open(path), xvox.open(path, image="labels/cells")):
        assert da.vox.orientation == dict(zip("kji", terms, strict=True))
        assert_array_equal(da.vox.affine.voxel_to_world, array.vox.affine.voxel_to_world)
        assert_array_equal(da.values, array.values)


@ignore_tilt
def test_it_settles_a_contradiction_and_brings_the_tilt_back(path):
    volume(VALUES, matrix := affine(degrees=(5, 0, 0))).vox.save(path)
    with editing(path) as attributes:
        own_axes(attributes)[2]["orientation"]["value"] = "right-to-left"
    assert orient(path, x="right-to-left") == 0
    assert_sound(path, LAS_TERMS)
    assert_array_equal(xvox.open(path).vox.affine.voxel_to_world, matrix)


def test_another_coordinate_system_is_named(path):
    write_ome_zarr(path, [LEVEL], RAS_AXES)
    with_second_system(path, RAS_AXES, np.diag([1.0, 1, -1, 1])[:3].tolist())
    assert orient(path, "--system", "atlas", x="right-to-left") == 0
    assert_sound(path, RAS_TERMS)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_consolidated_copies_follow(path, version):
    zarr.create_group(path, zarr_format=2 if version == "0.4" else 3)
    write_ome_zarr(path / "0", [LEVEL], RAS_AXES, version)
    zarr.consolidate_metadata(path)
    assert orient(path / "0", x="right-to-left") == 0
    seen = zarr.open_group(path, mode="r", use_consolidated=True)["0"].attrs.asdict()
    assert own_axes(seen) == space_axes(terms=LAS_TERMS)


def test_a_zipped_folder_keeps_its_other_members(path, tmp_path):
    write_ome_zarr(path, [LEVEL], version="0.4")
    archive = shutil.make_archive(tmp_path / "b", "zip", tmp_path, path.name)

    def members():
        with zipfile.ZipFile(archive) as file:
            return {one.filename: (one.compress_type, file.read(one)) for one in file.infolist()}

    before = members()
    assert orient(archive, **RAS_TERMS) == 0
    assert_sound(archive, RAS_TERMS)
    assert [name for name, one in members().items() if one != before.pop(name)] == [
        f"{path.name}/.zattrs"
    ]
    assert not before
