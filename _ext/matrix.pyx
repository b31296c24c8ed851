"""A matrix that acts on blocks, forwards and backwards."""

from rlspi._ext.arrays cimport Arena
from rlspi._ext.simd cimport Plan

import numpy as np


cdef class Matrix:
    """A matrix and its transpose, whose entries may change where `present` is set."""

    def __init__(self, present):
        self.arena, self.count = Arena(), np.count_nonzero(present)
        self.lay_out(&self.plan, present)
        self.lay_out(&self.transposed, present.T)
        self.order = self.arena.ints((present.cumsum().reshape(present.shape) - 1).T[present.T])
        self.values, self.flipped = self.arena.zeros(self.count), self.arena.zeros(self.count)

    cdef int lay_out(self, Plan *plan, present) except -1:
        plan.outputs, plan.index = len(present), self.arena.ints(present.nonzero()[1])
        plan.start = self.arena.ints(np.r_[0, present.sum(1).cumsum()])
        return 0

    cdef void set(self, const double[::1] values) noexcept:
        cdef int i
        for i in range(self.count):
            self.values[i], self.flipped[i] = values[i], values[self.order[i]]
