"""A plan and its cost: policy evaluation. planner.pxi improves it.

The library compiles this text, and the export translates it. It allocates nothing.

A plan starts `lead` steps from now, when the first action can reach the plant. A stage's state s is
the model's and the actions w that last reached the plant, and its control is their move. An action
with a longer dead time is fixed for its first stages. A stage costs

    errors (x - r)^2 + penalties hinge(x) + moves move^2 + prices w + (w - home)' pull (w - home)

After the last stage the LQR takes over, in velocity form: its move is `gain` times z, and its cost
z' `value` z, where z is the errors and the next change of state. A plan ends at the first stage
from which that LQR can meet no bound, no limit and no change in the rows ahead. If that is its
first, there is nothing to plan.
"""

# A plan has from `shortest` to `horizon` stages, and at most `settling` after the last change in
# the rows ahead has told. No disturbance has a longer dead time than `lag`.
# A step takes up to `sweeps` improvements and `trials` rollouts of them.
# The LQR takes over only under a cost to go of `settled`. It moves an output or an action by at
# most the root of z' `travel` z times its entry in `spans`.
ctypedef struct Planner:
    Observer observer
    int horizon, settling, shortest, lead, lag, sweeps, trials, has_economy
    real settled, shrink, tolerance, agreement, slight
    const real *errors
    const real *moves
    const real *penalties
    const real *rounding
    const real *back_off
    const real *clearance
    const real *slack
    const real *limits
    const real *prices
    const real *price_weights
    const real *pull
    const real *value
    const real *gain
    const real *travel
    const real *spans

# One step's work. `rows` holds (set points, disturbances, low, high, prices) for `count` steps.
# `policy` has a row (K, offset) for each stage and action, whose move is K s + offset; `steps` is
# what the last improvement would add to those offsets. `path` is the last rollout.
ctypedef struct Plan:
    const Ahead *ahead
    const real *loads
    const real *buffers
    const real *home
    real *policy
    real *work
    real *rows
    real *path
    real *steps
    real *velocity
    real *matrices
    int count, stages, is_limited, is_settled, is_past


cdef inline int row_width(const Model *g) noexcept nogil:
    return g.k + g.q + 2 * g.p + g.m


cdef inline const real *row_of(const Planner *c, const Plan *plan, int step) noexcept nogil:
    cdef int last = plan.count - 1
    return plan.rows + row_width(&c.observer.model) * (step if step < last else last)


cdef inline real limit_at(
    const Planner *c, const Plan *plan, int step, int i, int is_high
) noexcept nogil:
    cdef const Ahead *ahead = plan.ahead
    cdef const Rows *rows = &ahead.high if is_high else &ahead.low
    cdef int p = c.observer.model.p
    if rows.count > 0:
        return to_scaled(&c.observer, i, row_at(rows, step, p)[i])
    return to_scaled(&c.observer, i, c.limits[is_high * p + i])


cdef inline void read_row(const Planner *c, const Plan *plan, int t, real *row) noexcept nogil:
    """A set point stays `back_off` inside the limits, and goes the short way from the one before
    it. On its way there, its output keeps a further `clearance`."""
    cdef const Ahead *ahead = plan.ahead
    cdef const Observer *o = &c.observer
    cdef const Model *g = &o.model
    cdef int i, p = g.p, k = g.k
    cdef real *limits = row + k + g.q
    cdef real low, high, value, before, now
    for i in range(p):
        low = within(limit_at(c, plan, t, i, 0), -3 * g.farthest, g.farthest)
        high = within(limit_at(c, plan, t, i, 1), -g.farthest, 3 * g.farthest)
        limits[i] = within(low + c.back_off[i], low, (low + high) / 2)
        limits[p + i] = within(high - c.back_off[p + i], limits[i], high)
    for i in range(k):
        value = to_scaled(o, i, row_at(&ahead.set_points, t, k)[i])
        value = within(value, o.allowed[i], o.allowed[k + i])
        if o.periods[i] > 0:
            before = row[i - row_width(g)] if t > 0 else plan.loads[i - g.n]
            value = before + wrapped(value - before, o.periods[i])
        low = within(limits[i] + c.rounding[i], limits[i], (limits[i] + limits[p + i]) / 2)
        high = limits[p + i] - (low - limits[i])
        row[i] = within(value, low, high)
        now = plan.loads[i - g.n]
        value = (high - low) / 4 if (high - low) / 4 < c.clearance[i] else c.clearance[i]
        low = (now if now > row[i] else row[i]) - low
        high -= now if now < row[i] else row[i]
        limits[i] += within(low / 2 - c.rounding[i], 0, value)
        limits[p + i] -= within(high / 2 - c.rounding[i], 0, value)
    for i in range(g.q):
        value = to_scaled(o, p + g.m + i, row_at(&ahead.disturbances, t, g.q)[i])
        row[k + i] = value if is_credible(o, value) else plan.buffers[g.newest[g.m + i]]
    for i in range(g.m):
        value = row_at(&ahead.prices, t, g.m)[i] if ahead.prices.count > 0 else c.prices[i]
        limits[2 * p + i] = c.price_weights[i] * value


