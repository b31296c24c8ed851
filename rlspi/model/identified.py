"""An identified model as plain arrays."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rlspi._validation import Array, Indices, as_count, check_finite
from rlspi.model.system import System
from rlspi.model.terms import Terms
from rlspi.model.validation import Validation
lazy from rlspi._archive import into, under

# No fit makes a term of higher degree, and a file's kernel would take time by it.
MOST_DEGREE = 12
# Nor a longer dead time, in steps, or more alternatives.
LONGEST_DELAY, MOST_ALTERNATIVES = 500, 12


@dataclass(frozen=True, eq=False)
class Identified:
    """A model, with what is known of its errors, in scaled units.

    Attributes:
        validation: None if no rows were kept to hold out.
        ensemble: Other values of W that fit the data nearly as well.
        hidden: The usual hidden states, as a linear function of (1, outputs).
        spikes: The steps whose readings were left out.
        alternatives: Models of other structures that the data leaves open.
        load: The standard deviation of the unmeasured load, as that of an input; 0 if there is
            none.
        loaded: The same model with that load among its hidden states, for an observer to follow.
        rate: It was fitted to one row in this many.
        halves: What each half of the rows shows alone. They serve a verdict, and are not stored.
    """

    system: System
    validation: Validation | None
    ensemble: Array
    hidden: Array
    spikes: Indices
    alternatives: tuple[Identified, ...] = ()
    load: float = 0.0
    rate: int = 1
    loaded: Identified | None = None
    halves: tuple[Identified, ...] = ()

    @classmethod
    def bare(cls, system: System, ensemble: Array) -> Identified:
        """With nothing known of its errors but these other values of W."""
        hidden = np.zeros((system.order - system.outputs, 1 + system.outputs))
        return cls(system, None, ensemble, hidden, np.zeros(0, np.intp))

    def plausible(self) -> Iterator[System]:
        """Every model that the data leaves open, this one first."""
        yield self.system
        yield from (replace(self.system, weights=weights) for weights in self.ensemble)
        for each in self.alternatives:
            yield from each.plausible()

    def usual_state(self, outputs: Array) -> Array:
        """The whole state that most often went with these outputs."""
        return np.concatenate([outputs, self.hidden[:, 0] + outputs @ self.hidden[:, 1:].T], -1)

    def arrays(self) -> dict[str, Any]:
        system, checked = self.system, self.validation
        parts = {"exponents": system.terms.exponents, "ramps": system.terms.ramps}
        parts |= {
            name: getattr(system, name)
            for name in ("weights", "gain", "delays", "reach", "beyond", "noise")
        }
        parts |= {name: getattr(self, name) for name in ("ensemble", "hidden", "spikes")}
        parts |= {"load": np.array(self.load), "rate": np.array(self.rate)}
        for i, each in enumerate(self.alternatives):
            parts |= into(str(i), each.arrays())
        parts |= into("loaded", self.loaded.arrays() if self.loaded else {})
        return parts | (
            {name: np.array(value) for name, value in vars(checked).items()} if checked else {}
        )

    @classmethod
    def from_arrays(
        cls, arrays: dict[str, Any], outputs: int, inputs: int, may_nest: bool = True
    ) -> Identified:
        """Refuse arrays from a file that do not fit together, before a kernel reads them."""
        n, size, ramps = len(arrays["gain"]), len(arrays["exponents"]), arrays["ramps"]
        shapes: dict[str, tuple[int, ...]] = {
            "exponents": (size, n + inputs + 2 * len(ramps)),
            "ramps": (len(ramps), 3),
            "weights": (n, size),
            "gain": (n, outputs),
            "delays": (inputs,),
            "reach": (2, n + inputs),
            "beyond": (n, n + inputs),
            "noise": (outputs,),
            "ensemble": (len(arrays["ensemble"]), n, size),
            "hidden": (n - outputs, 1 + outputs),
            "spikes": (len(arrays["spikes"]),),
            "load": (),
            "rate": (),
        }
        if "fit" in arrays:
            shapes |= {"fit": (outputs,), "error": (outputs,), "horizon": ()}
        for name, shape in shapes.items():
            if check_finite(arrays[name], name).shape != shape:
                raise ValueError(f"the model's {name} has shape {arrays[name].shape}, not {shape}")
        exponents, delays = arrays["exponents"], arrays["delays"]
        linear = np.eye(1 + n + inputs, exponents.shape[1], -1)
        if not (
            exponents.dtype.kind == delays.dtype.kind == "i"
            and np.array_equal(exponents[: len(linear)], linear)
            and 0 <= exponents.min() <= exponents.max() <= MOST_DEGREE
            and 0 <= delays.min() <= delays.max() <= LONGEST_DELAY
            and np.isin(ramps[:, 0], np.arange(n + inputs)).all()
        ):
            raise ValueError("the model's terms or dead times are out of range")
        weights, gain, reach, beyond, noise, ensemble, hidden = (
            arrays[name].astype(float)
            for name in ("weights", "gain", "reach", "beyond", "noise", "ensemble", "hidden")
        )
        checked = (
            Validation(arrays["fit"], arrays["error"], int(arrays["horizon"]))
            if "fit" in arrays
            else None
        )
        system = System(
            Terms(exponents, ramps.astype(float)),
            weights,
            gain,
            delays,
            reach,
            beyond,
            np.abs(noise),
        )
        # These have none of their own, so that a file cannot nest them without end.
        loaded, *others = (
            cls.from_arrays(own, outputs, inputs, False)
            if may_nest and (own := under(str(name), arrays))
            else None
            for name in ("loaded", *range(MOST_ALTERNATIVES))
        )
        alternatives = tuple(filter(None, others))
        load, rate = abs(float(arrays["load"])), as_count(arrays["rate"].item(), "the model's rate")
        return cls(
            system, checked, ensemble, hidden, arrays["spikes"], alternatives, load, rate, loaded
        )
