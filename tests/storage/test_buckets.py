"""Saving to a real S3 server, and finding images there."""

import json
import os
import subprocess
import sys
import tempfile

import dask.array
import distributed
import fsspec
import ngff_zarr
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from ome_zarr.io import parse_url
from ome_zarr.reader import Reader

import xvox
from support.buckets import SECRET
from support.dicom import write_series
from support.processes import NO_DASHBOARD, files_of, started
from support.volumes import affine, numbered, volume
from xvox.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:::(ngff_zarr|ome_zarr|botocore)")

OLD, NEW = numbered((70, 9, 8), "uint16"), numbered((80, 6, 5), "uint16")[::-1]

# Each line of input starts a save in a forked child, which is killed after four calls of a step.
KILLER = """
import json, os, signal, sys
import numpy as np, s3fs, xvox, xvox.formats.saving, xvox.formats.microscopy.ome_zarr.writer
from xvox.storage import bucket

def die_later(*arguments):
    real(*arguments)
    calls.append(step)
    if len(calls) >= 4:
        os.kill(os.getpid(), signal.SIGKILL)

ones = np.ones((64, 32, 32), "uint16")
ones = xvox.create_voxeldata(ones, dims=("k", "j", "i"), voxel_to_world=np.eye(4))
for url, options, step in map(json.loads, sys.stdin):
    if not os.fork():
        real, calls = getattr(bucket, step), []
        setattr(bucket, step, die_later)
        ones.vox.save(url, overwrite=True, chunks=8, shards=16, storage_options=options)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def lazy(values, **options):
    return volume(dask.array.from_array(values, 32), affine(), units="mm", **options)


@pytest.fixture(scope="module")
def kill_save(tmp_path_factory):
    if not hasattr(os, "fork"):
        pytest.skip("it needs fork")
    script = f"import tempfile; tempfile.tempdir = {str(tmp_path_factory.mktemp('killed'))!r}"
    with started("-c", script + KILLER, stdin=subprocess.PIPE) as killer:

        def kill(s3, step):
            print(json.dumps([f"{s3.url}/a.zarr", s3.options, step]), file=killer.stdin, flush=True)
            assert killer.stdout.readline() == "-9\n"

        yield kill


@pytest.fixture
def read_with_others(s3, monkeypatch):
    """Level 0 as ngff-zarr and ome-zarr-py read it from the server, and the latter's labels."""
    monkeypatch.setitem(fsspec.config.conf, "s3", s3.options | {"use_listings_cache": False})
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    options = {key: value for key, value in s3.options.items() if key != "config_kwargs"}

    def read(name):
        url = f"{s3.url}/{name}"
        first = ngff_zarr.from_ngff_zarr(url, validate=True, storage_options=options).images[0]
        image, *others = Reader(parse_url(url))()
        assert_array_equal(first.data, image.data[0])
        return [np.asarray(node.data[0]) for node in (image, *others[1:])]

    read.is_absent = lambda name: parse_url(f"{s3.url}/{name}") is None
    return read


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_other_tools_read_the_store_and_it_equals_a_local_one(
    s3, read_with_others, tmp_path, version
):
    image = lazy(OLD).assign_coords(channel="DAPI")
    options = {"version": version, "labels": {"high": image > 900}}
    s3.save(image, "a.ome.zarr", **options)
    image.vox.save(tmp_path / "a.ome.zarr", **options)
    remote, local = s3.read_files("a.ome.zarr"), files_of(tmp_path / "a.ome.zarr")
    assert remote.keys() == local.keys()
    [different] = [key for key in local if remote[key] != local[key]]
    assert different in ("labels/high/zarr.json", "labels/high/.zattrs")  # It omits its source.
    assert_array_equal(read_with_others("a.ome.zarr"), [OLD, OLD > 900])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "format"),
    [("a.nii.gz", None), ("a.nrrd", None), ("a.ozx", None), ("a[1]", "bricks"), ("a", "voxeldata")],
)
def test_every_format_is_saved_and_replaced(s3, name, format):
    s3.save(lazy(OLD, attrs={"age": 1}), name, format=format)
    with pytest.raises(FileExistsError, match=f"^{s3.url}/a.* exists"):
        s3.save(lazy(NEW), name, format=format)
    s3.save(lazy(NEW), name, format=format, overwrite=True)
    found = s3.open(name)
    assert found.equals(lazy(NEW))
    assert "age" not in found.attrs
    assert not [key for key in s3.list_keys() if "partial" in key or "unfinished" in key]


