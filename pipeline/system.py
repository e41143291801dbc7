"""The check that comes before anything that only Linux has is imported."""

import sys

from headrace.storage.errors import HeadraceError

_DOCKER = "in the Docker image that its Dockerfile builds"
_ELSEWHERE = {
    "darwin": f"this is macOS. Run it {_DOCKER}",
    "win32": f"this is Windows. Run it under WSL 2, or {_DOCKER}",
}


def require_linux() -> None:
    if sys.platform != "linux":
        advice = _ELSEWHERE.get(sys.platform, f"this is {sys.platform}. Run it {_DOCKER}")
        raise HeadraceError(f"Headrace needs Linux's shared memory, and {advice}.")
