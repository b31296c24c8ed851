"""Policy iteration at each step on the plan of plan.pxi, by Gauss and Newton's method (iLQR).

The library compiles this text, and the export translates it. It allocates nothing.

A step rolls out the last step's policy, and adopts that path. A Riccati sweep then improves the
policy, and a line search adopts its path only if that costs less.
"""

# The matrices of a sweep. Each but the last has the slope as one more column.
cdef enum:
    VALUE, PRODUCT, HESSIAN, COUPLING, FEEDBACK, CURVATURE, MATRICES

# The planner's own memory: one more than the stages of its last plan, or 0 at the start; and from
# HOME on the actions at the start, and that plan's policy.
cdef enum:
    PLANNED, HOME


cdef inline int matrix_size(const Model *g) noexcept nogil:
    return (g.n + g.m) * (g.n + g.m + 1)


cdef inline int planner_memory(const Planner *c) noexcept nogil:
    cdef const Model *g = &c.observer.model
    return own_memory_at(g) + HOME + g.m + c.horizon * g.m * (g.n + g.m + 1)


cdef inline int lay_out(const Planner *c, int *at) noexcept nogil:
    """Where the rows, the path, the steps, z and the matrices are, and the size of all the work."""
    cdef const Model *g = &c.observer.model
    at[0] = matrix_at(g, 3)
    at[1] = at[0] + (c.lead + c.horizon + 1) * row_width(g)
    at[2] = at[1] + (c.horizon + 1) * (g.n + g.m)
    at[3] = at[2] + c.horizon * g.m
    at[4] = at[3] + g.k + g.n + 4 * g.m
    return at[4] + MATRICES * matrix_size(g)


