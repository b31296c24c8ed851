"""What a verdict is worth on the true plant, when the data is scarce, noisy or misleading.

The learner sees only a log. Its policy is then run on the plant's own equations, so these tests do
not depend on how the model is fitted or checked. Refusing everything would be safe too, so other
cases require that a policy passes.
"""

from dataclasses import replace

import numpy as np
import pytest
from hanging import hanging_pendulum, swing
from problems import Problem
from random_plants import smooth_problem

from rlspi import RLSPI, LearningError, Task


def fitted(task, log, **settings):
    agent = RLSPI(task, 0, **settings)
    agent.fit(*log, improve=False)
    agent.improve()
    return agent


def record(problem, rows, seed, noise=0.0, excitation=1.0, gap=0.0):
    """Random transitions, with process noise.

    Actions fill the share `excitation` of their bounds. States avoid the inner share `gap`.
    """
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (rows, problem.n))
    x = problem.x_eq + problem.x_span * (gap * np.sign(x) + (1 - gap) * x)
    u = problem.u_eq + problem.u_span * excitation * rng.uniform(-1, 1, (rows, problem.m))
    after = problem.step(x, u) + noise * problem.x_span * rng.normal(size=x.shape)
    return x, u, -problem.cost(x, u), after


def passing(problem, seeds, rows, task=None, **options):
    """The policies that pass, by the seed of their log."""
    task = task or problem.plant().task
    agents = {seed: fitted(task, record(problem, rows, seed, **options)) for seed in range(seeds)}
    return {seed: agent.policy for seed, agent in agents.items() if agent.verdict.passed}


def unstable(problem, policies):
    return [seed for seed, policy in policies.items() if not problem.holds(policy)]


def cost_over_open_loop(problem, policy):
    return problem.score(policy) / problem.score(lambda x: np.tile(problem.u_eq, (len(x), 1)))


RUNAWAY = Problem(lambda x, u: (1.05 * x + 0.1 * u,), [1], [0.1], [1], [2], horizon=150)


def test_scarce_noisy_data_passes_no_policy_that_loses_an_unstable_plant():
    # The action's effect is about one standard error, so many fits get even its sign wrong.
    assert unstable(RUNAWAY, passing(RUNAWAY, 20, 30, noise=0.1, excitation=0.1)) == []


def test_ample_data_with_the_same_noise_passes_a_near_optimal_policy():
    policies = passing(RUNAWAY, 3, 10_000, noise=0.1, excitation=0.1)
    costs = [RUNAWAY.score(policy) for policy in policies.values()]
    assert costs == pytest.approx([RUNAWAY.score(RUNAWAY.lqr())] * 3, rel=0.03)


def test_scarce_noisy_data_seldom_passes_a_policy_that_costs_more_than_no_control():
    # No policy can lose this plant, and the action is so weak that most effort is wasted.
    problem = Problem(lambda x, u: (0.7 * x + 0.02 * u,), [1], [0.1], [1], [2], horizon=40)
    policies = passing(problem, 20, 30, noise=0.2, excitation=0.5)
    # Now and then noise mimics a strong effect, and no check on that log could tell.
    assert sum(cost_over_open_loop(problem, policy) > 1.02 for policy in policies.values()) <= 3
    assert len(passing(problem, 2, 3000, noise=0.02)) == 2


def test_a_fit_that_reverses_the_action_where_there_is_no_data_passes_no_unstable_policy():
    # The action always pushes the same way, but harder near the bounds. A curve fitted there
    # crosses zero on its way in, with standard errors that give no warning.
    def step(x, u):
        return (0.97 * x + u * (0.03 + 0.6 * np.maximum(abs(x) - 0.6, 0)),)

    problem = Problem(step, [1], [0.1], [1], [1], horizon=200)
    assert unstable(problem, passing(problem, 6, 2000, noise=0.1, gap=0.5)) == []
    policies = passing(problem, 2, 2000, noise=0.002)
    assert (len(policies), unstable(problem, policies)) == (2, [])


