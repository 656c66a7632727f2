"""Print, as Markdown, which cases of a manifest test each rule and each term."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from conformance import manifests
from conformance.manifests import Json

TERMS: list[str] = manifests.schema("orientation")["properties"]["value"]["enum"]


def cases_by_rule(manifest: Json) -> dict[str, list[str]]:
    return {
        rule: [case["id"] for case in manifest["cases"] if rule in case.get("requirements", ())]
        for rule in manifest.get("requirements", ())
    }


def accepted_terms(manifest: Json) -> set[str]:
    """Those that a tool must read from a valid store."""
    valid = (case["expected"] for case in manifest["cases"] if case["expected"].get("rfc4_valid"))
    return {term for expected in valid for term in expected.get("axes", {}).values()}


def table(manifest: Json) -> str:
    lines = ["| Rule | Level | Demand | Cases |", "|---|---|---|---|"]
    for rule, ids in cases_by_rule(manifest).items():
        stated, cases = manifest["requirements"][rule], ", ".join(f"`{one}`" for one in ids)
        lines.append(f"| {rule} | {stated['level']} | {stated['text']} | {cases or 'none'} |")
    missing = sorted(set(TERMS) - accepted_terms(manifest))
    count = f"Valid stores carry {len(TERMS) - len(missing)} of the {len(TERMS)} terms"
    return "\n".join([*lines, "", count + (f"; not {', '.join(missing)}." if missing else ".")])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m conformance.coverage", description=__doc__)
    parser.add_argument("--manifest", type=Path, default=manifests.CASES)
    try:
        print(table(manifests.load(parser.parse_args(argv).manifest)))
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
