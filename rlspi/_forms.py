"""The forms that a policy takes. Each is plain data, from which its kernel is built."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlspi._ext.law import Law, PolynomialLaw, PythonLaw
from rlspi._ext.poly import Polynomials
from rlspi._validation import Array, Indices, check_finite
from rlspi.basis import PolynomialBasis
from rlspi.task import Task


@dataclass(frozen=True)
class Form:
    """`centre` is the (x, u) that the policy holds, and `scale` the size of one scaled unit."""

    centre: Array
    scale: Array

    def law(self, task: Task) -> Law:
        raise NotImplementedError

    def gain(self, task: Task) -> Array:
        """Minus the slope at the centre, by central differences."""
        n, law = task.n_states, self.law(task)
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
class PolynomialForm(Form):
    """A polynomial of the scaled state inside the box `inner`, and a straight line beyond it."""

    exponents: Indices
    weights: Array
    inner: Array

    @classmethod
    def linear(cls, task: Task, gain: Array) -> PolynomialForm:
        """u = u_eq - gain (x - x_eq)."""
        n = task.n_states
        scale = np.ones(n + task.n_actions)
        return cls(task._centre, scale, np.eye(n, dtype=np.intp), -gain, np.zeros((2, n)))

    @property
    def slope(self) -> Array:
        """The weights of the linear terms, of shape (actions, states)."""
        linear = self.exponents.sum(1) == 1
        return self.weights[:, linear] @ self.exponents[linear]

    def kernel(self, bounds: Any, keep_zeros: bool = False) -> PolynomialLaw:
        n = self.exponents.shape[1]
        return PolynomialLaw(
            Polynomials.of(self.exponents, self.weights, keep_zeros),
            *(self.centre[:n], 1 / self.scale[:n], self.inner, self.slope),
            *(self.centre[n:], self.scale[n:], bounds),
        )

    def law(self, task: Task) -> Law:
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
class FunctionForm(Form):
    """The user's own controller, which cannot be saved or exported."""

    function: Callable[[Array], ArrayLike]

    def law(self, task: Task) -> Law:
        return PythonLaw(self.function, task.n_states, *task.action_bounds)


# The forms that a checkpoint can hold, by their name there.
STORED: dict[str, type[Form]] = {"polynomial": PolynomialForm}
