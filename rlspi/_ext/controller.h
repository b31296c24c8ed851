/* One step of a tracking controller. The library compiles this text, and so does exported C.
 *
 * Whoever includes it defines `real` and UNITS. Signals are in scaled units, except at the two
 * entry points. There are n states, of which the first p are measured and the first k follow set
 * points; m actions; and q measured disturbances.
 *
 * An extended Kalman filter estimates the state and p constant loads. Each input has a delay line,
 * newest first, from `newest[j]` to the entry `felt[j]` that reaches the plant. */

enum { STEP_OK, STEP_COASTING, STEP_BLIND, STEP_BAD_INPUT };
/* The memory: whether the filter has started, how many readings in a row were missing, and from
 * ESTIMATE on the state, the loads, the delay lines, the governed set points and the covariance. */
enum { STARTED, MISSING, ESTIMATE };

/* A sparse polynomial map. Its table holds 1, the inputs, each ramp and its slope, and products. */
typedef struct {
    int inputs, ramps, size, outputs;
    const int *left, *right, *start, *index;
    const real *knots, *weights;
} Sparse;

typedef struct {
    int n, p, k, m, q, line, gains, steady, horizon, halvings, sweeps, newton, most_missing, table;
    real farthest, damping;
    Sparse change, jacobian, signals;
    const int *newest, *felt, *steady_of;
    const real *centre, *unit, *reach, *outside, *on_actions, *on_states, *usual, *noise, *wander,
        *spread, *first, *second, *bounds, *user_bounds, *most, *limits, *allowed, *steady_bounds,
        *steady_drift, *steady_slope, *steady_pull;
} Law;

#define MEMORY_SIZE(n, p, k, line) (ESTIMATE + (n) + (p) + (line) + (k) + ((n) + (p)) * ((n) + (p)))
/* The parts of the scratch space, each long enough for any of its uses. */
enum { POINT, INSIDE, CHANGE, RAW, SIGNALS, READINGS, TARGET, TRIED, AHEAD, LINK, ROW, VECTORS };
#define VECTOR_SIZE(n, p, m, line) (2 * ((n) + (p) + (m) + (line)))
#define WORK_SIZE(n, p, m, line, table) \
    ((VECTORS + 3 * ((n) + (p))) * VECTOR_SIZE(n, p, m, line) + (table))

static inline real *part(const Law *c, real *work, int which)
{
    return work + c->table + which * VECTOR_SIZE(c->n, c->p, c->m, c->line);
}

static inline real *matrix(const Law *c, real *work, int which)
{
    return part(c, work, VECTORS + which * (c->n + c->p));
}

static inline real within(real value, real low, real high)
{
    value = value < low ? low : value;
    return value > high ? high : value;
}

static inline real size_of(real value) { return value > -value ? value : -value; }

static inline void evaluate(const Sparse *f, const real *z, real *out, real *table)
{
    real *row = table + 1 + f->inputs;
    table[0] = 1;
    for (int i = 0; i < f->inputs; i++) table[1 + i] = z[i];
    for (int r = 0; r < f->ramps; r++, row += 2) {
        const real at = z[(int)f->knots[3 * r]], low = f->knots[3 * r + 1], high = f->knots[3 * r + 2];
        row[0] = within(at, low, high) - within(0, low, high);
        row[1] = (real)(low < at && at < high);
    }
    for (int i = 1 + f->inputs + 2 * f->ramps; i < f->size; i++)
        table[i] = table[f->left[i]] * table[f->right[i]];
    for (int r = 0; r < f->outputs; r++) {
        real sum = 0;
        for (int i = f->start[r]; i < f->start[r + 1]; i++) sum += f->weights[i] * table[f->index[i]];
        out[r] = sum;
    }
}

/* The model's next change of state. `x` is the state, the loads and the delay lines. */
static inline real *predict(const Law *c, const real *x, real *work)
{
    const int n = c->n, p = c->p, size = n + c->m + c->q;
    real *z = part(c, work, POINT), *inside = part(c, work, INSIDE), *change = part(c, work, CHANGE);
    for (int j = 0; j < size; j++) {
        real value = j < n ? x[j] : x[n + p + c->felt[j - n]];
        if (j >= n && j < n + c->m)
            for (int l = 0; l < p; l++) value += c->on_actions[(j - n) * p + l] * x[n + l];
        z[j] = value, inside[j] = within(value, c->reach[j], c->reach[size + j]);
    }
    evaluate(&c->change, inside, change, work);
    for (int j = 0; j < size; j++)
        if (z[j] != inside[j])
            for (int i = 0; i < n; i++) change[i] += c->outside[i * size + j] * (z[j] - inside[j]);
    for (int l = c->m; l < p; l++)
        for (int i = 0; i < n; i++) change[i] += c->on_states[i * p + l] * x[n + l];
    return change;
}

