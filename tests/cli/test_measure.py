"""``xvox measure`` prints a table that programs and spreadsheets both read rightly."""

import csv
import io

import numpy as np
import pytest
import tifffile

from support.servers import RangeServer
from support.volumes import affine, numbered, volume, write_nifti
from xvox.cli.main import main

PLAIN = ["CA1", "layer 4", 'the "pons", left', "two\nlines", "a\rb", "Großhirn", "海馬", "Marrow 2"]
CONVERTED = ["=1+1", "+SUM(A1)", "-2", "@x", "\t=1", " 1", "007", "1e5", "1/2", "#N/A", "'a"]
CONVERTED += ["SEPT2", "MARCH1", "Oct-4", "May 3, 2020", "TRUE", "false"]


@pytest.fixture
def measure(tmp_path, monkeypatch, capsysbinary):
    monkeypatch.chdir(tmp_path)

    def run(*words, code=0):
        assert main(["measure", *words]) == code
        out, error = capsysbinary.readouterr()
        return list(csv.DictReader(io.StringIO(out.decode(), newline=""))), error.decode()

    return run


def test_each_region_and_volume_has_a_line(measure, tmp_path):
    write_nifti(tmp_path / "run.nii", numbered((2, 1, 1, 3), "f4"), affine((2, 2, 2), (1, 2, 3)))
    labels = np.array([[[2**64 - 1, 2**64 - 1, 4]]], "u8")
    write_nifti(tmp_path / "atlas.nii", labels, affine((2, 2, 2), (1, 2, 3)))
    rows, error = measure("run.nii", "atlas.nii")
    assert not error
    found = [(row["label"], float(row["time"]), float(row["mean"])) for row in rows]
    assert found == [("4", 0, 2), ("4", 1, 5), (str(2**64 - 1), 0, 0.5), (str(2**64 - 1), 1, 3.5)]
    world = [rows[-1][name] for name in ("volume", "centroid_x", "units", "orientation")]
    assert world == ["16.0", "4.0", "mm", "RAS"]
    rows, _ = measure("run.nii", "atlas.nii", "--select", "time=1")
    assert [row["mean"] for row in rows] == ["5.0", "3.5"]


def test_names_stay_text(measure):
    names = dict(enumerate([*PLAIN, *CONVERTED], 1))
    labels = volume(numbered((1, 1, len(names))) + 1).vox.as_labels(names=names)
    labels.vox.save("atlas.ome.zarr")
    rows, _ = measure("atlas.ome.zarr", "atlas.ome.zarr")
    assert [row["name"] for row in rows] == [*PLAIN, *(f"'{name}" for name in CONVERTED)]


def test_a_given_spacing_also_places_labels_that_have_none(measure):
    for name in ("image.tif", "mask.tif"):
        tifffile.imwrite(name, np.ones((2, 5, 6), "u1"), imagej=True, metadata={"axes": "ZYX"})
    (row,), _ = measure("image.tif", "mask.tif", "--spacing", "3", "0.5", "0.5", "--units", "um")
    assert (row["count"], row["volume"], row["units"]) == ("60", "45.0", "um")


def test_swapped_arguments_give_one_line_that_names_the_files(measure, tmp_path):
    write_nifti(tmp_path / "pet.nii", numbered((2, 3, 4)) / 7)
    write_nifti(tmp_path / "atlas.nii", numbered((2, 3, 4)))
    rows, error = measure("atlas.nii", "pet.nii", code=1)
    assert (rows, error.count("\n")) == ([], 1)
    assert "atlas.nii by pet.nii" in error
    assert "fractions" in error


def test_labels_on_another_host_do_not_get_the_credentials_of_the_image(measure, server, tmp_path):
    write_nifti(tmp_path / "a.nii", numbered((2, 3, 4)))
    secret = ("--storage-option", 'headers={"Authorization": "Bearer secret"}')
    with RangeServer(tmp_path) as other:
        measure(f"{server.url}/a.nii", f"{other.url}/a.nii", *secret)
    sent = [{"Authorization" in headers for _, headers in host.heads} for host in (server, other)]
    assert sent == [{True}, {False}]
