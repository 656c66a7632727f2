import json

import dask.array
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from ome_zarr_models.v05 import Image

import xvox
from support.stores import ignore_tilt
from support.volumes import (
    OBLIQUE,
    STORAGES,
    affine,
    block_means,
    dense_world,
    numbered,
    restored,
    volume,
    world_of,
)

VALUES = numbered((4, 6, 8), "uint16")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.ome.zarr"


def multiscale(path):
    return zarr.open_group(path, mode="r").attrs["ome"]["multiscales"][0]


def test_the_pyramid_is_valid_ome_zarr_of_aligned_means(path):
    values = np.random.default_rng(0).random((70, 132, 68), dtype=np.float32)
    volume(values, affine(spacing=(2, 2, 2))).chunk(50).vox.save(path)
    group = zarr.open_group(path, mode="r")
    assert Image.from_zarr(group).attributes.ome.version == "0.5"
    assert_array_equal(group["0"], values)
    assert_allclose(group["1"], block_means(values), rtol=1e-6)
    assert [one["coordinateTransformations"] for one in multiscale(path)["datasets"]] == [
        [
            {"type": "scale", "scale": [size] * 3},
            {"type": "translation", "translation": [start + shift for start in (-7, 10, 3.5)]},
        ]
        for size, shift in [(2, 0), (4, 1), (8, 3)]
    ]
    assert xvox.validate_orientation(path).rfc4_valid


@ignore_tilt
def test_an_oblique_selection_comes_back_in_place_at_every_level(path):
    ramp = dense_world((9, 290, 12), OBLIQUE)[..., 2]
    da = volume(ramp, OBLIQUE, "LPS", units="um")[1:, 287::-2, ::-1]
    da.vox.save(path)
    back = xvox.open(path)
    assert_allclose(world_of(back), world_of(da), atol=1e-9, rtol=0)
    assert (back.vox.orientation, back.vox.affine.units) == (da.vox.orientation, "um")
    assert len(back.vox.levels) > 1
    for level in back.vox.levels:
        assert_allclose(level, level.x, atol=1e-9)


@pytest.mark.parametrize(("order", "signs"), STORAGES[::7])
def test_a_tool_that_ignores_our_attribute_finds_the_same_anatomical_places(path, order, signs):
    da = volume(*restored(VALUES, affine(), order, signs))
    da.vox.save(path)
    scale, shift = (
        one[one["type"]] for one in multiscale(path)["datasets"][0]["coordinateTransformations"]
    )
    along_terms = np.multiply((1, 2, 3), scale) + shift
    for axis, distance in zip(multiscale(path)["axes"], along_terms, strict=True):
        end = axis["orientation"]["value"].split("-")[-1]
        ends = ["superior", "anterior", "right", "inferior", "posterior", "left"]
        sign, row = divmod(ends.index(end), 3)
        assert distance * (-1) ** sign == pytest.approx(world_of(da[1, 2, 3])[row])


def test_time_and_channels_come_back(path):
    da = xvox.create_voxeldata(
        numbered((2, 3, 4, 5, 6)),
        dims=("stain", "time", "k", "j", "i"),
        spacing=(1, 2, 3),
        dt=0.1,
        t0=5,
        volume_acquisition_reference="center",
        extra_coords={"stain": ["DAPI", "GFP"]},
        name="out",
    )
    da.vox.save(path)
    xr.testing.assert_identical(xvox.open(path), da)
    assert [axis["type"] for axis in multiscale(path)["axes"][:2]] == ["time", "channel"]


@ignore_tilt
def test_our_attribute_yields_to_a_later_edit_of_the_geometry(path):
    volume(VALUES, OBLIQUE).vox.save(path)
    document = json.loads((path / "zarr.json").read_text())
    dataset = document["attributes"]["ome"]["multiscales"][0]["datasets"][0]
    dataset["coordinateTransformations"][0]["scale"] = [7, 8, 9]
    (path / "zarr.json").write_text(json.dumps(document))
    with pytest.warns(xvox.XvoxWarning, match="changed after xvox wrote it"):
        assert xvox.open(path).vox.spacing == {"k": 7, "j": 8, "i": 9}


