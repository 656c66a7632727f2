"""The times of volumes and slices, the lengths of frames, and spin labelling."""

import gzip
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import xvox
from support.dicom import add_private, enhanced, item, mosaic_of, write, write_run
from support.volumes import affine

EPI = {"ScanningSequence": "EP", "RepetitionTime": 2000}
INTERLEAVED = np.array([0, 1, 0.5, 1.5])


def open_checked(source, order=None):
    da = xvox.open(source)
    xvox.validate_voxeldata(da)
    assert da.values[:, -1, 0, 0].tolist() == (order or list(range(len(da))))
    return da


@pytest.mark.parametrize(
    ("dates", "times", "expected"),
    [
        ([None] * 3, ["235958", "000000", "000003"], [0, 2, 5]),
        ([None] * 3, ["000000", "000001", "000003"], [0, 1, 3]),
        ([None] * 3, ["11", "1130", "113001.5"], [0, 1800, 1801.5]),
        (["20201231", "20210101", "20210103"], ["1200", "12", "11"], [0, 86400, 255600]),
        (["20200101"] * 3, ["01", "02", "20"], [0, 3600, 68400]),
        (["19000101"] * 3, ["235959", "000000", "000002"], [0, 1, 3]),
        (["20200101", None, "20200102"], ["235959", "000000", "000002"], [0, 1, 3]),
    ],
)
def test_dates_midnight_and_short_times(tmp_path, dates, times, expected):
    each = lambda n, k: {"AcquisitionDate": dates[n], "AcquisitionTime": times[n]}  # noqa: E731
    assert open_checked(write_run(tmp_path, 3, 2, each)).time.values.tolist() == expected


def test_dates_and_zones_beat_instance_numbers(tmp_path):
    stamps = ["20201025024500+0200", "202010250215+0100", "2020102601+0100"]
    each = lambda n, k: {"AcquisitionDateTime": stamps[n], "InstanceNumber": 9 - 2 * n + k}  # noqa: E731
    assert open_checked(write_run(tmp_path, 3, 2, each)).time.values.tolist() == [0, 1800, 83700]


def test_a_clock_of_whole_seconds_does_not_make_a_run_uneven(tmp_path):
    each = lambda n, k: {"AcquisitionTime": f"1200{int(2.5 * n + 0.6 * k):02}"}  # noqa: E731
    da = open_checked(write_run(tmp_path, 4, 4, each, **EPI | {"RepetitionTime": 2500}))
    assert da.time.values.tolist() == [0, 2.5, 5, 7.5]
    assert "slice_time" not in da.coords


def ge(delay, timer=0.0, protocol=""):
    return [
        (0x43, "GEMS_PARM_01", 0x7C, "FL", delay),
        (0x21, "GEMS_RELA_01", 0x5E, "DS", f"{timer:.4f}"),
        (0x25, "GEMS_SERS_01", 0x1B, "OB", bytes(4) + gzip.compress(protocol.encode())),
    ]


def ge_timer(n, k, ticks=1):
    """The timer misses some slices of the first volume."""
    return {"private": ge(0.033, ticks * (0.0023 + 2.033 * n + INTERLEAVED[k]) * (n > 0 or k < 2))}


@pytest.mark.parametrize(
    ("each", "step"),
    [
        (lambda n, k: {"AcquisitionTime": f"1200{2 * n + INTERLEAVED[k]:05.2f}"}, 2),
        (lambda n, k: {"TriggerTime": 100 + 2015 * n + 1000 * INTERLEAVED[k]}, 2.015),
        (ge_timer, 2.033),
        (lambda n, k: ge_timer(n, k, 10**4), 2.033),
        (lambda n, k: {"private": ge(3, 0, 'NOSLC "4"\nSLICEORDER "1"\n')}, 5),
    ],
)
def test_slice_times_and_pauses_reach_the_sidecar(tmp_path, each, step):
    da = open_checked(write_run(tmp_path / "run", 3, 4, each, **EPI))
    assert_allclose(da.slice_time, step * np.arange(3)[:, None] + INTERLEAVED, atol=1e-6)
    da.vox.save(tmp_path / "a.nii")
    keys = json.loads((tmp_path / "a.json").read_text())
    assert_allclose([keys["RepetitionTime"], *keys["SliceTiming"]], [step, *INTERLEAVED])


