"""``xvox convert`` on a whole plate or collection."""

from argparse import Namespace

import pytest
import zarr
from numpy.testing import assert_array_equal
from ome_zarr.format import FormatV04
from ome_zarr_models import open_ome_zarr

import xvox
from support.processes import files_of
from support.volumes import numbered, write_ome_zarr
from xvox.cli.commands import _share_storage_options
from xvox.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:::(ome_zarr|pydantic_zarr|zarr)")

VALUES = numbered((4, 6, 8), "uint16")
FIELDS = ["A/1/0", "A/1/1", "B/2/0", "B/2/1"]


def write_image(path, number):
    write_ome_zarr(path, [(VALUES + number, (1, 2, 3), None)], version="0.4")


def convert(*arguments):
    return main(["convert", "--quiet", *map(str, arguments)])


@pytest.fixture
def plate(tmp_path):
    # Importing this warns, which only a running test can filter.
    from ome_zarr.writer import write_plate_metadata, write_well_metadata

    root = zarr.create_group(path := tmp_path / "plate.zarr", zarr_format=2)
    write_plate_metadata(root, ["A", "B"], ["1", "2"], ["A/1", "B/2"], FormatV04(), name="screen")
    root.attrs["lab"] = "ours"
    for well in ("A/1", "B/2"):
        write_well_metadata(root.create_group(well), ["0", "1"], FormatV04())
    for number, field in enumerate(FIELDS):
        write_image(path / field, number)
    zarr.consolidate_metadata(path)
    return path


def test_a_plate_is_converted_there_and_back_with_its_labels(plate, tmp_path):
    xvox.add_labels(plate, {"high": xvox.open(plate, image="B/2/0") > 9}, image="B/2/0")
    assert_array_equal(zarr.open_consolidated(plate)["B/2/0/labels/high/0"], VALUES + 2 > 9)
    new, old = tmp_path / "new.zarr", tmp_path / "old.zarr"
    assert convert(plate, new, "--chunks", 2) == convert(new, old, "--ome-version", "0.4") == 0
    for path in (new, old):
        group = zarr.open_group(path, mode="r")
        assert type(open_ome_zarr(group)).__name__ == "HCS"
        for number, field in enumerate(FIELDS):
            assert_array_equal(group[f"{field}/0"], VALUES + number)
        assert_array_equal(group["B/2/0/labels/high/0"], VALUES + 2 > 9)
    for node in ("", "A/1"):
        assert dict(zarr.open_group(old / node).attrs) == dict(zarr.open_group(plate / node).attrs)


def test_a_well_of_a_plate_and_a_zip(plate, tmp_path):
    assert convert(plate, tmp_path / "well.ozx", "--image", "B/2") == 0
    assert_array_equal(xvox.open(tmp_path / "well.ozx", image="1"), VALUES + 3)


def test_a_collection_keeps_its_ome_xml(tmp_path):
    root = zarr.create_group(source := tmp_path / "a.zarr", zarr_format=2)
    root.attrs["bioformats2raw.layout"] = 3
    root.create_group("OME").attrs["series"] = ["0", "1"]
    (source / "OME" / "METADATA.ome.xml").write_text("<OME/>")
    for number in range(2):
        write_image(source / str(number), number)
    copy = tmp_path / "b.zarr"
    assert convert(source, copy) == 0
    assert zarr.open_group(copy).attrs["ome"] == {"bioformats2raw.layout": 3, "version": "0.5"}
    assert zarr.open_group(copy / "OME").attrs["ome"]["series"] == ["0", "1"]
    assert (copy / "OME" / "METADATA.ome.xml").read_text() == "<OME/>"
    assert_array_equal(xvox.open(copy, image="1"), VALUES + 1)


def test_a_plate_replaces_only_a_plate_and_only_when_whole(plate, tmp_path, capsys):
    one, copy = tmp_path / "one.zarr", tmp_path / "copy.zarr"
    assert convert(plate, one, "--image", "A/1/0") == 0
    assert convert(plate, copy) == 0
    assert convert(plate, copy, "--overwrite") == 0
    (plate / "B/2/1/s0/.zarray").unlink()
    before = files_of(tmp_path)
    for target, cause in ((one, "not a plate"), (plate, "is read from"), (copy, "not a readable")):
        assert convert(plate, target, "--overwrite") == 1
        assert cause in capsys.readouterr().err
    assert convert(plate, tmp_path / "a.nii") == 1
    assert "--image" in capsys.readouterr().err
    assert files_of(tmp_path) == before


@pytest.mark.slow
def test_a_plate_goes_to_a_bucket(plate, s3):
    assert convert(plate, f"{s3.url}/plate.zarr", *s3.flags) == 0
    assert (
        type(open_ome_zarr(zarr.open_group(s3.make_store("plate.zarr"), mode="r"))).__name__
        == "HCS"
    )
    assert_array_equal(s3.open("plate.zarr", image="B/2/1"), VALUES + 3)


def test_a_plate_with_one_image_stays_a_plate(tmp_path):
    from ome_zarr.writer import write_plate_metadata, write_well_metadata

    root = zarr.create_group(path := tmp_path / "plate.zarr", zarr_format=2)
    write_plate_metadata(root, ["A"], ["1"], ["A/1"], FormatV04())
    write_well_metadata(root.create_group("A/1"), ["0"], FormatV04())
    write_image(path / "A/1/0", 0)
    assert convert(path, tmp_path / "new.zarr") == 0
    assert_array_equal(zarr.open_group(tmp_path / "new.zarr", mode="r")["A/1/0/0"], VALUES)


@pytest.mark.parametrize(
    ("source", "target", "is_shared"),
    [
        ("s3://a/x", "s3://b/y", True),
        ("sftp://a.invalid/x", "sftp://a.invalid/y", True),
        ("sftp://a.invalid/x", "sftp://b.invalid/y", False),
        ("sftp://a.invalid/x", "s3://a.invalid/y", False),
    ],
)
def test_a_password_goes_only_to_the_host_that_it_was_given_for(source, target, is_shared):
    arguments = Namespace(source=source, storage_option=[("password", "x")])
    options = _share_storage_options(arguments, target)
    assert bool(options) == is_shared
