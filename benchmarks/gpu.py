"""Run the render tests on a GPU, then compare large frames with VTK's GPU mapper in each mode.

This needs no network and no reference data. On a software driver it draws a small volume instead,
which only checks this script, so its rows have no targets.
"""

import importlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import renderers
from render import GPU, LARGEST_DIFFERENCE, LARGEST_LIT_DIFFERENCE
from scene import Scene
from table import Row, SoloRow
from timing import in_new_process, new_process

# The volume's edge, the picture's size and the number of frames.
FULL, SMALL = (1024, (1920, 1080), 36), (192, (384, 216), 2)
DEGREES_PER_FRAME = 7
TARGET, FRAME_SECONDS = 2, 1 / 120
WHITE = 4000
# VTK's GPU mapper adds ambient light as white instead of in the voxel's colour, and leaves regions
# without a gradient dark. The two renderers therefore agree only on bright, fairly opaque surfaces.
BONE = {"window": (0, 2400), "opacity": ((0, 0), (1900, 0), (2400, 0.9))}
MODES = {
    "DVR": {"mode": "dvr"},
    "Shaded DVR": {"mode": "dvr", "shaded": True, **BONE},
    "MIP": {"mode": "mip"},
    # VTK ends a volume at its outer voxels' centres. Against black, that would differ by a line.
    "MinIP": {"mode": "minip", "background": (1.0, 1.0, 1.0)},
    "Mean": {"mode": "mean"},
    "Isosurface": {"mode": "iso", "shaded": True, "threshold": 2000},
}

_draw = None


def has_gpu():
    from xvox.render.device import find_adapter

    return find_adapter().info["adapter_type"] != "CPU"


def run_render_tests():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not corpus", "tests/render"]
    # With CI set, a missing adapter fails the tests instead of skipping them.
    options = {"cwd": Path(__file__).parents[1], "env": os.environ | {"CI": "1"}}
    return subprocess.run(command, check=False, **options).returncode


def save_head(path, edge):
    import xvox

    np.save(path, xvox.phantom(edge).values.clip(max=WHITE))


def make_scene(path, size, settings):
    values = np.load(path)
    if settings["mode"] == "minip":
        values = WHITE - values  # Every ray crosses air, so the plain minimum would be black.
    opacity = ((0, 0), (1000, 0), (WHITE, 0.3))
    # The voxels are cubes of side 1, and the volume fills the picture's height.
    head = Scene(values, (1, 1, 1), (0, WHITE), opacity, height=1.05 * len(values), size=size)
    return replace(head, **settings)


def _prepare(name, is_gpu, *scene):
    global _draw
    shown = make_scene(*scene)
    if name == GPU:
        for module in renderers.VTK_MODULES:
            importlib.import_module(module)
        _draw = renderers.with_vtk_gpu(shown)
    else:
        # Like VTK, xvox holds the whole volume and draws it at full resolution.
        _draw = renderers.with_xvox(shown, level=0, memory="3GiB")
    _draw(-DEGREES_PER_FRAME)
    if name == GPU and is_gpu:
        driver = re.search(r"renderer string:\s*(.*)", _draw.window.ReportCapabilities())[1]
        if re.search("llvmpipe|softpipe|swiftshader|basic render", driver, re.IGNORECASE):
            raise RuntimeError(
                f"VTK draws on the CPU, with {driver}. Install the GPU's EGL driver."
            )


def _timed_frame(degrees):
    _draw(degrees)  # loads the bricks that this angle reveals
    start = time.perf_counter()
    picture = _draw(degrees + 1)
    return time.perf_counter() - start, picture


def compare(count, *arguments):
    """Return the median seconds of xvox and of VTK, and the most by which their pictures differ."""
    with ExitStack() as stack:
        workers = {name: stack.enter_context(new_process()) for name in ("xvox", GPU)}
        for job in [worker.submit(_prepare, name, *arguments) for name, worker in workers.items()]:
            job.result()
        ours, theirs, worst = [], [], 0
        for degrees in range(0, count * DEGREES_PER_FRAME, DEGREES_PER_FRAME):
            frames = [worker.submit(_timed_frame, degrees).result() for worker in workers.values()]
            (our_seconds, our_picture), (their_seconds, their_picture) = frames
            ours.append(our_seconds)
            theirs.append(their_seconds)
            background = our_picture[0, 0]
            worst = max(worst, renderers.difference(our_picture, their_picture, background))
    return statistics.median(ours), statistics.median(theirs), worst


def compare_modes(is_gpu):
    edge, size, count = FULL if is_gpu else SMALL
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(save_head, path := Path(folder, "head.npy"), edge)
        for name, settings in MODES.items():
            ours, theirs, worst = compare(count, is_gpu, path, size, settings)
            work = f"{name}, {edge}³ at {size[0]}\N{MULTIPLICATION SIGN}{size[1]}"
            yield Row(work, f"{GPU} ({worst:.1f})", ours, theirs, TARGET if is_gpu else None)
            if is_gpu:
                yield SoloRow(f"{work}, a frame", ours, FRAME_SECONDS)
            limit = LARGEST_LIT_DIFFERENCE if settings.get("shaded") else LARGEST_DIFFERENCE
            yield SoloRow(f"{work}, difference from VTK", worst, limit, "grey levels")


def rows():
    """A failed test or a differing picture is a missed target, so that the other figures follow."""
    if not (is_gpu := in_new_process(has_gpu)):
        print("There is no GPU. The figures below only show that this benchmark runs.")
    yield SoloRow("Exit code of the render tests", run_render_tests(), limit=0, unit="")
    yield from compare_modes(is_gpu)
