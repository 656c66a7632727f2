"""``da.vox``."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import xarray as xr
from numpy.typing import ArrayLike

from xvox.accessor.affine import AffineAccessor
from xvox.geometry.affines import Floats
from xvox.geometry.camera import Camera
from xvox.geometry.window import Window
from xvox.model import meaning, properties
from xvox.model.affine_ops import Orientation, with_terms
from xvox.model.assemble import geometry_of, with_index
from xvox.model.assign_geometry import restore_geometry
from xvox.ops.crop_reorient import crop, reorient
from xvox.orientation.report import Expected, OrientationReport
from xvox.storage.stats import Network

_Span = tuple[float | None, float | None] | slice | None

if TYPE_CHECKING:
    from PIL.Image import Image

    from xvox.viewer.view import View


@xr.register_dataarray_accessor("vox")
class VoxAccessor:
    """Geometry, anatomy and pictures of a VoxelData array."""

    def __init__(self, array: xr.DataArray) -> None:
        self._array = array

    @property
    def affine(self) -> AffineAccessor:
        """The voxel-to-world matrix, its unit and the reference spaces."""
        return AffineAccessor(self._array)

    @property
    def origin(self) -> dict[Hashable, float]:
        """The z, y and x of the first voxel's centre, and the first value of other dimensions."""
        return properties.origin_of(self._array)

    @property
    def spacing(self) -> dict[Hashable, float | None]:
        """The distance between neighbours along each dimension; None where it is uneven."""
        return properties.spacing_of(self._array)

    @property
    def direction(self) -> Floats:
        """The unit vectors along which positions in k, j and i grow, as (z, y, x) columns."""
        return properties.direction_of(self._array)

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
        return properties.orientation_of(self._array)

    def set_orientation(self, **terms: str | None) -> xr.DataArray:
        """State which way voxel axes run, as in ``set_orientation(k="rostral-to-caudal")``.

        No voxel or coordinate changes. Axes that are not named keep their terms, and None makes
        one unknown. ``z``, ``y`` and ``x`` name the world's axes instead. Naming the left-right
        axis settles an orientation that was assumed or conflicting.
        """
        return with_index(self._array, with_terms(geometry_of(self._array), terms))

    def reorient(self, orientation: Orientation | None = None, **terms: str) -> xr.DataArray:
        """Swap and flip k, j and i so that they run as asked. Every voxel keeps its place.

        Give a code for where i, j and k point, such as ``"RAS"``, or terms by voxel axis. Axes
        that are not named keep their order. Labels come out ascending.

        Examples
        --------
        >>> import xvox
        >>> xvox.phantom((8, 9, 10)).vox.reorient("SAL").shape
        (10, 9, 8)
        """
        if (orientation is None) == (not terms):
            raise TypeError("reorient takes either a code such as 'RAS', or terms by voxel axis.")
        return reorient(self._array, terms if orientation is None else orientation)

    def validate_orientation(self, expect: Expected | None = None) -> OrientationReport:
        """Check the orientation against RFC-4, including what was wrong in the array's file.

        ``expect`` is a code for where i, j and k point, or terms by voxel axis. An axis that is
        not known to run that way, or is only assumed to, is a violation.

        Examples
        --------
        >>> import xvox
        >>> xvox.phantom(8).vox.validate_orientation(expect="RAS").raise_if_invalid()
        >>> xvox.phantom(8).vox.validate_orientation(expect="LAS").ok
        False
        """
        return properties.orientation_report(self._array, expect)

    @property
    def is_labels(self) -> bool:
        """Whether the values name regions: the file or `as_labels` said so.

        Selections, copies and resampling keep that. Nothing that is computed from labels has it.
        """
        return meaning.is_labels(self._array)

    def as_labels(
        self, names: Mapping[int, str] | None = None, colors: Mapping[int, Any] | None = None
    ) -> xr.DataArray:
        """Mark the values as labels, so that they are never interpolated or averaged.

        They must be whole numbers, of any dtype; 0 is the background.

        Parameters
        ----------
        names, colors : dict, optional
            A name or a colour for each label that has one.

        Examples
        --------
        >>> import xvox
        >>> tissue = (xvox.phantom(8) // 1000).vox.as_labels(names={1: "brain"})
        >>> tissue[:4].vox.is_labels, (tissue * 2).vox.is_labels
        (True, False)
        """
        return meaning.as_labels(self._array, names, colors)

    def reindex_voxels(self, *, inplace: bool = False) -> xr.DataArray:
        """The same as ``affine.reindex_voxels``."""
        return self.affine.reindex_voxels(inplace=inplace)

    def restore_geometry(self, like: xr.DataArray) -> xr.DataArray:
        """Put an array that lost its geometry back in the world of the one it came from.

        Voxels are placed by their k, j, i labels, which ``stack``, ``coarsen``, ``pad`` and
        ``interp`` keep; without labels, by position. A stacked dimension is unstacked, with NaN
        for voxels that were left out.

        Examples
        --------
        >>> import xvox
        >>> head = xvox.phantom(8)
        >>> head.coarsen(i=2).mean().vox.restore_geometry(head).vox.spacing
        {'k': 30.0, 'j': 30.0, 'i': 60.0}
        """
        return restore_geometry(self._array, like)

    def crop(self, *, z: _Span = None, y: _Span = None, x: _Span = None) -> xr.DataArray:
        """The smallest block that has every voxel whose centre is in a box of the world.

        Each axis takes ``(low, high)``, ends included, in either order; None leaves a side open.
        Poses that have no voxel in the box are left out.

        Examples
        --------
        >>> import xvox
        >>> xvox.phantom(8)[:, :, ::-1].vox.crop(x=(0, None)).i.values.tolist()
        [7, 6, 5, 4]
        """
        return crop(self._array, {"z": z, "y": y, "x": x})

    def resample_like(
        self,
        other: xr.DataArray,
        transform: ArrayLike | None = None,
        interpolation: str = "auto",
        *,
        fill_value: Any = None,
        smooth: bool = True,
    ) -> xr.DataArray:
        """Sample this array at the voxels of ``other``, converting units and anatomical frames.

        The result has the labels, affine and spaces of ``other``, and this array's dtype and
        further dimensions. It is lazy if either array is.

        Parameters
        ----------
        transform : (4, 4) array, optional
            Takes a point of ``other`` to the point of this array that is sampled there, both in
            the unit and frame of ``other``.
        interpolation : {"auto", "nearest", "linear", "bspline"}
            ``"auto"`` is nearest for labels and linear for intensities. Of values that nothing
            describes, integers and floats that look like labels are nearest.
        fill_value : number, optional
            For points outside this array. By default NaN for floats, 0 for labels, and for other
            integers their minimum.
        smooth : bool
            Blur before shrinking, against aliasing. Nearest never does.
        """
        from xvox.ops.resample import resample_like

        return resample_like(self._array, other, transform, interpolation, fill_value, smooth)

    def resample(
        self,
        spacing: float | Sequence[float | None] | Mapping[str, float | None] | None = None,
        interpolation: str = "auto",
        *,
        smooth: bool = True,
    ) -> xr.DataArray:
        """Resample onto a regular grid with the same outer edges and directions.

        ``spacing`` is one number, or one for each of k, j, i. Sizes are rounded to the nearest,
        and the spacing then fitted to the edges. Where it is None an axis keeps its own, or gets
        its finest if it is uneven. The other arguments are those of `resample_like`.

        Examples
        --------
        >>> import xvox
        >>> xvox.phantom(8).vox.resample(spacing=(60, 10, None)).shape
        (4, 24, 8)
        """
        from xvox.ops.resample import resample

        return resample(self._array, spacing, interpolation, smooth)

    @property
    def levels(self) -> list[xr.DataArray]:
        """This array and coarser ones of the same region, as lazy VoxelData arrays.

        They are the stored levels while the values are still the stored ones. Otherwise they are
        made from blocks of two, down to 64 voxels a side: the mean of intensities, the commonest
        label, or the maximum of a mask.
        """
        from xvox.ops.levels import levels_of

        return levels_of(self._array)

    def map_levels(self, func: Callable[[xr.DataArray], Any]) -> xr.DataArray:
        """Apply a voxel-wise function to every stored level, so that none has to be derived.

        ``func`` gets blocks of each level as VoxelData arrays, when they are read. One that mixes
        voxels is refused, at the call or then.

        Examples
        --------
        >>> import xvox
        >>> bone = xvox.phantom(4096).vox.map_levels(lambda block: block > 1500)
        >>> bone.vox.levels[-1].values.shape
        (64, 64, 64)
        """
        from xvox.ops.map_levels import map_levels

        return map_levels(self._array, func)

    @property
    def data_range(self) -> tuple[float, float]:
        """The values that stand for 0 and 1.

        For uint8, uint16 and bool, the type's range. Otherwise the file's ``omero`` min and max,
        or else the range of a sample of full-resolution values, without outliers and padding.
        """
        from xvox.ops.intensity import data_range

        return data_range(self._array)

    def window(self, center: float | str, width: float | None = None) -> xr.DataArray:
        """Map ``center ± width / 2`` onto [0, 1], clipping values outside it.

        A CT preset such as ``"lung"``, ``"bone"`` or ``"soft-tissue"`` stands for both numbers.
        The result is float32, on the same grid, and lazy if this array is.

        Examples
        --------
        >>> ct = xr.DataArray([-1000, 40, 140, 3000])
        >>> ct.vox.window(center=40, width=400).values.tolist()
        [0.0, 0.5, 0.75, 1.0]
        """
        from xvox.ops.intensity import apply_window

        return apply_window(self._array, Window.of(center if width is None else (center, width)))

    @property
    def network(self) -> Network:
        """``requests``, ``total_bytes`` and ``throughput`` of this array's remote sources."""
        from xvox.multiscale.dask_array import network_of

        return network_of(self._array.data)

    def save(
        self,
        target: str | os.PathLike[str],
        format: str | None = None,
        overwrite: bool = False,
        *,
        version: str | None = None,
        labels: Mapping[str, xr.DataArray | None] | None = None,
        downsample: str = "auto",
        qform: str | None = None,
        sform: str | None = None,
        progress: bool = False,
    ) -> None:
        """Write the array, with its affine, units, anatomy, spaces, times and channels.

        The source is read once, block by block, on dask's threads or its active cluster.

        Parameters
        ----------
        target : path
            A name that ends with ``.zarr`` or ``.ozx`` is an OME-Zarr pyramid; with ``.nii`` or
            ``.nii.gz``, NIfTI and its sidecar; with ``.nrrd``, NRRD.
        format : {"ome-zarr", "bricks", "nifti", "nrrd", "voxeldata"}, optional
            Only ``"voxeldata"`` holds poses and uneven labels.
        overwrite : bool
            Replace an existing file or store, once the new one is complete.
        version : str, optional
            Of OME-Zarr: "0.4", "0.5" (the default) or "0.6". Of NIfTI: "1" or "2"; by default 1
            if that can hold the array.
        labels : dict of VoxelData arrays, optional
            Label images to keep with an OME-Zarr image, by name. They join those of the store that
            the array was opened from. None leaves one out, and ``{}`` all.
        downsample : {"auto", "mean", "mode"}
            How coarse levels are made. ``"auto"`` takes the largest value of a mask, the commonest
            of labels, and else the mean.
        qform, sform : str, optional
            For NIfTI: the reference space that each form leads to, or ``"world"`` for the array's
            own. By default ``"world_to_qform"`` and ``"world_to_sform"``, if it has them.
        progress : bool
            Show a progress bar on stderr.
        """
        from xvox.formats.saving import save

        options: dict[str, Any] = {"version": version, "labels": labels, "downsample": downsample}
        options |= {"qform": qform, "sform": sform}
        save(self._array, target, format, overwrite, **options, progress=progress)

    def to_nibabel(self) -> Any:
        """A NIfTI image in memory, whose ``affine`` puts each voxel in its place in RAS.

        Its axes are (i, j, k, time, ...). Lazy values are computed, and NumPy's may be shared.
        """
        from xvox.interop.nibabel import to_image

        return to_image(self._array)

    def to_sitk(self) -> Any:
        """A copy as a SimpleITK image, with each voxel in its place in LPS and mm.

        ``time`` becomes a fourth axis, and one other dimension the components of a pixel.
        """
        from xvox.interop.simpleitk import to_image

        return to_image(self._array)

    def plot(
        self,
        position: Sequence[float] | None = None,
        *,
        convention: str = "radiological",
        window: Any = None,
        cmap: Any = None,
        channels: Any = None,
        time: int = 0,
        labels: xr.DataArray | None = None,
        label_opacity: float = 0.5,
        panel_size: int = 320,
    ) -> "Image":
        """Draw axial, coronal and sagittal planes, with the sides of the body marked.

        It needs no GPU, and reads only what lies under the planes. The result is a Pillow image,
        which a notebook shows and which has ``save(path)``. Arguments that are not listed here
        are those of `render`.

        Parameters
        ----------
        position : (z, y, x), optional
            The world point where the planes meet; by default the middle voxel.
        convention : {"radiological", "neurological"}
            The subject's left is on the picture's right, or on its left.
        panel_size : int
            The width of each panel, in pixels.
        """
        arguments = {name: value for name, value in locals().items() if name != "self"}
        from xvox.plot.figure import plot

        return plot(self._array, **arguments)

    def render(
        self,
        mode: str = "dvr",
        *,
        window: Any = None,
        cmap: Any = None,
        opacity: Any = None,
        threshold: Any = None,
        preset: str | None = None,
        camera: Camera | str | Mapping[str, Any] | None = None,
        perspective: bool = False,
        size: Sequence[int] = (640, 640),
        shading: bool = True,
        annotations: bool = True,
        background: Any = "black",
        channels: Any = None,
        time: int = 0,
        labels: xr.DataArray | None = None,
        label_opacity: float = 0.5,
        clip: Any = None,
        slices: bool = False,
        position: Sequence[float] | None = None,
        zoom: float = 1.0,
        level: int | None = None,
        memory: int | str = "512MiB",
    ) -> "View":
        """Make a view of the volume, which a notebook shows as a live widget.

        ``window``, ``cmap``, ``opacity`` and ``threshold`` may each be a dict by channel. A label
        image is drawn in its labels' colours, unless ``window`` or ``cmap`` is given.

        Parameters
        ----------
        mode : {"dvr", "mip", "minip", "mean", "iso", "slices", "lod"}
            Volume rendering; the maximum, minimum or mean along each ray; an isosurface; three
            slices; or volume rendering in the colours of the levels in use.
        window : (center, width) or the name of a CT window, optional
            The values mapped onto [0, 1]. By default the file's, else chosen from a sample.
        cmap : str or list of colours, optional
            Any colour map of the ``cmap`` package. By default grey, or each channel's colour.
        opacity : list of (windowed value, alpha), optional
            The alpha of a step one finest spacing long, linear between the points.
        threshold : number, optional
            The value of the isosurface; by default the window's center.
        preset : {"bone", "soft-tissue", "lung", "vessels"}, optional
            For CT: defaults for the four above.
        camera : str or Camera, optional
            The side to look from, such as ``"anterior"``. By default a three-quarter view.
        perspective : bool
            For a camera that is given by its side.
        size : (width, height)
        shading : bool
            Light surfaces by their gradient.
        annotations : bool
            Draw anatomical letters, a scale bar and notes.
        background : colour
        channels : list of labels or positions, optional
            Up to eight; by default the first.
        time : int
            A position along ``time``.
        labels : VoxelData array, optional
            Whole numbers on any grid, with 0 for none.
        label_opacity : float
            The alpha of one voxel of ``labels``.
        clip : dict, (point, normal), or a list of them, optional
            Keep a world box, such as ``{"x": (0, None)}``, and the sides that normals point to.
        slices : bool
            Show three slices beside the 3-D view.
        position, zoom : optional
            The world point where the slices meet, and their magnification.
        level : int, optional
            Draw this level, as far as it fits, whatever the picture's pixels need.
        memory : int or str
            The most that the atlas may take. A larger volume is drawn from coarser levels.
        """
        arguments = {name: value for name, value in locals().items() if name != "self"}
        from xvox.viewer.view import View

        return View(self._array, **arguments)
