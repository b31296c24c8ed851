"""Gymnasium environments as plants."""

import copy
import pickle
import random
import threading

import control
import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from gymnasium.utils import EzPickle
from gymnasium.wrappers import TimeLimit

from rlspi import RLSPI, Plant, Task


class Decay(gymnasium.Env):
    """x' = 0.9 x + u, in an array that it overwrites. It notes each call."""

    def __init__(self, ends_after=None, shape=(1,)):
        self.observation_space = Box(-2, 2, shape, np.float64)
        self.action_space = Box(-1, 1, shape, np.float64)
        self.x, self.calls, self.ends_after = np.zeros(shape), [], ends_after

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x[:], self.age = self.np_random.uniform(-2, 2, self.x.shape), 0
        self.calls.append("reset")
        return self.x, {}

    def step(self, u):
        assert self.action_space.contains(u)
        reward = -float((self.x**2 + u**2).sum())
        self.x[:], self.age = 0.9 * self.x + u, self.age + 1
        self.calls.append("step")
        return self.x, reward, self.age == self.ends_after, False, {}


def decay_plant(env, **options):
    return Plant.from_gymnasium(env, equilibrium=([0], [0]), **options)


def test_a_time_limit_resets_but_is_not_termination():
    env = Decay()
    plant = decay_plant(TimeLimit(env, 3))
    agent = RLSPI(plant.task, 0)
    agent.learn(plant, 600)
    gain, cost, _ = control.dlqr(0.9, 1, 1, 1)
    assert "step" * 4 not in "".join(env.calls)
    assert agent.policy.gain == pytest.approx(gain, abs=1e-4)
    assert agent.q([1], agent.policy([1])) == pytest.approx(-cost[0, 0], rel=1e-3)


def test_termination_reaches_the_learner_and_ends_the_trial():
    env = Decay(ends_after=2)
    plant = decay_plant(env)
    agent = RLSPI(plant.task, 0)
    agent.learn(plant, 6, improve=False)
    assert env.calls == ["reset", "step", "step"] * 3
    assert len(agent._statistics().ended) == 3


def test_a_given_reward_replaces_the_environments():
    plant = decay_plant(Decay(), reward=lambda x, u: -(x @ x + 5 * u @ u))
    agent = RLSPI(plant.task, 0)
    agent.learn(plant, 400)
    assert agent.policy.gain == pytest.approx(control.dlqr(0.9, 1, 1, 5)[0], abs=1e-4)


def test_the_seed_fixes_a_run_whole_or_in_pieces():
    def rewards(seed, pieces):
        plant = Plant.from_gymnasium("Pendulum-v1")
        agent = RLSPI(plant.task, seed, improve_every=None)
        return [agent.learn(plant, steps, improve=False) for steps in pieces][-1].rewards

    assert (rewards(1, [70]) == rewards(1, [7, 63])).all()
    assert (rewards(1, [70]) != rewards(2, [70])).all()


@pytest.mark.parametrize(
    "meddle",
    [
        lambda plant: (plant.env.reset(), plant)[1],
        lambda plant: (plant.env.unwrapped.step(np.zeros(1)), plant)[1],
        lambda plant: decay_plant(plant.env),
        lambda plant: pickle.loads(pickle.dumps(plant)),
        copy.deepcopy,
    ],
)
def test_a_trial_does_not_resume_once_the_environment_may_have_moved(meddle):
    plant = decay_plant(TimeLimit(Decay(), 100))
    agent = RLSPI(plant.task, 0, exploration=0.1)
    agent.learn(plant, 3, improve=False)
    plant = meddle(plant)
    plant.env.unwrapped.calls.clear()
    agent.learn(plant, 2, improve=False)
    assert plant.env.unwrapped.calls == ["reset", "step", "step"]


def test_hidden_state_cannot_be_set():
    plant = decay_plant(Decay())
    x = plant.reset(np.random.default_rng(0))
    with pytest.raises(ValueError, match="cannot be set"):
        plant.step(x + 1, np.zeros(1))
    assert plant.step(x, np.zeros(1)) == pytest.approx(0.9 * x)


def test_adapting_leaves_the_environment_unmodified():
    env = gymnasium.make("Pendulum-v1").unwrapped
    env.reset(seed=0)
    attributes, state = dict(vars(env)), env.state.copy()
    Plant.from_gymnasium(env)
    copy.copy(env).step(np.ones(1))
    assert (env.state == state).all()
    assert vars(env).keys() == attributes.keys()


