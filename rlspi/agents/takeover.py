"""Which policy is in charge of the plant, and the way back from one that fails.

The kernel's supervisor revokes a policy within the step, and its standby acts from then on: the
user's controller; else the last good policy; else no control, if that is known to be safe. With
none of those the revoked policy goes on acting, as nothing better is known, but has not passed.

While the agent explores, a challenger may act in the policy's place. If there is a passed policy or
the user's controller to protect, it must have done its task on the model, and it is withdrawn by
whatever would revoke a policy.
"""

import threading
from math import log
from typing import Any

import numpy as np

from rlspi._ext.moments import MomentLearner
from rlspi._ext.supervisor import Supervisor
from rlspi.design.outcome import JITTERS as JITTERS
from rlspi.design.outcome import OFFSET as OFFSET
from rlspi.design.outcome import Challenger, Claim, DesignError, show
from rlspi.design.verify import Incident
from rlspi.errors import Cause
from rlspi.policy import Policy
from rlspi.task import Task

TOLERANCES = frozendict(
    {
        # A termination within this many half-widths of the target is no trip.
        "trip_radius": 0.15,
        # A state this far from where the last step ended starts a new trial.
        "jump": 0.25,
        # In mid-trial, a policy answers for a failure after this many steps with no exploration.
        "least_calm": 32,
        # Failures beyond twice the known rate, which starts at one in this many steps.
        "most_excess": 5,
        "prior_steps": 20,
        # This many windows in a row are too far off, and by over this share of the one before.
        "most_strikes": 3,
        "decay": 0.8,
    }
)
# A window has at least this many steps. Over it a state may swing by this many half-widths,
# beyond what its noise explains.
LEAST_WINDOW, SPREAD = 128, 0.2
# Failures are no chance if the logarithm of the likelihood ratio passes this: odds of 100 to 1.
PROVEN = 4.6
# A challenger has the steps of this many whole episodes, before trials are as usual again.
TRIAL_EPISODES = 4
CAUSES = frozendict(
    {
        "tripped": Cause.TRIPPED,
        "runaway": Cause.RUNAWAY,
        "oscillates": Cause.MISMATCH,
        "offset": Cause.MISMATCH,
    }
)


def new_supervisor(task: Task, has_initial: bool) -> Supervisor:
    supervisor = Supervisor(task.n_states, **TOLERANCES)
    supervisor.has_initial = has_initial
    return supervisor


