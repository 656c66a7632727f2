"""Reading NRRD."""

import bz2
import codecs
import gzip
import os
import subprocess
import sys

import nrrd
import numpy as np
import pytest
import SimpleITK
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.nrrd_files import CONTRACT, write_by_hand, write_nrrd
from support.reading import (
    assert_holds,
    assert_matches_case,
    assert_opens_or_says_why,
    assert_renders,
    mutations,
)
from support.volumes import OBLIQUE, affine, numbered, swap_order

VALUES = numbered((3, 4, 5), "<u2") + 300
RAW = VALUES.tobytes()
DIRECTIONS = "(1,0.5,0) (0,2,0.25) (0.125,0,3)"
PLACE = {"space": "RAS", "space_directions": DIRECTIONS, "space_origin": "(10,20,30)"}
XYZ = np.array([[1, 0, 0.125, 10], [0.5, 2, 0, 20], [0, 0.25, 3, 30], [0, 0, 0, 1]])
MATRIX = swap_order(XYZ)


@pytest.fixture
def open_nrrd(tmp_path):
    def write_and_open(data=RAW, pairs=(), **fields):
        return xvox.open(write_by_hand(tmp_path / "a.nrrd", data, pairs, **fields))

    return write_and_open


@pytest.mark.corpus(where=lambda case: case["format"] == "nrrd")
def test_the_corpus(shared, case):
    path = shared / "corpus" / case["path"]
    assert_matches_case(xvox.open(path), case)
    report = xvox.validate_orientation(path).to_dict()
    assert (report["format"], report["axes"]) == ("nrrd", case["upstream"]["axes"])
    assert set(report["warnings"]) - {"orientation-absent"} == set(case["upstream"]["warnings"])


@pytest.mark.slow
def test_other_formats_convert_directions_without_loading_pynrrd():
    code = "import sys, xvox.formats.directions; assert 'nrrd' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
@pytest.mark.corpus(where=lambda case: case["format"] == "nrrd")
def test_the_corpus_renders(shared, case, gpu):
    assert_renders(xvox.open(shared / "corpus" / case["path"]))


@pytest.mark.parametrize("name", CONTRACT)
def test_files_of_pynrrd_from_a_path_and_a_url(name, tmp_path, server):
    path = CONTRACT[name](tmp_path / name, VALUES, OBLIQUE)
    assert_holds(xvox.open(f"{server.url}/{name}"), VALUES, OBLIQUE)
    assert_holds(da := xvox.open(path), VALUES, OBLIQUE)
    for file in tmp_path.iterdir():
        os.utime(file, (0, 0))
    with pytest.raises(OSError, match="has changed"):
        da.compute()


def test_a_crop_fetches_little(tmp_path, server):
    values = numbered((64, 128, 128))
    write_nrrd(tmp_path / "a.nrrd", values, affine(), encoding="raw")
    da = xvox.open(f"{server.url}/a.nrrd")
    assert_array_equal(da[40], values[40])
    assert da.vox.network.total_bytes < values.nbytes / 8


@pytest.mark.parametrize(
    ("space", "signs"),
    {
        "RAS": (1, 1),
        "right-anterior-superior": (1, 1),
        "las": (-1, 1),
        "Left Anterior Superior": (-1, 1),
        "LPS": (-1, -1),
        "left-posterior-superior": (-1, -1),
    }.items(),
)
def test_anatomical_spaces_open_into_ras(open_nrrd, space, signs):
    da = open_nrrd(**PLACE | {"space": space})
    assert_holds(da, VALUES, swap_order(np.diag([*signs, 1, 1]) @ XYZ))
    assert da.vox.orientation["i"] == ("left-to-right" if signs[0] > 0 else "right-to-left")
    assert da.vox.affine.units is None


@pytest.mark.parametrize(
    ("fields", "code", "xyz"),
    [
        (PLACE | {"space": "scanner-xyz"}, "unknown-space", XYZ),
        (PLACE | {"space": "3D-right-handed"}, "unknown-space", XYZ),
        (PLACE | {"space": "3D-left-handed"}, "unknown-space", np.diag([-1, 1, 1, 1]) @ XYZ),
        (PLACE | {"space": None, "space_dimension": 3}, "no-space", XYZ),
        ({"spacings": "1 2 3"}, "no-space", np.diag([1, 2, 3, 1])),
        ({"spacings": "1 2 3", "space": "LPS"}, "no-space", np.diag([1, 2, 3, 1])),
        ({}, "no-space", np.eye(4)),
    ],
)
def test_other_spaces_have_no_anatomy(open_nrrd, fields, code, xyz):
    assert_holds(da := open_nrrd(**fields), VALUES, swap_order(xyz))
    assert da.vox.orientation == {}
    assert da.vox.validate_orientation().to_dict()["warnings"] == [code, "orientation-absent"]


