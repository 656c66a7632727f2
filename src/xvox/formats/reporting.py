"""The orientation report of a header that states a matrix."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from xvox.geometry.affines import VOXEL_DIMS, Floats, unit_columns
from xvox.model.frame import WorldFrame
from xvox.orientation.derive import derive_anatomy
from xvox.orientation.further import check_levels, check_shear, check_units
from xvox.orientation.report import Finding, OrientationReport, make_report
from xvox.orientation.rules import check_alignment

if TYPE_CHECKING:
    from xvox.model.stored import StoredLevel


def derived_report(
    affine: Floats, frame: WorldFrame, names: Sequence[str] = VOXEL_DIMS, order: Sequence[str] = ()
) -> OrientationReport:
    """``names`` are the format's own for k, j and i. An axis that the file lacks has "".

    They are listed in ``order``, or else alphabetically.
    """
    direction = unit_columns(affine)
    found = derive_anatomy(direction, frame.terms, names)
    order = tuple(order or sorted(filter(None, names)))
    anatomy = {name: found[name] for name in order if name in found}
    axes = {name: one.term for name, one in anatomy.items()}
    further = [*check_alignment(anatomy), *check_shear(direction, names), *check_units(frame.units)]
    by_dim = zip(VOXEL_DIMS, names, strict=True)
    voxel_terms = {dim: found[name].term for dim, name in by_dim if name in found}
    return make_report(axes, frame.evidence, order, further, voxel_terms)


def with_level_warnings(frame: WorldFrame, levels: Sequence["StoredLevel"]) -> WorldFrame:
    found = check_levels(
        [one.source.shape for one in levels], [one.index_to_world for one in levels]
    )
    return replace(frame, evidence=replace(frame.evidence, layout=tuple(found)))


def no_anatomy(cause: str) -> Finding:
    remedy = "If you know which way the axes run, state it with da.vox.set_orientation."
    return Finding("orientation-absent", None, f"{cause} {remedy}")