class Takeover:
    """`initial` is the user's controller or, without `has_initial`, no control.

    Attributes:
        policy: The one in charge.
        learned: The latest learned one, even if it was revoked.
        challenger: The latest one, even if it was withdrawn.
        is_proving: Whether that acts, and has done its task on the model.
    """

    def __init__(self, core: MomentLearner, initial: Policy, has_initial: bool) -> None:
        self._core, self._initial, self._has_initial = core, initial, has_initial
        self._supervisor: Supervisor = core.supervisor
        self.policy = self._standby = initial
        self.learned: Policy | None = None
        self.challenger: Policy | None = None
        self._is_challenged = self._was_watching = self.is_proving = False
        self._revoked: Policy | None = None
        self._incident: dict[str, Any] | None = None
        self._open_loop_is_safe = False
        self.lock = threading.RLock()
        self._install()

    def _install(self, then: Any = None) -> None:
        fallback = self._initial.kernel if self._has_initial else None
        laws = self.policy, self._standby
        if self.challenger is not None and self._is_challenged:
            laws, fallback = (self.challenger, self.policy), fallback or self.policy.kernel
        self._core.set_laws(laws[0].kernel, laws[1].kernel, fallback, then)

    def _watch(self, claim: Claim) -> None:
        self._supervisor.watch(
            *(claim.region, claim.target, claim.endings_fail),
            claim.settling and max(claim.settling, LEAST_WINDOW),
            *(OFFSET + claim.jitter, SPREAD + JITTERS * claim.jitter),
        )

    @property
    def _is_guarded(self) -> bool:
        """Whether a challenger would displace a controller that is known to work."""
        return self._has_initial or self.policy.passed

    @property
    def allows_failing_laws(self) -> bool:
        """A user who sets the size of the noise has not asked for more than that."""
        return self._core.adaptive and not self._is_guarded

    def challenge(self, challenger: Challenger, may_act: bool, sets_trials: bool) -> None:
        """`sets_trials` says whether the length of a trial is the agent's to choose."""
        self.withdraw()
        self.challenger, claim = Policy(self.policy.task, challenger.law), challenger.claim
        is_guarded = self._is_guarded
        if not may_act or (claim is None and not self.allows_failing_laws):
            return
        self._is_challenged, self.is_proving = True, claim is not None
        self._was_watching = bool(self._supervisor.report()["watching"])

        def watch() -> None:
            if claim is not None and is_guarded and not self._was_watching:
                self._watch(claim)
            self._supervisor.restart()
            self._supervisor.set_role(is_guarded, False)
            if sets_trials:
                self._core.long_trial, self._core.age = challenger.trial_length, -1
                self._core.long_steps = TRIAL_EPISODES * challenger.trial_length

        self._install(watch)

    def withdraw(self) -> None:
        """The policy acts again, in place of any challenger."""

        def watch() -> None:
            self._supervisor.restart()
            self._supervisor.set_role(self._was_watching, self._falls_to_open_loop)
            self._core.long_steps = 0

        if self._is_challenged:
            self._is_challenged = self.is_proving = False
            self._install(watch)

    def adopt(self, policy: Policy, claim: Claim, open_loop_is_safe: bool) -> None:
        is_clean = not self._supervisor.report()["baseline_failures"]
        self._open_loop_is_safe = open_loop_is_safe and is_clean
        has_last_good = self.policy.passed and not self._has_initial
        self._standby = _unpassed(self.policy) if has_last_good else self._last_resort(policy)
        self.policy = self.learned = policy
        self.challenger = None

        def watch() -> None:
            self._watch(claim)
            self._supervisor.set_role(True, self._falls_to_open_loop)

        self._install(watch)

    def _last_resort(self, policy: Policy) -> Policy:
        return self._initial if self._has_initial or self._open_loop_is_safe else _unpassed(policy)

    @property
    def _falls_to_open_loop(self) -> bool:
        return self._standby is self._initial and not self._has_initial

    def revoke(self, is_offset: bool = False) -> str:
        """Hand over to the standby, and say who acts now. An offset beats no control."""
        before = self.policy
        self.policy = _unpassed(before) if is_offset and self._falls_to_open_loop else self._standby
        self._standby = self._last_resort(self.policy)
        is_new = self.policy.law is not before.law
        goes_on = is_new and self.policy is not self._initial and self._falls_to_open_loop

        def watch() -> None:
            self._supervisor.restart()
            self._supervisor.set_role(goes_on, self._falls_to_open_loop)

        self._install(watch)
        if self.policy is self._initial:
            return "initial_policy acts again." if self._has_initial else "No control is applied."
        if is_new:
            return "The last good policy acts again."
        return "It goes on acting, as nothing better is known: give an initial_policy for that."

    def heed_supervisor(self, samples: int) -> tuple[str, str] | None:
        """If the supervisor has revoked the policy, follow it. Give the cause and the reason."""
        if not (finding := self._supervisor.finding):
            return None
        if self._is_challenged:
            self.withdraw()
            return None
        account = self._account(finding, self._supervisor.report())
        self._note_incident(CAUSES[finding], account, samples)
        return CAUSES[finding], f"{account} It is revoked. {self.revoke(finding == 'offset')}"

    def reject(self, objection: DesignError, samples: int) -> str:
        """Revoke a policy that its acceptance test did not bear out, and give the reason."""
        if objection.cause == Cause.MISMATCH:
            self._note_incident(objection.cause, objection.reason, samples)
        return f"{objection.reason} It is revoked. {self.revoke()}"

    def _note_incident(self, cause: Cause, account: str, samples: int) -> None:
        record, self._revoked = self._supervisor.report(), _unpassed(self.policy)
        self._incident = {
            "cause": cause,
            "account": account,
            "start": None if cause == Cause.MISMATCH else record["start"].tolist(),
            "samples": samples,
            **{name: record[name] for name in ("was_calm", "failures", "steps")},
        }

    def _account(self, finding: str, record: dict[str, Any]) -> str:
        task, own = self.policy.task, self._supervisor.buffers()
        unit, mean = task.scaling.half_width, own["moments"][: task.n_states]
        if finding == "offset":
            i = int(np.abs(mean).argmax())
            return (
                f"The plant no longer matches the model: under the learned policy, "
                f"{task.describe(i)} stayed {mean[i] * unit[i]:.3g} from its target, as under a "
                "new load."
            )
        if finding == "oscillates":
            spread = np.sqrt(np.abs(own["moments"][task.n_states :] - mean**2))
            i = int(spread.argmax())
            return (
                f"The plant does not match the model: under the learned policy, "
                f"{task.describe(i)} kept swinging, by {spread[i] * unit[i]:.3g} (rms)."
            )
        i = int(np.abs(record["last"] - own["target"]).argmax())
        start, last = (task.scaling.to_user(record[name]) for name in ("start", "last"))
        deed = "tripped the plant" if finding == "tripped" else "let the plant run away"
        return (
            f"The learned policy {deed} in {record['failures']:.0f} of its {record['steps']:,.0f} "
            f"steps: from x = {show(start)}, {task.describe(i)} went to {last[i]:.5g}."
        )

    def incident(self, samples: int, memory: float) -> Incident | None:
        """What a new policy must answer for. A mismatch lapses once half of the data is new."""
        facts, record = self._incident, self._supervisor.report()
        if facts is None or self._revoked is None:
            return None
        if facts["start"] is None:
            if samples - facts["samples"] >= min(facts["samples"], memory):
                return None
            return Incident(self._revoked.law, Cause(facts["cause"]), facts["account"], None, True)
        baseline = record["baseline_failures"], record["baseline_steps"]
        own = (
            (facts["failures"], facts["steps"]),
            (record["learned_failures"], record["learned_steps"]),
        )
        is_proven = bool(facts["was_calm"]) or any(_fails_more(each, baseline) for each in own)
        start = np.array(facts["start"], float)
        return Incident(
            self._revoked.law, Cause(facts["cause"]), facts["account"], start, is_proven
        )

    def inherit_incident(self, other: Takeover) -> None:
        if other._incident is not None:
            self._incident, self._revoked = other._incident, other._revoked

    def state(self) -> tuple[dict[str, Any], dict[str, Policy]]:
        roles = {"learned": self.learned, "revoked": self._revoked, "challenger": self.challenger}
        roles |= {"acting": self.policy, "standby": self._standby}
        header = {
            "incident": self._incident,
            "open_loop_is_safe": self._open_loop_is_safe,
            "goes_on": self._standby.law is self.policy.law,
            "challenge": [
                *(self._is_challenged, self._was_watching, self.is_proving),
                *(self._core.long_steps, self._core.long_trial),
            ],
        }
        return header, {
            role: policy for role, policy in roles.items() if policy and policy is not self._initial
        }

    def resume(self, header: dict[str, Any], policies: dict[str, Policy]) -> None:
        self.learned, self._revoked = policies.get("learned"), policies.get("revoked")
        self._incident, self._open_loop_is_safe = (
            header["incident"],
            bool(header["open_loop_is_safe"]),
        )
        self.challenger, challenge = policies.get("challenger"), header["challenge"]
        self._is_challenged, self._was_watching, self.is_proving = map(bool, challenge[:3])
        self._core.long_steps, self._core.long_trial = challenge[3:]
        self.policy = policies.get("acting", self._initial)
        self._standby = policies.get("standby", self._initial)
        if self.policy is not self._initial and (
            header["goes_on"] or (self._standby is self._initial and not self._has_initial)
        ):
            # A function that was not given again cannot be the standby.
            self._standby = self._last_resort(self.policy)
        self._install()


def _unpassed(policy: Policy) -> Policy:
    return Policy(policy.task, policy.law, False, policy.kernel) if policy.passed else policy


def _fails_more(ours: tuple[float, float], theirs: tuple[float, float]) -> bool:
    """Whether (failures, steps) shows a higher rate than the other record, beyond chance."""
    pooled = (ours[0] + theirs[0]) / max(ours[1] + theirs[1], 1)
    ratio = sum(count * log(count / (pooled * steps)) for count, steps in (ours, theirs) if count)
    return ours[0] > pooled * ours[1] and ratio > PROVEN
