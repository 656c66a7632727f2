"""What a user waits for: frames during a drag, and the first picture of terabytes."""

import statistics
import sys
import time
from pathlib import Path

import scene

import xvox
from xvox.viewer import gestures
from xvox.viewer.live import Live

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import terabytes
from support.servers import RangeServer

FRAMES = 24


def dragged(view):
    """Medians of a moving and a full frame's seconds, taken in turn, and the last scale."""
    live, moving, full = Live(view), [], []
    for _ in range(FRAMES):
        for taken, draw in ((full, view.snapshot), (moving, lambda: live.frame(moving=True))):
            gestures.drag(view, (9, 9), (9, 9), (9, 0), panning=False)
            start = time.perf_counter()
            draw()
            taken.append(time.perf_counter() - start)
    return statistics.median(moving[8:]), statistics.median(full[8:]), live.scale


def round_trips():
    with RangeServer(Path()) as server:
        server.fault, trips = terabytes.in_rounds()
        with xvox.open(f"{server.url}/huge.zarr").vox.render() as view:
            terabytes.first_picture(view)
            return max(trips)


def main():
    view, failures = scene.xvox_view(scene.load_volume(), "dvr"), []
    print("| Scene | Full frame, ms | Dragged, ms | Ratio | Frames a second | Scale |")
    print("|---|---|---|---|---|---|")
    heavy = {"shading": True, "size": (768, 768)}
    for name, changes in {"Reference": {}, "Shaded, 768 by 768": heavy}.items():
        view.update(camera=scene.xvox_camera(scene.load_volume(), 0), **changes)
        moving, full, scale = dragged(view)
        figures = f"{full * 1e3:.0f} | {moving * 1e3:.0f} | {moving / full:.2f} | {1 / moving:.0f}"
        print(f"| {name} | {figures} | {scale:.2f} |")
        if moving > min(full / 3, 1 / 15):
            failures.append(f"{name}: a dragged frame takes {moving * 1e3:.0f} ms")
    print(f"\nRound trips from open to the first picture of 4 TB: {(trips := round_trips())}")
    sys.exit("\n".join(failures + ["too many round trips"] * (trips > 8)) or 0)


if __name__ == "__main__":
    main()
