"""Programs written against the public API keep working."""

import argparse
import json

import pytest
from promises import api


@pytest.fixture(scope="module")
def current():
    return api.describe()


def test_nothing_promised_is_removed_or_changed(current):
    faults = api.broken(api.recorded(), current)
    assert not faults, "\n".join(faults)


def test_everything_public_is_recorded(current):
    new = api.unrecorded(api.recorded(), current)
    assert not new, f"{new} would be promised for ever. If that is meant, run: {api.COMMAND}"


@pytest.mark.parametrize(
    ("changed", "fault"),
    [
        (lambda a, b=1: 0, "c is gone"),
        (lambda a, bee=1, *, c=2: 0, "b is gone"),
        (lambda a, b=3, *, c=2: 0, "b had default 1, and has 3"),
        (lambda a, b, *, c=2: 0, "b is now required"),
        (lambda a, b=1, *, c=2, d: 0, "d is now required"),
        (lambda a, d=0, b=1, *, c=2: 0, "b had position 1, and has 2"),
        (lambda a, *, b=1, c=2: 0, "b had position 1, and has none"),
        (lambda a, /, b=1, *, c=2: 0, "a had keyword True, and has none"),
        (lambda a, b=1, d=0, *, c=2: 0, None),
        (lambda a, b=1, c=2: 0, None),
        (lambda a=0, b=1, *, c=2: 0, None),
        (lambda a, b=1, *, c=2, **more: 0, None),
    ],
)
def test_a_changed_signature_is_a_break_or_an_addition(changed, fault):
    was, now = ({"f()": api.parameters(one)} for one in (lambda a, b=1, *, c=2: 0, changed))
    if fault:
        assert f"f(): {fault}" in api.broken(was, now)
    else:
        assert not api.broken(was, now)
        assert api.unrecorded(was, now)


@pytest.mark.parametrize(
    ("change", "faults"),
    [
        ({"choices": "a"}, ["--mode b is gone"]),
        ({"required": True}, ["--mode had default None, and has none", "--mode is now required"]),
        ({"nargs": 2}, ["--mode had values 1, and has 2"]),
        ({"choices": "abc"}, []),
    ],
)
def test_a_changed_flag_is_a_break_or_an_addition(change, faults):
    def described(**options):
        parser = argparse.ArgumentParser(prog="tool")
        parser.add_subparsers().add_parser("run").add_argument("--mode", **options)
        return api.commands(parser)

    was, now = described(choices="ab"), described(**{"choices": "ab"} | change)
    assert api.broken(was, now) == [f"tool run: {fault}" for fault in faults]
    assert faults or api.unrecorded(was, now) == ["tool run: --mode c"]


def test_recording_adds_promises_but_drops_none(current, tmp_path, monkeypatch):
    monkeypatch.setattr(api, "describe", lambda: current)
    monkeypatch.setattr(api, "RECORD", tmp_path / "api.json")
    api.RECORD.write_text("{}")
    assert "xvox.open()" in api.unrecorded({}, current)
    api.record()
    assert api.recorded() == current

    api.RECORD.write_text(json.dumps(older := current | {"xvox.former()": {}}))
    with pytest.raises(SystemExit, match=r"xvox.former\(\) is gone"):
        api.record()
    assert api.recorded() == older
