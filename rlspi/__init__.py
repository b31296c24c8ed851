"""Near-optimal feedback controllers for nonlinear plants, learned from data."""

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
lazy from rlspi import experiments, finite, paper, plants, rigs
lazy from rlspi.agents.classic import ClassicRLSPI
lazy from rlspi.agents.model_based import RLSPI
lazy from rlspi.agents.tracker import Tracker
lazy from rlspi.checkpoint import load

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
