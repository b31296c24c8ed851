"""Logs of PI loops in normal operation: few set-point steps, no dither, and loads that nobody
measured.

A learner sees only `Loop.task` and `Loop.log`. Its controller then meets the true plant, and is
graded against the PI that made the log.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import scipy.signal

import rlspi

Array = np.ndarray
Controller = Callable[[float, float], float]  # (reading, set point) -> action

PLANTS = (
    "lag",
    "two lags",
    "integrator",
    "inverse",
    "resonant",
    "curved valve",
    "curved sensor",
    "backlash",
    "stiction",
    "slow",
    "quick",
)
LOGS = (
    "many steps",
    "drift",
    "strong drift",
    "load steps",
    "coloured noise",
    "compressed",
    "manual, saturated",
    "quantised",
    "a row late",
    "no steps",
)
GRADES = "better", "same", "poor", "harmful", "refused"
ROWS, MIDDLE = 5000, 50.0


class Loop:
    """One plant and one kind of log, drawn from `seed`. Readings and actions are in %, about 50."""

    def __init__(self, seed: int, rows: int = ROWS) -> None:
        self.rows = rows
        self.seed, self.plant, self.kind, rng = (
            seed,
            PLANTS[seed % len(PLANTS)],
            LOGS[seed % len(LOGS)],
            np.random.default_rng(seed),
        )
        lag = rng.uniform(
            *{"slow": (80, 200), "quick": (0.5, 2), "integrator": (20, 60)}.get(self.plant, (6, 50))
        )
        self.delay, top, bottom = (
            int(rng.integers(3 if self.plant == "quick" else 13)),
            [rng.uniform(0.6, 1.5)],
            [lag, self.plant != "integrator"],
        )
        if self.plant not in ("lag", "quick", "resonant"):
            bottom = np.convolve(
                bottom, [lag * rng.uniform(0.03, 0.15 if self.plant == "integrator" else 0.5), 1]
            )
        if self.plant == "inverse":
            top = np.convolve(top, [-lag * rng.uniform(0.1, 0.5), 1])
        if self.plant == "resonant":
            rate = rng.uniform(0.15, 0.6)
            bottom = np.convolve(bottom, [rate**-2, 2 * rng.uniform(0.1, 0.3) / rate, 1])
        (b,), a, _ = scipy.signal.cont2discrete((top, np.array(bottom, float)), 1)
        self.b, self.a, self.curve, self.gap = (
            b.tolist(),
            a.tolist(),
            rng.uniform(0.5, 1.2) * rng.choice([-1, 1]),
            rng.uniform(0.5, 2),
        )
        self.noise, self.drift = (
            rng.uniform(0.05, 0.3),
            {"many steps": 0, "load steps": 0, "strong drift": rng.uniform(3, 6)}.get(
                self.kind, rng.uniform(1, 3)
            ),
        )
        self.quantum = rng.uniform(0.3, 1) * (self.kind == "quantised")
        self.gains, self.hold = self._present(rng.uniform(1, 2.5))
        self.log = self._record(rng)

    @property
    def task(self) -> dict:
        """The arguments of `rlspi.TrackingTask`."""
        y = self.log[0]
        return {
            "output_bounds": (min(y.min(), 35), max(y.max(), 65)),
            "action_bounds": (0, 100),
            "set_point_bounds": (45, 55),
            "dt": 1,
        }

    def _present(self, detuning: float) -> tuple[tuple[float, float], int]:
        """The PI with most integral action at a peak sensitivity of 1.6, detuned; and its settling
        time."""
        z, late = np.exp(1j * np.geomspace(1e-4, np.pi, 400)), np.r_[1.0, np.zeros(self.delay)]
        response = np.polyval(self.b, z) / np.polyval(self.a, z) * z**-self.delay
        for ki in np.geomspace(1, 1e-5, 60):
            for kp in np.geomspace(0.02, 5, 20):
                if abs(1 + response * (kp + ki * z / (z - 1))).min() > 1 / 1.6:
                    poles = np.roots(
                        np.polyadd(
                            np.convolve(np.convolve(self.a, [1, -1]), late),
                            np.convolve(self.b, [kp + ki, -kp]),
                        )
                    )
                    if (radius := abs(poles).max()) < 1:
                        return (
                            kp / detuning,
                            ki / detuning ** (1 + (self.plant == "integrator")),
                        ), int(np.clip(4 * detuning / (1 - radius), 150, 800))
        raise ValueError("no PI holds this plant")

    def present(self) -> Controller:
        """The PI that made the log, at rest."""
        (kp, ki), state = self.gains, [MIDDLE]

        def act(y: float, set_point: float, manual: float | None = None) -> float:
            error = set_point - y
            wanted = state[0] + (kp + ki) * error
            u = min(max(wanted, 0), 100) if manual is None else manual
            state[0] = u - kp * error
            return u

        return act

    def run(
        self, controller: Controller, set_points: Array, loads: Array, noise: Array
    ) -> tuple[Array, Array, Array]:
        """The readings, the actions applied after them, and the true outputs."""
        size, (a, b, plant, gap) = len(self.a), (self.a, self.b, self.plant, self.gap)
        inputs, outputs, valve, y, rows = (
            deque([0.0] * (size + self.delay), size + self.delay),
            deque([0.0] * size, size),
            0.0,
            MIDDLE,
            [],
        )

        def bent(value: float) -> float:
            return 50 / self.curve * np.expm1(self.curve * min(max(value, -80), 80) / 50)

        for set_point, load, error in zip(
            set_points.tolist(), loads.tolist(), noise.tolist(), strict=True
        ):
            reading = (
                self.quantum * round((y + error) / self.quantum) if self.quantum else y + error
            )
            u = min(max(float(np.ravel(controller(reading, set_point))[0]), 0), 100)
            rows.append((reading, u, y))
            asked = u - MIDDLE
            if plant == "backlash":
                valve = min(max(valve, asked - gap / 2), asked + gap / 2)
            elif plant != "stiction" or abs(asked - valve) > gap / 2:
                valve = bent(asked) if plant == "curved valve" else asked
            inputs.appendleft(valve + load)
            outputs.appendleft(
                sum(
                    b[i] * inputs[i - 1 + self.delay] - a[i] * outputs[i - 1]
                    for i in range(1, size)
                )
            )
            y = MIDDLE + (bent(outputs[0]) if plant == "curved sensor" else outputs[0])
        return tuple(np.array(rows).T)

    def _signals(self, rng: np.random.Generator, rows: int) -> tuple[Array, Array]:
        """The unmeasured load, and the sensor's noise."""
        loads, noise = (
            self.drift * scipy.signal.lfilter([0.1], [1, -0.995], rng.normal(size=rows)),
            self.noise * rng.normal(size=rows),
        )
        for first in np.sort(rng.integers(rows, size=rows // 500 * (self.kind == "load steps"))):
            loads[first:] = rng.uniform(-10, 10)
        return loads, 2 * scipy.signal.lfilter(
            [0.31], [1, -0.95], noise
        ) + 0.5 * noise if self.kind == "coloured noise" else noise

    def _record(self, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        """The readings, the actions and the set points."""
        levels = {"many steps": rng.permutation(np.linspace(-6, 6, 20)), "no steps": [0]}.get(
            self.kind, [0, 5, -5, 0]
        )
        set_points, (loads, noise), pi, clock = (
            MIDDLE + np.repeat(levels, self.rows // len(levels)),
            self._signals(rng, self.rows),
            self.present(),
            iter(range(self.rows)),
        )
        manual = {}
        if self.kind == "manual, saturated":
            size = 1 if self.plant == "integrator" else 5
            manual = {t: MIDDLE + size * (1 if t < 700 else -1) for t in range(600, 800)}
            loads[3000 : 3000 + (40 if self.plant == "integrator" else 200)] -= 55
        y, u, _ = self.run(lambda y, r: pi(y, r, manual.get(next(clock))), set_points, loads, noise)
        if self.kind == "compressed":
            y, u = _compressed(y, 2 * self.noise), _compressed(u, 2 * self.noise)
        return (y[1:], u[:-1], set_points[1:]) if self.kind == "a row late" else (y, u, set_points)

    def trial(self, controller: Controller) -> tuple[float, float]:
        """The cost of steps under the log's kind of load, and how far the output strays once all is
        calm."""
        hold, rng = self.hold, np.random.default_rng([self.seed, 1])
        set_points, (loads, noise) = (
            MIDDLE + np.repeat([0, 3, -3, 1, 1, 1, 1], hold),
            self._signals(rng, 7 * hold),
        )
        loads[4 * hold :] = 4
        _, u, y = self.run(controller, set_points, loads, noise)
        return float(np.mean((y - set_points) ** 2) + 0.01 * np.mean(np.diff(u) ** 2)), float(
            abs(y - set_points)[-hold // 2 :].max()
        )

    def grade(self, controller: Controller | None) -> tuple[str, float]:
        """The grade of a controller, started at the action 50, and its cost over the PI's."""
        if controller is None:
            return "refused", np.nan
        (cost, stray), (usual, usual_stray) = self.trial(controller), self.trial(self.present())
        ratio = cost / usual
        if not ratio < 2 or stray > max(1.5, 3 * usual_stray):
            return "harmful", ratio
        return "better" if ratio < 0.9 else "same" if ratio < 1.15 else "poor", ratio


def _compressed(signal: Array, band: float) -> Array:
    """As a historian gives it back: straight lines between the readings that moved by more than the
    band."""
    kept = [0]
    for t, value in enumerate(signal.tolist()):
        if abs(value - signal[kept[-1]]) > band:
            kept += [t - 1, t] if t - 1 > kept[-1] else [t]
    return np.interp(np.arange(len(signal)), kept, signal[kept])


def tuned(loop: Loop, set_points: bool = False) -> rlspi.Tracker:
    """A tracker that has been given the log, whether or not it passed."""
    tracker, (y, u, logged) = rlspi.Tracker(rlspi.TrackingTask(**loop.task), rng=0), loop.log
    with suppress(rlspi.LearningError):
        tracker.fit(y, u, set_points=logged if set_points else None)
    return tracker


def graded(loop: Loop, set_points: bool = False) -> tuple[str, float]:
    tracker = tuned(loop, set_points)
    return loop.grade(tracker.policy.start(MIDDLE) if tracker.verdict else None)
