"""Each kernel against a NumPy twin.

`test_simd.py` runs this file at each vector width that the processor has, and `.ci/sanitize` at all
of them.
"""

import copy
import ctypes
import os
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import rlspi
from rlspi import RLS, PolynomialBasis
from rlspi._ext import simd
from rlspi._ext.sweep import Sweep
from rlspi.design import regulation, search


def monomials(z, exponents):
    return np.prod(np.asarray(z)[..., None, :] ** exponents, -1)


def derivatives(z, exponents, j):
    lowered = np.maximum(exponents - np.eye(exponents.shape[1], dtype=int)[j], 0)
    return exponents[:, j] * monomials(z, lowered)


def equation_7(theta, p, s, z, forgetting=1.0):
    q = p @ s / (forgetting + s @ p @ s)
    return theta + q * (z - s @ theta), (p - np.outer(q, s @ p)) / forgetting


def equation_9(theta, omega, points, phi, psi, rate):
    omega = omega.copy()
    for x in points:
        features = monomials(x, psi)
        z = np.r_[x, omega @ features]
        slopes = [derivatives(z, phi, j) @ theta for j in range(len(x), len(z))]
        omega += rate * np.outer(slopes, features)
    return omega


def ridge(s, z, covariance):
    prior = np.eye(s.shape[1]) / covariance**0.5
    return np.linalg.lstsq(np.vstack([s, prior]), np.r_[z, np.zeros(len(prior))])[0]


@pytest.mark.skipif("libasan" not in os.environ.get("LD_PRELOAD", ""), reason="needs .ci/sanitize")
def test_the_sanitiser_runs_the_width_asked_for_and_sees_the_first_byte_past_a_buffer():
    assert simd.level == os.environ["RLSPI_SIMD"]
    is_poisoned = ctypes.CDLL(None)["__asan_address_is_poisoned"]
    for size in range(1, 20):
        state = RLS(size)._state()
        for buffer in (state["upper"], state["activity"]):
            start, end = np.lib.array_utils.byte_bounds(buffer)
            edges = start - 1, start, end - 1, end
            assert [is_poisoned(ctypes.c_void_p(edge)) for edge in edges] == [1, 0, 0, 1]


@given(st.integers(1, 5), st.integers(0, 100), st.integers(0, 10**6))
def test_any_monomials_and_their_derivatives(variables, rows, seed):
    rng = np.random.default_rng(seed)
    exponents = rng.integers(0, 5, (rng.integers(1, 30), variables))
    basis, z = PolynomialBasis(variables, exponents=exponents), rng.normal(size=(rows, variables))
    z[rng.random(z.shape) < 0.2] = 0
    assert_allclose(basis(z), monomials(z, exponents), 1e-13)
    for j in range(variables):
        assert_allclose(basis.derivative(z, j), derivatives(z, exponents, j), 1e-13)
    for row in z[:3]:
        assert_allclose(basis(row), monomials(row, exponents), 1e-13)


def test_the_papers_bases_have_49_and_12_monomials():
    phi = PolynomialBasis(3, degrees=(2, 4, 6))
    assert len({*map(tuple, phi.exponents)}) == len(phi) == 49
    assert set(phi.exponents.sum(1)) == {2, 4, 6}
    assert len(PolynomialBasis(2, (1, 3, 5))) == 12
    assert_array_equal(pickle.loads(pickle.dumps(phi))([1, 2, 3]), phi([1, 2, 3]))


@pytest.mark.parametrize("size", [1, 2, 5, 6, 7, 49, 97, 130, 311])
def test_rls_is_the_ridge_solution_by_row_in_pieces_and_in_bulk(size):
    rng = np.random.default_rng(size)
    s, z = rng.normal(size=(2 * size + 500, size)), rng.normal(size=2 * size + 500)
    single, pieces, bulk = (RLS(size, covariance=10.0) for _ in range(3))
    for row, target in zip(s, z, strict=True):
        single.update(row, target)
    for first in range(0, len(s), 45):
        pieces.update(s[first : first + 45], z[first : first + 45])
    bulk.update(s, z)
    for rls in (single, pieces, bulk):
        assert_allclose(rls.weights, ridge(s, z, 10), atol=1e-11)
        assert_allclose(rls.covariance @ (s.T @ s + np.eye(size) / 10), np.eye(size), atol=1e-10)


