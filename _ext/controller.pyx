"""The tracking laws' kernels: for one real loop, and in closed loop on a model."""

cimport numpy as cnp

from rlspi._ext.arrays cimport Arena, copy, new_vector, read_finite, read_vector, try_vector
from rlspi._ext.poly cimport Polynomials

import numpy as np

from rlspi._validation import as_one_or_rows

cnp.import_array()

ctypedef double real

include "rlspi/_ext/scalars.pxi"
include "rlspi/_ext/sparse.pxi"
include "rlspi/_ext/model.pxi"
include "rlspi/_ext/observer.pxi"
include "rlspi/_ext/plan.pxi"
include "rlspi/_ext/planner.pxi"
include "rlspi/_ext/scheduled.pxi"

# As `task.MAX_VARIABLES`, and as many rows of those as a C int can count.
cdef enum:
    MOST_SIGNALS = 60
    MOST_ROWS = 10_000_000

N_UNITS = UNITS


def sparse_fields(Polynomials f not None):
    """The fields of the `Sparse` that is the same map."""
    return {
        "inputs": f.inputs, "ramps": f.ramps, "size": f.plan.size, "outputs": f.outputs,
        "left": integers(f.plan.left, f.plan.size), "right": integers(f.plan.right, f.plan.size),
        "start": integers(f.plan.start, f.outputs + 1), "index": integers(f.plan.index, f.terms),
        "knots": new_vector(f.knots, 3 * f.ramps), "weights": new_vector(f.weights, f.terms),
    }


cdef integers(const int *values, int size):
    return np.array([values[i] for i in range(size)], np.intc)


cdef int fill(Sparse *f, dict fields, Arena arena) except -1:
    f.inputs, f.ramps = fields["inputs"], fields["ramps"]
    f.size, f.outputs = fields["size"], fields["outputs"]
    f.left, f.right = arena.ints(fields["left"]), arena.ints(fields["right"])
    f.start, f.index = arena.ints(fields["start"]), arena.ints(fields["index"])
    f.knots, f.weights = arena.floats(fields["knots"]), arena.floats(fields["weights"])
    return 0


cdef class PlantKernel:
    """A `Model`, from its fields by name. It never changes, so threads may share it."""

    cdef Arena arena
    cdef Observer observer

    def __init__(self, dict f):
        cdef Model *g = &self.observer.model
        cdef Arena a = Arena()
        self.arena = a
        g.n, g.p, g.k, g.m, g.q = f["n"], f["p"], f["k"], f["m"], f["q"]
        g.buffers, g.table, g.farthest = f["buffers"], f["table"], f["farthest"]
        fill(&g.change, f["change"], a)
        if "jacobian" in f:
            fill(&g.jacobian, f["jacobian"], a)
        g.newest, g.delayed = a.ints(f["newest"]), a.ints(f["delayed"])
        g.reach, g.outside = a.floats(f["reach"]), a.floats(f["outside"])
        g.on_actions, g.on_states = a.floats(f["on_actions"]), a.floats(f["on_states"])


cdef class TrackingKernel(PlantKernel):
    """An `Observer`. A subclass adds the law."""

    cdef readonly int memory_size, work_size

    def __init__(self, dict f):
        super().__init__(f["model"])
        cdef Observer *o = &self.observer
        cdef Arena a = self.arena
        o.newton, o.most_missing = f["newton"], f["most_missing"]
        o.damping, o.branch, o.unrest = f["damping"], f["branch"], f["unrest"]
        o.centre, o.unit = a.floats(f["centre"]), a.floats(f["unit"])
        o.usual, o.noise = a.floats(f["usual"]), a.floats(f["noise"])
        o.process_noise, o.covariance = a.floats(f["process_noise"]), a.floats(f["covariance"])
        o.periods, o.turns = a.floats(f["periods"]), a.floats(f["turns"])
        o.bounds, o.user_bounds = a.floats(f["bounds"]), a.floats(f["user_bounds"])
        o.most, o.allowed = a.floats(f["most"]), a.floats(f["allowed"])

    cdef int step(
        self, double *memory, const double *y, const Ahead *ahead, double *u, double *work
    ) noexcept nogil:
        return STEP_BAD_INPUT

    def simulate(
        self, PlantKernel plant not None, const double[::1] rest, const double[:, ::1] asked,
        const double[:, ::1] added, const double[:, ::1] noise,
    ):
        """The true outputs and the actions of a closed loop on `plant`, of any order and delays.

        It starts from `rest`, the plant's state and its inputs. `added` has a load on each action,
        and then the measured disturbances. Those are scaled. `asked` has the set points or, with
        none, the low and the high limits, in the user's units.
        """
        cdef const Observer *o = &self.observer
        cdef const Model *g = &plant.observer.model
        cdef Py_ssize_t n = g.n, p = g.p, m = g.m, inputs = m + g.q, t, i, j
        cdef double[:, ::1] out = np.empty((len(asked), p + m))
        cdef Arena arena = Arena()
        cdef double *work = arena.zeros(max(self.work_size, matrix_at(g, 0)))
        cdef double *memory = arena.zeros(self.memory_size)
        cdef double *x = arena.zeros(n + p + g.buffers)
        cdef double *user = arena.zeros(p + inputs)
        cdef double *buffers = x + n + p
        cdef Ahead ahead
        ahead.disturbances, ahead.prices = Rows(user + p + m, 1), Rows(NULL, 0)
        with nogil:
            copy(x, &rest[0], n)
            for j in range(inputs):
                user[p + j] = o.centre[p + j] + o.unit[p + j] * rest[n + j]
                for i in range(g.newest[j], g.delayed[j] + 1):
                    buffers[i] = rest[n + j]
            start_controller(o, memory, self.memory_size, user + p)
            for t in range(out.shape[0]):
                for i in range(p):
                    out[t, i] = x[i]
                    user[i] = wrapped(x[i] + noise[t, i], o.periods[i])
                    user[i] = o.centre[i] + o.unit[i] * user[i]
                for j in range(m, inputs):
                    user[p + j] = o.centre[p + j] + o.unit[p + j] * added[t, j]
                ahead.set_points, ahead.low = Rows(&asked[t, 0], 1), Rows(&asked[t, 0], g.k == 0)
                ahead.high = Rows(&asked[t, 0 if g.k else p], g.k == 0)
                self.step(memory, user, &ahead, user + p, work)
                shift(g, buffers)
                for j in range(inputs):
                    buffers[g.newest[j]] = to_scaled(o, p + j, user[p + j])
                for j in range(m):
                    out[t, p + j] = buffers[g.newest[j]]
                    buffers[g.newest[j]] += added[t, j]
                advance(g, x, predict(g, x, work), x)
        return np.split(np.asarray(out), [p], 1)


