"""What every tracking law shares: its inputs, its memory and its extended Kalman filter.

The library compiles this text, and the export translates it. Signals are in the user's units at
the entry points, and in those of model.pxi inside.
"""

cdef enum:
    STEP_OK, STEP_COASTING, STEP_BLIND, STEP_BAD_INPUT, STEP_LIMIT

# The memory: whether the filter has started, how many readings in a row were missing, and from
# ESTIMATE on the estimate, the set points that were steered for and the covariance. A law's own
# memory follows.
cdef enum:
    STARTED, MISSING, ESTIMATE

# A row for each step from now on, of which the last holds.
ctypedef struct Rows:
    const real *values
    int count

# With no rows, the limits and the prices are the task's.
ctypedef struct Ahead:
    Rows set_points, disturbances, low, high, prices

# An output that wraps has a period. `turns` has a row for each: what a period adds to the estimate.
# `unrest` is how likely it is that a load which the start implies is only a plant not at rest.
ctypedef struct Observer:
    Model model
    int newton, most_missing
    real damping, branch, unrest
    const real *centre
    const real *unit
    const real *usual
    const real *noise
    const real *process_noise
    const real *covariance
    const real *periods
    const real *turns
    const real *bounds
    const real *user_bounds
    const real *most
    const real *allowed


cdef inline int steered_at(const Model *g) noexcept nogil:
    return ESTIMATE + g.n + g.p + g.buffers


cdef inline int own_memory_at(const Model *g) noexcept nogil:
    return steered_at(g) + g.k + (g.n + g.p) * (g.n + g.p)


cdef inline real to_scaled(const Observer *o, int signal, real value) noexcept nogil:
    return (value - o.centre[signal]) / o.unit[signal]


cdef inline int is_credible(const Observer *o, real scaled) noexcept nogil:
    """Every comparison with NaN is false."""
    return size_of(scaled) <= o.model.farthest


cdef inline real wrapped(real difference, real period) noexcept nogil:
    """The short way round. With a period of 0, or with NaN, there is none."""
    cdef int turns
    if not size_of(difference) < 1000000 * period:
        return difference
    turns = <int>(difference / period + (0.5 if difference > 0 else -0.5))
    return difference - period * <real>(turns)


cdef inline const real *row_at(const Rows *rows, int t, int width) noexcept nogil:
    return rows.values + width * (t if t < rows.count else rows.count - 1)


cdef inline int are_sound(const Observer *o, const Ahead *ahead) noexcept nogil:
    """The first row of disturbances is a reading, and so may be missing."""
    cdef const Model *g = &o.model
    cdef int i, t, is_sound = (ahead.low.count > 0) == (ahead.high.count > 0)
    cdef real low, high, value
    if (g.k > 0 and ahead.set_points.count < 1) or (g.q > 0 and ahead.disturbances.count < 1):
        return 0
    for i in range(ahead.set_points.count * g.k):
        is_sound = is_sound and ahead.set_points.values[i] - ahead.set_points.values[i] == 0
    for i in range(ahead.prices.count * g.m):
        is_sound = is_sound and ahead.prices.values[i] - ahead.prices.values[i] == 0
    for i in range(g.q):
        for t in range(1, ahead.disturbances.count):
            value = to_scaled(o, g.p + g.m + i, ahead.disturbances.values[t * g.q + i])
            is_sound = is_sound and is_credible(o, value)
    for t in range(ahead.low.count if ahead.low.count > ahead.high.count else ahead.high.count):
        for i in range(g.p if is_sound else 0):
            low = to_scaled(o, i, row_at(&ahead.low, t, g.p)[i])
            high = to_scaled(o, i, row_at(&ahead.high, t, g.p)[i])
            is_sound = is_sound and low <= high and low <= g.farthest and high >= -g.farthest
            is_sound = is_sound and (o.periods[i] == 0 or (low < -g.farthest and high > g.farthest))
    return is_sound


