"""Choose the terms of a least-squares fit from its Gram matrix alone."""

from libc.math cimport INFINITY, expm1, ldexp, log, sqrt

import numpy as np

# A column with less than this share of its square left unexplained depends on the others.
cdef double DEPENDENT = 1e-11
# Terms may pay only together, so the search goes this many past the best fit so far.
cdef int PATIENCE = 12


def select(
    const double[:, ::1] gram, const double[::1] cross, double square,
    const Py_ssize_t[::1] degrees, const double[::1] prices, int forced, int most, double floor,
    bint solves=True,
):
    """The columns that explain a target, its weights on them, and the residual sum of squares.

    `cross` and `square` are the target's products with the columns and with itself. The first
    `forced` columns go in unless they are dependent. Others go in greedily, low degrees
    preferred, until the residual reaches `floor`. The fit kept has the least logarithm of the
    residual, plus the `prices` of those others; terms that later ones made needless then go
    out, and the weights are found, if it `solves`. An infinite price bars a column.
    """
    cdef Py_ssize_t size = len(cross), count = 0, kept = 0, taken = 0, tried = 0, best, i, k
    cdef double[:, ::1] factor = np.empty((most, size))
    cdef double[::1] left = np.diagonal(gram).copy(), link = np.array(cross)
    cdef double[::1] least = DEPENDENT * np.diagonal(gram) + np.where(np.isinf(prices), np.inf, 0)
    cdef Py_ssize_t[::1] chosen = np.empty(most, np.intp)
    cdef double residual = square, final = square, paid = 0, record = INFINITY, lowest = INFINITY
    cdef double top, gain, pivot, weight, merit
    cdef Py_ssize_t progress = 0
    cdef double *column
    with nogil:
        while count < most and count < progress + PATIENCE:
            best, top = -1, 0
            if tried < forced:
                tried += 1
                if not left[tried - 1] > least[tried - 1]:
                    continue
                best, kept = tried - 1, count + 1
            elif residual > floor:
                for i in range(forced, size):
                    if left[i] > least[i] and link[i] * link[i] > top * left[i]:
                        gain = ldexp(link[i] * link[i] / left[i], -degrees[i])
                        if gain > top:
                            best, top = i, gain
            if best < 0:
                break
            # One more column of the Cholesky factor.
            column, pivot = &factor[count, 0], 1 / sqrt(left[best])
            for i in range(size):
                column[i] = gram[best, i]
            for k in range(count):
                weight = factor[k, best]
                for i in range(size):
                    column[i] -= weight * factor[k, i]
            gain = link[best] * pivot
            for i in range(size):
                column[i] *= pivot
                left[i] -= column[i] * column[i]
                link[i] -= gain * column[i]
            left[best], chosen[count] = 0, best
            residual = max(residual - gain * gain, 0)
            count += 1

            merit = log(residual + 0.01 * floor + 1e-300)
            if count > kept:
                paid += prices[best]
                merit += paid
            if count <= kept + 1 or merit < lowest:
                lowest, progress = merit, count
            if count == kept or merit < record:
                record, taken, final = merit, count, residual
    columns = np.asarray(chosen[:taken])
    if not solves:
        return columns, None, final
    return prune(gram, cross, columns, final, kept, np.asarray(prices)[columns], floor)


cdef prune(
    gram, cross, columns, double residual, Py_ssize_t kept, const double[::1] prices, double floor
):
    block, link = np.asarray(gram)[columns[:, None], columns], np.asarray(cross)[columns]
    if len(columns) == kept:
        return columns, np.linalg.solve(block, link), residual
    cdef double[:, ::1] inverse = np.linalg.inv(block)
    cdef double[::1] weights = np.linalg.solve(block, link)
    stays = np.ones(len(columns), np.uint8)
    cdef unsigned char[::1] active = stays
    cdef Py_ssize_t size = len(columns), worst, i, j
    cdef double least, loss, ratio
    while True:
        worst, least = -1, INFINITY
        for i in range(kept, size):
            if active[i] and inverse[i, i] > 0:
                loss = weights[i] * weights[i] / inverse[i, i]
                if loss < least and loss < max(residual * expm1(0.5 * prices[i]), 0.1 * floor):
                    worst, least = i, loss
        if worst < 0:
            break
        active[worst] = False
        residual += least
        for i in range(size):
            if active[i]:
                ratio = inverse[i, worst] / inverse[worst, worst]
                weights[i] -= ratio * weights[worst]
                for j in range(size):
                    inverse[i, j] -= ratio * inverse[worst, j]
    stays = stays.view(bool)
    return columns[stays], np.linalg.solve(block[stays][:, stays], link[stays]), residual
