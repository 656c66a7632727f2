"""A real S3 server on loopback: SeaweedFS, with made-up credentials."""

import contextlib
import json
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

import fsspec
import zarr

import xvox
from support.processes import files_of
from support.servers import wait_until

KEY, SECRET = "made-up-key", "made-up-secret"
_SERVICES = ("master", "volume", "filer", "s3")


@dataclass
class Bucket:
    url: str
    options: dict

    @property
    def filesystem(self):
        return fsspec.filesystem("s3", use_listings_cache=False, **self.options)

    @property
    def flags(self):
        return [
            f"--storage-option={key}={json.dumps(value)}" for key, value in self.options.items()
        ]

    def list_keys(self):
        top = self.url.removeprefix("s3://") + "/"
        return sorted(path.removeprefix(top) for path in self.filesystem.find(self.url))

    def read_files(self, name):
        top = f"{self.url}/{name}/".removeprefix("s3://")
        files = self.filesystem.cat(self.filesystem.find(top))
        return {path.removeprefix(top): content for path, content in files.items()}

    def upload(self, folder, name):
        self.filesystem.pipe({f"{self.url}/{name}/{k}": v for k, v in files_of(folder).items()})

    def open(self, name, **arguments):
        return xvox.open(f"{self.url}/{name}", storage_options=self.options, **arguments)

    def save(self, array, name, **arguments):
        array.vox.save(f"{self.url}/{name}", storage_options=self.options, **arguments)

    def make_store(self, name):
        url = f"{self.url}/{name}"
        options = {"use_listings_cache": False, **self.options}
        return zarr.storage.FsspecStore.from_url(url, storage_options=options, read_only=True)


def _find_free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [free.getsockname()[1] for free in held]


def make_options(port):
    """Name the keys, the region and the endpoint, so that botocore looks nothing up."""
    return {
        "key": KEY,
        "secret": SECRET,
        "endpoint_url": f"http://127.0.0.1:{port}",
        "client_kwargs": {"region_name": "us-east-1"},
        "config_kwargs": {"proxies": {}},
    }


@contextlib.contextmanager
def running_seaweedfs(program, folder):
    """Yield the storage options of a server that has the bucket "lab"."""
    identity = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    identity["actions"] = ["Admin", "Read", "Write", "List"]
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    # By default the first write waits over ten seconds for six more volumes.
    (folder / "master.toml").write_text("[master.volume_growth]\ncopy_1 = 1\n")
    names = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
    ports = dict(zip(names, _find_free_ports(len(names)), strict=True))
    flags = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 32,
        "volume.minFreeSpace": 0,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    command = [program, "server", *(f"-{name}={value}" for name, value in flags.items())]
    log = folder / "log"
    with (
        log.open("wb") as out,
        subprocess.Popen(command, cwd=folder, stdout=out, stderr=out) as weed,
    ):

        def is_listening():
            assert weed.poll() is None, log.read_text()
            with socket.socket() as probe:
                return not probe.connect_ex(("127.0.0.1", ports["s3.port"]))

        try:
            wait_until(is_listening)
            options = make_options(ports["s3.port"])
            fsspec.filesystem("s3", **options).mkdir("lab")
            yield options
        finally:
            weed.kill()
            for service in _SERVICES:  # No flag moves these.
                name = f"seaweedfs-{service}-grpc-{ports[f'{service}.port.grpc']}.sock"
                Path("/tmp", name).unlink(missing_ok=True)
