"""Runs a row: sets up its contenders, then takes their values in turns."""

import gc
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from perf.benchmark import Measure, Plan, Row, Unavailable
from perf.result import Result


def run_row(row: Row, plan: Plan) -> Result:
    result = Result(row)
    names = [name for name in row.contenders if not name.startswith(plan.without)]
    try:
        row.needs()
    except Unavailable as reason:
        result.not_run = dict.fromkeys(names, str(reason))
        return result
    for group in [names] if row.interleave else [[name] for name in names]:
        _run_together(group, result, plan)
    return result


def _run_together(names: list[str], result: Result, plan: Plan) -> None:
    row = result.row
    seconds = plan.seconds * row.stretch
    measures: dict[str, Measure] = {}
    with ExitStack() as everyone:
        for name in names:
            with _recorded(name, result), ExitStack() as own:
                measure = row.contenders[name](own)
                # A row with long values warms up as it sets up.
                if row.rounds is None:
                    measure(seconds / 2)
                measures[name] = measure
                everyone.enter_context(_recorded(name, result))
                everyone.push(own.pop_all())
        gc.collect()
        for turn in range(row.repeat * min(plan.rounds, row.rounds or plan.rounds)):
            # Every other round runs backwards, so that drift favours nobody.
            for name in list(measures)[:: -1 if turn % 2 else 1]:
                if name not in result.failed:
                    with _recorded(name, result):
                        result.values.setdefault(name, []).append(measures[name](seconds))


@contextmanager
def _recorded(name: str, result: Result) -> Iterator[None]:
    """One contender's trouble is reported as its own, and the others go on."""
    try:
        yield
    except Unavailable as reason:
        result.values.pop(name, None)
        result.not_run[name] = str(reason)
    except Exception as error:
        traceback.print_exc()
        result.values.pop(name, None)
        result.failed[name] = f"{type(error).__name__}: {error}".strip().splitlines()[0]
