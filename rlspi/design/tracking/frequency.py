"""Linear closed loops by their frequency responses, on many plants at once.

A controller is the fraction M u = T r - N y, whose three parts are stable, and a plant is y = P u.
Neither needs a state for each step of a dead time. With D = M + N P, the sensitivity at the actions
is M / D, and the loop is stable if det(D) det(1 - A / z) does not wind about 0.

Responses have the shape (plant, frequency, row, column).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rlspi._validation import Array, Complex, Indices
from rlspi.design.lqr import margins_of
from rlspi.policy.fraction import Fraction

# The responses are taken this far outside the unit circle, so that an integrator counts as stable.
OUTSIDE = 1e-6
# Frequencies are in this ratio, but so close that a dead time turns by at most this angle between
# them, for as long as that takes at most this many.
RATIO, TURN, MOST_EVEN = 1.12, 1.0, 200


class Plant(NamedTuple):
    """`slope` is a Jacobian of the change of state in (x, inputs)."""

    slope: Array
    delays: Indices


@dataclass(frozen=True)
class Weights:
    """A cost: of steps of the set points and of loads on the actions, and of white sensor noise.

    `errors` weigh those of the `controlled` outputs. The last three are sums of squares.
    """

    controlled: Indices
    errors: Array
    moves: Array
    set_points: Array
    loads: Array
    noise: Array


def frequencies(plants: Sequence[Plant]) -> Array:
    """In radians a step. A resonance is too narrow for the grid, so its own frequency is added."""
    poles = np.concatenate(
        [1 + np.linalg.eigvals(each.slope[:, : len(each.slope)]) for each in plants]
    )
    angles, longest = np.angle(poles), max(int(each.delays.max()) for each in plants)
    step = min(TURN / (1 + longest), np.pi / 32)
    even = step * np.arange(1 / (RATIO - 1), min(np.pi / step, MOST_EVEN))
    spaced = np.geomspace(OUTSIDE / 4, np.pi, int(np.log(4 * np.pi / OUTSIDE) / np.log(RATIO)))
    spaced = spaced[(spaced < even[0]) | (spaced > even[-1])]
    return np.unique(
        np.r_[0, spaced, even, angles[np.abs(1 - np.abs(poles)) < (RATIO - 1) * angles]]
    )


def delay_at(frequencies: Array) -> Complex:
    """1 / z."""
    return np.asarray(np.exp(-1j * frequencies) / (1 + OUTSIDE), np.complex128)


@dataclass(frozen=True, eq=False)
class Responses:
    """Of some plants: P, and the phase of det(1 - A / z)."""

    frequencies: Array
    values: Complex
    phases: Array

    @classmethod
    def of(cls, plants: Sequence[Plant], p: int, m: int, frequencies: Array) -> Responses:
        delay, values, phases = delay_at(frequencies), [], []
        for slope, delays in plants:
            n = len(slope)
            shifted = (1 / delay - 1)[:, None, None] * np.eye(n) - slope[:, :n]
            response = np.linalg.solve(shifted, slope[None, :, n : n + m])[:, :p]
            values.append(response * delay[:, None, None] ** delays[:m])
            poles = 1 + np.linalg.eigvals(slope[:, :n])
            phases.append(np.angle(1 - delay[:, None] * poles).sum(1))
        return cls(frequencies, np.array(values), np.array(phases))

    def __getitem__(self, which: slice | Indices) -> Responses:
        return Responses(self.frequencies, self.values[which], self.phases[which])


@dataclass(frozen=True, eq=False)
class Loops:
    """One controller around each of the plants."""

    controller: Fraction
    plants: Responses

    @cached_property
    def _difference(self) -> Complex:
        return self.controller[0] + _product(self.controller[1], self.plants.values)

    @cached_property
    def _inverse(self) -> Complex:
        difference = self._difference
        return 1 / difference if difference.shape[-1] == 1 else np.linalg.inv(difference) + 0j

    @cached_property
    def _sensitivity(self) -> Complex:
        return _product(self._inverse, self.controller[0])

    @cached_property
    def peaks(self) -> Array:
        """Of the sensitivity at any one action, with the others' loops closed; inf if unstable."""
        difference = self._difference
        value = difference[..., 0, 0] if difference.shape[-1] == 1 else np.linalg.det(difference)
        turns = np.diff(np.angle(value) + self.plants.phases)
        winding = ((turns + np.pi) % (2 * np.pi) - np.pi).sum(1)
        peaks = np.abs(self._sensitivity.diagonal(0, -2, -1)).max((1, 2))
        return np.where(np.abs(winding) < np.pi / 2, peaks, np.inf)

    def margins(self) -> tuple[float, float]:
        """The least gain margin and delay margin of stable loops."""
        loops = 1 - self._sensitivity.diagonal(0, -2, -1).mT
        return margins_of(loops.reshape(-1, loops.shape[-1]), self.plants.frequencies)

    def costs(self, weights: Weights) -> Array:
        """For each plant, by Parseval's theorem. They mean nothing where the loop is unstable."""
        (_, feedback, forward), k = self.controller, len(weights.errors)
        plants, change = (
            self.plants.values[..., weights.controlled, :],
            1 - delay_at(self.plants.frequencies),
        )
        steps, noise = (_product(self._inverse, each) for each in (forward, feedback))
        loads, size = self._sensitivity, np.abs(change) ** 2

        def squares(response: Complex, rows: Array, columns: Array) -> Array:
            sizes = (response.real**2 + response.imag**2).reshape(*response.shape[:2], -1)
            total: Array = sizes @ np.outer(rows, columns).ravel()
            return total

        density = (
            squares(np.eye(k) - _product(plants, steps), weights.errors, weights.set_points) / size
            + squares(_product(plants, loads), weights.errors, weights.loads) / size
            + squares(_product(plants, noise), weights.errors, weights.noise)
            + squares(steps, weights.moves, weights.set_points)
            + squares(np.eye(len(weights.moves)) - loads, weights.moves, weights.loads)
            + squares(noise, weights.moves, weights.noise) * size
        )
        return np.asarray(np.trapezoid(density, self.plants.frequencies) / np.pi, np.float64)


def _product(left: Complex, right: Complex) -> Complex:
    """`left @ right`, which NumPy does slowly for many tiny matrices."""
    total = left[..., :1] * right[..., :1, :]
    for i in range(1, left.shape[-1]):
        total += left[..., i, None] * right[..., i, None, :]
    return total
