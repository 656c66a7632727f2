"""An audit as a table, and as a page that needs no other file."""

import base64
import html
from collections import Counter
from collections.abc import Iterator

from xvox.cli.printing import printable
from xvox.cli.verdict import AuditResult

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
