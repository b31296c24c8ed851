"""Closed loops on an identified model, a block of initial conditions at a time, in scaled units.

Arrays hold one row of LANES doubles for each quantity. A law reads the first states, which are the
measured ones.
"""

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY, fabs
from libc.string cimport memcpy

from rlspi._ext.arrays cimport Arena
from rlspi._ext.law cimport Law
from rlspi._ext.matrix cimport add_product, clear
from rlspi._ext.poly cimport Polynomials, load
from rlspi._ext.simd cimport LANES, clip

import numpy as np

# Of two runs that leave the limits, the one that overshoots less is the better.
cdef double OVERSHOOT = 0.01
# A weight that underflowed would read as the end of a run.
cdef double LEAST_WEIGHT = 1e-100
# Multiplications between two looks for Ctrl-C: a few tens of milliseconds.
cdef double BREATH = 1e7


cdef class Rescaled(Law):
    """A law in the user's units, seen in scaled ones: value = centre + scale * scaled."""

    cdef Law law
    cdef double *centre
    cdef double *scale

    def __init__(self, Law law, centre, scale):
        self.law, self.inputs, self.outputs = law, law.inputs, law.outputs
        self.centre, self.scale = self.arena.floats(centre), self.arena.floats(scale)
        self.scratch_size = law.inputs + law.scratch_size
        self.needs_gil = law.needs_gil

    cdef int block(
        self, const double *z, double *u, Py_ssize_t stride, double *scratch
    ) except -1 nogil:
        cdef Py_ssize_t n = self.inputs, i, k
        for i in range(n):
            for k in range(i * LANES, (i + 1) * LANES):
                scratch[k] = self.centre[i] + self.scale[i] * z[k]
        self.law.block(scratch, u, stride, scratch + n * LANES)
        for i in range(self.outputs):
            for k in range(i * stride, i * stride + LANES):
                u[k] = (u[k] - self.centre[n + i]) / self.scale[n + i]
        return 0


