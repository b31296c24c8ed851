"""The loops that feed a learner: from a plant, from a recording and from compiled callers."""

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_New
from libc.math cimport fabs
from libc.stdint cimport int64_t

from rlspi._ext.arrays cimport (
    Arena, copy, is_sound, new_vector, read_finite, read_number, read_vector,
)
from rlspi._ext.law cimport PythonLaw
from rlspi._ext.learner cimport Learner, uniform
from rlspi._ext.plants cimport Native, Trap
from rlspi.capi cimport BAD_INPUT, BUSY, DUE, REVOKED, RUNAWAY, Act, Controller, Observe

from rlspi._validation import as_flag

cnp.import_array()


cdef class Loop:
    """Lines 2 to 9 of Algorithm 1, with its resets. Each of the plant's functions is Python or C.

    With no Python in a step, the loop runs without the GIL.
    """

    cdef Learner learner
    cdef Native native_step, native_reward, native_terminal
    cdef object step, reward, terminal, truncated, reset
    cdef Trap trap
    cdef Arena arena
    cdef double *low
    cdef double *high
    cdef double *u
    cdef double *x_next
    cdef double *x_lent
    cdef double *u_lent
    cdef int64_t trial_length
    cdef bint mixed

    def __init__(
        self, Learner learner, step, reward, terminal, truncated, reset, starts, trial_length,
        bint mixed,
    ):
        """Trials start at `reset(rng)` or, if that is None, anywhere in the box `starts`.

        With `mixed`, the time limit is lifted for every other stretch of 256 steps.
        """
        self.mixed = mixed
        self.learner, self.trial_length, self.arena = learner, trial_length, Arena()
        self.step, self.reward, self.terminal = step, reward, terminal
        self.truncated, self.reset = truncated, reset
        self.native_step, self.native_reward, self.native_terminal = [
            function if isinstance(function, Native) else None
            for function in (step, reward, terminal)
        ]
        self.low, self.high = self.arena.floats(starts[0]), self.arena.floats(starts[1])
        self.u, self.x_next = self.arena.zeros(learner.actions), self.arena.zeros(learner.states)
        self.x_lent = self.arena.zeros(learner.states)
        self.u_lent = self.arena.zeros(learner.actions)
        self.trap = Trap()

    def run(self, int64_t steps):
        """Take up to that many steps. Stop early, and return True, if the learner wants Python."""
        cdef bint due
        self.trap.open()
        try:
            if self.calls_python():
                return self.take(steps)
            with nogil, self.learner.lock:
                due = self.take(steps)
            return due
        finally:
            self.trap.close()

    cdef bint calls_python(self):
        return (
            self.native_step is None
            or self.native_reward is None
            or self.native_terminal is not self.terminal
            or self.truncated is not None
            or isinstance(self.learner.law, PythonLaw)
            or isinstance(self.learner.fallback, PythonLaw)
        )

    cdef int take(self, int64_t steps) except -1 nogil:
        cdef int64_t _, age
        cdef int n = self.learner.states, status, i
        cdef double *x = self.learner.state
        cdef double reward
        cdef bint terminated, late, over
        for _ in range(steps):
            if self.learner.age < 0:
                self.start(x)
                self.learner.age = 0
            # If the plant raises, its state is unknown, and so the trial is over.
            age, self.learner.age = self.learner.age + 1, -1
            self.learner.act(x, self.u)
            self.advance(x, &reward)
            terminated = self.terminal is not None and self.has_ended()
            status = self.learner.observe(x, self.u, reward, self.x_next, terminated)
            late = age >= self.trial_length and not (self.mixed and self.learner.steps & 256)
            over = terminated or status & RUNAWAY
            if self.truncated is not None:
                with gil:
                    over = over or self.truncated()
            if not self.learner.ends_trial(age, late, over):
                for i in range(n):
                    x[i] = self.x_next[i]
                self.learner.age = age
            if status & (DUE | REVOKED):
                return 1
        return 0

    cdef int start(self, double *x) except -1 nogil:
        cdef int i
        if self.reset is None:
            for i in range(self.learner.states):
                x[i] = self.low[i] + (self.high[i] - self.low[i]) * uniform(self.learner.resets)
        else:
            with gil:
                start = self.reset(self.learner.reset_rng)
                read_finite(start, self.x_next, self.learner.states, "the state from reset")
            copy(x, self.x_next, self.learner.states)
        return 0

    cdef inline int advance(self, const double *x, double *reward) except -1 nogil:
        """Step first, so that a plant with hidden state has its reward ready."""
        cdef int n = self.learner.states, i
        if self.native_step is None:
            with gil:
                read_vector(self.ask(self.step, x), self.x_next, n, "the state from step")
        else:
            self.lend(x)
            self.native_step.step(self.trap, self.x_lent, self.u_lent, self.x_next)
        for i in range(n):
            if not fabs(self.x_next[i]) <= 1.7e308:
                with gil:
                    self.refuse("step", new_vector(self.x_next, n), x)
        if self.native_reward is None:
            with gil:
                read_number(self.ask(self.reward, x), reward, "the value from reward")
        else:
            self.lend(x)
            self.native_reward.reward(self.trap, self.x_lent, self.u_lent, reward)
            if not is_sound(reward, 1):
                with gil:
                    self.refuse("reward", reward[0], x)
        return 0

    cdef int has_ended(self) except -1 nogil:
        if self.native_terminal is not None:
            self.lend(self.x_next)
            return self.native_terminal.terminal(self.trap, self.x_lent)
        with gil:
            ended = self.terminal(new_vector(self.x_next, self.learner.states))
            return as_flag(ended, "the value from terminal")

    cdef inline void lend(self, const double *x) noexcept nogil:
        # Fresh copies each time: a compiled function may overwrite them.
        copy(self.x_lent, x, self.learner.states)
        copy(self.u_lent, self.u, self.learner.actions)

    cdef object ask(self, function, const double *x):
        # New arrays each time: the function may keep or overwrite them.
        state = new_vector(x, self.learner.states)
        return function(state, new_vector(self.u, self.learner.actions))

    cdef int refuse(self, str role, value, const double *x) except -1:
        raise ValueError(
            f"The plant's {role} returned {value}, which is not finite, at "
            f"x = {new_vector(x, self.learner.states)}, "
            f"u = {new_vector(self.u, self.learner.actions)}"
        )


