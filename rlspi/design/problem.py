"""The prediction recast as a regulation problem about a steady state, and its linear optimum."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from rlspi._ext.poly import Polynomials
from rlspi._points import spread
from rlspi._validation import Array
from rlspi.design.lqr import Linear, solve_riccati
from rlspi.design.operating_point import TOLERANCE, convex, costate_map, newton_step
from rlspi.design.outcome import DesignError, show
from rlspi.model.regression import Prediction

# How far from the middle of its bounds a state is predicted, in half-widths: if it enters the
# prediction nonlinearly; if that is also of high degree and leaves a residual; and if linearly.
TRUSTED, TRUSTED_IF_ROUGH, TRUSTED_IF_LINEAR = 2.5, 1.7, 100.0


class Regulation:
    """Polynomials for the change in state and the cost, both 0 at the origin, the steady state.

    A reward may have a slope there, which the costate balances. Adding the costate times the
    change in state to the cost removes that slope, and changes every policy's return alike.
    """

    def __init__(self, prediction: Prediction, point: Array) -> None:
        task = prediction.task
        self.prediction, self.task, self.space = prediction, task, prediction.space
        self.n, self.m, self.discount = task.n_states, task.n_actions, task.discount
        n, d = self.n, self.space.variables
        self.point, self.box = point, prediction.box - point
        self.centre, self.scale = (
            task.scaling.centre + task.scaling.half_width * point,
            task.scaling.half_width,
        )
        self.weights = weights = self.space.shift(prediction.weights, point)
        self.drift, self.rest_cost = weights[:n, 0].copy(), float(weights[n, 0])
        self.is_declared = task.equilibrium is not None and task.equilibrium[1] is not None
        if self.is_declared:
            # The declared equilibrium is one more fact for the least-squares fit to obey.
            for row in np.flatnonzero(np.abs(self.drift) > 1e-6).tolist():
                link = prediction.covariance(row)[0]
                if link[0] > 0:
                    weights[row, prediction.terms[row]] -= self.drift[row] * link / link[0]
        weights[:, 0] = 0
        self.slope = weights[:n, 1 : 1 + d]
        self.a, self.b = np.eye(n) + self.slope[:, :n], self.slope[:, n:]

        gradient = weights[n, 1 : 1 + d]
        if task.equilibrium is not None and task.equilibrium[1] is None:
            gradient[n:] = 0  # with a set point alone, effort counts from the steady input
        self._check_sign()
        free = (np.abs(self.box).min(0) > 1e-9) | (np.arange(d) < n)
        balance = costate_map(self.slope, self.discount)
        self.costate = np.linalg.lstsq(balance.T[free], -gradient[free], rcond=1e-6)[0]
        weights[n] += self.discount * self.costate @ weights[:n]
        gradient[:n] -= (1 - self.discount) * self.costate
        self.unbalanced = gradient * free
        gradient[free] = 0
        self.hessian = self.space.hessian(weights[n])

    def _check_sign(self) -> None:
        gram, n = self.prediction.gram, self.n
        # Action bounds may be far wider than anything that the plant is ever given.
        used = 3 * np.sqrt(gram.diagonal()[1 + n : 1 + n + self.m] / gram[0, 0])
        points = self.box.mean(0) + 0.8 * spread(64, self.space.variables)
        points[:, n:] *= np.minimum(1, used)
        costs = Polynomials.of(self.space.exponents, self.weights[self.n :])(points)[:, 0]
        self.typical = float(np.abs(costs).mean())
        if self.typical < 1e-9:
            raise DesignError(
                "reward",
                "The reward does not depend on the state or the action, so no policy is better "
                "than another. Give one that peaks where the plant should be held.",
            )
        if (costs < 0).mean() > 0.8:
            raise DesignError(
                "reward",
                "The reward is higher away from the equilibrium than at it. Rewards are "
                "maximised: if this is a cost, change its sign.",
            )

    @cached_property
    def kernel(self) -> Polynomials:
        return Polynomials.of(self.space.exponents, self.weights)

    @cached_property
    def trusted(self) -> Array:
        """The box of states within which the prediction is believed."""
        dynamics = self.weights[: self.n].any(0) & (self.space.degrees > 1)
        cost = (self.weights[self.n] != 0) & (self.space.degrees > 2)
        curved = self.space.exponents[dynamics | cost, : self.n].any(0)
        rough = self.prediction.degree > 3 and self.prediction.unexplained > 1e-4
        reach = np.where(curved, TRUSTED_IF_ROUGH if rough else TRUSTED, TRUSTED_IF_LINEAR)
        box: Array = self.box[:, : self.n].mean(0) + np.array([-reach, reach])
        return box

    def starts(self, count: int, share: float, skip: int = 0) -> Array:
        """States spread over that share of the box, short of where episodes have ended."""
        low, high = self.box[:, : self.n]
        ended, alive = self.prediction.statistics.ended, self.prediction.statistics.alive
        if len(ended):
            past = ended[:, None, :-1] * [[-1], [1]] > alive * [[-1], [1]]
            walls = np.where(past.mean(0) > 0.15, alive - self.point[: self.n], [low, high])
            low, high = np.clip(walls, low, high)
        points: Array = share * ((low + high) / 2 + spread(count, self.n, skip) * (high - low) / 2)
        return points

    @cached_property
    def linear(self) -> Linear:
        """The LQR of the prediction's linear and quadratic terms."""
        bend = self.hessian / 2
        lowest = np.linalg.eigvalsh(bend)[0]
        # A cost that is flat to second order has no LQR, so it is given a little curvature.
        for floor in (None, 1e-9, 1e-3):
            tried = bend if floor is None else convex(bend, floor * self.typical)
            if (solution := self.riccati(tried)) is not None:
                self.bend = tried
                return solution
            if lowest < -0.2 * self.typical:
                raise DesignError(
                    "reward",
                    "The reward rises as some state or action leaves the equilibrium, so holding "
                    "it is not best. Rewards are maximised: if this is a cost, change its sign, "
                    "and check the sign of each term.",
                )
        raise DesignError(
            "unstabilisable",
            "By the data, the plant cannot be stabilised: near the equilibrium it has a mode "
            "that does not decay, and that the actions do not reach.",
        )

    def riccati(self, bend: Array, action_price: float = 1.0) -> Linear | None:
        """The stabilising solution for the cost (x, u)' bend (x, u), if there is one."""
        n, root = self.n, np.sqrt(self.discount)
        cost = action_price * bend
        cost[:n, :n] = bend[:n, :n]
        found = solve_riccati(root * self.a, root * self.b, cost, self.typical)
        return found if found and root * self.radius(found.gain) < 1 - 1e-9 else None

    def radius(self, gain: Array) -> float:
        """The spectral radius of the linear closed loop."""
        return float(np.abs(np.linalg.eigvals(self.a - self.b @ gain)).max())

    def check_stable(self) -> None:
        if self.radius(self.linear.gain) < 1:
            return
        unstable = [v for v in np.linalg.eigvals(self.a) if abs(v) >= 1]
        pencils = [np.c_[self.a - v * np.eye(self.n), self.b] for v in unstable]
        if any(np.linalg.svd(pencil, compute_uv=False)[-1] < 1e-7 for pencil in pencils):
            raise DesignError(
                "unstabilisable",
                "By the data, the plant cannot be stabilised: the actions do not reach one of its "
                "unstable modes.",
            )
        raise DesignError(
            "discount",
            f"With discount={self.discount:g}, the optimal policy lets the plant drift away, "
            "because the cost of that comes too late to count. Raise the discount towards 1.",
        )

    def check_declared(self) -> None:
        """Refuse a declared equilibrium that the data contradicts, or that the reward does."""
        if self.task.equilibrium is None:
            return
        n, prediction = self.n, self.prediction
        closed = np.eye(n) - self.a + self.b @ self.linear.gain
        offset = np.linalg.lstsq(closed, self.drift)[0]
        if np.abs(offset).max() > TOLERANCE:
            errors = 4 * np.sqrt([abs(prediction.covariance(row)[0, 0]) for row in range(n)])
            if (np.abs(self.drift) > errors + prediction.misfit + 1e-9).any():
                raise DesignError(
                    "equilibrium",
                    f"The data contradicts the equilibrium: from x = {show(self.centre[:n])} with "
                    f"u = {show(self.centre[n:])}, the state moves by "
                    f"{show(self.drift * self.scale[:n])} in a step. Correct it, or give "
                    "equilibrium=(x_eq, None) to have the steady input found.",
                )
        bend = convex(self.hessian, 0.05 * self.typical)
        step = newton_step(bend, self.unbalanced, self.slope, np.zeros(n), self.discount)
        if np.abs(step).max() > 2 * TOLERANCE and step @ bend @ step > 0.01 * self.typical:
            better = self.centre + self.scale * step
            raise DesignError(
                "equilibrium",
                f"The reward prefers another steady state to the equilibrium, near x = "
                f"{show(better[:n])}, u = {show(better[n:])}. Make the reward peak at the "
                "equilibrium, or leave equilibrium out to hold the best one.",
            )

    @cached_property
    def horizon(self) -> int:
        """Steps in which a good policy should settle."""
        slowest = min(self.radius(self.linear.gain), 1 - 1e-9)
        return int(np.clip(10 / (1 - slowest), 300, 4000))
