import pytest


@pytest.fixture(autouse=True)
def _needs_an_adapter(gpu):
    """Every test in this folder draws."""
