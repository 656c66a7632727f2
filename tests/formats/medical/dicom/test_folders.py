"""Folders as they come from scanners, archives and discs."""

import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import uid
from pydicom.fileset import FileSet

import xvox
from support.dicom import IDENTIFIERS, enhanced, geometry, image, write, write_series
from support.volumes import affine, numbered
from xvox.formats.medical.dicom.reader import list_images
from xvox.formats.medical.dicom.series import group_files, list_files
from xvox.storage.location import Location

VALUES = numbered((5, 6, 8), "int16")
VOLUMES = numbered((4, 3, 6, 8), "int16")
PLAIN = affine()
CORONAL = (1, 0, 0, 0, 0, -1)
LOCALIZER = ["ORIGINAL", "PRIMARY", "LOCALIZER"]


def test_a_messy_folder(tmp_path):
    for k in range(5):
        write(tmp_path / f"é [{k % 2}]" / "deep" / f"IM{k}", image(VALUES[k], *geometry(PLAIN, k)))
    for series in (1, 2):
        scout = image(VALUES[0], cosines=CORONAL, series=series, ImageType=LOCALIZER)
        write(tmp_path / f"scout{series}", scout)
    report = {"SOPClassUID": uid.BasicTextSRStorage, "PixelData": None, "BitsAllocated": None}
    write(tmp_path / "report.dcm", image(VALUES[0], series=3, **report))
    strays = {"README": b"hello", "empty": b"", "._a.dcm": b"\0\5", "x.bin": b"\x08\0\0\0\4\0\0\0?"}
    for name, content in strays.items():
        (tmp_path / name).write_bytes(content)
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        (tmp_path / "loop").symlink_to(tmp_path)
    assert_array_equal(xvox.open(tmp_path), VALUES)
    assert list_images(Location.parse(tmp_path)) == {
        "1.1": "CT, axial, 5 slices of 6x8",
        "1.2": "CT, localiser, coronal, 1 slice of 6x8",
        "2": "CT, localiser, coronal, 1 slice of 6x8",
    }
    assert xvox.open(tmp_path, image="2").shape == (1, 6, 8)


def test_several_series_are_listed_and_chosen(tmp_path):
    write_series(tmp_path, VALUES, PLAIN, prefix="a", series=10, SeriesDescription="Schädel nativ")
    write_series(tmp_path, -VALUES, PLAIN, prefix="b", series=2)
    with pytest.raises(
        ValueError, match=r"choose one with image=: '2' .*'10' \(CT, 'Schädel nativ'"
    ):
        xvox.open(tmp_path)
    with pytest.raises(ValueError, match="image= must be one of these: '2'"):
        xvox.open(tmp_path, image="3")
    for name in ("2", 2, "1.2.3.2"):
        assert_array_equal(xvox.open(tmp_path, image=name), -VALUES)


def test_files_are_grouped_without_their_pixels(tmp_path):
    for prefix in "ab":
        tags = {"SeriesInstanceUID": f"1.{ord(prefix)}"}
        write_series(tmp_path, VALUES[:2], PLAIN, prefix=prefix, **tags)
    (tmp_path / "bad.dcm").touch()
    index = group_files(list_files(folder := Location.parse(tmp_path)))
    assert {
        key: sorted(file.name for file in series.files) for key, series in index.images.items()
    } == {
        "1.1": ["a1.dcm", "a2.dcm"],
        "1.2": ["b1.dcm", "b2.dcm"],
    }
    assert [header.location.name for header in index.unreadable] == ["bad.dcm"]
    assert not folder.transport._versions


def test_an_undeclared_reference_slice_is_left_out_with_a_warning(tmp_path):
    write(write_series(tmp_path, VALUES, PLAIN) / "0.dcm", image(VALUES[0], cosines=CORONAL))
    with pytest.warns(xvox.XvoxWarning, match=r"left out.*'1\.2' \(CT, coronal"):
        assert_array_equal(xvox.open(tmp_path), VALUES)


@pytest.mark.parametrize("other", [affine(degrees=(0, 1, 0)), affine((2, 0.5, 1.3))])
def test_stacks_on_different_grids_are_different_images(tmp_path, other):
    write_series(tmp_path, VALUES, PLAIN)
    write_series(tmp_path, -VALUES[:3], other, range(5, 8), prefix="b")
    assert_array_equal(xvox.open(tmp_path, image="1.1"), VALUES)
    assert_array_equal(xvox.open(tmp_path, image="1.2"), -VALUES[:3])


