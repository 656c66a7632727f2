"""Follow the transforms between the coordinate systems of OME-Zarr 0.6.

Each system that the arrays' own leads to becomes a reference space. A transform may also link a
label image to its parent, the image whose ``labels`` group holds it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from xvox.formats.microscopy.ome_zarr import transforms
from xvox.formats.microscopy.ome_zarr.group import Group, check_multiscales, read_group
from xvox.formats.microscopy.ome_zarr.multiscale import (
    Axes,
    Axis,
    get_systems,
    has_systems,
    joins_systems,
)
from xvox.formats.microscopy.ome_zarr.transforms import is_label_link, list_transforms, name_end
from xvox.geometry.affines import Floats, as_affine
from xvox.model.frame import Space, WorldFrame
from xvox.orientation.rules import check_declared_axes

PREFIX = "world_to_"

_Axes = list[dict[str, Any]]


def read_spaces(entry: dict[str, Any], group: Group) -> tuple[dict[str, Space], list[str]]:
    """Return the reference spaces, and a message for each transform that is left out."""
    if "coordinateSystems" not in entry or not list_transforms(entry):
        return {}, []
    systems = get_systems(entry)
    reached, skipped = _reach_systems(entry, group)
    own, *others = reached
    spaces = {}
    for name in others:
        try:
            spaces[PREFIX + name] = _to_space(reached[name], systems[own], systems[name])
        except ValueError as error:
            skipped.append(_explain_skipped((own, name), error))
    return spaces, skipped


def _reach_systems(entry: dict[str, Any], group: Group) -> tuple[dict[str, Floats], list[str]]:
    """Return the matrix from the arrays' own system to each, and why transforms are left out."""
    systems = get_systems(entry)
    failures: dict[tuple[str, str], ValueError] = {}
    own = next(iter(systems))
    reached: dict[str, Floats] = {own: np.eye(len(systems[own]) + 1)}
    links = filter(joins_systems, list_transforms(entry))
    waiting = [link for link in links if not is_label_link(link)]
    while transform := next((link for link in waiting if reached.keys() & _name_ends(link)), None):
        waiting.remove(transform)
        is_forward = _name_ends(transform)[0] in reached
        start, end = _name_ends(transform)[:: 1 if is_forward else -1]
        try:
            if end not in systems:
                raise ValueError("it leads to a system that this image does not describe")
            if end not in reached:
                step = _read_step(transform, systems[start], systems[end], group, is_forward)
                reached[end] = step @ reached[start]
        except ValueError as error:
            failures[_name_ends(transform)] = error
    unreachable = ValueError("neither end can be reached from the image")
    failures |= {_name_ends(transform): unreachable for transform in waiting}
    return reached, [_explain_skipped(*failure) for failure in failures.items()]


def _name_ends(transform: dict[str, Any]) -> tuple[str, str]:
    return str(name_end(transform, "input")), str(name_end(transform, "output"))


def _read_step(
    transform: dict[str, Any], start: _Axes, end: _Axes, group: Group, is_forward: bool
) -> Floats:
    """Return the matrix from ``start`` to ``end``. Unless ``is_forward``, invert the transform."""
    source, target = (start, end) if is_forward else (end, start)
    names = [[axis.get("name") for axis in axes] for axes in (source, target)]
    matrix = transforms.to_matrix(transform, len(source), group, names)
    if len(matrix) != len(target) + 1:
        raise ValueError(f"it does not give the {len(target)} axes {names[1]}")
    if is_forward:
        return matrix
    if len(source) > len(target):
        before, after = Axes.from_json(source), Axes.from_json(target)
        if len(before.space) > len(after.space):
            raise ValueError("it drops an axis of space, so it has no inverse")
    return transforms.invert(matrix)


def _to_space(matrix: Floats, own: _Axes, other: _Axes) -> Space:
    source, target = Axes.from_json(own), Axes.from_json(other)
    rows = matrix[target.spatial]
    if rows[:, [axis.position for axis in source.others]].any():
        raise ValueError("it moves the image with time or channel")
    if len(source.space) > len(target.space):
        raise ValueError("it projects the volume onto a plane")
    spatial = np.eye(4)
    spatial[3 - len(target.space) : 3, 3 - len(source.space) :] = rows[:, [*source.spatial, -1]]
    if len(source.space) < len(target.space):
        # The thickness of a 2-D image extends along its normal.
        normal = np.cross(spatial[:3, 1], spatial[:3, 2])
        spatial[:3, 0] = normal / (np.linalg.norm(normal) ** 0.5 or 1)
    affine = target.to_world @ spatial @ np.linalg.inv(source.to_world) + 0.0
    return Space(as_affine(affine, "its matrix"), to_frame(other))


