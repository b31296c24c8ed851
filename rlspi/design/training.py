"""Train a network policy on the model: the gradient through short runs, with a critic after them.

The gradient alone steers finely, but sees no reward beyond the run's end, and a sparse one hardly
at all. The critic carries that back. Runs go on from where they were, and now and then start afresh
from a visited state, so that both networks learn where the policy goes and where it may be put.
"""

import numpy as np

from rlspi._ext.actor_critic import N_LANES, ActorCritic
from rlspi._ext.network import Network
from rlspi._validation import Array
from rlspi.design.adam import Adam
from rlspi.design.problem import OUTWARD
from rlspi.design.reaching import PAST_DATA, Reaching
from rlspi.model.terms import OPEN, Terms
from rlspi.policy.laws import ControlLaw, NetworkLaw

# The units in each hidden layer. The critic has the harder job, and is asked less often.
UNITS, CRITIC_UNITS = 24, 32
# A run is this many stretches of this many steps, and the critic is asked after each.
STRETCHES, STRETCH = 8, 4
# A run starts afresh after this many steps, on average.
LIFE = 80
# There are this many iterations for each state, after this many for the critic alone.
ITERATIONS, WARM_UP = 300, 50
# Lambda rises between these. The critic's smooth slope finds the way; the exact one perfects it.
TRACES = 0.5, 1.0
# Adam's step sizes, which fall to 0 over this last share of the iterations.
RATE, CRITIC_RATE, COOLING = 0.012, 0.01, 0.5
# A new hidden unit's input has about this spread, so that it can make a sharp switch. A state is
# taken to spread by at least this many half-widths.
FIRST_SPREAD, LEAST_SPREAD = 2.0, 0.05
# The critic's unit is this share of the way from the best value to the worst. In that unit, slopes
# are cut to this length, as a run along a switch has a huge one.
UNIT, STEEPEST = 0.3, 1.0
# Values count by their ratio, down to this many units, or the swings would drown the holding.
FOCUS = 0.2
# These costs are shares of the range of a step's cost. A wall is this high at a limit, and gives
# the gradient that an exit lacks. At the goal, a change of action by a half-width costs this much,
# or nothing would stop a free action from chattering.
WALL, MOVE = 1.0, 0.15
# Where only survival is paid, a half-width from the middle of the data costs this much.
CENTRING = 0.1


def train(problem: Reaching, known: list[ControlLaw], attempts: int = 2) -> ControlLaw:
    """The best law found: from the best of those `known`, and from new weights while that fails."""
    rng = np.random.default_rng(problem.evidence.statistics.samples)

    def ranked(law: NetworkLaw) -> tuple[bool, float, NetworkLaw]:
        kernel, p = problem.kernel_of(law), problem.p
        runs = problem.run(kernel, problem.training_starts, problem.horizon)
        moves = kernel(problem.run(kernel, runs.ends, 1).ends[:, :p]) - kernel(runs.ends[:, :p])
        chatter = MOVE * (problem.worst - problem.best) * np.square(moves).sum(1) * (runs.sides < 0)
        fails = problem.trial(law).held < problem.required
        return fails, float((runs.costs + chatter).mean()), law

    found = [ranked(law) for law in known if isinstance(law, NetworkLaw)]
    fails, _, best = min(found, key=lambda rank: rank[:2], default=(True, 0, None))
    for attempt in range(attempts):
        if fails or not attempt:
            found.append(ranked(Trainer(problem, rng).trained(None if attempt else best)))
            fails, _, best = min(found, key=lambda rank: rank[:2])
    assert best is not None
    return best


