"""Check a store's declared orientation by RFC-4, and against the matrices in the same store.

Reports need only metadata, so this module loads neither zarr nor dask, which are slow to import.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from xvox.concurrency.cancellation import for_each
from xvox.containers.checks import require_sane_shape
from xvox.containers.zarr.layout import METADATA_FILES
from xvox.formats.bare import report_bare
from xvox.formats.base import OtherFormatError, derive_report
from xvox.formats.microscopy.ome_zarr import multiscale
from xvox.formats.microscopy.ome_zarr.group import (
    Group,
    as_object,
    check_multiscales,
    find_image_group,
    get_objects,
    list_label_names,
    open_store,
    read_group,
)
from xvox.formats.microscopy.ome_zarr.multiscale import Axes, get_systems, has_systems, list_axes
from xvox.formats.microscopy.ome_zarr.systems import (
    PREFIX,
    Parent,
    find_parent,
    read_link,
    read_spaces,
)
from xvox.formats.native.voxeldata.store import Member, holds_voxeldata, read_members
from xvox.geometry.affines import VOXEL_DIMS, Floats, unit_columns
from xvox.geometry.grid import Grid
from xvox.model.frame import WorldFrame, frame_to_frame
from xvox.orientation.report import Evidence, Finding, OrientationReport, make_report
from xvox.orientation.rules import DeclaredAxes, check_declared_axes, check_levels, describe_misfit
from xvox.orientation.vocabulary import WorldTerms, derive_anatomy, opposite, to_pair
from xvox.storage.location import Location

_MAX_LABEL_IMAGES = 256


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    store = open_store(location)
    group = find_ome_group(store, image)
    if find_plain_array(store, image, group):
        return report_bare(location, "ome-zarr")
    if group is None and (image is not None or not location.is_local):
        raise _make_not_found_error(location, image)
    fault = check_multiscales(group)
    if group is None or fault:
        declared = DeclaredAxes(violations=[fault] if fault else [])
        return make_report({}, _to_evidence(location, declared), ())
    declared = _check_declarations(group)
    try:
        return _check_geometry(group, location, declared)
    except ValueError as error:
        # RFC-4 concerns only the axes, so its findings hold without the geometry.
        message = f"Its voxels cannot be placed, so only the terms were checked: {error}"
        lacks_axes = any(found.code == "no-axes" for found in declared.violations)
        unplaced = [] if lacks_axes else [Finding("geometry-unreadable", None, message)]
        return make_report(declared.terms, _to_evidence(location, declared), (), unplaced, {})


def find_ome_group(store: Location, image: str | None) -> Group | None:
    group = find_image_group(store, image)
    if group is not None and "multiscales" not in group.ome:
        refuse_voxeldata(group)
    return group


def find_plain_array(store: Location, image: str | None, group: Group | None) -> Member | None:
    """Return the chosen node if it is an array. ``group`` is what `find_ome_group` made of it."""
    if group is not None and "multiscales" in group.ome:
        return None
    path = str(image or "").strip("/")
    node = store.child(path) if path else store
    with contextlib.suppress(PermissionError):  # A bucket may answer 403 for an absent key.
        holder = group or Group(node, 2, {})
        document = as_object(node.child(METADATA_FILES[holder.zarr_format]).read_json())
        return Member(node, document, holder.attributes, holder) if "shape" in document else None
    return None


def require_image(location: Location, store: Location, image: str | None) -> Group:
    return require_multiscales(location, store, image, find_ome_group(store, image))


def require_multiscales(
    location: Location, store: Location, image: str | None, group: Group | None
) -> Group:
    if group is None and image is None and store.is_local and store.has(".zgroup"):
        group = Group(store, 2, {})
    if group is None:
        raise _make_not_found_error(location, image)
    if fault := check_multiscales(group):
        raise ValueError(fault.message + _suggest_arrays(group, image))
    return group


def _suggest_arrays(group: Group, image: str | None) -> str:
    """An array is never chosen unasked, since it may be a level of a store that is unfinished."""
    with contextlib.suppress(OSError, ValueError):
        if paths := [f"{image or ''}/{name}".strip("/") for name in read_members(group)]:
            return f" Or open a plain array with image= and spacing=: {str(paths[:12])[1:-1]}."
    return ""


def refuse_voxeldata(group: Group) -> None:
    if holds_voxeldata(group):
        raise OtherFormatError("voxeldata")


def _make_not_found_error(location: Location, image: str | None) -> FileNotFoundError:
    return FileNotFoundError(
        f"{location if image is None else location.child(str(image))} is not an OME-Zarr image: "
        "it has neither zarr.json nor .zattrs. Check the path, and that its save has finished."
    )


def _check_declarations(group: Group) -> DeclaredAxes:
    """Return the first system's terms, and the findings of all multiscales and their systems."""
    version = group.minor_version
    checked = [axes for entry in group.ome["multiscales"] for axes in _check_entry(entry, version)]
    doubts = multiscale.read_uncertainty(group) if any(system.terms for system in checked) else ()
    return DeclaredAxes(
        checked[0].terms,
        [found for system in checked for found in system.violations],
        [*(found for system in checked for found in system.warnings), *doubts],
    )


