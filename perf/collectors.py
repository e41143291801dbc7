"""Each library collecting a task into a buffer, and the bare loop that bounds them all.

All of them stand still between their turns, so that one's values never hold another's work.
"""

import asyncio
import multiprocessing
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import cache, partial
from typing import Any

import gymnasium as gym
import numpy as np
import psutil
import ray
import torch
import uvloop
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule

import headrace as hr
from headrace.actors.policy.onnx_export import import_onnxruntime, quietly
from headrace.actors.runtime.ray_host import keep_freed_memory
from perf.benchmark import Measure, Unavailable, check, require
from perf.buffers import start_torchrl
from perf.envs import ROLLOUT, Task
from perf.timing import at_once, per_call, per_step, reach, wait


def check_actions(task: Task, batch: TensorDictBase) -> None:
    """Stored steps must hold the policy's action, and an observation that it changed."""
    observation = batch["observation"]
    with torch.no_grad():
        wanted = task.policy()(observation)
    agree = torch.isclose(batch["action"].reshape(wanted.shape).float(), wanted.float(), atol=1e-4)
    # A near tie can fall the other way in a batch of another size.
    check(agree.float().mean() > 0.95, "stored actions are not the policy's")
    check(not torch.equal(observation, batch["next", "observation"]), "the envs did not move")


Act = Callable[[np.ndarray], np.ndarray]


def _eager(task: Task, observations: np.ndarray) -> Act:
    policy, inputs = task.policy(), torch.from_numpy(observations)
    return lambda seen: policy(inputs if seen is observations else torch.from_numpy(seen)).numpy()


@cache
def _exported(make_net: Callable[[], torch.nn.Module], shape: tuple, dtype: np.dtype) -> bytes:
    torch.manual_seed(0)
    example = torch.from_numpy(np.zeros(shape, dtype))
    with quietly():
        program = torch.onnx.export(make_net().eval(), (example,), verbose=False)
    return program.model_proto.SerializeToString()


