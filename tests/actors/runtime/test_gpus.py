"""Ray's scheduling on a cluster whose last node declares two GPUs. None is needed for that."""

import contextlib
import os

import pytest

import headrace as hr
from headrace.actors.runtime import gpus, ray_connection
from tests.buffers import numbered
from tests.cards import stand_in_for_cuda
from tests.cluster import two_nodes

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def gpu_node():
    with two_nodes() as nodes:
        with ray_connection.settings({"CUDA_VISIBLE_DEVICES": "4,6"}):  # As Slurm would set it.
            node = nodes.add_node(num_cpus=1, num_gpus=2, object_store_memory=100 << 20)
        yield node.node_id


@contextlib.asynccontextmanager
async def probes(runtime, role, device, count=1):
    """Yields the node and the environment of each of `count` actors, which live meanwhile."""

    class Probe:
        async def environment(self):
            return dict(os.environ)

    async with runtime:
        actors = [await runtime.spawn(role, Probe, index=n, device=device) for n in range(count)]
        try:
            yield [(actor.node, await actor.call(Probe.environment)) for actor in actors]
        finally:
            for actor in actors:
                actor.kill()


@contextlib.contextmanager
def learner_with_every_gpu():
    ray = ray_connection.import_ray()
    learner = ray.remote(num_gpus=2, num_cpus=0)(type("Learner", (), {})).remote()
    try:
        ray.get(learner.__ray_ready__.remote(), timeout=60)
        yield
    finally:
        ray.kill(learner)


async def test_inference_actors_take_turns_on_the_cards_and_keep_no_learner_out(gpu_node):
    async with probes(hr.Ray(), "inference", "cuda", 2) as found:
        assert [node for node, _ in found] == [gpu_node] * 2
        assert [seen["CUDA_VISIBLE_DEVICES"] for _, seen in found] == ["4", "6"]
        with learner_with_every_gpu():
            pass


@pytest.mark.usefixtures("gpu_node")
def test_an_actor_that_asks_for_a_gpu_is_left_to_ray():
    runtime = hr.Ray(inference_options={"num_gpus": 1})
    options = runtime._options("inference", 0, None, "cuda")
    assert options["num_gpus"] == 1
    assert not {"runtime_env", "label_selector"} & options.keys()
    assert runtime._on_gpu("inference", 0, "cuda", dict).func is gpus.on_card


async def test_shards_go_where_their_card_is_and_get_an_allocator_that_can_share(gpu_node):
    runtime = hr.Ray(shard_options={"num_cpus": 0.1})  # So that Ray chooses the node.
    async with probes(runtime, "shard", "cuda:1", 2) as found:
        for node, seen in found:
            assert (node, seen["CUDA_VISIBLE_DEVICES"]) == (gpu_node, "4,6")
            assert seen["PYTORCH_ALLOC_CONF"] == "expandable_segments:False"
            assert seen["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:False"


async def test_a_gpu_buffer_starts_while_a_learner_has_booked_every_card(gpu_node, monkeypatch):
    with monkeypatch.context() as patch:
        stand_in_for_cuda(patch)
        replay = hr.ReplayBuffer(8, device="cuda:1")
    with learner_with_every_gpu():
        async with replay:
            assert replay._service.client.directory.places[0].node == gpu_node
            with pytest.raises(hr.DeviceError, match=r"can't see .*cuda:1 .*`ray start`"):
                await replay.extend(numbered(0, 2))
