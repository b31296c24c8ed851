"""Write the checkpoints of the present format version, and what they should do when loaded.

Once a version is released its files are never made again: they stand for users' files.
"""

import json
import sys
from pathlib import Path

import numpy as np

import rlspi
from rlspi._archive import VERSION
from rlspi.policy.laws import LookaheadLaw

FOLDER = Path(__file__).parent
sys.path.insert(0, str(FOLDER.parent / "support"))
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


def regulators():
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
    return {"states": STATES, **expected}


def swing_up():
    from global_plants import at_angle, learned, pendulum

    policy, states = learned(pendulum(), 2000).policy, at_angle(np.arange(6.0), 1.5)
    policy.save(FOLDER / f"network_v{VERSION}.rlspi")
    return {"network": {"states": states.tolist(), "actions": policy(states).tolist()}}


def replayed(controller, step, u, set_point):
    """The arguments and the answers of 40 calls in closed loop."""
    calls = []
    for _ in range(40):
        y = step(u)
        u = controller(y, set_point)
        calls.append([np.ravel(each).tolist() for each in (y, set_point, u)])
    return calls


def trackers():
    """A tracker and a controller in mid-run, under a limit; and a policy for two loops."""
    from tracking_tools import ALL, fitted

    rig, u = rlspi.rigs.HeatedPipe(), 60.0
    tracker = rlspi.Tracker(rig.task, rng=0)
    tracker.learn(rig.step, 1500, rig.start)
    expected = {}
    tracker.start(u)
    for name, running in {"tracker": tracker, "controller": tracker.policy.start(u)}.items():
        rig = rlspi.rigs.HeatedPipe(1)
        last = replayed(running, rig.step, u, 50.0)[-1][-1]
        running.save(FOLDER / f"{name}_v{VERSION}.rlspi")
        expected[name] = {"calls": replayed(running, rig.step, last, 65.0)}
    policy, rng = fitted("four_tanks").policy, np.random.default_rng(0)
    policy.save(FOLDER / f"tracking_policy_v{VERSION}.rlspi")
    task = ALL["four_tanks"].task
    middle, start = np.mean(task["output_bounds"], 0), np.mean(task["action_bounds"], 0)
    calls = replayed(
        policy.start(start),
        lambda u: middle + rng.normal(0, 0.1, len(middle)),
        start,
        np.array(task["set_point_bounds"][1], float),
    )
    return expected | {"tracking_policy": {"start": start.tolist(), "calls": calls}}


if __name__ == "__main__":
    text = json.dumps(regulators() | swing_up() | trackers())
    (FOLDER / f"expected_v{VERSION}.json").write_text(text + "\n")
