"""Algorithm 1 of Zhu & Zhao as printed, in the user's own units.

Q(x, u) = phi(x, u)' theta and h(x) = omega' psi(x), with x and u measured from the equilibrium.
Each sample updates theta by equation 7, and every K_update steps equation 9 updates omega.
"""

from itertools import product
from typing import Any

import numpy as np

from rlspi._ext.classic import ClassicLearner
from rlspi._ext.poly import Polynomials
from rlspi._ext.rls import Covariance
from rlspi._ext.sweep import Sweep
from rlspi._points import spread
from rlspi._validation import Array, check_finite
from rlspi.agents.base import seeds
from rlspi.errors import DivergenceError
from rlspi.policy import Policy
from rlspi.policy.laws import PolynomialLaw
from rlspi.results import Verdict
from rlspi.rls import RLS
from rlspi.task import Task

_START = (
    "The likely cause is an initial_policy that does not stabilise the plant; otherwise lower "
    "learning_rate, or raise exploration or improve_every. RLSPI needs none of these."
)
_REASONS = frozendict(
    {
        "untried": "No improvement has run yet.",
        "sound": "The last Q was negative and concave in the action, as an admissible policy's is.",
        "positive": f"Q is not negative on the training set. Check the reward's sign. {_START}",
        "convex": f"Q has no maximum in the action. Check the reward's sign. {_START}",
        "overflow": "The weights overflowed. Lower learning_rate, or scale the states to about 1.",
        "saturated": f"The policy is at its bounds on nearly all of the training set. {_START}",
        "runaway": f"The plant keeps running far outside state_bounds. {_START}",
    }
)


def usual_training_set(task: Task) -> Array:
    """A third of the bounds, as in the paper's example."""
    n = task.n_states
    grid = np.array([*product(np.linspace(-1, 1, 11), repeat=n)]) if n < 3 else spread(64 * n, n)
    points: Array = task.scaling.centre[:n] + grid * task.scaling.half_width[:n] / 3
    return points


class Printed:
    improves_in_fit = True

    def __init__(
        self, initial: Policy, fallback: Any, reach: Array, rng: Any, settings: dict[str, Any]
    ) -> None:
        self._task = task = initial.task
        n, centre, points = task.n_states, task.scaling.centre, np.array(settings["training_set"])
        phi, self._psi = (np.array(settings[name], np.intp) for name in ("q_basis", "policy_basis"))
        self._phi, self._degree = Polynomials.features(phi), int(phi.sum(1).max())
        self._rls: Covariance | RLS = (
            Covariance(len(phi), settings["covariance"])
            if settings["method"] == "printed"
            else RLS(len(phi), settings["covariance"], settings["forgetting"])
        )
        offsets = points - centre[:n]
        self._start = _fit(Polynomials.features(self._psi)(offsets), initial(points) - centre[n:])
        law = self._law(self._start).kernel(task.action_bounds, True)
        self.core = ClassicLearner(law, centre, np.ones(len(centre)), reach, seeds(rng))
        self.core.configure(
            self._phi,
            self._rls,
            Sweep(phi, self._psi, offsets, *(task.action_bounds - centre[n:])),
            task.discount,
            settings.get("learning_rate") or 0,
            settings["sweeps"],
            settings["reset_covariance"],
        )
        if settings["improve_every"] is not None:
            self.core.due = self.core.period = settings["improve_every"]
        self.core.set_laws(law, law, fallback)

    def _law(self, omega: Array) -> PolynomialLaw:
        centre = self._task.scaling.centre
        # The paper's polynomial holds everywhere that it does not overflow.
        far = 1e150 ** (1 / max(1, int(self._psi.sum(1).max())))
        inner = np.outer([-far, far], np.ones(self._task.n_states))
        return PolynomialLaw(centre, np.ones(len(centre)), self._psi, omega, inner)

    @property
    def policy(self) -> Policy:
        return Policy(self._task, self._law(self.core.omega()), self.verdict.passed)

    @property
    def verdict(self) -> Verdict:
        finding, steps = self.core.finding(), self.core.steps
        cause = "" if finding == "sound" else finding
        return Verdict(not cause, cause, _REASONS[finding], steps, steps, self._degree)

    @property
    def covariance(self) -> Array:
        """P, after every sample so far."""
        self.core.theta()
        return self._rls.covariance

    def q(self, z: Array) -> Array:
        values: Array = self._phi(z - self._task.scaling.centre) @ self.core.theta()
        return values

    def improve(self) -> None:
        self.core.improve_once()

    def on_schedule(self) -> None:
        self.core.buffers()["omega"][:] = self._start.ravel()
        raise DivergenceError(f"Diverged by step {self.core.steps:,}. {self.verdict.reason}")

    def begin_run(self) -> None:
        """The kernel keeps its own schedule, so the ends of a run ask for nothing."""

    end_run = end_fit = begin_run

    def state(self) -> tuple[dict[str, Any], dict[str, Array], dict[str, Policy]]:
        return {}, {"start": self._start.ravel()}, {}

    def resume(
        self, header: dict[str, Any], arrays: dict[str, Array], policies: dict[str, Policy]
    ) -> None:
        if "start" in arrays:
            self._start = check_finite(arrays["start"], "start", 1e300).reshape(self._start.shape)
        if isinstance(self._rls, Covariance):
            self._rls.mirror()


def _fit(features: Array, targets: Array) -> Array:
    """Least squares, with the columns scaled so that small high powers are not dropped."""
    norms = np.linalg.norm(features, axis=0) + 1e-300
    weights: Array = np.linalg.lstsq(features / norms, targets)[0].T / norms
    return weights
