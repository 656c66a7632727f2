"""Write a folder so that a failure leaves the old one whole."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing_folder(target: Path) -> Iterator[Path]:
    """Yield an empty folder beside ``target``, which takes its place if the block succeeds."""
    tag = uuid.uuid4().hex[:8]
    draft = target.with_name(f"{target.name}.{tag}.partial")
    old = target.with_name(f"{target.name}.{tag}.old")
    draft.mkdir(parents=True)
    try:
        yield draft
        # No portable call swaps two folders, so the old one steps aside between two renames.
        if target.exists():
            target.rename(old)
        draft.rename(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        shutil.rmtree(draft, ignore_errors=True)
    shutil.rmtree(old, ignore_errors=True)
