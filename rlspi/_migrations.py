"""Bring the contents of an older checkpoint up to the present version."""

from typing import Any

import numpy as np

from rlspi._archive import Arrays
from rlspi._validation import as_positive, check_finite
from rlspi.agents.takeover import SPREAD, new_supervisor
from rlspi.design.outcome import OFFSET
from rlspi.task import Task

# A version 1 policy passed on this share of the bounds, and settled within this many steps.
COVER, SETTLING = 0.7, 4000
# The doubles that follow one variable's motion, of which the first two are its smoothed value and
# where that last moved.
MOTION = 6
# The share of each sum of squares that version 1 added to it, to outweigh rounding.
ROUNDING = 1e-13
# The fields of version 2 that have other names now.
RENAMED = frozendict(
    {"policy/wander": "policy/process_noise", "policy/spread": "policy/covariance"}
)


def migrated(header: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    for folder in ("policy/model", "state/model") if header["version"] == 2 else ():
        if f"{folder}/weights" in arrays:  # it had no load, and was fitted to every row
            arrays = arrays | {f"{folder}/load": np.array(0.0), f"{folder}/rate": np.array(1)}
    if header["version"] == 2 and "policy/wander" in arrays:
        arrays = {RENAMED.get(name, name): array for name, array in arrays.items()}
    if header["version"] == 2 and header["kind"] == "Tracker":
        design = header["design"] and {
            k: v for k, v in header["design"].items() if k != "is_compromise"
        }
        return header | {"design": design, "note": ""}, arrays
    if header["version"] == 1 and header["kind"] == "RLSPI":
        return _rlspi_from_version_1(header, dict(arrays))
    if header["version"] == 1 and header["kind"] == "ClassicRLSPI":
        return _classic_from_version_1(header, dict(arrays))
    return header, arrays


def _rlspi_from_version_1(header: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """It has every sum, but no stored samples, no model and no record of failures."""
    task, policies = Task(**header["task"]), dict(header["policies"])
    n, size, scaling = task.n_states, task.n_states + task.n_actions, task.scaling
    motion = np.zeros((size, MOTION))
    motion[:n, 0], motion[:n, 1] = arrays.pop("state/smoothed"), arrays.pop("state/anchor")
    motion[:, -2:] = scaling.box.T
    supervisor = new_supervisor(task, "initial" in policies)
    if learned := policies.get("learned"):
        policies["acting"] = learned
        own = {
            name: array for name, array in arrays.items() if name.startswith("policies/learned/")
        }
        arrays |= {name.replace("/learned/", "/acting/"): array for name, array in own.items()}
        target = scaling.to_scaled(arrays["policies/learned/centre"][:n])
        is_regulator = learned["form"] == "polynomial"
        region = target + COVER * (scaling.box[:, :n] - target)
        supervisor.watch(region, target, is_regulator, SETTLING * is_regulator, OFFSET, SPREAD)
    arrays |= {f"state/supervisor/{name}": array for name, array in supervisor.buffers().items()}
    arrays |= {
        "state/motion": motion.ravel(),
        "state/store": np.zeros((0, size + n + 2)),
        "state/store_counters": np.array([0, 1]),
        "state/probes": np.zeros((0, size + 1)),
    }
    takeover: dict[str, Any] = {"incident": None, "open_loop_is_safe": False, "goes_on": False}
    takeover["challenge"] = [False, False, False, 0, 0]
    return header | {"policies": policies, "takeover": takeover}, arrays


def _classic_from_version_1(
    header: dict[str, Any], arrays: Arrays
) -> tuple[dict[str, Any], Arrays]:
    """It goes on as Algorithm 1. Where it summed the inverse of P, that becomes P's factors."""
    settings, progress = header["settings"] | {"method": "factored"}, arrays["state/progress"]
    arrays |= {"state/probability": progress[:1], "state/progress": progress[1:]}
    if "state/information" in arrays:
        size, packed = len(arrays["settings/q_basis"]), arrays.pop("state/information")
        if packed.shape != (size * (size + 3) // 2,):
            raise ValueError("its q_basis is too long or too short for its sums")
        diagonal = arrays["state/diagonal"].copy()
        upper = arrays["state/upper"].reshape(len(diagonal), -1).copy()
        sums = np.zeros((size, size + 1))
        sums[np.triu_indices(size, 0, size + 1)] = check_finite(packed, "information", 1e300)
        ridge = 1 / as_positive(settings["covariance"], "covariance") + ROUNDING * sums.diagonal()
        # The inverse of P is R' R, so U D U' has U = R^-1 diag(R) and D = diag(R)^-2.
        gram = sums[:, :size] + np.triu(sums[:, :size], 1).T + np.diag(ridge)
        inverse = np.triu(np.linalg.inv(np.linalg.cholesky(gram).T))
        upper[size, :size] = inverse @ (inverse.T @ (sums[:, size] + ridge * upper[size, :size]))
        upper[:size, :size] = (inverse / inverse.diagonal()).T
        diagonal[:size] = inverse.diagonal() ** 2
        arrays |= {"state/upper": upper.ravel(), "state/diagonal": diagonal}
    return header | {"settings": settings}, arrays
