"""Audit one image, and format an audit's results as a table or as a self-contained page."""

import html
import io
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import xarray as xr

import xvox
from xvox.cli.io import escape_controls
from xvox.formats.discovery import Entry
from xvox.geometry.affines import VOXEL_DIMS
from xvox.orientation.report import (
    Finding,
    Pictures,
    format_pictures,
    format_scores,
)
from xvox.orientation.vocabulary import abbreviate

UNREADABLE, READER_WARNING, NO_PICTURE = "input-unreadable", "reader-warning", "no-picture"

_EXPECTED = (OSError, ValueError, ImportError)
# AUTC files hold no voxel size, so they open only with options.
_NEEDS_OPTIONS = "autc"
# These words of a warning from `xvox.open` show that it repeats the finding with this code.
_AS_WARNED = {"missing-units": "units are unknown", "level-misaligned": "left out of the pyramid"}

_HEADINGS = ("Status", "Orientation", "i j k", "Format", "Image", "Findings")
_MAX_COLUMN_WIDTH = 60  # A longer name shifts only its own row.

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
    """``axes`` uses the format's axis names, and ``voxel_axes`` the opened array's k, j and i."""

    input: str
    image: str | None
    format: str | None
    basis: str = "unknown"
    rfc4_valid: bool | None = None
    axes: dict[str, str] = field(default_factory=dict)
    voxel_axes: dict[str, str] = field(default_factory=dict)
    violations: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    reference: str | None = None
    scores: dict[str, float] = field(default_factory=dict)
    pictures: Pictures = field(default_factory=list)
    series: str = ""  # what tells one kind of DICOM series from another

    @classmethod
    def from_entry(cls, entry: Entry, fault: str | None) -> "AuditResult":
        violations = [] if fault is None else [Finding(UNREADABLE, None, fault)]
        return cls(entry.shown, entry.image, entry.format, violations=violations)

    @property
    def status(self) -> str:
        return "error" if self.violations else "warning" if self.warnings else "ok"

    @property
    def name(self) -> str:
        return self.input if self.image is None else f"{self.input} (image {self.image})"

    @property
    def findings(self) -> list[Finding]:
        return [*self.violations, *self.warnings]

    @property
    def directions(self) -> str:
        """The sides towards which i, j and k point, such as ``LAS``."""
        return abbreviate([self.voxel_axes.get(dim) for dim in VOXEL_DIMS])


class Job(NamedTuple):
    entry: Entry
    reference: Entry | None


@dataclass(frozen=True)
class Auditor:
    """Checks one image at a time. Errors are not raised, but returned as findings.

    ``storage_options`` never go to ``foreign_reference``, which is on another host.
    """

    storage_options: Mapping[str, Any]
    expect: str | None
    with_pictures: bool
    foreign_reference: str | None

    def __call__(self, job: Job) -> AuditResult:
        entry = job.entry
        result = AuditResult.from_entry(entry, entry.fault)
        if entry.fault is not None:
            return result
        try:
            self._take_report(result, entry)
            if result.format == _NEEDS_OPTIONS and job.reference is None:
                return result
            with _record_warnings(result):
                volume = self.open(entry)
            result.voxel_axes, result.series = volume.vox.orientation, _describe_series(entry)
        except Exception as error:
            # A violation has already said what is wrong with a file that does not open.
            if not result.violations:
                result.violations.append(Finding(UNREADABLE, None, _describe_error(error)))
            return result
        if self.with_pictures:
            _draw(result, volume)
        if job.reference is not None:
            self._compare(result, volume, job.reference)
        return result

    def open(self, entry: Entry) -> xr.DataArray:
        with _reuse_series_index(entry):
            return xvox.open(entry.source, **self._list_arguments(entry))

    def _list_arguments(self, entry: Entry) -> dict[str, Any]:
        options = {} if entry.source == self.foreign_reference else self.storage_options
        return {"format": entry.format, "image": entry.image, "storage_options": options}

    def _take_report(self, result: AuditResult, entry: Entry) -> None:
        arguments = self._list_arguments(entry)
        with _reuse_series_index(entry), warnings.catch_warnings(action="ignore"):
            report = xvox.validate_orientation(
                entry.source, **arguments, expect=self.expect, strict=True
            )
        result.format = report.to_dict()["format"] or result.format
        result.basis, result.rfc4_valid, result.axes = report.basis, report.rfc4_valid, report.axes
        result.violations, result.warnings = list(report.violations), list(report.warnings)

    def _compare(self, result: AuditResult, volume: xr.DataArray, reference: Entry) -> None:
        from xvox.guard.content import compare_content

        result.reference = reference.shown
        try:
            with warnings.catch_warnings(action="ignore"):
                content = compare_content(volume, self.open(reference))
                result.pictures += content.draw() if self.with_pictures else []
        except Exception as error:
            message = f"It was not compared with {reference.shown}: {_describe_error(error)}"
            result.violations.append(Finding("not-compared", None, message))
            return
        result.violations += content.violations
        result.warnings += content.warnings
        result.scores = content.scores


