"""Opening and saving an OME-Zarr keeps what it said, as other tools read it."""

import copy
import shutil

import ngff_zarr
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from ome_zarr_models import open_ome_zarr

import xvox
from support.stores import add_labels, editing, entry_of, ignore_tilt, own_axes
from support.volumes import (
    OBLIQUE,
    RAS_TERMS,
    affine,
    numbered,
    restored,
    shifted,
    space_axes,
    volume,
    world_of,
    write_ome_zarr,
)
from xvox.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:::(ngff_zarr|ome_zarr_models|pydantic_zarr)")

VERSIONS = ["0.4", "0.5", "0.6"]
TIME, CHANNEL = {"name": "t", "type": "time", "unit": "second"}, {"name": "c", "type": "channel"}
# Each voxel has its own value, in the image and in its labels.
NUMBERS = numbered((3, 2, 6, 8, 10), "uint16") + 1
SCALE, SHIFT = (2, 1, 2, 0.5, 0.25), (0, 0, -7, 10, 3.5)


def window(start, end):
    return {"min": 0, "max": 4095, "start": start, "end": end}


OMERO = {
    "id": 7,
    "name": "embryo.czi",
    "channels": [
        {"label": "DAPI", "color": "0000ff", "window": window(0.1, 700), "active": False},
        {"color": "00FF00", "window": window(5, 900), "active": True, "inverted": True},
    ],
    "rdefs": {"defaultT": 2, "defaultZ": 4, "model": "color"},
}


@pytest.fixture
def source(tmp_path):
    axes, level = [TIME, CHANNEL, *space_axes(terms=RAS_TERMS)], (NUMBERS, SCALE, SHIFT)
    more = {"name": "embryo", "metadata": {"sample": 4}}
    extra = {"omero": OMERO, "lab": "a"}
    path = write_ome_zarr(tmp_path / "in.zarr", [level], axes, extra=extra, more=more)
    add_labels(path, level, axes)
    for group, keys in ((path, {"stage": [1.5, None]}), (path / "labels/cells", {"model": "cyto"})):
        with editing(group) as attributes:
            attributes |= keys
    return path


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.zarr"


def read_attributes(path):
    return zarr.open_group(path, mode="r").attrs.asdict()


def read_ome(path):
    return read_attributes(path).get("ome") or read_attributes(path)


def list_labels(path):
    return read_ome(path / "labels")["labels"] if (path / "labels").exists() else []


def read_as_others_do(path, validate=True):
    """Return the stored values, and the scale and translation by axis name."""
    image = ngff_zarr.from_ngff_zarr(str(path), validate=validate).images[0]
    return np.asarray(image.data), dict(image.scale), dict(image.translation)


def assert_labels_lie_on_image(path):
    image, labels = xvox.open(path), xvox.open(path, image="labels/cells")
    assert_array_equal(labels.values, image.values, strict=True)
    assert_allclose(world_of(labels), world_of(image), atol=1e-9, rtol=0)
    assert labels.vox.orientation == image.vox.orientation
    assert labels.vox.affine.units == image.vox.affine.units
    theirs, of_labels = read_as_others_do(path), read_as_others_do(path / "labels/cells")
    assert_array_equal(theirs[0], of_labels[0])
    assert list(of_labels[1:]) == [pytest.approx(part) for part in theirs[1:]]


@pytest.mark.parametrize("version", VERSIONS)
def test_foreign_metadata_is_where_it_was(source, target, version):
    xvox.open(source).vox.save(between := target.with_name("between.zarr"), version=version)
    xvox.open(between).vox.save(target)
    for path in (between, target):
        ome = read_ome(path)
        assert read_attributes(path)["stage"] == [1.5, None]
        assert read_attributes(path / "labels/cells")["model"] == "cyto"
        assert (entry_of(ome)["name"], entry_of(ome)["metadata"]) == ("embryo", {"sample": 4})
        assert ome["omero"] == OMERO
    assert (read_ome(target) | read_attributes(target))["lab"] == "a"
    assert type(open_ome_zarr(zarr.open_group(target, mode="r"))).__name__ == "Image"


