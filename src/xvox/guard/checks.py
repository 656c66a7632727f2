"""``validate_orientation`` for arrays and files: the header's report, then the further checks."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import xarray as xr

from xvox.formats.opening import open, report_source
from xvox.geometry.affines import VOXEL_DIMS
from xvox.model.comparison import describe_grid_mismatch
from xvox.model.properties import get_index, report_orientation
from xvox.orientation.report import (
    NONE_EXPECTED,
    Expected,
    Finding,
    OrientationReport,
    check_expected,
    make_strict,
    parse_expected_terms,
)

Source: TypeAlias = xr.DataArray | str | os.PathLike[str]

_DOES_NOT_OPEN = {"input-unreadable", "no-axes", "no-metadata", "no-multiscales", "unknown-format"}


def validate_orientation(
    source: str | os.PathLike[str],
    format: str | None = None,
    image: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    *,
    expect: Expected | None = None,
    like: Source | None = None,
    reference: Source | None = None,
    strict: bool = False,
) -> OrientationReport:
    """Check a file's orientation. Only ``reference`` makes it read more than headers.

    Axes have the format's own names, and ``to_dict()`` is the RFC-4 suite's canonical JSON.
    A malformed file gives a violation. An unreachable file or a wrong argument raises an error.

    The first four arguments are as for `open`, and the others as for
    ``da.vox.validate_orientation``. A code in ``expect`` refers to the opened array's i, j and k.
    ``storage_options`` is only for ``source``, so open a private ``reference`` yourself.
    """
    report = report_source(source, format, image, storage_options)
    if any(found.code in _DOES_NOT_OPEN for found in report.violations):
        like = reference = None

    def get_array() -> xr.DataArray:
        return open(source, format, image=image, storage_options=storage_options)

    return _extend(report, get_array, expect, like, reference, strict)


def check_array(
    array: xr.DataArray,
    expect: Expected | None,
    like: Source | None,
    reference: Source | None,
    strict: bool,
) -> OrientationReport:
    named = {} if expect is None or expect == NONE_EXPECTED else parse_expected_terms(expect)
    if others := named.keys() - VOXEL_DIMS:
        raise ValueError(f"expect takes terms for the voxel axes k, j, i, not {sorted(others)}.")
    return _extend(report_orientation(array), lambda: array, expect, like, reference, strict)


def _extend(
    report: OrientationReport,
    get_array: Callable[[], xr.DataArray],
    expect: Expected | None,
    like: Source | None,
    reference: Source | None,
    strict: bool,
) -> OrientationReport:
    report = check_expected(make_strict(report) if strict else report, expect)
    if like is None and reference is None:
        return report
    array = get_array()
    if like is not None:
        report = _compare_grids(report, array, _as_array(like, "like"))
    if reference is not None:
        from xvox.guard.content import compare_content

        content = compare_content(array, _as_array(reference, "reference"))
        report = replace(
            report,
            violations=[*report.violations, *content.violations],
            warnings=[*report.warnings, *content.warnings],
            scores=content.scores,
            proposed=content.proposed,
            _draw=content.draw,
        )
    return report


def _compare_grids(
    report: OrientationReport, array: xr.DataArray, like: xr.DataArray
) -> OrientationReport:
    if message := describe_grid_mismatch(array, like, names=("image", "array in like=")):
        mismatch = Finding("grid-mismatch", None, message)
        return replace(report, violations=[*report.violations, mismatch])
    # Equal headers prove little if the other one may be wrong.
    doubts = [
        replace(found, axis=None, message=f"The array in like= is uncertain. {found.message}")
        for found in get_index(like).frame.evidence.doubts
    ]
    return replace(report, warnings=[*report.warnings, *doubts])


def _as_array(source: Source, keyword: str) -> xr.DataArray:
    if isinstance(source, xr.DataArray):
        return source
    if isinstance(source, str | os.PathLike):
        return open(source)
    raise TypeError(
        f"{keyword} takes a VoxelData array or a path, not {type(source).__name__}. "
        "Convert it with xvox.create_voxeldata, xvox.from_nibabel or xvox.from_sitk."
    )
