"""The further coordinate systems of 0.6, as reference spaces.
Find the image that a label image belongs to, and the transform of 0.6 that links the two.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from xvox.errors import warn
from xvox.formats.microscopy.ome_zarr.extension import missing_multiscales
from xvox.formats.microscopy.ome_zarr.group import Group, read_group
from xvox.formats.microscopy.ome_zarr.multiscale import TRANSFORMS, leads_elsewhere, systems_of
from xvox.formats.microscopy.ome_zarr.transforms import (
    Axes,
    Axis,
    end_of,
    invert,
    is_label_link,
    matrix_of,
    objects,
)
from xvox.geometry.affines import Floats, as_affine
from xvox.model.frame import Space, WorldFrame
from xvox.orientation.rules import check_declared_axes

PREFIX = "world_to_"

_Axes = list[dict[str, Any]]


def spaces_of(entry: dict[str, Any], group: Group) -> dict[str, Space]:
    spaces, skipped = linked_spaces(entry, group)
    for message in skipped:
        warn(f"{group.location}: {message}")
    return spaces


def linked_spaces(entry: dict[str, Any], group: Group) -> tuple[dict[str, Space], list[str]]:
    """Those that a transform leads to, and why each other transform is left out."""
    if "coordinateSystems" not in entry or not entry.get(TRANSFORMS):
        return {}, []
    systems, spaces = systems_of(entry), {}
    reached, skipped = reach_systems(entry, group)
    own, *others = reached
    for name in others:
        try:
            spaces[PREFIX + name] = space_between(reached[name], systems[own], systems[name])
        except ValueError as error:
            skipped.append(_not_applied((own, name), error))
    return spaces, skipped


def reach_systems(entry: dict[str, Any], group: Group) -> tuple[dict[str, Floats], list[str]]:
    """Return the matrix from the arrays' own system to each, and why transforms are left out."""
    systems, failures = systems_of(entry), dict[tuple[str, str], ValueError]()
    own = next(iter(systems))
    reached: dict[str, Floats] = {own: np.eye(len(systems[own]) + 1)}
    listed = objects(entry, TRANSFORMS) if entry.get(TRANSFORMS) else []
    waiting = [link for link in listed if leads_elsewhere(link) and not is_label_link(link)]
    while transform := next((link for link in waiting if reached.keys() & _ends(link)), None):
        waiting.remove(transform)
        is_forward = _ends(transform)[0] in reached
        start, end = _ends(transform)[:: 1 if is_forward else -1]
        try:
            if end not in systems:
                raise ValueError("it leads to a system that this image does not describe")
            if end not in reached:
                step = matrix_between(transform, systems[start], systems[end], group, is_forward)
                reached[end] = step @ reached[start]
        except ValueError as error:
            failures[_ends(transform)] = error
    unreachable = ValueError("neither end can be reached from the image")
    failures |= {_ends(transform): unreachable for transform in waiting}
    return reached, [_not_applied(*failure) for failure in failures.items()]


def _ends(transform: dict[str, Any]) -> tuple[str, str]:
    return str(end_of(transform, "input")), str(end_of(transform, "output"))


def matrix_between(
    transform: dict[str, Any], start: _Axes, end: _Axes, group: Group, is_forward: bool
) -> Floats:
    """Return the matrix from ``start`` to ``end``, which is the transform's input if backwards."""
    source, target = (start, end) if is_forward else (end, start)
    names = [[axis.get("name") for axis in axes] for axes in (source, target)]
    matrix = matrix_of(transform, len(source), group, names)
    if len(matrix) != len(target) + 1:
        raise ValueError(f"it does not give the {len(target)} axes {names[1]}")
    if is_forward:
        return matrix
    if len(source) > len(target) and len(Axes.of(source).space) > len(Axes.of(target).space):
        raise ValueError("it drops an axis of space, so it has no inverse")
    return invert(matrix)


def space_between(matrix: Floats, own: _Axes, other: _Axes) -> Space:
    source, target = Axes.of(own), Axes.of(other)
    rows = matrix[target.spatial]
    if rows[:, [axis.position for axis in source.others]].any():
        raise ValueError("it moves the image with time or channel")
    if len(source.space) > len(target.space):
        raise ValueError("it projects the volume onto a plane")
    spatial = np.eye(4)
    spatial[3 - len(target.space) : 3, 3 - len(source.space) :] = rows[:, [*source.spatial, -1]]
    if len(source.space) < len(target.space):
        # A plane's thickness is laid along its normal.
        normal = np.cross(spatial[:3, 1], spatial[:3, 2])
        spatial[:3, 0] = normal / (np.linalg.norm(normal) ** 0.5 or 1)
    way = as_affine(target.to_world @ spatial @ np.linalg.inv(source.to_world) + 0.0, "its matrix")
    return Space(way, frame_of_system(other))


