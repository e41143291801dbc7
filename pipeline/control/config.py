"""A pipeline's checked options, and the configs that its collectors get."""

import contextlib
import copy
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
import torch
from gymnasium.envs import registration

from headrace.actors.collect.collector import CollectorConfig
from headrace.actors.envs.checks import Warnings
from headrace.actors.envs.source import TAKEN, EnvSource, kind_of
from headrace.actors.envs.steering import EnvRequest
from headrace.actors.options import Acting, Central, PolicyRecipe, Recording
from headrace.actors.runtime.runtime import Runtime
from headrace.storage import checks
from headrace.storage.columns import cuda
from headrace.storage.errors import DeviceError, OptionError
from headrace.storage.shm.machine import usable_cpus


@dataclass(frozen=True, kw_only=True)
class PipelineConfig:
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
    gpu_buffer: bool
    seed: int
    total_steps: int | None
    random_steps: int
    max_policy_lag: int | None
    max_restarts: int
    step_timeout: float | None
    repeatable: bool
    env_attributes: Mapping[str, Any]

    def __post_init__(self) -> None:
        checks.instance("acting", self.acting, Acting, "an hr.Acting")
        checks.instance("recording", self.recording, Recording, "an hr.Recording")
        checks.instance("reset_options", self.reset_options, (Mapping, type(None)), "a dict")
        checks.optional_callable("postprocess", self.postprocess)
        steps = self.envs_per_collector * self.rollout_length
        checks.whole("envs_per_collector * rollout_length", steps, limit=checks.MAX_ROLLOUT_STEPS)
        if self.central and self.central.actors > len(self.envs):
            raise OptionError(
                f"Central(actors={self.central.actors}) is more than the {len(self.envs)} "
                "collectors."
            )
        for name in self.env_attributes:
            checks.instance("A key of env_attributes", name, str, "a string")
        checks.instance("repeatable", self.repeatable, bool, "True or False")
        if self.repeatable and self.central:
            raise OptionError(
                "repeatable=True needs inference='local': an inference actor batches requests in "
                "the order in which they arrive."
            )
        if self.repeatable and self.buffered and self.max_policy_lag is not None:
            raise OptionError(
                "With repeatable=True and a buffer, collecting is always one round behind. Leave "
                "max_policy_lag out."
            )
        state = state_on_host(self.acting.initial_state)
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
        if self.repeatable:
            return "with repeatable=True, each round has a rollout from every one. Leave it out."
        return None

    @property
    def in_rounds(self) -> bool:
        """Whether the collectors begin each rollout together, when the learner allows it."""
        return self.repeatable or self.max_policy_lag is not None

    @property
    def collector_device(self) -> str:
        return "cpu" if self.policy is None or self.central else self.acting.device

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
        modules = [CollectorConfig.__module__]
        if self.policy is not None:
            modules.append("headrace.actors.policy.torch_policy")
        return modules

    @property
    def _overlap(self) -> bool:
        """With no core to spare for the policy, halves only double the number of batches."""
        if self.central is None or self.central.overlap is not None:
            return bool(self.central and self.central.overlap)
        elsewhere = self.acting.device != "cpu" or self.runtime.joins_cluster
        return elsewhere or usable_cpus() > len(self.envs)

    def collector_configs(self) -> list[CollectorConfig]:
        """Take copies of the user's objects, as they are now, for the actors. Blocks."""
        runtime, recipe = self.runtime, None
        if self.policy is not None:
            recipe = PolicyRecipe(
                runtime.copier(on_host(self.policy), "The policy"),
                self.is_factory,
                self.acting,
                self.seed % 2**32,
                runtime.shares_process,
            )
        copiers = {env: runtime.copier(env, "The env") for env in set(self.envs)}
        first = CollectorConfig(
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
            gpu_buffer=self.gpu_buffer,
            in_rounds=self.max_policy_lag is not None,
            shares_process=runtime.shares_process,
            warnings=Warnings(),
            step_timeout=self.step_timeout,
            max_restarts=self.max_restarts,
            repeatable=self.repeatable,
        )
        return [replace(first, env=copiers[env]) for env in self.envs]


