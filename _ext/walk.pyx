"""Simulation of a finite MDP, at constant cost a step whatever its size."""

import numpy as np

from libc.stdint cimport int32_t, uint32_t, uint64_t


cdef struct Slot:
    uint32_t threshold
    int32_t outcome[2]


cdef inline uint64_t next_bits(uint64_t *state) noexcept nogil:
    """SplitMix64, which needs no call and so overlaps with the table look-ups."""
    state[0] += 0x9E3779B97F4A7C15ULL
    cdef uint64_t z = state[0]
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL
    return z ^ (z >> 31)


cdef inline int32_t pick(const Slot *row, uint64_t size, uint64_t bits) noexcept nogil:
    cdef const Slot *slot = row + (((bits >> 32) * size) >> 32)
    return slot.outcome[<uint32_t>bits >= slot.threshold]


cdef class Alias:
    """Walker's alias tables for distributions held in compressed sparse rows, none empty."""

    cdef const int32_t[::1] starts
    cdef int32_t[:, ::1] memory
    cdef Slot *slots

    def __cinit__(
        self, const int32_t[::1] starts, const int32_t[::1] outcomes, const double[::1] chances
    ):
        self.starts = starts
        self.memory = np.empty((outcomes.shape[0], 3), np.int32)
        self.slots = <Slot *>&self.memory[0, 0]
        cdef Py_ssize_t widest = np.diff(starts).max()
        cdef double[::1] mass = np.empty(widest)
        # Slots with too little mass stack up from the left, the others from the right.
        cdef Py_ssize_t[::1] stack = np.empty(widest, np.intp)
        cdef Py_ssize_t row, first, size, i, low, high, small, large
        cdef Slot *slots
        with nogil:
            for row in range(starts.shape[0] - 1):
                first = starts[row]
                size = starts[row + 1] - first
                slots = self.slots + first
                low, high = 0, size
                for i in range(size):
                    mass[i] = chances[first + i] * size
                    slots[i].threshold = 0
                    slots[i].outcome[0] = slots[i].outcome[1] = outcomes[first + i]
                    if mass[i] < 1:
                        stack[low] = i
                        low += 1
                    else:
                        high -= 1
                        stack[high] = i
                while low > 0 and high < size:
                    low -= 1
                    small, large = stack[low], stack[high]
                    slots[small].threshold = <uint32_t>(mass[small] * 4294967296.0)
                    slots[small].outcome[1] = outcomes[first + large]
                    mass[large] = (mass[large] + mass[small]) - 1
                    if mass[large] < 1:
                        high += 1
                        stack[low] = large
                        low += 1


def walk(
    Alias moves,
    Alias choices,
    const double[::1] expected,
    Py_ssize_t state,
    uint64_t seed,
    int32_t[::1] pairs,
    double[::1] rewards,
    int32_t[::1] successors,
):
    """Fill the last three arrays with consecutive transitions; return the pair to go on from.

    Row s A + a of `moves` gives the next state, or -1 where the episode ends, and its last row the
    first state of an episode. Row s of `choices` has A slots and gives the pair s A + a. `state` is
    the chain's: a pair, or -1 to start an episode. A successor is the next pair, or -1.
    """
    cdef const int32_t *starts = &moves.starts[0]
    cdef const Slot *outcomes = moves.slots
    cdef const Slot *actions = choices.slots
    cdef Py_ssize_t restart = expected.shape[0], width = choices.starts[1], t, place
    with nogil:
        for t in range(pairs.shape[0]):
            if state < 0:
                place = pick(
                    outcomes + starts[restart],
                    starts[restart + 1] - starts[restart],
                    next_bits(&seed),
                )
                state = pick(actions + place * width, width, next_bits(&seed))
            pairs[t] = <int32_t>state
            rewards[t] = expected[state]
            place = pick(
                outcomes + starts[state], starts[state + 1] - starts[state], next_bits(&seed)
            )
            state = -1 if place < 0 else pick(actions + place * width, width, next_bits(&seed))
            successors[t] = <int32_t>state
    return state
