"""Kiln's bricks, against its own files and the formulas of its format."""

import gzip
import json

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.stores import ignore_tilt
from support.volumes import OBLIQUE, numbered, volume, world_of


def u8_gzip(z, y, x):
    s = x + 3 * y + 7 * z
    return np.where((x < 64) & (y < 64), 0, np.where(x >= 128, 1 + s % 50, 1 + s % 251))


def u16_gzip(z, y, x):
    return np.where((x >= 60) & (y >= 60), 0, 1 + 61 * (x + 3 * y + 7 * z))


def u8_raw(z, y, x):
    return np.where(x >= 62, 0, 1 + (x + 3 * y + 7 * z) % 251)


# The formula, dtype, shape, spacing and each level's sum.
SAMPLES = {
    "u8_gzip": (u8_gzip, "u1", (71, 101, 151), (2, 0.75, 0.5), [83270391, 10765787, 1383588]),
    "u16_gzip": (
        u16_gzip,
        "u2",
        (67, 133, 139),
        (1.5, 0.4, 0.25),
        [23061831480, 2983080360, 378017655],
    ),
    "u8_raw": (u8_raw, "u1", (23, 37, 91), (3, 1.5, 1), [7638599, 1024590]),
}


def read_json(path):
    return json.loads(path.read_text())


def decode_bricks(folder, lod):
    """Read each brick's voxels and statistics without using xvox."""
    header, index = read_json(folder / "volume.json"), read_json(folder / f"lod{lod}_index.json")
    payloads, bricks = (folder / f"lod{lod}.bin").read_bytes(), {}
    for key, entry in index["entries"].items():
        data = payloads[entry["offset"] : entry["offset"] + entry["size"]]
        values = np.frombuffer(
            gzip.decompress(data) if "compressed" in index else data, header["format"]
        )
        bricks[key] = values.reshape(66, 66, 66), [entry[name] for name in ("min", "max", "avg")]
    return bricks


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.parametrize("name", SAMPLES)
def test_kilns_own_files(shared, name, served, request):
    formula, dtype, shape, spacing, sums = SAMPLES[name]
    da = xvox.open(f"{request.getfixturevalue('shared_url') if served else shared}/kiln/{name}")
    assert (da.dtype, da.vox.affine.units, da.vox.orientation) == (dtype, None, {})
    assert_array_equal(da, formula(*np.indices(shape)))
    assert [int(level.sum()) for level in da.vox.levels] == sums
    for lod, level in enumerate(da.vox.levels):
        assert_allclose(world_of(level[1, 1, 1]), np.multiply(spacing, 1.5 * 2**lod - 0.5))


@pytest.mark.parametrize("name", SAMPLES)
def test_our_bricks_are_kilns(shared, tmp_path, name):
    formula, dtype, shape, spacing, sums = SAMPLES[name]
    ours, theirs = tmp_path / name, shared / "kiln" / name
    values = formula(*np.indices(shape)).astype(dtype)
    xvox.create_voxeldata(values, dims="kji", spacing=spacing).vox.save(ours, "bricks")
    header, expected = read_json(ours / "volume.json"), read_json(theirs / "volume.json")
    assert [key for key in header if key in expected] == list(expected)
    assert {key for key in expected if header[key] != expected[key]} <= {"createdAt", "name"}
    for lod in range(len(sums)):
        mine, kilns = decode_bricks(ours, lod), decode_bricks(theirs, lod)
        assert list(mine) == list(kilns)
        for key, (brick, statistics) in kilns.items():
            assert_array_equal(mine[key][0], brick)
            assert mine[key][1] == statistics


