"""Cancel work from another thread, down to its open requests.

Work runs inside a `CancelScope`. Once the scope is cancelled, `wait_for` and `for_each` raise
`Cancelled` inside it. A scope also tells the storage layer which checks it may postpone.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from xvox.concurrency.pools import get_pool

T = TypeVar("T")
R = TypeVar("R")

_CHECK_THREADS = 8


class Cancelled(BaseException):
    """The work was cancelled. This is no Exception, so no handler takes it for a failed read."""


@dataclass
class _PostponedChecks:
    checks: dict[Hashable, Callable[[], object]] = field(default_factory=dict)
    is_open: bool = True


class CancelScope:
    def __init__(self, is_for_view: bool = False) -> None:
        self.cancelled: Future[None] = Future()
        parent = _CURRENT.get()
        self.postponed: _PostponedChecks | None = parent.postponed if parent else None
        self.is_for_view: bool = is_for_view or (parent is not None and parent.is_for_view)
        self.view_cache: Any = parent.view_cache if parent else None

    def cancel(self, *_: object) -> None:
        with contextlib.suppress(InvalidStateError):
            self.cancelled.set_result(None)

    def run(self, func: Callable[..., T], *arguments: Any) -> T:
        if self.cancelled.done():
            raise Cancelled
        token = _CURRENT.set(self)
        try:
            return func(*arguments)
        finally:
            _CURRENT.reset(token)


_CURRENT: ContextVar[CancelScope | None] = ContextVar("cancel_scope", default=None)


def _make_child_scope() -> CancelScope:
    scope = CancelScope()
    if parent := _CURRENT.get():
        parent.cancelled.add_done_callback(scope.cancel)
    return scope


def wait_for(future: Future[T]) -> T:
    """Wait for ``future``, unless this thread's scope is cancelled first."""
    if (scope := _CURRENT.get()) and not future.done():
        either: list[Future[Any]] = [future, scope.cancelled]
        wait(either, return_when=FIRST_COMPLETED)
        if not future.done():
            raise Cancelled
    return future.result()


def for_each(func: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    """Call ``func`` on up to ``threads`` items at a time. The first failure stops the rest."""
    queue = deque(items)
    scope = _make_child_scope()
    errors: list[BaseException] = []

    def work() -> None:
        while not errors:
            try:
                item = queue.popleft()
            except IndexError:
                return
            try:
                scope.run(func, item)
            except BaseException as error:
                errors.append(error)
                scope.cancel()

    workers = [get_pool("read", threads).submit(work) for _ in range(min(threads, len(queue)) - 1)]
    try:
        # The caller works too, so a busy pool can delay this but never block it.
        work()
        wait([worker for worker in workers if not worker.cancel()])
    finally:
        scope.cancel()
    if errors:
        raise errors[0]


def map_each(func: Callable[[T], R], items: Iterable[T], threads: int) -> list[R]:
    """Like `for_each`, but return the results in the order of the items."""
    listed, results = list(items), dict[int, R]()

    def call(number: int) -> None:
        results[number] = func(listed[number])

    for_each(call, range(len(listed)), threads)
    return [results[number] for number in range(len(listed))]


@contextlib.contextmanager
def collect_checks() -> Iterator[None]:
    """Collect the checks that reads `postpone`, and run each once, in parallel, at the end."""
    scope = _make_child_scope()
    scope.postponed = postponed = _PostponedChecks()
    token = _CURRENT.set(scope)
    try:
        yield
    finally:
        _CURRENT.reset(token)
        postponed.is_open = False
    for_each(lambda check: check(), list(postponed.checks.values()), _CHECK_THREADS)


def postpone(name: Hashable, check: Callable[[], object]) -> bool:
    """Leave ``check`` to the enclosing `collect_checks`. Return False if there is none."""
    scope = _CURRENT.get()
    if scope is None or scope.postponed is None:
        return False
    scope.postponed.checks[name] = check
    return scope.postponed.is_open


def is_for_view() -> bool:
    """Return whether this thread reads the blocks of a picture."""
    scope = _CURRENT.get()
    return scope is not None and scope.is_for_view


def get_view_cache() -> Any:
    """Return the `SharedCache` of the view whose blocks this thread reads, or None."""
    scope = _CURRENT.get()
    return scope and scope.view_cache
