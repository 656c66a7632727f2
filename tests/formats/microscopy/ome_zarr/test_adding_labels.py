"""Label images that are added to a stored image lie where other tools put that image."""

import ngff_zarr
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from ome_zarr.io import parse_url
from ome_zarr.reader import Reader
from ome_zarr_models import open_ome_zarr

import xvox
from support.processes import files_of
from support.stores import editing, entry_of, ignore_tilt
from support.volumes import affine, numbered, space_axes, volume, world_of, write_ome_zarr

pytestmark = pytest.mark.filterwarnings("ignore:::(ngff_zarr|ome_zarr|pydantic_zarr|zarr)")

VALUES = numbered((6, 8, 12), "uint16")


def read_entry(group):
    with editing(group) as attributes:
        return entry_of(attributes)


@ignore_tilt
@pytest.mark.parametrize("version", ["0.4", "0.5", "0.6"])
def test_the_store_is_as_if_it_was_saved_with_them(tmp_path, version):
    image = volume(numbered((70, 5, 6)), affine(spacing=(2, -1, 1), degrees=(9, 4, 0)), units="um")
    labels = {"high": image > 900, "part": (image // 500).isel(k=slice(60, 9, -2))}
    image.vox.save(tmp_path / "whole.zarr", version=version, labels=labels)
    image.vox.save(tmp_path / "later.zarr", version=version)
    for name in labels:
        xvox.add_labels(tmp_path / "later.zarr", {name: labels[name]})
        whole, later = (
            tmp_path / store / "labels" / name for store in ("whole.zarr", "later.zarr")
        )
        assert read_entry(later) == read_entry(whole)
        assert xvox.open(later).identical(xvox.open(whole))
    assert files_of(tmp_path / "later.zarr").keys() == files_of(tmp_path / "whole.zarr").keys()


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_a_store_of_ngff_zarr_keeps_its_voxels_and_shows_them(tmp_path, version):
    scale, shift = {"z": 3.0, "y": 0.5, "x": 0.5}, {"z": 7.0, "y": -2.0, "x": 1.0}
    image = ngff_zarr.to_ngff_image(VALUES, list("zyx"), scale, shift)
    image.axes_units = dict.fromkeys("zyx", "micrometer")
    path = tmp_path / "a.zarr"
    ngff_zarr.to_ngff_zarr(str(path), ngff_zarr.to_multiscales(image, []), version)
    zarr.consolidate_metadata(path)
    voxels = {key: data for key, data in files_of(path).items() if "/" in key}
    xvox.add_labels(path, {"step": xvox.open(path) // 99})
    assert voxels.items() < files_of(path).items()
    [label] = ngff_zarr.from_ngff_zarr(str(path / "labels" / "step"), validate=True).images
    assert (label.scale, label.translation) == (scale, shift)
    assert_array_equal(list(Reader(parse_url(path))())[-1].data[0], VALUES // 99)
    consolidated = zarr.open_consolidated(path, mode="r")
    assert_array_equal(consolidated["labels/step/0"], VALUES // 99)
    assert open_ome_zarr(zarr.open_group(path, mode="r")).labels is not None


@pytest.mark.parametrize(
    ("names", "scale"),
    [("xyz", (1, 2, 3)), ("zyx", (1, -2, 3)), ("yx", (2, 3)), ("abc", (1, 2, 3))],
)
def test_unusual_axes_are_followed(tmp_path, names, scale):
    values, shift = VALUES if len(names) == 3 else VALUES[0], (5, 6, 7)[: len(names)]
    path = write_ome_zarr(tmp_path / "a.zarr", [(values, scale, shift)], space_axes(names))
    image = xvox.open(path)
    xvox.add_labels(path, {"step": (image // 9).isel(i=slice(None, None, -1))})
    own, added = read_entry(path), read_entry(path / "labels" / "step")
    assert added["axes"] == own["axes"]
    assert added["datasets"] == [own["datasets"][0] | {"path": "0"}]
    assert_array_equal(zarr.open_array(path / "labels" / "step" / "0"), values // 9)
    assert_allclose(world_of(xvox.open(path, image="labels/step")), world_of(image))


def test_they_get_the_levels_of_their_image(tmp_path):
    levels = [(VALUES, (1, 1, 1), (0, 0, 0)), (VALUES[:, ::2, ::2], (1, 2, 2), (0, 0.5, 0.5))]
    path = write_ome_zarr(tmp_path / "a.zarr", levels)
    xvox.add_labels(path, {"planes": xvox.open(path) // 96})
    own, added = (read_entry(group)["datasets"] for group in (path, path / "labels" / "planes"))
    assert added == [level | {"path": str(number)} for number, level in enumerate(own)]
    assert_array_equal(zarr.open_array(path / "labels" / "planes" / "1"), levels[1][0] // 96)


def test_only_the_named_labels_are_replaced_and_only_on_request(tmp_path):
    image, path = volume(VALUES), tmp_path / "a.zarr"
    image.vox.save(path, labels={"a": image // 9, "b": image > 9})
    with editing(path / "labels") as attributes:
        attributes["note"] = "kept"
    before = files_of(path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        xvox.add_labels(path, {"c": image > 1, "a": image > 1})
    with pytest.raises(ValueError, match="one folder on Windows"):
        xvox.add_labels(path, {"A": image > 1})
    with pytest.raises(ValueError, match="fractions"):
        xvox.add_labels(path, {"a": image.chunk() / 7}, overwrite=True)
    with pytest.raises(ValueError, match="label image itself"):
        xvox.add_labels(path, {"c": image > 1}, image="labels/a")
    assert files_of(path) == before
    xvox.add_labels(path, {"a": xvox.open(path, image="labels/a") + 1}, overwrite=True)
    assert_array_equal(xvox.open(path, image="labels/a"), VALUES // 9 + 1)
    with editing(path / "labels") as attributes:
        assert (attributes["note"], attributes["ome"]["labels"]) == ("kept", ["a", "b"])


def test_a_zipped_store_is_refused(tmp_path):
    volume(VALUES).vox.save(tmp_path / "a.ozx")
    with pytest.raises(ValueError, match=r"a\.ozx: a zipped store cannot be changed"):
        xvox.add_labels(tmp_path / "a.ozx", {"a": volume(np.ones((2, 2, 2), int))})