def _check_entry(entry: Any, version: int) -> list[DeclaredAxes]:
    try:
        if has_systems(entry):
            return list(map(check_declared_axes, _list_system_axes(entry)))
        if isinstance(entry, dict) and entry.get("axes") == []:
            return [DeclaredAxes()]  # An empty list of axes breaks no rule of RFC-4.
        return [check_declared_axes(list_axes(entry, version))]
    except ValueError:
        fault = Finding("no-axes", None, "A 'multiscales' entry has no list of axes. Add it.")
        return [DeclaredAxes(violations=[fault])]


def _list_system_axes(entry: dict[str, Any]) -> list[list[dict[str, Any]]]:
    """List each coordinate system's axes, with the arrays' own first if the levels name it."""
    listed = [get_objects(system, "axes") for system in get_objects(entry, "coordinateSystems")]
    with contextlib.suppress(ValueError):
        own = next(iter(get_systems(entry).values()))
        listed.sort(key=lambda axes: axes is not own)
    return listed


def _to_evidence(location: Location, declared: DeclaredAxes) -> Evidence:
    violations, warnings = tuple(declared.violations), tuple(declared.warnings)
    return Evidence(str(location), "ome-zarr", True, violations, warnings)


def read_declared_frame(group: Group, location: Location, axes: Axes, finest: Floats) -> WorldFrame:
    """Return the frame of the store's own coordinates, in which ``finest`` places level 0."""
    declared = _check_declarations(group)
    if not declared.violations:
        declared.warnings += _find_contradictions(group, axes, declared.terms, finest)
    return WorldFrame(axes.units, axes.to_world_terms(declared), _to_evidence(location, declared))


@dataclass(frozen=True)
class _Pyramid:
    """An image in the store's own coordinates. Each shape ends with k, j and i."""

    axes: Axes
    shapes: list[tuple[int, ...]]
    matrices: list[Floats]
    frame: WorldFrame

    @classmethod
    def read(cls, group: Group, location: Location, max_levels: int | None = None) -> "_Pyramid":
        axes = multiscale.read_axes(group)
        paths = multiscale.list_level_paths(group.entry)[:max_levels]
        stored = _read_shapes(group, paths, len(axes))
        placements = multiscale.place_levels(group, stored)
        matrices = [multiscale.to_affine(axes, level, placements[0]) for level in placements]
        shapes = [tuple(1 if n is None else shape[n] for n in axes.order) for shape in stored]
        return cls(axes, shapes, matrices, read_declared_frame(group, location, axes, matrices[0]))

    def to_grid(self, matrix: Floats) -> Grid:
        return Grid(self.shapes[0][-3:], matrix)


def _read_shapes(group: Group, paths: list[str], ndim: int) -> list[tuple[int, ...]]:
    shapes = {}

    def read(path: str) -> None:
        file = group.location.child(path).child(METADATA_FILES[group.zarr_format])
        try:
            document = file.read_json()
        except PermissionError:
            document = None  # The group could be read, so this is how the server says "absent".
        shape = as_object(document).get("shape")
        if not (isinstance(shape, list) and [type(size) for size in shape] == [int] * ndim):
            raise ValueError(
                f"its level {path!r} is not a Zarr array of {ndim} axes. "
                "Check that the store was copied whole."
            )
        require_sane_shape(shape, f"the shape of its level {path!r}")
        shapes[path] = tuple(shape)

    for_each(read, paths, group.location.request_threads)
    return [shapes[path] for path in paths]


def _check_geometry(group: Group, location: Location, declared: DeclaredAxes) -> OrientationReport:
    image = _Pyramid.read(group, location)
    matrix, frame = _place(image, group, find_parent(group))
    layout = (*check_levels(image.shapes, image.matrices), *_check_labels(image, group))
    evidence = image.frame.evidence.with_doubts(frame.evidence.doubts)
    frame = replace(frame, evidence=replace(evidence, layout=layout))
    report = derive_report(matrix, frame, image.axes.names, [*filter(None, image.axes.names)])
    return replace(report, axes=declared.terms)


