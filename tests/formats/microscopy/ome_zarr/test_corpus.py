"""Real OME-Zarr stores render, collections list their images, and gaps are bridged."""

import json

import numpy as np
import pytest

import xvox
from support.volumes import numbered, space_axes, volume, write_ome_zarr
from xvox.formats.microscopy.ome_zarr.reader import list_images
from xvox.storage.location import Location


@pytest.mark.slow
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
    assert list(list_images(Location.parse(tmp_path))) == names
    assert list_images(Location.parse(tmp_path / "19")) == {}


@pytest.mark.parametrize(("step", "start"), [(0, 0), (1e-20, 5)])
def test_a_time_step_that_parts_no_volumes_and_a_window_without_min_and_max(tmp_path, step, start):
    values, axes = numbered((2, 2, 3, 4)), [{"name": "t", "type": "time"}, *space_axes()]
    omero = {"channels": [{"window": {"start": 0, "end": 9}}]}
    level = (values, [step, 1, 1, 1], [start, 0, 0, 0])
    write_ome_zarr(tmp_path / "a.zarr", [level], axes, extra={"omero": omero})
    with pytest.warns(xvox.XvoxWarning, match="time counts volumes"):
        da = xvox.open(tmp_path / "a.zarr")
    assert (da.time.values.tolist(), da.time.units) == ([0, 1], "unknown")
    np.testing.assert_array_equal(da, values)
