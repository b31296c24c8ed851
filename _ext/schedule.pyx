"""The gradient of a tracking cost in the weights that schedule the gain, on a block of runs.

The law is `act` of controller.pxi, with the state and the loads known. The objective is the mean of
asinh(cost / unit), so that small steps count too, and none that nearly diverges swamps the rest.
"""

from libc.math cimport asinh, fabs, sqrt

from rlspi._ext.arrays cimport Arena, copy
from rlspi._ext.matrix cimport Matrix, add, add_product, clear
from rlspi._ext.poly cimport Polynomials
from rlspi._ext.simd cimport LANES, clip, vector

import numpy as np

N_LANES = LANES


cdef class Schedule:
    """`fields` are the `Law`'s, and `signals` its matrix on (1, x, lines, change, set point).

    A step costs the weighted squares of the errors, of the moves and of how far each output is past
    `walls`. A run has diverged if it meets the box `escape`. Slopes are capped at `steepest`.
    """

    cdef Arena arena
    cdef Polynomials change, jacobian
    cdef Matrix signals, first, second
    cdef Py_ssize_t n, p, k, m, size, line, gains, inputs, units, horizon, stride
    # Where each quantity is in the record of a step, in doubles.
    cdef Py_ssize_t at_signals, at_units, at_gains, at_moves, at_slopes
    cdef const int[::1] newest, felt
    cdef const double[:, ::1] reach, outside, bounds, walls, escape
    cdef const double[::1] most, error_weights, move_weights, wall_weights
    cdef double unit, steepest
    cdef double *path
    cdef double *raw
    cdef double *later
    cdef double *pulls
    cdef double *inside
    cdef double *rows
    cdef double *more
    cdef double *table

    def __init__(
        self, dict fields, Polynomials change, Polynomials jacobian, signals, costs, walls, escape,
        Py_ssize_t horizon, double unit, double steepest,
    ):
        self.arena, self.change, self.jacobian = Arena(), change, jacobian
        self.n, self.p, self.k, self.m = (fields[name] for name in "npkm")
        self.size, self.line, self.gains = change.inputs, fields["line"], fields["gains"]
        self.inputs, self.units = fields["first"].shape
        self.newest, self.felt, self.most = fields["newest"], fields["felt"], fields["most"]
        self.reach, self.outside, self.bounds = fields["reach"], fields["outside"], fields["bounds"]
        self.error_weights, self.move_weights, self.wall_weights = costs
        self.walls, self.escape = walls, escape
        self.horizon, self.unit, self.steepest = horizon, unit, steepest
        self.signals = Matrix(signals != 0)
        self.signals.set(signals[signals != 0])
        self.first = Matrix(np.ones((self.units, self.inputs), bool))
        self.second = Matrix(np.ones((self.m * self.gains, self.units), bool))
        self.at_signals = 2 * self.size * LANES
        self.at_units = self.at_signals + self.inputs * LANES
        self.at_gains = self.at_units + self.units * LANES
        self.at_moves = self.at_gains + self.m * self.gains * LANES
        self.at_slopes = self.at_moves + 3 * self.m * LANES
        self.stride = self.at_slopes + self.p * LANES
        self.path = self.arena.zeros(horizon * self.stride)
        self.raw, self.later = self.block(signals.shape[1]), self.block(signals.shape[1])
        self.pulls, self.inside = self.block(self.inputs), self.block(self.size)
        longest = max(jacobian.outputs, self.m * self.gains, self.units, *signals.shape)
        self.rows, self.more = self.block(longest), self.block(longest)
        self.table = self.block(max(change.scratch_size, jacobian.scratch_size))

    cdef double *block(self, Py_ssize_t rows) except NULL:
        return self.arena.zeros(rows * LANES)

    def __call__(
        self, const double[::1] first, const double[::1] second, double[:, ::1] state,
        const double[:, ::1] set_points, const double[:, ::1] loads, double[::1] gradient=None,
    ):
        """The objective, each step's mean cost, and which runs diverged.

        `state` has the rows (x, lines), and is moved on to the runs' ends. `first` has a row for
        each unit. The gradient in both sets of weights is added to `gradient`.
        """
        cdef double[::1] steps = np.zeros(self.horizon), diverged = np.zeros(LANES)
        cdef Py_ssize_t rows = self.n + self.line, t, i
        cdef double objective = 0, relative
        cdef double costs[LANES]
        cdef double now[LANES]
        cdef double share[LANES]
        cdef bint wants_gradient = gradient is not None
        self.first.set(first)
        self.second.set(second)
        with nogil:
            for i in range(LANES):
                self.raw[i], costs[i] = 1, 0
            copy(self.raw + LANES, &state[0, 0], rows * LANES)
            copy(self.raw + (1 + rows + self.n) * LANES, &set_points[0, 0], self.k * LANES)
            for t in range(self.horizon):
                clear(now, 1)
                self.act(self.path + t * self.stride, &loads[0, 0], now)
                self.advance(self.path + t * self.stride, &loads[0, 0], now, &diverged[0])
                for i in range(LANES):
                    costs[i] += now[i]
                    steps[t] += now[i] * (diverged[i] == 0) / LANES
            copy(&state[0, 0], self.raw + LANES, rows * LANES)
            for i in range(LANES):
                relative = costs[i] / self.unit
                objective += asinh(relative) / LANES
                share[i] = (diverged[i] == 0) / (LANES * self.unit * sqrt(1 + relative * relative))
            if wants_gradient:
                clear(self.later, 1 + rows)
                for t in range(self.horizon - 1, -1, -1):
                    self.retrace(self.path + t * self.stride, share, &gradient[0])
        return objective, np.asarray(steps), np.asarray(diverged) != 0

    cdef bint confine(self, const double *z) noexcept nogil:
        """Clip the variables to the model's reach, and say whether any was beyond it."""
        cdef Py_ssize_t j, i
        cdef double low, high
        cdef double moved[LANES]
        cdef double *inside = self.inside
        clear(moved, 1)
        for j in range(self.size):
            low, high = self.reach[0, j], self.reach[1, j]
            for i in range(LANES):
                inside[j * LANES + i] = clip(z[j * LANES + i], low, high)
                moved[i] += fabs(inside[j * LANES + i] - z[j * LANES + i])
        for i in range(LANES):
            if moved[i] != 0:
                return True
        return False

    cdef void predict(self, double *z, const double *loads, double *change) noexcept nogil:
        cdef Py_ssize_t n = self.n, j, s, i
        cdef double slope
        copy(z, self.raw + LANES, n * LANES)
        for j in range(self.size - n):
            copy(z + (n + j) * LANES, self.raw + (1 + n + self.felt[j]) * LANES, LANES)
        add(z + n * LANES, loads, self.size - n)
        cdef bint is_beyond = self.confine(z)
        self.change.fill(self.inside, self.table)
        vector.combine(&self.change.plan, self.table, self.change.weights, change, LANES)
        for j in range(self.size if is_beyond else 0):
            for s in range(n):
                slope = self.outside[s, j]
                for i in range(LANES):
                    change[s * LANES + i] += slope * (z[j * LANES + i] - self.inside[j * LANES + i])

    cdef void act(self, double *record, const double *loads, double *cost) noexcept nogil:
        cdef Py_ssize_t n = self.n, j, g, i
        cdef double *line = self.raw + (1 + n) * LANES
        cdef double *signals = record + self.at_signals
        cdef double *units = record + self.at_units
        cdef double *gains = record + self.at_gains
        cdef double *move
        cdef double *action
        cdef double most, low, high, weight, wanted, allowed
        for j in range(self.m):
            for g in range(self.felt[j], self.newest[j], -1):
                copy(line + g * LANES, line + (g - 1) * LANES, LANES)
        self.predict(record, loads, line + self.line * LANES)
        self.signals.times(self.raw, signals)
        self.first.times(signals, units)
        for i in range((self.units - 1) * LANES):
            units[i] /= 1 + fabs(units[i])
        for i in range((self.units - 1) * LANES, self.units * LANES):
            units[i] = 1
        self.second.times(units, gains)
        for j in range(self.m):
            # The move, whether it was the law's own, and whether the action is off its bounds.
            move, action = record + self.at_moves + 3 * j * LANES, line + self.newest[j] * LANES
            most, low, high = self.most[j], self.bounds[0, j], self.bounds[1, j]
            weight = self.move_weights[j]
            clear(move, 1)
            for g in range(self.gains):
                add_product(move, gains + (j * self.gains + g) * LANES, signals + g * LANES)
            for i in range(LANES):
                wanted = action[i] + clip(move[i], -most, most)
                allowed = clip(wanted, low, high)
                move[2 * LANES + i] = 1 if allowed == wanted else 0
                move[LANES + i] = move[2 * LANES + i] if fabs(move[i]) < most else 0
                move[i], action[i] = allowed - action[i], allowed
                cost[i] += weight * move[i] * move[i]

    cdef void advance(
        self, double *record, const double *loads, double *cost, double *diverged
    ) noexcept nogil:
        cdef Py_ssize_t n = self.n, s, i
        cdef double *x
        cdef double *slope
        cdef const double *target
        cdef double low, high, weight, value
        self.predict(record + self.size * LANES, loads, self.rows)
        for s in range(n):
            x, low, high = self.raw + (1 + s) * LANES, self.escape[0, s], self.escape[1, s]
            for i in range(LANES):
                value = x[i] + self.rows[s * LANES + i]
                x[i] = clip(value, low, high)
                diverged[i] += fabs(x[i] - value)
        for s in range(self.p):
            x, slope = self.raw + (1 + s) * LANES, record + self.at_slopes + s * LANES
            low, high, weight = self.walls[0, s], self.walls[1, s], self.wall_weights[s]
            for i in range(LANES):
                value = x[i] - clip(x[i], low, high)
                slope[i] = 2 * weight * value
                cost[i] += weight * value * value
            if s < self.k:
                target, weight = x + (2 * n + self.line) * LANES, self.error_weights[s]
                for i in range(LANES):
                    value = x[i] - target[i]
                    slope[i] += 2 * weight * value
                    cost[i] += weight * value * value

    cdef void through_model(self, const double *z, const double *pull) noexcept nogil:
        """Add to `later` what a pull on the change of state does to the state and the lines."""
        cdef Py_ssize_t n = self.n, j, s, i
        cdef double *row
        cdef double slope
        cdef bint is_beyond = self.confine(z)
        self.jacobian.fill(self.inside, self.table)
        vector.combine(&self.jacobian.plan, self.table, self.jacobian.weights, self.rows, LANES)
        for j in range(n + self.m):
            for s in range(n):
                row, slope = self.rows + (s * self.size + j) * LANES, self.outside[s, j]
                for i in range(LANES if is_beyond else 0):
                    row[i] = row[i] if z[j * LANES + i] == self.inside[j * LANES + i] else slope
                add_product(
                    self.later + (1 + (j if j < n else n + self.felt[j - n])) * LANES, row,
                    pull + s * LANES,
                )

    cdef void retrace(self, double *record, const double *share, double *gradient) noexcept nogil:
        """Take `later`, the slopes of the cost to go in (1, x, lines), back over one step."""
        cdef Py_ssize_t n = self.n, j, g, i
        cdef double *line = self.later + (1 + n) * LANES
        cdef double *signals = record + self.at_signals
        cdef double *units = record + self.at_units
        cdef double *move
        cdef double *action
        cdef double weight, own, steepest = self.steepest
        cdef double pull[LANES]
        for j in range(self.p):
            add_product(self.later + (1 + j) * LANES, record + self.at_slopes + j * LANES, share)
        for i in range(LANES, (1 + n + self.line) * LANES):
            self.later[i] = clip(self.later[i], -steepest, steepest)
        copy(self.more, self.later + LANES, n * LANES)
        self.through_model(record + self.size * LANES, self.more)
        clear(self.pulls, self.inputs)
        for j in range(self.m):
            move, action = record + self.at_moves + 3 * j * LANES, line + self.newest[j] * LANES
            weight = 2 * self.move_weights[j]
            for i in range(LANES):
                own = weight * move[i] * share[i]
                pull[i] = (action[i] + own) * move[LANES + i]
                action[i] = (action[i] + own) * move[2 * LANES + i] - own
            for g in range(self.gains):
                for i in range(LANES):
                    self.rows[(j * self.gains + g) * LANES + i] = pull[i] * signals[g * LANES + i]
                add_product(
                    self.pulls + g * LANES, record + self.at_gains + (j * self.gains + g) * LANES,
                    pull,
                )
        vector.dots(&self.second.plan, units, self.rows, self.raw, gradient + self.first.count)
        self.second.back(self.rows, self.more)
        for i in range(self.units * LANES):
            self.more[i] *= (1 - fabs(units[i])) * (1 - fabs(units[i]))
        vector.dots(&self.first.plan, signals, self.more, self.raw, gradient)
        self.first.back(self.more, self.rows)
        add(self.pulls, self.rows, self.inputs)
        self.signals.back(self.pulls, self.more)
        add(self.later, self.more, 1 + n + self.line)
        self.through_model(record, self.more + (1 + n + self.line) * LANES)
        for j in range(self.m):
            for g in range(self.newest[j], self.felt[j]):
                add(line + g * LANES, line + (g + 1) * LANES, 1)
                clear(line + (g + 1) * LANES, 1)