@pytest.mark.parametrize("size", [60, 130, 310])
def test_a_large_batch_adds_to_what_rls_already_knows(size):
    rng, rls = np.random.default_rng(size), RLS(size, 10.0)
    rows, targets = rng.normal(size=(3 * size, size)), rng.normal(size=3 * size)
    for part in (slice(9), slice(9, -1), -1):
        rls.update(rows[part], targets[part])
    information = rows.T @ rows + 0.1 * np.eye(size)
    assert_allclose(rls.covariance @ information, np.eye(size), atol=1e-10)
    assert_allclose(information @ rls.weights, targets @ rows, atol=1e-9)


def test_rls_with_forgetting_follows_equation_7():
    rng, rls = np.random.default_rng(0), RLS(9, covariance=1e4, forgetting=0.97)
    s, z, theta, p = rng.normal(size=(900, 9)), rng.normal(size=900), np.zeros(9), 1e4 * np.eye(9)
    for row, target in zip(s, z, strict=True):
        theta, p = equation_7(theta, (p + p.T) / 2, row, target, 0.97)
    rls.update(s, z)
    assert_allclose(rls.weights, theta, atol=1e-9)
    assert_allclose(rls.covariance, p, atol=1e-9)


@pytest.mark.parametrize("forgetting", [1.0, 0.97])
def test_rls_stays_inside_its_buffers_whatever_part_of_a_vector_is_left_over(forgetting):
    rng = np.random.default_rng(0)
    for size in (*range(1, 18), *range(94, 112, 2)):
        rls, theta, p = RLS(size, 10.0, forgetting), np.zeros(size), 10 * np.eye(size)
        s, z = rng.normal(size=(33, size)), rng.normal(size=33)
        rls.update(s[0], z[0])
        assert_allclose(rls.weights, equation_7(theta, p, s[0], z[0], forgetting)[0], atol=1e-12)
        rls.update(s[1:], z[1:])
        assert np.linalg.eigvalsh(rls.covariance)[0] > 0


def test_rls_stays_definite_on_nearly_dependent_features():
    rng, rls = np.random.default_rng(1), RLS(6)
    s = rng.normal(size=(300_000, 6))
    s[:, 5] = s[:, 0] + 1e-7 * s[:, 5]
    z = s @ np.arange(6.0) + 0.01 * rng.normal(size=len(s))
    rls.update(s, z)
    assert_array_equal(rls.covariance, rls.covariance.T)
    assert np.linalg.eigvalsh(rls.covariance)[0] > 0
    assert_allclose(rls.weights, ridge(s, z, 1e6), atol=1e-6)


def test_a_copy_of_rls_goes_on_alike_and_apart():
    rng, rls = np.random.default_rng(2), RLS(4, forgetting=0.9)
    rls.update(rng.normal(size=(20, 4)), rng.normal(size=20))
    twin, before = copy.deepcopy(rls), rls.weights
    twin.update([1, 2, 3, 4], 5)
    assert_array_equal(rls.weights, before)
    rls.update([1, 2, 3, 4], 5)
    assert_array_equal(rls.weights, twin.weights)


@given(st.integers(1, 3), st.integers(1, 3), st.integers(0, 10**6))
def test_the_sweep_is_equation_9(n, m, seed):
    rng = np.random.default_rng(seed)
    phi, psi = PolynomialBasis(n + m, (2, 3, 4)).exponents, PolynomialBasis(n, (1, 3)).exponents
    points, theta = rng.uniform(-0.5, 0.5, (20, n)), rng.normal(size=len(phi))
    omega = 0.1 * rng.normal(size=(m, len(psi))) * (seed % 2)  # u = 0 is the paper's erratum
    swept = Sweep(phi, psi, points, [-9.0] * m, [9.0] * m)(theta, omega, 0.05)
    assert_allclose(swept, equation_9(theta, omega, points, phi, psi, 0.05), atol=1e-12)


