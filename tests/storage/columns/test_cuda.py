"""GPUs. Tests marked `cuda` need one. Those that take `device` also run on stand-in cards."""

import asyncio
import gc
import multiprocessing
import weakref

import pytest
import torch
from torch.nn.utils import prune

import headrace as hr
from headrace.control import config
from headrace.storage import allocation
from headrace.storage.columns import cuda
from headrace.storage.shm.memory import Segment
from tests.buffers import (
    assert_same,
    assert_whole,
    buffer,
    each_sampler,
    frames,
    held,
    numbered,
    numbers_in,
)
from tests.cards import cards as cards
from tests.cards import device as device
from tests.envs import Counter, assert_transitions
from tests.faults import until
from tests.storage.rings import counting, new_ring, read_and_write, steps_in

GPU = "cuda:0"
FORMS = [
    {},
    {"n_step": 3, "gamma": 0.5},
    {"sequence_length": 4},
    {"sequence_length": 4, "boundary": "pad", "n_step": 2, "gamma": 0.5},
]
needs_gpu = pytest.mark.cuda


async def assert_same_samples(plain, other, place, **options):
    data = torch.stack([frames(40, length=5 + env, env=env) for env in range(2)])
    for rows in data.split(14, 1):
        await plain.extend(rows)
        await other.extend(rows)
        for form in FORMS:
            batch = await other.sample(64, **form, **options)
            assert {str(leaf.device) for leaf in batch.values(True, True)} == {place}
            assert_same(batch, await plain.sample(64, **form))


async def test_asking_for_cuda_without_it_says_what_to_change(monkeypatch):
    monkeypatch.setattr(cuda, "available", lambda: False)
    with pytest.raises(hr.DeviceError, match=r"needs CUDA.*Pass device='cpu'"):
        hr.ReplayBuffer(8, device="cuda")
    with pytest.raises(hr.DeviceError, match=r"needs CUDA.*Leave pin_memory out"):
        hr.ReplayBuffer(8, pin_memory=True)
    with pytest.raises(hr.DeviceError, match=r"Pass Acting\.device='cpu'"):
        hr.Pipeline(Counter, acting=hr.Acting(device="cuda"), runtime=hr.Inline())
    async with buffer(8) as replay:
        with pytest.raises(hr.DeviceError, match="needs CUDA"):
            await replay.sample(1, device="cuda")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:3"}, "'cuda:3' doesn't exist. Choose cuda:0"),
        ({"device": "gpu"}, "must be 'cpu', 'cuda' or 'cuda:N'"),
        ({"device": "meta"}, "must be 'cpu', 'cuda' or 'cuda:N'"),
        ({"device": ["cpu", "cuda"], "shards": 2}, "can't mix"),
        ({"device": "cuda", "directory": "rows"}, "directory="),
    ],
)
@pytest.mark.usefixtures("cards")
def test_a_wrong_device_is_named(options, message):
    with pytest.raises(hr.HeadraceError, match=message):
        hr.ReplayBuffer(8, **options)


def test_a_failed_registration_is_an_error_at_start(cards):
    cards.refusal = 2
    with pytest.raises(hr.DeviceError, match=r"could not pin.*error 2.*pin_memory=False"):
        hr.ReplayBuffer(8, pin_memory=True)


def test_a_segment_is_registered_once_and_until_it_is_dropped(cards):
    segment = Segment.create(1 << 16)
    cuda.pin(segment)
    cuda.pin(segment)
    assert cards.registered == {segment.address: 1 << 16}
    del segment
    assert cards.registered == {}


def test_a_fork_drops_a_pinned_segment_without_calling_cuda(cards, monkeypatch):
    cuda.pin(segment := Segment.create(1))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)  # As PyTorch's is in a fork.
    del segment
    assert cards.registered


@pytest.mark.usefixtures("cards")
def test_running_out_of_gpu_memory_gives_both_sizes(monkeypatch):
    def full(*args, **kwargs):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch, "zeros", full)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2 * 10**9, 8 * 10**9))
    with pytest.raises(hr.CapacityError, match=r"9.00 GB on cuda:0.*2.00 GB free.*Lower capacity"):
        cuda.allocate(9 * 10**9, GPU)


