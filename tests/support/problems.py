"""Regulation problems with a model-based optimum to score learned policies against.

A learner sees only `step`, `cost` and the bounds. `optimum` uses the equations, so it is
the yardstick and never an input.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.linalg
from numpy import cos, exp, sin, tanh

import rlspi

Policy = Callable[[np.ndarray], np.ndarray]


@dataclass
class Problem:
    """Hold `x' = equations(*x, *u)` at its equilibrium at least quadratic cost.

    States of interest lie in `x_eq +- x_span`; actions are limited to `u_eq +- u_span`.
    """

    equations: Callable[..., tuple]
    q: list[float]
    r: list[float]
    x_span: list[float]
    u_span: list[float]
    x_eq: list[float] | float = 0.0
    u_eq: list[float] | float = 0.0
    horizon: int = 300

    def __post_init__(self) -> None:
        self.n, self.m = len(self.x_span), len(self.u_span)
        self.q, self.r = np.array(self.q, float), np.array(self.r, float)
        self.x_span, self.u_span = np.array(self.x_span, float), np.array(self.u_span, float)
        self.x_eq, self.u_eq = np.zeros(self.n) + self.x_eq, np.zeros(self.m) + self.u_eq
        self.state_bounds = (self.x_eq - self.x_span, self.x_eq + self.x_span)
        self.action_bounds = (self.u_eq - self.u_span, self.u_eq + self.u_span)
        self.starts = (
            self.x_eq + np.random.default_rng(7).uniform(-0.7, 0.7, (16, self.n)) * self.x_span
        )

    def step(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        return np.stack(self.equations(*np.moveaxis(x, -1, 0), *np.moveaxis(u, -1, 0)), -1)

    def cost(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        return (x - self.x_eq) ** 2 @ self.q + (u - self.u_eq) ** 2 @ self.r

    def plant(self, declared=True, process_noise=0.0, sensor_noise=0.0, seed=0) -> rlspi.Plant:
        """As a learner sees it. Noise is a standard deviation, as a share of `x_span`.

        With no equilibrium declared, each bound is stretched by 10 to 40% on one side.
        """
        rng, boxes = np.random.default_rng(seed), [self.state_bounds, self.action_bounds]
        for i, (low, high) in enumerate([] if declared else boxes):
            more, below = rng.uniform(0.1, 0.4, len(low)) * (high - low), rng.random(len(low)) < 0.5
            boxes[i] = low - more * below, high + more * ~below
        task, hidden = rlspi.Task(*boxes, (self.x_eq, self.u_eq) if declared else None), {}

        def noisy(x, size):
            return x + size * self.x_span * rng.normal(size=self.n) if size else x

        def step(x, u):
            x = hidden.get("x", x)
            hidden["reward"] = -self.cost(x, u)
            x = noisy(np.array(self.equations(*x, *u)), process_noise)
            return sense(x) if sensor_noise else x

        def sense(x):
            hidden["x"] = x
            return noisy(x, sensor_noise)

        reset = (lambda starts: sense(starts.uniform(*task.state_bounds))) if sensor_noise else None
        return rlspi.Plant(task, step, lambda x, u: hidden["reward"], reset)

    def score(self, policy: Policy) -> float:
        """Mean cost from the 16 fixed starts; `policy` maps (16, n) states to (16, m) actions."""
        return float(self._rollout(lambda _, x: policy(x))[2].mean())

    def holds(self, policy: Policy) -> bool:
        """Whether every start ends near the equilibrium."""
        ends = self._rollout(lambda _, x: policy(x))[0][-1]
        return bool((np.abs(ends - self.x_eq) < 0.05 * self.x_span).all())

    def lqr(self, action_price: float = 1.0) -> Policy:
        """The LQR of the exact linearisation: what a user who had the model would try first."""
        a, b = self._jacobians(self.x_eq, self.u_eq)
        r = action_price * np.diag(self.r)
        s = scipy.linalg.solve_discrete_are(a, b, np.diag(self.q), r)
        gain = np.linalg.solve(r + b.T @ s @ b, b.T @ s @ a)
        return lambda x: self.u_eq - (x - self.x_eq) @ gain.T

    def optimum(self) -> float:
        """Mean locally optimal cost from the same starts, by iLQR from the best of three LQRs."""
        lqr = min(map(self.lqr, (1.0, 0.1, 0.01)), key=self.score)
        xs, us, costs = self._rollout(lambda _, x: lqr(x))
        for _ in range(60):
            shifts, gains = self._backward_pass(xs, us)
            x0, u0, before = xs.copy(), us.copy(), costs.sum()
            for size in (1.0, 0.5, 0.1):
                x1, u1, c1 = self._follow(x0, u0 + size * np.array(shifts), gains)
                better = c1 < costs
                xs[:, better], us[:, better], costs[better] = (
                    x1[:, better],
                    u1[:, better],
                    c1[better],
                )
            if before - costs.sum() < 1e-7 * before:
                break
        return float(costs.mean())

    def _follow(self, xs, us, gains):
        return self._rollout(lambda t, x: us[t] + (gains[t] @ (x - xs[t])[..., None])[..., 0])

    def _rollout(self, control):
        xs, us = [self.starts], []
        with np.errstate(all="ignore"):
            for t in range(self.horizon):
                x = np.clip(np.nan_to_num(xs[-1]), -1e6 * self.x_span, 1e6 * self.x_span)
                us.append(np.clip(control(t, x), *self.action_bounds))
                xs.append(self.step(xs[-1], us[-1]))
            xs, us = np.array(xs[:-1]), np.array(us)
            return xs, us, np.nan_to_num(self.cost(xs, us).sum(0), nan=np.inf, posinf=np.inf)

    def _jacobians(self, x, u):
        z, n = np.concatenate([x, u], -1), self.n
        columns = [
            (self.step(*np.split(z + d, [n], -1)) - self.step(*np.split(z - d, [n], -1)))
            / (2 * d.sum())
            for d in np.diag(np.r_[self.x_span, self.u_span] * 1e-6)
        ]
        return np.split(np.stack(columns, -1), [n], -1)

    def _backward_pass(self, xs, us):
        all_a, all_b = self._jacobians(xs, us)
        vxx, vx = np.zeros((16, self.n, self.n)), np.zeros((16, self.n, 1))
        shifts, gains = [], []
        for x, u, a, b in zip(xs[::-1], us[::-1], all_a[::-1], all_b[::-1], strict=True):
            qx = (self.q * (x - self.x_eq))[..., None] + a.mT @ vx
            qu = (self.r * (u - self.u_eq))[..., None] + b.mT @ vx
            quu, qux = np.diag(self.r) + b.mT @ vxx @ b, b.mT @ vxx @ a
            free = -np.linalg.solve(quu, qu)
            shift = (np.clip(u + free[..., 0], *self.action_bounds) - u)[..., None]
            gain = -np.linalg.solve(quu, qux) * (np.abs(shift - free) < 1e-9 * self.u_span[:, None])
            vx = qx + gain.mT @ (quu @ shift + qu) + qux.mT @ shift
            vxx = np.diag(self.q) + a.mT @ vxx @ a + gain.mT @ (quu @ gain + qux) + qux.mT @ gain
            vxx = (vxx + vxx.mT) / 2
            shifts.append(shift[..., 0])
            gains.append(gain)
        return shifts[::-1], gains[::-1]


def mass_spring(x1, x2, u):
    return x1 + 0.05 * x2, x2 - 0.0005 * x1 - 0.0335 * x1**3 + 0.05 * u


def mass_spring_in_odd_units(x1, x2, u):
    y1, y2 = mass_spring(x1 / 1e3, x2 / 1e-2, u / 50)
    return y1 * 1e3, y2 * 1e-2


def upright_pendulum(angle, speed, u):
    speed = speed + 0.05 * (15 * sin(angle) + 3 * u)
    return angle + 0.05 * speed, speed


def cart_pole(p, dp, angle, speed, u):
    push = (u + 0.05 * speed**2 * sin(angle)) / 1.1
    turn = (9.8 * sin(angle) - cos(angle) * push) / (0.5 * (4 / 3 - 0.1 * cos(angle) ** 2 / 1.1))
    slide = push - 0.05 * turn * cos(angle) / 1.1
    return p + 0.02 * dp, dp + 0.02 * slide, angle + 0.02 * speed, speed + 0.02 * turn


def stirred_tank(c, temperature, coolant):
    for _ in range(4):
        reaction = 7.2e10 * exp(-8750 / temperature) * c
        heat = 350 - temperature + 50000 / 239 * reaction + 50000 / 23900 * (coolant - temperature)
        c, temperature = c + 0.0125 * (1 - c - reaction), temperature + 0.0125 * heat
    return c, temperature


def planar_quadrotor(y, z, roll, dy, dz, spin, left, right):
    dy, dz = dy - 0.04 * (left + right) * sin(roll), dz + 0.04 * ((left + right) * cos(roll) - 9.81)
    spin = spin + 0.04 * 12 * (right - left)
    return y + 0.04 * dy, z + 0.04 * dz, roll + 0.04 * spin, dy, dz, spin


def quadrotor(x, y, z, roll, pitch, yaw, dx, dy, dz, p, q, r, thrust, tp, tq, tr):
    dx = dx + 0.04 * thrust * (cos(roll) * sin(pitch) * cos(yaw) + sin(roll) * sin(yaw))
    dy = dy + 0.04 * thrust * (cos(roll) * sin(pitch) * sin(yaw) - sin(roll) * cos(yaw))
    dz = dz + 0.04 * (thrust * cos(roll) * cos(pitch) - 9.81)
    p, q, r = p + 0.04 * (tp - 0.8 * q * r), q + 0.04 * (tq + 0.8 * p * r), r + 0.04 * tr
    turn = (q * sin(roll) + r * cos(roll)) / cos(pitch)
    angles = (
        roll + 0.04 * (p + turn * sin(pitch)),
        pitch + 0.04 * (q * cos(roll) - r * sin(roll)),
        yaw + 0.04 * turn,
    )
    return x + 0.04 * dx, y + 0.04 * dy, z + 0.04 * dz, *angles, dx, dy, dz, p, q, r


PROBLEMS = {
    "mass_spring": Problem(mass_spring, [0.5, 0.5], [1], [0.3, 0.3], [0.5]),
    "mass_spring_wide": Problem(mass_spring, [0.5, 0.5], [1], [1.5, 1.5], [2.5]),
    "mass_spring_saturated": Problem(mass_spring, [0.5, 0.5], [1], [0.5, 0.5], [0.25]),
    "mass_spring_odd_units": Problem(
        mass_spring_in_odd_units, [5e-7, 5e3], [4e-4], [300, 0.003], [25]
    ),
    "upright_pendulum": Problem(upright_pendulum, [1, 0.1], [0.1], [1.2, 3], [12]),
    "van_der_pol": Problem(
        lambda a, b, u: (a + 0.05 * b, b + 0.05 * ((1 - a * a) * b - a + u)),
        [1, 1],
        [1],
        [2, 2],
        [5],
    ),
    "asymmetric": Problem(
        lambda a, b, u: (a + 0.1 * (b + 0.5 * a * a), b + 0.1 * (a * b + (1 + 0.3 * a) * u)),
        [1, 1],
        [1],
        [0.8, 0.8],
        [4],
    ),
    "rigid_body_two_inputs": Problem(
        lambda a, b, c, u, w: (
            a + 0.1 * (u - b * c),
            b + 0.1 * (w + a * c),
            c + 0.1 * (a * b + 0.5 * a - 0.3 * c),
        ),
        [1, 1, 1],
        [1, 1],
        [1, 1, 1],
        [2, 2],
    ),
    "cart_pole": Problem(cart_pole, [1, 0.1, 10, 0.1], [0.01], [1, 1.5, 0.4, 2], [50]),
    "stirred_tank": Problem(
        stirred_tank, [100, 0.04], [0.01], [0.1, 6], [30], [0.499918286, 350.005528690], [300]
    ),
    "wide_pendulum": Problem(upright_pendulum, [1, 0.1], [0.1], [2.8, 8], [20]),
    # The LQR diverges from some of the starts.
    "softening_spring": Problem(
        lambda a, b, u: (a + 0.05 * b, b + 0.05 * (a + 2 * a**3 + u)), [1, 1], [1], [1.2, 2.5], [25]
    ),
    "scalar_runaway": Problem(lambda a, u: (a + 0.05 * (2 * a * a + u),), [1], [1], [1.5], [12]),
    # Non-affine in the action.
    "scalar_sine": Problem(lambda a, u: (a + sin(a + u),), [1], [1], [1], [1.5]),
    "tanh_input": Problem(
        lambda a, b, u: (a + 0.1 * b, b + 0.1 * (2 * tanh(u) * (1 + 0.3 * a) - sin(a) - 0.1 * b)),
        [1, 1],
        [0.5],
        [1.5, 1.5],
        [2],
    ),
    "sine_input": Problem(
        lambda a, b, u: (a + 0.1 * b, b + 0.1 * (0.5 * sin(a) - 0.2 * b + 2 * sin(u + 0.3 * a))),
        [1, 1],
        [0.3],
        [1, 1],
        [1.5],
    ),
    "cubic_input": Problem(
        lambda a, b, u: (
            a + 0.1 * b,
            b + 0.1 * (sin(a) - 0.2 * b + u + 0.5 * u**3 + 0.3 * sin(u) * b),
        ),
        [1, 1],
        [1],
        [1, 1],
        [1.5],
    ),
}

LARGE = {
    "planar_quadrotor": Problem(
        planar_quadrotor, [1, 1, 1, 0.1, 0.1, 0.1], [1, 1], [2, 2, 1, 2, 2, 3], [4.9, 4.9], 0, 4.905
    ),
    "quadrotor": Problem(
        quadrotor,
        [1] * 6 + [0.1] * 6,
        [0.5, 0.3, 0.3, 0.3],
        [1.5] * 3 + [0.6] * 3 + [1.5] * 6,
        [9.8, 20, 20, 10],
        0,
        [9.81, 0, 0, 0],
    ),
}