class Remote(gymnasium.Env):
    """Keeps its state in another object, as a client of a simulator does."""

    def __init__(self):
        self.far = Decay()
        self.observation_space, self.action_space = Box(-2, 2), self.far.action_space

    def reset(self, *, seed=None, options=None):
        return self.far.reset(seed=seed)

    def step(self, u):
        return self.far.step(u)


@pytest.mark.parametrize(
    ("wrap", "resets"), [(lambda env: env, 2), (lambda env: TimeLimit(env, 99), 1)]
)
def test_a_trial_resumes_only_if_a_move_would_have_been_seen(wrap, resets):
    env = Remote()
    plant = decay_plant(wrap(env))
    agent = RLSPI(plant.task, 0, exploration=0.1)
    agent.learn(plant, 3, improve=False)
    agent.learn(plant, 3, improve=False)
    assert env.far.calls.count("reset") == resets


def test_a_step_by_hand_is_refused_after_a_reset_but_not_after_an_edit():
    env = gymnasium.make("Pendulum-v1")
    plant, u = Plant.from_gymnasium(env), np.zeros(1)
    x = plant.step(plant.reset(np.random.default_rng(0)), u)
    env.unwrapped.g = 5.0
    x = plant.step(x, u)
    env.reset()
    with pytest.raises(ValueError, match="not at x"):
        plant.step(x, u)


class Geared(Decay, EzPickle):
    """Pickles as its constructor's arguments, as MuJoCo's environments do."""

    def __init__(self):
        Decay.__init__(self)
        EzPickle.__init__(self)
        self.gear, self.drive = 1, self.in_gear

    def in_gear(self, u):
        return self.gear * u

    def step(self, u):
        return super().step(self.drive(u))


COPIERS = [copy.copy, copy.deepcopy, lambda plant: pickle.loads(pickle.dumps(plant, 5))]


def first_step(plant):
    return plant.step(plant.reset(np.random.default_rng(0)), np.ones(1))


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_keeps_the_edits_of_an_environment_that_pickles_its_arguments(copier):
    plant = decay_plant(TimeLimit(Geared(), 9))
    plant.env.unwrapped.gear = -1
    assert first_step(copier(copier(plant))) == pytest.approx(first_step(decay_plant(Decay())) - 2)


@pytest.mark.parametrize("copier", COPIERS[1:])
@pytest.mark.parametrize("held", [lambda env: threading.Lock(), lambda env: env.x[:1]])
def test_an_environment_whose_edits_cannot_be_copied_is_refused(copier, held):
    env = Geared()
    env.engine = held(env)
    with pytest.raises(TypeError, match=r"Geared.*'engine'.*pass a function"):
        copier(decay_plant(env))


@pytest.mark.parametrize("copier", COPIERS[1:])
def test_mujoco_is_copied_with_its_edits_and_its_moves_are_seen(copier):
    pytest.importorskip("mujoco")
    pytest.importorskip("imageio")
    env = gymnasium.make("InvertedPendulum-v5").unwrapped
    plant = Plant.from_gymnasium(env, (-np.ones(4), np.ones(4)))
    env.model.actuator_gear[0, 0] *= -1
    x = first_step(plant)
    assert (first_step(copier(copier(plant))) == x).all()
    assert plant.can_resume(x)
    env.step(np.zeros(1))
    assert not plant.can_resume(x)
    env.positions = env.data.qpos
    with pytest.raises(TypeError, match=r"'positions'.*a view"):
        copier(plant)


@pytest.mark.parametrize("wrapper", [wrappers.NormalizeObservation, wrappers.NormalizeReward])
def test_running_normalisation_is_named_and_frozen_normalisation_is_accepted(wrapper):
    env = TimeLimit(wrapper(Decay()), 9)
    with pytest.raises(ValueError, match=f"{wrapper.__name__}.*update_running_mean"):
        decay_plant(env)
    env.env.update_running_mean = False
    decay_plant(env, state_bounds=(-2, 2))


def test_a_normalised_reward_that_is_replaced_does_not_matter():
    decay_plant(wrappers.NormalizeReward(Decay()), reward=lambda x, u: -x @ x)