def replay(
    Learner learner, bint heed_schedule, const double[:, ::1] x, const double[:, ::1] u,
    const double[::1] rewards, const double[:, ::1] x_next, const unsigned char[::1] terminated,
):
    """Observe the rows in order. Stop early, and return True, if the schedule is to be met."""
    cdef Py_ssize_t row
    cdef int status = 0
    with nogil, learner.lock:
        learner.acted = False
        for row in range(x.shape[0]):
            status = learner.observe(
                &x[row, 0], &u[row, 0], rewards[row], &x_next[row, 0], terminated[row]
            )
            if heed_schedule and status & DUE:
                break
    return heed_schedule and status & DUE != 0


cdef int guarded_act(Learner learner, const double *x, double *u) except -1 nogil:
    if learner.driving:
        return BUSY
    if not is_sound(x, learner.states):
        return BAD_INPUT
    with learner.lock:
        return learner.act(x, u)


cdef int guarded_observe(
    Learner learner, const double *x, const double *u, double reward, const double *x_next,
    bint terminated,
) noexcept nogil:
    if learner.driving:
        return BUSY
    if not (
        is_sound(x, learner.states) and is_sound(u, learner.actions)
        and is_sound(x_next, learner.states) and is_sound(&reward, 1)
    ):
        return BAD_INPUT
    with learner.lock:
        return learner.observe(x, u, reward, x_next, terminated != 0)


cdef class Handle:
    """What `rlspi.capi.controller` reads."""

    cdef Controller controller
    cdef Learner learner

    def __init__(self, Learner learner):
        self.learner = learner
        self.controller = Controller(
            <void *>learner, learner.states, learner.actions,
            <Act>guarded_act, <Observe>guarded_observe,
        )

    @property
    def capsule(self):
        return PyCapsule_New(&self.controller, "rlspi.Controller", NULL)