def test_copies_are_no_second_volume(tmp_path):
    shutil.copy(write_series(tmp_path, VALUES, PLAIN) / "2.dcm", tmp_path / "2 (1).dcm")
    with pytest.warns(xvox.XvoxWarning, match="repeat others"):
        assert_array_equal(xvox.open(tmp_path), VALUES)


def test_a_dicomdir_locally_and_over_http(tmp_path, server):
    files = FileSet()
    for k in range(5):
        tags = {"StudyTime": "1200", "StudyID": "1", "InstanceNumber": k + 1}
        files.add(image(VALUES[k], *geometry(PLAIN, k), **tags))
    files.write(tmp_path / "disc")
    files._stage["t"].cleanup()
    for source in (tmp_path / "disc", tmp_path / "disc/DICOMDIR", f"{server.url}/disc/DICOMDIR"):
        assert_array_equal(xvox.open(source), VALUES)
    with pytest.raises(FileNotFoundError, match="give its DICOMDIR"):
        xvox.open(f"{server.url}/disc", format="dicom")


@pytest.mark.parametrize("name", ["scans", "scans.nii"])
def test_a_folder_without_dicom_says_so(tmp_path, name):
    (folder := tmp_path / name).mkdir()
    (folder / "notes.txt").write_text("nothing")
    with pytest.raises(ValueError, match=f"{name}: it holds no volume of any known format"):
        xvox.open(folder)


def write_volumes(folder, each, ks=range(3), **tags):
    """File names run against the volumes."""
    for n, values in enumerate(VOLUMES):
        write_series(folder, values, PLAIN, ks, prefix=f"{9 - n}-", **tags | each(n))
    return folder


EPI = {"ScanningSequence": ["EP", "GR"], "RepetitionTime": 2000}
MIDNIGHT = ["235950", "235959.5", "000010", "00:00:30"]


@pytest.mark.filterwarnings("ignore:Invalid value for VR TM")
@pytest.mark.parametrize(
    ("each", "times", "units"),
    [
        (lambda n: {"AcquisitionNumber": n, **EPI}, [0, 2, 4, 6], "s"),
        (lambda n: {"AcquisitionTime": f"1200{5 * n:02}", **EPI}, [0, 5, 10, 15], "s"),
        (lambda n: {"AcquisitionTime": MIDNIGHT[n]}, [0, 9.5, 20, 40], "s"),
        (lambda n: {"TriggerTime": 250 * n}, [0, 0.25, 0.5, 0.75], "s"),
        (lambda n: {"TemporalPositionIdentifier": n, "RepetitionTime": 4}, range(4), "unknown"),
    ],
)
def test_repeated_positions_are_times(tmp_path, each, times, units):
    da = xvox.open(write_volumes(tmp_path, each))
    xvox.validate_voxeldata(da)
    assert_array_equal(da, VOLUMES)
    assert (da.time.values.tolist(), da.time.units) == (list(times), units)


