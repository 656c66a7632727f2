"""The public face of a view. Its state is in a `ViewModel`."""

import io
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from PIL import Image

from xvox.errors import warn
from xvox.multiscale.dask_array import find_origins
from xvox.scene.annotations import draw_overlay
from xvox.scene.cameras import make_turntable
from xvox.scene.picking import Pick
from xvox.scene.settings import Setting
from xvox.storage.staging import is_within, replace_file
from xvox.viewer.model import ViewModel
from xvox.viewer.progressive import render_still

_MAX_SAMPLES, _MAX_FRAMES = 1024, 3600
_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP")
_TURN_MILLISECONDS = 6000


class View:
    """The result of ``da.vox.render()``. A notebook shows it as a live widget."""

    def __init__(self, array: xr.DataArray, **arguments: Setting | xr.DataArray | None) -> None:
        self._model = ViewModel(array, **arguments)
        self._sources = [Path(origin.address) for origin in find_origins(array.data)]
        self._widget: Any = None

    def update(self, **changes: Setting | xr.DataArray | None) -> None:
        """Change any arguments of ``render``. Loaded bricks are kept, and a live widget follows."""
        self._model.update(**changes)

    @property
    def state(self) -> dict[str, Any]:
        """The arguments of ``render`` that give this picture, except ``labels``, as JSON values."""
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
        return draw_overlay(picture, model.build_overlay(layout))

    def pick(self, column: float, row: float) -> Pick | None:
        """Return the voxel that contributes most to a pixel, or None if the pixel shows nothing.

        The result has the voxel's ``position``, ``value`` and ``label``.
        """
        if (panel := self._model.layout.find_panel(column, row)) is not None:
            return self._model.pick(panel, column, row, exact=True)
        width, height = self._model.settings.picture_size
        if -0.5 <= column < width - 0.5 and -0.5 <= row < height - 0.5:
            return None
        raise IndexError(f"({column}, {row}) is outside a picture of {width} by {height}.")

    def save(
        self, path: str | os.PathLike[str], samples: int = 1, *, turntable: int | None = None
    ) -> None:
        """Write the picture in the format that the name ends with, such as ``.png``.

        ``turntable`` writes a full turn in that many frames, as ``.gif``, ``.webp`` or ``.png``.
        """
        target = Path(path).expanduser()
        format = Image.registered_extensions().get(target.suffix.lower())
        if format not in (Image.SAVE if turntable is None else _ANIMATED_FORMATS):
            endings = ".png" if turntable is None else ".gif, .webp or .png"
            raise ValueError(
                f"Cannot tell a picture format from {path}. End the name with {endings}."
            )
        if not target.parent.is_dir():
            raise FileNotFoundError(f"Cannot save {path}: there is no such folder. Make it first.")
        if any(is_within(source, target) for source in self._sources):
            raise ValueError(f"This view is read from {path}. Save it under another name.")
        images = [self._to_image(samples)] if turntable is None else self._turn(turntable, samples)
        options = {"save_all": True, "append_images": images[1:], "loop": 0} if turntable else {}
        file = io.BytesIO()
        images[0].save(file, format, duration=max(_TURN_MILLISECONDS // len(images), 20), **options)
        replace_file(target, file.getvalue())

    def close(self) -> None:
        """Free the atlas and the cached voxels now."""
        self._model.close()

    def _to_image(self, samples: int) -> Image.Image:
        return Image.fromarray(self.snapshot(samples)).convert("RGB")

    def _turn(self, frames: int, samples: int) -> list[Image.Image]:
        if not isinstance(frames, int) or not 1 < frames <= _MAX_FRAMES:
            raise ValueError(f"turntable must be 2 to {_MAX_FRAMES} frames, not {frames!r}.")
        if (panel := self._model.layout.panels[-1]).is_slice:
            raise ValueError("Slices do not turn. Choose another mode for a turntable.")
        before = self._model.settings.camera
        corners = None if isinstance(before, dict) else self._model.volume.grid.corners
        images = []
        try:
            for camera in make_turntable(panel.camera, panel.scene.projection, frames, corners):
                self.update(camera=camera)
                images.append(self._to_image(samples))
        finally:
            self.update(camera=before)
        return images

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        width, height = self._model.settings.picture_size
        closed = ", closed" if self._model.is_closed else ""
        return f"<xvox view: {self._model.settings.mode}, {width}x{height}{closed}>"

    def _repr_mimebundle_(self, **options: object) -> dict[str, Any]:
        if self._model.is_closed:
            return {"text/plain": repr(self)}
        from xvox.viewer.notebook import Widget

        self._widget = self._widget or Widget(self._model)
        return {**self._widget.make_bundle(self._model), "text/plain": repr(self)}
