"""The figure of a tuned controller. Matplotlib is imported on use."""

from dataclasses import replace
from typing import Any

import numpy as np

from rlspi._extras import require
from rlspi.design.tracking.evidence import Evidence
from rlspi.design.tracking.problem import TrackingProblem
from rlspi.design.tracking.simulation import SELECTION, simulate
from rlspi.model import Model
from rlspi.policy.tracking import TrackingPolicy

# The holds of the scenario that are drawn: a step of the set points, and one of the load.
HOLDS = frozendict({"Predicted set-point response": 1, "Predicted load response": 2})
# A free run of the model is started afresh after this many of its held-out horizons.
HORIZONS = 4


def tuning_figure(policy: TrackingPolicy, model: Model, evidence: Evidence, settling: int) -> Any:
    """A row for each output and action. The columns are the model's fit, and two responses on
    every plausible model."""
    task, dt = policy.task, policy.task.dt or 1
    p, m = task.n_outputs, task.n_actions
    problem = TrackingProblem(task, model, policy.law.region, evidence.rows, evidence.present)
    scenario, longest = (
        replace(SELECTION, levels=SELECTION.levels[:3], hold=settling),
        max(evidence.trials, key=len),
    )
    responses = [simulate(problem, policy.law, scenario, each) for each in problem.members]
    figure, axes = require("matplotlib.pyplot", "plot").subplots(
        *(p + m, 3),
        sharex="col",
        width_ratios=[2, 1, 1],
        layout="constrained",
        figsize=(13, 1 + 2 * (p + m)),
    )
    # An unstable plant has no long free run.
    checked = model.identified.validation
    length = (
        len(longest)
        if problem.is_stable(len(longest)) or not checked
        else HORIZONS * checked.horizon + 32
    )
    pieces = np.array_split(longest, max(1, len(longest) // length))
    signals = [[piece[:, a:b] for piece in pieces] for a, b in ((0, p), (p, p + m), (p + m, None))]
    runs = np.vstack([run[2] for run in model.free_runs(*signals)])
    for i, row in enumerate(axes):
        style, times = "default" if i < p else "steps-post", np.arange(len(longest)) * dt
        row[0].plot(times, longest[:, i], color="0.45", linewidth=0.8, drawstyle=style)
        row[0].set_ylabel(model.names[i], parse_math=False)
        if i < p:
            row[0].set_ylim(row[0].get_ylim())
            row[0].plot(times, runs[:, i], linewidth=1, label="model")
            row[0].legend(loc="upper right")
    for column, (title, hold) in zip(axes.T[1:], HOLDS.items(), strict=True):
        best, *others = (
            problem.frame.to_user(np.hstack([each.outputs[hold], each.actions[hold]]))
            for each in responses
        )
        for i, ax in enumerate(column):
            times, style = np.arange(settling) * dt, "default" if i < p else "steps-post"
            for each in others:
                ax.plot(times, each[:, i], color="C0", alpha=0.2, linewidth=0.6, drawstyle=style)
            ax.plot(times, best[:, i], color="navy", drawstyle=style)
        for ax, level in zip(
            column[task.controlled],
            problem.frame.levels(responses[0].set_points[hold]),
            strict=True,
        ):
            ax.axhline(level, color="black", linestyle=":")
        column[0].set_title(title)
    axes[0, 0].set_title("The recording, and the model's free run")
    for ax in axes[-1]:
        ax.set_xlabel("time" if task.dt else "step")
    return figure
