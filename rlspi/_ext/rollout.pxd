from rlspi._ext.arrays cimport Arena
from rlspi._ext.law cimport Law
from rlspi._ext.poly cimport Polynomials
from rlspi._ext.simd cimport LANES, vector

# The rows of a tally: the cost so far, the weight of the next cost, which is 0 once the run has
# left the limits, and the side by which it did.
cdef enum:
    COST, WEIGHT, SIDE, TALLY_ROWS

cdef class Rollout:
    cdef Arena arena
    cdef Polynomials dynamics, ties
    cdef int states, actions
    cdef Py_ssize_t scratch_size
    cdef double discount, floor
    cdef double *low
    cdef double *high
    cdef double *exits
    cdef double *target
    cdef double *value

    cdef void advance(self, double *z, double *tally, double *scratch) noexcept nogil
    cdef int start(self, double *z, const double[:, :] starts, Py_ssize_t first) noexcept nogil
    cdef Py_ssize_t forward(
        self, Law law, double *z, Py_ssize_t stride, Py_ssize_t horizon, double radius,
        double *tally, double *scratch,
    ) except -1 nogil
    cdef void add_terminal_cost(self, const double *z, double *tally, double *slope) noexcept nogil
    cdef int run_blocks(
        self, Law law, const double[:, :] starts, Py_ssize_t horizon, double radius,
        double *z, double[:, ::1] out,
    ) except -1 nogil

cdef int breathe(double *work, double more) except -1 nogil
cdef void project(Polynomials ties, double *x, double *slope, double *scratch) noexcept nogil


cdef inline void evaluate(
    Polynomials polynomials, const double *z, double *out, double *scratch
) noexcept nogil:
    polynomials.fill(z, scratch)
    vector.combine(&polynomials.plan, scratch, polynomials.weights, out, LANES)


cdef inline void pull_back(
    Polynomials jacobian, const double *z, const double *later, double *q, double *rows,
    double *scratch,
) noexcept nogil:
    """q = later' J, for the Jacobian J of the dynamics at the block z. `rows` takes J."""
    cdef Py_ssize_t d = jacobian.inputs, i, j, k
    cdef const int *start = jacobian.plan.start
    cdef double total[LANES]
    evaluate(jacobian, z, rows, scratch)
    for j in range(d):
        for k in range(LANES):
            total[k] = 0
        for i in range(jacobian.outputs // d):
            if start[i * d + j] < start[i * d + j + 1]:
                for k in range(LANES):
                    total[k] += later[i * LANES + k] * rows[(i * d + j) * LANES + k]
        for k in range(LANES):
            q[j * LANES + k] = total[k]
