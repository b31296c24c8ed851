"""The public face of an identified model, in the user's units."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlspi._extras import require
from rlspi._validation import Array, as_floats, as_one_or_rows, as_vector, check_finite
from rlspi.data.segments import Segments
from rlspi.model import doubt
from rlspi.model.equations import equations
from rlspi.model.identified import Identified
from rlspi.model.trials import as_trials
from rlspi.task import Scaling
lazy from rlspi.plotting import free_run_figure

# `score` and `plot` take the starting state from this many rows, or this share of a short trial.
FIRST_ROWS, FIRST_SHARE = 30, 0.25


class Model:
    """A model of a plant, as `rlspi.identify` and `agent.model` give it. Print it.

    Its state is the measured outputs and then the hidden states, which have units of their own.
    Its inputs are the actions and then the measured disturbances, each with a dead time.

    Attributes:
        dt: The sample time, if it is known.
        names: Of the outputs and then the inputs.
    """

    def __init__(
        self,
        identified: Identified,
        scaling: Scaling,
        names: Sequence[str],
        n_actions: int,
        dt: float | None,
    ) -> None:
        self.identified, self.scaling, self.names, self.dt = identified, scaling, tuple(names), dt
        self._system = system = identified.system
        self._p, hidden = system.outputs, system.order - system.outputs
        inputs = len(system.delays)
        self._sizes = {"outputs": self._p, "actions": n_actions, "disturbances": inputs - n_actions}
        self._centre: Array
        self._unit: Array
        self._centre, self._unit = (
            np.concatenate([each[: self._p], [fill] * hidden, each[self._p :]])
            for each, fill in ((scaling.centre, 0.0), (scaling.half_width, 1.0))
        )

    @property
    def order(self) -> int:
        """How many states it has, measured and hidden. Dead time is not counted."""
        return self._system.order

    @property
    def delays(self) -> tuple[int, ...]:
        """Each input's dead time in steps: 0 if it moves the very next reading."""
        return tuple(self._system.delays.tolist())

    @property
    def fit(self) -> Array | None:
        """Each output's fit in %, in free runs over held-out rows; None if there were too few."""
        checked = self.identified.validation
        return None if checked is None else checked.fit.copy()

    @property
    def noise(self) -> Array:
        """The standard deviation of each output's error, one step ahead."""
        noise: Array = np.sqrt(self._system.noise) * self._unit[: self._p]
        return noise

    def simulate(
        self, actions: ArrayLike, first_outputs: ArrayLike, disturbances: ArrayLike | None = None
    ) -> Array:
        """A free run, with one row of outputs for each row of `actions`.

        `first_outputs` are the readings that go with the first rows, and give the starting state.
        One reading is taken for rest. Before the first row, the inputs were as they are in it.
        """
        trials = as_trials({"actions": actions, "disturbances": disturbances}, self._sizes)
        if len(trials["actions"]) > 1:
            raise ValueError("simulate takes one trial at a time")
        inputs = np.hstack([trials["actions"][0], trials["disturbances"][0]])
        first = as_floats(first_outputs, "first_outputs")
        is_series = self._p == 1 and first.ndim == 1
        first = first[:, None] if is_series else as_one_or_rows(first, self._p, "first_outputs")[0]
        if not 1 <= len(check_finite(first, "first_outputs")) <= len(inputs):
            raise ValueError(
                f"first_outputs must have 1 to {len(inputs)} rows, as actions has; got {len(first)}"
            )
        return self._free_run(inputs, first)

    def _free_run(self, inputs: Array, first: Array) -> Array:
        # Several readings show what the load is now.
        model = (self.identified.loaded if len(first) > 1 else None) or self.identified
        system, n, p = model.system, model.system.order, self._p
        inputs = (inputs - self._centre[self.order :]) / self._unit[self.order :]
        outputs = np.full((len(inputs), p), np.nan)
        outputs[: len(first)] = self.scaling.to_scaled(first)
        point = np.r_[model.usual_state(outputs[0]), inputs[0]]
        if len(first) == 1 and n > p:
            point = system.at_rest(point, np.arange(p, len(point)))
        whole, more = Segments.from_trials([outputs], [inputs]), system.start_up()[0]
        states = system.run(
            outputs, whole.delayed(system.delays), whole.spans(), point[None, :n], more
        )
        return self.scaling.to_user(states[:, :p])

    def free_runs(
        self, outputs: Any, actions: Any, disturbances: Any = None
    ) -> list[tuple[Array, Array, Array, int]]:
        """For each trial: its outputs, its inputs, the free run and how many rows started that."""
        signals = {"outputs": outputs, "actions": actions, "disturbances": disturbances}
        trials, runs = as_trials(signals, self._sizes), []
        for y, *inputs in zip(*(trials[name] for name in signals), strict=True):
            if len(y) < 2:
                raise ValueError(f"A free run needs 2 rows or more, got {len(y)}")
            first = max(1, min(FIRST_ROWS, int(FIRST_SHARE * len(y))))
            runs.append((y, np.hstack(inputs), self._free_run(np.hstack(inputs), y[:first]), first))
        return runs

    def score(self, outputs: Any, actions: Any, disturbances: Any = None) -> Array:
        """The free-run fit of each output in %: `100 (1 - |y - simulated| / |y - mean|)`.

        The first 30 rows of each trial, or its first quarter, give the starting state and do not
        count. An unstable plant has no free run to speak of: see `fit` instead.
        """
        runs = self.free_runs(outputs, actions, disturbances)
        y, simulated = (np.vstack([run[i][run[3] :] for run in runs]) for i in (0, 2))  # type: ignore[index]
        spread = np.linalg.norm(y - y.mean(0), axis=0)
        if not np.ptp(y, axis=0).all():
            raise ValueError(
                f"{self.names[np.ptp(y, axis=0).argmin()]} is constant, so it has no fit"
            )
        fit: Array = 100 * (1 - np.linalg.norm(y - simulated, axis=0) / spread)
        return fit

    def plot(self, outputs: Any, actions: Any, disturbances: Any = None) -> Any:
        """Draw a free run against these recordings, and return the Matplotlib figure."""
        runs = self.free_runs(outputs, actions, disturbances)
        return free_run_figure(self, runs, self.score(outputs, actions, disturbances))

    def _point(self, x: ArrayLike | None, u: ArrayLike | None) -> Array:
        n, p, m = self.order, self._p, len(self.delays)
        state = self._centre[:p] if x is None else check_finite(as_floats(x, "x"), "x")
        state = as_vector(state, n if state.size == n else p, "x")
        inputs = self._centre[n:] if u is None else check_finite(as_vector(u, m, "u"), "u")
        state = (state - self._centre[: len(state)]) / self._unit[: len(state)]
        point = np.r_[
            self.identified.usual_state(state[:p]), (inputs - self._centre[n:]) / self._unit[n:]
        ]
        point[: len(state)] = state
        return self._system.at_rest(point, np.r_[len(state) : n, n : n + m * (u is None)])

    def linearize(
        self, x: ArrayLike | None = None, u: ArrayLike | None = None
    ) -> tuple[Array, Array]:
        """A and B in `dx' = A dx + B du`, where du reaches the plant after `delays`.

        `x` is the whole state or the outputs alone, by default the middle of the data or an
        agent's equilibrium. `u` is all the inputs. What is not given is taken at rest.
        """
        n, unit = self.order, self._unit
        slope = self._system.jacobian(self._point(x, u)) * unit[:n, None] / unit
        return np.eye(n) + slope[:, :n], slope[:, n:]

    def to_control(
        self, x: ArrayLike | None = None, u: ArrayLike | None = None, *, nonlinear: bool = False
    ) -> Any:
        """A discrete python-control system, with the dead times as its last states.

        It is the `StateSpace` of `linearize(x, u)`, in deviations from that point. With
        `nonlinear`, it is the whole model in the user's own values.
        """
        control, system = require("control", "control"), self._system.with_queue()[0]
        n, p, m, total = self.order, self._p, len(self.delays), system.order
        spread = np.r_[:n, n + np.repeat(np.arange(m), self.delays), n : n + m]
        centre, unit = self._centre[spread], self._unit[spread]
        # python-control keeps the dot for the signals of subsystems.
        names = [name.replace(".", "_") for name in self.names]
        signals = {"outputs": names[:p], "inputs": names[p:], "dt": self.dt or True}
        if nonlinear:

            def update(t: float, state: Array, inputs: Array, params: Any) -> Array:
                after = system.step((np.concatenate([state, inputs]) - centre) / unit)
                return centre[:total] + unit[:total] * after

            return control.nlsys(update, lambda t, state, *_: state[:p], states=total, **signals)
        slope = system.jacobian(self._point(x, u)[spread]) * unit[:total, None] / unit
        a, b = np.eye(total) + slope[:, :total], slope[:, total:]
        return control.ss(a, b, np.eye(p, total), np.zeros((p, m)), **signals)

    def step_responses(self, steps: int) -> Array:
        """Each plausible model's answer to a unit step of each input, about the middle of the data.

        The shape is (model, step, output, input), and this model comes first.
        """
        middle, p, n = self._point(None, None), self._p, self.order
        responses = doubt.step_responses(self.identified, middle, steps)
        scaled: Array = responses * self._unit[:p, None] / self._unit[n:]
        return scaled

    def findings(self) -> list[str]:
        """What the outputs alone do not show, in words."""
        hidden = self.order - self._p
        found = [
            f"a dead time of {delay} step{'s' * (delay > 1)} on {name}"
            for name, delay in zip(self.names[self._p :], self.delays, strict=True)
            if delay
        ]
        return found + [f"{hidden} hidden state{'s' * (hidden > 1)}, such as a lag"] * (hidden > 0)

    def spike_note(self) -> str:
        """What was left out, as a sentence or "". Rows count from 0."""
        if not len(spikes := self.identified.spikes):
            return ""
        count = f"{len(spikes):,} outlier{'s were' if len(spikes) > 1 else ' was'}"
        return f"{count} left out, the first at sample {spikes[0]:,}."

    def __repr__(self) -> str:
        return f"<Model: order {self.order}, degree {self._system.degree}, delays {self.delays}>"

    def __str__(self) -> str:
        p, checked = self._p, self.identified.validation
        found = " and ".join(self.findings())
        lines = [
            f"A model of order {self.order}"
            + (f" at dt = {self.dt:g}" if self.dt else "")
            + (f", with {found}:" if found else ":")
        ]
        hidden = [f"h{i + 1}" for i in range(self.order - p)]
        names = [*self.names[:p], *hidden, *self.names[p:]]
        lines.append(equations(self._system, names, self._centre, self._unit))
        if checked is not None:
            fits = ", ".join(
                f"{name} {fit:.1f}%" for name, fit in zip(names, checked.fit, strict=False)
            )
            steps = f"{checked.horizon} step{'s' * (checked.horizon > 1)}"
            lines.append(f"Held-out fit, up to {steps} ahead: {fits}.")
        middle = self._point(None, None)
        lines += doubt.described(self.identified, middle, self.names, self.scaling.half_width)
        return "\n".join([*lines, self.spike_note()]).rstrip()

    def __reduce__(self) -> tuple[Any, ...]:
        scaling = Scaling(self.scaling.bounds, self.scaling.centre)
        rest = scaling, self.names, self._sizes["actions"], self.dt
        return _rebuilt, (self.identified.arrays(), self._p, len(self.delays), rest)


def _rebuilt(arrays: dict[str, Any], outputs: int, inputs: int, rest: Any) -> Model:
    return Model(Identified.from_arrays(arrays, outputs, inputs), *rest)
