"""Reading Varian FDF."""

import codecs
import os
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.fdf import CONTRACT, write_fdf, write_slices
from support.reading import (
    assert_holds,
    assert_matches_case,
    assert_opens_or_says_why,
    assert_renders,
    codes,
    mutations,
)
from support.volumes import affine, dense_world, numbered, places, world_of
from xvox.model.meaning import is_intensities

VALUES = numbered((3, 4, 5), "<f4")
MATRIX = affine(degrees=(20, -70, 8))
ROUNDING = 1e-6


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.fdf"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "sems_01.img"


@pytest.mark.corpus(where=lambda case: case["format"] == "fdf")
def test_the_corpus(shared, case, gpu):
    assert_matches_case(da := xvox.open(path := shared / "corpus" / case["path"]), case)
    assert_renders(da)
    # i runs along the magnet's y, j against its x, and the centre is 0.26 cm along z.
    assert_allclose(world_of(da[0, 0, 0]), (2.6, -127.5 * 40 / 256, 127.5 * 45 / 256))
    report = xvox.validate_orientation(path)
    assert (report.to_dict()["format"], report.axes) == ("fdf", {})
    assert codes(report) == codes(da.vox.validate_orientation()) == ["orientation-absent"]


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f8", ">i2", "<i4", "u1", "<c8"])
def test_a_volume_is_in_place(path, dtype):
    values = (VALUES * (1 + 2j) if "c" in dtype else VALUES).astype(dtype)
    assert_holds(da := xvox.open(write_fdf(path, values, MATRIX)), values, MATRIX, ROUNDING)
    assert (da.vox.affine.units, da.vox.orientation) == ("mm", {})


def test_over_http_and_after_a_change(path, server):
    da = xvox.open(CONTRACT["a.fdf"](path, VALUES, MATRIX))
    assert_holds(xvox.open(f"{server.url}/a.fdf"), VALUES, MATRIX, ROUNDING)
    os.utime(path, (0, 0))
    with pytest.raises(OSError, match="has changed"):
        da.compute()


def test_a_stated_position_is_quoted_and_gives_no_terms(path):
    write_fdf(path, VALUES, affine(), position1="head first", position2="supine")
    report = xvox.validate_orientation(path)
    assert report.axes == {}
    assert "'head first, supine'" in report.warnings[0].message


def test_span_gives_the_direction_and_roi_stands_in_for_it(path):
    backwards = xvox.open(write_fdf(path, VALUES, MATRIX, span=[-0.625, 0.2, 0.6]))
    assert_allclose(world_of(backwards), dense_world(VALUES.shape, MATRIX)[:, :, ::-1], atol=1e-6)
    assert_holds(xvox.open(write_fdf(path, VALUES, MATRIX, span=None)), VALUES, MATRIX, ROUNDING)
    with pytest.warns(xvox.XvoxWarning, match="but a roi of"):
        xvox.open(write_fdf(path, VALUES, MATRIX, roi=[1, 1, 1]))


def test_a_folder_is_sorted_by_place_echo_and_array_index(folder):
    values = numbered((2, 3, 3, 4, 5), "<f4")
    for image, echo in np.ndindex(2, 3):
        write_slices(folder, values[image, echo], MATRIX, None, echo + 1, image + 1, TE=4 + echo)
    (folder / "._slice001image001echo001.fdf").write_bytes(b"left by macOS")
    (folder / "procpar").write_text("")
    (last := max(folder.glob("s*"))).rename(last.with_suffix(".FDF"))
    assert_holds(da := xvox.open(folder), values, MATRIX, ROUNDING)
    assert da.dims == ("array", "echo", "k", "j", "i")
    assert da.echo_time[0].values.tolist() == [4, 5, 6]


def test_a_missing_slice_is_a_gap(folder):
    with pytest.warns(xvox.XvoxWarning, match="gaps.*k=2"):
        da = xvox.open(write_slices(folder, VALUES, MATRIX, [0, 1, 4]))
    assert da.k.values.tolist() == [0, 1, 4]
    assert_array_equal(da, VALUES)
    assert_allclose(world_of(da), dense_world((5, 4, 5), MATRIX)[[0, 1, 4]], atol=ROUNDING)


def test_a_missing_last_slice_or_echo_gives_a_warning(folder):
    for fields, cause in (({"slices": 4}, "3 of the 4 slices"), ({"echoes": 2}, "1 of the 2 ech")):
        with pytest.warns(xvox.XvoxWarning, match=cause):
            xvox.open(write_slices(folder, VALUES, MATRIX, **fields))


