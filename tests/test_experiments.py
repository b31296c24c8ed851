import os
import sys
import threading

import gymnasium
import joblib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.linalg import solve_discrete_are

from rlspi import RLSPI, LearningError, Plant, Task, experiments

TASK = Task((-1, 1), (-2, 2), ([0], [0]))
COST = solve_discrete_are([[1.1]], [[1]], [[1]], [[1]])
GAIN = 1.1 * COST / (1 + COST)


def builder(noise=0.01):
    """A local function, which workers receive by value: they cannot import this module."""
    task = TASK

    def build(rng):
        return Plant(
            task, lambda x, u: 1.1 * x + u + noise * rng.normal(), lambda x, u: -(x @ x + u @ u)
        )

    return build


def study(**options):
    plants = {"built": builder(), "copied": builder()(np.random.default_rng(0))}
    return experiments.run(
        plants,
        [3, 4],
        200,
        settings={"exploration": [None, 0.5], "max_degree": [2]},
        score=lambda policy, plant: policy.gain[0, 0],
        points=2,
        **options,
    )


@pytest.fixture(scope="module")
def table():
    return study(n_jobs=1)


def test_a_row_is_what_a_plain_run_gives():
    plant = builder(0)(np.random.default_rng(0))
    found = experiments.run(plant, [7], 300, points=3, n_jobs=1)
    rewards = RLSPI(TASK, 7).learn(plant, 300).rewards
    assert list(found) == ["plant", "seed", "step", "reward", "passed", "error"]
    assert found.step.tolist() == [100, 200, 300]
    assert found.passed.tolist() == [False, False, True]
    np.testing.assert_allclose(found.reward, rewards.reshape(3, 100).mean(1))


def test_every_combination_runs_and_learns(table):
    assert len(table) == table.reward.nunique() == 16
    np.testing.assert_allclose(table[table.step == 200].score, GAIN[0, 0], atol=0.02)


def test_processes_give_the_same_numbers(table):
    pd.testing.assert_frame_equal(study(n_jobs=2), table, check_exact=True)


def test_a_dask_cluster_gives_the_same_numbers_and_survives_a_failure(table):
    distributed = pytest.importorskip("distributed")
    agents = [RLSPI(TASK, 0), RLSPI(TASK, 0)]
    experiments.share(agents[0], builder(), 200)
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    )
    with cluster, distributed.Client(cluster) as client, joblib.parallel_config(backend="dask"):
        found = study()
        experiments.share(agents[1], builder(), 200)
        with pytest.warns(UserWarning, match="'forgetting': 2"):
            mixed = experiments.run(
                builder(),
                1,
                100,
                settings={"forgetting": [2, 1]},
                points=1,
                score=lambda policy, plant: os.getpid(),
            )
        assert mixed.score[1] in client.run(os.getpid).values()
    pd.testing.assert_frame_equal(found, table, check_exact=True)
    assert mixed.passed.tolist() == [False, True]
    assert agents[0].policy.gain == agents[1].policy.gain


def test_failures_are_reported_and_the_rest_is_kept():
    plants = {"good": builder(), "crash": lambda: os._exit(3), "raise": lambda: 1 / 0}
    with pytest.warns(UserWarning, match="2 of 3 runs failed") as caught:
        found = experiments.run(plants, 1, 100, settings={"exploration": [1.5]}, points=1, n_jobs=2)
    assert "{'plant': 'raise', 'exploration': 1.5, 'seed': 0}: ZeroDivision" in str(
        caught[-1].message
    )
    assert found.passed.tolist() == [True, False, False]
    assert "TerminatedWorkerError" in found.error[1]


def test_a_run_with_no_policy_is_a_failure_in_table_and_plot():
    with pytest.warns(UserWarning, match="No excitation"):
        found = experiments.run(builder(), 1, 100, settings={"exploration": [0]}, n_jobs=1)
    assert found.reward[:-1].notna().all()
    assert found.error.iloc[-1].startswith("LearningError")
    ax = experiments.plot(found.assign(plant=r"_$\x$"), ax=Figure().subplots())
    ax.figure.draw_without_rendering()
    assert ax.get_legend().get_texts()[0].get_text() == r"_$\x$ (1 failed)"


