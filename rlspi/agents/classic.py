"""The model-free learner of Zhu & Zhao, "Online Model-Free RLSPI Algorithm for Nonlinear
Discrete-Time Non-affine Systems": its settings, and which of two methods they ask for."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlspi._ext.loop import Loop
from rlspi._validation import (
    Array,
    Batch,
    Indices,
    as_count,
    as_flag,
    as_positive,
    as_rows,
    check_finite,
)
from rlspi.agents.base import Agent, reach
from rlspi.agents.classic_printed import Printed, usual_training_set
from rlspi.agents.classic_rounds import Rounds
from rlspi.agents.classic_values import Bases
from rlspi.basis import PolynomialBasis
from rlspi.plant import Plant
from rlspi.policy import Policy
from rlspi.results import Verdict
from rlspi.rls import MAX_COVARIANCE, MAX_SIZE
from rlspi.task import Task

# A trial ends when the state is this many half-widths from the middle of its bounds.
REACH = 5
MAX_TRAINING_CELLS = 50_000_000
METHODS = ("fixed_point", "factored", "printed")
# What Algorithm 1 takes where nothing is given: the paper's schedule, and the smallest bases.
PRINTED: frozendict[str, Any] = frozendict(
    {
        "q_basis": (2,),
        "policy_basis": (1,),
        "covariance": 1e6,
        "reset_covariance": True,
        "sweeps": 1,
        "improve_every": 200,
        "trial_length": 1000,
        "exploration_decay": 0.999977,
    }
)
# These belong to equations 7 and 9 as printed, and mean nothing to the fixed-point method.
ONLY_PRINTED = ("covariance", "reset_covariance", "learning_rate", "sweeps")


class ClassicRLSPI(Agent):
    """The paper's online, model-free RLSPI, with each of its settings exposed.

    It needs a stabilising `initial_policy`, and a reward that is 0 at the equilibrium and
    negative elsewhere. With no equilibrium in the task, it takes the middle of the bounds.
    `learn`, `fit` and `observe` raise `DivergenceError` if it diverges.

    Args:
        task: The problem.
        rng: A seed, or anything else that `numpy.random.default_rng` takes.
        initial_policy: h_0, as a gain K in `u = u_eq - K (x - x_eq)` or a callable, which is
            fitted on the training set.
        method: "fixed_point" uses every sample for every policy, and withdraws a policy that earns
            less. "printed" is Algorithm 1, and "factored" the same on the factors of P, which keep
            more digits and can forget. The default is "fixed_point", or "factored" if
            `covariance`, `reset_covariance`, `learning_rate` or `sweeps` is given.
        q_basis: phi, as its total degrees or a `PolynomialBasis` of (x, u). By default it grows
            with the data; in Algorithm 1 it is quadratic.
        policy_basis: psi, as its total degrees or a `PolynomialBasis` of x. By default it grows
            with phi; in Algorithm 1 it is linear.
        training_set: The states X_s, in rows. By default they cover the bounds; in Algorithm 1, a
            third of them.
        covariance: a, in P(0) = a I; 1e6 if not given.
        reset_covariance: Whether P returns to a I at each improvement, as it does if not given. As
            printed, it does not.
        learning_rate: alpha. By default, the largest that the curvature of Q makes safe.
        sweeps: Passes over the training set in each improvement; 1 if not given.
        improve_every: K_update, or None to improve only when `improve` is called. "auto" is a
            growing interval; in Algorithm 1, 200. The fixed-point method takes at least 60 steps.
        trial_length: T_trial, or `math.inf`. By default short trials alternate with long ones that
            have no noise; in Algorithm 1 it is 1,000.
        exploration: The largest noise on each action. By default, a tenth of its range, or less if
            that throws the state out of its bounds.
        exploration_probability: epsilon_0.
        exploration_decay: epsilon_d. By default 1; in Algorithm 1, 0.999977.
        forgetting: As in `RLS`.
        safe_bounds: As in `RLSPI`.
    """

    def __init__(
        self,
        task: Task,
        rng: Any = None,
        *,
        initial_policy: Any = None,
        method: str | None = None,
        q_basis: Iterable[int] | PolynomialBasis | None = None,
        policy_basis: Iterable[int] | PolynomialBasis | None = None,
        training_set: ArrayLike | None = None,
        covariance: float | None = None,
        reset_covariance: bool | None = None,
        learning_rate: float | None = None,
        sweeps: int | None = None,
        improve_every: int | str | None = "auto",
        trial_length: float | None = None,
        exploration: ArrayLike | None = None,
        exploration_probability: float = 1.0,
        exploration_decay: float | None = None,
        forgetting: float = 1.0,
        safe_bounds: tuple[ArrayLike, ArrayLike] | None = None,
    ) -> None:
        named = {
            "q_basis": q_basis,
            "policy_basis": policy_basis,
            "training_set": training_set,
            "covariance": covariance,
            "reset_covariance": reset_covariance,
            "learning_rate": learning_rate,
            "sweeps": sweeps,
            "trial_length": trial_length,
            "exploration_decay": exploration_decay,
        }
        given: dict[str, Any] = {name: value for name, value in named.items() if value is not None}
        if improve_every != "auto":
            given["improve_every"] = improve_every
        method = _choose(method, given, forgetting)
        given = given if method == "fixed_point" else {**PRINTED, **given}
        schedule = given.pop("improve_every", "auto"), given.pop("trial_length", None)
        super().__init__(task, initial_policy, forgetting, *schedule)
        if task.equilibrium is not None and task.equilibrium[1] is None:
            raise ValueError("ClassicRLSPI needs u_eq in equilibrium=(x_eq, u_eq); RLSPI finds it")
        if method != "fixed_point" and "training_set" not in given:
            given["training_set"] = usual_training_set(task)
        given = _checked(task, given)
        self._settings |= {"method": method} | {
            name: value.tolist() if isinstance(value, np.ndarray) else value
            for name, value in given.items()
        }

        fallback = self._initial.kernel if self._has_initial else None
        common = self._initial, fallback, reach(task, REACH), rng, self._settings
        self._method: Printed | Rounds
        if method == "fixed_point":
            points = (
                task.scaling.to_scaled(given["training_set"]) if "training_set" in given else None
            )
            bases = Bases(task, given.get("q_basis"), given.get("policy_basis"), points)
            self._method = Rounds(bases, *common)
        else:
            self._method = Printed(*common)
        probability = as_positive(exploration_probability, "exploration_probability", 1)
        self._method.core.set_noise(probability, given.get("exploration_decay", 1.0))
        self._improves_in_fit = self._method.improves_in_fit
        self._attach(self._method.core, exploration, safe_bounds)

    @property
    def policy(self) -> Policy:
        with self._improving:
            return self._method.policy

    @property
    def verdict(self) -> Verdict:
        with self._improving:
            return self._method.verdict

    def improve(self) -> Verdict:
        with self._improving:
            self._method.improve()
            return self.verdict

    def _q(self, z: Array) -> Array:
        with self._improving:
            return self._method.q(z)

    def _on_schedule(self) -> None:
        with self._improving:
            self._method.on_schedule()

    def _loop(self, plant: Plant) -> Loop:
        loop = super()._loop(plant)
        with self._improving:
            self._method.begin_run()
        return loop

    def _conclude(self) -> None:
        with self._improving:
            self._method.end_run()

    def _fit(self, batches: Iterable[Batch], improve: bool, reward: Any) -> None:
        super()._fit(batches, False, reward)
        if improve:
            with self._improving:
                self._method.end_fit()

    def to_state(self) -> tuple[dict[str, Any], dict[str, Array], dict[str, Policy]]:
        with self._improving:
            shared, own = super().to_state(), self._method.state()
        return shared[0] | own[0], shared[1] | own[1], shared[2] | own[2]

    def _resume(
        self, header: dict[str, Any], arrays: dict[str, Array], policies: dict[str, Policy]
    ) -> None:
        super()._resume(header, arrays, policies)
        self._method.resume(header, arrays, policies)

    @classmethod
    def from_state(cls, task: Task, header: dict[str, Any], *rest: Any) -> Agent:
        settings = dict(header["settings"])
        for name in settings.keys() & {"q_basis", "policy_basis"}:
            settings[name] = PolynomialBasis(len(settings[name][0]), exponents=settings[name])
        return super().from_state(task, {**header, "settings": settings}, *rest)


def _choose(method: str | None, given: dict[str, Any], forgetting: float) -> str:
    printed = [name for name in ONLY_PRINTED if name in given]
    if method is None:
        return "factored" if printed else "fixed_point"
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, got {method!r}")
    if method == "fixed_point" and printed:
        raise ValueError(f"{printed[0]} is a setting of Algorithm 1; leave it out, or the method")
    if method == "printed" and forgetting != 1:
        raise ValueError("method='printed' cannot forget; use method='factored'")
    return method


def _checked(task: Task, given: dict[str, Any]) -> dict[str, Any]:
    n = task.n_states
    checks: dict[str, Any] = {
        "q_basis": lambda value, name: _as_basis(value, n + task.n_actions, name),
        "policy_basis": lambda value, name: _as_basis(value, n, name),
        "training_set": lambda value, name: check_finite(as_rows(value, n, name), name),
        "covariance": lambda value, name: as_positive(value, name, MAX_COVARIANCE),
        "reset_covariance": as_flag,
        "learning_rate": as_positive,
        "sweeps": as_count,
        "exploration_decay": lambda value, name: as_positive(value, name, 1),
    }
    given = {name: checks[name](value, name) for name, value in given.items()}
    sizes = [len(given.get(name, [None])) for name in ("q_basis", "policy_basis", "training_set")]
    if max(sizes[:2]) > MAX_SIZE:
        raise ValueError(f"A basis of {max(sizes[:2]):,} passes the limit of {MAX_SIZE:,} weights")
    features = sizes[0] + sizes[1]
    if not 0 < sizes[2] * features <= MAX_TRAINING_CELLS:
        raise ValueError(
            f"training_set has {sizes[2]:,} rows; with {features:,} features it needs at least "
            f"one, and the limit is {MAX_TRAINING_CELLS // features:,}"
        )
    return given


def _as_basis(given: Iterable[int] | PolynomialBasis, variables: int, name: str) -> Indices:
    if not isinstance(given, PolynomialBasis | Iterable):
        raise TypeError(f"{name} must be a tuple of degrees or a PolynomialBasis, got {given!r}")
    basis = given if isinstance(given, PolynomialBasis) else PolynomialBasis(variables, given)
    if basis.exponents.shape[1] != variables:
        raise ValueError(f"{name} must have {variables} variables, got {basis.exponents.shape[1]}")
    return basis.exponents
