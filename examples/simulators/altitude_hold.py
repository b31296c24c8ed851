"""A Cessna 172's altitude, with its pitch within 8 degrees (`pip install jsbsim`)."""

import jsbsim
import numpy as np

import rlspi

DT = 0.2
jsbsim.FGJSBBase().debug_lvl = 0


def rig():
    plane = jsbsim.FGFDMExec(None)
    plane.load_model("c172p")
    plane["ic/h-sl-ft"], plane["ic/vc-kts"] = 4000, 100
    plane.run_ic()
    plane["propulsion/set-running"], plane["fcs/mixture-cmd-norm"] = -1, 0.85
    plane["simulation/do_simple_trim"] = 1

    def step(elevator):
        plane["fcs/elevator-cmd-norm"] = elevator[0]
        for _ in range(round(DT / plane.get_delta_t())):
            plane["fcs/aileron-cmd-norm"] = -2 * plane["attitude/phi-rad"]  # wings level
            plane.run()
        return np.array([plane["position/h-sl-ft"], plane["attitude/theta-deg"]])

    return step


def autopilot(per_foot=0.05, steepest=6, gain=0.03, reset=0.01, damping=0.02):
    """The present controller: the altitude's error asks for a pitch, which a PID follows."""
    memory = {"integral": 0.0}

    def control(y, set_point, disturbances=()):
        error = np.clip(per_foot * (set_point[0] - y[0]), -steepest, steepest) - y[1]
        rate, memory["pitch"] = (y[1] - memory.get("pitch", y[1])) / DT, y[1]
        memory["integral"] += reset * DT * error
        return np.clip([damping * rate - gain * error - memory["integral"]], -0.5, 0.5)

    return control


def learn(width=1.0, seed=0):
    readings = [4200, 0] + width * np.outer([-1, 1], [600, 15])
    limits = [-np.inf, -7.6], [np.inf, 7.6]  # 8°, less the tolerance of 0.02 half-widths
    task = rlspi.TrackingTask(readings, (-0.5, 0.5), (3900, 4500), limits=limits, dt=DT)
    tracker = rlspi.Tracker(task, seed, autopilot())
    tracker.learn(rig(), start=0)
    return tracker


if __name__ == "__main__":
    tracker = learn()
    print(tracker.verdict)
    tracker.plot().savefig("altitude_hold.png")