/* The slopes of the last prediction in the state and the loads. */
static inline real *linearise(const Law *c, real *work)
{
    const int n = c->n, p = c->p, size = n + c->m + c->q;
    const real *z = part(c, work, POINT), *inside = part(c, work, INSIDE);
    real *slopes = matrix(c, work, 0), *a = matrix(c, work, 1);
    evaluate(&c->jacobian, inside, slopes, work);
    for (int i = 0; i < n; i++, slopes += size) {
        for (int j = 0; j < size; j++)
            if (z[j] != inside[j]) slopes[j] = c->outside[i * size + j];
        for (int j = 0; j < n; j++) a[i * (n + p) + j] = slopes[j];
        for (int l = 0; l < p; l++) {
            real sum = c->on_states[i * p + l];
            for (int j = 0; j < c->m; j++) sum += slopes[n + j] * c->on_actions[j * p + l];
            a[i * (n + p) + n + l] = sum;
        }
    }
    return a;
}

static inline void advance(const Law *c, real *x, const real *change)
{
    for (int i = 0; i < c->n; i++) x[i] = within(x[i] + change[i], -c->farthest, c->farthest);
}

/* Time passes, and each input stays as it is. */
static inline void shift(const Law *c, real *line)
{
    for (int j = 0; j < c->m + c->q; j++)
        for (int i = c->felt[j]; i > c->newest[j]; i--) line[i] = line[i - 1];
}

/* Kalman's correction by one error of that variance, whose covariance with `x` is `link`. */
static inline void correct(int size, real *x, real *spread, const real *link, real error, real variance)
{
    const real weight = 1 / variance;
    for (int i = 0; i < size; i++) {
        x[i] += link[i] * weight * error;
        for (int j = 0; j < size; j++) spread[i * size + j] -= link[i] * link[j] * weight;
    }
}

static inline void propagate(const Law *c, real *x, real *spread, real *work)
{
    const int n = c->n, size = n + c->p;
    const real *change = predict(c, x, work), *a = linearise(c, work);
    real *half = matrix(c, work, 2);
    advance(c, x, change);
    for (int i = 0; i < size; i++)
        for (int j = 0; j < size; j++) {
            real sum = spread[i * size + j];
            if (i < n)
                for (int l = 0; l < size; l++) sum += a[i * size + l] * spread[j * size + l];
            half[i * size + j] = sum;
        }
    for (int i = 0; i < size; i++)
        for (int j = 0; j <= i; j++) {
            real sum = half[i * size + j] + c->wander[i * size + j];
            if (j < n)
                for (int l = 0; l < size; l++) sum += half[i * size + l] * a[j * size + l];
            spread[i * size + j] = spread[j * size + i] = sum;
        }
}

/* The hidden states and loads with which the plant would rest at these readings, so that there is
 * no bump. A Newton step is a correction by each equation in turn. */
static inline void find_rest(const Law *c, real *x, real *spread, const real *y, real *work)
{
    const int n = c->n, p = c->p, size = n + p;
    real *link = part(c, work, LINK), *step = part(c, work, ROW);
    for (int i = 0; i < size; i++) {
        x[i] = i < p ? y[i] : i < n ? c->usual[(i - p) * (1 + p)] : 0;
        if (i >= p && i < n)
            for (int j = 0; j < p; j++) x[i] += c->usual[(i - p) * (1 + p) + 1 + j] * y[j];
    }
    for (int iteration = 0; iteration < c->newton; iteration++) {
        const real *change = predict(c, x, work), *a = linearise(c, work);
        for (int i = 0; i < size; i++) {
            step[i] = 0;
            for (int j = 0; j < size; j++) spread[i * size + j] = (real)(i == j && i >= p);
        }
        for (int e = 0; e < n; e++, a += size) {
            real error = -change[e], variance = 0;
            for (int i = p; i < size; i++) {
                link[i] = 0;
                for (int j = p; j < size; j++) link[i] += spread[i * size + j] * a[j];
                error -= a[i] * step[i], variance += a[i] * (link[i] + c->damping * a[i]);
            }
            for (int i = 0; i < p; i++) link[i] = 0;
            if (variance > 0) correct(size, step, spread, link, error, variance);
        }
        for (int i = p; i < size; i++) x[i] += within(step[i], -1, 1) / (real)(1 + iteration / 4);
    }
    for (int i = 0; i < size * size; i++) spread[i] = c->spread[i];
}

