"""Describe the public API, and compare it with the promises in api.json.

``python tests/promises/api.py`` records additions. It refuses while a promise is broken.

A description maps each public name to its parts (parameters, flags or values), and each part to
the facts that a caller can rely on.
"""

import argparse
import dataclasses
import inspect
import json
import sys
import tomllib
from pathlib import Path

import xarray as xr

import xvox
from xvox.cli.main import _make_parser
from xvox.formats import registry
from xvox.orientation.report import Finding
from xvox.scene.picking import Pick
from xvox.scene.settings import MODES, PRESETS, Settings
from xvox.storage.http_routing import _REQUEST_OPTIONS, HttpOptions
from xvox.storage.stats import Network
from xvox.viewer.view import View

RECORD = Path(__file__).with_name("api.json")
COMMAND = "python tests/promises/api.py"

_PROTOCOLS = ("__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__")


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    listed = [one for one in listed if one.name not in ("self", "cls")]
    return dict(_parameter(one, position) for position, one in enumerate(listed))


def _parameter(one, position):
    if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
        return "*" if one.kind is one.VAR_POSITIONAL else "**", {}
    facts = {"required": True} if one.default is one.empty else {"default": repr(one.default)}
    if one.kind is not one.KEYWORD_ONLY:
        facts["position"] = position
    if one.kind is not one.POSITIONAL_ONLY:
        facts["keyword"] = True
    return one.name, facts


def members(prefix, owner):
    """Methods end with "()", so that one cannot become a property unnoticed."""
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    found = {}
    for name in {*dir(owner), *(field.name for field in fields)}:
        if not name.startswith("_") or name in _PROTOCOLS:
            member = getattr(owner, name, None)
            if inspect.isroutine(member):
                found[f"{prefix}.{name}()"] = {} if name in _PROTOCOLS else parameters(member)
            else:
                found[f"{prefix}.{name}"] = {}
    return found


def exports(module):
    found = {}
    for name in module.__all__:
        one, full = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.isclass(one) and issubclass(one, BaseException | xr.Index):
            # Users catch, filter or recognise these; only xvox makes them.
            bases = [base for base in one.__mro__[1:-1] if "._" not in base.__module__]
            found[full] = {f"is a {base.__name__}": {} for base in bases}
        elif one is xvox.OrientationReport:
            found |= {full: {}} | members(full, one)
        elif callable(one):
            found[f"{full}()"] = parameters(one)
            found |= members(full, one) if inspect.isclass(one) else {}
        else:
            found[full] = {}
    return found


def commands(parser):
    found, positionals = {parser.prog: {}}, 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                found |= commands(command)
        elif action.option_strings:
            for flag in action.option_strings:
                found[parser.prog] |= _argument(flag, action)
        else:
            positionals += 1
            found[parser.prog] |= _argument(f"argument {positionals}", action)
    return found


def _argument(name, action):
    facts = {"values": 1 if action.nargs is None else action.nargs}
    if action.required:
        facts["required"] = True
    elif action.default is not argparse.SUPPRESS:
        facts["default"] = repr(action.default)
    if action.type in (int, float):
        facts["type"] = action.type.__name__
    if isinstance(action, argparse._AppendAction):
        facts["repeats"] = True
    return {name: facts} | {f"{name} {choice}": {} for choice in action.choices or ()}


def _format_options():
    return {
        f"xvox.open(format={format!r})": {
            name: facts
            for name, facts in parameters(registry.FORMATS[format].load_reader().read).items()
            if "position" not in facts
        }
        for format in registry.FORMATS
    }


def _values():
    project = tomllib.loads((RECORD.parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
    http = [field.name for field in dataclasses.fields(HttpOptions) if field.name != "request"]
    values = {
        "da.vox.save(format=)": registry.WRITERS,
        "da.vox.save(version=)": registry.WRITERS["ome-zarr"].versions,
        "da.vox.render(mode=)": MODES,
        "da.vox.render(preset=)": PRESETS,
        "view.state": [field.name for field in dataclasses.fields(Settings)],
        "xvox.open(storage_options=)": [*http, *_REQUEST_OPTIONS],
        "extras": project["optional-dependencies"],
        "xarray engines": project["entry-points"]["xarray.backends"],
    }
    return {name: {value: {} for value in listed} for name, listed in values.items()}


def describe():
    accessor = xvox.create_voxeldata([[[0]]], dims="kji", spacing=(1, 1, 1)).vox
    owners = {
        "da.vox": type(accessor),
        "da.vox.affine": type(accessor.affine),
        "da.vox.network": Network,
        "view": View,
        "pick": Pick,
        "finding": Finding,
    }
    found = {}
    for module in (xvox, xvox.testing, xvox.testing.strategies):
        found |= exports(module)
    for prefix, owner in owners.items():
        found |= members(prefix, owner)
    return found | _format_options() | _values() | commands(_make_parser())


def broken(promised, current):
    """What a program that was written against ``promised`` would stumble on."""
    faults = [f"{name} is gone" for name in promised if name not in current]
    for name in promised.keys() & current.keys():
        was, now = promised[name], current[name]
        faults += [f"{name}: {part} is gone" for part in was if part not in now]
        for part, facts in now.items():
            before = was.get(part, {})
            if facts.get("required") and not before.get("required"):
                faults.append(f"{name}: {part} is now required")
            faults += [
                f"{name}: {part} had {fact} {value}, and has {facts.get(fact, 'none')}"
                for fact, value in before.items()
                if fact != "required" and not _keeps(fact, value, facts.get(fact))
            ]
    return sorted(faults)


def _keeps(fact, before, now):
    wider = {1: ("?", "+", "*"), "?": ("*",), "+": ("*",)} if fact == "values" else {}
    return now == before or now in wider.get(before, ())


def unrecorded(promised, current):
    names = [name for name in current if name not in promised]
    return names + [
        f"{name}: {part}"
        for name in promised
        for part, facts in current.get(name, {}).items()
        if promised[name].get(part) != facts
    ]


def recorded():
    return json.loads(RECORD.read_text("utf-8"))


def record():
    current = describe()
    if faults := broken(recorded(), current):
        sys.exit("\n".join(["Nothing was recorded, because promises are broken:", *faults]))
    RECORD.write_text(_as_text(current), "utf-8")


def _as_text(description):
    """JSON with one part on each line, so that a diff shows what was promised."""

    def entry(name, parts):
        lines = ",\n".join(f"    {json.dumps(one)}: {json.dumps(parts[one])}" for one in parts)
        return f"  {json.dumps(name)}: " + (f"{{\n{lines}\n  }}" if parts else "{}")

    return "{\n" + ",\n".join(entry(*one) for one in sorted(description.items())) + "\n}\n"


if __name__ == "__main__":
    record()
