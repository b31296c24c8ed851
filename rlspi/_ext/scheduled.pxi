"""The law of a version 2 file: a scheduled gain behind a reference governor. None is designed now.

The library compiles this text, and the export translates it.
"""

cdef enum:
    UNITS = 16

# Its parts of the scratch space, which follow the observer's.
cdef enum:
    RAW, SIGNALS, TARGET, TRIED, AHEAD, BASE, PUSHED, PARTS

ctypedef struct Scheduled:
    Observer observer
    int gains, steady, horizon, halvings, sweeps
    Sparse signals
    const int *steady_of
    const real *first
    const real *second
    const real *limits
    const real *steady_bounds
    const real *steady_drift
    const real *steady_slope
    const real *steady_pull


cdef inline int own_part_at(const Model *g, int which) noexcept nogil:
    return matrix_at(g, 3) + which * 2 * (g.n + g.p + g.m + g.buffers)


cdef inline void act(
    const Scheduled *c, real *x, const real *set_point, real *work
) noexcept nogil:
    """Move the newest actions. The move is a gain times signals that are all 0 at rest on the set
    point, and a layer of UNITS units, the last of them constant, schedules that gain."""
    cdef const Observer *o = &c.observer
    cdef const Model *g = &o.model
    cdef int i, j, h, n = g.n, m = g.m
    cdef const real *change = predict(g, x, work)
    cdef real *buffers = x + n + g.p
    cdef real *raw = work + own_part_at(g, RAW)
    cdef real *signals = work + own_part_at(g, SIGNALS)
    cdef real units[UNITS]
    cdef real sums[UNITS]
    cdef real move
    for i in range(n):
        raw[i] = x[i]
        raw[n + g.buffers + i] = change[i]
    for i in range(g.buffers):
        raw[n + i] = buffers[i]
    for i in range(g.k):
        raw[2 * n + g.buffers + i] = set_point[i]
    evaluate(&c.signals, raw, signals, work)
    for h in range(UNITS):
        units[h] = 0
    for i in range(c.signals.outputs):
        for h in range(UNITS):
            units[h] += c.first[i * UNITS + h] * signals[i]
    for h in range(UNITS):
        units[h] /= 1 + size_of(units[h])
    units[UNITS - 1] = 1
    for j in range(m):
        for h in range(UNITS):
            sums[h] = 0
        for i in range(c.gains):
            for h in range(UNITS):
                sums[h] += c.second[(j * c.gains + i) * UNITS + h] * signals[i]
        move = 0
        for h in range(UNITS):
            move += sums[h] * units[h]
        if move == move:
            move = buffers[g.newest[j]] + within(move, -o.most[j], o.most[j])
            buffers[g.newest[j]] = within(move, o.bounds[j], o.bounds[m + j])


cdef inline void make_reachable(
    const Scheduled *c, const real *x, real *target, real *work
) noexcept nogil:
    """Replace the set point by the nearest whose steady state keeps the limits (Hildreth's method).
    The steady values are linear about the estimate, and so exact once the plant is there."""
    cdef const Observer *o = &c.observer
    cdef const Model *g = &o.model
    cdef int i, s, _, has_moved, n = g.n, k = g.k
    cdef const real *change = predict(g, x, work)
    cdef real *base = work + own_part_at(g, BASE)
    cdef real *pushed = work + own_part_at(g, PUSHED)
    cdef real value, push
    for s in range(c.steady):
        base[s] = x[c.steady_of[s]]
        pushed[s] = 0
        for i in range(n):
            base[s] += c.steady_drift[s * n + i] * change[i]
    for _ in range(c.sweeps):
        has_moved = 0
        for s in range(c.steady):
            value = base[s] - pushed[s]
            for i in range(k):
                value += c.steady_slope[s * k + i] * (target[i] - x[i])
            push = within(value, c.steady_bounds[s], c.steady_bounds[c.steady + s]) - value
            for i in range(k):
                target[i] += c.steady_pull[s * k + i] * (push - pushed[s])
            has_moved = has_moved or push != pushed[s]
            pushed[s] = push
        if not has_moved:
            break
    for i in range(k):
        target[i] = within(target[i], o.allowed[i], o.allowed[k + i])


