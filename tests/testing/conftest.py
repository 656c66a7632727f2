import pytest
from hypothesis import Phase, settings


@pytest.fixture
def no_shrinking():
    """Turn off shrinking, which starts once a bug is caught and takes ten times as long."""
    settings.register_profile("unshrunk", settings(), phases=[Phase.generate])
    settings.register_profile("former", settings())
    settings.load_profile("unshrunk")
    yield
    settings.load_profile("former")
