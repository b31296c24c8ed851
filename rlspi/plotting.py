"""Figures for the continuous learners. Matplotlib is imported on use."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlspi._extras import require
from rlspi._validation import Array
from rlspi.plant import Plant
from rlspi.policy import Policy
from rlspi.results import History
lazy from rlspi.model import Model
lazy from rlspi.paper import Record


def _panels(count: int) -> Any:
    pyplot = require("matplotlib.pyplot", "plot")
    return pyplot.subplots(1, count, figsize=(4.3 * count, 3.5), layout="constrained")


def _as_text(names: Sequence[str]) -> list[str]:
    """Matplotlib would read dollar signs as mathematics, and hide a label that starts with _."""
    return [" " * name.startswith("_") + name.replace("$", r"\$") for name in names]


def learning_curve(history: History, ax: Any = None) -> Any:
    ax = _panels(1)[1] if ax is None else ax
    # Twenty-odd stretches, each long enough to average over several trials.
    firsts = np.arange(0, len(history.steps), max(1, len(history.steps) // 20))
    widths = np.diff(history.steps, prepend=0)
    if len(firsts):
        lengths = np.add.reduceat(widths, firsts)
        means = np.add.reduceat(history.rewards * widths, firsts) / lengths
        ax.stairs(means, np.r_[0, lengths.cumsum()], baseline=None, linewidth=1.5)
    passed = [verdict for verdict in history.verdicts if verdict.cost is not None]
    refused = [verdict.steps for verdict in history.verdicts if not verdict.passed]
    ax.plot(refused, [0.03] * len(refused), "xC3", transform=ax.get_xaxis_transform())
    if passed:
        costs, right = [verdict.cost for verdict in passed], ax.twinx()
        right.plot([verdict.steps for verdict in passed], costs, "o-C2", drawstyle="steps-post")
        right.update_datalim([(0, 0), (0, 1.3 * np.max(np.array(costs, float)))])
        right.autoscale_view()
        right.set_ylabel("predicted cost of the policy", color="C2")
    ax.set(title="Learning", xlabel="step")
    ax.set_ylabel("mean reward a step, exploring", color="C0")
    return ax


def _closed_loop(plant: Plant, policy: Policy, rng: np.random.Generator, steps: int = 200) -> Array:
    low, high = plant.task.state_bounds
    inner = (low + high) / 2 + 0.35 * (high - low) * rng.uniform(-1, 1, len(low))
    states = [np.array(inner if plant.reset is None else plant.reset(rng), float, ndmin=1)]
    while len(states) < steps and np.abs((states[-1] - inner) / (high - low)).max() < 10:
        states.append(np.array(plant.step(states[-1].copy(), policy(states[-1])), float, ndmin=1))
        if (plant.terminal and plant.terminal(states[-1].copy())) or (
            plant.truncated and plant.truncated()
        ):
            break
    return np.array(states)


def _policy_map(policy: Policy, ax: Any) -> None:
    """The first action over the first two states, with the others at the equilibrium."""
    low, high = policy.task.state_bounds
    names = _as_text(policy.task.names)
    action = names[len(low)]
    axes = [np.linspace(a, b, 81) for a, b in zip(low[:2], high[:2], strict=True)]
    grid = np.meshgrid(*axes)
    states = np.tile(policy.equilibrium[0], (grid[0].size, 1))
    states[:, : len(grid)] = np.stack(grid, -1).reshape(len(states), -1)
    actions = policy(states)[:, 0].reshape(grid[0].shape)
    if len(grid) == 1:
        ax.plot(axes[0], actions)
    else:
        ax.figure.colorbar(ax.contourf(*grid, actions, 20, cmap="RdBu_r"), label=action)
    ax.set(title="Policy", xlabel=names[0], ylabel=action if len(grid) == 1 else names[1])


def learning_figure(history: History, policy: Policy, plant: Plant) -> Any:
    """The learning curve, closed loops on the plant itself, and the policy."""
    figure, (curve, loops, law) = _panels(3)
    learning_curve(history, curve)
    task, rng = plant.task, np.random.default_rng(0)
    middle, half = np.mean(task.state_bounds, 0), task.scaling.half_width[: task.n_states]
    runs = [(_closed_loop(plant, policy, rng) - middle) / half for _ in range(6)]
    moving = [np.flatnonzero(np.abs(run - run[-1]).max(1) > 0.01).max(initial=10) for run in runs]
    names = _as_text(task.names)
    for number, run in enumerate(runs):
        shown = run[: int(1.3 * max(moving))]
        times = np.arange(len(shown)) * (task.dt or 1)
        for i, values in enumerate(shown.T):
            label = names[i] if number == 0 and i < 8 else None
            loops.plot(times, values, color=f"C{i}", linewidth=1, label=label)
    loops.legend(loc="upper right")
    xlabel = "time" if task.dt else "step"
    loops.set(title="Closed loop, from 6 starts", xlabel=xlabel, ylabel="state (bounds are ±1)")
    _policy_map(policy, law)
    return figure


def paper_figure(record: Record, optimum: float) -> Any:
    figure, (trials, final, scores) = _panels(3)
    colours = require("matplotlib", "plot").colormaps["viridis"]
    for number, (step, rows) in enumerate(record.trials.items()):
        label = f"from step {step:,}" if number in (0, len(record.trials) - 1) else None
        colour = colours(number / len(record.trials))
        trials.plot(rows[:, 0], rows[:, 1], color=colour, linewidth=0.8, label=label)
    trials.set(title="(a) Trials while learning", xlabel="$x_1$", ylabel="$x_2$")
    final.plot(record.final[:300], label=["$x_1$", "$x_2$", "$u$"])
    final.set(title="(b) The final policy", xlabel="step")
    scores.plot(record.steps, -np.array(record.costs), label="learned")
    scores.axhline(-optimum, color="black", linestyle=":", label="optimum")
    scores.set(title="(c) Score from (-0.2, 0.2)", xlabel="step", ylabel="return")
    for ax in (trials, final, scores):
        ax.legend()
    return figure


def _step_responses(model: Model, axes: Any, rows: int) -> None:
    """For as long as the best model takes to settle, or a quarter of the data if it does not."""
    responses = model.step_responses(max(rows // 4, 2 * max(model.delays) + 8))
    best = np.nan_to_num(responses[0].reshape(responses.shape[1], -1))
    moving = np.flatnonzero((np.abs(best - best[-1]) > 0.02 * np.abs(best).max(0)).any(1))
    responses = responses[:, : 8 + int(1.5 * moving.max(initial=0))]
    times, inputs = (
        np.arange(responses.shape[1]) * (model.dt or 1),
        _as_text(model.names[len(axes) :]),
    )
    for i, ax in enumerate(axes):
        for j, name in enumerate(inputs):
            ax.plot(times, responses[0, :, i, j], color=f"C{j}", label=name)
        low, high = ax.get_ylim()
        ax.set_ylim(1.5 * low - 0.5 * high, 1.5 * high - 0.5 * low)
        for j in range(len(inputs) if len(responses) > 1 else 0):
            ax.plot(times, responses[1:, :, i, j].T, color=f"C{j}", alpha=0.2, linewidth=0.6)
        ax.set_ylabel(model.names[i], parse_math=False)
    axes[0].set_title("Plausible steps", fontsize="medium")
    axes[0].legend(loc="lower right")
    axes[-1].set_xlabel("time" if model.dt else "step")


def free_run_figure(model: Model, runs: list[tuple[Array, Array, Array, int]], fits: Array) -> Any:
    """Each output against the model's free run, over the inputs. Trials follow one another.

    Beside each output are the plausible models' answers to a step of each input.
    """
    pyplot, count = require("matplotlib.pyplot", "plot"), len(model.names)
    figure = pyplot.figure(figsize=(12, 1 + 1.7 * count), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=[3, 1])
    axes = left.subplots(count, 1, sharex=True)
    gap, p = np.full((1, count + len(fits)), np.nan), len(fits)
    _step_responses(
        model,
        right.subplots(p, 1, sharex=True, squeeze=False)[:, 0],
        max(len(run[0]) for run in runs),
    )
    table = np.vstack([part for *signals, _ in runs for part in (np.hstack(signals), gap)])
    times = np.arange(len(table)) * (model.dt or 1)
    for i, (ax, name) in enumerate(zip(axes, model.names, strict=True)):
        style = "default" if i < p else "steps-post"
        ax.plot(times, table[:, i], color="0.45", linewidth=0.8, drawstyle=style, label="recorded")
        ax.set_ylabel(name, parse_math=False)
        if i < p:
            ax.set_ylim(ax.get_ylim())  # the free run of an unstable plant leaves the picture
            ax.plot(
                times, table[:, count + i], linewidth=1.2, label=f"free run, fit {fits[i]:.1f}%"
            )
            ax.legend(loc="upper right")
    axes[-1].set_xlabel("time" if model.dt else "step")
    return figure
