"""Evaluation of a policy on linear features: the weights w of the paper's equation 1,

    Phi' D (I - discount P) Phi w = Phi' D r,

where D holds the stationary probability of each pair and P the moves between pairs.
"""

import warnings
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from rlspi._ext.sarsa import Sarsa
from rlspi._validation import Array, as_count
from rlspi.finite import _linear
from rlspi.finite._features import Features
from rlspi.finite._sampling import EnvironmentSampler, TableSampler, Transitions
from rlspi.finite._tables import (
    Mask,
    Matrix,
    as_discount,
    as_policy,
    average,
    compact,
    is_sparse,
    scale_rows,
)
from rlspi.finite.mdp import MDP

type Method = Literal["exact", "sarsa", "lstd"]

# The parts of a sample whose disagreement measures its noise.
BLOCKS = 8
FEWEST_STEPS = 2 * BLOCKS
# Visits to each state are counted at one step in this many: a prime, to be in step with no cycle.
VISIT_STRIDE = 13


def evaluate(
    mdp: Any,
    policy: ArrayLike,
    features: Any = None,
    method: Method = "exact",
    steps: int | None = None,
    rng: Any = None,
    *,
    discount: float | None = None,
) -> Array:
    """The weights w, shape (k,), for which `features @ w` approximates a policy's Q.

    Args:
        mdp: An `MDP` or, for the sampled methods, a Gymnasium environment with discrete spaces.
        policy: (S, A) probabilities or (S,) actions.
        features: An array indexed `[s, a, k]`, or a sparse matrix of shape (S A, k). None is
            tabular: weight `s * A + a` is Q(s, a). Dependent columns draw a warning and weight 0.
        method: "exact" solves equation 1. "sarsa" runs the inner loop of Figure 1, and "lstd"
            solves equation 1 on the sample. Weights that the visited pairs leave open stay 0.
        steps: The number of transitions to sample: by default 1,000,000, or 100,000 from an
            environment. The exact method ignores it.
        rng: Whatever `numpy.random.default_rng` takes.
        discount: For an environment; an `MDP` has its own.
    """
    evaluator = Evaluator(mdp, features, method, rng, discount)
    default = 10**5 if evaluator.mdp is None else 10**6
    steps = default if steps is None else as_count(steps, "steps", FEWEST_STEPS)
    probabilities, phi = as_policy(policy, evaluator.shape), evaluator.features
    weights = evaluator.estimate(probabilities, phi.zeros(), steps, blocks=False).weights
    if method == "sarsa" and steps < (enough := evaluator.enough_steps(steps)):
        warnings.warn(
            f"after {steps:,} steps Sarsa's weights still lean toward their start at zero; "
            f'these features and this discount need about {enough:,.0f}, or use "lstd"',
            stacklevel=2,
        )
    return phi.restore(weights)


class Estimate(NamedTuple):
    """Weights and, if they were sampled, the weights from each block of the sample."""

    weights: Array
    blocks: list[Array]