def test_a_policy_that_passes_with_an_estimated_steady_input_settles_near_the_set_point():
    problem = Problem(lambda x, u: (0.95 * x + 0.1 * (u - 0.5),), [1], [1], [1], [1.5], 0, 0.5)
    task = Task((-1, 1), (-2, 2), (0, None))

    def offsets(seeds, rows):
        for policy in passing(problem, seeds, rows, task, noise=0.1).values():
            x = np.zeros(1)
            for _ in range(100):
                x = problem.step(x, policy(x))
            yield abs(x[0])

    assert max(offsets(12, 100), default=0) < 0.08
    assert list(offsets(3, 5000)) == pytest.approx([0] * 3, abs=0.04)


@pytest.mark.parametrize(("pole", "weight"), [(0.8, 10), (0.9, 30), (0.9, 100)])
def test_a_regulator_that_passes_costs_no_more_than_no_control(pole, weight):
    # Effort is almost free to second order, so a search from the LQR starts far too hard.
    class QuarticEffort(Problem):
        def cost(self, x, u):
            return super().cost(x, u) + weight * u[..., 0] ** 4

    def step(a, b, u):
        return pole * a + 0.1 * u, 0.8 * b + 0.1 * u

    problem = QuarticEffort(step, [1, 1], [0.001], [1, 1], [1], horizon=80)
    for policy in passing(problem, 1, 400).values():
        assert cost_over_open_loop(problem, policy) < 1.02
    easier = replace(problem, r=[1])
    (policy,) = passing(easier, 1, 400).values()
    assert cost_over_open_loop(easier, policy) < 1


@pytest.mark.parametrize("seed", range(2))
def test_a_regulator_replaces_a_worse_initial_policy_but_not_a_better_one(seed):
    # Small actions push one way and large ones the other. A local search finds only the small.
    problem = Problem(lambda x, u: (0.95 * x + 0.01 * u - 0.2 * u**3,), [1], [0.1], [1], [1])
    task, log = problem.plant().task, record(problem, 300, seed)

    def better(x):
        return np.tanh(4 * x)

    def worse(x):
        return 0.3 * x

    kept = fitted(task, log, initial_policy=better)
    assert problem.score(kept.policy) < 1.02 * problem.score(better)
    replaced = fitted(task, log, initial_policy=worse)
    assert replaced.verdict.passed
    assert problem.score(replaced.policy) < problem.score(worse)


@pytest.mark.parametrize("seed", range(3))
def test_a_log_with_a_few_end_stop_jolts_still_gives_a_policy_that_holds_the_plant(seed):
    problem = Problem(hanging_pendulum, [1, 0.1], [0.3], [1.2, 4], [3], horizon=150)
    u = np.repeat(np.random.default_rng(seed).uniform(-1, 1, (800, 1)), 5, axis=0)
    # Only the widest few swings reach the stop, which is there only while recording.
    x = swing(u, stop=0.95 * abs(swing(u)[:, 0]).max())
    agent = RLSPI(problem.plant().task, 0)
    agent.fit(x[:-1], u, -problem.cost(x[:-1], u), x[1:])
    assert problem.holds(agent.policy)
    assert cost_over_open_loop(problem, agent.policy) < 0.7


def rippled(load):
    """An integrator with cogging that is too fine for a polynomial. With no load, it rests at 0."""

    def step(x, u):
        return (x + 0.03 * (np.sin(10 * x + 1) - np.sin(1)) + 0.1 * u + load,)

    return Problem(step, [1], [0.05], [1], [3], horizon=100)


@pytest.mark.parametrize(
    ("problem", "rows"), [(rippled(0), 2000), (smooth_problem(51), 2000)], ids=["cogging", "waves"]
)
def test_a_true_equilibrium_is_not_contradicted_by_the_error_of_the_fit(problem, rows):
    policies = passing(problem, 3, rows)
    assert (len(policies), unstable(problem, policies)) == (3, [])


def test_a_policy_that_counts_on_the_misfit_of_a_rough_model_does_not_pass():
    # Each fit to so few rows smooths away a place where the plant sticks.
    problem = smooth_problem(51)
    assert unstable(problem, passing(problem, 2, 600)) == []


def test_a_false_equilibrium_is_contradicted_in_spite_of_the_error_of_the_fit():
    problem = rippled(0.1)
    agent = RLSPI(problem.plant().task, 0)
    with pytest.raises(LearningError):
        agent.fit(*record(problem, 2000, 0))
    assert agent.verdict.cause == "equilibrium"


