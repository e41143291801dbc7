"""The folder that holds a run's options, checkpoint, policies and TensorBoard events."""

import contextlib
import errno
import fcntl
import io
import itertools
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import torch

from headrace import CheckpointError, DiskError, OptionError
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
        self.best = self.path / "best.pt"
        self.best_record = self.path / "best.json"

    def save_options(self, options: Options) -> None:
        (self.path / SAVED_CONFIG).write_text(to_toml(options), encoding="utf-8")

    @property
    def best_or_last(self) -> Path:
        """The folder of a run that was never evaluated, or of version 0.1.0, has no best policy."""
        return self.best if self.best.exists() else self.policy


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


def checkpoint_to_resume(options: Options, cwd: Path) -> Path | None:
    """The checkpoint in the `--resume` folder, if one is named."""
    if options.resume is None:
        return None
    checkpoint = RunFolder(options.resume, cwd).checkpoint
    if not checkpoint.exists():
        raise OptionError(f"Can't resume {options.resume}: it holds no checkpoint.")
    return checkpoint


@contextlib.contextmanager
def own_folder(run_dir: str | None, options: Options, cwd: Path) -> Iterator[RunFolder]:
    """Make `run_dir`, or a new folder under `runs`, and keep other runs out of it meanwhile.

    Another run's checkpoint is never replaced.
    """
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
