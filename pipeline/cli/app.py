"""The commands and their flags. Each imports its work when it runs, so `--help` answers at once."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from headrace import __version__
from headrace.cli.config import resolve
from headrace.cli.options import GROUPS, Options, RunOptions, ServeOptions, value_type
from headrace.cli.terminal import plain_errors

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


def _flags_of(kind: type[Options]) -> Callable[[Function], Function]:
    """Give a command, as its `**flags`, a flag for each option. One that isn't given is `None`."""
    fields = sorted(dataclasses.fields(kind), key=lambda f: GROUPS.index(f.metadata["group"]))

    def parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
        default = field.metadata["shown"] or field.default
        flag = typer.Option(
            None,
            help=field.metadata["text"],
            rich_help_panel=field.metadata["group"],
            show_default=default is not None and default is not False and str(default),
        )
        return inspect.Parameter(
            field.name, inspect.Parameter.KEYWORD_ONLY, default=flag, annotation=value_type(field)
        )

    def decorate(command: Function) -> Function:
        config = inspect.signature(command).parameters["config"]
        command.__signature__ = inspect.Signature([config, *map(parameter, fields)])  # type: ignore[attr-defined]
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


@app.command()
@_flags_of(RunOptions)
def run(config: Config = None, **flags: Any) -> None:
    """Train an agent: DQN for discrete actions, SAC for continuous ones."""
    with plain_errors(verbose=flags["verbose"]):
        options = resolve(RunOptions, flags, config)
        from headrace.cli.run import Run

        raise typer.Exit(Run(options).execute())


@app.command()
@_flags_of(ServeOptions)
def serve(config: Config = None, **flags: Any) -> None:
    """Collect into a named buffer, for learners in other programs."""
    with plain_errors(verbose=flags["verbose"]):
        options = resolve(ServeOptions, flags, config)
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
