"""The folder that holds a run's options, checkpoint, policy and TensorBoard events."""

import itertools
import re
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

import torch

from headrace import DiskError, OptionError
from headrace.cli.config import SAVED_CONFIG, expand, to_toml
from headrace.cli.options import Options


class RunFolder:
    """Where a run's files are. They stay there if an env changes the current folder.

    Attributes:
        shown: The folder as the user named it.
        path: The same, from the folder `cwd` in which the command began.
    """

    def __init__(self, name: str, cwd: Path) -> None:
        self.shown = expand(name)
        self.path = cwd / self.shown
        self.checkpoint = self.path / "checkpoint"
        self.policy = self.path / "policy.pt"

    def save_options(self, options: Options) -> None:
        (self.path / SAVED_CONFIG).write_text(to_toml(options), encoding="utf-8")

    def save_policy(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Replace the policy's file in one step. A link to it stays, and so does its mode."""
        policy = self.policy.resolve()
        partial = policy.with_name(f"{policy.name}.partial")
        with partial.open("wb") as file:
            if policy.exists():
                shutil.copymode(policy, partial)
            torch.save(weights, file)
        partial.replace(policy)


def checkpoint_to_resume(options: Options, cwd: Path) -> Path | None:
    """The checkpoint in the `--resume` folder, if one is named."""
    if options.resume is None:
        return None
    checkpoint = RunFolder(options.resume, cwd).checkpoint
    if not checkpoint.exists():
        raise OptionError(f"Can't resume {options.resume}: it holds no checkpoint.")
    return checkpoint


def create_folder(run_dir: str | None, options: Options, cwd: Path) -> RunFolder:
    """Make `run_dir`, or a new folder under `runs`. Another run's checkpoint is never replaced."""
    try:
        folder = RunFolder(run_dir or _claim_name(options.env, cwd), cwd)
        folder.path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DiskError(f"Can't make the folder {run_dir or 'runs'}: {error.strerror}.") from None
    resumed = checkpoint_to_resume(options, cwd)
    if folder.checkpoint.exists() and not (resumed and resumed.samefile(folder.checkpoint)):
        raise OptionError(
            f"{run_dir} already holds a run. Go on with --resume, or choose another --run-dir."
        )
    return folder


def _claim_name(env: str, cwd: Path) -> str:
    name = stem = "runs/" + re.sub(r"[^\w.-]+", "-", env) + time.strftime("-%Y%m%d-%H%M%S")
    (cwd / "runs").mkdir(exist_ok=True)
    for number in itertools.count(2):
        try:
            (cwd / name).mkdir()
            break
        except FileExistsError:  # A sweep starts several runs in one second.
            name = f"{stem}-{number}"
    return name
