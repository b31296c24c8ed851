"""Long work in two parts, on two cores. The split is fixed, so no result depends on the machine."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
lazy from concurrent.futures import Executor, ThreadPoolExecutor


@cache
def _pool() -> Executor:
    return ThreadPoolExecutor(1, "rlspi")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


@contextmanager
def _started[Second](work: Callable[[], Second]) -> Iterator[Callable[[], Second]]:
    """Gives a call for the result, which does the work itself if the spare thread has not begun."""
    try:
        later = _pool().submit(work)
    except RuntimeError:  # Python is shutting down, or may start no thread
        later = None
    if later is None:
        yield work
        return
    try:
        yield lambda: work() if later.cancel() else later.result()
    finally:
        if not later.cancel():
            later.exception()  # the work may not outlive what it uses


def both[First, Second](
    first: Callable[[], First], second: Callable[[], Second]
) -> tuple[First, Second]:
    """Each should release the GIL."""
    with _started(second) as result:
        return first(), result()


def in_halves[First, Second](
    work: Callable[[First], Second], items: Sequence[First]
) -> list[Second]:
    """`work` on each item, in order."""
    half = len(items) // 2
    one, other = both(lambda: [*map(work, items[:half])], lambda: [*map(work, items[half:])])
    return one + other


def any_in_halves[First](test: Callable[[First], bool], items: Sequence[First]) -> bool:
    """Whether it holds for any item. Once it does, no more are begun."""
    found: list[First] = []
    in_halves(lambda item: None if found or not test(item) else found.append(item), items)
    return bool(found)


def ahead[First](item: First | None, make: Callable[[], First | None]) -> Generator[First]:
    """`item` and what `make` gives after it, up to None. Each is made while the last is in use."""
    while item is not None:
        with _started(make) as result:
            yield item
            item = result()