@pytest.mark.parametrize(
    ("name", "format"), [("a.nii", None), ("a.nrrd", None), ("a", "voxeldata"), ("a", "bricks")]
)
def test_foreign_metadata_passes_through_another_format(source, target, name, format):
    with pytest.warns(xvox.XvoxWarning, match=r"\['cells'\] are left out"):
        xvox.open(source).isel(time=0, channel=0).vox.save(source.parent / name, format)
    xvox.open(source.parent / name).vox.save(target)
    [channel] = read_ome(target)["omero"]["channels"]
    assert (channel["label"], channel["active"]) == ("DAPI", False)
    assert (read_attributes(target)["stage"], read_ome(target)["omero"]["id"]) == ([1.5, None], 7)
    assert entry_of(read_ome(target))["name"] == "embryo"


def test_the_name_is_the_stores_until_the_array_is_renamed(tmp_path):
    volume(NUMBERS[0, 0], name="brain").vox.save(tmp_path / "a.zarr")
    opened = xvox.open(tmp_path / "a.zarr")
    opened.vox.save(tmp_path / "b.zarr")
    opened.rename("liver").vox.save(tmp_path / "c.zarr")
    assert [entry_of(read_ome(tmp_path / f"{n}.zarr"))["name"] for n in "bc"] == ["brain", "liver"]
    assert opened.attrs == {}


def test_deleting_the_attribute_removes_what_it_held(source, target):
    da = xvox.open(source)
    del da.attrs["ome_zarr"]
    da.vox.save(target)
    assert "embryo" not in (target / "zarr.json").read_text()


CHANGES = {
    "nothing": lambda da: da,
    "crop": lambda da: da.isel(k=slice(1, 4), j=slice(3, None), i=slice(None, 2)),
    "flip and stride": lambda da: da.isel(k=slice(None, None, -1), i=slice(8, 0, -3)),
    "one plane": lambda da: da.isel(j=5),
    "one time": lambda da: da.isel(time=1, channel=[1, 0]),
    "one channel": lambda da: da.isel(time=slice(1, None), channel=1),
    "reorient": lambda da: da.isel(j=slice(2, 5)).vox.reorient("PIR"),
    "reindex": lambda da: da.isel(j=slice(2, None, 2)).vox.reindex_voxels(),
    "move": lambda da: da.isel(k=slice(2, 5)).vox.affine.apply(shifted(z=2) @ OBLIQUE),
    "units": lambda da: da.vox.affine.convert_units("um"),
    "terms": lambda da: da.vox.set_orientation(i="right-to-left"),
    "transpose": lambda da: da.isel(i=slice(4, 9)).transpose("i", "time", "k", "channel", "j"),
}


@pytest.mark.slow
@ignore_tilt
@pytest.mark.parametrize("change", CHANGES)
def test_label_images_follow_the_image(source, target, change):
    CHANGES[change](xvox.open(source)).vox.save(target)
    assert_labels_lie_on_image(target)


@pytest.mark.parametrize("name", ["a.zarr", "a.ozx"])
def test_label_images_follow_a_level_from_a_url(tmp_path, server, target, name):
    atlas = volume(np.kron(numbered((2, 18, 3), "uint16"), np.ones((4, 4, 4), "uint16")))
    atlas.vox.save(tmp_path / name, labels={"cells": atlas})
    xvox.open(f"{server.url}/{name}", level=1).isel(j=slice(5, 20)).vox.save(target)
    assert_labels_lie_on_image(target)


def test_the_command_selects_from_the_labels_too(source, target):
    assert main(["convert", str(source), str(target), "--select", "time=-1", "--quiet"]) == 0
    assert_labels_lie_on_image(target)
    assert_array_equal(xvox.open(target).values, NUMBERS[-1])


def test_coarser_labels_for_all_times_are_cropped_in_the_world(source, target):
    shutil.rmtree(source / "labels")
    coarse = numbered((1, 1, 3, 4, 5), "uint8")
    level = (coarse, (1, 1, 4, 1, 0.5), (0, 0, -6, 10.25, 3.625))
    add_labels(source, level, [TIME, CHANNEL, *space_axes()])
    xvox.open(source).isel(time=2, k=slice(3, 6), i=slice(2, 6)).vox.save(target)
    labels = xvox.open(target, image="labels/cells")
    assert_array_equal(labels.values, coarse[0, :, 1:, :, 1:3])
    assert world_of(labels[0, 0, 0, 0]).tolist() == [-2, 10.25, 4.125]


def test_given_labels_join_replace_or_drop_the_stores(source, tmp_path):
    da = xvox.open(source)
    mask = da > 500
    cases = [
        ({"mask": mask}, ["cells", "mask"]),
        ({"mask": mask, "cells": None}, ["mask"]),
        ({}, []),
        ({"cells": mask}, ["cells"]),
    ]
    for labels, names in cases:
        da.vox.save(path := tmp_path / "out.zarr", overwrite=True, labels=labels)
        assert list_labels(path) == names
    assert xvox.open(path, image="labels/cells").dtype == bool
    assert "stage" not in read_attributes(path / "labels/cells")