cdef class Rollout:
    """`dynamics` maps (x, u) to the change in x and, last, the cost of the step.

    A run ends where it leaves the box `limits`, at the cost that `exits` gives for that side.
    `ties` gives each equation that the first states obey, followed by its gradient, and every step
    is brought back onto them. With a `target`, (x - target)' value (x - target) stands for the
    rest of a run. A step that costs less than `floor` is taken to cost as much more.
    """

    def __init__(
        self, Polynomials dynamics not None, limits, exits, double discount, Polynomials ties=None,
        target=None, value=None, double floor=-INFINITY,
    ):
        self.arena, self.dynamics, self.discount, self.ties = Arena(), dynamics, discount, ties
        self.floor = floor
        self.states = dynamics.outputs - 1
        self.actions = dynamics.inputs - self.states
        self.low, self.high = self.arena.floats(limits[0]), self.arena.floats(limits[1])
        self.exits = self.arena.floats(exits)
        self.scratch_size = dynamics.outputs + dynamics.scratch_size
        if ties is not None:
            self.scratch_size = max(self.scratch_size, ties.outputs + ties.scratch_size)
        if target is not None:
            self.target, self.value = self.arena.floats(target), self.arena.floats(value)

    cdef void advance(self, double *z, double *tally, double *scratch) noexcept nogil:
        """One step. It leaves the cost that `dynamics` gave in row n of `scratch`."""
        cdef int n = self.states, i, k, side
        cdef double *weight = tally + WEIGHT * LANES
        cdef double low, high, moved, inside, total = 0, discount = self.discount
        cdef double cost, mirror = 2 * self.floor
        cdef double outside[LANES]
        evaluate(self.dynamics, z, scratch, scratch + (n + 1) * LANES)
        for k in range(LANES):
            cost = scratch[n * LANES + k]
            tally[COST * LANES + k] += weight[k] * max(cost, mirror - cost)
            outside[k] = 0
        for k in range(LANES if discount < 1 else 0):
            weight[k] = max(weight[k] * discount, LEAST_WEIGHT) if weight[k] != 0 else 0
        for i in range(n):
            low, high = self.low[i], self.high[i]
            for k in range(LANES):
                moved = z[i * LANES + k] + scratch[i * LANES + k]
                inside = clip(moved, low, high)
                z[i * LANES + k], scratch[i * LANES + k] = inside, moved - inside
                outside[k] += fabs(moved - inside)
        for k in range(LANES):
            total += outside[k] * weight[k]
        for i in range(n if total != 0 else 0):
            for k in range(LANES):
                moved = scratch[i * LANES + k]
                if moved != 0 and weight[k] != 0:
                    side = i + n * (moved > 0)
                    tally[COST * LANES + k] += weight[k] * (
                        self.exits[side] + OVERSHOOT * fabs(moved) * fabs(self.exits[side])
                    )
                    weight[k], tally[SIDE * LANES + k] = 0, side

    cdef int start(self, double *z, const double[:, :] starts, Py_ssize_t first) noexcept nogil:
        """`load`, within the limits."""
        cdef Py_ssize_t lanes = load(starts, first, z), i, k
        for i in range(self.states):
            for k in range(i * LANES, (i + 1) * LANES):
                z[k] = clip(z[k], self.low[i], self.high[i])
        return lanes

    cdef Py_ssize_t forward(
        self, Law law, double *z, Py_ssize_t stride, Py_ssize_t horizon, double radius,
        double *tally, double *scratch,
    ) except -1 nogil:
        """Run from the block z, writing each step `stride` doubles on. Return the steps taken.

        It stops once all have ended, or are within `radius` of the target.
        """
        cdef Py_ssize_t n = self.states, t = 0, k
        for k in range(LANES):
            tally[COST * LANES + k], tally[WEIGHT * LANES + k], tally[SIDE * LANES + k] = 0, 1, -1
        while t < horizon:
            law.block(z, z + n * LANES, LANES, scratch)
            if stride:
                memcpy(z + stride, z, stride * sizeof(double))
                z += stride
            self.advance(z, tally, scratch)
            if self.ties is not None:
                project(self.ties, z, NULL, scratch)
            t += 1
            if t % 4 == 0 and is_over(self, z, tally + WEIGHT * LANES, radius):
                break
        return t

    cdef void add_terminal_cost(self, const double *z, double *tally, double *slope) noexcept nogil:
        """Leaves the gradient of that cost in `slope`."""
        cdef Py_ssize_t n = self.states, i, j, k
        cdef double total[LANES]
        for i in range(n):
            for k in range(LANES):
                total[k] = 0
            for j in range(n):
                for k in range(LANES):
                    total[k] += self.value[i * n + j] * (z[j * LANES + k] - self.target[j])
            for k in range(LANES):
                total[k] *= tally[WEIGHT * LANES + k]
                tally[COST * LANES + k] += total[k] * (z[i * LANES + k] - self.target[i])
                slope[i * LANES + k] = 2 * total[k]

    def run(self, Law law not None, starts, Py_ssize_t horizon, double radius=0):
        """Each start's cost, its last state, the side that it left by or -1, and the most steps."""
        cdef Arena arena = Arena()
        cdef int n = self.states
        cdef double *z = arena.zeros(
            (n + self.actions + TALLY_ROWS + max(law.scratch_size, self.scratch_size)) * LANES
        )
        result = np.empty((len(starts), n + 2))
        cdef const double[:, :] given = starts
        cdef double[:, ::1] out = result
        cdef int steps
        # Taking the GIL anew for each call of a Python law would wait for other threads each time.
        if law.needs_gil:
            steps = self.run_blocks(law, given, horizon, radius, z, out)
        else:
            with nogil:
                steps = self.run_blocks(law, given, horizon, radius, z, out)
        return result[:, n], result[:, :n], result[:, n + 1].astype(np.intp), steps

    cdef int run_blocks(
        self, Law law, const double[:, :] starts, Py_ssize_t horizon, double radius,
        double *z, double[:, ::1] out,
    ) except -1 nogil:
        cdef Py_ssize_t n = self.states, first = 0, most = 0, lanes, steps, i, k
        cdef double *tally = z + (n + self.actions) * LANES
        cdef double *scratch = tally + TALLY_ROWS * LANES
        cdef double work = 0
        while first < starts.shape[0]:
            lanes = self.start(z, starts, first)
            steps = self.forward(law, z, 0, horizon, radius, tally, scratch)
            if self.target != NULL:
                self.add_terminal_cost(z, tally, scratch)
            for k in range(lanes):
                out[first + k, n] = tally[COST * LANES + k]
                out[first + k, n + 1] = tally[SIDE * LANES + k]
                for i in range(n):
                    out[first + k, i] = z[i * LANES + k]
            first, most = first + lanes, max(most, steps)
            breathe(&work, steps * (self.dynamics.terms + 2 * law.scratch_size))
        return most


cdef inline bint is_over(
    Rollout self, const double *z, const double *weight, double radius
) noexcept nogil:
    cdef int i, k
    for k in range(LANES):
        if weight[k] != 0:
            if self.target == NULL:
                return False
            for i in range(self.states):
                if fabs(z[i * LANES + k] - self.target[i]) > radius:
                    return False
    return True


cdef int breathe(double *work, double more) except -1 nogil:
    work[0] += more
    if work[0] > BREATH:
        work[0] = 0
        with gil:
            PyErr_CheckSignals()
    return 0


cdef void project(Polynomials ties, double *x, double *slope, double *scratch) noexcept nogil:
    """One Newton step towards each equation. Given a `slope`, take that back over the step."""
    cdef int n = ties.inputs, tie, i, k
    cdef double *error
    cdef double *moved = x if slope == NULL else slope
    cdef double size[LANES]
    for tie in range(ties.outputs // (n + 1)):
        evaluate(ties, x, scratch, scratch + ties.outputs * LANES)
        error = scratch + tie * (n + 1) * LANES
        if slope != NULL:
            clear(error, 1)
            for i in range(n):
                add_product(error, error + (i + 1) * LANES, slope + i * LANES)
        for k in range(LANES):
            size[k] = 1e-12
        for i in range(1, n + 1):
            for k in range(LANES):
                size[k] += error[i * LANES + k] * error[i * LANES + k]
        for k in range(LANES):
            size[k] = error[k] / size[k]
        for i in range(n):
            for k in range(LANES):
                moved[i * LANES + k] -= size[k] * error[(i + 1) * LANES + k]
