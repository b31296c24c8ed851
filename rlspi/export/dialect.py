"""What the writer of a policy's body works with: the C type of its numbers, and its result."""

import textwrap
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Body:
    """C that reads the finite state `x[i]` and sets every `v[j]`, the action before its bounds.

    `statements` are lines inside the function, where the names x, u and v are taken. `definitions`
    are lines before it, for static tables and functions. A `v[j]` that is not finite is reported
    to the caller as an overflow.
    """

    statements: list[str]
    definitions: list[str] = field(default_factory=list)


class Real:
    """C's `double` or `float`, whose name is `name`."""

    def __init__(self, dtype: Any) -> None:
        # To NumPy, "float" means double.
        if dtype in ("float", "float32", np.float32):
            self.name, self._type = "float", np.dtype(np.float32).type
        elif dtype in ("double", "float64", np.float64, float):
            self.name, self._type = "double", np.dtype(np.float64).type  # type: ignore[assignment]
        else:
            raise ValueError(f'dtype must be "double" or "float", got {dtype!r:.80}')
        self.largest, self.size = float(np.finfo(self._type).max), np.dtype(self._type).itemsize

    @property
    def requirement(self) -> str:
        """C that stops a compiler whose type of this name is too narrow for the literals."""
        if self.name == "float":
            return ""
        # On AVR a double is a float. The limits on x would be infinite, and so refuse nothing.
        return f"""
#include <float.h>
#if DBL_MANT_DIG < {np.finfo(self._type).nmant + 1}
#error "A double has under 64 bits on this target, so export the policy as float"
#endif
"""

    def round(self, value: float) -> float:
        """The nearest number of this type."""
        if not abs(value) <= self.largest:
            raise ValueError(
                f"The policy needs the number {value:g}, which a {self.name} cannot hold; "
                'use dtype="double", or units nearer to 1'
            )
        return float(self._type(value))

    def inside(self, low: float, high: float) -> tuple[float, float]:
        """The ends of a range, rounded into it. It must be wide enough to work in."""
        ends = np.array([self.round(low), self.round(high)], self._type)
        if 16 * float(np.spacing(np.abs(ends).max())) > high - low:
            raise ValueError(
                f"A {self.name} has under 16 values from {low} to {high}; "
                'use dtype="double", or measure from an origin nearer to them'
            )
        outside = [float(ends[0]) < low, float(ends[1]) > high]
        first, last = np.where(outside, np.nextafter(ends, ends[::-1]), ends).tolist()
        return first, last

    def __call__(self, value: float) -> str:
        """A literal that reads back as exactly the rounded value."""
        single = self.name == "float"
        digits = f"{self.round(value) + 0.0:.{9 if single else 17}g}"
        return digits + (".0" if digits.lstrip("-").isdigit() else "") + ("f" if single else "")

    def plus(self, expression: str, value: float) -> str:
        """`expression + value`, in two parts if need be, so that a large offset loses nothing."""
        head = self.round(value)
        parts = [part for part in (head, self.round(value - head)) if part]
        terms = "".join(f" {'-' if part < 0 else '+'} {self(abs(part))}" for part in parts)
        return f"({expression}{terms})" if terms else expression

    def clip(self, name: str, low: float, high: float) -> str:
        """The variable `name`, moved into a range whose ends may be beyond this type."""
        first, last = (self(min(max(end, -self.largest), self.largest)) for end in (low, high))
        return f"{name} < {first} ? {first} : {name} > {last} ? {last} : {name}"


def initialiser(value: Any, name: str, real: Real, definitions: list[str]) -> str:
    """C for a number, a struct or an array. Arrays are added to `definitions`, and named."""
    if isinstance(value, dict):
        fields = (
            f".{key} = {initialiser(each, f'{name}_{key}', real, definitions)},"
            for key, each in value.items()
        )
        return "{\n" + textwrap.indent("\n".join(fields), "    ") + "\n}"
    is_whole = np.asarray(value).dtype.kind == "i"
    # C has no empty arrays.
    numbers = ", ".join(str(each) if is_whole else real(each) for each in np.ravel(value)) or "0"
    if np.ndim(value) == 0:
        return numbers
    rows = textwrap.fill(
        numbers, 100, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False
    )
    name += "_"  # so that no exported name, such as NAME_start, can be the same
    definitions.append(f"static const {'int' if is_whole else 'real'} {name}[] = {{\n{rows}\n}};")
    return name
