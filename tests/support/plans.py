"""Tracking problems in which the future is known: a profile to follow, or a forecast and a tariff.

`plans.json` has the least cost of any actions on the true equations, with no noise.
Run this file to rewrite them; that needs CasADi.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rigs import RIGS, Array, Rig, Score

AHEAD = 200  # rows that a controller is shown, from the present one on
DAY = 96


def least_costs() -> dict[str, float]:
    return json.loads(Path(__file__).with_name("plans.json").read_text())


def profile(rig: Rig) -> Array:
    """Rest, a smooth move, a ramp, three waves and a step, all known in advance."""
    t, calm = np.linspace(0, 1, rig.hold // 2), np.ones(rig.hold // 2)
    waves = np.sin(np.linspace(0, 6 * np.pi, 3 * rig.hold))
    shape = np.r_[
        0 * calm,
        0.8 * t * t * (3 - 2 * t),
        0.8 * calm,
        0.8 - 1.6 * t,
        0.8 * (t - 1),
        0.6 * waves,
        0 * calm,
        -0.6 * calm,
        -0.6 * calm,
    ]
    return rig.r_mid + np.outer(shape, [1, 0.7][: rig.k]) * rig.r_half


def follow(rig: Rig, controller: Callable[[Array, Array, Array], Array], seed: int = 0) -> Score:
    """Score `controller(y, set_points, disturbances)`, whose set points are rows from now on."""
    wanted = profile(rig)
    _, u, y = rig.run(
        controller, [wanted[t : t + AHEAD] for t in range(len(wanted))], np.zeros(len(wanted)), seed
    )
    error, (low, high) = (
        (y[:, : rig.k] - wanted) / rig.y_half[: rig.k],
        rig.limits or (-np.inf, np.inf),
    )
    cost = (error**2).sum() + rig.move_weight * ((np.diff(u, axis=0) / rig.u_half) ** 2).sum()
    return Score(
        cost,
        abs(error[-rig.hold // 5 :].mean(0)).max(),
        (np.maximum(low - y, y - high) / rig.y_half).max(initial=0),
    )


@dataclass
class Economy:
    """Keep the outputs within limits that change, at the least bill. There is no set point.

    The rig's load is measured and forecast. Each function gives a row for each step in `t`.
    """

    rig: Rig
    load: Callable[[Array], Array]
    limits: Callable[[Array], tuple[Array, Array]]
    prices: Callable[[Array], Array]  # of one unit of each action, for one step
    steps: int = 4 * DAY

    @property
    def task(self) -> dict:
        """The arguments of `rlspi.TrackingTask`."""
        own = {
            name: value
            for name, value in self.rig.task.items()
            if name not in ("set_point_bounds", "move_weight")
        }
        (low, high), prices = self.limits(np.arange(DAY)), self.prices(np.arange(DAY))
        return own | {"limits": (low.max(0), high.min(0)), "prices": prices.mean(0), "horizon": DAY}

    def record(self, steps: int = 3000, seed: int = 0) -> tuple[Array, Array, Array]:
        """A log under a proportional controller whose set point wanders, with dither."""
        rig, rng, t = self.rig, np.random.default_rng(seed), np.arange(steps)
        targets = rig.r_mid + rig.r_half * rng.uniform(-1, 1, (steps, 1)).repeat(40, 0)[:steps]
        shakes = iter(rng.uniform(-0.4, 0.4, (steps, rig.m)).repeat(3, 0))
        loads = 0.7 * self.load(t) + 0.3 * rig.load * np.sin(t / 97)
        gain = 2 * np.sign(rig.steady(rig.r_mid + rig.r_half / 10)[1] - rig.u0) / rig.y_half[0]
        y, u, _ = rig.run(
            lambda y, r, d: rig.u0 + rig.u_half * (gain * (r - y[:1]) + next(shakes)),
            targets,
            loads,
            seed,
        )
        return y, u, loads[:, None]

    def score(self, controller: Callable[..., Array], seed: int = 0) -> tuple[float, float]:
        """The bill of `controller(y, None, disturbances, limits=, prices=)`, and its worst excess
        in half-widths."""
        rig, t = self.rig, np.arange(self.steps)

        def step(y: Array, now: int, _: Array) -> Array:
            ahead = now + np.arange(AHEAD)
            return controller(
                y,
                None,
                self.load(ahead)[:, None],
                limits=self.limits(ahead),
                prices=self.prices(ahead),
            )

        _, u, y = rig.run(step, t, self.load(t), seed)
        low, high = self.limits(t)
        return float((self.prices(t) * u).sum()), float(
            (np.maximum(low - y, y - high) / rig.y_half).max(initial=0)
        )


def between(t: Array, first: float, last: float) -> Array:
    return ((t % DAY >= first * 4) & (t % DAY < last * 4))[:, None]


def house(air, wall, floor, power, weather):
    outside = 5 + weather
    heat = power * (3.2 + 0.08 * weather - 0.12 * power)
    return (
        ((wall - air) + 1.5 * (floor - air) + 0.12 * (outside - air)) / 1.2,
        ((air - wall) + 0.15 * (outside - wall)) / 14,
        (heat + 1.5 * (air - floor)) / 4,
    )


ECONOMIES = {
    "heat_pump": Economy(
        Rig(
            house,
            lambda air, wall, floor: (air,),
            [21, 19, 24, 1.3],
            0.25,
            ([15], [27]),
            ([0], [4]),
            ([19], [23]),
            0,
            96,
            6,
            noise=0.004,
            load_is_measured=True,
        ),
        lambda t: -4 * np.cos(2 * np.pi * (t - 16) / DAY) + 2 * np.sin(t / 71),
        lambda t: (np.where(between(t, 7, 22), 20.5, 18.0), np.full((len(t), 1), 24.0)),
        lambda t: 0.25 * (0.12 + 0.13 * between(t, 7, 21) + 0.2 * between(t, 16, 20)),
    ),
    "water_tower": Economy(
        Rig(
            lambda level, pump, demand: ((pump * (1.15 - 0.04 * level) - 0.4 - demand) / 1.2,),
            lambda level: (level,),
            [4, 0.4],
            0.25,
            ([1], [7]),
            ([0], [1]),
            ([2.5], [5.5]),
            0,
            96,
            0.3,
            noise=0.003,
            taps=((0, 2),),
            max_move=[0.5],
            load_is_measured=True,
        ),
        lambda t: (
            0.2 * np.sin(2 * np.pi * (t - 28) / DAY) + 0.1 * np.sin(4 * np.pi * (t - 20) / DAY)
        ),
        lambda t: (np.full((len(t), 1), 2.5), np.full((len(t), 1), 5.5)),
        lambda t: 1.0 + 1.5 * between(t, 7, 22),
    ),
}


def optimum(rig: Rig, loads: Array, cost: Callable, limits: tuple | None) -> tuple[float, Array]:
    """The least of `cost(y, u, moves)` from rest, and its actions. Signals have a column for each
    step."""
    import casadi

    state, recent, load = (
        casadi.SX.sym("x", rig.n),
        casadi.SX.sym("u", rig.m, rig.memory),
        casadi.SX.sym("load"),
    )
    parts, steps, plan = casadi.vertsplit(state), len(loads), casadi.Opti()
    after = rig.advance(parts, [casadi.vertsplit(u) for u in casadi.horzsplit(recent)], load)
    step = casadi.Function("step", [state, recent, load], [casadi.vertcat(*after)])
    sense = casadi.Function("sense", [state], [casadi.vertcat(*rig.sensors(*parts))])
    x, new = plan.variable(rig.n, steps + 1), plan.variable(rig.m, steps)
    u = casadi.horzcat(np.tile(rig.u0[:, None], rig.memory), new)
    windows = casadi.horzcat(*(u[:, t + rig.memory : t : -1] for t in range(steps)))
    y, moves = sense.map(steps)(x[:, :-1]), new - u[:, rig.memory - 1 : -1]
    plan.subject_to(
        [x[:, 0] == rig.x0, x[:, 1:] == step.map(steps)(x[:, :-1], windows, loads[None])]
    )
    for j in range(rig.m):
        plan.subject_to(plan.bounded(rig.action_bounds[0][j], new[j, :], rig.action_bounds[1][j]))
        if rig.max_move:
            plan.subject_to(plan.bounded(-rig.max_move[j], moves[j, :], rig.max_move[j]))
    for i in range(rig.p if limits else 0):
        low, high = (np.broadcast_to(end, (steps, rig.p))[None, 2:, i] for end in limits)
        plan.subject_to(plan.bounded(low, y[i, 2:], high))
    plan.set_initial(x, np.tile(rig.x0[:, None], steps + 1))
    plan.set_initial(new, np.tile(rig.u0[:, None], steps))
    plan.minimize(total := cost(y, new, moves))
    plan.solver("ipopt", {"print_time": False, "expand": True}, {"print_level": 0, "sb": "yes"})
    found = plan.solve()
    return float(found.value(total)), np.reshape(found.value(new), (rig.m, -1))


def write_references(rigs: dict[str, Rig], economies: dict[str, Economy], path: Path) -> None:
    from casadi import dot, sumsqr

    table = {}
    for name, rig in rigs.items():
        wanted = profile(rig).T

        def cost(y, u, moves, rig=rig, wanted=wanted):
            return sumsqr(
                (y[: rig.k, :] - wanted) / rig.y_half[: rig.k]
            ) + rig.move_weight * sumsqr(moves / rig.u_half)

        table[name] = optimum(rig, np.zeros(wanted.shape[1]), cost, rig.limits)[0]
    for name, e in economies.items():
        # Two more days are planned than are billed, so that the plan does not drain its store at
        # the end.
        t = np.arange(e.steps + 2 * DAY)
        u = optimum(
            e.rig, e.load(t), lambda y, u, moves, e=e, t=t: dot(e.prices(t).T, u), e.limits(t)
        )[1]
        table[name] = (e.prices(t) * u.T)[: e.steps].sum()
    path.write_text(
        json.dumps({name: float(f"{cost:.5g}") for name, cost in table.items()}, indent=1) + "\n"
    )


if __name__ == "__main__":
    write_references(RIGS, ECONOMIES, Path(__file__).with_name("plans.json"))
