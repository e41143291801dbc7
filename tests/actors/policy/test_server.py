"""How inference actors batch the collectors' requests."""

import threading

import torch
from tensordict.nn import TensorDictModule

import headrace as hr
from tests.collecting import collect, parity, small
from tests.envs import Counter, assert_transitions


def batch_sizes():
    """A policy that reports the size of its batch and the thread that ran it."""

    def act(seen):
        facts = torch.tensor([len(seen), threading.get_native_id()])
        return parity(seen), facts.expand(len(seen), 2)

    return TensorDictModule(act, ["observation"], ["action", "batch"])


async def test_central_batches_join_collectors_up_to_max_batch():
    central = hr.Central(max_batch=2, max_wait=0.5)
    rollout = await collect(
        policy=batch_sizes(), inference=central, num_collectors=4, envs_per_collector=1, rounds=3
    )
    assert rollout["batch"][..., 0].max() == 2
    central = hr.Central(max_batch=1, max_wait=0, overlap=True)
    rollout = await collect(policy=batch_sizes(), inference=central, envs_per_collector=4)
    assert (rollout["batch"][..., 0] == 2).all()  # Half of a collector's envs, never split.
    central = hr.Central(max_batch=1, overlap=False)
    rollout = await collect(policy=batch_sizes(), inference=central, envs_per_collector=4)
    assert (rollout["batch"][..., 0] == 4).all()


async def test_inference_actors_share_the_collectors():
    rollout = await collect(policy=batch_sizes(), inference=hr.Central(actors=2), num_collectors=4)
    assert rollout["batch"][..., 1].unique(return_counts=True)[1].tolist() == [32, 32]
    assert torch.equal(rollout["action"], rollout["observation"][..., 2] % 2)


async def test_a_stuck_env_holds_up_no_other_collector():
    released = threading.Event()

    class Stuck(Counter):
        def step(self, action):
            released.wait()
            return super().step(action)

    async with small([Stuck, Counter], policy=parity, inference="central") as pipe:
        try:
            stream = pipe.rollouts()
            for _ in range(10):
                assert_transitions(await anext(stream), 3)
        finally:
            released.set()