def frame_of_system(listed: _Axes) -> WorldFrame:
    axes = Axes.of(listed)
    return WorldFrame(axes.units, axes.terms(check_declared_axes(listed)))


def _not_applied(ends: tuple[str, str], error: ValueError) -> str:
    why = str(error).partition(". ")[0]
    return f"the transform from {ends[0]!r} to {ends[1]!r} is not applied: {why}."


@dataclass(frozen=True)
class Parent:
    """``path`` leads from the image to its label image, as in ``labels/cells``."""

    group: Group
    path: str


@dataclass(frozen=True, eq=False)
class Link:
    """``space`` is the image's own coordinate system, as seen from the label image's."""

    space: Space
    time_scale: float
    time_shift: float
    time_unit: str | None


def find_parent(label: Group) -> Parent | None:
    """Return the image whose ``labels`` group holds this one, perhaps in further groups."""
    folder, path = label.location.parent, label.location.name
    while folder.name != "labels":
        if "labels" not in folder.address or folder.parent.address == folder.address:
            return None
        folder, path = folder.parent, f"{folder.name}/{path}"
    try:
        group = read_group(folder.parent)
    except PermissionError:
        return None  # The label image could be read, so this is how the server says "absent".
    return None if group is None or missing_multiscales(group) else Parent(group, f"labels/{path}")


def read_link(label: Group, parent: Parent) -> Link | None:
    """Return None if no transform links the two, which then share their coordinates."""
    outer, inner = parent.group.ome["multiscales"][0], label.ome["multiscales"][0]
    if not all(isinstance(e, dict) and "coordinateSystems" in e for e in (outer, inner)):
        return None
    listed = objects(outer, TRANSFORMS) if outer.get(TRANSFORMS) else []
    systems = systems_of(inner)
    # Drafts of 0.6 give a bare path, which stands for the first system.
    names = {f"{parent.path}/{name}": name for name in systems}
    names[parent.path] = str(inner["coordinateSystems"][0].get("name"))
    for transform in filter(is_label_link, listed):
        source, target = str(end_of(transform, "input")), str(end_of(transform, "output"))
        if source in names:
            return _follow(transform, label, names[source], parent.group, target, is_forward=True)
        if target in names:
            return _follow(transform, label, names[target], parent.group, source, is_forward=False)
        if parent.path in (source.rpartition("/")[0], target.rpartition("/")[0]):
            raise ValueError(f"its image links it by a coordinate system not in {list(systems)}")
    return None


def _follow(
    transform: dict[str, Any], label: Group, start: str, image: Group, end: str, is_forward: bool
) -> Link | None:
    own, near, to_start = _way_to(start, label)
    home, far, to_end = _way_to(end, image)
    if len(near) != len(far) and transform.get("type") == "identity":
        # Writers state this also for labels that lack their image's channel axis.
        return None
    across = matrix_between(transform, near, far, image, is_forward)
    matrix = invert(to_end) @ across @ to_start
    space, source, target = space_between(matrix, own, home), _time_axis(own), _time_axis(home)
    scale, shift = 1.0, 0.0
    if source and target:
        scale, shift = matrix[target.position, [source.position, -1]].tolist()
    is_same = (scale, shift) == (1, 0) and np.array_equal(space.matrix, np.eye(4))
    time = target or source
    return None if is_same else Link(space, scale, shift, time.unit if time else None)


def _way_to(name: str, group: Group) -> tuple[list[dict[str, Any]], list[dict[str, Any]], Floats]:
    """Return the group's own axes, those of the named system, and the matrix that leads there."""
    entry = group.ome["multiscales"][0]
    systems, (reached, _) = systems_of(entry), reach_systems(entry, group)
    if name not in reached:
        raise ValueError(f"no linear transform leads to the coordinate system {name!r}")
    return next(iter(systems.values())), systems[name], reached[name]


def _time_axis(axes: list[dict[str, Any]]) -> Axis | None:
    return next((axis for axis in Axes.of(axes).others if axis.type == "time"), None)
