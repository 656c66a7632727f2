"""What the validator finds beyond RFC-4's rules, and its guard ``expect=``."""

import json
import re
import shutil
import warnings
from pathlib import Path

import nibabel
import numpy as np
import pytest

import xvox
from support.paths import ROOT
from support.processes import python
from support.reading import codes
from support.stores import (
    LEVEL,
    VALUES,
    add_labels,
    editing,
    ignore_tilt,
    own_axes,
    with_second_system,
)
from support.volumes import (
    RAS_TERMS,
    affine,
    restored,
    space_axes,
    volume,
    write_nifti,
    write_ome_zarr,
)
from xvox.cli.main import main

RAS_AXES = space_axes(terms=RAS_TERMS)
LAS_AXES = space_axes(terms=RAS_TERMS | {"x": "right-to-left"})
CONTRADICTION = "orientation-contradicts-affine"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.ome.zarr"


def opened(source):
    with warnings.catch_warnings(action="ignore", category=xvox.XvoxWarning):
        return xvox.open(source)


def agreed(source):
    """The file's report, which the array's must equal but for the names of axes."""
    report, other = xvox.validate_orientation(source), opened(source).vox.validate_orientation()
    assert (codes(other), other.basis, other.ok) == (codes(report), report.basis, report.ok)
    return report


@pytest.mark.slow
@pytest.mark.corpus(where=lambda case: "shape_kji" in case)
def test_the_corpus_has_its_known_terms_and_shear(shared, case):
    source = shared / "corpus" / case["path"]
    truth = dict(zip("ijk", case.get("orientation_ijk") or (), strict=False))
    report = agreed(source)
    own = {"dicom": "xyz", "minc": "kji"}.get(case["format"], sorted(report.axes))
    assert [report.axes[name] for name in own] == list(truth.values())
    assert opened(source).vox.orientation == truth
    if truth:
        code = "".join(term.split("-")[-1][0] for term in truth.values())
        is_assumed = case["format"] in ("analyze", "bruker")
        assert xvox.validate_orientation(source, expect=code).ok != is_assumed
        columns = np.array(case["affine_ras_ijk"])[:3, :3]
        columns /= np.linalg.norm(columns, axis=0)
        is_sheared = not np.allclose(columns.T @ columns, np.eye(3), atol=0.002)
        assert ("shear-or-tilt" in codes(report)) == is_sheared


def malformed_nifti(folder):
    return write_nifti(folder / "a.nii", VALUES, srow_x=[0, 0, 0, 0])


def malformed_store(folder, text="{"):
    (folder / "a.zarr").mkdir()
    (folder / "a.zarr" / "zarr.json").write_text(text)
    return folder / "a.zarr"


@pytest.mark.parametrize(
    ("make", "format", "valid", "cause"),
    [
        (malformed_nifti, "nifti", None, "sform is unusable"),
        (malformed_store, "ome-zarr", False, "not valid JSON"),
        (lambda folder: malformed_store(folder, "[]"), "ome-zarr", False, "object of attributes"),
    ],
)
def test_a_malformed_header_is_a_violation(tmp_path, server, make, format, valid, cause):
    local = make(tmp_path)
    for source in (local, f"{server.url}/{local.name}"):
        report = xvox.validate_orientation(source)
        assert report.to_dict() == {
            "input": str(source),
            "format": format,
            "rfc4_valid": valid,
            "axes": {},
            "violations": ["input-unreadable"],
            "warnings": [],
        }
        assert cause in report.violations[0].message


@pytest.mark.parametrize("content", [b"", b"not an image\n" * 99])
@pytest.mark.parametrize(
    "name",
    [
        "a.nii",
        "a.nii.gz",
        "a.hdr",
        "a.nrrd",
        "a.mnc",
        "a.dcm",
        "a.fdf",
        "a.svs",
        "a.ozx",
        "a.scan",
        "a.txt",
    ],
)
def test_the_command_exits_with_0_on_any_content(tmp_path, capsys, name, content):
    (tmp_path / name).write_bytes(content)
    assert main(["conformance", str(tmp_path / name)]) == 0
    expected = "unknown-format" if name == "a.txt" else "input-unreadable"
    out, err = capsys.readouterr()
    assert json.loads(out)["violations"] == [expected]
    assert err.startswith(expected)


