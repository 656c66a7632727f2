import json
import sys

import nibabel
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.volumes import numbered, volume, write_nifti

SERIES = numbered((2, 3, 4, 5), "float32")


@pytest.fixture
def open_with_sidecar(tmp_path):
    """Open a series with volumes 2 s apart, and a sidecar of the given keys or bytes."""

    def open_with_sidecar(keys, values=SERIES, fields=None, **options):
        fields = {"pixdim": [1, 1, 1, 1, 2, 1, 1, 1]} | (fields or {})
        content = keys if isinstance(keys, bytes) else json.dumps(keys).encode()
        (tmp_path / "a.json").write_bytes(content)
        return xvox.open(write_nifti(tmp_path / "a.nii", values, **fields), **options)

    return open_with_sidecar


@pytest.mark.parametrize(
    ("keys", "times", "duration"),
    [
        ({}, [0, 2], 2),
        ({"RepetitionTime": 2, "DelayAfterTrigger": 0.5, "DelayTime": 0.25}, [0.5, 2.5], 1.75),
        ({"VolumeTiming": [1, 8], "FrameAcquisitionDuration": 0.5}, [1, 8], 0.5),
        ({"FrameTimesStart": [0, 30], "FrameDuration": [30, 60]}, [0, 30], 30),
    ],
)
def test_volume_times(open_with_sidecar, keys, times, duration):
    time = open_with_sidecar(keys).time
    assert (time.values.tolist(), time.attrs["volume_acquisition_duration"]) == (times, duration)


def test_pet_frames_keep_their_durations_through_a_selection(open_with_sidecar, tmp_path):
    keys = {"FrameTimesStart": [0, 30, 90], "FrameDuration": [30, 60, 300]}
    open_with_sidecar(keys, numbered((3, 3, 4, 5)))[1:].vox.save(tmp_path / "b.nii")
    saved = json.loads((tmp_path / "b.json").read_text())
    assert (saved["FrameTimesStart"], saved["FrameDuration"]) == ([30, 90], [60, 300])


@pytest.mark.parametrize(
    ("keys", "fields", "dim", "first"),
    [
        ({"SliceTiming": [0, 1, 0.5]}, {}, "k", [0, 1, 0.5]),
        ({"SliceTiming": [0, 1, 0.5], "SliceEncodingDirection": "k-"}, {}, "k", [0.5, 1, 0]),
        ({"SliceTiming": [0, 1, 0, 1]}, {"dim_info": 2 << 4}, "j", [0, 1, 0, 1]),
        ({"SliceTiming": [0, 0.001, 0]}, {"xyzt_units": 2 | 16}, "k", [0, 1, 0]),
    ],
)
def test_slice_times(open_with_sidecar, keys, fields, dim, first):
    stamps = open_with_sidecar(keys, fields=fields).slice_time
    assert stamps.dims == ("time", dim)
    assert_allclose(stamps, np.add.outer([0, 2], first))


def test_slice_times_are_those_that_the_correction_needs(open_with_sidecar):
    ramp = np.add.outer([0, 2.0], [0, 1, 0.5])[..., None, None] + np.zeros(SERIES.shape)
    corrected = xvox.correct_slice_timings(open_with_sidecar({"SliceTiming": [0, 1, 0.5]}, ramp))
    assert_allclose(corrected - corrected.time, 0, atol=1e-12)


