import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.volumes import numbered, space_axes, world_of, write_ome_zarr

VALUES = numbered((16, 24, 32), "uint16") + 1
DIMS = {"t": "time", "c": "channel", "z": "k", "y": "j", "x": "i"}
LEVEL = (VALUES, (2, 0.5, 0.25), (-7, 10, 3.5))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.ome.zarr"


def edit(path, change):
    document = json.loads((path / "zarr.json").read_text())
    change(document["attributes"]["ome"])
    (path / "zarr.json").write_text(json.dumps(document))


def test_the_names_x_y_z_choose_the_world_axis(path):
    axes = space_axes("xyz", {"x": "right-to-left", "z": "inferior-to-superior"})
    da = xvox.open(write_ome_zarr(path, [LEVEL], axes))
    assert_allclose(world_of(da[1, 2, 4]), (4.5, 11, -5))
    assert da.vox.orientation == {"k": "right-to-left", "i": "inferior-to-superior"}


def test_other_names_go_by_position(path):
    da = xvox.open(write_ome_zarr(path, [LEVEL], space_axes(["depth", "row", "column"])))
    assert_allclose(world_of(da[1, 2, 4]), (-5, 11, 4.5))


def test_a_term_describes_the_coordinate_so_a_negative_scale_reverses_it(path):
    axes = space_axes(terms={"x": "left-to-right"})
    da = xvox.open(write_ome_zarr(path, [(VALUES, (1, 1, -1), None)], axes))
    assert da.vox.orientation == {"i": "right-to-left"}


def test_the_multiscales_transform_comes_after_the_datasets(path):
    second = [
        {"type": "scale", "scale": [10, 1, 1]},
        {"type": "translation", "translation": [1, 0, 0]},
    ]
    da = xvox.open(write_ome_zarr(path, [LEVEL], more={"coordinateTransformations": second}))
    assert da.z[3, 0, 0] == (3 * 2 - 7) * 10 + 1


def test_a_plane_gets_a_k_of_length_one(path):
    axes = space_axes("yx", {"x": "left-to-right"})
    da = xvox.open(write_ome_zarr(path, [(VALUES[0], (0.5, 0.25), (10, 3.5))], axes))
    assert_array_equal(da, VALUES[:1])
    assert_allclose(world_of(da[0, 2, 4]), (0, 11, 4.5))
    assert da.vox.orientation == {"i": "left-to-right"}


def test_different_units_are_brought_to_one(path):
    axes = space_axes(unit="nanometer")
    axes[0]["unit"] = "um"
    da = xvox.open(write_ome_zarr(path, [LEVEL], axes))
    assert (da.vox.affine.units, da.vox.spacing["k"], da.vox.origin["z"]) == ("nm", 2000, -7000)


def test_missing_units_stay_unknown(path):
    axes = space_axes()
    del axes[0]["unit"]
    with pytest.warns(xvox.XvoxWarning, match="units are unknown"):
        assert xvox.open(write_ome_zarr(path, [LEVEL], axes)).vox.affine.units is None


def test_a_level_that_contradicts_its_scale_is_left_out(path):
    half, quarter = VALUES[::2, ::2, ::2], VALUES[::4, ::4, ::4]
    write_ome_zarr(
        path, [(VALUES, (1, 1, 1), None), (half, (1, 1, 1), None), (quarter, (4, 4, 4), (0, 0, 0))]
    )
    with pytest.warns(xvox.XvoxWarning, match=r"\(8, 12, 16\) does not cover"):
        levels = xvox.open(path).vox.levels
    assert [level.shape for level in levels] == [VALUES.shape, quarter.shape]
    assert_array_equal(xvox.open(path, level=-1), quarter)


def test_opening_reads_no_chunk_and_a_crop_only_those_under_it(path, server):
    write_ome_zarr(path, [LEVEL])
    da = xvox.open(f"{server.url}/{path.name}")
    assert server.requests == ["/a.ome.zarr/zarr.json", "/a.ome.zarr/s0/zarr.json"]
    server.requests.clear()
    assert_array_equal(da[:, 2:][7:9, 7:10, ::-1][:, :, :3] * 1, VALUES[7:9, 9:12, :-4:-1])
    assert sorted(server.requests[:2]) == ["/a.ome.zarr/s0/c/0/1/3", "/a.ome.zarr/s0/c/1/1/3"]
    assert sorted(server.requests[2:]) == ["/a.ome.zarr/s0/zarr.json", "/a.ome.zarr/zarr.json"]


@pytest.mark.parametrize("fill", [0.0, -0.0, np.nan])
def test_absent_chunks_have_the_very_bits_of_the_fill_value(path, fill):
    expected = np.full((4, 5, 6), fill, "f4")
    write_ome_zarr(path, [(expected, *LEVEL[1:])], fill_value=fill)
    assert not (path / "0/c").exists()
    assert xvox.open(path).values.tobytes() == expected.tobytes()


