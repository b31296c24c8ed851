from rlspi._ext.arrays cimport Arena

cdef enum:
    NONE, TRIPPED, RAN_AWAY, OSCILLATES, OFFSET

cdef struct Record:
    # What is claimed of the policy in charge; a window of 0 claims no settling.
    double watching, endings_fail, window, offset, spread, tolerates_offset
    # Steps and failures under the baseline, under all learned policies, and under this one.
    double baseline_steps, baseline_failures, learned_steps, learned_failures, steps, failures
    double excess, calm, armed, counted, last_deviation, strikes, finding, was_calm

cdef class Supervisor:
    cdef readonly Arena arena
    cdef Record *record
    cdef int states
    cdef public bint has_initial
    cdef double trip_radius, jump, least_calm, most_excess, decay, most_strikes, prior_steps
    cdef double *region
    cdef double *target
    cdef double *start
    cdef double *last
    cdef double *moments

    cdef bint see(
        self, const double *x, const double *x_next, bint calm, bint explores, bint ended,
        bint ran_away,
    ) noexcept nogil
    cdef int judge_failure(self, bint ended) noexcept nogil
    cdef int judge_settling(self, const double *x) noexcept nogil


cdef inline bint stands_down(Supervisor supervisor) noexcept nogil:
    """Whether the standby acts in place of the policy."""
    cdef Record *r = supervisor.record
    return r.finding != NONE and not (r.finding == OFFSET and r.tolerates_offset)