@pytest.mark.slow
def test_a_killed_write_never_opens_and_a_retry_clears_it(
    s3, kill_save, read_with_others, tmp_path
):
    kill_save(s3, "write_bytes")
    assert len(s3.list_keys()) >= 4
    assert not [key for key in s3.list_keys() if key.endswith("zarr.json")]
    assert read_with_others.is_absent("a.zarr")
    with pytest.raises(FileNotFoundError):
        s3.open("a.zarr")
    s3.save(lazy(NEW), "a.zarr")
    lazy(NEW).vox.save(tmp_path / "a.zarr")
    assert s3.list_keys() == sorted(files_of(tmp_path))
    assert_array_equal(read_with_others("a.zarr"), [NEW])


@pytest.mark.slow
def test_a_killed_overwrite_leaves_a_whole_store(s3, kill_save, read_with_others):
    s3.save(lazy(OLD), "a.zarr")
    kill_save(s3, "write_bytes")
    assert_array_equal(read_with_others("a.zarr"), [OLD])
    kill_save(s3, "copy")
    assert read_with_others.is_absent("a.zarr")
    [finished] = [key for key in s3.list_keys() if key.endswith("result/zarr.json")]
    assert (s3.open(finished) == 1).all()
    s3.save(lazy(NEW), "a.zarr", overwrite=True)
    assert_array_equal(read_with_others("a.zarr"), [NEW])
    assert all(key.startswith("a.zarr/") for key in s3.list_keys())


def test_the_levels_of_a_lazy_mask_are_remade(s3):
    s3.save(lazy((OLD == 7).astype("uint8")), "a.zarr")
    assert s3.open("a.zarr", level=1).max() == 1


def test_a_failed_write_changes_nothing(s3):
    def fail(block, block_id=None):
        if block_id[0]:
            raise RuntimeError("no data")
        return block

    failing = volume(dask.array.from_array(NEW, 64).map_blocks(fail, meta=NEW))
    s3.save(lazy(OLD), "a.zarr")
    before = s3.list_keys()
    for name in ("a.zarr", "b.zarr", "c.nrrd"):
        with pytest.raises(RuntimeError, match="no data"):
            s3.save(failing, name, overwrite=True)
    assert s3.list_keys() == before
    assert_array_equal(s3.open("a.zarr"), OLD)


def test_a_save_that_is_overtaken_fails_and_leaves_the_later_one(s3):
    def overtake(block):
        s3.save(volume(NEW), "a.zarr")
        return block

    slow = volume(dask.array.from_array(OLD[:9], -1).map_blocks(overtake, meta=OLD))
    with pytest.raises(OSError, match="taken over by another save"):
        s3.save(slow, "a.zarr")
    assert_array_equal(s3.open("a.zarr"), NEW)


def test_what_is_not_ours_to_replace_is_kept(s3):
    s3.filesystem.pipe({f"{s3.url}/notes.zarr/thesis.txt": b"1", f"{s3.url}/b.txt": b"2"})
    s3.filesystem.pipe({f"{s3.url}/b.json": b"{}"})
    s3.save(lazy(OLD), "a.zarr")
    before = s3.list_keys()
    with pytest.raises(FileExistsError, match="not a Zarr store of one image"):
        s3.save(lazy(NEW), "notes.zarr", overwrite=True)
    with pytest.raises(FileExistsError, match="not a NIfTI"):
        s3.save(lazy(NEW), "b.txt", format="nrrd", overwrite=True)
    with pytest.raises(FileExistsError, match=f"^{s3.url}/b.json may belong to b.txt"):
        s3.save(lazy(NEW), "b.nii", overwrite=True)
    with pytest.raises(ValueError, match="is read from"):
        s3.save(s3.open("a.zarr") + 1, "a.zarr", overwrite=True)
    assert s3.list_keys() == before


def test_a_refusal_names_the_target_and_no_secret(s3):
    with pytest.raises(PermissionError, match=f"{s3.url}/a.zarr.*credentials") as refused:
        lazy(OLD).vox.save(f"{s3.url}/a.zarr", storage_options=s3.options | {"key": "other"})
    assert SECRET not in str(refused.value)
    with pytest.raises(ValueError, match="Add a name"):
        lazy(OLD).vox.save("s3://lab", "ome-zarr", storage_options=s3.options)


