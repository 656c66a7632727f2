"""Tools that are each wrong on one rule, and otherwise answer as xvox does.

As a command: ``python broken_tools.py NAME PATH``.
"""

import json
import sys

NEWEST_TERMS = ("superficial", "apical", "apex")


def _judged(report, violations):
    return report | {"violations": violations, "rfc4_valid": not violations}


def overlooks(*codes):
    def tool(report):
        report = report | {"warnings": [one for one in report["warnings"] if one not in codes]}
        kept = [one for one in report["violations"] if one not in codes]
        return report if kept == report["violations"] else _judged(report, kept)

    return tool


def _backwards(term):
    return "-to-".join(term.split("-to-")[::-1])


def reads_terms_from_high_to_low(report):
    return report | {"axes": {name: _backwards(term) for name, term in report["axes"].items()}}


def knows_18_terms(report):
    if any(word in term for term in report["axes"].values() for word in NEWEST_TERMS):
        return _judged(report, [*report["violations"], "bad-value"])
    return report


def takes_dicom_for_ras(report):
    if report["format"] != "dicom":
        return report
    axes = {
        name: term if "superior" in term else _backwards(term)
        for name, term in report["axes"].items()
    }
    return report | {"axes": axes}


def pairs_terms_by_their_first_word(report):
    words = [term.partition("-")[0] for term in report["axes"].values()]
    if len(set(words)) < len(words):
        return _judged(report, ["duplicate-anatomical-axis"])
    return report


def rejects_null(report):
    return (
        _judged(report, ["missing-value"]) if "null-orientation" in report["warnings"] else report
    )


def always_warns_of_tilt(report):
    return report | {"warnings": [*report["warnings"], "not-roughly-aligned"]}


def assumes_ras(report):
    if report["format"] == "ome-zarr":
        return report
    return report | {"axes": report["axes"] or {"x": "left-to-right"}}


# The name starts with the rule that the tool breaks.
BROKEN = {
    "R1": overlooks("orientation-on-non-space"),
    "R2": overlooks("orientation-not-object", "missing-type", "missing-value"),
    "R3": overlooks("bad-type"),
    "R4": overlooks("bad-value"),
    "R5": overlooks("duplicate-anatomical-axis"),
    "R5-too-strict": pairs_terms_by_their_first_word,
    "R6": overlooks("null-orientation"),
    "R6-too-strict": rejects_null,
    "R7": reads_terms_from_high_to_low,
    "R8": overlooks("not-roughly-aligned"),
    "R8-too-strict": always_warns_of_tilt,
    "R9": knows_18_terms,
    "R10": takes_dicom_for_ras,
    "R10-invents": assumes_ras,
    "C": overlooks("no-metadata", "no-multiscales", "no-axes"),
}

if __name__ == "__main__":
    import xvox

    name, path = sys.argv[1:]
    print(json.dumps(BROKEN[name](xvox.validate_orientation(path).to_dict())))
