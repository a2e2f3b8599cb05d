"""Imports optional libraries, and says what to install if one is missing."""

from __future__ import annotations

import importlib.util
from typing import Any


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        # Some libraries explain themselves over many lines.
        cause = next((line for line in str(error).splitlines() if line.strip(" =")), "")
        raise ModuleNotFoundError(
            f"{purpose} needs {module} ({cause}); install it with: pip install 'slabwise[{extra}]'",
            name=module,
        ) from None


def require_installed(modules: tuple[str, ...], extra: str, purpose: str) -> None:
    """For libraries that another process is to import."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            require(module, extra, purpose)