@pytest.mark.parametrize("fields", [{}, {"roi": [0.625, 0.2, -0.1]}])
def test_uneven_slices_are_poses(folder, fields):
    with pytest.warns(xvox.XvoxWarning, match="unevenly"):
        da = xvox.open(write_slices(folder, VALUES, MATRIX, [0, 1, 2.5], **fields))
    xvox.validate_voxeldata(da)
    assert_array_equal(da[:, 0], VALUES)
    finer = dense_world((6, 4, 5), MATRIX @ np.diag([0.5, 1, 1, 1]))
    assert_allclose(places(da)[:, 0], finer[[0, 2, 5]], atol=ROUNDING)


def test_a_scout_is_several_images(folder):
    folder.mkdir()
    write_fdf(folder / "a.fdf", VALUES[0], MATRIX, 2.0)
    write_fdf(folder / "b.fdf", VALUES[1], affine(), 2.0)
    with pytest.raises(ValueError, match=r"(?s)2 images.*'a\.fdf'.*'b\.fdf'"):
        xvox.open(folder)
    assert_holds(xvox.open(folder, image="b.fdf"), VALUES[1:2], affine(), ROUNDING)


def test_a_folder_with_a_file_too_many_or_too_few_is_refused(folder):
    first = write_slices(folder, VALUES, MATRIX) / "slice001image001echo001.fdf"
    shutil.copy(first, folder / "copy.fdf")
    with pytest.raises(ValueError, match=r"copy\.fdf and slice001.* same place"):
        xvox.open(folder)
    (folder / "copy.fdf").unlink()
    write_slices(folder, VALUES[:2], MATRIX, echo=2)
    with pytest.raises(ValueError, match=r"lacks the file of .*echo 2"):
        xvox.open(folder)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n"),
        lambda text: text.decode().encode("latin-1"),
        lambda text: text[:24] + text[24:].upper(),
        lambda text: text.replace(b" = ", b"=").replace(b",", b" ,\n\t"),
        lambda text: text.replace(b"bits = 32;", b"bits = +3.2E1; /* bits = 8; */"),
    ],
)
def test_headers_as_other_systems_save_them(path, change):
    text, _, data = write_fdf(path, VALUES, MATRIX).read_bytes().partition(b"\0")
    path.with_suffix("").write_bytes(change(text) + b"\0" + data)
    assert_holds(xvox.open(path.with_suffix("")), VALUES, MATRIX, ROUNDING)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"rank = 3", b"rank = 1", "rank"),
        (b"rank = 3", b"rank = 2", "matrix"),
        (b"rank = 3;", b"rank = 3", "lacks a ';'"),
        (b"rank = 3;", b"rank = 3; int rank = 2;", "one value"),
        (b"{5.0", b"{5.5", "whole"),
        (b"{5.0", b"{4.0", "describes 192 bytes"),
        (b"{5.0", b"{500000000.0", "limits"),
        (b"bits = 32", b"bits = 24", "which FDF does not define"),
        (b'"cm", ', b'"Hz", ', "units of length"),
        (b"0.625", b"0,625", "span"),
        (b"0.625", b"nan,", "span"),
        (b"orientation[] = {", b"orientation[] = {9", "right angles"),
        (b"bigendian = 0", b"bigendian = 2", "0 or 1"),
        (b"matrix", b"sizes", "lacks matrix"),
    ],
)
def test_a_bad_header_is_named(path, old, new, cause):
    path.write_bytes(write_fdf(path, VALUES, affine()).read_bytes().replace(old, new, 1))
    with pytest.raises(ValueError, match=f"a.fdf.*{cause}"):
        xvox.open(path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"", "does not start with an FDF header"),
        (lambda data: data[:99], "does not start with an FDF header"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"\n", "241 follow"),
        (lambda data: b"%FDF-1.2\n\0", "lacks rank"),
    ],
)
def test_a_damaged_file_is_named(path, change, cause):
    path.write_bytes(change(write_fdf(path, VALUES, MATRIX).read_bytes()))
    with pytest.raises(ValueError, match=f"a.fdf.*{cause}"):
        xvox.open(path)


def test_fuzzed_headers(folder):
    file = write_slices(folder, VALUES, MATRIX, TE=3) / "slice002image001echo001.fdf"
    for number, data in enumerate(mutations(whole := file.read_bytes(), whole.index(0), 100)):
        file.write_bytes(data)
        assert_opens_or_says_why(file if number % 2 else folder, folder.name)


def test_what_varies_along_the_array_follows_a_selection(folder):
    values = numbered((3, 3, 4, 5), "<f4")
    for image in range(3):
        stated = {"bvalue": 500 * image, "TI": 10 + image, "ti": 0.01, "TR": 900}
        write_slices(folder, values[image], MATRIX, image=image + 1, **stated)
    with pytest.warns(xvox.XvoxWarning, match="without gradient directions"):
        da = xvox.open(folder).isel(array=[2, 0])
    assert (da.b_value.values.tolist(), da.inversion_time.values.tolist()) == ([1000, 0], [12, 10])
    assert "repetition_time" not in da.coords
    assert is_intensities(da)
