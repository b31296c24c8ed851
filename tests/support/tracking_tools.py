"""What the tracker's tests and benchmarks share."""

import ctypes
import subprocess
from functools import cache

import numpy as np
from rigs import RIGS, TEXTBOOK, Pid, references

import rlspi

ALL = RIGS | TEXTBOOK
STRICT = "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wdouble-promotion", "-Werror"


def present(name):
    return Pid(ALL[name], references()[name]["present"])


def log_of(name, steps=3000, seed=0, dither=0.05, rig=None):
    return (rig or ALL[name]).record(np.array(references()[name]["present"]), steps, seed, dither)


def task_of(name, **changes):
    return rlspi.TrackingTask(**ALL[name].task | changes)


@cache
def fitted(name, seed=0):
    """Shared between tests, so copy it before changing it."""
    tracker = rlspi.Tracker(task_of(name), seed)
    tracker.fit(*log_of(name, seed=seed))
    return tracker


def ratio(name, score):
    return float(score.cost / references()[name]["oracle"])


def hold(rig, controller, set_point, steps, load=0.0, seed=0):
    """The actions and the true outputs, from rest at the middle."""
    return rig.run(controller, np.tile(set_point, (steps, 1)), np.full(steps, load), seed)[1:]


class Rows(ctypes.Structure):
    _fields_ = ("values", ctypes.c_void_p), ("count", ctypes.c_int)


class Compiled:
    """An exported policy, called as a controller is."""

    def __init__(self, policy, folder, u_now, dtype="double"):
        source, library = policy.to_c(folder, "ctl", dtype)[1], folder / f"{dtype}.so"
        subprocess.run(
            ["cc", *STRICT, "-O1", "-shared", "-fPIC", source, "-o", library], check=True
        )
        self.c, self.type = ctypes.CDLL(str(library)), np.float32 if dtype == "float" else float
        self.state = np.zeros(policy.kernel.memory_size, self.type)
        self.u = np.zeros(policy.task.n_actions, self.type)
        self.status = self._call("start", u_now)

    def _call(self, name, *signals):
        arrays = [self.state, *(np.asarray(each, self.type, order="C") for each in signals)]
        return getattr(self.c, f"ctl_{name}")(*(ctypes.c_void_p(a.ctypes.data) for a in arrays))

    def __call__(self, y, set_point, disturbances=(), applied=None, *, limits=None, prices=None):
        if applied is not None:
            self._call("applied", applied)
        ahead = [set_point, disturbances, *(limits or (None, None)), prices]
        if limits is None and prices is None and max(map(np.ndim, ahead)) < 2:
            self.status = self._call("step", y, set_point, disturbances, self.u)
            return self.u.astype(float)
        arrays = [np.array([] if each is None else each, self.type, ndmin=2) for each in ahead]
        rows = (Rows * 5)(*(Rows(a.ctypes.data, len(a) * bool(a.size)) for a in arrays))
        y = np.asarray(y, self.type)
        state, y_at, u = (ctypes.c_void_p(a.ctypes.data) for a in (self.state, y, self.u))
        self.status = self.c.ctl_step_ahead(state, y_at, rows, u)
        return self.u.astype(float)
