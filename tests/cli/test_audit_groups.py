"""``xvox validate`` with references, pairs, expectations and odd images."""

import json
from pathlib import Path

import pytest

import xvox
from support.dicom import write_series
from support.servers import RangeServer
from support.volumes import affine, numbered
from xvox.cli.audit_groups import pair_entries
from xvox.cli.main import main
from xvox.formats.discovery import Entry


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def audit(capsys):
    def run(*arguments):
        code = main(["validate", "--jobs", "1", "--json", *arguments])
        items = json.loads(capsys.readouterr().out)["items"]
        return code, {Path(item["input"]).name: item for item in items}

    return run


def save(array, name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    array.vox.save(name)


def list_codes(items):
    return {
        name: [found["code"] for found in (*item["violations"], *item["warnings"])]
        for name, item in items.items()
    }


@pytest.mark.slow
def test_pairs_and_a_reference_find_flipped_voxels(audit):
    head = xvox.phantom(48).compute()
    flipped = head.copy(data=head.values[:, :, ::-1])
    save(head, "bids/sub-01/anat/sub-01_T1w.nii")
    save(flipped, "bids/sub-01/func/sub-01_task-a_bold.nii")
    save(head, "bids/sub-02/func/sub-02_task-a_bold.nii")
    save(head, "bids/sub-03/anat/sub-03_T1w.nii")
    code, items = audit("bids", "--pairs", "--html", "audit.html")
    assert code == 1
    assert list_codes(items) == {
        "sub-01_T1w.nii": [],
        "sub-01_task-a_bold.nii": ["content-mismatch"],
        "sub-02_task-a_bold.nii": ["no-reference"],
        "sub-03_T1w.nii": ["no-reference"],
    }
    assert items["sub-01_task-a_bold.nii"]["reference"].endswith("sub-01_T1w.nii")
    assert Path("audit.html").read_text().count("<img") == 4 + 2
    code, items = audit("bids/sub-02", "--reference", "bids/sub-01/anat/sub-01_T1w.nii", "--strict")
    assert code == 0
    assert next(iter(items["sub-02_task-a_bold.nii"]["scores"])) == "RAS"


def test_a_reference_that_does_not_open_stops_the_audit(capsys):
    save(xvox.phantom(8), "a.nii")
    assert main(["validate", "a.nii", "--reference", "absent.nii"]) == 1
    assert "absent.nii" in capsys.readouterr().err


def test_a_reference_on_another_host_gets_no_credentials(audit, server, tmp_path):
    save(xvox.phantom(8) * 0, "a.nii")
    secret = ("--storage-option", 'headers={"Authorization": "Bearer secret"}')
    with RangeServer(tmp_path) as other:
        audit(f"{server.url}/a.nii", "--reference", f"{other.url}/a.nii", *secret)
    audit(f"{server.url}/a.nii", "--reference", f"{server.url}/a.nii", *secret)
    audit("a.nii", "--reference", f"{server.url}/a.nii", *secret)
    sent = [{"Authorization" in headers for _, headers in host.heads} for host in (server, other)]
    assert sent == [{True}, {False}]


def test_voxels_that_cannot_be_compared_fail(audit):
    save(xvox.phantom(8), "a.nii")
    save(xvox.phantom(32), "b.nii.gz")
    Path("b.nii.gz").write_bytes(Path("b.nii.gz").read_bytes()[:-200])
    code, items = audit("a.nii", "--reference", "b.nii.gz")
    assert (code, list_codes(items)) == (1, {"a.nii": ["not-compared"]})


def test_each_image_is_paired_with_the_nearest_anatomical_scan():
    expected = {
        "a/sub-1/ses-x/anat/sub-1_ses-x_T2w.nii": "a/sub-1/ses-x/anat/sub-1_ses-x_T1w.nii",
        "a/sub-1/ses-x/anat/sub-1_ses-x_T1w.nii": "a/sub-1/ses-x/anat/sub-1_ses-x_T1w.nii",
        "a/sub-1/ses-y/anat/sub-1_ses-y_FLAIR.nii": "a/sub-1/ses-x/anat/sub-1_ses-x_T1w.nii",
        "a/sub-1/ses-y/dwi/sub-1_ses-y_dwi.nii": "a/sub-1/ses-y/anat/sub-1_ses-y_FLAIR.nii",
        "a/sub-1/ses-z/pet/sub-1_ses-z_pet.nii": "a/sub-1/ses-x/anat/sub-1_ses-x_T1w.nii",
        "a/derivatives/p/sub-1/sub-1_desc-b_T1w.nii": "a/sub-1/ses-x/anat/sub-1_ses-x_T1w.nii",
        "a/sub-1/sub-1_sample-left_dwi.nii": None,
        "derivatives/c/sub-1/sub-1_T1w.nii": "derivatives/c/sub-1/sub-1_T1w.nii",
        "derivatives/d/sub-1/sub-1_dwi.nii": None,
        "a/sub-10/dwi/sub-10_dwi.nii": None,
        "b/sub-1/dwi/sub-1_dwi.nii": None,
        "a/atlas.nii": None,
    }
    scans = pair_entries([Entry(name) for name in expected])
    assert [scan and scan.source for scan in scans] == list(expected.values())


@pytest.mark.parametrize("pattern", ["sub-{0}/sub-{0}_{1}w.nii", "rat{0}_{1}.nii"])
def test_an_image_that_is_stored_unlike_its_kind_is_pointed_out(audit, pattern):
    head = xvox.phantom(8)
    for number in range(1, 5):
        save(head.vox.reorient("LAS" if number == 3 else "RAS"), pattern.format(number, "T1"))
        save(head.vox.reorient("PIR"), pattern.format(number, "T2"))
    code, items = audit(".")
    odd = {name: codes for name, codes in list_codes(items).items() if codes}
    assert (code, odd) == (0, {Path(pattern.format(3, "T1")).name: ["orientation-differs"]})


def test_compression_makes_no_other_kind(audit):
    for number in range(3):
        save(xvox.phantom(8), f"rat{number}.nii")
    save(xvox.phantom(8).vox.reorient("LPS"), "rat3.nii.gz")
    assert list_codes(audit(".")[1])["rat3.nii.gz"] == ["orientation-differs"]


def test_dicom_series_are_of_a_kind_by_their_acquisition(audit):
    values = numbered((3, 4, 5), "int16")
    for number in range(6):
        matrix = affine(degrees=(0, 90 * (number > 3), 0))
        tags = {"Modality": "MR", "EchoTime": 90 if number == 5 else 3}
        write_series(Path(f"s{number}"), values, matrix, series=number + 1, **tags)
    _, items = audit(".")
    assert [name for name, codes in list_codes(items).items() if codes] == ["s4"]


def test_a_store_without_anatomy_passes_strictly_if_none_is_expected(audit):
    cells = xvox.create_voxeldata(numbered((4, 5, 6)), dims="kji", spacing=(2, 1, 1), units="um")
    save(cells, "cells.ome.zarr")
    code, items = audit(".", "--strict")
    assert (code, list_codes(items)) == (1, {"cells.ome.zarr": ["orientation-unknown"]})
    code, items = audit(".", "--strict", "--expect", "none")
    assert (code, items["cells.ome.zarr"]["status"]) == (0, "ok")
    assert audit(".", "--expect", "RAS")[0] == 1
