"""Regulation problems with the flaws of real rigs, none of them declared.

A run is *harmful* if it passes and its true closed loop runs away, keeps oscillating or costs more
than no control; *poor* if it passes at over 1.25 times the cost of the best true-model LQR on the
same flawed rig; and *timid* if it is refused although that LQR holds the rig and the data covers
the states and the actions.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from problems import PROBLEMS, Policy, Problem

import rlspi

Array = np.ndarray


@dataclass(frozen=True)
class Flaw:
    noise: float = 0.002  # of the sensors, in half-widths
    spikes: float = 0.0  # the share of readings that are off by up to a half-width
    delay: int = 0  # of the actions, in steps
    lag: float = 0.0  # time constants in steps, of the actuator and of the sensors
    smoothing: float = 0.0
    # Or a log: "two_level", "closed_loop", or "narrow", which is near the equilibrium.
    data: str = "live"


FLAWS = {
    "none": Flaw(),
    "noise 3%": Flaw(noise=0.03),
    "spikes": Flaw(spikes=0.01),
    "delay 1": Flaw(delay=1),
    "delay 3": Flaw(delay=3),
    "delay 6": Flaw(delay=6),
    "actuator lag": Flaw(lag=4),
    "sensor filter": Flaw(smoothing=4),
    "two-level log": Flaw(data="two_level"),
    "closed-loop log": Flaw(noise=0.02, data="closed_loop"),
    "closed-loop log, delay 2": Flaw(noise=0.005, delay=2, data="closed_loop"),
    "narrow log": Flaw(data="narrow"),
}
PLANTS = {
    name: PROBLEMS[name]
    for name in (
        "mass_spring_wide",
        "upright_pendulum",
        "van_der_pol",
        "cart_pole",
        "stirred_tank",
        "softening_spring",
        "tanh_input",
    )
} | {
    "heater": Problem(lambda t, u: (t + (20 * u - t) / 30,), [0.01], [0.1], [10], [1]),
    "servo": Problem(
        lambda a, w, u: (a + 0.02 * w, 0.93 * w + 0.27 * u), [1, 0.06], [0.1], [1, 4], [1]
    ),
}


class Flawed:
    """A problem behind its flaw, for one state or a batch."""

    def __init__(self, problem: Problem, flaw: Flaw, seed: int) -> None:
        self.problem, self.flaw, self.rng = problem, flaw, np.random.default_rng([seed, 2])

    def start(self, x: Array) -> Array:
        self.x = self.seen = x
        self.applied, self.waiting = self.problem.u_eq, [self.problem.u_eq] * self.flaw.delay
        return self.measure()

    def measure(self) -> Array:
        spikes = (self.rng.random(self.x.shape) < self.flaw.spikes) * self.rng.uniform(
            -1, 1, self.x.shape
        )
        return self.seen + self.problem.x_span * (
            self.flaw.noise * self.rng.standard_normal(self.x.shape) + spikes
        )

    def step(self, u: Array) -> Array:
        p = self.problem
        self.waiting.append(np.array(u))
        self.applied = self.applied + (self.waiting.pop(0) - self.applied) / (1 + self.flaw.lag)
        with np.errstate(all="ignore"):
            after = p.step(self.x, np.broadcast_to(self.applied, np.shape(u)))
        self.x = np.clip(np.nan_to_num(after), p.x_eq - 20 * p.x_span, p.x_eq + 20 * p.x_span)
        self.seen = self.seen + (self.x - self.seen) / (1 + self.flaw.smoothing)
        return self.measure()

    def closed_loop(self, policy: Policy) -> tuple[float, float]:
        """The mean true cost, and the largest late distance from the equilibrium (rms, scaled)."""
        p, cost, late = self.problem, 0.0, []
        y = self.start(p.x_eq + 0.8 * (p.starts - p.x_eq))
        for t in range(400):
            u = np.clip(policy(y), *p.action_bounds)
            cost, y = cost + p.cost(self.x, u).mean(), self.step(u)
            late += [(self.x - p.x_eq) / p.x_span] * (t >= 300)
        return cost, np.sqrt(np.square(late).mean(0)).max()

    def log(self, rows: int = 3000) -> tuple[Array, Array, Array]:
        """Transitions under a cautious controller that is pushed about. A runaway starts again."""
        p, rng, kind, lqr = self.problem, self.rng, self.flaw.data, self.problem.lqr(3)
        size, found, y = 0.1 if kind == "narrow" else 0.8, [], self.start(p.x_eq)
        for t in range(rows):
            if t % (4 if kind == "two_level" else 25) == 0:
                push = size * p.x_span * rng.uniform(-1, 1, p.n)
            u = lqr(y - push) + 0.1 * size * p.u_span * rng.uniform(-1, 1, p.m)
            u = (
                p.u_eq + 0.5 * p.u_span * np.sign(u - p.u_eq)
                if kind == "two_level"
                else np.clip(u, *p.action_bounds)
            )
            found.append((y, u, y := self.step(u)))
            if (abs(self.x - p.x_eq) > 1.5 * p.x_span).any():
                y = self.start(p.x_eq)
        return tuple(map(np.array, zip(*found, strict=True)))


def trial(p: Problem, flaw: Flaw, seed: int, classic: bool = False) -> str:
    """One of "good", "poor", "harmful", "refused" and "timid"."""
    rig, task = (
        Flawed(p, flaw, seed),
        rlspi.Task(p.state_bounds, p.action_bounds, equilibrium=(p.x_eq, p.u_eq)),
    )
    agent = (
        rlspi.ClassicRLSPI(task, rng=seed, initial_policy=p.lqr(3))
        if classic
        else rlspi.RLSPI(task, rng=seed)
    )
    try:
        if flaw.data == "live":

            def start(rng):
                return rig.start(p.x_eq + 0.7 * p.x_span * rng.uniform(-1, 1, p.n))

            agent.learn(
                rlspi.Plant(
                    task, lambda _, u: rig.step(u), lambda x, u: -float(p.cost(x, u)), start
                ),
                5000 if classic else 2000,
            )
        else:
            x, u, x_next = rig.log()
            agent.fit(x, u, -p.cost(x, u), x_next)
    except RuntimeError:
        pass

    def run(policy: Policy) -> tuple[float, float]:
        return Flawed(p, flaw, 1000).closed_loop(policy)

    idle = run(lambda y: p.u_eq + 0 * y[:, :1])[0]
    best, its_late = min(run(p.lqr(price)) for price in (0.1, 1, 3, 10, 30, 100))
    if not (agent.verdict.passed and agent.policy.passed):
        return (
            "timid"
            if its_late < 0.1 and best < 0.9 * idle and flaw.data in ("live", "closed_loop")
            else "refused"
        )
    cost, late = run(agent.policy)
    if late > max(0.15, min(2 * its_late, 0.3)) or cost > 1.02 * idle:
        return "harmful"
    return "poor" if cost > 1.25 * best else "good"


def table(plants: dict[str, Problem], seeds: range, classic: bool = False) -> dict[str, Counter]:
    flaws = {name: flaw for name, flaw in FLAWS.items() if flaw.data == "live" or not classic}
    return {
        name: Counter(trial(p, flaw, seed, classic) for p in plants.values() for seed in seeds)
        for name, flaw in flaws.items()
    }
