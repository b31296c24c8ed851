"""Hidden states, dead times and loads: the model that has them, and the others that stay plausible.

1. The linear equations of a `Survey` give the starts for the prediction-error method, which adds
   curved terms where those lower the held-out error. With several outputs, the order grows from
   subspace guesses too.
2. The winner's dead times are each moved, and fitted again, for as long as they stay plausible.
3. For a stable plant in open loop, its free run may be fitted instead (`free_run`).
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from rlspi._threads import in_halves
from rlspi.data.segments import Segments
from rlspi.model import extended, plausible, subspace
from rlspi.model.comparison import Comparison, Scored, beats
from rlspi.model.free_run import best_free_run, runs_soundly, with_corrections
from rlspi.model.identified import MOST_ALTERNATIVES, Identified
from rlspi.model.realisation import realised
from rlspi.model.refine import TOLERANCE, Estimate, refine, resampled
from rlspi.model.structures import PLAUSIBLE
from rlspi.model.terms import Terms
from rlspi.model.validation import CAUTION, LONG_HORIZON, PAIRS, STANDARD_ERRORS, HeldOut, Score

# The last fit takes as many rows as keep its Jacobian to this many entries.
FINAL_WORK = 4_000_000
# It is dropped if its deviance is this much higher: errors three times as large.
LOST = 2.2
# There are up to this many hidden states, or one for each output and input if that is more, but
# never more states than this in all. The search ends after this many orders without a gain, or
# after one unless the past tells this share of the errors.
MOST_HIDDEN, MOST_STATES, PATIENCE, STRONG_MEMORY = 9, 24, 2, 0.2
# Curved terms are slight if they lower the logarithm of the held-out variance by less than this.
SLIGHT = 0.25


class Dynamics:
    """The last fit is on `everything`. `hints` are the terms of the best regression."""

    def __init__(self, everything: Segments, on: Comparison, hints: Terms) -> None:
        self.everything, self.on, self.survey = everything, on, on.survey
        self._linear: Estimate | None = None  # from the likeliest equations
        self.grown, self.tried = partial(on.grown, hints), list[Estimate]()

    def search(self, to_beat: Score, regression: Callable[[], Identified]) -> Identified:
        """If that regression, which has this score, is as good, then it is the model."""
        on, survey = self.on, self.survey
        score, best = self._from_equations() if survey.is_loop else self._from_subspace()
        if best.system.loads:
            self.tried.append(on.refine(best.without_loads()))
            best = min(best, self.tried[-1], key=lambda each: each.criterion)
        if not (survey.is_loop and best.system.is_linear):
            best = self._with_best_delays(best)
        if self._may_run_free:
            best = self._or_undrifting(best)
            if (free := self._free_run(best)) is not None:
                return self._finished(free, on.long_split)
        # Outside a loop, hidden states that only describe the noise must win on held-out rows too.
        is_plain = best.system.is_memoryless or (survey.is_plain and not survey.is_searched)
        if to_beat.beats(score, CAUTION) or (is_plain and not score.beats(to_beat, CAUTION)):
            others = plausible.summary(best), *(survey.alternatives() if survey.is_searched else ())
            return replace(regression(), alternatives=others[:MOST_ALTERNATIVES])
        return self._finished(best, on.split)

    def _from_equations(self) -> Scored:
        *lower, top = self.survey.orders
        self._linear = linear = self.on.realised([top])
        best = self.on.score(linear), linear
        for fit in (*lower, top) if self.on.options.top_degree > 1 else ():
            curved = self.grown(linear if fit is top else self.on.realised([fit]))
            if is_curved := not curved[1].system.is_linear:
                self.tried.append(curved[1])
            if is_curved and beats(curved, best):
                best = curved
            elif best[1] is not linear:
                break
        return best

    def _from_subspace(self) -> Scored:
        on, delays, lags = self.on, self.survey.delays, subspace.history(self.on.data)
        plain, stale, p = on.whole_state(delays), 0, on.data.outputs.shape[1]
        score, best = self.grown(plain)
        most, guesses = min(max(MOST_HIDDEN, p + len(delays)), MOST_STATES - p), None
        # Once curved terms have failed to pay with hidden states, only the winner tries them again.
        may_curve = is_grown = True
        for order in range(p + 1, p + most + 1):
            if not stale:
                errors = best.errors * best.weighing.weights * best.used
                memory = subspace.memory(on.data, errors, lags)
            patience = PATIENCE if memory > STRONG_MEMORY else 1
            if memory < subspace.LEAST_MEMORY or stale >= patience:
                break
            guesses = guesses or subspace.Subspace(on.cleaned, delays, most)
            if order > guesses.rank:
                break
            linear, stale = on.linear(guesses.system(order)), stale + 1
            if linear.deviance > plain.deviance - TOLERANCE:
                continue  # its new state fits nothing, or the search has lost its way
            found = self.grown(linear) if may_curve else (on.score(linear), linear)
            self.tried.append(found[1])
            if beats(found, (score, best)):
                (score, best), plain, stale, is_grown = found, linear, 0, may_curve
            may_curve = found[1] is not linear or best.system.degree > 1
        return self._or_equations((score, best) if is_grown else self.grown(best))

    def _or_equations(self, guessed: Scored) -> Scored:
        """A subspace guess has no load, and pays dearly for a dead time on each path."""
        on, survey = self.on, self.survey
        has_paths = survey.delays_differ and not on.options.are_states
        if on.has_many or not (survey.is_searched or survey.has_load or has_paths):
            return guessed
        if (system := realised(survey.equations(), survey.data)).order > MOST_STATES:
            return guessed
        self._linear = linear = on.sparse(system)
        found = [guessed, (on.score(linear), linear), self.grown(linear)]
        self.tried += dict.fromkeys(each for _, each in found)
        return min(found, key=lambda each: each[1].criterion)

    def _with_best_delays(self, best: Estimate) -> Estimate:
        """Each is moved both ways, by ever longer steps, for as long as that is plausible."""
        on, rows, seen = self.on, self.survey.searches[0].rows, {tuple(best.system.delays)}
        if on.has_many or not (rows.may_drift or best.system.delays.any()):
            return best
        self.tried.append(best)
        for j, sign in product(self.survey.effective, (-1, 1)):
            latest, step = best, 1
            while True:
                delays = latest.system.delays.copy()
                delays[j] = np.clip(delays[j] + sign * step, 0, rows.longest_delay)
                if tuple(delays) in seen:
                    break
                seen.add(tuple(delays))
                skip, system = (
                    int(max(*delays, *best.system.delays)),
                    replace(latest.system, delays=delays),
                )
                usual = best.reweighed(on.readings(best.system.delays, skip))
                # On other rows a curved model may lose its track, which must not flatter the move.
                to_beat = min(usual.deviance, best.deviance)
                goal = to_beat + PLAUSIBLE / usual.counted.size
                latest = refine(Estimate(system, on.readings(delays, skip), latest.free), goal)
                self.tried.append(latest)
                loss = (latest.deviance - to_beat) * latest.counted.size
                # A smooth input suits any dead time, so a longer one must be clearly likelier.
                if loss < -PLAUSIBLE / 2 * (sign > 0):
                    best, step = latest, 1
                elif loss < PLAUSIBLE:
                    step *= 2
                else:
                    break
        return best

    @property
    def _may_run_free(self) -> bool:
        on = self.on
        is_long = len(on.data) > LONG_HORIZON * len(on.data.spans())
        if on.has_many or not (on.options.may_run_free and is_long):
            return False
        return not subspace.has_feedback(on.cleaned, subspace.history(on.data))

    def _long_runs(self, estimate: Estimate) -> float:
        split = self.on.long_split
        runs = split.free_runs(estimate.system, estimate.states, estimate.used)
        return split.score(None, runs).value

    def _or_undrifting(self, best: Estimate) -> Estimate:
        """In open loop, a load may stand in for a slow mode. Long runs tell them apart."""
        if not (self.survey.is_loop and best.system.loads and best.system.is_linear):
            return best
        fits = [fit for fit in self.survey.searches[0].plausible() if not fit.structure.has_load]
        return min(best, self.on.realised(fits[:1]), key=self._long_runs) if fits else best

    def _free_run(self, best: Estimate) -> Estimate | None:
        on, search = self.on, self.survey.searches[0]
        # Its lags come one by one, and could not mend a dead time that had stood in for them.
        others = [fit.structure.delays for fit in search.plausible() if self.survey.is_loop]
        whole = on.whole_state(np.array([best.system.delays, *others]).min(0))
        if not (free := best_free_run(best, whole, on.cleaned.outputs, on.score, self.grown)):
            return None
        return free if self._long_runs(with_corrections(free)) < self._long_runs(best) else None

    def _finished(self, trained: Estimate, split: HeldOut) -> Identified:
        on, is_free_run = self.on, not trained.is_corrected
        tested = with_corrections(trained) if is_free_run else trained
        runs = split.free_runs(tested.system, tested.states, tested.used)
        size = trained.system.outputs * (int(trained.free.sum()) + trained.system.order)
        rows = FINAL_WORK // size
        final = on.refitted(
            trained, self.everything.liveliest(rows) if rows > len(on.data) else on.data
        )
        # Curved terms may lose their track on rows that they have not met.
        is_lost = not final.deviance < trained.deviance + LOST
        if is_lost or (is_free_run and not runs_soundly(final.system, on.data)):
            final = trained
        ensemble = (extended.resampled if on.has_many else resampled)(final, PAIRS, STANDARD_ERRORS)
        halves = in_halves(partial(self._half, final), range(2 * on.options.with_halves))
        final = with_corrections(final) if is_free_run else final
        return replace(
            plausible.summary(final, ensemble),
            loaded=plausible.with_loads(final),
            validation=split.report(runs, tested.used),
            alternatives=self._alternatives(trained),
            halves=tuple(filter(None, halves)),
        )

    def _alternatives(self, best: Estimate) -> tuple[Identified, ...]:
        survey, score = self.survey, self.on.score
        if survey.is_loop and best.system.is_linear:
            return survey.alternatives()[:MOST_ALTERNATIVES]
        others = plausible.of_estimates(self.tried, best, score)
        # A model that gains little on the equations does not settle what they leave open.
        linear = self._linear if survey.is_searched else None
        if linear and score(linear).value - score(best).value < SLIGHT:
            others = others[: MOST_ALTERNATIVES // 2] + survey.alternatives()
        return others[:MOST_ALTERNATIVES]

    def _half(self, final: Estimate, which: int) -> Identified | None:
        """One large upset can make a wrong model look certain, so each half has its own say."""
        is_searched = self.survey.is_loop and final.system.is_linear
        data = self.survey.data if is_searched else self.on.cleaned
        half = data.subset(np.array_split(np.arange(len(data)), 2)[which])
        if subspace.history(half) < 2 or half.usual_length < 2 * self.on.lead:
            return None
        return (
            self.survey.alone(half)
            if is_searched
            else plausible.summary(self.on.refitted(final, half))
        )
