"""``xvox conformance`` on one store beside ``ngff-zarr conformance``, each in a new process."""

import json
import subprocess
import sysconfig
import tempfile
from functools import partial
from pathlib import Path

from timing import median_seconds

import xvox

ROUNDS = 9


def run(tool, store):
    command = [Path(sysconfig.get_path("scripts"), tool), "conformance", store]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def main():
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "head.ome.zarr")
        xvox.phantom(160).vox.save(store)
        ways = {tool: partial(run, tool, store) for tool in ("xvox", "ngff-zarr")}
        if len({json.dumps(way(), sort_keys=True) for way in ways.values()}) != 1:
            raise SystemExit("The two tools give different answers, so they are not comparable.")
        ours, peers = median_seconds(ways, ROUNDS).values()
    print(f"One store: xvox {ours:.2f} s, ngff-zarr {peers:.2f} s, ratio {ours / peers:.2f}")
    if ours > peers:
        raise SystemExit("xvox conformance is the slower.")


if __name__ == "__main__":
    main()
