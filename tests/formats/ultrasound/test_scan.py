"""Iconeus SCAN files, written with h5py and struct, against the format's formulas."""

import os
import pickle
import struct

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support import ultrasound as made
from support.volumes import dense_world, numbered, world_of
from xvox.model.meaning import is_intensities

SWEEP = numbered((4, 3, 2, 6, 5), "float64")
POSES = [[1e-3, 2e-3, 3e-3, 0.1, -0.2, 0.3], [0, 4e-3, 0, 0, 0, 1], [-1e-3, 0, 0, 0.5, 0.4, -2]]


def pose_matrix(x, y, z, *angles):
    matrix = np.eye(4)
    for (a, b), angle in zip([(1, 2), (2, 0), (0, 1)], angles, strict=True):
        turn = np.eye(4)
        turn[[a, a, b, b], [a, b, a, b]] = (
            np.cos(angle),
            -np.sin(angle),
            np.sin(angle),
            np.cos(angle),
        )
        matrix = turn @ matrix
    matrix[:3, 3] = x, y, z
    return matrix


TO_LAB = np.array([pose_matrix(*pose) for pose in POSES])


def version1(path, change=None, blocks=2):
    fields = made.scan1_fields(SWEEP, "4DscanCustom", TO_LAB, blocks)
    return made.write_hdf5(path / "one.scan", fields | (change or {}))


def version2(path, values=SWEEP[None], **options):
    options = {"poses": POSES[: values.shape[2]]} | options
    (path / "two.scan").write_bytes(made.scan2_bytes(values, **options))
    return path / "two.scan"


def voxel_to_probe(write):
    if write is version1:
        return made.VOXELS_TO_PROBE @ made.TO_VOXEL
    dx, dy, dz = made.STEPS
    near = made.NEAR_MM / 1000
    return np.array([[0, 0, dx, -2 * dx], [dy, 0, 0, -dy / 2], [0, -dz, 0, -near], [0, 0, 0, 1]])


@pytest.fixture(params=[version1, version2])
def write(request):
    return request.param


def test_it_opens_in_the_first_poses_probe_space_and_leads_to_the_lab(write, tmp_path):
    da, to_probe = xvox.open(write(tmp_path)), voxel_to_probe(write)
    xvox.validate_voxeldata(da)
    assert (da.name, da.dims) == ("run é", ("time", "pose", "k", "j", "i"))
    assert_array_equal(pickle.loads(pickle.dumps(da)), SWEEP)
    assert_allclose(world_of(da)[0], dense_world((2, 6, 5), made.TO_WORLD @ to_probe), atol=1e-12)
    assert da.attrs["affines"]["world_to_lab"].shape == (3, 4, 4)
    for pose, to_lab in enumerate(TO_LAB):
        in_lab = da.isel(pose=pose).vox.affine.apply("world_to_lab")
        expected = dense_world((2, 6, 5), made.TO_WORLD @ to_lab @ to_probe)
        assert_allclose(world_of(in_lab), expected, atol=1e-9)


@pytest.mark.parametrize("kind", ["hdf5", "binary"])
def test_a_bps_file_leads_to_the_brain_in_unknown_units(write, tmp_path, kind):
    to_lab, bps = (
        pose_matrix(1e-3, 0, 2e-3, 1, 2, 3) @ np.diag([4e-3] * 3 + [1]),
        tmp_path / "a.bps",
    )
    if kind == "hdf5":
        made.write_hdf5(bps, {"BrainToLab": to_lab})
    else:
        bps.write_bytes(b"bps_" + bytes(8) + to_lab.astype("<f8").tobytes())
    path = write(tmp_path)
    da = xvox.open(path, bps_path=bps).vox.affine.apply("world_to_brain")
    expected = np.linalg.inv(to_lab) @ TO_LAB @ voxel_to_probe(write)
    assert_allclose(da.vox.affine.voxel_to_world, expected, atol=1e-9)
    assert da.vox.affine.units is None
    bps.write_bytes(bps.read_bytes()[:100])
    with pytest.raises(ValueError, match=r"a\.bps.*cut short"):
        xvox.open(path, bps_path=bps)


@pytest.fixture(scope="module")
def sweeps(tmp_path_factory):
    paths = [version1(tmp_path_factory.mktemp("scan"), blocks=blocks) for blocks in (1, 2, 4)]
    return [xvox.open(path).data for path in (*paths, version2(paths[0].parent))]


