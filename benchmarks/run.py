"""Run the benchmarks, print their tables, and write the tables into docs/performance.md.

The run stops if the outputs of xvox and a peer disagree. Otherwise it ends by printing whether each
target is met, and the exit code is 1 if any target is missed.
"""

import argparse
import importlib
import os
import platform
import re
import sys
from importlib import metadata
from pathlib import Path

from table import format_header, format_table
from timing import in_new_process

NAMES = (
    "render",
    "live",
    "layers",
    "browser",
    "stream",
    "read",
    "write",
    "convert",
    "model",
    "measure",
    "smooth",
    "warp",
    "startup",
    "growth",
)
GPU = "gpu"  # runs only when it is named, and never changes the page
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
PACKAGES = (
    *("numpy", "xarray", "dask", "zarr", "wgpu", "vtk", "pygfx"),
    *("SimpleITK", "tensorstore", "ngff-zarr", "ome-zarr", "nilearn", "scikit-image"),
)


def run_benchmark(name):
    """Return the benchmark's rows, and print each row as soon as it is measured."""
    rows = []
    for row in importlib.import_module(name).rows():
        if not rows:
            print(f"\n{name}\n\n{format_header(row.columns)}")
        print(row, flush=True)
        rows.append(row)
    return rows


def describe_machine():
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
    parser.add_argument(
        "names",
        nargs="*",
        help=f"the benchmarks to run: {', '.join(NAMES)} (default: all), or {GPU}",
    )
    parser.add_argument(
        "--print-only", action="store_true", help="do not change docs/performance.md"
    )
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in (*NAMES, GPU)]:
        known = ", ".join((*NAMES, GPU))
        parser.error(f"unknown benchmarks: {', '.join(unknown)}. Choose from {known}.")
    options.print_only |= GPU in options.names
    verdicts = []
    for name in options.names or NAMES:
        rows = in_new_process(run_benchmark, name)
        if not options.print_only:
            write_section(name, format_table(rows))
        verdicts += [verdict for row in rows if (verdict := row.check()) is not None]
    machine = in_new_process(describe_machine)
    if not options.print_only:
        write_section("machine", machine)
    print(f"\n{machine}\n")
    for verdict in verdicts:
        print(f"{'met   ' if verdict.is_met else 'MISSED'}  {verdict.description}")
    sys.exit(0 if all(verdict.is_met for verdict in verdicts) else 1)


if __name__ == "__main__":
    main()
