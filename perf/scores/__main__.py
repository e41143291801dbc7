"""Train to the published scores. A run whose result is already in the folder isn't run again."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from perf.scores import report
from perf.scores.tasks import TASKS, Outcome, Task, within
from perf.scores.training import CONTENDERS, HEADRACE, HEADRACE_TUNED, SB3, SB3_TUNED, outcome_from


def outcome_of(task: Task, library: str, seed: int, folder: Path) -> Outcome:
    path = folder / f"{task.name}-{library.lower().replace(', ', '-')}-{seed}.json"
    if not path.exists():
        print(f"Training {task.name} with {library}, seed {seed}", file=sys.stderr, flush=True)
        outcome, partial = CONTENDERS[library](task, seed), path.with_suffix(".partial")
        partial.write_text(json.dumps(dataclasses.asdict(outcome)))
        partial.replace(path)
    return outcome_from(json.loads(path.read_text()))


def contenders(task: Task, only_headrace: bool, only_same: bool) -> list[str]:
    names = [HEADRACE, SB3]
    if task.tuned is not None and not only_same:
        names += [HEADRACE_TUNED, SB3_TUNED]
    return names[::2] if only_headrace or not task.compared else names


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 1 if a run of Headrace is more than 10% short of its score."""
    parser = argparse.ArgumentParser(prog="python -m perf.scores", description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"{', '.join(TASKS)}; by default the first five")
    parser.add_argument("--output", type=Path, default=Path("perf/results/scores"))
    parser.add_argument("--only-headrace", action="store_true")
    parser.add_argument("--only-same", action="store_true", help="leave out the tuned settings")
    parser.add_argument("--seeds", type=int, help="at most so many for a task")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.tasks if name not in TASKS]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(TASKS)}")
    tasks = [TASKS[name] for name in args.tasks] or [t for t in TASKS.values() if t.by_default]

    args.output.mkdir(parents=True, exist_ok=True)
    results: report.Results = {
        task: {name: [] for name in contenders(task, args.only_headrace, args.only_same)}
        for task in tasks
    }
    try:
        for task, outcomes in results.items():
            for seed in range(min(task.seeds, args.seeds or task.seeds)):
                for library in outcomes:
                    outcomes[library].append(outcome_of(task, library, seed, args.output))
    except KeyboardInterrupt:
        print("Stopped. The same command goes on after the last finished run.", file=sys.stderr)
        return 130

    table = report.markdown(results)
    (args.output / "scores.md").write_text(table + "\n")
    report.draw(results, args.output / "scores.png")
    print(f"{table}\n\nThe curves are in {args.output / 'scores.png'}")
    missed = [
        task.name
        for task, outcomes in results.items()
        if (goal := report.goal(task, outcomes)) is not None
        if not all(outcome.score >= within(goal, 0.1) for outcome in outcomes[HEADRACE])
    ]
    if missed:
        print(f"More than 10% short: {', '.join(missed)}", file=sys.stderr)
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
