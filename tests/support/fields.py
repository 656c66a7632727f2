"""Displacement fields with known values, for xvox and for SimpleITK."""

import numpy as np
import SimpleITK as sitk

import xvox
from support.volumes import dense_world, to_simpleitk

COMPONENTS = ("component", ["z", "y", "x"], {"kind": "displacement", "frame": "world"})


def make_waves(shape, matrix, height=1.5):
    """Smooth vectors (z, y, x) on a grid, as (k, j, i, 3)."""
    mixing = np.array([[0.2, 0.1, -0.15], [-0.1, 0.25, 0.1], [0.15, -0.1, 0.2]])
    return height * np.sin(dense_world(shape, matrix) @ mixing / height + [0, 1, 2])


def make_field(vectors, matrix, orientation="RAS"):
    field = xvox.create_voxeldata(
        np.moveaxis(vectors, -1, 0),
        dims=("component", "k", "j", "i"),
        voxel_to_world=matrix,
        orientation=orientation,
    )
    return field.assign_coords(component=COMPONENTS)


def make_itk_image(vectors, matrix):
    image = sitk.GetImageFromArray(vectors[..., ::-1].astype("f8"), isVector=True)
    image.CopyInformation(to_simpleitk(vectors[..., 0], matrix))
    return image


def make_itk_field(vectors, matrix):
    return sitk.DisplacementFieldTransform(make_itk_image(vectors, matrix))


def make_itk_affine(matrix):
    return sitk.AffineTransform(matrix[2::-1, 2::-1].ravel().tolist(), matrix[2::-1, 3].tolist())


def move_with_itk(transform, points):
    return np.array([transform.TransformPoint(point[::-1].tolist())[::-1] for point in points])
