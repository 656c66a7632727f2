"""A save destroys no file that is not its own, and a read notices what was replaced."""

import contextlib
import threading

import numpy as np
import pytest
import tifffile
import zarr

import xvox
from support.volumes import numbered, volume
from xvox.cli.main import main
from xvox.containers.codestream import count_claimed_values

VALUES = numbered((4, 5, 6), "uint16")


def test_a_wrapped_zarr_array_is_not_saved_over_itself_or_read_once_replaced(tmp_path):
    volume(VALUES).vox.save(store := tmp_path / "a.zarr", version="0.4")
    wrapped = volume(zarr.open_array(store / "0"))
    with pytest.raises(ValueError, match="is read from"):
        (wrapped * 2).vox.save(store, overwrite=True)
    np.testing.assert_array_equal(wrapped, VALUES)
    volume(VALUES + 1).vox.save(store, overwrite=True)
    with pytest.raises(OSError, match="replaced"):
        wrapped.compute()


@pytest.mark.parametrize("ending", [".json", ".bval"])
def test_a_companion_of_another_format_is_not_removed(tmp_path, ending):
    volume(VALUES).vox.save(tmp_path / "dwi.nrrd")
    (other := tmp_path / f"dwi{ending}").write_text("[1000]")
    with pytest.raises(FileExistsError, match=r"may belong to dwi\.nrrd"):
        volume(VALUES).vox.save(tmp_path / "dwi.nii", overwrite=True)
    assert (len(list(tmp_path.iterdir())), other.read_text()) == (2, "[1000]")


@pytest.mark.parametrize("line", ["convert a.nii {}", "info a.nii {}", "render a.nii --state {}"])
def test_a_url_given_for_another_argument_is_not_printed_whole(tmp_path, monkeypatch, capsys, line):
    monkeypatch.chdir(tmp_path)
    volume(VALUES).vox.save("a.nii")
    try:
        code = main(line.format("https://me:SECRET@127.0.0.1/b?sig=SECRET").split())
    except SystemExit as stop:
        code = stop.code
    said = capsys.readouterr().err
    assert code
    assert "error" in said
    assert "SECRET" not in said


def test_an_inherited_label_name_that_windows_reserves_is_refused(tmp_path):
    volume(VALUES).vox.save(store := tmp_path / "a.zarr", labels={"cells": volume(VALUES)})
    (store / "labels/cells").rename(store / "labels/aux")
    listing = store / "labels/zarr.json"
    listing.write_text(listing.read_text().replace("cells", "aux"))
    with pytest.raises(ValueError, match=r"labels=\{'aux': None\}"):
        xvox.open(store).vox.save(tmp_path / "b.zarr")


def test_a_slide_whose_tile_claims_a_huge_picture_is_refused(tmp_path):
    options = {"description": "Aperio Image Library v1\n|MPP = 0.5", "metadata": None}
    path, tile = tmp_path / "a.svs", np.full((64, 64, 3), 99, "u1")
    tifffile.imwrite(path, tile, tile=(64, 64), compression="jpeg", **options)
    size = b"\xff\xc0\x00\x11\x08\x00\x40\x00\x40"
    path.write_bytes(path.read_bytes().replace(size, size[:5] + (10000).to_bytes(2) * 2))
    with pytest.raises(OSError, match="claims 300000000 values"):
        xvox.open(path).compute()


def test_a_jpeg_that_ends_in_the_middle_is_refused():
    import imagecodecs

    noise = np.random.default_rng(0).integers(0, 255, (128, 128), "u1")
    whole = bytes(imagecodecs.jpeg8_encode(noise, lossless=True))
    assert count_claimed_values(whole) == noise.size
    with pytest.raises(ValueError, match="ends in the middle"):
        count_claimed_values(whole[:5000] + b"\xff\xd9" + whole[5002:])


def test_a_replaced_store_is_noticed_beside_another_read(server):
    volume(VALUES).vox.save(server.root / "a.zarr", version="0.4")
    opened = xvox.open(f"{server.url}/a.zarr")
    watch, held, done = opened.data.selection.source._watch, threading.Event(), threading.Event()

    def read_slowly():
        with contextlib.suppress(OSError), watch.check_after_read():
            held.set()
            done.wait(30)

    (other := threading.Thread(target=read_slowly)).start()
    try:
        held.wait(30)
        watch.require_unchanged(0)
        volume(VALUES, np.diag([2, 1, 1, 1])).vox.save(
            server.root / "a.zarr", None, True, version="0.4"
        )
        with pytest.raises(OSError, match="open it again"):
            opened.compute()
    finally:
        done.set()
        other.join()