@each_sampler
@pytest.mark.parametrize("frame_stack", [1, 4])
async def test_device_storage_samples_as_host_storage(sampler, frame_stack, device):
    options = {"shards": 2, "sampler": sampler}
    async with (
        buffer(50, **options) as plain,
        buffer(50, device=device, frame_stack=frame_stack, **options) as other,
    ):
        await assert_same_samples(plain, other, device)


@pytest.mark.parametrize(
    "options", [{}, {"pin_memory": False}, {"frame_stack": 4}], ids=["in place", "plain", "staged"]
)
async def test_host_rows_reach_the_device_unchanged(options, device):
    async with buffer(50, shards=2) as plain, buffer(50, shards=2, **options) as other:
        await assert_same_samples(plain, other, device, device=device)


@pytest.mark.parametrize("stored_there", [False, True])
async def test_prefetched_batches_are_whole_while_the_ring_is_overwritten(stored_there, device):
    async def write(first=0):
        while True:
            await replay.extend(numbered(first, first := first + 48))
            await asyncio.sleep(0.001)

    replay = buffer(64, device=device, shards=2) if stored_there else buffer(64, shards=2)
    async with replay:
        writer, batches = asyncio.ensure_future(write()), replay.batches(64, device=device)
        kept = [await anext(batches) for _ in range(30)]
        writer.cancel()
        await batches.aclose()
    for batch in kept:
        assert str(batch["n"].device) == device
        assert_whole(batch)


async def test_device_tensors_are_taken_as_rows_and_priorities(device):
    async with buffer(4, device=device, sampler=hr.Prioritized(1.0, 1.0)) as replay:
        await replay.extend(numbered(0, 2).to(device))
        await replay.update_priority((await held(replay))["index"], torch.tensor([1, 4]).to(device))
        assert (await held(replay))["priority_weight"].tolist() == [1.0, 0.25]


async def test_a_device_buffers_checkpoint_loads_on_the_host_and_back(device, tmp_path):
    async with buffer(8) as host, buffer(8, device=device, shards=2) as there:
        await there.extend(numbered(0, 8))
        await there.save(tmp_path / "saved")
        await host.restore(tmp_path / "saved")
        assert await numbers_in(host) == list(range(8))
        await host.extend(numbered(8, 12))
        await host.save(tmp_path / "saved")
        await there.restore(tmp_path / "saved")
        assert await numbers_in(there) == list(range(4, 12))


class Constant(torch.nn.Module):
    """Takes the action that its weight names, and insists on its device."""

    def __init__(self, device):
        super().__init__()
        self.device, self.choice = device, torch.nn.Parameter(torch.zeros(()))

    def forward(self, observations):
        assert str(observations.device) == str(self.choice.device) == self.device
        return self.choice.long().repeat(len(observations))


@pytest.mark.parametrize("acts_there", [False, True])
@pytest.mark.parametrize("inference", ["local", "central"])
async def test_a_pipeline_acts_and_stores_with_weights_from_the_device(
    inference, acts_there, device
):
    place = device if acts_there else "cpu"
    policy = Constant(place).to(device)
    async with hr.Pipeline(
        Counter,
        policy=policy,
        buffer=buffer(64, device=device, shards=2, samples_per_insert=1),
        acting=hr.Acting(device=place),
        inference=inference,
        envs_per_collector=2,
        rollout_length=4,
    ) as pipe:
        await pipe.sample(8, timeout=60)
        policy.choice.data.fill_(1)
        await pipe.update_policy(policy)
        async for batch in pipe.batches(32, timeout=60):
            assert_transitions(batch.cpu(), 3)
            assert torch.equal(batch["action"], batch["policy_version"])
            if batch["action"].all():
                break


@pytest.mark.parametrize("inference", ["local", "central"])
async def test_actors_make_no_context_on_a_card_that_they_do_not_use(inference, cards):
    async with hr.Pipeline(
        Counter,
        policy=Constant("cuda:1"),
        buffer=buffer(64, device="cuda:1", samples_per_insert=1),
        acting=hr.Acting(device="cuda:1"),
        inference=inference,
        envs_per_collector=2,
        rollout_length=4,
    ) as pipe:
        await pipe.sample(8, timeout=60)
        assert cards.registered  # The collectors' queues.
    assert cards.contexts == {1}


