"""Rows that are on a GPU stay there, and every call gives what it gives on the host."""

import io

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack

import headrace as hr
from headrace.storage.columns import device as device_ring
from headrace.storage.sample.batch import Batch, join
from headrace.storage.schema import DTYPES
from tests.buffers import (
    all_rows,
    assert_same,
    assert_whole,
    bits,
    buffer,
    frames,
    numbered,
    rollout,
)
from tests.cards import cards as cards
from tests.cards import device as device

FORMS = {
    "dense": lambda data: data,
    "transposed": lambda data: data.transpose(0, 1).contiguous().transpose(0, 1),
    "envs": lambda data: lazy_stack([env.clone() for env in data.unbind(0)], 0),
    "time": lambda data: lazy_stack([step.clone() for step in data.unbind(1)], 1),
    "nested": lambda data: lazy_stack([lazy_stack(list(t.unbind(0))) for t in data.unbind(1)], 1),
}
LAYOUTS = [{}, {"shards": 2, "frame_stack": 4}]


def to(data, device):
    return data.apply(lambda leaf: leaf.to(device))


def pixels(steps):
    return torch.stack([frames(steps, length=5 + env, env=env) for env in range(2)])


@pytest.mark.parametrize("options", LAYOUTS, ids=["plain", "compact shards"])
@pytest.mark.parametrize("form", FORMS)
async def test_tensors_on_a_card_are_stored_as_those_on_the_host(form, options, device):
    async with buffer(14, **options) as host, buffer(14, device=device, **options) as there:
        for rows in pixels(9).split(3, 1):  # The last crosses the ring's end.
            await host.extend(rows)
            await there.extend(FORMS[form](to(rows, device)))
        assert_same(await all_rows(there), await all_rows(host))


@pytest.mark.parametrize("options", LAYOUTS, ids=["plain", "compact shards"])
@pytest.mark.parametrize("form", ["dense", "time"])
async def test_extend_moves_no_row_through_the_host(form, options, cards):
    data = pixels(8)
    written = FORMS[form](to(data, "cuda:1"))
    async with buffer(32, device="cuda:1", **options) as replay:
        cards.bytes.clear()
        await replay.extend(written)
    assert cards.bytes.total() < data.bytes() / 10  # Flags, ids, positions and frames' hashes.


async def test_a_lazy_stack_goes_into_the_ring_in_one_operation_for_each_key(cards):
    lazy = lazy_stack(list(to(numbered(0, 24), "cuda:1").view(4, 6).unbind(1)), 1)
    async with buffer(64, device="cuda:1") as replay:
        await replay.extend(lazy)
        cards.operations.clear()
        await replay.extend(lazy)
        assert cards.operations == ["stack", "stack"]


@pytest.mark.parametrize("count", [8, 9000], ids=["at once", "in a thread, in several records"])
async def test_update_moves_no_row_through_the_host(count, cards):
    new = to(numbered(count, 2 * count), "cuda:1")
    async with buffer(count, shards=2, device="cuda:1", sampler=hr.Prioritized()) as replay:
        await replay.extend(numbered(0, count))
        index = (await all_rows(replay))["index"]
        index[0] = -1  # So that the update is cut down to the others.
        cards.bytes.clear()
        await replay.update(index, new)
        await replay.update_priority(index[1:], new["n"][1:])
        assert cards.bytes.total() < new.bytes() / 4
        assert_same(await replay.get(index[1:]), new[1:], but=["index"])


async def test_keys_may_come_from_the_host_another_card_a_graph_or_a_narrower_type(cards):
    data = numbered(0, 6, half=torch.arange(6.0), graph=torch.arange(6.0))
    given = {
        "n": data["n"],
        "deep": {"wide": data["deep", "wide"].to("cuda:0")},
        "half": data["half"].half().to("cuda:1"),
        "graph": data["graph"].to("cuda:1").requires_grad_() * 1,
    }
    async with buffer(6, device="cuda:1") as replay:
        await replay.extend(data.apply(torch.zeros_like))
        await replay.extend(given)
        assert_same(rows := await all_rows(replay), data, but=["index"])
        await replay.update(rows["index"].flip(0), given)
        assert_same((await all_rows(replay))[[5, 4, 3, 2, 1, 0]], data, but=["index"])


