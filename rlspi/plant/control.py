"""A python-control system as a plant, and a policy back as a system."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
lazy from scipy import integrate

from rlspi._extras import require
from rlspi._validation import Array, as_positive
from rlspi.plant.plant import Plant
from rlspi.policy import Policy
from rlspi.task import Task, check_task

# Integration stops this many half-widths out, where a state may be on its way to infinity.
ESCAPE = 1e3
# Each of SciPy's solvers takes over where the one before stalled. All are re-entrant, which LSODA
# is not. The columns are the method, its tolerance, its budget of steps for the whole of dt, and
# the steps in a round. It has stalled once a round is too slow to finish within the budget.
SOLVERS = (
    ("DOP853", 1e-10, 400, 40),
    # Stiff systems. The rounds are long, since a fast transient covers almost no time.
    ("Radau", 1e-8, 2_000, 200),
    # Fast oscillations, which must not be left to a loose tolerance.
    ("DOP853", 1e-10, 10_000, 40),
    # A state that sticks at a discontinuity, where the step size follows the tolerance.
    ("RK23", 1e-6, 1_000, 50),
    ("RK23", 1e-5, 1_000, 50),
    ("RK23", 1e-4, 10_000, 50),
)
# Outputs are compared with the states at this many points, to this share of the half-widths.
OUTPUT_PROBES, OUTPUT_TOLERANCE = 3, 1e-9


class _NotFinite(ValueError):
    """The system's derivative is NaN or infinite."""


def control_plant(system: Any, task: Task, reward: Any, dt: float | None) -> Plant:
    """What `Plant.from_control` gives."""
    control, task = require("control", "control"), check_task(task)
    if not isinstance(system, control.NonlinearIOSystem):
        raise TypeError(
            "system must be a python-control system with states, from ss, nlsys or interconnect, "
            f"got {type(system).__name__}. control.ss gives states to a transfer function"
        )
    if (system.nstates, system.ninputs) != (task.n_states, task.n_actions):
        raise ValueError(
            f"The system has (states, inputs) = {(system.nstates, system.ninputs)}, "
            f"but the task {(task.n_states, task.n_actions)}"
        )
    dt = _sample_time(system, task, dt)
    if dt != task.dt:
        task = replace(task, dt=dt)
    if not _outputs_are_states(system, task):
        warnings.warn(
            f"The system's outputs {system.output_labels} are not its states "
            f"{system.state_labels} (C is not the identity, or D is not zero). The task, the "
            "reward and the policy all refer to the states, so a loop that feeds these outputs "
            "to the policy is wired wrongly. Build the system with its states as its outputs",
            stacklevel=3,
        )
    step: Callable[[Array, Array], Any]
    if isinstance(system, control.StateSpace):
        sampled = system.sample(dt, "zoh") if system.isctime() else system
        step = partial(_linear_step, np.array(sampled.A), np.array(sampled.B))
    elif system.isctime():
        step = partial(_held_step, system, task)
    else:
        step = partial(system.dynamics, 0)
    return Plant(task, step, reward)


def _outputs_are_states(system: Any, task: Task) -> bool:
    """Whether the first outputs are the states, in order. More may follow them."""
    n, rng = task.n_states, np.random.default_rng(0)
    tolerance = OUTPUT_TOLERANCE * task.scaling.half_width[:n]
    for _ in range(OUTPUT_PROBES):
        x, u = rng.uniform(*task.state_bounds), rng.uniform(*task.action_bounds)
        try:
            with np.errstate(all="ignore"):
                y = np.ravel(system.output(0, x.copy(), u))
        except ArithmeticError, ValueError:
            return False  # an output that is undefined here is no state, and learning needs none
        if len(y) < n or not (np.abs(y[:n] - x) <= tolerance).all():
            return False
    return True


def _sample_time(system: Any, task: Task, dt: float | None) -> float | None:
    if system.dt is None:
        raise ValueError(
            "The system has no time base. Build it with dt=0 if it is continuous, "
            "or with its sample time if it is discrete"
        )
    stated = {
        "dt": None if dt is None else as_positive(dt, "dt"),
        "task.dt": task.dt,
        "system.dt": None if system.dt is True or system.dt == 0 else float(system.dt),
    }
    known = {name: value for name, value in stated.items() if value is not None}
    if not known and system.isctime():
        raise ValueError("The system is continuous, so give dt, the time for which an action holds")
    if known and not math.isclose(min(known.values()), max(known.values())):
        raise ValueError(f"The sample times disagree: {known}")
    return task.dt or next(iter(known.values()), None)


def _linear_step(a: Array, b: Array, x: Array, u: Array) -> Array:
    after: Array = a @ x + b @ u
    return after


def _held_step(system: Any, task: Task, x: Array, u: Array) -> Any:
    """The state after `task.dt` with the input held, in a bounded number of steps."""

    def derivative(t: float, y: Any) -> Any:
        rate = system.dynamics(t, y, u)
        if not np.isfinite(rate).all():
            raise _NotFinite(f"The system's derivative is {rate} at x = {y}, u = {u}")
        return rate

    assert task.dt is not None
    scale, t, y = task.scaling.half_width[: task.n_states], 0.0, x
    for method, tolerance, budget, steps in SOLVERS:
        undefined = None
        # A trial step on a stiff system may land far off, where the model overflows.
        try:
            with np.errstate(all="ignore"):
                solver = getattr(integrate, method)(
                    derivative, t, y, task.dt, rtol=tolerance, atol=tolerance * scale
                )
                for _ in _until_stalled(solver, budget, steps):
                    t, y = solver.t, solver.y
                    if solver.status == "finished" or (np.abs(y - x) >= ESCAPE * scale).any():
                        return y
        except (_NotFinite, OverflowError) as error:
            undefined = error
    raise undefined or ValueError(
        f"The system cannot be integrated from x = {x}, u = {u}: every solver stalled, the last at "
        f"t = {t:.3g} of dt = {task.dt:g} and x = {y}. Smooth any discontinuity there, as with "
        "tanh(v / small) for sign(v), or shorten dt, or give a discrete system"
    )


def _until_stalled(solver: Any, budget: int, steps: int) -> Iterator[None]:
    """Yield after each step of `solver`, until it fails or a round of `steps` gains too little."""
    while True:
        goal = solver.t + solver.t_bound * steps / budget
        for _ in range(steps):
            if solver.step():
                return
            yield
        if solver.t < goal:
            return


def policy_system(control: Any, policy: Policy, name: str, inputs: Any, outputs: Any) -> Any:
    """What `Policy.to_control` gives: static, and at the sample time of the policy's task."""
    sizes = policy.task.n_states, policy.task.n_actions
    system = control.nlsys(
        None,
        partial(_policy_output, policy),
        inputs=[f"x[{i}]" for i in range(sizes[0])] if inputs is None else inputs,
        outputs=[f"u[{i}]" for i in range(sizes[1])] if outputs is None else outputs,
        name=name,
        dt=policy.task.dt,
    )
    if (system.ninputs, system.noutputs) != sizes:
        raise ValueError(
            f"The policy has (inputs, outputs) = {sizes}, but the names given make "
            f"{(system.ninputs, system.noutputs)}"
        )
    return system


def _policy_output(policy: Policy, t: float, state: Array, x: Array, params: Any) -> Any:
    return policy(x)
