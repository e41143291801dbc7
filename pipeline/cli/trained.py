"""A run's trained policy: `hr.load_policy`, `headrace eval` and `headrace export`.

The run's folder is only read.
"""

import asyncio
import dataclasses
import io
import os
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from gymnasium.vector.utils import batch_space
from tensordict import TensorDict
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor, nn
from torch.utils._pytree import tree_map

import headrace as hr
from headrace.cli.config import Given, expand, saved_in
from headrace.cli.folder import RunFolder, load_weights, replace_file
from headrace.cli.learner import Built, build
from headrace.cli.options import EvalOptions, ExportOptions, RunOptions
from headrace.cli.terminal import log_to_stderr, print_result, stdout_to_stderr
from headrace.learners.distributions import MASK
from headrace.learners.networks import as_tensors
from headrace.learners.state import copy_policy
from headrace.storage.extras import require
from headrace.storage.schema import as_key


class GreedyPolicy(nn.Module):
    """A trained policy as a module from a batch of observations to its best actions.

    It takes tensors or arrays, nested as the observation space is. A policy that was trained with
    the mask in `info` takes a batch of those as `action_mask`.
    """

    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        self.policy = policy
        reads = {as_key("in_keys", key) for key in getattr(policy, "in_keys", ())}
        self.needs_mask = ("info", MASK) in reads
        writes = {as_key("out_keys", key) for key in getattr(policy, "out_keys", ())}
        if others := [key for key in reads - writes - {("info", MASK)} if key[0] != "observation"]:
            raise hr.OptionError(
                f"The policy reads {others[0]} too, so it is no function of the observations. "
                "Build its learner, and load best.pt into policy_to_save()."
            )

    def forward(self, observations: Any, action_mask: Any = None) -> Any:
        if self.needs_mask and action_mask is None:
            raise hr.OptionError(f"This policy needs each observation's info[{MASK!r}] too.")
        observations = as_tensors(observations)
        with set_interaction_type(InteractionType.DETERMINISTIC, thread_local=True):
            if not hasattr(self.policy, "in_keys"):
                return self.policy(observations)
            inputs = TensorDict({"observation": _named(observations)})
            if self.needs_mask:
                inputs["info", MASK] = as_tensors(action_mask)
            return self.policy(inputs.auto_batch_size_(1))["action"]


def _named(value: Any) -> Any:
    """A Tuple's fields have the keys "0", "1" and so on."""
    if isinstance(value, tuple):
        value = {str(place): field for place, field in enumerate(value)}
    return {k: _named(field) for k, field in value.items()} if isinstance(value, dict) else value


def load_policy(run_dir: str | os.PathLike[str]) -> nn.Module:
    """A run's best policy, as a module from a batch of observations to greedy actions.

    It is on the CPU and in eval mode, and normalises its inputs as it did in training. The run's
    env is made once, for its spaces, and the modules that the run named are imported.

    Raises:
        OptionError: The folder holds no run, or no policy yet.
        CheckpointError: The policy's file is damaged.
    """
    paths = list(sys.path)
    try:
        with torch.random.fork_rng(devices=[]):
            return _greedy(_load(run_dir, "load", last=False)[0])
    finally:
        sys.path[:] = paths


def _load(run_dir: str | os.PathLike[str], purpose: str, last: bool) -> tuple[Built, Path]:
    """The run's learner, whose policy has the saved weights in greedy form, and their file."""
    cwd, name = Path.cwd(), os.fspath(run_dir)
    given = saved_in(RunOptions, name, purpose) | Given({"device": "cpu", "policy_device": "cpu"})
    if "compile_update" in given.keys:  # Nothing is learned here.
        given.keys["compile_update"] = "none", given.keys["compile_update"][1]
    folder = RunFolder(name, cwd)
    path = folder.policy if last else folder.best_or_last
    if not path.exists():
        raise hr.OptionError(f"Can't {purpose} {name}: it holds no policy yet.")
    weights = load_weights(path)
    built = build(given, cwd)
    built.learner.policy.load_state_dict(copy_policy(built.learner, weights).greedy)
    return built, folder.shown / path.name


def _greedy(built: Built) -> GreedyPolicy:
    return GreedyPolicy(built.learner.policy).eval().requires_grad_(False)


def evaluate(options: EvalOptions) -> None:
    """Play greedy episodes in this process, on the CPU."""
    video = options.video and Path.cwd() / expand(options.video)
    with log_to_stderr(options.verbose), stdout_to_stderr(options.json):
        built, path = _load(options.run_dir, "evaluate", options.last)
        torch.set_num_threads(built.options.threads)
        make_env = dataclasses.replace(built.make_env, count=min(options.episodes, 16))
        if video:
            make_env = make_env.for_video()
        played = asyncio.run(
            hr.evaluate(
                make_env,
                built.learner.policy,
                options.episodes,
                seed=options.seed,
                max_steps=options.max_steps or built.options.eval_max_steps,
                video=video,
                acting=dataclasses.replace(built.acting, compile=False),
                recording=built.recording,
            )
        )
    returns, mean = played.returns, played.mean_return
    result = {
        "env": built.options.env,
        "policy": str(path),
        "episodes": len(returns),
        "mean_return": mean,
        "std_return": statistics.fmean((each - mean) ** 2 for each in returns) ** 0.5,
        "min_return": min(returns),
        "max_return": max(returns),
        "mean_length": statistics.fmean(played.lengths),
        "video": options.video,
    }
    print_result(result, as_json=options.json)


def export(options: ExportOptions) -> None:
    """Write the greedy policy as a program that takes batches of any size."""
    file = Path.cwd() / expand(options.file)
    if file.suffix not in (".pt2", ".onnx"):
        raise hr.OptionError(f"The file must end with .pt2 or .onnx, unlike {options.file}.")
    if file.exists() and not options.overwrite:
        raise hr.OptionError(f"{options.file} exists. Choose another name, or pass --overwrite.")
    if file.suffix == ".onnx":
        require("onnxscript", "onnx", "An export to .onnx")
    with log_to_stderr(options.verbose), stdout_to_stderr(True):
        built, path = _load(options.run_dir, "export", options.last)
        policy = _greedy(built)
        try:
            data = _exported(policy, _example(built, policy), file.suffix)
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
            raise hr.HeadraceError(
                f"PyTorch can't export this policy. {cause}\n--verbose shows where. "
                "hr.load_policy gives the policy as it is."
            ) from error
    replace_file(file, data)
    print_result({"policy": str(path), "file": options.file}, as_json=options.json)


def _example(built: Built, policy: GreedyPolicy) -> tuple[Any, ...]:
    """Inputs with a batch size that PyTorch doesn't take for a constant, as it does 0 and 1."""
    observations = as_tensors(batch_space(built.env.observation_space, 3).sample())
    if not policy.needs_mask:
        return (observations,)
    mask: Tensor = as_tensors(built.env.info_mask)
    return observations, mask.expand(3, *mask.shape).contiguous()


def _exported(policy: GreedyPolicy, inputs: tuple[Any, ...], suffix: str) -> bytes:
    batch = torch.export.Dim("batch")
    shapes = tree_map(lambda _: {0: batch}, inputs)
    program = torch.export.export(policy, inputs, dynamic_shapes=shapes)
    if suffix == ".pt2":
        torch.export.save(program, stream := io.BytesIO())
        return stream.getvalue()
    model: Any = torch.onnx.export(program, dynamo=True, verbose=False, output_names=["action"])
    return bytes(model.model_proto.SerializeToString())
