"""Write stores/VERSION with this version of xvox: ``python tests/promises/write_stores.py``.

Run it for each release that changes what is written. A folder, once there, is never written again.
"""

import json
from pathlib import Path

import numpy as np

import xvox

# From labels (k, j, i) to (z, y, x): tilted in the plane of z and y, and mirrored along x.
TILTED = np.array([[1.92, -0.42, 0, 10], [0.56, 1.44, 0, -20], [0, 0, -0.5, 30], [0, 0, 0, 1]])
WORLD_TO_ATLAS = np.array([[1, 0, 0, 5], [0, 0, -1, 6], [0, 1, 0, 7], [0, 0, 0, 1]])


def array(dims, shape, **options):
    """Voxels count in twos, so means are exact. 66 along i gives a second level and brick."""
    values = 2 * np.arange(np.prod(shape, dtype=int) * 2 * 4 * 66, dtype=np.uint16).reshape(
        *shape, 2, 4, 66
    )
    attrs = {"subject": "Zoë", "affines": {"atlas": WORLD_TO_ATLAS}}
    options = {"voxel_to_world": TILTED, "orientation": "RAS", "attrs": attrs} | options
    return xvox.create_voxeldata(values, dims=(*dims, *"kji"), **options)


def write(folder):
    timing = {"dt": 1.5, "volume_acquisition_duration": 0.25}
    volume, series = array((), ()), array(("time",), (2,), t0=3, **timing)
    stained = array(
        ("channel", "time"), (2, 2), t0=3, extra_coords={"channel": ["DAPI", "GFP"]}, **timing
    )
    labels = {"parts": volume // 100}
    for version in ("0.4", "0.5", "0.6"):
        stained.vox.save(folder / f"{version}.ome.zarr", version=version, labels=labels)
    stained.vox.save(folder / "zipped.ozx", labels=labels)
    volume.vox.save(folder / "bricks", format="bricks")
    volume.vox.save(folder / "volume.nrrd")
    series.vox.save(folder / "series.nii.gz")

    moved = TILTED + np.outer([4, 0, 1, 0], [0, 0, 0, 1])
    poses = array(("time", "pose"), (2, 2), voxel_to_world=[TILTED, moved], t0=[3, 3.5], **timing)
    poses.isel(j=[0, 1, 3]).rename("power").vox.save(folder / "poses.zarr", format="voxeldata")

    camera = xvox.Camera(
        position=(100, -17.12, 13.5), target=(0, -17.12, 13.5), up=(0, 1, 0), height=10
    )
    with volume.vox.render(
        "mip",
        camera=camera,
        size=(81, 21),
        window=(600, 1200),
        cmap="red",
        opacity=[(0, 0), (1, 0.5)],
        clip={"x": (5, None)},
        background="blue",
        annotations=False,
    ) as view:
        (folder / "view.json").write_text(json.dumps(view.state, indent=2) + "\n", "utf-8")


if __name__ == "__main__":
    (release := Path(__file__).parent / "stores" / xvox.__version__).mkdir(parents=True)
    write(release)