def env_sources(env: Any, num_collectors: int | None, kwargs: Any = None) -> list[EnvSource]:
    """One source for each collector. `kwargs` are the user's `env_kwargs`."""
    checks.instance("env_kwargs", kwargs, (Mapping, type(None)), "a dict")
    kwargs = dict(kwargs or {})
    for name in kwargs:
        checks.instance("A key of env_kwargs", name, str, "a string")
    if num_collectors is not None:
        num_collectors = checks.whole("num_collectors", num_collectors, limit=checks.MAX_COLLECTORS)
    if not isinstance(env, list | tuple):
        return [_source(env, kwargs)] * (num_collectors or 2)
    checks.whole("len(env)", len(env), 0, limit=checks.MAX_COLLECTORS)
    if not env or len(env) != (num_collectors or len(env)):
        raise OptionError(
            f"env lists {len(env)} envs, but it needs one for each collector, and "
            f"num_collectors={num_collectors}."
        )
    return [_source(one, kwargs) for one in env]


def _source(env: Any, kwargs: dict[str, Any]) -> EnvSource:
    if isinstance(env, str):  # "module:Id" is imported where it is made.
        return EnvSource(env if ":" in env else _spec(env), kwargs)
    if kind_of(env):
        if kwargs:
            raise OptionError("env_kwargs are for an id or a factory, but env is already made.")
    elif not callable(env) and not isinstance(env, registration.EnvSpec):
        raise OptionError(
            f"env must be a Gymnasium id, a factory, an env or a list, not {env!r:.80}. An env is "
            f"{TAKEN}."
        )
    return EnvSource(env, kwargs)


def _spec(name: str) -> registration.EnvSpec:
    """An id's spec, which carries to the actors an id that only this process has registered."""
    if name not in gym.registry:
        with contextlib.suppress(ImportError):
            importlib.import_module("ale_py")  # Importing it registers the Atari games.
    try:
        namespace, base, version = registration.parse_env_id(name)
        if version is None and name not in gym.registry:
            version = registration.find_highest_version(namespace, base)
        return gym.spec(registration.get_env_id(namespace, base, version))
    except gym.error.Error as error:
        atari = name.startswith("ALE/") and not any(n.startswith("ALE/") for n in gym.registry)
        hint = " Atari games need the package ale-py: install the 'atari' extra." if atari else ""
        raise OptionError(f"env={name!r} isn't registered. {error}{hint}") from None


def attribute_request(runtime: Runtime, name: str, value: Any) -> EnvRequest:
    return EnvRequest(name, runtime.copier([value], "The value"), sets=True)


def check_policy(policy: Any, factory: Any) -> None:
    checks.optional_callable("policy", policy)
    checks.optional_callable("policy_factory", factory)
    if policy is not None and factory is not None:
        raise OptionError("Pass policy or policy_factory, not both.")
    if isinstance(factory, torch.nn.Module):
        raise OptionError("policy_factory must build a policy. Pass a module as policy=.")
    if isinstance(policy, type):
        raise OptionError(f"policy is the class {policy.__name__}. Pass it as policy_factory=.")


def on_host(policy: Any) -> Any:
    """The policy, or if actors couldn't take that, a copy on the CPU with no history."""
    if not isinstance(policy, torch.nn.Module):
        return policy
    # Pruning and weight_norm keep a computed weight as an attribute, which deepcopy refuses.
    attributes = [value for module in policy.modules() for value in vars(module).values()]
    tensors = filter(torch.is_tensor, attributes)
    computed = {id(t): t.detach().to("cpu", copy=True) for t in tensors if t.grad_fn}
    if computed or not all(t.is_cpu for t in (*policy.parameters(), *policy.buffers())):
        return copy.deepcopy(policy, computed).cpu()
    return policy


def state_on_host(state: Mapping[Any, Any] | None) -> Mapping[Any, Any] | None:
    """Unpickling a CUDA tensor would start CUDA in each actor, before it is given its card."""
    if not state:
        return state
    return {key: v.detach().cpu() if torch.is_tensor(v) else v for key, v in state.items()}
