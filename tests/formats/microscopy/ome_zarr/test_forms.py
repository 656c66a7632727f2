"""Old and new versions of OME-Zarr, and the many ways to store an array."""

import json

import numcodecs
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from zarr import codecs

import xvox
from support.stores import ignore_tilt
from support.volumes import (
    OBLIQUE,
    RAS_TERMS,
    numbered,
    space_axes,
    volume,
    world_of,
    write_ome_zarr,
)

VALUES = numbered((9, 14, 21), "int16") - 500
LEVEL = (VALUES, (2, 0.5, 0.25), (-7, 10, 3.5))
SHARDED = codecs.ShardingCodec(chunk_shape=(4, 4, 4), index_location="start")

ARRAYS = {
    "raw": ("0.5", {"compressors": None}),
    "blosc and checksum": ("0.5", {"compressors": [codecs.BloscCodec(), codecs.Crc32cCodec()]}),
    "transposed": ("0.5", {"filters": [codecs.TransposeCodec(order=(2, 0, 1))]}),
    "big-endian": ("0.5", {"serializer": codecs.BytesCodec(endian="big")}),
    "flat keys": ("0.5", {"chunk_key_encoding": {"name": "v2", "separator": "."}}),
    "index first": ("0.5", {"serializer": SHARDED, "compressors": None}),
    "compressed shards": ("0.5", {"serializer": SHARDED}),
    "shards in shards": ("0.5", {"serializer": SHARDED, "compressors": None, "shards": (16,) * 3}),
    "zlib, Fortran": ("0.4", {"compressors": numcodecs.Zlib(), "order": "F"}),
    "gzip": ("0.4", {"compressors": numcodecs.GZip()}),
    "lz4, delta": ("0.4", {"compressors": numcodecs.LZ4(), "filters": [numcodecs.Delta("i2")]}),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.ome.zarr"


def edit(file, change):
    document = json.loads(file.read_text())
    change(document)
    file.write_text(json.dumps(document))


@pytest.mark.filterwarnings("ignore:Combining a `sharding_indexed`")
@pytest.mark.parametrize("form", ARRAYS)
def test_codecs(path, form):
    version, options = ARRAYS[form]
    da = xvox.open(write_ome_zarr(path, [LEVEL], version=version, **options))
    assert_array_equal(da.values, VALUES, strict=True)
    assert_array_equal(da[::-3, 5:, [20, 2]], VALUES[::-3, 5:, [20, 2]])


def test_chunks_that_are_code_are_not_run(path):
    write_ome_zarr(path, [LEVEL], version="0.4")
    edit(path / "s0/.zarray", lambda array: array.update(filters=[{"id": "pickle"}]))
    with pytest.raises(ValueError, match="pickles"):
        xvox.open(path)


@pytest.mark.slow
@pytest.mark.parametrize("separator", "./")
@pytest.mark.parametrize("version", ["0.1", "0.2", "0.3", None])
def test_before_transforms_and_with_the_separator_unstated(path, version, separator):
    entry = {"datasets": [{"path": "0"}, {"path": "1"}]} | ({"version": version} if version else {})
    entry |= {"axes": list("tczyx")} if version == "0.3" else {}
    group = zarr.create_group(path, zarr_format=2, attributes={"multiscales": [entry]})
    keys = {"chunk_key_encoding": {"name": "v2", "separator": separator}, "chunks": (1, 1, 4, 4, 4)}
    for name, values in (("0", VALUES), ("1", VALUES[:, ::2, 1::2])):
        group.create_array(name, data=values[None, None], **keys)
        edit(path / name / ".zarray", lambda array: array.pop("dimension_separator"))
    da = xvox.open(path)
    assert (da.dims[:2], da.vox.affine.units) == (("channel", "time"), None)
    assert_array_equal(da[0, 0], VALUES)
    assert [da.vox.levels[1].vox.spacing[dim] for dim in "kji"] == [1, 2, 2]
    assert xvox.validate_orientation(path).ok


def test_space_need_not_come_last(path):
    axes = [*space_axes("zy"), {"name": "c", "type": "channel"}, *space_axes("x")]
    values = numbered((3, 4, 2, 5))
    da = xvox.open(write_ome_zarr(path, [(values, (2, 3, 1, 4), None)], axes))
    assert_array_equal(da, values.transpose(2, 0, 1, 3))
    assert world_of(da[1, 1, 1, 1]).tolist() == [2, 3, 4]


def test_a_pyramid_without_translations_is_taken_as_written_and_flagged(path):
    write_ome_zarr(path, [(VALUES, (1, 1, 1), None), (VALUES[::2, ::2, ::2], (2, 2, 2), None)])
    with pytest.warns(xvox.XvoxWarning, match="no translations"):
        assert xvox.open(path, level=1).vox.origin == dict.fromkeys("zyx", 0)


def write_06(path, transforms, systems):
    write_ome_zarr(path, [LEVEL])

    def upgrade(document):
        ome = document["attributes"]["ome"]
        entry, ome["version"] = ome["multiscales"][0], "0.6rc0"
        named = systems | {"own": entry.pop("axes")}
        entry["coordinateSystems"] = [{"name": name, "axes": named[name]} for name in named]
        steps = entry["datasets"][0]["coordinateTransformations"]
        whole = {"type": "sequence", "transformations": steps, "input": "s0", "output": "own"}
        entry["datasets"][0]["coordinateTransformations"] = [whole]
        entry["coordinateTransformations"] = transforms

    edit(path / "zarr.json", upgrade)
    return path


def between(source, target, **transform):
    return {"input": {"name": source}, "output": {"name": target}, **transform}


def test_systems_are_reached_forwards_backwards_and_through_others(path):
    transforms = [
        between("lab", "atlas", type="mapAxis", mapAxis=[2, 0, 1]),
        between("lab", "own", type="affine", affine=OBLIQUE[:3].tolist()),
    ]
    systems = {"lab": space_axes(), "atlas": space_axes("xyz", RAS_TERMS, "micrometer")}
    da = xvox.open(write_06(path, transforms, systems))
    own = [-7 + 2, 10 + 2 * 0.5, 3.5 + 3 * 0.25]
    lab = np.linalg.solve(OBLIQUE, [*own, 1])[:3]
    assert_allclose(world_of(da[1, 2, 3]), own)
    assert_allclose(world_of(da.vox.affine.apply("world_to_lab")[1, 2, 3]), lab)
    atlas = da.vox.affine.apply("world_to_atlas")
    assert_allclose(world_of(atlas[1, 2, 3]), lab[[2, 0, 1]][::-1])
    assert (atlas.vox.affine.units, len(atlas.vox.orientation)) == ("um", 3)


def test_a_transform_that_is_not_applied_is_named(path):
    write_06(path, [between("own", "warped", type="displacements")], {"warped": space_axes()})
    with pytest.warns(xvox.XvoxWarning, match="'warped' is not applied.*displacements"):
        assert xvox.open(path).vox.affine.spaces == {}


@ignore_tilt
def test_labels_that_another_tool_adds_to_our_tilted_store_lie_on_the_image(path):
    volume(VALUES, OBLIQUE).vox.save(path)
    entry = zarr.open_group(path).attrs["ome"]["multiscales"][0]
    scale, shift = (
        step[step["type"]] for step in entry["datasets"][0]["coordinateTransformations"]
    )
    zarr.create_group(path / "labels", attributes={"labels": ["cells"]})
    write_ome_zarr(path / "labels/cells", [(VALUES, scale, shift)])
    for label in (xvox.open(path, image="labels"), xvox.open(path / "labels/cells")):
        assert_allclose(world_of(label), world_of(xvox.open(path)), atol=1e-9)
        assert "image-label" in label.attrs


def test_a_zip_that_is_damaged_or_gone(tmp_path):
    volume(VALUES).vox.save(file := tmp_path / "a.ozx")
    da, whole = xvox.open(file), file.read_bytes()
    file.unlink()
    with pytest.raises(OSError, match="Cannot read the voxels"):
        da.compute()
    file.write_bytes(whole[:-30])
    with pytest.raises(ValueError, match=r"a\.ozx.*not a whole zip"):
        xvox.open(file)
