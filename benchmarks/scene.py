"""Define the scenes to render. Each volume is indexed (z, y, x) and has its origin at 0."""

import math
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import numpy as np

SIZE = 512
CORPUS = Path(__file__).parents[2] / "shared" / "data" / "corpus" / "nifti"
TEMPLATE = "nilearn/datasets/data/mni_icbm152_t1_tal_nlin_sym_09a_converted.nii.gz"


@dataclass(frozen=True, eq=False)
class Scene:
    """``window`` is the values of black and white. ``opacity`` lists (value, opacity) points."""

    values: np.ndarray
    spacing: tuple
    window: tuple
    opacity: tuple
    mode: str = "dvr"
    shaded: bool = False
    threshold: float = 0.0
    height: float = 250.0
    size: tuple = (SIZE, SIZE)
    background: tuple = (0.0, 0.0, 0.0)

    def aim(self, degrees):
        """Return the camera's position and target, each as (x, y, z)."""
        target = ((np.array(self.values.shape) - 1) / 2 * self.spacing)[::-1]
        turn = math.radians(degrees)
        return target + 2 * self.height * np.array([math.sin(turn), math.cos(turn), 0]), target

    def step(self, degrees, converged=False):
        """Return VTK's distance between samples: a voxel, half if shaded, 1/8 if converged."""
        eye, target = self.aim(degrees)
        voxels = np.linalg.norm((eye - target) / self.spacing[::-1]) / math.dist(eye, target)
        return (0.125 if converged else 0.5 if self.shaded else 1.0) / voxels


def _stored(path, scaled):
    import nibabel

    image = nibabel.load(path)
    values = np.asarray(image.dataobj) if scaled else image.dataobj.get_unscaled()
    return np.ascontiguousarray(values.T), tuple(map(float, image.header.get_zooms()[::-1]))


def reference(mode):
    values, spacing = _stored(metadata.distribution("nilearn").locate_file(TEMPLATE), False)
    return Scene(values, spacing, (0, 255), ((0, 0), (60, 0), (255, 0.3)), mode)


def lit_reference(mode):
    return replace(reference(mode), shaded=True)


def skull(mode):
    values, spacing = _stored(CORPUS / "ct_skull_hu.nii.gz", True)
    opacity = ((-500, 0), (150, 0), (400, 0.3), (1000, 0.9))
    # The threshold is above the thin head holder (300 HU), which rays would hit or miss by chance.
    return Scene(values.astype("i2"), spacing, (-500, 1000), opacity, mode, True, 400)


def vessels(mode):
    values, spacing = _stored(CORPUS / "CT_AVM.nii.gz", False)
    return replace(reference(mode), values=values, spacing=spacing)


def fog(mode):
    """Return a scene in which every voxel is visible and no ray becomes opaque."""
    from scipy.ndimage import gaussian_filter

    scene = reference(mode)
    clouds = gaussian_filter(np.random.default_rng(0).standard_normal(scene.values.shape), 3)
    values = (128 + 40 * clouds / clouds.std()).clip(1, 255).astype("u1")
    return replace(scene, values=values, opacity=((0, 0.002), (255, 0.01)))
