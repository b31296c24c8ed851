"""Textbook plants that played no part in choosing the defaults."""

from numpy import cos, sin, sqrt
from problems import Problem


def euler(rates, dt):
    def equations(*z):
        return tuple(x + dt * rate for x, rate in zip(z, rates(*z), strict=False))

    return equations


def two_tanks(a, b, u):
    return u - 0.5 * sqrt(abs(a)), 0.5 * sqrt(abs(a)) - 0.5 * sqrt(abs(b))


def ball_and_beam(r, speed, angle, spin, u):
    return speed, 5 / 7 * (r * spin**2 - 9.81 * sin(angle)), spin, u


def reaction_wheel(angle, speed, wheel, u):
    return speed, 20 * sin(angle) - u, 6 * u - 20 * sin(angle)


def tora(a, b, angle, spin, u):
    return b, 0.3 * sin(angle) - a, spin, u


def bioreactor(cells, food, dilution):
    growth = food / (0.5 + food)
    return (growth - dilution) * cells, dilution * (2.5 - food) - 2 * growth * cells


def bicycle(offset, heading, steer):
    return 5 * sin(heading), 2 * sin(steer) / cos(steer)


TEXTBOOK = {
    "magnetic_levitation": Problem(
        euler(lambda gap, v, i: (v, 9.81 * (1 - (0.05 * i / gap) ** 2)), 0.005),
        [1e4, 5], [1], [0.015, 0.2], [0.9], [0.05, 0], [1],
    ),
    "two_tanks": Problem(euler(two_tanks, 0.3), [1, 5], [2], [0.6, 0.6], [0.5], [1, 1], [0.5]),
    "ball_and_beam": Problem(
        euler(ball_and_beam, 0.04), [4, 1, 2, 0.2], [0.1], [1, 1, 0.4, 1.5], [15]
    ),
    "reaction_wheel": Problem(
        euler(reaction_wheel, 0.02), [10, 0.5, 0.005], [0.01], [0.4, 1.5, 30], [30]
    ),
    "tora": Problem(euler(tora, 0.1), [1, 1, 0.3, 0.3], [0.3], [0.6, 0.6, 1.5, 1.5], [3]),
    "lorenz": Problem(
        euler(lambda a, b, c, u: (10 * (b - a), 28 * a - b - a * c + u, a * b - 8 / 3 * c), 0.01),
        [1, 1, 1], [0.05], [6, 6, 6], [250],
    ),
    "predator_and_prey": Problem(
        euler(lambda a, b, u: (a * (1 - b), b * (a - u)), 0.1), [1, 1], [1], [0.6, 0.6], [1], 1, 1
    ),
    "jet_engine_surge": Problem(
        euler(lambda a, b, u: (-b - 1.5 * a**2 - 0.5 * a**3, a - u), 0.05), [1, 1], [1], [1, 1], [5]
    ),
    "bioreactor": Problem(
        euler(bioreactor, 0.15), [5, 1], [2], [0.4, 0.35], [0.4], [1, 0.5], [0.5]
    ),
    "lane_keeping": Problem(euler(bicycle, 0.05), [1, 2], [3], [3, 0.8], [0.6]),
}  # fmt: skip