@pytest.mark.parametrize(
    ("keys", "cause", "times"),
    [
        ({"SliceTiming": [0, 1]}, "3 slices along k", [0, 2]),
        ({"SliceTiming": [0, 1000, 500]}, "Is it ms", [0, 2]),
        ({"VolumeTiming": [0, 1, 2]}, "has 2 volumes", [0, 2]),
        ({"RepetitionTime": 3}, "sidecar is followed", [0, 3]),
    ],
)
def test_timing_that_contradicts_the_header_gives_a_warning(open_with_sidecar, keys, cause, times):
    with pytest.warns(xvox.XvoxWarning, match=cause):
        da = open_with_sidecar(keys)
    assert "slice_time" not in da.coords
    assert da.time.values.tolist() == times


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("step", ["2", "2.0", "20E-1", '"2.0"'])
def test_a_sidecar_as_other_systems_save_it(open_with_sidecar, encoding, step):
    text = f'{{\r\n\t"repetitiontime": {step},\r\n\t"TaskName": "répit"\r\n}}\r\n'
    da = open_with_sidecar(text.encode(encoding), fields={"pixdim": [1, 1, 1, 1, 0, 1, 1, 1]})
    assert (da.time.values.tolist(), da.attrs["task_name"]) == ([0, 2], "répit")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (b"", "a.json is not valid JSON"),
        ('{"a": "é"}'.encode("latin-1"), "a.json is not valid JSON .*utf-8"),
        ([1], "no JSON object"),
        ({"RepetitionTime": "2,0"}, "RepetitionTime is '2,0'"),
        ({"RepetitionTime": True}, "RepetitionTime is True"),
        ({"RepetitionTime": -2}, "not positive"),
        ({"VolumeTiming": [2, 1]}, "not increasing"),
        ({"VolumeTiming": [-1e308, 1e308]}, "not a list of numbers"),
        ({"SliceTiming": [0, None, 1]}, "SliceTiming"),
        ({"SliceEncodingDirection": "up"}, "SliceEncodingDirection"),
        ({"ConfUSIusAffines": {"world_to_lab": [1]}}, "4x4"),
    ],
)
def test_a_bad_sidecar_names_its_cause_and_can_be_left_out(open_with_sidecar, keys, cause):
    with pytest.raises(ValueError, match=rf"a\.nii.*{cause}.*sidecar=False"):
        open_with_sidecar(keys)
    assert_array_equal(open_with_sidecar(keys, sidecar=False), SERIES)


def test_identifiers_are_left_out_and_unknown_keys_kept(open_with_sidecar):
    attrs = open_with_sidecar(
        {"PatientName": "A^B", "patientID": "7", "EchoTime": 0.03, "Mine": [1]}
    ).attrs
    assert set(attrs) == {"echo_time", "Mine", "sform_code", "affines"}


def test_a_bids_dataset_hands_keys_down(tmp_path):
    (folder := tmp_path / "sub-1" / "func").mkdir(parents=True)
    for name, keys in {
        "dataset_description": {},
        "task-a_bold": {"TaskName": "a", "EchoTime": 1},
        "task-b_bold": {"TaskName": "b"},
        "task-a_T1w": {"FlipAngle": 8},
        "sub-1/func/sub-1_task-a_bold": {"EchoTime": 2},
    }.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(keys))
    attrs = xvox.open(write_nifti(folder / "sub-1_task-a_bold.nii", SERIES)).attrs
    assert [attrs.get(key) for key in ("task_name", "echo_time", "flip_angle")] == ["a", 2, None]


def test_opening_does_not_look_at_every_neighbour(tmp_path):
    for name, keys in {
        "dataset_description.json": {},
        "bold.json": {"FlipAngle": 8, "TaskName": "none"},
        "task-a_bold.JSON": {"TaskName": "a", "EchoTime": 1},
        "sub-0_task-a_bold.json": {"EchoTime": 2},
    }.items():
        (tmp_path / name).write_text(json.dumps(keys))
    path = write_nifti(tmp_path / "sub-0_task-a_run-1_bold.nii", SERIES)

    def count_calls(neighbours):
        for n in range(1, neighbours):
            (tmp_path / f"sub-{n}_task-a_bold.json").touch()
        attrs, calls = xvox.open(path).attrs, []
        assert [attrs[key] for key in ("task_name", "echo_time", "flip_angle")] == ["a", 2, 8]
        sys.setprofile(lambda *event: calls.append(None))
        try:
            xvox.open(path)
        finally:
            sys.setprofile(None)
        return len(calls)

    assert max(count_calls(0), count_calls(300)) + 500 > count_calls(2000)


