"""The body of a `PolynomialLaw`: straight-line code with one product for each monomial."""

import numpy as np

from rlspi._ext.poly import multiplication_plan
from rlspi.export.dialect import Body, Real
from rlspi.policy.laws import PolynomialLaw
from rlspi.task import Task


def write(form: PolynomialLaw, task: Task, real: Real) -> Body:
    """As `PolynomialKernel`: z is the scaled state, t1 to tn are z within the inner box."""
    n, used = task.n_states, form.weights.any(0)
    exponents = form.exponents[used]
    left, right, rows = multiplication_plan(exponents)
    # A form may be in raw units, whose powers a float cannot hold. Powers of two bring each
    # variable near to 1, and change no rounding.
    shift = np.frexp(task.scaling.half_width / form.scale)[1]
    weights = np.ldexp(form.weights[:, used], exponents @ shift[:n] - shift[n:, None])
    slope = np.ldexp(form.slope, shift[:n] - shift[n:, None])
    scale, inner = np.ldexp(form.scale, shift), np.ldexp(form.inner, -shift[:n])

    lines, constant = [], f"const {real.name}"
    for i in np.flatnonzero(exponents.any(0) | slope.any(0)):
        offset = real.plus(f"x[{i}]", -form.centre[i])
        lines.append(f"{constant} z{i + 1} = {offset} * {real(1 / scale[i])};")
        lines.append(f"{constant} t{i + 1} = {real.clip(f'z{i + 1}', *inner[:, i])};")
    lines += [f"{constant} t{k} = t{left[k]} * t{right[k]};" for k in range(n + 1, len(left))]
    factors = [f" * (z{i + 1} - t{i + 1})" for i in range(n)]
    factors += [f" * t{row}" if row else "" for row in rows]
    for j, row in enumerate(np.hstack([slope, weights])):
        terms = [f"{real(row[k])}{factors[k]}" for k in np.flatnonzero(row)]
        lines.append(f"v[{j}] = {real(0)};")
        # Four terms to a statement, so that the additions do not all wait for one another.
        lines += [f"v[{j}] += {' + '.join(terms[k : k + 4])};" for k in range(0, len(terms), 4)]
        lines.append(f"v[{j}] = {real.plus(f'{real(scale[n + j])} * v[{j}]', form.centre[n + j])};")
    return Body(lines)
