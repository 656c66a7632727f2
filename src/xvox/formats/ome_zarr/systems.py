"""The further coordinate systems of 0.6, as reference spaces."""

from typing import Any

import numpy as np

from xvox.errors import warn
from xvox.formats.ome_zarr.axes import Axes, objects
from xvox.formats.ome_zarr.group import Group
from xvox.formats.ome_zarr.multiscale import TRANSFORMS, leads_elsewhere, systems_of
from xvox.formats.ome_zarr.transforms import end_of, matrix_of
from xvox.geometry.affines import Floats, as_affine
from xvox.model.frame import WorldFrame
from xvox.model.spaces import Space
from xvox.orientation.rules import check_declared_axes

PREFIX = "world_to_"

_Systems = dict[str, list[dict[str, Any]]]


def spaces_of(entry: dict[str, Any], group: Group) -> dict[str, Space]:
    spaces, skipped = linked_spaces(entry, group)
    for message in skipped:
        warn(f"{group.location}: {message}")
    return spaces


def linked_spaces(entry: dict[str, Any], group: Group) -> tuple[dict[str, Space], list[str]]:
    """Those that a transform leads to, and why each other transform is left out."""
    if "coordinateSystems" not in entry or not entry.get(TRANSFORMS):
        return {}, []
    systems, spaces, skipped = systems_of(entry), {}, []
    own = next(iter(systems))
    reached: dict[str, Floats] = {own: np.eye(len(systems[own]) + 1)}
    waiting = list(filter(leads_elsewhere, objects(entry, TRANSFORMS)))
    while transform := next((one for one in waiting if reached.keys() & _ends(one)), None):
        waiting.remove(transform)
        if new := set(_ends(transform)) - reached.keys():
            name = new.pop()
            try:
                reached[name] = _onwards(transform, systems, reached, group)
                spaces[PREFIX + name] = _space(reached[name], systems[own], systems[name])
            except ValueError as error:
                skipped.append(_not_applied(transform, str(error).partition(". ")[0]))
    skipped += [_not_applied(one, "neither end can be reached from the image") for one in waiting]
    return spaces, skipped


def _ends(transform: dict[str, Any]) -> tuple[str, str]:
    return str(end_of(transform, "input")), str(end_of(transform, "output"))


def _onwards(
    transform: dict[str, Any], systems: _Systems, reached: dict[str, Floats], group: Group
) -> Floats:
    source, target = _ends(transform)
    if source not in systems or target not in systems:
        raise ValueError("it leads to a system that this image does not describe")
    matrix = matrix_of(transform, len(systems[source]), group)
    if len(matrix) != len(systems[target]) + 1:
        raise ValueError(f"it does not give the {len(systems[target])} axes of {target!r}")
    return (
        matrix @ reached[source] if source in reached else np.linalg.solve(matrix, reached[target])
    )


def _space(matrix: Floats, own: list[dict[str, Any]], other: list[dict[str, Any]]) -> Space:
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
    return Space(way, WorldFrame(target.units, target.terms(check_declared_axes(other))))


def _not_applied(transform: dict[str, Any], why: str) -> str:
    source, target = _ends(transform)
    return f"the transform from {source!r} to {target!r} is not applied: {why}."
