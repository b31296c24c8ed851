"""The rounds of the fixed-point method: which policy acts, and on what evidence it has passed.

Three policies matter: the `start`, the `best` that has earned its place, and the one that is
`acting`, which may be on trial. Each round judges the acting one, and then proposes the next.
"""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from rlspi._ext.fixed_point import FixedPointLearner
from rlspi._ext.learner import NEVER
from rlspi._ext.rls import Recursion
from rlspi._validation import Array, as_count, as_positive
from rlspi.agents.base import seeds
from rlspi.agents.classic_earnings import COVER, MARGIN, Earnings
from rlspi.agents.classic_values import COVARIANCE, Bases, Evaluation, Regression
from rlspi.agents.takeover import CAUSES, TOLERANCES, new_supervisor
from rlspi.design.outcome import OFFSET
from rlspi.errors import DivergenceError
from rlspi.policy import Policy
from rlspi.results import Verdict

# Short trials cover the bounds, and one that leaves them may go on. The record holds this many.
TRIAL_LENGTH, LONGEST_ASTRAY, KEPT_TRIALS = 10, 40, 256
# Samples are used if x, and x', are within this many half-widths of the middle of the bounds.
NEAR, NEXT_NEAR = 1.3, 1.6
# A sample weighs 1 / (this + |(x, u)|^2). With less, the sensors' noise near the target would rule.
SAMPLE_FLOOR = 0.08
# A round explores for this share of all the steps so far, within these limits, and with forgetting
# for at most a quarter of the memory.
GROWTH, SHORTEST, LONGEST = 0.15, 200, 20_000
# Then up to this many calm trials start, within this share of that time or this many steps.
CALM_TRIALS, CALM_SHARE, LEAST_CALM = 12, 0.5, 200
# The plant has settled once it stays this many half-widths from the target for half of a window.
RADIUS = 0.12
# A window is this many horizons of V, within these limits, and a calm trial at most this many.
HORIZONS, WINDOWS, MOST_WINDOWS = 2.0, (40.0, 500.0), 10
# Policies are compared by their returns over at least this many steps.
ENDURANCE = MOST_WINDOWS * WINDOWS[0]
# An improvement moves an action by at most this many half-widths, halved for each policy withdrawn
# in a row. After this many, the best acts again, as its own record may be out of date.
TRUST, MOST_WITHDRAWN = 0.3, 2
# A policy that has yet to act passes if it is this near to one that did, in half-widths, or if Q
# foretold the latest rewards of that one to within this share.
SAME, FORETOLD = 0.02, 0.02
# It takes this many trials to judge a policy, so no round is shorter.
LEAST_TRIALS = 5
# If less than this share of the steps stay near the bounds, the default exploration is too large.
LEAST_USED = 0.25
# This many rounds in a row with no sound Q, or with only a start that fails, count as divergence.
PATIENCE = 10
# A recording brings no trials, so `fit` improves this many times running.
FIT_ROUNDS = 12
RECORDED = ("rows", "exploration", "step")

_CAUTION = "Check that initial_policy stabilises the plant, and that the state leaves nothing out."
REASONS = frozendict(
    {
        "untried": "No improvement has run yet.",
        "excitation": "The samples do not yet show how Q depends on the action. Explore more.",
        "positive": "Q is not negative on the training set. Check the reward's sign, and that "
        "initial_policy stabilises the plant.",
        "untested": "This policy has yet to act. It is judged once it has.",
        "unproven": "initial_policy acts, as no learned policy has yet been shown to do as well.",
        "stalled": "No better policy than initial_policy has been found yet.",
        "unstable": "The plant trips or runs away under initial_policy, and no better one was "
        "found.",
        "worse": f"The learned policy earned less than the one before it. {_CAUTION}",
        "tripped": f"The learned policy tripped the plant. {_CAUTION}",
        "runaway": f"The learned policy tripped the plant or let it run away. {_CAUTION}",
        "mismatch": "With no exploration, the plant did not settle at the equilibrium under the "
        f"learned policy. {_CAUTION}",
    }
)
FINDINGS = REASONS | {
    "earned": "In its trials the policy earned no less than the one before it, or than "
    "initial_policy. No trial was long and calm enough to show that it settles.",
    "settled": "In its trials the policy earned no less than the one before it, or than "
    "initial_policy, and with no exploration the plant settled.",
    "foretold": "This policy has yet to act. It improves on one whose rewards bore out its Q.",
}