def _describe_series(entry: Entry) -> str:
    if entry.series_index is None:
        return ""
    images = entry.series_index.images
    series = images.get(entry.image or "", next(iter(images.values())))
    header, contrast = series.header, series.planes[0].contrast
    return str((header.modality, header.body_part, header.is_localizer, contrast.echo))


def _reuse_series_index(entry: Entry) -> AbstractContextManager[None]:
    if entry.series_index is None:
        return nullcontext()
    from xvox.formats.medical.dicom.series import use_index

    return use_index(entry.source, entry.series_index)


@contextmanager
def _record_warnings(result: AuditResult) -> Iterator[None]:
    """Add the reader's other warnings, such as about missing slices, to the findings."""
    with warnings.catch_warnings(record=True, action="ignore") as caught:
        warnings.simplefilter("always", xvox.XvoxWarning)
        yield
    for message in dict.fromkeys(str(warning.message) for warning in caught or ()):
        if not any(_repeats(message, found) for found in result.findings):
            result.warnings.append(Finding(READER_WARNING, None, message))


def _repeats(message: str, found: Finding) -> bool:
    return found.message in message or _AS_WARNED.get(found.code, found.code) in message


def _draw(result: AuditResult, volume: xr.DataArray) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):
            picture = (abs(volume) if volume.dtype.kind == "c" else volume).vox.plot()
    except OSError as error:
        result.violations.append(Finding(UNREADABLE, None, str(error)))
        return
    except Exception as error:
        result.warnings.append(Finding(NO_PICTURE, None, _describe_error(error)))
        return
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=90, subsampling=0)
    result.pictures.append((escape_controls(picture.info["description"]), file.getvalue()))


def _describe_error(error: Exception) -> str:
    return str(error) if isinstance(error, _EXPECTED) else f"{type(error).__name__}: {error}"


def _escape_line(text: str) -> str:
    """Escape a name, so that it cannot fake a row or control the terminal."""
    return escape_controls(text).replace("\n", r"\n")


def _list_cells(result: AuditResult) -> list[str]:
    codes = ", ".join(dict.fromkeys(found.code for found in result.findings))
    cells = result.status, result.basis, result.directions, result.format or "?", result.name
    return [*map(_escape_line, cells), codes]


def _list_explanations(result: AuditResult) -> Iterator[tuple[str, str]]:
    for found in result.findings:
        yield found.code, _escape_line(" ".join(found.message.split()))
    if result.findings and result.scores:
        yield "reference", f"{_escape_line(result.reference or '')}: {format_scores(result.scores)}"


def format_summary(results: list[AuditResult], skipped: list[str]) -> str:
    counts = Counter(result.status for result in results)
    return (
        f"{len(results)} checked: {counts['ok']} ok, {counts['warning']} with warnings, "
        f"{counts['error']} with errors. Files skipped as no images: {len(skipped)}."
    )


def format_table(results: list[AuditResult]) -> str:
    """Put the table after the full findings, so that the table stays on the screen."""
    lines = []
    for result in results:
        if messages := [f"  {code}: {message}" for code, message in _list_explanations(result)]:
            lines += [_escape_line(result.name), *messages, ""]
    rows = [_HEADINGS, *map(_list_cells, results)]
    widths = [min(max(map(len, column)), _MAX_COLUMN_WIDTH) for column in zip(*rows, strict=True)]
    return "\n".join(lines + ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows])


def format_page(results: list[AuditResult], skipped: list[str]) -> str:
    headings = "".join(f"<th>{heading}</th>" for heading in _HEADINGS)
    parts = [
        f"{_HEAD}<p>{format_summary(results, skipped)}</p>",
        "<p>The column <b>i j k</b> says where the stored axes point. A header can be valid and "
        "still be wrong, so compare each picture with a landmark whose side you know.</p>",
        f"<table><tr>{headings}</tr>",
        *(_format_row(number, result) for number, result in enumerate(results)),
        "</table>",
        *(_format_section(number, result) for number, result in enumerate(results)),
        "</html>\n",
    ]
    return "\n".join(parts)


def _format_row(number: int, result: AuditResult) -> str:
    status, basis, directions, format, name, codes = map(html.escape, _list_cells(result))
    link = f'<a href="#image-{number}">{name}</a>'
    cells = (f'<b class="{status}">{status}</b>', basis, directions, format, link, codes)
    return f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"


def _format_section(number: int, result: AuditResult) -> str:
    status, basis, directions, format, name, _ = map(html.escape, _list_cells(result))
    items = "".join(
        f"<li><code>{html.escape(code)}</code>: {html.escape(message)}</li>"
        for code, message in _list_explanations(result)
    )
    picture = format_pictures(result.pictures)
    return (
        f'<section id="image-{number}"><h2>{name}</h2><p><b class="{status}">{status}</b> · '
        f"{format} · orientation {basis}: {directions}</p><ul>{items}</ul>{picture}</section>"
    )
