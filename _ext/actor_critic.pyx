"""The gradients that train a network policy and its value, from a block of short runs.

The critic V stands for the cost after a run. Every few steps, the cost to go and its slope in the
state are each blended with the critic's own, as in TD(lambda). The policy descends that cost by
the gradient through the model, and the critic is fitted to it. Leaving the limits has no
gradient. Before a goal, the slope is therefore the critic's alone, and before any other exit the
steps' own costs must show the way back.
"""

from libc.math cimport sqrt

from rlspi._ext.arrays cimport Arena, copy
from rlspi._ext.matrix cimport add, add_product, clear
from rlspi._ext.network cimport Network
from rlspi._ext.poly cimport Polynomials
from rlspi._ext.rollout cimport COST, SIDE, TALLY_ROWS, WEIGHT, Rollout, project, pull_back
from rlspi._ext.simd cimport LANES, clip

N_LANES = LANES


cdef class ActorCritic:
    """`jacobian` is that of the rollout's dynamics. V is `least + unit * critic`.

    A run has `stretches` of `stretch` steps. Slopes are cut to the length `steepest`. A step counts
    by 1 / (focus + critic). In steps that cost up to `goal_cost`, the policy also pays
    `move_weight` times the square of each change of action. On its way there, it may have to switch
    hard. `goals` is 1 for each side of the limits that is one.
    """

    cdef Arena arena
    cdef Rollout rollout
    cdef Polynomials jacobian
    cdef Network actor, critic
    cdef Py_ssize_t n, m, stretch, steps, stride, at_tally, at_sign, at_record
    cdef double least, unit, steepest, focus, move_weight, goal_cost
    cdef double *path
    cdef double *record
    cdef double *later
    cdef double *q
    cdef double *rows
    cdef double *scratch
    cdef double *ones
    cdef double *goals
    cdef double to_go[LANES]
    cdef double weight[LANES]
    # 1 where the slope in `later` is that of the cost to go, and 0 after an exit or before a goal.
    cdef double sound[LANES]

    def __init__(
        self, Rollout rollout not None, Polynomials jacobian not None, Network actor not None,
        Network critic not None, goals, *, stretch, stretches, least, unit, steepest, focus,
        move_weight, goal_cost,
    ):
        self.arena, self.rollout, self.jacobian = Arena(), rollout, jacobian
        self.actor, self.critic, self.n, self.m = actor, critic, rollout.states, rollout.actions
        self.stretch, self.steps = stretch, stretch * stretches
        self.least, self.unit, self.steepest = least, unit, steepest
        self.focus, self.move_weight, self.goal_cost = focus, move_weight, goal_cost
        # Each step keeps (x, u), the tally of the step that led there, the sign with which its own
        # cost counts, and the actor's record.
        self.at_tally = (self.n + self.m) * LANES
        self.at_sign = self.at_tally + TALLY_ROWS * LANES
        self.at_record = self.at_sign + LANES
        self.stride = self.at_record + actor.rows * LANES
        self.path = self.arena.zeros((self.steps + 1) * self.stride)
        self.record = self.arena.zeros(critic.rows * LANES)
        self.later, self.q = self.arena.zeros((self.n + 1) * LANES), self.arena.zeros(self.at_tally)
        self.rows = self.arena.zeros(jacobian.outputs * LANES)
        self.scratch = self.arena.zeros(
            max(rollout.scratch_size, jacobian.scratch_size, actor.rows, critic.rows) * LANES
        )
        self.ones, self.goals = self.arena.floats([1] * LANES), self.arena.floats(goals)

    def __call__(
        self, double[:, ::1] states, double[::1] going, double trace, double[::1] of_actor,
        double[::1] of_critic,
    ):
        """Move a column of `states` for each lane on, and say in `going` which did not exit.

        Add the gradients of the cost to go and of half the critic's squared error, summed over the
        steps and the lanes. `trace` is lambda, from one stretch to the next.
        """
        cdef Py_ssize_t t
        cdef double *end = self.path + self.steps * self.stride
        with nogil:
            copy(self.path, &states[0, 0], self.n * LANES)
            copy(self.path + self.at_tally + WEIGHT * LANES, self.ones, LANES)
            for t in range(self.steps):
                self.advance(self.path + t * self.stride)
            copy(&states[0, 0], end, self.n * LANES)
            copy(&going[0], end + self.at_tally + WEIGHT * LANES, LANES)
            self.consult(end, 0, 0, &of_critic[0])
            for t in range(self.steps - 1, -1, -1):
                self.retrace(self.path + t * self.stride, &of_actor[0])
                if t % self.stretch == 0:
                    self.consult(self.path + t * self.stride, trace, 1, &of_critic[0])

    cdef void advance(self, double *z) noexcept nogil:
        cdef Py_ssize_t n = self.n, j, k
        cdef const double *wanted = self.actor.forward(z, z + self.at_record)
        cdef double *after = z + self.stride
        cdef double *tally = after + self.at_tally
        cdef double low, high
        for j in range(self.m):
            low, high = self.rollout.low[n + j], self.rollout.high[n + j]
            for k in range(j * LANES, (j + 1) * LANES):
                z[n * LANES + k] = clip(wanted[k], low, high)
        copy(after, z, self.at_record)
        clear(tally + COST * LANES, 1)
        self.rollout.advance(after, tally, self.scratch)
        for k in range(LANES):
            z[self.at_sign + k] = -1 if self.scratch[n * LANES + k] < self.rollout.floor else 1
        if self.rollout.ties is not None:
            project(self.rollout.ties, after, NULL, self.scratch)
        for k in range(WEIGHT * LANES, (WEIGHT + 1) * LANES):
            tally[k] = 1 if tally[k] != 0 else 0

    cdef void consult(
        self, const double *z, double trace, bint is_known, double *gradient
    ) noexcept nogil:
        """Fit the critic to the cost to go from z, if that is known, and blend it in."""
        cdef const double *going = z + self.at_tally + WEIGHT * LANES
        cdef const double *out = self.critic.forward(z, self.record)
        cdef double value, kept
        cdef double error[LANES]
        cdef Py_ssize_t i, k
        for k in range(LANES):
            value = self.least + self.unit * out[k]
            self.weight[k] = 1 / (self.focus + max(out[k], 0.0))
            error[k] = is_known * going[k] * self.weight[k] * (value - self.to_go[k]) / self.unit
            self.to_go[k] = value + trace * (self.to_go[k] - value)
        cdef const double *slope = self.critic.backward(
            self.record, self.ones, error, gradient, self.scratch
        )
        for i in range(self.n):
            for k in range(LANES):
                kept = trace * self.sound[k]
                self.later[i * LANES + k] = (
                    kept * self.later[i * LANES + k] + (1 - kept) * self.unit * slope[i * LANES + k]
                )
        copy(self.sound, going, LANES)

    cdef void retrace(self, double *z, double *gradient) noexcept nogil:
        """Take the cost to go and its slope back over the step from z."""
        cdef Py_ssize_t n = self.n, i, k
        cdef const double *tally = z + self.stride + self.at_tally
        cdef double *later = self.later
        cdef double discount = self.rollout.discount
        cdef double share[LANES]
        clear(share, 1)
        for i in range(n):
            add_product(share, later + i * LANES, later + i * LANES)
        for k in range(LANES):
            share[k] = discount * self.steepest / max(sqrt(share[k]), self.steepest)
            self.to_go[k] = (
                tally[COST * LANES + k] + discount * tally[WEIGHT * LANES + k] * self.to_go[k]
            )
            later[n * LANES + k] = z[self.at_sign + k]
            if tally[WEIGHT * LANES + k] != z[self.at_tally + WEIGHT * LANES + k]:
                share[k], self.sound[k] = 0, 1 - self.goals[<int>tally[SIDE * LANES + k]]
        for i in range(n):
            for k in range(LANES):
                later[i * LANES + k] *= share[k]
        if self.rollout.ties is not None:
            project(self.rollout.ties, z + self.stride, later, self.scratch)
        pull_back(self.jacobian, z, later, self.q, self.rows, self.scratch)
        add(later, self.q, n)
        self.through_actor(z, gradient)

    cdef void through_actor(self, const double *z, double *gradient) noexcept nogil:
        cdef const double *record = z + self.at_record
        cdef const double *u = z + self.n * LANES
        # Before the first step and after the last, the action is taken to stay.
        cdef const double *before = u if z == self.path else u - self.stride
        cdef double *pull = self.q + self.n * LANES
        cdef double share[LANES]
        cdef const double *cost = z + self.stride + self.at_tally + COST * LANES
        cdef Py_ssize_t k
        for k in range(self.m * LANES):
            if cost[k % LANES] <= self.goal_cost:
                pull[k] += 2 * self.move_weight * (2 * u[k] - before[k] - u[self.stride + k])
            # An action beyond its bound has no gradient, and would stay there for ever. So a pull
            # that would bring it back counts.
            pull[k] = pull[k] if pull[k] * (record[self.actor.at_outputs + k] - u[k]) >= 0 else 0
        for k in range(LANES):
            share[k] = self.sound[k] * self.weight[k]
        add(
            self.later, self.actor.backward(record, pull, share, gradient, self.scratch),
            self.actor.inputs,
        )
