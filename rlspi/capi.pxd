"""Act and observe from Cython, without the GIL. See the manual's page on embedding."""

from cpython.pycapsule cimport PyCapsule_GetPointer

# Bits of the value that `act` and `observe` return; 0 is the ordinary case.
cdef enum:
    FALLBACK = 1  # x was outside the safe bounds, so the initial policy acted
    DUE = 2  # the schedule asks for `agent.improve()`, or Algorithm 1 has diverged
    RUNAWAY = 4  # x_next is far outside the state bounds
    BAD_INPUT = 8  # a value was not finite; nothing was done
    BUSY = 16  # the agent is in `learn` or `fit`; nothing was done
    REVOKED = 32  # this step revoked the learned policy; `agent.verdict` says why

# `act` raises only if an initial policy written in Python does.
ctypedef int (*Act)(void *state, const double *x, double *u) except -1 nogil
ctypedef int (*Observe)(
    void *state, const double *x, const double *u, double reward, const double *x_next,
    bint terminated,
) noexcept nogil

cdef struct Controller:
    void *state
    int states
    int actions
    Act act
    Observe observe


cdef inline Controller controller(agent) except *:
    """The agent's entry points, which are valid for as long as the agent lives."""
    return (<Controller *>PyCapsule_GetPointer(agent._handle.capsule, "rlspi.Controller"))[0]