cdef inline real *linearise(const Model *g, real *work) noexcept nogil:
    """The Jacobian of the last prediction in the state and the loads."""
    cdef int i, j, load, n = g.n, p = g.p
    cdef const real *jacobian = jacobian_of_change(g, work)
    cdef real *a = work + matrix_at(g, 1)
    cdef real total
    for i in range(n):
        for j in range(n):
            a[i * (n + p) + j] = jacobian[j]
        for load in range(p):
            total = g.on_states[i * p + load]
            for j in range(g.m):
                total += jacobian[n + j] * g.on_actions[j * p + load]
            a[i * (n + p) + n + load] = total
        jacobian += n + g.m + g.q
    return a


cdef inline void correct(
    int size, real *x, real *covariance, const real *link, real error, real variance
) noexcept nogil:
    """Kalman's correction by one error of that variance, whose covariance with `x` is `link`."""
    cdef int i, j
    cdef real weight = 1 / variance
    for i in range(size):
        x[i] += link[i] * weight * error
        for j in range(size):
            covariance[i * size + j] -= link[i] * link[j] * weight


cdef inline void propagate(const Observer *o, real *x, real *covariance, real *work) noexcept nogil:
    cdef const Model *g = &o.model
    cdef int i, j, e, n = g.n, size = n + g.p
    cdef const real *change = predict(g, x, work)
    cdef const real *a = linearise(g, work)
    cdef real *half = work + matrix_at(g, 2)
    cdef real total
    advance(g, x, change, x)
    for i in range(size):
        for j in range(size):
            total = covariance[i * size + j]
            if i < n:
                for e in range(size):
                    total += a[i * size + e] * covariance[j * size + e]
            half[i * size + j] = total
    for i in range(size):
        for j in range(i + 1):
            total = half[i * size + j] + o.process_noise[i * size + j]
            if j < n:
                for e in range(size):
                    total += half[i * size + e] * a[j * size + e]
            covariance[i * size + j] = covariance[j * size + i] = total


