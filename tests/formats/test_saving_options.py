"""Chunks, shards, compression and levels; dimensions t and c; and computing only once."""

import collections

import dask.array
import ngff_zarr
import nibabel
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import xvox
from support.volumes import block_means, numbered, volume
from xvox.cli.main import main
from xvox.containers.zarr.source import ZarrSource

pytestmark = pytest.mark.filterwarnings("ignore:::ngff_zarr")

VALUES = np.random.default_rng(0).integers(0, 99, (20, 28, 36)).astype("float32") * 64


@pytest.mark.parametrize(
    ("options", "chunks", "shards"),
    [
        ({"chunks": 8, "shards": 16}, (8, 8, 8), (16, 16, 16)),
        ({"chunks": (1, 512, 512)}, (1, 28, 36), (20, 28, 36)),
        ({"chunks": (5, 7, 9), "shards": (5, 21, 27)}, (5, 7, 9), (5, 21, 27)),
        ({"shards": 16}, (16, 16, 16), (16, 16, 16)),
        ({"chunks": 15, "version": "0.4"}, (15, 15, 15), None),
    ],
)
def test_any_chunks_hold_the_same_levels(tmp_path, monkeypatch, options, chunks, shards):
    if "shards" in options or "version" in options:
        monkeypatch.setattr("xvox.formats.pyramid_writer._SHARD_VOXELS", 1)  # many blocks
    volume(VALUES).vox.save(tmp_path / "a.zarr", levels=3, **options)
    group = zarr.open_group(tmp_path / "a.zarr", mode="r")
    assert (group["0"].chunks, group["0"].shards) == (chunks, shards)
    assert sorted(group) == ["0", "1", "2"]
    for level in range(3):
        assert_array_equal(group[str(level)], block_means(VALUES, 2**level))


@pytest.mark.parametrize("version", ["0.4", "0.5"])
@pytest.mark.parametrize("compression", ["zstd", "gzip", "blosc", "none"])
def test_others_read_each_compression_and_a_lost_file_is_an_error(tmp_path, compression, version):
    volume(VALUES).vox.save(path := tmp_path / "a.zarr", version=version, compression=compression)
    array = zarr.open_array(path / "0", mode="r")
    assert (
        (type(array.compressors[0]).__name__ if array.compressors else "none")
        .lower()
        .startswith(compression)
    )
    image = ngff_zarr.from_ngff_zarr(str(path), validate=True).images[0]
    for found in (array, image.data, xvox.open(path)):
        assert_array_equal(found, VALUES)
    (path / "0" / ("0/0/0" if version == "0.4" else "c/0/0/0")).unlink()
    with pytest.raises(OSError, match="missing"):
        xvox.open(path).compute()


@pytest.mark.parametrize(("levels", "count"), [(1, 1), (2, 2), (99, 9)])
def test_labels_get_as_many_levels_as_were_asked_for(tmp_path, levels, count):
    image = volume(numbered((200, 2, 2)))
    image.vox.save(tmp_path / "a.zarr", levels=levels, labels={"high": image > 9})
    for group in ("", "labels/high"):
        assert len(list(zarr.open_group(tmp_path / "a.zarr" / group).array_keys())) == count


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.zarr", {"chunks": 0}, "at least 1"),
        ("a.zarr", {"chunks": (8, 8)}, "three for k, j and i"),
        ("a.zarr", {"levels": 1.5}, "whole numbers"),
        ("a.zarr", {"chunks": 8, "shards": 12}, "multiple"),
        ("a.zarr", {"shards": 64, "version": "0.4"}, "0.4 has no shards"),
        ("a.zarr", {"shards": 2048}, "under 2 GiB"),
        ("a.zarr", {"chunks": 1, "shards": 128}, "up to 262144 chunks"),
        ("a.zarr", {"compression": "lzw"}, "Choose from"),
        ("a.nii", {"chunks": 8}, "for ome-zarr and tiff only"),
    ],
)
def test_bad_options_are_refused(tmp_path, name, options, message):
    with pytest.raises(ValueError, match=message):
        volume(dask.array.zeros((2048,) * 3, chunks=-1)).vox.save(tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_convert_has_a_flag_for_each(tmp_path):
    volume(VALUES).vox.save(source := tmp_path / "a.nrrd")
    flags = ["--chunks", "1,8,8", "--shards", "16", "--compression", "none", "--levels", "2"]
    assert main(["convert", *flags, "--quiet", str(source), str(tmp_path / "a.zarr")]) == 0
    array = zarr.open_array(tmp_path / "a.zarr" / "1")
    assert (array.chunks, array.shards, array.compressors) == ((1, 8, 8), (10, 16, 16), ())


def test_t_and_c_are_time_and_channel(tmp_path):
    values = numbered((2, 3, 4, 5, 6), "int16")
    array = xvox.create_voxeldata(values, dims=("c", "t", "k", "j", "i"), voxel_to_world=np.eye(4))
    array.assign_coords(t=("t", [1.0, 3, 5], {"units": "ms"})).vox.save(tmp_path / "a.zarr")
    image = ngff_zarr.from_ngff_zarr(str(tmp_path / "a.zarr"), validate=True).images[0]
    assert list(image.dims) == list("tczyx")
    assert (image.scale["t"], image.translation["t"]) == (2, 1)
    assert image.axes_units["t"] == "millisecond"
    assert_array_equal(image.data, values.swapaxes(0, 1))
    assert xvox.open(tmp_path / "a.zarr").dims[:2] == ("channel", "time")
    array.vox.save(tmp_path / "a.nii")
    header = nibabel.load(tmp_path / "a.nii").header
    assert (header.get_data_shape(), header.get_xyzt_units()[1]) == ((6, 5, 4, 3, 2), "unknown")
    array.vox.save(tmp_path / "plain", "voxeldata")
    assert xvox.open(tmp_path / "plain").dims == array.dims


def test_an_array_and_labels_derived_from_it_are_computed_once(tmp_path):
    calls = collections.Counter()

    def count(block, block_id=None):
        calls[block_id] += 1
        return block

    image = volume(dask.array.from_array(VALUES, 16).map_blocks(count, meta=VALUES)) + 1
    image.vox.save(tmp_path / "a.zarr", labels={"high": image > 900, "step": image // 2000})
    assert set(calls.values()) == {1}
    assert_array_equal(xvox.open(tmp_path / "a.zarr", image="labels/high"), VALUES + 1 > 900)


def test_a_stored_array_is_read_once_for_itself_and_its_labels(tmp_path, monkeypatch):
    volume(VALUES).expand_dims(channel=2).vox.save(tmp_path / "a.zarr", chunks=8)
    image, read, sizes = xvox.open(tmp_path / "a.zarr", chunks=16), ZarrSource.read, []

    def measure(source, box):
        values = read(source, box)
        sizes.append(values.size * ("a.zarr" in str(source._location)))
        return values

    monkeypatch.setattr(ZarrSource, "read", measure)
    image.vox.save(tmp_path / "b.zarr", labels={"high": image.max("channel") > 900, "b": image > 9})
    assert sum(sizes) == image.size
