"""The reader never silently joins slices of different volumes into one."""

import shutil

import numpy as np
import pytest
from pydicom import dcmread

import xvox
from support.dicom import image, write


def write_slices(folder, pairs, tags=lambda t, z: {}):
    """Every slice of volume t is filled with the value t."""
    for t, z in pairs:
        own = {"InstanceNumber": 4 * t + z + 1} | tags(t, z)
        write(folder / f"{t}-{z}.dcm", image(np.full((4, 6), t, "int16"), (0, 0, z), **own))
    return folder


def held(folder, **options):
    return xvox.open(folder, **options).values[..., 0, 0].tolist()


WHOLE = [(t, z) for t in range(3) for z in range(4)]
NUMBERING = ["TemporalPositionIdentifier", "AcquisitionNumber", "EchoTime", "InversionTime"]


@pytest.mark.parametrize("tag", [*NUMBERING, "DiffusionBValue"])
def test_equal_losses_at_every_position_leave_separate_images(tmp_path, tag):
    write_slices(tmp_path, WHOLE[2:-2], lambda t, z: {tag: 10 * t + 10})
    with pytest.raises(ValueError, match="holds 3 DICOM images"):
        xvox.open(tmp_path)
    assert [held(tmp_path, image=f"1.{n}") for n in (1, 2, 3)] == [[1] * 4, [0] * 2, [2] * 2]


@pytest.mark.parametrize(
    ("pairs", "tags", "cause"),
    [
        (WHOLE[2:6], lambda t, z: {"EchoTime": 10 + t}, "differ in echo time"),
        (WHOLE[2:6], lambda t, z: {"ImageType": ["ORIGINAL", "PRIMARY", "MP"[t]]}, "component"),
        (WHOLE[2:6], lambda t, z: {"TemporalPositionIdentifier": t}, "differ in temporal"),
        (WHOLE[2:-2], lambda t, z: {"AcquisitionTime": f"12000{t}"}, "one acquisition time"),
        (WHOLE[2:-2], lambda t, z: {"TriggerTime": 50 * t}, "one trigger time"),
        (WHOLE[2:-2], lambda t, z: {}, "instance numbers jump back"),
        (WHOLE[:2] + WHOLE[6:], lambda t, z: {}, "instance numbers run differently"),
    ],
)
def test_weaker_signs_give_a_warning(tmp_path, pairs, tags, cause):
    with pytest.warns(xvox.XvoxWarning, match=f"may be mixed in one: .*{cause}"):
        xvox.open(write_slices(tmp_path, pairs, tags))


def test_halves_of_two_real_volumes_give_a_warning(shared, tmp_path):
    files = (shared / "corpus/dicom/mr_4d_ge").iterdir()
    for file in sorted(files, key=lambda file: dcmread(file).InstanceNumber)[2:6]:
        shutil.copy(file, tmp_path)
    with pytest.warns(xvox.XvoxWarning, match="instance numbers jump back"):
        xvox.open(tmp_path)


@pytest.mark.parametrize(
    "tags",
    [
        lambda t, z: {"AcquisitionNumber": 2 * t + z // 2},
        lambda t, z: {"AcquisitionNumber": z, "TriggerTime": t * (50 + z)},
        lambda t, z: {"AcquisitionTime": f"1200{(4 * t + z) // 3:02}"},
        lambda t, z: {"InstanceNumber": 4 * t + [1, 3, 2, 4][z]},
        lambda t, z: {"InstanceNumber": 3 * z + t},
    ],
)
def test_slabs_and_slices_acquired_in_turn_are_whole_volumes(tmp_path, tags):
    assert held(write_slices(tmp_path, WHOLE, tags)) == [[t] * 4 for t in range(3)]


def write_slabs(folder, numbers, times, **tags):
    """Write one volume, with a slab for each time."""
    for z, number in enumerate(numbers):
        slab = z * len(times) // len(numbers)
        own = {"InstanceNumber": number, "AcquisitionNumber": slab, "AcquisitionTime": times[slab]}
        write(folder / f"{z}.dcm", image(np.full((4, 6), z, "int16"), (0, 0, z), **own, **tags))
    return folder


@pytest.mark.parametrize(
    ("numbers", "times", "cause"),
    [
        ([1, 2, 3, 10, 11, 12], ["120000", "120005"], "skip from 3 to 10"),
        ([12, 11, 10, 3, 2, 1], ["120005", "120000"], "skip from 3 to 10"),
        ([1, 2, 3, 4, 5, 6], ["120000", "121000"], "10 minutes apart"),
    ],
)
def test_halves_of_two_acquisitions_give_a_warning(tmp_path, numbers, times, cause):
    with pytest.warns(xvox.XvoxWarning, match=f"may be mixed in one: .*{cause}"):
        xvox.open(write_slabs(tmp_path, numbers, times))


@pytest.mark.parametrize(
    ("numbers", "times", "modality"),
    [
        ([1, 2, 3, 4, 5, 6], ["120000", "120045"], "CT"),
        ([1, 2, 3, 4, 5, 6], ["235959", "000001"], "CT"),
        ([1, 2, 3, 1, 2, 3], ["120000", "120003"], "CT"),
        ([1, 2, 21, 22, 41, 42], ["120000", "120006", "120012"], "CT"),
        ([1, 2, 3, 4, 5, 6], ["120000", "120500"], "MR"),
        ([1, 2, 3, 4, 5, 6], ["120000", "122000"], "PT"),
    ],
)
def test_slabs_steps_and_beds_of_one_scan_are_one_volume(tmp_path, numbers, times, modality):
    assert held(write_slabs(tmp_path, numbers, times, Modality=modality)) == list(range(6))


@pytest.mark.parametrize("tag", ["InversionTime", "FlipAngle", "KVP"])
def test_settings_tell_volumes_apart_and_are_no_times(tmp_path, tag):
    def tags(t, z):
        return {tag: [10, 50, 90][t], "AcquisitionTime": f"12000{(t + z) % 3}"}

    da = xvox.open(write_slices(tmp_path, WHOLE, tags))
    assert (da.dims[0], held(tmp_path)) == ("volume", [[t] * 4 for t in range(3)])
    if tag == "InversionTime":
        assert da.inversion_time.values.tolist() == [10, 50, 90]


def test_pet_frames_follow_their_reference_times(tmp_path):
    def tags(t, z):
        falling = {"InstanceNumber": 12 - 4 * t - z, "AcquisitionTime": "120000"}
        return {"FrameReferenceTime": [5000, 20000, 60000][t], **falling}

    da = xvox.open(write_slices(tmp_path, WHOLE, tags))
    xvox.validate_voxeldata(da)
    assert (da.time.values.tolist(), da.values[:, 0, 0, 0].tolist()) == ([5, 20, 60], [0, 1, 2])


@pytest.mark.parametrize("tag", ["FrameOfReferenceUID", "StudyInstanceUID"])
def test_positions_compare_only_within_a_frame_of_reference(tmp_path, tag):
    two = write_slices(tmp_path / "a", WHOLE[:2] + WHOLE[6:8], lambda t, z: {tag: f"1.9.{t}"})
    assert [held(two, image=name) for name in ("1.1", "1.2")] == [[0, 0], [1, 1]]
    with pytest.warns(xvox.XvoxWarning, match=f"{tag}.* of its own"):
        assert (
            held(write_slices(tmp_path / "b", WHOLE[:4], lambda t, z: {tag: f"1.9.{z}"})) == [0] * 4
        )
