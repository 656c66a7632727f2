"""Create the volume and the stores that several benchmarks share."""

import functools
import sys
from pathlib import Path

import numpy as np

# The benchmarks use the test suite's HTTP servers.
sys.path.append(str(Path(__file__).parents[1] / "tests"))

EDGE = 512
NOISE = 64  # the noise is below this value
# xvox imports these modules on first use, whereas its peers load everything at import time.
# Importing them beforehand keeps import time out of both measurements.
XVOX = (
    *(
        "xvox.formats.microscopy.ome_zarr.reader",
        "xvox.formats.microscopy.ome_zarr.writer",
        "xvox.formats.saving",
    ),
    "xvox.multiscale.dask_array",
)
XVOX_VIEWER = (
    "xvox.formats.microscopy.ome_zarr.reader",
    "xvox.viewer.progressive",
    "cmap",
    "wgpu.backends.auto",
)


@functools.cache
def noisy_head():
    """Return the phantom as 512³ uint16 voxels, with six bits of noise."""
    import xvox

    noise = np.random.default_rng(0).integers(0, NOISE, (EDGE,) * 3, "u2")
    return xvox.phantom(EDGE).values + noise


def codec():
    from zarr.codecs import ZstdCodec

    return ZstdCodec(level=1, checksum=True)


def empty_store(path, shape):
    """Create a single-level OME-Zarr in 64³ zstd chunks with zarr, and return its array."""
    import zarr

    axes = [{"name": name, "type": "space", "unit": "millimeter"} for name in "zyx"]
    dataset = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 1]}]}
    ome = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": [dataset]}]}
    return zarr.create_group(path, attributes={"ome": ome}).create_array(
        "0", shape=shape, dtype="u2", chunks=(64,) * 3, compressors=codec(), dimension_names="zyx"
    )


def one_level(path, repeats=1):
    array = empty_store(path, (EDGE * repeats, EDGE, EDGE))
    for repeat in range(repeats):
        array[repeat * EDGE : (repeat + 1) * EDGE] = noisy_head()
    return path


def pyramid(path):
    import xvox

    xvox.create_voxeldata(noisy_head(), dims="kji", spacing=(1, 1, 1), units="mm").vox.save(path)
    return path
