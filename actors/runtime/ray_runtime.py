"""The runtime that gives each actor a Ray worker process."""

import asyncio
import contextlib
import functools
import os
import secrets
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from headrace.actors.runtime import (
    fork_server,
    gpus,
    ray_connection,
    ray_host,
    ray_private,
    ray_room,
)
from headrace.actors.runtime.failure import ActorLostError
from headrace.actors.runtime.ray_calls import Receipts, deliver
from headrace.actors.runtime.ray_host import ActorCall, HeadraceActor, remote_class
from headrace.actors.runtime.runtime import Actor, Answer, Demand, OnPending, Role, Runtime
from headrace.storage import checks
from headrace.storage.errors import OptionError, WorkerError
from headrace.storage.threads import background, in_thread

T = TypeVar("T")

_NAMESPACE = "headrace"  # Another program finds a name only in the same namespace.
# For actors whose results cross machines. Ray would send one over 100 kB through both nodes' object
# stores, which takes twice as long as sending it in the call's reply.
BULKY_RESULTS = dict.fromkeys(
    ("RAY_max_direct_call_object_size", "RAY_task_rpc_inlined_bytes_limit"), str(32 << 20)
)
_RETURNING = 10.0  # Seconds for a shard to get its room back, before it goes without.
_ROOM = {"num_cpus", "memory", "resources"}  # Options that only reserve.
_PRINTING = {"collector", "evaluator", "inference"}  # The roles that run envs and policies.
_STEPPING = {"collector", "evaluator"}  # The roles that run on their process's main thread.
# Variables that Ray sets for each worker, or that would change how it joins its cluster.
_WORKERS_OWN = ("RAY_", "__RAY_", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")
_RESERVED = {"name", "namespace", "lifetime", "max_restarts", "max_concurrency", "get_if_exists"}


class _RayActor(Actor[Any]):
    def __init__(self, handle: Any, who: str) -> None:
        self._handle, self._who, self._receipts = handle, who, Receipts()
        self.marker: Path | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_receipts": Receipts()}

    async def locate(self) -> None:
        self.node, self.pid = await deliver(
            lambda _: self._handle.where.remote().future(), self._who
        )

    async def printed(self, shown: int) -> ray_host.Texts:
        texts: ray_host.Texts = await deliver(
            lambda _: self._handle.printed.remote(shown).future(), self._who
        )
        return texts

    async def _send(
        self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], *, repeatable: bool
    ) -> Answer:
        call = None if repeatable else secrets.token_bytes(12)

        def send(first: bool) -> Future[Answer]:
            request = ActorCall(call, self._receipts.take(), method, args, kwargs)
            reply: Future[Answer] = self._handle.serve.remote(request).future()
            if call and first:
                self._receipts.expect(call, reply)
            return reply

        answer: Answer = await deliver(send, self._who)
        return answer

    def kill(self) -> None:
        if ray_connection.inherited():
            return
        if self.marker:
            self.marker.unlink(missing_ok=True)
        if ray_connection.connected():
            with contextlib.suppress(ValueError):  # It belonged to a cluster that has ended.
                sys.modules["ray"].kill(self._handle)


