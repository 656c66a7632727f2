"""`read_transform` and `write_transform`, which choose the format and name the file in errors."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xarray as xr

from xvox.storage.location import Location

if TYPE_CHECKING:
    from xvox.ops.transforms import Transform

Image = xr.DataArray | str | os.PathLike[str] | None

_MAX_BYTES = 2**20  # for any file but a field or HDF5; a linear transform takes about 2 kB
_FIELD_ENDINGS = (".nii", ".nii.gz", ".nrrd")
_ENDINGS = {
    "itk": (".mat", ".tfm", ".txt", ".h5", ".hdf5", *_FIELD_ENDINGS),
    "fsl": (".fsl", ".flirt"),
    "lta": (".lta",),
}


def read_transform(
    path: str | os.PathLike[str],
    moving: Image = None,
    fixed: Image = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> Transform:
    """Read a transform of ITK, ANTs, FSL's FLIRT or FreeSurfer, for ``resample_like``.

    The content shows which tool wrote the file. A displacement field stays lazy. All but FLIRT
    matrices and fields in image files need the ``transforms`` extra.

    Parameters
    ----------
    path : path or URL
    moving, fixed : VoxelData arrays or paths, optional
        The images that were registered: FLIRT's ``-in`` and ``-ref``. A FLIRT matrix needs them,
        and so does an LTA between voxels that lacks their geometry. Other files ignore them.
    storage_options : dict, optional
        As for `open`.

    Returns
    -------
    Transform
        It maps points of the fixed image to the moving one, and knows its unit and frame. It has
        ``inverse()``, ``transform_points(points, world)`` and ``to_matrix(world)``.
    """
    from xvox.containers.hdf5 import HDF5_MAGIC
    from xvox.formats.opening import open as open_image
    from xvox.formats.registry import detect_by_name
    from xvox.formats.transforms import fsl, itk, lta

    location = Location.parse(path, storage_options)
    images = _open(moving), _open(fixed)
    ending = Path(location.name).suffix.lower()
    with _name_errors(f"Cannot read the transform {location}"):
        if (ending in _FIELD_ENDINGS or not _find_format(ending)) and detect_by_name(location):
            return itk.read_field_image(open_image(path, storage_options=storage_options))
        with location.open() as file:
            content = file.read(_MAX_BYTES + 1)
        if content.startswith(HDF5_MAGIC):
            return itk.read_hdf5(location)
        if len(content) > _MAX_BYTES:
            raise ValueError("It is over the limit of 1 MiB. Save a field as .nii.gz or .h5.")
        if b"Transform" in content and b"\0" in content:
            return itk.read_matlab(content)
        text = "\n".join(content.decode("utf-8-sig", "replace").splitlines())
        if "\0" in text:
            raise ValueError("It is neither ITK's binary form nor UTF-8. Save text as UTF-8.")
        if "Transform:" in text:
            return itk.read_text(text)
        return lta.read(text, *images) if "nxforms" in text else fsl.read(text, *images)


def write_transform(
    transform: Any,
    path: str | os.PathLike[str],
    moving: Image = None,
    fixed: Image = None,
    *,
    format: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write a transform for ITK, ANTs, FSL or FreeSurfer. The file appears whole or not at all.

    Parameters
    ----------
    transform
        Whatever ``resample_like`` takes, such as the matrix from `register_volume`.
    path : path
        ``.mat``, ``.tfm``, ``.txt`` or ``.h5`` for ITK, ``.lta`` for FreeSurfer, and ``.fsl`` or
        ``.flirt`` for FSL. A field goes into ``.nii``, ``.nii.gz`` or ``.nrrd``, and a chain with
        fields into ``.h5``.
    moving, fixed : VoxelData arrays or paths, optional
        The images that were registered. FSL and FreeSurfer need both. A bare matrix needs
        ``fixed``, because it is in that array's unit and frame. Without ``moving``, that image is
        taken to have a known orientation.
    format : {"itk", "fsl", "lta"}, optional
        Overrides the ending. Pass ``"fsl"`` for a FLIRT matrix that ends in ``.mat``.
    overwrite : bool
        Replace an existing file.
    """
    from xvox.formats.saving import save
    from xvox.formats.transforms import fsl, itk, lta
    from xvox.storage.staging import explain_disk_errors
    from xvox.storage.target import open_target

    location = Location.parse(path)
    name, images = location.name.lower(), (_open(moving), _open(fixed))
    with _name_errors(f"Cannot write the transform {location}"):
        format = format or _find_format(name)
        if format not in _ENDINGS or (format == "itk" and not name.endswith(_ENDINGS[format])):
            raise ValueError(f"The formats and their endings are {_ENDINGS}. Choose one of them.")
        if not location.is_local:
            raise ValueError("It is not a local path. Write the file here, and copy it.")
        joined = _join(transform, *images, format)
        if format == "itk" and name.endswith(_FIELD_ENDINGS):
            save(itk.to_field_image(joined), path, None, overwrite)
            return
        if not (joined.is_linear or (format == "itk" and name.endswith((".h5", ".hdf5")))):
            raise ValueError("It has a displacement field. Write it as .h5, or alone as .nii.gz.")
        destination = Path(location.address).resolve()
        if destination.is_dir():
            raise FileExistsError(f"{location} is a folder, so it is not replaced. Name a file.")
        if destination.exists() and not overwrite:
            raise FileExistsError(f"{location} exists. Pass overwrite=True to replace it.")
        with explain_disk_errors(str(location)), open_target(destination, overwrite) as target:
            if format == "itk":
                file = target.make_temporary_path().with_suffix(Path(name).suffix)
                itk.write(joined, file)
                target.put_file("", file)
            else:
                to_text = fsl.to_text if format == "fsl" else lta.to_text
                target.put("", to_text(joined, *images).encode())
            target.commit()


def _find_format(name: str) -> str | None:
    return next((format for format, endings in _ENDINGS.items() if name.endswith(endings)), None)


def _open(image: Image) -> xr.DataArray | None:
    from xvox.formats.opening import open as open_image

    return image if image is None or isinstance(image, xr.DataArray) else open_image(image)


def _join(
    given: Any, moving: xr.DataArray | None, fixed: xr.DataArray | None, format: str
) -> Transform:
    from xvox.model.properties import get_index
    from xvox.ops import transforms

    links = transforms.parse_transform(given)
    if fixed is None and not all(isinstance(link, transforms.Transform) for link in links):
        raise ValueError("A bare matrix is in the unit and frame of the fixed image. Pass fixed=.")
    first, last = (None if image is None else get_index(image).frame for image in (fixed, moving))
    if format != "itk":
        return transforms.join_chain(links, first, last, transforms.RAS_MM)
    for frame in filter(None, (first, last)):
        transforms.require_placed_as_by_itk(frame)
    return transforms.join_chain(links, first, last, transforms.LPS_MM)


@contextmanager
def _name_errors(start: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{start}. {error}") from error
