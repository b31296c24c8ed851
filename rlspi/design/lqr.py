"""Linear closed loops: the best gain on the measured states alone, and the margins of a gain."""

import numpy as np
from numpy.typing import NDArray

from rlspi._ext.doubling import radius
from rlspi._riccati import Linear, lyapunov
from rlspi._validation import Array

# An unstable loop is discounted until it decays by this factor a step, for up to this many rounds.
ANNEALED, ROUNDS = 0.98, 30
# Steps in a round, halvings of a step, and the share of the cost that a step must gain.
ITERATIONS, HALVINGS, TOLERANCE = 20, 12, 1e-3
# Every state has at least this variance at the start, so that no mode is neglected.
LEAST_VARIANCE = 1e-4
# Radians a step at which the margins are looked for.
FREQUENCIES = np.concatenate([[0], np.geomspace(1e-5, 0.2, 55), np.linspace(0.23, np.pi, 40)])


def closed_loop(a: Array, b: Array, gain: Array) -> Array:
    """`gain` acts on the first states."""
    closed = a.copy()
    closed[:, : gain.shape[1]] -= b @ gain
    return closed


def output_feedback(a: Array, b: Array, cost: Array, starts: Array, gain: Array) -> Linear | None:
    """The locally best stabilising gain on the first states, from `gain`; None if none is found.

    The cost is summed from the initial conditions `starts`. Anderson and Moore's iteration needs a
    stable loop, so an unstable one is discounted, ever less.
    """
    spread = starts.T @ starts / len(starts)
    spread += LEAST_VARIANCE * spread.diagonal().max() * np.eye(len(a))
    for _ in range(ROUNDS):
        before = radius(closed_loop(a, b, gain))
        root = 1.0 if before < 1 else ANNEALED / before
        best = _descend(root * a, root * b, cost, spread, gain)
        if before < 1:
            return best
        gain = best.gain
        if radius(closed_loop(a, b, gain)) > max(1.0, before * (1 - TOLERANCE)):
            break
    return None


def _descend(a: Array, b: Array, cost: Array, spread: Array, gain: Array) -> Linear:
    n, p, both = len(a), gain.shape[1], np.hstack([a, b])

    def evaluate(tried: Array) -> Array:
        follow = np.vstack([np.eye(n), -tried @ np.eye(p, n)])
        return lyapunov((both @ follow).T, follow.T @ cost @ follow)

    value = evaluate(gain)
    for _ in range(ITERATIONS):
        q, visits = cost + both.T @ value @ both, lyapunov(closed_loop(a, b, gain), spread)
        wanted = np.linalg.lstsq(q[n:, n:], q[n:, :n] @ visits[:, :p])[0]
        step, before = np.linalg.solve(visits[:p, :p], wanted.T).T - gain, np.vdot(value, spread)
        for _ in range(HALVINGS):
            if radius(closed_loop(a, b, gain + step)) < 1:
                tried = evaluate(gain + step)
                if np.vdot(tried, spread) < before:
                    gain, value = gain + step, tried
                    break
            step /= 2
        if np.vdot(value, spread) > before - TOLERANCE * abs(before):
            break
    return Linear(gain, value, (cost + both.T @ value @ both)[n:, n:])


def margins(a: Array, b: Array, gain: Array) -> tuple[float, float]:
    """The gain margin, up or down, and the delay margin in steps, of a stable loop.

    Each is the least over the actions, with the others' loops closed. With T the complementary
    sensitivity, a factor g destabilises where T = 1 / (1 - g), and a delay where T's real part is
    a half.
    """
    closed = closed_loop(a, b, gain)
    # A lightly damped mode is too narrow for the grid, so its own frequency is added.
    frequencies = np.sort(np.append(FREQUENCIES, np.abs(np.angle(np.linalg.eigvals(closed)))))
    shifts = np.exp(1j * frequencies)[:, None, None] * np.eye(len(a)) - closed
    response = np.linalg.solve(shifts, b[None].astype(complex))[:, : gain.shape[1]]
    return margins_of(np.einsum("ji,fij->jf", gain, response), frequencies)


def margins_of(loops: NDArray[np.complex128], frequencies: Array) -> tuple[float, float]:
    """The same, from each action's T at frequencies that go from 0 to pi."""
    factors, delays = [np.inf], [np.inf]
    with np.errstate(divide="ignore", invalid="ignore"):
        for loop in loops:
            size = np.exp(_crossings(loop.imag / np.abs(loop), np.log(np.abs(loop))))
            real = np.append(
                np.copysign(size, _crossings(loop.imag, loop.real)), loop.real[[0, -1]]
            )
            factor = 1 - 1 / real
            factors += [*np.maximum(factor, 1 / factor)[factor > 0]]
            phase = np.pi - 2 * np.arctan(-2 * _crossings(loop.real - 0.5, loop.imag))
            delays += [*phase / _crossings(loop.real - 0.5, frequencies)]
    return float(min(factors)), float(min(delays))


def _crossings(signal: Array, values: Array) -> Array:
    """`values` where `signal` changes sign, by interpolation."""
    at = np.flatnonzero(signal[:-1] * signal[1:] < 0)
    share = signal[at] / (signal[at] - signal[at + 1])
    found: Array = values[at] + share * (values[at + 1] - values[at])
    return found
