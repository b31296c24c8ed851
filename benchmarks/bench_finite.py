"""`rlspi.finite` beside its peers, and the studies that are too slow for the tests."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from peers import peer

from rlspi import finite

STEPS = 10**6


def garnet_with_features(seed, width=5):
    rng = np.random.default_rng(seed)
    return finite.garnet(20, 3, rng=rng), rng.standard_normal((20, 3, width))


def scaled_value(mdp, result):
    """0 for the uniform policy and 1 for the optimum."""
    best = finite.policy_iteration(mdp).value
    return (result.value - result.uniform_value) / (best - result.uniform_value)


def dense(mdp):
    return mdp.transitions.toarray().reshape(*mdp.shape, -1)


def sarsa_loop(moves, choices, rewards, features, discount, steps):
    """Figure 1's inner loop with a constant step, on cumulative probabilities."""
    weights = np.zeros(features.shape[2])
    state = action = 0
    for _ in range(steps):
        arrival = np.searchsorted(moves[state, action], np.random.random())  # noqa: NPY002
        choice = np.searchsorted(choices[arrival], np.random.random())  # noqa: NPY002
        error = rewards[state, action]
        for j in range(len(weights)):
            error += (discount * features[arrival, choice, j] - features[state, action, j]) * (
                weights[j]
            )
        for j in range(len(weights)):
            weights[j] += 1e-3 * error * features[state, action, j]
        state, action = arrival, choice
    return weights


@pytest.mark.main
@pytest.mark.parametrize("width", [5, 50])
def test_sarsa_against_numba(compare, width):
    loop = peer("numba").njit(fastmath=True)(sarsa_loop)
    mdp, features = garnet_with_features(0, width)
    policy = np.full(mdp.shape, 1 / 3)
    tables = dense(mdp).cumsum(2), policy.cumsum(1), mdp.rewards, features, mdp.discount
    exact = features @ finite.evaluate(mdp, policy, features)
    compare(
        f"Sarsa with its simulation, {width} features",
        lambda: finite.evaluate(mdp, policy, features, "sarsa", STEPS, rng=0),
        {"Numba": lambda: loop(*tables, STEPS)},
        lambda weights: np.linalg.norm(features @ weights - exact) < 0.05 * np.linalg.norm(exact),
        per=STEPS,
        unit="step",
    )


def pair_form(mdp):
    markov = peer("quantecon.markov")
    states, actions = np.divmod(np.arange(mdp.rewards.size), mdp.shape[1])
    return markov.DiscreteDP(
        mdp.rewards.ravel().copy(), mdp.transitions, mdp.discount, states, actions
    )


def compare_exact(compare, name, mdp, peers):
    def agrees(result):
        return all(np.allclose(result.q.max(1), solve().v, atol=1e-3) for solve in peers.values())

    compare(f"Policy iteration, {name}", lambda: finite.policy_iteration(mdp), peers, agrees)


@pytest.mark.parametrize("method", ["lstd", "sarsa"])
@pytest.mark.parametrize("name", ["FrozenLake-", "FrozenLake8x8-", "Taxi-"])
def test_sampled_policy_iteration(compare, name, method):
    gymnasium = peer("gymnasium")
    name = next(known for known in gymnasium.registry if known.startswith(name))
    mdp = finite.MDP.from_gymnasium(gymnasium.make(name), 0.99)
    best = finite.policy_iteration(mdp).value
    compare(
        f"Sampled policy iteration, `{name}`, {method}",
        lambda: finite.soft_policy_iteration(mdp, evaluation=method, rng=0),
        {},
        lambda result: result.converged and mdp.initial @ mdp.values(result.greedy) > 0.99 * best,
        unit="run",
    )


@pytest.mark.main
def test_exact_on_a_dense_mdp(compare):
    markov = peer("quantecon.markov")
    rng = np.random.default_rng(0)
    transitions, rewards = rng.dirichlet(np.ones(500), (500, 10)), rng.standard_normal((500, 10))
    theirs = markov.DiscreteDP(rewards, transitions, 0.95)
    peers = {
        "QuantEcon": theirs.policy_iteration,
        "QuantEcon, modified": theirs.modified_policy_iteration,
    }
    compare_exact(compare, "dense 500 x 10", finite.MDP(transitions, rewards, 0.95), peers)


