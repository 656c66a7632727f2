"""Reading ParaVision, against brukerapi's arrays and closed formulas."""

import codecs
import os
import sys

import numpy as np
import pytest
import SimpleITK
from brukerapi.dataset import Dataset
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.bruker import CONTRACT, write_bruker, write_records
from support.reading import (
    assert_holds,
    assert_matches_case,
    assert_opens_or_says_why,
    assert_renders,
    codes,
    mutations,
)
from support.volumes import affine, dense_world, numbered, swap_order, world_of
from xvox.model.meaning import is_intensities

VALUES = numbered((3, 4, 5), "<i2")
MATRIX = affine(degrees=(20, -70, 8))
MIRRORED = affine((-2.0, 0.5, 1.25), degrees=(20, -70, 8))
REVERSE = {"VisuCoreDiskSliceOrder": "disk_reverse_slice_order"}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "7" / "pdata" / "1"


def assert_agrees_with_brukerapi(da, folder):
    """Each value identifies its voxel, so the check does not depend on the storage order."""
    theirs = Dataset(folder / "2dseq")
    values = theirs.data.reshape(theirs.data.shape[:3], order="F").T
    places = dense_world(values.shape, swap_order(theirs.affine)) * (1, -1, -1)
    mine = world_of(da).reshape(-1, 3)[np.argsort(da.values, axis=None)]
    assert_allclose(mine, places.reshape(-1, 3)[np.argsort(values, axis=None)], atol=1e-9)


@pytest.mark.corpus(where=lambda case: case["format"] == "bruker")
def test_the_corpus(shared, case, gpu):
    scan = shared / "corpus" / case["path"]
    assert_matches_case(da := xvox.open(scan), case)
    assert_renders(da)
    report = xvox.validate_orientation(scan)
    assert list(report.axes.values()) == case["orientation_ijk"]
    assert (report.to_dict()["format"], min(report.axes)) == ("bruker", "axis0")
    assert codes(report) == codes(da.vox.validate_orientation()) == ["orientation-assumed"]
    assert "no recorded type" in report.warnings[0].message


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize(("dtype", "matrix"), [("u1", MATRIX), (">i4", MIRRORED), ("f4", MATRIX)])
def test_slices_and_volumes_are_in_place(folder, rank, dtype, matrix):
    da = xvox.open(write_bruker(folder, VALUES.astype(dtype), matrix, rank))
    assert_holds(da, VALUES, matrix)
    assert da.dtype == np.dtype(dtype).newbyteorder("=")
    assert_agrees_with_brukerapi(da, folder)
    assert "Müller" not in repr(da.attrs)


def test_every_way_to_name_a_reconstruction(folder, tmp_path, server):
    write_bruker(folder, VALUES, MATRIX)
    url = f"{server.url}/7/pdata/1/2dseq"
    for source in (folder / "2dseq", folder / "visu_pars", *folder.parents[:3], url):
        assert_holds(xvox.open(source), VALUES, MATRIX)
    assert_array_equal(xvox.open(f"{server.url}/7", "bruker", image="pdata/1"), VALUES)
    with pytest.raises(ValueError, match="only a local folder"):
        xvox.open(f"{server.url}/7", "bruker")
    da = xvox.open(CONTRACT["2dseq"](folder / "2dseq", VALUES, MATRIX))
    os.utime(folder / "2dseq", (0, 0))
    with pytest.raises(OSError, match="has changed"):
        da.compute()


def test_a_study_lists_its_images_and_a_bad_one_spoils_no_other(tmp_path):
    write_bruker(tmp_path / "10/pdata/1", VALUES, MATRIX)
    write_bruker(tmp_path / "9/pdata/1", VALUES, MATRIX, VisuCoreDimDesc=["spectroscopic"] * 2)
    listed = r"(?s)2 images.*'9/pdata/1': cannot.*'10/pdata/1': T2_TurboRARE 3 x 4 x 5"
    with pytest.raises(ValueError, match=listed):
        xvox.open(tmp_path)
    assert_array_equal(xvox.open(tmp_path, image="10/pdata/1"), VALUES)
    for image, cause in (
        ("9/pdata/1", "spectra"),
        ("../x", "no image"),
        ("10/pdata/1/pack2", "no"),
    ):
        with pytest.raises(ValueError, match=cause):
            xvox.open(tmp_path, image=image)


