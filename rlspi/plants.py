"""Built-in compiled plants. Each has a quadratic reward about its equilibrium."""

from collections.abc import Callable

import numpy as np

from rlspi._ext.plants import built_in_step, quadratic_reward
from rlspi.plant import Plant
from rlspi.task import Task


def _build(
    name: str,
    spans: list[float],
    weights: list[float],
    dt: float,
    centre: list[float] | None = None,
) -> Plant:
    """Each list is over (x, u)."""
    n, middle = len(spans) - 1, np.array(centre or [0.0] * len(spans))
    low, high = middle - spans, middle + spans
    task = Task((low[:n], high[:n]), (low[n:], high[n:]), (middle[:n], middle[n:]), dt=dt)
    return Plant(task, built_in_step(name), quadratic_reward(n, middle.tolist(), weights))


def mass_spring() -> Plant:
    """The mass on a hardening spring of Zhu & Zhao's section 4. States: position, speed."""
    return _build("mass_spring", [0.3, 0.3, 0.5], [0.5, 0.5, 1], 0.05)


def upright_pendulum() -> Plant:
    """A pendulum to be held upside down by a torque. States: angle, speed."""
    return _build("upright_pendulum", [1.2, 3, 12], [1, 0.1, 0.1], 0.05)


def cart_pole() -> Plant:
    """A pole balanced by a force on its cart. States: position, speed, angle, angular speed."""
    return _build("cart_pole", [1, 1.5, 0.4, 2, 50], [1, 0.1, 10, 0.1, 0.01], 0.02)


def stirred_tank() -> Plant:
    """An exothermic reactor, held at its unstable steady state by the coolant's temperature.

    States: concentration in mol/l, temperature in K.
    """
    centre = [0.499918286, 350.005528690, 300]
    return _build("stirred_tank", [0.1, 6, 30], [100, 0.04, 0.01], 0.05, centre)


def non_affine() -> Plant:
    """An unstable plant whose input acts through a sine. States: position, speed."""
    return _build("non_affine", [1, 1, 1.5], [1, 1, 0.3], 0.1)


BUILT_IN: dict[str, Callable[[], Plant]] = {
    make.__name__: make
    for make in (mass_spring, upright_pendulum, cart_pole, stirred_tank, non_affine)
}