@pytest.mark.main
def test_exact_on_taxi(compare):
    gymnasium = peer("gymnasium")
    name = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    mdp = finite.MDP.from_gymnasium(gymnasium.make(name), 0.99)
    theirs = pair_form(mdp)
    peers = {
        "QuantEcon": theirs.policy_iteration,
        "QuantEcon, modified": theirs.modified_policy_iteration,
    }
    compare_exact(compare, "Taxi", mdp, peers)


@pytest.mark.parametrize("branching", [3, 10])
def test_exact_on_a_sparse_garnet(compare, branching):
    mdp = finite.garnet(5000, 5, branching, rng=0)
    peers = {"QuantEcon, modified": pair_form(mdp).modified_policy_iteration}
    compare_exact(compare, f"sparse 5,000 x 5, {branching} next states", mdp, peers)


LARGE = """
import sys, time
from rlspi import finite
mdp = finite.garnet(int(sys.argv[1]), 5, 5, rng=0)
start = time.perf_counter()
result = finite.policy_iteration(mdp)
seconds = time.perf_counter() - start
peak = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
values = result.q.max(1)
backed_up = mdp.rewards + mdp.discount * (mdp.transitions @ values).reshape(mdp.shape)
print(seconds, int(peak) * 1024, abs(backed_up.max(1) - values).max())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize("states", [10**5, 10**6])
def test_exact_at_scale(record, states):
    root = Path(finite.__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", LARGE, str(states)], cwd=root)
    seconds, peak, residual = map(float, output.split())
    record(f"Policy iteration, sparse {states:,} x 5", f"{seconds:.2f} s, {peak / 1e9:.2f} GB")
    assert residual < 1e-8
    assert peak < 2e9


def test_the_default_converges_on_1000_garnets(record):
    rows = []
    for seed in range(10_000, 11_000):
        mdp, features = garnet_with_features(seed)
        results = [
            finite.soft_policy_iteration(mdp, features, operator)
            for operator in (None, finite.EpsilonGreedy(0.01), finite.EpsilonGreedy(0.001))
        ]
        rows.append([(result.converged, scaled_value(mdp, result)) for result in results])
    counts, values = np.sum(rows, 0)[:, 0], np.mean(rows, 0)[:, 1]
    names = "default", "0.01-greedy", "0.001-greedy"
    for name, count, value in zip(names, counts, values, strict=True):
        record(f"Garnets, {name}", f"{count:.0f} of 1,000 converge, mean value {value:.3f}")
    assert counts[0] == 1000
    assert values[0] > values[1:].max()


def test_the_default_converges_with_sarsa_on_100_garnets(record):
    count = sum(
        finite.soft_policy_iteration(
            *garnet_with_features(seed), evaluation="sarsa", rng=seed
        ).converged
        for seed in range(20_000, 20_100)
    )
    record("Garnets, default with Sarsa", f"{count} of 100 converge")
    assert count >= 95


@pytest.mark.parametrize("method", ["sarsa", "lstd"])
@pytest.mark.parametrize("scaled", [False, True])
def test_sampled_error_after_a_million_steps(record, method, scaled):
    errors = []
    for seed in range(30_000, 30_050):
        mdp, features = garnet_with_features(seed)
        features *= np.logspace(-3, 3, 5) if scaled else 1
        policy = np.random.default_rng(seed).dirichlet(np.ones(3), 20)
        exact = features @ finite.evaluate(mdp, policy, features)
        sampled = features @ finite.evaluate(mdp, policy, features, method, STEPS, rng=seed)
        errors.append(np.linalg.norm(sampled - exact) / np.linalg.norm(exact))
    name = f"Median error in Q, {method}{', features from 1e-3 to 1e3' if scaled else ''}"
    record(name, f"{np.median(errors):.2%}")
    assert np.median(errors) < 0.01
