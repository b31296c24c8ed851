"""The kernel for difference equations, against SciPy's filters and NumPy's least squares."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.signal import lfilter

from rlspi._ext.armax import Equation, lagged


def twin(signals, spans, blocks, theta, memory):
    """The errors, with the best start for 1 / C in each span."""
    c, found = np.r_[1, theta[-memory:]], []
    for start, stop in spans:
        columns = [
            signals[i, start - lag : stop - lag]
            for i, first, count in blocks
            for lag in range(first, first + count)
        ]
        errors = lfilter([1], c, np.r_[1, -theta[:-memory]] @ columns)
        starts = lfilter([1], c, np.eye(memory, stop - start)).T
        found.append(errors - starts @ np.linalg.lstsq(starts, errors)[0])
    return np.concatenate(found)


def random_equation(seed):
    rng = np.random.default_rng(seed)
    order, delay, memory = rng.integers(1, 5), rng.integers(6), int(rng.integers(1, 5))
    blocks = np.array([(0, 0, 1 + order), (1, 1 + delay, order), (2, 1, 1)])
    ends = 10 + np.cumsum(rng.integers(12, 70, 3))
    theta = np.r_[rng.normal(size=2 * order + 1), np.poly(rng.uniform(-0.8, 0.8, memory))[1:]]
    return (
        rng.normal(size=(3, ends[-1])),
        np.c_[np.r_[10, ends[:-1] + 2], ends],
        blocks,
        theta,
        memory,
    )


@given(st.integers(0, 10**6))
def test_the_errors_are_those_of_the_best_start(seed):
    *layout, theta, memory = given = random_equation(seed)
    assert_allclose(Equation(*layout, memory).residuals(theta), twin(*given), atol=1e-8)


@given(st.integers(0, 10**6))
def test_the_gradient_agrees_with_differences(seed):
    *layout, theta, memory = random_equation(seed)
    gradient = -2 * Equation(*layout, memory).linearised(theta)[1:, 0]
    along = 1e-6 * np.random.default_rng(seed).normal(size=len(theta))
    higher, lower = (np.square(twin(*layout, theta + way, memory)).sum() for way in (along, -along))
    assert gradient @ along == pytest.approx((higher - lower) / 2, rel=1e-4)


def test_a_fit_finds_a_root_of_c_on_the_unit_circle():
    rng = np.random.default_rng(0)
    u = rng.normal(size=400).repeat(10)
    y = lfilter([0, 0, 0.3], [1, -0.9], u) + 0.1 * rng.normal(size=4000)
    equation = Equation(np.diff([y, u]), np.array([[5, 3999]]), np.array([(0, 0, 2), (1, 2, 1)]), 2)
    loss, theta, _ = equation.fit(np.r_[0, 0, np.poly([0.5, 0.5])[1:]], 50, 1e-7, 1e-12)
    assert_allclose(theta[:2], [0.9, 0.3], atol=0.002)
    assert_allclose(np.sort(abs(np.roots(np.r_[1, theta[2:]]))), [0.9, 1], atol=0.02)
    assert loss / 4000 == pytest.approx(0.01, rel=0.05)


def test_an_unstable_start_or_a_dead_signal_leaves_the_fit_finite():
    signals = np.array([np.random.default_rng(0).normal(size=99), np.zeros(99)])
    equation = Equation(signals, np.array([[3, 99]]), np.array([(0, 0, 2), (1, 1, 2)]), 1)
    loss, theta, _ = equation.fit(np.array([0, 0, 0, -1.5]), 20, 1e-6, 1e-12)
    assert loss < np.square(signals).sum()
    assert abs(theta[-1]) < 1
    assert not theta[1:3].any()


def test_a_lag_starts_at_rest():
    signals = 3 + np.random.default_rng(0).normal(size=(50, 2))
    expected = signals[0] + lfilter([0.2], [1, -0.8], signals - signals[0], axis=0)
    assert_allclose(lagged(signals, np.array([1, -0.8])), expected)
