"""The orientation report of a header that states a matrix."""

from collections.abc import Sequence

from xvox.geometry.affines import Floats, unit_columns
from xvox.model.frame import WorldFrame
from xvox.orientation.derive import derive_anatomy
from xvox.orientation.report import Finding, OrientationReport, make_report
from xvox.orientation.rules import check_alignment


def derived_report(affine: Floats, frame: WorldFrame, names: Sequence[str]) -> OrientationReport:
    """``names`` are the format's own for k, j and i. An axis that the file lacks has ""."""
    found = derive_anatomy(unit_columns(affine), frame.terms, names)
    order = tuple(sorted(filter(None, names)))
    anatomy = {name: found[name] for name in order if name in found}
    axes = {name: one.term for name, one in anatomy.items()}
    return make_report(axes, frame.evidence, order, check_alignment(anatomy))


def no_anatomy(cause: str) -> Finding:
    remedy = "If you know which way the axes run, state it with da.vox.set_orientation."
    return Finding("orientation-absent", None, f"{cause} {remedy}")