def test_version_1_of_our_attribute_opens_as_it_always_has(path):
    axes = [{"name": name, "type": "space", "unit": "millimeter"} for name in "zyx"]
    transforms = [{"type": "scale", "scale": [1, 1, 1]}]
    entry = {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": transforms}]}
    ours = {
        "version": 1,
        "voxel_to_world": [[0, 0, -1, 5], [0, 1, 0, 6], [1, 0, 0, 7], [0, 0, 0, 1]],
        "orientation": {"z": "inferior-to-superior", "y": None, "x": "right-to-left"},
        "units": "mm",
        "spaces": {},
        "dims": [],
        "coords": {"dose": {"dims": [], "dtype": "float32", "values": 1.5, "attrs": {}}},
        "attrs": {"echo": 2},
        "bool": False,
        "written_with": {"axes": axes, "coordinateTransformations": transforms},
    }
    ome = {"version": "0.5", "multiscales": [entry]}
    group = zarr.create_group(path, attributes={"ome": ome, "xvox": ours})
    group.create_array("0", data=VALUES)
    da = xvox.open(path)
    assert world_of(da[1, 2, 3]).tolist() == [2, 8, 8]
    assert (da.dose, da.attrs) == (1.5, {"echo": 2})
    assert da.vox.orientation == {"k": "right-to-left", "i": "superior-to-inferior"}
    group.attrs["xvox"] = ours | {"version": 99}
    with pytest.raises(ValueError, match="Upgrade xvox"):
        xvox.open(path)


def test_nothing_is_replaced_unasked(path):
    volume(VALUES).vox.save(path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        volume(VALUES + 1).vox.save(path)
    volume(VALUES + 2).vox.save(path, overwrite=True)
    assert_array_equal(xvox.open(path), VALUES + 2)
    assert list(path.parent.iterdir()) == [path]


def test_neither_the_source_nor_a_folder_of_other_files_is_replaced(path, tmp_path):
    volume(VALUES).vox.save(path)
    with pytest.raises(ValueError, match="read from"):
        (xvox.open(path) * 2)[1:].vox.save(path, overwrite=True)
    with pytest.raises(FileExistsError, match="not a Zarr store"):
        volume(VALUES).vox.save(tmp_path, format="ome-zarr", overwrite=True)
    assert_array_equal(xvox.open(path), VALUES)


def test_a_failed_write_leaves_the_old_store_whole_and_nothing_else(path):
    def fail_late(block, block_id=None):
        if block_id[0] == 1:
            raise OSError("No space left")
        return block

    volume(VALUES).vox.save(path)
    failing = dask.array.ones((128, 4, 4), chunks=64).map_blocks(fail_late, meta=np.empty((0,) * 3))
    with pytest.raises(OSError, match="No space left"):
        volume(failing).vox.save(path, overwrite=True)
    assert_array_equal(xvox.open(path), VALUES)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("array", "name", "cause"),
    [
        (volume(VALUES), "a.tiff", "how to save"),
        (volume(VALUES).isel(k=[0, 1, 3]), "a.zarr", "regular grid"),
        (volume(VALUES).expand_dims(["a", "b"]), "a.zarr", "one channel axis"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(tmp_path, array, name, cause):
    with pytest.raises(ValueError, match=cause):
        array.vox.save(tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", ["ome-zarr", "bricks"])
@pytest.mark.parametrize("lie", [lambda block: block / 2, lambda block: block[1:]])
def test_blocks_that_are_not_as_dask_declares_are_refused(tmp_path, format, lie):
    lazy = dask.array.from_array(VALUES).map_blocks(lie, dtype=VALUES.dtype)
    with pytest.raises(ValueError, match="true dtype and chunks"):
        volume(lazy).vox.save(tmp_path / "out", format)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("prefix", ["local://", "simplecache::file://"])
def test_the_source_is_known_under_fsspecs_spellings(path, prefix):
    volume(VALUES).vox.save(path)
    with pytest.raises(ValueError, match="read from"):
        xvox.open(f"{prefix}{path}")[1:].vox.save(path, overwrite=True)


def test_a_zarr_group_of_other_things_is_not_replaced(path):
    zarr.create_group(path).create_array("results", data=VALUES)
    with pytest.raises(FileExistsError, match="of one image"):
        volume(VALUES).vox.save(path, overwrite=True)


def test_attributes_named_like_axes_and_a_zip_ending(tmp_path):
    target, attrs = tmp_path / "a.ome.zarr.zip", {"x": 1, "k": 2, "color": "red"}
    volume(VALUES).assign_attrs(attrs).assign_coords(color="#FF0000").vox.save(target, "ome-zarr")
    assert target.is_file()
    assert xvox.open(target).attrs == attrs


@pytest.mark.parametrize("names", ["GFP", ["GFP", "GFP"]])
def test_channel_names_that_repeat_or_stand_alone_are_omeros(path, names):
    da = volume(VALUES)
    da = da.assign_coords(channel=names) if names == "GFP" else da.expand_dims(channel=names)
    da.vox.save(path)
    del zarr.open_group(path).attrs["xvox"]
    assert xvox.open(path).channel.values.tolist() == names


def test_a_tilt_survives_a_matrix_being_moved_into_an_array(path):
    volume(VALUES, OBLIQUE).vox.save(path, version="0.6")
    group = zarr.open_group(path)
    ome = group.attrs["ome"]
    transform = ome["multiscales"][0]["coordinateTransformations"][0]
    group.create_array("matrix", data=np.array(transform.pop("affine")))
    transform |= {"path": "matrix", "name": "tilt"}
    group.attrs["ome"] = ome
    assert_array_equal(xvox.open(path).vox.affine.voxel_to_world, OBLIQUE)
