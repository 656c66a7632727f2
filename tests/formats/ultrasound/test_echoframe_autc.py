"""EchoFrame and AUTC recordings, written with struct and h5py."""

import os
import pickle
import struct

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support import ultrasound as made
from support.volumes import numbered
from xvox.model.meaning import is_intensities

IQ = (numbered((18, 7, 5)) * (1 - 2j)).astype("complex64")
SPACING = (0.4, 0.05, 0.1)


def echoframe(folder, values=IQ, change=None, name="bf_acq.dat", per_buffer=6, **options):
    made.write_parameters(folder, made.echoframe_fields(7, 5, 6) | (change or {}))
    (folder / name).write_bytes(made.stream_bytes(values, per_buffer, **options))
    return folder / name


def autc(folder, files=None):
    """The names sort in another order than the blocks: part10 comes before part2."""
    for name, numbers in (files or {"bf_part10.dat": [3], "bf_part2.dat": [2, 1]}).items():
        blocks = (made.autc_record(n, IQ[6 * ((n - 1) % 3) :][:6]) for n in numbers)
        (folder / name).write_bytes(b"".join(blocks))
    return folder


@pytest.mark.parametrize(
    ("version", "padding", "dtype"), [(0, 0, "c8"), (1, 13, "c8"), (1, 0, "c16")]
)
def test_iq_as_a_file_a_folder_and_a_url(server, version, padding, dtype):
    path = echoframe(server.root, IQ.astype(dtype), version=version, padding=padding)
    with path.open("ab") as file:
        file.write(bytes(5000))  # preallocated
    sources = [(path, None), (path.parent, None), (f"{server.url}/bf_acq.dat", None)]
    for source, format in [*sources, (server.url, "echoframe")]:
        da = xvox.open(source, format)
        xvox.validate_voxeldata(da, require_dtype=dtype)
        assert_array_equal(pickle.loads(pickle.dumps(da))[:, 0], IQ)
    assert_allclose(da.time, np.arange(18) * 2 * 250e-6)
    assert da.vox.spacing == pytest.approx({"time": 5e-4, "k": 0.4, "j": 0.05, "i": 0.1})


@pytest.mark.parametrize("version", [0, 1])
def test_power_doppler_is_cropped_by_its_own_flag_and_timed_by_its_ensembles(tmp_path, version):
    doppler = numbered((6, 3, 2), "float32")
    change = {"PDISpec/cropPDI": np.uint8(1), "ReconSpec/croppingROI": [0, 2, 3, 4]}
    echoframe(tmp_path, doppler, change, "pdi_acq.dat", 2, version=version)
    echoframe(tmp_path, IQ, change)
    echoframe(tmp_path, IQ.real.astype("int16"), change, "rf_acq.dat")
    with pytest.raises(ValueError, match=r"\['bf_acq.dat', 'pdi_acq.dat'\]. Choose one"):
        xvox.open(tmp_path)
    with pytest.raises(ValueError, match="channel data"):
        xvox.open(tmp_path / "rf_acq.dat")
    da = xvox.open(tmp_path, image="pdi_acq.dat", thickness=0.3)
    assert_array_equal(da[:, 0], doppler)
    assert_allclose(da.time, np.array([0, 2, 6, 8, 12, 14]) * 5e-4)
    assert da.time.volume_acquisition_duration == pytest.approx(4 * 5e-4)
    assert_allclose([da.y[0, 0, 0], da.x[0, 0, 0], da.vox.spacing["k"]], [1, -1.7, 0.3])
    assert xvox.open(tmp_path, image="bf_acq.dat").shape == (18, 1, 7, 5)


