"""An agent inside someone else's loop: guards, threads, processes, drift and rest."""

import copy
import importlib.util
import math
import multiprocessing
import pickle
import random
import runpy
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from problems import Problem

import rlspi

ROOT = Path(__file__).parents[2]
SPRING, PENDULUM = rlspi.plants.mass_spring(), rlspi.plants.upright_pendulum()
GAIN = np.array([[0.3, 0.3]])
STATES = np.random.default_rng(0).uniform(-0.2, 0.2, (40, 2))
KINDS = [rlspi.RLSPI, rlspi.ClassicRLSPI]
both = pytest.mark.parametrize("kind", KINDS)


def make(kind, **options):
    return kind(SPRING.task, 0, **{"initial_policy": GAIN, **options})


def drive(agent, steps, x=(-0.2, 0.2)):
    for _ in range(steps):
        u = agent.act(x)
        agent.observe(x, u, SPRING.reward(x, u), x := SPRING.step(x, u))
    return x


@both
def test_without_a_schedule_only_improve_changes_the_policy(kind):
    agent = make(kind, improve_every=None)
    drive(agent, 3000)
    assert agent.verdict.cause == "untried"
    np.testing.assert_allclose(agent.policy.gain, GAIN)
    assert agent.improve().passed
    assert np.abs(agent.policy.gain - GAIN).max() > 0.1


@pytest.mark.parametrize("initial", [GAIN, lambda x: -GAIN @ x, make(rlspi.RLSPI).policy])
def test_the_initial_policy_is_in_charge_until_a_learned_one_passes(initial):
    agent = make(rlspi.RLSPI, initial_policy=initial, exploration=0)
    drive(agent, 600)
    assert (agent.verdict.cause, agent.policy.passed) == ("excitation", False)
    np.testing.assert_allclose([agent.act(x) for x in STATES], -STATES @ GAIN.T)
    agent.exploration = None
    agent.learn(SPRING, 1000)
    agent.exploration = 0
    np.testing.assert_allclose([agent.act(x) for x in STATES], agent.policy(STATES))
    assert np.abs(agent.policy.gain - GAIN).max() > 0.1


@both
@pytest.mark.parametrize("size", [0, 0.01, 0.2, 50])
def test_exploration_is_the_largest_noise_and_keeps_to_the_bounds(kind, size):
    agent = make(kind, exploration=size)
    largest = np.abs([agent.act([0.0, 0.0]) for _ in range(3000)]).max()
    assert 0.9 * min(size, 0.5) <= largest <= min(size, 0.5)


@both
@pytest.mark.parametrize("size", [-1, np.nan, np.inf, [1, 1]])
def test_bad_exploration_is_refused_and_the_old_one_kept(kind, size):
    agent = make(kind, exploration=0.1)
    with pytest.raises(ValueError, match="exploration"):
        agent.exploration = size
    assert agent.exploration == [0.1]


@both
@pytest.mark.parametrize("initial", [GAIN, lambda x: -GAIN @ x])
def test_outside_the_safe_bounds_the_initial_policy_acts_alone(kind, initial):
    agent = make(kind, initial_policy=initial, safe_bounds=([-0.15, -np.inf], [0.15, np.inf]))
    agent.learn(SPRING, 3000)
    assert agent.policy.passed
    for x in STATES:
        u = agent.act(x)
        assert agent.fallback_active == (abs(x[0]) > 0.15)
        assert agent.fallback_active == np.allclose(u, -GAIN @ x, rtol=1e-12, atol=0)


def test_an_initial_policy_that_raises_leaves_the_agent_usable():
    agent = make(rlspi.RLSPI, initial_policy=lambda x: 1 / float(x[0]), exploration=0)
    with pytest.raises(ZeroDivisionError):
        agent.act([0.0, 0.0])
    assert agent.act([0.1, 0.0]) == [0.5]


def go_on(agent, plant):
    agent.learn(plant, 700)
    return agent.policy


@both
def test_copies_go_on_alike_and_apart(kind):
    agent = make(kind, forgetting=0.999, safe_bounds=SPRING.task.state_bounds)
    agent.learn(SPRING, 333, improve=False)
    copies = copy.copy(agent), copy.deepcopy(agent), pickle.loads(pickle.dumps(agent))
    policies = [go_on(each, copy.deepcopy(SPRING)) for each in copies]
    assert agent.steps == 333
    expected = go_on(agent, SPRING)(STATES)
    for policy in policies:
        np.testing.assert_array_equal(copy.deepcopy(policy)(STATES), expected)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    "method", sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()})
)
def test_agents_plants_and_policies_cross_between_processes(method):
    agents = [make(kind) for kind in KINDS]
    with multiprocessing.get_context(method).Pool(1) as pool:
        learned = pool.starmap(rlspi.RLSPI.learn, [(agent, SPRING, 700) for agent in agents])
        for agent, history in zip(agents, learned, strict=True):
            np.testing.assert_array_equal(history.rewards, agent.learn(SPRING, 700).rewards)
            returned = pool.apply(copy.copy, [agent.policy])
            np.testing.assert_array_equal(returned(STATES), agent.policy(STATES))


