"""What the outputs' linear equations show, before any model with states is fitted."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from rlspi._validation import Array
from rlspi.data.segments import Segments
from rlspi.model import plausible, subspace
from rlspi.model.free_run import TIME_CONSTANTS
from rlspi.model.identified import LONGEST_DELAY, Identified
from rlspi.model.options import Options
from rlspi.model.rows import LOAD_ROWS, MOST_ORDER, Rows
from rlspi.model.structures import GLANCE_ORDER, PLAUSIBLE, USUAL_DELAY, Fit, Search
from rlspi.model.terms import Terms

# The equations have no weights, so they leave out rows that have less than this: the ends of
# runaways. In a long trial such rows are its steps and upsets, which tell the most, unless they
# have less than this.
LEAST_WEIGHT, WILD = 0.25, 1e-3
# They allow for up to this many curved terms of the outputs.
MOST_CURVED = 24
# An input's effect on an output is weak if it gains under this share of the score of its strongest.
WEAK = 0.1


class Survey:
    """Of rows with no spikes. `terms` are those of a regression on their readings.

    Attributes:
        data: The rows that are used.
        is_loop: Whether they are long trials of one sensor, which is not the whole state. Then
            every
            linear structure is fitted.
        floor: What each sensor lacks of the least noise, if any does.
        effective: The inputs that clearly move some output.
        delays: Each input's least dead time on any output that it moves.
    """

    def __init__(self, cleaned: Segments, terms: Terms, options: Options) -> None:
        p, is_long = cleaned.outputs.shape[1], cleaned.usual_length >= LOAD_ROWS
        data = cleaned.subset(np.flatnonzero(cleaned.weights > (WILD if is_long else LEAST_WEIGHT)))
        self.data = data = data if subspace.history(data) >= 2 else cleaned
        self._rate, self.floor = options.rate, _floor(cleaned, options.least_noise)
        self.is_loop = p == 1 and is_long
        if not self.is_loop or options.are_states:
            # A controller's actions would otherwise stand in for curved terms of the outputs.
            curved = np.flatnonzero(~terms.exponents[:, p:].any(1) & (terms.degrees > 1))
            features = terms.features(np.hstack([data.outputs, data.inputs]))
            rows = self._rows(data, features[:, curved[:MOST_CURVED]])
            self._read([Search(rows, i).glance() for i in range(p)])
            self.is_loop = self.is_loop and bool(self.delays.any())
        if self.is_loop:
            self._read([Search(self._rows(data)).run()])

    def _read(self, searches: list[Search]) -> None:
        self.searches = searches
        effects = [search.effects() for search in self.searches]
        arrivals, gains = (np.array(each) for each in zip(*effects, strict=True))
        # An output that an input hardly moves says little of when it does.
        is_moved = gains > np.maximum(PLAUSIBLE, WEAK * gains.max(0))
        self.effective = np.flatnonzero(is_moved.any(0))
        self.delays = np.where(is_moved, arrivals, LONGEST_DELAY).min(0) * is_moved.any(0)
        self._arrivals = np.where(is_moved, arrivals, self.delays)
        self.has_load = any(search.best.structure.has_load for search in self.searches)

    def _rows(self, data: Segments, features: Array | None = None) -> Rows:
        return Rows(data, features, self.floor, LONGEST_DELAY // self._rate)

    @property
    def is_plain(self) -> bool:
        """Whether the rows show no dead time and no load."""
        return not (self.delays.any() or self.has_load)

    @property
    def longest_delay(self) -> int:
        """Of any structure that a model will start from."""
        starts = [fit.structure.delays for fit in self.orders] if self.is_loop else [self.delays]
        return int(np.max(starts))

    @property
    def integrates(self) -> bool:
        """Whether a loop has a mode that outlasts its trials."""
        fit = self.searches[0].best
        poles = np.roots(np.append(1, -fit.theta[: fit.structure.order]))
        return self.is_loop and bool(
            np.abs(1 - poles).min() < TIME_CONSTANTS / self.data.usual_length
        )

    @cached_property
    def orders(self) -> list[Fit]:
        """For a loop: the best fit, after that of each low order below it.

        A linear fit of a curved plant takes more states than the plant has.
        """
        best, fits = self.searches[0].best, self.searches[0].ranked()
        lower = range(1, min(best.structure.order, GLANCE_ORDER + 1))
        return [*(next(fit for fit in fits if fit.structure.order == n) for n in lower), best]

    def equations(self) -> list[Fit]:
        """The best of each output, with no curved terms."""
        rows, fits = self._rows(self.data), []
        for i, (search, delays) in enumerate(zip(self.searches, self._arrivals, strict=True)):
            structure = search.best.structure._replace(delays=tuple(delays.tolist()))
            fits.append(Search(rows, i).fit(structure, search.best.memory))
        return fits

    def alternatives(self) -> tuple[Identified, ...]:
        """For a loop: the linear models that stay plausible."""
        search = self.searches[0]
        lagging = plausible.with_hidden_lag(search, self.data, self._rows)
        return lagging + plausible.of_fits(search.plausible(), self.data)

    def alone(self, half: Segments) -> Identified | None:
        """For a loop: what that part of its rows leaves open, if it shows the plant at all."""
        whole = self.searches[0].best
        order, delay = whole.structure.order, max(whole.structure.delays)
        rows = Rows(half, None, self.floor, 2 * (delay + USUAL_DELAY), order + 1)
        if delay > rows.longest_delay or order > rows.most_order:
            return None
        if (search := Search(rows).run(0)).effects()[1].min() < PLAUSIBLE:
            return None
        # Half of the rows may be too few to pay for the whole's order, and yet not deny it.
        fits, own = search.plausible(), search.fit(whole.structure, whole.memory)
        if rows.count * np.log(own.noise / fits[0].noise) < PLAUSIBLE:
            fits.insert(0, own)
        best, *others = plausible.of_fits(fits, half, has_ensemble=False)
        return replace(best, alternatives=tuple(others))


def _floor(data: Segments, least_noise: float) -> Array | None:
    if not least_noise:
        return None
    lacks = least_noise**2 - subspace.unexplained(data, min(subspace.history(data), MOST_ORDER))
    return np.sqrt(lacks.clip(0)) if lacks.max() > 0 else None
