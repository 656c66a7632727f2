"""The axes and levels of one ``multiscales`` entry, in any version."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xvox.formats.extension import stored_affine
from xvox.formats.microscopy.ome_zarr.group import Group
from xvox.formats.microscopy.ome_zarr.transforms import (
    Axes,
    NotLinearError,
    chained,
    end_of,
    objects,
)
from xvox.geometry.affines import Floats, scaling

MAX_LEVELS = 64
TRANSFORMS = "coordinateTransformations"


@dataclass(frozen=True, eq=False)
class Placement:
    """Of one level, for each stored axis. It includes the multiscale's own transforms."""

    scale: Floats
    translation: Floats


def systems_of(entry: Any) -> dict[str, list[dict[str, Any]]]:
    """The axes of each coordinate system of 0.6, with the arrays' own first."""
    systems = {
        str(system.get("name")): objects(system, "axes")
        for system in objects(entry, "coordinateSystems")
    }
    own = end_of(objects(objects(entry, "datasets")[0], TRANSFORMS)[-1], "output")
    own = own or next(iter(systems))
    if own not in systems:
        raise ValueError(f"its levels lead to {own!r}, which is no coordinate system. Correct it.")
    return {own: systems[own]} | systems


def listed_axes(entry: Any, version: int) -> list[dict[str, Any]]:
    if isinstance(entry, dict) and "coordinateSystems" in entry:
        return next(iter(systems_of(entry).values()))
    if version < 4 and isinstance(entry, dict):
        names = entry.get("axes", list("tczyx"))
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return [{"name": name} for name in names]
    return objects(entry, "axes")


def level_paths(entry: Any) -> list[str]:
    datasets = objects(entry, "datasets")
    if not all("path" in dataset for dataset in datasets):
        raise ValueError("one of its datasets has no path. Correct the metadata.")
    if len(datasets) > MAX_LEVELS:
        raise ValueError(f"it has {len(datasets)} levels; the limit is {MAX_LEVELS}. Correct it.")
    return [str(dataset["path"]).strip("/") for dataset in datasets]


def leads_elsewhere(transform: dict[str, Any]) -> bool:
    """Whether a multiscale's transform joins two systems, or else belongs to every level."""
    return end_of(transform, "input") != end_of(transform, "output")


def has_transforms(entry: dict[str, Any], version: int) -> bool:
    return version >= 4 or any(TRANSFORMS in dataset for dataset in entry["datasets"])


def level_placements(group: Group, shapes: Sequence[tuple[int, ...]]) -> list[Placement]:
    """Of as many levels as there are ``shapes``, which have the stored axes."""
    entry = group.ome["multiscales"][0]
    if has_transforms(entry, group.minor_version):
        return _stated_placements(entry, len(shapes[0]), group)[: len(shapes)]
    return _placements_by_shape(shapes)


def _stated_placements(entry: dict[str, Any], ndim: int, group: Group) -> list[Placement]:
    shared = objects(entry, TRANSFORMS) if entry.get(TRANSFORMS) else []
    if "coordinateSystems" in entry:
        shared = [transform for transform in shared if not leads_elsewhere(transform)]
    return [
        _placement([*objects(dataset, TRANSFORMS), *shared], ndim, group)
        for dataset in entry["datasets"]
    ]


def _placement(transforms: list[dict[str, Any]], ndim: int, group: Group) -> Placement:
    try:
        matrix = chained(transforms, ndim, group)
        scale = np.diagonal(matrix)[:-1]
        if matrix.shape != (ndim + 1,) * 2 or (matrix[:-1, :-1] != np.diag(scale)).any():
            raise NotLinearError("it has a transform that turns or shears its levels")
    except NotLinearError as error:
        raise ValueError(
            f"{error}, where OME-Zarr allows only scale and translation. Ignoring it would "
            "misplace the image. Correct the metadata."
        ) from None
    return Placement(scale, matrix[:-1, -1])


def _placements_by_shape(shapes: Sequence[tuple[int, ...]]) -> list[Placement]:
    """Before 0.4 there are no transforms. Levels are taken to share their first corner."""
    placements = []
    for shape in shapes:
        ratios = np.divide(shapes[0], shape)
        factors = 2 ** np.rint(np.log2(ratios))
        scale = np.where(np.abs(np.divide(shapes[0], factors) - shape) < 1, factors, ratios)
        placements.append(Placement(scale, (scale - 1) / 2))
    return placements


def index_to_world(axes: Axes, level: Placement, finest: Placement) -> Floats:
    scale, shift = level.scale[axes.spatial], level.translation[axes.spatial]
    if not scale.all():
        raise ValueError("one of its levels has a spatial scale of 0. Correct it.")
    if len(axes.space) == 2:
        # A plane has no thickness on record; it gets that of the finest pixel.
        pixel = finest.scale[axes.spatial] * axes.to_world[axes.world_rows[1:], (1, 2)]
        scale, shift = np.r_[np.abs(pixel).min(), scale], np.r_[0, shift]
    return stored_affine(axes.to_world @ scaling(scale, shift) + 0.0, "the transform of a level")


def finest_matrix(group: Group) -> Floats:
    """That of level 0, in a store that has transforms."""
    entry = group.ome["multiscales"][0]
    axes = Axes.of(listed_axes(entry, group.minor_version))
    finest = _stated_placements(entry, len(axes), group)[0]
    return index_to_world(axes, finest, finest)
