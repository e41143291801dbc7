"""Any buffer, pipeline or connection publishes and pulls one series of whole versions."""

import asyncio

import pytest
import torch
from torch import nn

import headrace as hr
from headrace.actors.replay.state import NEWEST_VERSION
from tests.collecting import small, stamping, stamps


def model(value=0.0, dtype=torch.float32):
    net = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 300)).to(dtype)
    net[1].weight = net[0].weight
    for parameter in net.parameters():
        nn.init.constant_(parameter, value)
    return net


def values(module):
    return torch.cat([each.detach().flatten() for each in module.parameters()]).unique().tolist()


def bare(**options):
    return hr.ReplayBuffer(100, runtime=hr.Inline(), **options)


@pytest.fixture(params=["opened", "called"])
def reach(request):
    """Gives a connection that opens the store, or one that calls for it as from another machine."""

    async def connect(name):
        connection = await hr.connect(name)
        if request.param == "called":
            connection._weights().close()
            connection._weights().local = False
        return connection

    return connect


async def test_versions_begin_at_zero_and_reach_a_module_of_another_type(reach):
    async with bare(name="weights") as buffer, await reach("weights") as other:
        own = model()
        assert await other.weights() == {}
        waiting = asyncio.ensure_future(other.pull_policy(own))
        assert await buffer.update_policy(model(1.5, torch.bfloat16)) == 0
        assert (await waiting, values(own)) == (0, [1.5])
        assert await other.update_policy({"0.bias": torch.full([300], 2)}) == 1
        assert await buffer.pull_policy(torch.compile(own, backend="eager"), newer_than=0) == 1
        assert values(own) == [1.5, 2]
        assert (await other.weights())["1.weight"].dtype == torch.bfloat16
        assert buffer._service.client.state.words[NEWEST_VERSION] == 1
        with pytest.raises(hr.StallError, match="publish a version after 1"):
            await other.pull_policy(own, newer_than=1, timeout=0)


async def test_a_pull_is_one_whole_version_while_two_publishers_race(reach):
    async with bare(name="race") as buffer, await reach("race") as other:
        published = {await buffer.update_policy(model()): 0}

        def publish(first):
            for value in range(first, 60, 2):
                published[hr.sync.ReplayBuffer.wrap(buffer).update_policy(model(value))] = value

        publishing = asyncio.gather(*(asyncio.to_thread(publish, first) for first in (1, 2)))
        own, pulled, version = model(), {}, -1
        while version < 59:
            version = await other.pull_policy(own, newer_than=version)
            pulled[version] = values(own)
        await publishing
    assert sorted(published) == list(range(60))
    assert pulled == {version: [published[version]] for version in pulled}


async def test_the_first_update_reads_the_module_before_it_waits():
    async with bare() as buffer:
        learner = model(1)
        publishing = asyncio.ensure_future(buffer.update_policy(learner))
        await asyncio.sleep(0)
        learner.load_state_dict(model(2).state_dict())
        await publishing
        await buffer.pull_policy(learner)
    assert values(learner) == [1]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (nn.Sequential(nn.Linear(300, 300)), "'1.weight'"),
        (nn.Sequential(*model(), nn.Linear(1, 1)), "'2.weight'"),
        (nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 3)), "Nothing was loaded"),
        (model().to("meta"), "on meta"),
        (nn.Linear(300, 300), r"lacks.*'0\.weight'.*own begin with \['weight'"),
        (nn.ReLU(), "module lacks published weights"),
        ({}, "needs a module"),
    ],
)
async def test_a_module_that_does_not_fit_is_refused(wrong, message):
    async with bare() as buffer:
        await buffer.update_policy(model(7))
        with pytest.raises(hr.HeadraceError, match=message):
            await buffer.pull_policy(wrong)


async def test_closing_ends_a_wait(reach):
    async with bare(name="closing") as buffer:
        await buffer.update_policy(model())
        other = await reach("closing")
        waiting = asyncio.ensure_future(other.pull_policy(model(), newer_than=0))
        await asyncio.sleep(0.05)
    with pytest.raises(hr.ClosedError):
        await waiting
    await other.close()


async def test_a_pipeline_its_buffer_and_their_connections_have_one_store(reach):
    buffer, own = hr.ReplayBuffer(999, name="rows"), stamping()
    async with small(policy=stamping(), buffer=buffer, name="pipe") as pipe:
        async with await reach("rows") as rows, await reach("pipe") as attached:
            for version, publisher in enumerate([pipe, buffer, rows, attached], 1):
                assert await publisher.update_policy(stamps(version)) == version
                assert buffer._service.client.state.words[NEWEST_VERSION] == version
                for puller in (pipe, buffer, rows, attached):
                    assert (await puller.pull_policy(own), values_of(own)) == (version, [version])
        while (batch := await pipe.sample(50))["policy_version"].max() < 4:
            pass
    assert torch.equal(batch["stamp"][:, 0].long(), batch["policy_version"])


def values_of(module):
    return torch.cat(list(module.state_dict().values())).unique().tolist()


async def test_a_pipeline_goes_on_from_a_buffers_own_versions_and_leaves_it_its_weights():
    async with bare() as buffer:
        await buffer.update_policy(model())
        assert await buffer.update_policy(model()) == 1
        async with small(policy=stamping(), buffer=buffer) as pipe:
            assert await buffer.pull_policy(stamping()) == 2
            assert await pipe.update_policy(stamps(3)) == 3
        assert await buffer.update_policy(stamps(4)) == 4


async def test_a_checkpoint_holds_a_buffers_weights_and_version(tmp_path):
    async with bare() as buffer:
        for value in (1, 2):
            await buffer.update_policy(model(value, torch.bfloat16))
        await buffer.extend({"x": torch.arange(3)})
        await buffer.save(tmp_path / "saved")
    saved, own = await hr.read_checkpoint(tmp_path / "saved"), model()
    assert (saved.policy_version, saved.weights["0.bias"][0], saved.size) == (1, 2, 3)
    async with bare() as buffer:
        await buffer.update_policy(stamping())
        await buffer.restore(tmp_path / "saved")
        assert (await buffer.pull_policy(own), values(own)) == (1, [2])
        assert await buffer.update_policy(own) == 2
