import json

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xvox
from support.volumes import (
    RAS_TERMS,
    affine,
    numbered,
    space_axes,
    swap_order,
    volume,
    write_ome_zarr,
)
from xvox.orientation.vocabulary import TERMS

VALUES = numbered((2, 3, 4))


def anatomical(term):
    return {"type": "anatomical", "value": term}


def store(tmp_path, **orientations):
    axes = [{"name": "c", "type": "channel"}, *space_axes()]
    for axis in axes:
        if axis["name"] in orientations:
            axis["orientation"] = orientations[axis["name"]]
    return write_ome_zarr(tmp_path / "a.zarr", [(VALUES[None], (1, 1, 1, 1), None)], axes)


@pytest.mark.parametrize(
    ("orientations", "expected"),
    [
        ({"c": anatomical("left-to-right")}, [("orientation-on-non-space", "c")]),
        ({"z": "left-to-right"}, [("orientation-not-object", "z")]),
        ({"z": {}}, [("missing-type", "z"), ("missing-value", "z")]),
        ({"y": {"type": "anatomical", "value": None}}, [("missing-value", "y")]),
        ({"z": {"type": "geographical", "value": "left-to-right"}}, [("bad-type", "z")]),
        ({"x": anatomical("Left-To-Right")}, [("bad-value", "x")]),
        ({"x": anatomical(["left-to-right"])}, [("bad-value", "x")]),
        (
            {"y": anatomical("left-to-right"), "x": anatomical("right-to-left")},
            [("duplicate-anatomical-axis", "x")],
        ),
    ],
)
def test_a_broken_rule_is_reported_and_the_terms_are_not_trusted(tmp_path, orientations, expected):
    path = store(tmp_path, **orientations)
    with pytest.warns(xvox.XvoxWarning, match=expected[0][0]):
        da = xvox.open(path)
    assert da.vox.orientation == {}
    for report in (xvox.validate_orientation(path), (da[:, ::-1] * 2).vox.validate_orientation()):
        assert [(found.code, found.axis) for found in report.violations] == expected
        assert (report.rfc4_valid, report.ok) == (False, False)
        with pytest.raises(ValueError, match=rf"a\.zarr is invalid.*{expected[0][0]}"):
            report.raise_if_invalid()


def test_null_is_a_warning_and_pairs_that_share_a_word_are_distinct(tmp_path):
    path = store(
        tmp_path, z=None, y=anatomical("dorsal-to-ventral"), x=anatomical("dorsal-to-palmar")
    )
    report = xvox.open(path).vox.validate_orientation()
    report.raise_if_invalid()
    assert json.loads(json.dumps(report.to_dict())) == {
        "input": str(path),
        "format": "ome-zarr",
        "rfc4_valid": True,
        "axes": {"j": "dorsal-to-ventral", "i": "dorsal-to-palmar"},
        "violations": [],
        "warnings": ["null-orientation"],
    }


def test_the_vocabulary_is_that_of_the_rfc4_schema(shared):
    schema = json.loads((shared / "corpus/rfc4/orientation.schema.json").read_text())
    assert sorted(TERMS) == sorted(schema["properties"]["value"]["enum"])


@pytest.mark.parametrize("term", TERMS)
def test_every_term_turns_into_its_partner_when_flipped(term):
    start, _, end = term.split("-")
    da = volume(VALUES, orientation={"y": term})
    assert da.vox.orientation == {"j": term}
    assert da[:, ::-1].vox.orientation == {"j": f"{end}-to-{start}"}


@pytest.mark.parametrize(("degrees", "oblique"), [(15, []), (15.01, ["j", "i"]), (-30, ["j", "i"])])
def test_more_than_15_degrees_is_not_roughly_aligned(degrees, oblique):
    matrix = affine(degrees=(degrees, 0, 0)).astype(np.float32)
    report = volume(VALUES, matrix).vox.validate_orientation()
    assert [(found.code, found.axis) for found in report.warnings] == [
        ("not-roughly-aligned", axis) for axis in oblique
    ]
    assert (report.rfc4_valid, report.ok) == (None, True)


@given(
    degrees=st.tuples(*[st.floats(-24, 24)] * 3),
    order=st.permutations(range(3)),
    signs=st.tuples(*[st.sampled_from([1, -1])] * 3),
)
def test_derived_terms_are_nibabels_axis_codes(degrees, order, signs):
    matrix = affine(degrees=degrees)[:, [*order, 3]] * [*signs, 1]
    terms = volume(VALUES, matrix).vox.orientation
    codes = tuple(terms[dim].split("-")[-1][0].upper() for dim in "ijk")
    assert codes == nibabel.aff2axcodes(swap_order(matrix))


def test_no_world_axis_serves_twice_at_45_degrees():
    terms = volume(VALUES, affine(degrees=(45, 0, 0))).vox.orientation.values()
    assert len({frozenset(term.split("-")) for term in terms}) == 3


def test_reprs_show_terms_and_keep_a_files_text_as_text(tmp_path):
    path = store(tmp_path, z=anatomical(RAS_TERMS["z"]), x=anatomical("<img src=x>"))
    report = xvox.validate_orientation(path)
    assert "INVALID" in repr(report)
    assert "z: inferior-to-superior" in repr(report)
    assert "&lt;img src=x&gt;" in report._repr_html_()
    assert "<img" not in report._repr_html_()


def test_a_folder_without_metadata_is_a_finding(tmp_path):
    (store := tmp_path / "empty.zarr").mkdir()
    assert xvox.validate_orientation(store).to_dict()["violations"] == ["no-metadata"]


@pytest.mark.corpus(
    where=lambda c: c["format"] in ("nifti", "ome-zarr") and "air." not in c["path"]
)
def test_reports_equal_those_of_the_reference_validator(shared, case):
    report = xvox.validate_orientation(shared / "corpus" / case["path"]).to_dict()
    assert report | {"input": case["upstream"]["input"]} == case["upstream"]