/* Move the newest actions. The move is a gain times signals that are all 0 at rest on the set
 * point, and a layer of UNITS units, the last of them constant, schedules that gain. */
static inline void act(const Law *c, real *x, const real *set_point, real *work)
{
    const int n = c->n, m = c->m;
    const real *change = predict(c, x, work);
    real *line = x + n + c->p, *raw = part(c, work, RAW), *signals = part(c, work, SIGNALS);
    real units[UNITS] = {0};
    for (int i = 0; i < n; i++) raw[i] = x[i], raw[n + c->line + i] = change[i];
    for (int i = 0; i < c->line; i++) raw[n + i] = line[i];
    for (int i = 0; i < c->k; i++) raw[2 * n + c->line + i] = set_point[i];
    evaluate(&c->signals, raw, signals, work);
    for (int i = 0; i < c->signals.outputs; i++)
        for (int h = 0; h < UNITS; h++) units[h] += c->first[i * UNITS + h] * signals[i];
    for (int h = 0; h < UNITS; h++) units[h] /= 1 + size_of(units[h]);
    units[UNITS - 1] = 1;
    for (int j = 0; j < m; j++) {
        real sums[UNITS] = {0}, move = 0, *action = line + c->newest[j];
        for (int i = 0; i < c->gains; i++)
            for (int h = 0; h < UNITS; h++) sums[h] += c->second[(j * c->gains + i) * UNITS + h] * signals[i];
        for (int h = 0; h < UNITS; h++) move += sums[h] * units[h];
        if (move == move)
            *action = within(*action + within(move, -c->most[j], c->most[j]), c->bounds[j], c->bounds[m + j]);
    }
}

/* Replace the set point by the nearest whose steady state keeps the limits, by Hildreth's method.
 * The steady values are linear about the present estimate, and so exact once the plant is there. */
static inline void make_reachable(const Law *c, const real *x, real *target, real *work)
{
    const int n = c->n, k = c->k;
    const real *change = predict(c, x, work);
    real *base = part(c, work, ROW), *pushed = part(c, work, LINK);
    for (int s = 0; s < c->steady; s++) {
        base[s] = x[c->steady_of[s]], pushed[s] = 0;
        for (int i = 0; i < n; i++) base[s] += c->steady_drift[s * n + i] * change[i];
    }
    for (int sweep = 0, moved = 1; moved && sweep < c->sweeps; sweep++) {
        moved = 0;
        for (int s = 0; s < c->steady; s++) {
            real value = base[s] - pushed[s], push;
            for (int i = 0; i < k; i++) value += c->steady_slope[s * k + i] * (target[i] - x[i]);
            push = within(value, c->steady_bounds[s], c->steady_bounds[c->steady + s]) - value;
            for (int i = 0; i < k; i++) target[i] += c->steady_pull[s * k + i] * (push - pushed[s]);
            moved |= push != pushed[s], pushed[s] = push;
        }
    }
    for (int i = 0; i < k; i++) target[i] = within(target[i], c->allowed[i], c->allowed[k + i]);
}

/* How far the closed loop would pass a limit under this set point. It stops looking past `enough`. */
static inline real excess(const Law *c, const real *now, const real *set_point, real enough, real *work)
{
    real *x = part(c, work, AHEAD), worst = 0;
    for (int i = 0; i < c->n + c->p + c->line; i++) x[i] = now[i];
    for (int t = 0; t < c->horizon && worst <= enough; t++) {
        act(c, x, set_point, work);
        advance(c, x, predict(c, x, work));
        shift(c, x + c->n + c->p);
        for (int i = 0; i < c->p; i++) {
            const real past = size_of(x[i] - within(x[i], c->limits[i], c->limits[c->p + i]));
            worst = past > worst ? past : worst;
        }
    }
    return worst;
}

/* A reference governor: go as far towards the target as keeps the limits, or does no more harm. */
static inline void govern(const Law *c, const real *x, real *governed, const real *target, real *work)
{
    real *tried = part(c, work, TRIED), share = 1, step = 1, bearable;
    int is_there = 1;
    for (int i = 0; i < c->k; i++) is_there &= governed[i] == target[i];
    if (!is_there && excess(c, x, target, 0, work) > 0) {
        bearable = excess(c, x, governed, c->farthest, work);
        if (bearable == 0 || excess(c, x, target, bearable, work) > bearable) {
            share = 0;
            for (int halving = 0; halving < c->halvings; halving++) {
                step /= 2;
                for (int i = 0; i < c->k; i++) tried[i] = governed[i] + (share + step) * (target[i] - governed[i]);
                if (excess(c, x, tried, bearable, work) <= bearable) share += step;
            }
        }
    }
    for (int i = 0; i < c->k; i++) governed[i] = target[i] - (1 - share) * (target[i] - governed[i]);
}

