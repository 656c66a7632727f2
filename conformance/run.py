"""Run a tool on every case of a manifest, and compare what it prints with what is expected."""

import argparse
import json
import shlex
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from conformance import manifests
from conformance.manifests import Json
from conformance.scoring import differences

Tool = Callable[[Path], Any]
STATUSES = ("passed", "failed", "skipped")


class ToolError(RuntimeError):
    """The tool gave no report."""


@dataclass
class Result:
    id: str
    format: str
    input: str
    requirements: list[str]
    status: str = "skipped"
    origin: str | None = None
    reasons: list[str] = field(default_factory=list)
    report: Any = None


def command_tool(template: str, timeout: float) -> Tool:
    """No shell runs, and the path goes in after splitting, so any file name is one word."""
    words = shlex.split(template)
    if not any("{input}" in word for word in words):
        raise ValueError(f"--tool {template!r} has no {{input}}. Put that where the path belongs.")
    return lambda path: _report_of([word.replace("{input}", str(path)) for word in words], timeout)


def _report_of(command: list[str], timeout: float) -> Any:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout
        )
    except subprocess.TimeoutExpired as error:
        raise ToolError(f"no answer in {timeout:g} s") from error
    except OSError as error:
        raise ToolError(f"could not start: {error}") from error
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ToolError(f"exit status {done.returncode}: {last_line[:200]!r}")
    try:
        return json.loads(done.stdout)
    except (RecursionError, ValueError) as error:
        raise ToolError(f"stdout is not one JSON document: {done.stdout[:80]!r}") from error


def run_cases(
    manifest: Json, tool: Tool, folders: Sequence[Path], formats: Sequence[str] = ()
) -> Iterator[Result]:
    """Each input is taken from the first of ``folders`` that has it."""
    known = sorted({case["format"] for case in manifest["cases"]})
    if unknown := sorted(set(formats) - set(known)):
        raise ValueError(f"No case has the format {unknown[0]!r}. Choose from {', '.join(known)}.")
    for case in manifest["cases"]:
        if not formats or case["format"] in formats:
            yield _run_case(case, tool, folders, manifest.get("scored_warnings", ()))


def _run_case(case: Json, tool: Tool, folders: Sequence[Path], scored: Sequence[str]) -> Result:
    result = Result(case["id"], case["format"], case["input"], case.get("requirements", []))
    folder = next((one for one in folders if (one / case["input"]).exists()), None)
    if folder is None:
        return result
    path = (folder / case["input"]).absolute()
    result.input, result.origin = str(path), manifests.origin_of(folder)
    try:
        result.report = tool(path)
        result.reasons = differences(case["expected"], result.report, scored)
    except ToolError as error:
        result.reasons = [str(error)]
    result.status = "failed" if result.reasons else "passed"
    return result


def summary_of(results: Sequence[Result], allow_skips: bool = True) -> Json:
    counts = {status: sum(one.status == status for one in results) for status in STATUSES}
    failed = (one for one in results if one.status == "failed")
    return {
        "ok": counts["passed"] > 0
        and not counts["failed"]
        and (allow_skips or not counts["skipped"]),
        **counts,
        "origins": dict(Counter(one.origin for one in results if one.origin)),
        "failed_by_rule": dict(Counter(rule for one in failed for rule in one.requirements)),
    }


def _line(result: Result) -> str:
    head = f"{result.status:<8}{result.id:<27} {result.format:<9}"
    tail = result.origin or f"{result.input} was not found"
    return "\n".join([head + tail, *(f"        {reason}" for reason in result.reasons)])


def _closing_lines(summary: Json, folders: Sequence[Path]) -> Iterator[str]:
    yield "\n" + ", ".join(f"{summary[status]} {status}" for status in STATUSES)
    if summary["origins"]:
        yield "Inputs: " + ", ".join(f"{n} {origin}" for origin, n in summary["origins"].items())
    else:
        yield "Nothing ran, which counts as a failure."
    if by_rule := summary["failed_by_rule"]:
        yield "Failed by rule: " + ", ".join(f"{rule} ({n})" for rule, n in by_rule.items())
    if summary["skipped"]:
        yield f"Looked in {', '.join(map(str, folders))}."
        yield "Run `python -m conformance.generate`, or name the data's folder with --data-dir."


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m conformance.run", description=__doc__)
    add = parser.add_argument
    add("--tool", required=True, help='a command, such as "xvox conformance {input}"')
    add("--manifest", type=Path, default=manifests.CASES, help="ours (the default) or upstream's")
    add("--data-dir", type=Path, action="append", default=[], help="repeatable; the first wins")
    add("--format", action="append", default=[], help="run only these cases; repeatable")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--no-skips", action="store_true", help="fail if any input is missing")
    add("--timeout", type=float, default=300, help="seconds for one case (default: 300)")
    return parser


def _drive(options: argparse.Namespace) -> bool:
    for folder in [*options.data_dir, *([options.json.parent] if options.json else [])]:
        if not folder.is_dir():
            raise NotADirectoryError(f"{folder} is not a folder. Check the path.")
    manifest, results = manifests.load(options.manifest), []
    tool = command_tool(options.tool, options.timeout)
    folders = manifests.search_path(options.manifest, manifest, options.data_dir)
    for result in run_cases(manifest, tool, folders, options.format):
        print(_line(result), flush=True)
        results.append(result)
    summary = summary_of(results, allow_skips=not options.no_skips)
    print(*_closing_lines(summary, folders), sep="\n")
    if options.json:
        whole = {"tool": options.tool, **summary, "cases": list(map(asdict, results))}
        options.json.write_text(json.dumps(whole, indent=2) + "\n")
    return bool(summary["ok"])


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        return 0 if _drive(options) else 1
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
