"""TIFF files open as tifffile reads them, and lie where their metadata says."""

import json
import os
import shutil
import struct
import sys

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from numpy.testing import assert_array_equal
from pydicom.data import get_testdata_file

import xvox
from support.tiff import SCHEMA, ome_xml, sizes, write_ome, write_plain
from support.volumes import numbered
from xvox.cli.main import main

VALUES = numbered((5, 70, 40), "uint16")
SIZES = {"SizeZ": 5, "SizeY": 70, "SizeX": 40} | sizes(2, 0.5, 0.25)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


def geometry(da):
    matrix = da.vox.affine.voxel_to_world
    return np.diag(matrix)[:3].tolist(), matrix[:3, 3].tolist(), da.vox.affine.units


def with_planes(path, keys):
    planes = "".join(f'<Plane TheZ="{z}" TheC="0" TheT="0" {text}/>' for z, text in enumerate(keys))
    return write_plain(path, VALUES, ome_xml(SIZES, f"<TiffData/>{planes}"))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byteorder": ">", "rowsperstrip": 7},
        {"bigtiff": True, "tile": (16, 32)},
        {"compression": "lzw", "predictor": True, "rowsperstrip": 9},
        {"compression": "zstd", "tile": (32, 16), "byteorder": ">"},
        {"compression": "packbits"},
        {"compression": "jpeg2000", "tile": (32, 32)},
        {"tile": (2, 16, 16), "volumetric": True, "compression": "zlib"},
        {"metadata": {}},
        {"metadata": {}, "truncate": True},
        {"metadata": {}, "compression": "zlib"},
    ],
)
def test_layouts_and_codecs(path, options):
    da = xvox.open(write_plain(path, VALUES, **options), spacing=1)
    assert_array_equal(da, tifffile.imread(path))
    assert_array_equal(da[::-2, 3:69:5, 17:], VALUES[::-2, 3:69:5, 17:])


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float64", "complex64", "uint64"])
def test_types(path, dtype):
    values = (VALUES % 3).astype(dtype)
    assert_array_equal(xvox.open(write_plain(path, values), spacing=1).values, values, strict=True)


@pytest.mark.parametrize("layout", ["contig", "separate"])
def test_colour_is_a_channel(path, layout):
    values = numbered((2, 3, 20, 30), "uint8")
    stored = np.moveaxis(values, 1, -1) if layout == "contig" else values
    da = xvox.open(write_plain(path, stored, photometric="rgb", planarconfig=layout), spacing=1)
    assert da.channel.values.tolist() == ["R", "G", "B"]
    assert_array_equal(da.transpose("k", "channel", ...), values)


def test_a_stack_from_simpleitk(path):
    sitk.WriteImage(sitk.GetImageFromArray(VALUES), path)
    assert_array_equal(xvox.open(path, spacing=1), VALUES)


def test_planes_that_were_written_one_by_one_are_a_stack(path):
    with tifffile.TiffWriter(path) as tiff:
        for plane in VALUES:
            tiff.write(plane)
    assert_array_equal(xvox.open(path, spacing=1), VALUES)


@pytest.mark.parametrize(
    ("axes", "dims"),
    [("TZYX", ("time", "k")), ("ZCYX", ("k", "channel")), ("QQYX", ("dim_0", "k"))],
)
def test_the_axes_that_tifffile_recorded(path, axes, dims):
    values = numbered((2, 5, 6, 7))
    da = xvox.open(write_plain(path, values, metadata={"axes": axes}), spacing=1)
    assert_array_equal(da.transpose(*dims, "j", "i"), values)


