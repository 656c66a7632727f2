"""Reading Aperio slides."""

import os
import sys

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.reading import (
    assert_holds,
    assert_matches_case,
    assert_opens_or_says_why,
    assert_renders,
    codes,
)
from support.svs import CONTRACT, write_svs
from support.volumes import affine, numbered, world_of
from xvox.model.meaning import is_intensities

PICTURE = np.random.default_rng(0).integers(0, 255, (131, 103, 3), np.uint8)
MATRIX = affine([0.00025] * 3, (0, 0, 0))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.svs"


def as_opened(picture):
    return np.moveaxis(picture, -1, 0)[:, np.newaxis]


def with_tag(path, name, change):
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tag = tiff.pages[0].tags[name]
        tag.overwrite(change(tag.value))
    return path


@pytest.mark.slow
@pytest.mark.corpus(where=lambda case: case["format"] == "svs")
def test_the_corpus(shared, case, gpu, tmp_path):
    (path := tmp_path / "no ending").symlink_to(shared / "corpus" / case["path"])
    assert_matches_case(da := xvox.open(path), case)
    assert_renders(da)
    assert da.attrs == {"magnification": 20}
    report = xvox.validate_orientation(path)
    assert (report.to_dict()["format"], report.axes) == ("svs", {})
    assert codes(report) == codes(da.vox.validate_orientation()) == ["orientation-absent"]


@pytest.mark.parametrize("options", [{}, {"bigtiff": True}, {"byteorder": ">"}])
def test_a_slide_is_known_by_its_content(tmp_path, server, options):
    write_svs(tmp_path / "a.tif", [PICTURE], **options)
    for source in (tmp_path / "a.tif", f"{server.url}/a.tif"):
        assert_holds(da := xvox.open(source), as_opened(PICTURE), MATRIX)
    assert da.channel.values.tolist() == ["R", "G", "B"]
    assert "Muller" not in repr(da.attrs)


@pytest.mark.parametrize("compression", ["jpeg", "aperio_jp2000_rgb", "lzw", None])
def test_codecs_give_what_tifffile_gives(path, compression):
    write_svs(path, [PICTURE], compression=compression)
    assert_array_equal(xvox.open(path), as_opened(tifffile.imread(path)))
    assert is_intensities(xvox.open(path))


def test_levels_lie_on_the_pixels_that_they_average(path):
    """Each pixel's value is its column number. The sizes are not multiples of the factors."""
    ramp = np.tile(np.arange(103, dtype="f4"), (131, 1))
    means = [
        ramp[: 131 // f * f, : 103 // f * f].reshape(131 // f, f, 103 // f, f).mean((1, 3))
        for f in (1, 4, 16)
    ]
    levels = xvox.open(write_svs(path, means)).vox.levels
    for level, mean in zip(levels[:3], means, strict=True):
        assert_array_equal(level[0], mean)
        assert_allclose(world_of(level)[0, ..., 2], mean.astype(float) * 0.00025, atol=1e-12)
    assert xvox.open(path, level=-1).shape == (1, 8, 6)


def test_a_crop_fetches_only_its_tiles(path, server):
    picture = np.random.default_rng(0).integers(0, 255, (1024, 512, 3), np.uint8)
    write_svs(path, [picture], compression=None)
    da = xvox.open(f"{server.url}/a.svs")
    opening = da.vox.network.total_bytes
    assert_array_equal(da[..., 64:96, 20:40], as_opened(picture)[..., 64:96, 20:40])
    assert opening < picture.nbytes / 4
    assert da.vox.network.total_bytes - opening == 2 * 32 * 16 * 3


def test_focal_planes_are_a_dimension_since_their_depth_is_unknown(path):
    values = numbered((3, 40, 50), "u2")
    da = xvox.open(CONTRACT["a.svs"](path, values, MATRIX))
    assert da.dims == ("focus", "k", "j", "i")
    assert_holds(da, values[:, np.newaxis], MATRIX)


@pytest.mark.parametrize("keys", ["|MPP = 0,2500", "|mpp=2.5E-1\r\n", "|MPP = 9|x|MPP = .25"])
def test_pixel_sizes_as_other_systems_write_them(path, keys):
    assert xvox.open(write_svs(path, [PICTURE], keys)).vox.spacing["i"] == 0.00025


@pytest.mark.parametrize("keys", ["", "|MPP = 0", "|MPP = nan", "|MPP = "])
def test_an_unknown_pixel_size_stays_unknown(path, keys):
    with pytest.warns(xvox.XvoxWarning, match="no usable MPP"):
        da = xvox.open(write_svs(path, [PICTURE], keys))
    assert (da.vox.affine.units, da.vox.spacing["i"]) == (None, 1)


def test_a_tile_that_was_never_stored_is_white_with_a_warning(path):
    with_tag(write_svs(path, [PICTURE]), "TileByteCounts", lambda sizes: (0, *sizes[1:]))
    expected = PICTURE.copy()
    expected[:32, :16] = 255
    with pytest.warns(xvox.XvoxWarning, match="nothing for 1 tiles"):
        assert_array_equal(xvox.open(path), as_opened(expected))


def test_a_corrupt_tile_or_a_changed_file_is_an_error(path):
    with_tag(write_svs(path, [PICTURE]), "TileOffsets", lambda at: (at[0] + 5, *at[1:]))
    da = xvox.open(path)
    assert_array_equal(da[..., 32:, :], as_opened(PICTURE[32:]))
    with pytest.raises(OSError, match=r"a\.svs.*row 0, column 0 is corrupt"):
        da.compute()
    os.utime(path, (0, 0))
    with pytest.raises(OSError, match="has changed"):
        da[..., 32:, :].compute()


@pytest.mark.parametrize("part", [0, 0.0002, 0.5, 0.8, 0.99])
def test_a_truncated_slide_is_named(path, part):
    write_svs(path, [PICTURE, PICTURE[::2, ::2]])
    os.truncate(path, int(part * path.stat().st_size))
    with pytest.raises(ValueError, match=r"a\.svs.*not a complete TIFF file"):
        xvox.open(path)


@pytest.mark.parametrize(
    ("tag", "value", "cause"),
    [
        ("ImageDescription", "Another maker", "not marked as Aperio's"),
        ("ImageWidth", 2**31, "limits"),
        ("ImageWidth", 500, "lists 35 tiles, not 160"),
        ("TileWidth", 2**23, "limit of 64 MiB"),
    ],
)
def test_a_contradiction_is_named(path, tag, value, cause):
    with pytest.raises(ValueError, match=f"a.svs.*{cause}"):
        xvox.open(with_tag(write_svs(path, [PICTURE]), tag, lambda _: value))


def test_the_extra_is_named(path, monkeypatch):
    write_svs(path, [PICTURE])
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(ImportError, match="pip install imagecodecs"):
        xvox.open(path)


def test_fuzzed_tags(path):
    whole, random = write_svs(path, [PICTURE[:40, :20]]).read_bytes(), np.random.default_rng(0)
    for _ in range(50):
        data = bytearray(whole)
        data[random.integers(240)] = random.choice([0, 1, 255, random.integers(256)])
        path.write_bytes(data)
        assert_opens_or_says_why(path, "a.svs")