@given(st.integers(1, 3), st.integers(1, 3), st.integers(0, 10**6))
def test_the_sweep_gives_the_slope_and_curvature_of_q_in_each_action(n, m, seed):
    rng, phi = np.random.default_rng(seed), PolynomialBasis(n + m, 4).exponents
    z, theta = rng.uniform(-1, 1, (9, n + m)), rng.normal(size=len(phi))
    sweep = Sweep(phi, np.eye(n, dtype=int), z[:, :n], [-9.0] * m, [9.0] * m)
    slope, bend = sweep.derivatives(theta, z[:, n:].copy())
    for j, step in enumerate(1e-5 * np.eye(n + m)[n:]):
        above, at, below = (derivatives(z + k * step, phi, n + j) @ theta for k in (1, 0, -1))
        assert_allclose(slope[:, j], at, atol=1e-12)
        assert_allclose(bend[:, j], (above - below) / 2e-5, atol=1e-6)


@pytest.mark.parametrize("method", ["printed", "factored"])
@pytest.mark.parametrize("size", [*range(1, 18), 49])
def test_p_changes_at_each_step_as_equation_7_prints_it(size, method):
    phi, rng = PolynomialBasis(3, (2, 4, 6)).exponents[:size], np.random.default_rng(size)
    basis = PolynomialBasis(3, exponents=phi)
    agent, _ = rlspi.paper.experiment(0, method=method, q_basis=basis, covariance=10.0)
    theta, p, policy = np.zeros(size), 10 * np.eye(size), agent.policy
    for t in range(75):
        x, u, reward, after = np.split(rng.uniform(-0.8, 0.8, 6), [2, 3, 4])
        agent.observe(x, u, reward, after)
        s = monomials(np.r_[x, u], phi) - monomials(np.r_[after, policy(after)], phi)
        theta, p = equation_7(theta, p, s, reward[0])
        if t < 35 or t == 74:  # one at a time, and then a whole block and a part
            assert_allclose(agent._method.covariance, p, atol=1e-11)
    assert_allclose(agent.q(x, u), monomials(np.r_[x, u], phi) @ theta, atol=1e-10)


@pytest.mark.parametrize("forgetting", [1.0, 0.999])
@pytest.mark.parametrize(("n", "m"), [(1, 1), (2, 1), (2, 2), (4, 1)])
def test_the_fixed_point_kernel_is_weighted_least_squares_on_every_target(n, m, forgetting):
    rng, task = np.random.default_rng(n), rlspi.Task(([-1] * n, [1] * n), ([-1] * m, [1] * m))
    agent = rlspi.ClassicRLSPI(task, 0, improve_every=None, forgetting=forgetting)
    z, after = rng.uniform(-1, 1, (555, n + m)), rng.uniform(-1, 1, (555, n))
    rewards, ended = rng.normal(size=555), rng.random(555) < 0.1
    agent.fit(z[:, :n], z[:, n:], rewards, after, ended)
    phi = agent._method._bases.q_exponents
    chi = phi[~phi[:, n:].any(1)][1:, :n]
    targets = np.c_[rewards, monomials(after, chi) * ~ended[:, None]]
    weights = forgetting ** (np.arange(555)[::-1, None] / 2) / (0.08 + (z * z).sum(1)[:, None])
    expected = np.linalg.lstsq(monomials(z, phi) * weights, targets * weights)[0]
    upper = agent._core.factors()[0]
    assert_allclose(upper[len(phi) : len(phi) + 1 + len(chi), : len(phi)].T, expected, atol=1e-5)


def test_the_record_of_trials_keeps_the_latest_in_order():
    agent = rlspi.ClassicRLSPI(rlspi.Task((-1, 1), (-1, 1), discount=0.5), improve_every=None)
    for trial in range(300):
        for x, after in ((0.8, 0.4), (0.4, 0.2)):
            agent.observe(x, agent.act(x), -trial, after, after == 0.2)
    expected = [[0.8, 0.2, -1.5 * trial, 0, 2, 0, 1, 0] for trial in range(44, 300)]
    assert_allclose(agent._core.report()[1], expected)