def test_a_callers_mistake_is_an_error_and_no_finding(tmp_path):
    file = write_nifti(tmp_path / "a.nii", VALUES)
    for options in ({"format": "czi"}, {"format": "analyze"}, {"image": "1"}, {"expect": "RAL"}):
        with pytest.raises(ValueError, match=r"czi|nifti|image=|RAL"):
            xvox.validate_orientation(file, **options)
    with pytest.raises(FileNotFoundError):
        xvox.validate_orientation(tmp_path / "b.nii")


@pytest.mark.slow
def test_the_command_on_a_store_loads_neither_zarr_nor_dask(path):
    volume(VALUES).vox.save(path, version="0.6", labels={"cells": volume(VALUES)})
    call = f"main(['conformance', {str(path)!r}])"
    script = f"import sys; from xvox.cli.main import main; {call}; print(*sys.modules)"
    printed, _, modules = python("-c", script).stdout.rpartition("}")
    assert json.loads(printed + "}")["axes"] == RAS_TERMS
    assert not {"zarr", "dask", "scipy"} & set(modules.split())


def test_a_store_without_its_arrays_is_still_judged_by_rfc4(path):
    shutil.rmtree(write_ome_zarr(path, [LEVEL], RAS_AXES) / "s0")
    report = xvox.validate_orientation(path)
    assert (report.rfc4_valid, report.axes) == (True, RAS_TERMS)
    assert codes(report) == ["geometry-unreadable"]


@pytest.mark.parametrize(("degrees", "expected"), [(0.05, []), (3, ["shear-or-tilt"])])
def test_shear_is_measured_and_a_turn_is_none(tmp_path, degrees, expected):
    matrix = affine(degrees=(9, 0, 0), shear=np.tan(np.radians(degrees)))
    report = agreed(write_nifti(tmp_path / "a.nii", VALUES, matrix))
    assert codes(report) == expected
    assert all("'k' and 'j' are 3.0 degrees" in found.message for found in report.warnings)


@ignore_tilt
def test_the_affine_that_xvox_kept_is_checked_too(path):
    volume(VALUES, affine(shear=0.5)).vox.save(path)
    assert codes(agreed(path)) == ["not-roughly-aligned", "shear-or-tilt"]


def test_missing_units_are_reported_until_they_are_stated(path):
    write_ome_zarr(path, [LEVEL], space_axes(unit=None))
    assert codes(agreed(path)) == ["missing-units"]
    assert xvox.validate_orientation(path).to_dict()["warnings"] == []
    assert codes(opened(path).vox.affine.set_units("um").vox.validate_orientation()) == []


@pytest.mark.parametrize(
    ("scale", "translation", "fits"),
    [
        ((2, 2, 2), (0.5, 0.5, 0.5), True),
        ((2, 2, 2), None, True),
        ((2, 2, 2), (0.5, 0.5, 2.5), False),
        ((2, 2, 1), (0.5, 0.5, 0), False),
        ((2, 2, -2), (0.5, 0.5, 6.5), False),
    ],
)
def test_levels_must_cover_the_region_of_the_first(path, server, scale, translation, fits):
    write_ome_zarr(path, [LEVEL, (VALUES[::2, ::2, ::2], scale, translation)])
    expected = [] if fits else ["level-misaligned"]
    assert codes(agreed(path)) == expected
    assert codes(xvox.validate_orientation(f"{server.url}/{path.name}")) == expected


@pytest.mark.parametrize(
    ("level", "axes", "fits"),
    [
        (LEVEL, None, True),
        ((VALUES[::2, ::2, ::2], (2, 2, 2), (0.5, 0.5, 0.5)), RAS_AXES, True),
        ((VALUES, (1000,) * 3, None), space_axes(unit="micrometer"), True),
        (LEVEL, space_axes(unit="micrometer"), False),
        ((VALUES, (1, 1, 1), (0, 1, 0)), None, False),
        (LEVEL, LAS_AXES, False),
        (LEVEL, space_axes(terms={"x": "LPS"}), False),
    ],
)
def test_labels_must_lie_on_their_image(path, level, axes, fits):
    add_labels(write_ome_zarr(path, [LEVEL], RAS_AXES), level, axes)
    assert codes(xvox.validate_orientation(path)) == ([] if fits else ["labels-misaligned"])


