"""The orientation report of a store. It loads neither zarr nor dask, which are slow to import.
Declared terms that a matrix in the same store speaks against.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from xvox.concurrency.cancellation import for_each
from xvox.containers.checks import require_sane_shape
from xvox.containers.zarr.layout import METADATA_FILES
from xvox.formats.base import OtherFormatError, derived_report
from xvox.formats.microscopy.ome_zarr import multiscale
from xvox.formats.microscopy.ome_zarr.extension import (
    declared_axes,
    evidence_of,
    extension_despite_terms,
    extension_of,
    missing_multiscales,
    stored_doubts,
)
from xvox.formats.microscopy.ome_zarr.group import (
    Group,
    image_group,
    label_names,
    read_group,
    store_at,
)
from xvox.formats.microscopy.ome_zarr.systems import (
    PREFIX,
    Parent,
    find_parent,
    linked_spaces,
    read_link,
)
from xvox.formats.microscopy.ome_zarr.transforms import Axes
from xvox.formats.native.voxeldata.store import holds_voxeldata
from xvox.geometry.affines import VOXEL_DIMS, Floats, unit_columns
from xvox.geometry.grid import Grid
from xvox.model.frame import WorldFrame, frame_to_frame
from xvox.orientation.report import Finding, OrientationReport, make_report
from xvox.orientation.rules import DeclaredAxes, check_levels, misfit
from xvox.orientation.vocabulary import WorldTerms, derive_anatomy, opposite, pair_of
from xvox.storage.location import Location

MAX_LABEL_IMAGES = 256

_CODE = "orientation-contradicts-affine"


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    group = _ome_group(store_at(location), image)
    if group is None and (image is not None or not location.is_local):
        raise _not_found(location, image)
    fault = missing_multiscales(group)
    if group is None or fault:
        declared = DeclaredAxes(violations=[fault] if fault else [])
        return make_report({}, evidence_of(location, declared), ())
    declared = declared_axes(group)
    try:
        return _placed_report(group, location, declared)
    except ValueError as error:
        # RFC-4 is about the axes alone, so its verdict stands.
        message = f"Its voxels cannot be placed, so only the terms were checked: {error}"
        unplaced = [] if _lacks_axes(declared) else [Finding("geometry-unreadable", None, message)]
        return make_report(declared.terms, evidence_of(location, declared), (), unplaced, {})


def _lacks_axes(declared: DeclaredAxes) -> bool:
    return any(found.code == "no-axes" for found in declared.violations)


def _ome_group(store: Location, image: str | None) -> Group | None:
    group = image_group(store, image)
    if group is not None and "multiscales" not in group.ome:
        refuse_voxeldata(group)
    return group


def required_image(location: Location, store: Location, image: str | None) -> Group:
    if (group := _ome_group(store, image)) is None:
        raise _not_found(location, image)
    if fault := missing_multiscales(group):
        raise ValueError(fault.message)
    return group


def refuse_voxeldata(group: Group) -> None:
    if holds_voxeldata(group):
        raise OtherFormatError("voxeldata")


def _not_found(location: Location, image: str | None) -> FileNotFoundError:
    return FileNotFoundError(
        f"{location if image is None else location.child(str(image))} is not an OME-Zarr image: "
        "it has neither zarr.json nor .zattrs. Check the path."
    )


def declared_frame(group: Group, location: Location, axes: Axes, finest: Floats) -> WorldFrame:
    """That of the store's own coordinates. ``finest`` places level 0 in them."""
    declared = declared_axes(group)
    if not declared.violations:
        declared.warnings += contradictions(group, axes, declared.terms, finest)
    return WorldFrame(axes.units, axes.terms(declared), evidence_of(location, declared))


@dataclass(frozen=True)
class _Pyramid:
    """An image in the store's own coordinates. Each shape ends with k, j and i."""

    axes: Axes
    shapes: list[tuple[int, ...]]
    matrices: list[Floats]
    frame: WorldFrame

    @classmethod
    def of(cls, group: Group, location: Location, most_levels: int | None = None) -> "_Pyramid":
        entry, version = group.ome["multiscales"][0], group.minor_version
        axes = Axes.of(multiscale.listed_axes(entry, version))
        stored = _shapes(group, multiscale.level_paths(entry)[:most_levels], len(axes))
        placements = multiscale.level_placements(group, stored)
        matrices = [multiscale.index_to_world(axes, one, placements[0]) for one in placements]
        shapes = [tuple(1 if n is None else shape[n] for n in axes.order) for shape in stored]
        return cls(axes, shapes, matrices, declared_frame(group, location, axes, matrices[0]))

    def grid(self, matrix: Floats) -> Grid:
        return Grid(self.shapes[0][-3:], matrix)


def _shapes(group: Group, paths: list[str], ndim: int) -> list[tuple[int, ...]]:
    shapes = {}

    def read(path: str) -> None:
        try:
            document = (
                group.location.child(path).child(METADATA_FILES[group.zarr_format]).read_json()
            )
        except PermissionError:
            document = None  # The group could be read, so this is how the server says "absent".
        shape = document.get("shape") if isinstance(document, dict) else None
        if not (isinstance(shape, list) and [type(size) for size in shape] == [int] * ndim):
            raise ValueError(
                f"its level {path!r} is not a Zarr array of {ndim} axes. "
                "Check that the store was copied whole."
            )
        require_sane_shape(shape, f"the shape of its level {path!r}")
        shapes[path] = tuple(shape)

    for_each(read, paths, 1 if group.location.is_local else group.location.transport.threads)
    return [shapes[path] for path in paths]


