"""The folder that holds a run's options, checkpoint, policies and TensorBoard events."""

import contextlib
import errno
import fcntl
import io
import itertools
import json
import math
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch

from headrace import CheckpointError, DiskError, OptionError
from headrace.cli.config import SAVED_CONFIG, expand
from headrace.cli.options import PipelineOptions
from headrace.cli.terminal import note


class RunFolder:
    """Where a run's files are. They stay there if an env changes the current folder.

    Attributes:
        shown: The folder as the user named it.
        path: The same, from the folder `cwd` in which the command began.
    """

    def __init__(self, name: str, cwd: Path) -> None:
        self.shown = expand(name)
        self.path = cwd / self.shown
        self.config = self.path / SAVED_CONFIG
        self.checkpoint = self.path / "checkpoint"
        self.policy = self.path / "policy.pt"
        self.best = self.path / "best.pt"
        self.best_record = self.path / "best.json"

    @property
    def best_or_last(self) -> Path:
        """The folder of a run that was never evaluated, or of format 1, has no best policy."""
        return self.best if self.best.exists() else self.policy


class BestPolicy:
    """Keeps `best.pt`, and in `best.json` its return and the `task` that it was measured on.

    Attributes:
        mean_return: None until a policy has been scored on this task.
        unscored: A resumed run's policy that has no such score. Offer it first, and
            replace no policy until then.
    """

    def __init__(self, folder: RunFolder, task: dict[str, Any], resumed: RunFolder | None) -> None:
        self._folder, self._task = folder, task
        self.mean_return: float | None = None
        self.unscored: dict[str, torch.Tensor] | None = None
        if resumed is None or not (path := resumed.best_or_last).exists():
            return
        try:
            self.unscored = weights = load_weights(path)
        except CheckpointError as error:
            note(f"{error} The run goes on from its checkpoint, and will write a new one.")
            return
        try:
            record = json.loads(resumed.best_record.read_bytes())
            score, same = (float(record["return"]), int(record["steps"])), record["task"] == task
        except (OSError, ValueError, KeyError, TypeError):
            return
        if same and path == resumed.best:
            self.offer(weights, *score)

    def offer(self, weights: Mapping[str, torch.Tensor], mean_return: float, steps: int) -> None:
        """Keep these weights, unless earlier ones scored higher."""
        self.unscored = None
        beaten = self.mean_return is not None and mean_return < self.mean_return
        if beaten or math.isnan(mean_return):
            return
        self.mean_return = mean_return
        self._folder.best_record.unlink(missing_ok=True)  # No kill may leave it beside new weights.
        save_weights(weights, self._folder.best)
        record = {"return": mean_return, "steps": steps, "task": self._task}
        with replacing(self._folder.best_record) as file:
            file.write(json.dumps(record).encode())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Replace a file in one step. A link to it stays, and so does its mode."""
    path = path.resolve()
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        if path.exists():
            shutil.copymode(path, partial)
        yield file
    partial.replace(path)


def save_weights(weights: Mapping[str, torch.Tensor], path: Path) -> None:
    with replacing(path) as file:
        torch.save(weights, file)


def load_weights(path: Path) -> dict[str, torch.Tensor]:
    """Read a state dict, and run no code."""
    data = path.read_bytes()
    try:
        weights: dict[str, torch.Tensor] = torch.load(io.BytesIO(data), "cpu", weights_only=True)
    except Exception as error:
        raise CheckpointError(f"{path} is damaged, or isn't a state dict.") from error
    return weights


def checkpoint_to_resume(options: PipelineOptions, cwd: Path) -> Path | None:
    """The checkpoint in the `--resume` folder, if one is named."""
    if options.resume is None:
        return None
    checkpoint = RunFolder(options.resume, cwd).checkpoint
    if not checkpoint.exists():
        raise OptionError(f"Can't resume {options.resume}: it holds no checkpoint.")
    return checkpoint


@contextlib.contextmanager
def own_folder(options: PipelineOptions, cwd: Path) -> Iterator[RunFolder]:
    """Make `--run-dir`, or a new folder under `runs`, and keep other runs out of it meanwhile.

    Another run's checkpoint is never replaced.
    """
    run_dir = options.run_dir
    try:
        folder = RunFolder(run_dir or _claim_name(options.env, cwd), cwd)
        folder.path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DiskError(f"Can't make the folder {run_dir or 'runs'}: {error.strerror}.") from None
    with (folder.path / ".lock").open("ab") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Unlike flock's, no fork inherits it.
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # Or the file system has no locks.
                raise OptionError(
                    f"Another run is still writing to {run_dir}. Stop it first, or choose another "
                    "--run-dir."
                ) from None
        resumed = checkpoint_to_resume(options, cwd)
        if folder.checkpoint.exists() and not (resumed and resumed.samefile(folder.checkpoint)):
            raise OptionError(
                f"{run_dir} already holds a run. Go on with --resume, or choose another --run-dir."
            )
        yield folder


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
