"""The axes and transforms of one ``multiscales`` entry."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from xvox.errors import warn
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats
from xvox.geometry.units import length_ratio, short_name

_TYPE_OF_NAME = {"t": "time", "c": "channel", "z": "space", "y": "space", "x": "space"}


@dataclass(frozen=True)
class Axis:
    name: str
    type: str | None
    unit: str | None


@dataclass(frozen=True, eq=False)
class Dataset:
    """``scale`` and ``translation`` include those of the multiscale itself."""

    path: str
    scale: Floats
    translation: Floats


@dataclass(frozen=True)
class Multiscale:
    others: tuple[Axis, ...]
    space: tuple[Axis, ...]
    datasets: tuple[Dataset, ...]

    @classmethod
    def parse(cls, entry: Any) -> "Multiscale":
        axes = tuple(map(_axis, _objects(entry, "axes")))
        count = sum(axis.type == "space" for axis in axes)
        others, space = axes[:-count], axes[-count:]
        if count not in (2, 3) or any(axis.type != "space" for axis in space):
            raise ValueError(
                f"its axes are {[(axis.name, axis.type) for axis in axes]}, but OME-Zarr needs "
                "two or three of type 'space', after all others. Correct the metadata."
            )
        if len({axis.name for axis in axes}) < len(axes):
            raise ValueError(f"its axes {[axis.name for axis in axes]} repeat a name. Rename one.")
        datasets = (_dataset(one, entry, len(axes)) for one in _objects(entry, "datasets"))
        return cls(others, space, tuple(datasets))

    @property
    def dims(self) -> tuple[str, ...]:
        names: list[str] = []
        for axis in self.others:
            name = axis.type if axis.type in ("time", "channel") else axis.name
            taken = (*names, *VOXEL_DIMS, *WORLD_AXES, "pose")
            names.append(f"dim{len(names)}" if name in taken else name)
        return (*names, *VOXEL_DIMS)

    @property
    def world_rows(self) -> tuple[int, ...]:
        """The world axis of k, j and i: by the names x, y, z, and else by position."""
        names = [""] * (3 - len(self.space)) + [axis.name.lower() for axis in self.space]
        named = [name if names.count(name) == 1 else "" for name in names]
        free = iter(axis for axis in WORLD_AXES if axis not in named)
        return tuple(WORLD_AXES.index(n if n in WORLD_AXES else next(free)) for n in named)

    def common_unit(self, source: str) -> tuple[str | None, Floats]:
        """One unit for the world, and the factor that brings each spatial axis to it."""
        units = [axis.unit for axis in self.space]
        stated = [unit for unit in units if unit is not None]
        if len(stated) == len(units):
            return stated[-1], np.array([length_ratio(unit, stated[-1]) for unit in stated])
        if stated:
            warn(
                f"{source} gives only some spatial axes a unit ({units}), so its units are unknown."
            )
        return None, np.ones(len(units))

    def index_to_world(self, dataset: Dataset, unit_factors: Floats) -> Floats:
        count = len(self.space)
        scale, shift = (
            part[-count:] * unit_factors for part in (dataset.scale, dataset.translation)
        )
        if not scale.all():
            raise ValueError(f"level {dataset.path!r} has a spatial scale of 0. Correct it.")
        if count == 2:
            # A plane has no thickness on record; it gets that of the finest pixel.
            thickness = np.abs(self.datasets[0].scale[-2:] * unit_factors).min()
            scale, shift = np.r_[thickness, scale], np.r_[0, shift]
        affine = np.diag([0, 0, 0, 1.0])
        affine[self.world_rows, range(3)], affine[self.world_rows, 3] = scale, shift
        return affine


def _objects(holder: Any, key: str) -> list[dict[str, Any]]:
    entries = holder.get(key) if isinstance(holder, dict) else None
    if not (isinstance(entries, list) and entries and all(isinstance(e, dict) for e in entries)):
        raise ValueError(f"its multiscales has no list of objects under {key!r}. Correct it.")
    return entries


def _axis(entry: dict[str, Any]) -> Axis:
    name, unit = str(entry.get("name", "")), entry.get("unit")
    kind = entry.get("type") or _TYPE_OF_NAME.get(name.lower())
    return Axis(name, kind and str(kind), short_name(str(unit)) if unit else None)


def _dataset(dataset: dict[str, Any], multiscale: dict[str, Any], ndim: int) -> Dataset:
    if "path" not in dataset:
        raise ValueError("one of its datasets has no path. Correct the metadata.")
    transforms = _objects(dataset, "coordinateTransformations")
    if multiscale.get("coordinateTransformations"):
        transforms = [*transforms, *_objects(multiscale, "coordinateTransformations")]
    scale, translation = np.ones(ndim), np.zeros(ndim)
    for transform in transforms:
        if transform.get("type") == "scale":
            factor = _vector(transform, ndim)
            scale, translation = scale * factor, translation * factor
        elif transform.get("type") == "translation":
            translation = translation + _vector(transform, ndim)
        elif transform.get("type") != "identity":
            raise ValueError(
                f"it has a transform of type {transform.get('type')!r}, where OME-Zarr 0.4 and "
                "0.5 allow only scale and translation. Ignoring it would misplace the image."
            )
    return Dataset(str(dataset["path"]), scale, translation)


def _vector(transform: dict[str, Any], ndim: int) -> Floats:
    values = transform.get(transform["type"])
    numbers = isinstance(values, list) and all(isinstance(one, int | float) for one in values)
    vector = np.array(values if numbers else [], dtype=np.float64)
    if vector.shape != (ndim,) or not np.isfinite(vector).all():
        raise ValueError(
            f"its {transform['type']} is {values!r}, not one number for each of {ndim} axes. "
            "Correct the metadata."
        )
    return vector
