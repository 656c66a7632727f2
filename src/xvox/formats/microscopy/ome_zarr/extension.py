"""The ``xvox`` attribute of a store, and whether it still applies.
The orientation that a group declares, checked by RFC-4.
"""

import contextlib
from typing import Any

from xvox.formats import extension
from xvox.formats.microscopy.ome_zarr.group import Group
from xvox.formats.microscopy.ome_zarr.multiscale import TRANSFORMS, listed_axes, systems_of
from xvox.formats.microscopy.ome_zarr.transforms import end_of, is_label_link, matrix_of, objects
from xvox.orientation.report import Evidence, Finding
from xvox.orientation.rules import DeclaredAxes, check_declared_axes
from xvox.storage.location import Location

_DAMAGE = (AttributeError, LookupError, TypeError, ValueError)


def geometry_keys(entry: dict[str, Any]) -> dict[str, Any]:
    """What the ``xvox`` attribute was written for, in a form that is alike in every version."""
    first = entry["datasets"][0][TRANSFORMS]
    steps = first[0].get("transformations", first)
    # A tool that adds a label image may link it, which does not move the image.
    further = [link for link in entry.get(TRANSFORMS) or [] if not is_label_link(link)]
    return {"axes": listed_axes(entry, 4), TRANSFORMS: [*steps, *further]}


def stored_doubts(group: Group, space: str | None = None) -> tuple[Finding, ...]:
    """Return the doubts in the attribute. They are about the terms, so they outlive its affine."""
    try:
        stored = group.attributes[extension.KEY]
        frame = extension.frame_from_json(stored if space is None else stored["spaces"][space])
        return frame.evidence.doubts
    except _DAMAGE:
        return ()


def extension_of(group: Group, quietly: bool = False) -> extension.Extension | None:
    """None if there is none, or with a warning if the store was edited since."""
    if (stored := group.attributes.get(extension.KEY)) is None:
        return None
    if _is_unchanged(group, with_terms=True):
        return extension.Extension.of(stored, stored["written_with"], group.location)
    return None if quietly else extension.Extension.of(stored, object(), group.location)


def extension_despite_terms(group: Group) -> extension.Extension | None:
    """It, even if the declared terms were edited since, as long as nothing else was."""
    if not _is_unchanged(group, with_terms=False):
        return None
    stored = group.attributes[extension.KEY]
    return extension.Extension.of(stored, stored["written_with"], group.location)


def _is_unchanged(group: Group, with_terms: bool) -> bool:
    def axes(geometry: dict[str, Any]) -> object:
        ignored = {} if with_terms else {"orientation": None}
        return [axis | ignored for axis in geometry["axes"]]

    def meaning(geometry: dict[str, Any]) -> object:
        """A tool that copies a store may name a transform, or move its matrix into an array."""
        ndim = len(geometry["axes"])
        return [
            (end_of(one, "input"), end_of(one, "output"), matrix_of(one, ndim, group).tolist())
            for one in geometry[TRANSFORMS]
        ]

    try:
        then = group.attributes[extension.KEY]["written_with"]
        now = geometry_keys(group.ome["multiscales"][0])
        return axes(now) == axes(then) and (
            now[TRANSFORMS] == then[TRANSFORMS] or meaning(now) == meaning(then)
        )
    except _DAMAGE:
        return False


def missing_multiscales(group: Group | None) -> Finding | None:
    if group is None or "multiscales" not in group.ome:
        message = "It has no 'multiscales' metadata. Give the path of an OME-Zarr image."
        return Finding("no-metadata", None, message)
    if not (isinstance(group.ome["multiscales"], list) and group.ome["multiscales"]):
        return Finding("no-multiscales", None, "Its 'multiscales' lists no image. Correct it.")
    return None


def declared_axes(group: Group) -> DeclaredAxes:
    """The findings of every multiscale and coordinate system, with the terms of the first."""
    version = group.minor_version
    checked = [one for entry in group.ome["multiscales"] for one in _checked(entry, version)]
    doubts = stored_doubts(group) if any(system.terms for system in checked) else ()
    return DeclaredAxes(
        checked[0].terms,
        [found for system in checked for found in system.violations],
        [*(found for system in checked for found in system.warnings), *doubts],
    )


def _checked(entry: Any, version: int) -> list[DeclaredAxes]:
    try:
        if isinstance(entry, dict) and "coordinateSystems" in entry:
            return list(map(check_declared_axes, _axes_of_systems(entry)))
        if isinstance(entry, dict) and entry.get("axes") == []:
            return [DeclaredAxes()]  # No rule is broken, though no image has so few.
        return [check_declared_axes(listed_axes(entry, version))]
    except ValueError:
        fault = Finding("no-axes", None, "A 'multiscales' entry has no list of axes. Add it.")
        return [DeclaredAxes(violations=[fault])]


def _axes_of_systems(entry: dict[str, Any]) -> list[list[dict[str, Any]]]:
    """The arrays' own come first, if the levels tell which they are."""
    listed = [objects(system, "axes") for system in objects(entry, "coordinateSystems")]
    with contextlib.suppress(ValueError):
        own = next(iter(systems_of(entry).values()))
        listed.sort(key=lambda axes: axes is not own)
    return listed


def evidence_of(location: Location, declared: DeclaredAxes) -> Evidence:
    violations, warnings = tuple(declared.violations), tuple(declared.warnings)
    return Evidence(str(location), "ome-zarr", True, violations, warnings)