def test_frame_groups_and_a_scale_for_each_frame(folder):
    values = numbered((2, 3, 6, 4, 5), "<i2")
    slopes, offsets = np.arange(1, 37) / 4, np.arange(36) * -3.0
    groups = ["FG_CYCLE", "FG_SLICE", ["FG_ECHO", "VisuAcqEchoTime"]]
    stated = {"VisuCoreDataSlope": slopes, "VisuCoreDataOffs": offsets}
    write_bruker(folder, values, MATRIX, 2, groups, VisuAcqEchoTime=np.arange(5, 11), **stated)
    da = xvox.open(folder)
    assert da.dims == ("echo", "time", "k", "j", "i")
    scaled = values * slopes.reshape(2, 3, 6, 1, 1) + offsets.reshape(2, 3, 6, 1, 1)
    assert_holds(da, scaled.transpose(2, 0, 1, 3, 4), MATRIX)
    assert_array_equal(da, Dataset(folder / "2dseq").data.transpose(2, 4, 3, 1, 0))
    assert (da.echo_time.values.tolist(), da.time.units) == ([5, 6, 7, 8, 9, 10], "unknown")


def test_repeats_as_paravision_360_writes_them(folder):
    write_bruker(folder, VALUES, MATRIX, VisuCoreDataSlope="( 3 )\n@2*(0.5) 2")
    assert_array_equal(xvox.open(folder), VALUES * np.reshape([0.5, 0.5, 2], (3, 1, 1)))


def test_each_pack_of_slices_is_an_image(folder):
    values, across = numbered((6, 4, 5), "<i2"), [0, 1, 0, 0, 0, 1, 1, 0, 0]
    cosines = [np.eye(3).ravel()] * 4 + [across] * 2
    positions = [(0, 0, 0), (0, 0, 1), (0, 0, 9), (0, 0, 12), (5, 6, 7), (3, 6, 7)]
    write_bruker(folder, values, affine(), VisuCoreOrientation=cosines, VisuCorePosition=positions)
    with pytest.raises(ValueError, match=r"(?s)3 images.*'pdata/1/pack3'"):
        xvox.open(folder.parents[1])
    assert_holds(xvox.open(folder, image="pack2"), values[2:4], affine((3, -0.5, -1.25), (9, 0, 0)))
    turned = np.array([[0, 0.5, 0, 7], [0, 0, -1.25, -6], [2, 0, 0, -5], [0, 0, 0, 1]])
    assert_holds(xvox.open(folder.parents[1], image="pdata/1/pack3"), values[4:], turned)


def test_one_slice_is_as_thick_as_stated(folder):
    assert xvox.open(write_bruker(folder, VALUES[:1], affine())).vox.spacing["k"] == 0.7


def test_slices_without_positions_have_no_anatomy(folder):
    with pytest.warns(xvox.XvoxWarning, match="no positions"):
        da = xvox.open(write_bruker(folder, VALUES, MATRIX, VisuCorePosition=None))
    assert_holds(da, VALUES, affine((0.7, 0.5, 1.25), (0, 0, 0)))
    assert da.vox.orientation == {}


def test_a_volume_stored_in_reverse_stays_in_stored_order(folder):
    da = xvox.open(write_bruker(folder, VALUES, MATRIX, 3, **REVERSE))
    assert_array_equal(da, VALUES)
    assert_allclose(world_of(da), dense_world(VALUES.shape, MATRIX)[::-1])
    assert_agrees_with_brukerapi(da, folder)
    assert_array_equal(SimpleITK.GetArrayFromImage(by_simpleitk(folder)), VALUES[::-1])


def by_simpleitk(folder):
    return SimpleITK.ReadImage(folder / "2dseq", imageIO="Bruker2dseqImageIO")


@pytest.mark.parametrize(
    ("parameters", "cause", "theirs"),
    [
        (REVERSE, "reverse", VALUES[::-1]),
        ({"VisuCoreTransposition": [1] * 3}, "transposed", VALUES),
    ],
)
def test_where_readers_disagree_it_is_said(folder, parameters, cause, theirs):
    write_bruker(folder, VALUES, affine(), **parameters)
    with pytest.warns(xvox.XvoxWarning, match=cause):
        da = xvox.open(folder)
    assert_agrees_with_brukerapi(da, folder)
    assert cause in da.vox.validate_orientation().warnings[-1].message
    image = by_simpleitk(folder)
    assert_array_equal(SimpleITK.GetArrayFromImage(image), theirs)
    assert (image.GetOrigin()[2], image.GetDirection()[8]) == (-7, 1)


