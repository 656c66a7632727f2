"""``xvox validate`` on folders of mixed, spread, copied and broken files."""

import gzip
import inspect
import json
import os
import shutil
import sys
import zipfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import nibabel
import numpy as np
import pytest
import zarr

import xvox
from support.analyze import write_analyze
from support.browser import decoded, running_chromium
from support.bruker import write_bruker
from support.dicom import enhanced, write, write_series
from support.fdf import write_slices
from support.nrrd_files import write_nrrd
from support.processes import python
from support.ultrasound import autc_record
from support.volumes import (
    RAS_TERMS,
    affine,
    numbered,
    space_axes,
    volume,
    write_nifti,
    write_ome_zarr,
)
from xvox.cli.audit import Workers
from xvox.cli.main import main
from xvox.formats.medical.dicom import header
from xvox.formats.registry import FORMATS

VALUES = numbered((4, 5, 6), "int16")
AWKWARD = "<img src=x onerror=\"document.title='run'\">\n\x1b[2J=é.nii"


def write_store(path, **terms):
    levels = [(VALUES, (1, 1, 1), None)]
    return write_ome_zarr(path, levels, space_axes(terms=RAS_TERMS | terms))


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def audit(capsys):
    def run(*arguments):
        code = main(["validate", "--jobs", "1", "--json", *map(str, arguments)])
        document = json.loads(capsys.readouterr().out)
        assert document["ok"] == (code == 0)
        return document

    return run


def codes(item):
    return [found["code"] for found in item["violations"] + item["warnings"]]


def listed(document):
    return [(item["input"], item["image"], item["status"]) for item in document["items"]]


def test_each_image_of_a_mixed_tree_is_one_item(audit):
    Path("t/deep").mkdir(parents=True)
    write_nifti(Path("t/deep/volume.nii.gz"), VALUES)
    Path("t/deep/volume.json").write_text("{}")
    write_nifti(Path("t/none.nii"), VALUES, sform_code=0, qform_code=0)
    mirrored = nibabel.Nifti1Image(VALUES, np.eye(4))
    mirrored.set_qform(np.diag([-1, 1, 1, 1]), 1)
    mirrored.to_filename("t/mirrored.nii")
    write_analyze(Path("t/old.hdr"), VALUES)
    write_nrrd(Path("t/detached.nhdr"), VALUES, affine())
    write_series(Path("t/series"), VALUES, affine())
    write_store(Path("t/store"))
    shutil.make_archive("t/zipped", "zip", "t/store")
    write_bruker(Path("t/study/1/pdata/1"), VALUES, affine())
    write_slices(Path("t/scan.img"), VALUES.astype("float32"), affine())
    volume(VALUES.astype("uint8"), units="mm").vox.save("t/bricks", "bricks")
    with zipfile.ZipFile("t/notes.zip", "w") as archive:
        archive.writestr("notes.txt", "none")
    Path("t/._none.nii").write_bytes(b"left by macOS")
    Path("t/deep/loop").symlink_to("..")
    if hasattr(os, "mkfifo"):
        os.mkfifo("t/pipe")
    found = audit("t", "t/deep", "t/none.nii")
    assert {item["input"]: (item["format"], item["basis"]) for item in found["items"]} == {
        "t/bricks": ("bricks", "derived"),
        "t/deep/volume.nii.gz": ("nifti", "derived"),
        "t/detached.nhdr": ("nrrd", "derived"),
        "t/mirrored.nii": ("nifti", "conflicting"),
        "t/none.nii": ("nifti", "unknown"),
        "t/old.hdr": ("analyze", "assumed"),
        "t/scan.img": ("fdf", "unknown"),
        "t/series": ("dicom", "derived"),
        "t/store": ("ome-zarr", "stated"),
        "t/study/1/pdata/1": ("bruker", "assumed"),
        "t/zipped.zip": ("ome-zarr", "stated"),
    }
    assert len(found["items"]) == 11
    (failed,) = [item for item in found["items"] if item["status"] == "error"]
    assert [finding["code"] for finding in failed["violations"]] == ["qform-sform-mirrored"]
    assert not found["ok"]
    assert "t/notes.zip" in found["skipped"]


