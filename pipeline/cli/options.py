"""Every option of the commands, declared once for the flags, `--help` and the config file.

Upper limits lie far above real runs, and refuse a slip of the keyboard before anything is built.
Nothing here imports PyTorch.
"""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta
from tyro.conf import Positional, arg

from headrace import OptionError
from headrace.storage.checks import MAX_COLLECTORS

Text = Annotated[str, Meta(pattern=r"^[^\x00]+$")]
Whole = Annotated[int, Meta(ge=0)]
Count = Annotated[int, Meta(ge=1)]
Size = Annotated[int, Meta(ge=1, le=1_000_000)]
Episodes = Annotated[int, Meta(ge=1, le=100_000)]
Positive = Annotated[float, Meta(gt=0)]


@dataclass(frozen=True)
class BufferOptions:
    """The options that only a replay buffer uses."""

    capacity: Count = 100_000
    """Rows, over all shards."""
    shards: Count = 1
    """Actors that hold the rows."""
    prioritized: bool = False
    """Sample by priority rather than uniformly."""
    alpha: Annotated[float, Meta(ge=0)] = 0.6
    """The priorities' exponent."""
    beta: Annotated[float, Meta(ge=0, le=1)] = 0.4
    """The importance weights' exponent."""
    compact: bool = False
    """Store each observation once. On for Atari."""
    frame_stack: Count = 1
    """Frames in an observation, each stored once. 4 for Atari."""
    compress: bool = False
    """Compress images and other large keys, without loss. On for Atari."""
    buffer_device: Text = "cpu"
    """Where the rows live."""
    buffer_directory: Text | None = None
    """Keep the rows in files in this folder."""


@dataclass(frozen=True)
class PipelineOptions:
    """What `run` and `serve` share."""

    config: Text | None = None
    """A TOML file of options, as in `num_collectors = 4`. Flags win over it."""
    env: Text = "CartPole-v1"
    """A Gymnasium id, or module:function that makes an env."""
    env_kwargs: Text | None = None
    """The env's arguments as JSON, such as '{"is_slippery": false}'."""
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    """Seeds the envs, the policy and sampling."""
    num_collectors: Annotated[int, Meta(ge=1, le=MAX_COLLECTORS)] = 2
    """Processes that step envs."""
    inference: Literal["local", "central"] = "local"
    """Run the policy in each collector, or batched in one actor."""
    policy_device: Text = "cpu"
    """Where the actors run the policy."""
    compile: Literal["none", "onnx", "torch"] = "none"
    """Run the actors' policy through ONNX Runtime or torch.compile."""
    autoreset: Literal["next_step", "same_step", "disabled"] | None = None
    """How a batched env resets the envs that end, if it doesn't say so itself."""
    final_fallback: Literal["previous", "reset"] | None = None
    """What to store as an episode's last observation, if a batched env doesn't give it."""
    noisy_resets: bool = False
    """Allow a batched env to observe all its envs anew when it resets some."""
    allow_nan: bool = False
    """Store the NaN and infinite values that an env gives."""
    max_restarts: Whole = 3
    """Restarts of an actor before its failure is final."""
    step_timeout: Positive = 120.0
    """Seconds until a step counts as hung."""
    run_dir: Text | None = None
    """The folder for the checkpoint and the logs. `run` makes one under runs/ by default."""
    checkpoint_interval: Positive = 300.0
    """Seconds between checkpoints."""
    resume: Text | None = None
    """Go on from this run folder, with its options."""
    json: bool = False
    """Print the result as one JSON object on standard output."""
    verbose: bool = False
    """Show Headrace's log, and tracebacks."""
    name: Text | None = None
    """The name for `headrace status` and hr.connect. `serve` needs one."""
    runtime: Literal["ray", "inline"] = "ray"
    """Run the actors on Ray, or in this process for a debugger."""
    address: Text | None = None
    """A Ray cluster to join, or 'local' to start one. By default yours, or else a local one."""

    def __post_init__(self) -> None:
        env_arguments(self.env_kwargs)
        if self.runtime == "inline" and self.address is not None:
            raise OptionError("address names a Ray cluster, which runtime 'inline' doesn't use.")

    def acting(self, base: Any) -> Any:
        """The `hr.Acting` with these options' changes."""
        compile = {"none": False, "onnx": "onnx", "torch": True}[self.compile]
        if self.compile == "torch" and isinstance(base.compile, Mapping):
            compile = base.compile
        return dataclasses.replace(base, device=self.policy_device, compile=compile)

    def recording(self, base: Any) -> Any:
        """The `hr.Recording` with these options' changes."""
        changes: dict[str, Any] = {
            "autoreset": self.autoreset,
            "final_fallback": self.final_fallback,
        }
        changes |= {"noisy_resets": self.noisy_resets, "allow_nan": self.allow_nan}
        return dataclasses.replace(base, **{k: value for k, value in changes.items() if value})