def reactor(coupling):
    """The feed drives the heat, which runs away beyond 1.7: too far out for a log to show it."""

    def step(heat, feed, u):
        runaway = 0.1 * np.sign(heat) * np.exp(np.minimum(12 * (abs(heat) - 1.7), 5))
        return (
            0.9 * heat + 0.01 * heat**2 + coupling * feed + runaway,
            0.9 * feed - 0.03 * np.sin(7 * feed) + 0.02 * u,
        )

    return Problem(step, [1, 1], [1], [1, 1], [1], horizon=200)


@pytest.mark.parametrize(("coupling", "must_pass"), [(0.2, True), (0.6, False), (0.7, False)])
def test_no_policy_passes_that_counts_on_a_rough_fit_far_beyond_the_data(coupling, must_pass):
    # With strong coupling the heat overshoots to twice its bounds, whatever the action.
    problem = reactor(coupling)
    policies = passing(problem, 2, 1000, noise=0.001)
    assert unstable(problem, policies) == []
    assert len(policies) == 2 or not must_pass


class Rotor:
    """An angle that drifts towards 0, seen as its cosine and sine, so that its policy is global."""

    task = Task(([-1, -1], [1, 1]), (-1, 1), discount=0.9)

    def __init__(self, strength, pull, effort):
        self.strength, self.pull, self.effort = strength, pull, effort

    def sense(self, angle):
        return np.hstack([np.cos(angle), np.sin(angle)])

    def step(self, angle, u):
        return angle - self.pull * np.sin(angle) + self.strength * u

    def cost(self, angle, u):
        return (1 - np.cos(angle) + self.effort * u**2)[:, 0]

    def learn(self, rows, seed, noise=0.0, **settings):
        rng = np.random.default_rng(seed)
        angle, u = rng.uniform(-np.pi, np.pi, (rows, 1)), rng.uniform(-1, 1, (rows, 1))
        after = self.step(angle, u) + noise * rng.normal(size=(rows, 1))
        log = self.sense(angle), u, -self.cost(angle, u), self.sense(after)
        return fitted(self.task, log, **settings)

    def score(self, policy):
        angle, total = np.linspace(-3, 3, 30)[:, None], 0.0
        for k in range(60):
            u = policy(self.sense(angle))
            total += self.task.discount**k * self.cost(angle, u).mean()
            angle = self.step(angle, u)
        return total


def no_control(x):
    return np.zeros_like(x[..., :1])


def test_scarce_noisy_data_passes_no_global_policy_that_costs_more_than_no_control():
    rotor = Rotor(strength=0.05, pull=0.1, effort=0.1)
    open_loop = rotor.score(no_control)
    agents = [rotor.learn(40, seed, noise=0.5) for seed in range(5)]
    costs = [rotor.score(agent.policy) for agent in agents if agent.verdict.passed]
    assert max(costs, default=0) < open_loop
    ample = rotor.learn(5000, 0, noise=0.05)
    assert ample.verdict.passed
    assert rotor.score(ample.policy) < 0.9 * open_loop


def test_no_global_policy_passes_where_control_gains_nothing():
    # The action is so weak and so dear that the best policy is all but no control.
    rotor = Rotor(strength=0.02, pull=0.3, effort=1)
    agent = rotor.learn(300, 0)
    assert not agent.verdict.passed or rotor.score(agent.policy) < 0.98 * rotor.score(no_control)


def test_a_global_policy_replaces_an_initial_policy_only_for_a_clear_gain():
    rotor = Rotor(strength=0.2, pull=0.1, effort=0.1)

    def proportional(gain):
        return lambda x: np.clip(-gain * np.arctan2(x[..., 1:], x[..., :1]), -1, 1)

    good, poor = proportional(2), proportional(0.1)
    agent = rotor.learn(500, 0, initial_policy=good)
    ratio = rotor.score(agent.policy) / rotor.score(good)
    assert ratio < 0.98 if agent.verdict.passed else ratio == pytest.approx(1)
    agent = rotor.learn(500, 0, initial_policy=poor)
    assert agent.verdict.passed
    assert rotor.score(agent.policy) < 0.9 * rotor.score(poor)
