"""The settings under which Ray's own tools contact nothing, and leave a user's cluster alone."""

import contextlib
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

from headrace.actors.cluster import Access, quiet_home


@contextlib.contextmanager
def isolated_ray() -> Iterator[dict[str, str]]:
    """Yields environment variables. Ray's files go to a folder that is removed afterwards."""
    # Ray puts sockets in the folder, so its path must be short.
    with tempfile.TemporaryDirectory(prefix="hr-", dir="/tmp", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        yield {
            **Access(folder, "", secrets.token_hex(32)).environment,
            "HOME": str(quiet_home(folder / "home")),
            "RAY_TMPDIR": name,  # Or Ray replaces the address that `ray start` left for the user.
        }