def _onnx(model: bytes, observations: np.ndarray) -> Act:
    """ONNX Runtime at its best: the weights are constants, and the arrays are bound."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    [given], [taken] = session.get_inputs(), session.get_outputs()
    [actions], binding = session.run(None, {given.name: observations}), session.io_binding()
    binding.bind_cpu_input(given.name, observations)
    binding.bind_ortvalue_output(taken.name, onnxruntime.OrtValue.ortvalue_from_numpy(actions))

    def act(seen: np.ndarray) -> np.ndarray:
        if seen is not observations:
            observations[...] = seen
        session.run_with_iobinding(binding)
        return actions

    return act


def _bare_rollout(
    task: Task, index: int, back_end: Callable[[np.ndarray], Act]
) -> Callable[[], None]:
    envs = [task.make_env() for _ in range(task.envs)]
    first = np.stack([env.reset(seed=index * task.envs + i)[0] for i, env in enumerate(envs)])
    observations = first.astype(np.float32) if first.dtype == np.float64 else first
    act = back_end(observations)

    def rollout() -> None:
        for _ in range(ROLLOUT):
            actions = act(observations)
            for i, env in enumerate(envs):
                observation, _, terminated, truncated, _ = env.step(actions[i])
                observations[i] = env.reset()[0] if terminated or truncated else observation

    return rollout


def _bare_native_rollout(
    task: Task, index: int, back_end: Callable[[np.ndarray], Act]
) -> Callable[[], None]:
    env = task.make_env()
    observations, _ = env.reset()
    act = back_end(observations.copy())

    def rollout() -> None:
        nonlocal observations
        for _ in range(ROLLOUT):
            observations = env.step(act(observations))[0]

    return rollout


def _bare_worker(back_end: Callable[[np.ndarray], Act], task: Task, index: int, steps: Any) -> None:
    keep_freed_memory()  # As Headrace's actors do, or they could beat their own limit.
    rollout = (_bare_native_rollout if task.native else _bare_rollout)(task, index, back_end)
    with torch.inference_mode():
        while True:
            rollout()
            steps[index] += task.envs * ROLLOUT


def bare(task: Task, stack: ExitStack) -> Measure:
    """Processes that step the envs with the policy and store nothing."""
    return _bare(task, partial(_bare_worker, partial(_eager, task)), stack)


def _free_worker(task: Task, index: int, steps: Any) -> None:
    async def run(seed: int) -> None:
        env = task.make_env()
        await env.reset(seed=seed)
        while True:
            if any((await env.step(0))[2:4]):
                await env.reset()
            steps[index] += 1

    async def run_all() -> None:
        await asyncio.gather(*(run(index * task.envs + n) for n in range(task.envs)))

    uvloop.run(run_all())


def free(task: Task, stack: ExitStack) -> Measure:
    """The own rate of `async def` envs: each steps as soon as it can, with no policy."""
    return _bare(task, _free_worker, stack)


def bare_onnx(task: Task, stack: ExitStack) -> Measure:
    import_onnxruntime()
    require("onnxruntime", "onnxscript")
    with closing(task.make_env()) as env:
        seen = env.reset()[0]
    shape = seen.shape if task.native else (task.envs, *seen.shape)
    back_end = partial(_onnx, _exported(task.make_net, shape, seen.dtype))
    return _bare(task, partial(_bare_worker, back_end), stack)


def headrace_onnx(task: Task, stack: ExitStack, **options: Any) -> Measure:
    import_onnxruntime()
    require("onnxruntime", "onnxscript")
    return headrace(task, stack, acting=hr.Acting(compile="onnx"), **options)


def _bare(task: Task, work: Callable[[Task, int, Any], None], stack: ExitStack) -> Measure:
    steps = multiprocessing.RawArray("q", task.collectors)
    workers = []
    for index in range(task.collectors):
        worker = multiprocessing.Process(target=work, args=(task, index, steps), daemon=True)
        worker.start()
        stack.callback(worker.join)
        stack.callback(worker.kill)
        workers.append(psutil.Process(worker.pid))
    reach(lambda: min(steps), 1)

    @contextmanager
    def stopped() -> Iterator[None]:
        for worker in workers:
            worker.suspend()
        yield
        for worker in workers:
            worker.resume()

    return per_step(_in_turns(stopped, stack), lambda: sum(steps), task.period)


def _in_turns(
    paused: Callable[[], AbstractContextManager[object]], stack: ExitStack
) -> Callable[[], AbstractContextManager[None]]:
    """Pauses a collector now, and returns a context in which it runs."""
    pause = stack.enter_context(ExitStack())
    pause.enter_context(paused())

    @contextmanager
    def running() -> Iterator[None]:
        pause.close()
        try:
            yield
        finally:
            pause.enter_context(paused())

    return running


def start_pipeline(task: Task, stack: ExitStack, **options: Any) -> "hr.Pipeline":
    defaults = {
        "buffer": hr.ReplayBuffer(task.capacity),
        "policy": task.policy(),
        "num_collectors": task.collectors,
        "envs_per_collector": task.envs,
        "rollout_length": ROLLOUT,
    }
    pipeline = hr.Pipeline(task.make_env, **defaults | options)
    wait(pipeline.start())
    stack.callback(lambda: wait(pipeline.close()))
    return pipeline


def headrace(task: Task, stack: ExitStack, **options: Any) -> Measure:
    pipeline = start_pipeline(task, stack, **options)

    def stored() -> int:
        return at_once(pipeline.buffer.stats()).inserted

    @contextmanager
    def paused() -> Iterator[None]:
        wait(pipeline.pause())
        yield
        wait(pipeline.resume())

    wait(pipeline.sample(1))
    reach(stored, task.period)
    running = _in_turns(paused, stack)
    check_actions(task, wait(pipeline.sample(128)))
    return per_step(running, stored, task.period)


def torchrl_env(task: Task, single: bool = False) -> Any:
    """One wrapper around a Gymnasium vector env is far faster than TorchRL's own batched envs."""
    from torchrl.envs import GymWrapper

    if single:
        env = task.make_env()
    else:
        same_step = gym.vector.AutoresetMode.SAME_STEP
        env = gym.vector.SyncVectorEnv([task.make_env] * task.envs, autoreset_mode=same_step)
    return GymWrapper(env, categorical_action_encoding=True)


