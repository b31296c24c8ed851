"""The package's exceptions. Bad arguments raise plain `ValueError` or `TypeError`."""


class LearningError(RuntimeError):
    """Learning ended with no policy that passed. The data is kept; see `agent.verdict`."""


class DivergenceError(LearningError):
    """`ClassicRLSPI` has diverged."""


class CheckpointError(ValueError):
    """A file is not a checkpoint that this release can read."""