@dataclass
class Standing:
    """What carries over between rounds. Findings are keys of `FINDINGS`."""

    seed: int
    of_best: str = "untried"
    of_acting: str = "untried"
    is_best_learned: bool = False
    is_on_trial: bool = False
    withdrawn: int = 0
    strikes: int = 0
    degree: int = 0
    window: float = WINDOWS[0]
    # The step at which the end of `learn` set the policy on trial aside.
    set_aside: int | None = None


class Rounds:
    improves_in_fit = False

    def __init__(
        self, bases: Bases, initial: Policy, fallback: Any, reach: Array, rng: Any, settings: Any
    ) -> None:
        task, self._bases, self._fallback = bases.task, bases, fallback
        scaling, self._box = task.scaling, task.scaling.box[:, : task.n_states]
        self._period, self._forgetting = settings["improve_every"], settings["forgetting"]
        self._has_calm_trials = self._period == "auto" and settings["trial_length"] is None
        self._start = self._best = self._acting = bases.starting_policy(initial)
        self._memory = 1 / (1 - self._forgetting) if self._forgetting < 1 else np.inf
        self._records: dict[str, Earnings] = {}
        self.core = FixedPointLearner(
            self._start.kernel, scaling.centre, 1 / scaling.half_width, reach, seeds(rng)
        )
        self._standing = Standing(int(self.core.reset_rng.integers(2**62)))
        self.core.configure(
            bases.phi,
            bases.chi,
            Recursion(bases.phi.outputs, COVARIANCE, self._forgetting, 1 + bases.chi.outputs),
            new_supervisor(task, has_initial=False),
            self._box.mean(0) + np.array([[-NEAR], [NEAR], [-NEXT_NEAR], [NEXT_NEAR], [-1], [1]]),
            {
                **{name: TOLERANCES[name] for name in ("jump", "trip_radius")},
                "capacity": KEPT_TRIALS,
                "trial_length": TRIAL_LENGTH,
                "discount": task.discount,
                "floor": SAMPLE_FLOOR,
                "radius": RADIUS,
                "endurance": ENDURANCE,
                "negligible": MARGIN,
                "longest_astray": LONGEST_ASTRAY,
                "has_calm_trials": self._has_calm_trials,
            },
        )
        self._install(begins_round=True)

    @property
    def _is_trial_acting(self) -> bool:
        return self._standing.is_on_trial and self._standing.set_aside is None

    @property
    def _finding(self) -> str:
        return self._standing.of_acting if self._is_trial_acting else self._standing.of_best

    @property
    def policy(self) -> Policy:
        passed = self.verdict.passed
        acting = self._acting if self._is_trial_acting else self._best
        return Policy(acting.task, acting.law, passed)

    @property
    def verdict(self) -> Verdict:
        if self.core.supervisor.finding:
            self._heed_supervisor()
        standing, samples = self._standing, int(self.core.report()[0]["samples"])
        finding = self._finding
        cause = finding if finding in REASONS else ""
        return Verdict(
            not cause, cause, FINDINGS[finding], self.core.steps, samples, standing.degree
        )

    def q(self, z: Array) -> Array:
        bases = self._bases
        actions = bases.actions(self.policy)
        regression = Regression(
            bases, *self.core.factors(), actions, self.core.buffers()["exploration"]
        )
        theta = regression.evaluate(actions, regression.orders, bases.task.discount).theta
        values: Array = bases.phi(bases.task.scaling.to_scaled(z)) @ theta
        return values

    def on_schedule(self) -> None:
        core = self.core
        if core.supervisor.finding:
            self._heed_supervisor()
        elif core.steps < core.due:
            pass  # another thread has met the schedule
        elif self._has_calm_trials and core.driving and not core.report()[0]["calm_until"]:
            self._seed_starts(0)
            core.begin_calm(CALM_TRIALS, max(LEAST_CALM, CALM_SHARE * self._length()))
        else:
            self.improve()
            if self._standing.strikes >= PATIENCE:
                raise DivergenceError(f"Diverged by step {core.steps:,}. {self.verdict.reason}")

    def _seed_starts(self, key: int) -> None:
        """Every policy's calm trials get the same starts, so that their returns compare."""
        self.core.reset_rng.bit_generator.state = np.random.PCG64([self._standing.seed, key]).state

    def improve(self, proposes: bool = True, needs_samples: bool = True) -> None:
        if self.core.supervisor.finding:
            self._heed_supervisor()
        self.begin_run()
        bases, standing, core = self._bases, self._standing, self.core
        counts, rows = core.report()
        exploration, step = core.buffers()["exploration"].copy(), np.array([float(core.steps)])
        earnings = Earnings(rows, exploration, step, self._box)
        judged = self._acting
        actions = bases.actions(judged)
        regression = Regression(bases, *core.factors(), actions, exploration)
        present, has_held = regression.evaluate_soundly(actions), False
        if len(rows) >= LEAST_TRIALS and exploration.any():
            has_held = self._judge(earnings, present)
            if self._acting is not judged:
                present = regression.evaluate_soundly(bases.actions(self._acting))
        standing.degree = regression.degree
        is_unsound = regression.is_known and not present.is_sound
        is_start = not (standing.is_on_trial or standing.is_best_learned)
        is_failing = is_start and "runaway" in self._excused()
        standing.strikes = standing.strikes + 1 if is_unsound or is_failing else 0
        if not regression.is_known:
            self._explain("excitation")
        elif is_unsound:
            self._withdraw("positive")
        else:
            standing.window = min(max(HORIZONS * present.horizon, WINDOWS[0]), WINDOWS[1])
            is_rerun = standing.withdrawn == MOST_WITHDRAWN and needs_samples
            if proposes and (counts["used"] or not needs_samples) and not is_rerun:
                self._propose(regression, present, has_held)
        if core.adaptive and counts["used"] < LEAST_USED * earnings.exploring_steps:
            share = max(counts["used"] / earnings.exploring_steps, LEAST_USED**2)
            core.buffers()["exploration"][:] *= share
        self._install(begins_round=True)

    def _judge(self, earnings: Earnings, present: Evaluation) -> bool:
        """Keep or withdraw the acting policy. Return whether it is kept, with no fault."""
        standing, records = self._standing, self._records
        if "start" in records and earnings.step[0] - records["start"].step[0] > self._memory:
            del records["start"]  # the plant may have changed since
        usual = abs(present.mean) / float(self._bases.weights.mean()) + np.finfo(float).tiny
        scores = earnings.scored(present.value, usual)
        fault = "runaway" if earnings.failures else "mismatch" if earnings.unsettled else ""
        if standing.is_on_trial and "best" not in records:
            # It came from a recording. The start must act too, before the two can be compared.
            self._withdraw("unproven")
            standing.withdrawn = MOST_WITHDRAWN
            return False
        if standing.is_on_trial or standing.is_best_learned:
            roles = ["best", "start"] if standing.is_on_trial else ["start"]
            rivals = (
                records[role].scored(present.value, usual) for role in roles if role in records
            )
            is_new_fault = fault and fault not in self._excused()
            if is_new_fault or any(map(scores.is_below, rivals)):
                self._withdraw(fault if is_new_fault else "worse")
                return False
            standing.of_best = fault or ("settled" if earnings.settled else "earned")
            standing.is_best_learned, standing.is_on_trial = True, False
        else:
            records["start"] = earnings
        self._best, records["best"], standing.withdrawn = self._acting, earnings, 0
        return not fault

    def _excused(self) -> list[str]:
        """A policy may act, though it does not pass, with a fault that the best has too."""
        best = self._records.get("best")
        if best is not None and best.failures:
            return ["runaway", "mismatch"]
        return ["mismatch"] if best is not None and best.unsettled else []

    def _propose(self, regression: Regression, present: Evaluation, has_held: bool) -> None:
        standing = self._standing
        has_passed = self._finding not in REASONS
        # A short horizon is a way to a policy that holds the plant, and no way on from one.
        is_short = has_passed and present.discount < self._bases.task.discount
        found = None if is_short else regression.improve(present, TRUST / 2**standing.withdrawn)
        if found is None:
            self._explain("unstable" if "runaway" in self._excused() else "stalled")
            return
        is_same = has_passed and np.abs(found[1].actions - present.actions).max() < SAME
        is_foretold = is_same or (has_held and present.misfit(self.core.latest()) < FORETOLD)
        standing.of_acting = "foretold" if is_foretold else "untested"
        self._acting, standing.is_on_trial = self._bases.policy(found[0]), True

    def _explain(self, finding: str) -> None:
        if not self._standing.is_best_learned:
            self._standing.of_best = finding

    def _withdraw(self, finding: str) -> None:
        """Hand back from the policy on trial to the best, or from the best to the start."""
        standing = self._standing
        if self._is_trial_acting:
            standing.withdrawn += 1
        else:
            self._best, standing.is_best_learned, standing.withdrawn = self._start, False, 0
            start = self._records.get("start")
            self._records = {"start": start, "best": start} if start else {}
        self._acting, standing.is_on_trial, standing.set_aside = self._best, False, None
        self._explain(finding)

    def _heed_supervisor(self) -> None:
        self._withdraw(CAUSES[self.core.supervisor.finding])
        self._install(begins_round=True)

    def _install(self, begins_round: bool) -> None:
        core, standing, excused = self.core, self._standing, self._excused()

        def watch() -> None:
            region = COVER * self._box * ("runaway" not in excused)
            window = 0 if excused else round(standing.window)
            core.supervisor.watch(region, np.zeros(region.shape[1]), True, window, OFFSET, RADIUS)
            core.supervisor.set_role(self._is_trial_acting or standing.is_best_learned, False)
            if begins_round:
                due = min(core.steps + self._length(), NEVER)
                core.begin_round(due, standing.window / 2, MOST_WINDOWS * standing.window)

        if begins_round and core.report()[0]["calm_until"]:
            self._seed_starts(core.steps)
        self._set_laws(watch)

    def _set_laws(self, then: Any = None) -> None:
        laws = (self._acting, self._best) if self._is_trial_acting else (self._best, self._start)
        self.core.set_laws(laws[0].kernel, laws[1].kernel, self._fallback, then)

    def _length(self) -> int:
        """For how many steps a round explores."""
        if self._period != "auto":
            return max(int(self._period or NEVER), (LEAST_TRIALS + 1) * TRIAL_LENGTH)
        return int(max(min(GROWTH * self.core.steps, LONGEST, self._memory / 4), SHORTEST))

    def begin_run(self) -> None:
        """Go on with a trial that was set aside, unless other steps have entered its record."""
        standing = self._standing
        if standing.set_aside is not None:
            is_spoilt, standing.set_aside = standing.set_aside != self.core.steps, None
            if is_spoilt:
                self._acting, standing.is_on_trial = self._best, False
            self._install(begins_round=is_spoilt)

    def end_run(self) -> None:
        """A run ends on a policy that has earned its place."""
        if self._is_trial_acting and self._period is None:
            self.improve(proposes=False)
        if self._is_trial_acting:
            self._standing.set_aside = self.core.steps
            if self._standing.of_best in ("untried", "excitation", "stalled"):
                self._explain("unproven")
            self._install(begins_round=False)

    def end_fit(self) -> None:
        for _ in range(FIT_ROUNDS if self._period is not None else 0):
            self.improve(needs_samples=False)

    def state(self) -> tuple[dict[str, Any], dict[str, Array], dict[str, Policy]]:
        arrays: dict[str, Array] = {}
        for role, record in self._records.items():
            arrays |= {f"{role}/{name}": getattr(record, name) for name in RECORDED}
        policies = {"start": self._start, "standby": self._best, "acting": self._acting}
        return {"standing": asdict(self._standing)}, arrays, policies

    def resume(
        self, header: dict[str, Any], arrays: dict[str, Array], policies: dict[str, Policy]
    ) -> None:
        standing = self._standing = Standing(**header["standing"])
        if not {standing.of_best, standing.of_acting} <= FINDINGS.keys():
            raise ValueError("the findings are unknown")
        as_positive(standing.window, "window", WINDOWS[1])
        for name in ("seed", "withdrawn", "strikes", "degree"):
            as_count(getattr(standing, name), name, 0)
        self._start, self._best = policies["start"], policies["standby"]
        self._acting = policies["acting"]
        self._records = {
            role: Earnings(box=self._box, **{name: arrays[f"{role}/{name}"] for name in RECORDED})
            for role in ("start", "best")
            if f"{role}/rows" in arrays
        }
        self._set_laws()