cdef class PlannerKernel(TrackingKernel):
    cdef Planner planner

    def __init__(self, dict observer, dict f):
        super().__init__(observer)
        cdef Planner *c = &self.planner
        cdef Arena a = self.arena
        cdef int at[5]
        c.horizon, c.shortest, c.lead, c.lag = f["horizon"], f["shortest"], f["lead"], f["lag"]
        c.sweeps, c.trials = f["sweeps"], f["trials"]
        c.settled, c.shrink = f["settled"], f["shrink"]
        c.tolerance, c.agreement, c.slight = f["tolerance"], f["agreement"], f["slight"]
        c.observer, c.settling, c.has_economy = self.observer, f["settling"], f["has_economy"]
        c.errors, c.moves, c.pull = a.floats(f["errors"]), a.floats(f["moves"]), a.floats(f["pull"])
        c.limits, c.penalties = a.floats(f["limits"]), a.floats(f["penalties"])
        c.rounding, c.back_off = a.floats(f["rounding"]), a.floats(f["back_off"])
        c.slack, c.spans = a.floats(f["slack"]), a.floats(f["spans"])
        c.prices, c.price_weights = a.floats(f["prices"]), a.floats(f["price_weights"])
        c.value, c.gain, c.travel = a.floats(f["value"]), a.floats(f["gain"]), a.floats(f["travel"])
        c.clearance = a.floats(f["clearance"])
        self.memory_size = planner_memory(c)
        self.work_size = lay_out(c, at)

    cdef int step(
        self, double *memory, const double *y, const Ahead *ahead, double *u, double *work
    ) noexcept nogil:
        return step_planner(&self.planner, memory, y, ahead, u, work)

    def actions(self, const double[:, ::1] estimates, const double[:, ::1] asked):
        """The scaled actions of a first plan from each estimate, with the actions' home and the
        disturbances at 0. `asked` is as for `simulate`."""
        cdef const Model *g = &self.observer.model
        cdef double[:, ::1] out = np.empty((len(estimates), g.m))
        cdef Arena arena = Arena()
        cdef double *work = arena.zeros(self.work_size)
        cdef double *memory = arena.zeros(self.memory_size)
        cdef Py_ssize_t t, j
        cdef Ahead ahead
        ahead.disturbances, ahead.prices = Rows(self.observer.centre + g.p + g.m, 1), Rows(NULL, 0)
        for t in range(out.shape[0]):
            copy(memory + ESTIMATE, &estimates[t, 0], estimates.shape[1])
            memory[own_memory_at(g) + PLANNED] = 1
            ahead.set_points, ahead.low = Rows(&asked[t, 0], 1), Rows(&asked[t, 0], g.k == 0)
            ahead.high = Rows(&asked[t, 0 if g.k else g.p], g.k == 0)
            plan_action(&self.planner, memory, &ahead, work)
            for j in range(g.m):
                out[t, j] = memory[ESTIMATE + g.n + g.p + g.newest[j]]
        return np.asarray(out)


