"""Chooses the command. Each imports its work only when it runs, so `--help` answers at once."""

import atexit
import contextlib
import gc
import importlib
import sys
from collections.abc import Iterator

from headrace import HeadraceError, OptionError, WorkerError, __version__
from headrace.actors.runtime.failure import Failure
from headrace.cli import config
from headrace.cli.options import COMMANDS, PipelineOptions, RunOptions, ServeOptions
from headrace.cli.terminal import note

_ACTOR_MODULES = [
    "headrace.actors.runtime.ray_host",
    "headrace.actors.collect.collector",
    "headrace.actors.replay.shard:load_kernels",
]


def main(words: list[str]) -> int:
    """An expected failure ends with its message alone: status 2 for bad input, otherwise 1."""
    try:
        return _execute(words)
    except SystemExit as stop:  # The flags' parser ends like this, after help or an error.
        if not isinstance(stop.code, int):
            raise
        return stop.code
    except (HeadraceError, OSError) as error:
        if "--verbose" in words:
            raise
        if isinstance(error, WorkerError):  # Its text holds the actor's traceback.
            note(f"Error: {Failure.of(error).message}\n--verbose shows the traceback.")
        else:
            note(f"Error: {error}")
        return 2 if isinstance(error, OptionError) else 1


def _execute(words: list[str]) -> int:
    if words[:1] == ["--version"]:
        print(f"headrace {__version__}")
        return 0
    if not words or words[0] not in COMMANDS or {"-h", "--help"} & set(words):
        config.exit_with_help(words)
    name, *flags = words
    match name:
        case "run":
            given = config.gather(RunOptions, flags)
            modules = "headrace.learners", "headrace.actors.collect.evaluator"
            with _warm_start(RunOptions(**given.options), "headrace.cli.run", *modules):
                from headrace.cli.run import RunCommand

                return RunCommand(given).execute()
        case "serve":
            given = config.gather(ServeOptions, flags)
            with _warm_start(ServeOptions(**given.options), "headrace.cli.serve"):
                from headrace.cli.serve import serve

                return serve(given)
        case "eval":
            from headrace.cli.trained import evaluate

            evaluate(config.parse(name, flags))
        case "export":
            from headrace.cli.trained import export

            export(config.parse(name, flags))
        case "status":
            from headrace.cli.status import status

            status(config.parse(name, flags))
        case "scale":
            from headrace.cli.status import scale

            scale(config.parse(name, flags))
        case "check":
            from headrace.cli.check import CheckCommand

            return CheckCommand(config.parse(name, flags)).execute()
    return 0


@contextlib.contextmanager
def _warm_start(options: PipelineOptions, command: str, *for_actors: str) -> Iterator[None]:
    """Start a private cluster while importing the module `command`. Each takes seconds."""
    from headrace.actors.runtime import ray_connection

    with contextlib.ExitStack() as stack:
        if "torch" not in sys.modules:
            if options.runtime != "inline":
                modules = [*_ACTOR_MODULES, *for_actors]
                stack.enter_context(ray_connection.start_early(options.address, modules))
            gc.disable()  # It would take a third of the time, and find nothing.
            importlib.import_module(command)
            gc.freeze()
            atexit.register(gc.unfreeze)  # Or Triton's bindings print their objects as leaks.
            gc.enable()
        yield
