"""The manual's examples run, and the values in their comments are the true ones."""

import ast
import re
from pathlib import Path

import pytest

from support.volumes import numbered, write_nifti

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", PAGES)
def test_examples(page, tmp_path, monkeypatch, request):
    code, names = "\n".join(PAGES[page]), {}
    if ".render(" in code:
        request.getfixturevalue("gpu")
    monkeypatch.chdir(tmp_path)
    write_nifti(tmp_path / "head.nii.gz", numbered((4, 5, 6)))
    for statement in ast.parse(code).body:
        comment = code.splitlines()[statement.end_lineno - 1].partition("  # ")[2]
        if isinstance(statement, ast.Expr) and comment:
            assert eval(ast.unparse(statement), names) == ast.literal_eval(comment)
        else:
            exec(ast.unparse(statement), names)
