"""Compare a tool's report with what a case expects."""

from collections.abc import Collection, Iterator
from typing import Any

from conformance.manifests import Json, schema_fault


def differences(expected: Json, report: Any, scored_warnings: Collection[str] = ()) -> list[str]:
    """Every reason why ``report`` fails the case; none if it passes."""
    if fault := schema_fault("report", report):
        return [f"not the canonical JSON: {fault}"]
    return [
        *_verdict(expected, report),
        *_axes(expected, report),
        *_violations(expected, report),
        *_warnings(expected, report, scored_warnings),
    ]


def _verdict(expected: Json, report: Json) -> Iterator[str]:
    wanted, given = expected.get("rfc4_valid", report["rfc4_valid"]), report["rfc4_valid"]
    if wanted is not given:
        yield f"rfc4_valid: expected {wanted}, got {given}"


def _axes(expected: Json, report: Json) -> Iterator[str]:
    if "axes" not in expected:
        return
    for name in expected["axes"] | report["axes"]:
        wanted, given = expected["axes"].get(name), report["axes"].get(name)
        if wanted != given and name not in expected.get("unscored_axes", ()):
            yield f"axis {name!r}: expected {wanted!r}, got {given!r}"


def _violations(expected: Json, report: Json) -> Iterator[str]:
    wanted, given = set(expected.get("violations", ())), _codes(report["violations"])
    yield from (f"missing violation {code!r}" for code in sorted(wanted - given))
    if "any_violation" not in expected:
        yield from (f"surplus violation {code!r}" for code in sorted(given - wanted))
    elif not given:
        yield "missing violation, of any code"


def _warnings(expected: Json, report: Json, scored: Collection[str]) -> Iterator[str]:
    wanted, given = set(expected.get("warnings", ())), _codes(report["warnings"])
    yield from (f"missing warning {code!r}" for code in sorted(wanted - given))
    yield from (f"surplus warning {code!r}" for code in sorted(given - wanted) if code in scored)


def _codes(findings: list[Any]) -> set[str]:
    return {one if isinstance(one, str) else one["code"] for one in findings}