async def test_a_first_call_in_inference_mode_spoils_no_later_one(device):
    async with buffer(4, device=device) as replay:
        for first, mode in ((0, torch.inference_mode), (4, torch.enable_grad)):
            with mode():
                await replay.extend(to(numbered(0, 4), device))
                index = (await all_rows(replay))["index"]
                await replay.update(index, to(new := numbered(first, first + 4), device))
                assert_same(await replay.get(index), new, but=["index"])


async def test_every_type_is_stored_selected_and_joined_on_a_card(device):
    raw = torch.arange(4 * 48, dtype=torch.uint8).view(4, 48)
    data = {
        name: (raw % 2 if name == "bool" else raw).view(getattr(torch, name)) for name in DTYPES
    }
    data = TensorDict({**data, "empty": torch.zeros(4, 0)}, [4])
    async with buffer(4, device=device) as replay:
        await replay.extend(to(data, device))
        assert_same(rows := await all_rows(replay), data, but=["index"])
    torch.cuda.synchronize(device)
    items = Batch(np.arange(4), None, {(key,): leaf for key, leaf in rows.items()})
    halves = [items.select(np.array(places)) for places in ([3, 1], [0, 2])]
    for key, leaf in join(halves, np.array([3, 1, 0, 2])).leaves.items():
        assert (leaf.dtype, bits(leaf)) == (rows[key].dtype, bits(rows[key]))


def test_frames_with_one_hash_are_shared_only_if_their_bytes_are_equal(monkeypatch):
    monkeypatch.setattr(device_ring, "_hashes", lambda frames: np.zeros(len(frames)))
    labels = device_ring._labels(torch.tensor([[1, 2], [1, 3], [1, 2], [2, 1]]))
    assert labels.tolist() == [0, 1, 0, 3]


@pytest.mark.parametrize("form", [{}, {"sequence_length": 4, "boundary": "pad"}])
@pytest.mark.parametrize("frame_stack", [1, 4])
async def test_a_sample_takes_the_same_operations_for_any_number_of_shards(
    form, frame_stack, cards
):
    counted, data = [], torch.stack([frames(6, length=3, env=env) for env in range(4)])
    for shards in (1, 2, 4):
        async with buffer(32, shards=shards, device="cuda:1", frame_stack=frame_stack) as replay:
            await replay.extend(data)
            assert all((await replay.stats()).shard_sizes)
            cards.operations.clear()
            batch = await replay.sample(64, **form)
            counted.append(list(cards.operations))
    assert counted[0] == counted[1] == counted[2]
    if not form and frame_stack == 1:  # The positions go, each key is gathered, `index` goes.
        stored = len(list(batch.keys(True, True))) - 1
        assert counted[0] == ["to", *["index_select"] * stored, "to"]


@pytest.mark.parametrize("route", ["in place", "staged", "stored there"])
async def test_a_batchs_keys_share_no_storage(route, device):
    options = {"in place": {}, "staged": {"pin_memory": False}, "stored there": {"device": device}}
    async with buffer(16, sampler=hr.Prioritized(), **options[route]) as replay:
        await replay.extend(rollout(2, 0, 8))
        batch = await replay.sample(4, device=device, n_step=2, gamma=0.5)
    weight = torch.ones(1, device=device, requires_grad=True)
    loss = (weight * batch["discount"]).sum()
    batch["priority_weight"].mul_(2)
    loss.backward()
    leaves = list(batch.values(True, True))
    assert len({leaf.untyped_storage().data_ptr() for leaf in leaves}) == len(leaves)
    torch.save(leaves, io.BytesIO())


@pytest.mark.parametrize("route", [{}, {"pin_memory": False}, {"device": "cuda:1"}])
async def test_a_default_device_moves_nothing_that_belongs_on_the_host(route, cards):
    with torch.device("meta"):  # As `set_default_device`, where any such tensor would have no data.
        async with buffer(4, **route) as replay:
            await replay.extend({"n": [1, 1], "x": np.ones(2)})
            assert (await replay.sample(2, device="cuda:1"))["n"].tolist() == [1, 1]


