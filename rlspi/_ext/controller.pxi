"""One step of a tracking controller. The library compiles this text, and the export translates it.

Signals are in scaled units, except at the entry points. There are n states, of which the first p
are measured and the first k follow set points; m actions; and q measured disturbances.

An extended Kalman filter estimates the state and p constant loads. Each input has a delay line,
newest first, from `newest[j]` to the entry `felt[j]` that reaches the plant.
"""

cdef enum:
    UNITS = 16

cdef enum:
    STEP_OK, STEP_COASTING, STEP_BLIND, STEP_BAD_INPUT

# The memory: whether the filter has started, how many readings in a row were missing, and from
# ESTIMATE on the state, the loads, the delay lines, the governed set points and the covariance.
cdef enum:
    STARTED, MISSING, ESTIMATE

# The parts of the scratch space, each long enough for any of its uses.
cdef enum:
    POINT, INSIDE, CHANGE, RAW, SIGNALS, READINGS, TARGET, TRIED, AHEAD, LINK, ROW, VECTORS

ctypedef struct Law:
    int n, p, k, m, q, line, gains, steady, horizon, halvings, sweeps, newton, most_missing, table
    real farthest, damping
    Sparse change, jacobian, signals
    const int *newest
    const int *felt
    const int *steady_of
    const real *centre
    const real *unit
    const real *reach
    const real *outside
    const real *on_actions
    const real *on_states
    const real *usual
    const real *noise
    const real *wander
    const real *spread
    const real *first
    const real *second
    const real *bounds
    const real *user_bounds
    const real *most
    const real *limits
    const real *allowed
    const real *steady_bounds
    const real *steady_drift
    const real *steady_slope
    const real *steady_pull


cdef inline int memory_size(const Law *c) noexcept nogil:
    return ESTIMATE + c.n + c.p + c.line + c.k + (c.n + c.p) * (c.n + c.p)


cdef inline int part_at(const Law *c, int which) noexcept nogil:
    return c.table + which * 2 * (c.n + c.p + c.m + c.line)


cdef inline real *part(const Law *c, real *work, int which) noexcept nogil:
    return work + part_at(c, which)


cdef inline int matrix_at(const Law *c, int which) noexcept nogil:
    return part_at(c, VECTORS + which * (c.n + c.p))


cdef inline real *predict(const Law *c, const real *x, real *work) noexcept nogil:
    """The model's next change of state. `x` is the state, the loads and the delay lines."""
    cdef int i, j, load, n = c.n, p = c.p, size = n + c.m + c.q
    cdef real *z = part(c, work, POINT)
    cdef real *inside = part(c, work, INSIDE)
    cdef real *change = part(c, work, CHANGE)
    cdef real value
    for j in range(size):
        value = x[j] if j < n else x[n + p + c.felt[j - n]]
        if j >= n and j < n + c.m:
            for load in range(p):
                value += c.on_actions[(j - n) * p + load] * x[n + load]
        z[j] = value
        inside[j] = within(value, c.reach[j], c.reach[size + j])
    evaluate(&c.change, inside, change, work)
    for j in range(size):
        if z[j] != inside[j]:
            for i in range(n):
                change[i] += c.outside[i * size + j] * (z[j] - inside[j])
    for load in range(c.m, p):
        for i in range(n):
            change[i] += c.on_states[i * p + load] * x[n + load]
    return change


cdef inline real *linearise(const Law *c, real *work) noexcept nogil:
    """The slopes of the last prediction in the state and the loads."""
    cdef int i, j, load, n = c.n, p = c.p, size = n + c.m + c.q
    cdef const real *z = part(c, work, POINT)
    cdef const real *inside = part(c, work, INSIDE)
    cdef real *slopes = work + matrix_at(c, 0)
    cdef real *a = work + matrix_at(c, 1)
    cdef real total
    evaluate(&c.jacobian, inside, slopes, work)
    for i in range(n):
        for j in range(size):
            if z[j] != inside[j]:
                slopes[j] = c.outside[i * size + j]
        for j in range(n):
            a[i * (n + p) + j] = slopes[j]
        for load in range(p):
            total = c.on_states[i * p + load]
            for j in range(c.m):
                total += slopes[n + j] * c.on_actions[j * p + load]
            a[i * (n + p) + n + load] = total
        slopes += size
    return a