@dataclass(frozen=True)
class Ray(Runtime):
    """Runs each actor in a Ray worker. With no cluster to join, starts a private one.

    Actors reserve no CPU or GPU unless their options say so. Headrace shuts down only a cluster
    that it started, once the last buffer or pipeline on it has closed.

    Attributes:
        address: A cluster to join. None takes the one that this process is connected to, or that
            RAY_ADDRESS or `ray start` names, or else starts one. `"local"` skips the second.
        init_options: Keyword arguments of `ray.init`, used if this process isn't connected yet.
            What actors print is shown as plain text, unless `log_to_driver` leaves that to Ray.
        collector_options: Ray's actor options, such as `num_cpus` or `resources`.
        inference_options: The same for inference actors.
        shard_options: The same for shards. A shard's rows are kept on its node.
        direct_sampling: Fetch samples from other nodes over TCP connections of their own, which
            is several times faster than through Ray. Each shard then opens a port on its node.
        wait_for_nodes: Whether an actor for which there is no room waits for a node, rather than
            raise. None waits if the cluster has an autoscaler.
    """

    address: str | None = None
    _: KW_ONLY
    init_options: Mapping[str, Any] | None = None
    collector_options: Mapping[str, Any] | None = None
    inference_options: Mapping[str, Any] | None = None
    shard_options: Mapping[str, Any] | None = None
    direct_sampling: bool = False
    wait_for_nodes: bool | None = None

    shares_process = False

    def __post_init__(self) -> None:
        checks.instance("address", self.address, (str, type(None)), "a string like 'HOST:PORT'")
        checks.instance("direct_sampling", self.direct_sampling, bool, "True or False")
        waits = self.wait_for_nodes
        checks.instance("wait_for_nodes", waits, (bool, type(None)), "True, False or None")
        for name in ("init_options", "collector_options", "inference_options", "shard_options"):
            options = getattr(self, name)
            checks.instance(name, options, (Mapping, type(None)), "a dict")
            reserved = {"address", "_temp_dir"} if name == "init_options" else _RESERVED
            if taken := sorted(reserved & set(options or ())):
                raise OptionError(f"{name} can't set {taken[0]!r}: Headrace manages it.")

    @property
    def joins_cluster(self) -> bool:
        if ray_connection.connected():
            return ray_connection.private_cluster() is None
        return self.address != "local" and bool(self.address or ray_connection.users_cluster())

    def preload(self, *modules: str) -> None:
        ray_connection.preload([HeadraceActor.__module__, *modules])

    def acquire(self) -> None:
        ray_connection.acquire(self.address, self.init_options or {})

    def release(self) -> None:
        ray_connection.release()

    def here(self) -> str:
        if not ray_connection.usable():
            raise ActorLostError("This process isn't connected to Ray. Use hr.connect(name).")
        return str(sys.modules["ray"].get_runtime_context().get_node_id())

    def nodes(self) -> list[str]:
        here, known = self.here(), sys.modules["ray"].nodes()
        if not (alive := [node for node in known if node["Alive"]]):
            cause = next((n.get("DeathReasonMessage") for n in known if n["NodeID"] == here), "")
            raise WorkerError(
                f"This program's Ray node, {here[:8]}, is lost, and no other is alive. Start the "
                f"program again. Ray says: {cause or 'nothing more'}"
            )
        workers = [node for node in alive if node["Resources"].get("CPU")] or alive
        return sorted((node["NodeID"] for node in workers), key=lambda node: (node != here, node))

    def may_wait(self, role: Role, device: str = "cpu") -> bool:
        return device != "cpu" or bool(_demand(self._given(role)))

    def sampling_host(self, node: str) -> str | None:
        nodes = sys.modules["ray"].nodes() if self.direct_sampling else ()
        return next((each["NodeManagerAddress"] for each in nodes if each["NodeID"] == node), None)

    def copier(self, value: Any, what: str) -> Callable[[], Any]:
        folder = None
        with contextlib.suppress(FileNotFoundError):  # It has been deleted.
            folder = os.getcwd()
        try:
            return functools.partial(ray_host.load_copy, cloudpickle.dumps(value), folder)
        except Exception as error:
            raise OptionError(
                f"{what} can't be pickled for the actors ({type(error).__name__}: {error}). Pass "
                "a factory that builds it, and that refers to nothing unpicklable."
            ) from error

    async def _place(
        self,
        role: Role,
        index: int,
        node: str | None,
        name: str | None,
        device: str,
        on_pending: OnPending,
    ) -> Actor[Any]:
        options = await in_thread(self._options, role, index, node, device)
        if name is not None:
            options |= {"name": name, "namespace": _NAMESPACE}
        path = [os.path.abspath(entry) for entry in sys.path]
        captures = role in _PRINTING and "log_to_driver" not in (self.init_options or {})
        variables = _drivers_variables(options) if ray_connection.private_cluster() else {}
        try:
            handle = remote_class().options(**options).remote(role, path, variables, captures)
        except (TypeError, ValueError) as error:
            raise OptionError(f"Ray refuses {role}_options: {error}") from error
        actor, given = _RayActor(handle, who := f"{role} {index}"), self._given(role)
        returning = role == "shard" and node is not None and not _ROOM.isdisjoint(given)
        try:
            if name is not None and (access := ray_connection.private_cluster()):
                actor.marker = access.marker(name)
                actor.marker.touch()
            grouped = hasattr(options["scheduling_strategy"], "placement_group")
            demand = {} if grouped else _demand(options)
            waits = self.wait_for_nodes if node is None else False  # No new node is this one.
            async with asyncio.timeout(_RETURNING if returning else None):
                await ray_room.placed(actor.locate(), who, demand, waits, on_pending)
        except BaseException as error:
            actor.kill()
            # Ray takes seconds to notice a lost node. With soft affinity it would place at random.
            chosen = getattr(options["scheduling_strategy"], "node_id", None)
            movable = chosen and node is None and "scheduling_strategy" not in given
            if movable and isinstance(error, ActorLostError) and await self._is_lost(chosen):
                return await self._place(role, index, node, name, device, on_pending)
            # Another actor has taken a dead shard's room, and its rows can't move.
            if returning and isinstance(error, OptionError | TimeoutError):
                free = replace(self, shard_options={k: given[k] for k in given.keys() - _ROOM})
                return await free._place(role, index, node, name, device, on_pending)
            raise
        if captures:  # On a loop of its own, as standard output may block.
            background("headrace-output").submit(ray_host.show(actor.printed))
        return actor

    async def _is_lost(self, node: object) -> bool:
        return node not in await in_thread(self.nodes)

    def _given(self, role: Role) -> Mapping[str, Any]:
        like = "collector" if role == "evaluator" else role
        return getattr(self, f"{like}_options", None) or {}

    def _on_gpu(
        self, role: Role, index: int, device: str, factory: Callable[[], T]
    ) -> Callable[[], T]:
        factory = super()._on_gpu(role, index, device, factory)
        if device == "cuda" and not self._given(role).get("num_gpus"):
            return functools.partial(gpus.on_own_card, index, factory)
        return factory

    def _variables(self, role: Role, device: str) -> dict[str, str]:
        """What the actor's process must find in its environment when it starts."""
        given, private = self._given(role), ray_connection.private_cluster()
        booked, cpus = bool(given.get("num_gpus")), given.get("num_cpus") or 0
        variables = gpus.variables(device, stores=role in ("owner", "shard"), booked=booked)
        if not private and role in ("shard", *_STEPPING):
            variables |= BULKY_RESULTS
        if private and (cpus > 1 or booked or device != "cpu"):
            # With a variable it is no fork, whose libraries would have read their settings.
            variables["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", str(int(cpus) or 1))
        if role in _STEPPING:
            jobs = sys.modules["ray"].get_runtime_context().runtime_env
            if private and not (variables or jobs or given.get("runtime_env")):
                variables[fork_server.FORKABLE] = "1"
            variables |= ray_private.setup_variables(ray_host.use_main_thread)
        return variables

    def _options(self, role: Role, index: int, node: str | None, device: str) -> dict[str, Any]:
        given = self._given(role)
        options = {"num_cpus": 0, "max_concurrency": 100_000, "enable_task_events": False, **given}
        booked = bool(given.get("num_gpus"))
        if variables := self._variables(role, device):
            runtime_env = options["runtime_env"] = dict(options.get("runtime_env") or {})
            runtime_env["env_vars"] = variables | dict(runtime_env.get("env_vars", {}))
        nodes = gpus.places(self.nodes(), device)
        if node is None and (
            _demand(options) or {"label_selector", "accelerator_type"} & set(given)
        ):
            if device != "cpu" and not booked and "scheduling_strategy" not in given:
                with_cards = {"ray.io/node-id": f"in({','.join(sorted(set(nodes)))})"}
                options["label_selector"] = with_cards | dict(given.get("label_selector", {}))
            options.setdefault("scheduling_strategy", "SPREAD")
        elif node is not None or "scheduling_strategy" not in options:
            strategies = sys.modules["ray"].util.scheduling_strategies
            chosen = node or nodes[index % len(nodes)]
            options["scheduling_strategy"] = strategies.NodeAffinitySchedulingStrategy(
                chosen, False
            )
        return options

    async def find(self, name: str) -> Actor[Any] | None:
        if ray_connection.usable():
            with contextlib.suppress(ValueError, ActorLostError):
                handle = await in_thread(sys.modules["ray"].get_actor, name, _NAMESPACE)
                actor = _RayActor(handle, repr(name))
                await actor.locate()
                return actor
        return None


def _drivers_variables(options: Mapping[str, Any]) -> dict[str, str]:
    """This process's environment as it is now, which may have changed since the cluster began."""
    jobs = sys.modules["ray"].get_runtime_context().runtime_env.get("env_vars", {})
    chosen = {*jobs, *(options.get("runtime_env") or {}).get("env_vars", ())}
    return {
        name: value
        for name, value in os.environ.items()
        if name not in chosen and not name.startswith(_WORKERS_OWN)
    }


def _demand(options: Mapping[str, Any]) -> Demand:
    named = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
    demand = {resource: options.get(option) for resource, option in named.items()}
    return {k: v for k, v in {**demand, **(options.get("resources") or {})}.items() if v}