def test_the_sample_time_is_that_of_the_outermost_step():
    env = gymnasium.Wrapper(gymnasium.make("Pendulum-v1"))
    env.dt = 0.2
    assert Plant.from_gymnasium(TimeLimit(env, 9)).task.dt == 0.2
    assert Plant.from_gymnasium(wrappers.MaxAndSkipObservation(env, 2)).task.dt == 0.4
    if hasattr(wrappers, "RepeatAction"):
        assert Plant.from_gymnasium(wrappers.RepeatAction(env.env, 2)).task.dt == 0.1


def test_spaces_give_the_task():
    task = Plant.from_gymnasium("Pendulum-v1").task
    assert task == Task(([-1, -1, -8], [1, 1, 8]), ([-2], [2]), None, 0.99, 0.05)
    plant = Plant.from_gymnasium(Decay(shape=(2, 1)))
    assert plant.step(plant.reset(np.random.default_rng(0)), np.zeros(2)).shape == (2,)


@pytest.mark.parametrize(
    ("spaces", "options", "message"),
    [
        ({"observation_space": Box(-np.inf, 1, (1,))}, {}, r"entries \[0\].*state_bounds"),
        ({"observation_space": Box(0, np.finfo("f").max, (1,))}, {}, "state_bounds"),
        ({"action_space": Box(-np.inf, np.inf, (1,))}, {}, "Give action_bounds"),
        ({"action_space": Discrete(2)}, {}, "action_space must be a Box"),
        ({"observation_space": Dict(p=Box(0, 1))}, {}, "FlattenObservation"),
        ({"observation_space": Tuple([Discrete(2), Dict(p=Box(0, 1))])}, {}, "FlattenObservation"),
        ({"observation_space": Tuple([Discrete(2)])}, {}, "rlspi.finite"),
        ({"action_space": Dict(f=Box(0, 1))}, {}, "TransformAction"),
        ({"action_space": Box(0, 5, (1,), int)}, {}, "real numbers"),
        ({}, {"action_bounds": ([-2], [1])}, "within the action space"),
        ({}, {"state_bounds": ([0, 0], [1, 1])}, r"\(1, 1\).*\(2, 1\)"),
    ],
)
def test_unfit_environments_are_named(spaces, options, message):
    env = Decay()
    vars(env).update(spaces)
    with pytest.raises((ValueError, TypeError), match=message):
        Plant.from_gymnasium(env, **options)


def test_an_unknown_id_is_a_value_error():
    with pytest.raises(ValueError, match="Pendulun"):
        Plant.from_gymnasium("Pendulun-v1")


def test_mujocos_inverted_pendulum_scores_in_full():
    pytest.importorskip("mujoco")
    pytest.importorskip("imageio")
    box = np.array([1, 0.3, 2, 3])
    plant = Plant.from_gymnasium(
        "InvertedPendulum-v5",
        (-box, box),
        reward=lambda x, u: -(x**2 @ [1, 10, 0.1, 0.1] + 0.1 * u @ u),
        equilibrium=(np.zeros(4), [0]),
    )
    agent = RLSPI(plant.task, 0)
    agent.learn(plant, 3000)
    x, score, over = plant.env.reset(seed=0)[0], 0, [False]
    while not any(over):
        x, reward, *over, _ = plant.env.step(agent.policy(x))
        score += reward
    assert score == 1000


def test_the_heater_board_is_held_with_no_steady_input_given():
    tclab = pytest.importorskip("tclab")
    random.seed(0)
    board, goal, clock = (
        tclab.TCLabModel(synced=False),
        np.array([45, 35]),
        iter(range(3, 10**6, 3)),
    )
    board.update(0)

    def step(x, u):
        board.Q1(u[0]), board.Q2(u[1]), board.update(next(clock))
        return np.array([board.T1, board.T2])

    task = Task(([20, 20], [60, 50]), ([0, 0], [100, 100]), (goal, None), dt=3)
    plant = Plant(
        task,
        step,
        lambda x, u: -(((x - goal) ** 2).sum() + 0.002 * u @ u),
        reset=lambda rng: [board.T1, board.T2],
    )
    agent = RLSPI(task, 0, improve_every=2000)
    agent.learn(plant, 4000)
    path = [step(None, [0, 0]) for _ in range(500)]
    for _ in range(800):
        path.append(step(None, agent.policy(path[-1])))
    assert np.abs(np.array(path[-400:]) - goal).max() < 1
