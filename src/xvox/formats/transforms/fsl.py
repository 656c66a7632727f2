"""FLIRT's matrices, which map the moving image to the fixed one in FSL's own coordinates.

Those are a voxel's indices times the header's voxel sizes. The first index is counted backwards if
the image's affine has a positive determinant. nitransforms takes the sizes from the affine instead,
which misplaces an image whose sform is sheared or scaled.
"""

import contextlib

import numpy as np
import xarray as xr

from xvox.formats.medical.nifti.header import list_forms, read_geometry, read_header, read_shape
from xvox.formats.registry import detect_by_name
from xvox.formats.transforms.images import get_ras_grid, parse_matrix, require_images, require_whole
from xvox.geometry.affines import Floats, column_norms, make_scaling, reverse_axes
from xvox.geometry.grid import Grid
from xvox.model.frame import frame_to_frame, is_same_affine
from xvox.model.properties import get_grid, get_index
from xvox.multiscale.dask_array import find_origins
from xvox.ops.transforms import RAS_MM, Transform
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
    from_moving, from_fixed = map(_map_ras_to_fsl, require_images(moving, fixed, _WHY))
    return Transform((np.linalg.solve(matrix @ from_moving, from_fixed),), RAS_MM)


def _parse_number(word: str) -> float:
    with contextlib.suppress(ValueError):
        # Some versions of FLIRT write hexadecimal floats.
        return float.fromhex(word) if "0x" in word else float(word)
    raise ValueError(f"{word!r:.40} is not a number. Write numbers with a decimal point.")


def to_text(transform: Transform, moving: xr.DataArray | None, fixed: xr.DataArray | None) -> str:
    from_moving, from_fixed = map(_map_ras_to_fsl, require_images(moving, fixed, _WHY))
    matrix = reverse_axes(from_fixed @ np.linalg.inv(from_moving @ transform.to_matrix("RAS")))
    return "".join("  ".join(f"{number:.12f}" for number in row) + "\n" for row in matrix)


def _map_ras_to_fsl(image: xr.DataArray) -> Floats:
    require_whole(image)
    grid = get_ras_grid(image)
    sizes, is_flipped = _read_convention(image, grid) or _infer_convention(image, grid)
    flip = make_scaling((1, 1, -1), (0, 0, grid.shape[2] - 1)) if is_flipped else np.eye(4)
    return make_scaling(sizes, 0) @ flip @ np.linalg.inv(grid.index_to_world)


def _read_convention(image: xr.DataArray, grid: Grid) -> tuple[Floats, bool] | None:
    """Return the voxel sizes and the flip, if the image is read from a local NIfTI file."""
    addresses = {origin.address for origin in find_origins(image.data)}
    if len(addresses) != 1 or "://" in (address := addresses.pop()):
        return None
    if detect_by_name(file := Location.parse(address)) != "nifti":
        return None
    header = read_header(file)
    forms = [read_geometry(header, file, name) for name in ("auto", *list_forms(header))]
    is_in_place = any(
        is_same_affine(frame_to_frame(frame, RAS_MM) @ affine, grid.index_to_world)
        for affine, frame in forms
    )
    if (*read_shape(header), 1, 1)[2::-1] != grid.shape or not is_in_place:
        raise ValueError(
            f"A FLIRT matrix counts the voxels of a file, but this array no longer has those of "
            f"{file}. Pass the file that FLIRT is given, or its array as it was opened."
        )
    sizes = np.abs(header["pixdim"][3:0:-1]).astype(np.float64)
    is_flipped = list_forms(header) and np.linalg.det(forms[0][0]) > 0
    return np.where(sizes > 0, sizes, 1), bool(is_flipped)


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
