"""Write the checkpoints of the present format version, and what they should do when loaded.

Once a version is released its files are never made again: they stand for users' files.
"""

import json
from pathlib import Path

import numpy as np

import rlspi
from rlspi._archive import VERSION
from rlspi.policy.laws import LookaheadLaw

FOLDER = Path(__file__).parent
STATES = [[0.1, -0.2], [-0.25, 0.05], [2.0, 1.0]]


def greedy(task):
    """A small policy of the form that looks ahead, for a double integrator."""
    form = LookaheadLaw(
        centre=np.zeros(3),
        scale=np.array([0.3, 0.3, 0.5]),
        origin=np.zeros(3),
        exponents=np.array([[0, 1, 0], [0, 0, 1], [2, 0, 0], [0, 0, 2]]),
        weights=np.array([[0.05, 0, 0, 0], [0, 0.08, 0, 0], [0, 0, 1, 1]]),
        limits=np.outer([-1.0, 1.0], [2, 2, 1]),
        exits=np.full((2, 2), 100.0),
        root_exponents=np.eye(2, dtype=np.intp),
        root_weights=np.array([[2.0, 3.0]]),
        floor=np.array(0.0),
        discount=np.array(0.99),
        hold=np.array(2),
    )
    return rlspi.Policy(task, form)


if __name__ == "__main__":
    plant = rlspi.plants.mass_spring()
    gain = [[0.3, 0.3]]
    default = rlspi.RLSPI(plant.task, 1, initial_policy=gain, max_degree=4, forgetting=0.999)
    classic = rlspi.ClassicRLSPI(plant.task, 1, initial_policy=gain)
    expected = {}
    for name, agent in {"rlspi": default, "classic": classic}.items():
        agent.learn(plant, 1013)
        agent.save(FOLDER / f"{name}_v{VERSION}.rlspi")
        expected[name] = {"steps": agent.steps, "actions": agent.policy(STATES).tolist()}
        if agent is default:
            agent.policy.save(FOLDER / f"policy_v{VERSION}.rlspi")
            expected["policy"] = {"actions": expected[name]["actions"]}
        agent.learn(plant, 500)
        expected[name]["rewards_500_later"] = float(agent.history.rewards.sum())
        expected[name]["gain_500_later"] = agent.policy.gain.tolist()
    greedy(plant.task).save(FOLDER / f"greedy_v{VERSION}.rlspi")
    expected["greedy"] = {"actions": greedy(plant.task)(STATES).tolist()}
    text = json.dumps({"states": STATES, **expected}, indent=1)
    (FOLDER / f"expected_v{VERSION}.json").write_text(text + "\n")
