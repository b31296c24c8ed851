"""Compiled plant functions: the user's, by address, and the built-in ones."""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetContext, PyCapsule_GetName, PyCapsule_GetPointer
from cpython.pythread cimport PyThread_get_thread_ident
from libc.math cimport NAN, cos, exp, sin

from rlspi._ext.arrays cimport Arena, new_vector, read_finite

import sys

cnp.import_array()

cdef extern from "Python.h":
    void *PyEval_GetFrame()

ctypedef const double *Values
ctypedef void (*Step)(Values, Values, double *) noexcept nogil
ctypedef void (*StepWithData)(Values, Values, double *, void *) noexcept nogil
ctypedef double (*Reward)(Values, Values) noexcept nogil
ctypedef double (*RewardWithData)(Values, Values, void *) noexcept nogil
ctypedef int (*Terminal)(Values) noexcept nogil
ctypedef int (*TerminalWithData)(Values, void *) noexcept nogil


def open_capsule(capsule):
    """The address in a capsule, and that of its context."""
    address = PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule))
    return <size_t>address, <size_t>PyCapsule_GetContext(capsule)


# The innermost open trap of each thread. The GIL guards it.
cdef dict traps = {}


@cython.final
cdef class Hook:
    """Stands in for `sys.unraisablehook` while any trap is open."""

    cdef object previous

    def __call__(self, unraisable):
        cdef Trap trap = traps.get(PyThread_get_thread_ident())
        # With a Python frame between, it did not end the call: it is some finaliser's, say.
        if trap is None or not trap.armed or trap.frame != PyEval_GetFrame():
            self.previous(unraisable)
        elif not trap.sprung:
            trap.error, trap.sprung = unraisable.exc_value, True


@cython.final
cdef class Trap:
    """Catches what a compiled function raises on this thread, between `open` and `close`.

    An exception cannot cross a C signature. Numba, ctypes and Cython hand it to
    `sys.unraisablehook` instead, and return a value that means nothing.
    """

    cdef int open(self) except -1:
        cdef Hook hook
        thread = PyThread_get_thread_ident()
        self.frame = PyEval_GetFrame()
        if type(sys.unraisablehook) is not Hook:
            hook = Hook.__new__(Hook)
            hook.previous, sys.unraisablehook = sys.unraisablehook, hook
        self.outer = traps.get(thread)
        traps[thread] = self
        return 0

    cdef int close(self) except -1:
        thread = PyThread_get_thread_ident()
        if self.outer is None:
            del traps[thread]
        else:
            traps[thread] = self.outer
        if not traps and type(sys.unraisablehook) is Hook:
            sys.unraisablehook = (<Hook>sys.unraisablehook).previous
        return 0

    cdef int check(self) except -1 nogil:
        """End a call that began by setting `armed`, and raise what it raised."""
        self.armed = False
        return release(self) if self.sprung else 0


cdef int release(Trap trap) except -1 with gil:
    # A function with a Python variable takes the GIL on every call, so `check` has none.
    error, trap.error, trap.sprung = trap.error, None, False
    raise error


cdef class Native:
    """A C function in the role of "step", "reward" or "terminal". `source` keeps it alive.

    C cannot hold it to `const`, so callers give it copies of x and u, and an open trap. Python can
    call it too, on arrays.
    """

    def __init__(self, str role, int states, int actions, source, size_t address, data=None):
        self.role, self.states, self.actions = role, states, actions
        self.source, self.address, self.takes_data = source, address, data is not None
        self.data = <void *><size_t>(data or 0)

    cdef int step(self, Trap trap, double *x, double *u, double *x_next) except -1 nogil:
        cdef int i
        for i in range(self.states):
            x_next[i] = NAN
        trap.armed = True
        if self.takes_data:
            (<StepWithData>self.address)(x, u, x_next, self.data)
        else:
            (<Step>self.address)(x, u, x_next)
        return trap.check()

    cdef int reward(self, Trap trap, double *x, double *u, double *reward) except -1 nogil:
        trap.armed = True
        if self.takes_data:
            reward[0] = (<RewardWithData>self.address)(x, u, self.data)
        else:
            reward[0] = (<Reward>self.address)(x, u)
        return trap.check()

    cdef int terminal(self, Trap trap, double *x) except -1 nogil:
        cdef int ended
        trap.armed = True
        if self.takes_data:
            ended = (<TerminalWithData>self.address)(x, self.data)
        else:
            ended = (<Terminal>self.address)(x)
        trap.check()
        return ended != 0

    def __call__(self, x, u=None):
        values = new_vector(NULL, 2 * self.states + self.actions)
        cdef double *state = <double *>cnp.PyArray_DATA(values)
        cdef double *action = state + self.states
        cdef double *result = action + self.actions
        cdef Trap trap = Trap.__new__(Trap)
        read_finite(x, state, self.states, "x")
        if self.role != "terminal":
            read_finite(u, action, self.actions, "u")
        trap.open()
        try:
            if self.role == "terminal":
                return <bint>self.terminal(trap, state)
            if self.role == "reward":
                self.reward(trap, state, action, result)
                return result[0]
            self.step(trap, state, action, result)
            return new_vector(result, self.states)
        finally:
            trap.close()

    @property
    def sizes(self):
        return self.states, self.actions

    def __reduce__(self):
        if isinstance(self.source, tuple) and callable(self.source[0]):
            return self.source
        raise TypeError(
            f"A compiled {self.role} function cannot be pickled; "
            "send a function that builds the plant instead"
        )