cdef inline void find_rest(
    const Observer *o, real *x, real *covariance, const real *y, real *work
) noexcept nogil:
    """The hidden states and loads with which the plant would rest at these readings, so that there
    is no bump. A Newton step is a correction by each equation in turn."""
    cdef const Model *g = &o.model
    cdef int i, j, e, iteration, n = g.n, p = g.p, size = n + p
    cdef real *link = work + part_at(g, LINK)
    cdef real *step = work + part_at(g, ROW)
    cdef const real *change
    cdef const real *a
    cdef real error, variance
    for i in range(size):
        x[i] = y[i] if i < p else 0
    for i in range(p, n):
        x[i] = o.usual[(i - p) * (1 + p)]
        for j in range(p):
            x[i] += o.usual[(i - p) * (1 + p) + 1 + j] * y[j]
    for iteration in range(o.newton):
        change = predict(g, x, work)
        a = linearise(g, work)
        for i in range(size):
            step[i] = 0
            for j in range(size):
                covariance[i * size + j] = 1 if i == j and i >= p else 0
        for e in range(n):
            error = -change[e]
            variance = 0
            for i in range(size):
                link[i] = 0
            for i in range(p, size):
                for j in range(p, size):
                    link[i] += covariance[i * size + j] * a[j]
                error -= a[i] * step[i]
                variance += a[i] * (link[i] + o.damping * a[i])
            if variance > 0:
                correct(size, step, covariance, link, error, variance)
            a += size
        for i in range(p, size):
            x[i] += within(step[i], -1, 1) / <real>(1 + iteration // 4)
    for i in range(size * size):
        covariance[i] = o.covariance[i]
    for i in range(n, size):
        covariance[i * size + i] += o.unrest * x[i] * x[i]


cdef inline real from_middle(const Model *g, int i, real value) noexcept nogil:
    """The distance of an output from the middle of its data."""
    return value - (g.reach[i] + g.reach[g.n + g.m + g.q + i]) / 2


cdef inline int keep_to_branch(const Observer *o, real *x) noexcept nogil:
    """Keep each output that wraps on the branch that the model knows. Whether one had left it."""
    cdef int i, j, has_turned = 0, size = o.model.n + o.model.p
    cdef real distance
    for i in range(o.model.p):
        distance = from_middle(&o.model, i, x[i])
        if o.periods[i] > 0 and size_of(distance) > o.branch * o.periods[i]:
            has_turned = 1
            for j in range(size):
                x[j] += o.turns[i * size + j] * (-1 if distance > 0 else 1)
    return has_turned


cdef inline int observe(
    const Observer *o, real *memory, const real *measured, const real *disturbances, real *work
) noexcept nogil:
    """A step of the filter. The newest actions are then the last ones, for the law to move."""
    cdef const Model *g = &o.model
    cdef int i, j, is_whole = 1, p = g.p, size = g.n + p
    cdef real *x = memory + ESTIMATE
    cdef real *buffers = x + size
    cdef real *covariance = memory + steered_at(g) + g.k
    cdef real *y = work + part_at(g, READINGS)
    cdef real *link = work + part_at(g, LINK)
    cdef real value
    if memory[STARTED] != 0:
        propagate(o, x, covariance, work)
    shift(g, buffers)
    for j in range(g.m, g.m + g.q):
        value = to_scaled(o, p + j, disturbances[j - g.m])
        if is_credible(o, value):
            buffers[g.newest[j]] = value
        else:
            is_whole = 0
    for i in range(p):
        y[i] = to_scaled(o, i, measured[i])
        is_whole = is_whole and is_credible(o, y[i])
    memory[MISSING] = 0 if is_whole else memory[MISSING] + 1
    if memory[MISSING] > <real>(o.most_missing):
        memory[STARTED] = 0
    # A covariance that has overflowed or lost its sign would never recover.
    for i in range(p):
        if not (covariance[i * size + i] + o.noise[i] > 0 and is_credible(o, x[i] - x[i])):
            memory[STARTED] = 0

    if memory[STARTED] != 0:
        for i in range(p):
            for j in range(size):
                link[j] = covariance[i * size + j]
            if is_credible(o, y[i]):
                value = wrapped(y[i] - x[i], o.periods[i])
                correct(size, x, covariance, link, value, link[i] + o.noise[i])
        return STEP_OK if is_whole else STEP_COASTING
    if not is_whole:
        return STEP_BLIND
    for j in range(g.m + g.q):
        for i in range(g.newest[j], g.delayed[j]):
            buffers[i + 1] = buffers[i]
    for i in range(p):
        value = from_middle(g, i, y[i])
        y[i] += wrapped(value, o.periods[i]) - value
    find_rest(o, x, covariance, y, work)
    for i in range(g.k):
        memory[steered_at(g) + i] = within(y[i], o.allowed[i], o.allowed[g.k + i])
    memory[STARTED] = 1
    return STEP_OK


cdef inline int overrule(const Observer *o, real *memory, const real *u) noexcept nogil:
    """The last action was `u`."""
    cdef const Model *g = &o.model
    cdef int j
    for j in range(g.m):
        if not is_credible(o, to_scaled(o, g.p + j, u[j])):
            return STEP_BAD_INPUT
    for j in range(g.m):
        memory[ESTIMATE + g.n + g.p + g.newest[j]] = to_scaled(o, g.p + j, u[j])
    return STEP_OK


cdef inline int start_controller(
    const Observer *o, real *memory, int size, const real *u
) noexcept nogil:
    """The plant has been at rest under `u`. With bad input, it is taken to be the middle action."""
    cdef const Model *g = &o.model
    cdef int i, j
    for i in range(size):
        memory[i] = 0
    for j in range(g.m):
        memory[ESTIMATE + g.n + g.p + g.newest[j]] = (o.bounds[j] + o.bounds[g.m + j]) / 2
    return overrule(o, memory, u)


cdef inline void write_action(const Observer *o, const real *memory, real *u) noexcept nogil:
    cdef const Model *g = &o.model
    cdef int j
    cdef real action
    for j in range(g.m):
        action = o.centre[g.p + j] + o.unit[g.p + j] * memory[ESTIMATE + g.n + g.p + g.newest[j]]
        u[j] = within(action, o.user_bounds[j], o.user_bounds[g.m + j])
