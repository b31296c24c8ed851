"""Run a kernel in pieces short enough for Ctrl-C and a progress bar."""

from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter

lazy from tqdm import tqdm

CHUNK_SECONDS = 0.02
BAR_AFTER_SECONDS = 0.5


def in_chunks(advance: Callable[[int], int], total: int, progress: bool) -> None:
    """Call `advance(most)`, which returns how many steps it took, until they add up to `total`."""
    done, size, bar = 0, 1, None
    began = before = perf_counter()
    with ExitStack() as stack:
        while done < total:
            taken = advance(min(size, total - done))
            done, now = done + taken, perf_counter()
            size = max(1, min(16 * size, int(taken * CHUNK_SECONDS / (now - before + 1e-9))))
            before = now
            if bar is not None:
                bar.update(taken)
            elif progress and now - began > BAR_AFTER_SECONDS:
                # disable=None shows the bar on a terminal only.
                bar = tqdm(total=total, initial=done, unit="step", leave=False, disable=None)
                stack.enter_context(bar)
