"""Saving as Windows and macOS would have it: scanners, other locks, and names in any case."""

import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import dask.array
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xvox
from support.processes import files_of, python
from support.volumes import numbered, volume
from support.windows import denied, imitate_windows
from xvox.storage import staging

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the imitation reads /proc")

VALUES = numbered((3, 4, 5), "uint8")
OLD, NEW = (
    volume(VALUES).assign_attrs(task_name="old"),
    volume(VALUES + 1).assign_attrs(flip_angle=8),
)
TARGETS = [("a.zarr", None), ("a", "bricks"), ("a.nii", None), ("a.nrrd", None)]
TARGETS += [("a.ozx", None), ("a", "voxeldata")]

# Kills a writer before its first change in the target's folder, then before its second, and so on.
KILLING = """
import itertools, os, sys, numpy as np, pytest, xvox
from pathlib import Path
from support.processes import files_of
from support.windows import imitate_windows

def series(value, **coords):
    data = np.full((2, 2, 2, 2), value, "u1")
    array = xvox.create_voxeldata(data, dims=("time", *"kji"), spacing=(1, 1, 1), dt=1)
    return array.assign_attrs(flip_angle=value).assign_coords(coords)

def is_outer(path):
    return path.parent == target.parent or path.name in ("lock", "scratch", "result", "a.json")

imitate_windows(pytest.MonkeyPatch())
os.fsync = lambda descriptor: None  # A kill is no power cut.
old, new = series(1, b_value=("time", [0, 1000])), series(2)
for target in map(Path, sys.argv[1:]):
    states = []
    for array in (new, old):
        array.vox.save(target, overwrite=True)
        states.append(files_of(target.parent))
    absences = 0
    for moment in itertools.count():
        if not (child := os.fork()):
            count = itertools.count()
            def hook(event, arguments):
                is_change = event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")
                if is_change and is_outer(Path(arguments[0])) and next(count) == moment:
                    os.kill(os.getpid(), 9)
            sys.addaudithook(hook)
            new.vox.save(target, overwrite=True)
            os._exit(0)
        assert (killed := os.waitpid(child, 0)[1]) in (0, 9)
        left = files_of(target.parent)
        left = {name: left[name] for name in left if ".partial" not in name}
        if target.exists():
            assert {name: left[name] for name in left if ".old" not in name} in states, moment
        else:
            absences += 1
            with pytest.raises(FileNotFoundError, match="interrupted") as caught:
                xvox.open(target)
            ending = str(caught.value).split(" from every")[0].split()[-1]
            left |= {name.replace(ending, ""): left[name] for name in left if ending in name}
            assert states[1].items() <= left.items(), moment
        old.vox.save(target, overwrite=True)
        assert {name.split("/")[0] for name in states[1]} == set(os.listdir(target.parent)), moment
        if not killed:
            assert moment > 6 and 0 < absences < 5
            break
"""


@pytest.fixture
def scanner(monkeypatch):
    """A function that makes the renames fail for which ``holds(source, destination)`` is true."""
    imitate_windows(monkeypatch)
    monkeypatch.setattr(staging, "time", SimpleNamespace(sleep=lambda seconds: None))

    def block(holds):
        def guard(function):
            def call(source, destination):
                if holds(Path(source), Path(destination)):
                    raise denied()
                return function(source, destination)

            return call

        for name in ("rename", "replace"):
            monkeypatch.setattr(os, name, guard(getattr(os, name)))

    return block


@pytest.mark.slow
def test_a_killed_save_mixes_nothing_and_the_next_clears_up_after_it(tmp_path):
    done = python("-c", KILLING, tmp_path / "folder/a.zarr", tmp_path / "files/a.nii")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("name", "format"), TARGETS)
def test_every_rename_outlasts_a_scanner(tmp_path, scanner, name, format):
    tries = []
    scanner(lambda *paths: tries.append(paths) or tries.count(paths) < 3)
    for array in (OLD, NEW):
        array.vox.save(tmp_path / name, format, overwrite=True)
        assert_array_equal(xvox.open(tmp_path / name), array)
    assert tries
    assert {path.stem for path in tmp_path.iterdir()} == {"a"}