cdef inline void gather(const Planner *c, Plan *plan) noexcept nogil:
    """The rows up to the last that differs from the one before it."""
    cdef const Ahead *ahead = plan.ahead
    cdef const Model *g = &c.observer.model
    cdef int i, t, width = row_width(g), given = 1
    cdef real *row = plan.rows
    given = ahead.set_points.count if ahead.set_points.count > given else given
    given = ahead.disturbances.count if ahead.disturbances.count > given else given
    given = ahead.low.count if ahead.low.count > given else given
    given = ahead.high.count if ahead.high.count > given else given
    given = ahead.prices.count if ahead.prices.count > given else given
    if given > c.lead + c.horizon:
        given = c.lead + c.horizon + 1
    plan.count = 1
    plan.is_limited = 0
    for t in range(given):
        read_row(c, plan, t, row)
        for i in range(2 * g.p):
            plan.is_limited = plan.is_limited or size_of(row[g.k + g.q + i]) < 2 * g.farthest
        for i in range(width if t > 0 else 0):
            plan.count = t + 1 if row[i] != row[i - width] else plan.count
        row += width


cdef inline void locate_stage(
    const Planner *c, const Plan *plan, int step, const real *x, const real *actions
) noexcept nogil:
    """`step` counts from now."""
    cdef const Model *g = &c.observer.model
    cdef int j, since
    cdef real *inputs = plan.work + part_at(g, POINT) + g.n
    for j in range(g.m):
        inputs[j] = actions[j]
    for j in range(g.m, g.m + g.q):
        since = step - (g.delayed[j] - g.newest[j])
        if since > 0:
            inputs[j] = row_of(c, plan, since)[g.k + j - g.m]
        else:
            inputs[j] = plan.buffers[g.delayed[j] - step]
    locate(g, x, plan.loads, plan.work)


cdef inline const real *stage_change(
    const Planner *c, const Plan *plan, int step, const real *x, const real *actions
) noexcept nogil:
    locate_stage(c, plan, step, x, actions)
    return change_there(&c.observer.model, plan.loads, plan.work)


cdef inline real hinge(real excess, real rounding, real *slope, real *curvature) noexcept nogil:
    """The square of what is above 0, rounded. It adds to its slope and curvature, both halved."""
    cdef real bend = within(excess + rounding, 0, 2 * rounding)
    cdef real beyond = excess - rounding if excess > rounding else 0
    cdef real share = bend / (2 * rounding)
    slope[0] += bend * share / 2 + beyond
    curvature[0] += share
    return bend * bend * share / 3 + beyond * (excess + rounding)


