# cython: language_level=3
"""A control loop that acts and learns without the GIL, on a simulated mass and spring."""

from rlspi.capi cimport BAD_INPUT, BUSY, FALLBACK, Controller, controller


def run(agent, double position, double speed, long steps):
    """Run from this state. Return the last state, and how many steps were outside safe_bounds."""
    cdef Controller c = controller(agent)
    cdef double[2] x = [position, speed]
    cdef double[2] x_next
    cdef double[1] u
    cdef double reward
    cdef long _, fallbacks = 0
    cdef int status = 0
    if (c.states, c.actions) != (2, 1):
        raise ValueError("This loop is for two states and one action")

    with nogil:
        for _ in range(steps):
            status = c.act(c.state, x, u)
            if status & (BAD_INPUT | BUSY):
                break
            fallbacks += status & FALLBACK != 0
            # On hardware: write u, wait for the next tick, and read x_next.
            x_next[0] = x[0] + 0.05 * x[1]
            x_next[1] = x[1] - 0.0005 * x[0] - 0.0335 * (x[0] * x[0] * x[0]) + 0.05 * u[0]
            reward = -(0.5 * x[0] * x[0] + 0.5 * x[1] * x[1] + u[0] * u[0])
            status = c.observe(c.state, x, u, reward, x_next, False)
            if status & (BAD_INPUT | BUSY):
                break
            x[0], x[1] = x_next[0], x_next[1]

    if status & BUSY:
        raise RuntimeError("The agent is in learn() or fit()")
    if status & BAD_INPUT:
        raise ValueError("A measurement is not finite")
    return (x[0], x[1]), fallbacks