def test_slice_timing_is_corrected(tmp_path):
    each = lambda n, k: {"AcquisitionTime": f"1200{2 * n + INTERLEAVED[k]:05.2f}"}  # noqa: E731
    corrected = xvox.correct_slice_timings(open_checked(write_run(tmp_path, 3, 4, each, **EPI)))
    assert_allclose(corrected[..., 0, 0], np.arange(3)[:, None] - INTERLEAVED / 2, atol=1e-6)


def test_uneven_slices_keep_their_times(tmp_path):
    def each(n, k):
        time = f"1200{2 * n + INTERLEAVED[k]:05.2f}"
        return {"AcquisitionTime": time, "ImagePositionPatient": [0, 0, [0, 2, 4.7, 6][k]]}

    with pytest.warns(xvox.XvoxWarning, match="unevenly"):
        da = xvox.open(write_run(tmp_path, 3, 4, each, **EPI))
    corrected = xvox.correct_slice_timings(da)
    assert_allclose(corrected[..., 0, 0, 0], np.arange(3)[:, None] - INTERLEAVED / 2, atol=1e-6)
    xvox.validate_voxeldata(corrected.vox.resample())


@pytest.mark.parametrize("first", [[0, 1000, 500, 1500], [0, 86397492.5, 140, 9], [0, 9, 18, 27]])
def test_a_mosaic_has_the_slice_times_that_its_later_volumes_agree_on(tmp_path, first):
    for n in range(3):
        csa = {
            "MosaicRefAcqTimes": (
                b"FD",
                1000 * INTERLEAVED + [0, 2.5 * (n - 1), 0, 0] if n else first,
            )
        }
        write(tmp_path / f"{n}.dcm", mosaic_of(4, csa, AcquisitionNumber=n, **EPI))
    da = xvox.open(tmp_path)
    xvox.validate_voxeldata(da)
    assert_allclose(da.slice_time - da.time, [INTERLEAVED] * 3)


@pytest.mark.parametrize(
    "each",
    [
        lambda n, k: {"AcquisitionTime": f"1200{10 * k + n + 0.1:04.1f}"},
        lambda n, k: {"TriggerTime": 40 * n + k, "ScanOptions": "CG"},
        lambda n, k: {"TriggerTime": 2000 * n + k, "ParallelReductionFactorOutOfPlane": 2},
        lambda n, k: {"TriggerTime": 2000 * n + k, "MRAcquisitionType": "3D"},
    ],
)
def test_times_that_are_not_those_of_slices_in_a_volume_are_left_out(tmp_path, each):
    assert "slice_time" not in open_checked(write_run(tmp_path, 3, 4, each, **EPI)).coords


def frames(tmp_path, each, count=3, **tags):
    """Two slices for each volume, stored from the last volume to the first."""
    volumes = np.arange(count)[::-1].repeat(2)
    values = np.broadcast_to(volumes[:, None, None], (2 * count, 4, 6)).astype("int16")
    dataset = enhanced(values, affine(), [0, 1] * count, lambda n: each(volumes[n], n % 2), **tags)
    return write(tmp_path / "a.dcm", dataset)


@pytest.mark.parametrize(
    ("planar", "times", "units"),
    [("YES", [0, 3, 6], "s"), (None, [0, 3, 6], "s"), ("NO", [0, 1, 2], "unknown")],
)
def test_the_repetition_time_of_enhanced_frames(tmp_path, planar, times, units):
    def each(n, k):
        return {
            "FrameContentSequence": {"TemporalPositionIndex": int(n) + 1},
            "MRTimingAndRelatedParametersSequence": {"RepetitionTime": 3000},
        }

    da = open_checked(frames(tmp_path, each, EchoPlanarPulseSequence=planar))
    assert (da.time.values.tolist(), da.time.units) == (times, units)


def test_time_offsets_alone_sort_the_frames(tmp_path):
    each = lambda n, k: {"TemporalPositionSequence": {"TemporalPositionTimeOffset": [0, 5, 20][n]}}  # noqa: E731
    assert open_checked(frames(tmp_path, each)).time.values.tolist() == [0, 5, 20]


