"""Find the images below a URL that can be listed, as `discovery` does in local folders."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from xvox.formats.discovery import Entry, _is_store, _list_entries, _list_visible
from xvox.storage.bucket import UNFINISHED
from xvox.storage.location import Location


def search_bucket(url: str, storage_options: Mapping[str, Any]) -> Iterator[Entry]:
    """Yield the URL itself unless it is a folder. A store's own files are never listed."""
    try:
        top = Location.parse(url, storage_options)
    except (ImportError, OSError, TypeError, ValueError):
        top = None  # The error recurs when the entry is checked, and is reported then.
    # Entries are opened by their shown names, which lack a URL's password and a chain's order.
    if top is None or top.shown != url or "::" in url or not top.is_folder:
        yield Entry(url)
        return
    waiting = [top]
    while waiting:
        folder = waiting.pop()
        try:
            if _is_store(folder) or folder.has(UNFINISHED):
                yield Entry(folder.shown.rstrip("/"))
                continue
            folders, files = _list_visible(folder)
        except OSError as error:
            yield Entry(folder.shown, fault=f"It cannot be listed: {error}")
            continue
        for entry in _list_entries(folder, files):
            # The final slash marks a folder, whatever its name.
            name = "" if entry.source == folder.shown else Path(entry.source).name
            yield replace(entry, source=folder.child(name).shown)
        waiting += map(folder.child, reversed(folders))
