"""`headrace eval`: the score of a run's saved policy."""

import asyncio
import contextlib
import dataclasses
import statistics
from pathlib import Path

import torch

import headrace as hr
from headrace.cli.config import expand, saved_in
from headrace.cli.factories import EnvFactory, longest_episode, spaces_of
from headrace.cli.folder import RunFolder, load_weights
from headrace.cli.learner import build
from headrace.cli.options import RunOptions, env_arguments
from headrace.cli.snapshots import snapshot_with
from headrace.cli.terminal import Result


def score(run_dir: str, episodes: int, seed: int | None, video: str | None, last: bool) -> Result:
    """Play greedy episodes in this process, on the CPU. The run's folder is only read."""
    cwd = Path.cwd()
    saved = RunOptions(**saved_in(RunOptions, run_dir, "evaluate"))
    options = dataclasses.replace(saved, device="cpu")
    folder = RunFolder(run_dir, cwd)
    path = folder.policy if last else folder.best_or_last
    if not path.exists():
        raise hr.OptionError(f"Can't evaluate {run_dir}: it holds no policy yet.")
    weights, file = load_weights(path), None if video is None else cwd / expand(video)

    torch.set_num_threads(options.threads)
    torch.manual_seed(options.seed)
    make_env = EnvFactory(options.env, str(cwd), env_arguments(options.env_kwargs))
    with contextlib.closing(make_env(hr.Context(0, 1, options.seed))) as env:
        learner, max_steps = build(options, *spaces_of(env), cwd).learner, longest_episode(env)
    greedy = snapshot_with(learner, weights).greedy
    played = asyncio.run(
        hr.evaluate(
            make_env,
            learner.policy,
            episodes,
            weights=greedy,
            seed=seed,
            max_steps=max_steps,
            video=file,
        )
    )
    returns, mean = played.returns, played.mean_return
    return {
        "env": options.env,
        "policy": str(folder.shown / path.name),
        "episodes": len(returns),
        "mean_return": mean,
        "std_return": statistics.fmean((each - mean) ** 2 for each in returns) ** 0.5,
        "min_return": min(returns),
        "max_return": max(returns),
        "mean_length": statistics.fmean(played.lengths),
        "video": video,
    }
