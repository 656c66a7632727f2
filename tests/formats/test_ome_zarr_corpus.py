"""Real OME-Zarr stores render, and collections list their images."""

import json

import numpy as np
import pytest

import xvox
from support.volumes import numbered, volume
from xvox.formats.ome_zarr.reader import list_images
from xvox.storage.location import Location


@pytest.mark.filterwarnings("ignore:.*(lacks a unit|no translations)")
@pytest.mark.corpus(where=lambda case: case["format"] == "ome-zarr" and "probes" in case)
def test_real_stores_render(shared, case, gpu):
    da = xvox.open(shared / "corpus" / case["path"])
    with da.vox.render(size=(32, 32), annotations=False) as view:
        colors = view.snapshot()[..., :3].reshape(-1, 3)
    assert len(np.unique(colors, axis=0)) > 2


def test_a_collection_lists_all_of_its_images(tmp_path):
    names = [str(number) for number in range(20)]
    ome = {"version": "0.5", "well": {"images": [{"path": name} for name in names]}}
    (tmp_path / "zarr.json").write_text(json.dumps({"attributes": {"ome": ome}}))
    volume(numbered((2, 3, 4))).vox.save(tmp_path / "19", "ome-zarr")
    assert list(list_images(Location.of(tmp_path))) == names
    assert list_images(Location.of(tmp_path / "19")) == {}