@pytest.mark.parametrize(
    ("parameters", "terms"),
    [
        ({}, ["inferior-to-superior", "posterior-to-anterior", "left-to-right"]),
        (
            {"VisuSubjectType": "Quadruped"},
            ["caudal-to-rostral", "dorsal-to-ventral", "left-to-right"],
        ),
        ({"VisuSubjectType": "Phantom"}, []),
        ({"VisuSubjectPosition": None}, []),
    ],
)
def test_anatomy_follows_what_is_recorded(folder, parameters, terms):
    da = xvox.open(write_bruker(folder, VALUES, affine(), **parameters))
    assert list(da.vox.orientation.values()) == terms
    expected = ["orientation-assumed" if terms else "orientation-absent"]
    assert (
        codes(da.vox.validate_orientation()) == codes(xvox.validate_orientation(folder)) == expected
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda text: codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n"),
        lambda text: text.decode().encode("latin-1"),
        lambda text: text.replace(b"littleEndian", b"LITTLEENDIAN").replace(b"6.25", b"+6.25E0"),
    ],
)
def test_parameters_as_other_systems_save_them(folder, change):
    file = write_bruker(folder, VALUES, MATRIX) / "visu_pars"
    file.write_bytes(change(file.read_bytes()))
    assert_holds(xvox.open(folder), VALUES, MATRIX)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("VisuCoreSize", [5, 5], "describes 150 bytes"),
        ("VisuCoreSize", [5, 10**12], None),
        ("VisuCoreSize", None, "lacks VisuCoreSize"),
        ("VisuCoreWordType", "_8BIT_UNSGN_INT", "describes 60 bytes"),
        ("VisuCoreWordType", "_64BIT", None),
        ("VisuCoreByteOrder", None, None),
        ("VisuCoreFrameCount", 4, "VisuFGOrderDesc"),
        ("VisuCoreExtent", "( 2 )\n6,25 2,0", None),
        ("VisuCoreExtent", [0, 1], None),
        ("VisuCoreOrientation", np.ones(9), None),
        ("VisuCorePosition", np.zeros((2, 3)), None),
        ("VisuCoreDataSlope", [1, np.nan, 1], None),
        ("VisuCoreDataSlope", "( 3 )\n@99999999999*(1)", None),
        ("VisuCoreDataSlope", "( 3 )\n@9999*(@9999*(@9999*(1)))", None),
    ],
)
def test_bad_parameters_are_named(folder, name, value, cause):
    with pytest.raises(ValueError, match=f"pdata.*{cause or name}"):
        xvox.open(write_bruker(folder, VALUES, MATRIX, **{name: value}))


@pytest.mark.parametrize("length", [0, 100])
@pytest.mark.parametrize(("name", "cause"), [("2dseq", "truncated"), ("visu_pars", "cut short")])
def test_truncated_and_absent_files_are_named(folder, name, cause, length):
    os.truncate(write_bruker(folder, VALUES, MATRIX) / name, length)
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        xvox.open(folder)
    (folder / name).unlink()
    with pytest.raises(FileNotFoundError, match=name):
        xvox.open(next(folder.iterdir()))


def test_the_extra_is_named(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "brukerapi.jcampdx", None)
    with pytest.raises(ImportError, match="pip install brukerapi"):
        xvox.open(write_bruker(folder, VALUES, MATRIX))


def test_fuzzed_parameters(folder):
    values = numbered((2, 3, 4, 5), "<i2")
    file = write_bruker(folder, values, affine(), 2, ["FG_ECHO", "FG_SLICE"]) / "visu_pars"
    for data in mutations(whole := file.read_bytes(), len(whole), 60):
        file.write_bytes(data)
        assert_opens_or_says_why(folder, str(folder))


def write_method(folder, **parameters):
    write_records(folder.parents[1] / "method", parameters)


