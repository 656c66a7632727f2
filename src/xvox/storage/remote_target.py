"""A `Target` in an object store, which cannot rename.

A new store is written in place, with its root metadata last. One that replaces another is first
completed beside it, and then copied over by the server. A single file is uploaded when finished.
"""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from xvox._compat.dask import is_scheduled_on_threads
from xvox.storage import bucket
from xvox.storage.bucket import ROOT_FILES, UNFINISHED
from xvox.storage.location import MAX_METADATA_BYTES, Location, get_builtin_error
from xvox.storage.staging import LEFTOVER, name_leftover, stage_write
from xvox.storage.target import Target, has_content

_SECONDS_BETWEEN_CHECKS = 1.0
_COMPANION_ENDINGS = (".json", ".bval", ".bvec", ".tsv")


@dataclass
class _Claim:
    """A save's mark in the folder that it fills. A later save to the same name takes it over."""

    folder: Location
    token: str
    checked_at: float = 0.0
    is_kept: bool = False

    def take(self) -> None:
        try:
            bucket.write_bytes(self.folder.child(UNFINISHED), self.token.encode())
        except FileNotFoundError:
            raise FileNotFoundError(
                f"Cannot save in {self.folder.parent}: there is no such bucket. Make it first."
            ) from None

    def is_held(self) -> bool:
        return self.folder.child(UNFINISHED).read_if_present(2**10) == self.token.encode()

    def require(self, seconds: float = 0) -> None:
        """Raise if the mark is lost. Skip the request if the last one was within ``seconds``."""
        if abs(time.time() - self.checked_at) >= seconds:
            if not self.is_held():
                raise OSError(
                    f"{self.folder} was taken over by another save, or a worker sees other storage "
                    "there. Run one save at a time, to storage that every worker reaches."
                )
            self.checked_at = time.time()

    def release(self) -> None:
        bucket.delete(self.folder.child(UNFINISHED))


