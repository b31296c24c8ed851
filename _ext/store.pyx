"""A bounded store of samples in the order that they came, for what sums cannot show.

A row is x, u, x' and the reward, and then the number of its step. Rows are kept or dropped a page
at a time, so that runs of consecutive steps survive. A full store drops every other page and then
takes half as many, or, if only the latest count, drops its older half.
"""

from libc.string cimport memmove

from rlspi._ext.arrays cimport Arena, new_vector
from rlspi._ext.simd cimport LANES

from rlspi._validation import check_finite

cdef enum:
    PAGE = 256
    MOST_PAGES = 128
    MOST_DOUBLES = 1 << 19


cdef class Store:
    def __init__(self, int states, int actions, bint keeps_latest):
        self.width, self.keeps_latest, self.stride = 2 * states + actions + 2, keeps_latest, 1
        self.capacity = PAGE * min(MOST_PAGES, MOST_DOUBLES // (2 * PAGE * self.width) * 2)
        self.arena = Arena()
        self.rows = self.arena.zeros(self.capacity * self.width, "rows")

    cdef void add(self, const double *sample, double step) noexcept nogil:
        """`sample` is one lane of a block."""
        cdef Py_ssize_t page = PAGE * self.width, pages = self.capacity // PAGE // 2, i
        cdef double *row = self.rows + self.filled * self.width
        self.offered += 1
        if (self.offered - 1) // PAGE & (self.stride - 1):
            return
        for i in range(self.width - 1):
            row[i] = sample[i * LANES]
        row[self.width - 1] = step
        self.filled += 1
        if self.filled == self.capacity:
            for i in range(pages):
                row = self.rows + (pages + i if self.keeps_latest else 2 * i) * page
                memmove(self.rows + i * page, row, page * sizeof(double))
            self.filled //= 2
            self.stride *= 1 if self.keeps_latest else 2

    def contents(self):
        """A copy of the rows, how many were offered, and of how many pages one is kept."""
        rows = new_vector(self.rows, self.filled * self.width).reshape(-1, self.width)
        return rows, self.offered, self.stride

    def replace(self, rows, offered, stride):
        """Take what `contents` gave. Too many rows are thinned, as they would have been."""
        if rows.ndim != 2 or rows.shape[1] != self.width:
            raise ValueError(f"the stored samples have shape {rows.shape}")
        if not (0 <= offered < 2**62 and 1 <= stride < 2**52 and stride & (stride - 1) == 0):
            raise ValueError("the counters of the stored samples are out of range")
        check_finite(rows, "store")
        while len(rows) >= self.capacity:
            if self.keeps_latest:
                rows = rows[-self.capacity // 2:]
            else:
                rows, stride = rows[[i // PAGE % 2 == 0 for i in range(len(rows))]], 2 * stride
        self.arena.saved["rows"][:rows.size] = rows.ravel()
        self.filled, self.offered, self.stride = len(rows), offered, stride
