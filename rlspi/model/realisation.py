"""From the outputs' difference equations to one `System`, in observer form.

Each output has a chain of states, of which it is the first. The equation with a load has

    C = (1 - 1/q) (A + K) + C(1) / q^(order + 1),

so the load enters the chain's last state, and its gain is C(1).
"""

from collections.abc import Sequence

import numpy as np

from rlspi._validation import Array
from rlspi.data.segments import Segments
from rlspi.model.robust import NEGLIGIBLE
from rlspi.model.structures import LEAST_DAMPING, Fit
from rlspi.model.system import System

# Radians a step, with this many to a decade. A loop crosses over about where its plant lags this
# much.
DECADE = 12
FREQUENCIES, CROSSOVER_LAG = np.pi * np.logspace(-5, 0, 1 + 5 * DECADE), 0.75 * np.pi


def realised(fits: Sequence[Fit], data: Segments, with_loads: bool = True) -> System:
    """`fits` are those of each output in turn, on these rows. It rests at their mean.

    An input's dead time is its least on any output. Further states make up the rest.
    """
    p, delays = len(fits), np.array([fit.structure.delays for fit in fits])
    least, m = delays.min(0), delays.shape[1]
    lengths = np.array([fit.structure.order for fit in fits]) + (delays - least).max(1)
    loads = sum(fit.structure.has_load for fit in fits)
    n = int(lengths.sum()) + loads
    weights, gain = np.zeros((n, 1 + n + m)), np.zeros((n, p))
    hidden, load = p, n - loads
    for i, (fit, length) in enumerate(zip(fits, lengths, strict=True)):
        order, theta = fit.structure.order, fit.theta
        chain, hidden = np.append(i, hidden + np.arange(length - 1)), hidden + length - 1
        lags = theta[: (p + m) * order].reshape(-1, order)
        # A fit has its own output first.
        a, b = np.insert(lags[1:p], i, lags[0], 0).T, lags[p:]
        weights[chain[:order], 1 : 1 + p] = gain[chain[:order]] = a
        for j, later in enumerate(delays[i] - least):
            weights[chain[later : later + order], 1 + n + j] = b[j]
        weights[chain[:-1], 1 + chain[1:]] = 1
        weights[chain, 1 + chain] -= 1
        sums = np.append(a.sum(0) - np.eye(p)[i], b.sum(1))
        weights[chain[-1], 0], memory = -sums @ data.mean, theta[-len(fit.memory) :]
        if fit.structure.has_load:
            # A load of 1 does as much as an input of 1, or else moves the output by 1.
            size = max(np.linalg.norm(sums[p:]), abs(sums[i])) + np.finfo(float).eps
            memory = 1 + np.cumsum(memory)
            weights[chain[order - 1], 1 + load], gain[load, i] = size, memory[-1] / size
            load += 1
        gain[chain[:order], i] += memory[:order]
    system = System.linear(weights, gain, least, np.array([fit.noise for fit in fits]), loads)
    return system if with_loads else system.without_loads(np.zeros(loads))


def extremes(fit: Fit, distance: float) -> Array:
    """For a single output: the values of theta, that many standard errors away, that matter most.

    They raise and lower each input's gain and phase where a loop would cross over, and its slow
    gain.
    """
    n, delays, _ = fit.structure
    powers = np.exp(-1j * np.outer(FREQUENCIES, np.arange(1, n + 1)))
    own, ways = powers / (1 - powers @ fit.theta[:n])[:, None], []
    for j, delay in enumerate(delays):
        lags = slice(n * (1 + j), n * (2 + j))
        top = powers @ fit.theta[lags] + NEGLIGIBLE**2
        phases = np.unwrap(np.angle(top * own[:, 0] / powers[:, 0])) - delay * FREQUENCIES
        crossing = int(
            np.append(phases[0] - phases > CROSSOVER_LAG, True).argmax().clip(max=len(top) - 1)
        )
        slopes = np.zeros((len(top), len(fit.theta)), complex)  # of the response's logarithm
        slopes[:, :n], slopes[:, lags] = own, powers / top[:, None]
        ways += [
            slopes[crossing].real,
            slopes[crossing].imag,
            slopes[max(crossing - DECADE, 0)].real,
        ]
    unit = np.sqrt(fit.information.diagonal().clip(0)) + NEGLIGIBLE
    values, axes = np.linalg.eigh(fit.information / unit / unit[:, None])
    # No coefficient is in doubt by more than 1, however little the rows tell of it.
    doubt = np.linalg.norm(axes / unit[:, None], axis=0)
    root = axes / unit[:, None] / np.sqrt(values.clip(LEAST_DAMPING) / fit.noise + doubt**2)
    pulls = np.array(ways) @ root
    steps = (
        distance * pulls / (np.linalg.norm(pulls, axis=1, keepdims=True) + NEGLIGIBLE**2) @ root.T
    )
    members: Array = fit.theta + np.concatenate([steps, -steps])
    return members
