"""A `Tracker`, a `TrackingPolicy` or a `Controller` as a file of arrays and JSON."""

import os
from typing import Any

from rlspi import _archive
from rlspi._archive import Arrays, into, under
from rlspi._validation import as_flag
from rlspi.agents.tracker import Tracker
from rlspi.agents.tracking_loop import InitialPolicy
from rlspi.errors import CheckpointError
from rlspi.policy.tracking import Controller, TrackingPolicy, from_arrays
from rlspi.tracking_task import TrackingTask

KINDS = "Tracker", "TrackingPolicy", "Controller"


def save(saved: Tracker | TrackingPolicy | Controller, path: str | os.PathLike[str]) -> None:
    if isinstance(saved, Tracker):
        kind, task, (header, state, policy) = "Tracker", saved.task, saved.to_state()
    elif isinstance(saved, Controller):
        kind, task, policy = "Controller", saved.policy.task, saved.policy
        header, state = {}, {"memory": saved.memory}
    else:
        kind, task, header, state, policy = "TrackingPolicy", saved.task, {}, {}, saved
    whole = {"kind": kind, "task": task.arguments(), "passed": policy and policy.passed, **header}
    law = policy.law.arrays() if policy else {}
    _archive.write(path, whole, into("state", state) | into("policy", law))


def read(
    path: str | os.PathLike[str],
    header: dict[str, Any],
    arrays: Arrays,
    initial_policy: InitialPolicy | None,
) -> Any:
    with _archive.blamed_on(path):
        is_tracker = header["kind"] == "Tracker"
        lacks = is_tracker and as_flag(header["has_initial"], "has_initial")
        policy = (
            read_policy(path, header, arrays)
            if header["passed"] is not None or not is_tracker
            else None
        )
    if initial_policy is not None and not lacks:
        raise ValueError(f"{path} lacks no function; leave out initial_policy")
    if initial_policy is None and lacks and not (policy and policy.passed):
        raise CheckpointError(
            f"The initial policy of {path} was a Python function, which a file cannot hold, and it "
            "is in charge. Pass it again: rlspi.load(path, initial_policy=function)"
        )
    with _archive.blamed_on(path):
        if is_tracker:
            task, state = TrackingTask(**header["task"]), under("state", arrays)
            return Tracker.from_state(task, initial_policy, header, state, policy)
        assert policy is not None
        if header["kind"] == "Controller":
            return Controller.resumed(policy, arrays["state/memory"])
        return policy


def read_policy(
    path: str | os.PathLike[str], header: dict[str, Any], arrays: Arrays
) -> TrackingPolicy:
    with _archive.blamed_on(path):
        if header["passed"] is None:
            raise CheckpointError(f"{path} holds no policy, as none has passed")
        task = TrackingTask(**header["task"])
        return from_arrays(task, under("policy", arrays), as_flag(header["passed"], "passed"))