@pytest.mark.parametrize("encoding", ["raw", "gzip"])
@pytest.mark.parametrize("axis", range(4))
def test_an_axis_that_is_not_spatial_may_be_anywhere(open_nrrd, tmp_path, axis, encoding):
    values, sizes, directions = numbered((2, 3, 4, 5), "<u2"), ["5", "4", "3"], DIRECTIONS.split()
    sizes.insert(axis, "2")
    directions.insert(axis, "none")
    data = np.moveaxis(values, 0, 3 - axis).tobytes()
    fields = PLACE | {"sizes": " ".join(sizes), "space_directions": " ".join(directions)}
    da = open_nrrd(gzip.compress(data) if encoding == "gzip" else data, encoding=encoding, **fields)
    assert_holds(da, values, MATRIX)
    assert list(xvox.validate_orientation(tmp_path / "a.nrrd").axes) == [
        str(n) for n in range(4) if n != axis
    ]


@pytest.mark.parametrize("space", ["RAST", "right-anterior-superior-time"])
def test_a_space_with_time(open_nrrd, space):
    values = numbered((2, 3, 4, 5), "<u2")
    directions = DIRECTIONS.replace(")", ",0)") + " (0,0,0,40)"
    fields = {"space_origin": "(10,20,30,5)", "space_units": '"mm" "mm" "mm" "ms"'}
    da = open_nrrd(values.data, sizes="5 4 3 2", space=space, space_directions=directions, **fields)
    assert_holds(da, values, MATRIX)
    assert (da.time.values.tolist(), da.time.units) == ([5, 45], "ms")
    assert da.vox.orientation["i"] == "left-to-right"


def test_a_time_step_that_rounding_swallows_is_unknown(open_nrrd):
    axes = {"kinds": "space space time", "spacings": "1 1 1", "axis_mins": "0 0 1e30"}
    assert open_nrrd(**axes).time.units == "unknown"


def test_planes_series_colours_and_complex_numbers_of_simpleitk(tmp_path):
    def through_itk(image):
        SimpleITK.WriteImage(image, tmp_path / "a.nrrd")
        return xvox.open(tmp_path / "a.nrrd")

    plane = SimpleITK.GetImageFromArray(VALUES[0])
    plane.SetSpacing((2, 3))
    plane.SetOrigin((5, 7))
    assert_holds(through_itk(plane), VALUES[:1], affine((2, 3, 2), (0, 7, 5)))
    series = through_itk(SimpleITK.JoinSeries([SimpleITK.GetImageFromArray(VALUES)] * 2, 1, 4))
    assert_holds(series, np.stack([VALUES] * 2), np.eye(4))
    assert series.dim3.values.tolist() == [1, 5]
    numbers = (VALUES + 2j * VALUES[::-1]).astype("c8")
    assert_array_equal(through_itk(SimpleITK.GetImageFromArray(numbers)), numbers)


def test_colours_are_channels(open_nrrd):
    da = open_nrrd(sizes="3 5 4", kinds="RGB-color domain domain")
    assert da.channel.values.tolist() == ["R", "G", "B"]
    assert_array_equal(da[:, 0], VALUES.reshape(4, 5, 3).transpose(2, 0, 1))


def test_units_are_carried_and_mixed_ones_converted(open_nrrd):
    assert open_nrrd(**PLACE, space_units='"µm" "microns" "um"').vox.affine.units == "um"
    mixed = open_nrrd(**PLACE, space_units='"um" "um" "mm"')
    assert_holds(mixed, VALUES, np.diag([1000, 1, 1, 1]) @ MATRIX)


@pytest.mark.parametrize(
    ("fields", "spacing", "origin"),
    [
        ({"spacings": "2 2 2", "centers": "cell cell node"}, (2, 2, 2), (0, 1, 1)),
        ({"axis_maxs": "10 -12 8", "centerings": "cell ??? node"}, (4, -3, 2), (0, -1.5, 1)),
    ],
)
def test_axis_mins_are_edges_of_cells(open_nrrd, fields, spacing, origin):
    assert_holds(open_nrrd(axis_mins="0 0 0", **fields), VALUES, affine(spacing, origin))