cdef class ScheduledKernel(TrackingKernel):
    cdef Scheduled scheduled

    def __init__(self, dict observer, dict f):
        super().__init__(observer)
        cdef Scheduled *c = &self.scheduled
        cdef Arena a = self.arena
        c.gains, c.steady, c.horizon = f["gains"], f["steady"], f["horizon"]
        c.observer, c.halvings, c.sweeps = self.observer, f["halvings"], f["sweeps"]
        fill(&c.signals, f["signals"], a)
        c.first, c.second = a.floats(f["first"]), a.floats(f["second"])
        c.limits, c.steady_of = a.floats(f["limits"]), a.ints(f["steady_of"])
        c.steady_bounds, c.steady_drift = a.floats(f["steady_bounds"]), a.floats(f["steady_drift"])
        c.steady_slope, c.steady_pull = a.floats(f["steady_slope"]), a.floats(f["steady_pull"])
        self.memory_size = own_memory_at(&self.observer.model)
        self.work_size = own_part_at(&self.observer.model, PARTS)

    cdef int step(
        self, double *memory, const double *y, const Ahead *ahead, double *u, double *work
    ) noexcept nogil:
        return step_scheduled(&self.scheduled, memory, y, ahead, u, work)


cdef object read_rows(value, Rows *rows, double *room, int width, str name):
    """One row goes to `room`. More stay where they are, for as long as the result is kept."""
    cdef cnp.ndarray array
    if try_vector(() if value is None else value, room, width):
        rows[0] = Rows(room, 1)
        return None
    if not (
        cnp.PyArray_CheckExact(value)
        and cnp.PyArray_NDIM(value) == 2
        and cnp.PyArray_DIM(value, 1) == width
        and cnp.PyArray_TYPE(value) == cnp.NPY_DOUBLE
        and cnp.PyArray_ISCARRAY_RO(value)
    ):
        value = as_one_or_rows(value, width, name)[0]
    array = value
    if not 0 < cnp.PyArray_DIM(array, 0) <= MOST_ROWS:
        raise ValueError(f"{name} must have 1 to {MOST_ROWS:,} rows, got {len(array):,}")
    rows[0] = Rows(<double *>cnp.PyArray_DATA(array), cnp.PyArray_DIM(array, 0))
    return array


cdef class Stepper:
    """The base of `Controller`, which reaches the kernel with no Python frame between.

    The GIL is held throughout a step, so that steps from several threads are taken in turn.
    """

    cdef TrackingKernel kernel
    cdef Arena arena
    cdef double *state
    cdef double *work
    cdef readonly int _status

    def __init__(self, TrackingKernel kernel not None, u_now):
        self.arena = Arena()
        self.state = self.arena.zeros(kernel.memory_size, "memory")
        self.work = self.arena.zeros(kernel.work_size)
        cdef double *u = self.arena.zeros(kernel.observer.model.m)
        read_finite(u_now, u, kernel.observer.model.m, "u_now")
        if start_controller(&kernel.observer, self.state, kernel.memory_size, u) != STEP_OK:
            raise ValueError(f"u_now is {u_now}, which is far outside action_bounds")
        self.kernel = kernel

    @property
    def _memory(self):
        return self.arena.saved["memory"]

    @property
    def _steered(self):
        cdef const Model *g = &self.kernel.observer.model
        return new_vector(self.state + steered_at(g), g.k)

    @property
    def missing(self):
        """How many steps in a row have lacked a reading."""
        return int(self.state[MISSING]) if self.kernel is not None else 0

    def __call__(self, y, set_point, disturbances=(), applied=None, *, limits=None, prices=None):
        if self.kernel is None:
            raise TypeError("Get a controller from policy.start(u_now)")
        cdef const Observer *o = &self.kernel.observer
        cdef const Model *g = &o.model
        cdef cnp.ndarray action = new_vector(NULL, g.m)
        cdef double *u = <double *>cnp.PyArray_DATA(action)
        cdef double *newest = self.state + ESTIMATE + g.n + g.p
        # Converting an argument may let another thread in, so each call has its own copy.
        cdef double room[7][MOST_SIGNALS]
        cdef Ahead ahead
        cdef int j, status
        ahead.low = ahead.high = ahead.prices = Rows(NULL, 0)
        read_vector(y, room[0], g.p, "y")
        try:
            _targets = read_rows(set_point, &ahead.set_points, room[1], g.k, "set_point")
            _forecast = read_rows(disturbances, &ahead.disturbances, room[2], g.q, "disturbances")
            if limits is not None:
                low, high = limits
                _low = read_rows(low, &ahead.low, room[3], g.p, "limits")
                _high = read_rows(high, &ahead.high, room[4], g.p, "limits")
            if prices is not None:
                _tariff = read_rows(prices, &ahead.prices, room[5], g.m, "prices")
        except (TypeError, ValueError):
            self._refuse(set_point, disturbances, limits, prices)
            raise
        if applied is not None:
            read_finite(applied, u, g.m, "applied")
        for j in range(g.m):
            room[6][j] = newest[g.newest[j]]
        if applied is not None and overrule(o, self.state, u) != STEP_OK:
            raise ValueError(f"applied is {applied}, which is far outside action_bounds")
        status = self.kernel.step(self.state, room[0], &ahead, u, self.work)
        if status == STEP_BAD_INPUT:
            for j in range(g.m):
                newest[g.newest[j]] = room[6][j]
            self._refuse(set_point, disturbances, limits, prices)
            raise ValueError("The rows ahead are far outside the task's bounds")
        self._status = status
        if status == STEP_COASTING or status == STEP_BLIND:
            self._report()
        return action
