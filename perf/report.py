"""The tables of a run, as text and as Markdown, and its values as pyperf JSON."""

from collections.abc import Iterator
from pathlib import Path

import pyperf
from rich.console import Console
from rich.table import Table
from rich.text import Text

from perf import chart, machine
from perf.benchmark import Plan, Row
from perf.result import Comparison, Result, show

Cells = tuple[str, ...]


def catalogue(rows: dict[str, list[Row]]) -> str:
    lines = []
    for suite, members in rows.items():
        lines += [suite, *(f"  {row.name:32}{row.mode:7}{row.title}" for row in members)]
    return "\n".join(lines)


def progress(result: Result, seconds: float) -> str:
    shown = [f"{name} {show(result.median(name), result.row.unit)}" for name in result.values]
    shown += [f"{name} not run" for name in result.not_run]
    shown += [f"{name} FAILED" for name in result.failed]
    return f"{result.row.name} ({seconds:.0f} s): {', '.join(shown)}"


def write(results: list[Result], plan: Plan, command: str) -> None:
    """Prints the ratios, and writes results.md, results.json and results.png."""
    judged = plan.mode != "smoke"
    ratios = [("Row", "Comparison", "Measured", "Must reach", "Goal")]
    ratios += [cells for result in results for cells in _ratios(result, judged)]
    medians = [("Row", "Work", "Contender", "Median", "Deviation", "Values")]
    medians += [cells for result in results for cells in _medians(result)]
    absent = [line for result in results for line in _absent(result)]
    facts = {"Command": f"`{command}`", **machine.describe()}
    if not judged:
        facts["Note"] = "a smoke run shrinks the workloads, so its figures say nothing of speed"

    sections = [
        "\n".join(f"- {name}: {fact}" for name, fact in facts.items()),
        "## Ratios\n\n" + _markdown(ratios),
        "## Medians\n\n" + _markdown(medians),
    ]
    if absent:
        sections.append("## Not measured\n\n" + "\n".join(f"- {line}" for line in absent))
    Path(plan.output, "results.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")

    measured = [result for result in results if result.values]
    for stale in ("results.json", "results.png"):
        Path(plan.output, stale).unlink(missing_ok=True)
    if measured:
        _suite(measured, plan, facts).dump(str(plan.output / "results.json"))
        chart.draw(measured, facts["Machine"], plan.output / "results.png")

    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    table = Table(*ratios[0], box=None)
    for cells in ratios[1:]:
        table.add_row(*(Text(cell, "red" if "MISSED" in cell else "") for cell in cells))
    console.print(table, *absent, f"Results are in {plan.output}", sep="\n")


def _ratios(result: Result, judged: bool) -> Iterator[Cells]:
    for target in result.row.targets:
        comparison = result.compare(target)
        if comparison.figure is None and target.must is None:
            continue
        wording = {
            "speed": f"speed of {target.subject} / {comparison.against}",
            "cost": f"cost of {target.subject} / {comparison.against}",
            "excess": f"{target.subject} beyond {comparison.against}",
            "value": target.subject,
        }
        yield (
            result.row.name,
            wording[target.kind],
            "not run"
            if comparison.figure is None
            else _figure(comparison.figure, result, comparison),
            _verdict(target.must, result, comparison, "MISSED" if judged else None),
            _verdict(target.goal, result, comparison, "not met" if judged else None),
        )


def _figure(figure: float, result: Result, comparison: Comparison) -> str:
    if comparison.target.kind in ("speed", "cost"):
        return f"{figure:.2f}x" if figure < 10 else f"{figure:.1f}x"
    return show(figure, result.row.unit)


def _verdict(bound: float | None, result: Result, comparison: Comparison, miss: str | None) -> str:
    if bound is None:
        return ""
    kind = comparison.target.kind
    sign = "≥" if kind == "speed" or (kind, result.row.unit) == ("value", "rate") else "≤"
    text = f"{sign} {_figure(bound, result, comparison)}"
    if comparison.figure is None or miss is None:
        return text
    return f"{text}: {'met' if comparison.meets(bound) else miss}"


def _medians(result: Result) -> Iterator[Cells]:
    heading = (result.row.name, result.row.title)
    for name, values in result.values.items():
        median = show(result.median(name), result.row.unit)
        yield (*heading, name, median, f"{result.spread(name):.0%}", str(len(values)))
        heading = ("", "")


def _absent(result: Result) -> Iterator[str]:
    for what, reasons in (("not run", result.not_run), ("FAILED", result.failed)):
        for reason in dict.fromkeys(reasons.values()):
            names = ", ".join(name for name in reasons if reasons[name] == reason)
            yield f"{result.row.name}: {names} {what}: {reason}"


def _markdown(table: list[Cells]) -> str:
    rows = [table[0], ("---",) * len(table[0]), *table[1:]]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


def _suite(results: list[Result], plan: Plan, facts: dict[str, str]) -> pyperf.BenchmarkSuite:
    common = {"mode": plan.mode, "machine": facts["Machine"], "versions": facts["Versions"]}
    benchmarks = []
    for result in results:
        unit = "byte" if result.row.unit == "bytes" else "second"
        for name, values in result.values.items():
            metadata = common | {"name": f"{result.row.name}/{name}", "unit": unit}
            run = pyperf.Run(values, metadata=metadata, collect_metadata=False)
            benchmarks.append(pyperf.Benchmark([run]))
    return pyperf.BenchmarkSuite(benchmarks)
