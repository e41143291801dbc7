"""One path in a process of its own: `RESULT_FILE SECONDS PATH DEVICE`, or without the last two, a
look for GPUs. A path that crashes, hangs or spoils its CUDA context then harms no other.
"""

import asyncio
import json
import math
import signal
import sys
import traceback
from pathlib import Path

from headrace.actors.runtime.failure import Failure
from headrace.storage.errors import DeviceError, HeadraceError


def main(result_file: str, seconds: str, *path: str) -> None:
    signal.alarm(math.ceil(float(seconds)) + 1)  # In case its parent is killed.
    result: tuple[str, object]
    try:
        from headrace.cli.check import paths

        result = "passed", asyncio.run(paths.run(*path)) if path else paths.find_gpus()
    except Exception as error:
        traceback.print_exc()
        absent = isinstance(error, DeviceError) and not path
        known = isinstance(error, HeadraceError)
        cause = Failure.of(error).message if known else f"{type(error).__name__}: {error}"
        result = "skipped" if absent else "failed", " ".join(cause.split())
    Path(result_file).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
