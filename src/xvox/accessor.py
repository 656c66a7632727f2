"""``da.vox``. Each member delegates, and imports the heavy layers only when it is called."""

import os
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import xarray as xr

from xvox.geometry.affines import Floats
from xvox.geometry.camera import Camera
from xvox.geometry.window import Window
from xvox.model import placement
from xvox.ops.window import apply_window
from xvox.orientation.report import OrientationReport

if TYPE_CHECKING:
    from xvox.viewer.view import View


class AffineAccessor:
    """``da.vox.affine``: the map from voxel labels to the world."""

    def __init__(self, array: xr.DataArray) -> None:
        self._array = array

    @property
    def voxel_to_world(self) -> Floats:
        """The (4, 4) matrix from labels (k, j, i, 1) to (z, y, x, 1); with poses, one for each.

        It maps labels, not positions, so cropping, striding and flipping leave it as it is.
        """
        return placement.index_of(self._array).voxel_to_world.copy()

    @property
    def units(self) -> str | None:
        """The unit of z, y and x, such as ``"mm"``; None if unknown."""
        return placement.index_of(self._array).frame.units


@xr.register_dataarray_accessor("vox")  # type: ignore[no-untyped-call]
class VoxAccessor:
    """Geometry, anatomy and pictures of a VoxelData array."""

    def __init__(self, array: xr.DataArray) -> None:
        self._array = array

    @property
    def affine(self) -> AffineAccessor:
        return AffineAccessor(self._array)

    @property
    def origin(self) -> dict[Hashable, float]:
        """The z, y and x of the first voxel's centre, and the first value of other dimensions."""
        return placement.origin_of(self._array)

    @property
    def spacing(self) -> dict[Hashable, float | None]:
        """The distance between neighbours along each dimension; None where it is uneven."""
        return placement.spacing_of(self._array)

    @property
    def direction(self) -> Floats:
        """The unit vectors along which positions in k, j and i grow, as (z, y, x) columns."""
        return placement.direction_of(self._array)

    @property
    def orientation(self) -> dict[str, str]:
        """The anatomical term of each of k, j and i. Unknown axes are left out.

        Examples
        --------
        >>> import xvox
        >>> head = xvox.phantom((8, 8, 8))
        >>> head.vox.orientation["i"], head[:, :, ::-1].vox.orientation["i"]
        ('left-to-right', 'right-to-left')
        """
        return placement.orientation_of(self._array)

    def validate_orientation(self) -> OrientationReport:
        """Check the orientation against RFC-4, including what was wrong in the array's file."""
        return placement.orientation_report(self._array)

    @property
    def levels(self) -> list[xr.DataArray]:
        """This array and coarser ones of the same region, as lazy VoxelData arrays.

        They are the stored levels while the values are still the stored ones. Otherwise they are
        means over blocks of two, down to 64 voxels a side.
        """
        from xvox.ops.levels import levels_of

        return levels_of(self._array)

    def window(self, center: float, width: float) -> xr.DataArray:
        """Map ``center ± width / 2`` onto [0, 1], clipping values outside it.

        The result is float32, on the same grid, and lazy if this array is.

        Examples
        --------
        >>> ct = xr.DataArray([-1000, 40, 140, 3000])
        >>> ct.vox.window(center=40, width=400).values.tolist()
        [0.0, 0.5, 0.75, 1.0]
        """
        return apply_window(self._array, Window(float(center), float(width)))

    def save(
        self, target: str | os.PathLike[str], format: str | None = None, overwrite: bool = False
    ) -> None:
        """Write an OME-Zarr 0.5 pyramid that keeps the affine, units and anatomy.

        Parameters
        ----------
        target : path
            A folder whose name ends with ``.zarr``, or any name with ``format="ome-zarr"``.
        overwrite : bool
            Replace an existing store, once the new one is complete.
        """
        from xvox.formats.saving import save

        save(self._array, target, format, overwrite)

    def render(
        self,
        mode: str = "dvr",
        *,
        window: tuple[float, float] | None = None,
        cmap: Any = "gray",
        opacity: Sequence[tuple[float, float]] | None = None,
        camera: Camera | str | None = None,
        size: tuple[int, int] = (640, 640),
        shading: bool = True,
        annotations: bool = True,
        background: Any = "black",
        memory: int | str = "512MiB",
    ) -> "View":
        """Make a view of the volume. Of other dimensions it shows the first entry, and says so.

        Parameters
        ----------
        mode : {"dvr", "mip"}
            Direct volume rendering, or the maximum along each ray.
        window : (center, width), optional
            The values mapped onto [0, 1]. By default the file's, else percentiles of the data.
        cmap : str or list of colours
            Any colour map of the ``cmap`` package.
        opacity : list of (windowed value, alpha), optional
            The alpha of a step one finest spacing long, linear between the points.
        camera : str or Camera, optional
            The side to look from, such as ``"anterior"``. By default a three-quarter view.
        size : (width, height)
        shading : bool
            Light surfaces by their gradient, in ``"dvr"``.
        annotations : bool
            Draw anatomical letters and notes.
        background : colour
        memory : int or str
            The most that the atlas may take. A larger volume is drawn from coarser levels.
        """
        from xvox.viewer.settings import Settings
        from xvox.viewer.view import View

        settings = Settings(
            mode, window, cmap, opacity, camera, size, shading, annotations, background
        )
        return View(self._array, settings, memory)