cdef void mass_spring(Values x, Values u, double *y) noexcept nogil:
    y[0] = x[0] + 0.05 * x[1]
    y[1] = x[1] - 0.0005 * x[0] - 0.0335 * (x[0] * x[0] * x[0]) + 0.05 * u[0]


cdef void upright_pendulum(Values x, Values u, double *y) noexcept nogil:
    y[1] = x[1] + 0.05 * (15 * sin(x[0]) + 3 * u[0])
    y[0] = x[0] + 0.05 * y[1]


cdef void cart_pole(Values x, Values u, double *y) noexcept nogil:
    cdef double s = sin(x[2]), c = cos(x[2])
    cdef double push = (u[0] + 0.05 * x[3] * x[3] * s) / 1.1
    cdef double turn = (9.8 * s - c * push) / (0.5 * (4.0 / 3 - 0.1 * c * c / 1.1))
    y[0], y[1] = x[0] + 0.02 * x[1], x[1] + 0.02 * (push - 0.05 * turn * c / 1.1)
    y[2], y[3] = x[2] + 0.02 * x[3], x[3] + 0.02 * turn


cdef void stirred_tank(Values x, Values u, double *y) noexcept nogil:
    cdef double c = x[0], temperature = x[1], reaction, heat
    cdef int _
    for _ in range(4):
        reaction = 7.2e10 * exp(-8750 / temperature) * c
        heat = 350 - temperature + 50000.0 / 239 * reaction + 500.0 / 239 * (u[0] - temperature)
        c, temperature = c + 0.0125 * (1 - c - reaction), temperature + 0.0125 * heat
    y[0], y[1] = c, temperature


cdef void non_affine(Values x, Values u, double *y) noexcept nogil:
    y[0] = x[0] + 0.1 * x[1]
    y[1] = x[1] + 0.1 * (0.5 * sin(x[0]) - 0.2 * x[1] + 2 * sin(u[0] + 0.3 * x[0]))


cdef double quadratic(Values x, Values u, void *data) noexcept nogil:
    """`data` holds the two sizes, and then a centre and a weight for each variable."""
    cdef const double *table = <double *>data
    cdef int states = <int>table[0], i
    cdef double cost = 0, error
    for i in range(states + <int>table[1]):
        error = (x[i] if i < states else u[i - states]) - table[2 + 2 * i]
        cost += table[3 + 2 * i] * (error * error)
    return -cost


def built_in_step(str name):
    states, address = {
        "mass_spring": (2, <size_t>mass_spring),
        "upright_pendulum": (2, <size_t>upright_pendulum),
        "cart_pole": (4, <size_t>cart_pole),
        "stirred_tank": (2, <size_t>stirred_tank),
        "non_affine": (2, <size_t>non_affine),
    }[name]
    return Native("step", states, 1, (built_in_step, (name,)), address)


def quadratic_reward(int states, centre, weights):
    """Minus the weighted sum of squares of the states and actions, measured from `centre`."""
    cdef Arena arena = Arena()
    actions = len(centre) - states
    table = [states, actions, *[value for pair in zip(centre, weights) for value in pair]]
    source = quadratic_reward, (states, centre, weights)
    cdef Native reward = Native(
        "reward", states, actions, source, <size_t>quadratic, <size_t>arena.floats(table)
    )
    reward.arena = arena
    return reward
