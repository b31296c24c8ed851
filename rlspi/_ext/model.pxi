"""A plant's model, a step at a time. The library compiles this text, and the export translates it.

Signals are in scaled units. There are n states, of which the first p are measured and the first k
follow set points; m actions; and q measured disturbances. An estimate is the state, p constant
loads, and a delay buffer for each input: newest first, from `newest[j]` to the entry `delayed[j]`
that reaches the plant.
"""

# The parts of the scratch space, each long enough for any of its uses.
cdef enum:
    POINT, INSIDE, CHANGE, READINGS, LINK, ROW, VECTORS

ctypedef struct Model:
    int n, p, k, m, q, buffers, table
    real farthest
    Sparse change, jacobian
    const int *newest
    const int *delayed
    const real *reach
    const real *outside
    const real *on_actions
    const real *on_states


cdef inline int part_at(const Model *g, int which) noexcept nogil:
    return g.table + which * (g.n + g.p + g.m + g.q)


cdef inline int matrix_at(const Model *g, int which) noexcept nogil:
    return part_at(g, VECTORS + which * (g.n + g.p))


cdef inline real *locate(
    const Model *g, const real *x, const real *loads, real *work
) noexcept nogil:
    """The point at which the model is read. Its inputs are already in place, without the loads."""
    cdef int i, j
    cdef real *z = work + part_at(g, POINT)
    cdef real *inside = work + part_at(g, INSIDE)
    for i in range(g.n):
        z[i] = x[i]
    for j in range(g.m):
        for i in range(g.p):
            z[g.n + j] += g.on_actions[j * g.p + i] * loads[i]
    for j in range(g.n + g.m + g.q):
        inside[j] = within(z[j], g.reach[j], g.reach[g.n + g.m + g.q + j])
    return inside


cdef inline real *change_there(const Model *g, const real *loads, real *work) noexcept nogil:
    """At the point that was located last."""
    cdef int i, j, n = g.n, size = n + g.m + g.q
    cdef const real *z = work + part_at(g, POINT)
    cdef const real *inside = work + part_at(g, INSIDE)
    cdef real *change = work + part_at(g, CHANGE)
    evaluate(&g.change, inside, change, work)
    for j in range(size):
        if z[j] != inside[j]:
            for i in range(n):
                change[i] += g.outside[i * size + j] * (z[j] - inside[j])
    for j in range(g.m, g.p):
        for i in range(n):
            change[i] += g.on_states[i * g.p + j] * loads[j]
    return change


cdef inline const real *jacobian_of_change(const Model *g, real *work) noexcept nogil:
    """In the state and the inputs, at the point that was located last."""
    cdef int i, j, size = g.n + g.m + g.q
    cdef const real *z = work + part_at(g, POINT)
    cdef const real *inside = work + part_at(g, INSIDE)
    cdef real *jacobian = work + matrix_at(g, 0)
    if g.jacobian.outputs == 0:
        return g.outside
    evaluate(&g.jacobian, inside, jacobian, work)
    for j in range(size):
        if z[j] != inside[j]:
            for i in range(g.n):
                jacobian[i * size + j] = g.outside[i * size + j]
    return jacobian


cdef inline real *predict(const Model *g, const real *estimate, real *work) noexcept nogil:
    """The next change of state."""
    cdef int j
    cdef real *inputs = work + part_at(g, POINT) + g.n
    for j in range(g.m + g.q):
        inputs[j] = estimate[g.n + g.p + g.delayed[j]]
    locate(g, estimate, estimate + g.n, work)
    return change_there(g, estimate + g.n, work)


cdef inline void advance(
    const Model *g, const real *x, const real *change, real *after
) noexcept nogil:
    cdef int i
    for i in range(g.n):
        after[i] = within(x[i] + change[i], -g.farthest, g.farthest)


cdef inline void shift(const Model *g, real *buffers) noexcept nogil:
    """Time passes, and each input stays as it is."""
    cdef int i, j
    for j in range(g.m + g.q):
        for i in range(g.delayed[j], g.newest[j], -1):
            buffers[i] = buffers[i - 1]
