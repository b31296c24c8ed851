"""The solvers and evaluations, against published values and direct linear algebra."""

import _thread
import json
import pickle
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from rlspi import finite

quick = settings(max_examples=20, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**32)
TAXI = next(name for name in gymnasium.registry if name.startswith("Taxi"))
CLIFF = next(name for name in gymnasium.registry if name.startswith("CliffWalking-"))


def problem(seed, states=20, width=5):
    rng = np.random.default_rng(seed)
    mdp = finite.garnet(states, 3, rng=rng)
    return mdp, rng.dirichlet([3, 3, 3], states), rng.standard_normal((states, 3, width))


def equation_1(mdp, policy, features):
    moves = (mdp.transitions.toarray()[:, :, None] * policy).reshape(policy.size, -1)
    mass = np.linalg.matrix_power(moves, 4096)[0]
    phi = features.reshape(policy.size, -1)
    left = phi.T * mass
    return np.linalg.solve(left @ (phi - mdp.discount * moves @ phi), left @ mdp.rewards.ravel())


def example(name):
    data = json.loads(Path(__file__).with_name(f"{name}.json").read_text())
    return finite.MDP(data["transitions"], data["rewards"], data["discount"]), data


@pytest.mark.parametrize("name", ["cycling", "two_limits"])
def test_examples_reach_their_cycles_and_limits_from_any_start(name):
    mdp, data = example(name)
    limits, found = data["limits_at_low_temperature"], set()
    for start in [*np.random.default_rng(0).dirichlet([1, 1], (30, 2)), [0, 0], [0, 1], [1, 1]]:
        low, high = (
            finite.soft_policy_iteration(
                mdp, data["features"], finite.Softmax(data[key], 0.05), initial_policy=start
            )
            for key in ("low_temperature", "high_temperature")
        )
        assert high.converged
        np.testing.assert_allclose(high.policy, data["limit_at_high_temperature"], atol=1e-6)
        assert (low.status, low.period) == (
            ("cycled", 2) if name == "cycling" else ("converged", None)
        )
        orbit = np.array(low.cycle or [low.policy])
        gaps = [min(abs(orbit - limit).max(), abs(orbit[::-1] - limit).max()) for limit in limits]
        assert min(gaps) < 1e-6
        found.add(np.argmin(gaps))
    assert len(found) == len(limits)


@pytest.mark.parametrize("evaluation", ["exact", "sarsa", "lstd"])
def test_a_cycle_and_a_spent_budget_are_reported(evaluation):
    mdp, data = example("cycling")
    arguments = mdp, data["features"], finite.EpsilonGreedy(0.05), evaluation
    assert finite.soft_policy_iteration(*arguments, rng=0).period == 2
    short = finite.soft_policy_iteration(*arguments, max_iterations=1, rng=0)
    assert short.status == "out of budget"
    assert "WORSE" in repr(short)


@pytest.mark.parametrize(
    ("name", "optimum"),
    [
        ("FrozenLake-v1", 0.5420),
        ("FrozenLake8x8-v1", 0.4146),
        (CLIFF, -12.2479),
        (TAXI, 6.3275),
    ],
)
def test_toy_text_tasks_are_solved(name, optimum):
    mdp = finite.MDP.from_gymnasium(gymnasium.make(name), 0.99)
    for result in finite.policy_iteration(mdp), finite.soft_policy_iteration(mdp):
        assert result.converged
        assert mdp.initial @ mdp.values(result.greedy) == pytest.approx(optimum, abs=1e-4)


def test_weights_that_have_barely_moved_are_not_called_converged():
    mdp = finite.MDP.from_gymnasium(gymnasium.make(TAXI), 0.99)
    assert not finite.soft_policy_iteration(mdp, evaluation="sarsa", max_steps=4e6, rng=0).converged
    with pytest.warns(UserWarning, match="lean toward"):
        finite.evaluate(mdp, np.full(mdp.shape, 1 / 6), None, "sarsa", 10**4, rng=0)