@pytest.mark.parametrize("method", ["printed", "factored"])
@pytest.mark.parametrize("reset", [True, False])
def test_the_classic_agent_is_algorithm_1(reset, method):
    agent, plant = rlspi.paper.experiment(0, method=method, reset_covariance=reset, covariance=1e4)
    phi, psi = PolynomialBasis(3, (2, 4, 6)).exponents, PolynomialBasis(2, (1, 3, 5)).exponents
    grid = [(a, b) for a in np.linspace(-0.1, 0.1, 11) for b in np.linspace(-0.1, 0.1, 11)]
    theta, p, omega = np.zeros(49), 1e4 * np.eye(49), np.array([[-0.3, -0.3] + [0.0] * 10])
    x = np.array([-0.2, 0.2])
    for t in range(1, 651):
        u = agent.act(x)
        reward, after = plant.reward(x, u), plant.step(x, u)
        agent.observe(x, u, reward, after)
        then = np.r_[after, omega @ monomials(after, psi)]
        theta, p = equation_7(theta, p, monomials(np.r_[x, u], phi) - monomials(then, phi), reward)
        if t % 200 == 0:
            omega = equation_9(theta, omega, grid, phi, psi, 0.1)
            p = 1e4 * np.eye(49) if reset else p
        x = after
    assert_allclose(agent.policy(grid), monomials(grid, psi) @ omega.T, atol=1e-9)
    assert_allclose(agent.q([0.1, 0.2], 0.1), monomials([0.1, 0.2, 0.1], phi) @ theta, 1e-8)


def test_the_statistics_are_the_gram_matrix():
    rng = np.random.default_rng(3)
    agent = rlspi.RLSPI(rlspi.Task(([-1, -1], [1, 1]), ([-1, -1], [1, 1])), max_degree=4)
    z, after, rewards = rng.uniform(-1, 1, (77, 4)), rng.uniform(-1, 1, (77, 2)), rng.random(77)
    agent.fit(z[:, :2], z[:, 2:], rewards, after, improve=False)
    rows = np.c_[
        monomials(z, agent._layout.space.exponents), after - z[:, :2], rewards - rewards[0]
    ]
    assert_allclose(agent._statistics().sums[agent._layout.where], rows.T @ rows, atol=1e-12)


@pytest.mark.parametrize("discount", [1.0, 0.97])
def test_the_policy_gradient_matches_finite_differences(discount):
    plant = rlspi.plants.non_affine()
    task = rlspi.Task(plant.task.state_bounds, (-0.9, 0.9), plant.task.equilibrium, discount)
    agent = rlspi.RLSPI(task, 0, improve_every=None)
    agent.learn(plant, 500, improve=False)
    problem = regulation.Regulation(agent._evidence())
    finder, rng = search.Search(problem), np.random.default_rng(0)
    weights = finder.linear(problem.linear.gain)
    weights += 0.02 * rng.normal(size=weights.shape)
    gradient = finder.evaluate(weights)[1]
    for step in 1e-7 * rng.normal(size=(4, *weights.shape)):
        rise = finder.evaluate(weights + step)[0] - finder.evaluate(weights - step)[0]
        assert_allclose(rise / 2, np.vdot(gradient, step), 1e-4)


@pytest.mark.parametrize("rest", [[0, 0, 0], [1, 1, 0]])
def test_rls_with_forgetting_does_not_wind_up_at_rest(rest):
    rng, rls, truth = np.random.default_rng(4), RLS(3, forgetting=0.99), np.array([1.0, -2, 3])
    moving, still = rng.normal(size=(2000, 3)), np.tile(rest, (1_000_000, 1))
    rls.update(moving, moving @ truth)
    rls.update(still, still @ truth)
    assert_allclose(rls.weights, truth, atol=1e-6)
    assert 0 < np.linalg.eigvalsh(rls.covariance)[0] < np.abs(rls.covariance).max() < 1e7
    rls.update(moving, moving @ -truth)
    assert_allclose(rls.weights, -truth, atol=1e-6)