cdef inline real excess(
    const Scheduled *c, const real *now, const real *set_point, real enough,
    real *work
) noexcept nogil:
    """How far the closed loop would pass a limit under this set point, up to just over `enough`."""
    cdef const Model *g = &c.observer.model
    cdef int i, _
    cdef real *x = work + own_part_at(g, AHEAD)
    cdef real past, worst = 0
    for i in range(g.n + g.p + g.buffers):
        x[i] = now[i]
    for _ in range(c.horizon):
        act(c, x, set_point, work)
        advance(g, x, predict(g, x, work), x)
        shift(g, x + g.n + g.p)
        for i in range(g.p):
            past = size_of(x[i] - within(x[i], c.limits[i], c.limits[g.p + i]))
            worst = past if past > worst else worst
        if worst > enough:
            break
    return worst


cdef inline int is_bearable(
    const Scheduled *c, const real *memory, real share, real bearable, real *work
) noexcept nogil:
    """Whether the set point can go that share of the way to the target."""
    cdef const Model *g = &c.observer.model
    cdef int i
    cdef const real *governed = memory + steered_at(g)
    cdef real *tried = work + own_part_at(g, TRIED)
    for i in range(g.k):
        tried[i] = governed[i] + share * (work[own_part_at(g, TARGET) + i] - governed[i])
    return excess(c, memory + ESTIMATE, tried, bearable, work) <= bearable


cdef inline void govern(
    const Scheduled *c, real *memory, real *work
) noexcept nogil:
    """Go as far towards the target as keeps the limits, or adds no harm."""
    cdef const Model *g = &c.observer.model
    cdef int i, _, is_there = 1
    cdef const real *x = memory + ESTIMATE
    cdef const real *target = work + own_part_at(g, TARGET)
    cdef real *governed = memory + steered_at(g)
    cdef real bearable, share = 1, step = 1
    for i in range(g.k):
        is_there = is_there and governed[i] == target[i]
    if not is_there and excess(c, x, target, 0, work) > 0:
        bearable = excess(c, x, governed, g.farthest, work)
        if bearable == 0 or excess(c, x, target, bearable, work) > bearable:
            share = 0
            for _ in range(c.halvings):
                step /= 2
                if is_bearable(c, memory, share + step, bearable, work):
                    share += step
            # Under a bold gain even the least of those may be too far, and it would never move.
            for _ in range(c.halvings):
                if share > 0:
                    break
                step /= 4
                share = step if is_bearable(c, memory, step, bearable, work) else 0
    for i in range(g.k):
        governed[i] = target[i] - (1 - share) * (target[i] - governed[i])


cdef inline int step_scheduled(
    const Scheduled *c, real *memory, const real *y, const Ahead *ahead, real *u,
    real *work
) noexcept nogil:
    """It reads only the first rows, and can keep no limits or prices but its task's."""
    cdef const Observer *o = &c.observer
    cdef const Model *g = &o.model
    cdef int i, status = STEP_BAD_INPUT
    cdef real *target = work + own_part_at(g, TARGET)
    if are_sound(o, ahead) and ahead.low.count < 1 and ahead.prices.count < 1:
        status = observe(o, memory, y, ahead.disturbances.values, work)
    if status == STEP_OK or status == STEP_COASTING:
        for i in range(g.k):
            target[i] = to_scaled(o, i, ahead.set_points.values[i])
            target[i] = within(target[i], o.allowed[i], o.allowed[g.k + i])
        if c.steady:
            make_reachable(c, memory + ESTIMATE, target, work)
        govern(c, memory, work)
        act(c, memory + ESTIMATE, memory + steered_at(g), work)
    write_action(o, memory, u)
    return status
