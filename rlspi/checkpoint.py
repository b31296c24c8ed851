"""Agents and policies as files of arrays and JSON. docs/checkpoints.md gives the format."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlspi import _archive, tracking_checkpoint
from rlspi._archive import Arrays, into, under
from rlspi._migrations import migrated
from rlspi._validation import as_flag
from rlspi.agents.base import Agent
from rlspi.agents.classic import ClassicRLSPI
from rlspi.agents.model_based import RLSPI
from rlspi.errors import CheckpointError
from rlspi.policy import Policy, as_policy
from rlspi.policy.laws import STORED, FunctionLaw
from rlspi.policy.tracking import TrackingPolicy
from rlspi.task import Task

_AGENTS: frozendict[str, type[Agent]] = frozendict({"RLSPI": RLSPI, "ClassicRLSPI": ClassicRLSPI})
# In place of a form's name, this marks a function that the file does not hold.
_FUNCTION = "function"


def save_policy(policy: Policy, path: str | os.PathLike[str]) -> None:
    """Write a policy to `path`, atomically."""
    _save(path, "Policy", policy.task, {}, {}, {"policy": policy})


def save_agent(agent: Agent, path: str | os.PathLike[str]) -> None:
    """Write an agent to `path`, atomically."""
    kind = next(name for name, cls in _AGENTS.items() if isinstance(agent, cls))
    header, state, policies = agent.to_state()
    settings = header["settings"]
    tables = {name: np.array(value) for name, value in settings.items() if isinstance(value, list)}
    header["settings"] = {name: value for name, value in settings.items() if name not in tables}
    arrays = into("state", state) | into("settings", tables)
    _save(path, kind, agent.task, header, arrays, policies)


def _save(
    path: str | os.PathLike[str],
    kind: str,
    task: Task,
    header: dict[str, Any],
    arrays: Arrays,
    policies: dict[str, Policy],
) -> None:
    names = {form: name for name, form in STORED.items()} | {FunctionLaw: _FUNCTION}
    entries = {}
    for role, policy in policies.items():
        name = names[type(policy.law)]
        entries[role] = {"form": name, "passed": bool(policy.passed)}
        if name != _FUNCTION:
            arrays = arrays | into(f"policies/{role}", policy.law.arrays())
    whole = {"kind": kind, "task": task.arguments(), "policies": entries, **header}
    _archive.write(path, whole, arrays)


def load(
    path: str | os.PathLike[str], initial_policy: Callable[..., ArrayLike] | None = None
) -> Any:
    """Read the agent or the policy that `save` wrote. Nothing in the file is run.

    Args:
        path: The file.
        initial_policy: The same function again, if the initial policy was one: a file cannot hold
            it. It is required while it is in charge, or if there are `safe_bounds`. Without it,
            a policy that is revoked cannot hand back to it.

    Raises:
        CheckpointError: The file is cut short, corrupt, foreign, too large or from a newer release.
    """
    if initial_policy is not None and not callable(initial_policy):
        raise TypeError(f"initial_policy must be a function, got {initial_policy!r:.80}")
    header, arrays = _read(path)
    if header.get("kind") in tracking_checkpoint.KINDS:
        return tracking_checkpoint.read(path, header, arrays, initial_policy)
    with _archive.blamed_on(path):
        task, policies, absent = _read_policies(header, arrays)
        needed = absent and _can_act(header, arrays)
    if initial_policy is not None and not absent:
        raise ValueError(f"{path} lacks no function; leave out initial_policy")
    if initial_policy is not None:
        policies |= dict.fromkeys(absent, as_policy(task, initial_policy))
    elif needed:
        raise CheckpointError(
            f"The initial policy of {path} was a Python function, which a file cannot hold, and it "
            "can still act. Pass it again: rlspi.load(path, initial_policy=function)"
        )
    with _archive.blamed_on(path):
        if header["kind"] == "Policy":
            return policies["policy"]
        return _read_agent(task, header, arrays, policies)


def load_policy(path: str | os.PathLike[str]) -> Policy | TrackingPolicy:
    """The policy in a checkpoint of either kind, for which an agent needs no `initial_policy`."""
    header, arrays = _read(path)
    if header.get("kind") in tracking_checkpoint.KINDS:
        return tracking_checkpoint.read_policy(path, header, arrays)
    with _archive.blamed_on(path):
        task, policies, absent = _read_policies(header, arrays)
        if absent and _is_in_charge(header):
            raise CheckpointError(f"{path} holds no learned policy, only a Python function's place")
        if header["kind"] == "Policy":
            return policies["policy"]
        return _read_agent(task, header, arrays, policies).policy


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], Arrays]:
    header, arrays = _archive.read(path)
    with _archive.blamed_on(path):
        return migrated(header, arrays)


def _is_in_charge(header: dict[str, Any]) -> bool:
    """Whether the initial policy is the present one. `ClassicRLSPI` acts by a fit of it."""
    return header["kind"] != "ClassicRLSPI" and "acting" not in header["policies"]


def _can_act(header: dict[str, Any], arrays: Arrays) -> bool:
    return _is_in_charge(header) or bool(np.isfinite(arrays["state/safe_bounds"]).any())


def _read_policies(
    header: dict[str, Any], arrays: Arrays
) -> tuple[Task, dict[str, Policy], list[str]]:
    """The task, the stored policies by their roles, and the roles of the functions."""
    task, policies, absent = Task(**header["task"]), {}, []
    for role, entry in header["policies"].items():
        if entry["form"] == _FUNCTION and role in ("policy", "initial"):
            absent.append(role)
            continue
        form = STORED[entry["form"]](**under(f"policies/{role}", arrays))
        form.check(task)
        policies[role] = Policy(task, form, as_flag(entry["passed"], "passed"))
    return task, policies, absent


def _read_agent(
    task: Task, header: dict[str, Any], arrays: Arrays, policies: dict[str, Policy]
) -> Agent:
    settings, state = header["settings"] | under("settings", arrays), under("state", arrays)
    # A basis asks for memory by the square of its length, which a true file has paid for.
    if len(settings.get("q_basis", ())) ** 2 > 2 * sum(array.size for array in state.values()):
        raise ValueError("its q_basis is too long for its arrays")
    agent = _AGENTS[header["kind"]].from_state(
        task, header | {"settings": settings}, state, policies
    )
    for verdict in (agent.verdict, *agent.history.verdicts):
        if type(verdict.passed) is not bool or not str(verdict):
            raise ValueError("a verdict is malformed")
    return agent
