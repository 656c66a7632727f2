"""xvox passes the suite, broken tools do not, and the suite's files are what it says they are."""

import ast
import functools
import json
import re
import runpy
import shlex
import sys
from collections import Counter
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK
from ngff_zarr.rfc4_conformance import conformance_report

import xvox
from conformance import coverage, generate, manifests, run
from conformance.writers import VOXELS

BROKEN_TOOLS = Path(__file__).with_name("broken_tools.py")
BROKEN = runpy.run_path(BROKEN_TOOLS)["BROKEN"]
OURS, STAND_INS = manifests.load(manifests.CASES), manifests.load(manifests.STAND_INS)
RULES = [f"R{number}" for number in range(1, 11)]
MANUAL = (manifests.HERE.parent / "docs" / "conformance.md").read_text("utf-8")
SETS = {"cases": OURS, "stand-ins": STAND_INS}


def each_case(where=lambda case: True):
    chosen = [(name, case) for name in SETS for case in SETS[name]["cases"] if where(case)]
    return pytest.mark.parametrize(("name", "case"), chosen, ids=[case["id"] for _, case in chosen])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("it's $data")
    assert generate.main([str(folder)]) == 0
    return folder


@pytest.fixture(scope="module")
def upstream(shared):
    return shared / "corpus" / "rfc4" / "manifest.yaml"


@pytest.fixture(scope="module")
def real(shared, tmp_path_factory):
    """The corpus's real images, under the names that upstream has for them."""
    folder, corpus = tmp_path_factory.mktemp("real"), shared / "corpus"
    inputs = {case["id"]: folder / case["input"] for case in STAND_INS["cases"]}
    for case in json.loads((corpus / "cases.json").read_text())["cases"]:
        if link := inputs.get(case.get("rfc4_case")):
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(corpus / case["path"])
    (folder / "analyze/avg152T1.img").symlink_to(corpus / "analyze/avg152T1.img")
    return folder


@functools.cache
def xvox_tool(path):
    return xvox.validate_orientation(path).to_dict()


def faults(results):
    return {one.id: one.reasons for one in results if one.status != "passed"}


@each_case()
def test_xvox_passes(name, case, data):
    assert faults(run.run_cases(SETS[name] | {"cases": [case]}, xvox_tool, [data / name])) == {}


def test_xvox_passes_the_upstream_manifest(upstream, real, data):
    manifest = manifests.load(upstream)
    folders = manifests.search_path(upstream, manifest, [real, data / "stand-ins"])
    results = list(run.run_cases(manifest, xvox_tool, folders))
    assert faults(results) == {}
    assert run.summary_of(results)["origins"] == {"supplied": 14, "stand-in": 25}
    real_ids = {one.id for one in results if one.input.startswith(str(real))}
    assert real_ids == {f"TC-{number:02}" for number in (8, 9, 10, 23, 30, 37, 48)}


def test_real_images_meet_what_their_stand_ins_do(real):
    results = [one for one in run.run_cases(STAND_INS, xvox_tool, [real]) if one.origin]
    assert (len(results), faults(results)) == (9, {})


