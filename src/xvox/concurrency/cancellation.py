"""Work that can be called off from another thread, down to its open requests."""

import contextlib
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from xvox.concurrency.pools import pool

T = TypeVar("T")

_CHECKS_AT_ONCE = 8


class Cancelled(BaseException):
    """Not an Exception, so that nothing takes it for a failed read."""


@dataclass
class _LastChecks:
    checks: dict[Hashable, Callable[[], object]] = field(default_factory=dict)
    is_open: bool = True


class CancelScope:
    def __init__(self, is_for_view: bool = False) -> None:
        self.called_off: Future[None] = Future()
        parent = _CURRENT.get()
        self.last_checks: _LastChecks | None = parent.last_checks if parent else None
        self.is_for_view: bool = is_for_view or (parent is not None and parent.is_for_view)

    def cancel(self, *_: object) -> None:
        with contextlib.suppress(InvalidStateError):
            self.called_off.set_result(None)

    def run(self, func: Callable[..., T], *arguments: Any) -> T:
        if self.called_off.done():
            raise Cancelled
        token = _CURRENT.set(self)
        try:
            return func(*arguments)
        finally:
            _CURRENT.reset(token)


_CURRENT: ContextVar[CancelScope | None] = ContextVar("errand", default=None)


def result_of(future: "Future[T]") -> T:
    """Wait for ``future``, unless this thread's errand is called off first."""
    if errand := _CURRENT.get():
        either: list[Future[Any]] = [future, errand.called_off]
        wait(either, return_when=FIRST_COMPLETED)
        if not future.done():
            raise Cancelled
    return future.result()


@contextlib.contextmanager
def checking_last() -> Iterator[None]:
    """Run the checks that reads postpone within the block once, side by side, at its end."""
    errand, last = CancelScope(), _LastChecks()
    if parent := _CURRENT.get():
        parent.called_off.add_done_callback(errand.cancel)
    errand.last_checks, token = last, _CURRENT.set(errand)
    try:
        yield
    finally:
        _CURRENT.reset(token)
        last.is_open = False
    for_each(lambda check: check(), list(last.checks.values()), _CHECKS_AT_ONCE)


def is_for_view() -> bool:
    """Return whether this thread reads the blocks of a picture."""
    errand = _CURRENT.get()
    return errand is not None and errand.is_for_view


def postpone(name: Hashable, check: Callable[[], object]) -> bool:
    """Leave ``check`` to the enclosing `checking_last`. Return False if there is none."""
    last = errand.last_checks if (errand := _CURRENT.get()) else None
    if last is None:
        return False
    last.checks[name] = check
    return last.is_open


def for_each(func: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    """Call ``func`` on up to ``threads`` items at a time. The first failure stops the rest."""
    queue, errand, errors = deque(items), CancelScope(), list[BaseException]()
    if parent := _CURRENT.get():
        parent.called_off.add_done_callback(errand.cancel)

    def work() -> None:
        while not errors:
            try:
                item = queue.popleft()
            except IndexError:
                return
            try:
                errand.run(func, item)
            except BaseException as error:
                errors.append(error)
                errand.cancel()

    helpers = [pool("read", threads).submit(work) for _ in range(min(threads, len(queue)) - 1)]
    try:
        # The caller works too, so a busy pool can delay this but never block it.
        work()
        wait([helper for helper in helpers if not helper.cancel()])
    finally:
        errand.cancel()
    if errors:
        raise errors[0]
