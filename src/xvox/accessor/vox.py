"""The ``da.vox`` accessor. Each member documents a public operation and delegates to it.

Modules that load dask, wgpu or other slow libraries are imported only when a method needs them.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import xarray as xr
from numpy.typing import ArrayLike

from xvox.accessor.affine import AffineAccessor
from xvox.accessor.filtering import FilteringMethods
from xvox.accessor.measuring import MeasuringMethods
from xvox.accessor.resampling import ResamplingMethods
from xvox.geometry.affines import Floats
from xvox.geometry.window import Window
from xvox.guard.checks import Source, check_array
from xvox.model import affine_ops, meaning, properties
from xvox.model.affine_ops import Orientation
from xvox.model.assemble import get_geometry, with_index
from xvox.model.assign_geometry import restore_geometry
from xvox.ops.crop_reorient import crop, reorient
from xvox.orientation.report import Expected, OrientationReport
from xvox.storage.stats import Network

if TYPE_CHECKING:
    import nibabel
    import SimpleITK
    from matplotlib.axes import Axes
    from PIL.Image import Image

    from xvox.plot.tiles import Cuts
    from xvox.scene.overlays import Layer
    from xvox.scene.settings import (
        CameraLike,
        ChannelsLike,
        ClipLike,
        ColorLike,
        ColormapLike,
        LabelsLike,
        OpacityLike,
        PerChannel,
        Setting,
        Vector,
        WindowsLike,
    )
    from xvox.viewer.view import View

_Span = tuple[float | None, float | None] | slice | None


@xr.register_dataarray_accessor("vox")
class VoxAccessor(ResamplingMethods, FilteringMethods, MeasuringMethods):
    """Inspect, transform, save and draw a VoxelData array."""

    def __init__(self, array: xr.DataArray) -> None:
        self._array = array

    @property
    def affine(self) -> AffineAccessor:
        """The voxel-to-world matrix, its unit and the reference spaces."""
        return AffineAccessor(self._array)

    @property
    def origin(self) -> dict[Hashable, float]:
        """The z, y and x of the first voxel's centre, and the first value of other dimensions."""
        return properties.get_origin(self._array)

    @property
    def spacing(self) -> dict[Hashable, float | None]:
        """The distance between neighbours along each dimension; None where it is uneven."""
        return properties.get_spacing(self._array)

    @property
    def direction(self) -> Floats:
        """The unit vectors along which positions in k, j and i grow, as (z, y, x) columns."""
        return properties.get_direction(self._array)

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
        return properties.get_orientation(self._array)

    def set_orientation(self, *, move_voxels: bool = False, **terms: str | None) -> xr.DataArray:
        """State which way voxel axes run, as in ``set_orientation(k="rostral-to-caudal")``.

        No voxel or coordinate changes. Axes that are not named keep their terms, and None makes
        one unknown. ``z``, ``y`` and ``x`` name the world's axes instead. Naming the left-right
        axis resolves an orientation that was assumed or conflicting.

        ``move_voxels`` repairs an array that was flipped or transposed under an unchanged header:
        the world keeps its terms, and the voxels get back their places in it. In a world without
        anatomy, give directions such as ``"-x"``.

        Examples
        --------
        >>> import xvox
        >>> head = xvox.phantom(8).compute()
        >>> flipped = head.copy(data=head.values[:, :, ::-1])
        >>> repaired = flipped.vox.set_orientation(i="right-to-left", move_voxels=True)
        >>> xvox.testing.assert_same_place(repaired, head)
        """
        change = affine_ops.move_voxels if move_voxels else affine_ops.with_terms
        return with_index(self._array, change(get_geometry(self._array), terms))

    def reorient(self, orientation: Orientation | None = None, **terms: str) -> xr.DataArray:
        """Swap and flip k, j and i so that they run as asked. Voxels keep their world positions.

        Give a code for where i, j and k point, such as ``"RAS"``, or terms by voxel axis. Axes
        that are not named keep their order. The result's index labels ascend.

        Examples
        --------
        >>> import xvox
        >>> xvox.phantom((8, 9, 10)).vox.reorient("SAL").shape
        (10, 9, 8)
        """
        if (orientation is None) == (not terms):
            raise TypeError("reorient takes either a code such as 'RAS', or terms by voxel axis.")
        return reorient(self._array, terms if orientation is None else orientation)

    def validate_orientation(
        self,
        expect: Expected | None = None,
        *,
        like: Source | None = None,
        reference: Source | None = None,
        strict: bool = False,
    ) -> OrientationReport:
        """Check the orientation against RFC-4, including any faults found in the array's file.

        Only ``reference`` makes it read voxels.

        Parameters
        ----------
        expect : str or dict, optional
            A code for where i, j and k point, or terms by voxel axis. An axis that is not known to
            run that way is a violation. ``"none"`` says that the sample need have no anatomy.
        like : VoxelData array or path, optional
            A mask or labels that must have the same grid as this array.
        reference : VoxelData array or path, optional
            A trusted image of the same body, or a template, in any modality, grid and frame. If
            the voxels fit it clearly better when flipped or swapped, that is a violation.
        strict : bool
            Fail on warnings and unknown axes too.

        Examples
        --------
        >>> import xvox
        >>> xvox.phantom(8).vox.validate_orientation(expect="RAS").raise_if_invalid()
        >>> xvox.phantom(8).vox.validate_orientation(expect="LAS").ok
        False
        """
        return check_array(self._array, expect, like, reference, strict)

    @property
    def is_labels(self) -> bool:
        """True if the file or `as_labels` marked this array as a label image.

        Selections, copies and resampling keep the mark. Values computed from labels lose it.
        """
        return meaning.is_labels(self._array)

    def as_labels(
        self, names: Mapping[int, str] | None = None, colors: Mapping[int, ColorLike] | None = None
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
        """Restart the index labels at 0. This is short for ``affine.reindex_voxels``."""
        return self.affine.reindex_voxels(inplace=inplace)

    def restore_geometry(self, like: xr.DataArray) -> xr.DataArray:
        """Restore the geometry that an operation dropped, from the original array ``like``.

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
        """Return the smallest block that contains every voxel whose centre is in a world box.

        Each axis takes ``(low, high)``, ends included, in either order; None leaves a side open.
        Poses that have no voxel in the box are left out.

        Examples
        --------
        >>> import xvox
        >>> xvox.phantom(8)[:, :, ::-1].vox.crop(x=(0, None)).i.values.tolist()
        [7, 6, 5, 4]
        """
        return crop(self._array, {"z": z, "y": y, "x": x})

    @property
    def levels(self) -> list[xr.DataArray]:
        """The pyramid: this array and its coarser levels, as lazy VoxelData arrays.

        A stored array uses the file's levels. Otherwise each level halves the one before, down to
        64 voxels a side, with the mean of intensities, the commonest label or a mask's maximum.
        """
        from xvox.ops.levels import list_levels

        return list_levels(self._array)

    def map_levels(self, func: Callable[[xr.DataArray], ArrayLike]) -> xr.DataArray:
        """Apply a voxel-wise function to every stored level, so that none has to be derived.

        ``func`` gets blocks of each level as VoxelData arrays, when they are read. A function that
        mixes voxels is refused, either by this call or when a block is read.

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

        For uint8, uint16 and bool, this is the type's range. Otherwise it is the file's ``omero``
        min and max, or the range of a full-resolution sample without outliers and padding.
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

        return apply_window(self._array, Window.parse(center if width is None else (center, width)))

    @property
    def network(self) -> Network:
        """``requests``, ``total_bytes`` and ``throughput`` of this array's remote sources."""
        from xvox.multiscale.dask_array import get_network

        return get_network(self._array.data)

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
        chunks: int | Sequence[int] | None = None,
        shards: int | Sequence[int] | None = None,
        compression: str | None = None,
        levels: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        progress: bool = False,
    ) -> None:
        """Write the array, with its affine, units, anatomy, spaces, times and channels.

        The source is read once, block by block, on dask's threads or its active cluster.

        Parameters
        ----------
        target : path or URL
            A name that ends with ``.zarr`` or ``.ozx`` is an OME-Zarr pyramid; with ``.nii`` or
            ``.nii.gz``, NIfTI and its sidecar; with ``.nrrd``, NRRD; with ``.ome.tif``, OME-TIFF.
        format : {"ome-zarr", "bricks", "nifti", "nrrd", "tiff", "voxeldata"}, optional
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
        chunks, shards : int or three ints, optional
            Their sizes in voxels along k, j and i. A shard is a file of whole chunks, and only
            OME-Zarr 0.5 and 0.6 have them. By default, chunks are 64 and shards about 256.
        compression : str, optional
            For OME-Zarr: "zstd" (the default), "blosc", "gzip" or "none". OME-TIFF has its own.
        levels : int, optional
            The number of pyramid levels, counting the full resolution.
        storage_options : dict, optional
            Passed to fsspec, for a target such as ``s3://bucket/a.ome.zarr``.
        progress : bool
            Show a progress bar on stderr.
        """
        from xvox.formats.saving import save

        options: dict[str, Any] = {"version": version, "labels": labels, "downsample": downsample}
        options |= {"qform": qform, "sform": sform, "chunks": chunks, "shards": shards}
        options |= {
            "compression": compression,
            "levels": levels,
            "storage_options": storage_options,
        }
        save(self._array, target, format, overwrite, **options, progress=progress)

    def to_nibabel(self) -> nibabel.Nifti1Image:
        """Convert to a NIfTI image in memory, whose ``affine`` maps its voxels to RAS.

        Its axes are (i, j, k, time, ...). Lazy values are computed, and NumPy values may be shared.
        """
        from xvox.interop.nibabel import to_image

        return cast("nibabel.Nifti1Image", to_image(self._array))

    def to_sitk(self) -> SimpleITK.Image:
        """Copy the array into a SimpleITK image, whose geometry is in LPS and mm.

        ``time`` becomes a fourth axis, and one other dimension the components of a pixel.
        """
        from xvox.interop.simpleitk import to_image

        return cast("SimpleITK.Image", to_image(self._array))

    def plot(
        self,
        position: Vector | None = None,
        *,
        convention: str = "radiological",
        window: WindowsLike | None = None,
        cmap: PerChannel[ColormapLike] | None = None,
        channels: ChannelsLike | None = None,
        time: int = 0,
        labels: xr.DataArray | None = None,
        label_opacity: float = 0.5,
        panel_size: int = 320,
        overlays: Layer | Sequence[Layer] | None = None,
        vmin: PerChannel[float] | None = None,
        vmax: PerChannel[float] | None = None,
        gamma: PerChannel[float] = 1.0,
        colorbar: bool | str = False,
        legend: bool | None = None,
        show_labels: LabelsLike | None = None,
        label_outlines: bool = False,
        plane: str | None = None,
        cuts: Cuts | None = None,
        crosshair: bool | None = None,
        frame: bool = True,
        background: ColorLike | None = "black",
        ax: Axes | None = None,
    ) -> Image | Axes:
        """Draw three planes, one plane or a mosaic, with the sides of the body marked.

        It needs no GPU, and reads only what lies under the planes. The result is a Pillow image,
        which a notebook shows and which has ``save(path)``, or else ``ax``. Arguments that are not
        listed here are those of `render`.

        Parameters
        ----------
        position : (z, y, x), optional
            The world point where the planes meet; by default the middle voxel.
        convention : {"radiological", "neurological"}
            Radiological puts the subject's left on the picture's right, and neurological on its
            left.
        panel_size : int
            The width of each panel, in pixels. With ``ax``, the raster is three times as fine.
        cuts : dict, optional
            Draw a mosaic of up to 64 planes. Each axis has a list of world coordinates, as in
            ``{"z": [-10, 0, 10]}``, or a count of evenly spread cuts, as in ``{"z": 5}``.
        crosshair : bool, optional
            Mark ``position``. By default, only without ``cuts``, ``plane`` and ``ax``.
        frame : bool
            False gives a tight figure on the background colour, with only the notes that a reader
            needs. With ``ax``, it replaces the ticks with a scale bar.
        background : colour or None
            It shows outside the volume and where values are NaN. ``"transparent"`` and None give a
            picture with an alpha channel.
        ax : matplotlib Axes, optional
            Draw one plane into these axes, in world coordinates: ``plane``, a single cut, or else
            the axial plane.
        """
        arguments = {name: value for name, value in locals().items() if name != "self"}
        from xvox.plot.figure import plot

        return plot(self._array, **arguments)

    def render(
        self,
        mode: str = "dvr",
        *,
        window: WindowsLike | None = None,
        cmap: PerChannel[ColormapLike] | None = None,
        opacity: PerChannel[OpacityLike] | None = None,
        threshold: PerChannel[float] | None = None,
        preset: str | None = None,
        camera: CameraLike | None = None,
        perspective: bool = False,
        size: Sequence[int] = (640, 640),
        shading: bool = True,
        annotations: bool = True,
        background: ColorLike | None = "black",
        channels: ChannelsLike | None = None,
        time: int = 0,
        labels: xr.DataArray | None = None,
        label_opacity: float = 0.5,
        clip: ClipLike | None = None,
        slices: bool = False,
        position: Vector | None = None,
        zoom: float = 1.0,
        level: int | None = None,
        memory: int | str = "512MiB",
        overlays: Layer | Sequence[Layer] | None = None,
        vmin: PerChannel[float] | None = None,
        vmax: PerChannel[float] | None = None,
        gamma: PerChannel[float] = 1.0,
        colorbar: bool | str = False,
        legend: bool | None = None,
        show_labels: LabelsLike | None = None,
        label_outlines: bool = False,
        convention: str = "radiological",
        plane: str | None = None,
        show_image: bool = True,
        label_colors: Mapping[int, ColorLike] | None = None,
        overlay_styles: Mapping[str, Mapping[str, Setting]] | None = None,
        renderer: str = "auto",
    ) -> View:
        """Make a view of the volume, which a notebook shows as a live widget.

        ``window``, ``vmin``, ``vmax``, ``gamma``, ``cmap``, ``opacity`` and ``threshold`` may each
        be a dict by channel. A label image is drawn in its labels' colours, unless a window or
        ``cmap`` is given.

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
            The alpha of a step as long as the finest voxel spacing. It is linear between points.
        threshold : number, optional
            The value of the isosurface; by default the window's center.
        preset : {"bone", "soft-tissue", "lung", "vessels"}, optional
            Defaults for ``window``, ``cmap``, ``opacity`` and ``threshold`` that suit a CT.
        camera : str or Camera, optional
            The side to look from, such as ``"anterior"`` or ``"+z"``. By default a three-quarter
            view that fills the picture with what is visible.
        perspective : bool
            Use perspective, unless ``camera`` is a `Camera`, which has its own projection.
        size : (width, height)
        shading : bool
            Light surfaces by their gradient.
        annotations : bool
            Draw anatomical letters, a scale bar and notes.
        background : colour or None
            ``"transparent"`` and None give a picture with an alpha channel.
        channels : list of labels or positions, optional
            Show up to eight channels; by default the first eight.
        time : int
            A position along ``time``.
        labels : VoxelData array, optional
            A label image to overlay, on any grid. The label 0 is the background.
        label_opacity : float
            The alpha of one voxel of ``labels``.
        clip : dict, (point, normal), or a list of them, optional
            Keep a world box, such as ``{"x": (0, None)}``, and the sides that normals point to.
        slices : bool
            Show three slices beside the 3-D view.
        position, zoom : optional
            The world point where the slices meet, and their magnification.
        level : int, optional
            Draw this level as far as it fits in memory, instead of choosing levels by pixel size.
        memory : int or str
            The size limit of the GPU atlas. A larger volume is drawn from coarser levels.
        overlays : list of arrays, `Overlay`, `Points` and `Mesh`, optional
            Up to eight layers to draw with the image, each at its own place in the world.
        vmin, vmax : number, optional
            The values at the ends of the colour map. Each replaces that end of ``window``.
        gamma : number
            The power to which windowed values are raised before they are coloured.
        colorbar : bool or "overlays"
            Draw a colour bar for each channel and overlay, or for the overlays alone.
        legend : bool, optional
            List the named labels, points and meshes. By default, if there are at most twelve.
        show_labels : list of label values or names, optional
            Draw only these labels.
        label_outlines : bool
            In slices, draw the outlines of ``labels`` instead of filling them.
        convention : {"radiological", "neurological"}
            In slices, the subject's left is on the picture's right, or on its left.
        plane : {"axial", "coronal", "sagittal", "z", "y", "x"}, optional
            With ``mode="slices"`` or ``slices``, draw one slice instead of three. An axis names
            the plane that is perpendicular to it.
        show_image : bool
            False leaves only the labels and the overlays.
        label_colors : dict, optional
            A colour for each of some labels, in place of their own.
        overlay_styles : dict, optional
            Changes to ``overlays`` by name, as the widget's list of layers makes them. Each is a
            dict with any of ``visible``, ``opacity``, ``cmap``, ``vmin``, ``vmax`` and ``color``.
        renderer : {"auto", "browser", "kernel"}
            Where the live view is drawn. By default in the browser, if it has a GPU.
        """
        arguments = {name: value for name, value in locals().items() if name != "self"}
        from xvox.viewer.view import View

        return View(self._array, **arguments)