@both
def test_looking_at_an_agent_does_not_change_its_run(kind, tmp_path):
    watched, alone = make(kind), make(kind)
    for _ in range(10):
        watched.learn(SPRING, 77, improve=False)
        watched.policy(STATES), watched.q(STATES[0], 0.1), watched.save(tmp_path / "agent")
    alone.learn(SPRING, 770, improve=False)
    np.testing.assert_array_equal(watched.policy(STATES), alone.policy(STATES))


@pytest.fixture
def restless():
    """Make threads change places as often as they can."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@both
def test_a_policy_is_swapped_whole_while_the_loop_goes_on(kind, restless, tmp_path):
    agent, probe = make(kind, improve_every=None, exploration=0), np.array([0.1, -0.15])
    # NumPy's generators drop the GIL and take it straight back. A waiting thread seldom wins that
    # race, and each drop restarts the timer by which it would force a switch, so it would starve.
    rng, actions = random.Random(0), set()

    def improve():
        policies = [agent.policy]
        for _ in range(8):
            enough = agent.steps + 300
            while agent.steps < enough and not stop.wait(0.001):
                pass
            agent.improve()
            agent.save(tmp_path / "agent")
            policies.append(rlspi.load(tmp_path / "agent").policy)
        return {policy(probe).item() for policy in policies}

    with ThreadPoolExecutor(1) as pool:
        stop = threading.Event()
        improving = pool.submit(improve)
        try:
            while not improving.done():
                x, u = np.split(np.array([rng.uniform(-0.3, 0.3) for _ in range(3)]), [2])
                # Actions grow dearer, so that each improvement has something to change.
                reward = SPRING.reward(x, u) - math.log1p(agent.steps / 1000) * u[0] ** 2
                agent.observe(x, u, reward, SPRING.step(x, u))
                actions.add(agent.act(probe).item())
        finally:
            stop.set()
    assert len(actions) > 2
    assert actions <= improving.result()


def test_threads_that_share_an_agent_lose_no_sample(restless):
    agent, alone = make(rlspi.RLSPI), make(rlspi.RLSPI)
    rows = np.random.default_rng(0).uniform(-0.3, 0.3, (3, 1500, 3))

    def feed(agent, rows):
        for x, u in zip(rows[:, :2], rows[:, 2], strict=True):
            agent.observe(x, u, SPRING.reward(x, u), SPRING.step(x, u))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(feed, [agent] * 3, rows))
    feed(alone, np.concatenate(rows))
    assert agent.improve().samples == alone.improve().samples == 4500
    np.testing.assert_allclose(agent._statistics().sums[:50], alone._statistics().sums[:50], 1e-9)


@both
def test_a_second_driver_is_refused_while_learn_runs(kind):
    agent, x = make(kind), STATES[0]

    def step(x, u):
        for call in intruders:
            with pytest.raises(RuntimeError, match=r"learn\(\) or fit\(\)"):
                pool.submit(call).result()
        return SPRING.step(x, u)

    intruders = [
        lambda: agent.act(x),
        lambda: agent.observe(x, 0.0, 0.0, x),
        lambda: agent.learn(SPRING, 1),
        lambda: agent.fit([x], [0.0], [0.0], [x]),
    ]
    with ThreadPoolExecutor(1) as pool:
        agent.learn(rlspi.Plant(SPRING.task, step, SPRING.reward), 3, improve=False)
    assert agent.steps == 3


def weakened(angle, speed, u, sin=math.sin):
    """The pendulum with half of its actuator's gain."""
    speed = speed + 0.05 * (15 * sin(angle) + 1.5 * u)
    return angle + 0.05 * speed, speed


@cache
def yardstick():
    """The weakened pendulum, and its optimal cost by trajectory optimisation."""
    problem = Problem(lambda *z: weakened(*z, np.sin), [1, 0.1], [0.1], [1.2, 3], [12])
    return problem, problem.optimum()


def excess(agent):
    problem, optimum = yardstick()
    return problem.score(agent.policy) / optimum - 1


@cache
def adapted(kind, forgetting=0.999):
    """The excess cost on the weakened pendulum at the change, and the agent 5,000 steps later."""
    start = {"initial_policy": [[14, 3.5]]} if kind is rlspi.ClassicRLSPI else {}
    agent = kind(PENDULUM.task, 0, forgetting=forgetting, **start)
    agent.learn(PENDULUM, 5000)
    before = excess(agent)
    agent.learn(rlspi.Plant(PENDULUM.task, lambda x, u: weakened(*x, *u), PENDULUM.reward), 5000)
    return before, agent


@both
def test_forgetting_follows_an_actuator_that_halves(kind):
    before, agent = adapted(kind)
    assert before > 1
    assert agent.verdict.passed
    assert excess(agent) < 0.02


def test_without_forgetting_the_old_plant_is_remembered():
    assert excess(adapted(rlspi.RLSPI, 1.0)[1]) > 0.02