STARTS, LENGTHS = np.array([0, 10, 70]), np.array([10, 60, 300])


@pytest.mark.parametrize(
    "stamp",
    [
        lambda n: {"AcquisitionTime": ["120000", "120010", "120110"][n], "FrameReferenceTime": n},
        lambda n: {"FrameReferenceTime": 1000 * STARTS[n]},
        lambda n: {"FrameReferenceTime": 1000 * (STARTS[n] + LENGTHS[n] / 2)},
    ],
)
def test_each_pet_frame_has_its_start_and_length(tmp_path, stamp):
    each = lambda n, k: {"ActualFrameDuration": int(1000 * LENGTHS[n]), **stamp(n)}  # noqa: E731
    da = open_checked(write_run(tmp_path / "run", 3, 2, each, Modality="PT"))
    da.isel(time=slice(1, None)).vox.save(tmp_path / "a.nii")
    keys = json.loads((tmp_path / "a.json").read_text())
    assert (keys["FrameTimesStart"], keys["FrameDuration"]) == ([10, 70], [60, 300])


def test_enhanced_pet_frames_have_their_lengths(tmp_path):
    def each(n, k):
        start = "20200101" + ["120000", "120010", "120110"][n]
        length = 1000.0 * LENGTHS[n]
        return {
            "FrameContentSequence": {
                "FrameAcquisitionDateTime": start,
                "FrameAcquisitionDuration": length,
            }
        }

    da = open_checked(frames(tmp_path, each, Modality="PT"))
    assert_allclose([da.time, da.frame_duration], [STARTS, LENGTHS])


def test_spin_labelling_with_times_is_a_time_series(tmp_path):
    def each(n, k):
        return {
            "FrameContentSequence": {"FrameAcquisitionDateTime": f"2020010112000{4 * n}.{k}"},
            "MRArterialSpinLabelingSequence": {
                "ASLContext": ["M_ZERO_SCAN", "LABEL", "CONTROL"][n]
            },
        }

    da = open_checked(frames(tmp_path, each))
    assert da.asl_context.values.tolist() == ["m0scan", "label", "control"]
    assert_allclose(da.slice_time, [[0, 0.1], [4, 4.1], [8, 8.1]])


PHILIPS = (0x2005, "Philips MR Imaging DD 005")


def test_labels_and_controls_are_not_mixed_however_they_are_numbered(tmp_path):
    def each(n, k):
        return {
            "TemporalPositionIdentifier": n // 2 + 1,
            "InstanceNumber": 4 * k + (n ^ k % 2),
            "private": [(*PHILIPS, 0x29, "CS", ["CONTROL", "LABEL"][n % 2])],
        }

    da = open_checked(write_run(tmp_path, 4, 3, each, **EPI))
    assert (da.values == np.arange(4)[:, None, None, None]).all()
    assert (da.dims[0], da.asl_context.values.tolist()) == ("volume", ["control", "label"] * 2)


def test_philips_states_the_context_of_enhanced_frames_privately(tmp_path):
    dataset = enhanced(
        np.ones((2, 4, 6), "i2"), affine(), [0, 0], ImageType=["ORIGINAL", "PERFUSION"]
    )
    for frame, context in zip(
        dataset.PerFrameFunctionalGroupsSequence, ("LBL", "CTL"), strict=True
    ):
        own = add_private(item(), (*PHILIPS, 0x29, "CS", context))
        add_private(frame, (*PHILIPS, 0x0F, "SQ", [own]))
    da = xvox.open(write(tmp_path / "a", dataset))
    assert da.asl_context.values.tolist() == ["label", "control"]


def test_a_real_mosaic_has_the_slice_times_of_its_private_header(shared):
    from nibabel.nicom import csareader
    from pydicom import dcmread

    folder = shared / "corpus/dicom/mosaic_axial_descending"
    first = min(map(dcmread, folder.iterdir()), key=lambda file: file.InstanceNumber)
    stated = csareader.get_csa_header(first)["tags"]["MosaicRefAcqTimes"]["items"]
    assert_allclose(
        1000 * xvox.open(folder).slice_time.values.reshape(-1, len(stated))[0], stated, atol=1e-3
    )
