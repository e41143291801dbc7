"""The folder that holds a run's options, checkpoint, policy and TensorBoard events."""

import itertools
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from headrace import DiskError, OptionError
from headrace.cli.config import SAVED_CONFIG, to_toml
from headrace.cli.options import Options


@dataclass(frozen=True)
class RunFolder:
    """Where a run's files are."""

    path: Path

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint"

    @property
    def policy(self) -> Path:
        return self.path / "policy.pt"

    def save_options(self, options: Options) -> None:
        (self.path / SAVED_CONFIG).write_text(to_toml(options), encoding="utf-8")

    def save_policy(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Replace the policy's file in one step, so that it is always whole."""
        partial = self.policy.with_suffix(".partial")
        with partial.open("wb") as file:
            torch.save(weights, file)
        partial.replace(self.policy)


def checkpoint_to_resume(options: Options) -> Path | None:
    """The checkpoint in the `--resume` folder, if one is named."""
    if options.resume is None:
        return None
    checkpoint = RunFolder(Path(options.resume).expanduser()).checkpoint
    if not checkpoint.exists():
        raise OptionError(f"Can't resume {options.resume}: it holds no checkpoint.")
    return checkpoint


def create_folder(run_dir: str | None, options: Options) -> RunFolder:
    """Make `run_dir`, or a new folder under `runs`. Another run's checkpoint is never replaced."""
    try:
        folder = RunFolder(Path(run_dir).expanduser() if run_dir else _new_folder(options.env))
        folder.path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DiskError(f"Can't make the folder {error.filename}: {error.strerror}.") from None
    resumed = checkpoint_to_resume(options)
    if folder.checkpoint.exists() and not (resumed and resumed.samefile(folder.checkpoint)):
        raise OptionError(
            f"{run_dir} already holds a run. Go on with --resume, or choose another --run-dir."
        )
    return folder


def _new_folder(env: str) -> Path:
    stem = re.sub(r"[^\w.-]+", "-", env) + time.strftime("-%Y%m%d-%H%M%S")
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        path = Path("runs", stem if number == 1 else f"{stem}-{number}")
        try:
            path.mkdir()
        except FileExistsError:  # A sweep starts several runs in one second.
            continue
        break
    return path
