"""What an agent's data shows of the plant and of its reward, worked out on demand."""

from functools import cached_property

import numpy as np

from rlspi._validation import Array
from rlspi.data.segments import Segments, breaks, weights_within_bounds
from rlspi.data.sums import Layout, Statistics
from rlspi.design.confirmation import UNEXPLAINED
from rlspi.design.knocks import knocked
from rlspi.design.manifold import Manifold
from rlspi.design.outcome import DesignError
from rlspi.errors import Cause
from rlspi.model import excitation
from rlspi.model.identified import Identified
from rlspi.model.options import Options
from rlspi.model.regression import (
    GLOBAL_TERMS,
    MOST_TERMS,
    Moments,
    Regression,
    choose_terms,
    row_terms,
)
from rlspi.model.reward import Cost, fit_cost
from rlspi.model.search import LEAST_ROWS, search, unvalidated
from rlspi.model.terms import monomials
from rlspi.task import Task

# Noise that the agent added itself is known to be free of the state, down to this share.
OWN_NOISE = 1e-10
# A state must vary by this many half-widths.
LEAST_MOTION = 0.01
# A state is at its bound within this many half-widths, which allows for single precision. Steps
# there are left out only if this share of all steps remains.
AT_BOUND, LEAST_INSIDE = 1e-6, 0.5


