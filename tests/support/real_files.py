"""A pytest plugin that keeps skipped tests of real files from going unnoticed.

Such a test asks for the fixture ``shared``. If the reference data is there and ``CI`` is set, a
skip for any reason is a failure. Otherwise the summary counts the skips.
"""

import json
import os

import pytest

from support import paths


@pytest.fixture(scope="session")
def shared():
    if not paths.SHARED_DATA.is_dir():
        pytest.skip("the reference data in ../shared/data is not here")
    return paths.SHARED_DATA


def pytest_generate_tests(metafunc):
    """A test marked ``corpus(predicate)`` runs for each matching ``case`` of the corpus."""
    marker = metafunc.definition.get_closest_marker("corpus")
    if marker is None:
        return
    listing = paths.SHARED_DATA / "corpus" / "cases.json"
    if listing.exists():
        cases = list(filter(marker.kwargs["where"], json.loads(listing.read_text())["cases"]))
        assert cases
        metafunc.parametrize("case", cases, ids=[case["path"] for case in cases])
    else:
        metafunc.parametrize("case", [None], ids=["absent"])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    report.needs_real_files = "shared" in getattr(item, "fixturenames", ())
    is_required = os.environ.get("CI") and paths.SHARED_DATA.is_dir()
    if report.skipped and report.needs_real_files and is_required:
        report.outcome = "failed"
        report.longrepr = f"In CI, a test of real files may not be skipped: {report.longrepr}"
    return report


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum(getattr(report, "needs_real_files", False) for report in skipped):
        cause = "" if paths.SHARED_DATA.is_dir() else ", since ../shared/data is not here"
        terminalreporter.write_sep("=", f"tests of real files skipped: {count}{cause}", yellow=True)