@pytest.mark.slow
@settings(max_examples=20)
@given(st.tuples(*(st.slices(size) for size in SWEEP.shape)))
def test_any_crop(sweeps, cuts):
    for lazy in sweeps:
        assert_array_equal(lazy[cuts].compute(scheduler="sync"), SWEEP[cuts])


def test_over_http_opening_reads_the_header_and_a_crop_its_own_bytes(server):
    values = numbered((2, 40, 2, 1, 90, 128), "float64")
    version2(server.root, values)
    da = xvox.open(f"{server.url}/two.scan")
    assert (before := da.vox.network.total_bytes) < values.nbytes / 50
    assert_array_equal(da[1, ::20, 0], values[1, ::20, 0])
    assert da.vox.network.total_bytes - before == values[1, ::20, 0].nbytes


def test_by_content_and_with_no_anatomy(write, tmp_path, gpu):
    path = write(tmp_path).rename(tmp_path / "unnamed")
    report, da = xvox.validate_orientation(path).to_dict(), xvox.open(path)
    assert (report["format"], report["axes"]) == ("scan", {})
    assert report["warnings"] == ["orientation-absent"]
    assert da.vox.validate_orientation().to_dict() == report
    with da.isel(pose=0).vox.render("mip", size=(32, 32), annotations=False) as view:
        assert view.snapshot()[..., :3].any()


def test_a_file_that_has_changed_is_an_error(write, tmp_path):
    da = xvox.open(path := write(tmp_path))
    os.utime(path, (0, 0))
    with pytest.raises(OSError, match=f"{path.name}.*has changed"):
        da.compute()


def test_rotations_with_few_digits_give_one_voxel_size(tmp_path):
    da = xvox.open(version1(tmp_path, {"acqMetaData/probeToLab": TO_LAB.round(5)}))
    xvox.validate_voxeldata(da)
    expected = made.TO_WORLD @ TO_LAB @ voxel_to_probe(version1)
    assert_allclose(
        da.vox.affine.apply("world_to_lab").vox.affine.voxel_to_world, expected, 0, 1e-4
    )


@pytest.mark.parametrize("mode", ["2Dscan", "4DscanRCA", "3Dscan", "3DscanRCA"])
@pytest.mark.parametrize("squeezed", [False, True])
def test_other_modes_of_version_1(tmp_path, mode, squeezed):
    kept = {"3Dscan": np.s_[:1], "3DscanRCA": np.s_[:1, :1]}.get(mode, np.s_[:, :1])
    values = SWEEP[kept].astype(">f4")
    fields = made.scan1_fields(values, mode, TO_LAB[: values.shape[1]])
    if squeezed:
        fields |= {"Data": fields["Data"].squeeze(), "acqMetaData/acquisitionMode": f"{mode}\r\n"}
    da = xvox.open(made.write_hdf5(tmp_path / "a.scan", fields))
    assert (da.dtype, "time" in da.dims) == (np.float32, mode[0] != "3")
    assert_array_equal(da, values.squeeze())


def test_timestamps_keep_the_clocks_start_and_slices_with_jitter_stay_in_their_volume(tmp_path):
    times = np.array([[5.0, 5.5], [6.1, 6.5], [7.6, 7], [8, 8.5]])
    da = xvox.open(version2(tmp_path, SWEEP[None, :, :1], times=times))
    xvox.validate_voxeldata(da)
    assert_array_equal(da.slice_time, times)
    assert_array_equal(da.time, times.max(axis=1))
    assert da.slice_time.volume_acquisition_duration == made.WINDOW
    assert da.time.volume_acquisition_duration == pytest.approx(0.6 + made.WINDOW)


@pytest.mark.parametrize("stamp", [0.0, np.nan, np.inf])
def test_unusable_timestamps_leave_the_voxels_readable(tmp_path, stamp):
    with pytest.warns(xvox.XvoxWarning, match="unusable timestamps"):
        da = xvox.open(version1(tmp_path, {"acqMetaData/time": np.full(12, stamp)}))
    xvox.validate_voxeldata(da)
    assert (da.time.units, da.time.values[:, 2].tolist()) == ("unknown", [0, 1, 2, 3])


