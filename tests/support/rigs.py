"""Tracking problems with sensors in place of states, and with noise, dead time and loads.

A learner sees only the `task` arguments, and either `live()` or `record()`. The equations are for
the references in benchmarks/rig_peers.py, never an input. Each `rates` takes the states, the
delayed actions and the load.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.optimize
from numpy import arcsinh, cos, exp, sin, sqrt, tanh

Array = np.ndarray
Box = tuple[list[float], list[float]]
Controller = Callable[
    [Array, Array, Array], Array
]  # (outputs, set points, disturbances) -> actions

# The test: nine stretches of `hold` steps. Set points are in half-widths of their range, one column
# for each. The load steps twice, while the set points stay.
LEVELS = np.array(
    [
        [0, 0],
        [0.8, 0.3],
        [-0.9, -0.5],
        [0.2, 0.7],
        [0.2, 0.7],
        [1, 0.6],
        [-0.4, 0.1],
        [-0.4, 0.1],
        [-1, -0.8],
    ]
)
REFERENCES = Path(__file__).with_name("rigs.json")
LOADS = np.array([0, 0, 0, 0, 1, 1, 1, -1, -1])


class Score(NamedTuple):
    cost: float  # of the true outputs and the moves, summed over the test
    offset: (
        float  # the worst mean error over the last fifth of a stretch, in half-widths of the output
    )
    excess: float  # the furthest that a true output went past its limit, in the same unit


@dataclass
class Rig:
    """The first outputs follow set points. A step costs |error|² + move_weight |move|²."""

    rates: Callable[..., tuple]
    sensors: Callable[..., tuple]
    guess: list[float]  # of the states and actions that hold the middle set point
    dt: float
    output_bounds: Box
    action_bounds: Box
    set_point_bounds: Box
    move_weight: float
    hold: int
    load: float
    noise: float = 0.005  # in half-widths of each output
    quantum: float = 0.0  # of the sensors, in their units
    taps: tuple[
        tuple[int, int], ...
    ] = ()  # (action, dead time in steps) for each action that `rates` takes
    max_move: list[float] | None = None
    limits: Box | None = None
    load_is_measured: bool = False
    substeps: int = 2

    def __post_init__(self) -> None:
        self.y_mid, self.y_half = _middle(self.output_bounds)
        self.u_mid, self.u_half = _middle(self.action_bounds)
        self.r_mid, self.r_half = _middle(self.set_point_bounds)
        self.p, self.m, self.k = len(self.y_mid), len(self.u_mid), len(self.r_mid)
        self.n = len(self.guess) - self.m
        self.taps = self.taps or tuple((j, 0) for j in range(self.m))
        self.memory = 1 + max(delay for _, delay in self.taps)
        self.x0, self.u0 = self.steady(self.r_mid)

    @property
    def task(self) -> dict:
        """The arguments of `rlspi.TrackingTask`."""
        names = (
            "output_bounds",
            "action_bounds",
            "set_point_bounds",
            "move_weight",
            "max_move",
            "limits",
            "dt",
        )
        measured = (
            {"disturbance_bounds": ([-self.load], [self.load])} if self.load_is_measured else {}
        )
        return {name: getattr(self, name) for name in names} | measured

    def steady(self, set_point: Array, load: float = 0.0) -> tuple[Array, Array]:
        def residual(z: Array) -> Array:
            x, u = z[: self.n], z[self.n :]
            rates = self.rates(*x, *(u[j] for j, _ in self.taps), load)
            return np.r_[rates, self.sensors(*x)[: self.k] - set_point]

        z = scipy.optimize.fsolve(residual, self.guess, xtol=1e-10)
        return z[: self.n], z[self.n :]

    def advance(self, x: list, recent: list, load: float) -> list:
        """One sample by Runge-Kutta, on arrays or symbols. recent[d] is the action d steps ago."""
        h, taken = self.dt / self.substeps, [recent[delay][j] for j, delay in self.taps]

        def slope(share: float = 0, along: tuple = (0,) * self.n) -> tuple:
            return self.rates(
                *(a + share * h * b for a, b in zip(x, along, strict=False)), *taken, load
            )

        for _ in range(self.substeps):
            k1 = slope()
            k2 = slope(0.5, k1)
            k3 = slope(0.5, k2)
            x = [
                a + h / 6 * (b + 2 * c + 2 * d + e)
                for a, b, c, d, e in zip(x, k1, k2, k3, slope(1, k3), strict=False)
            ]
        return x

    def live(self, seed: int = 0) -> Live:
        return Live(self, seed)

    def test(self) -> tuple[Array, Array]:
        """The set points and the load at each step of the test."""
        return np.repeat(self.r_mid + LEVELS[:, : self.k] * self.r_half, self.hold, 0), np.repeat(
            LOADS * self.load, self.hold
        )

    def run(
        self, controller: Controller, set_points: Array, loads: Array, seed: int
    ) -> tuple[Array, Array, Array]:
        """The measured outputs, the actions applied after them, and the true outputs."""
        live, rows = self.live(seed), []
        y = live.measure()
        for set_point, live.load in zip(set_points, loads, strict=False):
            true, u = live.outputs(), controller(y, set_point, live.disturbances())
            before, y = y, live.step(u)
            rows.append((before, live.recent[0], true))
        return tuple(
            np.array([np.broadcast_to(row, column[-1].shape) for row in column])
            for column in zip(*rows, strict=False)
        )

    def score(self, controller: Controller, seed: int = 0) -> Score:
        """Test a controller that has just been started at the action `u0`, or a batch of them."""
        set_points, loads = self.test()
        with np.errstate(all="ignore"):
            _, u, y = (np.moveaxis(a, 0, -2) for a in self.run(controller, set_points, loads, seed))
            error, moves = (
                (y[..., : self.k] - set_points) / self.y_half[: self.k],
                np.diff(u, axis=-2) / self.u_half,
            )
            cost = (error**2).sum((-2, -1)) + self.move_weight * (moves**2).sum((-2, -1))
            ends = error.reshape(*error.shape[:-2], -1, self.hold, self.k)[
                ..., -self.hold // 5 :, :
            ]
            low, high = self.limits or (-np.inf, np.inf)
            excess = (np.maximum(low - y, y - high) / self.y_half).max((-2, -1), initial=0)
        return Score(
            *(
                np.nan_to_num(a, nan=np.inf, posinf=np.inf)
                for a in (cost, abs(ends.mean(-2)).max((-2, -1)), excess)
            )
        )

    def record(
        self, gains: Array, steps: int = 3000, seed: int = 0, dither: float = 0.05
    ) -> tuple[Array, Array, Array]:
        """Outputs, actions and disturbances, under a PID whose set points step at random."""
        rng = np.random.default_rng(seed)

        def levels(hold: int, columns: int) -> Array:
            changes = rng.random(steps) < 1 / hold
            return rng.uniform(-1, 1, (steps + 1, columns))[changes.cumsum()]

        set_points, shakes = (
            self.r_mid + self.r_half * levels(self.hold // 2, self.k),
            iter(levels(3, self.m)),
        )
        loads, pid = (
            self.load * self.load_is_measured * levels(self.hold // 2, 1)[:, 0],
            Pid(self, gains),
        )
        y, u, _ = self.run(
            lambda *given: pid(*given) + dither * self.u_half * next(shakes),
            set_points,
            loads,
            seed,
        )
        return y, u, loads[:, None][:, : int(self.load_is_measured)]


class Live:
    """The rig itself. It starts at rest at the middle set point, and cannot be reset."""

    def __init__(self, rig: Rig, seed: int) -> None:
        self.rig, self.rng = rig, np.random.default_rng([seed, 1])
        self.x, self.recent, self.load = list(rig.x0), [rig.u0] * rig.memory, 0.0

    def outputs(self) -> Array:
        return np.stack(np.broadcast_arrays(*self.rig.sensors(*self.x)), -1)

    def measure(self) -> Array:
        y, quantum = (
            self.outputs()
            + self.rig.noise * self.rig.y_half * self.rng.standard_normal(self.rig.p),
            self.rig.quantum,
        )
        return np.round(y / quantum) * quantum if quantum else y

    def disturbances(self) -> Array:
        return np.full(int(self.rig.load_is_measured), self.load)

    def step(self, u: Array) -> Array:
        """Apply an action for one sample, as far as the actuator can, and measure."""
        if (most := self.rig.max_move) is not None:
            u = np.clip(u, self.recent[0] - most, self.recent[0] + most)
        self.recent = [np.clip(u, *self.rig.action_bounds), *self.recent[:-1]]
        self.x = self.rig.advance(self.x, [np.moveaxis(u, -1, 0) for u in self.recent], self.load)
        return self.measure()


class Pid:
    """A full matrix PID, with set-point weights, a filtered derivative and anti-windup.

    `gains` has shape (..., actions, 2 outputs + 2 set points + 2), in half-widths.
    """

    def __init__(self, rig: Rig, gains: Array) -> None:
        self.rig, self.u, self.sum, self.smooth = rig, rig.u0, None, None
        self.gains, self.filter = (
            np.asarray(gains)[..., :-1],
            1 / (1 + abs(np.asarray(gains)[..., 0, -1:])),
        )

    def __call__(self, y: Array, set_point: Array, disturbances: Array = ()) -> Array:
        rig, k = self.rig, self.rig.k
        y, r = (y - rig.y_mid) / rig.y_half, (set_point - rig.y_mid[:k]) / rig.y_half[:k]
        self.smooth = y if self.smooth is None else self.smooth + self.filter * (y - self.smooth)
        parts = -y, self.smooth - y, r, np.r_[np.sum(disturbances) / rig.load]
        signals = np.concatenate(
            [np.broadcast_to(a, (*self.gains.shape[:-2], a.shape[-1])) for a in parts], -1
        )
        direct = (self.gains[..., k:] @ signals[..., None])[..., 0]
        growth = (self.gains[..., :k] @ (r - y[..., :k])[..., None])[..., 0]
        self.sum = -direct if self.sum is None else self.sum + growth
        wanted, most = rig.u0 + rig.u_half * (direct + self.sum), np.array(rig.max_move or np.inf)
        self.u = np.clip(np.clip(wanted, self.u - most, self.u + most), *rig.action_bounds)
        self.sum = self.sum - growth * ((wanted - self.u) * growth > 0)
        return self.u


def _middle(box: Box) -> tuple[Array, Array]:
    low, high = np.array(box, float)
    return (low + high) / 2, (high - low) / 2


def root(level):
    return sqrt(sqrt(level * level + 1e-8))


def heaters(h1, h2, t1, t2, q1, q2, room):
    across = (h1 - h2) / 100
    return (
        0.035 * q1 + (21 + room - h1) / 20 - across,
        0.0175 * q2 + (21 + room - h2) / 20 + across,
        (h1 - t1) / 140,
        (h2 - t2) / 140,
    )


def reactor(c, t, coolant, feed):
    burn = 7.2e10 * exp(-8750 / t) * c
    return 1 - c - burn, 350 + feed - t + 209.2 * burn + 2.092 * (coolant - t)


def four_tanks(h1, h2, h3, h4, v1, v2, leak):
    q1, q2, q3, q4 = 3.145 * root(h1), 2.525 * root(h2), 3.145 * root(h3), 2.525 * root(h4)
    return (
        (q3 - q1 + 1.35 * v1 + leak) / 28,
        (q4 - q2 + 1.119 * v2) / 32,
        (2.171 * v2 - q3) / 28,
        (1.79 * v1 - q4) / 32,
    )


def column(a, b, c, d, reflux, late_reflux, steam, feed):
    return (
        (12.8 * (reflux + feed) - a) / 16.7,
        (-18.9 * steam - b) / 21,
        (6.6 * (late_reflux + feed) - c) / 10.9,
        (-19.4 * steam - d) / 14.4,
    )


def crane(position, speed, angle, swing, command, slip):
    push = (command + slip - speed) / 0.3
    return speed, push, swing, -4.9 * sin(angle) - 0.5 * push * cos(angle) - 0.02 * swing


RIGS = {
    "heaters": Rig(
        heaters,
        lambda h1, h2, t1, t2: (t1, t2),
        [47, 37, 47, 37, 40, 40],
        10,
        ([20, 20], [70, 70]),
        ([0, 0], [100, 100]),
        ([40, 33], [55, 42]),
        0.01,
        70,
        3,
        noise=0.002,
        quantum=0.32,
    ),
    "valve_and_pipe": Rig(
        lambda a, b, u, load: ((25 ** (u - 1) + load - a) / 8, (a - b) / 3),
        lambda a, b: (b,),
        [0.4, 0.4, 0.7],
        1,
        ([0], [1]),
        ([0], [1]),
        ([0.15], [0.7]),
        0.5,
        120,
        0.04,
        taps=((0, 12),),
    ),
    "conical_tank": Rig(
        lambda h, u, load: ((u + load - 0.6 * root(h)) / (15 * (0.25 + h) ** 2),),
        lambda h: (h,),
        [0.5, 0.4],
        1,
        ([0], [1]),
        ([0], [1]),
        ([0.15], [0.85]),
        0.2,
        80,
        0.05,
        noise=0.02,
        taps=((0, 1),),
    ),
    "neutraliser": Rig(
        lambda c, ph, u, acid: (
            (u - 0.5 - acid - (0.5 + u) * c) / 10,
            (7 + arcsinh(c / 0.03) - ph) / 2,
        ),
        lambda c, ph: (ph,),
        [0, 7, 0.5],
        1,
        ([3], [11]),
        ([0], [1]),
        ([5], [9]),
        1.0,
        80,
        0.02,
        taps=((0, 2),),
    ),
    "four_tanks": Rig(
        four_tanks,
        lambda h1, h2, h3, h4: (h1, h2),
        [12.6, 13, 4.8, 4.9, 3.15, 3.15],
        10,
        ([7, 7], [19, 19]),
        ([0, 0], [6, 6]),
        ([10.5, 11], [14.5, 15]),
        0.1,
        100,
        0.3,
    ),
    "column": Rig(
        column,
        lambda a, b, c, d: (a + b, c + d),
        [0] * 6,
        1,
        ([-3, -3], [3, 3]),
        ([-0.6, -0.6], [0.6, 0.6]),
        ([-1.5, -1.5], [1.5, 1.5]),
        0.3,
        90,
        0.04,
        taps=((0, 1), (0, 7), (1, 3)),
    ),
    "cruise": Rig(
        lambda v, f, u, slope: (
            f - 0.0004 * v * v - 0.1 - 9.8 * slope,
            (2.2 * u * (1 - 0.4 * (v / 35 - 1) ** 2) - f) / 1.5,
        ),
        lambda v, f: (v,),
        [25, 0.35, 0.2],
        0.5,
        ([15], [35]),
        ([-0.5], [1]),
        ([21], [29]),
        0.3,
        60,
        0.05,
        max_move=[0.15],
        load_is_measured=True,
    ),
    "servo": Rig(
        lambda a, w, u, load: (w, 60 * (u + load) - 4 * w - 5 * tanh(w / 0.2)),
        lambda a, w: (a,),
        [0, 0, 0],
        0.02,
        ([-2], [2]),
        ([-1], [1]),
        ([-1.2], [1.2]),
        0.05,
        80,
        0.15,
        noise=0,
        quantum=0.006,
        taps=((0, 1),),
        substeps=4,
    ),
    "crane": Rig(
        crane,
        lambda p, v, a, w: (p + 2 * sin(a), a),
        [0] * 5,
        0.1,
        ([-3, -0.2], [3, 0.2]),
        ([-1.5], [1.5]),
        ([-2], [2]),
        0.2,
        120,
        0.1,
        noise=0.002,
        limits=([-np.inf, -0.08], [np.inf, 0.08]),
    ),
    "arm": Rig(
        lambda a, w, u, load: (w, u + load - 20 * sin(a) - 0.5 * w),
        lambda a, w: (a,),
        [0, 0, 0],
        0.03,
        ([-3], [3]),
        ([-45], [45]),
        ([-2.3], [2.3]),
        0.1,
        70,
        4,
        noise=0.002,
    ),
    "levitation": Rig(
        lambda g, v, i, u, load: (
            v,
            9.81 * (1 + load - (i / 0.8 * 12e-3 / g) ** 2),
            (u - i) / 0.004,
        ),
        lambda g, v, i: (1e3 * g,),
        [0.012, 0, 0.8, 0.8],
        0.004,
        ([7], [17]),
        ([0], [2]),
        ([10], [14]),
        0.05,
        80,
        0.1,
        noise=0.001,
    ),
    "reactor": Rig(
        reactor,
        lambda c, t: (t,),
        [0.75, 335, 302],
        0.05,
        ([300], [370]),
        ([270], [340]),
        ([320], [350]),
        0.1,
        80,
        3,
        noise=0.003,
        max_move=[8],
        limits=([-np.inf], [352]),
        substeps=4,
    ),
}


def van_de_vusse(a, b, flow, feed):
    return flow * (10 + feed - a) - 5 / 6 * a - a * a / 6, 5 / 6 * a - (5 / 3 + flow) * b


def two_masses(motor, load_speed, shaft, torque, load):
    return (
        (torque - shaft) / 0.203,
        (shaft - load - 0.05 * load_speed) / 0.203,
        (motor - load_speed) / 0.0026,
    )


def fractionator(a, b, c, d, top, side, early_top, early_side, duty):
    return (
        (4.05 * (top + duty) - a) / 50,
        (1.77 * side - b) / 60,
        (5.39 * (early_top + duty) - c) / 50,
        (5.72 * early_side - d) / 60,
    )


def pitch(attack, rate, angle, elevator, gust):
    push = elevator + gust
    return (
        -0.313 * attack + 56.7 * rate + 0.232 * push,
        -0.0139 * attack - 0.426 * rate + 0.0203 * push,
        56.7 * rate,
    )


def boost(current, voltage, duty, drain):
    return (12 - 0.1 * current - (1 - duty) * voltage) / 2, (
        (1 - duty) * current - voltage / 10 - drain
    ) / 0.5


# No default was chosen on these.
TEXTBOOK = {
    "van_de_vusse": Rig(
        van_de_vusse,
        lambda a, b: (b,),
        [2.4, 0.95, 0.4],
        0.1,
        ([0.4], [1.4]),
        ([0.05], [1.2]),
        ([0.7], [1.1]),
        0.1,
        100,
        0.4,
    ),
    "ball_and_beam": Rig(
        lambda x, v, a, u, tilt: (v, 7 * sin(a + tilt), (u - a) / 0.1),
        lambda x, v, a: (x,),
        [0] * 4,
        0.05,
        ([-0.5], [0.5]),
        ([-0.3], [0.3]),
        ([-0.3], [0.3]),
        0.1,
        80,
        0.02,
        noise=0.003,
    ),
    "two_masses": Rig(
        two_masses,
        lambda m, w, s: (w, s),
        [0] * 4,
        0.005,
        ([-0.5, -2.5], [0.5, 2.5]),
        ([-3], [3]),
        ([-0.3], [0.3]),
        0.1,
        90,
        0.2,
        noise=0.003,
        limits=([-np.inf, -1.5], [np.inf, 1.5]),
    ),
    "fractionator": Rig(
        fractionator,
        lambda a, b, c, d: (a + b, c + d),
        [0] * 6,
        4,
        ([-1, -1], [1, 1]),
        ([-0.5, -0.5], [0.5, 0.5]),
        ([-0.3, -0.3], [0.3, 0.3]),
        0.5,
        90,
        0.03,
        taps=((0, 7), (1, 7), (0, 4), (1, 3)),
        max_move=[0.2, 0.2],
    ),
    "pitch": Rig(
        pitch,
        lambda a, q, angle: (angle,),
        [0] * 4,
        0.15,
        ([-0.3], [0.3]),
        ([-0.4], [0.4]),
        ([-0.2], [0.2]),
        0.1,
        100,
        0.03,
        max_move=[0.1],
    ),
    "boost": Rig(
        boost,
        lambda i, v: (v,),
        [4.6, 23, 0.5],
        0.5,
        ([12], [36]),
        ([0.1], [0.8]),
        ([18], [28]),
        0.5,
        80,
        0.3,
    ),
}


def references(path: Path = REFERENCES) -> dict[str, dict]:
    """For each rig, what `rig_peers.py` measured, and `present`: the gains of a cautious PID."""
    return json.loads(path.read_text())
