"""Coordinate transformations as homogeneous matrices, in the order of the axes."""

import math
from typing import Any

import numpy as np

from xvox.formats.extension import LARGEST_NUMBER
from xvox.formats.ome_zarr.axes import objects
from xvox.formats.ome_zarr.group import Group
from xvox.geometry.affines import Floats

_MOST_NUMBERS = 2**10


class NotLinearError(ValueError):
    pass


def end_of(transform: dict[str, Any], side: str) -> str | None:
    """The coordinate system at the ``input`` or ``output``. Drafts of 0.6 have a bare name."""
    end = transform.get(side)
    if isinstance(end, dict):
        end = "/".join(str(end[key]) for key in ("path", "name") if end.get(key))
    return str(end) if end else None


def chained(transforms: list[dict[str, Any]], ndim: int, group: Group) -> Floats:
    matrix = np.eye(ndim + 1)
    for transform in transforms:
        matrix = matrix_of(transform, len(matrix) - 1, group) @ matrix
    return matrix


def matrix_of(transform: dict[str, Any], ndim: int, group: Group) -> Floats:
    kind, matrix = transform.get("type"), np.eye(ndim + 1)
    if kind == "sequence":
        return chained(objects(transform, "transformations"), ndim, group)
    if kind == "bijection" and isinstance(transform.get("forward"), dict):
        return matrix_of(transform["forward"], ndim, group)
    if kind == "scale":
        matrix[range(ndim), range(ndim)] = _numbers(transform, (ndim,), group)
    elif kind == "translation":
        matrix[:-1, -1] = _numbers(transform, (ndim,), group)
    elif kind == "rotation":
        matrix[:-1, :-1] = _numbers(transform, (ndim, ndim), group)
    elif kind == "affine":
        return np.vstack([_numbers(transform, (None, ndim + 1), group), matrix[-1]])
    elif kind == "mapAxis" and isinstance(transform.get(kind), list):
        order = _numbers(transform, (ndim,), group)
        if sorted(order) != list(range(ndim)):
            raise ValueError(f"its mapAxis is {transform[kind]}, not each axis once. Correct it.")
        return matrix[[*order.astype(int), ndim]]
    elif kind != "identity":
        raise NotLinearError(f"it has a transform of type {kind!r}")
    return matrix


def _numbers(transform: dict[str, Any], shape: tuple[int | None, ...], group: Group) -> Floats:
    kind = transform["type"]
    given = transform.get(kind)
    if given is None and isinstance(transform.get("path"), str):
        from xvox.formats.zarr_arrays.source import ZarrSource

        source = ZarrSource(group.location.child(transform["path"]), group.zarr_format)
        if math.prod(source.shape) <= _MOST_NUMBERS:
            given = source.read((slice(None),) * len(source.shape)).tolist()
    numbers = np.array(given, dtype=object)
    if (
        numbers.ndim != len(shape)
        or any(size not in (None, found) for size, found in zip(shape, numbers.shape, strict=True))
        or not all(
            isinstance(one, int | float) and abs(one) < LARGEST_NUMBER for one in numbers.flat
        )
    ):
        wanted = f"one number for each of {shape[0]} axes" if len(shape) == 1 else "its matrix"
        raise ValueError(f"its {kind} is {given!r}, not {wanted}. Correct the metadata.")
    return numbers.astype(np.float64)
