"""Coordinate transformations as homogeneous matrices, in the order of the axes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from xvox.formats.extension import MAX_NUMBER
from xvox.formats.ome_zarr.axes import objects
from xvox.formats.ome_zarr.group import Group
from xvox.geometry.affines import Floats

_MAX_NUMBERS = 2**10

# The names of the input's axes and of the output's, where they are known.
Names = Sequence[Sequence[Any]]


class NotLinearError(ValueError):
    pass


def end_of(transform: dict[str, Any], side: str) -> str | None:
    """The coordinate system at the ``input`` or ``output``. Drafts of 0.6 have a bare name."""
    end = transform.get(side)
    if isinstance(end, dict):
        path = [part for part in str(end.get("path") or "").split("/") if part not in ("", ".")]
        end = "/".join([*path, str(end["name"])] if end.get("name") else path)
    return str(end) if end else None


def is_label_link(transform: dict[str, Any]) -> bool:
    return any(str(end_of(transform, side)).startswith("labels/") for side in ("input", "output"))


def chained(transforms: list[dict[str, Any]], ndim: int, group: Group, names: Names = ()) -> Floats:
    matrix = np.eye(ndim + 1)
    for transform in transforms:
        matrix = matrix_of(transform, len(matrix) - 1, group, names) @ matrix
    return matrix


def invert(matrix: Floats) -> Floats:
    """If the two ends differ in their number of axes, what only one of them has becomes 0."""
    linear = matrix[:-1, :-1]
    back = np.linalg.inv(linear) if len(matrix) == len(matrix.T) else np.linalg.pinv(linear)
    return np.block([[back, -back @ matrix[:-1, -1:]], [np.zeros((1, len(linear))), 1]])


def matrix_of(transform: dict[str, Any], ndim: int, group: Group, names: Names = ()) -> Floats:
    """Return the matrix for points of ``ndim`` axes, or raise NotLinearError."""
    kind, matrix = transform.get("type"), np.eye(ndim + 1)
    if kind == "sequence":
        return chained(objects(transform, "transformations"), ndim, group, names)
    if kind == "inverseOf":
        return invert(matrix_of(_member(transform, "transformation"), ndim, group, names[::-1]))
    if kind == "bijection":
        try:
            return matrix_of(_member(transform, "forward"), ndim, group, names)
        except NotLinearError:
            return invert(matrix_of(_member(transform, "inverse"), ndim, group, names[::-1]))
    if kind == "byDimension":
        return _by_dimension(objects(transform, "transformations"), ndim, group, names)
    if kind == "projectAxis":
        return _projection(transform, ndim)
    if kind == "scale":
        matrix[range(ndim), range(ndim)] = _numbers(transform, (ndim,), group)
    elif kind == "translation":
        matrix[:-1, -1] = _numbers(transform, (ndim,), group)
    elif kind == "rotation":
        matrix[:-1, :-1] = _numbers(transform, (ndim, ndim), group)
    elif kind == "affine":
        return np.vstack([_numbers(transform, (None, ndim + 1), group), matrix[-1]])
    elif kind == "mapAxis":
        return matrix[[*_axis_order(transform.get(kind), ndim, names), ndim]]
    elif kind != "identity":
        raise NotLinearError(f"it has a transform of type {kind!r}")
    return matrix


def _member(transform: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(member := transform.get(key), dict):
        raise ValueError(f"a transform of it lacks its {key!r}. Correct the metadata.")
    return member


def _axis_order(listed: Any, ndim: int, names: Names) -> list[int]:
    if isinstance(listed, dict) and names:
        listed = [listed.get(name) for name in names[1]]
    if len(order := _positions(listed, ndim, names[:1])) != ndim:
        raise ValueError(f"its mapAxis is {listed}, not each axis once. Correct it.")
    return order


def _positions(listed: Any, count: int, names: Names = ()) -> list[int]:
    """Return distinct positions among ``count`` axes. Drafts of 0.6 give the axes' names."""
    known = list(names[0][:count]) if names else []
    entries: list[Any] = listed if isinstance(listed, list) else [None]
    positions = [known.index(entry) if entry in known else entry for entry in entries]
    valid = {position for position in positions if position in range(count)}
    if len(valid) < len(positions):
        raise ValueError(f"it lists the axes {listed!r}, not distinct ones of {count}. Correct it.")
    return list(map(int, positions))


def _by_dimension(parts: list[dict[str, Any]], ndim: int, group: Group, names: Names) -> Floats:
    def listed(part: dict[str, Any], side: str) -> Any:
        return part.get(f"{side}Axes", part.get(f"{side}_axes"))

    outputs = [listed(part, "output") for part in parts]
    every = [axis for axes in outputs for axis in (axes if isinstance(axes, list) else [None])]
    _positions(every, len(every), names[1:])
    matrix = np.zeros((len(every) + 1, ndim + 1))
    matrix[-1, -1] = 1
    for part, output in zip(parts, outputs, strict=True):
        rows = _positions(output, len(every), names[1:])
        columns = _positions(listed(part, "input"), ndim, names[:1])
        # In drafts of 0.6, a part is itself the transform.
        member = part if "type" in part else _member(part, "transformation")
        inner = matrix_of(member, len(columns), group)[:-1]
        if len(inner) != len(rows):
            raise ValueError(f"a part of its byDimension does not give the axes {output}. Fix it.")
        matrix[np.ix_(rows, [*columns, ndim])] = inner
    return matrix


def _projection(transform: dict[str, Any], ndim: int) -> Floats:
    dropped = _positions(transform.get("droppedInputs") or [], ndim)
    created = transform.get("createdOutputs") or []
    count = ndim - len(dropped) + (len(created) if isinstance(created, list) else 0)
    matrix = np.zeros((count + 1, ndim + 1))
    rows = np.delete(np.arange(count + 1), _positions(created, count))
    matrix[rows, np.delete(np.arange(ndim + 1), dropped)] = 1
    return matrix


def _numbers(transform: dict[str, Any], shape: tuple[int | None, ...], group: Group) -> Floats:
    kind = transform["type"]
    given = transform.get(kind)
    if given is None and isinstance(transform.get("path"), str):
        from xvox.formats.zarr_arrays.source import ZarrSource

        source = ZarrSource(group.location.child(transform["path"]), group.zarr_format)
        if math.prod(source.shape) <= _MAX_NUMBERS:
            given = source.read((slice(None),) * len(source.shape)).tolist()
    numbers = np.array(given, dtype=object)
    if (
        numbers.ndim != len(shape)
        or any(size not in (None, found) for size, found in zip(shape, numbers.shape, strict=True))
        or not all(isinstance(one, int | float) and abs(one) < MAX_NUMBER for one in numbers.flat)
    ):
        wanted = f"one number for each of {shape[0]} axes" if len(shape) == 1 else "its matrix"
        raise ValueError(f"its {kind} is {given!r}, not {wanted}. Correct the metadata.")
    return numbers.astype(np.float64)
