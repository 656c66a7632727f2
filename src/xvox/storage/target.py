"""Put a saved volume in its place, so that a failure at any moment leaves the old one whole."""

import contextlib
import ctypes
import errno
import os
import shutil
import sys
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from xvox.storage.staging import (
    StagedWrite,
    drafting,
    find_leftovers,
    flush,
    is_blocked,
    name_leftover,
    remove,
    retry,
)

__all__ = ["has_content", "remove", "replacing", "write_file"]

_AT_FDCWD, _EXCHANGE = -100, 2


@contextlib.contextmanager
def replacing(
    target: Path, overwrite: bool, companions: Mapping[Path, bytes | None] | None = None
) -> Iterator[StagedWrite]:
    """What the block leaves at the draft's ``result`` takes the place of ``target``.

    The files ``companions`` get their new content with it, or are removed if that is None.
    """
    companions = companions or {}
    with drafting(target) as draft:
        yield draft
        changed = {path: new for path, new in companions.items() if not has_content(path, new)}
        if not overwrite and (taken := next(filter(Path.exists, (target, *changed)), None)):
            raise FileExistsError(f"{taken} appeared during the write. Pass overwrite=True.")
        drafts = {}
        for path, content in changed.items():
            if content is not None:
                drafts[path] = draft.result.with_name(path.name)
                drafts[path].write_bytes(content)
        try:
            _put_in_place(draft, target, drafts, list(filter(os.path.lexists, changed)))
        except OSError as error:
            if not is_blocked(error):
                raise
            draft.keep()
            raise PermissionError(_explain_block(draft, target, drafts, error)) from error
    if overwrite:
        _remove_replaced(target, [target, *companions])


def has_content(path: Path, content: bytes | None) -> bool:
    """None stands for no file."""
    if content is None:
        return not os.path.lexists(path)
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content


def _put_in_place(
    draft: StagedWrite, target: Path, drafts: Mapping[Path, Path], outdated: list[Path]
) -> None:
    """``drafts`` are the new companions by their place, and ``outdated`` those that must go."""
    if target.exists():
        for new in (draft.result, *drafts.values()):
            flush(new)
        if not (drafts or outdated):
            if draft.result.is_file() and target.is_file():
                retry(draft.result.replace, target)
                return
            if _exchange(draft.result, target):
                return
        # The target leaves first and returns last, so it is never beside another's companions.
        outdated = [target, *outdated]
    moves = [(path, name_leftover(path, draft.token, "old")) for path in outdated]
    moves += [*((new, path) for path, new in drafts.items()), (draft.result, target)]
    try:
        for source, destination in moves:
            _move(source, destination)
    except BaseException:
        for source, destination in reversed(moves):
            if os.path.lexists(destination) and not os.path.lexists(source):
                _move(destination, source)
        raise


def _move(source: Path, destination: Path) -> None:
    try:
        retry(source.rename, destination)
    except OSError as error:
        # Companions lie beside a link, which may lead to another disk.
        if error.errno != errno.EXDEV:
            raise
        shutil.move(source, destination)


def _explain_block(
    draft: StagedWrite, target: Path, drafts: Mapping[Path, Path], error: OSError
) -> str:
    old = name_leftover(target, draft.token, "old")
    others = ", ".join(new.name for new in drafts.values() if new.exists())
    return (
        f"Cannot put {target} in place ({error.strerror or error}): another program may have it "
        f"open. The finished result is kept at {draft.result}{others and f', beside {others}'}. "
        "Close that program, and then move the result."
    ) + (f" The old one is at {old}." if old.exists() else "")


def _remove_replaced(target: Path, paths: list[Path]) -> None:
    """Remove what this save set aside, and what killed ones did. A live one may need its own."""
    for folder in {path.parent for path in paths}:
        names = [path.name for path in paths if path.parent == folder]
        for old, token in find_leftovers(folder, names, "old"):
            if not name_leftover(target, token, "partial").exists():
                remove(old)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, where the system and the disk can."""
    if sys.platform == "win32":
        return False
    system, paths = ctypes.CDLL(None), (os.fsencode(first), os.fsencode(second))
    if hasattr(system, "renameat2"):
        return not system.renameat2(_AT_FDCWD, paths[0], _AT_FDCWD, paths[1], _EXCHANGE)
    return hasattr(system, "renamex_np") and not system.renamex_np(*paths, _EXCHANGE)


def write_file(target: Path, scratch: Path, pieces: list[bytes]) -> None:
    """For workers, any of which may die, or repeat another's task."""
    temporary = scratch / uuid.uuid4().hex
    try:
        with temporary.open("wb") as file:
            file.writelines(pieces)
    except FileNotFoundError:
        raise OSError(
            f"{scratch.parent} is not there. On a cluster, every worker must see the target's "
            "folder under the same path."
        ) from None
    target.parent.mkdir(parents=True, exist_ok=True)
    retry(temporary.replace, target)
