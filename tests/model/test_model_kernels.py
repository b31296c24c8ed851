"""The kernels of models and of their closed loops, against NumPy, SciPy and finite differences."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import rlspi
from rlspi._ext.doubling import radius
from rlspi._ext.gram import extent, products
from rlspi._ext.innovations import start_up
from rlspi._riccati import lyapunov, solve_riccati
from rlspi.data.segments import Segments
from rlspi.design.regulation import Regulation
from rlspi.design.search import Search
from rlspi.model.system import System
from rlspi.model.terms import OPEN, Terms, monomials
from rlspi.model.validation import strays

seeds = st.integers(0, 10**6)


def random_system(rng, n, p, m):
    ramps = Terms(np.eye(n + m + 2, dtype=np.intp)[[n + m]] * 2, np.array([[0, 0.1, OPEN]]))
    terms = Terms.union(n + m, (monomials(n + m, 2), np.arange(n + m)), (ramps, np.arange(n + m)))[
        0
    ]
    weights = 0.05 * rng.normal(size=(n, len(terms))) - 0.3 * np.eye(n, len(terms), 1)
    reach, beyond = np.outer([-0.4, 0.4], np.ones(n + m)), 0.05 * rng.normal(size=(n, n + m))
    return System(
        terms, weights, 0.1 * rng.normal(size=(n, p)), np.zeros(m, int), reach, beyond, np.ones(p)
    )


@pytest.mark.parametrize(("n", "p", "m"), [(1, 1, 1), (3, 2, 1), (4, 1, 2)])
def test_the_observer_follows_its_equations_and_its_slopes_are_right(n, p, m):
    rng = np.random.default_rng(n)
    system, spans = random_system(rng, n, p, m), np.array([[0, 9], [9, 20]])
    y, u, first = (rng.uniform(-0.6, 0.6, shape) for shape in ((20, p), (20, m), (2, n)))
    more = 0.1 * rng.normal(size=(3, n, p))
    states, errors, used = system.observer(more).run(y, u, spans, first)
    assert_array_equal(errors, y - states[:, :p])
    for t in range(9, 19):
        z = np.r_[states[t], u[t]]
        inside = z.clip(*system.reach)
        lifted = np.r_[inside, max(inside[0] - 0.1, 0), 1]
        phi = np.r_[1, z, (lifted ** system.terms.exponents[1 + n + m :]).prod(1)]
        change = system.weights @ phi + system.beyond @ (z - inside)
        change += (system.gain + more[min(t - 9, 2)]) @ (y[t] - z[:p])
        assert_allclose(states[t + 1], states[t] + change, atol=1e-14)

    both, size = np.hstack([system.weights, system.gain]), len(system.terms)
    given = errors, u, spans, states, used.view(np.uint8), np.ones((20, p))
    given += tuple(np.ascontiguousarray(both.nonzero()))
    columns = []
    for step in 1e-6 * np.eye(both.size).reshape(-1, *both.shape):
        above, below = (
            replace(system, weights=w[:, :size], gain=w[:, size:]).run(y, u, spans, first, more)
            for w in (both + step, both - step)
        )
        columns.append((above - below)[:, :p] / 2e-6)
    jacobian = np.stack([*columns, errors], -1)
    each = np.einsum("tki,tkj->tij", jacobian, jacobian)
    slopes = system.observer(more).slopes
    assert_allclose(slopes(*given, 1, None, 0, 20)[0], each.sum(0), atol=1e-7)
    gram, squares, pulls = slopes(*given, 1, np.arange(20) // 10, 5, 17)
    assert_allclose(gram, each[5:17].sum(0), atol=1e-7)
    assert_allclose(pulls, [each[5:10, -1].sum(0), each[10:17, -1].sum(0)], atol=1e-7)
    assert_allclose(squares, gram.diagonal())
    some, squares, pulls = slopes(*given, 0.5, None, 0, 20)
    assert_allclose([squares, *pulls], [each.sum(0).diagonal(), each.sum(0)[-1]], atol=1e-7)
    assert 0.1 < some.trace() / squares.sum() < 0.9


@given(seeds)
def test_the_observer_starts_up_as_a_kalman_filter_does(seed):
    rng, n = np.random.default_rng(seed), 1 + seed % 5
    p = rng.integers(1, n + 1)
    loop, size = rng.normal(size=(n, n)), rng.uniform(0.01, 1, p)
    loop /= 1.1 * radius(loop)
    covariance, (more, wider) = 0.25 * np.eye(n), start_up(loop, size, 0.5, 9)
    for t in range(8):
        variance = covariance[:p, :p] + np.diag(size**2)
        gain = covariance[:, :p] @ np.linalg.inv(variance)
        assert_allclose(more[t], loop @ gain, atol=1e-8)
        assert_allclose(wider[t], np.sqrt(variance.diagonal()) / size)
        covariance = loop @ (covariance - gain @ covariance[:p]) @ loop.T
    assert not more[-1].any()


@pytest.mark.parametrize(("count", "width"), [(1, 1), (31, 2), (97, 7), (200, 26), (5000, 90)])
def test_sums_of_products_agree_with_numpy(count, width):
    rng = np.random.default_rng(count)
    a, b, weights = rng.normal(size=(count, width)), rng.random((count, 3)), rng.random(count)
    rows, terms = rng.permutation(count), monomials(3, 2)
    whole = weights[:, None] * np.c_[a[:, ::-1], b][rows]
    found = products([a[:, ::-1], np.asfortranarray(b)], weights, rows)
    assert_allclose(found, whole.T @ whole, atol=1e-10)
    whole = np.c_[(b[:, None] ** terms.exponents).prod(2), a]
    assert_allclose(products([b, a], terms=terms.features), whole.T @ whole, atol=1e-10)
    assert_array_equal(extent(a, rows[:9]), [a[rows[:9]].min(0), a[rows[:9]].max(0)])


@pytest.mark.parametrize("cubic", [-0.2, 0.2])
def test_a_model_that_runs_away_under_inputs_like_its_own_is_found_out(cubic):
    weights, box = np.zeros((1, 10)), np.outer([-1, 1], np.ones(2))
    weights[0, [1, 2, 6]] = -0.1, 0.1, cubic
    beyond = np.array([[0.6 * cubic, 0]])
    system = System(
        monomials(2, 3), weights, np.zeros((1, 1)), np.zeros(1, int), box, beyond, np.ones(1)
    )
    inputs = np.repeat([0.0, 1, -1], 100)[:, None]
    assert strays(system, Segments.from_trials([0 * inputs], [inputs])) == (cubic > 0)


@given(seeds)
def test_the_jacobian_of_terms_with_ramps_matches_finite_differences(seed):
    rng = np.random.default_rng(seed)
    system, z = random_system(rng, 2, 1, 1), rng.uniform(-1, 1, (33, 3))
    kernel, step = system.terms.kernel(system.weights), 1e-7 * rng.normal(size=3)
    slopes = system.terms.jacobian(system.weights)(z).reshape(33, 2, 3)
    assert_allclose(slopes @ step, (kernel(z + step) - kernel(z - step)) / 2, atol=1e-13)


@given(seeds)
def test_the_doubling_kernels_agree_with_scipy(seed):
    rng, n = np.random.default_rng(seed), 1 + seed % 7
    a, b = rng.normal(size=(n, n)), rng.normal(size=(n, 2))
    assert radius(a) == pytest.approx(np.abs(np.linalg.eigvals(a)).max(), rel=1e-10)
    stable = a / (1.01 * radius(a))
    expected = scipy.linalg.solve_discrete_lyapunov(stable, b @ b.T)
    assert_allclose(lyapunov(stable, b @ b.T), expected, atol=1e-8 * abs(expected).max())
    value = solve_riccati(1.2 * stable, b, np.eye(n + 2), 1.0).value
    assert_allclose(
        value, scipy.linalg.solve_discrete_are(1.2 * stable, b, np.eye(n), np.eye(2)), 1e-6, 1e-8
    )


def test_the_policy_gradient_is_right_through_a_dead_time():
    rng, task = np.random.default_rng(0), rlspi.Task((-1, 1), (-1, 1), (0, 0))
    u, x = rng.uniform(-1, 1, 100).repeat(4), [0.0]
    for late in u[:-2]:
        x.append(0.9 * x[-1] + 0.2 * late - 0.1 * x[-1] ** 3)
    x, agent = np.array(x), rlspi.RLSPI(task, max_degree=3)
    agent.fit(x[:-1], u[2:], -(x[:-1] ** 2 + 0.1 * u[2:] ** 2), x[1:], improve=False)
    problem = Regulation(agent._evidence())
    search = Search(problem)
    weights = search.linear(problem.linear.gain) + 0.02 * rng.normal(size=(1, 7))
    step = 1e-7 * rng.normal(size=weights.shape)
    rise = search.evaluate(weights + step)[0] - search.evaluate(weights - step)[0]
    assert problem.n == 3
    assert_allclose(rise / 2, np.vdot(search.evaluate(weights)[1], step), 1e-4)


@pytest.mark.parametrize("forgetting", [1.0, 0.99999])
def test_a_full_store_keeps_whole_rows_in_order(forgetting):
    agent = rlspi.RLSPI(rlspi.Task((-1, 1), (-1, 1)), forgetting=forgetting, max_degree=2)
    x, u, rewards, after = rows = np.random.default_rng(0).uniform(-1, 1, (4, 70_000))
    agent.fit(x, u, rewards, after, improve=False)
    kept = agent._statistics().rows
    steps = kept[:, -1].astype(int)
    assert_array_equal(kept[:, :-1], rows[[0, 1, 3, 2]].T[steps])
    assert (np.diff(steps) == 1).mean() > 0.99
    assert (steps[0] == 0) == (forgetting == 1)
