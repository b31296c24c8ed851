"""The spare thread changes no result, and nothing waits on it for ever."""

import multiprocessing
import threading
import time

import pytest

from rlspi._threads import ahead, both, in_halves


def squares():
    return in_halves(lambda k: sum(both(lambda: k * k - 1, lambda: 1)), range(5))


def test_work_within_work_and_after_a_fork_is_done_in_order():
    assert squares() == [0, 1, 4, 9, 16]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(uses_two_threads).get(10)


def uses_two_threads():
    began = threading.Event()
    return both(lambda: began.wait(5), began.set)[0]


def test_a_failure_in_one_half_waits_for_the_other():
    began, done = threading.Event(), []

    def fails():
        began.wait(5)
        raise KeyError

    with pytest.raises(KeyError):
        both(fails, lambda: (began.set(), time.sleep(0.05), done.append(1)))
    assert done == [1]


def test_an_error_in_reading_ahead_comes_after_the_items_before_it():
    source = (1 / k for k in (2, 4, 0))
    items = ahead(1.0, lambda: next(source))
    assert [next(items) for _ in range(3)] == [1, 0.5, 0.25]
    with pytest.raises(ZeroDivisionError):
        next(items)