@pytest.mark.parametrize("axes", ["TCZYX", "ZTCYX", "CZTYX"])
def test_ome_axes_channels_and_times(path, axes):
    values = numbered((2, 3, 4, 6, 7), "uint16")
    channels = {"Name": ["DAPI", "GFP <é>", "c"], "Color": [65535, 16711935, -16776961]}
    metadata = sizes(2, 0.5, 0.25) | {"axes": axes, "Channel": channels}
    metadata |= {"TimeIncrement": 30, "TimeIncrementUnit": "ms"}
    da = xvox.open(write_ome(path, values.transpose(["TCZYX".index(a) for a in axes]), metadata))
    assert_array_equal(da.transpose("time", "channel", ...), values)
    assert da.channel.values.tolist() == channels["Name"]
    assert da.color.values.tolist() == ["#0000FF", "#00FF00", "#FF0000"]
    assert (da.time.values.tolist(), da.time.units) == ([0, 30], "ms")
    assert geometry(da) == ([2, 0.5, 0.25], [0, 0, 0], "um")
    xvox.validate_voxeldata(da)


def test_recorded_times_win_over_the_increment(path):
    metadata = {"axes": "TZYX", "TimeIncrement": 1, "Plane": {"DeltaT": [1, 2, 5, 6, 7, 8]}}
    da = xvox.open(write_ome(path, numbered((3, 2, 6, 7)), metadata | sizes(1, 1, 1)))
    assert (da.time.values.tolist(), da.time.units) == ([1, 5, 7], "s")


def test_positions_are_converted_and_a_stack_may_descend(path):
    keys = 'PositionX="0.5" PositionXUnit="mm" PositionZUnit="µm" PositionZ='
    da = xvox.open(with_planes(path, [f'{keys}"{10 - 2 * z}"' for z in range(5)]))
    assert geometry(da) == ([-2, 0.5, 0.25], [10, 0, 500], "um")
    da = xvox.open(with_planes(path, [f'{keys}"10"'] * 5))
    assert geometry(da) == ([2, 0.5, 0.25], [10, 0, 500], "um")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (['PositionX="7"'] * 5, "PositionX in no unit of length"),
        ([f'PositionZ="{z}" PositionZUnit="µm"' for z in (0, 2, 4, 9, 11)], "up to 3 um off"),
    ],
)
def test_positions_that_are_not_applied_are_named(path, keys, cause):
    with pytest.warns(xvox.XvoxWarning, match=cause):
        assert geometry(xvox.open(with_planes(path, keys))) == ([2, 0.5, 0.25], [0, 0, 0], "um")


def test_an_unknown_size_stays_unknown_until_it_is_stated(path):
    write_ome(path, VALUES, sizes(None, 500, 250, "nm"))
    with pytest.warns(xvox.XvoxWarning, match=r"no voxel size along k \(the others are in nm\)"):
        assert geometry(xvox.open(path)) == ([1, 500, 250], [0, 0, 0], None)
    assert "missing-units" in str(xvox.validate_orientation(path))
    assert geometry(xvox.open(path, spacing={"k": 900}))[::2] == ([900, 500, 250], "nm")
    stated = xvox.open(path, spacing=(2, None, None), units="micron")
    assert geometry(stated)[::2] == ([2, 0.5, 0.25], "um")
    with pytest.raises(TypeError, match="units= needs spacing="):
        xvox.open(path, units="um")
    for wrong in (0, (1, 2), "123", {"z": 1}, (1, np.nan, 1)):
        with pytest.raises(ValueError, match="spacing must be"):
            xvox.open(path, spacing=wrong)


@pytest.mark.parametrize(("dots", "unit"), [(72, "INCH"), (500, "INCH"), (28.35, "CENTIMETER")])
def test_a_resolution_for_print_is_no_size(path, dots, unit):
    write_plain(path, VALUES[0], resolution=(dots, dots), resolutionunit=unit)
    with pytest.warns(xvox.XvoxWarning, match="no voxel size along j, i"):
        assert geometry(xvox.open(path))[::2] == ([1, 1, 1], None)
    write_plain(path, VALUES[0], resolution=(40000, 20000), resolutionunit="CENTIMETER")
    assert geometry(xvox.open(path))[::2] == ([0.25, 0.5, 0.25], "um")


