"""Time the reference scene beside VTK and pygfx, and check that the pictures agree.

Run it with ``nox -s bench``. It exits with 1 if pictures differ or a target is missed.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path

import numpy as np
import scene
from PIL import Image

DEGREES_PER_FRAME = 7
# The mean difference in grey levels, over the pixels that either picture lights.
LARGEST_DIFFERENCE = 3.0

RENDERERS = {
    "xvox": scene.with_xvox,
    "VTK GPU mapper": scene.with_vtk_gpu,
    "VTK CPU ray caster": scene.with_vtk_cpu,
    "pygfx": scene.with_pygfx,
}
# For each mode, the peers and how many times as fast as each xvox must be.
TARGETS = {
    "dvr": {"VTK GPU mapper": 5.0, "VTK CPU ray caster": 1.0},
    "mip": {"VTK GPU mapper": None, "VTK CPU ray caster": None, "pygfx": None},
}

_draw = None


def _prepare(name, mode):
    global _draw
    _draw = RENDERERS[name](scene.load_volume(), mode)
    for warm_up in (-2, -1):
        _draw(warm_up * DEGREES_PER_FRAME)
    return _draw.driver


def _timed_frame(degrees):
    start = time.perf_counter()
    picture = _draw(degrees)
    return time.perf_counter() - start, picture


def measure(mode, frames):
    """Each renderer has a process of its own, and they take turns frame by frame."""
    names = ["xvox", *TARGETS[mode]]
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
        drivers = {name: workers[name].submit(_prepare, name, mode).result() for name in names}
        results = {name: [] for name in names}
        for frame in range(frames):
            for name, worker in workers.items():
                results[name].append(
                    worker.submit(_timed_frame, frame * DEGREES_PER_FRAME).result()
                )
    return drivers, {name: tuple(zip(*pairs, strict=True)) for name, pairs in results.items()}


def difference(ours, theirs):
    lit = (ours > 0) | (theirs > 0)
    return np.abs(ours.astype(float) - theirs)[lit].mean() if lit.any() else np.inf


def report(mode, frames, folder):
    """Print a row for each renderer, and return what failed."""
    drivers, results = measure(mode, frames)
    our_times, our_pictures = results["xvox"]
    failures = []
    for name, (times, pictures) in results.items():
        ratio = statistics.median(times) / statistics.median(our_times)
        worst = max(map(difference, our_pictures, pictures))
        print(
            f"| {mode.upper()} | {name} | {statistics.median(times) * 1000:.0f} | {ratio:.1f} "
            f"| {worst:.2f} | {drivers[name]} |"
        )
        if worst > LARGEST_DIFFERENCE:
            failures.append(f"{mode}: the pictures of xvox and {name} differ by {worst:.1f}")
        if ratio < (target := TARGETS[mode].get(name) or 0):
            failures.append(f"{mode}: xvox is {ratio:.2f} times as fast as {name}, not {target}")
    if folder:
        last = np.hstack([pictures[-1] for _, pictures in results.values()])
        Image.fromarray(last).save(folder / f"reference-{mode}.png")
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=24)
    parser.add_argument("--pictures", type=Path, help="a folder for the last frames, side by side")
    arguments = parser.parse_args()
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("wgpu", "vtk", "pygfx"))
    print(f"{os.cpu_count()} cores; {versions}; median of {arguments.frames} frames\n")
    print("| Mode | Renderer | ms a frame | Time / xvox's | Grey levels from xvox | Driver |")
    print("|---|---|---|---|---|---|")
    failures = [
        failure
        for mode in TARGETS
        for failure in report(mode, arguments.frames, arguments.pictures)
    ]
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