async def goals(replay):
    data = rollout(2, 0, 12, length=4, truncate=True)
    for level in (data, data["next"]):
        seen = level["observation"].float()
        level["observation"] = {"achieved_goal": seen, "desired_goal": seen * 0}
    await replay.extend(data)
    future = hr.Hindsight(lambda achieved, desired, _: (achieved == desired).all(-1) - 1.0)
    return await replay.sample(16, future=future)


async def rewritten(replay):
    batch = await replay.sample(3, sequence_length=3, boundary="pad")
    new = {"action": batch["observation"][..., 2] + 5}
    await replay.update(batch["index"], new, boundary="pad", mask=batch["collector", "mask"])
    return await all_rows(replay)


async def got(replay):
    return await replay.get((await replay.sample(8))["index"], n_step=2, gamma=0.5)


async def mixed(replay):
    async with buffer(8) as demos:
        await demos.extend(rollout(1, 0, 8))
        return await hr.mix({replay: 0.5, demos: 0.5}).sample(8)


async def exported_and_loaded(replay):
    await replay.export("rows-v0")
    await replay.clear()
    await replay.load("rows-v0")
    return (await all_rows(replay)).exclude(("collector", "traj_ids"))


CALLS = {
    "get": ({}, got),
    "update": ({}, rewritten),
    "episodes": ({}, lambda replay: replay.sample(4, sequence_length=6, boundary="episode")),
    "Future": ({}, lambda replay: replay.sample(8, future=hr.Future(["observation"]))),
    "Hindsight": ({}, goals),
    "Fifo": ({"sampler": hr.Fifo()}, lambda r: r.sample(4, sequence_length=3, boundary="pad")),
    "Recent": ({"sampler": hr.Recent(6)}, lambda replay: replay.sample(8)),
    "mix": ({}, mixed),
    "load and export": ({}, exported_and_loaded),
}


async def result_of(call, folder, monkeypatch, **placing):
    folder.mkdir()
    monkeypatch.chdir(folder)
    async with buffer(48, shards=2, **CALLS[call][0], **placing) as replay:
        if call != "Hindsight":
            await replay.extend(rollout(2, 0, 12, length=4))
        return await CALLS[call][1](replay)


@pytest.mark.parametrize("call", CALLS)
async def test_each_replay_call_gives_on_cards_what_it_gives_on_the_host(
    call, device, tmp_path, monkeypatch
):
    places = [device, f"cuda:{min(1, torch.cuda.device_count() - 1) - int(device[-1])}"]
    there = await result_of(call, tmp_path / "there", monkeypatch, device=places)
    assert {str(leaf.device) for leaf in there.values(True, True)} == {device}
    assert_same(there, await result_of(call, tmp_path / "host", monkeypatch))


@pytest.mark.parametrize("prefetch", [None, 0, 2])
async def test_batches_are_kept_for_the_stream_that_the_learner_computes_on(prefetch, cards):
    async with buffer(8, device="cuda:1") as replay:
        await replay.extend(numbered(0, 8))
        with torch.cuda.stream(own := torch.cuda.Stream("cuda:1")):
            batches = replay.batches(4, prefetch=prefetch)
            for _ in range(8):
                assert_whole(batch := await anext(batches))
                assert {leaf.untyped_storage().used_on for leaf in batch.values(True, True)} == {
                    own
                }
            await batches.aclose()


@pytest.mark.parametrize("route", [{}, {"pin_memory": False}, {"device": "cuda:1"}])
async def test_sampling_stays_clear_of_another_threads_graph_capture(route, cards):
    async with buffer(8, shards=2, **route) as replay:
        await replay.extend(rollout(2, 0, 4))
        cards.capturing = True
        await replay.sample(4, device="cuda:1", n_step=2, gamma=0.5)
        with pytest.raises(AssertionError, match="broke a graph capture"):  # The mode is put back.
            torch.ones(1, device="cuda:1")


@pytest.mark.cuda
async def test_a_graph_is_captured_while_batches_are_prefetched():
    async with buffer(64, device="cuda:0") as replay:
        await replay.extend(numbered(0, 64))
        batches, total = replay.batches(8, prefetch=2), torch.zeros((), device="cuda:0")
        await anext(batches)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            total += 1
            kept = [await anext(batches) for _ in range(8)]
        await batches.aclose()
    graph.replay()
    assert total.item() == 1
    assert_whole(torch.cat(kept))
