"""MRC, MGH, MetaImage and Imaris files in a search of folders, and what a crop of each fetches."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xvox
from support.other_formats import CONTRACT, write_mgh
from support.volumes import affine, numbered
from xvox.cli.main import main


def test_validate_finds_each_image_once_and_reports_damage(tmp_path, capsys):
    for name, write in CONTRACT.items():
        whole = write(tmp_path / name, numbered((3, 20, 20), "uint16"), affine()).read_bytes()
        (tmp_path / f"cut-{name}").write_bytes(whole[:30])
    (tmp_path / "a.mrc").rename(tmp_path / "a.map")
    (tmp_path / "linker.map").write_text("MAP " * 300)
    assert main(["validate", "--jobs", "1", "--json", str(tmp_path)]) == 1
    items = {Path(one["input"]).name: one for one in json.loads(capsys.readouterr().out)["items"]}
    for name in CONTRACT:
        assert items.pop(f"cut-{name}")["violations"][0]["code"] == "input-unreadable"
    assert not any(one["violations"] for one in items.values())
    assert {name: one["format"] for name, one in items.items()} == {
        "a.map": "mrc",
        "a.mgz": "mgh",
        "a.mha": "metaimage",
        "a.mhd": "metaimage",
        "a.ims": "imaris",
    }


@pytest.mark.parametrize("name", ["a.mrc", "a.mgh", "a.mhd", "a.ims"])
def test_a_crop_from_a_url_fetches_a_small_part(tmp_path, server, name):
    values = np.random.default_rng(0).integers(2**16, size=(32, 256, 256), dtype="uint16")
    CONTRACT.get(name, write_mgh)(tmp_path / name, values, affine())
    da = xvox.open(f"{server.url}/{name}")
    assert_array_equal(da[20, 70:80, 70:80], values[20, 70:80, 70:80])
    assert da.vox.network.total_bytes < values.nbytes / 4