cdef inline void advance(const Law *c, real *x, const real *change) noexcept nogil:
    cdef int i
    for i in range(c.n):
        x[i] = within(x[i] + change[i], -c.farthest, c.farthest)


cdef inline void shift(const Law *c, real *line) noexcept nogil:
    """Time passes, and each input stays as it is."""
    cdef int i, j
    for j in range(c.m + c.q):
        for i in range(c.felt[j], c.newest[j], -1):
            line[i] = line[i - 1]


cdef inline void correct(
    int size, real *x, real *spread, const real *link, real error, real variance
) noexcept nogil:
    """Kalman's correction by one error of that variance, whose covariance with `x` is `link`."""
    cdef int i, j
    cdef real weight = 1 / variance
    for i in range(size):
        x[i] += link[i] * weight * error
        for j in range(size):
            spread[i * size + j] -= link[i] * link[j] * weight


cdef inline void propagate(const Law *c, real *x, real *spread, real *work) noexcept nogil:
    cdef int i, j, e, n = c.n, size = n + c.p
    cdef const real *change = predict(c, x, work)
    cdef const real *a = linearise(c, work)
    cdef real *half = work + matrix_at(c, 2)
    cdef real total
    advance(c, x, change)
    for i in range(size):
        for j in range(size):
            total = spread[i * size + j]
            if i < n:
                for e in range(size):
                    total += a[i * size + e] * spread[j * size + e]
            half[i * size + j] = total
    for i in range(size):
        for j in range(i + 1):
            total = half[i * size + j] + c.wander[i * size + j]
            if j < n:
                for e in range(size):
                    total += half[i * size + e] * a[j * size + e]
            spread[i * size + j] = spread[j * size + i] = total


