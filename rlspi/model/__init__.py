"""The identified model of a plant. `system` has its equations, and `search` how one is chosen."""

from rlspi.model.identification import identify
from rlspi.model.model import Model

__all__ = ["Model", "identify"]
