"""Dynamic programming on a finite MDP: backups, greedy choices and stationary distributions."""

from libc.stdint cimport int32_t


def backup(
    const int32_t[::1] starts,
    const int32_t[::1] columns,
    const double[::1] entries,
    const double[::1] rewards,
    double discount,
    const double[::1] values,
    double[::1] out,
):
    """out = rewards + discount P values, for P in compressed sparse rows."""
    cdef Py_ssize_t row, j = 0, end
    cdef double even, odd
    with nogil:
        for row in range(out.shape[0]):
            end = starts[row + 1]
            even = odd = 0
            while j + 1 < end:
                even += entries[j] * values[columns[j]]
                odd += entries[j + 1] * values[columns[j + 1]]
                j += 2
            if j < end:
                even += entries[j] * values[columns[j]]
                j += 1
            out[row] = rewards[row] + discount * (even + odd)


def improve(const double[:, ::1] q, Py_ssize_t[::1] actions, double[::1] values, double margin):
    """Switch to the best action wherever it gains more than `margin`; count the switches.

    `values` receives Q at the actions then held.
    """
    cdef Py_ssize_t state, action, best, changed = 0
    cdef double top, value
    with nogil:
        for state in range(q.shape[0]):
            top = q[state, 0]
            for action in range(1, q.shape[1]):
                value = q[state, action]
                top = value if value > top else top
            if top > q[state, actions[state]] + margin:
                best = 0
                while q[state, best] < top:
                    best += 1
                actions[state] = best
                changed += 1
            values[state] = q[state, actions[state]]
    return changed


def eliminate(double[:, ::1] chain, double[::1] out):
    """The stationary distribution of an irreducible chain, up to scale; overwrites `chain`.

    This is Grassmann, Taksar and Heyman's elimination. It never subtracts, so even the
    probabilities of states that an almost greedy policy almost never visits keep their digits.
    """
    cdef Py_ssize_t n = chain.shape[0], i, j, k
    cdef double total, factor
    cdef double *pivot
    cdef double *row
    with nogil:
        for k in range(n - 1, 0, -1):
            pivot = &chain[k, 0]
            total = 1e-200  # keeps the quotients finite where a product has underflowed
            for j in range(k):
                total += pivot[j]
            for i in range(k):
                row = &chain[i, 0]
                if row[k] != 0:
                    factor = row[k] = row[k] / total
                    for j in range(k):
                        row[j] += factor * pivot[j]
        out[0] = 1
        for k in range(1, n):
            total = 0
            for i in range(k):
                total += out[i] * chain[i, k]
            out[k] = total
            if total > 1e50:
                for i in range(k + 1):
                    out[i] /= total
