"""The body of a `LookaheadLaw`: two polynomials, and its kernel's search around them."""

from __future__ import annotations

from collections.abc import Iterable

from rlspi._ext.lookahead import LEVELS
from rlspi._ext.poly import multiplication_plan
from rlspi._validation import Array, Indices
from rlspi.export.dialect import Body, Real
from rlspi.policy.laws import LookaheadLaw
from rlspi.task import Task


def write(form: LookaheadLaw, task: Task, real: Real) -> Body:
    """As `LookaheadKernel`, whose names it keeps."""
    n, m, number, choices = task.n_states, task.n_actions, real.name, LEVELS**task.n_actions
    low, high = form.limits

    def table(name: str, values: Iterable[float]) -> str:
        return f"static const {number} {name}[] = {{{', '.join(map(real, values))}}};"

    search = f"""\
static {number} clip({number} value, {number} least, {number} most)
{{
    return value < least ? least : value > most ? most : value;
}}

static {number} size({number} value)
{{
    return value < 0 ? -value : value;
}}

/* Variable j at that place on its grid. */
static {number} level(int j, {number} place)
{{
    return low[j] + (high[j] - low[j]) * place / {LEVELS - 1};
}}

/* The cost of holding one action of the grid, and the value of where that leads. */
static {number} cost(const {number} *start, int choice)
{{
    {number} z[{n + m}], out[{n + 1}], total = 0, weight = 1;
    for (int i = 0; i < {n}; i++) z[i] = start[i];
    for (int j = {n}; j < {n + m}; j++, choice /= {LEVELS})
        z[j] = level(j, ({number})(choice % {LEVELS}));
    for (int step = 0; step < {int(form.hold)}; step++) {{
        predict(z, out);
        total += weight * out[{n}];
        weight *= {real(float(form.discount))};
        for (int i = 0; i < {n}; i++) {{
            const {number} moved = z[i] + out[i];
            if (moved < low[i] || moved > high[i]) {{
                const {number} price = exits[moved > high[i] ? {n} + i : i];
                const {number} beyond = {real(0.01)} * size(moved - clip(moved, low[i], high[i]));
                return total + weight * (price + beyond * size(price));
            }}
            z[i] = moved;
        }}
    }}
    root(z, out);
    return total + weight * ({real(float(form.floor))} + out[0] * size(out[0]));
}}

/* The lowest point, within half a cell of the best, of a parabola through its neighbours. */
static {number} vertex(const {number} *q, int best, int span)
{{
    const int place = best / span % {LEVELS};
    const int middle = place < 1 ? 1 : place > {LEVELS - 2} ? {LEVELS - 2} : place;
    const int k = best + (middle - place) * span;
    const {number} bend = q[k + span] - 2 * q[k] + q[k - span], here = ({number})place;
    if (!(bend > 0 && bend < {real(1e30)})) return here;
    return clip(({number})middle + (q[k - span] - q[k + span]) / (2 * bend),
                clip(here - {real(0.5)}, 0, here), clip(here + {real(0.5)}, here, {LEVELS - 1}));
}}"""
    definitions = [
        table("low", low),
        table("high", high),
        table("exits", form.exits.flat),
        "",
        *_function("predict", form.exponents, form.weights, real),
        *_function("root", form.root_exponents, form.root_weights, real),
        search,
    ]
    statements = [f"{number} start[{n}], q[{choices}];", f"int best = {choices // 2};"]
    for i in range(n):
        scaled = f"{real.plus(f'x[{i}]', -form.origin[i])} / {real(form.scale[i])}"
        statements.append(f"start[{i}] = clip({scaled}, low[{i}], high[{i}]);")
    statements += [
        f"for (int k = 0; k < {choices}; k++) q[k] = cost(start, k);",
        f"for (int k = 0; k < {choices}; k++) best = q[k] < q[best] ? k : best;",
    ]
    for j in range(m):
        action = f"{real(form.scale[n + j])} * level({n + j}, vertex(q, best, {LEVELS**j}))"
        statements.append(f"v[{j}] = {real.plus(action, form.origin[n + j])};")
    return Body(statements, definitions)


def _function(name: str, exponents: Indices, weights: Array, real: Real) -> list[str]:
    """Polynomials of z, as straight-line code with one product for each monomial."""
    used, variables = weights.any(0), exponents.shape[1]
    left, right, rows = multiplication_plan(exponents[used])
    names = ["1", *(f"z[{i}]" for i in range(variables))]
    names += [f"t{k}" for k in range(variables + 1, len(left))]
    lines = ["(void)z;"] + [
        f"const {real.name} t{k} = {names[left[k]]} * {names[right[k]]};"
        for k in range(variables + 1, len(left))
    ]
    for j, own in enumerate(weights[:, used]):
        lines.append(f"out[{j}] = 0;")
        lines += [
            f"out[{j}] += {real(weight)} * {names[row]};"
            for weight, row in zip(own, rows, strict=True)
            if weight
        ]
    head = f"static void {name}(const {real.name} *z, {real.name} *out)"
    return [head, "{", *(f"    {line}" for line in lines), "}", ""]
