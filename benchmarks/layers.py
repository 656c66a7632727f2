"""Compare a frame that has overlays, points or a mesh with a frame of the image alone."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import scene
from renderers import xvox_camera, xvox_view
from table import Row, SoloRow
from timing import median_seconds

import xvox
from xvox.viewer.progressive import FRAME_SECONDS, ProgressiveRenderer

ALONE = "xvox, the image alone"
_TARGET = 1 / 2.2


def make_volumes(shown):
    """Return the image mirrored, on its own grid and on a tilted one with 2 mm voxels."""
    mirrored = xvox.create_voxeldata(shown.values[:, ::-1].copy(), dims="kji", spacing=(1, 1, 1))
    cos, sin = np.cos(0.1), np.sin(0.1)
    tilt = [[1, 0, 0, 3], [0, cos, -sin, 12], [0, sin, cos, -9], [0, 0, 0, 1]]
    coarse = mirrored[::2, ::2, ::2].copy().vox.affine.apply(np.array(tilt))
    look = {"cmap": "hot", "vmin": 0, "vmax": 255, "opacity": [(60 / 255, 0), (1, 0.3)]}
    return xvox.Overlay(mirrored, **look), xvox.Overlay(coarse, **look)


def make_points(middle, count=100_000):
    positions = middle + np.random.default_rng(0).uniform(-75, 75, (count, 3))
    return xvox.Points(positions, radius=0.5)


def make_mesh(middle, opacity, side=708):
    """Return a wavy sphere of a million triangles, partly inside the brain."""
    down, around = np.meshgrid(np.linspace(0, np.pi, side + 1), np.linspace(0, 2 * np.pi, side + 1))
    radii = 75 + 4 * np.sin(12 * down) * np.sin(12 * around)
    outwards = [np.cos(down), np.sin(down) * np.cos(around), np.sin(down) * np.sin(around)]
    vertices = middle + (radii * outwards).reshape(3, -1).T
    corners = np.arange(len(vertices)).reshape(side + 1, -1)[:-1, :-1].reshape(-1, 1)
    faces = (corners + np.array([0, 1, side + 1, 1, side + 2, side + 1])).reshape(-1, 3)
    return xvox.Mesh(vertices, faces, opacity=opacity)


def time_frames(shown, overlays):
    """Return the median seconds of a frame with each overlay. None is the image alone."""

    def turn(view, count):
        view.update(camera=xvox_camera(shown, 14 * next(count)))
        return view.snapshot()

    ways = {}
    for name, overlay in overlays.items():
        view = xvox_view(shown)
        view.update(overlays=overlay)
        ways[name] = partial(turn, view, itertools.count())
    alone, *others = (way() for way in ways.values())
    assert all(np.any(picture != alone, axis=-1).mean() > 0.1 for picture in others)
    return median_seconds(ways, rounds=25)


def time_drag(shown, overlay):
    """Return the seconds of a frame during a drag, and the scale of its resolution."""
    view, count = xvox_view(shown), itertools.count()
    view.update(overlays=overlay)
    view.snapshot()
    live = ProgressiveRenderer(view._model)

    def drag():
        view.update(camera=xvox_camera(shown, 1.7 * next(count)))
        live.frame(moving=True)

    return median_seconds({"": drag}, rounds=31)[""], live.scale


def rows():
    plain = scene.reference("dvr")
    same, other = make_volumes(plain)
    volumes = {ALONE: None, "on the same grid": same, "on a tilted 2 mm grid": other}
    modes = {"DVR": plain, "Shaded DVR": replace(plain, shaded=True), "MIP": scene.reference("mip")}
    for mode, shown in modes.items():
        (_, alone), *others = time_frames(shown, volumes).items()
        for where, seconds in others:
            yield Row(f"{mode}, a second volume {where}", ALONE, seconds, alone, _TARGET)
    shown, middle = modes["Shaded DVR"], plain.aim(0)[1][::-1]
    shapes = {
        "100,000 points": make_points(middle),
        "a million opaque triangles": make_mesh(middle, 1),
        "a million translucent triangles": make_mesh(middle, 0.4),
    }
    (_, alone), *others = time_frames(shown, {ALONE: None, **shapes}).items()
    for name, seconds in others:
        yield Row(f"Shaded DVR, {name}", ALONE, seconds, alone)
    for name, shape in {"the image alone": None, **shapes}.items():
        seconds, scale = time_drag(shown, shape)
        work = f"A shaded frame while dragging, {name} (resolution scaled by {scale:.2f})"
        yield SoloRow(work, seconds, limit=FRAME_SECONDS)
