"""`learn` passes a regulator only once the plant has borne it out, within the steps given."""

import numpy as np
import pytest

from rlspi import RLSPI, LearningError, Plant, Task

TASK = Task((-1, 1), (-1, 1), (0, 0), state_names="level")


class Tank:
    """Its valve sticks unless the command jumps by over `stiction`, as exploration makes it."""

    def __init__(self, stiction=0.0, noise=0.002):
        self.stiction, self.noise = stiction, noise
        self.rng, self.seen = np.random.default_rng(0), []
        self.plant = Plant(TASK, self.step, lambda x, u: -(x @ x + u @ u), self.reset)

    def reset(self, rng):
        self.valve = self.command = 0.0
        return rng.uniform(-0.6, 0.6, 1)

    def step(self, x, u):
        if abs(u[0] - self.command) >= self.stiction:
            self.valve = u[0]
        self.command = u[0]
        self.seen.append((x[0], u[0]))
        return 0.98 * x + 0.05 * self.valve + self.noise * self.rng.normal()


@pytest.mark.parametrize("seed", range(3))
def test_a_regulator_that_holds_only_the_model_is_refused(seed):
    on_the_model, agent, tank = RLSPI(TASK, seed), RLSPI(TASK, seed), Tank(stiction=0.04)
    on_the_model.learn(Tank(stiction=0.04).plant, 900, improve=False)
    assert on_the_model.improve().passed
    with pytest.raises(LearningError, match=r"with no exploration, state 'level' stayed about"):
        agent.learn(tank.plant, 1000)
    assert (agent.verdict.cause, agent.policy.passed, len(tank.seen)) == ("mismatch", False, 1000)
    assert not agent.improve().passed


@pytest.mark.parametrize("noise", [0.002, 0.05])
@pytest.mark.parametrize("trial_length", [None, 50, np.inf])
def test_the_last_tenth_of_the_steps_are_the_policys_own(noise, trial_length):
    agent, tank = RLSPI(TASK, 0, trial_length=trial_length), Tank(noise=noise)
    agent.learn(tank.plant, 1000)
    x, u = np.transpose(tank.seen)
    is_own = agent.policy(x[:, None])[:, 0] == u
    assert len(u) == agent.verdict.steps == 1000
    assert is_own[900:].all()
    assert not is_own[:900].any()
    assert "A test of 100 steps on the plant bore that out." in agent.verdict.reason


def test_exploration_goes_on_after_a_test_even_if_the_plant_raised_in_it():
    class Faulty(Tank):
        def step(self, x, u):
            if len(self.seen) == 950:
                raise OSError
            return super().step(x, u)

    agent = RLSPI(TASK, 0)
    with pytest.raises(OSError):  # noqa: PT011
        agent.learn(Faulty().plant, 1000)
    assert agent.act([0.1]) != agent.policy([0.1])
    agent.learn(Tank().plant, 500)
    assert "bore that out" in agent.verdict.reason


def test_a_model_that_foretells_every_step_needs_no_test():
    agent, tank = RLSPI(TASK, 0), Tank(noise=0)
    agent.learn(tank.plant, 500)
    x, u = tank.seen[-1]
    assert agent.policy.passed
    assert agent.policy([x]) != u


def test_a_regulator_found_too_late_for_a_test_passes_in_the_next_call():
    # There is no excitation until the last tenth of the first call.
    agent = RLSPI(TASK, 0, improve_every=None, exploration=0)

    class Late(Tank):
        def step(self, x, u):
            if len(self.seen) == 900:
                agent.exploration = 0.8
            return super().step(x, u)

    tank = Late()
    with pytest.raises(LearningError, match="no steps left to test it"):
        agent.learn(tank.plant, 1000)
    assert agent.verdict.cause == "unproven"
    agent.learn(tank.plant, 200)
    assert agent.policy.passed


def test_an_overshoot_that_the_model_foretells_is_no_runaway():
    # From the edge of the region, a cheap action takes the speed past twice its bounds.
    task, rng, fastest = (
        Task(([-1, -1], [1, 1]), (-1, 1), ([0, 0], 0)),
        np.random.default_rng(0),
        [],
    )

    def step(x, u):
        x = np.array([x[0] + 0.02 * x[1], x[1] + u[0]]) + 1e-3 * rng.normal(size=2)
        fastest.append(abs(x[1]))
        return x

    def reset(rng):
        return np.array([rng.choice([-0.65, 0.2, 0.65]), 0])

    agent = RLSPI(task, 0, improve_every=None, trial_length=40)
    agent.learn(Plant(task, step, lambda x, u: -(x**2 @ [1, 0.02] + 0.01 * u @ u), reset), 2000)
    assert max(fastest[1800:]) > 2
    assert "bore that out" in agent.verdict.reason


def test_the_test_stops_at_the_first_real_runaway():
    class Reversed(Tank):
        def step(self, x, u):
            return super().step(x, u) - 0.5 * u * (len(self.seen) > 900)

    agent, tank = RLSPI(TASK, 0, improve_every=None), Reversed()
    with pytest.raises(LearningError, match="the plant was lost from"):
        agent.learn(tank.plant, 1000)
    assert 900 < next(each.steps for each in agent._verdicts if not each.passed) < 940
    assert not agent.policy.passed
