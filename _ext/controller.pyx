"""The tracking controller of controller.pxi: for one real loop, and in closed loop on a model."""

cimport numpy as cnp

from rlspi._ext.arrays cimport Arena, new_vector, read_finite, read_vector
from rlspi._ext.poly cimport Polynomials

import numpy as np

cnp.import_array()

ctypedef double real

include "rlspi/_ext/scalars.pxi"
include "rlspi/_ext/sparse.pxi"
include "rlspi/_ext/controller.pxi"

# As `task.MAX_VARIABLES`.
cdef enum:
    MOST_SIGNALS = 60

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
    """A `Law`'s model, from its fields by name. It never changes, so threads may share it."""

    cdef Arena arena
    cdef Law law

    def __init__(self, dict f):
        cdef Law *c = &self.law
        cdef Arena a = Arena()
        self.arena = a
        c.n, c.p, c.k, c.m, c.q, c.line = f["n"], f["p"], f["k"], f["m"], f["q"], f["line"]
        c.table, c.farthest = f["table"], f["farthest"]
        fill(&c.change, f["change"], a)
        c.newest, c.felt = a.ints(f["newest"]), a.ints(f["felt"])
        c.reach, c.outside = a.floats(f["reach"]), a.floats(f["outside"])
        c.on_actions, c.on_states = a.floats(f["on_actions"]), a.floats(f["on_states"])


cdef class TrackingKernel(PlantKernel):
    """A whole `Law`."""

    cdef readonly int memory_size, work_size

    def __init__(self, dict f):
        super().__init__(f)
        cdef Law *c = &self.law
        cdef Arena a = self.arena
        c.gains, c.steady, c.horizon = f["gains"], f["steady"], f["horizon"]
        c.halvings, c.sweeps, c.newton = f["halvings"], f["sweeps"], f["newton"]
        c.most_missing, c.damping = f["most_missing"], f["damping"]
        fill(&c.jacobian, f["jacobian"], a)
        fill(&c.signals, f["signals"], a)
        c.centre, c.unit = a.floats(f["centre"]), a.floats(f["unit"])
        c.usual, c.noise = a.floats(f["usual"]), a.floats(f["noise"])
        c.wander, c.spread = a.floats(f["wander"]), a.floats(f["spread"])
        c.first, c.second = a.floats(f["first"]), a.floats(f["second"])
        c.bounds, c.user_bounds = a.floats(f["bounds"]), a.floats(f["user_bounds"])
        c.most, c.limits = a.floats(f["most"]), a.floats(f["limits"])
        c.allowed, c.steady_of = a.floats(f["allowed"]), a.ints(f["steady_of"])
        c.steady_bounds, c.steady_drift = a.floats(f["steady_bounds"]), a.floats(f["steady_drift"])
        c.steady_slope, c.steady_pull = a.floats(f["steady_slope"]), a.floats(f["steady_pull"])
        self.memory_size = memory_size(c)
        self.work_size = matrix_at(c, 3)

    def simulate(
        self, PlantKernel plant not None, const double[::1] rest,
        const double[:, ::1] set_points, const double[:, ::1] added, const double[:, ::1] noise,
    ):
        """The true outputs and the actions of a closed loop on `plant`, of any order and dead
        times.

        It starts from `rest`, the plant's state and its inputs. `added` has a load on each action,
        and then the measured disturbances. All are scaled.
        """
        cdef const Law *c = &self.law
        cdef const Law *g = &plant.law
        cdef Py_ssize_t n = g.n, p = c.p, k = c.k, m = c.m, inputs = m + c.q, t, i, j
        cdef double[:, ::1] out = np.empty((len(set_points), p + m))
        cdef Arena arena = Arena()
        cdef double *work = arena.zeros(max(self.work_size, matrix_at(g, 0)))
        cdef double *memory = arena.zeros(self.memory_size)
        cdef double *x = arena.zeros(n + p + g.line)
        cdef double *user = arena.zeros(p + inputs + k)
        cdef double *line = x + n + p
        with nogil:
            for i in range(n):
                x[i] = rest[i]
            for j in range(inputs):
                user[p + j] = c.centre[p + j] + c.unit[p + j] * rest[n + j]
                for i in range(g.newest[j], g.felt[j] + 1):
                    line[i] = rest[n + j]
            start_controller(c, memory, user + p)
            for t in range(out.shape[0]):
                for i in range(p):
                    out[t, i], user[i] = x[i], c.centre[i] + c.unit[i] * (x[i] + noise[t, i])
                for i in range(k):
                    user[p + inputs + i] = c.centre[i] + c.unit[i] * set_points[t, i]
                for j in range(m, inputs):
                    user[p + j] = c.centre[p + j] + c.unit[p + j] * added[t, j]
                step_controller(c, memory, user, user + p + inputs, user + p + m, user + p, work)
                shift(g, line)
                for j in range(inputs):
                    line[g.newest[j]] = to_scaled(c, p + j, user[p + j])
                for j in range(m):
                    out[t, p + j] = line[g.newest[j]]
                    line[g.newest[j]] += added[t, j]
                advance(g, x, predict(g, x, work))
        return np.split(np.asarray(out), [p], 1)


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
        cdef double *u = self.arena.zeros(kernel.law.m)
        read_finite(u_now, u, kernel.law.m, "u_now")
        if start_controller(&kernel.law, self.state, u) != STEP_OK:
            raise ValueError(f"u_now is {u_now}, which is far outside action_bounds")
        self.kernel = kernel

    @property
    def _memory(self):
        return self.arena.saved["memory"]

    @property
    def _governed(self):
        cdef const Law *c = &self.kernel.law
        return new_vector(self.state + ESTIMATE + c.n + c.p + c.line, c.k)

    @property
    def missing(self):
        """How many steps in a row have lacked a reading."""
        return int(self.state[MISSING]) if self.kernel is not None else 0

    def __call__(self, y, set_point, disturbances=(), applied=None):
        if self.kernel is None:
            raise TypeError("Get a controller from policy.start(u_now)")
        cdef const Law *c = &self.kernel.law
        cdef cnp.ndarray action = new_vector(NULL, c.m)
        cdef double *u = <double *>cnp.PyArray_DATA(action)
        # Converting an argument may let another thread in, so each call has its own copy.
        cdef double given[2 * MOST_SIGNALS]
        read_vector(y, given, c.p, "y")
        read_finite(set_point, given + c.p, c.k, "set_point")
        if c.q or disturbances is not None:
            read_vector(disturbances, given + c.p + c.k, c.q, "disturbances")
        if applied is not None:
            read_finite(applied, u, c.m, "applied")
            if overrule(c, self.state, u) != STEP_OK:
                raise ValueError(f"applied is {applied}, which is far outside action_bounds")
        self._status = step_controller(
            c, self.state, given, given + c.p, given + c.p + c.k, u, self.work
        )
        if self._status != STEP_OK:
            self._report()
        return action
