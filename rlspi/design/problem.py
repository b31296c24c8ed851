"""A model, a cost and limits, with one rollout."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rlspi._ext.law import Law
from rlspi._ext.poly import Polynomials
from rlspi._ext.rollout import Rescaled, Rollout
from rlspi._validation import Array, Indices
from rlspi.design.evidence import Evidence
from rlspi.design.outcome import SURE, Candidate, DesignError
from rlspi.model.identified import Identified
from rlspi.model.reward import Cost
from rlspi.model.system import System
from rlspi.model.terms import Terms
from rlspi.policy.laws import ControlLaw, PolynomialLaw

OUTWARD = np.array([[-1], [1]])
# A member of the ensemble whose weights all differ by less than this share would do the same.
NEGLIGIBLE = 2e-3
# Terminal boundaries must account for all but this share of the endings.
MOST_UNEXPLAINED = 0.2


class Runs(NamedTuple):
    """`sides` is the flat index in `limits` by which each run left, or -1 if it did not."""

    costs: Array
    ends: Array
    sides: Indices
    steps: int


@dataclass(frozen=True)
class Trial:
    """The runs of a law from the initial conditions of `verify`, and which did their task."""

    runs: Runs
    succeeded: NDArray[np.bool_]

    @property
    def held(self) -> float:
        return float(self.succeeded.mean())


class Boundary(NamedTuple):
    """A threshold on one state, with the rows (x', reward) of the episodes that ended beyond it."""

    side: int
    state: int
    endings: Array


class ControlProblem:
    """The state is the p measured states, then hidden ones, then the actions in their dead time.

    Attributes:
        weights: On `terms`: a row for the change in each of the n states, and last the cost.
        box: The bounds of (x, u). Those of a hidden state are as far as it went.
        limits: The box of (x, u) in which runs go on.
        exits: The cost of leaving it by each low and high side of the states.
        goals: The sides where leaving is the task.
        required: The share of the initial conditions from which a law must do its task.
    """

    limits: Array
    exits: Array
    required: float

    def __init__(self, evidence: Evidence, model: Identified, cost: Cost) -> None:
        self.evidence, self.model, self.cost, self.task = evidence, model, cost, evidence.task
        self.system, place = model.system.with_queue()
        self.n, self.p, self.m = n, p, m = (
            self.system.order,
            self.task.n_states,
            self.task.n_actions,
        )
        self.discount, self.measured = self.task.discount, np.r_[:p, n : n + m]
        self.terms, (own, costs) = Terms.union(
            n + m, (self.system.terms, np.arange(n + m)), (cost.terms, self.measured)
        )
        self._model_columns = own[place]
        self.weights = np.zeros((n + 1, len(self.terms)))
        self.weights[:n, own], self.weights[n, costs] = self.system.weights, cost.weights
        self.box = self.system.reach.copy()
        self.box[:, self.measured] = self.task.scaling.box
        self.box[:, model.system.order : n] = self.box[:, n:].repeat(model.system.delays, 1)
        self._kernels: dict[int, tuple[ControlLaw, Law]] = {}
        self.goals = np.zeros((2, n), bool)

    @cached_property
    def dynamics(self) -> Polynomials:
        """The kernel of `weights`, once they are final."""
        return self.terms.kernel(self.weights)

    @cached_property
    def rollout(self) -> Rollout:
        return self._new_rollout()

    def _new_rollout(self) -> Rollout:
        raise NotImplementedError

    def initial_conditions(self, outputs: Array) -> Array:
        """The whole states that go with these measured ones."""
        raise NotImplementedError

    def trial(self, law: ControlLaw) -> Trial:
        raise NotImplementedError

    def baseline(self, law: ControlLaw) -> Trial:
        """As `trial`, with a cost for each run that stays within the limits."""
        raise NotImplementedError

    def failure(self, trial: Trial) -> DesignError:
        """Why too few runs succeeded."""
        raise NotImplementedError

    def prefers(self, trial: Trial, baseline: Trial) -> bool:
        """Whether the law is worth having in place of the baseline."""
        raise NotImplementedError

    def bears_out(self, law: ControlLaw, trial: Trial, open_loop: Trial) -> bool:
        """Whether, on this member of the ensemble, the law does about as it did in `trial`."""
        raise NotImplementedError

    def destabilised_by(self, law: ControlLaw) -> System | None:
        """An alternative model that the law is known to be unstable on."""
        return None

    def conclude(self, law: ControlLaw, trial: Trial, open_loop: Trial) -> Candidate:
        """What is claimed of a law that has passed so far."""
        raise NotImplementedError

    def action_values(self, law: ControlLaw, z: Array) -> Array:
        """Q of a law at the scaled rows (x, u)."""
        raise NotImplementedError

    @cached_property
    def no_control(self) -> ControlLaw:
        return PolynomialLaw.linear(self.task, np.zeros((self.m, self.p)))

    def kernel_of(self, law: ControlLaw) -> Law:
        """In scaled units. The members of the ensemble share them."""
        if id(law) not in self._kernels:
            scaling = self.task.scaling
            kernel = Rescaled(law.kernel_for(self.task), scaling.centre, scaling.half_width)
            self._kernels[id(law)] = law, kernel
        return self._kernels[id(law)][1]

    def run(self, law: Law, starts: Array, steps: int, radius: float = 0) -> Runs:
        return Runs(*self.rollout.run(law, starts, steps, radius))

    def costs_after(self, law: ControlLaw, z: Array, steps: int, radius: float = 0) -> Array:
        """Of taking each row's action in its measured state, and then following the law."""
        n, starts = self.n, self.initial_conditions(z[:, : self.p])
        first = self.dynamics(np.hstack([starts, z[:, self.p :]]))
        after = starts + first[:, :n]
        beyond = after[:, None] * OUTWARD > self.limits[:, :n] * OUTWARD
        exits = np.where(beyond, self.exits, -np.inf).max((1, 2))
        later = self.run(self.kernel_of(law), after, steps, radius).costs
        costs: Array = first[:, n] + self.discount * np.where(beyond.any((1, 2)), exits, later)
        return costs

    def ensemble(self) -> Iterator[Self]:
        """The same problem, on other models that fit the data nearly as well."""
        own = self.model.system.weights
        for weights in self.model.ensemble:
            error = weights - own
            if (np.abs(error).sum(1) > NEGLIGIBLE * np.abs(own).sum(1)).any():
                member = copy.copy(self)
                for derived in ("dynamics", "rollout"):
                    vars(member).pop(derived, None)
                member.weights = self.weights.copy()
                member.weights[: len(own), self._model_columns] += error
                member._adapt()
                yield member

    def _adapt(self) -> None:
        """Follow a change of the weights."""

    @property
    def reward_doubt(self) -> str | None:
        """Why the fit to the reward is no ground for blaming the task, if it is not."""
        left = self.cost.unexplained
        if SURE**2 * left <= 1 - left:
            return None
        return f"the fit to the reward misses {min(left, 1):.0%} of its variance"

    def model_doubt(self, effect: Array) -> str | None:
        """The same of the model, which shows an effect of this size in each measured state.

        A curved model may miss any one point by as much as it misses the samples.
        """
        system, checked = self.model.system, self.model.validation
        error = checked.error if checked else np.sqrt(system.noise)
        if system.is_linear or (np.abs(effect) > SURE * error).any():
            return None
        return "the identified model may be too rough there"

    @cached_property
    def boundaries(self) -> list[Boundary] | None:
        """Where episodes end; None if thresholds on single states do not account for that.

        Each is the side that most of the endings so far unaccounted for lie beyond.
        """
        ended, found = self.evidence.statistics.ended, []
        past = ended[:, None, :-1] * OUTWARD > self.evidence.statistics.alive * OUTWARD
        left = np.ones(len(ended), bool)
        while past[left].any():
            side, state = divmod(int(past[left].sum(0).argmax()), self.p)
            own = left & past[:, side, state]
            found.append(Boundary(side, state, ended[own]))
            left &= ~own
        return found if left.sum() <= MOST_UNEXPLAINED * len(left) else None

    def describe_side(self, side: int) -> str:
        end, state = divmod(side, self.n)
        if state >= self.p:
            return "a hidden state runs away"
        where = self.task.scaling.to_user(self.limits[end, : self.p])[state]
        return f"{self.task.describe(state)} goes {'above' if end else 'below'} {where:.4g}"