def test_other_file_systems_of_fsspec_work_too(tmp_path):
    for name in ("a.zarr", "a.nrrd"):
        lazy(OLD).vox.save(url := f"local://{tmp_path.as_posix()}/new/{name}")
        lazy(NEW).vox.save(url, overwrite=True)
        assert xvox.open(tmp_path / "new" / name).equals(lazy(NEW))
    assert {key.split("/")[1] for key in files_of(tmp_path)} == {"a.zarr", "a.nrrd"}


@pytest.mark.slow
def test_a_cluster_needs_no_shared_disk(s3, tmp_path, monkeypatch):
    def hide(folder):
        def refuse(event, arguments):
            if event in ("open", "os.mkdir") and str(arguments[0]).startswith(folder):
                raise FileNotFoundError(arguments[0])

        sys.addaudithook(refuse)

    image = lazy(OLD).assign_coords(channel="DAPI")
    with distributed.Client(n_workers=1, threads_per_worker=2, **NO_DASHBOARD) as client:
        client.run(hide, str(tmp_path))
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        with pytest.raises(OSError, match="every worker must see"):
            image.vox.save(tmp_path / "a.nrrd")
        targets = {"a.zarr": None, "a.ozx": None, "a.nii": None, "a": "bricks"}
        for name, format in targets.items():
            s3.save(image, name, format=format)
    for name in targets:
        assert s3.open(name).equals(image)
    assert not [key for key in s3.list_keys() if "partial" in key]


@pytest.mark.slow
def test_labels_are_added_in_a_bucket(s3, read_with_others):
    s3.save(lazy(OLD), "a.zarr")
    before, image = s3.read_files("a.zarr"), s3.open("a.zarr")
    url, options = f"{s3.url}/a.zarr", {"storage_options": s3.options}
    xvox.add_labels(url, {"high": image > 9, "low": image < 9}, **options)
    xvox.add_labels(url, {"high": image > 900}, overwrite=True, **options)
    assert before.items() < s3.read_files("a.zarr").items()
    assert_array_equal(read_with_others("a.zarr"), [OLD, OLD > 900, OLD < 9])


def test_folders_are_listed_converted_and_audited(s3, tmp_path, capsys):
    write_series(tmp_path / "ct" / "1.2.840", OLD[:4], affine())
    write_series(tmp_path / "mr.one", NEW[:3], affine(), series=2)
    lazy(OLD).vox.save(tmp_path / "deep" / "a.nii")
    (tmp_path / "notes.txt").write_text("no image")
    s3.upload(tmp_path, "study")
    assert s3.open("study/ct").equals(xvox.open(tmp_path / "ct"))
    assert_array_equal(s3.open("study", image="2"), NEW[:3])
    study = f"{s3.url}/study"
    assert main(["convert", f"{study}/mr.one/", f"{study}/b.zarr", "--quiet", *s3.flags]) == 0
    capsys.readouterr()
    assert main(["validate", "--jobs", "1", "--json", study, *s3.flags]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [(item["input"].removeprefix(study), item["format"]) for item in report["items"]] == [
        ("/b.zarr", "ome-zarr"),
        ("/ct/1.2.840/", "dicom"),
        ("/deep/a.nii", "nifti"),
        ("/mr.one/", "dicom"),
    ]
    assert report["skipped"] == [f"{study}/notes.txt"]


def test_nothing_is_saved_below_an_object(s3):
    s3.save(volume(OLD), "a.nii")
    with pytest.raises(FileExistsError, match=r"a\.nii is a file"):
        s3.save(volume(NEW), "a.nii/in/b.zarr")
    assert_array_equal(s3.open("a.nii"), OLD)


def test_an_unfinished_store_is_not_cleared_by_a_save_that_reads_from_it(s3):
    s3.save(volume(OLD), "a.zarr")
    s3.filesystem.rm_file(f"{s3.url}/a.zarr/zarr.json")
    s3.filesystem.pipe_file(f"{s3.url}/a.zarr/.xvox-unfinished", b"0")
    rescued = s3.open("a.zarr/0", spacing=1)
    with pytest.raises(ValueError, match="is read from"):
        s3.save(rescued, "a.zarr")
    assert_array_equal(rescued, OLD)
