"""An image that was loaded still has its store's label images and windows."""

import pickle
import shutil

import pytest
from numpy.testing import assert_array_equal

import xvox
from support.stores import add_labels, editing, entry_of
from support.volumes import numbered, shifted, space_axes, write_ome_zarr

VALUES = numbered((3, 2, 4, 6, 8), "uint16")
AXES = [{"name": "t", "type": "time", "unit": "second"}, {"name": "c", "type": "channel"}]
CHANNELS = [
    {"color": color, "window": {"min": 0, "max": 4095, "start": n, "end": 50}, "active": True}
    for n, color in enumerate(["FF0000", "00FF00"])
]


def write_store(path):
    level, axes = (VALUES, (2, 1, 1, 1, 1), None), AXES + space_axes()
    extra = {"omero": {"channels": CHANNELS}}
    add_labels(write_ome_zarr(path, [level], axes, extra=extra, more={"name": "eye"}), level, axes)
    return path


@pytest.fixture
def source(tmp_path):
    return write_store(tmp_path / "a.zarr")


def test_labels_and_windows_follow_a_selection_and_may_replace_their_source(source):
    part = xvox.open(source).isel(j=slice(2, None)).compute().copy()
    part.isel(time=[0, 2], channel=1, k=1).vox.save(source, overwrite=True)
    labels = xvox.open(source, image="labels/cells")
    assert_array_equal(labels.values, VALUES[::2, 1, 1:2, 2:])
    assert labels.equals(xvox.open(source).drop_vars("color"))
    with editing(source) as attributes:
        assert attributes["ome"]["omero"]["channels"] == CHANNELS[1:]
        assert entry_of(attributes)["name"] == "eye"


@pytest.mark.parametrize("cause", ["is gone", "has changed", "was moved"])
def test_labels_that_cannot_follow_are_pointed_out(source, tmp_path, cause):
    da = xvox.open(source).compute()
    if cause == "was moved":
        da = da.vox.affine.apply(shifted(z=1))
    else:
        shutil.rmtree(source)
    if cause == "has changed":
        write_store(source)
    with pytest.warns(xvox.XvoxWarning, match=f"'cells' .* is left out: .*{cause}"):
        da.vox.save(tmp_path / "b.zarr")
    assert not (tmp_path / "b.zarr/labels").exists()


def test_a_pickle_of_loaded_values_has_no_credential(source, server):
    options = {"headers": {"Authorization": "Bearer sesame"}}
    da = xvox.open(f"{server.url}/a.zarr", storage_options=options).compute()
    assert b"sesame" not in pickle.dumps(da)
    assert "sesame" not in repr(da.encoding)
