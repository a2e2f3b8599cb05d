"""Imports optional libraries, and says what to install if one is missing."""

from __future__ import annotations

import importlib
from typing import Any


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs {module} ({error}); install it with: pip install 'slabwise[{extra}]'",
            name=module,
        ) from None