cdef inline real limit_cost(
    const Planner *c, const real *row, int i, real output, real *derivatives
) noexcept nogil:
    """Of one output. `derivatives` gets half its slope and half its curvature."""
    cdef const Model *g = &c.observer.model
    cdef real below = row[g.k + g.q + i] - output, above = output - row[g.k + g.q + g.p + i]
    cdef real cost = 0
    derivatives[0] = derivatives[1] = 0
    if below > -c.rounding[i] or above > -c.rounding[i]:
        cost = hinge(below, c.rounding[i], derivatives, derivatives + 1)
        derivatives[0] = -derivatives[0]
        cost += hinge(above, c.rounding[i], derivatives, derivatives + 1)
        derivatives[0] *= c.penalties[i]
        derivatives[1] *= c.penalties[i]
    return c.penalties[i] * cost


cdef inline int passes_a_limit(
    const Planner *c, const Plan *plan, int step, const real *x
) noexcept nogil:
    cdef const Model *g = &c.observer.model
    cdef const real *limits = row_of(c, plan, step) + g.k + g.q
    cdef const real *slack = c.slack
    cdef int i
    for i in range(g.p if plan.is_limited else 0):
        if x[i] < limits[i] and x[i] < limit_at(c, plan, step, i, 0) - slack[i]:
            return 1
        if x[i] > limits[g.p + i] and x[i] > limit_at(c, plan, step, i, 1) + slack[i]:
            return 1
    return 0


cdef inline real action_price(
    const Planner *c, const Plan *plan, int step, int j, const real *w
) noexcept nogil:
    """Half the price of an action that reaches the plant at that step, and half its pull."""
    cdef const Model *g = &c.observer.model
    cdef int i, since = step - (g.delayed[j] - g.newest[j])
    cdef real total = row_of(c, plan, since if since > 0 else 0)[g.k + g.q + 2 * g.p + j]
    for i in range(g.m):
        total += c.pull[j * g.m + i] * (w[i] - plan.home[i])
    return total


cdef inline void move_range(
    const Planner *c, const Plan *plan, int step, int j, real w, real *ends
) noexcept nogil:
    """The least and the greatest move from `w`, of the action that arrives at that step."""
    cdef const Observer *o = &c.observer
    if step < o.model.delayed[j] - o.model.newest[j]:
        ends[0] = ends[1] = plan.buffers[o.model.delayed[j] - step] - w
    else:
        ends[0] = within(-o.most[j], o.bounds[j] - w, o.bounds[o.model.m + j] - w)
        ends[1] = within(o.most[j], o.bounds[j] - w, o.bounds[o.model.m + j] - w)


cdef inline real dot(const real *a, const real *b, int size) noexcept nogil:
    cdef int i
    cdef real total = 0
    for i in range(size):
        total += a[i] * b[i]
    return total


cdef inline real quadratic(const real *matrix, const real *z, int size) noexcept nogil:
    cdef int i
    cdef real total = 0
    for i in range(size):
        total += z[i] * dot(matrix + i * size, z, size)
    return total


cdef inline real cost_to_go(const Planner *c, const Plan *plan, int t) noexcept nogil:
    """The LQR's, from that stage. This leaves z in `velocity`."""
    cdef const Model *g = &c.observer.model
    cdef int i, step = c.lead + t
    cdef const real *s = plan.path + t * (g.n + g.m)
    cdef const real *change = stage_change(c, plan, step, s, s + g.n)
    cdef real *z = plan.velocity
    for i in range(g.k):
        z[i] = s[i] - row_of(c, plan, step)[i]
    for i in range(g.n):
        z[g.k + i] = change[i]
    return quadratic(c.value, z, g.k + g.n)


cdef inline int has_room(real value, real low, real high, real square) noexcept nogil:
    cdef real room = value - low if value - low < high - value else high - value
    return room > 0 and room * room > square


cdef inline int last_change(const Planner *c, const Plan *plan) noexcept nogil:
    """The stage by which every change in the rows ahead has told."""
    cdef int stage = plan.count - 1 + c.lag - c.lead
    return stage if stage > 0 else 0


