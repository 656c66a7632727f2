"""What an audit finds of one image."""

import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import xarray as xr

import xvox
from xvox.formats.walk import Entry
from xvox.orientation.report import Finding
from xvox.orientation.vocabulary import LETTERS, ends

UNREADABLE, READER_WARNING, NO_PICTURE = "input-unreadable", "reader-warning", "no-picture"

_EXPECTED = (OSError, ValueError, ImportError)
# Its files hold no voxel size, so it opens only with options.
_NEEDS_OPTIONS = "autc"
# How `xvox.open` words what the report has a code for.
_AS_WARNED = {"missing-units": "units are unknown", "level-misaligned": "left out of the pyramid"}


@dataclass
class AuditResult:
    """``axes`` has the format's own names, and ``voxel_axes`` k, j and i, as the array opens."""

    input: str
    image: str | None
    format: str | None
    basis: str = "unknown"
    rfc4_valid: bool | None = None
    axes: dict[str, str] = field(default_factory=dict)
    voxel_axes: dict[str, str] = field(default_factory=dict)
    violations: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    picture: bytes = b""
    caption: str = ""

    @classmethod
    def of(cls, entry: Entry, fault: str | None) -> "AuditResult":
        violations = [] if fault is None else [Finding(UNREADABLE, None, fault)]
        return cls(entry.shown, entry.image, entry.format, violations=violations)

    @property
    def status(self) -> str:
        if self.violations:
            return "error"
        is_certain = self.basis in ("stated", "derived") and len(self.voxel_axes) == 3
        return "ok" if is_certain and not self.warnings else "warning"

    @property
    def name(self) -> str:
        return self.input if self.image is None else f"{self.input} (image {self.image})"

    @property
    def findings(self) -> list[Finding]:
        return [*self.violations, *self.warnings]

    @property
    def directions(self) -> str:
        """Where i, j and k point, such as ``LAS``."""
        sides = [ends(self.voxel_axes[dim])[1] if dim in self.voxel_axes else "?" for dim in "ijk"]
        marks = [LETTERS.get(side, side) for side in sides]
        return ("" if max(map(len, marks)) == 1 else ",").join(marks)


def audit_image(
    entry: Entry, storage_options: Mapping[str, Any], with_picture: bool
) -> AuditResult:
    """Whatever goes wrong becomes a finding."""
    verdict = AuditResult.of(entry, entry.fault)
    if entry.fault is not None:
        return verdict
    given: dict[str, Any] = {"format": entry.format, "image": entry.image}
    given["storage_options"] = storage_options
    try:
        with _survey_of(entry):
            _take_report(verdict, entry.source, given)
            if verdict.format == _NEEDS_OPTIONS:
                return verdict
            with _noting_warnings(verdict):
                volume = xvox.open(entry.source, **given)
        verdict.voxel_axes = volume.vox.orientation
    except Exception as error:
        # A violation has already said what is wrong with a file that does not open.
        if not verdict.violations:
            verdict.violations.append(Finding(UNREADABLE, None, _cause(error)))
        return verdict
    if with_picture:
        _draw(verdict, volume)
    return verdict


def _survey_of(entry: Entry) -> AbstractContextManager[None]:
    if entry.survey is None:
        return nullcontext()
    from xvox.formats.dicom.surveys import surveyed

    return surveyed(entry.source, entry.survey)


def _take_report(verdict: AuditResult, source: str, given: dict[str, Any]) -> None:
    with warnings.catch_warnings(action="ignore"):
        report = xvox.validate_orientation(source, **given)
    verdict.format = report.to_dict()["format"] or verdict.format
    verdict.basis, verdict.rfc4_valid, verdict.axes = report._basis, report.rfc4_valid, report.axes
    verdict.violations, verdict.warnings = list(report.violations), list(report.warnings)


@contextmanager
def _noting_warnings(verdict: AuditResult) -> Iterator[None]:
    """Such as of missing slices, which are no matter of orientation."""
    with warnings.catch_warnings(record=True, action="ignore") as caught:
        warnings.simplefilter("always", xvox.XvoxWarning)
        yield
    for message in dict.fromkeys(str(one.message) for one in caught or ()):
        if not any(_repeats(message, found) for found in verdict.findings):
            verdict.warnings.append(Finding(READER_WARNING, None, message))


def _repeats(message: str, found: Finding) -> bool:
    return found.message in message or _AS_WARNED.get(found.code, found.code) in message


def _draw(verdict: AuditResult, volume: xr.DataArray) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):
            picture = (abs(volume) if volume.dtype.kind == "c" else volume).vox.plot()
    except OSError as error:
        verdict.violations.append(Finding(UNREADABLE, None, str(error)))
        return
    except Exception as error:
        verdict.warnings.append(Finding(NO_PICTURE, None, _cause(error)))
        return
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=90, subsampling=0)
    verdict.picture, verdict.caption = file.getvalue(), picture.info["description"]


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, _EXPECTED) else f"{type(error).__name__}: {error}"