@pytest.mark.parametrize("version", ["0.4", "0.5", "0.6"])
@ignore_tilt
def test_a_term_edited_after_saving_contradicts_the_kept_affine(path, version):
    array = volume(*restored(VALUES, affine(degrees=(5, 0, 0)), (1, 2, 0), (1, -1, -1)))
    array.vox.save(path, version=version, labels={"cells": array})
    assert (codes(agreed(path)), agreed(path).basis) == ([], "stated")
    with editing(path) as attributes:
        own_axes(attributes)[1]["orientation"]["value"] = "left-to-right"
    report = xvox.validate_orientation(path)
    assert (report.warnings[0].code, report.warnings[0].axis) == (CONTRADICTION, "y")
    assert report.basis == opened(path).vox.validate_orientation().basis == "conflicting"


@pytest.mark.parametrize(
    ("axes", "x_scale", "expected"),
    [
        (RAS_AXES, 1, []),
        (LAS_AXES, -1, []),
        (space_axes(terms={"x": "proximal-to-distal"}), -1, []),
        (LAS_AXES, 1, [CONTRADICTION]),
        (RAS_AXES, -1, [CONTRADICTION]),
    ],
)
def test_two_coordinate_systems_must_agree_through_their_transform(path, axes, x_scale, expected):
    matrix = np.diag([1.0, 1, x_scale, 1])[:3].tolist()
    with_second_system(write_ome_zarr(path, [LEVEL], RAS_AXES), axes, matrix)
    assert (codes(agreed(path)), agreed(path).axes) == (expected, RAS_TERMS)


def test_a_negative_scale_contradicts_a_term_and_fails_the_guard(path):
    write_ome_zarr(path, [(VALUES, (1, 1, -1), None)], RAS_AXES)
    assert codes(agreed(path)) == [CONTRADICTION]
    assert not xvox.validate_orientation(path, expect="LAS").ok
    assert opened(path).vox.orientation["i"] == "right-to-left"


def test_what_the_terms_rest_on(tmp_path):
    nibabel.AnalyzeImage(VALUES, np.eye(4)).to_filename(tmp_path / "a.hdr")
    mirrored = {"qform_code": 1, "pixdim": [-1, 1, 1, 1, 1, 1, 1, 1]}
    sources = {
        "stated": write_ome_zarr(tmp_path / "a.zarr", [LEVEL], RAS_AXES),
        "derived": write_nifti(tmp_path / "a.nii", VALUES),
        "assumed": tmp_path / "a.hdr",
        "conflicting": write_nifti(tmp_path / "b.nii", VALUES, np.eye(4), **mirrored),
        "unknown": write_nifti(tmp_path / "c.nii", VALUES, sform_code=0),
    }
    assert [agreed(source).basis for source in sources.values()] == list(sources)


def test_expect_fails_for_each_axis_that_is_wrong_or_unknown(path):
    def wrong(report):
        assert {found.code for found in report.violations} <= {"wrong-orientation"}
        return [found.axis for found in report.violations]

    write_ome_zarr(path, [LEVEL], space_axes(terms=RAS_TERMS | {"z": None}))
    da = xvox.open(path)
    assert wrong(xvox.validate_orientation(path, expect="LAS")) == ["k", "i"]
    assert wrong(da[..., ::-1].vox.validate_orientation(expect="LAS")) == ["k"]
    assert wrong(da.vox.validate_orientation(expect={"i": "left-to-right"})) == []
    terms = dict.fromkeys("xyq", "left-to-right")
    report = xvox.validate_orientation(path, expect=terms)
    assert (wrong(report), report.rfc4_valid, report.ok) == (["y", "q"], True, False)
    with pytest.raises(ValueError, match="expected to run left-to-right, but runs posterior"):
        report.raise_if_invalid()
    for mistake in ("RA", {}, {"i": "up"}, {"x": "left-to-right"}, ["R", "A", "S"]):
        with pytest.raises(ValueError, match=r"code|term"):
            da.vox.validate_orientation(expect=mistake)


def test_every_code_is_in_the_manual():
    package = Path(xvox.__file__).parent
    source = "".join(file.read_text(encoding="utf-8") for file in package.rglob("*.py"))
    used = set(re.findall(r'Finding\(\s*"([a-z-]+)"', source))
    manual = (ROOT / "docs" / "orientation.md").read_text(encoding="utf-8")
    assert len(used) > 15
    assert [code for code in sorted(used) if f"`{code}`" not in manual] == []
