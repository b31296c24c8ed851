"""What the two agents share: the interface, and the driving of their kernel."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlspi._chunks import in_chunks
from rlspi._ext.learner import NEVER, Learner
from rlspi._ext.loop import Handle, Loop, replay
from rlspi._validation import (
    Array,
    Batch,
    as_batch,
    as_count,
    as_floats,
    as_one_or_rows,
    as_positive,
    as_vector,
    check_finite,
)
from rlspi.errors import LearningError
from rlspi.plant import Plant
from rlspi.policy import Policy, as_policy
from rlspi.results import History, Verdict
from rlspi.task import Task, as_box, check_agreement, check_task
lazy from rlspi.checkpoint import save_agent
lazy from rlspi.logs import transitions

CHECKPOINT_EVERY = 100_000
TRIAL_LENGTH = 20
KEPT_VERDICTS = 100
# As a share of the actions' half-widths.
EXPLORATION = 0.2


class Agent:
    """The interface of `RLSPI` and `ClassicRLSPI`."""

    _core: Learner

    def __init__(
        self,
        task: Task,
        initial_policy: Any,
        forgetting: float,
        improve_every: int | str | None,
        trial_length: float | None,
    ) -> None:
        self._task = check_task(task)
        self._initial = as_policy(task, initial_policy)
        self._has_initial = initial_policy is not None
        if improve_every is not None and improve_every != "auto":
            improve_every = as_count(improve_every, "improve_every")
        if trial_length is not None:
            endless = trial_length in (math.inf, NEVER)
            trial_length = NEVER if endless else as_count(trial_length, "trial_length")
        # Keyword arguments, in the types of JSON, that rebuild this agent.
        self._settings: dict[str, Any] = {
            "forgetting": as_positive(forgetting, "forgetting", 1),
            "improve_every": improve_every,
            "trial_length": trial_length,
        }
        self._verdicts: deque[Verdict] = deque(maxlen=KEPT_VERDICTS)
        self._driving, self._improving = threading.Lock(), threading.RLock()

    def _attach(self, core: Learner, exploration: ArrayLike | None, safe_bounds: Any) -> None:
        self._core, self._handle = core, Handle(core)
        self.exploration = exploration
        if safe_bounds is not None:
            box = as_box(safe_bounds, "safe_bounds", self._task.n_states)
            core.buffers()["safe_bounds"][:] = np.concatenate(box)

    @property
    def task(self) -> Task:
        """The task that this agent learns."""
        return self._task

    @property
    def steps(self) -> int:
        """How many transitions it has seen."""
        return self._core.steps

    @property
    def policy(self) -> Policy:
        """The present policy, without exploration. Later learning does not change it."""
        raise NotImplementedError

    @property
    def verdict(self) -> Verdict:
        """The outcome of the latest improvement."""
        raise NotImplementedError

    @property
    def history(self) -> History:
        """A summary of everything so far."""
        steps, width, sums = self._core.history()
        ends = np.minimum(np.arange(width, steps + width, width), steps)
        return History(ends, sums[: len(ends)] / np.diff(ends, prepend=0), tuple(self._verdicts))

    @property
    def exploration(self) -> Any:
        """The largest noise added to each action, in its own units. Set it to 0 to stop."""
        return self._core.buffers()["exploration"].copy()

    @exploration.setter
    def exploration(self, size: ArrayLike | None) -> None:
        m = self._task.n_actions
        usual = self._usual_exploration() * self._task.scaling.half_width[-m:]
        given = usual if size is None else as_floats(size, "exploration")
        given = as_vector(np.full(m, given) if given.ndim == 0 else given, m, "exploration")
        if check_finite(given, "exploration").min() < 0:
            raise ValueError(f"exploration must not be negative, got {size!r}")
        self._core.buffers()["exploration"][:], self._core.adaptive = given, size is None
        self._on_exploration()

    @property
    def fallback_active(self) -> bool:
        """Whether the last `act` found the state outside `safe_bounds`."""
        return self._core.fallback_active

    def act(self, x: ArrayLike) -> Array:
        """An action for state `x`, with exploration, within the bounds."""
        return self._core.act_once(x)

    def observe(
        self, x: ArrayLike, u: ArrayLike, reward: float, x_next: ArrayLike, terminated: bool = False
    ) -> None:
        """Learn from one transition, and improve if that is due.

        `terminated` means that no reward follows. A time limit is not termination.
        """
        if self._core.observe_once(x, u, reward, x_next, terminated):
            self._on_schedule()

    def learn(
        self,
        plant: Plant,
        steps: int = 2000,
        *,
        improve: bool = True,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int = CHECKPOINT_EVERY,
        progress: bool = True,
    ) -> History:
        """Drive `plant` for `steps` more steps, going on from the present trial.

        Args:
            plant: What to drive.
            steps: How long.
            improve: False leaves out the closing improvement of `RLSPI`, its test on the plant and
                its error, so that a run made in pieces equals an unbroken one.
            checkpoint: A file to save to every `checkpoint_every` steps, and at the end.
            progress: Whether a long run shows a bar, on a terminal only.

        Raises:
            LearningError: No policy has passed. The data is kept, so learning can go on.
        """
        steps, every = as_count(steps, "steps", 0), as_count(checkpoint_every, "checkpoint_every")
        loop, core = self._loop(plant), self._core
        if checkpoint is not None:
            self.save(checkpoint)  # a bad path should fail before the run, not after it

        def advance(most: int) -> int:
            before = core.steps
            if loop.run(most if checkpoint is None else min(most, every - before % every)):
                self._on_schedule()
            if checkpoint is not None and core.steps % every == 0:
                self.save(checkpoint)
            return core.steps - before

        with self._driven():
            if core.age >= 0 and not plant.can_resume(core.buffers()["state"].copy()):
                core.age = -1
            try:
                if improve:
                    self._run_and_conclude(advance, steps, progress)
                else:
                    in_chunks(advance, steps, progress)
            finally:
                if checkpoint is not None:
                    self.save(checkpoint)
        return self.history

    def fit(
        self,
        states: Any,
        actions: Any = None,
        rewards: Any = None,
        next_states: Any = None,
        terminated: Any = None,
        *,
        data: Any = None,
        time: str | int | None = None,
        encoding: str | None = None,
        improve: bool = True,
    ) -> Verdict:
        """Learn from recorded transitions, one in each row, on top of what is known already.

        With `data`, the other arguments name its columns instead. It is a pandas DataFrame, the
        path of a log, or a list of those, one for each trial. Consecutive rows then make the
        transitions, except across resets and gaps in the column `time`.

        `rewards` may be a function of the arrays of states and actions. It is then asked all over
        the bounds too, so that the data need not show every weight in it.

        Bad input raises, and leaves the agent as it was.

        Raises:
            LearningError: No policy has passed. The data is kept, so learning can go on.
        """
        batches: Iterable[Batch]
        function = rewards if callable(rewards) else None
        if data is None:
            sizes = self._task.n_states, self._task.n_actions
            batches = [as_batch(*sizes, states, actions, rewards, next_states, terminated)]
        else:
            columns = states, actions, rewards, next_states, terminated, time, encoding
            batches = transitions(self._task, data, *columns)
        self._fit(batches, improve, function)
        return self.verdict

    def _fit(self, batches: Iterable[Batch], improve: bool, reward: Any) -> None:
        with self._driven():
            before = self._core.get_state()
            try:
                for batch in batches:
                    self._replay(batch)
                if reward is not None:
                    self._know_reward(reward)
            except LearningError:
                raise
            except Exception:
                self._core.set_state(*before)
                raise
            if improve:
                self._conclude()

    def _replay(self, batch: Batch) -> None:
        core, first = self._core, self._core.steps

        def advance(most: int) -> int:
            done = core.steps - first
            part: list[Any] = [array[done : done + most] for array in batch]
            if replay(core, self._improves_in_fit, *part):
                self._on_schedule()
            return core.steps - first - done

        in_chunks(advance, len(batch[0]), progress=False)

    def q(self, x: ArrayLike, u: ArrayLike) -> Any:
        """The estimated return of taking action `u` in state `x` and then following the policy.

        One state and one action give a number, and k rows of each give shape (k,).
        """
        states, single = as_one_or_rows(x, self._task.n_states, "x")
        actions, _ = as_one_or_rows(u, self._task.n_actions, "u")
        if len(states) != len(actions):
            raise ValueError(f"x has {len(states)} rows, but u has {len(actions)}")
        values = self._q(np.hstack([check_finite(states, "x"), check_finite(actions, "u")]))
        return float(values[0]) if single else values

    def improve(self) -> Verdict:
        """Improve the policy now, and report. It may run on another thread beside `act`."""
        raise NotImplementedError

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole agent to one file, atomically. `rlspi.load` resumes it exactly."""
        save_agent(self, path)

    _improves_in_fit: bool

    def _usual_exploration(self) -> float:
        """The size of the noise that nobody chose, as a share of the actions' half-widths."""
        return EXPLORATION

    def _on_exploration(self) -> None:
        """Its size has been set."""

    def _know_reward(self, function: Callable[[Array, Array], Any]) -> None:
        """The reward is this function of the arrays of states and actions."""

    def _q(self, z: Array) -> Array:
        raise NotImplementedError

    def _on_schedule(self) -> None:
        """The kernel has asked for Python."""
        raise NotImplementedError

    def _run_and_conclude(self, advance: Callable[[int], int], steps: int, progress: bool) -> None:
        """`advance(most)` drives the plant, and returns how many steps it took."""
        in_chunks(advance, steps, progress)
        self._conclude()

    def _conclude(self) -> None:
        """End `learn` or `fit`."""
        raise NotImplementedError

    @contextmanager
    def _driven(self) -> Iterator[None]:
        if not self._driving.acquire(blocking=False):
            raise RuntimeError("This agent is already in learn() or fit(); run one at a time")
        try:
            self._core.driving = True
            yield
        finally:
            self._core.driving = False
            self._driving.release()

    def _loop(self, plant: Plant) -> Loop:
        if not isinstance(plant, Plant):
            raise TypeError(
                f"plant must be an rlspi.Plant, got {type(plant).__name__}; build one with "
                "Plant(task, step, reward), Plant.from_gymnasium or Plant.from_control"
            )
        check_agreement(self._task, plant.task)
        functions = plant.step, plant.reward, plant.terminal, plant.truncated, plant.reset
        length = self._settings["trial_length"]
        # Short trials cover the box, if they start all over it. A plant's own starts may not.
        mixed = length is None and plant.reset is not None
        return Loop(self._core, *functions, self._task.state_bounds, length or TRIAL_LENGTH, mixed)

    def to_state(self) -> tuple[dict[str, Any], dict[str, Array], dict[str, Policy]]:
        """Everything that this agent is, for `save`: a JSON header, arrays and policies."""
        with self._improving:
            counters, arrays = self._core.get_state()
            header = {
                "settings": self._settings,
                "counters": counters,
                "verdicts": [asdict(verdict) for verdict in self._verdicts],
            }
            return header, arrays, {"initial": self._initial} if self._has_initial else {}

    def _resume(
        self, header: dict[str, Any], arrays: dict[str, Array], policies: dict[str, Policy]
    ) -> None:
        self._core.set_state(header["counters"], arrays)
        self._verdicts.extend(Verdict(**fields) for fields in header["verdicts"])

    @classmethod
    def from_state(
        cls,
        task: Task,
        header: dict[str, Any],
        arrays: dict[str, Array],
        policies: dict[str, Policy],
    ) -> Agent:
        """The agent that `to_state` described."""
        build: Callable[..., Agent] = cls
        agent = build(task, rng=0, initial_policy=policies.get("initial"), **header["settings"])
        agent._resume(header, arrays, policies)
        return agent

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_state, (self._task, *self.to_state())

    def __repr__(self) -> str:
        return f"<{type(self).__name__} after {self.steps:,} steps: {self.verdict}>"


def seeds(rng: Any) -> list[list[int]]:
    """Seeds for the noise and for the resets, from whatever `default_rng` takes."""
    drawn: list[list[int]] = np.random.default_rng(rng).integers(2**63, size=(2, 2)).tolist()
    return drawn


def reach(task: Task, times: float) -> Array:
    """The state box, grown about its middle."""
    middle, half = np.mean(task.state_bounds, 0), task.scaling.half_width[: task.n_states]
    return np.array([middle - times * half, middle + times * half])