def test_other_names_and_no_timing(tmp_path):
    fields = made.echoframe_fields(7, 5, 6)
    change = {"ReconSpec/xAxis": None, "ReconSpec/x_axis": fields["ReconSpec/xAxis"][::-1]}
    change |= {"ReceiveSpec/transmitReceiveTimeMus": None, "ReconSpec/cropBF": None}
    path = echoframe(tmp_path, change=change, name="mouse.DAT")
    moved = (tmp_path / "ScanParameters.mat").rename(tmp_path / "other.mat")
    with pytest.raises(FileNotFoundError, match=r"ScanParameters\.mat.*meta_path="):
        xvox.open(path)
    da = xvox.open(path, meta_path=moved)
    assert_allclose(da.x[0, 0], [-1.6, -1.7, -1.8, -1.9, -2])
    assert (da.time.units, da.time.values.tolist()) == ("unknown", list(range(18)))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"ReceiveSpec/nRepeats": 5}, "210 values, where its parameters make 5 images of 7 by 5"),
        ({"ReceiveSpec/nRepeats": None}, "no numbers at ReceiveSpec/nRepeats"),
        ({"ReconSpec/xAxis": [0, 1, 2, 3, 5]}, "xAxis is not .*evenly"),
        ({"ReconSpec/zAxis": np.full(7, np.nan)}, "zAxis is not .*evenly"),
        ({"ReconSpec/cropBF": 1, "ReconSpec/croppingROI": [1, 7, 1, 5]}, "counts from 1"),
    ],
)
def test_parameters_that_contradict_the_stream(tmp_path, change, cause):
    with pytest.raises(ValueError, match=rf"bf_acq\.dat.*{cause}"):
        xvox.open(echoframe(tmp_path, change=change))


def test_damaged_echoframe_files(tmp_path):
    data = (path := echoframe(tmp_path)).read_bytes()
    cases = {data[:-1]: "cut short", b"": "empty", b"\2" + data[1:]: "version 2"}
    cases[data[:16] + bytes(8) + data[24:]] = "not closed"
    cases[data[:16] + struct.pack("<Q", 2**60) + data[24:]] = "cut short"
    cases[data[:40] + b"\6" + data[41:]] = r"type \(6\)"
    for content, cause in cases.items():
        path.write_bytes(content)
        with pytest.raises(ValueError, match=rf"bf_acq\.dat.*{cause}"):
            xvox.open(path)
    whole = (mat := echoframe(tmp_path).with_name("ScanParameters.mat")).read_bytes()
    for content, cause in {whole[:2000]: "cut short", b"MATLAB 5.0 MAT-file": "-v7.3"}.items():
        mat.write_bytes(content)
        with pytest.raises(ValueError, match=rf"ScanParameters\.mat.*{cause}"):
            xvox.open(path)


