"""Many runs through joblib: seeds, settings and plants, or one agent's steps shared out.

The numbers do not depend on the back end, so `joblib.parallel_config(backend="dask")` moves the
same call to a cluster.
"""

import copy
import inspect
import io
import itertools
import pickle
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from rlspi._extras import require
from rlspi._validation import as_count
from rlspi.agents.model_based import RLSPI
from rlspi.errors import LearningError
from rlspi.plant import Plant
from rlspi.plant.gymnasium import GymnasiumPlant, reduce_with_edits
from rlspi.policy import Policy
from rlspi.results import Verdict

__all__ = ["plot", "run", "share"]

# A plant, or a function that builds one and may take a generator, as `rng`, for its noise.
type Source = Plant | Callable[..., Plant]

RESULTS = ("seed", "step", "reward", "score", "passed", "error")
MAX_RUNS = 1_000_000
# What ends one run only. A simulator may call sys.exit(); Ctrl-C ends them all.
FAILURES = (Exception, SystemExit)


def run(
    plants: Source | Mapping[str, Source],
    seeds: int | Iterable[int] = 5,
    steps: int = 2000,
    *,
    settings: Mapping[str, Iterable[Any]] | None = None,
    score: Callable[[Policy, Plant], float] | None = None,
    points: int = 10,
    n_jobs: int | None = None,
) -> Any:
    """Run `RLSPI` for every plant, combination of settings and seed, and return a DataFrame.

    Args:
        plants: A plant, a function that builds one, or a dict of those by name. A function with a
            parameter `rng` gets a generator for the plant's own noise.
        seeds: How many, or which.
        steps: The length of each run.
        settings: For any keyword of `RLSPI`, the list of values to try.
        score: `score(policy, plant)` gives your own measure, on a fresh copy of the plant.
        points: How many rows each run gives, evenly spaced in steps.
        n_jobs: As in joblib. By default, that of `joblib.parallel_config`, or else every core.

    Returns:
        The columns are `plant`, the settings, `seed`, `step`, `reward` (the mean a step since the
        row before), `score` if asked for, `passed` and `error`. A run that fails ends with a row
        whose `error` says why, and with a warning; the others go on.
    """
    pandas = require("pandas", "parallel")
    steps, points = as_count(steps, "steps"), as_count(points, "points")
    points = min(points, steps)
    ends = [steps * (i + 1) // points for i in range(points)]
    if not isinstance(plants, Mapping):
        plants = {getattr(plants, "__name__", "plant"): plants}
    grid = _grid(settings or {})
    numbers = (
        [as_count(seed, "a seed", 0) for seed in seeds]
        if isinstance(seeds, Iterable)
        else range(as_count(seeds, "seeds"))
    )
    count = len(plants) * len(numbers) * np.prod([float(len(v)) for v in grid.values()])
    if not 0 < count <= MAX_RUNS:
        raise ValueError(f"There must be 1 to {MAX_RUNS:,} runs, but these make {count:,.0f}")
    frozen = {name: _freeze(source) for name, source in plants.items()}
    labels, jobs = [], []
    for name, values, seed in itertools.product(frozen, itertools.product(*grid.values()), numbers):
        chosen = dict(zip(grid, values, strict=True))
        labels.append({"plant": name, **chosen, "seed": seed})
        jobs.append(partial(_one_run, frozen[name], chosen, seed, ends, score))

    n_jobs = _configured_jobs(-1) if n_jobs is None else n_jobs
    rows, failures = [], []
    for label, (found, error) in zip(labels, _map(jobs, n_jobs), strict=True):
        rows += [{**label, **row, "error": ""} for row in found or []]
        if error:
            step = ends[min(len(found or []), points - 1)]  # closing can fail after the last row
            rows.append({**label, "step": step, "passed": False, "error": error})
            failures.append(f"{label}: {error}")
    if failures:
        listed = "\n".join(failures[:10])
        warnings.warn(f"{len(failures)} of {len(jobs)} runs failed:\n{listed}", stacklevel=2)
    results = [name for name in RESULTS if score is not None or name != "score"]
    return pandas.DataFrame(rows, columns=["plant", *grid, *results])


def share(agent: RLSPI, plant: Source, steps: int = 2000, workers: int = 2) -> Verdict:
    """Like `agent.learn`, with the steps of a slow simulator shared among worker processes.

    Each worker drives its own copy of the plant, with the agent's settings and present policy, and
    with seeds drawn from the agent's. Their samples are merged into `agent`, which improves.

    Raises:
        LearningError: No policy has passed. The data is kept.
        RuntimeError: A worker failed. What all of them had gathered is kept.
    """
    if not isinstance(agent, RLSPI):
        raise TypeError(f"agent must be an RLSPI, got {type(agent).__name__}")
    steps = as_count(steps, "steps")
    workers, frozen = min(as_count(workers, "workers"), steps), _freeze(plant)
    jobs = [
        partial(_one_share, frozen, agent.spawn(seed), seed, (steps + i) // workers)
        for i, seed in enumerate(agent.draw_seeds(workers))
    ]
    outcomes = _map(jobs, min(workers, _configured_jobs(workers)))
    for worker, _ in outcomes:
        if worker is not None:
            agent.merge(worker)
    if errors := [error for _, error in outcomes if error]:
        raise RuntimeError(
            f"{len(errors)} of {workers} workers failed; the samples that came back are kept. "
            f"The first error:\n{errors[0]}"
        )
    if not agent.improve().passed and not agent.policy.passed:
        raise LearningError(str(agent.verdict))
    return agent.verdict


def plot(table: Any, y: str = "reward", ax: Any = None) -> Any:
    """Draw column `y` of a table from `run`, and return the Matplotlib axes.

    Each plant and setting has a line for the median over its seeds, in a band from their lowest
    to their highest. The legend counts the runs that failed.
    """
    if y not in table:
        raise ValueError(f"The table has no column {y!r}, only {list(table.columns)}")
    if ax is None:
        ax = require("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]
    # As text, since a setting may be None or an array.
    settings = table.loc[:, :"seed"].iloc[:, :-1].map(str)
    shown = [name for name in settings if settings[name].nunique() > 1] or ["plant"]
    lines, labels = [], []
    for values, runs in table.groupby([settings[name] for name in shown], sort=False):
        band = runs.groupby("step")[y].agg(["min", "median", "max"])
        lines += ax.plot(band.index, band["median"], marker=".")
        ax.fill_between(
            band.index, band["min"], band["max"], color=lines[-1].get_color(), alpha=0.2
        )
        label = ", ".join(
            v if k == "plant" else f"{k}={v}" for k, v in zip(shown, values, strict=True)
        )
        failed = int((runs["error"].fillna("") != "").sum())
        labels.append(label + (f" ({failed} failed)" if failed else ""))
    ax.set_xlabel("step")
    ax.set_ylabel("mean reward a step" if y == "reward" else y, parse_math=False)
    # Set afterwards, since a legend may drop labels that start with an underscore.
    for text, label in zip(ax.legend(lines, ["-"] * len(lines)).get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)
    return ax


def _grid(settings: Mapping[str, Any]) -> dict[str, list[Any]]:
    known = [name for name in inspect.signature(RLSPI).parameters if name not in ("task", "rng")]
    for name, values in settings.items():
        if name not in known:
            raise ValueError(f"RLSPI has no setting {name!r}; it has {', '.join(known)}")
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise TypeError(f"settings[{name!r}] must be a list of values to try, got {values!r}")
    return {name: list(values) for name, values in settings.items()}


def _freeze(source: Source) -> bytes:
    """Each run unpickles its own copy, so that none sees what another did to the plant."""
    if not isinstance(source, Plant) and not callable(source):
        raise TypeError(
            f"Expected an rlspi.Plant or a function that builds one, got {source!r:.80}"
        )
    try:
        return _dumps(source)
    except (TypeError, ValueError, pickle.PicklingError) as error:
        raise TypeError(
            "Each run needs its own plant, from a copy or from a function that builds all of it, "
            f"but {source!r:.80} cannot be pickled: {error}"
        ) from error


def _dumps(item: Any) -> bytes:
    """A pickle that takes local functions, and environments with their edits."""
    base = require("cloudpickle", "parallel").Pickler

    class Pickler(base):  # type: ignore[misc, valid-type]
        def reducer_override(self, part: Any) -> Any:
            reduced = reduce_with_edits(part)
            return super().reducer_override(part) if reduced is NotImplemented else reduced

    file = io.BytesIO()
    Pickler(file).dump(item)
    return file.getvalue()


@contextmanager
def _thaw(frozen: bytes, seed: Sequence[int]) -> Iterator[Plant]:
    """A plant of one's own, whose environment is closed afterwards."""
    source = pickle.loads(frozen)
    if not isinstance(source, Plant):
        noisy = "rng" in inspect.signature(source).parameters
        source = source(rng=np.random.default_rng(seed)) if noisy else source()
    if not isinstance(source, Plant):
        raise TypeError(f"The function must build an rlspi.Plant, got {type(source).__name__}")
    try:
        yield source
    finally:
        if isinstance(source, GymnasiumPlant):
            source.env.close()


def _one_run(
    frozen: bytes, settings: dict[str, Any], seed: int, ends: list[int], score: Any
) -> tuple[Any, str]:
    rows, earned = [], 0.0
    try:
        with _thaw(frozen, [seed, 1]) as plant:
            agent = RLSPI(plant.task, seed, **settings)
            for end in ends:
                length, before = end - agent.steps, earned
                history = agent.learn(plant, length, improve=end == ends[-1], progress=False)
                earned = float(history.rewards @ np.diff(history.steps, prepend=0))
                reward = (earned - before) / length
                row = {"step": end, "reward": reward, "passed": agent.policy.passed}
                if score is not None:
                    with _thaw(frozen, [seed, 2]) as fresh:
                        row["score"] = float(score(agent.policy, fresh))
                rows.append(row)
    except FAILURES as error:
        return rows, _describe(error)
    return rows, ""


def _one_share(frozen: bytes, agent: RLSPI, seed: int, steps: int) -> tuple[Any, str]:
    agent = copy.copy(agent)  # a job may be tried again, in this very process
    try:
        with _thaw(frozen, [seed, 1]) as plant:
            agent.learn(plant, steps, improve=False, progress=False)
    except FAILURES:
        return agent, traceback.format_exc()
    return agent, ""


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


class _Job:
    """A call that is pickled, if at all, by `_dumps`, since `score` may hold an environment."""

    def __init__(self, call: Callable[[], tuple[Any, str]]) -> None:
        self.call = call

    def __call__(self) -> tuple[Any, str]:
        return self.call()

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return pickle.loads, (_dumps(self.call),)
        except Exception as error:
            # The back end would report this without its cause.
            return partial, (tuple, (None, _describe(error)))


def _configured_jobs(default: int) -> int:
    """How many jobs at once `joblib.parallel_config` allows, if it says."""
    joblib = require("joblib", "parallel")
    _, n_jobs = joblib.parallel.get_active_backend()
    return default if n_jobs is None else int(joblib.effective_n_jobs(n_jobs))


def _numbered(index: int, job: Callable[[], Any]) -> tuple[int, Any]:
    return index, job()


def _map(jobs: Sequence[Callable[[], tuple[Any, str]]], n_jobs: int) -> list[tuple[Any, str]]:
    """Each job's result and error, in order, even if a simulator takes its process down."""
    joblib = require("joblib", "parallel")
    joblib.effective_n_jobs(n_jobs)  # a bad n_jobs is the caller's error, not each run's
    backend, _ = joblib.parallel.get_active_backend()
    options = {}
    if isinstance(backend, joblib.parallel.MultiprocessingBackend):
        # Its pool waits for ever for a process that has died. Loky's is local too, and notices.
        options = {"backend": "loky", "return_as": "generator_unordered"}
    elif backend.supports_return_generator:
        options = {"return_as": "generator_unordered"}
    done: dict[int, tuple[Any, str]] = {}

    def attempt(indices: list[int]) -> str:
        calls = (joblib.delayed(_numbered)(i, _Job(jobs[i])) for i in indices)
        try:
            for index, outcome in joblib.Parallel(n_jobs, **options)(calls):
                done[index] = outcome
        except Exception as error:
            return _describe(error)
        return ""

    # A crash ends the whole batch and names no job, so the oldest unfinished one is tried alone.
    while left := [i for i in range(len(jobs)) if i not in done]:
        attempt(left)
        oldest = [i for i in left if i not in done][:1]
        if oldest and (error := attempt(oldest)):
            done[oldest[0]] = None, error
    return [done[i] for i in range(len(jobs))]
