"""The plugin in support/real_files.py, run by a pytest of its own."""

import pytest

from support.processes import python

CONFTEST = """
from pathlib import Path
from support import paths

paths.SHARED_DATA = Path(__file__).parent / "data"
pytest_plugins = ["support.real_files"]
"""
TESTS = """
import pytest

def test_real(shared):
    assert shared.is_dir()

def test_real_without_its_library(shared):
    pytest.importorskip("no_such_library")

@pytest.mark.parametrize("case", [])
def test_real_without_cases(shared, case):
    assert case

def test_synthetic():
    pytest.skip("not on this system")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("has_data", "ci", "code", "expected"),
    [
        (True, "true", 1, ["may not be skipped", "1 failed, 1 passed, 1 skipped, 1 error"]),
        (True, "", 0, ["real files skipped: 2 ", "1 passed, 3 skipped"]),
        (False, "true", 0, ["real files skipped: 3, since ../shared/data is not", "4 skipped"]),
    ],
)
def test_skips_fail_in_ci_beside_the_data_and_are_counted_elsewhere(
    tmp_path, has_data, ci, code, expected
):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_it.py").write_text(TESTS)
    if has_data:
        (tmp_path / "data").mkdir()
    environment = {"CI": ci, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = python("-m", "pytest", cwd=tmp_path, env=environment)
    assert done.returncode == code, done.stdout
    assert [text for text in expected if text not in done.stdout] == [], done.stdout
