"""Compare frame times with VTK and pygfx, and check that their pictures match xvox's.

Renderers may sample as they like, so each one's error is compared too: the mean difference between
its picture and its own converged picture.
"""

import importlib
import statistics
import time
from contextlib import ExitStack
from functools import partial

import renderers
import scene
from table import Row
from timing import new_process

DEGREES_PER_FRAME = 14
ANGLES = range(0, 12 * DEGREES_PER_FRAME, DEGREES_PER_FRAME)
ERROR_ANGLES = ANGLES[::3]
# In grey levels. Shaded pictures get more tolerance, since renderers differ in their gradients.
LARGEST_DIFFERENCE, LARGEST_LIT_DIFFERENCE = 3, 12

CPU, GPU, FASTER = "VTK CPU ray caster", "VTK GPU mapper", "the faster"
RENDERERS = {
    "xvox": renderers.with_xvox,
    CPU: renderers.with_vtk_cpu,
    GPU: renderers.with_vtk_gpu,
    "pygfx": renderers.with_pygfx,
}
# Each task has a scene, a rendering mode, and a target ratio for each peer.
WORK = {
    "DVR, reference scene": (scene.reference, "dvr", {CPU: 2.5, GPU: 10}),
    "MIP, reference scene": (scene.reference, "mip", {CPU: 2.5, "pygfx": 5}),
    "Shaded DVR, reference scene": (scene.lit_reference, "dvr", {CPU: 2}),
    "Shaded DVR, skull": (scene.skull, "dvr", {FASTER: 2}),
    "Isosurface, skull": (scene.skull, "iso", {FASTER: 1.5}),
    "MIP, vessels": (scene.vessels, "mip", {FASTER: 2}),
    "DVR, no empty space": (scene.fog, "dvr", {FASTER: 0.5}),
}
WITH_ERRORS = list(WORK)[:4]

_draw = None


def _prepare(name, shown):
    global _draw
    for module in renderers.VTK_MODULES if "VTK" in name else ():
        importlib.import_module(module)
    _draw = RENDERERS[name](shown)
    _draw(-2 * DEGREES_PER_FRAME)
    return _timed_frame(-DEGREES_PER_FRAME)[0]


def _timed_frame(degrees):
    start = time.perf_counter()
    picture = _draw(degrees)
    return time.perf_counter() - start, picture


def _measure_error():
    pairs = ((_draw(degrees), _draw(degrees, converged=True)) for degrees in ERROR_ANGLES)
    return statistics.mean(renderers.difference(*pair) for pair in pairs)


def frames_of(shown, names, only_the_faster, with_errors):
    """Return each renderer's times and pictures, and the errors of those in ``with_errors``.

    Each renderer has its own process, and they take turns.
    """
    with ExitStack() as stack:
        workers = {name: stack.enter_context(new_process()) for name in names}
        warm = {
            name: worker.submit(_prepare, name, shown).result() for name, worker in workers.items()
        }
        # Skip the GPU mapper if it is clearly the slower peer, to shorten the run.
        if only_the_faster and warm[GPU] > 3 * warm[CPU]:
            del workers[GPU]
        frames = {name: [] for name in workers}
        for degrees in ANGLES:
            for name, worker in workers.items():
                frames[name].append(worker.submit(_timed_frame, degrees).result())
        errors = {name: workers[name].submit(_measure_error).result() for name in with_errors}
    return {name: tuple(zip(*pairs, strict=True)) for name, pairs in frames.items()}, errors


def rows():
    for work, (make, mode, targets) in WORK.items():
        if make in (scene.skull, scene.vessels) and not scene.CORPUS.is_dir():
            print(f"Skipped, because the reference data is missing: {work}")
            continue
        peers = [CPU, GPU] if FASTER in targets else list(targets)
        shown, with_errors = make(mode), ["xvox", CPU] if work in WITH_ERRORS else []
        frames, errors = frames_of(shown, ["xvox", *peers], FASTER in targets, with_errors)
        seconds = {name: statistics.median(times) for name, (times, _) in frames.items()}
        for name, target in targets.items():
            name = min(seconds.keys() - {"xvox"}, key=seconds.get) if name == FASTER else name
            ours = frames["xvox"][1]
            if name == CPU and make is scene.vessels:
                # On thin vessels, the peer's half-pixel shift would dominate the difference.
                ours = map(partial(renderers.stretched, shown), ANGLES, ours)
            worst = max(map(renderers.difference, ours, frames[name][1]))
            limit = LARGEST_LIT_DIFFERENCE if shown.shaded else LARGEST_DIFFERENCE
            assert worst <= limit, f"{work}: the pictures of xvox and {name} differ by {worst:.1f}"
            yield Row(work, f"{name} ({worst:.1f})", seconds["xvox"], seconds[name], target=target)
        if errors:
            yield Row(f"{work}, error", CPU, errors["xvox"], errors[CPU], 1, "grey levels")
