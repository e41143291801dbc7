"""`headrace eval`: the score of a run's saved policy."""

import asyncio
import contextlib
import statistics
from pathlib import Path

import torch

import headrace as hr
from headrace.cli.config import Given, expand, saved_in
from headrace.cli.factories import EnvFactory, longest_episode, spaces_of
from headrace.cli.folder import RunFolder, load_weights
from headrace.cli.learner import build
from headrace.cli.options import EvalOptions, RunOptions, env_arguments
from headrace.cli.terminal import Result, log_to_stderr, print_result, stdout_to_stderr
from headrace.learners.state import copy_policy


def evaluate(options: EvalOptions) -> None:
    """Play greedy episodes in this process, on the CPU. The run's folder is only read."""
    with log_to_stderr(options.verbose), stdout_to_stderr(options.json):
        result = _score(options)
    print_result(result, as_json=options.json)


def _score(options: EvalOptions) -> Result:
    cwd = Path.cwd()
    given = saved_in(RunOptions, options.run_dir, "evaluate") | Given({"device": "cpu"})
    run, folder = RunOptions(**given.options), RunFolder(options.run_dir, cwd)
    path = folder.policy if options.last else folder.best_or_last
    if not path.exists():
        raise hr.OptionError(f"Can't evaluate {options.run_dir}: it holds no policy yet.")
    weights = load_weights(path)

    torch.set_num_threads(run.threads)
    torch.manual_seed(run.seed)
    make_env = EnvFactory(run.env, str(cwd), env_arguments(run.env_kwargs))
    with contextlib.closing(make_env(hr.Context(0, 1, run.seed))) as env:
        learner, max_steps = build(given, *spaces_of(env), cwd).learner, longest_episode(env)
    played = asyncio.run(
        hr.evaluate(
            make_env,
            learner.policy,
            options.episodes,
            weights=copy_policy(learner, weights).greedy,
            seed=options.seed,
            max_steps=max_steps,
            video=options.video and cwd / expand(options.video),
        )
    )
    returns, mean = played.returns, played.mean_return
    return {
        "env": run.env,
        "policy": str(folder.shown / path.name),
        "episodes": len(returns),
        "mean_return": mean,
        "std_return": statistics.fmean((each - mean) ** 2 for each in returns) ** 0.5,
        "min_return": min(returns),
        "max_return": max(returns),
        "mean_length": statistics.fmean(played.lengths),
        "video": options.video,
    }
