"""The folder that holds a run's options, checkpoint, policies and logs."""

import contextlib
import errno
import fcntl
import io
import itertools
import json
import math
import os
import platform
import re
import shutil
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from headrace import CheckpointError, DiskError, OptionError
from headrace.cli.config import SAVED_CONFIG, expand, to_toml
from headrace.cli.options import PipelineOptions
from headrace.cli.terminal import json_line, note
from headrace.storage.extras import require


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
        self.launches = self.path / "launches.jsonl"
        self.metrics = self.path / "metrics.jsonl"

    def files(self) -> list[Path]:
        """The files that a run would replace or add to, and that exist."""
        own = [self.config, self.checkpoint, self.policy, self.best, self.best_record]
        return [path for path in (*own, self.launches, self.metrics) if os.path.lexists(path)]

    def record_launch(self, options: Mapping[str, Any]) -> None:
        """Write `config.toml`, and add this launch's command and packages to `launches.jsonl`."""
        replace_file(self.config, to_toml(options).encode())
        packages = {
            name: str(version)
            for name, module in sorted(sys.modules.copy().items())
            if "." not in name and name not in sys.stdlib_module_names
            if (version := getattr(module, "__dict__", {}).get("__version__"))
        }
        launch = {"time": time.time(), "command": sys.argv, "platform": platform.platform()}
        launch |= {"python": platform.python_version(), "packages": packages}
        append_to(self.launches, json_line(launch).encode())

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
        replace_file(self._folder.best_record, json.dumps(record).encode())


class MetricsLog:
    """Writes figures to `metrics.jsonl`, to TensorBoard's events and, if asked, to wandb.

    The files are written on the caller's thread, so a full disk is an error there.
    """

    def __init__(self, folder: RunFolder, options: Mapping[str, Any]) -> None:
        self._lines, self._began = folder.metrics, time.monotonic()
        name = f"events.out.tfevents.{time.time():.0f}.{socket.gethostname()}.{os.getpid()}"
        self._events, self._wandb = folder.path / name, None
        self._add_event(Event(wall_time=time.time(), file_version="brain.Event:2"))
        if project := options.get("wandb"):
            wandb = require("wandb", "wandb", "--wandb")
            try:
                self._wandb = wandb.init(
                    project=project,
                    name=folder.path.name,
                    dir=folder.path,
                    config=dict(options),
                    settings=wandb.Settings(console="off", quiet=True),
                )
            except wandb.Error as error:
                raise OptionError(
                    f"wandb can't start: {error} WANDB_MODE=offline logs to files."
                ) from error
            self._wandb.define_metric("*", step_metric="steps")

    def write(self, figures: Mapping[str, float | None], steps: int) -> None:
        known = {tag: value for tag, value in figures.items() if value is not None}
        seconds = time.monotonic() - self._began
        line = json_line({"steps": steps, "seconds": seconds, "time": time.time(), **known})
        append_to(self._lines, line.encode())
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in known.items()]
        self._add_event(Event(wall_time=time.time(), step=steps, summary=Summary(value=values)))
        if self._wandb:
            self._wandb.log({"steps": steps, **known})

    def close(self) -> None:
        if self._wandb:
            self._wandb.finish()

    def _add_event(self, event: Any) -> None:
        RecordWriter(record := io.BytesIO()).write(event.SerializeToString())
        append_to(self._events, record.getvalue())


def replace_file(path: Path, data: bytes) -> None:
    """Replace a file in one step, or not at all. A link to it stays, and so does its mode."""
    target = path.resolve()
    partial = target.with_name(f".{target.name}.partial")
    try:
        with partial.open("wb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            file.write(data)
        partial.replace(target)
    except OSError as error:
        raise DiskError(f"Can't write {path}: {error.strerror}.") from None
    finally:
        partial.unlink(missing_ok=True)


def append_to(path: Path, data: bytes) -> None:
    """Add all of the data to a file, or none of it."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(data)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.truncate(path, size)
        raise DiskError(f"Can't write {path}: {error.strerror}.") from None


def save_weights(weights: Mapping[str, torch.Tensor], path: Path) -> None:
    torch.save(weights, stream := io.BytesIO())
    replace_file(path, stream.getvalue())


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

    Only the folder that is resumed may hold a file with one of a run's names.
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
        if (files := folder.files()) and not (resumed and resumed.parent.samefile(folder.path)):
            remedy = "Go on with --resume" if folder.checkpoint in files else "Move that away"
            raise OptionError(
                f"{run_dir} already holds {', '.join(path.name for path in files)}, which this run "
                f"would replace. {remedy}, or choose another --run-dir."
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
