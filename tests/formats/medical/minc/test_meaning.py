"""A MINC file states what its values and volumes mean."""

import pickle

import h5py
import nibabel
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.minc import dimensions_of, write_minc1, write_minc2
from support.volumes import affine, numbered
from xvox.model.meaning import is_intensities
from xvox.model.vectors import find_component_dim

PLAIN = dimensions_of(affine())
SERIES = numbered((3, 3, 4, 5), "float32")
ATLAS = np.kron(np.arange(48).reshape(4, 3, 4) * 3, np.ones((4, 4, 4)))
DIRECTIONS = np.array([[0, 0, 0], [0.36, 0.48, 0.8], [-0.8, 0.36, 0.48]])


@pytest.fixture(params=[write_minc1, write_minc2])
def write(request, tmp_path):
    return lambda *arguments, name="a.mnc", **options: request.param(
        tmp_path / name, *arguments, **options
    )


def history(*programs):
    return {"history": "".join(f"Mon Jan 1 2024>>> /opt/{name} a b\n" for name in programs)}


def pack(values, dtype):
    """Scale each slice to the whole range of the dtype, as MINC's tools do."""
    low, high, limits = values.min((1, 2)), values.max((1, 2)), np.iinfo(dtype)
    shares = (values.T - low) / (high - low)
    return np.rint(limits.min + shares.T * (limits.max - limits.min)).astype(dtype), (low, high)


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
@pytest.mark.parametrize("info", [{}, {"study": {"modality": "label"}}])
def test_scaled_labels_are_whole_whether_or_not_they_are_marked(write, dtype, info):
    stored, scales = pack(ATLAS, dtype)
    path = write(stored, PLAIN, scales, info=info)
    assert not np.array_equal(nibabel.load(path).get_fdata(), ATLAS)
    da = pickle.loads(pickle.dumps(xvox.open(path)))
    assert_array_equal(da[5, 3, 9], ATLAS[5, 3, 9])
    assert_array_equal(da, ATLAS)
    assert da.vox.is_labels == bool(info)


@pytest.mark.parametrize("kind", ["noise", "whole noise", "flat fractions"])
def test_other_scaled_values_are_not_rounded(write, kind):
    noise = np.random.default_rng(0).random(ATLAS.shape) * 100
    values = {"noise": noise, "whole noise": noise.round(), "flat fractions": ATLAS / 2}[kind]
    values[:, 0, :2] = 0, 100
    stored, scales = pack(values, "uint8")
    assert_allclose(xvox.open(write(stored, PLAIN, scales)), stored * (100 / 255), 1e-6)


def test_an_enumeration_names_its_labels_and_is_not_scaled(tmp_path):
    names = h5py.enum_dtype({"white": 2, "hippocampus": 17}, "u1")
    values = np.resize([2, 17], (3, 4, 5)).astype(names)
    da = xvox.open(write_minc2(tmp_path / "a.mnc", values, PLAIN, (0, 1)))
    assert (da.vox.is_labels, da.dtype.metadata) == (True, None)
    assert_array_equal(da, values)
    assert da.attrs["image-label"]["properties"] == [
        {"label-value": 2, "name": "white"},
        {"label-value": 17, "name": "hippocampus"},
    ]


def test_the_class_of_the_file_marks_labels(write):
    assert xvox.open(write(ATLAS.astype("u1"), PLAIN, top={"class": "label__"})).vox.is_labels


@pytest.mark.parametrize(
    ("modality", "programs", "meanings"),
    [
        ("CT___", [], (True, False)),
        ("MRI__", ["dcm2mnc", "mincconvert"], (True, False)),
        ("MRI__", ["dcm2mnc", "minccalc"], (False, False)),
        ("label", ["rawtominc"], (False, True)),
        ("label", ["rawtominc", "mincblur"], (False, False)),
        ("", [], (False, False)),
    ],
)
def test_the_modality_counts_until_a_program_computes(write, modality, programs, meanings):
    info = {"study": {"modality": modality or "_"}}
    da = xvox.open(
        write(ATLAS.astype("i2"), PLAIN, info=info, top=history("mincreshape", *programs))
    )
    assert (is_intensities(da), da.vox.is_labels) == meanings


def test_the_unit_of_the_values_is_kept(tmp_path):
    with h5py.File(write_minc2(path := tmp_path / "a.mnc", SERIES[0], PLAIN), "a") as file:
        file["minc-2.0/image/0/image-max"].attrs["units"] = np.bytes_("nCi/cc")
    assert xvox.open(path).attrs["units"] == "nCi/cc"


