"""Download the upstream suite's images from their public S3 mirror. A second run resumes."""

import argparse
import http.client
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote, urlencode
from urllib.request import urlopen
from xml.etree import ElementTree

from conformance import manifests

MIRROR = "https://ome-zarr-rfc4.s3.filebase.io"
TIMEOUT_SECONDS = 60


def listing(bucket: str, prefix: str) -> Iterator[tuple[str, int]]:
    """The key and size of each file, from the pages of S3's ListObjectsV2."""
    query, seen = {"list-type": "2", "prefix": prefix}, set()
    while True:
        page = _page(f"{bucket}/?{urlencode(query)}")
        for entry in page.iterfind("{*}Contents"):
            if not (key := entry.findtext("{*}Key", "")).endswith("/"):
                yield key, int(entry.findtext("{*}Size", ""))
        if page.findtext("{*}IsTruncated") != "true":
            return
        token = page.findtext("{*}NextContinuationToken")
        if not token or token in seen:
            raise ValueError("its listing stops short and names no new page")
        seen.add(token)
        query["continuation-token"] = token


def _page(url: str) -> ElementTree.Element:
    with urlopen(url, timeout=TIMEOUT_SECONDS) as reply:
        try:
            return ElementTree.parse(reply).getroot()
        except ElementTree.ParseError as error:
            raise ValueError("its answer is not the listing of an S3 bucket") from error


def _target(folder: Path, key: str) -> Path:
    target = (folder / key).resolve()
    if folder.resolve() not in target.parents:
        raise ValueError(f"it lists {key!r}, which would lie outside {folder}")
    return target


def _download(url: str, target: Path, size: int) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.part")
    try:
        with urlopen(url, timeout=TIMEOUT_SECONDS) as reply, partial.open("wb") as file:
            shutil.copyfileobj(reply, file)
        if (received := partial.stat().st_size) != size:
            raise OSError(f"{received} bytes came, of {size} listed")
        partial.replace(target)
    except (OSError, http.client.HTTPException) as error:
        raise OSError(f"{url}: {error}. Run this again to resume") from error
    finally:
        partial.unlink(missing_ok=True)


def fetch(bucket: str, folder: Path, prefix: str = "") -> tuple[int, int]:
    """The number of files downloaded, and of those that were here at their listed size."""
    if manifests.origin_of(folder) != "supplied":
        raise ValueError(f"{folder} holds generated files; choose another folder for real ones")
    files = [(key, _target(folder, key), size) for key, size in listing(bucket, prefix)]
    if not files:
        raise ValueError(f"it lists no file that starts with {prefix!r}")
    due = [(key, to, size) for key, to, size in files if not _is_here(to, size)]
    for number, (key, target, size) in enumerate(due, 1):
        print(f"{number}/{len(due)} {key!r}", file=sys.stderr)
        _download(f"{bucket}/{quote(key)}", target, size)
    return len(due), len(files) - len(due)


def _is_here(target: Path, size: int) -> bool:
    return target.is_file() and target.stat().st_size == size


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance.fetch", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=manifests.HERE / "data/upstream")
    parser.add_argument("--url", default=MIRROR, help="the bucket (default: %(default)s)")
    parser.add_argument("--prefix", default="", help="only keys that start so, such as nifti/")
    options = parser.parse_args(argv)
    try:
        new, kept = fetch(options.url.rstrip("/"), options.folder, options.prefix)
    except (OSError, ValueError, http.client.HTTPException) as error:
        print(f"error: cannot fetch from {options.url}: {error}.", file=sys.stderr)
        return 1
    print(f"{options.folder}: {new} downloaded, {kept} already here")
    return 0


if __name__ == "__main__":
    sys.exit(main())