@pytest.mark.parametrize("options", [{}, {"truncate": True}, {"compression": "zlib"}])
def test_an_imagej_hyperstack(path, options):
    values, ramp = numbered((2, 4, 3, 6, 7), "uint16"), np.arange(256, dtype="u1")
    metadata = {"axes": "TZCYX", "unit": "\\u00B5m", "spacing": 2000, "zunit": "nm", "finterval": 3}
    metadata |= {"LUTs": [np.outer(row, ramp) for row in np.eye(3, dtype="u1")[::-1]]}
    metadata |= {"Labels": ["a", "b", "c"] * 8, "xorigin": 4}
    tifffile.imwrite(path, values, imagej=True, resolution=(4, 2), metadata=metadata, **options)
    da = xvox.open(path)
    assert_array_equal(da.transpose("time", "k", "channel", ...), values)
    assert geometry(da) == ([2, 0.5, 0.25], [0, 0, -1], "um")
    assert da.color.values.tolist() == ["#0000FF", "#00FF00", "#FF0000"]
    assert da.channel.values.tolist() == ["a", "b", "c"]
    assert (da.time.values.tolist(), da.time.units) == ([0, 3], "s")


def test_series_and_levels(path):
    half = VALUES.reshape(5, 35, 2, 20, 2).mean(axis=(2, 4)).astype("u2")
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(VALUES[0, :9], metadata={"Name": "overview"} | sizes(None, 9, 9))
        tiff.write(VALUES, subifds=1, metadata={"axes": "ZYX", "Name": "b"} | sizes(2, 0.5, 0.25))
        tiff.write(half, subfiletype=1)
    with pytest.raises(ValueError, match=r"(?s)2 images.*'0': overview.*'1': b \(T 1, C 1, Z 5"):
        xvox.open(path)
    assert_array_equal(xvox.open(path, image="overview")[0], VALUES[0, :9])
    coarse = xvox.open(path, image="1", level=1)
    assert_array_equal(coarse, half)
    assert geometry(coarse) == ([2, 1, 0.5], [0, 0.25, 0.125], "um")


def write_set(folder, companion=False):
    """Write two channels, each in a file of its own."""
    names = [f"c{c} é.ome.tif" for c in range(2)]
    inside = "".join(
        f'<TiffData FirstC="{c}"><UUID FileName="{name}">urn:uuid:{c}</UUID></TiffData>'
        for c, name in enumerate(names)
    )
    reference = f'<OME xmlns="{SCHEMA}"><BinaryOnly MetadataFile="a.companion.ome"/></OME>'
    for c, name in enumerate(names):
        own = ome_xml(SIZES | {"SizeC": 2}, inside, f"urn:uuid:{c}")
        write_plain(folder / name, VALUES + c, reference if companion else own)
    if companion:
        (folder / "a.companion.ome").write_bytes(
            ome_xml(SIZES | {"SizeC": 2}, inside, "urn:uuid:9")
        )
    return [folder / name for name in names]


@pytest.mark.parametrize("companion", [False, True])
def test_several_files_open_from_any_of_them(tmp_path, server, companion):
    files = write_set(tmp_path, companion)
    for source in (*tmp_path.iterdir(), tmp_path, f"{server.url}/{files[0].name}"):
        assert_array_equal(xvox.open(source), [VALUES, VALUES + 1])
    files[1].unlink()
    with pytest.raises(ValueError, match=r"missing.*c1 é\.ome\.tif|c1 é\.ome\.tif.*missing"):
        xvox.open(files[0])


def test_a_renamed_file_is_known_by_its_uuid(tmp_path):
    renamed = write_set(tmp_path)[1].rename(tmp_path / "new.tif")
    assert_array_equal(xvox.open(renamed), [VALUES, VALUES + 1])


