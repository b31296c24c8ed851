"""Short logs of PI loops on harder plants: coupled, limited, or curved over a wide range.

As in `loops`, a learner sees only `task` and `log`, and its controller then meets the true plant.
"""

from contextlib import suppress

import numpy as np
import scipy.signal

import rlspi

PLANTS = "coupled", "limited", "curved valve", "draining tank", "coupled and curved"
UPSETS = "drift", "load steps", "coloured noise"
ROWS, MIDDLE, LONGEST_DELAY = 2000, 50.0, 8
# An output may pass its limit by this much more than it does under the PI, in %.
EXCESS = 0.3


class WiderLoop:
    """Each action reaches each output through a dead time and two lags. Signals are in %."""

    def __init__(self, seed):
        self.seed, self.plant, self.kind = seed, PLANTS[seed % 5], UPSETS[seed % 3]
        rng = np.random.default_rng([seed, 2])
        self.m = m = 2 if "coupled" in self.plant else 1
        shape = (2 if self.plant == "limited" else m), m
        self.gains = rng.uniform(0.8, 1.5, shape)
        self.lags = rng.uniform(6, 30, shape) * np.array([1, rng.uniform(0.05, 0.4)])[:, None, None]
        self.delays = rng.integers(LONGEST_DELAY, size=shape)
        self.curve = rng.uniform(0.6, 1.2) * rng.choice([-1, 1]) * ("curved" in self.plant)
        self.span = {"curved valve": 20, "draining tank": 25, "coupled and curved": 10}.get(
            self.plant, 5
        )
        self.noise, self.drift = rng.uniform(0.05, 0.25), rng.uniform(1, 2.5)
        self.limit = np.inf
        if m == 2:
            self.gains *= np.where(np.eye(2), 1, rng.uniform(0.2, 0.55, shape))
            self.gains[0, 1] *= rng.choice([-1, 1])
        if self.plant == "limited":  # a quick second output, which a bold move drives too far
            self.lags[:, 1] *= 0.25
            self.delays[1] //= 3
            self.limit = MIDDLE + 1.8 * self.span * self.gains[1, 0] / self.gains[0, 0]
        self._tune(rng.uniform(1, 2))
        levels = np.array([[0, 0], [1, 0], [1, 1], [-1, 1], [-1, -1], [0.3, -1]])[:, :m]
        levels = levels if m == 2 else levels[[0, 1, 3, 5]]
        set_points = MIDDLE + self.span * levels[np.arange(ROWS) * len(levels) // ROWS]
        readings, actions, _ = self.run(self.present(), set_points, *self._upsets(rng, ROWS))
        self.log = readings, actions, set_points

    def _tune(self, detuning):
        """Skogestad's rule for each loop, at the plant's highest gain, and then detuned."""
        gain, lag, quick, delay = (np.diag(each) for each in (self.gains, *self.lags, self.delays))
        gain = gain * (1 + abs(self.curve) * self.span / 50)
        lag, delay = lag + quick / 2, delay + quick / 2 + 1
        closed = detuning * np.maximum(delay, lag / 4) * (1.5 if self.m == 2 else 1)
        self.kp = lag / gain / (closed + delay)
        self.ki = self.kp / np.minimum(lag, 4 * (closed + delay))
        self.hold = int(np.clip(10 * (closed + delay).max(), 150, 400))

    @property
    def task(self):
        y, reach = self.log[0], self.span + 10
        limits = ([-np.inf, -np.inf], [np.inf, self.limit]) if self.plant == "limited" else None
        return rlspi.TrackingTask(
            (np.minimum(y.min(0), MIDDLE - reach), np.maximum(y.max(0), MIDDLE + reach)),
            ([0] * self.m, [100] * self.m),
            ([MIDDLE - self.span] * self.m, [MIDDLE + self.span] * self.m),
            limits=limits,
        )

    def present(self):
        """The PI controllers that made the log, at rest."""
        reset = np.full(self.m, MIDDLE)

        def act(y, set_point):
            error = set_point - y[: self.m]
            u = (reset + (self.kp + self.ki) * error).clip(0, 100)
            reset[:] = u - self.kp * error
            return u

        return act

    def run(self, controller, set_points, loads, noise):
        """The readings, the actions applied after them, and the true outputs."""
        slow, quick, rows = np.zeros(self.gains.shape), np.zeros(self.gains.shape), []
        flows, rates = np.zeros((LONGEST_DELAY + len(loads), self.m)), -np.expm1(-1 / self.lags)
        for t, set_point in enumerate(set_points):
            y = MIDDLE + slow.sum(1)
            u = np.clip(controller(y + noise[t], set_point), 0, 100)
            rows.append(np.r_[y + noise[t], u, y])
            valve = u - MIDDLE
            if self.curve:
                valve = 50 / self.curve * np.expm1(self.curve * valve / 50)
            flows[LONGEST_DELAY + t] = valve + loads[t]
            arriving = flows[LONGEST_DELAY + t - self.delays, np.arange(self.m)]
            quick += rates[1] * (self.gains * arriving - quick)
            outflow = slow
            if self.plant == "draining tank":
                outflow = 2 * (np.sqrt(MIDDLE * np.maximum(MIDDLE + slow, 0)) - MIDDLE)
            slow += rates[0] * (quick - outflow)
        return np.split(np.array(rows), [len(y), len(y) + self.m], 1)

    def _upsets(self, rng, rows):
        """The unmeasured loads, and the sensors' noise."""
        drifts = scipy.signal.lfilter([0.1], [1, -0.995], rng.normal(size=(rows, self.m)), axis=0)
        loads, noise = self.drift * drifts, self.noise * rng.normal(size=(rows, len(self.gains)))
        if self.kind == "load steps":
            loads[:] = 0
            for first in np.sort(rng.integers(rows, size=rows // 400)):
                loads[first:, rng.integers(self.m)] = rng.uniform(-5, 5)
        if self.kind == "coloured noise":
            noise = noise / 2 + scipy.signal.lfilter([0.6], [1, -0.95], noise, axis=0)
        return loads, noise

    def trial(self, controller):
        """The cost of steps and of a load, how far it strays at the end, and the worst excess."""
        levels = np.array([[0, 0], [0.8, -0.4], [-0.8, 0.6], [0.2, 0], [0.2, 0], [0.2, 0]])
        set_points = MIDDLE + self.span * levels[:, : self.m].repeat(self.hold, 0)
        loads, noise = self._upsets(np.random.default_rng([self.seed, 3]), len(set_points))
        loads[4 * self.hold :] = 3
        _, u, y = self.run(controller, set_points, loads, noise)
        errors = y[:, : self.m] - set_points
        cost = np.square(errors).mean() + 0.01 * np.square(np.diff(u, axis=0)).mean()
        return cost, abs(errors[-self.hold // 2 :]).max(), max(y[:, -1].max() - self.limit, 0)

    def graded(self):
        """The grade of what a default tracker makes of the log, and its cost over the PI's."""
        tracker = rlspi.Tracker(self.task, 0)
        with suppress(rlspi.LearningError):
            tracker.fit(*self.log[:2])
        if not tracker.verdict:
            return "refused", np.nan
        cost, stray, excess = self.trial(tracker.policy.start([MIDDLE] * self.m))
        usual, usual_stray, usual_excess = self.trial(self.present())
        ratio = cost / usual
        if not ratio < 2 or stray > max(1.5, 3 * usual_stray) or excess > usual_excess + EXCESS:
            return "harmful", ratio
        return "better" if ratio < 0.9 else "same" if ratio < 1.15 else "poor", ratio
