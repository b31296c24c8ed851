"""What the outputs' linear equations show, before any model with states is fitted."""

from dataclasses import replace
from functools import cached_property
from itertools import chain, zip_longest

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
# Every structure is fitted for up to this many outputs, unless they show no load and each input
# gains this much score. Rows that tell so much leave little open.
MOST_LOOPS, TELLING = 3, 2000.0


class Survey:
    """Of rows with no spikes. `terms` are those of a regression on their readings.

    Attributes:
        data: The rows that are used.
        is_loop: Whether they are long trials of one sensor, which is not the whole state. Then
            every
            linear structure is fitted.
        is_searched: Whether that is so, or they are an ordinary log of a few sensors.
        floor: What each sensor lacks of the least noise, if any does.
        effective: The inputs that clearly move some output.
        delays: Each input's least dead time on any output that it moves.
    """

    def __init__(self, cleaned: Segments, terms: Terms, options: Options) -> None:
        p, is_long = cleaned.outputs.shape[1], cleaned.usual_length >= LOAD_ROWS
        data = cleaned.subset(np.flatnonzero(cleaned.weights > (WILD if is_long else LEAST_WEIGHT)))
        self.data = data = data if subspace.history(data) >= 2 else cleaned
        self.floor = _floor(cleaned, options.least_noise)
        self._longest = LONGEST_DELAY // options.rate
        self.is_loop = p == 1 and is_long
        if not self.is_loop or options.are_states:
            # A controller's actions would otherwise stand in for curved terms of the outputs.
            curved = np.flatnonzero(~terms.exponents[:, p:].any(1) & (terms.degrees > 1))
            features = terms.features(np.hstack([data.outputs, data.inputs]))
            rows = self._rows(data, features[:, curved[:MOST_CURVED]])
            self._read([Search(rows, i).glance() for i in range(p)])
            self.is_loop = self.is_loop and bool(self.delays.any())
        is_coupled = 1 < p <= MOST_LOOPS and is_long and not options.are_states
        if is_coupled := is_coupled and (self.has_load or self._least_gain < TELLING):
            self._longest = min(self._longest, int(self.delays.max()) + USUAL_DELAY)
        self.is_searched = self.is_loop or is_coupled
        if self.is_searched:
            rows = self._rows(data)
            self._read([Search(rows, i).run() for i in range(p)])

    def _read(self, searches: list[Search]) -> None:
        self.searches = searches
        effects = [search.effects() for search in self.searches]
        arrivals, gains = (np.array(each) for each in zip(*effects, strict=True))
        # An output that an input hardly moves says little of when it does.
        self._is_moved = is_moved = gains > np.maximum(PLAUSIBLE, WEAK * gains.max(0))
        self.effective = np.flatnonzero(is_moved.any(0))
        self.delays = np.where(is_moved, arrivals, LONGEST_DELAY).min(0) * is_moved.any(0)
        self._least_gain = float(gains.max(0).min())
        self._arrivals = np.where(is_moved, arrivals, self.delays)
        self.has_load = any(search.best.structure.has_load for search in self.searches)

    def _rows(self, data: Segments, features: Array | None = None) -> Rows:
        return Rows(data, features, self.floor, self._longest)

    @property
    def is_plain(self) -> bool:
        """Whether the rows show no dead time and no load."""
        return not (self.delays.any() or self.has_load)

    @property
    def delays_differ(self) -> bool:
        """Whether an input reaches some output over a step later than another."""
        return bool((self._arrivals > self.delays + 1).any())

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
        return [self._refitted(i, [each.best])[0] for i, each in enumerate(self.searches)]

    def _refitted(self, i: int, fits: list[Fit]) -> list[Fit]:
        """Those fits of an output, where a weak path has no dead time of its own."""
        if self.is_loop:
            return fits
        search = Search(self._rows(self.data), i)
        for fit in fits:
            own = fit.structure.delays if self.is_searched else self._arrivals[i]
            delays = tuple(np.where(self._is_moved[i], own, self.delays).tolist())
            if (structure := fit.structure._replace(delays=delays)) not in search.fits:
                search.fit(structure, fit.memory)
        return list(search.fits.values())

    def alternatives(self) -> tuple[Identified, ...]:
        """Once every structure is fitted: the linear models that stay plausible."""
        best, found = self.equations(), []
        for i, search in enumerate(self.searches):
            beside, fits = (best[:i], best[i + 1 :]), self._refitted(i, search.plausible())
            lagging = plausible.with_hidden_modes(search, self.data, self._rows, beside)
            found.append(lagging + plausible.of_fits(fits, self.data, beside))
        return tuple(filter(None, chain(*zip_longest(*found))))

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