@pytest.mark.parametrize(
    ("stated", "method", "expected"),
    [
        ({}, None, ([0, 1.5, 3], "s")),
        ({}, {"PVM_NRepetitions": 3, "PVM_TriggerModule": "Off"}, ([0, 1.5, 3], "s")),
        ({}, {"PVM_NRepetitions": 9}, ([0, 1, 2], "unknown")),
        ({}, {"PVM_NRepetitions": 3, "PVM_TriggerModule": "On"}, ([0, 1, 2], "unknown")),
        ({"VisuRespSynchUsed": "Yes"}, None, ([0, 1, 2], "unknown")),
    ],
)
def test_repetitions_are_timed_unless_triggered_or_cut_short(folder, stated, method, expected):
    values, groups = numbered((3, 3, 4, 5), "<i2"), ["FG_CYCLE", "FG_SLICE"]
    write_bruker(folder, values, MATRIX, 2, groups, VisuAcqScanTime=4500, **stated)
    if method:
        write_method(folder, **method)
    time = xvox.open(folder).time
    assert (time.values.tolist(), time.units) == expected


def test_diffusion_is_in_the_world_with_its_polarity(folder):
    ras, b_values = np.array([[0, 0, 1], [0.36, 0.48, -0.8], [-0.8, 0.36, 0.48]]), [20, 1e3, 2e3]
    lps, to_world = ras * (-1, -1, 1), np.array([[0, 1, 0], [0.6, 0, 0.8], [0.8, 0, -0.6]])
    matrices = np.einsum("n,ni,nj->nij", b_values, lps, lps)
    values, groups = numbered((3, 3, 4, 5), "<i2"), ["FG_DIFFUSION", "FG_SLICE"]
    write_bruker(folder, values, MATRIX, 2, groups, VisuAcqDiffusionBMatrix=matrices.reshape(3, 9))
    with pytest.warns(xvox.XvoxWarning, match="without gradient directions"):
        assert_allclose(xvox.open(folder).b_value, b_values)
    amplitudes = ras @ to_world.T * [[0], [0.5], [0.7]]
    stated = {"PVM_DwGradVec": amplitudes, "PVM_SPackArrGradOrient": [to_world]}
    write_method(folder, PVM_DwBMatPat=matrices, **stated)
    da = xvox.open(folder).isel(diffusion=[2, 0, 1])
    assert_allclose(da.b_value, [2000, 20, 1000])
    found = np.column_stack([da[f"gradient_{axis}"] for axis in "xyz"])
    assert_allclose(found, [ras[2], [0, 0, 0], ras[1]], atol=1e-9)


def test_paravision_5_gives_b_values_alone(folder):
    groups = "( 2 )\n(3, <FG_SLICE>, <>, 0, 2) (2, <FG_MOVIE>, <diffusion>, 2, 0)"
    values = numbered((2, 3, 4, 5), "<i2")
    write_bruker(folder, values, MATRIX, 2, ["FG_MOVIE", "FG_SLICE"], VisuFGOrderDesc=groups)
    write_method(folder, PVM_DwEffBval=[4.5, 1012], PVM_DwGradVec=[[0, 0, 0], [1, 0, 0]])
    with pytest.warns(xvox.XvoxWarning, match="without gradient directions"):
        da = xvox.open(folder)
    assert (da.b_value.dims, da.b_value.values.tolist()) == (("movie",), [4.5, 1012])
    assert "gradient_x" not in da.coords


def test_each_map_of_a_fit_keeps_its_unit_and_name(folder):
    groups = [["FG_ISA", "VisuFGElemComment", "VisuCoreDataUnits"], "FG_SLICE"]
    stated = {"VisuFGElemComment": "( 2, 65 )\n<Signal Intensity> <T2 Relaxation Time>"}
    stated["VisuCoreDataUnits"] = "( 2, 65 )\n<> <ms>"
    write_bruker(folder, numbered((2, 3, 4, 5), "<i2"), MATRIX, 2, groups, **stated)
    t2 = xvox.open(folder).isel(isa=1)
    assert (t2["units"].item(), t2["comment"].item(), t2.attrs.get("units")) == (
        "ms",
        "T2 Relaxation Time",
        None,
    )
    write_bruker(folder, VALUES, MATRIX, VisuCoreDataUnits="( 1, 65 )\n<cm/s>")
    assert xvox.open(folder).attrs["units"] == "cm/s"


@pytest.mark.parametrize("kind", ["ACQ_BRUKER_PVM", "DERIVED_MASK"])
def test_all_but_masks_are_intensities(folder, kind):
    write_bruker(folder, VALUES, MATRIX, VisuSeriesTypeId=f"( 65 )\n<{kind}>")
    assert is_intensities(xvox.open(folder)) == (kind != "DERIVED_MASK")