class Evaluator:
    """Evaluates one policy after another, on one problem with one set of features."""

    def __init__(
        self, source: Any, features: Any, method: Method, rng: Any, discount: float | None
    ) -> None:
        if method not in ("exact", "sarsa", "lstd"):
            raise ValueError(f'the evaluation must be "exact", "sarsa" or "lstd", got {method!r}')
        self.method, self.sampled = method, method != "exact"
        self.mdp = source if isinstance(source, MDP) else None
        self.sampler: TableSampler | EnvironmentSampler
        generator = np.random.default_rng(rng)
        if self.mdp is not None:
            if discount is not None and discount != self.mdp.discount:
                raise ValueError(
                    f"discount is {discount} but the MDP's is {self.mdp.discount}; leave it out"
                )
            self.shape, self.discount = self.mdp.shape, self.mdp.discount
            possible, terminal = self.mdp.live, self.mdp.terminal
            if self.sampled or features is not None:
                self.mdp.check_ergodic()
            if self.sampled:
                self.sampler = TableSampler(self.mdp, generator)
        else:
            self.sampler = EnvironmentSampler(source, generator)
            if not self.sampled or discount is None:
                raise ValueError(
                    'an environment can only be sampled: choose "lstd" or "sarsa" and pass '
                    "discount=, or read its table with MDP.from_gymnasium(env, discount)"
                )
            self.shape, self.discount = self.sampler.shape, as_discount(discount)
            possible, terminal = np.ones(self.shape[0], bool), np.zeros(self.shape[0], bool)
        self.possible_pairs = np.repeat(possible, self.shape[1])
        self._pooled: list[tuple[Any, Any]] = [(0, 0)] * BLOCKS
        self._drawn = 0
        self.features = Features(features, self.shape, possible, terminal, method != "sarsa")

    @property
    def live(self) -> Mask:
        """The states that are known to be reachable and not terminal."""
        return self.sampler.live if self.mdp is None else self.mdp.live

    def estimate(self, policy: Array, start: Array, steps: int, blocks: bool = True) -> Estimate:
        """Evaluate a policy. Weights that its visits do not determine keep those of `start`."""
        if self.mdp is not None and not self.sampled:
            return Estimate(self._exact(self.mdp, policy, start), [])
        self.sampler.follow(policy)
        self.endings, self.visits = 0, np.zeros(self.shape[0])
        if self.method == "lstd":
            return self._lstd(policy, start, steps, BLOCKS if blocks else 1)
        return self._sarsa(start, steps)

    def _exact(self, mdp: MDP, policy: Array, start: Array) -> Array:
        if self.features.tabular:
            # With a weight for each pair, D cancels and equation 1 is the Bellman equation.
            return mdp._backup(mdp._values(policy)).ravel()
        mass = (mdp._stationary(policy)[:, None] * policy).ravel()
        return self._solve(policy, mass, mdp._matrix, mdp._rewards.ravel(), start)

    def _solve(
        self, policy: Array, mass: Array, moves: Matrix, rewards: Array, start: Array
    ) -> Array:
        """Equation 1, given each pair's share of the visits, next states and mean reward."""
        phi = self.features.matrix
        weighted = scale_rows(phi, mass).T
        ahead = average(phi, policy)
        future = (weighted @ moves) @ ahead if is_sparse(phi) else weighted @ (moves @ ahead)
        gram = weighted @ phi
        matrix, target = gram - self.discount * future, weighted @ rewards
        free: Any = slice(None)
        weights, sizes = start.copy(), gram.diagonal()
        if mass[self.possible_pairs].min() < 1e-9 * mass.max() or self.features.tabular:
            free = self.features.independent(mass)
            if not len(free):
                return weights
            weights[free] = 0
            matrix, target = matrix[free][:, free], (target - matrix @ weights)[free]
        # Rarely visited features have tiny rows, which pivoting would otherwise mishandle.
        matrix = scale_rows(compact(matrix) if is_sparse(matrix) else matrix, 1 / sizes[free])
        try:
            weights[free] = _linear.solve(matrix, target / sizes[free], start[free])
        except np.linalg.LinAlgError as error:
            raise ValueError(
                "equation 1 is singular on the pairs that the policy visits; "
                "give every action more probability, or sample more steps"
            ) from error
        return weights

    def _chunks(self, steps: int, size: int) -> Iterator[Transitions]:
        """A sample in pieces, so that memory is bounded and Ctrl-C is heard."""
        for done in range(0, steps, size):
            chunk = self.sampler.draw(min(size, steps - done))
            self.endings += int(np.count_nonzero(chunk.successors < 0))
            np.add.at(self.visits, chunk.pairs[::VISIT_STRIDE] // self.shape[1], 1.0)
            yield chunk

    def is_short(self, steps: int) -> bool:
        """Whether the last estimate, from that many new steps, rests on too few."""
        return self.sampled and max(steps, self._drawn) < self.enough_steps(steps)

    def enough_steps(self, steps: int) -> float:
        """How long a sample must be to forget its starting weights, judged from the last `steps`.

        An error fades once each feature has been updated along the whole horizon many times.
        Before that the weights barely move, which looks just like having converged.
        """
        count = min(len(self.features.kept), int(self.live.sum()) * self.shape[1])
        return 30 * count / (1 - self.discount * (1 - self.endings / steps))

    def _sarsa(self, start: Array, steps: int) -> Estimate:
        """Figure 1's inner loop; the estimate is the mean of the last half of its iterates."""
        phi, weights = self.features.matrix, start.copy()
        if is_sparse(phi):
            learner = Sarsa(phi.indptr, phi.indices, phi.data, weights, self.discount)
            width = int(np.diff(phi.indptr).max())
        else:
            learner, width = Sarsa(None, None, phi.ravel(), weights, self.discount), phi.shape[1]
        block, means = steps // (2 * BLOCKS), []
        for length in [steps - BLOCKS * block] + [block] * BLOCKS:
            total, remaining = length * weights, length
            for chunk in self._chunks(length, min(2**15, 1 + 2**23 // width)):
                learner.learn(*chunk, total, remaining)
                remaining -= len(chunk.pairs)
            means.append(total / length)
        mean = np.mean(means[1:], axis=0)
        if not _linear.largest(mean) < 1e150:
            raise RuntimeError('Sarsa diverged on these features; use "lstd"')
        return Estimate(mean, means[1:])

    def _lstd(self, policy: Array, start: Array, steps: int, blocks: int) -> Estimate:
        """LSTD-Q. The sample enters through its counts, so a step's cost is the same for any k.

        Where a pair leads and what it earns do not depend on the policy, so those come from all the
        samples so far. Only the shares of the visits, D, come from this one.
        """

        def fit(counts: Matrix, earned: Array, recent: Matrix, anchor: Array) -> Array:
            ones = np.ones(counts.shape[1])
            visits = counts @ ones
            each, mass = 1 / np.maximum(visits, 1), visits if tabular else recent @ ones
            moves = scale_rows(counts[:, 1:], each)
            return self._solve(policy, mass / mass.sum(), moves, earned * each, anchor)

        tabular, parts = self.features.tabular, []
        for block in range(blocks):
            (counts, earned), (before, sofar) = (
                self._tally((steps + block) // blocks),
                self._pooled[block],
            )
            self._pooled[block] = compact(before + counts), sofar + earned
            parts.append((*self._pooled[block], counts))
        counts, earned, recent = (sum(column[1:], column[0]) for column in zip(*parts, strict=True))
        weights, self._drawn = fit(counts, earned, recent, start), self._drawn + steps
        return Estimate(weights, [fit(*part, weights) for part in parts if blocks > 1])

    def _tally(self, steps: int) -> tuple[Matrix, Array]:
        """How often each pair terminated (column 0) or led to each state, and its earnings."""
        states, actions = self.shape
        shape = states * actions, states + 1
        small = shape[0] * shape[1] <= min(2**22, max(2**13, 4 * steps))
        counts: Matrix = np.zeros(shape) if small else sparse.csr_array(shape)
        earned = np.zeros(shape[0])
        for pairs, rewards, successors in self._chunks(steps, 2**15 if small else 2**19):
            np.add.at(earned, pairs, rewards)
            columns = successors // actions + 1
            if small:
                np.add.at(counts.ravel(), pairs * shape[1] + columns, 1.0)
            else:
                counts += sparse.csr_array((np.ones(len(pairs)), (pairs, columns)), shape)
        return compact(counts), earned