cdef inline void find_rest(
    const Law *c, real *x, real *spread, const real *y, real *work
) noexcept nogil:
    """The hidden states and loads with which the plant would rest at these readings, so that there
    is no bump. A Newton step is a correction by each equation in turn."""
    cdef int i, j, e, iteration, n = c.n, p = c.p, size = n + p
    cdef real *link = part(c, work, LINK)
    cdef real *step = part(c, work, ROW)
    cdef const real *change
    cdef const real *a
    cdef real error, variance
    for i in range(size):
        x[i] = y[i] if i < p else 0
    for i in range(p, n):
        x[i] = c.usual[(i - p) * (1 + p)]
        for j in range(p):
            x[i] += c.usual[(i - p) * (1 + p) + 1 + j] * y[j]
    for iteration in range(c.newton):
        change = predict(c, x, work)
        a = linearise(c, work)
        for i in range(size):
            step[i] = 0
            for j in range(size):
                spread[i * size + j] = 1 if i == j and i >= p else 0
        for e in range(n):
            error = -change[e]
            variance = 0
            for i in range(size):
                link[i] = 0
            for i in range(p, size):
                for j in range(p, size):
                    link[i] += spread[i * size + j] * a[j]
                error -= a[i] * step[i]
                variance += a[i] * (link[i] + c.damping * a[i])
            if variance > 0:
                correct(size, step, spread, link, error, variance)
            a += size
        for i in range(p, size):
            x[i] += within(step[i], -1, 1) / <real>(1 + iteration // 4)
    for i in range(size * size):
        spread[i] = c.spread[i]


cdef inline void act(const Law *c, real *x, const real *set_point, real *work) noexcept nogil:
    """Move the newest actions. The move is a gain times signals that are all 0 at rest on the set
    point, and a layer of UNITS units, the last of them constant, schedules that gain."""
    cdef int i, j, h, n = c.n, m = c.m
    cdef const real *change = predict(c, x, work)
    cdef real *line = x + n + c.p
    cdef real *raw = part(c, work, RAW)
    cdef real *signals = part(c, work, SIGNALS)
    cdef const real *weights
    cdef real units[UNITS]
    cdef real sums[UNITS]
    cdef real move, signal
    for i in range(n):
        raw[i] = x[i]
        raw[n + c.line + i] = change[i]
    for i in range(c.line):
        raw[n + i] = line[i]
    for i in range(c.k):
        raw[2 * n + c.line + i] = set_point[i]
    evaluate(&c.signals, raw, signals, work)
    for h in range(UNITS):
        units[h] = 0
    for i in range(c.signals.outputs):
        signal = signals[i]
        weights = c.first + i * UNITS
        for h in range(UNITS):
            units[h] += weights[h] * signal
    for h in range(UNITS):
        units[h] /= 1 + size_of(units[h])
    units[UNITS - 1] = 1
    for j in range(m):
        for h in range(UNITS):
            sums[h] = 0
        for i in range(c.gains):
            signal = signals[i]
            weights = c.second + (j * c.gains + i) * UNITS
            for h in range(UNITS):
                sums[h] += weights[h] * signal
        move = 0
        for h in range(UNITS):
            move += sums[h] * units[h]
        if move == move:
            move = within(move, -c.most[j], c.most[j])
            line[c.newest[j]] = within(line[c.newest[j]] + move, c.bounds[j], c.bounds[m + j])


cdef inline void make_reachable(
    const Law *c, const real *x, real *target, real *work
) noexcept nogil:
    """Replace the set point by the nearest whose steady state keeps the limits (Hildreth's method).
    The steady values are linear about the estimate, and so exact once the plant is there."""
    cdef int i, s, _, has_moved, n = c.n, k = c.k
    cdef const real *change = predict(c, x, work)
    cdef real *base = part(c, work, ROW)
    cdef real *pushed = part(c, work, LINK)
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
        target[i] = within(target[i], c.allowed[i], c.allowed[k + i])


cdef inline real excess(
    const Law *c, const real *now, const real *set_point, real enough, real *work
) noexcept nogil:
    """How far the closed loop would pass a limit under this set point, up to just over `enough`."""
    cdef int i, _
    cdef real *x = part(c, work, AHEAD)
    cdef real past, worst = 0
    for i in range(c.n + c.p + c.line):
        x[i] = now[i]
    for _ in range(c.horizon):
        act(c, x, set_point, work)
        advance(c, x, predict(c, x, work))
        shift(c, x + c.n + c.p)
        for i in range(c.p):
            past = size_of(x[i] - within(x[i], c.limits[i], c.limits[c.p + i]))
            worst = past if past > worst else worst
        if worst > enough:
            break
    return worst


cdef inline int is_bearable(
    const Law *c, const real *x, const real *governed, const real *target, real share,
    real bearable, real *work
) noexcept nogil:
    """Whether the set point can go that share of the way to the target."""
    cdef int i
    cdef real *tried = part(c, work, TRIED)
    for i in range(c.k):
        tried[i] = governed[i] + share * (target[i] - governed[i])
    return excess(c, x, tried, bearable, work) <= bearable


cdef inline void govern(
    const Law *c, const real *x, real *governed, const real *target, real *work
) noexcept nogil:
    """A reference governor: go as far towards the target as keeps the limits, or adds no harm."""
    cdef int i, _, is_there = 1
    cdef real bearable, share = 1, step = 1
    for i in range(c.k):
        is_there = is_there and governed[i] == target[i]
    if not is_there and excess(c, x, target, 0, work) > 0:
        bearable = excess(c, x, governed, c.farthest, work)
        if bearable == 0 or excess(c, x, target, bearable, work) > bearable:
            share = 0
            for _ in range(c.halvings):
                step /= 2
                if is_bearable(c, x, governed, target, share + step, bearable, work):
                    share += step
            # Under a bold gain even the least of those may be too far, and it would never move.
            for _ in range(c.halvings):
                if share > 0:
                    break
                step /= 4
                share = step if is_bearable(c, x, governed, target, step, bearable, work) else 0
    for i in range(c.k):
        governed[i] = target[i] - (1 - share) * (target[i] - governed[i])


cdef inline real to_scaled(const Law *c, int signal, real value) noexcept nogil:
    return (value - c.centre[signal]) / c.unit[signal]


cdef inline int is_credible(const Law *c, real scaled) noexcept nogil:
    """Every comparison with NaN is false."""
    return size_of(scaled) <= c.farthest


cdef inline int overrule(const Law *c, real *memory, const real *u) noexcept nogil:
    """The last action was `u`."""
    cdef int j
    for j in range(c.m):
        if not is_credible(c, to_scaled(c, c.p + j, u[j])):
            return STEP_BAD_INPUT
    for j in range(c.m):
        memory[ESTIMATE + c.n + c.p + c.newest[j]] = to_scaled(c, c.p + j, u[j])
    return STEP_OK


cdef inline int start_controller(const Law *c, real *memory, const real *u) noexcept nogil:
    """The plant has been at rest under `u`. With bad input, it is taken to be the middle action."""
    cdef int i, j
    for i in range(memory_size(c)):
        memory[i] = 0
    for j in range(c.m):
        memory[ESTIMATE + c.n + c.p + c.newest[j]] = (c.bounds[j] + c.bounds[c.m + j]) / 2
    return overrule(c, memory, u)


cdef inline int update(
    const Law *c, real *memory, const real *measured, const real *set_point,
    const real *disturbances, real *work
) noexcept nogil:
    cdef int i, j, is_whole = 1, p = c.p, k = c.k, m = c.m, size = c.n + p
    cdef real *x = memory + ESTIMATE
    cdef real *line = x + size
    cdef real *governed = line + c.line
    cdef real *spread = governed + k
    cdef real *y = part(c, work, READINGS)
    cdef real *target = part(c, work, TARGET)
    cdef real *link = part(c, work, LINK)
    cdef real value
    for i in range(k):
        if set_point[i] - set_point[i] != 0:
            return STEP_BAD_INPUT
        target[i] = within(to_scaled(c, i, set_point[i]), c.allowed[i], c.allowed[k + i])
    if memory[STARTED] != 0:
        propagate(c, x, spread, work)
    shift(c, line)
    for j in range(m, m + c.q):
        value = to_scaled(c, p + j, disturbances[j - m])
        if is_credible(c, value):
            line[c.newest[j]] = value
        else:
            is_whole = 0
    for i in range(p):
        y[i] = to_scaled(c, i, measured[i])
        is_whole = is_whole and is_credible(c, y[i])
    memory[MISSING] = 0 if is_whole else memory[MISSING] + 1
    if memory[MISSING] > <real>(c.most_missing):
        memory[STARTED] = 0
    # A covariance that has overflowed or lost its sign would never recover.
    for i in range(p):
        if not (spread[i * size + i] + c.noise[i] > 0 and is_credible(c, x[i] - x[i])):
            memory[STARTED] = 0

    if memory[STARTED] != 0:
        for i in range(p):
            for j in range(size):
                link[j] = spread[i * size + j]
            if is_credible(c, y[i]):
                correct(size, x, spread, link, y[i] - x[i], link[i] + c.noise[i])
    elif is_whole:
        for j in range(m + c.q):
            for i in range(c.newest[j], c.felt[j]):
                line[i + 1] = line[i]
        find_rest(c, x, spread, y, work)
        for i in range(k):
            governed[i] = within(y[i], c.allowed[i], c.allowed[k + i])
        memory[STARTED] = 1
    else:
        return STEP_BLIND
    if c.steady:
        make_reachable(c, x, target, work)
    if c.horizon:
        govern(c, x, governed, target, work)
    else:
        for i in range(k):
            governed[i] = target[i]
    act(c, x, governed, work)
    return STEP_OK if is_whole else STEP_COASTING


cdef inline int step_controller(
    const Law *c, real *memory, const real *y, const real *set_point, const real *disturbances,
    real *u, real *work
) noexcept nogil:
    """With STEP_BLIND or STEP_BAD_INPUT, `u` is the last action."""
    cdef int j, status = update(c, memory, y, set_point, disturbances, work)
    cdef real action
    for j in range(c.m):
        action = c.centre[c.p + j] + c.unit[c.p + j] * memory[ESTIMATE + c.n + c.p + c.newest[j]]
        u[j] = within(action, c.user_bounds[j], c.user_bounds[c.m + j])
    return status
