"""Train a network policy on the model: the gradient through short runs, with a critic after them.

The gradient alone steers finely, but sees no reward beyond the run's end, and a sparse one not at
all. The critic carries that back. Runs go on from where they were, and now and then start afresh
from a visited state, so that both networks learn where the policy goes and where it may be put.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from rlspi._ext.actor_critic import N_LANES, ActorCritic
from rlspi._ext.network import Network
from rlspi._validation import Array
from rlspi.design.adam import Adam
from rlspi.design.problem import OUTWARD
from rlspi.design.reaching import PAST_DATA, Reaching
from rlspi.model.terms import OPEN, Terms
from rlspi.policy.laws import ControlLaw, NetworkLaw

UNITS = 24
CRITIC_UNITS = 32
STRETCH, STRETCHES, T0, T1 = 4, 8, 0.5, 1.0
RATE, CRITIC_RATE = 0.012, 0.01
FIRST_SPREAD = 2.0
STEEPEST, RESTRAINT = 1.0, 0
WALL = 1.0
LIFE = 80
WARM_UP = 50
UNIT = 0.3
ITERATIONS = 300
ALWAYS = False
FOCUS = 0.2
EFFORT = 0
L0, L1 = 1, 1


def train(problem: Reaching, known: list[ControlLaw], attempts: int = 2) -> ControlLaw:
    """The best law found: from the best of those `known`, and from new weights if that fails."""
    trainer = Trainer(problem, problem.evidence.statistics.samples)
    ranks: list[tuple[bool, float, int]] = []
    laws: list[ControlLaw] = []

    def best(*more: ControlLaw) -> tuple[ControlLaw, bool]:
        for law in more:
            trial = problem.trial(law)
            ranks.append((trial.held < problem.required, trainer.cost(law), len(laws)))
            laws.append(law)
        fails, _, place = min(ranks)
        return laws[place], fails

    fails, n = True, ITERATIONS * problem.n
    if warm := [law for law in known if isinstance(law, NetworkLaw)]:
        law, fails = best(trainer.trained(best(*warm)[0], n))
    for _ in range(attempts - bool(warm)):
        if fails or ALWAYS:
            law, fails = best(Trainer(problem, trainer.rng).trained(trainer.fresh(), n))
    return law


class Trainer:
    def __init__(self, problem: Reaching, seed: int) -> None:
        self.problem, self.rng = problem, np.random.default_rng(seed)
        n, p, m = problem.n, problem.p, problem.m
        self.starts = problem.training_starts
        self.actor, self.critic = Network(p, UNITS, m), Network(n, CRITIC_UNITS, 1)
        terms, weights = _with_walls(problem)
        rollout, worst = problem.rollout_of(terms.kernel(weights)), problem.worst
        unit = UNIT * (worst - problem.best)
        self.kernel = ActorCritic(
            *(rollout, terms.jacobian(weights), self.actor, self.critic),
            stretch=STRETCH,
            stretches=STRETCHES,
            level=(worst + problem.best) / 2,
            unit=unit,
            least=problem.best,
            focus=FOCUS,
            steepest=STEEPEST * unit,
            restraint=RESTRAINT * unit * (1 - problem.discount),
        )
        self.values = self._optimiser(self._drawn(self.critic), self.critic)

    def cost(self, law: ControlLaw) -> float:
        problem = self.problem
        return float(problem.run(problem.kernel_of(law), self.starts, problem.horizon).costs.mean())

    def _drawn(self, network: Network) -> list[Array]:
        """Random layers, whose first sees the starts at about unit size."""
        states, units = self.starts[:, : network.inputs], network.units
        first = self.rng.standard_normal((units, network.inputs + 1))
        first *= FIRST_SPREAD / np.sqrt(network.inputs)
        first[:, :-1] /= self._spreads(network)
        first[:, -1] -= first[:, :-1] @ states.mean(0)
        second = self.rng.standard_normal((units, units + 1)) * 2 / np.sqrt(units)
        return [first, second, np.zeros((network.outputs, units + 1))]

    def _spreads(self, network: Network) -> Array:
        return np.maximum(self.starts[:, : network.inputs].std(0), 0.05)

    def _optimiser(self, layers: list[Array], network: Network) -> Adam:
        sizes = [np.ones(layer.shape) for layer in layers]
        sizes[0][:, :-1] /= self._spreads(network)
        return Adam(np.concatenate(layers, None), np.concatenate(sizes, None))

    def fresh(self) -> NetworkLaw:
        problem, scaling = self.problem, self.problem.task.scaling
        first, second, last = self._drawn(self.actor)
        last[:, -1] = problem.box[:, problem.n :].mean(0)
        limits = problem.limits[:, : problem.p]
        return NetworkLaw(
            scaling.centre, scaling.half_width, scaling.centre, limits, first, second, last
        )

    def trained(self, law: NetworkLaw, iterations: int) -> NetworkLaw:
        problem, rng, values = self.problem, self.rng, self.values
        policy = self._optimiser([law.first, law.second, law.last], self.actor)
        states, going = np.zeros((problem.n, N_LANES)), np.zeros(N_LANES)
        for step in range(-WARM_UP, iterations):
            ended = rng.random(N_LANES) * going < STRETCH * STRETCHES / LIFE
            states[:, ended] = self.starts[rng.integers(len(self.starts), size=ended.sum())].T
            self.actor.set_weights(policy.weights)
            self.critic.set_weights(values.weights)
            of_actor, of_critic = np.zeros(len(policy.weights)), np.zeros(len(values.weights))
            self.kernel.leak = np.interp(step, (0, iterations), (L0, L1))
            self.kernel(states, going, np.interp(step, (0, iterations), (T0, T1)), of_actor, of_critic)
            left = min(1, 2 * (1 - step / iterations))
            values.step(of_critic, CRITIC_RATE * left)
            if step >= 0:
                policy.step(of_actor, RATE * left)
        first, second, last = np.split(policy.weights, np.cumsum([law.first.size, law.second.size]))
        return replace(
            law,
            limits=problem.limits[:, : problem.p],
            first=first.reshape(law.first.shape),
            second=second.reshape(law.second.shape),
            last=last.reshape(law.last.shape),
        )


def _with_walls(problem: Reaching) -> tuple[Terms, Array]:
    """The problem's terms and weights, with a cost that rises just short of each limit."""
    n, p, size = problem.n, problem.p, problem.n + problem.m
    sides, states = np.nonzero(~problem.goals[:, :p] & problem.evidence.manifold.free)
    feet = (problem.limits[:, :p] - PAST_DATA * OUTWARD)[sides, states]
    ramps = np.c_[states, np.sort([feet, OPEN * OUTWARD[sides, 0]], 0).T]
    walls = Terms(2 * np.eye(size + 2 * len(ramps), dtype=np.intp)[size::2], ramps)
    same = np.arange(size)
    squares = Terms(2 * np.eye(size, dtype=np.intp))
    terms, (own, added, square) = Terms.union(size, (problem.terms, same), (walls, same), (squares, same))
    weights = np.zeros((n + 1, len(terms)))
    weights[:, own] = problem.weights
    height = WALL * (problem.worst - problem.best) * (1 - problem.discount)
    weights[n, added] += height / PAST_DATA**2
    weights[n, square[n:]] += EFFORT * height / WALL
    return terms, weights