def test_the_plot_has_a_median_and_a_band_for_each_setting(table):
    ax = experiments.plot(table, ax=Figure().subplots())
    rewards = table.reward[:4].to_numpy().reshape(2, 2)
    assert len(ax.lines) == len(ax.collections) == 4
    assert ax.lines[0].get_ydata() == pytest.approx(rewards.mean(0))
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == set(rewards.flat)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"explore": [1]}}, "no setting 'explore'.*exploration"),
        ({"settings": {"exploration": 1}}, "list of values"),
        ({"seeds": []}, "make 0"),
        ({"seeds": 10**12}, "1,000,000 runs"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"plants": "mass_spring"}, "rlspi.Plant"),
    ],
)
def test_bad_arguments_are_refused_before_any_run(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        experiments.run(**{"plants": builder(), **options})


def test_shared_steps_all_count_and_repeat_with_the_seed():
    agents = [RLSPI(TASK, seed) for seed in (0, 0, 1)]
    verdicts = [experiments.share(agent, builder(), 201) for agent in agents]
    assert [verdict.samples for verdict in verdicts] == [201] * 3
    assert agents[0].policy.gain == agents[1].policy.gain != agents[2].policy.gain
    assert agents[0].policy.gain == pytest.approx(GAIN, abs=0.02)


def test_no_two_workers_or_calls_repeat_a_start_or_a_noise(tmp_path):
    task = TASK

    def build(rng):
        def step(x, u):
            (tmp_path / f"{x[0]!r} {u[0]!r} {rng.random()!r}").touch()
            return x

        return Plant(task, step, lambda x, u: 0.0)

    agent = RLSPI(TASK, 0, exploration=0.1, trial_length=1)
    for _ in range(2):
        with pytest.raises(LearningError, match="Too few"):
            experiments.share(agent, build, 4)
    starts, actions, noises = zip(*(path.name.split() for path in tmp_path.iterdir()), strict=True)
    assert len(set(starts)) == len(set(actions)) == len(set(noises)) == agent.verdict.samples == 8


def test_workers_keep_to_the_agents_safety_settings():
    def step(x, u):
        assert abs(u[0] + x[0]) <= (0.25 if abs(x[0]) <= 0.5 else 0)
        return 1.1 * x + u

    agent = RLSPI(TASK, 0, initial_policy=[[1]], safe_bounds=(-0.5, 0.5), exploration=0.25)
    assert experiments.share(agent, Plant(TASK, step, lambda x, u: -(x @ x + u @ u)), 200)


def test_a_workers_error_comes_through_with_its_samples_kept():
    left = iter(range(30))
    plant = Plant(TASK, lambda x, u: 0.5 * x + 0.1 * u + 0 * next(left), lambda x, u: -(x @ x))
    agent = RLSPI(TASK, 0)
    with pytest.raises(RuntimeError, match=r"(?s)2 of 2 workers failed.*StopIteration"):
        experiments.share(agent, plant, 200)
    assert agent.improve().samples == 60


def geared(log=os.devnull):
    """An environment that pickles as its constructor's arguments, edited to reverse its input."""

    class Geared(gymnasium.Env, gymnasium.utils.EzPickle):
        observation_space = gymnasium.spaces.Box(-1, 1, (1,), np.float64)
        action_space = gymnasium.spaces.Box(-2, 2, (1,), np.float64)

        def __init__(self):
            gymnasium.utils.EzPickle.__init__(self)
            self.gear = 1
            self.note("built")

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.x = self.np_random.uniform(-1, 1, 1)
            return self.x, {}

        def step(self, u):
            x, self.x = self.x, 1.1 * self.x + self.gear * u
            return self.x, -(x @ x + u @ u), False, False, {}

        def close(self):
            self.note("closed")

        def note(self, event):
            with open(log, "a") as file:
                print(event, file=file)

    env = Geared()
    env.gear = -1
    return env


@pytest.mark.parametrize("as_function", [False, True])
def test_workers_get_an_environments_edits(as_function):
    env = geared()

    def build():
        return Plant.from_gymnasium(env, equilibrium=(0, 0))

    source, agent = build if as_function else build(), RLSPI(TASK, 0)
    experiments.share(agent, source, 200)
    table = experiments.run(
        source, 1, 200, score=lambda policy, plant: env.gear * policy.gain[0, 0], points=1, n_jobs=2
    )
    assert [-agent.policy.gain[0, 0], table.score[0]] == pytest.approx([GAIN[0, 0]] * 2, rel=1e-3)


def test_an_environment_that_cannot_travel_is_refused_with_the_remedy():
    env = geared()
    env.engine = threading.Lock()
    with pytest.raises(TypeError, match=r"'engine'.*pass a function"):
        experiments.run(Plant.from_gymnasium(env))
    with pytest.warns(UserWarning, match="'engine'"):
        experiments.run(builder(), 1, 100, score=lambda policy, plant: env.gear, n_jobs=2)


def test_what_workers_build_is_closed_even_if_they_fail(tmp_path):
    plant = Plant.from_gymnasium(geared(tmp_path / "log"), equilibrium=(0, 0))
    experiments.share(RLSPI(TASK, 0), plant, 200)
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        experiments.run(plant, 1, 200, score=lambda policy, plant: 1 / 0, n_jobs=1)
    events = (tmp_path / "log").read_text().split()
    assert (events.count("built"), events.count("closed")) == (5, 4)


def test_an_error_in_closing_keeps_the_rows():
    env = geared()
    env.close = lambda: 1 / 0
    plant = Plant.from_gymnasium(env, equilibrium=(0, 0))
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        assert experiments.run(plant, 1, 200, points=1, n_jobs=1).passed.tolist() == [True, False]


def test_the_multiprocessing_back_end_gives_the_same_numbers(table):
    with joblib.parallel_config(backend="multiprocessing", n_jobs=2):
        pd.testing.assert_frame_equal(study(), table, check_exact=True)
        assert experiments.share(RLSPI(TASK, 0, initial_policy=lambda x: -x), builder(), 200)


def test_a_back_end_that_returns_only_lists_serves(table):
    class Listing(joblib.parallel.ThreadingBackend):
        supports_return_generator = False

    with joblib.parallel_config(backend=Listing(), n_jobs=2):
        pd.testing.assert_frame_equal(study(), table, check_exact=True)


def test_the_configured_number_of_jobs_is_kept_to():
    here, build = os.getpid(), builder()

    def only_here(rng):
        assert os.getpid() == here
        return build(rng)

    agents = [RLSPI(TASK, 0), RLSPI(TASK, 0)]
    experiments.share(agents[0], build, 200)
    with joblib.parallel_config(n_jobs=1):
        assert experiments.run(only_here, 2, 200, points=1).passed.all()
        experiments.share(agents[1], only_here, 200)
        table = experiments.run(build, 1, 200, score=lambda *_: os.getpid(), points=1, n_jobs=2)
    assert agents[0].policy.gain == agents[1].policy.gain
    assert table.score[0] != here


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_a_simulator_that_exits_fails_its_own_run_only(n_jobs):
    plant = Plant(TASK, lambda x, u: sys.exit("no licence"), lambda x, u: 0.0)
    with joblib.parallel_config(n_jobs=n_jobs):
        with pytest.warns(UserWarning, match="1 of 2 runs failed"):
            found = experiments.run({"exits": plant, "good": builder()}, 1, 200, points=1)
        with pytest.raises(RuntimeError, match="SystemExit: no licence"):
            experiments.share(RLSPI(TASK, 0), plant, 200)
    assert found.error.tolist() == ["SystemExit: no licence", ""]