@pytest.mark.parametrize("shape", [(3, 300, 5), (1, 1, 1), (129, 2, 64)])
def test_every_stored_value_follows_the_formula(tmp_path, shape):
    level = np.random.default_rng(0).integers(0, 2**16, shape)
    volume(level.astype("u2")).vox.save(tmp_path / "a", "bricks")

    def at(values, coordinates):
        return values[np.ix_(*map(np.clip, coordinates, (0,) * 3, np.subtract(values.shape, 1)))]

    def halve(values, coordinates):
        parts = (
            at(values, [2 * g + d for g, d in zip(coordinates, ds, strict=True)])
            for ds in np.ndindex(2, 2, 2)
        )
        return (sum(parts) + 4) // 8

    for lod in range(read_json(tmp_path / "a/volume.json")["maxLod"] + 1):
        for key, (brick, _) in decode_bricks(tmp_path / "a", lod).items():
            coordinates = [64 * int(n) - 1 + np.arange(66) for n in key.split("/")[::-1]]
            assert_array_equal(brick, (halve if lod else at)(level, coordinates))
        level = halve(level, [np.arange(-(-n // 2)) for n in level.shape]) if lod else level
    assert max(level.shape) <= 64


def test_requests_follow_what_is_read(server):
    values = numbered((10, 70, 200), "uint16")
    values[:, :64, 64:128] = 9
    volume(values).vox.save(server.root / "a", "bricks")
    da = xvox.open(f"{server.url}/a/volume.json")
    assert (da.name, server.requests) == ("a", ["/a/volume.json"])
    assert (da[:, :64, 64:128] == 9).all()
    assert server.requests[1:] == ["/a/lod0_index.json", "/a/volume.json"]
    assert_array_equal(da[:, :64], values[:, :64])
    entries = read_json(server.root / "a/lod0_index.json")["entries"]
    starts = [entries[key]["offset"] for key in ("1/0/0", "2/0/0", "0/1/0")]
    expected = {f"bytes=0-{starts[0] - 1}", f"bytes={starts[1]}-{starts[2] - 1}"}
    assert {span for _, span in server.ranges[3:-1]} == expected
    assert server.requests[-1] == "/a/volume.json"


@ignore_tilt
def test_geometry_anatomy_and_the_selected_time_come_back(tmp_path):
    series = xvox.create_voxeldata(
        numbered((2, 5, 70, 6), "uint8"),
        dims=("time", *"kji"),
        voxel_to_world=OBLIQUE,
        orientation="LPS",
        units="um",
        dt=2,
        name="a",
        attrs={"affines": {"lab": OBLIQUE}},
    )
    with pytest.raises(ValueError, match=r"isel\(time=0\)"):
        series.vox.save(tmp_path / "a", "bricks")
    series[1].vox.save(tmp_path / "a", "bricks")
    xr.testing.assert_identical(xvox.open(tmp_path / "a"), series[1])
    assert xvox.open(tmp_path / "a", level=1).vox.orientation == series.vox.orientation
    assert list(xvox.validate_orientation(tmp_path / "a").axes.values()) == list(
        series.vox.orientation.values()
    )


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_types_that_kiln_lacks(tmp_path, dtype):
    values = (numbered((3, 70, 70)) - 7000).astype(dtype)
    values[:, 64:, 64:] = np.nan if dtype == "float32" else -5
    with pytest.warns(xvox.XvoxWarning, match="Kiln cannot read"):
        volume(values).vox.save(tmp_path / "a", "bricks")
    assert read_json(tmp_path / "a/volume.json")["format"] == dtype
    assert "NaN" not in (tmp_path / "a/lod0_index.json").read_text()
    assert_array_equal(xvox.open(tmp_path / "a").values, values, strict=True)
    with pytest.raises(TypeError, match="astype"):
        volume(values.astype("f8")).vox.save(tmp_path / "b", "bricks")


@pytest.fixture
def tiny(tmp_path):
    """Provide uncompressed bricks of edge 4, with only the required fields."""
    values = numbered((4, 4, 8), "uint8")
    padded = np.pad(values, 1, "edge")
    (tmp_path / "v.bin").write_bytes(padded[..., 4:].tobytes() + padded[..., :6].tobytes())
    entries = {
        "1/0/0": {"offset": 0, "size": 216},
        "0/0/0": {"offset": 216, "size": 216, "avg": 0.5},
    }
    level = {"lod": 0, "bricks": [2, 1, 1], "binFile": "v.bin", "indexFile": "v.json"}
    header = {"originalDimensions": [8, 4, 4], "brickSize": 4, "levels": [level], "format": "uint8"}

    def open_changed(change=lambda header, entries: None):
        change(header, entries)
        (tmp_path / "v.json").write_text(json.dumps({"entries": entries}))
        (tmp_path / "volume.json").write_text(json.dumps(header), encoding="utf-8-sig")
        return xvox.open(tmp_path)

    return open_changed, values


def test_the_least_that_a_dataset_needs(tiny):
    assert_array_equal(tiny[0](), tiny[1])
    assert tiny[0]().vox.spacing == dict.fromkeys("kji", 1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda header, entries: entries.pop("1/0/0"), "brick 1/0/0 is missing"),
        (lambda header, entries: entries["1/0/0"].update(size=200), "length is 200"),
        (lambda header, entries: entries["1/0/0"].update(offset=400), "cut short"),
        (lambda header, entries: header.update(compressed=True), "gzip data is corrupt"),
        (lambda header, entries: header.update(format="int8"), "format is 'int8'"),
        (lambda header, entries: header.pop("levels"), "'levels'"),
        (lambda header, entries: header.update(voxelSpacing=[1, 0, 1]), "voxelSpacing"),
        (lambda header, entries: header.update(originalDimensions=[4, 4, 8]), "has the bricks"),
        (lambda header, entries: header["levels"][0].update(binFile="../v.bin"), "leads out"),
        (lambda header, entries: header["levels"][0].update(binFile="w.bin"), "does not exist"),
    ],
)
def test_a_damaged_dataset_is_an_error_with_its_cause(tiny, change, cause):
    with pytest.raises((OSError, ValueError), match=cause):
        tiny[0](change).compute()