@pytest.mark.parametrize("name", BROKEN)
def test_a_tool_that_breaks_one_rule_fails_a_case_of_that_rule(name, data):
    results = run.run_cases(OURS, lambda path: BROKEN[name](xvox_tool(path)), [data / "cases"])
    summary = run.summary_of(list(results))
    assert not summary["ok"]
    assert name.partition("-")[0] in summary["failed_by_rule"]
    assert summary["passed"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(("tool", "status"), [(["-m", "xvox", "conformance"], 0), ([], 1)])
def test_real_commands(tool, status, data, tmp_path):
    words = [sys.executable, *(tool or [str(BROKEN_TOOLS), "R7"]), "{input}"]
    options = ["--data-dir", data / "cases", "--format", "analyze", "--json", tmp_path / "a.json"]
    assert run.main(["--tool", shlex.join(words), *map(str, options)]) == status
    (case,) = json.loads((tmp_path / "a.json").read_text())["cases"]
    assert case["report"]["axes"]["i"] == ["right-to-left", "left-to-right"][status]


def test_ngff_zarr_is_a_second_reader_of_the_stores(data):
    def tool(path):
        return conformance_report(str(path))

    assert faults(run.run_cases(STAND_INS, tool, [data / "stand-ins"], ["ome-zarr"])) == {}


def test_every_rule_and_term_is_covered():
    by_rule = coverage.cases_by_rule(OURS)
    assert list(by_rule) == [*RULES, "C"]
    assert all(by_rule.values())
    assert {name.partition("-")[0] for name in BROKEN} == set(by_rule)
    assert len(coverage.TERMS) == 24
    assert coverage.accepted_terms(OURS) == coverage.accepted_terms(STAND_INS) == {*coverage.TERMS}


def test_the_manual_has_the_coverage_table(capsys):
    coverage.main([])
    assert capsys.readouterr().out in MANUAL


def test_coverage_names_what_is_missing():
    table = coverage.table(OURS | {"cases": OURS["cases"][:9]})
    assert "no pair of opposites serves two axes. | none |" in table.lower()
    assert table.endswith("22 of the 24 terms; not basal-to-apical, base-to-apex.")


def test_the_schema_accepts_what_upstreams_does(upstream):
    theirs = json.loads(upstream.with_name("orientation.schema.json").read_text())
    assert sorted(coverage.TERMS) == sorted(theirs["properties"]["value"]["enum"])
    for key in ("type", "required", "additionalProperties"):
        assert manifests.schema("orientation")[key] == theirs[key]


def test_the_schema_rejects_exactly_the_breaches_of_r2_to_r4():
    for case in OURS["cases"]:
        for orientation in case.get("build", {}).get("orientations", {}).values():
            is_breach = bool({"R2", "R3", "R4"} & set(case["requirements"]))
            fault = orientation is not None and manifests.schema_fault("orientation", orientation)
            assert bool(fault) == is_breach, case["id"]


def test_stand_ins_are_the_rows_of_the_upstream_table(shared):
    source = (shared.parent / "sources" / "rfc4-validation.txt").read_text("utf-8")
    rows = re.findall(r"^([TV]C-\w+)\t`(.*?)`\t(.*?)\t(\S*)", source, re.MULTILINE)
    names = {"xspace": "k", "yspace": "j", "zspace": "i"}
    names |= {"read": "axis0", "phase": "axis1", "slice": "axis2"}
    assert [row[:2] for row in rows] == [(one["id"], one["input"]) for one in STAND_INS["cases"]]
    for (_, _, text, code), case in zip(rows, STAND_INS["cases"], strict=True):
        terms = {
            names.get(axis, axis): term for axis, term in re.findall(r"(\w+) (\w+-to-\w+)", text)
        }
        assert case.get("table", case["expected"].get("axes", {})) == terms
        assert case["expected"]["violations"] == re.findall("`(.*)`", code)


def test_the_manual_names_each_row_that_cannot_be_derived():
    assert len(STAND_INS["cases"]) == 38
    rows = [case for case in STAND_INS["cases"] if "table" in case]
    assert [case["id"] for case in rows] == ["TC-34", "TC-33", "TC-38"]
    assert all("Not derivable" in case["note"] and f"| {case['id']} " in MANUAL for case in rows)


def terms_of(ras_columns):
    terms = {"R": "left-to-right", "A": "posterior-to-anterior", "S": "inferior-to-superior"}
    terms |= {"L": "right-to-left", "P": "anterior-to-posterior", "I": "superior-to-inferior"}
    return [terms[code] for code in nibabel.aff2axcodes(nibabel.affines.from_matvec(ras_columns))]


def has_terms(case, *formats):
    return case["format"] in formats and case["expected"]["axes"]


@each_case(lambda case: has_terms(case, "nifti", "analyze", "minc"))
def test_nibabel_finds_the_expected_terms(name, case, data):
    image = nibabel.load(data / name / case["input"])
    assert terms_of(image.affine[:3, :3]) == list(case["expected"]["axes"].values())
    assert np.unique(image.get_fdata()).tolist() == VOXELS.ravel().tolist()


@each_case(lambda case: has_terms(case, "dicom", "nrrd"))
def test_itk_finds_the_expected_terms(name, case, data):
    path = data / name / case["input"]
    image = SimpleITK.ReadImage(sorted(path.iterdir()) if path.is_dir() else path)
    ras = np.diag([-1, -1, 1]) @ np.reshape(image.GetDirection(), (3, 3))
    assert terms_of(ras) == list(case["expected"]["axes"].values())


@pytest.mark.filterwarnings("ignore::xvox.XvoxWarning")
@each_case(lambda case: case["id"].startswith(("TC-0", "TC-2", "TC-3", "TC-13")))
def test_stand_ins_are_whole_images(name, case, data):
    values = np.unique(xvox.open(data / name / case["input"]))
    assert values.tolist() == list(range(30 if case["format"] in ("dicom", "fdf") else 120))


def test_stand_ins_say_what_they_are(data):
    assert "None is a real scan" in (data / "stand-ins" / "STAND-INS.txt").read_text()
    for case in STAND_INS["cases"]:
        path = data / "stand-ins" / case["input"]
        files = [one for one in path.rglob("*") if one.is_file()] or [path]
        if case["format"] == "nifti":
            content = nibabel.load(path).header["descrip"].item()
        else:
            content = b"".join(file.read_bytes() for file in files)
        assert f"stand-in for {case['id']}".encode() in content


def test_generating_replaces_its_own_files_and_no_others(tmp_path, capsys):
    manifest, folder = tmp_path / "one.yaml", tmp_path / "cases"
    for case in STAND_INS["cases"][-2:]:
        manifest.write_text(json.dumps({"cases": [case]}))
        generate.generate(manifest, "generated", folder)
    assert sorted(one.name for one in folder.iterdir()) == ["GENERATED.txt", "wsi"]
    (folder / "GENERATED.txt").unlink()
    assert generate.main([str(tmp_path)]) == 1
    assert "were not generated" in capsys.readouterr().err
    assert (folder / "wsi" / "CMU-1-Small-Region.svs").exists()


def test_ids_and_inputs_are_unique():
    for manifest in SETS.values():
        for key in ("id", "input"):
            assert set(Counter(case[key] for case in manifest["cases"]).values()) == {1}


def test_the_suite_imports_nothing_of_xvox():
    imported = set()
    for file in manifests.HERE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported |= {getattr(node, "module", one.name).split(".")[0] for one in node.names}
    assert "nibabel" in imported
    assert not imported & {"xvox", "support"}