def test_a_series_is_one_item_that_opens_as_named(audit, monkeypatch):
    write_series(Path("flat"), VALUES, affine(), prefix="a", series=1)
    write_series(Path("flat"), VALUES + 1, affine(), prefix="b", series=2)
    write(Path("flat/whole.dcm"), enhanced(VALUES + 2, affine(), series=3))
    for file in sorted(write_series(Path("spread"), VALUES + 3, affine(), series=4).iterdir()):
        Path("spread", file.stem).mkdir()
        file.rename(Path("spread", file.stem, "IM0"))
    shutil.copytree(write_series(Path("one"), VALUES + 4, affine(), series=5), "two")
    parse, parsed = header.parse_header, Counter()
    monkeypatch.setattr(
        header, "parse_header", lambda file: parsed.update([file.name]) or parse(file)
    )
    found = audit(".")
    assert [count for name, count in parsed.items() if "whole" not in name] == [1] * 20
    added = {("flat", "1"): 0, ("flat", "2"): 1, ("flat/whole.dcm", None): 2}
    added |= {("one", None): 4, ("spread", None): 3, ("two", None): 4}
    assert listed(found) == [(*name, "ok") for name in added]
    for (source, image), number in added.items():
        np.testing.assert_array_equal(xvox.open(source, image=image), VALUES + number)


def test_each_image_of_a_plate_and_each_recording_is_an_item(audit):
    for well in ("A/1", "A/2"):
        write_store(Path("plate.zarr", well, "0"))
        zarr.open_group(f"plate.zarr/{well}").attrs["ome"] = {"well": {"images": [{"path": "0"}]}}
    wells = [{"path": "A/1"}, {"path": "A/2"}]
    zarr.open_group("plate.zarr").attrs["ome"] = {"version": "0.5", "plate": {"wells": wells}}
    Path("probe").mkdir()
    for n in range(2):
        Path(f"probe/bf_part{n}.dat").write_bytes(autc_record(n, np.ones((2, 3, 4), "complex64")))
    assert listed(audit(".")) == [
        ("plate.zarr", "A/1/0", "ok"),
        ("plate.zarr", "A/2/0", "ok"),
        ("probe", None, "warning"),
    ]


def test_bad_files_are_findings_and_stop_nothing(audit):
    whole = write_nifti(Path("good.nii"), VALUES).read_bytes()
    Path("short.nii").write_bytes(whole[:-9])
    Path("empty.nrrd").touch()
    Path("empty.dcm").touch()
    Path("link.nii.gz").symlink_to("nowhere")
    write_analyze(Path("half.hdr"), VALUES)
    Path("half.hdr").unlink()
    (write_store(Path("broken.zarr")) / "zarr.json").write_text("{")
    (write_store(Path("hollow.zarr")) / "s0/zarr.json").unlink()
    cut = write_series(Path("cut"), VALUES, affine()) / "2.dcm"
    cut.write_bytes(cut.read_bytes()[:-9])
    (write_series(Path("gap"), VALUES, affine(), series=2) / "2.dcm").unlink()
    found = {item["input"]: item for item in audit(".", "absent.nii")["items"]}
    assert found.pop("good.nii")["status"] == "ok"
    assert codes(found.pop("gap")) == ["reader-warning"]
    names = "absent.nii broken.zarr cut empty.dcm empty.nrrd half.img hollow.zarr link.nii.gz"
    assert list(found) == [*names.split(), "short.nii"]
    for item in found.values():
        assert (item["status"], codes(item)[0]) == ("error", "input-unreadable")


def test_exit_codes(audit, capsys):
    good, bad = write_store(Path("good.zarr")), write_store(Path("bad.zarr"), x="sideways")
    silent = write_store(Path("silent.zarr"), z=None, y=None, x=None)
    partial = write_store(Path("partial.zarr"), x=None)
    assert [audit(one)["ok"] for one in (good, silent, partial, bad)] == [True, True, True, False]
    assert [audit(one, "--strict")["ok"] for one in (good, silent, partial)] == [True, False, False]
    assert codes(audit(bad)["items"][0]) == ["bad-value"]
    Path("empty").mkdir()
    assert main(["validate", "empty"]) == 1
    assert "No image" in capsys.readouterr().err
    for wrong in (["--html", "scan.nii"], ["--html", "no/a.html"], ["--jobs", "0"]):
        with pytest.raises(SystemExit, match="2"):
            main(["validate", *wrong, "."])


def test_a_url_is_an_item_without_its_secrets(audit, server):
    write_store(Path("a.zarr"))
    found = audit(f"{server.url}/a.zarr?key=secret", f"{server.url}/absent.nii?key=secret")
    assert [item["status"] for item in found["items"]] == ["ok", "error"]
    assert "secret" not in json.dumps(found)