def rest(agent, steps, noise, resolution=0.0, act=None):
    """Hold the weakened pendulum up. `noise` is on the sensors, as a share of the half-widths."""
    errors = noise * np.random.default_rng(0).standard_normal((steps, 2)) * [1.2, 3]
    x = seen = (0.1, 0.0)
    for first, second in errors.tolist():
        u = (act or agent.act)(seen).item()
        u = round(u / resolution) * resolution if resolution else u
        x, reward = weakened(*x, u), -(seen[0] ** 2 + 0.1 * seen[1] ** 2 + 0.1 * u * u)
        agent.observe(seen, u, reward, seen := (x[0] + first, x[1] + second))


@both
@pytest.mark.parametrize(
    ("steps", "noise", "resolution"),
    [(1_000_000, 0, 0), (20_000, 1e-3, 0), (20_000, 3e-2, 0), (20_000, 1e-3, 24 / 256)],
)
def test_rest_does_not_wind_up(kind, steps, noise, resolution):
    agent = copy.deepcopy(adapted(kind)[1])
    agent.exploration = 0
    rest(agent, steps, noise, resolution)
    assert agent.improve().passed
    assert excess(agent) < 0.02
    # It has not gone deaf either: the gain of the first pendulum is found again.
    agent.exploration = None
    agent.learn(PENDULUM, 8000)
    assert excess(agent) > 1


def test_noisy_rest_does_not_swamp_an_agent_that_never_forgets():
    agent = rlspi.RLSPI(PENDULUM.task, 0)
    agent.learn(rlspi.Plant(PENDULUM.task, lambda x, u: weakened(*x, *u), PENDULUM.reward), 1000)
    agent.exploration = 0
    rest(agent, 30_000, 0.05)
    assert agent.improve().passed
    assert excess(agent) < 0.02


@pytest.mark.parametrize("noise", [0, 1e-2])
def test_rest_does_not_wind_up_an_agent_that_only_observes(noise):
    agent = copy.deepcopy(adapted(rlspi.RLSPI)[1])
    rest(agent, 20_000, noise, act=agent.policy)
    assert agent.improve().passed
    assert excess(agent) < 0.02


@pytest.fixture(scope="module")
def controller(tmp_path_factory):
    """The example's compiled loop."""
    pytest.importorskip("Cython")
    folder = tmp_path_factory.mktemp("cython")
    shutil.copy(ROOT / "examples" / "cython_controller" / "controller.pyx", folder)
    # Cython finds rlspi/capi.pxd on sys.path, which an editable install may not extend.
    build = (
        f"import os, sys; sys.path.append({str(Path(rlspi.__file__).parents[1])!r}); "
        "os.environ['CFLAGS'] = '-O0 -ffp-contract=off'; "
        "from Cython.Build.Cythonize import main; main(['-iq', '-j0', 'controller.pyx'])"
    )
    subprocess.run([sys.executable, "-c", build], cwd=folder, check=True)
    (built,) = (path for path in folder.iterdir() if path.suffix in (".so", ".pyd"))
    spec = importlib.util.spec_from_file_location("controller", built)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@both
def test_a_compiled_caller_learns_as_a_python_loop_does(kind, controller):
    ours, theirs = (make(kind, improve_every=None, safe_bounds=([-1, -1], [0.1, 1])) for _ in "ab")
    x, fallbacks = controller.run(ours, 0.2, 0.2, 2000)
    assert list(x) == list(drive(theirs, 2000, (0.2, 0.2)))
    assert 0 < fallbacks < 2000
    assert ours.improve().passed == theirs.improve().passed
    np.testing.assert_allclose(ours.policy.gain, theirs.policy.gain, rtol=1e-6)


def test_a_compiled_caller_is_told_of_bad_input_and_of_a_busy_agent(controller):
    agent = make(rlspi.RLSPI)
    with pytest.raises(ValueError, match="not finite"):
        controller.run(agent, math.nan, 0, 10)
    plant = rlspi.Plant(SPRING.task, lambda x, u: controller.run(agent, 0, 0, 1), SPRING.reward)
    with pytest.raises(RuntimeError, match="The agent is in learn"):
        agent.learn(plant, 1)
    with pytest.raises(ZeroDivisionError):
        controller.run(make(rlspi.RLSPI, initial_policy=lambda x: 1 / 0), 0, 0, 1)
    assert agent.steps == 0


@both
@pytest.mark.parametrize("initial", [GAIN, lambda x: -GAIN @ x])
def test_a_loop_without_the_gil_shares_its_agent_with_python(kind, initial, controller, restless):
    agent = make(kind, initial_policy=initial, safe_bounds=([-0.2, -1], [0.2, 1]))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(controller.run, agent, 0.1, 0.1, 20_000)
        drive(agent, 500)
        assert isinstance(agent.improve(), rlspi.Verdict)
        running.result(timeout=60)
    assert agent.steps == 20_500
    assert np.isfinite(agent.policy(STATES)).all()


def test_the_cython_example_runs(controller, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "controller", controller)
    runpy.run_path(ROOT / "examples" / "cython_controller" / "run.py")
    assert capsys.readouterr().out.startswith("Passed")
