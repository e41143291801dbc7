"""The command line: picks rows, runs them and reports."""

import argparse
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from fnmatch import fnmatchcase
from pathlib import Path

import headrace as hr
from perf import report
from perf.benchmark import PEERS, Plan, Row, role
from perf.loopback import run_row_on_loopback
from perf.result import Result
from perf.runner import run_row
from perf.suites import HEADLINE, OPT_IN, SUITES, load

# Rounds, and seconds a value, from the smallest run to the largest.
MODES = {"smoke": (2, 0.02), "quick": (5, 0.06), "full": (11, 0.1)}


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    rounds, seconds = MODES[options.mode]
    without = (*options.without, *(PEERS if options.only_headrace else ()))
    plan = Plan(options.mode, options.rounds or rounds, seconds, options.output.resolve(), without)
    rows = {suite: load(suite, plan, ExitStack()) for suite in SUITES}
    if options.list:
        print(report.catalogue(rows))
        return 0
    try:
        chosen = choose(options.names, rows, plan)
        plan.output.mkdir(parents=True, exist_ok=True)
        Path(plan.output, "results.md").touch()
    except (LookupError, OSError) as error:
        parser.error(str(error))

    results = []
    command = shlex.join(["python", "-m", "perf", *sys.argv[1:]])
    try:
        for result in _run(chosen, plan):
            results.append(result)
    finally:
        report.write(results, plan, command)
    failed = [name for result in results for name in result.failed]
    return int(any(role(name) != "peer" for name in failed))


def choose(names: list[str], rows: dict[str, list[Row]], plan: Plan) -> dict[str, set[str]]:
    """The rows to run, by suite. A row that is named runs in any mode."""
    order = list(MODES)
    names = [each for name in names for each in (HEADLINE if name == "headline" else [name])]
    chosen: dict[str, set[str]] = {suite: set() for suite in rows}
    for name in names or [suite for suite in rows if suite not in OPT_IN]:
        if name in rows:
            fit = [row for row in rows[name] if order.index(row.mode) <= order.index(plan.mode)]
            chosen[name] |= {row.name for row in (fit or rows[name] if names else fit)}
            continue
        found = [(s, row.name) for s in rows for row in rows[s] if fnmatchcase(row.name, name)]
        if not found:
            raise LookupError(f"no suite or row is called {name!r}; --list shows them")
        for suite, row_name in found:
            chosen[suite].add(row_name)
    return {suite: picked for suite, picked in chosen.items() if picked}


def _run(chosen: dict[str, set[str]], plan: Plan) -> Iterator[Result]:
    with ExitStack() as cluster:
        cluster_is_up = False
        for suite, names in chosen.items():
            with ExitStack() as held:
                for row in (row for row in load(suite, plan, held) if row.name in names):
                    start = time.perf_counter()
                    if row.cluster != "shared":
                        cluster.close()
                    elif not cluster_is_up:
                        cluster.enter_context(hr.Ray("local"))
                    cluster_is_up = row.cluster == "shared"
                    if row.cluster == "loopback":
                        result = run_row_on_loopback(suite, row, plan)
                    else:
                        result = run_row(row, plan)
                    print(report.progress(result, time.perf_counter() - start), file=sys.stderr)
                    yield result


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m perf", description="Measure Headrace beside its limits and its peers."
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="a suite, a row, a pattern, or 'headline'")
    add("--list", action="store_true", help="show the suites and their rows")
    size = parser.add_mutually_exclusive_group().add_argument
    mode = {"action": "store_const", "dest": "mode"}
    size("--quick", const="quick", help="fewer values, and not the slowest rows", **mode)
    size("--smoke", const="smoke", help="tiny workloads, only to see that it works", **mode)
    add("--only-headrace", action="store_true", help="Headrace and the limits, with no peers")
    add(
        "--without",
        action="append",
        default=[],
        metavar="PREFIX",
        help="leave out contenders, such as torchrl-ray; can be repeated",
    )
    add("--rounds", type=_positive, metavar="N", help="values for each contender")
    add("--output", type=Path, default=Path("perf/results"), metavar="DIR", help="%(default)s")
    parser.set_defaults(mode="full")
    return parser
