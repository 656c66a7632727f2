"""What the commands write and print costs the user nothing that they had."""

import contextlib
import errno
import io
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import tifffile
from numpy.testing import assert_array_equal

import xvox
from support.dicom import write_series
from support.processes import files_of
from support.volumes import affine, numbered, volume, write_nifti
from xvox.cli.main import main

VALUES = numbered((3, 4, 5), "uint16")
RENDER = "render a.nii --size 16 16"

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs links, modes or a '?'")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_nifti(tmp_path / "a.nii", VALUES)


def run(line):
    return main(line.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "name"),
    [
        (f"{RENDER} -o out.tif", "out.tif"),
        (f"{RENDER} --save-state out.json", "out.json"),
        ("validate a.nii --html out.html", "out.html"),
    ],
)
def test_an_output_is_replaced_whole_or_not_at_all(tmp_path, monkeypatch, capsys, gpu, line, name):
    assert (run(line), run(line)) == (0, 0)
    before, write = files_of(tmp_path), Path.write_bytes

    def write_until_full(file, data):
        if name not in str(file.relative_to(tmp_path)):
            return write(file, data)
        write(file, data[:9])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    assert run(line) == 1
    assert f"Cannot write {name}" in capsys.readouterr().err
    assert files_of(tmp_path) == before


@needs_posix
def test_an_output_keeps_its_link_and_its_mode_and_may_have_the_longest_name():
    (page := Path("p" * 250 + ".html")).touch(0o600)
    Path("link.html").symlink_to(page)
    assert run("validate a.nii --html link.html") == 0
    assert ("a.nii" in page.read_text("utf-8"), page.stat().st_mode & 0o777) == (True, 0o600)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{RENDER} --save-state a.json", "sidecar of a.nii"),
        (f"{RENDER} --save-state task-a_bold.json", "not a view's state"),
        (f"{RENDER} --save-state a.bval", "not a view's state"),
        (f"{RENDER} --save-state a.nii", "nifti data"),
        (f"{RENDER} --save-state a.png", "picture's name"),
        (f"{RENDER} --save-state absent/b.json", "no such folder"),
        ("view a.nii --save-state a.json", "sidecar of a.nii"),
        (f"{RENDER} -o scan.png", "nifti data"),
        ("validate . --html scan.html", "nifti data"),
        ("convert a.nii a.bval --to nrrd --overwrite", "not a NIfTI"),
        ("convert ct ct/1.dcm --to nifti --overwrite", "not a NIfTI"),
        ("convert ct ct --to bricks --overwrite", "read from"),
    ],
)
def test_no_other_file_is_replaced(tmp_path, capsys, line, cause):
    Path("task-a_bold.json").write_text('{"EchoTime": 0.03}')
    Path("a.bval").write_text("0")
    write_series(tmp_path / "ct", VALUES, affine())
    for name in ("scan.png", "scan.html"):
        shutil.copy("a.nii", name)
    before = files_of(tmp_path)
    assert run(line) == 1
    assert cause in capsys.readouterr().err
    assert files_of(tmp_path) == before


def test_a_view_is_not_saved_over_its_source(gpu):
    source = Path("a.nii").rename("a.png")
    with pytest.raises(ValueError, match="read from"):
        xvox.open(source).vox.render(size=(16, 16)).save(source)


def test_the_header_of_bricks_is_not_taken_for_a_stale_sidecar():
    volume(VALUES).vox.save("bricks", "bricks")
    volume(VALUES + 1).vox.save("bricks/volume.nii", overwrite=True)
    assert_array_equal(xvox.open("bricks"), VALUES)


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    ["volume.nii.gz", "out.nrrd", "out.ozx", "out.ome.zarr", "out --to bricks", "k --to voxeldata"],
)
def test_a_dicom_folder_that_holds_its_conversion_converts_again(tmp_path, capsys, target):
    before = xvox.open(write_series(tmp_path / "ct", VALUES, affine())).load()
    (draft := Path("ct/b.nii.0123abcd.partial")).mkdir()
    shutil.copy("a.nii", draft / "result")
    for _ in range(2):
        assert run(f"convert ct ct/{target} --overwrite --quiet") == 0
    assert xvox.open("ct").equals(before)
    assert_array_equal(xvox.open(f"ct/{target.split()[0]}"), VALUES)
    capsys.readouterr()
    assert run("validate ct --json --jobs 1") == 0
    assert len(json.loads(capsys.readouterr().out)["items"]) == 2


@needs_posix
@pytest.mark.parametrize("format", ["ome-zarr", "voxeldata", "bricks", "nifti", "nrrd"])
def test_marks_of_a_url_are_plain_letters_in_a_path(tmp_path, format):
    target = tmp_path / "run #1?" / f"scan#2?%41.{'nii' if format == 'nifti' else format}"
    for values in (VALUES, VALUES + 1):
        volume(values).vox.save(target, format, overwrite=True)
    assert_array_equal(xvox.open(target), VALUES + 1)
    assert sorted(tmp_path.iterdir()) == [tmp_path / "a.nii", target.parent]
    assert list(target.parent.iterdir()) == [target]


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("*.nii", ["[a].nii", "a.nii"]),
        ("[a].nii", ["[a].nii"]),
        ("[ab].nii", ["a.nii"]),
        ("run[1]/?.nii", ["run[1]/b.nii"]),
        ("**/b.nii", ["run[1]/b.nii"]),
    ],
)
def test_wildcards_are_expanded_where_no_shell_has(capsys, pattern, found):
    Path("run[1]").mkdir()
    for name in ("[a].nii", "run[1]/b.nii"):
        shutil.copy("a.nii", name)
    assert run(f"validate {pattern} --json --jobs 1") == 0
    items = json.loads(capsys.readouterr().out)["items"]
    assert [Path(item["input"]).as_posix() for item in items] == found
    assert run(f"info {pattern}") == (len(found) > 1)
    assert ("takes one" in capsys.readouterr().err) == (len(found) > 1)


@pytest.mark.parametrize("encoding", ["ascii", "cp1252", "utf-8", None])
@pytest.mark.parametrize(
    "line", ["info {}", "validate {}", "convert a.nii {}.nrrd --quiet", "info {}.gz", "info . {}"]
)
def test_any_name_is_printed_to_any_stream(line, encoding):
    name = "\u8133" + os.fsdecode(b"\xff") * (sys.platform == "linux") + ".nii"
    shutil.copy("a.nii", name)
    stream = io.TextIOWrapper(io.BytesIO(), encoding) if encoding else io.StringIO()
    with (
        contextlib.redirect_stdout(stream),
        contextlib.redirect_stderr(stream),
        contextlib.suppress(SystemExit),
    ):
        assert run(line.format(name)) == line.endswith(".gz")
    stream.seek(0)
    assert ("\u8133" if encoding in ("utf-8", None) else "\\u8133") in stream.read()


def test_a_picture_does_not_replace_a_tiff_of_another_program(capsys):
    tifffile.imwrite("cells.tif", photo := numbered((4, 5, 3), "uint8"), photometric="rgb")
    assert run(f"{RENDER} -o cells.tif") == 1
    assert "is tiff data" in capsys.readouterr().err
    assert_array_equal(tifffile.imread("cells.tif"), photo)