@dataclass(frozen=True)
class RemoteTarget(Target):
    """``goal`` is the URL to save to, ``place`` is where files go, and ``spare`` is for staging.

    The inherited paths are in a temporary folder of the machine that called ``save``. There,
    ``destination`` stands for ``goal``, and a single file waits for its upload.
    """

    goal: Location
    place: Location
    spare: Location
    claim: _Claim
    is_on_cluster: bool

    @property
    def location(self) -> Location:
        return self.place

    @property
    def is_shared(self) -> bool:
        return not self.is_on_cluster

    def fetch_neighbours(self, stem: str) -> None:
        """Download the companions, and let an empty file stand for each other neighbour."""
        for name in self.goal.parent.list_once().files:
            if name.startswith(stem) and Path(name).name == name:
                file, is_small = self.goal.parent.child(name), name.endswith(_COMPANION_ENDINGS)
                content = file.read_if_present(MAX_METADATA_BYTES) if is_small else b""
                self.destination.with_name(name).write_bytes(content or b"")

    def child(self, key: str) -> Target:
        return replace(self, place=self.place.child(key))

    def scratch(self, name: str) -> Target:
        if self.is_on_cluster:
            return replace(self, place=self.spare.child(f"scratch/{name}"))
        return Target(self.destination, self.overwrite, self.staged, self.staged.scratch / name)

    def put(self, key: str, *pieces: bytes) -> None:
        if key:
            self.claim.require(0 if key in ROOT_FILES else _SECONDS_BETWEEN_CHECKS)
            bucket.write_bytes(self.place.child(key), b"".join(pieces))
        else:
            super().put(key, *pieces)

    def put_file(self, key: str, file: Path) -> None:
        if key:
            bucket.upload(file, self.place.child(key), self.spare.child(file.name))
            file.unlink()
        else:
            file.replace(self.staged.result)

    def remove(self, key: str = "") -> None:
        place = self.place.child(key) if key else self.place
        if bucket.is_file(place):
            bucket.delete(place)
        else:
            bucket.empty_folder(place)

    def commit(self, companions: Mapping[Path, bytes | None] | None = None) -> None:
        if self.staged.result.is_file():
            self._upload(companions or {})
        elif self.place.address != self.goal.address:
            self._replace_store()
        else:
            self.claim.is_kept = True
            self.claim.release()
        # The result is in place, so a failure to tidy up must not look like a failed save.
        with contextlib.suppress(OSError):
            for name in self.goal.parent.list_folder().folders:
                token = name.removesuffix(".partial")[-8:]
                if LEFTOVER.fullmatch(name) and name == _name_spare(self.goal, token):
                    _discard(self.goal.parent.child(name))

    def _upload(self, companions: Mapping[Path, bytes | None]) -> None:
        changed = {path.name: new for path, new in companions.items() if not has_content(path, new)}
        exists = bucket.is_file(self.goal)
        if exists and not self.overwrite:
            raise FileExistsError(f"{self.goal} appeared during the write. Pass overwrite=True.")
        # The old image goes first and the new one comes last, so neither has the other's sidecar.
        is_staged = exists and bool(changed)
        result, spare = self.spare.child("result"), self.spare.child("upload")
        with self._explain_interruption(result) if is_staged else contextlib.nullcontext():
            if is_staged:
                bucket.upload(self.staged.result, result, spare)
                self.claim.is_kept = True
                bucket.delete(self.goal)
            for name, content in changed.items():
                if content is None:
                    bucket.delete(self.goal.parent.child(name))
                else:
                    bucket.write_bytes(self.goal.parent.child(name), content)
            if is_staged:
                bucket.copy(result, self.goal)
            else:
                bucket.upload(self.staged.result, self.goal, spare)

    def _replace_store(self) -> None:
        keys = bucket.list_keys(self.place)
        self.claim.require()  # Whoever discards these files takes the mark first.
        own = _Claim(self.goal, self.claim.token)
        own.take()

        def copy(key: str) -> None:
            own.require(0 if key in ROOT_FILES else _SECONDS_BETWEEN_CHECKS)
            bucket.copy(self.place.child(key), self.goal.child(key))

        self.claim.is_kept = True
        with self._explain_interruption(self.place):
            bucket.empty_folder(self.goal)
            bucket.visit_keys(copy, keys, self.goal.transport.threads)
        own.release()

    @contextlib.contextmanager
    def _explain_interruption(self, result: Location) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self.claim.is_kept:
                raise
            raise get_builtin_error(error)(
                f"Cannot put {self.goal} in place ({error}). The finished result is kept at "
                f"{result}. Copy it from there, or save again."
            ) from error


@contextlib.contextmanager
def open_remote_target(goal: Location, overwrite: bool, is_in_place: bool) -> Iterator[Target]:
    """Yield a new target. ``is_in_place`` is for a store whose name has nothing worth keeping."""
    with tempfile.TemporaryDirectory(prefix="xvox-") as folder:
        destination = Path(folder).resolve() / goal.name
        with stage_write(destination) as staged:
            spare = goal.parent.child(_name_spare(goal, staged.token))
            claim = _Claim(goal if is_in_place else spare, staged.token)
            place = goal if is_in_place else spare.child("result")
            local = destination, overwrite, staged, staged.result
            is_on_cluster = not is_scheduled_on_threads()
            claim.take()
            try:
                if is_in_place:
                    bucket.empty_folder(goal)
                yield RemoteTarget(*local, goal, place, spare, claim, is_on_cluster)
            except BaseException as error:
                with contextlib.suppress(OSError):
                    _abandon(claim, spare, is_on_cluster)
                if isinstance(error, FileExistsError | ValueError) and len(error.args) == 1:
                    # Checks of a NIfTI's companions name the files that stand for them.
                    paths = f"{destination.parent}{os.sep}", goal.parent.child("").shown
                    error.args = (str(error).replace(*paths),)
                raise


def _abandon(claim: _Claim, spare: Location, is_on_cluster: bool) -> None:
    if claim.is_kept:
        return
    if claim.folder is not spare and claim.is_held():
        bucket.empty_folder(claim.folder)
        # Workers may still be writing, and the mark lets the next save clear what they leave.
        if not is_on_cluster:
            claim.release()
    _discard(spare)


def _name_spare(goal: Location, token: str) -> str:
    return name_leftover(Path(goal.name), token, "partial").name


def _discard(spare: Location) -> None:
    bucket.delete(spare.child(UNFINISHED))
    bucket.empty_folder(spare)