ENCODED = {
    "big-endian": (VALUES.astype(">u2").tobytes(), {"endian": "big"}),
    "tail": (b"anything" + RAW, {"byte_skip": -1}),
    "lines and bytes": (b"one\ntwo\nxyz" + RAW, {"lineskip": 2, "byteskip": 3}),
    "trailing bytes": (RAW + b"\r\n", {}),
    "gzip skip": (gzip.compress(bytes(8) + RAW), {"encoding": "gz", "byte_skip": 8}),
    "gzip tail": (gzip.compress(bytes(9) + RAW), {"encoding": "gzip", "byte_skip": -1}),
    "gzip members": (gzip.compress(RAW[:31]) + gzip.compress(RAW[31:]), {"encoding": "gzip"}),
    "gzip trailing": (gzip.compress(RAW) + b"more", {"encoding": "gzip"}),
    "bzip2": (bz2.compress(RAW[:31]) + bz2.compress(RAW[31:]), {"encoding": "bz2"}),
    "hex": (RAW.hex("\n", 7).upper().encode(), {"encoding": "hex"}),
    "text": (",\r\n\t".join(map(str, VALUES.flat)).encode(), {"encoding": "TXT", "endian": None}),
}


@pytest.mark.parametrize("form", ENCODED)
def test_encodings_and_skips(open_nrrd, tmp_path, form):
    data, fields = ENCODED[form]
    assert_holds(open_nrrd(data, **PLACE, **fields), VALUES, MATRIX)
    (tmp_path / "the data").write_bytes(data)
    assert_holds(open_nrrd(b"", **PLACE, **fields, data_file="./the data"), VALUES, MATRIX)


def test_raw_data_may_start_like_gzip(open_nrrd, tmp_path):
    (tmp_path / "a.gz").write_bytes(b"\x1f\x8b" + RAW[2:] + b"\n")
    assert open_nrrd(b"", data_file="a.gz")[0, 0, 0] == 0x8B1F


@pytest.mark.parametrize(
    ("field", "numbers"),
    [
        ("s%02d.raw 0 2 1", range(3)),
        ("s%02d.raw 9 4 -2", (9, 7, 5)),
        ("s%02d.raw 0 11 1 1", range(12)),
        ("s%02d.raw 0 2 1 3", range(3)),
        ("LIST\ns07.raw\ns01.raw\ns02.raw", (7, 1, 2)),
    ],
)
def test_several_data_files(tmp_path, server, field, numbers):
    for number, part in zip(numbers, VALUES.reshape(len(numbers), -1), strict=True):
        (tmp_path / f"s{number:02}.raw").write_bytes(b"--" + part.tobytes())
    write_by_hand(tmp_path / "a.nhdr", b"", **PLACE, byte_skip=2, data_file=field)
    assert_holds(xvox.open(f"{server.url}/a.nhdr"), VALUES, MATRIX)
    (tmp_path / f"s{numbers[1]:02}.raw").unlink()
    with pytest.raises(FileNotFoundError, match=rf"a.nhdr.*s{numbers[1]:02}.raw"):
        xvox.open(tmp_path / "a.nhdr")


def test_data_outside_the_folder_needs_consent(tmp_path):
    (tmp_path / "a.raw").write_bytes(RAW)
    (tmp_path / "inner").mkdir()
    for name in ("../a.raw", "..\\a.raw", tmp_path / "a.raw"):
        path = write_by_hand(tmp_path / "inner" / "a.nhdr", b"", data_file=name)
        with pytest.raises(ValueError, match="data_outside=True"):
            xvox.open(path)
        assert_array_equal(xvox.open(path, data_outside=True), VALUES)
    assert_array_equal(xvox.open(path.rename(tmp_path / "a.nhdr")), VALUES)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: codecs.BOM_UTF8 + text,
        bytes.upper,
        lambda text: text.replace(b"\n", b" \n# Zo\xeb\n", 3),
        lambda text: text.replace(b",", b" , ").replace(b") (", b")\t("),
        lambda text: text.replace(b"0.5", b"+5E-1").replace(b"uint16", b"unsigned short int"),
    ],
)
def test_headers_as_other_systems_save_them(tmp_path, change):
    path = write_by_hand(tmp_path / "no ending", b"", **PLACE)
    path.write_bytes(change(path.read_bytes()) + RAW)
    assert_holds(xvox.open(path), VALUES, MATRIX)


def test_keys_become_attributes_but_for_dicom_tags(open_nrrd):
    pairs = ["note: x:=Zoë\\nb\\\\n", "space:=y", "0010|0010:=Doe", "affines:=1", "Segment0_ID:=a"]
    attrs = open_nrrd(pairs=pairs).attrs
    assert attrs == {"note: x": "Zoë\nb\\n", "space": "y", "Segment0_ID": "a", "image-label": {}}


def test_vectors_keep_their_values_and_know_their_frame(tmp_path):
    frame = np.array([[0, 1, 0], [0, 0, 1], [1, 0, 0.0]])
    header = {
        "space": "LPS",
        "space directions": np.vstack([[np.nan] * 3, np.eye(3)]),
        "measurement frame": frame,
    }
    nrrd.write(str(tmp_path / "a.nrrd"), np.ones((3, 2, 2, 2)), header)
    to_world = np.linalg.inv(
        xvox.open(tmp_path / "a.nrrd").attrs["affines"]["world_to_measurement"]
    )
    # The first component runs along the space's y, which is posterior.
    assert_allclose(swap_order(to_world)[:3, 0], (0, -1, 0))


