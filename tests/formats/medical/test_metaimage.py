import gzip
import zlib

import numpy as np
import pytest
import SimpleITK as sitk
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.other_formats import write_metaimage
from support.reading import assert_holds, codes
from support.volumes import OBLIQUE, affine, numbered, restored, swap_order, volume

VALUES = numbered((3, 4, 5), "int16")
DATA = VALUES.tobytes()
GZIPPED = gzip.compress(DATA)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.mha"


def write_by_hand(path, data=DATA, file="LOCAL", newline="\n", **fields):
    usual = {"NDims": 3, "DimSize": "5 4 3", "ElementType": "MET_SHORT"}
    lines = [f"{key} = {value}" for key, value in (usual | fields).items()]
    path.write_bytes(newline.join([*lines, f"ElementDataFile = {file}", ""]).encode() + data)
    return path


def assert_agrees_with_itk(path):
    image, lps = sitk.ReadImage(path), np.eye(4)
    lps[:3, :3] = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    lps[:3, 3] = image.GetOrigin()
    ras = swap_order(np.diag([-1, -1, 1, 1]) @ lps)
    assert_holds(xvox.open(path), sitk.GetArrayFromImage(image), ras)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "u4", "i8", "u8", "f4", "f8"])
def test_types_and_oblique_axes(path, dtype):
    values, matrix = restored(VALUES.astype(dtype), OBLIQUE, (2, 0, 1), (1, -1, 1))
    da = xvox.open(write_metaimage(path, values, dtype[0] == "u", matrix))
    assert_holds(da, values, matrix)
    assert (da.dtype, xvox.validate_orientation(path).basis) == (dtype, "derived")


@pytest.mark.parametrize(
    ("data", "fields"),
    [
        (VALUES.astype(">i2").tobytes(), {"ElementByteOrderMSB": "True", "newline": "\r\n"}),
        (DATA, {"Position": "1 2 3", "Orientation": "0 1 0 0 0 1 1 0 0", "ElementSize": "2 3 4"}),
        (DATA, {"Offset": "1 2 3", "Origin": "4 5 6", "ElementSpacing": "1 -2 3 1"}),
        (b"padding" + DATA, {"HeaderSize": -1}),
        (GZIPPED, {"CompressedData": "True", "CompressedDataSize": len(GZIPPED)}),
        (VALUES.astype("i4").tobytes(), {"ElementType": "MET_LONG"}),
    ],
    ids=range(6),
)
def test_other_programs_headers(path, data, fields):
    assert_agrees_with_itk(write_by_hand(path, data, **fields))
    assert_array_equal(xvox.open(path.rename(path.with_name("unnamed"))), VALUES)


@pytest.mark.parametrize("file", ["LIST\nz 2.raw\nz 4.raw\nz 6.raw", "z %d.raw 2 6 2"])
def test_a_file_for_each_plane(tmp_path, server, file):
    for number, plane in zip((2, 4, 6), VALUES, strict=True):
        (tmp_path / f"z {number}.raw").write_bytes(b"skip" + plane.tobytes())
    assert_agrees_with_itk(write_by_hand(tmp_path / "a.mhd", b"", file, HeaderSize=4))
    assert_array_equal(xvox.open(f"{server.url}/a.mhd"), VALUES)
    (tmp_path / "z 4.raw").unlink()
    with pytest.raises(FileNotFoundError, match=r"z 4\.raw"):
        xvox.open(tmp_path / "a.mhd")


def test_planes_times_and_colours(path):
    da = xvox.open(write_metaimage(path, numbered((4, 5, 3), "uint8"), True, vectors=True))
    assert_array_equal(da.transpose("k", "j", "i", "channel")[0], numbered((4, 5, 3)))
    assert da.vox.orientation == {}
    image = sitk.JoinSeries([sitk.GetImageFromArray(VALUES + n) for n in (0, 1)], 3.0, 2.5)
    sitk.WriteImage(image, path)
    assert_array_equal(xvox.open(path), [VALUES, VALUES + 1])
    assert xvox.open(path).time.values.tolist() == [3, 5.5]


def test_a_displacement_field_returns_to_itk_unchanged(path):
    field = np.random.default_rng(0).normal(size=(3, 4, 5, 3))
    da = xvox.open(write_metaimage(path, field, False, affine(), vectors=True))
    assert da.channel.attrs["frame"] == np.diag([-1, -1, 1]).tolist()
    assert_allclose(sitk.GetArrayFromImage(da.vox.to_sitk()), field)


def test_doubt_about_the_anatomy_is_reported(path):
    assert xvox.validate_orientation(write_metaimage(path, VALUES)).basis == "assumed"
    assert xvox.open(write_by_hand(path)).vox.affine.units is None
    write_by_hand(path, AnatomicalOrientation="LAI", ElementSpacing="1 1 1", DistanceUnits="um")
    report = xvox.validate_orientation(path)
    assert (report.basis, codes(report)) == ("conflicting", ["orientation-contradicts-affine"])
    assert xvox.open(path).vox.affine.units == "um"


def test_labels_and_doubts_survive_a_copy_through_itk(path):
    sitk.WriteImage(volume(VALUES, affine()).vox.as_labels({1: "a = b"}).vox.to_sitk(), path)
    assert xvox.open(path).attrs["image-label"]["properties"][0]["name"] == "a = b"
    assumed = xvox.open(write_metaimage(path, VALUES))[1:, 1:]
    sitk.WriteImage(assumed.vox.to_sitk(), path)
    assert xvox.validate_orientation(path).basis == "assumed"


def test_a_damaged_stream_is_an_error(path):
    packed = zlib.compress(DATA, 0)
    for data in (packed[:-20], packed[:20] + b"\xff" + packed[21:]):
        with pytest.raises(OSError, match=r"a\.mha.*zlib stream"):
            xvox.open(write_by_hand(path, data, CompressedData="True")).compute()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"DimSize": "5 4 9"}, "truncated"),
        ({"DimSize": "5 4 99999999"}, "limits"),
        ({"ElementSpacing": "1,5 1 1"}, "ElementSpacing"),
        ({"TransformMatrix": "1 0 0 1 0 0 0 0 1"}, "singular"),
        ({"ElementType": "MET_STRING"}, "ElementType"),
        ({"BinaryData": "False"}, "text"),
        ({"ObjectType": "Scene"}, "not an image"),
        ({"file": "../a.raw"}, "outside"),
        ({"file": "z%d.raw 1 2 1"}, "names 2 data files"),
        ({"Comment": "x" * 2**22}, "limit of 4 MiB"),
    ],
    ids=range(10),
)
def test_a_bad_header_is_refused_by_name_and_cause(path, fields, cause):
    with pytest.raises(ValueError, match=rf"a\.mha.*{cause}"):
        xvox.open(write_by_hand(path, **fields))
