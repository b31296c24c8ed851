"""Section 4 of Zhu & Zhao: the mass-spring example."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from rlspi import plants
from rlspi._validation import Array
from rlspi.agents.classic import ClassicRLSPI
from rlspi.plant import Plant
from rlspi.policy import Policy
lazy from rlspi.plotting import paper_figure

STEPS = 100_000
TRIAL_LENGTH = 1000
START = (-0.2, 0.2)
# From START, by trajectory optimisation on the plant's equations.
OPTIMAL_COST = 0.792642


def _start(rng: np.random.Generator) -> tuple[float, float]:
    return START


def experiment(rng: Any = None, **settings: Any) -> tuple[ClassicRLSPI, Plant]:
    """The paper's agent and plant, ready for `agent.learn(plant, steps=100_000)`.

    `settings` replace any of the arguments given to `ClassicRLSPI`.
    """
    spring = plants.mass_spring()
    paper: dict[str, Any] = {
        "method": "printed" if settings.get("forgetting", 1) == 1 else "factored",
        "q_basis": (2, 4, 6),
        "policy_basis": (1, 3, 5),
        "training_set": [*product(np.linspace(-0.1, 0.1, 11), repeat=2)],
        "improve_every": 200,
        "trial_length": TRIAL_LENGTH,
        "exploration": 0.1,
        "exploration_probability": 1.0,
        "exploration_decay": 0.999977,
        # The paper leaves these three open.
        "covariance": 1e6,
        "learning_rate": 0.1,
        "sweeps": 1,
        # It starts from u = 0 and never resets P, and neither works.
        "initial_policy": [[0.3, 0.3]],
        "reset_covariance": True,
    }
    agent = ClassicRLSPI(spring.task, rng, **paper | settings)
    return agent, Plant(spring.task, spring.step, spring.reward, _start)


def cost(policy: Policy) -> float:
    """The cost of one trial from the paper's start, without exploration."""
    return _trial(policy)[1]


def _trial(control: Any, observe: Any = None) -> tuple[Array, float]:
    """The rows (x, u) of one trial, and its cost."""
    spring, x, total = plants.mass_spring(), np.array(START), 0.0
    rows: list[list[float]] = []
    for _ in range(TRIAL_LENGTH):
        if np.abs(x).max() > 1e6:
            return np.array(rows), np.inf
        u = control(x)
        reward, x_next = spring.reward(x, u), spring.step(x, u)
        if observe is not None:
            observe(x, u, reward, x_next)
        rows.append([*x, *u])
        x, total = x_next, total - reward
    return np.array(rows), total


@dataclass(frozen=True, eq=False)
class Record:
    """What Figure 1 shows: every tenth trial, the final policy's, and each policy's cost."""

    trials: dict[int, Array]
    final: Array
    steps: list[int]
    costs: list[float]

    def plot(self) -> Any:
        """Draw the three panels of Figure 1, and return the Matplotlib figure."""
        return paper_figure(self, OPTIMAL_COST)


def record(agent: ClassicRLSPI, plant: Plant, steps: int = STEPS) -> Record:
    """Run the experiment in up to 100 pieces, which gives the same bits as one call of `learn`."""
    piece = TRIAL_LENGTH * -(-steps // STEPS)
    shown, ends, costs = {}, [0], [cost(agent.policy)]
    for first in range(0, steps, piece):
        end = min(steps, first + piece)
        if first % (10 * piece) == 0 and end - first >= TRIAL_LENGTH:
            shown[first] = _trial(agent.act, agent.observe)[0]
        agent.learn(plant, end - agent.steps)
        ends.append(end)
        costs.append(cost(agent.policy))
    return Record(shown, _trial(agent.policy)[0], ends, costs)