def _place(image: _Pyramid, group: Group, parent: Parent | None) -> tuple[Floats, WorldFrame]:
    """Place level 0 as `xvox.open` does. Labels from other tools follow their image's affine."""
    matrix, frame = image.matrices[0], image.frame
    if parent and (link := read_link(group, parent)):
        matrix, frame = link.space.matrix @ matrix, link.space.frame
    elif extension := multiscale.read_extension(group, quietly=True):
        return extension.voxel_to_world, extension.frame
    if parent is None:
        return matrix, frame
    if extension := multiscale.read_extension(parent.group, quietly=True):
        back = np.linalg.inv(multiscale.read_finest_affine(parent.group))
        return extension.voxel_to_world @ back @ matrix, extension.frame
    evidence = frame.evidence.with_doubts(multiscale.read_uncertainty(parent.group))
    return matrix, replace(frame, evidence=evidence)


def _check_labels(image: _Pyramid, group: Group) -> Iterator[Finding]:
    try:
        names = list_label_names(group)
    except ValueError as error:
        yield Finding("labels-misaligned", None, f"Its labels cannot be listed: {error}")
        return
    if len(names) > (limit := _MAX_LABEL_IMAGES):
        message = f"Of its {len(names)} label images only the first {limit} were checked."
        yield Finding("labels-misaligned", None, message)
    for name in names[:limit]:
        try:
            cause = _explain_label_misfit(image, group, name)
        except ValueError as error:
            cause = f"cannot be placed on the image ({str(error).rstrip('.')})"
        if cause:
            message = (
                f"The label image {name!r} {cause}, so it may mark the wrong voxels. Give it the "
                "image's terms with xvox orient --image, or correct its scale and translation."
            )
            yield Finding("labels-misaligned", None, message)


def _explain_label_misfit(image: _Pyramid, group: Group, name: str) -> str | None:
    inner = read_group(group.location.child(f"labels/{name}"))
    if inner is None or check_multiscales(inner):
        return "is listed, but is not there"
    label = _Pyramid.read(inner, inner.location, max_levels=1)
    if violations := label.frame.evidence.violations:
        return f"has invalid terms ({violations[0].code})"
    matrix, frame = image.matrices[0], image.frame
    own, own_frame = label.matrices[0], label.frame
    if link := read_link(inner, Parent(group, f"labels/{name}")):
        own, own_frame = link.space.matrix @ own, frame
    elif extension := multiscale.read_extension(inner, quietly=True):
        matrix, frame = _place(image, group, None)
        own, own_frame = extension.voxel_to_world, extension.frame
    return describe_misfit(
        image.to_grid(matrix), label.to_grid(frame_to_frame(own_frame, frame) @ own)
    )


def _find_contradictions(
    group: Group, axes: Axes, terms: Mapping[str, str], index_to_world: Floats
) -> list[Finding]:
    """Report each axis whose term contradicts a matrix. ``index_to_world`` places level 0."""
    steps = index_to_world[axes.world_rows, range(3)]
    found = {}
    for name, step in zip(axes.names, steps, strict=True):
        if step < 0 and (term := terms.get(name)):
            found[name] = (
                f"Axis {name!r} is declared {term}, but its scale is negative, so xvox takes its "
                f"voxels to run {opposite(term)} and tools that ignore the sign mirror it. Check "
                "against a landmark, write it with a positive scale by xvox convert, and state "
                "that copy's terms with xvox orient."
            )
    for title, matrix, world in _list_worlds(group, axes.to_world):
        derived = derive_anatomy(unit_columns(matrix), world, VOXEL_DIMS)
        for dim, name in zip(VOXEL_DIMS, axes.names, strict=True):
            term = terms.get(name)
            other = derived[dim].term if dim in derived else None
            # Terms from different pairs, such as a rodent's and a human's, cannot contradict.
            if term and term != other and to_pair(term) in map(to_pair, filter(None, world)):
                found[name] = (
                    f"Axis {name!r} is declared {term}, but by {title} it runs "
                    f"{other or 'another way'}. Check against a landmark, then state the right "
                    "term with xvox orient."
                )
    return [Finding("orientation-contradicts-affine", name, text) for name, text in found.items()]


def _list_worlds(group: Group, to_world: Floats) -> Iterator[tuple[str, Floats, WorldTerms]]:
    """Yield each matrix from the declared axes to a world, with a title and the world's terms."""
    spaces, _ = read_spaces(group.entry, group)
    if extension := multiscale.read_extension_ignoring_terms(group):
        yield "the affine that xvox kept", extension.voxel_to_world, extension.frame.terms
        # Reference spaces keep their own terms when a user corrects the image's.
        spaces = {key: space for key, space in spaces.items() if key == f"{PREFIX}world"}
    for key, space in spaces.items():
        title = f"the transform to {key.removeprefix(PREFIX)!r}"
        yield title, space.matrix @ to_world, space.frame.terms
