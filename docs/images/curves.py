"""Remake example-curves.png: train the examples, and plot the lines that they print.

Run it from the repository's root. An example whose log is already in runs/curves isn't run again.
"""

import argparse
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

LOGS = Path("runs/curves")
TITLES = {
    "dqn_prioritized": "Prioritized DQN, CartPole",
    "sac_torchrl": "SAC, Pendulum",
    "ppo": "PPO, CartPole",
    "recurrent_dqn": "Recurrent DQN, CartPole without velocities",
    "two_learners": "Two learners, CartPole (greedy)",
}
SERVE = (
    "-m headrace serve --name curves --policy examples.two_learners:make_policy "
    "--envs-per-collector 4 --samples-per-insert 16 --min-size 1000"
)


def train(example: str) -> str:
    command = [sys.executable, f"examples/{example}.py"]
    if example != "two_learners":
        return subprocess.check_output(command, text=True)
    serve = [sys.executable, *SERVE.split()]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            next(line for line in server.stderr if line.startswith("Serving"))
            return subprocess.check_output([*command, "--name", "curves"], text=True)
        finally:
            server.terminate()
            server.communicate()


def log_of(example: str) -> str:
    path = LOGS / f"{example}.log"
    if not path.exists():
        printed = train(example)
        LOGS.mkdir(parents=True, exist_ok=True)
        path.write_text(printed)
    return path.read_text()


def plot(axes: plt.Axes, example: str) -> None:
    log, curves = log_of(example), defaultdict(list)
    for steps, mean, label in re.findall(r"steps (\d+)  return (\S+)  (n_step \d+)?", log):
        curves[label].append((int(steps) / 1_000, float(mean)))
    for label, points in sorted(curves.items()):
        axes.plot(*zip(*points, strict=True), label=label)
    if len(curves) > 1:
        axes.legend(frameon=False)
    axes.set_title(TITLES[example], fontsize=10, loc="left")
    axes.set(xlabel="thousand steps", ylabel="return")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=TITLES, help="train one example, and draw nothing")
    if only := parser.parse_args().only:
        print(log_of(only))
        return
    figure, grid = plt.subplots(2, 3, figsize=(12, 6), layout="constrained")
    grid[-1, -1].remove()
    for axes, example in zip(grid.flat, TITLES, strict=False):
        plot(axes, example)
    figure.savefig(Path(__file__).with_name("example-curves.png"), dpi=100)


if __name__ == "__main__":
    main()
