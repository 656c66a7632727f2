"""Every operation returns on an array of 128 GiB, in 4 GB of address space."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import pickle, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9, 4 * 10**9))
import dask, dask.array, numpy as np, xarray as xr, xvox
from support.volumes import OBLIQUE, shifted

dask.config.set(num_workers=2)
ones = dask.array.ones((2, 4096, 4096, 4096), dtype="u1", chunks=(1, 256, 256, 256))
da = xvox.create_voxeldata(
    ones, dims=("time", *"kji"), voxel_to_world=OBLIQUE, dt=1, orientation="RAS",
    attrs={"affines": {"lab": shifted(1)}},
)
z, y, x, _ = OBLIQUE @ [2000, 2000, 2000, 1]
affine, moved = da.vox.affine, da.vox.affine.apply(shifted(0.3, 0.2, 0.1))
poses = xvox.stack_poses([da[:, :2048], da[:, 2048:]])
assert "VoxelToWorldIndex" in repr(da) and "VoxelToWorldIndex" in da._repr_html_()
assert da.vox.data_range == (0, 255) and affine.bounding_box.shape == (2, 3)
assert da.z.max() > z and da.z.equals(moved.vox.affine.apply(shifted(-0.3, -0.2, -0.1)).z)
operations = [
    lambda: da[:, 5:, ::-2], lambda: da.sel(z=z, y=y, x=x), lambda: da.sel(x=slice(x, x + 99)),
    lambda: da * da, lambda: da * da[..., 7:], lambda: da.where(da.x > -1e9),
    lambda: xr.concat([da, da], "run"), lambda: xr.concat([da[:1], da[1:]], "time"),
    lambda: xr.concat([da[:, :9], da[:, 9:]], "k"), lambda: pickle.loads(pickle.dumps(da)),
    lambda: da.vox.crop(z=(z, z + 50), y=(y, None)), lambda: da.vox.reorient("SPL"),
    lambda: da.vox.set_orientation(k="dorsal-to-ventral"), lambda: da.vox.reindex_voxels(),
    lambda: affine.reindex_voxels_like(da), lambda: affine.apply("lab"),
    lambda: affine.convert_units("um"), lambda: affine.set_voxel_to_world(np.eye(4)),
    lambda: da.vox.window(0.5, 1), lambda: da.vox.map_levels(np.square), lambda: da.vox.levels[2],
    lambda: moved.vox.resample_like(da), lambda: da.vox.resample((3, 3, 3), "linear"),
    lambda: xvox.consolidate_poses(poses), lambda: xvox.correct_slice_timings(poses),
]
for number, operation in enumerate(operations):
    result = operation()
    assert result.chunks is not None, number
    assert result[(slice(-1, None),) * result.ndim].values.item() == 1, number
print(len(operations))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_operations_on_a_huge_lazy_array():
    # Each thread of these libraries reserves address space, and their number follows the cores.
    limits = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "4"}
    environment = os.environ | limits | {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, env=environment, check=False
    )
    assert (run.returncode, run.stdout.strip()) == (0, "25"), run.stderr
