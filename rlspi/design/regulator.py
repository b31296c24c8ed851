"""A regulator: propose several policies about one steady state, and keep the best."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np

from rlspi._validation import Array
from rlspi.design.operating_point import locate
from rlspi.design.outcome import Candidate, DesignError, show
from rlspi.design.problem import Regulation
from rlspi.design.search import Search
from rlspi.design.verify import COVER, Check
from rlspi.model.regression import Prediction
from rlspi.policy.laws import ControlLaw, PolynomialLaw


def propose(
    prediction: Prediction, incumbent: ControlLaw | None, initial: ControlLaw | None
) -> Candidate:
    """The best regulator on this prediction or, if none passes there, on a coarser one.

    A few jolts in the data, such as from an end stop, bend a fit of high degree wildly near the
    bounds. A coarser fit is blind to them, so its policy must still hold the middle on the first.
    """
    problem = Regulation(prediction, locate(prediction))
    try:
        return _best(problem, incumbent, initial)
    except DesignError as refusal:
        if refusal.held is None:
            raise
        for coarse in prediction.coarser():
            with suppress(DesignError):
                choice = _best(Regulation(coarse, locate(coarse)), incumbent, initial)
                if Check(problem, COVER / 3).score(choice.form).held >= 0.8:
                    note = (
                        f" That is on a fit of degree {coarse.degree}; the finer one, which is "
                        "less sure near the bounds, bears it out near the equilibrium."
                    )
                    return replace(choice, reason=choice.reason + note)
        raise


def _best(
    problem: Regulation, incumbent: ControlLaw | None, initial: ControlLaw | None
) -> Candidate:
    problem.check_declared()
    problem.check_stable()
    search, check, n = Search(problem), Check(problem), problem.n

    def in_user_units(weights: Array) -> ControlLaw:
        return replace(search.form(weights), centre=problem.centre, scale=problem.scale)

    starts = [search.linear(problem.linear.gain)]
    if isinstance(incumbent, PolynomialLaw) and incumbent.weights.shape == starts[0].shape:
        starts.append(incumbent.weights)
    objectives, losses = map(list, zip(*map(search.objective, starts), strict=True))
    if min(losses) > 0:
        # Other prices on the actions give other gains, which may hold more of the box.
        others = [problem.riccati(problem.bend, price) for price in (0.1, 0.01, 10)]
        for gain in (other.gain for other in others if other is not None):
            starts.append(search.linear(gain))
            objectives.append(search.objective(starts[-1])[0])
    # A tie goes to the Riccati gain, which is exact for a linear plant.
    objectives[0] -= 1e-4
    best = starts[int(np.argmin(objectives))]

    form = in_user_units(search.refine(best))
    score = check.score(form)
    if score.held < 1:
        for other in map(in_user_units, starts):
            if (rival := check.score(other)).held > score.held:
                form, score = other, rival
    if score.held < 1:
        raise DesignError(
            "unstabilisable",
            f"No policy was found that stabilises the plant across state_bounds: the best holds "
            f"{score.held:.0%} of the starts in their inner {COVER:.0%}, without going far "
            "outside them. Widen action_bounds, narrow the bounds of the states that start too far "
            "out, widen those of the states that must overshoot, or gather more data.",
            score.held,
        )
    rivals = {"no control": in_user_units(0 * best)}
    if initial is not None and incumbent is None:
        rivals["initial_policy"] = initial
    for name, other in rivals.items():
        if check.loses_to(score, other):
            raise DesignError(
                "no_gain",
                f"The best policy found does worse than {name} on the fitted prediction. More "
                "data may help; otherwise keep to that.",
                score.held,
            )
    check.confirm(form, score, rivals["no control"])

    reason = (
        f"On the fitted prediction, the policy brings all {len(check.starts)} "
        f"starts to x = {show(problem.centre[:n])}, u = {show(problem.centre[n:])}."
    )
    return Candidate(form, reason, score.cost * problem.prediction.reward_scale, score.held)


def action_values(prediction: Prediction, form: ControlLaw, z: Array) -> Array:
    """Q of a policy at the scaled rows (x, u), by running it on the prediction.

    With no discount, returns are measured from the reward at the policy's equilibrium.
    """
    task, n = prediction.task, prediction.task.n_states
    point = (form.centre - task.scaling.centre) / task.scaling.half_width
    problem, z = Regulation(prediction, point), z - point
    first = problem.kernel(z)
    later, _ = Check(problem).run(
        form, np.ascontiguousarray(z[:, :n] + first[:, :n]), 20_000, radius=1e-5
    )
    costs = first[:, n] + task.discount * later + z[:, :n] @ problem.costate
    rest = prediction.statistics.reward_origin - prediction.reward_scale * problem.rest_cost
    values: Array = -prediction.reward_scale * costs
    return values + (rest / (1 - task.discount) if task.discount < 1 else 0)