@pytest.mark.parametrize("name", ["A.NII", "A.NII.GZ", "A.nii"])
def test_companions_in_upper_case_are_read_replaced_and_removed(tmp_path, server, name):
    plain = write_nifti(tmp_path / name.lower().replace("a", "b"), SERIES)
    path = plain.rename(tmp_path / name)
    tables = {"A.JSON": '{"EchoTime": 1}', "A.BVAL": "0 900", "A.BVEC": "0 0\n0 1\n0 0"}
    for file, text in tables.items():
        (tmp_path / file).write_text(text)
    for source in [path, *[f"{server.url}/{name}"] * name.isupper()]:
        da = xvox.open(source).load()
        assert (da.echo_time, da.b_value.values.tolist()) == (1, [0, 900])
        assert {"b_value", "gradient_y"} <= set(da.coords)
    with pytest.raises(FileExistsError, match="would share"):
        da.assign_attrs(echo_time=2).vox.save(tmp_path / "A.Nii.Gz", overwrite=True)
    volume(SERIES[0]).assign_attrs(echo_time=2).vox.save(path, overwrite=True)
    assert xvox.open(path).echo_time == 2
    assert sorted(file.name for file in tmp_path.iterdir()) == ["A.JSON", name]


def test_the_halves_of_a_pair_may_differ_in_case(tmp_path):
    nibabel.save(nibabel.Nifti1Pair(SERIES[0].T, np.eye(4)), tmp_path / "a.hdr")
    (tmp_path / "a.img").rename(tmp_path / "a.IMG")
    for name in ("a.hdr", "a.IMG"):
        assert_array_equal(xvox.open(tmp_path / name, sidecar=False), SERIES[0])


def test_further_axes_take_the_names_that_confusius_gave(open_with_sidecar):
    keys = {"ConfUSIusDim4Name": "angle", "ConfUSIusDim4Coordinates": [-5, 5]}
    assert_array_equal(open_with_sidecar(keys, SERIES[:, None]).sel(angle=5), SERIES[1])


def test_directions_follow_a_reorientation(open_with_sidecar, tmp_path):
    da = open_with_sidecar({"SliceTiming": [0, 1, 0.5], "PhaseEncodingDirection": "j-"})
    da.vox.reorient("IRP").vox.save(tmp_path / "b.nii")
    assert json.loads((tmp_path / "b.json").read_text()) == {
        "RepetitionTime": 2,
        "SliceTiming": [0.5, 1, 0],
        "SliceEncodingDirection": "i",
        "PhaseEncodingDirection": "k",
    }


def test_a_resampled_series_loses_what_was_tied_to_its_slices(open_with_sidecar, tmp_path):
    da = open_with_sidecar({"SliceTiming": [0, 1, 0.5], "PhaseEncodingDirection": "j-"})
    da.vox.resample(spacing=(1, 1, 1)).vox.save(tmp_path / "b.nii")
    assert json.loads((tmp_path / "b.json").read_text()) == {"RepetitionTime": 2}


@pytest.mark.parametrize("form", ["auto", "qform"])
def test_a_file_by_confusius_matches_its_record(shared, form):
    entries = json.loads((shared / "voxeldata" / "expected.json").read_text())["entries"]
    ours = {e["options"].get("coordinate_affine", "auto"): e for e in entries if "nii" in e["file"]}
    assert set(ours) == {"auto", "qform"}
    expected = ours[form]["result"]
    da = xvox.open(shared / "voxeldata" / ours[form]["file"], **ours[form]["options"])
    found = [da.name, list(da.dims), list(da.shape), da.dtype, da.vox.affine.units, da.values.sum()]
    assert found == [expected[key] for key in ("name", "dims", "shape", "dtype", "units", "sum")]
    assert da.values.ravel() @ np.arange(1, da.size + 1) == expected["weighted_sum"]
    assert_allclose(da.vox.affine.voxel_to_world, expected["voxel_to_world"], atol=1e-5)
    affines = da.attrs.pop("affines")
    assert (da.attrs, set(affines)) == (expected["attrs"], set(expected["affines"]))
    for name, matrix in expected["affines"].items():
        assert_allclose(affines[name], matrix, atol=1e-5)
    assert set(da.coords) == {*expected["coords"], *"zyx"}
    for name, stated in expected["coords"].items():
        assert (list(da[name].dims), da[name].values.tolist()) == (stated["dims"], stated["values"])
        assert stated["attrs"].items() <= da[name].attrs.items()
