"""Find the reconstructions in a ParaVision folder, and open one slice pack as an array."""

import math
import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xvox.containers.checks import require_sane_shape
from xvox.containers.raw import RawSource
from xvox.containers.strided import read_file_size
from xvox.errors import warn
from xvox.formats.base import (
    ImageDescriptor,
    ImageSelectionError,
    Reader,
    derive_report,
    select_image,
)
from xvox.formats.medical.bruker.geometry import Pack, find_slice_axis, make_world_frame, read_packs
from xvox.formats.medical.bruker.parameters import COORD_NAMES, VisuPars, read_coordinates
from xvox.formats.registry import BRUKER_PATTERNS, FORMATS
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats
from xvox.multiscale.adapters import RearrangedSource
from xvox.multiscale.chunks import Box
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid
from xvox.orientation.report import OrientationReport
from xvox.storage.location import Location

_PACK_SUFFIX = re.compile(r"(^|/)pack\d+$")
_ATTRS = {"protocol": "VisuAcquisitionProtocol", "sequence": "VisuAcqSequenceName"}
_ATTRS |= {"subject_position": "VisuSubjectPosition", "subject_type": "VisuSubjectType"}
_DTYPES = {"_8bit_unsgn_int": "u1", "_16bit_sgn_int": "i2", "_32bit_sgn_int": "i4"}
_DTYPES |= {"_32bit_float": "f4"}
_BYTE_ORDERS = {"littleendian": "<", "bigendian": ">"}


class _Volume(NamedTuple):
    folder: Location
    visu: VisuPars
    axis: int | None  # of the slice group
    pack: Pack

    def __str__(self) -> str:
        slices = [] if len(self.pack.core) == 3 else [len(self.pack.steps)]
        shape = " x ".join(map(str, [*slices, *self.pack.core]))
        return f"{self.visu.get_text(_ATTRS['protocol'])} {shape}".strip()


def read(location: Location, image: str | None) -> ImageDescriptor:
    folder, visu, axis, pack = _select_volume(location, image)
    frames = _open_frames(folder.child("2dseq"), visu, pack, axis)
    for caveat in pack.caveats:
        warn(f"{location}: {caveat}")
    others = [n for n, group in enumerate(visu.groups) if n != axis and group.size > 1]
    core = range(len(visu.groups), len(frames.shape))
    source = RearrangedSource(frames, (*others, *[axis, *core][-3:]))
    dims = _name_dims(visu, others)
    pyramid = StoredPyramid((StoredLevel(source, pack.affine),))
    texts = {key: visu.get_text(name) for key, name in _ATTRS.items()}
    attrs: dict[Hashable, Any] = {key: text for key, text in texts.items() if text}
    if len(units := set(visu.get_texts("VisuCoreDataUnits"))) == 1 and any(units):
        attrs["units"] = units.pop()
    return ImageDescriptor(
        pyramid,
        (*dims.values(), *VOXEL_DIMS),
        make_world_frame(visu, pack, str(location)),
        read_coordinates(visu, dims, folder),
        attrs=attrs,
        is_intensities=visu.get_text("VisuSeriesTypeId") != "DERIVED_MASK",
    )


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    volume = _select_volume(location, image)
    frame = make_world_frame(volume.visu, volume.pack, str(location))
    return derive_report(volume.pack.affine, frame, ("axis2", "axis1", "axis0"))


def list_images(location: Location) -> dict[str, str]:
    """List every reconstruction. For one that cannot be opened, the description says why."""
    images: dict[str, str] = {}
    for path in _find_reconstructions(location):
        try:
            images |= _describe_volumes(_read_volumes(location, path))
        except (OSError, ValueError) as error:
            images[path or "."] = f"cannot be opened: {error}"
    return images


def _describe_volumes(volumes: dict[str, _Volume]) -> dict[str, str]:
    return {name: str(volume) for name, volume in volumes.items()}


def _is_file(location: Location) -> bool:
    return not location.is_folder and location.name.lower().endswith(FORMATS["bruker"].endings)


def _find_reconstructions(location: Location) -> list[str]:
    """Return their folders, relative to ``location``. The path of its own folder is ""."""
    if _is_file(location):
        if location.name.lower() not in FORMATS["bruker"].endings:
            with location.open():  # If the file is missing, raise that error instead.
                raise ValueError("a reconstruction's file must be named 2dseq. Rename it.")
        return [""]
    if not location.is_folder:
        raise ImageSelectionError(
            "only a local folder can be searched for reconstructions. Give the path or URL of a "
            "2dseq, or name its folder with image=, such as 'pdata/1'."
        )
    files = (file for pattern in BRUKER_PATTERNS for file in location.glob(pattern))
    if not (folders := [file.split("/")[:-1] for file in files]):
        raise ValueError("it holds no 2dseq. Reconstruct the scan in ParaVision.")
    folders.sort(key=lambda parts: [part.zfill(9) for part in parts])  # so that 2 precedes 10
    return ["/".join(parts) for parts in folders]