cdef inline void add_product(
    real *out, const real *start, const real *a, int across, int along, const real *b, int stride,
    int rows, int inner, int columns, int width
) noexcept nogil:
    """out = start + A b, where A[i, e] is a[i across + e along]. `stride` is between the rows of b,
    and `width` between those of the others."""
    cdef int i, j, e, block, done = columns - columns % 4
    cdef real total
    cdef real sums[4]
    for i in range(rows):
        # Four sums at once do not wait for one another.
        for block in range(done // 4):
            j = 4 * block
            sums[0] = start[i * width + j]
            sums[1] = start[i * width + j + 1]
            sums[2] = start[i * width + j + 2]
            sums[3] = start[i * width + j + 3]
            for e in range(inner):
                total = a[i * across + e * along]
                sums[0] += total * b[e * stride + j]
                sums[1] += total * b[e * stride + j + 1]
                sums[2] += total * b[e * stride + j + 2]
                sums[3] += total * b[e * stride + j + 3]
            for e in range(4):
                out[i * width + j + e] = sums[e]
        for j in range(done, columns):
            total = start[i * width + j]
            for e in range(inner):
                total += a[i * across + e * along] * b[e * stride + j]
            out[i * width + j] = total


cdef inline void terminal_value(const Planner *c, const Plan *plan) noexcept nogil:
    """Z' value Z, where Z is the Jacobian of z in the last stage's state, and then z."""
    cdef const Model *g = &c.observer.model
    cdef int i, j, size = g.n + g.m, width = size + 1, rows = g.k + g.n
    cdef real *value = plan.matrices + VALUE * matrix_size(g)
    cdef real *weighted = plan.matrices + PRODUCT * matrix_size(g)
    cdef real *z = plan.matrices + HESSIAN * matrix_size(g)
    cdef const real *jacobian
    cost_to_go(c, plan, plan.stages)
    jacobian = jacobian_of_change(g, plan.work)
    for i in range(size * width):
        value[i] = weighted[i] = 0
    for i in range(rows):
        for j in range(size):
            z[i * width + j] = <real>(i == j) if i < g.k else jacobian[(i - g.k) * (size + g.q) + j]
        z[i * width + size] = plan.velocity[i]
    add_product(weighted, weighted, c.value, rows, 1, z, width, rows, rows, width, width)
    add_product(value, value, z, 1, width, weighted, width, size, rows, width, width)


cdef inline void eliminate(real *matrix, real *right, int size, int width) noexcept nogil:
    """Solve for the columns of `right` in place. A definite matrix needs no pivots."""
    cdef int i, j, e
    cdef real factor
    for i in range(size):
        factor = 1 / matrix[i * size + i]
        for j in range(i + 1, size):
            matrix[i * size + j] *= factor
        for j in range(width):
            right[i * width + j] *= factor
        for e in range(size):
            factor = matrix[e * size + i]
            if e != i:
                for j in range(i + 1, size):
                    matrix[e * size + j] -= factor * matrix[i * size + j]
                for j in range(width):
                    right[e * width + j] -= factor * right[i * width + j]


cdef inline int best_moves(const Planner *c, const Plan *plan, int t) noexcept nogil:
    """The change of a stage's moves that costs least within their ranges, and its feedback, by an
    active set. Whether any is at an end. One at a bound of the action itself stays there."""
    cdef const Observer *o = &c.observer
    cdef const Model *g = &o.model
    cdef int i, j, _, has_changed, is_bound = 0, n = g.n, m = g.m, size = n + m, width = size + 1
    cdef const real *w = plan.path + t * size + n
    cdef const real *coupling = plan.matrices + COUPLING * matrix_size(g)
    cdef real *feedback = plan.matrices + FEEDBACK * matrix_size(g)
    cdef real *curvature = plan.matrices + CURVATURE * matrix_size(g)
    cdef real *ends = plan.velocity + g.k + n + m
    # -1 at the low end, 1 at the high end and 0 between them.
    cdef real *sides = ends + 2 * m
    cdef real move, slope, side
    for j in range(m):
        move_range(c, plan, c.lead + t, j, w[j], ends + 2 * j)
        sides[j] = 1 if ends[2 * j] == ends[2 * j + 1] else 0
    for _ in range(2 * m):
        is_bound = 0
        for j in range(m):
            for i in range(m):
                curvature[j * m + i] = coupling[j * width + n + i] if sides[j] == 0 else 0
            curvature[j * m + j] += c.moves[j] if sides[j] == 0 else 1
            for i in range(width):
                feedback[j * width + i] = -coupling[j * width + i] if sides[j] == 0 else 0
            if sides[j] != 0:
                move = ends[2 * j + (sides[j] > 0)]
                feedback[j * width + size] = move - (w[size + j] - w[j])
                feedback[j * width + n + j] = -1 if size_of(move) < o.most[j] else 0
                is_bound = 1
        eliminate(curvature, feedback, m, width)
        has_changed = 0
        for j in range(m):
            move = w[size + j] - w[j] + feedback[j * width + size]
            side = -1 if move < ends[2 * j] else (1 if move > ends[2 * j + 1] else 0)
            if sides[j] != 0:
                slope = coupling[j * width + size]
                slope += c.moves[j] * feedback[j * width + size]
                for i in range(m):
                    slope += coupling[j * width + n + i] * feedback[i * width + size]
                side = 0 if slope * sides[j] > 0 and ends[2 * j] < ends[2 * j + 1] else sides[j]
            has_changed = has_changed or side != sides[j]
            sides[j] = side
        if not has_changed:
            break
    return is_bound


cdef inline void add_stage_cost(const Planner *c, const Plan *plan, int t) noexcept nogil:
    """To the value after that stage: what its actions and the outputs that follow them cost."""
    cdef const Model *g = &c.observer.model
    cdef int i, j, n = g.n, size = n + g.m, width = size + 1
    cdef real *value = plan.matrices + VALUE * matrix_size(g)
    cdef const real *after = plan.path + (t + 1) * size
    cdef const real *row = row_of(c, plan, c.lead + t + 1)
    cdef real derivatives[2]
    for i in range(g.k if t + 1 < plan.stages else 0):
        value[i * width + size] += c.errors[i] * (after[i] - row[i])
        value[i * width + i] += c.errors[i]
    for i in range(g.p if plan.is_limited else 0):
        limit_cost(c, row, i, after[i], derivatives)
        value[i * width + size] += derivatives[0]
        value[i * width + i] += derivatives[1]
    for j in range(g.m if c.has_economy else 0):
        value[(n + j) * width + size] += action_price(c, plan, c.lead + t, j, after + n)
        for i in range(g.m):
            value[(n + j) * width + n + i] += c.pull[j * g.m + i]


cdef inline real sweep(const Planner *c, const Plan *plan) noexcept nogil:
    """Policy improvement: a Riccati sweep about the path. It gives the saving that it expects."""
    cdef const Model *g = &c.observer.model
    cdef int i, j, t, is_bound, n = g.n, m = g.m, size = n + m, width = size + 1
    cdef int stride = size + g.q
    cdef real *value = plan.matrices + VALUE * matrix_size(g)
    cdef real *product = plan.matrices + PRODUCT * matrix_size(g)
    cdef real *hessian = plan.matrices + HESSIAN * matrix_size(g)
    cdef real *coupling = plan.matrices + COUPLING * matrix_size(g)
    cdef real *feedback = plan.matrices + FEEDBACK * matrix_size(g)
    cdef const real *jacobian
    cdef const real *s
    cdef real *row
    cdef real curvature, saving = 0
    terminal_value(c, plan)
    for t in range(plan.stages - 1, -1, -1):
        s = plan.path + t * size
        add_stage_cost(c, plan, t)
        locate_stage(c, plan, c.lead + t, s, s + size + n)
        jacobian = jacobian_of_change(g, plan.work)
        add_product(product, value, value, width, 1, jacobian, stride, size, n, size, width)
        for i in range(size):
            product[i * width + size] = value[i * width + size]
        add_product(hessian, product, jacobian, 1, stride, product, width, size, n, width, width)
        for j in range(m):
            for i in range(width):
                coupling[j * width + i] = hessian[(n + j) * width + i]
            coupling[j * width + size] += c.moves[j] * (s[size + n + j] - s[n + j])
        is_bound = best_moves(c, plan, t)
        if is_bound:
            # The slope that is left in each move, which is 0 in one that is free.
            add_product(
                product, coupling, coupling + n, width, 1, feedback, width, m, m, width, width
            )
            for j in range(m):
                for i in range(width):
                    product[j * width + i] += c.moves[j] * feedback[j * width + i]
                saving -= feedback[j * width + size] * product[j * width + size]
            add_product(hessian, hessian, feedback, 1, width, product, width, size, m, width, width)
        add_product(value, hessian, coupling, 1, width, feedback, width, size, m, width, width)
        for i in range(size):
            for j in range(i):
                value[j * width + i] = value[i * width + j]
        for j in range(m):
            saving -= feedback[j * width + size] * coupling[j * width + size]
            # A rollout clips a move itself, so the policy may ask for all that it wants. It then
            # leaves an end as soon as the state calls for that.
            for i in range(width if is_bound else 0):
                curvature = coupling[j * width + n + j] + c.moves[j]
                feedback[j * width + i] -= product[j * width + i] / curvature
            row = plan.policy + (t * m + j) * width
            for i in range(size):
                row[i] = feedback[j * width + i]
            row[size] = s[size + n + j] - s[n + j] - dot(row, s, size)
            plan.steps[t * m + j] = feedback[j * width + size]
    return saving


cdef inline void adopt(const Planner *c, Plan *plan, real *memory, int is_past) noexcept nogil:
    """Act by the path. `is_past` is whether a limit is passed before it starts."""
    cdef const Model *g = &c.observer.model
    cdef int i, j, t, is_there, lead = c.lead, size = g.n + g.m
    cdef const real *last = plan.path + plan.stages * size
    cdef const real *wanted = plan.velocity + g.k + g.n
    cdef real action
    for j in range(g.m):
        t = g.delayed[j] - g.newest[j] - lead
        action = plan.path[(t + 1) * size + g.n + j] if plan.stages else last[g.n + j] + wanted[j]
        if action == action:
            memory[ESTIMATE + g.n + g.p + g.newest[j]] = action
    for i in range(g.k):
        action = row_of(c, plan, 0)[i]
        is_there = plan.is_settled or size_of(last[i] - action) <= c.slack[i]
        memory[steered_at(g) + i] = action if is_there or plan.count > 1 else last[i]
    plan.is_past = is_past
    for t in range(1, plan.stages + 1 if plan.is_limited else 0):
        plan.is_past = plan.is_past or passes_a_limit(c, plan, lead + t, plan.path + t * size)


cdef inline int improve(
    const Planner *c, Plan *plan, real *memory, real cost, int is_past
) noexcept nogil:
    """Only a path that costs less is adopted. Whether the policy is fit to start the next step."""
    cdef int i, _, m = c.observer.model.m, size = c.observer.model.n + m, tried = 0
    cdef int trial, is_better, is_done
    cdef real expected, length, share, lower = 0
    for _ in range(c.sweeps):
        expected = sweep(c, plan)
        if not size_of(expected) > c.tolerance * size_of(cost):
            return expected == expected
        length = 1
        is_better = 0
        for trial in range(tried, c.trials):
            tried = trial + 1
            lower = roll_out(c, plan, 0, plan.stages, length)
            lower += cost_to_go(c, plan, plan.stages)
            is_better = lower < cost
            if is_better:
                break
            # The least of the parabola through this cost and the slope at 0.
            share = expected * length / (lower - cost + 2 * expected * length)
            length *= share if share > c.shrink else c.shrink
        if not is_better:
            break
        adopt(c, plan, memory, is_past)
        for i in range(plan.stages * m):
            plan.policy[i * (size + 1) + size] += length * plan.steps[i]
        is_done = length == 1 and size_of(cost - lower - expected) < c.agreement * expected
        is_done = is_done and (cost < c.settled or expected < c.slight * size_of(cost))
        if is_done or tried == c.trials:
            break
        cost = lower
    return 1


cdef inline int wait_out(const Planner *c, Plan *plan) noexcept nogil:
    """Start the path where the dead time ends. Whether a limit is passed by then."""
    cdef const Model *g = &c.observer.model
    cdef int i, step, is_past = 0
    cdef real *s = plan.path
    for i in range(g.n):
        s[i] = plan.loads[i - g.n]
    for step in range(c.lead + 1):
        for i in range(g.m):
            s[g.n + i] = plan.buffers[g.delayed[i] - step]
        is_past = is_past or passes_a_limit(c, plan, step, s)
        if step < c.lead:
            advance(g, s, stage_change(c, plan, step, s, s + g.n), s)
    return is_past


cdef inline void follow_turns(const Planner *c, Plan *plan, real *x) noexcept nogil:
    """Where the estimate is turned back by a period, the policy goes with it."""
    cdef int i, n = c.observer.model.n, m = c.observer.model.m
    cdef real *row = plan.policy
    for i in range(n):
        plan.path[i] = x[i]
    if keep_to_branch(&c.observer, x):
        for i in range(c.horizon * m):
            row[n + m] += dot(row, plan.path, n) - dot(row, x, n)
            row += n + m + 1


cdef inline int plan_action(
    const Planner *c, real *memory, const Ahead *ahead, real *work
) noexcept nogil:
    """Move the newest actions of the estimate. Whether the plan passes a limit."""
    cdef const Model *g = &c.observer.model
    cdef real *own = memory + own_memory_at(g)
    cdef Plan space
    cdef Plan *plan = &space
    cdef int at[5]
    cdef int j, is_past, kept = <int>(within(own[PLANNED] - 1.5, 0, <real>(c.horizon - 1)))
    cdef real cost
    lay_out(c, at)
    plan.ahead = ahead
    plan.loads = memory + ESTIMATE + g.n
    plan.buffers = plan.loads + g.p
    plan.home = own + HOME
    plan.policy = own + HOME + g.m
    plan.work = work
    plan.rows = work + at[0]
    plan.path = work + at[1]
    plan.steps = work + at[2]
    plan.velocity = work + at[3]
    plan.matrices = work + at[4]
    plan.stages = plan.is_settled = 0
    for j in range(0 if own[PLANNED] > 0.5 else g.m):
        own[HOME + j] = plan.buffers[g.newest[j]]
    follow_turns(c, plan, memory + ESTIMATE)
    gather(c, plan)
    is_past = wait_out(c, plan)
    cost = roll_out(c, plan, 1, kept, 0)
    cost += extend(c, plan, kept)
    adopt(c, plan, memory, is_past)
    own[PLANNED] = 1
    if plan.stages > 0 and improve(c, plan, memory, cost, is_past):
        own[PLANNED] += <real>(plan.stages)
    return plan.is_past


cdef inline int step_planner(
    const Planner *c, real *memory, const real *y, const Ahead *ahead, real *u,
    real *work
) noexcept nogil:
    """With STEP_BLIND or STEP_BAD_INPUT, `u` is the last action."""
    cdef const Observer *o = &c.observer
    cdef real *planned = memory + own_memory_at(&o.model) + PLANNED
    cdef int status = STEP_BAD_INPUT
    if are_sound(o, ahead) and (ahead.prices.count < 1 or c.price_weights[0] > 0):
        if memory[STARTED] == 0 and planned[0] > 1:
            planned[0] = 1
        status = observe(o, memory, y, ahead.disturbances.values, work)
        if status != STEP_BLIND and plan_action(c, memory, ahead, work) and status == STEP_OK:
            status = STEP_LIMIT
    write_action(o, memory, u)
    return status
