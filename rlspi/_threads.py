"""Long work in two parts, on two cores. The split is fixed, so no result depends on the machine."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


def both(first: Callable[[], Result], second: Callable[[], Result]) -> tuple[Result, Result]:
    """Each should release the GIL."""
    from concurrent.futures import ThreadPoolExecutor  # slow to import, and seldom needed

    with ThreadPoolExecutor(1) as pool:
        later = pool.submit(second)
        return first(), later.result()