def test_an_absent_chunk_is_the_fill_value_and_a_damaged_one_an_error(path, server):
    write_ome_zarr(path, [LEVEL], fill_value=7)
    (path / "s0/c/0/0/0").unlink()
    (path / "s0/c/1/0/0").write_bytes(b"not a chunk")
    for source in (path, f"{server.url}/{path.name}"):
        da = xvox.open(source)
        assert (da[:8, :8, :8] == 7).all()
        with pytest.raises(OSError, match=r"a\.ome\.zarr/s0"):
            da.compute()


def transforms(ome):
    return ome["multiscales"][0]["datasets"][0]["coordinateTransformations"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda ome: ome.update(version="1.0"), "OME-Zarr 1.0"),
        (lambda ome: ome.pop("multiscales"), "no 'multiscales'"),
        (lambda ome: ome.update(multiscales=[]), "lists no image"),
        (lambda ome: ome["multiscales"][0].pop("axes"), "'axes'"),
        (
            lambda ome: ome["multiscales"][0].update(axes=[{"name": n} for n in "tcx"]),
            "two or three",
        ),
        (lambda ome: ome["multiscales"][0]["datasets"][0].update(path="s9"), "level 's9'"),
        (lambda ome: transforms(ome)[0].update(scale=[1, 1]), "each of 3 axes"),
        (lambda ome: transforms(ome)[0].update(scale=[1, 0, 1]), "scale of 0"),
        (lambda ome: transforms(ome).append({"type": "displacements"}), "would misplace"),
    ],
)
def test_bad_metadata_is_refused_by_name_and_cause(path, change, cause):
    edit(write_ome_zarr(path, [LEVEL]), change)
    with pytest.raises(ValueError, match=rf"a\.ome\.zarr.*{cause}"):
        xvox.open(path)


def test_json_as_windows_editors_save_it_opens_and_broken_json_is_named(path):
    file = write_ome_zarr(path, [LEVEL]) / "zarr.json"
    file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_array_equal(xvox.open(path), VALUES)
    file.write_text("{")
    with pytest.raises(ValueError, match=r"zarr\.json is not valid JSON"):
        xvox.open(path)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*bare_string.*(invalid orientation|lacks a unit)")
@pytest.mark.filterwarnings("ignore:.*strided.*no translations")
@pytest.mark.parametrize("served", [False, True])
def test_stores_written_by_other_tools(shared, served, request):
    root = request.getfixturevalue("shared_url") if served else shared
    stores = json.loads((shared / "ome-zarr/expected.json").read_text())["stores"]
    assert len(stores) == 23
    for name, expected in stores.items():
        da = xvox.open(f"{root}/ome-zarr/{name}", image=expected["image_path"] or None)
        assert_as_expected(da, expected, name)
        for label, its_own in expected.get("labels", {}).items():
            da = xvox.open(f"{root}/ome-zarr/{name}", image=f"labels/{label}")
            assert_as_expected(da, its_own, name)
            assert da.attrs["image-label"] == its_own["image-label"]


def assert_as_expected(da, expected, name):
    sums = [float(level.sum(dtype=float)) for level in da.vox.levels]
    assert_allclose(sums, [level["sum"] for level in expected["levels"]], err_msg=name)
    assert da.dtype == expected["dtype"]
    terms = {"kji"["zyx".index(axis)]: term for axis, term in expected["orientation"].items()}
    assert da.vox.orientation == ({} if "bare_string" in name else terms), name
    if (scanner := expected.get("coordinate_systems", {}).get("scanner")) is not None:
        da = da.vox.affine.apply("world_to_scanner")
        assert bool(da.vox.orientation) == bool(scanner)
    dims = [DIMS[axis] for axis in expected["axes"]]
    voxel = da.isel(dict(zip(dims, expected["probe"]["index"], strict=True)))
    assert voxel == expected["probe"]["value"], name
    if expected["probe"]["world"] is None:
        assert da.vox.affine.units is None
    else:
        assert_allclose(world_of(voxel), expected["probe"]["world"][-3:], err_msg=name)


def test_time_and_channels_of_other_tools(shared):
    series = xvox.open(shared / "ome-zarr/v05_tczyx.ome.zarr")
    assert series.dims == ("channel", "time", "k", "j", "i")
    assert (series.time.values.tolist(), series.time.attrs["units"]) == ([10, 11.5], "s")
    stained = xvox.open(shared / "ome-zarr/v05_omero.ome.zarr")
    assert stained.channel.values.tolist() == ["first", "second"]
    assert stained.color.values.tolist() == ["#00FF00", "#FF00FF"]


@pytest.mark.parametrize(
    ("name", "listed"),
    [("v05_plate", "'A/1/0', 'B/2/0'"), ("v04_bioformats2raw_layout", "'0', '1'")],
)
def test_a_collection_lists_its_images_and_picks_none(shared, name, listed):
    with pytest.raises(ValueError, match=f"image=: {listed}"):
        xvox.open(shared / f"ome-zarr/{name}.ome.zarr")