def test_a_computed_image_has_no_labels_and_a_window_of_its_own(source, target):
    (xvox.open(source).isel(channel=[1]) / 10000).rename("scaled").vox.save(target)
    assert entry_of(read_ome(target))["name"] == "scaled"
    [channel] = read_ome(target)["omero"]["channels"]
    assert (list_labels(target), channel["inverted"]) == ([], True)
    assert channel["window"]["end"] <= channel["window"]["max"] == NUMBERS.max() / 10000


def test_labels_that_are_not_there_are_pointed_out(source, target):
    da = xvox.open(source)
    shutil.rmtree(source / "labels/cells")
    with pytest.warns(xvox.XvoxWarning, match="'cells' .* is left out: it is listed, but is not"):
        da.vox.save(target)
    assert list_labels(target) == []


def test_labels_in_further_groups_keep_their_path(source, target):
    zarr.create_group(source / "labels/run")
    (source / "labels/cells").rename(source / "labels/run/cells")
    with editing(source / "labels") as attributes:
        attributes["ome"]["labels"], attributes["note"] = ["run/cells"], 1
    xvox.open(source).vox.save(target)
    assert_array_equal(zarr.open_group(target, mode="r")["labels"]["run"]["cells"]["0"], NUMBERS)
    assert read_attributes(target / "labels")["note"] == 1


@ignore_tilt
@pytest.mark.parametrize("version", VERSIONS)
def test_other_tools_find_labels_of_another_storage_and_frame_on_the_image(target, version):
    image = volume(NUMBERS[0, 0], OBLIQUE)
    values, matrix = restored(NUMBERS[0, 0], OBLIQUE, (2, 0, 1), (1, -1, -1))
    labels = volume(values, np.diag([1e3, -1e3, -1e3, 1]) @ matrix, "LPS", units="um")
    part = image.isel(k=slice(2, None), i=slice(3, None))
    image.vox.save(target, version=version, labels={"cells": labels, "part": part})
    assert_labels_lie_on_image(target)
    (_, scale, start), (*_, found) = map(read_as_others_do, (target, target / "labels/part"))
    assert [(found[n] - start[n]) / scale[n] for n in "zyx"] == pytest.approx([2, 0, 3])


def test_labels_that_other_tools_cannot_place_are_pointed_out(target):
    with pytest.warns(xvox.XvoxWarning, match="'cells' are 28 degrees off.*resample_like"):
        volume(NUMBERS[0, 0]).vox.save(target, labels={"cells": volume(NUMBERS[0, 0], OBLIQUE)})
    assert_allclose(xvox.open(target, image="labels/cells").vox.affine.voxel_to_world, OBLIQUE)


def test_omero_follows_a_selection(source, target):
    da = xvox.open(source)
    assert da.channel.values.tolist() == ["DAPI", ""]
    da.isel(channel=[1, 0], time=slice(1, None), k=slice(5, 2, -1)).vox.save(target)
    expected = copy.deepcopy(OMERO) | {"channels": OMERO["channels"][::-1]}
    expected["rdefs"] |= {"defaultT": 1, "defaultZ": 1}
    assert read_ome(target)["omero"] == expected
    da.isel(time=0, k=slice(2)).vox.save(target, overwrite=True)
    assert read_ome(target)["omero"]["rdefs"] == {"defaultT": 0, "defaultZ": 1, "model": "color"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "terms"), [("0.4", None), ("0.5", RAS_TERMS), ("0.6", None), ("0.6", RAS_TERMS)]
)
@pytest.mark.parametrize("names", ["xyz", "yxz", "yx", "xy", "zx", ("slice", "row", "column")])
def test_axes_keep_their_names_order_and_number(tmp_path, names, terms, version):
    values = numbered((2, 4, 70, 6)[-len(names) - 1 :], "uint8")
    scale, shift = (1, 0.3, 0.4, 2)[: values.ndim], (0, 10, 20, 30)[: values.ndim]
    axes = [{"name": "stain", "type": "channel"}, *space_axes(names, terms)]
    path = write_ome_zarr(tmp_path / "a.zarr", [(values, scale, shift)], axes)
    add_labels(path, (values, scale, shift), axes)
    original = xvox.open(path)
    for name in ("b.zarr", "c.zarr"):
        xvox.open(path).vox.save(path := tmp_path / name, version=version)
        for group in (path, path / "labels/cells"):
            entry, stored = entry_of(read_ome(group)), zarr.open_array(group / "0", mode="r")
            steps = entry["datasets"][0]["coordinateTransformations"]
            steps = steps[0].get("transformations", steps)
            assert [step[step["type"]] for step in steps] == [list(scale), list(shift)]
            assert own_axes(read_ome(group)) == axes
            assert "coordinateTransformations" not in entry
            assert_array_equal(stored, values, strict=True)
        assert xvox.open(path).equals(original)
        assert xvox.open(path).vox.levels[-1].equals(original.vox.levels[-1])


