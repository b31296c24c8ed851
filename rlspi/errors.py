"""The package's exceptions. Bad arguments raise plain `ValueError` or `TypeError`."""

from enum import StrEnum, auto


class Cause(StrEnum):
    """Why a policy designed on a model did not pass, or was revoked."""

    COVERAGE = auto()
    DISCOUNT = auto()
    EQUILIBRIUM = auto()
    EXCITATION = auto()
    FRONTIER = auto()
    LIMITS = auto()
    MARGINS = auto()
    MISFIT = auto()
    MISMATCH = auto()
    NO_GAIN = auto()
    OFFSET = auto()
    ORDER = auto()
    OSCILLATES = auto()
    REWARD = auto()
    RUNAWAY = auto()
    SAMPLES = auto()
    SIZE = auto()
    TERMINAL = auto()
    TIED = auto()
    TRIPPED = auto()
    UNCERTAIN = auto()
    UNCONTROLLABLE = auto()
    UNOBSERVABLE = auto()
    UNPROVEN = auto()
    UNREACHABLE = auto()
    UNSTABILISABLE = auto()
    UNSTABLE = auto()
    UNTRIED = auto()
    WRAPS = auto()


class LearningError(RuntimeError):
    """Learning ended with no policy that passed. The data is kept; see `agent.verdict`."""


class DivergenceError(LearningError):
    """`ClassicRLSPI` has diverged."""


class CheckpointError(ValueError):
    """A file is not a checkpoint that this release can read."""