def test_absent_planes_and_tiles_are_errors_unless_zeros_are_asked_for(path):
    write_plain(path, VALUES[:3], ome_xml(SIZES, "<TiffData/>"))
    with pytest.raises(ValueError, match=r"lacks 2 of its 5 planes.*'Z': 3.*fill_missing=True"):
        xvox.open(path)
    assert_array_equal(xvox.open(path, fill_missing=True), [*VALUES[:3], *0 * VALUES[3:]])
    tile = VALUES[0, :16, :16]
    write_plain(path, iter([tile, None]), shape=(16, 32), dtype="u2", tile=(16, 16))
    with pytest.raises(OSError, match="stores nothing for a tile"):
        xvox.open(path, spacing=1).compute()
    assert_array_equal(
        xvox.open(path, spacing=1, fill_missing=True)[0], np.hstack([tile, 0 * tile])
    )


def test_opening_reads_headers_and_a_crop_its_rows(path, server):
    write_ome(path, np.ones((40, 512, 512), "u2"), sizes(1, 1, 1))
    da = xvox.open(f"{server.url}/a.tif")
    assert (opening := da.vox.network.total_bytes) < 2**17
    da[20, :10].compute()
    assert da.vox.network.total_bytes - opening < 2**17


def write_planes(folder, numbers, name="z{}.tif"):
    folder.mkdir(exist_ok=True)
    for number in numbers:
        write_plain(folder / name.format(number), VALUES[0] + number)
    return folder


def test_a_folder_or_pattern_is_in_numeric_order(tmp_path):
    folder = write_planes(tmp_path / "stack", range(8, 12), "c1_z{}.TIF")
    (folder / "._c1_z8.TIF").write_bytes(b"from macOS")
    (folder / "notes.txt").write_text("")
    expected = [VALUES[0] + number for number in range(8, 12)]
    assert_array_equal(da := xvox.open(folder, spacing=1), expected)
    assert da.name == "stack"
    write_planes(folder, range(8, 12), "c2_z{}.TIF")
    with pytest.raises(ValueError, match=r"differ in 2 numbers.*pattern"):
        xvox.open(folder)
    assert_array_equal(xvox.open(folder / "c2_*.TIF", spacing=1), expected)
    with pytest.raises(FileNotFoundError, match="No file matches"):
        xvox.open(folder / "c3_*.tif")


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("z5.tif", VALUES[0], r"plane 4 is missing, between z3\.tif and z5\.tif"),
        ("z4.tif", VALUES[0, 1:], r"z4\.tif is uint16 \(69, 40\), but .* uint16 \(70, 40\)"),
        ("z4.tif", VALUES[0].astype("u1"), r"z4\.tif is uint8"),
        ("z4.tif", VALUES, r"z4\.tif holds several planes"),
        ("z03.tif", VALUES[0], "have the same number"),
        ("mask.tif", VALUES[0], "not of one sequence"),
    ],
)
def test_a_file_that_does_not_fit_its_folder_is_named(tmp_path, name, values, cause):
    write_plain(write_planes(tmp_path, range(1, 4)) / name, values)
    with pytest.raises(ValueError, match=cause):
        xvox.open(tmp_path)


def test_a_picture_beside_dicom_files_does_not_open_in_their_place(tmp_path):
    shutil.copy(get_testdata_file("CT_small.dcm"), write_planes(tmp_path, [1]) / "IM1")
    assert xvox.open(tmp_path).shape == (1, 128, 128)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"extratags": [(274, "H", 1, 4)]}, "Orientation tag 4"),
        ({"imagej": True, "metadata": {"cf": 0}}, "calibration of values"),
    ],
)
def test_what_is_not_applied_is_named(path, options, cause):
    with pytest.warns(xvox.XvoxWarning, match=cause):
        xvox.open(write_plain(path, VALUES, **options), spacing=1)


def test_modulo_axes_give_a_warning(path):
    write_ome(path, numbered((2, 5, 6, 7)), sizes(1, 1, 1) | {"axes": "ZAYX"})
    with pytest.warns(xvox.XvoxWarning, match="folds further axes"):
        xvox.open(path)


