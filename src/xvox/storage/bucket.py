"""Write, copy and delete the files of a bucket, or of any other file system of fsspec."""

import contextlib
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from xvox.concurrency.cancellation import for_each
from xvox.storage.location import Location
from xvox.storage.urls import HTTP, strip_secrets

# This file marks a folder that a save has started to fill, and holds that save's token.
UNFINISHED = ".xvox-unfinished"
# A folder opens once it has one of these.
ROOT_FILES = ("zarr.json", ".zattrs", ".zarray", ".zmetadata", "volume.json")

# s3fs holds a part in memory, and S3 takes 10,000 parts.
_MIN_PART_BYTES, _MAX_PARTS = 2**24, 9000


def locate_writable(url: str, options: Mapping[str, Any] | None) -> Location:
    name = strip_secrets(url)
    if url.lower().startswith(HTTP) or "::" in url.partition("://")[0] or "::" in name:
        raise ValueError(
            f"Cannot save to the URL {name}. Save to a folder and upload that, or name the bucket "
            "itself, as in s3://bucket/a.ome.zarr."
        )
    location = Location.parse(url.rstrip("/"), keep_refusals(options))
    if "/" not in location.address:
        raise ValueError(f"Cannot save to all of {name}. Add a name, as in {location}/a.ome.zarr.")
    return location


def keep_refusals(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return options for writing, where a refusal must not pass for an absent or deleted file."""
    return {key: value for key, value in (options or {}).items() if key != "forbidden_is_absent"}


@contextlib.contextmanager
def _connect(file: Location, is_new: bool = False) -> Iterator[Any]:
    """Yield the file system. With ``is_new``, make the file's folder if the system has folders."""
    transport: Any = file.transport
    with file.name_errors(), transport.request() as filesystem:
        # On an object store, this would create a mistyped bucket.
        if is_new and not filesystem.async_impl:
            filesystem.makedirs(file.parent.address, exist_ok=True)
        yield filesystem


def write_bytes(file: Location, content: bytes) -> None:
    with _connect(file, is_new=True) as filesystem:
        filesystem.pipe_file(file.address, content)


def upload(path: Path, file: Location, spare: Location) -> None:
    """Upload a file whole or not at all. Except in an object store, it goes to ``spare`` first."""
    with _connect(file, is_new=True) as filesystem:
        if filesystem.async_impl:
            size = max(_MIN_PART_BYTES, path.stat().st_size // _MAX_PARTS)
            parts = {"chunksize": size, "max_concurrency": 4} if "s3" in filesystem.protocol else {}
            filesystem.put_file(str(path), file.address, **parts)
        else:
            filesystem.makedirs(spare.parent.address, exist_ok=True)
            filesystem.put_file(str(path), spare.address)
            filesystem.mv(spare.address, file.address)


def copy(source: Location, file: Location) -> None:
    """Copy on the server, if it can."""
    with _connect(file, is_new=True) as filesystem:
        try:
            filesystem.cp_file(source.address, file.address)
        except NotImplementedError:
            with filesystem.open(source.address) as old, filesystem.open(file.address, "wb") as new:
                shutil.copyfileobj(old, new)


def delete(file: Location) -> None:
    # fsspec's rm would take brackets and stars in a name for a pattern.
    with contextlib.suppress(FileNotFoundError), _connect(file) as filesystem:
        filesystem.rm_file(file.address)


def is_file(file: Location) -> bool:
    with contextlib.suppress(FileNotFoundError), _connect(file) as filesystem:
        filesystem.invalidate_cache()
        return bool(filesystem.info(file.address)["type"] == "file")
    return False


def list_keys(folder: Location) -> list[str]:
    """Return the relative path of every file below ``folder``."""
    with _connect(folder) as filesystem:
        filesystem.invalidate_cache()
        paths = filesystem.find(folder.address)
    below = [path for path in paths if path.startswith(f"{folder.address}/")]
    return [path[len(folder.address) + 1 :] for path in below if not path.endswith("/")]


def visit_keys(
    action: Callable[[str], None], keys: list[str], threads: int, root_first: bool = False
) -> None:
    """Call ``action`` on the voxels' keys, and then on the metadata from the deepest upwards.

    A group thus opens only when all below it is there. ``root_first`` is the order for deleting.
    """
    stages: dict[int, list[str]] = {}
    for key in keys:
        is_metadata = key.rpartition("/")[2] in ROOT_FILES
        stages.setdefault(key.count("/") if is_metadata else 2**30, []).append(key)
    for depth in sorted(stages, reverse=not root_first):
        for_each(action, stages[depth], threads)


def empty_folder(folder: Location) -> None:
    """Delete all below ``folder`` except its mark, in such an order that no half store opens."""
    keys = [key for key in list_keys(folder) if key != UNFINISHED]
    visit_keys(lambda key: delete(folder.child(key)), keys, folder.transport.threads, True)
