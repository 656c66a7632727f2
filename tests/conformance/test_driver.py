import json
import shlex
import subprocess
import sys

import pytest

from conformance import manifests, run
from conformance.scoring import differences

RIGHT = {"rfc4_valid": True, "axes": {"x": "left-to-right"}, "violations": [], "warnings": []}
CASE = {"id": "one", "format": "ome-zarr", "input": "a $b; 'é'.json", "expected": RIGHT}
ECHO = "import sys; sys.stdout.buffer.write(open(sys.argv[1], 'rb').read())"


def python(code):
    return shlex.join([sys.executable, "-S", "-c", code, "{input}"])


@pytest.fixture
def drive(tmp_path, capsys):
    """The input holds the right report, and the default tool prints its input."""
    (tmp_path / CASE["input"]).write_text(json.dumps(RIGHT))

    def drive(*options, cases=(CASE,), tool=None):
        manifest = tmp_path / "manifest.yaml"
        manifest.write_text(cases if isinstance(cases, str) else json.dumps({"cases": cases}))
        words = ["--tool", tool or python(ECHO), "--manifest", manifest, *options]
        return run.main(list(map(str, words))), "".join(capsys.readouterr())

    return drive


@pytest.mark.parametrize(
    ("expected", "change", "reason"),
    [
        ({}, {}, None),
        ({}, {"rfc4_valid": None}, "rfc4_valid: expected True, got None"),
        ({"rfc4_valid": None}, {}, "rfc4_valid: expected None, got True"),
        ({}, {"rfc4_valid": 1}, "not the canonical JSON: at $.rfc4_valid"),
        ({}, {"axes": [{"name": "x"}]}, "not the canonical JSON: at $.axes"),
        ({}, {"violations": [{}]}, "not the canonical JSON: at $.violations[0]"),
        ({}, {"axes": {}}, "axis 'x': expected 'left-to-right', got None"),
        ({"axes": {}}, {}, "axis 'x': expected None, got 'left-to-right'"),
        ({"axes": {}, "unscored_axes": ["x"]}, {}, None),
        ({}, {"violations": ["bad-type"]}, "surplus violation 'bad-type'"),
        ({"violations": ["bad-type"]}, {}, "missing violation 'bad-type'"),
        ({"violations": ["bad-type"]}, {"violations": [{"code": "bad-type"}, "bad-type"]}, None),
        ({"any_violation": True}, {"violations": ["its-own"]}, None),
        ({"any_violation": True}, {}, "missing violation, of any code"),
        ({"warnings": ["no-iop"]}, {}, "missing warning 'no-iop'"),
        ({}, {"warnings": ["its-own"]}, None),
        ({}, {"warnings": ["scored"]}, "surplus warning 'scored'"),
    ],
)
def test_scoring(expected, change, reason):
    found = differences(RIGHT | expected, RIGHT | change, ["scored"])
    assert [one[: len(reason or "")] for one in found] == ([reason] if reason else [])


def test_a_violation_is_surplus_where_a_case_names_none():
    report = RIGHT | {"violations": ["no-metadata"]}
    assert differences({"axes": RIGHT["axes"]}, report) == ["surplus violation 'no-metadata'"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_pass_and_its_json(drive, tmp_path, encoding):
    (tmp_path / CASE["input"]).write_text(json.dumps(RIGHT), encoding)
    status, text = drive("--json", tmp_path / "out.json")
    written = json.loads((tmp_path / "out.json").read_text())
    assert (status, written["ok"], written["cases"][0]["report"]) == (0, True, RIGHT)
    assert "1 passed, 0 failed, 0 skipped" in text


@pytest.mark.parametrize(
    ("tool", "reason"),
    [
        (python(f"{ECHO}; sys.exit('it broke')"), "exit status 1: 'it broke'"),
        (python(f"print('hello'); {ECHO}"), "stdout is not one JSON document"),
        (python("pass"), "stdout is not one JSON document"),
        (python("print([])"), "not the canonical JSON"),
        ("./no-such-program {input}", "could not start"),
    ],
)
def test_a_tool_without_a_report_fails(drive, tool, reason):
    status, text = drive(tool=tool)
    assert (status, reason in text) == (1, True)


def test_a_tool_that_hangs_fails(drive):
    status, text = drive("--timeout", 0.05, tool=python("import time; time.sleep(60)"))
    assert (status, "no answer in 0.05 s" in text) == (1, True)


def test_skips(drive):
    absent = CASE | {"id": "two", "input": "absent"}
    assert drive(cases=[CASE, absent])[0] == 0
    assert drive("--no-skips", cases=[CASE, absent])[0] == 1
    for cases in ([absent], []):
        status, text = drive(cases=cases)
        assert (status, "Nothing ran" in text) == (1, True)


def test_formats_can_be_chosen(drive):
    cases = [CASE, CASE | {"format": "nrrd"}, CASE | {"format": "minc", "expected": {"axes": {}}}]
    status, text = drive("--format", "nrrd", "--format", "ome-zarr", cases=cases)
    assert (status, "2 passed, 0 failed, 0 skipped" in text) == (0, True)


def test_the_first_folder_with_the_input_wins_and_stand_ins_are_labelled(drive, tmp_path):
    for name in ("empty", "made"):
        (tmp_path / name).mkdir()
    (tmp_path / "made" / "STAND-INS.txt").touch()
    (tmp_path / "made" / CASE["input"]).write_text(json.dumps(RIGHT))
    assert "Inputs: 1 supplied" in drive()[1]
    folders = ["--data-dir", tmp_path / "empty", "--data-dir", tmp_path / "made"]
    assert "Inputs: 1 stand-in" in drive(*folders)[1]


@pytest.mark.parametrize(
    ("options", "keywords", "cause"),
    [
        ([], {"tool": "tool"}, "has no {input}"),
        ([], {"tool": "tool '{input}"}, "No closing quotation"),
        (["--format", "nifty"], {}, "Choose from ome-zarr"),
        (["--data-dir", "absent"], {}, "absent is not a folder"),
        (["--json", "absent/out.json"], {}, "absent is not a folder"),
        (["--manifest", "absent.yaml"], {}, "absent.yaml"),
        ([], {"cases": "cases: ["}, "manifest.yaml is not YAML"),
        ([], {"cases": ""}, "manifest.yaml is not a manifest"),
        ([], {"cases": [CASE | {"expected": {}}]}, "$.cases[0].expected"),
        ([], {"cases": [CASE | {"expected": {"violation": []}}]}, "'violation' was unexpected"),
    ],
)
def test_a_mistake_gets_one_line(drive, options, keywords, cause):
    status, text = drive(*options, **keywords)
    assert (status, text.count("\n"), cause in text) == (2, 1, True)


@pytest.mark.slow
def test_the_command_fails_when_nothing_ran(tmp_path):
    words = ["-m", "conformance.run", "--tool", "tool {input}", "--data-dir", tmp_path]
    done = subprocess.run([sys.executable, *words], cwd=manifests.HERE.parent, capture_output=True)
    assert (done.returncode, done.stderr) == (1, b"")
    assert b"Nothing ran" in done.stdout