def test_a_plain_pyramid(path):
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(VALUES[0], tile=(16, 16), metadata=None)
        tiff.write(VALUES[0, ::2, ::2], tile=(16, 16), metadata=None, subfiletype=1)
    assert_array_equal(xvox.open(path, level=1, spacing=1)[0], VALUES[0, ::2, ::2])


@pytest.mark.slow
def test_planes_in_a_bucket_are_listed_and_saved_there(tmp_path, s3):
    s3.upload(write_planes(tmp_path, range(8, 12)), "planes")
    expected = [VALUES[0] + number for number in range(8, 12)]
    assert_array_equal(s3.open("planes/z*.tif", spacing=1), expected)
    s3.save(s3.open("planes", spacing=1), "a.ome.tif", chunks=32)
    assert_array_equal(s3.open("a.ome.tif"), expected)


def test_numbers_that_skip_evenly_give_a_warning(tmp_path):
    with pytest.warns(xvox.XvoxWarning, match="rise by 10"):
        xvox.open(write_planes(tmp_path, (0, 10, 20)), spacing=1)


def test_a_page_of_another_shape_is_named(path):
    with tifffile.TiffWriter(path) as tiff:
        for number in range(10):
            tiff.write(VALUES[0, : 9 if number == 2 else None], description="a", metadata=None)
    with pytest.raises(ValueError, match=r"page 2, uint16 \(9, 40\), interrupts"):
        xvox.open(path, image="0")
    tifffile.tiffcomment(path, ome_xml(SIZES, "<TiffData/>"))
    with pytest.raises(OSError, match=r"page 2 of a\.tif is uint16 \(9, 40\)"):
        xvox.open(path).compute()


@pytest.mark.parametrize("part", [0.0001, 0.3, 0.97])
@pytest.mark.parametrize(
    "options",
    [{}, {"ome": True, "metadata": {}}, {"imagej": True, "metadata": {}, "truncate": True}],
)
def test_a_file_that_is_cut_short_does_not_open(path, options, part):
    write_plain(path, VALUES, **options)
    os.truncate(path, int(part * path.stat().st_size))
    with pytest.raises(ValueError, match=r"a\.tif is not a complete TIFF"):
        xvox.open(path, spacing=1)
    assert xvox.validate_orientation(path).to_dict()["violations"] == ["input-unreadable"]


def test_a_circle_of_pages_is_refused(path):
    with tifffile.TiffFile(write_plain(path, VALUES)) as tiff:
        end, first = tiff.pages.next_page_offset, tiff.pages[0].offset
    with path.open("r+b") as file:
        file.seek(end)
        file.write(struct.pack("<I", first))
    with pytest.raises(ValueError, match="list of images is cut short or damaged"):
        xvox.open(path)


@pytest.mark.parametrize(
    ("pixels", "inside", "cause"),
    [
        ({"SizeT": 10**8}, "<TiffData/>", "limit is 1048576"),
        ({"SizeZ": "many"}, "<TiffData/>", "SizeZ as 'many'"),
        ({"SizeX": 41}, "<TiffData/>", r"first plane is uint16 \(70, 40\)"),
        ({"DimensionOrder": "XYZ"}, "<TiffData/>", "DimensionOrder"),
        ({}, '<TiffData FirstZ="5"/>', "past"),
        ({}, '<TiffData IFD="3" PlaneCount="5"/>', "no page 7"),
        ({}, '<TiffData><UUID FileName="../b.tif">urn:uuid:1</UUID></TiffData>', "leads out"),
        ({}, "<TiffData>", "OME-XML is damaged"),
    ],
)
def test_bad_ome_xml_is_named(path, pixels, inside, cause):
    with pytest.raises(ValueError, match=rf"a\.tif.*{cause}"):
        xvox.open(write_plain(path, VALUES, ome_xml(SIZES | pixels, inside)))


def test_a_missing_codec_is_named(path, monkeypatch):
    write_plain(path, VALUES, compression="lzw")
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(ImportError, match="pip install imagecodecs"):
        xvox.open(path)