def _read_volumes(location: Location, path: str) -> dict[str, _Volume]:
    root = location.parent if _is_file(location) else location
    folder = root.child(path) if path else root
    visu = VisuPars(folder.child("visu_pars"))
    axis = find_slice_axis(visu)
    volumes = [_Volume(folder, visu, axis, pack) for pack in read_packs(visu, axis)]
    if len(volumes) == 1:
        return {path or ".": volumes[0]}
    return {f"{path}/pack{n}".lstrip("/"): volume for n, volume in enumerate(volumes, 1)}


def _select_volume(location: Location, image: str | None) -> _Volume:
    path = None if image is None else re.sub(r"^\.$", "", _PACK_SUFFIX.sub("", image))
    if path is None or location.is_local or _is_file(location):
        paths = _find_reconstructions(location)
        if path not in paths and (image is not None or len(paths) > 1):
            select_image(list_images(location), image)  # raises an error that lists the choices
        path = paths[0] if path is None else path
    volumes = _read_volumes(location, path)
    return volumes[select_image(_describe_volumes(volumes), image)]


def _name_dims(visu: VisuPars, axes: list[int]) -> dict[int, str]:
    names: dict[int, str] = {}
    for axis in axes:
        name = visu.groups[axis].name.lower().removeprefix("fg_")
        name = "time" if name == "cycle" else name
        taken = (*names.values(), *VOXEL_DIMS, *WORLD_AXES, *COORD_NAMES, "pose")
        names[axis] = name if name.isalpha() and name not in taken else f"dim{axis}"
    return names


@dataclass(frozen=True, eq=False)
class _FrameSource:
    """Reads the ranges ``kept`` of ``stored``, and applies each frame's slope and offset."""

    stored: RawSource
    kept: tuple[range, ...]
    rescale: tuple[Floats, Floats] | None  # slopes and offsets, which broadcast to `stored`

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.kept))

    @property
    def chunks(self) -> tuple[int, ...]:
        return self.stored.chunks

    @property
    def dtype(self) -> np.dtype[Any]:
        stored = self.stored.dtype
        return stored if self.rescale is None else np.result_type(stored, np.float32)

    def read(self, box: Box) -> NDArray[Any]:
        picks = (kept[cut] for kept, cut in zip(self.kept, box, strict=True))
        box = tuple(slice(pick.start, pick.stop, pick.step) for pick in picks)
        values = self.stored.read(box).astype(self.dtype, copy=False)
        if self.rescale is not None:
            slope, offset = (np.broadcast_to(term, self.stored.shape)[box] for term in self.rescale)
            values *= slope
            values += offset
        return values


def _open_frames(file: Location, visu: VisuPars, pack: Pack, axis: int | None) -> _FrameSource:
    """Return a source whose axes are the frame groups, slowest first, then those of a frame."""
    shape = (*(group.size for group in visu.groups), *pack.core)
    dtype = _read_dtype(visu)
    require_sane_shape(shape, "its shape")
    needed = math.prod(shape) * dtype.itemsize
    if (size := read_file_size(file)) != needed:
        raise ValueError(
            f"its visu_pars describes {needed} bytes, but 2dseq has {size}. One is truncated, or "
            "they are of different reconstructions; copy both again."
        )
    across = (..., 0, *(np.newaxis for _ in pack.core))
    slope = visu.get_per_frame("VisuCoreDataSlope", default=1)[across]
    offset = visu.get_per_frame("VisuCoreDataOffs", default=0)[across]
    stored = RawSource(file, 0, shape, dtype, None, None, False, file.stamp())
    kept = tuple(pack.steps if n == axis else range(size) for n, size in enumerate(shape))
    is_rescaled = (slope != 1).any() or offset.any()
    return _FrameSource(stored, kept, (slope, offset) if is_rescaled else None)


def _read_dtype(visu: VisuPars) -> np.dtype[Any]:
    if (word := _DTYPES.get(visu.get_text("VisuCoreWordType").lower())) is None:
        raise visu.make_error("VisuCoreWordType", f"one of {', '.join(_DTYPES).upper()}")
    if (order := _BYTE_ORDERS.get(visu.get_text("VisuCoreByteOrder").lower())) is None:
        raise visu.make_error("VisuCoreByteOrder", "littleEndian or bigEndian")
    return np.dtype(order + word)


READER = Reader(read, check_orientation, list_images)
