"""The steady state to regulate to: declared, or the cheapest that the prediction can hold."""

from __future__ import annotations

import numpy as np

from rlspi._ext.poly import Polynomials
from rlspi._points import spread
from rlspi._validation import Array
from rlspi.design.outcome import DesignError, show
from rlspi.model.regression import Prediction

# Two steady states this close, in half-widths, count as the same.
TOLERANCE = 0.03


def locate(prediction: Prediction) -> Array:
    """The point (x, u) to hold."""
    task, box = prediction.task, prediction.box
    n = task.n_states
    if task.equilibrium is not None and task.equilibrium[1] is not None:
        return np.zeros(box.shape[1])
    starts = box.mean(0) + 0.6 * np.vstack([np.zeros(box.shape[1]), spread(8, box.shape[1])])
    if task.equilibrium is not None:
        box[:, :n] = starts[:, :n] = 0
    points, merits = _descend(prediction, starts, box)
    best = points[np.argmin(merits + 1e-6 * np.square(points - box.mean(0)).sum(1))]
    if not np.isfinite(merits).any():
        raise DesignError(
            "equilibrium",
            "The fitted plant has no steady state within the bounds, so there is no equilibrium "
            "to hold. Check the bounds, or gather data nearer to one.",
        )
    if np.abs(best - best.clip(*box)).max() > TOLERANCE:
        where = task.scaling.centre + task.scaling.half_width * best
        goal = "the set point" if task.equilibrium else "any equilibrium within the bounds"
        reason = (
            f"The fitted plant cannot hold {goal}: its nearest steady state "
            f"is x = {show(where[:n])}, u = {show(where[n:])}. "
        )
        gaps = np.abs(prediction.statistics.visited)
        if task.equilibrium and gaps.max(1).min() > TOLERANCE:
            nearest = show(gaps[np.argmin(gaps.max(1))] * task.scaling.half_width[:n])
            reason += f"The data never comes nearer to the set point than {nearest}. "
        raise DesignError(
            "equilibrium",
            f"{reason}Gather data that rests near it, and add to the state any lag or delay that "
            "it lacks. If the plant truly cannot hold it, move it or widen action_bounds.",
        )
    point: Array = best.clip(*box)
    return point


def _descend(prediction: Prediction, points: Array, box: Array) -> tuple[Array, Array]:
    """Newton steps from each point towards a steady state of least cost, and what each is worth.

    The box is a stiff penalty, so that a set point out of reach gives the nearest steady state.
    """
    space, weights, discount = prediction.space, prediction.weights, prediction.task.discount
    n, d = prediction.task.n_states, space.variables
    slopes = space.gradient(weights)
    rows = [weights, slopes.reshape(-1, space.size), space.gradient(slopes[n]).reshape(d * d, -1)]
    evaluate = Polynomials.of(space.exponents, np.concatenate(rows))
    stiffness = np.where(np.arange(d) < n, 1e5, 1e8)
    for _ in range(40):
        values, slope, bend = np.split(evaluate(points), [n + 1, (n + 1) * (d + 1)], 1)
        slope, excess = slope.reshape(-1, n + 1, d), points - points.clip(*box)
        pressed = stiffness * ((points < box[0] + 1e-12) | (points > box[1] - 1e-12))
        bend = convex(bend.reshape(-1, d, d), 1e-3) + pressed[..., None] * np.eye(d)
        gradient = slope[:, n] + stiffness * excess
        step = newton_step(bend, gradient, slope[:, :n], values[:, :n], discount)
        size = np.abs(step).max(1, keepdims=True)
        points = (points + step / np.maximum(1, size / 0.5)).clip(box[0] - 3, box[1] + 3)
        if size.max() < 1e-7:
            break
    values, excess = evaluate(points)[:, : n + 1], points - points.clip(*box)
    steady = np.abs(values[:, :n]) <= 1e-4 * np.abs(weights[:n, 1 : 1 + d]).max(1) + 1e-9
    return points, np.where(steady.all(1), values[:, n] + excess**2 @ stiffness / 2, np.inf)


def convex(hessian: Array, floor: float) -> Array:
    """The same matrices, with each eigenvalue raised to at least `floor`."""
    values, vectors = np.linalg.eigh(hessian)
    result: Array = vectors * np.maximum(values, floor)[..., None, :] @ vectors.mT
    return result


def costate_map(slope: Array, discount: float) -> Array:
    """C, such that a steady state is optimal if the cost's gradient plus C' costate is 0."""
    result: Array = discount * slope - (1 - discount) * np.eye(*slope.shape[-2:])
    return result


def newton_step(bend: Array, gradient: Array, slope: Array, drift: Array, discount: float) -> Array:
    """The step to the optimal steady state of a quadratic cost and a linear drift."""
    n, d = slope.shape[-2:]
    system = np.zeros((*slope.shape[:-2], d + n, d + n))
    system[..., :d, :d], system[..., d:, :d] = bend, slope
    system[..., :d, d:], system[..., d:, d:] = costate_map(slope, discount).mT, -1e-16 * np.eye(n)
    right = np.concatenate([gradient, drift], -1)[..., None]
    step: Array = -np.linalg.solve(system, right)[..., :d, 0]
    return step