def torchrl_policy(task: Task) -> TensorDictModule:
    return TensorDictModule(task.policy(), in_keys=["observation"], out_keys=["action"])


def _torchrl_buffer(task: Task, where: str, stack: ExitStack) -> Any:
    nbytes = task.capacity * task.row_bytes
    return start_torchrl(stack, where, task.capacity, nbytes=nbytes, ndim=2, batch_size=128)


def torchrl_processes(task: Task, stack: ExitStack) -> Measure:
    """Collectors that run free and write to a shared buffer themselves."""
    if task.native:
        raise Unavailable("its wrapper refuses vector envs that reset on the next step")
    buffer = _torchrl_buffer(task, "shared", stack)
    from torchrl.collectors import MultiAsyncCollector

    collector = MultiAsyncCollector(
        [partial(torchrl_env, task)] * task.collectors,
        torchrl_policy(task),
        frames_per_batch=task.envs * ROLLOUT,
        replay_buffer=buffer,
        num_threads=1,
        num_sub_threads=1,
    )
    stack.callback(collector.async_shutdown)
    # A storage of two dimensions counts time steps.
    return _torchrl_turns(
        task, collector, lambda: buffer.write_count * task.envs, task.period, stack
    )


def torchrl_ray(task: Task, stack: ExitStack) -> Measure:
    """The driver stores the rollouts, which is faster than either transport of the Ray buffer."""
    buffer = _torchrl_buffer(task, "local", stack)
    from torchrl.collectors.distributed import RayCollector

    collector = RayCollector(
        [partial(torchrl_env, task)] * task.collectors,
        torchrl_policy(task),
        frames_per_batch=task.envs * ROLLOUT,
        total_frames=10**12,
        remote_configs={"num_cpus": 0},
        # No weights change in these rows, so it needs no transport for them.
        weight_sync_schemes={},
    )
    stack.callback(collector.shutdown)
    rollouts = iter(collector)

    def store_period() -> None:
        for _ in range(task.collectors):
            buffer.extend(next(rollouts))

    def stand_still() -> None:
        ray.get([actor.__ray_ready__.remote() for actor in collector.remote_collectors])

    def measure(seconds: float) -> float:
        store_period()
        value = per_call(store_period)(seconds) / task.period
        stand_still()
        return value

    with warnings.catch_warnings(action="ignore"):
        store_period()
    stand_still()
    check_actions(task, buffer.sample())
    return measure


def torchrl_central(task: Task, backend: str, stack: ExitStack) -> Measure:
    """Envs in threads or in a process a collector, and one policy server that batches for them.

    Its other set-up, a process for each env, is slower where the envs outnumber the cores.
    """
    buffer = start_torchrl(stack, "local", task.capacity, batch_size=128)
    from torchrl.collectors import AsyncBatchedCollector

    collector = AsyncBatchedCollector(
        [partial(torchrl_env, task, single=True)] * (task.collectors * task.envs),
        policy=torchrl_policy(task),
        frames_per_batch=256,
        replay_buffer=buffer,
        env_backend=backend,
        envs_per_worker=1 if backend == "threading" else task.envs,
        min_batch_size=task.envs,
        transport="driver",
    )
    stack.callback(collector.shutdown)
    return _torchrl_turns(task, collector, lambda: buffer.write_count, 256, stack)


def _torchrl_turns(
    task: Task, collector: Any, stored: Callable[[], int], period: int, stack: ExitStack
) -> Measure:
    collector.start()
    reach(stored, period)
    running = _in_turns(collector.pause, stack)
    check_actions(task, collector.replay_buffer.sample())
    return per_step(running, stored, period)