def test_an_axis_of_another_type_keeps_its_scale_and_unit(tmp_path, target):
    axes = [{"name": "lambda", "type": "spectral", "unit": "nanometer"}, *space_axes()]
    level = (NUMBERS[:, 0], (5, 1, 1, 1), (400, 0, 0, 0))
    da = xvox.open(write_ome_zarr(tmp_path / "a.zarr", [level], axes))
    assert da["lambda"].values.tolist() == [400, 405, 410]
    da[1:].vox.save(target)
    scale, shift = entry_of(read_ome(target))["datasets"][0]["coordinateTransformations"]
    assert (own_axes(read_ome(target)), scale["scale"][0], shift["translation"][0]) == (
        axes,
        5,
        405,
    )


def test_an_array_without_anatomy_names_each_axis_after_its_world_axis(target):
    matrix = [[0, 0, 2, 30], [0.4, 0, 0, 20], [0, 0.3, 0, 10], [0, 0, 0, 1]]
    volume(NUMBERS[0, 0], matrix, None).vox.save(target)
    # The specification recommends the order z, y, x, which ngff-zarr's validation demands.
    _, scale, translation = read_as_others_do(target, validate=False)
    assert (scale, translation) == ({"y": 0.4, "x": 0.3, "z": 2}, {"y": 20, "x": 10, "z": 30})


@pytest.mark.parametrize("matrix", [OBLIQUE, shifted(z=5), np.diag([1, 1, -1, 1])])
def test_a_plane_that_was_moved_is_placed_by_the_standard_keys_of_06(tmp_path, target, matrix):
    level = (NUMBERS[0, 0, 0], (0.5, 0.25), (3, 4))
    path = write_ome_zarr(tmp_path / "a.zarr", [level], space_axes("yx"))
    (moved := xvox.open(path).vox.affine.apply(matrix)).vox.save(target, version="0.6")
    del zarr.open_group(target).attrs["xvox"]
    back = xvox.open(target)
    back = back.vox.affine.apply("world_to_world") if back.vox.affine.spaces else back
    assert_allclose(world_of(back), world_of(moved), atol=1e-9)


@pytest.mark.parametrize("options", [{"version": "0.4"}, {}, {"format": "bricks"}])
@pytest.mark.parametrize("matrix", [affine(shear=0.05), affine(degrees=(0, 0.5, 0))])
def test_a_tilt_that_other_tools_miss_names_the_version_that_holds_it(tmp_path, options, matrix):
    da = volume(NUMBERS[0, 0], matrix)
    with pytest.warns(xvox.XvoxWarning, match='tilt or shear.*version="0.6"') as caught:
        da.vox.save(tmp_path / "a", **{"format": "ome-zarr"} | options)
    assert len(caught) == 1


def test_rounding_is_no_tilt_and_a_flip_without_anatomy_is_pointed_out(target):
    rounded = affine(degrees=(180, 0, 90.00001)).astype("float32")
    volume(NUMBERS[0, 0], rounded).vox.save(target)
    with pytest.warns(xvox.XvoxWarning, match='mirrored along i.*version="0.6"'):
        volume(NUMBERS[0, 0], None, None)[..., ::-1].vox.save(target, overwrite=True)


def test_spaces_that_a_copy_of_06_hides_are_pointed_out(tmp_path, target):
    da = volume(NUMBERS[0, 0], attrs={"affines": {"world_to_atlas": OBLIQUE}})
    da.vox.save(tmp_path / "a.zarr", version="0.6")
    with pytest.warns(xvox.XvoxWarning, match='world_to_atlas.*version="0.6"'):
        xvox.open(tmp_path / "a.zarr").vox.save(target)
