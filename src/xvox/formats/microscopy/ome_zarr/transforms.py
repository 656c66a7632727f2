"""Convert OME-Zarr's coordinate transformations to homogeneous matrices, in stored axis order."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from xvox.formats.extension import are_sane_numbers
from xvox.formats.microscopy.ome_zarr.group import Group, get_objects
from xvox.geometry.affines import Floats

TRANSFORMS = "coordinateTransformations"
_MAX_NUMBERS = 2**10  # in a Zarr array that holds a transform's parameters

# The names of the input's axes and of the output's, where they are known.
_Names = Sequence[Sequence[Any]]


class NotLinearError(ValueError):
    pass


def list_transforms(entry: dict[str, Any]) -> list[dict[str, Any]]:
    return get_objects(entry, TRANSFORMS) if entry.get(TRANSFORMS) else []


def name_end(transform: dict[str, Any], side: str) -> str | None:
    """Name the system at the ``input`` or ``output``. Drafts of 0.6 give a bare name."""
    end = transform.get(side)
    if isinstance(end, dict):
        path = [part for part in str(end.get("path") or "").split("/") if part not in ("", ".")]
        end = "/".join([*path, str(end["name"])] if end.get("name") else path)
    return str(end) if end else None


def is_label_link(transform: dict[str, Any]) -> bool:
    return any(str(name_end(transform, side)).startswith("labels/") for side in ("input", "output"))


def compose(steps: list[dict[str, Any]], ndim: int, group: Group, names: _Names = ()) -> Floats:
    matrix = np.eye(ndim + 1)
    for step in steps:
        matrix = to_matrix(step, len(matrix) - 1, group, names) @ matrix
    return matrix


def invert(matrix: Floats) -> Floats:
    """Invert a matrix. An axis that only one of its two ends has gets the coordinate 0."""
    linear = matrix[:-1, :-1]
    back = np.linalg.inv(linear) if len(matrix) == len(matrix.T) else np.linalg.pinv(linear)
    return np.block([[back, -back @ matrix[:-1, -1:]], [np.zeros((1, len(linear))), 1]])


def to_matrix(transform: dict[str, Any], ndim: int, group: Group, names: _Names = ()) -> Floats:
    """Return the matrix for points of ``ndim`` axes, or raise NotLinearError."""
    kind = transform.get("type")
    matrix = np.eye(ndim + 1)
    if kind == "sequence":
        return compose(get_objects(transform, "transformations"), ndim, group, names)
    if kind == "inverseOf":
        return invert(to_matrix(_get_member(transform, "transformation"), ndim, group, names[::-1]))
    if kind == "bijection":
        try:
            return to_matrix(_get_member(transform, "forward"), ndim, group, names)
        except NotLinearError:
            return invert(to_matrix(_get_member(transform, "inverse"), ndim, group, names[::-1]))
    if kind == "byDimension":
        return _join_parts(get_objects(transform, "transformations"), ndim, group, names)
    if kind == "projectAxis":
        return _parse_projection(transform, ndim)
    if kind == "scale":
        matrix[range(ndim), range(ndim)] = _read_numbers(transform, (ndim,), group)
    elif kind == "translation":
        matrix[:-1, -1] = _read_numbers(transform, (ndim,), group)
    elif kind == "rotation":
        matrix[:-1, :-1] = _read_numbers(transform, (ndim, ndim), group)
    elif kind == "affine":
        return np.vstack([_read_numbers(transform, (None, ndim + 1), group), matrix[-1]])
    elif kind == "mapAxis":
        return matrix[[*_parse_axis_order(transform.get(kind), ndim, names), ndim]]
    elif kind != "identity":
        raise NotLinearError(f"it has a transform of type {kind!r}")
    return matrix


def _get_member(transform: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(member := transform.get(key), dict):
        raise ValueError(f"one of its transforms lacks its {key!r}. Correct the metadata.")
    return member


def _parse_axis_order(listed: Any, ndim: int, names: _Names) -> list[int]:
    if isinstance(listed, dict) and names:
        listed = [listed.get(name) for name in names[1]]
    if len(order := _parse_positions(listed, ndim, names[:1])) != ndim:
        raise ValueError(f"its mapAxis is {listed}, not each axis once. Correct it.")
    return order


def _parse_positions(listed: Any, count: int, names: _Names = ()) -> list[int]:
    """Return distinct positions among ``count`` axes. Drafts of 0.6 give the axes' names."""
    known = list(names[0][:count]) if names else []
    entries: list[Any] = listed if isinstance(listed, list) else [None]
    positions = [known.index(entry) if entry in known else entry for entry in entries]
    valid = {position for position in positions if position in range(count)}
    if len(valid) < len(positions):
        raise ValueError(f"it lists the axes {listed!r}, not distinct ones of {count}. Correct it.")
    return list(map(int, positions))


def _join_parts(parts: list[dict[str, Any]], ndim: int, group: Group, names: _Names) -> Floats:
    """Return the matrix of a ``byDimension`` transform, whose parts each map some axes."""

    def get_axes(part: dict[str, Any], side: str) -> Any:
        return part.get(f"{side}Axes", part.get(f"{side}_axes"))

    outputs = [get_axes(part, "output") for part in parts]
    joined = [axis for axes in outputs for axis in (axes if isinstance(axes, list) else [None])]
    count = len(_parse_positions(joined, len(joined), names[1:]))
    matrix = np.zeros((count + 1, ndim + 1))
    matrix[-1, -1] = 1
    for part, output in zip(parts, outputs, strict=True):
        rows = _parse_positions(output, count, names[1:])
        columns = _parse_positions(get_axes(part, "input"), ndim, names[:1])
        # In drafts of 0.6, a part is itself the transform.
        member = part if "type" in part else _get_member(part, "transformation")
        inner = to_matrix(member, len(columns), group)[:-1]
        if len(inner) != len(rows):
            raise ValueError(f"a part of its byDimension does not give the axes {output}. Fix it.")
        matrix[np.ix_(rows, [*columns, ndim])] = inner
    return matrix


def _parse_projection(transform: dict[str, Any], ndim: int) -> Floats:
    dropped = _parse_positions(transform.get("droppedInputs") or [], ndim)
    created = transform.get("createdOutputs") or []
    count = ndim - len(dropped) + (len(created) if isinstance(created, list) else 0)
    matrix = np.zeros((count + 1, ndim + 1))
    rows = np.delete(np.arange(count + 1), _parse_positions(created, count))
    matrix[rows, np.delete(np.arange(ndim + 1), dropped)] = 1
    return matrix


def _read_numbers(transform: dict[str, Any], shape: tuple[int | None, ...], group: Group) -> Floats:
    kind = transform["type"]
    given = transform.get(kind)
    if given is None and isinstance(transform.get("path"), str):
        from xvox.containers.zarr.source import ZarrSource

        source = ZarrSource(group.location.child(transform["path"]), group.zarr_format)
        if math.prod(source.shape) <= _MAX_NUMBERS:
            given = source.read((slice(None),) * len(source.shape)).tolist()
    numbers = np.array(given, dtype=object)
    if (
        numbers.ndim != len(shape)
        or any(size not in (None, found) for size, found in zip(shape, numbers.shape, strict=True))
        or not are_sane_numbers(numbers)
    ):
        wanted = f"one number for each of {shape[0]} axes" if len(shape) == 1 else "its matrix"
        raise ValueError(f"its {kind} is {given!r}, not {wanted}. Correct the metadata.")
    return numbers.astype(np.float64)