def test_echoes_and_times_are_two_dimensions(tmp_path):
    each = lambda n: {"EchoTime": [10, 30][n // 2], "AcquisitionNumber": n % 2, **EPI}  # noqa: E731
    da = xvox.open(write_volumes(tmp_path, each))
    assert (da.dims[:2], da.echo_time.values.tolist()) == (("echo", "time"), [10, 30])
    assert_array_equal(da, VOLUMES.reshape(2, 2, 3, 6, 8))


def test_diffusion_volumes_are_whole_however_their_slices_are_numbered(tmp_path):
    weights = [0, 1000, 500, 2000]
    for n, values in enumerate(VOLUMES):
        each = lambda k, n=n: {"InstanceNumber": 4 * k + (n + k) % 4}  # noqa: E731
        write_series(tmp_path, values, PLAIN, prefix=n, each=each, DiffusionBValue=weights[n])
    da = xvox.open(tmp_path)
    assert (da.dims[0], da.b_value.values.tolist()) == ("volume", weights)
    assert_array_equal(da, VOLUMES)


def test_uneven_slices_with_times(tmp_path):
    write_volumes(tmp_path, lambda n: {"AcquisitionNumber": n, **EPI}, [0, 1, 2.5])
    with pytest.warns(xvox.XvoxWarning, match="unevenly"):
        da = xvox.open(tmp_path)
    xvox.validate_voxeldata(da)
    assert_array_equal(da.isel(k=0), VOLUMES)
    assert_allclose(da.vox.resample().time, [0, 2, 4, 6])


def test_an_unfinished_volume_is_an_image_of_its_own(tmp_path):
    (write_volumes(tmp_path, lambda n: {"AcquisitionNumber": n, **EPI}) / "6-3.dcm").unlink()
    assert_array_equal(xvox.open(tmp_path, image="1.1"), VOLUMES[:3])
    assert_array_equal(xvox.open(tmp_path, image="1.2"), VOLUMES[3, :2])


def test_a_time_that_lost_its_volume_is_not_closed_up(tmp_path):
    write_volumes(tmp_path, lambda n: {"AcquisitionNumber": [1, 2, 4, 5][n], **EPI})
    assert xvox.open(tmp_path).time.values.tolist() == [0, 2, 6, 8]


def test_volumes_that_cannot_be_told_apart(tmp_path):
    with pytest.warns(xvox.XvoxWarning, match="no tag tells them apart"):
        assert_array_equal(xvox.open(write_volumes(tmp_path, lambda n: {})), VOLUMES[::-1])
    (tmp_path / "7-2.dcm").unlink()
    with pytest.raises(ValueError, match="occur from 3 to 4 times each"):
        xvox.open(tmp_path)


@pytest.mark.slow
def test_one_slice_needs_one_file_and_a_lost_one_is_an_error(tmp_path):
    da = pickle.loads(pickle.dumps(xvox.open(write_series(tmp_path, VALUES, PLAIN))))
    for number in (1, 2, 5):
        (tmp_path / f"{number}.dcm").unlink()
    os.utime(tmp_path / "4.dcm", (0, 0))
    assert_array_equal(da[2], VALUES[2])
    for k in (1, 3):
        with pytest.raises(OSError, match=rf"Cannot read the voxels of .*{k + 1}\.dcm"):
            da[k].compute()


def test_one_frame_of_a_remote_file_costs_one_frame(tmp_path, server):
    values = numbered((20, 128, 256), "uint16")
    write(tmp_path / "a", enhanced(values, PLAIN))
    da = xvox.open(f"{server.url}/a")
    before = da.vox.network.total_bytes
    assert before < values.nbytes / 4
    assert_array_equal(da[7], values[7])
    assert da.vox.network.total_bytes - before == values[7].nbytes


@pytest.mark.parametrize("description", ["for QUIXOTE", "zebedäus_2", "id7654321", "19470311"])
def test_a_description_that_names_the_patient_is_withheld(tmp_path, description):
    write(tmp_path / "a", image(VALUES[0], SeriesDescription=description))
    assert list_images(Location.parse(tmp_path)) == {"1": "CT, axial, 1 slice of 6x8"}


def test_no_identifier_reaches_an_array_or_what_is_written(tmp_path):
    folder = write_series(tmp_path / "Quixote", VALUES.astype("uint16"), PLAIN, prefix="Quixote")
    da = xvox.open(folder)
    assert (da.name, da.attrs, set(da.coords)) == ("CT", {"modality": "CT"}, set("kjizyx"))
    (out := tmp_path / "out").mkdir()
    for name, format in [("a.ome.zarr", None), ("a.nii", None), ("b", "bricks")]:
        da.vox.save(out / name, format=format)
    written = b"".join(file.read_bytes() for file in out.rglob("*") if file.is_file())
    for secret in ["Quixote", "1.2.3", *list(IDENTIFIERS.values())[1:]]:
        assert secret.encode() not in written + repr(da).encode()
    assert not any(secret.encode() in pickle.dumps(da) for secret in IDENTIFIERS.values())
    assert np.array_equal(xvox.open(out / "a.nii"), VALUES)


@pytest.mark.slow
def test_the_header_scan_does_not_import_dask():
    """Each worker process of a scan would pay for the import."""
    script = "import sys, xvox.formats.medical.dicom.header; assert 'dask' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