def test_what_is_assumed_is_said(tmp_path):
    with pytest.warns(xvox.XvoxWarning, match="no integration window.* 1 s"):
        xvox.open(version2(tmp_path, window=0))
    with pytest.warns(xvox.XvoxWarning, match="phased array"):
        xvox.open(version2(tmp_path, probe=3))


def test_the_settings_of_several_filters_are_all_kept(tmp_path):
    filters = [(2, struct.pack("<2f12x", low, low + 4)) for low in (1, 5)]
    filters.append((0, struct.pack("<Id2f", 2, 0.5, 20, 80)))
    da = xvox.open(version2(tmp_path, np.stack([SWEEP] * 3), filters=filters))
    part = da.isel(dim6=[2, 1])
    assert_array_equal([part.velocity_min, part.velocity_max], [[np.nan, 5], [np.nan, 9]])
    assert da.attrs["butterworth_high_cutoff"] == 80
    assert "velocity_min" not in da.attrs
    assert is_intensities(part)
    assert (da.device_serial_number, da.iconeus_hardware) == ("SN1", "plain")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"Data": None}, "lacks Data"),
        ({"Data": SWEEP}, "its Data has the shape"),
        ({"acqMetaData/acquisitionMode": "5Dscan"}, "its mode is '5Dscan'"),
        ({"acqMetaData/imgDim/npose": 1.5}, "npose is .*not a count"),
        ({"acqMetaData/time": np.arange(11)}, "its timestamps have the shape"),
        ({"acqMetaData/time": np.zeros((3, 4))}, "its timestamps have the shape"),
        ({"acqMetaData/probeToLab": TO_LAB[:2]}, "has 2 matrices, not 3"),
        ({"acqMetaData/probeToLab": TO_LAB.swapaxes(1, 2)}, "last row"),
        ({"acqMetaData/probeToLab": TO_LAB * [2, 2, 2, 1]}, "stretches"),
        ({"acqMetaData/voxelsToProbe": np.diag([1, 0, 1, 1])}, "singular"),
        ({"acqMetaData/voxelsToProbe": None}, "no numbers at acqMetaData/voxelsToProbe"),
    ],
)
def test_version_1_that_contradicts_itself(tmp_path, change, cause):
    with pytest.raises(ValueError, match=rf"one\.scan.*{cause}"):
        xvox.open(version1(tmp_path, change))


@pytest.mark.parametrize("chunks", [None, (1, 1, 1, 6, 2, 5)])
def test_voxels_that_were_never_written_are_not_zeros(tmp_path, chunks):
    with h5py.File(path := version1(tmp_path, {"Data": None}), "a") as top:
        data = top.create_dataset("Data", (2, 3, 2, 6, 2, 5), "f8", chunks=chunks)
        if chunks:
            data[0] = 1
    with pytest.raises(ValueError, match="never written in full"):
        xvox.open(path)


@pytest.mark.parametrize(
    ("offset", "value", "cause"),
    [
        (32, 2**40, "limits are 64 MiB"),
        (32, 300, "runs past its header"),
        (40, 8, "8 bytes of voxels"),
        (92, 4, "bytes of voxels"),
        (92, 0, "its shape is"),
        (116, 2**63, "its shape is"),
    ],
)
def test_version_2_that_contradicts_itself(tmp_path, offset, value, cause):
    data = bytearray((path := version2(tmp_path)).read_bytes())
    struct.pack_into("<Q", data, offset, value)
    path.write_bytes(data)
    with pytest.raises(ValueError, match=rf"two\.scan.*{cause}"):
        xvox.open(path)


def test_version_2_with_an_unstated_payload_size_or_a_wild_pose(tmp_path):
    data = (path := version2(tmp_path)).read_bytes()
    path.write_bytes(data[:40] + bytes(8) + data[48:])
    assert_array_equal(xvox.open(path), SWEEP)
    with pytest.raises(ValueError, match="translation of 1 m"):
        xvox.open(version2(tmp_path, poses=np.ones((3, 6))))


def test_truncated_empty_and_mislabelled(write, tmp_path):
    data = (path := write(tmp_path)).read_bytes()
    cases = {
        data[:-1]: "cut short",
        data[:100]: "cut short",
        b"": "empty",
        b"x" * 999: "not a SCAN",
    }
    for content, cause in cases.items():
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"{path.name}.*{cause}"):
            xvox.open(path)
