"""Limits of linear recursions, by doubling the horizon at each step.

The matrices are small, so a call of LAPACK or of NumPy would take far longer than the arithmetic.
"""

from libc.math cimport INFINITY, exp, fabs, log

from rlspi._ext.arrays cimport copy

import numpy as np

# A horizon of 2 to this power settles any rate to rounding.
cdef int DOUBLINGS = 50


cdef void multiply(
    const double *a, const double *b, double *out, Py_ssize_t n, bint transposed=False
) noexcept nogil:
    """a b, or a' b."""
    cdef Py_ssize_t i, j, k
    cdef double weight
    for i in range(n):
        for j in range(n):
            out[i * n + j] = 0
        for k in range(n):
            weight = a[k * n + i] if transposed else a[i * n + k]
            for j in range(n if weight != 0 else 0):
                out[i * n + j] += weight * b[k * n + j]


cdef double largest(const double *a, Py_ssize_t n) noexcept nogil:
    """The largest entry in size, or infinity if one is not a number."""
    cdef double most = 0
    cdef Py_ssize_t i
    for i in range(n * n):
        most = max(most, fabs(a[i])) if a[i] == a[i] else INFINITY
    return most


cdef void solve(double *a, double *one, double *other, Py_ssize_t n) noexcept nogil:
    """Replace both by the inverse of `a` times them, by elimination with pivoting."""
    cdef Py_ssize_t i, j, k, best
    cdef double factor
    for k in range(n):
        best = k
        for i in range(k, n):
            best = i if fabs(a[i * n + k]) > fabs(a[best * n + k]) else best
        factor = 1 / a[best * n + k]
        for j in range(n):
            a[best * n + j], a[k * n + j] = a[k * n + j], factor * a[best * n + j]
            one[best * n + j], one[k * n + j] = one[k * n + j], factor * one[best * n + j]
            other[best * n + j], other[k * n + j] = other[k * n + j], factor * other[best * n + j]
        for i in range(n):
            factor = a[i * n + k] if i != k else 0
            for j in range(n):
                a[i * n + j] -= factor * a[k * n + j]
                one[i * n + j] -= factor * one[k * n + j]
                other[i * n + j] -= factor * other[k * n + j]


def radius(matrix):
    """The spectral radius: the rate at which the matrix's powers grow in the end."""
    cdef Py_ssize_t n = len(matrix), i
    cdef double[:, :, ::1] work = np.array([matrix, matrix], np.float64)
    cdef double *power = &work[0, 0, 0]
    cdef double *square = &work[1, 0, 0]
    cdef double rate = 0, share = 1, size
    cdef int _
    for _ in range(DOUBLINGS):
        size = largest(power, n)
        if size == 0 or size == INFINITY:
            return size
        rate, share = rate + share * log(size), share / 2
        for i in range(n * n):
            # Entries that have died away would go subnormal, which is slow.
            square[i] = power[i] / size if fabs(power[i]) > 1e-100 * size else 0
        multiply(square, square, power, n)
    return exp(rate)


def riccati_limit(loop, reach, value, double shrunk):
    """The limit of V <- value + loop' V (I + reach V)^-1 loop, or None if it has none.

    It is reached once the closed loop has shrunk that far. With `reach` 0, it is a Lyapunov sum.
    """
    cdef Py_ssize_t n = len(loop), i, j
    result = np.array([value, loop, reach, loop, loop, loop, loop], np.float64)
    cdef double[:, :, ::1] work = result
    cdef double *v = &work[0, 0, 0]
    cdef double *a = v + n * n
    cdef double *g = a + n * n
    cdef double *moved = g + n * n
    cdef double *spread = moved + n * n
    cdef double *one = spread + n * n
    cdef double *other = one + n * n
    cdef int _
    for _ in range(DOUBLINGS):
        multiply(g, v, one, n)
        for i in range(n):
            one[i * n + i] += 1
        copy(moved, a, n * n)
        copy(spread, g, n * n)
        solve(one, moved, spread, n)
        multiply(v, moved, one, n)
        multiply(a, one, other, n, True)
        for i in range(n * n):
            v[i] += other[i]
        multiply(a, spread, one, n)
        for i in range(n):
            for j in range(n):
                spread[i * n + j] = a[j * n + i]
        multiply(one, spread, other, n)
        for i in range(n * n):
            g[i] += other[i]
        multiply(a, moved, one, n)
        copy(a, one, n * n)
        if largest(v, n) == INFINITY:
            break
        if largest(a, n) < shrunk:
            return result[0]
    return None
