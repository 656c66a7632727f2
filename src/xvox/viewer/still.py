"""The still picture that stands in for a live view, in a saved notebook or a page."""

import base64
import io
import math
import time

import numpy as np
from PIL import Image

from xvox.plot.figure import plot
from xvox.render.device import find_device, take_notice
from xvox.scene.drawing import draw_shapes, to_image
from xvox.viewer.model import ViewModel
from xvox.viewer.progressive import ProgressiveRenderer

_PLOT_SETTINGS = (
    *("window", "vmin", "vmax", "gamma", "cmap", "channels", "time", "convention", "plane"),
    *("label_opacity", "show_labels", "label_outlines", "label_colors"),
)


def draw_still(model: ViewModel, seconds: float = math.inf) -> Image.Image:
    """Return the best picture after about this long. Without a driver, return a plot."""
    if (device := find_device()) is None:
        return _plot_planes(model)
    take_notice(device)  # Otherwise it would be logged, although the browser may draw the rest.
    had_atlas = model.lease.renderer is not None
    renderer, deadline = ProgressiveRenderer(model), time.monotonic() + seconds
    best = None
    while True:
        frame = renderer.frame()
        best = best if frame.picture is None else frame.picture
        if best is not None and (frame.settled or time.monotonic() > deadline):
            break
    if not had_atlas:
        model.lease.drop_atlas()
    whole = np.asarray(Image.fromarray(best).resize(model.settings.picture_size))
    return to_image(draw_shapes(whole, model.annotate(model.layout, frame.settled)))


def _plot_planes(model: ViewModel) -> Image.Image:
    layers = model.layout.layers
    assert model.array is not None
    options = {name: getattr(model.settings, name) for name in _PLOT_SETTINGS}
    if not model.settings.show_image:
        options["cmap"] = ["black", "black"]
    picture = plot(
        model.array,
        labels=layers.labels.given if layers.labels else None,
        overlays=[
            *(layer.overlay for layer in layers.overlays if layer.fade),
            *(layer.shape for layer in layers.shapes if layer.opacity),
        ],
        cuts=None,
        crosshair=False,
        frame=True,
        panel_size=max(model.settings.picture_size[0] // 3, 160),
        ax=None,
        **options,
    )
    assert isinstance(picture, Image.Image)
    return picture


def to_base64(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