@pytest.mark.parametrize("device", ["cpu", pytest.param(GPU, marks=needs_gpu)])
def test_another_process_reads_and_writes_the_same_device_memory(device):
    ring, context = new_ring(8, devices=(device,)), multiprocessing.get_context("spawn")
    ring.write(counting(0, 8))
    ours, theirs = context.Pipe()
    arguments = ring.layout, allocation.share_ring(ring, for_pid=0), theirs
    process = context.Process(target=read_and_write, args=arguments)
    process.start()
    theirs.close()
    assert ours.recv() == (device, list(range(8)))
    process.join()
    assert steps_in(ring) == list(range(3, 11))


@needs_gpu
def test_a_gpu_sees_later_writes_to_pinned_memory_until_it_is_dropped():
    segment = Segment.create(1 << 20)
    mapped, host = cuda.pin_and_map(segment, torch.device(GPU)), torch.from_numpy(segment.bytes)
    host[:] = 2
    assert host.is_pinned()
    assert mapped.sum().item() == 2 << 20
    del segment, mapped
    gc.collect()
    assert not host.is_pinned()


@needs_gpu
def test_a_failed_registration_leaves_cuda_usable():
    segment, runtime = Segment.create(1 << 16), torch.cuda.cudart()
    runtime.cudaHostRegister(segment.address, 1 << 16, 0)
    with pytest.raises(hr.DeviceError, match="could not pin"):
        cuda.pin(segment)
    assert torch.ones(2, device=GPU).sum().item() == 2
    runtime.cudaHostUnregister(segment.address)


@needs_gpu
async def test_a_buffer_larger_than_the_card_is_an_error_with_both_sizes():
    async with buffer(1 << 20, device=GPU) as replay:
        with pytest.raises(hr.CapacityError, match=r"GB on cuda:0, which has .* free"):
            await replay.add({"large": torch.zeros(1 << 20)})


@needs_gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
async def test_shards_on_two_gpus_give_one_batch():
    async with buffer(50, shards=2) as plain, buffer(50, shards=2, device=[GPU, "cuda:1"]) as both:
        await assert_same_samples(plain, both, GPU)


@pytest.fixture
def no_garbage_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("route", [{}, {"device": "cuda:1"}], ids=["pinned", "stored there"])
@pytest.mark.usefixtures("no_garbage_collection")
async def test_closing_frees_the_cards_memory_and_unpins_at_once(route, cards, monkeypatch):
    def noting(*args):
        held.add((memory := allocate(*args)).untyped_storage())
        return memory

    held, allocate = weakref.WeakSet(), cuda.allocate
    monkeypatch.setattr(cuda, "allocate", noting)
    async with hr.Pipeline(Counter, buffer=buffer(64, shards=2, **route), total_steps=64) as pipe:
        batch = await pipe.sample(8, device="cuda:1", timeout=60)
        await pipe.update(batch["index"], {"action": batch["action"]})
        assert (len(held), bool(cards.registered)) == (len(route), True)
    await until(lambda: not (held or cards.registered))


def test_a_driver_that_cannot_start_is_named(monkeypatch):
    def start():
        raise RuntimeError("The NVIDIA driver is too old (found version 12040).\nA C++ trace")

    monkeypatch.setattr(cuda, "available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", start)
    with pytest.raises(hr.DeviceError, match=r"CUDA 13.0: The NVIDIA .*12040\)\. Pass device"):
        hr.ReplayBuffer(8, device="cuda")


def test_trying_to_pin_makes_a_context_only_on_the_buffers_card(cards):
    hr.ReplayBuffer(8, device="cuda:1", pin_memory=True)
    assert cards.contexts == {1}


async def test_a_shard_that_cannot_pin_says_so_once_for_each_collector(cards, caplog):
    cards.refusal, replay = 2, buffer(64, device="cuda:1")
    options = {"num_collectors": 1, "envs_per_collector": 1, "rollout_length": 4, "total_steps": 16}
    async with hr.Pipeline(Counter, buffer=replay, postprocess=lambda r: r[0], **options) as pipe:
        await pipe.join()
        assert_transitions((await pipe.sample(8)).cpu(), 3)
    assert caplog.text.count("unpinned memory") == 1


def test_actors_get_no_tensor_that_is_on_the_learners_card(device):
    policy = prune.identity(torch.nn.Linear(3, 1).to(device), "weight")
    acting = hr.Acting(initial_state={"hidden": torch.ones(2, device=device), "count": 0})
    plan = hr.Pipeline(Counter, policy=policy, acting=acting, runtime=hr.Inline())._service.config
    assert plan.acting.initial_state["hidden"].is_cpu
    assert config.on_host(policy).weight.is_cpu