@pytest.mark.parametrize(
    ("data", "fields", "cause"),
    [
        (RAW[:-1], {}, "needs at least 120 bytes"),
        (RAW, {"sizes": "9999999 9999999 9"}, "needs at least"),
        (RAW, {"sizes": "5 4 99999999999"}, "limits"),
        (RAW, {"sizes": "5 4 2.5"}, "whole numbers"),
        (RAW, {"sizes": "60"}, "2 to 16 axes"),
        (RAW, {"dimension": 4}, "'sizes' has 3 entries"),
        (RAW, {"endian": None}, "endian"),
        (RAW, {"type": "block"}, "number types"),
        (RAW, {"encoding": None}, "lacks encoding"),
        (RAW, {"encoding": "gzip"}, "encoding is gzip, but"),
        (RAW, {"encoding": "zstd"}, "'zstd' is none of"),
        (RAW, {"line_skip": 10**30}, "cannot skip"),
        (RAW, {"byte_skip": -2}, "cannot skip"),
        (RAW, {"Type": "float"}, "twice"),
        (RAW, {"spacings": "1 0 1"}, "singular"),
        (RAW, {"spacings": "1,5 1 1"}, "'spacings' is"),
        (RAW, {"kinds": "list list domain"}, "1 spatial axes"),
        (RAW, {"data_file": "s%d 0 99999999999999999999999 1"}, "limit of 65536"),
        (RAW, {"data_file": "s%d 0 6 1"}, "7 data files"),
        (RAW, PLACE | {"space_origin": "(1,5,2,3)"}, "do not fit one space"),
        (RAW, PLACE | {"space_directions": "(1,0,0) (2,0,0) (0,0,1)"}, "singular"),
        (RAW, PLACE | {"space_units": '"mm" "" "mm"'}, "spatial units"),
        (bz2.compress(RAW), {"encoding": "bzip2", "sizes": "9999 9999 99"}, "limit of 2 GiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_named(open_nrrd, data, fields, cause):
    with pytest.raises(ValueError, match=f"a.nrrd.*{cause}"):
        open_nrrd(data, **fields)


@pytest.mark.parametrize("data", [b"", b"\x89PNG\r\n", b"NRRD0009\n"])
def test_another_kind_of_file_is_named(tmp_path, data):
    (tmp_path / "a.nrrd").write_bytes(data)
    with pytest.raises(ValueError, match=r"a\.nrrd.*does not start with NRRD"):
        xvox.open(tmp_path / "a.nrrd")


def test_a_misspelt_field_or_a_header_that_describes_too_little_gives_a_warning(open_nrrd):
    with pytest.warns(xvox.XvoxWarning, match="'space orgin' is no field"):
        open_nrrd(space_orgin="(1,2,3)", content="a", thicknesses="1 1 1")
    with pytest.warns(xvox.XvoxWarning, match="60 bytes after its voxels"):
        open_nrrd(type="uchar")


@pytest.mark.parametrize(
    ("encoding", "data"),
    [
        ("gzip", gzip.compress(RAW)[:-20]),
        ("gzip", gzip.compress(RAW[:-2])),
        ("gzip", gzip.compress(RAW)[:-8] + bytes(8)),
        ("bzip2", bz2.compress(RAW)[:-20]),
        ("bzip2", bz2.compress(RAW[:-2])),
        ("text", b"300 " * 59),
        ("text", b"300 " * 61),
        ("text", b"1.5 " * 60),
        ("text", b"70000 " * 60),
        ("text", b" " * 200),
        ("hex", b"xy" * 120),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_data_is_an_error_never_zeros(open_nrrd, encoding, data):
    with pytest.raises(OSError, match=r"Cannot read the voxels of .*a\.nrrd"):
        open_nrrd(data, encoding=encoding).compute()


@pytest.mark.parametrize(
    "fields",
    [
        PLACE | {"space_directions": f"{DIRECTIONS} none", "measurement_frame": DIRECTIONS},
        {"spacings": "1 2 3 4", "axis_mins": "1 2 3 4", "kinds": "space space space time"},
    ],
)
def test_fuzzed_headers(tmp_path, fields):
    path = write_by_hand(tmp_path / "a.nrrd", RAW * 2, sizes="5 4 3 2", line_skip=0, **fields)
    whole = path.read_bytes()
    for data in mutations(whole, len(whole) - 2 * len(RAW), 50):
        path.write_bytes(data)
        assert_opens_or_says_why(path, "a.nrrd")
