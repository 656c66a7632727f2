import contextlib
import os
import shutil
import uuid

import pytest
from hypothesis import settings

from support.buckets import Bucket, running_seaweedfs
from support.servers import RangeServer, running_nginx

# No S3 client may look for a cloud machine's credentials.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

pytest_plugins = ["support.real_files"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def gpu():
    """Without an adapter, render tests skip on a developer's machine and fail in CI."""
    from xvox.render.device import get_device

    try:
        return get_device()
    except RuntimeError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture
def server(tmp_path):
    with RangeServer(tmp_path) as running:
        yield running


@pytest.fixture
def nginx(tmp_path_factory):
    """A function that serves a folder and gives its URL. Like ``gpu``, CI may not skip it."""
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None and not os.environ.get("CI"):
        pytest.skip("nginx is not installed")
    with contextlib.ExitStack() as stack:
        yield lambda root: stack.enter_context(
            running_nginx(program, root, tmp_path_factory.mktemp("nginx"))
        )


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    """The storage options of a real S3 server. Like ``nginx``, CI may not skip it."""
    if (program := shutil.which("weed")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("seaweedfs is not installed")
    with running_seaweedfs(program, tmp_path_factory.mktemp("seaweedfs")) as options:
        yield options


@pytest.fixture(scope="session", autouse=True)
def _start_seaweedfs_early(request):
    """It delays writes in its first 15 seconds, which other tests can use."""
    is_needed = any("s3" in getattr(test, "fixturenames", ()) for test in request.session.items)
    if is_needed and shutil.which("weed"):
        # A failure to start is raised again for the tests that need the server.
        with contextlib.suppress(Exception):
            request.getfixturevalue("seaweedfs")


@pytest.fixture
def s3(seaweedfs, monkeypatch):
    """An empty folder in a bucket. A client that lacks its options is refused by that server."""
    fallback = {"ENDPOINT_URL": seaweedfs["endpoint_url"], "DEFAULT_REGION": "us-east-1"}
    for name, value in (fallback | {"ACCESS_KEY_ID": "no", "SECRET_ACCESS_KEY": "no"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")
    return Bucket(f"s3://lab/{uuid.uuid4().hex}", seaweedfs)


@pytest.fixture
def shared_url(shared, nginx):
    return nginx(shared)
