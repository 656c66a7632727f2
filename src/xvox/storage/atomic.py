"""Write a file or a folder so that a failure at any moment leaves the old one whole."""

import contextlib
import ctypes
import glob
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_AT_FDCWD, _EXCHANGE = -100, 2


class Draft(NamedTuple):
    """``result`` does not exist yet. ``scratch`` is an empty folder on the same disk."""

    result: Path
    scratch: Path

    @property
    def sidecar(self) -> Path:
        return self.result.with_name("sidecar")


@contextlib.contextmanager
def replacing(target: Path, overwrite: bool, sidecar: Path | None = None) -> Iterator[Draft]:
    """What the block leaves at the draft's ``result`` takes the place of ``target``.

    The file ``sidecar`` is replaced with it, or removed if the draft has none.
    """
    _remove_abandoned(target)
    folder = _draft_folder(target)
    draft = Draft(folder / "result", folder / "scratch")
    draft.scratch.mkdir(parents=True)
    try:
        # Held until the process ends, however it does, which tells a live draft from a dead one.
        with (folder / "claim").open("w") as claim:
            if _lock(claim.fileno()):
                (folder / "claim").rename(folder / "lock")
            yield draft
            if sidecar is None:
                _put_in_place(draft.result, target, overwrite)
            else:
                _put_both_in_place(draft, target, sidecar, overwrite)
    finally:
        remove(folder)


def _put_both_in_place(draft: Draft, target: Path, sidecar: Path, overwrite: bool) -> None:
    """The sidecar goes first, so that the new target is never there without it."""
    if not overwrite and (taken := [path for path in (target, sidecar) if path.exists()]):
        raise FileExistsError(f"{taken[0]} appeared during the write. Pass overwrite=True.")
    old, is_new = _draft_folder(sidecar).with_suffix(".old"), draft.sidecar.exists()
    # Ahead of the renames, so that nothing slow comes between them.
    for new in (draft.result, draft.sidecar) if target.exists() else ():
        _flush(new)
    try:
        if os.path.lexists(sidecar):
            sidecar.rename(old)
        if is_new:
            shutil.move(draft.sidecar, sidecar)
        draft.result.replace(target)
    finally:
        if not draft.result.exists():
            old.unlink(missing_ok=True)
        elif os.path.lexists(old):
            old.replace(sidecar)
        elif is_new and not draft.sidecar.exists():
            sidecar.unlink()


def _draft_folder(target: Path) -> Path:
    return target.with_name(f"{target.name}.{uuid.uuid4().hex[:8]}.partial")


def _put_in_place(new: Path, target: Path, overwrite: bool) -> None:
    if not target.exists():
        new.rename(target)
        return
    if not overwrite:
        raise FileExistsError(f"{target} appeared during the write. Pass overwrite=True.")
    _flush(new)
    if new.is_file() and target.is_file():
        new.replace(target)
    elif not _exchange(new, target):
        old = _draft_folder(target).with_suffix(".old")
        target.rename(old)
        try:
            new.rename(target)
        except BaseException:
            old.rename(target)
            raise
        remove(old)


def _flush(path: Path) -> None:
    """The old content goes only when the new would outlast a power cut."""
    for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
        with file.open("rb+") as handle:
            os.fsync(handle.fileno())


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, where the system and the disk can."""
    if sys.platform == "win32":
        return False
    system, paths = ctypes.CDLL(None), (os.fsencode(first), os.fsencode(second))
    if hasattr(system, "renameat2"):
        return not system.renameat2(_AT_FDCWD, paths[0], _AT_FDCWD, paths[1], _EXCHANGE)
    return hasattr(system, "renamex_np") and not system.renamex_np(*paths, _EXCHANGE)


def _lock(descriptor: int) -> bool:
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _remove_abandoned(target: Path) -> None:
    for lock in target.parent.glob(f"{glob.escape(target.name)}.{'[0-9a-f]' * 8}.partial/lock"):
        with contextlib.suppress(OSError), lock.open("r+") as claim:
            if _lock(claim.fileno()):
                # Renamed first: were its writer alive on another machine, it must fail outright.
                remove(lock.parent.rename(_draft_folder(target)))


def remove(path: Path) -> None:
    """Metadata goes before the chunks under it, so that no half store is left that opens."""
    if path.is_file():
        path.unlink()
    folders = []
    for folder, inner, files in os.walk(path):
        folders.append(Path(folder))
        links = [name for name in inner if Path(folder, name).is_symlink()]
        for name in (*files, *links):
            if Path(folder, name) != path / "lock":
                with contextlib.suppress(OSError):
                    Path(folder, name).unlink()
    for empty in reversed(folders):
        with contextlib.suppress(OSError):
            if empty == path:
                (path / "lock").unlink(missing_ok=True)
            empty.rmdir()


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
    temporary.replace(target)
