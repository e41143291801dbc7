"""Importing the libraries that only some features need."""

import importlib
from typing import Any

from headrace.storage.errors import MissingExtraError


def require(module: str, extra: str, needed_by: str) -> Any:
    """Import a module that `extra` installs. `needed_by` names the feature, as in `"video="`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(error.name or module, extra, needed_by) from error


def missing_extra(module: str, extra: str, needed_by: str) -> MissingExtraError:
    """Headrace isn't on PyPI, so the command is one for a clone."""
    return MissingExtraError(
        f"{needed_by} needs {module}, which can't be imported. Install the {extra} extra: run "
        f"pip install '.[{extra}]' in Headrace's clone."
    )
