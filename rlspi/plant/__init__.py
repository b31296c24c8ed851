"""The system under control, and adapters for other libraries' systems."""

from rlspi.plant.plant import Plant

__all__ = ["Plant"]