class Evidence:
    """`probes` are rows (x, u, reward) from a reward that is known as a function.

    Attributes:
        two_valued: Which variables take only two values.
        latest: The model that was last asked for, if any.
    """

    def __init__(
        self,
        task: Task,
        layout: Layout,
        statistics: Statistics,
        probes: Array,
        local_degree: int = 0,
    ) -> None:
        self.task, self.statistics, self.probes = task, statistics, probes
        self._local_degree = local_degree
        space, sums, where = layout.space, statistics.sums, layout.where
        linear, quadratic = (int((space.degrees <= top).sum()) for top in (1, 2))
        if sums[0] < (needed := quadratic + 2 * linear):
            raise DesignError(Cause.SAMPLES, _too_few(statistics, needed))
        self._moments = Moments(
            monomials(space.variables, space.degree),
            sums.take(where[: space.size, : space.size]),
            sums[where[space.size :, : space.size]],
            sums[where.diagonal()[space.size :]],
        )
        self.two_valued = excitation.two_levels(self._moments)
        self._check_excitation()
        self._top_degree, self._middle = space.degree, task.scaling.box.mean(0)
        self._regression = choose_terms(self._moments.targets(slice(-1)), 1)
        self._reach = task.scaling.box.copy()
        # A long run's selection of states misses its rare far ones, which `alive` has seen.
        alive = statistics.alive.clip(*self._reach[:, : task.n_states])
        seen = np.concatenate([statistics.visited, alive]).T.copy()
        self._reach[:, : task.n_states] = seen.min(1), seen.max(1)
        self._models: dict[bool, Identified] = {}
        self._costs: dict[bool, Cost] = {}
        self.latest: Identified | None = None

    def _options(self, smooth: bool) -> Options:
        zeros = self.task.scaling.to_scaled(0 * self._middle)
        return Options(
            self._top_degree,
            None if smooth else zeros,
            local_degree=self._local_degree,
            are_states=True,
        )

    def model(self, smooth: bool = False) -> Identified:
        """The best model of the data. A smooth one has no ramps."""
        if smooth not in self._models:
            rows, summed = self.statistics.rows, self._regression
            if not self.is_exact and (left_out := knocked(rows, self.task.n_states)).any():
                rows = rows[~left_out]
                weights = weights_within_bounds(rows[:, : len(self._middle)] - self._middle)
                summed = self._regression_on(rows, weights, MOST_TERMS)
            self._models[smooth] = self._search(rows, summed, smooth)
        self.latest = self._models[smooth]
        return self.latest

    def _search(self, rows: Array, summed: Regression, smooth: bool) -> Identified:
        data = Segments.from_store(rows, self.task.n_states, self._middle)
        return search(data, self._options(smooth), (summed, self._reach))

    def _regression_on(self, rows: Array, weights: Array, most: int) -> Regression:
        """In place of that on the sums, which cannot leave a row out."""
        n, size = self.task.n_states, len(self._middle)
        points, changes = rows[:, :size].copy(), rows[:, size : size + n] - rows[:, :n]
        terms = row_terms(points, self._top_degree, None)
        return choose_terms(Moments.of(terms, points, changes, weights), 1, most=most)

    @property
    def is_exact(self) -> bool:
        """Whether each next state follows from the state and the action, by a polynomial."""
        return self._regression.unexplained <= UNEXPLAINED

    @cached_property
    def firsts(self) -> Array:
        """The states in which real episodes began."""
        rows, n = self.statistics.rows, self.task.n_states
        firsts: Array = rows[np.roll(breaks(rows, n), 1), :n]
        return firsts

    @cached_property
    def manifold(self) -> Manifold:
        # Each step's error has the noise of two readings, and so bounds that of one.
        return Manifold(self.statistics.visited, float(np.sqrt(self._regression.noise.min())))

    @cached_property
    def global_model(self) -> Identified:
        """The best smooth model of the steps that stay inside the bounds.

        A plant that is driven all over its bounds meets its end stops, which no polynomial fits.
        """
        n, size, rows = self.task.n_states, len(self._middle), self.statistics.rows
        ends = np.array([rows[:, :n], rows[:, size : size + n]]) - self._middle[:n]
        inside = (np.abs(ends[..., self.manifold.free]) < 1 - AT_BOUND).all((0, 2))
        if inside.sum() < max(LEAST_INSIDE * len(rows), LEAST_ROWS):
            return self.model(smooth=True)
        rows = rows[inside]
        fit = self._regression_on(rows, np.ones(len(rows)), GLOBAL_TERMS)
        self.latest = self._search(rows, fit, smooth=True)
        return self.latest

    @cached_property
    def regression(self) -> Identified:
        """The model that takes the states for whole and clean."""
        return unvalidated(self._regression, self._reach)

    def cost(self, smooth: bool = False) -> Cost:
        if smooth not in self._costs:
            statistics, size = self.statistics, len(self._middle)
            self._costs[smooth] = fit_cost(
                *(self._moments.targets(slice(-1, None)), statistics.reward_origin),
                *(statistics.rows[:, np.r_[:size, -2]], self.probes),
                *(self._middle, self._options(smooth)),
            )
        return self._costs[smooth]

    @cached_property
    def states_are_tied(self) -> bool:
        return excitation.outputs_are_tied(self._moments, self.task.n_states, self.two_valued)

    @property
    def action_sizes(self) -> Array:
        """The root mean square of each action in the data."""
        squares = self._moments.gram.diagonal()[1 + self.task.n_states : 1 + len(self._middle)]
        return np.sqrt(squares / self._moments.samples)

    def _check_excitation(self) -> None:
        task, moments, statistics = self.task, self._moments, self.statistics
        n, is_own = task.n_states, 2 * statistics.explored > statistics.samples
        j = excitation.unexcited_input(moments, n, OWN_NOISE if is_own else excitation.LEAST_FREE)
        if j is not None:
            raise DesignError(
                Cause.EXCITATION,
                f"No excitation: {task.describe(n + j)} is constant in the data, or follows from "
                "the state and the other actions, so its effect cannot be told. Add noise or steps "
                "to it, with `exploration` or in the recording.",
            )
        means = moments.gram[0, 1 : 1 + n] / moments.samples
        spreads = moments.gram.diagonal()[1 : 1 + n] / moments.samples - means**2
        if (still := spreads < LEAST_MOTION**2).any():
            raise DesignError(
                Cause.EXCITATION,
                f"Too little excitation: {task.describe(int(still.argmax()))} varies by under "
                f"{LEAST_MOTION:.0%} of its bounds in the data. Move the plant further, or narrow "
                "state_bounds.",
            )
        if not len(self.probes) and self.two_valued.any():
            name = task.describe(int(self.two_valued.argmax()))
            raise DesignError(
                Cause.EXCITATION,
                f"The weight of {name} in the reward cannot be told, "
                "as it takes only two values in the data. Record a third level, or give the reward "
                "as a function: fit(..., rewards=function).",
            )


def _too_few(statistics: Statistics, needed: int) -> str:
    reason = f"Too few samples: this task needs at least {needed} usable rows, and more is better."
    if statistics.steps >= 2 * needed:
        reason += (
            " Most rows were left out, for lying far outside the bounds, being at rest or ending"
            " an episode, or were forgotten. Check the bounds and their units, and `forgetting`."
        )
    return reason