def open_frames(write, times, widths, alignment="start_", **units):
    time = {"spacing": "irregular", "values": times, "alignment": alignment, **units}
    return xvox.open(write(SERIES, {"time": time} | PLAIN, info={"time-width": widths}))


@pytest.mark.parametrize(
    ("alignment", "times"),
    [("start_", [0, 10, 70]), ("centre", [5, 40, 220]), ("end___", [10, 70, 370])],
)
def test_frames_keep_their_own_lengths_and_starts(write, alignment, times):
    da = open_frames(write, times, {"values": [10, 60, 300]}, alignment)
    assert (da.time.values.tolist(), da.time.units) == ([0, 10, 70], "s")
    assert da.time.volume_acquisition_reference == "start"
    assert da.isel(time=[1, 2]).frame_duration.values.tolist() == [60, 300]


def test_equal_frames_keep_their_reference_and_lengths_are_in_seconds(write):
    da = open_frames(write, [1, 3, 5], {"width": 90.0, "units": "seconds"}, "centre", units="min")
    assert da.time.values.tolist() == [1, 3, 5]
    assert list(da.time.attrs.values()) == ["min", "center", 1.5]
    assert_allclose(da.frame_duration, 90)


@pytest.mark.parametrize("unwritten", [0, 9.97e36])
def test_lengths_that_were_never_written_are_none(write, unwritten):
    assert "frame_duration" not in open_frames(write, [0, 1, 5], {"values": [unwritten] * 3}).coords


def test_another_dimension_keeps_its_listed_values(write):
    echoes = {"spacing": "irregular", "values": [0.01, 0.02, 0.05], "units": "s"}
    da = xvox.open(write(SERIES, {"echo_time": echoes} | PLAIN))
    assert (da.echo_time.values.tolist(), da.echo_time.units) == ([0.01, 0.02, 0.05], "s")


def acquisition(directions, b_values=(-1.0, 1000, 2000)):
    parts = {f"direction_{axis}": directions[:, n].copy() for n, axis in enumerate("xyz")}
    return {"acquisition": {"bvalues": np.array(b_values), **parts}}


@pytest.mark.parametrize(
    ("program", "study", "signs"),
    [
        ("rawtominc", {}, (2, 2, 2)),
        ("dcm2mnc", {"manufacturer": "Philips"}, (-1, -1, 1)),
        ("dcm2mnc", {"manufacturer": "SIEMENS", "software_version": "syngo MR XA30"}, (-1, -1, 1)),
        ("dcm2mnc", {"manufacturer": "SIEMENS", "software_version": "syngo MR B17"}, (-1, -1, -1)),
    ],
)
def test_gradients_are_unit_vectors_in_the_world(write, program, study, signs):
    info = acquisition(DIRECTIONS * signs) | {"study": study}
    da = xvox.open(write(SERIES, {"time": {}} | PLAIN, info=info, top=history(program)))
    assert (da.b_value.dims, da.b_value.values.tolist()) == (("time",), [0, 1000, 2000])
    assert_allclose(np.column_stack([da[f"gradient_{axis}"] for axis in "xyz"]), DIRECTIONS)


def test_b_values_may_be_text_and_lie_along_the_vector_dimension(write):
    info = {"acquisition": {"bvalues": "0., 700., 1000."}}
    da = xvox.open(write(np.moveaxis(SERIES, 0, 3), PLAIN | {"vector_dimension": {}}, info=info))
    assert (da.b_value.dims, da.b_value.values.tolist()) == (("channel",), [0, 700, 1000])


def test_gradients_that_a_crop_left_behind_are_not_used(write):
    with pytest.warns(xvox.XvoxWarning, match="3 b-values"):
        da = xvox.open(write(SERIES[:2], {"time": {}} | PLAIN, info=acquisition(DIRECTIONS)))
    assert "b_value" not in da.coords


def test_the_grid_of_a_transform_holds_displacements(write):
    values, dimensions = np.moveaxis(SERIES, 0, 3), PLAIN | {"vector_dimension": {}}
    for name, dim in (("colours.mnc", None), ("warp_grid_0.mnc", "channel")):
        da = xvox.open(write(values, dimensions, name=name))
        assert find_component_dim(da) == dim
    assert da.channel.kind == "displacement"
