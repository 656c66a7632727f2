"""FreeSurfer's LTA files, which map the moving image (src) to the fixed one (dst)."""

import re
import warnings
from types import SimpleNamespace
from typing import Any

import numpy as np
import xarray as xr

from xvox.errors import require_extra
from xvox.formats.transforms.images import (
    get_ras_grids,
    make_transform,
    parse_matrix,
    require_images,
    require_whole,
)
from xvox.geometry.affines import reverse_axes
from xvox.ops.transforms import Transform

_VOX_TO_VOX, _RAS_TO_RAS = 0, 1


def _import_lta() -> Any:
    with require_extra("transforms", "An LTA file"):
        from nitransforms.io import lta
    return lta


def read(text: str, moving: xr.DataArray | None, fixed: xr.DataArray | None) -> Transform:
    lta = _import_lta()
    # nitransforms needs FreeSurfer's own spacing, and fails on a name that has a space in it.
    text = re.sub(r"(?m)^\s*(subject|fscale).*|(?<=filename)\s*=.*", "", text)
    text = re.sub(r"[ \t]+", " ", text.replace("filename", "filename=").replace("=", " = "))
    if not re.search(r"nxforms = 0*1\b", text):
        raise ValueError("It does not hold exactly one transform. Save each in a file of its own.")
    try:
        with warnings.catch_warnings(action="error"):
            found = lta.FSLinearTransformArray.from_string(text).xforms[0]
    except (AssertionError, IndexError, ValueError, Warning, lta.TransformFileError) as error:
        raise ValueError("It is cut short, or is not an LTA as FreeSurfer writes it.") from error
    matrix, kind = parse_matrix(found["m_L"]), int(found["type"])
    images: tuple[xr.DataArray, ...] = ()
    if kind == _VOX_TO_VOX:
        if found["src"]["valid"] == found["dst"]["valid"] == 1:
            src, dst = (parse_matrix(found[name].as_affine()) for name in ("src", "dst"))
        else:
            why = "It relates voxels, and its volume info is not valid."
            images = require_images(moving, fixed, why)
            for image in images:
                require_whole(image)
            src, dst = (grid.index_to_world for grid in get_ras_grids(*images))
        matrix = dst @ matrix @ np.linalg.inv(src)
    elif kind != _RAS_TO_RAS:
        raise ValueError(
            f"Its type is {kind}, and only 0 (vox to vox) and 1 (RAS to RAS) are read. Convert it "
            "with FreeSurfer's lta_convert."
        )
    return make_transform(np.linalg.inv(matrix), images)


def to_text(transform: Transform, moving: xr.DataArray | None, fixed: xr.DataArray | None) -> str:
    lta = _import_lta()
    made = lta.FSLinearTransform.from_ras(reverse_axes(transform.to_matrix("RAS")))
    images = require_images(moving, fixed, "An LTA records the grids of its two images.")
    # Given the images, from_ras would record each as the other.
    for name, grid in zip(("src", "dst"), get_ras_grids(*images), strict=True):
        image = SimpleNamespace(shape=grid.shape[::-1], affine=reverse_axes(grid.index_to_world))
        geometry = lta.VolumeGeometry.from_image(image)
        geometry["filename"] = "unknown"
        made.structarr[name] = np.asanyarray(geometry)
    return str(made.to_string())
