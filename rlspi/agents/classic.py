"""Algorithm 1 of Zhu & Zhao, "Online Model-Free RLSPI Algorithm for Nonlinear Discrete-Time
Non-affine Systems".

Q(x, u) = phi(x, u)' theta and h(x) = omega' psi(x), with x and u measured from the equilibrium.
Each sample updates theta by equation 7, and every K_update steps equation 9 updates omega.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlspi._ext.classic import ClassicLearner
from rlspi._ext.poly import Polynomials
from rlspi._ext.sweep import Sweep
from rlspi._points import spread
from rlspi._validation import Array, as_count, as_flag, as_positive, as_rows, check_finite
from rlspi.agents.base import Agent, reach, seeds
from rlspi.basis import PolynomialBasis
from rlspi.errors import DivergenceError
from rlspi.policy import Policy
from rlspi.policy.laws import PolynomialLaw
from rlspi.results import Verdict
from rlspi.rls import RLS
from rlspi.task import Task

# A trial ends when the state is this many half-widths from the middle of its bounds.
REACH = 5
MAX_TRAINING_CELLS = 50_000_000

_START = (
    "The likely cause is an initial_policy that does not stabilise the plant; otherwise lower "
    "learning_rate, or raise exploration or improve_every. RLSPI needs none of these."
)
_REASONS = {
    "untried": "No improvement has run yet.",
    "sound": "The last Q was negative and concave in the action, as an admissible policy's is.",
    "positive": f"Q is not negative on the training set. Check the reward's sign. {_START}",
    "convex": f"Q has no maximum in the action. Check the reward's sign. {_START}",
    "overflow": "The weights overflowed. Lower learning_rate, or scale the states to about 1.",
    "saturated": f"The policy is at its bounds on nearly all of the training set. {_START}",
    "runaway": f"The plant keeps running far outside state_bounds. {_START}",
}


class ClassicRLSPI(Agent):
    """The paper's online RLSPI, with each of its settings exposed.

    It needs a stabilising `initial_policy`, and a reward that is 0 at the equilibrium and
    negative elsewhere. With no equilibrium in the task, it takes the middle of the bounds.
    `learn`, `fit` and `observe` raise `DivergenceError` if it diverges.

    Args:
        task: The problem.
        rng: A seed, or anything else that `numpy.random.default_rng` takes.
        initial_policy: h_0, as a gain K in `u = u_eq - K (x - x_eq)` or a callable, which is
            fitted on the training set.
        q_basis: phi, as its total degrees or a `PolynomialBasis` of (x, u).
        policy_basis: psi, as its total degrees or a `PolynomialBasis` of x.
        training_set: The states X_s, in rows. By default they cover a third of the bounds.
        covariance: a, in P(0) = a I.
        reset_covariance: Whether P returns to a I at each improvement. As printed, it does not.
        learning_rate: alpha. By default, the largest that the curvature of Q makes safe.
        sweeps: Passes over the training set in each improvement.
        improve_every: K_update, or None to improve only when `improve` is called.
        trial_length: T_trial, or `math.inf`.
        exploration: The largest noise on each action. By default, a tenth of its range.
        exploration_probability: epsilon_0.
        exploration_decay: epsilon_d.
        forgetting: As in `RLS`.
        safe_bounds: As in `RLSPI`.
    """

    _core: ClassicLearner
    _improves_in_fit = True

    def __init__(
        self,
        task: Task,
        rng: Any = None,
        *,
        initial_policy: Any = None,
        q_basis: Iterable[int] | PolynomialBasis = (2,),
        policy_basis: Iterable[int] | PolynomialBasis = (1,),
        training_set: ArrayLike | None = None,
        covariance: float = 1e6,
        reset_covariance: bool = True,
        learning_rate: float | None = None,
        sweeps: int = 1,
        improve_every: int | None = 200,
        trial_length: float = 1000,
        exploration: ArrayLike | None = None,
        exploration_probability: float = 1.0,
        exploration_decay: float = 0.999977,
        forgetting: float = 1.0,
        safe_bounds: tuple[ArrayLike, ArrayLike] | None = None,
    ) -> None:
        period = None if improve_every is None else as_count(improve_every, "improve_every")
        super().__init__(task, initial_policy, forgetting, period, trial_length)
        if task.equilibrium is not None and task.equilibrium[1] is None:
            raise ValueError("ClassicRLSPI needs u_eq in equilibrium=(x_eq, u_eq); RLSPI finds it")
        n, centre = task.n_states, task.scaling.centre
        self._phi = _as_basis(q_basis, len(centre), "q_basis")
        self._psi = _as_basis(policy_basis, n, "policy_basis")
        rls = RLS(len(self._phi), covariance, forgetting)
        points = _training_set(task, training_set, len(self._phi) + len(self._psi))
        rate = None if learning_rate is None else as_positive(learning_rate, "learning_rate")
        self._settings |= {
            "q_basis": self._phi.exponents.tolist(),
            "policy_basis": self._psi.exponents.tolist(),
            "training_set": points.tolist(),
            "covariance": float(covariance),
            "reset_covariance": as_flag(reset_covariance, "reset_covariance"),
            "learning_rate": rate,
            "sweeps": as_count(sweeps, "sweeps"),
            "exploration_decay": as_positive(exploration_decay, "exploration_decay", 1),
        }

        offsets, targets = points - centre[:n], self._initial(points) - centre[n:]
        law = self._form(_fit(self._psi(offsets), targets)).kernel(task.action_bounds, True)
        core = ClassicLearner(law, centre, np.ones(len(centre)), reach(task, REACH), seeds(rng))
        limits = task.action_bounds - centre[n:]
        core.configure(
            Polynomials.features(self._phi.exponents),
            rls,
            Sweep(self._phi.exponents, self._psi.exponents, offsets, *limits),
            task.discount,
            as_positive(exploration_probability, "exploration_probability", 1),
            self._settings["exploration_decay"],
            rate or 0,
            self._settings["sweeps"],
            self._settings["reset_covariance"],
        )
        if period is not None:
            core.due = core.period = period
        self._attach(core, exploration, safe_bounds)
        core.set_laws(law, law, self._initial.kernel if self._has_initial else None)

    def _form(self, omega: Array) -> PolynomialLaw:
        centre, exponents = self._task.scaling.centre, self._psi.exponents
        # The paper's polynomial holds everywhere that it does not overflow.
        far = 1e150 ** (1 / max(1, exponents.sum(1).max()))
        inner = np.outer([-far, far], np.ones(self._task.n_states))
        return PolynomialLaw(centre, np.ones(len(centre)), exponents, omega, inner)

    @property
    def policy(self) -> Policy:
        return Policy(self._task, self._form(self._core.omega()), self.verdict.passed)

    @property
    def verdict(self) -> Verdict:
        finding, degree = self._core.finding(), int(self._phi.exponents.sum(1).max())
        cause = "" if finding == "sound" else finding
        return Verdict(not cause, cause, _REASONS[finding], self.steps, self.steps, degree)

    def improve(self) -> Verdict:
        self._core.improve_once()
        return self.verdict

    def _q(self, z: Array) -> Array:
        return self._phi(z - self._task.scaling.centre) @ self._core.theta()

    def _on_schedule(self) -> None:
        raise DivergenceError(f"Diverged by step {self.steps:,}. {self.verdict.reason}")

    def _conclude(self) -> None:
        pass

    @classmethod
    def from_state(cls, task: Task, header: dict[str, Any], *rest: Any) -> Agent:
        settings = dict(header["settings"])
        for name in ("q_basis", "policy_basis"):
            settings[name] = PolynomialBasis(len(settings[name][0]), exponents=settings[name])
        return super().from_state(task, {**header, "settings": settings}, *rest)


def _as_basis(given: Iterable[int] | PolynomialBasis, variables: int, name: str) -> PolynomialBasis:
    if not isinstance(given, PolynomialBasis | Iterable):
        raise TypeError(f"{name} must be a tuple of degrees or a PolynomialBasis, got {given!r}")
    basis = given if isinstance(given, PolynomialBasis) else PolynomialBasis(variables, given)
    if basis.exponents.shape[1] != variables:
        raise ValueError(f"{name} must have {variables} variables, got {basis.exponents.shape[1]}")
    return basis


def _training_set(task: Task, given: ArrayLike | None, features: int) -> Array:
    n = task.n_states
    if given is not None:
        points = check_finite(as_rows(given, n, "training_set"), "training_set")
    else:
        grid = (
            np.array([*product(np.linspace(-1, 1, 11), repeat=n)]) if n < 3 else spread(64 * n, n)
        )
        points = task.scaling.centre[:n] + grid * task.scaling.half_width[:n] / 3
    if not 0 < len(points) * features <= MAX_TRAINING_CELLS:
        raise ValueError(
            f"training_set has {len(points):,} rows; with {features:,} features it needs at least "
            f"one, and the limit is {MAX_TRAINING_CELLS // features:,}"
        )
    return points


def _fit(features: Array, targets: Array) -> Array:
    """Least squares, with the columns scaled so that small high powers are not dropped."""
    norms = np.linalg.norm(features, axis=0) + 1e-300
    weights: Array = np.linalg.lstsq(features / norms, targets)[0].T / norms
    return weights
