"""Datasets and mixes where one shard of each buffer is on another Ray node."""

import pytest
import torch

import headrace as hr
from tests.cluster import two_nodes
from tests.datasets import assert_rows, episodes, loaded, save_hdf5, stored
from tests.envs import assert_consecutive

pytestmark = pytest.mark.timeout(400)


async def test_datasets_and_mixes_cross_nodes(tmp_path):
    path = save_hdf5(tmp_path / "data", arrays := episodes())
    with two_nodes():
        weighted = hr.ReplayBuffer(200, shards=2, compact=True, sampler=hr.Prioritized(alpha=1))
        async with weighted, hr.ReplayBuffer(200, shards=2, sampler=hr.Fifo()) as queue:
            for name, replay in (("weighted", weighted), ("queue", queue)):
                await replay.load(path)
                assert replay._service.client.remote == [1]
                assert min((await replay.stats()).shard_sizes) > 0
                assert_rows(await stored(replay), arrays)
                await replay.export(tmp_path / name)
                back = await loaded(tmp_path / name)
                assert_rows(back[back["observation"][:, 0].argsort(stable=True)], arrays)
            assert_consecutive(await weighted.sample(16, sequence_length=8))

            with pytest.raises(hr.StallError, match="source 1"):
                await hr.mix({weighted: 1, queue: 1}).sample(80, timeout=0.2)
            mixed = hr.mix({weighted: 30, queue: 1})
            batch = await mixed.sample(31 * 33, timeout=60)
            assert len(batch["index"][batch["source"] == 1].unique()) == 33
            firsts = batch["is_init"].float()
            await mixed.update_priority(batch["index"], firsts, batch["source"])
            assert torch.all((await weighted.sample(100))["is_init"])
