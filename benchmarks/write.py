"""Writing a pyramid beside ngff-zarr, and how time and memory grow with the volume."""

import argparse
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import zarr
from zarr.codecs import ZstdCodec

EDGE, LEVELS = 512, 4
CODEC = ZstdCodec(level=1, checksum=True)
NGFF_METHODS = ("itkwasm_bin_shrink", "dask_bin_shrink")


def make_source(path, repeats):
    """The phantom with noise, as an OME-Zarr of one level in 64³ zstd chunks."""
    import xvox

    noise = np.random.default_rng(0).integers(0, 64, (EDGE,) * 3, dtype=np.uint16)
    values = xvox.phantom(EDGE).values + noise
    axes = [{"name": name, "type": "space", "unit": "millimeter"} for name in "zyx"]
    dataset = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 1]}]}
    ome = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": [dataset]}]}
    array = zarr.create_group(path, attributes={"ome": ome}).create_array(
        "0", shape=(EDGE * repeats, EDGE, EDGE), dtype="u2", chunks=(64,) * 3, compressors=CODEC
    )
    for repeat in range(repeats):
        array[repeat * EDGE : (repeat + 1) * EDGE] = values


def with_xvox(source, target):
    import xvox

    xvox.open(source).vox.save(target)


def with_ngff_zarr(source, target, method):
    import dask.array
    import ngff_zarr

    image = ngff_zarr.to_ngff_image(dask.array.from_zarr(f"{source}/0"), dims=("z", "y", "x"))
    factors = [2**level for level in range(1, LEVELS)]
    pyramid = ngff_zarr.to_multiscales(image, factors, ngff_zarr.Methods(method), 64, cache=False)
    ngff_zarr.to_ngff_zarr(target, pyramid, version="0.5", compressors=[CODEC])


def run_here(way, source, target):
    """Imports are left out of the time, but not of the memory."""
    if way == "xvox":
        import xvox.formats.ome_zarr.reader
        import xvox.formats.saving  # noqa: F401
    else:
        import dask.array  # noqa: F401
        import ngff_zarr  # noqa: F401
    start = time.perf_counter()
    with_xvox(source, target) if way == "xvox" else with_ngff_zarr(source, target, way)
    print(json.dumps([time.perf_counter() - start, peak_mebibytes()]))


def peak_mebibytes():
    # On Linux, ru_maxrss includes what the parent had before it started this program.
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measured(way, source, target):
    shutil.rmtree(target, ignore_errors=True)
    os.sync()  # so that no run pays for the writes of the one before
    command = [sys.executable, __file__, "--run", way, source, target]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def levels_of(store):
    group = zarr.open_group(store, mode="r")
    return [group[one["path"]] for one in group.attrs["ome"]["multiscales"][0]["datasets"]]


def main(folder, rounds):
    small, large = folder / "small.zarr", folder / "large.zarr"
    make_source(small, 1)
    make_source(large, 10)
    jobs = [("xvox", small), *((method, small) for method in NGFF_METHODS), ("xvox", large)]
    targets = [folder / f"{number}.ome.zarr" for number in range(len(jobs))]
    runs = [
        [measured(*job, target) for job, target in zip(jobs, targets, strict=True)]
        for _ in range(rounds)
    ]
    for theirs in targets[1:-1]:
        pairs = zip(levels_of(targets[0]), levels_of(theirs), strict=True)
        for number, (mine, other) in enumerate(pairs):
            # Each level may round once more.
            assert np.abs(mine[:].astype("i4") - other[:]).max() <= number, (theirs, number)
    medians = [
        [statistics.median(figures) for figures in zip(*job, strict=True)]
        for job in zip(*runs, strict=True)
    ]
    print("| Writer | Voxels | Seconds | Ratio | Peak MiB | Ratio |\n|---|---|---|---|---|---|")
    for (way, source), (seconds, peak) in zip(jobs, medians, strict=True):
        name = way if way == "xvox" else f"ngff-zarr, `{way}`"
        times = f"{seconds:.2f} | {seconds / medians[0][0]:.1f}"
        voxels = "512³" if source == small else "10 \N{MULTIPLICATION SIGN} 512³"
        print(f"| {name} | {voxels} | {times} | {peak:.0f} | {peak / medians[0][1]:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--run", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.run:
        run_here(*arguments.run)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch), arguments.rounds)
