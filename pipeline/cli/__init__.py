"""The `headrace` command."""

import sys
from collections.abc import Sequence

from headrace import require_linux
from headrace.storage.errors import HeadraceError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    try:
        require_linux()
    except HeadraceError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    try:
        from headrace.cli import app

        return app.main(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        return 130
