"""Dead times, hidden states and loads: the model that has them, and the others that stay plausible.

1. Linear equations for each output compete by likelihood (`structures`).
2. They give the starts for the prediction-error method (`refine`), which adds curved terms where
   those lower the held-out error. With several outputs, the order grows from subspace guesses too.
3. The winner's dead times are each moved, and fitted again, for as long as they stay plausible.
4. For a stable plant in open loop, its free run may be fitted instead (`free_run`).
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from rlspi._threads import in_halves
from rlspi._validation import Array, Indices
from rlspi.data.segments import Segments
from rlspi.model import extended, plausible, subspace
from rlspi.model.free_run import TIME_CONSTANTS, best_free_run, runs_soundly, with_corrections
from rlspi.model.growth import add_terms
from rlspi.model.identified import LONGEST_DELAY, MOST_ALTERNATIVES, Identified
from rlspi.model.options import Options
from rlspi.model.realisation import realised
from rlspi.model.refine import TOLERANCE, Estimate, Readings, refine, resampled, whitened
from rlspi.model.regression import Moments, Regression, choose_terms, transitions
from rlspi.model.structures import (
    GLANCE_ORDER,
    LOAD_ROWS,
    MOST_ORDER,
    PLAUSIBLE,
    USUAL_DELAY,
    Fit,
    Rows,
    Search,
)
from rlspi.model.system import System
from rlspi.model.terms import monomials
from rlspi.model.validation import (
    CAUTION,
    LONG_HORIZON,
    PAIRS,
    STANDARD_ERRORS,
    HeldOut,
    Score,
    horizon_of,
)

# The last fit takes as many rows as keep its Jacobian to this many entries.
FINAL_WORK = 4_000_000
# It is dropped if its deviance is this much higher: errors three times as large.
LOST = 2.2
# Readings that give a segment's starting state, after its dead time.
LEAD = 3
# There are up to this many hidden states, or one for each output and input if that is more, but
# never more states than this in all. The search ends after this many orders without a gain, or after
# one unless the past tells this share of the errors.
MOST_HIDDEN, MOST_STATES, PATIENCE, STRONG_MEMORY = 9, 24, 2, 0.2
# With more outputs than this, extended least squares stands in for the prediction-error method.
MANY_OUTPUTS = 8
# Curved terms are added in up to this many rounds, and for this many that gain nothing. A free run
# has few independent errors, so that further rounds would fit its held-out blocks by chance.
ROUNDS, FREE_RUN_ROUNDS, ROUND_PATIENCE = 4, 2, 2
# An input's effect on an output is weak if it gains under this share of the score of its strongest.
WEAK = 0.1
# Curved terms are slight if they leave this share of the linear fit's variance.
SLIGHT = 0.8
# The curved terms of the outputs that the linear equations allow for.
MOST_CURVED = 24
# They have no weights, so they leave out rows that have less than this: the ends of runaways. In a long
# trial such rows are its steps and upsets, which tell the most, unless they have less than this.
LEAST_WEIGHT, WILD = 0.25, 1e-3

type Scored = tuple[Score, Estimate]


class Dynamics:
    """`data` is the part of `everything` to search on, and `cleaned` the same without its spikes.

    `first` is a regression on the readings, and `reach` their box.

    Attributes:
        split: Of the rows, for every candidate.
        is_loop: Whether it has long trials of one sensor. Then every linear structure is fitted.
        is_plain: Whether the rows show no dead time and no load.
    """

    def __init__(
        self,
        everything: Segments,
        data: Segments,
        cleaned: Segments,
        first: Regression,
        reach: Array,
        options: Options,
    ) -> None:
        self.everything, self.data, self.cleaned = everything, data, cleaned
        self.reach, self.options, self.lags = reach, options, subspace.history(data)
        self.p, self.m = data.outputs.shape[1], data.inputs.shape[1]
        self.is_loop = self.p == 1 and data.usual_length >= LOAD_ROWS and not options.are_states
        self.has_many = self.p > MANY_OUTPUTS
        self.refine = extended.refine if self.has_many else refine
        inside = np.flatnonzero(
            data.weights > (WILD if data.usual_length >= LOAD_ROWS else LEAST_WEIGHT)
        )
        self.inside = cleaned.subset(inside)
        if subspace.history(self.inside) < 2:
            self.inside = cleaned
        self.floor = self._floor()
        self.searches = self._searches(first)
        arrivals, gains = map(
            np.array, zip(*(each.effects() for each in self.searches), strict=True)
        )
        # An output that an input hardly moves says little of when it does.
        is_moved = gains > np.maximum(PLAUSIBLE, WEAK * gains.max(0))
        self.delays = np.where(is_moved, arrivals, LONGEST_DELAY).min(0) * is_moved.any(0)
        self._arrivals = np.where(is_moved, arrivals, self.delays)
        self.has_load = any(search.best.structure.has_load for search in self.searches)
        self._may_upset = self.has_load or self.is_loop
        self.is_plain = not (self.delays.any() or self.has_load)
        longest = (
            max(max(fit.structure.delays) for fit in self._orders)
            if self.is_loop
            else self.delays.max()
        )
        self.lead = min(int(longest) + LEAD, max(self.lags, data.usual_length // 2))
        self.split = self._split(horizon_of(System.of(first, reach)))
        self.tried: list[Estimate] = []

    @cached_property
    def long_split(self) -> HeldOut:
        return self._split(LONG_HORIZON)

    @property
    def integrates(self) -> bool:
        """Whether a single output, with no dead time to speak of, has a mode that outlasts its trials."""
        fit, length = self.searches[0].best, self.data.usual_length
        poles = np.roots(np.append(1, -fit.theta[: fit.structure.order]))
        is_slow = np.abs(1 - poles).min() < TIME_CONSTANTS / length
        return bool(
            self.is_loop and is_slow and length > 2 * LONG_HORIZON and self.delays.max() < LEAD
        )

    def _split(self, horizon: int) -> HeldOut:
        return HeldOut(self.data, self.lead, horizon, least_noise=self.options.least_noise)

    def _floor(self) -> Array | None:
        """What each sensor lacks of the least noise, if any does."""
        if not self.options.least_noise:
            return None
        lacks = self.options.least_noise**2 - subspace.unexplained(
            self.cleaned, min(self.lags, MOST_ORDER)
        )
        return np.sqrt(lacks.clip(0)) if lacks.max() > 0 else None

    def _rows(self, data: Segments, features: Array | None = None) -> Rows:
        return Rows(data, features, self.floor, LONGEST_DELAY // self.options.rate)

    def _searches(self, first: Regression) -> list[Search]:
        if self.is_loop:
            return [Search(self._rows(self.inside)).run()]
        # A controller's actions would otherwise stand in for curved terms of the outputs.
        terms, data = first.terms, self.inside
        curved = np.flatnonzero(~terms.exponents[:, self.p :].any(1) & (terms.degrees > 1))
        features = terms.features(np.hstack([data.outputs, data.inputs]))[:, curved[:MOST_CURVED]]
        rows = self._rows(data, features)
        return [Search(rows, i).glance() for i in range(self.p)]

    @cached_property
    def _orders(self) -> list[Fit]:
        """For a single output: the best fit, after that of each low order below it.

        A linear fit of a curved plant takes more states than the plant has.
        """
        best, fits = self.searches[0].best, self.searches[0].ranked()
        lower = range(1, min(best.structure.order, GLANCE_ORDER + 1))
        return [*(next(fit for fit in fits if fit.structure.order == n) for n in lower), best]

    def search(
        self, regression: Regression, to_beat: Score, finish: Callable[[], Identified]
    ) -> Identified:
        """If that regression, which has this score, is as good, then `finish` gives the model."""
        terms = regression.terms
        self.hints = terms if self.has_many else terms.subset(terms.has_ramp)
        score, best = self._from_equations() if self.is_loop else self._from_subspace()
        if best.system.loads:
            best = min(best, self._refined(best.without_loads()), key=_criterion)
        if not self.is_loop or not best.system.is_linear:
            best = self._with_best_delays(best)
        if (free := self._free_run(best)) is not None:
            return self._finished(free, self.long_split)
        is_plain = best.system.is_memoryless and not best.system.loads
        # Elsewhere, hidden states that only describe the noise must win on the held-out rows too.
        is_plain |= self.is_plain and not self.is_loop
        if to_beat.beats(score, CAUTION) or (is_plain and not score.beats(to_beat, CAUTION)):
            return replace(finish(), alternatives=(plausible.summary(best),))
        return self._finished(best, self.split)

    def _readings(self, delays: Indices, skip: int = 0) -> Readings:
        return Readings.of(
            self.data, delays, self.cleaned.outputs, self.reach, self.split.held, skip, self.floor
        )

    def _refined(self, estimate: Estimate) -> Estimate:
        self.tried.append(self.refine(estimate))
        return self.tried[-1]

    def _linear(self, guess: System) -> Estimate:
        n, own = guess.order, guess.order - guess.loads
        free = np.ones((n, len(guess.terms) + self.p), bool)
        free[own:, : -self.p] = free[:, 1 + own : 1 + n] = False
        start = Estimate(guess.stabilised(), self._readings(guess.delays), free)
        return whitened(self.refine(whitened(start) if self.is_loop or guess.loads else start))

    def _realised(self, fits: list[Fit]) -> Estimate:
        return self._linear(realised(fits, self.inside))

    def _score(self, estimate: Estimate) -> Score:
        if estimate.is_corrected:
            runs = self.split.free_runs(estimate.system, estimate.states, estimate.used)
            return self.split.score(estimate.errors, runs)
        score = self.split.score(estimate.errors)
        return score if runs_soundly(estimate.system, self.data) else replace(score, value=np.inf)

    def _grown(self, estimate: Estimate, caution: float = CAUTION) -> Scored:
        """With as many rounds of curved terms as pay."""
        if self.has_many:
            curved = extended.refine(estimate, self.hints)
            return self._score(curved), curved
        best = latest = estimate
        score, stale = self._score(best), 0
        rounds = ROUNDS if estimate.is_corrected else FREE_RUN_ROUNDS
        plain, may_upset = score, estimate.is_corrected and self._may_upset
        for _ in range(rounds if self.options.top_degree > 1 else 0):
            if stale == ROUND_PATIENCE:
                break
            if (larger := add_terms(latest, self.options.top_degree, self.hints)) is None:
                break
            latest, stale = refine(larger), stale + 1
            tried = self._score(latest)
            # A loop's log has a few upsets, to which curved terms would bend at the cost of the rest.
            if tried.beats(score, caution) and (not may_upset or tried.usually_beats(plain)):
                score, best, stale = tried, latest, 0
        return score, best

    def _from_equations(self) -> Scored:
        *lower, top = self._orders
        linear = self._realised([top])
        best = self._score(linear), linear
        for fit in (*lower, top) if self.options.top_degree > 1 else ():
            curved = self._grown(linear if fit is top else self._realised([fit]))
            is_curved = not curved[1].system.is_linear
            self.tried += [curved[1]] * is_curved
            if is_curved and _better(best, curved) is curved:
                best = curved
            elif best[1] is not linear:
                break
        return best

    def _whole_state(self, delays: Indices) -> Estimate:
        data = replace(self.cleaned, inputs=self.cleaned.delayed(delays))
        points, changes, weights = transitions(data)
        weights *= data.positions[data.origins()] >= delays.max()
        fit = choose_terms(Moments.of(monomials(self.p + self.m, 1), points, changes, weights), 1)
        return self._linear(replace(System.of(fit, self.reach), delays=delays))

    def _from_subspace(self) -> Scored:
        plain, stale = self._whole_state(self.delays), 0
        score, best = self._grown(plain)
        most = min(max(MOST_HIDDEN, self.p + self.m), MOST_STATES - self.p)
        # Once curved terms have failed to pay with hidden states, only the winner tries them again.
        may_curve = is_grown = True
        guesses = None
        for order in range(self.p + 1, self.p + most + 1):
            if not stale:
                errors = best.errors * best.weighing.weights * best.used
                memory = subspace.memory(self.data, errors, self.lags)
            if memory < subspace.LEAST_MEMORY or stale >= (
                PATIENCE if memory > STRONG_MEMORY else 1
            ):
                break
            guesses = guesses or subspace.Subspace(self.cleaned, self.delays, self.lags, most)
            if order > guesses.rank:
                break
            linear, stale = self._linear(guesses.system(order)), stale + 1
            if linear.deviance > plain.deviance - TOLERANCE:
                continue  # its new state fits nothing, or the search has lost its way
            found = self._grown(linear) if may_curve else (self._score(linear), linear)
            self.tried.append(found[1])
            if _better((score, best), found) is found:
                (score, best), plain, stale, is_grown = found, linear, 0, may_curve
            may_curve = found[1] is not linear or best.system.degree > 1
        chosen = (score, best) if is_grown else self._grown(best)
        if self.has_load and not self.has_many and (fits := self._equations()):
            drifting = self._grown(self._realised(fits))
            self.tried += [chosen[1], drifting[1]]
            return min(chosen, drifting, key=lambda each: each[1].criterion)
        return chosen

    def _equations(self) -> list[Fit]:
        """A linear one for each output, if they fit into a model."""
        rows, fits = self._rows(self.inside), []
        for i, search in enumerate(self.searches):
            delays = tuple(self._arrivals[i].tolist())
            fits.append(
                Search(rows, i).fit(
                    search.best.structure._replace(delays=delays), search.best.memory
                )
            )
        return fits if realised(fits, self.inside).order <= MOST_STATES else []

    def _with_best_delays(self, best: Estimate) -> Estimate:
        """Each is moved both ways, by ever longer steps, for as long as that is plausible."""
        rows, centre = self.searches[0].rows, best
        if self.has_many or not (rows.may_drift or best.system.delays.any()):
            return best
        for j in range(self.m):
            for sign in (-1, 1):
                latest, step = best, 1
                while True:
                    delays = latest.system.delays.copy()
                    delays[j] = np.clip(delays[j] + sign * step, 0, rows.longest_delay)
                    if delays[j] == latest.system.delays[j] or self._was_tried(centre, delays):
                        break
                    skip = int(max(*delays, *best.system.delays))
                    system = replace(latest.system, delays=delays)
                    start = Estimate(system, self._readings(delays, skip), latest.free)
                    usual = best.reweighed(self._readings(best.system.delays, skip))
                    latest = refine(start, usual.deviance + PLAUSIBLE / usual.counted.size)
                    loss = (latest.deviance - usual.deviance) * latest.counted.size
                    self.tried.append(latest)
                    # A smooth input suits any dead time, so a longer one must be clearly likelier.
                    if loss < -PLAUSIBLE / 2 * (sign > 0):
                        best, step = latest, 1
                    elif loss < PLAUSIBLE:
                        step *= 2
                    else:
                        break
        self.tried.append(centre)
        return best

    def _was_tried(self, centre: Estimate, delays: Indices) -> bool:
        same = (each for each in (centre, *self.tried) if each.free is centre.free)
        return any(np.array_equal(each.system.delays, delays) for each in same)

    def _free_run(self, best: Estimate) -> Estimate | None:
        is_long = len(self.data) > LONG_HORIZON * len(self.data.spans())
        if self.has_many or not (self.options.may_run_free and is_long):
            return None
        if subspace.has_feedback(self.cleaned, self.lags):
            return None
        # Its lags come one by one, and could not mend a dead time that had stood in for them.
        others = (
            [fit.structure.delays for fit in self.searches[0].plausible()] if self.is_loop else []
        )
        whole = self._whole_state(np.min([best.system.delays, *others], 0))
        if (
            free := best_free_run(best, whole, self.cleaned.outputs, self._score, self._grown)
        ) is None:
            return None
        split = self.long_split
        runs = (
            split.free_runs(each.system, each.states, each.used)
            for each in (with_corrections(free), best)
        )
        ours, theirs = (split.score(None, each) for each in runs)
        return free if ours.value < theirs.value else None

    def _finished(self, trained: Estimate, split: HeldOut) -> Identified:
        is_free_run, system = not trained.is_corrected, trained.system
        tested = with_corrections(trained) if is_free_run else trained
        runs = split.free_runs(tested.system, tested.states, tested.used)
        rows = FINAL_WORK // (self.p * (int(trained.free.sum()) + system.order))
        data = self.everything.liveliest(rows) if rows > len(self.data) else self.data
        guesses = self.cleaned.outputs if data is self.data else data.outputs
        final = self.refine(
            trained.reweighed(
                Readings.of(data, system.delays, guesses, self.reach, floor=self.floor)
            )
        )
        # Curved terms may lose their track on rows that they have not met.
        is_lost = not final.deviance < trained.deviance + LOST
        if is_lost or (is_free_run and not runs_soundly(final.system, self.data)):
            final = trained
        draw = extended.resampled if self.has_many else resampled
        ensemble = draw(final, PAIRS, STANDARD_ERRORS)
        halves = in_halves(partial(self._half, final), range(2 * self.options.with_halves))
        return replace(
            plausible.summary(final := with_corrections(final) if is_free_run else final, ensemble),
            loaded=plausible.with_loads(final),
            validation=split.report(runs, tested.used),
            alternatives=self._alternatives(trained),
            halves=tuple(filter(None, halves)),
        )

    def _alternatives(self, best: Estimate) -> tuple[Identified, ...]:
        tried = [] if best.system.is_linear and self.is_loop else self.tried
        others = plausible.of_estimates(tried, best, self._score)
        search = self.searches[0]
        # Curved terms that gain little do not settle what the linear fits leave open.
        if self.is_loop and (best.system.is_linear or best.noise[0] > SLIGHT * search.best.noise):
            lagging = plausible.with_hidden_lag(search, self.inside, self._rows)
            others += lagging + plausible.of_fits(search.plausible(), self.inside)
        return others[:MOST_ALTERNATIVES]

    def _half(self, final: Estimate, which: int) -> Identified | None:
        """One large upset can make a wrong model look certain, so each half has its own say."""
        is_searched = self.is_loop and final.system.is_linear
        data = self.inside if is_searched else self.cleaned
        half = data.subset(np.array_split(np.arange(len(data)), 2)[which])
        if subspace.history(half) < 2 or half.usual_length < 2 * self.lead:
            return None
        if not is_searched:
            readings = Readings.of(
                half, final.system.delays, half.outputs, self.reach, floor=self.floor
            )
            return plausible.summary(self.refine(final.reweighed(readings)))
        whole = self.searches[0].best
        order, delay = whole.structure.order, max(whole.structure.delays)
        rows = Rows(half, None, self.floor, 2 * (delay + USUAL_DELAY), order + 1)
        if delay > rows.longest_delay or order > rows.most_order:
            return None
        if (search := Search(rows).run(0)).effects()[1].min() < PLAUSIBLE:
            return None
        # Half of the rows may be too few to pay for the whole's order, and yet not deny it.
        fits, own = search.plausible(), search.fit(whole.structure, whole.memory)
        is_open = rows.count * np.log(own.noise / fits[0].noise) < PLAUSIBLE
        best, *others = plausible.of_fits(
            [own, *fits] if is_open else fits, half, has_ensemble=False
        )
        return replace(best, alternatives=tuple(others))


def _criterion(estimate: Estimate) -> float:
    return estimate.criterion


def _better(best: Scored, other: Scored) -> Scored:
    """`other` must be the likelier, and clearly better on the held-out rows."""
    wins = other[0].beats(best[0], CAUTION) and other[1].criterion < best[1].criterion
    return other if wins else best
