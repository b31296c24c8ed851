"""Odd input gives the same result as clean input, or an error that names the cause."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import rlspi
from rlspi import RLS, RLSPI, ClassicRLSPI, Plant, PolynomialBasis, Task

TASK = Task(([-9, -9], [9, 9]), (-9, 9), ([0, 0], 0))
X, U = (np.random.default_rng(0).integers(-4, 5, (300, k)).astype(float) for k in (2, 1))
AFTER, REWARDS = np.c_[X[:, 1], U], -(X * X).sum(1) - U[:, 0] ** 2
GAIN = [[0.01, 0.02]]


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


FORMS = {
    "list": np.ndarray.tolist,
    "integer": lambda a: a.astype(int),
    "float32": lambda a: a.astype(np.float32),
    "fortran": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, -1)[..., ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "read-only": read_only,
    "big-endian": lambda a: a.astype(">f8"),
    "pandas": lambda a: (pd.Series if a.ndim == 1 else pd.DataFrame)(a, index=range(5, 5 + len(a))),
}


def through_every_entry(form):
    basis, rls = PolynomialBasis(2, 3), RLS(2)
    rls.update(form(X), form(REWARDS))
    rls.update(form(X[0]), 3)
    results = [basis(form(X)), basis(form(X[0])), basis.derivative(form(X), 1), rls.weights]
    for kind in (RLSPI, ClassicRLSPI):
        agent = kind(Task(tuple(map(form, TASK.state_bounds)), (-9, 9), ([0, 0], 0)), 0)
        agent.observe(form(X[0]), form(U[0]), REWARDS[0], form(AFTER[0]))
        agent.fit(*map(form, (X, U, REWARDS, AFTER)))
        results += [agent.act(form(X[1])), agent.policy(form(X)), agent.q(form(X), form(U))]
    return np.concatenate([np.ravel(result) for result in results])


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_array_gives_the_same_result(name):
    before = X.copy()
    assert_array_equal(through_every_entry(FORMS[name]), through_every_entry(np.copy))
    assert_array_equal(X, before)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1e200])
@pytest.mark.parametrize("kind", [RLSPI, ClassicRLSPI])
def test_a_bad_value_is_named_and_the_agent_is_as_it_was(kind, bad):
    agent = kind(TASK, 0, initial_policy=GAIN)
    agent.fit(X[:50], U[:50], REWARDS[:50], AFTER[:50], improve=False)
    before = pickle.dumps(agent)
    names = ("states", "x"), ("actions", "u"), ("rewards", "reward"), ("next_states", "x_next")
    for i, (plural, single) in enumerate(names):
        columns = [X.copy(), U.copy(), REWARDS.copy(), AFTER.copy()]
        columns[i][123] = bad
        with pytest.raises(ValueError, match=f"^{plural} holds .* row 123"):
            agent.fit(*columns)
        with pytest.raises(ValueError, match=f"^{single} holds"):
            agent.observe(*(column[123] for column in columns))
    for call in (agent.act, agent.policy, lambda x: agent.q(x, 0)):
        with pytest.raises(ValueError, match=r"^x holds"):
            call([0, bad])
    assert pickle.dumps(agent) == before


@pytest.mark.parametrize("rows", [10, 5000])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -1e200])
def test_a_bad_value_is_named_by_the_kernels(bad, rows):
    rls, s = RLS(2), np.random.default_rng(0).normal(size=(rows, 2))
    s[7, 1] = bad
    for call, message in [
        (lambda: rls.update(s, np.ones(rows)), "s holds .* row 7"),
        (lambda: rls.update(s[7], 1.0), "s holds"),
        (lambda: rls.update(s[0], bad), "target holds"),
        (lambda: PolynomialBasis(2, 3)(s), "z holds .* row 7"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert_array_equal(rls.weights, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RLSPI(TASK).act([1.0]), r"x must have shape \(2,\), got \(1,\)"),
        (lambda: RLSPI(TASK).policy(X.T), r"\(rows, 2\), got \(2, 300\)"),
        (lambda: RLSPI(TASK).fit(X, U, REWARDS[:1], AFTER), "rewards has 1 rows"),
        (lambda: RLSPI(TASK).fit(X, U, REWARDS, AFTER, U), "terminated in row"),
        (lambda: RLSPI(TASK).observe(X[0], 0, [1, 2], X[0]), "reward must be one number"),
        (lambda: RLSPI(TASK, initial_policy=[[1], [2]]), r"shape \(1, 2\)"),
        (lambda: RLSPI(TASK, exploration=-1), "exploration"),
        (lambda: RLSPI(TASK, forgetting=1.5), "forgetting"),
        (lambda: RLSPI(TASK, max_degree=40), "limit"),
        (lambda: RLSPI(TASK).learn(rlspi.plants.cart_pole()), r"\(4, 1\)"),
        (lambda: RLS(2).update(X, U), r"target must have shape \(300,\)"),
        (lambda: RLS(10**6), "limit of 10,000"),
        (lambda: PolynomialBasis(50, 20), "limit"),
        (lambda: PolynomialBasis(2, 6)([1e60, 0]), "z holds"),
        (lambda: ClassicRLSPI(TASK, q_basis=range(50)), "limit"),
        (lambda: Task(([0, 1], [1, 1]), (0, 1)), "entry 1"),
        (lambda: Task((-np.inf, 1), (0, 1)), "finite"),
        (lambda: Task((0, 1), (0, 1), (2, 0)), "outside state_bounds"),
        (lambda: Task((0, 1), (0, 1), discount=0), "discount"),
        (lambda: Task(([0] * 70, [1] * 70), (0, 1)), "limit of 60"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RLSPI(rlspi.plants.cart_pole()), r"plant\.task"),
        (lambda: RLSPI(TASK).learn(TASK), r"rlspi\.Plant"),
        (lambda: RLSPI(TASK).act([1j, 0]), "real numbers"),
        (lambda: RLSPI(TASK).act(["1", "2"]), "real numbers"),
        (lambda: RLSPI(TASK).learn(Plant(TASK, lambda x, u: [x[0], u], max)), r"write u\[0\]"),
        (lambda: Plant(TASK, 3, abs), "step must be a function"),
    ],
)
def test_a_wrong_type_is_named(call, message):
    with pytest.raises(TypeError, match=message):
        call()
