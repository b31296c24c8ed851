"""Choose the terms of a least-squares fit from its Gram matrix alone."""

from libc.math cimport INFINITY, expm1, ldexp, sqrt

import numpy as np

# A column with less than this share of its square left unexplained depends on the others.
cdef double DEPENDENT = 1e-11


def select(
    const double[:, ::1] gram, const double[::1] cross, double square, const Py_ssize_t[::1] degrees,
    int forced, int most, double price, double floor,
):
    """The columns that explain a target, its weights on them, and the residual sum of squares.

    `cross` and `square` are the target's products with the columns and with itself. The first
    `forced` columns go in unless they are dependent. Others go in greedily, low degrees
    preferred, while the residual is above `floor`. Each must lower the residual's logarithm by
    `price` for each degree above 1, and those that later ones made needless then go out.
    A negative degree bars a column.
    """
    cdef Py_ssize_t size = len(cross), count = 0, kept = 0, best, i, k, tried = 0
    cdef double[:, ::1] factor = np.empty((most, size))
    cdef double[::1] left = np.diagonal(gram).copy(), link = np.array(cross)
    cdef Py_ssize_t[::1] chosen = np.empty(most, np.intp)
    cdef double residual = square, score, top, gain, pivot, weight
    cdef double *column
    with nogil:
        while count < most:
            best, top = -1, 0
            if tried < forced:
                tried += 1
                if degrees[tried - 1] < 0 or not left[tried - 1] > DEPENDENT * gram[tried - 1, tried - 1]:
                    continue
                best, kept = tried - 1, count + 1
            elif residual > floor:
                for i in range(forced, size):
                    if degrees[i] >= 0 and left[i] > DEPENDENT * gram[i, i]:
                        gain = link[i] * link[i] / left[i]
                        if gain > top:
                            score = ldexp(gain, -degrees[i])
                            if score > top and gain > -residual * expm1(price * (1 - degrees[i])):
                                best, top = i, score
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
            residual -= gain * gain
            count += 1
    columns = np.asarray(chosen[:count])
    shares = np.expm1(price * (np.asarray(degrees)[columns] - 1))
    return prune(gram, cross, columns, max(residual, 0), kept, shares, floor)


cdef prune(
    gram, cross, columns, double residual, Py_ssize_t kept, const double[::1] shares, double floor
):
    block, link = np.asarray(gram)[columns[:, None], columns], np.asarray(cross)[columns]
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
                if loss < min(least, max(residual * shares[i], 0.1 * floor)):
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