@dataclass(frozen=True)
class RunOptions(BufferOptions, PipelineOptions):
    """Train an agent. The learner's settings, such as --learning-rate, are flags too."""

    learner: Text | None = None
    """dqn, sac, td3, ppo, or module:Class of your own. By default the action space decides."""
    preset: Literal["control", "atari", "mujoco"] | None = None
    """Whose published settings are the defaults. By default the env's family decides."""
    repeatable: bool = False
    """Let one seed give the same run, bit for bit."""
    policy: Text | None = None
    """module:function that makes the network to train. By default an MLP or a CNN."""
    total_steps: Count = 500_000
    """The budget of env steps."""
    envs_per_collector: Size = 8
    """Envs in a collector. The learner may have another default, as for the next four."""
    rollout_length: Size = 32
    """Steps of each env in a rollout."""
    random_steps: Whole = 1_000
    """Steps of random actions before learning begins."""
    samples_per_insert: Positive = 8.0
    """Rows learned from for each step collected."""
    batch_size: Size = 128
    """Rows in an update."""
    target_return: float | None = None
    """Stop at this evaluation return. By default the env's threshold; inf never stops."""
    eval_episodes: Episodes = 20
    """Episodes in an evaluation."""
    eval_interval: Count | None = None
    """Steps between evaluations. By default they take up to half the time."""
    eval_max_steps: Count | None = None
    """Score only the first so many steps of each episode, for an env whose episodes may not end."""
    wandb: Text | None = None
    """Log to this Weights & Biases project too."""
    device: Text = "cpu"
    """Where the learner computes."""
    threads: Annotated[int, Meta(ge=1, le=1_024)] = 1
    """PyTorch threads of the learner."""


@dataclass(frozen=True)
class ServeOptions(BufferOptions, PipelineOptions):
    """Collect into a named buffer for other programs, or with `--env none` only hold one."""

    policy: Text | None = None
    """module:function that makes a policy that gives actions. By default they are random."""
    total_steps: Count | None = None
    """Stop collecting after so many steps, and go on serving."""
    envs_per_collector: Size = 16
    """Envs in a collector."""
    rollout_length: Size = 64
    """Steps of each env in a rollout."""
    random_steps: Whole = 0
    """Steps of random actions at the start."""
    max_policy_lag: Whole | None = None
    """Rollouts that a collector may run ahead of new weights."""
    min_size: Count = 1
    """Rows needed before the first sample."""
    samples_per_insert: Positive | None = None
    """Rows sampled for each step collected. By default there is no limit."""
    queue: bool = False
    """Hand out each row once, oldest first, as hr.Fifo() does."""
    ragged: tuple[Text, ...] = ()
    """Keys whose first axis differs from row to row. A nested one is written as next/tokens."""
    max_staleness: Whole | None = None
    """Hand out no row whose policy is more than so many versions old."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name is None:
            raise OptionError("serve needs --name: the name that learners pass to hr.connect.")
        if self.runtime == "inline":
            raise OptionError("Other programs can't attach to runtime 'inline'. Use 'ray'.")
        if self.queue and self.prioritized:
            raise OptionError("A queue hands out its rows in order, so it can't be prioritized.")


@dataclass(frozen=True)
class _TrainedOptions:
    run_dir: Positional[Annotated[str, arg(metavar="RUN_DIR")]]
    """The folder of a `headrace run`."""
    last: bool = False
    """Take the last policy, not the best."""
    json: bool = False
    """Print one JSON object."""
    verbose: bool = False
    """Show tracebacks."""


@dataclass(frozen=True)
class EvalOptions(_TrainedOptions):
    """Score a run's best policy."""

    episodes: Episodes = 20
    """Episodes to play."""
    seed: Whole | None = None
    """The same seed plays the same episodes."""
    max_steps: Count | None = None
    """Score only the first so many steps of each episode. By default the run's --eval-max-steps."""
    video: Text | None = None
    """Film the episodes to this .mp4 file."""


@dataclass(frozen=True, kw_only=True)
class ExportOptions(_TrainedOptions):
    """Write a run's best policy as a program that runs without Headrace."""

    file: Positional[Annotated[str, arg(metavar="FILE")]]
    """A .pt2 file for PyTorch, or an .onnx file."""
    overwrite: bool = False
    """Replace the file if it exists."""


@dataclass(frozen=True)
class _AttachOptions:
    name: Positional[Annotated[str, arg(metavar="NAME")]]
    """The --name of a running pipeline."""
    address: Text | None = None
    """Its Ray cluster, if that is not the local one."""
    json: bool = False
    """Print one JSON object."""


@dataclass(frozen=True)
class StatusOptions(_AttachOptions):
    """Show a running pipeline or buffer."""

    watch: bool = False
    """Keep showing it until Ctrl-C."""


@dataclass(frozen=True, kw_only=True)
class ScaleOptions(_AttachOptions):
    """Add collectors to a running pipeline, or retire some."""

    num_collectors: Positional[Annotated[Count, arg(metavar="N")]]
    """How many collectors it should have."""


@dataclass(frozen=True)
class CheckOptions:
    """Try shared memory, Ray and each GPU on this machine, and compare the rows."""

    timeout: Annotated[float, Meta(gt=0, le=86_400)] = 55.0
    """Seconds for all paths together."""
    json: bool = False
    """Print one JSON object."""
    verbose: bool = False
    """Show failures in full."""


COMMANDS: dict[str, type] = {
    "run": RunOptions,
    "eval": EvalOptions,
    "export": ExportOptions,
    "serve": ServeOptions,
    "status": StatusOptions,
    "scale": ScaleOptions,
    "check": CheckOptions,
}


def env_arguments(text: str | None) -> dict[str, Any]:
    """The keyword arguments in `env_kwargs`."""
    try:
        arguments = json.loads(text or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise OptionError(
            f"""env_kwargs must be a JSON object, as in '{{"is_slippery": false}}', not {text!r}."""
        )
    return arguments
