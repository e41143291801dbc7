"""The settings under which Ray's own tools contact nothing, and leave a user's cluster alone."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from headrace.actors.runtime.cluster import private_environment


@contextlib.contextmanager
def isolated_ray() -> Iterator[dict[str, str]]:
    """Yields environment variables. Ray's files go to a folder that is removed afterwards."""
    # Ray puts sockets in the folder, so its path must be short.
    with tempfile.TemporaryDirectory(prefix="hr-", dir="/tmp", ignore_cleanup_errors=True) as name:
        yield {
            **private_environment(Path(name)),
            "RAY_TMPDIR": name,  # Or Ray replaces the address that `ray start` left for the user.
        }
