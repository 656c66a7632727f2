"""Work that can be called off from another thread, down to its open requests."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextvars import ContextVar
from typing import Any, TypeVar

from xvox.flow.process import pool

T = TypeVar("T")


class CalledOff(BaseException):
    """Not an Exception, so that nothing takes it for a failed read."""


class Errand:
    def __init__(self) -> None:
        self.called_off: Future[None] = Future()

    def cancel(self, *_: object) -> None:
        with contextlib.suppress(InvalidStateError):
            self.called_off.set_result(None)

    def run(self, func: Callable[..., T], *arguments: Any) -> T:
        if self.called_off.done():
            raise CalledOff
        token = _CURRENT.set(self)
        try:
            return func(*arguments)
        finally:
            _CURRENT.reset(token)


_CURRENT: ContextVar[Errand | None] = ContextVar("errand", default=None)


def result_of(future: "Future[T]") -> T:
    """Wait for ``future``, unless this thread's errand is called off first."""
    if errand := _CURRENT.get():
        either: list[Future[Any]] = [future, errand.called_off]
        wait(either, return_when=FIRST_COMPLETED)
        if not future.done():
            raise CalledOff
    return future.result()


def for_each(func: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    """Call ``func`` on up to ``threads`` items at a time. The first failure stops the rest."""
    queue, errand, errors = deque(items), Errand(), list[BaseException]()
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
