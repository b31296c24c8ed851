"""Near-optimal feedback controllers for nonlinear plants, learned from data."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from rlspi import paper, plants, rigs
from rlspi.agents.classic import ClassicRLSPI
from rlspi.agents.model_based import RLSPI
from rlspi.agents.tracker import Tracker
from rlspi.basis import PolynomialBasis
from rlspi.errors import CheckpointError, DivergenceError, LearningError
from rlspi.model import Model, identify
from rlspi.plant import Plant
from rlspi.policy import Policy
from rlspi.policy.tracking import Controller, MissingReadingWarning, TrackingPolicy
from rlspi.results import History, Verdict
from rlspi.rls import RLS
from rlspi.task import Task
from rlspi.tracking_task import TrackingTask

if TYPE_CHECKING:
    from rlspi import experiments, finite
    from rlspi.checkpoint import load

__version__ = "0.2.0"
__all__ = [
    "RLS",
    "RLSPI",
    "CheckpointError",
    "ClassicRLSPI",
    "Controller",
    "DivergenceError",
    "History",
    "LearningError",
    "MissingReadingWarning",
    "Model",
    "Plant",
    "Policy",
    "PolynomialBasis",
    "Task",
    "Tracker",
    "TrackingPolicy",
    "TrackingTask",
    "Verdict",
    "experiments",
    "finite",
    "identify",
    "load",
    "paper",
    "plants",
    "rigs",
]


def __getattr__(name: str) -> Any:
    """Load what is slow to import on first use."""
    if name in ("experiments", "finite"):
        return importlib.import_module(f"rlspi.{name}")
    if name == "load":
        return importlib.import_module("rlspi.checkpoint").load
    raise AttributeError(f"module 'rlspi' has no attribute {name!r}")