static inline real to_scaled(const Law *c, int signal, real value)
{
    return (value - c->centre[signal]) / c->unit[signal];
}

/* Every comparison with NaN is false. */
static inline int is_credible(const Law *c, real scaled) { return size_of(scaled) <= c->farthest; }

/* The last action was `u`. */
static inline int overrule(const Law *c, real *memory, const real *u)
{
    for (int j = 0; j < c->m; j++)
        if (!is_credible(c, to_scaled(c, c->p + j, u[j]))) return STEP_BAD_INPUT;
    for (int j = 0; j < c->m; j++)
        memory[ESTIMATE + c->n + c->p + c->newest[j]] = to_scaled(c, c->p + j, u[j]);
    return STEP_OK;
}

/* The plant has been at rest under `u`. With bad input, it is taken to be the middle action. */
static inline int start_controller(const Law *c, real *memory, const real *u)
{
    for (int i = 0; i < MEMORY_SIZE(c->n, c->p, c->k, c->line); i++) memory[i] = 0;
    for (int j = 0; j < c->m; j++)
        memory[ESTIMATE + c->n + c->p + c->newest[j]] = (c->bounds[j] + c->bounds[c->m + j]) / 2;
    return overrule(c, memory, u);
}

static inline int update(const Law *c, real *memory, const real *measured, const real *set_point,
                         const real *disturbances, real *work)
{
    const int p = c->p, k = c->k, m = c->m, size = c->n + p;
    real *x = memory + ESTIMATE, *line = x + size, *governed = line + c->line, *spread = governed + k;
    real *y = part(c, work, READINGS), *target = part(c, work, TARGET), *link = part(c, work, LINK);
    int is_whole = 1;
    for (int i = 0; i < k; i++) {
        if (set_point[i] - set_point[i] != 0) return STEP_BAD_INPUT;
        target[i] = within(to_scaled(c, i, set_point[i]), c->allowed[i], c->allowed[k + i]);
    }
    if (memory[STARTED] != 0) propagate(c, x, spread, work);
    shift(c, line);
    for (int j = m; j < m + c->q; j++) {
        const real value = to_scaled(c, p + j, disturbances[j - m]);
        if (is_credible(c, value)) line[c->newest[j]] = value;
        else is_whole = 0;
    }
    for (int i = 0; i < p; i++) is_whole &= is_credible(c, y[i] = to_scaled(c, i, measured[i]));
    memory[MISSING] = is_whole ? 0 : memory[MISSING] + 1;
    if (memory[MISSING] > (real)c->most_missing) memory[STARTED] = 0;
    /* A covariance that has overflowed or lost its sign would never recover. */
    for (int i = 0; i < p; i++)
        if (!(spread[i * size + i] + c->noise[i] > 0 && is_credible(c, x[i] - x[i]))) memory[STARTED] = 0;

    if (memory[STARTED] != 0) {
        for (int i = 0; i < p; i++) {
            for (int j = 0; j < size; j++) link[j] = spread[i * size + j];
            if (is_credible(c, y[i])) correct(size, x, spread, link, y[i] - x[i], link[i] + c->noise[i]);
        }
    } else if (is_whole) {
        for (int j = 0; j < m + c->q; j++)
            for (int i = c->newest[j]; i < c->felt[j]; i++) line[i + 1] = line[i];
        find_rest(c, x, spread, y, work);
        for (int i = 0; i < k; i++) governed[i] = within(y[i], c->allowed[i], c->allowed[k + i]);
        memory[STARTED] = 1;
    } else {
        return STEP_BLIND;
    }
    if (c->steady) make_reachable(c, x, target, work);
    if (c->horizon) govern(c, x, governed, target, work);
    else for (int i = 0; i < k; i++) governed[i] = target[i];
    act(c, x, governed, work);
    return is_whole ? STEP_OK : STEP_COASTING;
}

/* With STEP_BLIND or STEP_BAD_INPUT, `u` is the last action. */
static inline int step_controller(const Law *c, real *memory, const real *y, const real *set_point,
                                  const real *disturbances, real *u, real *work)
{
    const int status = update(c, memory, y, set_point, disturbances, work), m = c->m;
    for (int j = 0; j < m; j++) {
        const real action = memory[ESTIMATE + c->n + c->p + c->newest[j]];
        u[j] = within(c->centre[c->p + j] + c->unit[c->p + j] * action, c->user_bounds[j], c->user_bounds[m + j]);
    }
    return status;
}
