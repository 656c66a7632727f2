"""Run the manual's examples, and compare its pictures."""

import ast
import re

import numpy as np

from support.paths import ROOT

DOCS = ROOT / "docs"


def read_blocks(page, languages):
    """Return the language and the text of each fenced block in one of the languages."""
    return re.findall(rf"```({'|'.join(languages)})\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def run_python(code, names):
    """Run the code. An expression must have the value that its comment gives."""
    for statement in ast.parse(code).body:
        comment = code.splitlines()[statement.end_lineno - 1].partition("  # ")[2]
        if isinstance(statement, ast.Expr) and comment:
            assert eval(ast.unparse(statement), names) == ast.literal_eval(comment)
        else:
            exec(ast.unparse(statement), names)


def look_alike(first, second):
    """Allow for drivers, and for the smoothing and compression of the kept pictures."""
    small = [np.array(picture.convert("RGB").reduce(4), float) for picture in (first, second)]
    return np.percentile(np.abs(small[0] - small[1]), 99) < 30
