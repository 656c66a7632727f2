"""What an audit finds of one image.
An audit as a table, and as a page that needs no other file.
"""

import base64
import html
import io
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import xarray as xr

import xvox
from xvox.cli.io import printable
from xvox.formats.discovery import Entry
from xvox.orientation.report import Finding
from xvox.orientation.vocabulary import LETTERS, ends

UNREADABLE, READER_WARNING, NO_PICTURE = "input-unreadable", "reader-warning", "no-picture"

_EXPECTED = (OSError, ValueError, ImportError)
# Its files hold no voxel size, so it opens only with options.
_NEEDS_OPTIONS = "autc"
# How `xvox.open` words what the report has a code for.
_AS_WARNED = {"missing-units": "units are unknown", "level-misaligned": "left out of the pyramid"}

_HEADINGS = ("Status", "Orientation", "i j k", "Format", "Image", "Findings")
_MAX_COLUMN_WIDTH = 60  # a longer name pushes its own row's findings, and not those of all

_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Orientation audit</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 960px; margin: 2em auto; padding: 0 1em; }
table { border-collapse: collapse; width: 100%; font-size: 14px; }
th, td { text-align: left; vertical-align: top; padding: .25em .8em .25em 0; }
tr, section { border-bottom: 1px solid #ddd; }
th, td:nth-child(4) { white-space: nowrap; }
td:nth-child(5), h2, li { overflow-wrap: anywhere; }
section { padding-bottom: 1em; break-inside: avoid; }
h2 { font-size: 1.05em; margin-bottom: 0; }
p, ul { margin: .4em 0; }
img { max-width: 100%; }
.error { color: #b3261e; } .warning { color: #8a5a00; } .ok { color: #1b6e2d; }
</style>
<h1>Orientation audit</h1>
"""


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
    from xvox.formats.medical.dicom.series import surveyed

    return surveyed(entry.source, entry.survey)


def _take_report(verdict: AuditResult, source: str, given: dict[str, Any]) -> None:
    with warnings.catch_warnings(action="ignore"):
        report = xvox.validate_orientation(source, **given)
    verdict.format = report.to_dict()["format"] or verdict.format
    verdict.basis, verdict.rfc4_valid, verdict.axes = report.basis, report.rfc4_valid, report.axes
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


def _line(text: str) -> str:
    """A name may hold anything, and must not forge a row or steer the terminal."""
    return printable(text).replace("\n", r"\n")


def _cells(verdict: AuditResult) -> list[str]:
    codes = ", ".join(dict.fromkeys(found.code for found in verdict.findings))
    cells = verdict.status, verdict.basis, verdict.directions, verdict.format or "?", verdict.name
    return [*map(_line, cells), codes]


def _explanations(verdict: AuditResult) -> Iterator[tuple[str, str]]:
    return ((found.code, _line(" ".join(found.message.split()))) for found in verdict.findings)


def summary(verdicts: list[AuditResult], skipped: list[str]) -> str:
    counts = Counter(one.status for one in verdicts)
    return (
        f"{len(verdicts)} checked: {counts['ok']} ok, {counts['warning']} with warnings, "
        f"{counts['error']} with errors. Files skipped as no images: {len(skipped)}."
    )


def table(verdicts: list[AuditResult]) -> str:
    """After the findings in full, so that it is what stays on the screen."""
    lines = []
    for verdict in verdicts:
        if said := [f"  {code}: {message}" for code, message in _explanations(verdict)]:
            lines += [_line(verdict.name), *said, ""]
    rows = [_HEADINGS, *map(_cells, verdicts)]
    widths = [min(max(map(len, column)), _MAX_COLUMN_WIDTH) for column in zip(*rows, strict=True)]
    return "\n".join(lines + ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows])


def page(verdicts: list[AuditResult], skipped: list[str]) -> str:
    headings = "".join(f"<th>{heading}</th>" for heading in _HEADINGS)
    parts = [
        f"{_HEAD}<p>{summary(verdicts, skipped)}</p>",
        "<p>The column <b>i j k</b> says where the stored axes point. A header can be valid and "
        "still be wrong, so compare each picture with a landmark whose side you know.</p>",
        f"<table><tr>{headings}</tr>",
        *(_row(number, verdict) for number, verdict in enumerate(verdicts)),
        "</table>",
        *(_section(number, verdict) for number, verdict in enumerate(verdicts)),
        "</html>\n",
    ]
    return "\n".join(parts)


def _row(number: int, verdict: AuditResult) -> str:
    status, basis, directions, format, name, codes = map(html.escape, _cells(verdict))
    link = f'<a href="#image-{number}">{name}</a>'
    cells = (f'<b class="{status}">{status}</b>', basis, directions, format, link, codes)
    return f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"


def _section(number: int, verdict: AuditResult) -> str:
    status, basis, directions, format, name, _ = map(html.escape, _cells(verdict))
    items = "".join(
        f"<li><code>{html.escape(code)}</code>: {html.escape(message)}</li>"
        for code, message in _explanations(verdict)
    )
    data, caption = base64.b64encode(verdict.picture).decode(), printable(verdict.caption)
    picture = data and f'<img src="data:image/jpeg;base64,{data}" alt="{html.escape(caption)}">'
    return (
        f'<section id="image-{number}"><h2>{name}</h2><p><b class="{status}">{status}</b> · '
        f"{format} · orientation {basis}: {directions}</p><ul>{items}</ul>{picture}</section>"
    )