@quick
@given(
    seeds,
    st.sampled_from([3, 30, 300, 1200]),
    st.integers(1, 5),
    st.sampled_from([0, 0.9, 0.999]),
    st.booleans(),
)
def test_policy_iteration_solves_the_bellman_equation_despite_ties(
    seed, states, branching, discount, ends
):
    base = finite.garnet(states, 2, branching, rng=seed)
    twice = base.transitions[np.repeat(np.arange(2 * states), 2)]
    mdp = finite.MDP(twice, np.repeat(base.rewards, 2, 1), discount, terminal=[0] if ends else None)
    result = finite.policy_iteration(mdp, max_iterations=2000)
    assert result.converged
    chain = mdp.transitions[np.arange(states) * 4 + result.greedy].toarray()
    values = np.linalg.solve(
        np.eye(states) - discount * chain, (mdp.rewards * result.policy).sum(1)
    )
    q = mdp.rewards + discount * (mdp.transitions @ values).reshape(mdp.shape)
    np.testing.assert_allclose(result.q, q, atol=1e-7)
    np.testing.assert_allclose(q.max(1), values, atol=1e-7)


@pytest.mark.parametrize(("states", "branching"), [(5, 3), (300, 3), (300, 300), (2500, 1)])
def test_the_stationary_distribution_is_stationary(states, branching):
    mdp = finite.garnet(states, 2, branching, rng=1)
    policy = np.tile([0.99, 0.01], (states, 1))
    shares = mdp.stationary_distribution(policy)
    assert shares.sum() == pytest.approx(1)
    np.testing.assert_allclose((shares[:, None] * policy).ravel() @ mdp.transitions, shares, 1e-8)


@quick
@given(seeds, st.sampled_from([6, 120]))
def test_exact_evaluation_is_equation_1(seed, states):
    mdp, policy, features = problem(seed, states)
    expected = equation_1(mdp, policy, features)
    np.testing.assert_allclose(finite.evaluate(mdp, policy, features), expected, atol=1e-8)


@pytest.mark.parametrize("method", ["sarsa", "lstd"])
@pytest.mark.parametrize("kind", ["scaled", "wide", "sparse"])
def test_sampling_approaches_equation_1(method, kind):
    mdp, policy, features = problem(
        0, *{"scaled": (20, 5), "wide": (20, 30), "sparse": (100, 40)}[kind]
    )
    given = features
    if kind == "scaled":
        features *= np.logspace(-3, 3, 5)
    elif kind == "sparse":
        features *= features > 1.3
        given = sparse.csr_array(features.reshape(300, -1))
    exact = features @ equation_1(mdp, policy, features)
    sampled = features @ finite.evaluate(mdp, policy, given, method, 4e6, rng=0)
    assert np.linalg.norm(sampled - exact) < 0.02 * np.linalg.norm(exact)


class Toll(gymnasium.Env):
    """Action 3 pays `pay` and stays; action 4 pays nothing and ends the episode."""

    observation_space = gymnasium.spaces.Discrete(1, start=7)
    action_space = gymnasium.spaces.Discrete(2, start=3)
    pay = 1.0

    def reset(self, *, seed=None, options=None):
        return 7, {}

    def step(self, action):
        return 7, self.pay * (action == 3), action == 4, False, {}


@pytest.mark.parametrize("method", ["sarsa", "lstd"])
def test_an_environment_is_sampled_and_its_time_limit_is_not_termination(method):
    env = gymnasium.wrappers.TimeLimit(Toll(), 2)
    weights = finite.evaluate(env, [[0.5, 0.5]], None, method, 20_000, rng=0, discount=0.8)
    np.testing.assert_allclose(weights, [1 / 0.6, 0], atol=0.03)
    result = finite.soft_policy_iteration(env, evaluation=method, steps=2000, rng=0, discount=0.8)
    assert result.converged
    assert result.greedy == [0]
    env.unwrapped.pay = np.nan
    with pytest.raises(ValueError, match="reward nan"):
        finite.evaluate(env, [0], None, method, discount=0.8)