cdef inline int is_settled(const Planner *c, const Plan *plan, int t, real cost) noexcept nogil:
    """Whether the LQR can take over at that stage, from which it would cost that much."""
    cdef const Observer *o = &c.observer
    cdef const Model *g = &o.model
    cdef const real *s = plan.path + t * (g.n + g.m)
    cdef const real *limits = row_of(c, plan, plan.count) + g.k + g.q
    cdef int i, is_free = cost < c.settled and t >= c.shortest and t >= last_change(c, plan)
    cdef real travel = quadratic(c.travel, plan.velocity, g.k + g.n) if is_free else 0
    for i in range(g.p if plan.is_limited else 0):
        is_free = is_free and has_room(
            s[i], limits[i] + c.rounding[i], limits[g.p + i] - c.rounding[i], travel * c.spans[i]
        )
    for i in range(g.m):
        is_free = is_free and has_room(
            s[g.n + i], o.bounds[i], o.bounds[g.m + i], travel * c.spans[g.p + i]
        )
    return is_free


cdef inline real take_stage(const Planner *c, Plan *plan, int t, const real *wanted) noexcept nogil:
    """Make the wanted moves as far as they are allowed, and give the stage's cost."""
    cdef const Model *g = &c.observer.model
    cdef int i, j, step = c.lead + t, n = g.n
    cdef const real *s = plan.path + t * (n + g.m)
    cdef real *after = plan.path + (t + 1) * (n + g.m)
    cdef const real *row = row_of(c, plan, step)
    cdef real pair[2]
    cdef real move, cost = 0
    for i in range(g.k):
        cost += c.errors[i] * (s[i] - row[i]) * (s[i] - row[i])
    for j in range(g.m):
        move_range(c, plan, step, j, s[n + j], pair)
        move = within(wanted[j], pair[0], pair[1])
        after[n + j] = s[n + j] + move
        cost += c.moves[j] * move * move
    for j in range(g.m if c.has_economy else 0):
        move = action_price(c, plan, step, j, after + n) + action_price(c, plan, step, j, plan.home)
        cost += move * (after[n + j] - plan.home[j])
    advance(g, s, stage_change(c, plan, step, s, after + n), after)
    for i in range(g.p if plan.is_limited else 0):
        cost += limit_cost(c, row_of(c, plan, step + 1), i, after[i], pair)
    return cost


cdef inline real roll_out(
    const Planner *c, Plan *plan, int first, int stages, real length
) noexcept nogil:
    """Policy evaluation: the cost of that many stages of the policy from its stage `first`, with
    that share of the last improvement."""
    cdef const Model *g = &c.observer.model
    cdef int j, t, size = g.n + g.m
    cdef real *wanted = plan.velocity + g.k + g.n
    cdef const real *row = plan.policy + first * g.m * (size + 1)
    cdef real cost = 0
    for t in range(stages):
        for j in range(g.m):
            wanted[j] = row[size] + dot(row, plan.path + t * size, size)
            wanted[j] += length * plan.steps[t * g.m + j] if length > 0 else 0
            row += size + 1
        cost += take_stage(c, plan, t, wanted)
    return cost


cdef inline real extend(const Planner *c, Plan *plan, int kept) noexcept nogil:
    """Go on from that stage until the LQR can take over. This sets the plan's length, and gives
    the cost from there.

    Near a limit or far from the set point, this first guess only brings the plant to rest. One that
    made for the set point might pass the limit or run away, and a few sweeps would not find the way
    back.
    """
    cdef const Model *g = &c.observer.model
    cdef int j, t, is_safe, size = g.k + g.n
    cdef real *wanted = plan.velocity + size
    cdef real left = 0, cost = 0
    for t in range(kept, c.horizon + 1):
        left = cost_to_go(c, plan, t)
        plan.stages = t
        plan.is_settled = is_settled(c, plan, t, left)
        is_safe = plan.is_settled or (left < c.settled and not plan.is_limited)
        for j in range(0 if is_safe else g.k):
            plan.velocity[j] = 0
        for j in range(g.m):
            wanted[j] = dot(c.gain + j * size, plan.velocity, size)
        if plan.is_settled or t == c.horizon or t >= c.settling + last_change(c, plan):
            break
        cost += take_stage(c, plan, t, wanted)
    return cost + left