def test_only_the_page_reads_voxels(audit):
    for file in write_store(Path("a.zarr")).glob("s0/c/*/*/*"):
        file.write_bytes(b"no chunk")
    noise = np.random.default_rng(0).random((40, 64, 64))
    packed = gzip.compress(write_nifti(Path("b.nii"), noise).read_bytes(), 1)
    Path("b.nii").unlink()
    Path("b.nii.gz").write_bytes(packed[:300_000] + bytes(len(packed) - 300_008) + packed[-8:])
    assert [item["status"] for item in audit(".")["items"]] == ["ok", "ok"]
    assert list(map(codes, audit(".", "--html", "a.html")["items"])) == [["input-unreadable"]] * 2


@pytest.mark.slow
def test_the_corpus_is_audited_without_decoding_a_voxel(audit, shared, monkeypatch):
    def trap(read):
        def trapped(source, *where, **more):
            # MINC keeps each slice's scale in arrays of their own.
            is_scale = str(getattr(source, "path", "")).endswith(("image-min", "image-max"))
            if not (is_scale or (more.get("checked") is False and source.shape[-2:] == (1, 1))):
                reads.append(source)
                raise OSError("a voxel was read")
            return read(source, *where, **more)

        return trapped

    reads = []
    for format in FORMATS.values():
        format.load_reader()
    packages = ("xvox.formats", "xvox.containers")
    for name, module in list(sys.modules.items()):
        for kind in vars(module).values() if name.startswith(packages) else ():
            read = vars(kind).get("read") if isinstance(kind, type) else None
            if inspect.isfunction(read) and "box" in read.__code__.co_varnames:
                monkeypatch.setattr(kind, "read", trap(read))
    found = audit(shared / "corpus")["items"]
    assert not reads
    items = {Path(item["input"]).relative_to(shared / "corpus").as_posix(): item for item in found}
    assert len(items) == len(found) == 73
    faults = [one for item in found for one in item["violations"]]
    planted = ["orientation-on-non-space", "missing-value", "bad-type", "duplicate-anatomical-axis"]
    assert [one["code"] for one in faults] == planted, faults
    for case in json.loads((shared / "corpus/cases.json").read_text())["cases"]:
        # The files of transfer_syntaxes are one series, and a scan has reconstructions.
        name = case["path"].replace("5.1/1", "5.1/1/pdata/1")
        item = items.get(name) or items[name.rpartition("/")[0]]
        if terms := case.get("orientation_ijk"):
            assert [item["voxel_axes"][dim] for dim in "ijk"] == terms, name
    # The trap works for every format.
    pictured = {item["format"]: item["input"] for item in reversed(found)}
    for item in audit(*pictured.values(), "--html", "a.html")["items"]:
        assert "a voxel was read" in item["violations"][0]["message"]


@pytest.mark.slow
def test_a_process_that_dies_costs_only_its_own_job():
    jobs = ["1", "__import__('os')._exit(9)", "3", "4"]
    with closing(Workers(2)) as workers:
        assert list(workers.map(eval, jobs, lambda job: "died")) == [1, "died", 3, 4]


@pytest.mark.slow
def test_names_stay_text_in_the_table_and_the_page():
    write_nifti(Path(AWKWARD), VALUES)
    Path("<b>broken.nii").touch()
    write_series(Path(os.fsdecode(b"caf\xe9")), VALUES, affine())
    line = ["-m", "xvox", "validate", ".", "--jobs", "2", "--html", "audit.html"]
    result = python(*line, env={"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, result.stderr) == (1, "")
    shown = ["<b>broken.nii", AWKWARD.replace("\n\x1b", r"\n\x1b"), r"caf\udce9"]
    *_, heading, broken, awkward, series, _, summary = result.stdout.splitlines()
    assert heading.startswith("Status")
    assert broken.split() == ["error", "unknown", "???", "nifti", shown[0], "input-unreadable"]
    assert awkward.endswith(shown[1].replace("é", r"\xe9"))
    assert series.split() == ["ok", "derived", "RAS", "dicom", shown[2]]
    assert summary.startswith("3 checked: 2 ok, 0 with warnings, 1 with errors.")
    with running_chromium(has_webgpu=False) as open_tab:
        page = open_tab(Path("audit.html").absolute().as_uri()).page
        assert (
            page.locator("h2").all_inner_texts() == page.locator("td a").all_inner_texts() == shown
        )
        pictures = page.locator("img").evaluate_all(
            "all => all.map(one => [one.naturalWidth, one.src])"
        )
    assert [width for width, _ in pictures] == [960, 960]
    truth = np.asarray(xvox.open(AWKWARD).vox.plot()).astype(int)
    assert np.abs(decoded(pictures[0][1].partition(",")[2])[..., :3] - truth).mean() < 2
