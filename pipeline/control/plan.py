"""A pipeline's checked options, and the jobs that its collectors get."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from headrace.actors.collect.collector import Job
from headrace.actors.collect.mistakes import Warnings
from headrace.actors.collect.source import EnvSource
from headrace.actors.options import Acting, Central, PolicyRecipe, Recording, wants_context
from headrace.actors.policy import onnx
from headrace.actors.runtime.runtime import Runtime
from headrace.control import sources
from headrace.storage import checks, limits
from headrace.storage.errors import DeviceError, OptionError
from headrace.storage.shm.machine import usable_cpus
from headrace.storage.tensors import cuda


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`Pipeline`'s arguments, with a source in `envs` for each collector.

    Attributes:
        listed: Whether the user gave a list of envs.
        policy: The policy or, with `is_factory`, what makes it.
        seed: The user's, or a random one.
    """

    runtime: Runtime
    envs: list[EnvSource]
    listed: bool = False
    reset_options: Mapping[str, Any] | None
    envs_per_collector: int
    rollout_length: int
    policy: Any
    is_factory: bool
    central: Central | None
    acting: Acting
    recording: Recording
    postprocess: Callable[..., Any] | None
    buffered: bool
    seed: int
    total_steps: int | None
    random_steps: int
    max_policy_lag: int | None
    max_restarts: int
    step_timeout: float | None

    def __post_init__(self) -> None:
        checks.instance("acting", self.acting, Acting, "an hr.Acting")
        checks.instance("recording", self.recording, Recording, "an hr.Recording")
        checks.instance("reset_options", self.reset_options, (Mapping, type(None)), "a dict")
        checks.optional_callable("postprocess", self.postprocess)
        steps = self.envs_per_collector * self.rollout_length
        checks.whole("envs_per_collector * rollout_length", steps, limit=limits.ROLLOUT_STEPS)
        if self.central and self.central.actors > len(self.envs):
            raise OptionError(
                f"Central(actors={self.central.actors}) is more than the {len(self.envs)} "
                "collectors."
            )
        state = sources.state_on_host(self.acting.initial_state)
        acting = replace(self.acting, device=self._device_name(), initial_state=state)
        object.__setattr__(self, "acting", acting)
        self.runtime.check_room(
            "num_collectors", len(self.envs), "Use fewer, with more envs_per_collector."
        )

    @property
    def why_fixed(self) -> str | None:
        """Why the number of collectors can't change, if it can't."""
        if self.listed:
            return "env is a list, with one for each. Pass a factory that reads context.index."
        if self.max_policy_lag is not None:
            return "with max_policy_lag, each round has a rollout from every one. Leave it out."
        return None

    def _device_name(self) -> str:
        """A numbered card is the one that this program calls so. A cluster may have others."""
        try:
            device = cuda.resolve(given := self.acting.device, "Acting.device")
        except DeviceError:
            if not self.runtime.joins_cluster:
                raise
            return self.acting.device
        return given if given == "cuda" else cuda.name_of(device)

    @property
    def modules(self) -> list[str]:
        """What its actors will import, as far as that can be done once for all."""
        needs_torch = self.policy is not None and self.exports != "once"
        return [Job.__module__, *["headrace.actors.policy.torch_policy"] * needs_torch]

    @property
    def exports(self) -> Literal["once", "in each actor"] | None:
        """Where the policy is exported to ONNX. A factory that reads its context may vary it."""
        if self.policy is None or self.acting.compile != "onnx":
            return None
        return "in each actor" if self.is_factory and wants_context(self.policy) else "once"

    @property
    def _overlap(self) -> bool:
        """With no core to spare for the policy, halves only double the number of batches."""
        if self.central is None or self.central.overlap is not None:
            return bool(self.central and self.central.overlap)
        elsewhere = self.acting.device != "cpu" or self.runtime.joins_cluster
        return elsewhere or usable_cpus() > len(self.envs)

    def jobs(self) -> list[Job]:
        """Take copies of the user's objects, as they are now, for the actors. Blocks."""
        runtime, recipe = self.runtime, None
        if self.exports:
            onnx.require()
        if self.policy is not None:
            recipe = PolicyRecipe(
                runtime.copier(sources.on_host(self.policy), "The policy"),
                self.is_factory,
                self.acting,
                self.seed % 2**32,
                runtime.shares_process,
            )
        copiers = {env: runtime.copier(env, "The env") for env in set(self.envs)}
        job = Job(
            env=copiers[self.envs[0]],
            reset_options=runtime.copier(self.reset_options, "reset_options"),
            envs=self.envs_per_collector,
            rollout_length=self.rollout_length,
            policy=recipe,
            central=self.central is not None,
            overlap=self._overlap,
            recording=self.recording,
            postprocess=self.postprocess and runtime.copier(self.postprocess, "postprocess"),
            buffered=self.buffered,
            in_rounds=self.max_policy_lag is not None,
            shares_process=runtime.shares_process,
            warnings=Warnings(),
        )
        return [replace(job, env=copiers[env]) for env in self.envs]
