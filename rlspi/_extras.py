"""Optional dependencies, imported on use."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}, which did not import ({error}). "
            f'From the rlspi folder, run: pip install ".[{extra}]"'
        ) from error
