"""FLIRT's matrices, which map the moving image to the fixed one in FSL's own coordinates.

Those are a voxel's indices times the header's voxel sizes. The first index is counted backwards if
the image's affine has a positive determinant. nitransforms takes the sizes from the affine instead,
which misplaces an image whose sform is sheared or scaled.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xarray as xr

from xvox.formats.medical.nifti.header import (
    list_forms,
    read_geometry,
    read_header,
    read_shape,
    read_voxel_sizes,
)
from xvox.formats.registry import detect_by_name
from xvox.formats.transforms.images import (
    get_ras_grids,
    make_transform,
    parse_matrix,
    require_images,
    require_whole,
)
from xvox.geometry.affines import Floats, column_norms, make_scaling, reverse_axes
from xvox.geometry.grid import Grid
from xvox.model.frame import frame_to_frame, is_same_affine
from xvox.model.properties import get_grid, get_index
from xvox.multiscale.dask_array import find_origins
from xvox.ops.transforms import Transform
from xvox.storage.location import Location

_WHY = (
    "A FLIRT matrix relates the scaled voxels of its two images, and does not say where those are "
    "in the world."
)


def read(text: str, moving: xr.DataArray | None, fixed: xr.DataArray | None) -> Transform:
    rows = [words for line in text.splitlines() if (words := line.partition("#")[0].split())]
    if [len(row) for row in rows] != [4] * 4:
        raise ValueError(
            "It is not a transform of ITK, an LTA, or a FLIRT matrix, which is four lines of four "
            "numbers with spaces between them."
        )
    matrix = parse_matrix(np.array([[_parse_number(word) for word in row] for row in rows]))
    images = require_images(moving, fixed, _WHY)
    from_moving, from_fixed = _map_ras_to_fsl(*images)
    return make_transform(np.linalg.solve(matrix @ from_moving, from_fixed), images)


def _parse_number(word: str) -> float:
    with contextlib.suppress(ValueError):
        # Some versions of FLIRT write hexadecimal floats.
        return float.fromhex(word) if "0x" in word else float(word)
    raise ValueError(f"{word!r:.40} is not a number. Write numbers with a decimal point.")


def to_text(transform: Transform, moving: xr.DataArray | None, fixed: xr.DataArray | None) -> str:
    from_moving, from_fixed = _map_ras_to_fsl(*require_images(moving, fixed, _WHY))
    matrix = reverse_axes(from_fixed @ np.linalg.inv(from_moving @ transform.to_matrix("RAS")))
    return "".join("  ".join(f"{number:.12f}" for number in row) + "\n" for row in matrix)


def _map_ras_to_fsl(moving: xr.DataArray, fixed: xr.DataArray) -> Iterator[Floats]:
    for image, grid in zip((moving, fixed), get_ras_grids(moving, fixed), strict=True):
        require_whole(image)
        file = _find_file(image)
        sizes, is_flipped = (
            _read_convention(image, file) if file else _infer_convention(image, grid)
        )
        flip = make_scaling((1, 1, -1), (0, 0, grid.shape[2] - 1)) if is_flipped else np.eye(4)
        yield make_scaling(sizes, 0) @ flip @ np.linalg.inv(grid.index_to_world)


def _find_file(image: xr.DataArray) -> Location | None:
    """Return the local NIfTI file that the image's world came from, even if it has been loaded."""
    evidence = get_index(image).frame.evidence
    if evidence.format == "analyze":
        raise ValueError(
            f"{evidence.source} is an Analyze file, which does not say where left is. Convert it "
            "to NIfTI, and run FLIRT on that."
        )
    addresses = {origin.address for origin in find_origins(image.data)}
    if evidence.format == "nifti" and Path(str(evidence.source)).is_file():
        addresses = {str(evidence.source)}
    if len(addresses) != 1 or "://" in (address := addresses.pop()):
        return None
    return file if detect_by_name(file := Location.parse(address)) == "nifti" else None


def _read_convention(image: xr.DataArray, file: Location) -> tuple[Floats, bool]:
    """Return the voxel sizes and the flip that FSL finds in the image's file."""
    header, grid, own_frame = read_header(file), get_grid(image), get_index(image).frame
    forms = [read_geometry(header, file, name) for name in list_forms(header)]
    is_in_place = any(
        is_same_affine(frame_to_frame(frame, own_frame) @ affine, grid.index_to_world)
        for affine, frame in forms or [read_geometry(header, file)]
    )
    if (*read_shape(header), 1, 1)[2::-1] != grid.shape or not is_in_place:
        raise ValueError(
            f"A FLIRT matrix counts the voxels of a file, but this array no longer has those of "
            f"{file}. Pass the file that FLIRT is given, or its array as it was opened."
        )
    are_positive = [bool(np.linalg.det(affine) > 0) for affine, _ in forms]
    if are_positive == [True, False]:
        raise ValueError(
            f"The qform of {file} mirrors its sform. FSL's programs then leave the image as it is, "
            "while fslpy flips it. Make the two agree, as with fslorient, and run FLIRT again."
        )
    return read_voxel_sizes(header)[::-1], any(are_positive[:1])


def _infer_convention(image: xr.DataArray, grid: Grid) -> tuple[Floats, bool]:
    """Return the voxel sizes and the flip that the image would have as a NIfTI file."""
    index, own = get_index(image), get_grid(image).index_to_world
    if index.frame.units not in ("mm", None):
        raise ValueError(
            f"FSL ignores units, so an image in {index.frame.units} gives a matrix that depends on "
            "its file. Pass the NIfTI file that FLIRT is given."
        )
    qform = index.spaces.get("world_to_qform")
    sizes = column_norms(own if qform is None else qform.matrix @ own)
    # Such an image is saved with neither a qform nor an sform, and FSL never flips it.
    is_bare = not any(index.frame.terms) and np.allclose(own, make_scaling(sizes, 0))
    return sizes, bool(not is_bare and np.linalg.det(grid.index_to_world) > 0)
