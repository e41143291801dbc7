"""The libraries that only some formats need."""

import importlib
from typing import Any

from headrace.storage.errors import MissingExtraError


def require(module: str, install: str = "headrace[datasets]") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This dataset needs {error.name or module}: pip install '{install}'"
        ) from error
