"""Run the benchmarks, each beside its peers, and write their tables into docs/performance.md.

Outputs that disagree end the run. The exit code is 1 if a target is missed.
"""

import argparse
import importlib
import os
import platform
import re
import sys
from importlib import metadata
from pathlib import Path

from table import HEADER
from timing import in_new_process

NAMES = ("render", "live", "stream", "read", "write", "model", "startup", "growth")
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
PACKAGES = (
    *("numpy", "xarray", "dask", "zarr", "wgpu", "vtk", "pygfx"),
    *("SimpleITK", "tensorstore", "ngff-zarr", "ome-zarr"),
)


def measured(name):
    rows = []
    for row in importlib.import_module(name).rows():
        print(row, flush=True)
        rows.append(row)
    return rows


def machine():
    from xvox.render.device import find_adapter

    about, info = Path("/proc/cpuinfo"), find_adapter().info
    model = about.exists() and re.search(r"model name\s*: (.*)", about.read_text())
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in PACKAGES)
    return (
        f"- {os.cpu_count()} cores of {model[1] if model else platform.processor()}\n"
        f"- Graphics: {info['device']}, {info['description']}\n"
        f"- Python {platform.python_version()}, {versions}"
    )


def write_section(name, text):
    before, rest = PAGE.read_text(encoding="utf-8").split(mark := f"<!-- {name} -->\n")
    PAGE.write_text(f"{before}{mark}\n{text}\n\n{rest[rest.index('<!-- end') :]}", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(NAMES)}; by default all")
    missed = []
    for name in parser.parse_args().names or NAMES:
        rows = in_new_process(measured, name)
        write_section(name, "\n".join([HEADER, *map(str, rows)]))
        missed += [f"Missed: {row.work}, beside {row.peer}" for row in rows if not row.met]
    write_section("machine", in_new_process(machine))
    sys.exit("\n".join(missed) or 0)


if __name__ == "__main__":
    main()