@pytest.mark.slow
def test_validate_groups_the_files_of_one_image(tmp_path, capsys):
    write_planes(tmp_path / "gap", (1, 2, 4))
    write_planes(tmp_path / "planes", (1, 2, 3))
    for name in ("set", "stacks"):
        (tmp_path / name).mkdir()
    write_set(tmp_path / "set")
    shutil.copy(write_plain(tmp_path / "stacks/s1.tif", VALUES), tmp_path / "stacks/s2.tif")
    assert main(["validate", str(tmp_path), "--json", "--jobs", "1"]) == 1
    results = json.loads(capsys.readouterr().out)["items"]
    found = {os.path.relpath(result["input"], tmp_path): result["status"] for result in results}
    others = ("planes", "set", "stacks/s1.tif", "stacks/s2.tif")
    assert found == {"gap": "error", **dict.fromkeys(map(os.path.normpath, others), "warning")}


def write_placed_planes(folder, places, name="z{}.ome.tif"):
    """Each plane holds its number, and ``places`` gives its (z, x) in micrometres."""
    for number, (z, x) in places.items():
        plane = {"PositionZ": [z], "PositionX": [x]}
        plane |= {f"{key}Unit": ["\N{MICRO SIGN}m"] for key in plane}
        metadata = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "Plane": plane}
        values = np.full((4, 6), number, "int8")
        tifffile.imwrite(folder / name.format(number), values, metadata=metadata)


def test_the_positions_of_separate_planes_place_their_stack(tmp_path):
    write_placed_planes(tmp_path, {-3: (50, 7), -2: (48, 7), -1: (46, 7)}, "z_{}.ome.tif")
    stack = xvox.open(tmp_path)
    assert stack[:, 0, 0].values.tolist() == [-3, -2, -1]
    assert geometry(stack) == ([-2, 0.5, 0.5], [50, 0, 7], "um")


def test_the_tiles_of_a_mosaic_are_not_stacked(tmp_path):
    write_placed_planes(tmp_path, {0: (5, 0), 1: (5, 100)})
    with pytest.raises(ValueError, match=r"z0.ome.tif and z1.ome.tif state other sizes or pos"):
        xvox.open(tmp_path)


def test_no_file_of_a_stack_is_replaced_by_a_save_of_that_stack(tmp_path):
    write_placed_planes(tmp_path, {0: (0, 0), 1: (1, 0)})
    with pytest.raises(ValueError, match="is read from"):
        (xvox.open(tmp_path / "z*.tif") * 0).vox.save(tmp_path / "z1.ome.tif", overwrite=True)
    assert xvox.open(tmp_path)[:, 0, 0].values.tolist() == [0, 1]


def test_imagejs_origin_is_a_voxel_whatever_the_spacing(path):
    metadata = {"axes": "ZYX", "unit": "um", "zorigin": 2, "xorigin": 4}
    tifffile.imwrite(path, VALUES, imagej=True, resolution=(2, 2), metadata=metadata)
    assert geometry(xvox.open(path, spacing=(3, 1, 1))) == ([3, 1, 1], [-6, 0, -4], "um")


@pytest.mark.parametrize("edit", [('Name="GFP"', 'Name="RFP"'), ('DeltaT="2', 'DeltaT="62')])
def test_another_tools_edit_of_our_names_or_times_counts(tmp_path, edit):
    place = {"spacing": (1, 1, 1), "units": "um", "dt": 2}
    ours = xvox.create_voxeldata(np.ones((2,) * 5, "u1"), dims=("channel", "time", *"kji"), **place)
    ours.assign_coords(channel=["DAPI", "GFP"]).vox.save(path := tmp_path / "a.ome.tif")
    text = tifffile.tiffcomment(path)
    assert edit[0] in text
    tifffile.tiffcomment(path, text.replace(*edit).encode())
    with pytest.warns(xvox.XvoxWarning):
        edited = xvox.open(path)
    assert (edited.channel.item(1), edited.time.item(1)) in [("RFP", 2), ("GFP", 62)]