@pytest.mark.slow
@pytest.mark.parametrize("held", ["the result", "the target"])
@pytest.mark.parametrize(("name", "format"), TARGETS)
def test_a_result_that_cannot_be_put_in_place_is_kept(tmp_path, scanner, name, format, held):
    OLD.vox.save(target := tmp_path / name, format)
    before, is_held = files_of(tmp_path), [True]
    if held == "the result":
        scanner(lambda source, _: is_held and source.name == "result")
    else:
        scanner(lambda *paths: is_held and target in paths)
    with pytest.raises(PermissionError, match="finished result is kept") as caught:
        NEW.vox.save(target, format, overwrite=True)
    assert before.items() <= files_of(tmp_path).items()
    is_held.clear()
    OLD.vox.save(target, format, overwrite=True)
    kept = Path(re.search(r"kept at (\S+result)", str(caught.value))[1])
    assert_array_equal(xvox.open(kept), NEW)
    assert kept.with_name("a.json").exists() == (name == "a.nii")


def test_a_draft_that_is_being_written_is_left_alone(tmp_path, scanner):
    def save_meanwhile(block):
        OLD.vox.save(tmp_path / "a.nrrd")
        return block

    data = dask.array.from_array(VALUES + 1).map_blocks(save_meanwhile, meta=VALUES)
    volume(data).vox.save(tmp_path / "a.nrrd", overwrite=True)
    assert_array_equal(xvox.open(tmp_path / "a.nrrd"), VALUES + 1)


def test_a_users_dated_backup_is_no_leftover(tmp_path):
    for name in ("a.nii.20240101.old", "a.nii.20240101.partial"):
        (tmp_path / name).write_text("mine")
    for array in (OLD, NEW):
        array.vox.save(tmp_path / "a.nii", overwrite=True)
    assert list(files_of(tmp_path).values()).count(b"mine") == 2


def test_what_an_interrupted_save_set_aside_is_not_removed_while_it_is_read(tmp_path):
    OLD.vox.save(old := tmp_path / "a.zarr.xvox-0123abcd.old", "ome-zarr")
    with pytest.raises(ValueError, match="read from"):
        xvox.open(old)[1:].vox.save(tmp_path / "a.zarr", overwrite=True)


def test_a_source_is_known_under_a_name_that_only_the_disk_can_match(tmp_path):
    """A hard link stands for a name in another letter case, which resolving does not change."""
    volume(VALUES).vox.save(tmp_path / "scan.nrrd")
    (tmp_path / "SCAN.nrrd").hardlink_to(tmp_path / "scan.nrrd")
    with pytest.raises(ValueError, match="read from"):
        xvox.open(tmp_path / "scan.nrrd")[1:].vox.save(tmp_path / "SCAN.nrrd", overwrite=True)


@pytest.mark.parametrize(
    "names",
    [
        *([name] for name in ["aux", "NUL.txt", "Com1", "lpt²", "con .a", "a.", "a ", "a\tb"]),
        ["Zarr.JSON"],
        ["é" * 128],
        ["Cells", "cells"],
        ["caf\u00e9", "cafe\u0301"],
        ["\u00c4", "a\u0308"],
    ],
)
def test_label_names_that_some_system_cannot_hold_are_refused(tmp_path, names):
    with pytest.raises(ValueError, match=r"every system|Windows or macOS"):
        OLD.vox.save(tmp_path / "a.zarr", labels=dict.fromkeys(names, OLD))
    assert not list(tmp_path.iterdir())


def test_a_new_label_image_is_told_apart_from_those_of_the_source(tmp_path):
    labels = dict.fromkeys(["Cells", "auxiliary", "com10", "a.b"], volume(np.sign(VALUES)))
    OLD.vox.save(tmp_path / "a.zarr", labels=labels)
    source, added = xvox.open(tmp_path / "a.zarr"), {"cells": labels["Cells"]}
    with pytest.raises(ValueError, match="'Cells' and 'cells'"):
        source.vox.save(tmp_path / "b.zarr", labels=added)
    source.vox.save(tmp_path / "b.zarr", labels=added | {"Cells": None})
