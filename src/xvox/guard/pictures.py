"""Draw an image in magenta over a reference in green, as a fit places it."""

import io
from typing import Any, cast

import numpy as np
import xarray as xr
from PIL.Image import Image
from scipy import ndimage

from xvox.geometry.affines import VOXEL_DIMS, Floats, make_scaling
from xvox.guard.volume import Volume
from xvox.model.assemble import assemble, make_regular_index
from xvox.model.frame import WorldFrame
from xvox.orientation.report import Pictures
from xvox.plot.figure import plot

_SAMPLES = 160  # along the longest side of the reference
_COLORS = {"image": ["black", "#ff00ff"], "reference": ["black", "#00ff00"]}
_OPTIONS: dict[str, Any] = dict.fromkeys(("labels", "overlays", "cuts", "ax"))
_OPTIONS |= {"cmap": _COLORS, "crosshair": False, "frame": False, "panel_size": 300}


def draw_fits(
    image: Volume, reference: Volume, frame: WorldFrame, fits: dict[str, Floats]
) -> Pictures:
    """``fits`` maps captions to matrices, which take the image's world to the reference's."""
    extent = reference.grid.spacing * reference.grid.shape
    shape = np.ceil(extent / extent.max() * _SAMPLES).astype(int)
    scales = reference.grid.shape / shape
    to_world = reference.grid.index_to_world @ make_scaling(scales, (scales - 1) / 2)
    index = make_regular_index(shape.tolist(), to_world, frame)

    def resample(volume: Volume, matrix: Floats) -> Floats:
        to_volume = np.linalg.solve(matrix @ volume.grid.index_to_world, to_world)
        values = np.nan_to_num(volume.values)
        options = {"order": 1, "mode": "grid-constant"}
        return np.asarray(ndimage.affine_transform(values, to_volume, 0, shape, **options))

    pictures, background = [], resample(reference, np.eye(4))
    for caption, matrix in fits.items():
        both = xr.Variable(("channel", *VOXEL_DIMS), [resample(image, matrix), background])
        picture = plot(assemble(both, index, {"channel": list(_COLORS)}), **_OPTIONS)
        file = io.BytesIO()
        cast("Image", picture).save(file, "JPEG", quality=90, subsampling=0)
        pictures.append((caption, file.getvalue()))
    return pictures
