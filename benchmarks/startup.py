"""Time whole processes that import xvox or check one store for conformance."""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from table import Row
from timing import median_seconds

import xvox


def output_of(*command):
    program = Path(sys.executable).with_name(command[0])
    return subprocess.run([program, *command[1:]], check=True, capture_output=True).stdout


def rows():
    ways = {
        name: partial(output_of, "python", "-c", f"import {name}") for name in ("xvox", "xarray")
    }
    seconds = median_seconds(ways, 15).values()
    yield Row("`import xvox`", "`import xarray`", *seconds, target=1 / 1.15)
    with tempfile.TemporaryDirectory() as folder:
        xvox.phantom(16).vox.save(store := Path(folder, "a.ome.zarr"))
        ways = {
            tool: partial(output_of, tool, "conformance", store) for tool in ("xvox", "ngff-zarr")
        }
        ours, theirs = (json.loads(way()) for way in ways.values())
        assert (ours["axes"], ours["rfc4_valid"]) == (theirs["axes"], theirs["rfc4_valid"])
        seconds = median_seconds(ways, 7).values()
        yield Row("`xvox conformance`", "`ngff-zarr conformance`", *seconds, target=1)