@pytest.mark.parametrize("evaluation", ["exact", "sarsa"])
def test_the_default_converges(evaluation):
    for seed in range(20 if evaluation == "exact" else 1):
        mdp, _, features = problem(seed)
        assert finite.soft_policy_iteration(mdp, features, None, evaluation, rng=0).converged


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1e6, 0), (1, 1e6)])
def test_units_layouts_and_pickling_do_not_change_the_policy(scale, offset):
    mdp = finite.garnet(20, 3, rng=0)
    table = np.asfortranarray(mdp.transitions.toarray().reshape(20, 3, 20), ">f4")
    table.flags.writeable = False
    other = pickle.loads(pickle.dumps(finite.MDP(table, mdp.rewards * scale + offset, 0.95)))
    policies = [finite.soft_policy_iteration(each).policy for each in (mdp, other)]
    np.testing.assert_allclose(*policies, atol=1e-3)


def test_dependent_and_useless_features_are_reported():
    mdp, _, features = problem(0)
    padded = np.concatenate([features, features[..., :2].sum(2, keepdims=True)], 2)
    operator = finite.Softmax(5, 0.01)
    with pytest.warns(UserWarning, match="dropped"):
        result = finite.soft_policy_iteration(mdp, padded, operator)
    assert len(result.dropped) == 1
    expected = finite.soft_policy_iteration(mdp, features, operator).q
    np.testing.assert_allclose(padded @ result.weights, expected, atol=1e-8)
    with pytest.warns(UserWarning, match="does not tell the actions apart"):
        finite.soft_policy_iteration(mdp, features[:, [0, 0, 0]])


def test_a_chain_that_is_not_ergodic_has_its_states_named():
    with pytest.raises(ValueError, match=r"from the states \[1\] to the states \[0\]"):
        finite.soft_policy_iteration(finite.MDP([[[0, 1]], [[0, 1]]], [[0], [1]], 0.9))
    with pytest.warns(UserWarning, match="period 2"):
        finite.MDP(np.eye(3)[[1, 2, 2], None], np.ones((3, 1)), 0.9, 0, [2]).check_ergodic()


@quick
@given(seeds, st.sampled_from([finite.Softmax, finite.Sparsemax]))
def test_operators_are_soft_and_their_lipschitz_constants_tight(seed, kind):
    operator = kind(0.7, 0.05)
    one, other = np.random.default_rng(seed).standard_normal((2, 4, 3))
    assert operator(one).min() >= 0.05
    np.testing.assert_allclose(operator(one).sum(1), 1)
    bound = operator.lipschitz(3) * np.linalg.norm(one - other)
    assert np.linalg.norm(operator(one) - operator(other)) <= bound
    slope = (operator([1e-6, -1e-6, -99]) - operator([0, 0, -99]))[0] / 1e-6
    assert slope == pytest.approx(operator.lipschitz(3), rel=1e-5)