class Trainer:
    def __init__(self, problem: Reaching, rng: np.random.Generator) -> None:
        self.problem, self.rng, self.starts = problem, rng, problem.training_starts
        self.spreads = np.maximum(self.starts.std(0), LEAST_SPREAD)
        self.actor = Network(problem.p, UNITS, problem.m)
        self.critic = Network(problem.n, CRITIC_UNITS, 1)
        span = problem.worst - problem.best
        step_span = span * (1 - problem.discount)
        terms, weights = _shaped(problem, step_span)
        self.kernel = ActorCritic(
            problem.rollout_of(terms.kernel(weights)),
            *(terms.jacobian(weights), self.actor, self.critic, problem.goals),
            stretch=STRETCH,
            stretches=STRETCHES,
            least=problem.best,
            unit=UNIT * span,
            steepest=STEEPEST * UNIT * span,
            focus=FOCUS,
            move_weight=MOVE * step_span,
            goal_cost=-np.inf if problem.goals.any() else problem.goal_cost,
        )

    def _drawn(self, network: Network, output: Array | float) -> list[Array]:
        """Random layers that give this output everywhere."""
        inputs, units = network.inputs, network.units
        first, second = (
            self.rng.normal(0, FIRST_SPREAD / np.sqrt(size), (units, size + 1))
            for size in (inputs, units)
        )
        first[:, :-1] /= self.spreads[:inputs]
        first[:, -1] -= first[:, :-1] @ self.starts[:, :inputs].mean(0)
        last = np.zeros((network.outputs, units + 1))
        last[:, -1] = output
        return [first, second, last]

    def _optimiser(self, layers: list[Array]) -> Adam:
        sizes = [np.ones(layer.shape) for layer in layers]
        sizes[0][:, :-1] /= self.spreads[: layers[0].shape[1] - 1]
        return Adam(np.concatenate(layers, None), np.concatenate(sizes, None))

    def trained(self, warm_start: NetworkLaw | None) -> NetworkLaw:
        problem, rng, count = self.problem, self.rng, ITERATIONS * self.problem.p
        if warm_start is None:
            layers = self._drawn(self.actor, problem.box[:, problem.n :].mean(0))
        else:
            layers = [warm_start.first, warm_start.second, warm_start.last]
        # The critic starts half-way from the best to the worst.
        policy, values = map(self._optimiser, (layers, self._drawn(self.critic, 0.5 / UNIT)))
        states, going = np.zeros((problem.n, N_LANES)), np.zeros(N_LANES)
        for done in np.arange(-WARM_UP, count) / count:
            ended = rng.random(N_LANES) * going < STRETCH * STRETCHES / LIFE
            states[:, ended] = self.starts[rng.integers(len(self.starts), size=ended.sum())].T
            self.actor.set_weights(policy.weights)
            self.critic.set_weights(values.weights)
            of_actor, of_critic = np.zeros(len(policy.weights)), np.zeros(len(values.weights))
            trace = TRACES[0] + (TRACES[1] - TRACES[0]) * max(done, 0)
            self.kernel(states, going, trace, of_actor, of_critic)
            heat = min(1, (1 - done) / COOLING)
            values.step(of_critic, CRITIC_RATE * heat)
            if done >= 0:
                policy.step(of_actor, RATE * heat)
        parts = np.split(policy.weights, np.cumsum([layer.size for layer in layers[:-1]]))
        scaling, limits = problem.task.scaling, problem.limits[:, : problem.p]
        return NetworkLaw(
            *(scaling.centre, scaling.half_width, scaling.centre, limits),
            *(part.reshape(layer.shape) for part, layer in zip(parts, layers, strict=True)),
        )


def _shaped(problem: Reaching, step_span: float) -> tuple[Terms, Array]:
    """The problem's terms and weights, with a wall before each limit and any pull to the middle."""
    n, p, size = problem.n, problem.p, problem.n + problem.m
    sides, states = np.nonzero(~problem.goals[:, :p] & problem.evidence.manifold.free)
    feet = (problem.limits[:, :p] - PAST_DATA * OUTWARD)[sides, states]
    heights = np.full(len(feet), WALL / PAST_DATA**2)
    ramps = np.c_[states, np.sort([feet, OPEN * OUTWARD[sides, 0]], 0).T]
    hinges = Terms(2 * np.eye(size + 2 * len(ramps), dtype=np.intp)[size::2], ramps)
    squares, same = Terms(2 * np.eye(p, size, dtype=np.intp)), np.arange(size)
    terms, places = Terms.union(size, (problem.terms, same), (hinges, same), (squares, same))
    weights = np.zeros((n + 1, len(terms)))
    weights[:, places[0]] = problem.weights
    weights[n, places[1]] += step_span * heights
    if problem.ignores_state() and not problem.goals.any():
        weights[n, places[2]] += step_span * CENTRING
        middle = np.median(problem.visited, 0)
        weights[n, : 1 + p] += step_span * CENTRING * np.r_[middle @ middle, -2 * middle]
    return terms, weights
