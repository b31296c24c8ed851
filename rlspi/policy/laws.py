"""Control laws: the forms of a policy. Each is plain data, from which its kernel is built."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlspi._ext.law import Law, PolynomialKernel, PythonLaw, ScaledLaw
from rlspi._ext.lookahead import LEVELS, LookaheadKernel
from rlspi._ext.network import NetworkKernel
from rlspi._ext.poly import Polynomials
from rlspi._validation import Array, Indices, check_finite
from rlspi.basis import PolynomialBasis
from rlspi.task import Task

# The largest global task: beyond it, no polynomial model of a useful degree is affordable.
GLOBAL_STATES, GLOBAL_ACTIONS = 6, 2
# A look-ahead law holds an action for up to this many steps. Where every action leaves the limits,
# the exit's cost grows by this share for each half-width, so that the nearest miss is the best.
LONGEST_HOLD, OVERSHOOT = 8, 0.01


@dataclass(frozen=True)
class ControlLaw:
    """`centre` is the (x, u) that the policy holds, and `scale` the size of one scaled unit."""

    centre: Array
    scale: Array

    def kernel_for(self, task: Task) -> Law:
        raise NotImplementedError

    def gain(self, task: Task) -> Array:
        """Minus the slope at the centre, by central differences."""
        n, law = task.n_states, self.kernel_for(task)
        steps = np.diag(1e-6 * self.scale[:n])
        rise = law(self.centre[:n] - steps) - law(self.centre[:n] + steps)
        gain: Array = rise.T / (2 * steps.diagonal())
        return gain

    def arrays(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def check(self, task: Task) -> None:
        """Refuse arrays from a file that do not fit the task, before a kernel reads them."""
        size = task.n_states + task.n_actions
        self._check_shapes(centre=(size,), scale=(size,))
        if not (self.scale > 0).all():
            raise ValueError("the policy's scale must be positive")

    def _check_shapes(self, **shapes: tuple[int, ...]) -> None:
        for name, shape in shapes.items():
            if check_finite(getattr(self, name), name, 1e300).shape != shape:
                raise ValueError(f"{name} has shape {getattr(self, name).shape}, not {shape}")


@dataclass(frozen=True)
class PolynomialLaw(ControlLaw):
    """A polynomial of the scaled state inside the box `inner`, and a straight line beyond it."""

    exponents: Indices
    weights: Array
    inner: Array

    @classmethod
    def linear(cls, task: Task, gain: Array) -> PolynomialLaw:
        """u = u_eq - gain (x - x_eq)."""
        n = task.n_states
        scale = np.ones(n + task.n_actions)
        return cls(task.scaling.centre, scale, np.eye(n, dtype=np.intp), -gain, np.zeros((2, n)))

    @cached_property
    def slope(self) -> Array:
        """The weights of the linear terms, of shape (actions, states)."""
        linear = self.exponents.sum(1) == 1
        slope: Array = self.weights[:, linear] @ self.exponents[linear]
        return slope

    def kernel(self, bounds: Any, keep_zeros: bool = False) -> PolynomialKernel:
        n = self.exponents.shape[1]
        return PolynomialKernel(
            Polynomials.of(self.exponents, self.weights, keep_zeros),
            *(self.centre[:n], 1 / self.scale[:n], self.inner, self.slope),
            *(self.centre[n:], self.scale[n:], bounds),
        )

    def kernel_for(self, task: Task) -> Law:
        return self.kernel(task.action_bounds)

    def gain(self, task: Task) -> Array:
        n = task.n_states
        gain: Array = 0.0 - self.slope * self.scale[n:, None] / self.scale[:n]
        return gain

    def check(self, task: Task) -> None:
        super().check(task)
        size = len(PolynomialBasis(task.n_states, exponents=self.exponents))
        self._check_shapes(weights=(task.n_actions, size), inner=(2, task.n_states))


@dataclass(frozen=True)
class NetworkLaw(ControlLaw):
    """A network with two hidden layers, on the scaled state moved into the box `limits`.

    Scaled units are measured from `origin`; `centre` is only where the policy tends to end up.
    Each layer has a row for each of its outputs, with the bias last.
    """

    origin: Array
    limits: Array
    first: Array
    second: Array
    last: Array

    def tables(self) -> dict[str, Any]:
        """The fields of the struct in network.pxi."""
        sizes = {
            "inputs": self.limits.shape[1],
            "units": len(self.first),
            "outputs": len(self.last),
        }
        return sizes | {name: getattr(self, name) for name in ("limits", "first", "second", "last")}

    def kernel_for(self, task: Task) -> ScaledLaw:
        return NetworkKernel(self.tables(), self.origin, self.scale, task.action_bounds)

    def check(self, task: Task) -> None:
        super().check(task)
        n, m, units = task.n_states, task.n_actions, max(1, len(np.atleast_1d(self.first)))
        self._check_shapes(
            origin=(n + m,),
            limits=(2, n),
            first=(units, n + 1),
            second=(units, units + 1),
            last=(m, units + 1),
        )
        if not (self.limits[0] < self.limits[1]).all():
            raise ValueError("the policy's limits are not in order")


@dataclass(frozen=True)
class LookaheadLaw(ControlLaw):
    """The action with the least predicted cost over `hold` steps, plus V of where it leads.

    It is the global policy of release 0.1.0, which is still loaded and exported, but not designed.

    Scaled units are measured from `origin`; `centre` is only where the policy tends to end up.
    `exponents` and `weights` predict the change in state and the cost, within the box `limits` of
    (x, u), and `exits` is the cost of leaving by each low and high side. V is `floor + p |p|`, for
    the polynomial p of `root_exponents` and `root_weights`. The last three fields have shape ().
    """

    origin: Array
    exponents: Indices
    weights: Array
    limits: Array
    exits: Array
    root_exponents: Indices
    root_weights: Array
    floor: Array
    discount: Array
    hold: Indices

    def tables(self) -> dict[str, Any]:
        """The fields of the struct in lookahead.pxi."""
        n = self.exits.shape[1]
        m = self.limits.shape[1] - n
        return {
            **{"n": n, "m": m, "hold": int(self.hold), "choices": LEVELS**m},
            **{
                "discount": float(self.discount),
                "floor": float(self.floor),
                "overshoot": OVERSHOOT,
            },
            "model": Polynomials.of(self.exponents, self.weights),
            "root": Polynomials.of(self.root_exponents, self.root_weights),
            **{"limits": self.limits, "exits": self.exits},
        }

    def kernel_for(self, task: Task) -> ScaledLaw:
        return LookaheadKernel(self.tables(), self.origin, self.scale, task.action_bounds)

    def check(self, task: Task) -> None:
        super().check(task)
        n, size = task.n_states, task.n_states + task.n_actions
        if n > GLOBAL_STATES or task.n_actions > GLOBAL_ACTIONS:
            raise ValueError("the task is too large for a greedy policy")
        self._check_shapes(
            origin=(size,),
            weights=(n + 1, len(PolynomialBasis(size, exponents=self.exponents))),
            limits=(2, size),
            exits=(2, n),
            root_weights=(1, len(PolynomialBasis(n, exponents=self.root_exponents))),
            floor=(),
            discount=(),
            hold=(),
        )
        if not (1 <= self.hold <= LONGEST_HOLD and 0 < self.discount < 1):
            raise ValueError("the policy's hold or discount is out of range")
        if not (self.limits[0] < self.limits[1]).all():
            raise ValueError("the policy's limits are not in order")


@dataclass(frozen=True)
class FunctionLaw(ControlLaw):
    """The user's own controller, which cannot be saved or exported."""

    function: Callable[[Array], ArrayLike]

    def kernel_for(self, task: Task) -> Law:
        return PythonLaw(self.function, task.n_states, *task.action_bounds)


# The forms that a checkpoint can hold, by their name there.
STORED: frozendict[str, type[ControlLaw]] = frozendict(
    {
        "polynomial": PolynomialLaw,
        "network": NetworkLaw,
        "greedy": LookaheadLaw,
    }
)