def test_autc_blocks_go_by_number_and_convert_to_a_store_that_xarray_reads(tmp_path):
    options = {"compound_sampling_frequency": 100, "skip_first_blocks": 1, "probe_n_elements": 64}
    target = tmp_path / "iq.zarr"
    da = xvox.convert_autc_dats_to_zarr(autc(tmp_path), target, SPACING, **options)
    assert_array_equal(da[:, 0], IQ[6:])
    assert_allclose(da.time, np.arange(6, 18) / 100)
    assert_allclose([da.z[0, 0, 0], da.y[0, 0, 0], da.x[0, 0, 2]], [0, 0.025, 0], atol=1e-12)
    assert da.probe_number_of_elements == 64
    assert is_intensities(da)
    assert_array_equal(xr.open_zarr(target)["iq"][:, 0], IQ[6:])
    with pytest.raises(FileExistsError):
        xvox.convert_autc_dats_to_zarr(tmp_path, target, SPACING)
    with pytest.raises(ValueError, match="is read from"):
        xvox.convert_autc_dats_to_zarr(tmp_path, tmp_path, SPACING, overwrite=True)
    again = xvox.convert_autc_dats_to_zarr(tmp_path, target, SPACING, overwrite=True)
    assert_array_equal(again[:, 0], IQ)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Rows are far enough apart to be read one by one."""
    values, folder = numbered((24, 400, 3), "complex64"), tmp_path_factory.mktemp("large")
    records = (made.autc_record(n + 1, values[12 * n :][:12]) for n in range(2))
    (path := folder / "bf_part1.dat").write_bytes(b"".join(records))
    stream = echoframe(folder, values, made.echoframe_fields(400, 3, 6), padding=8)
    return values, xvox.open(path, spacing=SPACING).data, xvox.open(stream).data


@settings(max_examples=20)
@given(time=st.slices(24), j=st.slices(400), i=st.slices(3))
def test_any_crop(large, time, j, i):
    for lazy in large[1:]:
        assert_array_equal(lazy[time, 0, j, i].compute(scheduler="sync"), large[0][time, j, i])


def test_autc_says_what_it_skips(tmp_path):
    with pytest.warns(xvox.XvoxWarning, match="lacks 1 of the blocks 1 to 3"):
        da = xvox.open(autc(tmp_path, {"bf_part1.dat": [1, 3]}), spacing=SPACING)
    assert (da.time.units, da.sizes["time"]) == ("unknown", 12)
    with pytest.warns(xvox.XvoxWarning, match=r"bf_part3\.dat is empty"):
        xvox.open(autc(tmp_path, {"bf_part2.dat": [2], "bf_part3.dat": []}), spacing=SPACING)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"spacing": None}, "do not record their voxel size"),
        ({"spacing": (1, 1)}, "spacing= must be 3 numbers"),
        ({"spacing": (1, -1, 1)}, "must be positive"),
        ({"origin": "abc"}, "origin= must be 3 numbers"),
        ({"skip_first_blocks": 2, "skip_last_blocks": 1}, "it has 3 blocks"),
        ({"skip_last_blocks": -1}, "it has 3 blocks"),
        ({"block_times": [0, 1, 2]}, "needs compound_sampling_frequency"),
        ({"block_times": [0, 1], "compound_sampling_frequency": 9}, "must be 3 numbers"),
        ({"block_times": [0, 1, 2], "compound_sampling_frequency": 2}, "must rise"),
        ({"compound_sampling_frequency": 0}, "must be positive"),
        ({"dats_pattern": "iq*.dat"}, "no record in a file iq"),
    ],
)
def test_autc_options_that_cannot_be_right(tmp_path, options, cause):
    with pytest.raises(ValueError, match=cause):
        xvox.open(autc(tmp_path), **({"spacing": SPACING} | options))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (made.autc_record(4, IQ[:6])[:-1], "cut short"),
        (b"\1\0\0", "cut short"),
        (made.autc_record(3, IQ[:6]), "block 3 is in bf_part10.dat and again"),
        (made.autc_record(4, IQ[:6].swapaxes(1, 2)), "a block of shape"),
        (bytes(1720), "damaged, or not an AUTC file"),
    ],
    ids=range(5),
)
def test_damaged_autc_files(tmp_path, content, cause):
    (tmp_path / "bf_part4.dat").write_bytes(content)
    with pytest.raises(ValueError, match=cause) as caught:
        xvox.convert_autc_dats_to_zarr(autc(tmp_path), tmp_path / "iq.zarr", SPACING)
    assert "bf_part4.dat" in str(caught.value)
    assert not (tmp_path / "iq.zarr").exists()


def test_autc_at_a_url_is_one_file(server):
    autc(server.root)
    assert_array_equal(xvox.open(f"{server.url}/bf_part2.dat", spacing=SPACING)[:, 0], IQ[:12])
    with pytest.raises(ValueError, match="cannot be listed"):
        xvox.open(server.url, "autc", spacing=SPACING)


@pytest.mark.parametrize("format", ["echoframe", "autc"])
def test_no_anatomy_and_no_zeros_for_a_changed_file(tmp_path, format):
    path = echoframe(tmp_path) if format == "echoframe" else autc(tmp_path) / "bf_part10.dat"
    report = xvox.validate_orientation(tmp_path).to_dict()
    assert (report["format"], report["warnings"]) == (format, ["orientation-absent"])
    da = xvox.open(tmp_path, **({"spacing": SPACING} if format == "autc" else {}))
    os.utime(path, (0, 0))
    with pytest.raises(OSError, match=f"{path.name}.*has changed"):
        da.compute()
