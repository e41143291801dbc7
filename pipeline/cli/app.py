"""The commands and their flags. Each imports its work when it runs, so `--help` answers at once."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from headrace import __version__
from headrace.cli.config import resolve
from headrace.cli.head_start import head_start
from headrace.cli.options import GROUPS, Options, RunOptions, ServeOptions, options_of, value_type
from headrace.cli.settings import settings_in
from headrace.cli.terminal import log_to_stderr, plain_errors, print_result, stdout_to_stderr

app = typer.Typer(
    help="Carry experience from Gymnasium environments to PyTorch learners.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Function = Callable[..., None]
Config = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A TOML file of options, as in `num_collectors = 4`."),
]


def integer(word: str) -> int:
    """`1e6` is one too, as in a config. `--help` shows this function's name."""
    with contextlib.suppress(ValueError):
        return int(word)
    with contextlib.suppress(ValueError):
        if float(word).is_integer():
            return int(float(word))
    raise typer.BadParameter(f"{word!r} isn't a whole number.")


def _flags_of(kind: type[Options]) -> Callable[[Function], Function]:
    """Give a command, as its `**flags`, a flag for each option. One that isn't given is `None`."""
    fields = sorted(options_of(kind).values(), key=lambda f: GROUPS.index(f.metadata["group"]))

    def parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
        default = field.metadata["shown"] or field.default
        flag = typer.Option(
            None,
            help=field.metadata["text"],
            rich_help_panel=field.metadata["group"],
            parser=integer if value_type(field) is int else None,
            show_default=default is not None and default is not False and str(default),
        )
        return inspect.Parameter(
            field.name, inspect.Parameter.KEYWORD_ONLY, default=flag, annotation=value_type(field)
        )

    def decorate(command: Function) -> Function:
        *named, _ = inspect.signature(command).parameters.values()
        command.__signature__ = inspect.Signature([*named, *map(parameter, fields)])  # type: ignore[attr-defined]
        return command

    return decorate


def _print_version(asked: bool) -> None:
    if asked:
        print(f"headrace {__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Holds the flags that come before a command."""


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
@_flags_of(RunOptions)
def run(context: typer.Context, config: Config = None, **flags: Any) -> None:
    """Train an agent with DQN, SAC, PPO or a learner of your own, whose settings are flags too."""
    with plain_errors(verbose=flags["verbose"]):
        flags["settings"] = settings_in(context.args)
        options = resolve(RunOptions, flags, config)
        for_actors = "headrace.learners", "headrace.actors.collect.evaluator"
        with head_start(options, "headrace.cli.run", *for_actors):
            from headrace.cli.run import Run

            raise typer.Exit(Run(options).execute())


@app.command("eval")
def evaluate(
    run_dir: Annotated[str, typer.Argument(help="The folder of a `headrace run`.")],
    episodes: Annotated[int, typer.Option(min=1, max=100_000, help="Episodes to play.")] = 20,
    seed: Annotated[int | None, typer.Option(min=0, help="Repeats the same episodes.")] = None,
    video: Annotated[str | None, typer.Option(metavar="FILE", help="Film it, as .mp4.")] = None,
    last: Annotated[bool, typer.Option("--last", help="The last policy, not the best.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show tracebacks.")] = False,
) -> None:
    """Score a run's best policy."""
    with plain_errors(verbose=verbose):
        from headrace.cli.evaluate import score

        with log_to_stderr(verbose), stdout_to_stderr(json):
            result = score(run_dir, episodes, seed, video, last)
        print_result(result, as_json=json)


@app.command()
@_flags_of(ServeOptions)
def serve(config: Config = None, **flags: Any) -> None:
    """Collect into a named buffer, for learners in other programs."""
    with plain_errors(verbose=flags["verbose"]):
        options = resolve(ServeOptions, flags, config)
        with head_start(options, "headrace.cli.serve"):
            from headrace.cli.serve import Serve

            raise typer.Exit(Serve(options).execute())


@app.command()
def status(
    name: Annotated[str, typer.Argument(help="The --name of a running pipeline.")],
    address: Annotated[str | None, typer.Option(help="Its Ray cluster, if not local.")] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep showing it until Ctrl-C.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show a running pipeline."""
    with plain_errors(verbose=False):
        from headrace.cli.status import show

        show(name, address, watch=watch, as_json=json)


@app.command()
def scale(
    name: Annotated[str, typer.Argument(help="The --name of a running pipeline.")],
    num_collectors: Annotated[int, typer.Argument(metavar="N", help="Collectors to have.")],
    address: Annotated[str | None, typer.Option(help="Its Ray cluster, if not local.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Add collectors to a running pipeline, or retire some."""
    with plain_errors(verbose=False):
        from headrace.cli.scale import change

        change(name, num_collectors, address, as_json=json)


@app.command()
def check(
    timeout: Annotated[float, typer.Option(help="Seconds for all paths together.")] = 55,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show failures in full.")] = False,
) -> None:
    """Try shared memory, Ray and each GPU on this machine, and compare the rows."""
    with plain_errors(verbose=False):
        from headrace.cli.check.runner import Check

        raise typer.Exit(Check(timeout, as_json=json, verbose=verbose).execute())


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    try:
        app(argv, prog_name="headrace")
    except SystemExit as stop:
        return int(stop.code or 0)
    return 0
