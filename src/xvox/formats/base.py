"""The contract between `xvox.open` and a format's reader, and helpers that readers share."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from inspect import Parameter, signature
from typing import TYPE_CHECKING, Any

import xarray as xr

from xvox.geometry.affines import VOXEL_DIMS, Floats, unit_columns
from xvox.model.frame import Space, WorldFrame
from xvox.model.index import VoxelToWorldIndex
from xvox.orientation.report import Finding, OrientationReport, make_report
from xvox.orientation.rules import check_alignment, check_levels, check_shear, check_units
from xvox.orientation.vocabulary import derive_anatomy
from xvox.storage.location import Location

if TYPE_CHECKING:
    from xvox.multiscale.dask_array import StoredLevel, StoredPyramid

_MAX_LISTED = 30


@dataclass(frozen=True)
class ImageDescriptor:
    """Everything that a file's headers say. ``dims`` names each level's axes, ending in k, j, i.

    An image with poses, or whose index labels are not its positions, has one level and an
    ``index``. That index then replaces the level's affine, ``frame`` and ``spaces``.

    The attribute ``image-label`` marks a label image. ``is_intensities`` is True if the file says
    that its values were measured, as a CT does. They are then interpolated, whatever their dtype.
    """

    pyramid: "StoredPyramid"
    dims: tuple[str, ...]
    frame: WorldFrame
    coords: Mapping[Hashable, xr.Variable] = field(default_factory=dict)
    name: str | None = None
    spaces: Mapping[str, Space] = field(default_factory=dict)
    attrs: Mapping[Hashable, Any] = field(default_factory=dict)
    index: VoxelToWorldIndex | None = None
    is_intensities: bool = False
    files: tuple[Location, ...] = ()  # Those that hold the voxels, if a save could replace them.


class ImageSelectionError(ValueError):
    """The argument ``image=`` is missing or wrong. The file is not at fault."""


class OtherFormatError(ImageSelectionError):
    """A reader has found that the file is in another format with the same name ending."""

    def __init__(self, format: str) -> None:
        super().__init__(f"it is of the format {format!r}. Pass that, or leave format= out.")
        self.format = format


@dataclass(frozen=True)
class Reader:
    """The functions that read one format. Most take the source's location and ``image=``.

    ``read`` reads headers only. For a bad file it raises ValueError with the cause and the remedy.
    Its keyword-only parameters are the format's options, which `xvox.open` passes on.

    ``check_orientation`` reports on the file's orientation, using the format's own axis names.

    ``list_images`` maps each value of ``image=`` to a description, if a source can hold several
    images. ``list_label_images`` maps the name of each label image to the ``image=`` that opens it.
    """

    read: Callable[..., ImageDescriptor]
    check_orientation: Callable[[Location, str | None], OrientationReport]
    list_images: Callable[[Location], Mapping[str, str]] = lambda location: {}
    list_label_images: Callable[[Location, str | None], Mapping[str, str]] = lambda *source: {}

    @property
    def options(self) -> list[str]:
        parameters = signature(self.read).parameters
        return [name for name in parameters if parameters[name].kind is Parameter.KEYWORD_ONLY]


def is_pattern(location: Location) -> bool:
    """Return True for a name such as ``z*.tif``, unless a file is really called that."""
    is_listable = not (
        location.is_http or (location.is_local and os.path.lexists(location.address))
    )
    return "*" in location.name and is_listable


def require_no_image(image: str | None, what: str) -> None:
    if image is not None:
        raise ImageSelectionError(f"{what} holds one image, so image={image!r} does not apply.")


def derive_report(
    affine: Floats, frame: WorldFrame, names: Sequence[str] = VOXEL_DIMS, order: Sequence[str] = ()
) -> OrientationReport:
    """Return the orientation report for a format whose header states an affine.

    ``names`` are the format's own names for k, j and i, with "" for an axis that the file lacks.
    The report lists them in ``order``, or else alphabetically.
    """
    direction = unit_columns(affine)
    found = derive_anatomy(direction, frame.terms, names)
    order = tuple(order or sorted(filter(None, names)))
    anatomy = {name: found[name] for name in order if name in found}
    axes = {name: axis.term for name, axis in anatomy.items()}
    further = [*check_alignment(anatomy), *check_shear(direction, names), *check_units(frame.units)]
    by_dim = zip(VOXEL_DIMS, names, strict=True)
    voxel_terms = {dim: found[name].term for dim, name in by_dim if name in found}
    return make_report(axes, frame.evidence, order, further, voxel_terms)


def add_level_warnings(frame: WorldFrame, levels: Sequence["StoredLevel"]) -> WorldFrame:
    found = check_levels(
        [level.source.shape for level in levels], [level.index_to_world for level in levels]
    )
    return replace(frame, evidence=replace(frame.evidence, layout=tuple(found)))


def report_no_anatomy(cause: str) -> Finding:
    remedy = "If you know which way the axes run, state it with da.vox.set_orientation."
    return Finding("orientation-absent", None, f"{cause} {remedy}")


def select_image(images: Mapping[str, str], image: str | None) -> str:
    """Return the chosen key of ``images``, which describes each possible value of ``image=``."""
    if image in images or (image is None and len(images) == 1):
        return next(iter(images)) if image is None else image
    listed = [f"\n  {key!r}: {text}" for key, text in images.items()]
    more = f"\n  and {len(listed) - _MAX_LISTED} more" if len(listed) > _MAX_LISTED else ""
    cause = f"it holds {len(images)} images" if image is None else f"it has no image {image!r}"
    raise ImageSelectionError(f"{cause}. Choose with image=:{''.join(listed[:_MAX_LISTED])}{more}")
