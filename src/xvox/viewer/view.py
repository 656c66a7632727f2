"""The public face of a view. Its state is in a `ViewModel`."""

import io
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from PIL import Image

from xvox.errors import warn
from xvox.scene.drawing import draw_shapes, to_image
from xvox.scene.overlays import Layer
from xvox.scene.picking import Pick
from xvox.scene.settings import Setting
from xvox.storage.staging import is_within, replace_file
from xvox.viewer.animation import plan_animation
from xvox.viewer.model import ViewModel
from xvox.viewer.progressive import render_still

# This tag tells our TIFF pictures from TIFF volumes, which a command must never replace.
PICTURE_SOFTWARE = "xvox view"

_MAX_SAMPLES = 1024
_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP")
_TRANSPARENT_FORMATS = ("PNG", "WEBP", "TIFF", "GIF")
_LOOP_MILLISECONDS = 6000


class View:
    """The result of ``da.vox.render()``. A notebook shows it as a live widget."""

    def __init__(
        self, array: xr.DataArray, **arguments: Setting | Layer | Sequence[Layer] | None
    ) -> None:
        self._model = ViewModel(array, **arguments)

    def update(self, **changes: Setting | Layer | Sequence[Layer] | None) -> None:
        """Change any arguments of ``render``. Loaded bricks are kept, and a live widget follows."""
        self._model.update(moves_home=True, **changes)

    @property
    def state(self) -> dict[str, Any]:
        """The arguments of ``render`` as JSON values, without ``labels`` and ``overlays``."""
        return asdict(self._model.settings)

    @property
    def stats(self) -> dict[str, Any]:
        """Figures on the adapter, atlas and network, and the last picture's levels and failures."""
        return self._model.stats

    def snapshot(self, samples: int = 1) -> NDArray[np.uint8]:
        """Load the bricks that the view needs, and return its picture as (height, width, 4) RGBA.

        With several ``samples``, it averages that many jittered passes, which removes rings.
        """
        if not isinstance(samples, int | np.integer) or not 0 < samples <= _MAX_SAMPLES:
            raise ValueError(f"samples must be from 1 to {_MAX_SAMPLES}, not {samples!r}.")
        model = self._model
        while (picture := render_still(model, layout := model.layout, int(samples))) is None:
            pass
        if model.errors:
            warn(f"Parts of the picture are coarser than they should be. {model.errors[0]}")
        return draw_shapes(picture, model.annotate(layout))

    def pick(self, column: float, row: float) -> Pick | None:
        """Return the voxel, point or mesh that a pixel shows, or None if it shows nothing.

        The result has ``position``, ``value``, ``label``, ``label_name``, the value of each of the
        ``overlays``, and the ``layer``, ``point`` and ``point_name`` that were picked.
        """
        if (panel := self._model.layout.find_panel(column, row)) is not None:
            return self._model.pick(panel, column, row, exact=True)
        width, height = self._model.settings.picture_size
        if -0.5 <= column < width - 0.5 and -0.5 <= row < height - 0.5:
            return None
        raise IndexError(f"({column}, {row}) is outside a picture of {width} by {height}.")

    def save(
        self,
        path: str | os.PathLike[str],
        samples: int = 1,
        *,
        turntable: int | None = None,
        animate: str | None = None,
        frames: int | None = None,
        budget: int | str = "50MB",
    ) -> None:
        """Write the picture in the format that the name ends with, such as ``.png``.

        An animation is written as ``.gif``, ``.webp`` or ``.png``. A name that ends with
        ``.html`` gives an interactive page, which needs neither Python nor a network.

        Parameters
        ----------
        samples : int
            As for `snapshot`.
        turntable : int, optional
            Animate a full turn in this many frames.
        animate : {"time", "z", "y", "x"}, optional
            Animate the time, or sweep the slices along a world axis.
        frames : int, optional
            The number of frames for ``animate``. By default one for each volume or each slice.
        budget : int or str
            The size limit of a page. It gets the finest bricks that fit.
        """
        target, model = Path(path).expanduser(), self._model
        steps = plan_animation(model.layout, turntable, animate, frames)
        format = Image.registered_extensions().get(target.suffix.lower())
        is_page = target.suffix.lower() in (".html", ".htm") and not steps
        if not is_page and format not in (_ANIMATED_FORMATS if steps else Image.SAVE):
            endings = ".gif, .webp or .png" if steps else ".png or .html"
            raise ValueError(
                f"Cannot tell a picture format from {path}. End the name with {endings}."
            )
        if model.settings.background_rgba[3] < 1 and not (
            is_page or format in _TRANSPARENT_FORMATS
        ):
            raise ValueError(f"{path} cannot be transparent. Save a .png, or set a background.")
        if not target.parent.is_dir():
            raise FileNotFoundError(f"Cannot save {path}: there is no such folder. Make it first.")
        read = (address for source in model.layers.sources for address in source.addresses)
        if any(is_within(Path(address), target) for address in read):
            raise ValueError(f"This view is read from {path}. Save it under another name.")
        if is_page:
            from xvox.viewer.export import export_page

            return replace_file(target, export_page(model, budget))
        images = self._animate(steps, samples) if steps else [to_image(self.snapshot(samples))]
        options: dict[str, Any] = {"duration": max(_LOOP_MILLISECONDS // len(images), 20)}
        if steps:
            options |= {"save_all": True, "append_images": images[1:], "loop": 0}
            # Otherwise earlier frames would show through a transparent background.
            options |= {"disposal": 2} if format == "GIF" else {}
        options |= {"software": PICTURE_SOFTWARE} if format == "TIFF" else {}
        file = io.BytesIO()
        images[0].save(file, format, **options)
        return replace_file(target, file.getvalue())

    def close(self) -> None:
        """Free the atlas and the cached voxels now."""
        self._model.close()

    def _animate(self, steps: list[dict[str, Any]], samples: int) -> list[Image.Image]:
        before = {name: getattr(self._model.settings, name) for name in steps[0]}
        images = []
        try:
            for changes in steps:
                self._model.update(**changes)
                images.append(to_image(self.snapshot(samples)))
        finally:
            self._model.update(**before)
        return images

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        width, height = self._model.settings.picture_size
        closed = ", closed" if self._model.is_closed else ""
        return f"<xvox view: {self._model.settings.mode}, {width}x{height}{closed}>"

    def _ipython_display_(self) -> None:
        from xvox.viewer.notebook import display_view

        display_view(self, self._model)

    def _display_(self) -> object:
        """marimo shows the result of this."""
        from xvox.viewer.notebook import Widget

        return repr(self) if self._model.is_closed else Widget(self._model)

    def _repr_mimebundle_(self, **options: object) -> dict[str, Any]:
        """Programs other than IPython and marimo get a still picture."""
        from xvox.viewer.still import draw_still, to_base64

        if self._model.is_closed:
            return {"text/plain": repr(self)}
        return {"image/png": to_base64(draw_still(self._model)), "text/plain": repr(self)}