def to_frame(listed: _Axes) -> WorldFrame:
    axes = Axes.from_json(listed)
    return WorldFrame(axes.units, axes.to_world_terms(check_declared_axes(listed)))


def _explain_skipped(ends: tuple[str, str], error: ValueError) -> str:
    why = str(error).partition(". ")[0]
    return f"the transform from {ends[0]!r} to {ends[1]!r} is not applied: {why}."


@dataclass(frozen=True)
class Parent:
    """The image that a label image belongs to. ``path`` leads from it, as in ``labels/cells``."""

    group: Group
    path: str


@dataclass(frozen=True, eq=False)
class Link:
    """A label image's transform to its parent. ``space`` is the parent's own coordinate system."""

    space: Space
    time_scale: float
    time_shift: float
    time_unit: str | None


def find_parent(label: Group) -> Parent | None:
    """Return the image whose ``labels`` group holds this one, directly or in subgroups."""
    folder, path = label.location.parent, label.location.name
    while folder.name != "labels":
        if "labels" not in folder.address or folder.parent.address == folder.address:
            return None
        folder, path = folder.parent, f"{folder.name}/{path}"
    try:
        group = read_group(folder.parent)
    except PermissionError:
        return None  # The label image could be read, so this is how the server says "absent".
    return None if group is None or check_multiscales(group) else Parent(group, f"labels/{path}")


def read_link(label: Group, parent: Parent) -> Link | None:
    """Return None if no transform links the two images, which then share their coordinates."""
    image = parent.group
    if not (has_systems(image.entry) and has_systems(label.entry)):
        return None
    listed = list_transforms(image.entry)
    systems = get_systems(label.entry)
    # Drafts of 0.6 give a bare path, which stands for the first system.
    names = {f"{parent.path}/{name}": name for name in systems}
    names[parent.path] = str(label.entry["coordinateSystems"][0].get("name"))
    for transform in filter(is_label_link, listed):
        source, target = _name_ends(transform)
        if source in names:
            return _follow_link(transform, label, names[source], image, target, is_forward=True)
        if target in names:
            return _follow_link(transform, label, names[target], image, source, is_forward=False)
        if parent.path in (source.rpartition("/")[0], target.rpartition("/")[0]):
            raise ValueError(f"its image links it by a coordinate system not in {list(systems)}")
    return None


def _follow_link(
    transform: dict[str, Any], label: Group, start: str, image: Group, end: str, is_forward: bool
) -> Link | None:
    label_axes, start_axes, to_start = _reach_system(start, label)
    image_axes, end_axes, to_end = _reach_system(end, image)
    if len(start_axes) != len(end_axes) and transform.get("type") == "identity":
        # Writers state an identity even for labels that lack their image's channel axis.
        return None
    across = _read_step(transform, start_axes, end_axes, image, is_forward)
    matrix = transforms.invert(to_end) @ across @ to_start
    space = _to_space(matrix, label_axes, image_axes)
    source, target = _find_time_axis(label_axes), _find_time_axis(image_axes)
    scale, shift = 1.0, 0.0
    if source and target:
        scale, shift = matrix[target.position, [source.position, -1]].tolist()
    is_same = (scale, shift) == (1, 0) and np.array_equal(space.matrix, np.eye(4))
    time = target or source
    return None if is_same else Link(space, scale, shift, time.unit if time else None)


def _reach_system(name: str, group: Group) -> tuple[_Axes, _Axes, Floats]:
    """Return the group's own axes, those of the named system, and the matrix that leads there."""
    systems = get_systems(group.entry)
    reached, _ = _reach_systems(group.entry, group)
    if name not in reached:
        raise ValueError(f"no linear transform leads to the coordinate system {name!r}")
    return next(iter(systems.values())), systems[name], reached[name]


def _find_time_axis(axes: _Axes) -> Axis | None:
    return next((axis for axis in Axes.from_json(axes).others if axis.type == "time"), None)
