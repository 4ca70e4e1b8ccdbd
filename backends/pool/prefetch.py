"""A map over an executor, with bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future


def map_with_prefetch[T, R](
    submit: Callable[[T], Future[R]], items: Iterable[T], prefetch_count: int
) -> Iterator[R]:
    """Like `Executor.map`, but reading only a few items ahead."""
    pending: deque[Future[R]] = deque()
    for item in items:
        pending.append(submit(item))
        if len(pending) > prefetch_count:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