def _placed_report(group: Group, location: Location, declared: DeclaredAxes) -> OrientationReport:
    image = _Pyramid.of(group, location)
    matrix, frame = _world(image, group, find_parent(group))
    layout = (*check_levels(image.shapes, image.matrices), *_label_warnings(image, group))
    evidence = image.frame.evidence.with_doubts(frame.evidence.doubts)
    frame = replace(frame, evidence=replace(evidence, layout=layout))
    report = derived_report(matrix, frame, image.axes.names, [*filter(None, image.axes.names)])
    return replace(report, axes=declared.terms)


def _world(image: _Pyramid, group: Group, parent: Parent | None) -> tuple[Floats, WorldFrame]:
    """Where `xvox.open` puts level 0. Another tool's labels follow their image's exact affine."""
    matrix, frame = image.matrices[0], image.frame
    if parent and (link := read_link(group, parent)):
        matrix, frame = link.space.matrix @ matrix, link.space.frame
    elif ours := extension_of(group, quietly=True):
        return ours.voxel_to_world, ours.frame
    if parent is None:
        return matrix, frame
    if ours := extension_of(parent.group, quietly=True):
        back = np.linalg.inv(multiscale.finest_matrix(parent.group))
        return ours.voxel_to_world @ back @ matrix, ours.frame
    return matrix, replace(frame, evidence=frame.evidence.with_doubts(stored_doubts(parent.group)))


def _label_warnings(image: _Pyramid, group: Group) -> Iterator[Finding]:
    try:
        names = label_names(group)
    except ValueError as error:
        yield Finding("labels-misaligned", None, f"Its labels cannot be listed: {error}")
        return
    if len(names) > MAX_LABEL_IMAGES:
        message = (
            f"Of its {len(names)} label images only the first {MAX_LABEL_IMAGES} were checked."
        )
        yield Finding("labels-misaligned", None, message)
    for name in names[:MAX_LABEL_IMAGES]:
        try:
            cause = _label_misfit(image, group, name)
        except ValueError as error:
            cause = f"cannot be placed on the image ({str(error).rstrip('.')})"
        if cause:
            message = (
                f"The label image {name!r} {cause}, so it may mark the wrong voxels. Give it the "
                "image's terms with xvox orient --image, or correct its scale and translation."
            )
            yield Finding("labels-misaligned", None, message)


def _label_misfit(image: _Pyramid, group: Group, name: str) -> str | None:
    inner = read_group(group.location.child(f"labels/{name}"))
    if inner is None or missing_multiscales(inner):
        return "is listed, but is not there"
    label = _Pyramid.of(inner, inner.location, most_levels=1)
    if violations := label.frame.evidence.violations:
        return f"has invalid terms ({violations[0].code})"
    matrix, frame, own, own_frame = image.matrices[0], image.frame, label.matrices[0], label.frame
    if link := read_link(inner, Parent(group, f"labels/{name}")):
        own, own_frame = link.space.matrix @ own, frame
    elif ours := extension_of(inner, quietly=True):
        matrix, frame = _world(image, group, None)
        own, own_frame = ours.voxel_to_world, ours.frame
    return misfit(image.grid(matrix), label.grid(frame_to_frame(own_frame, frame) @ own))


def contradictions(
    group: Group, axes: Axes, terms: Mapping[str, str], index_to_world: Floats
) -> list[Finding]:
    """``index_to_world`` is the store's own scale and translation. One finding to an axis."""
    steps = index_to_world[axes.world_rows, range(3)]

    found = dict(_reversed(axes, terms, steps))
    for witness, matrix, world in _witnesses(group, axes.to_world):
        derived = derive_anatomy(unit_columns(matrix), world, VOXEL_DIMS)
        for dim, name in zip(VOXEL_DIMS, axes.names, strict=True):
            term, other = terms.get(name), derived[dim].term if dim in derived else None
            # A rodent's terms and those of a human atlas say nothing of each other.
            if term and term != other and pair_of(term) in {pair_of(one) for one in world if one}:
                found[name] = (
                    f"Axis {name!r} is declared {term}, but by {witness} it runs "
                    f"{other or 'another way'}. Check against a landmark, then state the right "
                    "term with xvox orient."
                )
    return [Finding(_CODE, name, message) for name, message in found.items()]


def _reversed(axes: Axes, terms: Mapping[str, str], steps: Floats) -> Iterator[tuple[str, str]]:
    for name, step in zip(axes.names, steps, strict=True):
        if step < 0 and (term := terms.get(name)):
            message = (
                f"Axis {name!r} is declared {term}, but its scale is negative, so xvox takes its "
                f"voxels to run {opposite(term)} and tools that ignore the sign mirror it. Check "
                "against a landmark, write it with a positive scale by xvox convert, and state "
                "that copy's terms with xvox orient."
            )
            yield name, message


def _witnesses(group: Group, to_world: Floats) -> Iterator[tuple[str, Floats, WorldTerms]]:
    """Each matrix from the declared axes to a world, with that world's terms."""
    spaces, _ = linked_spaces(group.ome["multiscales"][0], group)
    if ours := extension_despite_terms(group):
        yield "the affine that xvox kept", ours.voxel_to_world, ours.frame.terms
        # Reference spaces keep their own terms when a user corrects the image's.
        spaces = {key: one for key, one in spaces.items() if key == f"{PREFIX}world"}
    for key, space in spaces.items():
        witness = f"the transform to {key.removeprefix(PREFIX)!r}"
        yield witness, space.matrix @ to_world, space.frame.terms
