"""Listing folders, and writing through a Target."""

import pickle

import fsspec
import pytest

from support.processes import files_of
from xvox.storage.location import Location
from xvox.storage.target import open_target

FILES = {"b.dcm": b"1", "a.dcm": b"22", "sub/c": b"", "sub/deep/d": b"4"}


@pytest.mark.parametrize("scheme", ["", "local://", "memory://"])
def test_a_folder_is_listed_on_disk_and_in_other_file_systems(tmp_path, scheme):
    url = f"{scheme}{tmp_path.as_posix()}"
    for name, content in FILES.items():
        with fsspec.open(f"{url}/{name}", "wb", auto_mkdir=True) as file:
            file.write(content)
    folder = Location.parse(url)
    assert folder.list_folder() == (["sub"], ["a.dcm", "b.dcm"])
    assert {name: folder.child(name).read_if_present(9) for name in folder.list_files()} == FILES
    with pytest.raises(FileNotFoundError, match="absent"):
        folder.child("absent").list_folder()


def test_http_says_that_it_cannot_list(server):
    with pytest.raises(OSError, match=f"{server.url}.*cannot be listed"):
        Location.parse(server.url).list_folder()


def test_nothing_shows_before_the_commit_and_scratch_files_never_do(tmp_path):
    with open_target(tmp_path / "store", overwrite=False) as target:
        target.put("zarr.json", b"first")
        target.put("zarr.json", b"{", b"}")
        pickle.loads(pickle.dumps(target.child("0"))).put("c/0", b"voxels")
        target.scratch("stats").put("0", b"scratch")
        assert sorted(target.location.list_files()) == ["0/c/0", "zarr.json"]
        assert not (tmp_path / "store").exists()
        target.commit()
    assert files_of(tmp_path) == {"store/zarr.json": b"{}", "store/0/c/0": b"voxels"}


def test_a_target_that_is_not_committed_leaves_the_old_one(tmp_path):
    (tmp_path / "a.nii").write_bytes(b"old")
    with open_target(tmp_path / "a.nii", overwrite=True) as target:
        target.put("", b"new")
    assert files_of(tmp_path) == {"a.nii": b"old"}


def test_companions_are_replaced_and_removed_with_the_target(tmp_path):
    for name in ("a.nii", "a.json", "a.bval"):
        (tmp_path / name).write_bytes(b"old")
    with open_target(tmp_path / "a.nii", overwrite=True) as target:
        target.put("", b"new")
        target.commit({tmp_path / "a.json": b"sidecar", tmp_path / "a.bval": None})
    assert files_of(tmp_path) == {"a.nii": b"new", "a.json": b"sidecar"}


def test_a_file_that_appears_during_the_write_is_kept(tmp_path):
    with open_target(tmp_path / "a.nii", overwrite=False) as target:
        target.put("", b"ours")
        (tmp_path / "a.nii").write_bytes(b"theirs")
        with pytest.raises(FileExistsError, match="appeared during the write"):
            target.commit()
    assert files_of(tmp_path) == {"a.nii": b"theirs"}