HALVES, ZEROS = np.full((2, 2, 2), 0.5), np.zeros((2, 2))
COIN = finite.MDP(HALVES, np.eye(2), 0.9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: finite.MDP(HALVES * [[[1]], [[0.9]]], ZEROS, 0.9), "state 1 by action 0 sum"),
        (lambda: finite.MDP(HALVES + np.array([1, -1]), ZEROS, 0.9), "negative"),
        (lambda: finite.MDP(HALVES[0], ZEROS, 0.9), r"shape \(2, 2, 2\)"),
        (lambda: finite.MDP(sparse.csr_array([[np.nan]]), [[0]], 0.9), "nan in row 0"),
        (lambda: finite.MDP(HALVES, ZEROS + np.inf, 0.9), "rewards holds inf"),
        (lambda: finite.MDP(HALVES, ZEROS, 1), "discount"),
        (lambda: finite.MDP(HALVES, ZEROS, 0.9, 0, [0]), "terminal states"),
        (lambda: finite.Softmax(1, 0), "min_probability"),
        (lambda: finite.EpsilonGreedy(0.6)(ZEROS), "at most 0.5"),
        (lambda: finite.garnet(10**9, 5), "limit"),
        (lambda: COIN.values([0, 2]), "from 0 to 1"),
        (lambda: finite.evaluate(COIN, [0, 0], ZEROS), "features must have shape"),
        (lambda: finite.evaluate(Toll(), [0]), "only be sampled"),
        (lambda: finite.soft_policy_iteration(COIN, operator=abs), "operator's policy"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("method", ["sarsa", "lstd"])
def test_ctrl_c_stops_a_long_evaluation(method):
    timer = threading.Timer(0.2, _thread.interrupt_main)
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            finite.evaluate(*problem(0), method, 10**10)
    finally:
        timer.cancel()


def test_a_table_may_end_an_episode_in_a_state_that_it_also_passes_through():
    env = Toll()
    env.P = {7: {3: [(1.0, 7, 1.0, False)], 4: [(1.0, 7, 2.0, True)]}}
    env.initial_state_distrib = [1.0]
    mdp = finite.MDP.from_gymnasium(env, 0.8)
    np.testing.assert_allclose(finite.policy_iteration(mdp).q, [[5, 2], [0, 0]])


def test_one_hot_features_give_the_true_q_of_an_almost_greedy_policy_on_an_episodic_task():
    mdp = finite.MDP.from_gymnasium(gymnasium.make(TAXI), 0.99)
    policy = finite.EpsilonGreedy(0.001)(finite.policy_iteration(mdp).q)
    with pytest.warns(UserWarning, match="dropped"):
        weights = finite.evaluate(mdp, policy, sparse.eye_array(policy.size))
    q = weights.reshape(mdp.shape)
    np.testing.assert_allclose(q[mdp.live], mdp.q(policy)[mdp.live], atol=1e-6)


def test_tuple_observations_are_numbered_in_row_major_order():
    env, stick = gymnasium.make("Blackjack-v1"), np.zeros(32 * 11 * 2)
    q = finite.evaluate(env, stick, None, "lstd", 3000, rng=0, discount=0.9).reshape(32, 11, 2, 2)
    assert q[20, 10, 0, 0] > 0 > q[13, 10, 0, 0]


@pytest.mark.parametrize(
    "use",
    [
        lambda env: finite.MDP.from_gymnasium(env, 0.9),
        lambda env: finite.evaluate(env, np.zeros(16), None, "lstd", 100, discount=0.9),
        lambda env: finite.soft_policy_iteration(env, evaluation="lstd", discount=0.9),
    ],
)
def test_a_vector_environment_is_named(use):
    with pytest.raises(TypeError, match=r"vector environment.*gymnasium\.make"):
        use(gymnasium.make_vec("FrozenLake-v1", 2))


def test_a_table_that_leaves_out_the_fickle_passenger_is_refused():
    env = gymnasium.make(TAXI)
    env.unwrapped.fickle_passenger = True
    with pytest.raises(ValueError, match="fickle_passenger"):
        finite.MDP.from_gymnasium(env, 0.99)


def test_a_running_normalisation_of_sampled_rewards_is_named():
    with pytest.raises(ValueError, match="NormalizeReward"):
        finite.evaluate(gymnasium.wrappers.NormalizeReward(Toll()), [0], None, "lstd", discount=0.8)


def test_dict_spaces_are_numbered_in_the_order_of_their_keys():
    spaces, wrappers = gymnasium.spaces, gymnasium.wrappers
    seen = spaces.Dict({"a": spaces.Discrete(2), "b": spaces.Discrete(3, start=7)})
    env = wrappers.TransformObservation(Toll(), lambda state: {"b": state, "a": 1}, seen)
    env = wrappers.TransformAction(env, lambda u: u["go"], spaces.Dict(go=Toll.action_space))
    q = finite.evaluate(env, np.zeros(6), None, "lstd", 500, rng=0, discount=0.8).reshape(2, 3, 2)
    assert q[1, 0, 0] == pytest.approx(5, rel=0.01)


@pytest.mark.parametrize("name", ["FrozenLake8x8-v1", "CliffWalking-v1"])
def test_sampling_ends_with_the_exact_methods_value_within_a_small_budget(name):
    mdp = finite.MDP.from_gymnasium(gymnasium.make(name), 0.99)
    exact = finite.soft_policy_iteration(mdp, min_probability=0.01)
    result = finite.soft_policy_iteration(mdp, evaluation="lstd", rng=0, max_steps=3 * 10**7)
    assert result.status == "converged"
    assert result.value == pytest.approx(exact.value, rel=0.01)
