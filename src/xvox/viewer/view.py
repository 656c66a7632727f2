"""A view of a volume."""

import io
import os
import threading
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from PIL import Image

from xvox.errors import warn
from xvox.render.device import shared_device
from xvox.render.renderer import Renderer
from xvox.render.scene import Scene
from xvox.viewer.annotate import annotate, side_marks
from xvox.viewer.settings import Settings, memory_bytes
from xvox.viewer.volume import Volume


class View:
    """What ``da.vox.render()`` returns. A notebook shows its picture."""

    def __init__(self, array: xr.DataArray, settings: Settings, memory: int | str) -> None:
        # Whatever can fail quickly comes before the levels, which may take a while.
        budget, transfer = memory_bytes(memory), settings.transfer()
        shared_device()
        volume = Volume.of(array)
        self._settings, self._scene = settings, settings.scene(volume, transfer)
        self._open: tuple[Volume, Renderer] | None = volume, Renderer(volume.pyramid, budget)
        self._drawing = threading.Lock()

    @property
    def _parts(self) -> tuple[Volume, Renderer]:
        if self._open is None:
            raise ValueError("This view is closed. Make a new one with da.vox.render().")
        return self._open

    def update(self, **changes: Any) -> None:
        """Change any arguments of ``render`` but ``memory``. Loaded bricks are kept."""
        known = [field.name for field in fields(Settings)]
        if strangers := [name for name in changes if name not in known]:
            raise TypeError(f"update takes {known}, not {strangers}.")
        settings = replace(self._settings, **changes)
        recolored = "cmap" in changes or "opacity" in changes
        transfer = settings.transfer() if recolored else self._scene.transfer
        self._settings, self._scene = settings, settings.scene(self._parts[0], transfer)
        self._parts[1].interrupt()

    def snapshot(self) -> NDArray[np.uint8]:
        """Load what the view needs, and return its picture as (height, width, 4) RGBA."""
        with self._drawing:
            while not self._load(scene := self._scene):
                pass
            volume, renderer = self._parts
            picture, notes = renderer.draw(scene), list(volume.notes)
        if failures := renderer.failures:
            warn(f"Parts of the picture are coarser than they should be. {failures[0]}")
            notes.append(f"{renderer.stats['failed_bricks']} bricks failed to load")
        if not self._settings.annotations:
            return picture
        return annotate(picture, side_marks(volume.terms, scene.projection), notes)

    def _load(self, scene: Scene) -> bool:
        """Another thread may change or close the view meanwhile."""
        return self._parts[1].load(scene, lambda: self._scene is not scene or not self._open)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture in the format that the name ends with, such as ``.png``."""
        target = Path(path).expanduser()
        format = Image.registered_extensions().get(target.suffix.lower())
        if format not in Image.SAVE:
            raise ValueError(f"Cannot tell a picture format from {path}. End the name with .png.")
        target.write_bytes(self._encoded(format))

    def _encoded(self, format: str) -> bytes:
        file = io.BytesIO()
        Image.fromarray(self.snapshot()).convert("RGB").save(file, format)
        return file.getvalue()

    @property
    def stats(self) -> dict[str, Any]:
        """The adapter, the atlas, the network, and the latest picture's levels and failures."""
        volume, renderer = self._parts
        traffic = ("requests", "total_bytes", "throughput")
        return renderer.stats | {name: getattr(volume.network, name) for name in traffic}

    def close(self) -> None:
        """Free the atlas and the cached voxels now."""
        if self._open is not None:
            renderer, self._open = self._open[1], None
            renderer.interrupt()
            with self._drawing:
                renderer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        width, height = self._scene.projection.size
        return (
            f"<xvox view: {self._scene.mode}, {width}x{height}{'' if self._open else ', closed'}>"
        )

    def _repr_png_(self) -> bytes | None:
        return self._encoded("PNG") if self._open else None
