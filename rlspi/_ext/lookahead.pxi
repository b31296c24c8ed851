"""A look-ahead policy's action. The library compiles this text, and the export translates it.

It is the action that costs least if it is held for `hold` predicted steps, with V to follow. V is
floor + p |p|, for the polynomial p that is `root`. The best action on a grid is refined by a
parabola along each axis.
"""

# Points on each action's axis.
cdef enum:
    GRID = 5

# `limits` is the box of (x, u). Leaving it costs `exits`, and `overshoot` of that for each unit.
ctypedef struct Lookahead:
    int n, m, hold, choices
    real discount, floor, overshoot
    Sparse model, root
    const real *limits
    const real *exits


cdef inline real level(const Lookahead *c, int j, real place) noexcept nogil:
    """Variable j at that place on its grid."""
    return c.limits[j] + (c.limits[c.n + c.m + j] - c.limits[j]) * place / (GRID - 1)


cdef inline real cost_of(const Lookahead *c, const real *x, int choice, real *z) noexcept nogil:
    cdef int i, _, n = c.n, size = c.n + c.m
    cdef real *out = z + size
    cdef real moved, price, total = 0, weight = 1
    for i in range(n):
        z[i] = within(x[i], c.limits[i], c.limits[size + i])
    for i in range(n, size):
        z[i] = level(c, i, <real>(choice % GRID))
        choice //= GRID
    for _ in range(c.hold):
        evaluate(&c.model, z, out, out + n + 1)
        total += weight * out[n]
        weight *= c.discount
        for i in range(n):
            moved = z[i] + out[i]
            z[i] = within(moved, c.limits[i], c.limits[size + i])
            if z[i] != moved:
                price = c.exits[n + i if moved > z[i] else i]
                return total + weight * (price + c.overshoot * size_of((moved - z[i]) * price))
    evaluate(&c.root, z, out, out + 1)
    return total + weight * (c.floor + out[0] * size_of(out[0]))


cdef inline real vertex(const real *q, int best, int span) noexcept nogil:
    """The lowest point, within half a cell of the best, of a parabola through its neighbours."""
    cdef int place = best // span % GRID
    cdef int middle = 1 if place < 1 else (GRID - 2 if place > GRID - 2 else place)
    cdef int k = best + (middle - place) * span
    cdef real bend = q[k + span] - 2 * q[k] + q[k - span], here = <real>(place)
    if not (0 < bend and bend < 1e30):
        return here
    return within(
        <real>(middle) + (q[k - span] - q[k + span]) / (2 * bend),
        within(here - 0.5, 0, here), within(here + 0.5, here, GRID - 1),
    )


cdef inline void respond(const Lookahead *c, real *z, real *action, real *work) noexcept nogil:
    """From the state z, in scaled units."""
    cdef int k, best = c.choices // 2, span = 1
    for k in range(c.choices):
        work[k] = cost_of(c, z, k, work + c.choices)
    for k in range(c.choices):
        best = k if work[k] < work[best] else best
    for k in range(c.m):
        action[k] = level(c, c.n + k, vertex(work, best, span))
        span *= GRID
