"""How sure a model is: what its plausible models say of the gain, the dead time and a step."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from rlspi._ext.doubling import radius
from rlspi._validation import Array, Indices
from rlspi.model.identified import Identified

# The gains are listed for up to this many pairs of an output and an input.
MOST_PAIRS = 12
# A mode that decays by less than this in a step might as well integrate.
SLOWEST = 1e-5


def _linearised(model: Identified, middle: Array) -> Iterator[tuple[Array, Array, Indices]]:
    """A, B and the dead times of each plausible model, near the first one's rest point `middle`."""
    n, p = model.system.gain.shape
    for each in (model, *model.alternatives):
        system, order = each.system, each.system.order
        point = np.r_[each.usual_state(middle[:p]), middle[n:]]
        point = middle if each is model else system.at_rest(point, np.arange(p, order))
        for weights in (system.weights, *each.ensemble):
            slope = replace(system, weights=weights).jacobian(point)
            yield np.eye(order) + slope[:, :order], slope[:, order:], system.delays


def step_responses(model: Identified, middle: Array, steps: int) -> Array:
    """Of shape (model, step, output, input). The step comes at row 0."""
    responses, p = [], model.system.outputs
    with np.errstate(all="ignore"):  # an unstable plant overflows
        for a, b, delays in _linearised(model, middle):
            states, power = np.array([0 * b, b]), a
            while len(states) < steps:  # by doubling: x(T + t) = x(T) + A^T x(t)
                states = np.concatenate([states, states[-1] + power @ states[1:]])
                power = power @ power
            rows = np.maximum(np.arange(steps)[:, None, None] - delays, 0)
            responses.append(np.take_along_axis(states[:, :p], rows, 0))
    return np.array(responses)


def described(model: Identified, middle: Array, names: Sequence[str], units: Array) -> list[str]:
    """`names` and `units` are those of the outputs and the inputs."""
    p, members = model.system.outputs, list(_linearised(model, middle))
    lines = [f"It was fitted to one row in {model.rate}, as its sensor is slower than the log."] * (
        model.rate > 1
    )
    if model.load:
        lines.append("It has an unmeasured load that drifts. The equations are those at its mean.")
    if len(members) == 1 or p * len(model.system.delays) > MOST_PAIRS:
        return lines
    lines.append(
        f"About the middle of the data, with the range over the {len(members)} models that fit it:"
    )
    settles = np.array([radius(a) < 1 - SLOWEST for a, _, _ in members])
    gains = [
        np.linalg.solve(np.eye(len(a)) - a, b)[:p]
        for (a, b, _), does in zip(members, settles, strict=True)
        if does
    ]
    delays = np.array([each for _, _, each in members])
    for j, name in enumerate(names[p:]):
        low, high = delays[:, j].min(), delays[:, j].max()
        lines.append(f"  dead time of {name}: {delays[0, j]} ({low} to {high}) steps")
        for i, output in enumerate(names[:p] if settles[0] else ()):
            own = np.array(gains)[:, i, j] * units[i] / units[p + j]
            span = f"{own.min():.3g} to {own.max():.3g}" + (
                "" if settles.all() else ", or it integrates"
            )
            lines.append(f"  gain from {name} to {output}: {own[0]:.3g} ({span})")
    return lines + ["  no steady gain: it integrates, or is unstable"] * (not settles[0])
