"""The equations that tie the states together, as cos^2 + sin^2 = 1 does."""

import numpy as np
from numpy.typing import NDArray

from rlspi import _monomials
from rlspi._ext.poly import Polynomials
from rlspi._validation import Array, Indices

# A monomial depends on those before it if they leave no more than this share of it: for
# any tie, and for a curved one that is seen through sensor noise.
EXACT, NOISY = 3e-5, 0.25


class Manifold:
    """Each tie gives one monomial of degree 1 or 2, its lead, in terms of earlier ones.

    A tie need not be exact if the states stray from it by no more than `noise`.

    Attributes:
        ties: Each equation followed by its gradient, as a `Rollout` takes them.
        free: Which states are in no equation.
    """

    def __init__(self, states: Array, noise: float = 0.0) -> None:
        self.n = n = states.shape[1]
        space = _monomials.space(n, 2)
        mean, spread = states.mean(0), states.std(0) + 1e-12
        features = Polynomials.features(space.exponents)((states - mean) / spread)
        sizes = np.linalg.norm(features, axis=0) + 1e-300
        triangle = np.asarray(np.linalg.qr(features / sizes, mode="r"))
        left = np.abs(triangle.diagonal())
        # States that merely move together would pass for noisy ties of degree 2.
        together = ((left > EXACT) & (left < NOISY))[space.degrees == 1].any()
        suspect = left < np.where((space.degrees == 2) & ~together, NOISY, EXACT)
        self._leads, dependent = np.zeros((0, n), np.intp), np.zeros(space.size, bool)
        equations = np.zeros((0, space.size))
        for lead in np.flatnonzero(suspect):
            dependent[lead] = True
            if self._allows(space.exponents[[lead]])[0]:
                before, equation = np.flatnonzero(~dependent[:lead]), np.eye(space.size)[lead]
                equation[before] = -np.linalg.lstsq(triangle[:, before], triangle[:, lead])[0]
                equation[np.abs(equation) < max(EXACT, left[lead] / 3)] = 0
                equation *= sizes[lead] / sizes
                slope = np.linalg.norm(features @ space.gradient(equation[None])[0].T / spread)
                dependent[lead] = left[lead] < max(EXACT, noise * slope / sizes[lead])
                if dependent[lead]:
                    equations = np.vstack([equations, equation])
                    self._leads = np.vstack([self._leads, space.exponents[lead]])
        self.free = space.exponents[equations.any(0)].sum(0) == 0
        equations = space.shift(equations / (spread**space.exponents).prod(1), -mean)
        rows = np.concatenate([equations[:, None], space.gradient(equations)], 1)
        self.ties = Polynomials.of(space.exponents, rows.reshape(-1, space.size))

    def _allows(self, exponents: Indices) -> NDArray[np.bool_]:
        return np.asarray((exponents[:, None] >= self._leads).all(2).sum(1) == 0)

    def monomials(self, degree: int) -> Indices:
        """Those up to this degree that are independent here: the ones that no lead divides."""
        exponents = _monomials.graded(self.n, range(degree + 1))
        allowed: Indices = exponents[self._allows(exponents)]
        return allowed
