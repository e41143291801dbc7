"""Text, ragged and compressed keys, from `extend` to the batch and through checkpoints."""

import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack
from tensordict.nn import TensorDictModule

import headrace as hr
from headrace.actors.runtime.deadline import Deadline
from headrace.actors.transport.direct import pack, unpack
from headrace.storage import checks
from headrace.storage.columns import bytes as heap
from headrace.storage.tensordicts import as_rows
from headrace.storage.values import expected_by
from tests.buffers import (
    all_rows,
    assert_same,
    buffer,
    each_sampler,
    fill_memory,
    frames,
    rollout,
    use_device_ring,
)

FORMAT_3 = Path(__file__).parents[1] / "checkpoint/format-3.headrace"


def text_of(n):
    return ["", "pick up", "größer 🤖\0", "long " * 20_000][n // 3 % 4]


def tokens_of(n):
    return torch.arange([3, 0, 1, 9000, 40][n % 5]) + n


def rows_of(first, end):
    numbers = range(first, end)
    return {
        "n": torch.arange(first, end),
        "text": list(map(text_of, numbers)),
        "tokens": list(map(tokens_of, numbers)),
    }


def assert_right(batch):
    numbers, lengths = batch["n"].tolist(), batch["length", "tokens"]
    assert list(batch["text"]) == list(map(text_of, numbers))
    assert lengths.dtype == torch.int64
    assert lengths.tolist() == [len(tokens_of(n)) for n in numbers]
    if batch["tokens"].is_nested:
        assert all(map(torch.equal, batch["tokens"].unbind(), map(tokens_of, numbers)))
    else:
        padded = torch.nn.utils.rnn.pad_sequence(list(map(tokens_of, numbers)), batch_first=True)
        assert torch.equal(batch["tokens"], padded)


@each_sampler
@pytest.mark.parametrize("on_device", [False, True])
async def test_rows_come_back_right_while_pages_are_reused(sampler, on_device, monkeypatch):
    if on_device:
        use_device_ring(monkeypatch)
    async with buffer(30, shards=2, sampler=sampler, ragged=["tokens"]) as replay:
        for first in range(0, 400, 8):
            await replay.extend(rows_of(first, first + 8))
            assert_right(await replay.sample(16, jagged=first % 16 == 0))
        assert (await replay.stats()).nbytes < 6e6  # Over 10 MB were written.
        assert_right(await all_rows(replay))
        assert_right(await anext(replay.batches(4, jagged=True)))
        assert len(await replay.get([10**9], missing="skip")) == 0


FORMS = {
    "jagged": lambda rows: TensorDict(
        rows | {"tokens": torch.nested.nested_tensor(rows["tokens"], layout=torch.jagged)}, [6]
    ),
    "lazy": lambda rows: lazy_stack(
        [TensorDict({key: values[n] for key, values in rows.items()}) for n in range(6)]
    ),
    "lists": lambda rows: rows | {"tokens": [row.tolist() for row in rows["tokens"]]},
    "arrays": lambda rows: (
        rows | {"tokens": [t.numpy() for t in rows["tokens"]], "text": np.array(rows["text"])}
    ),
}


@pytest.mark.parametrize("form", FORMS)
async def test_every_form_of_rows_gives_the_same(form):
    async with buffer(20, ragged=["tokens"]) as replay:
        await replay.extend(FORMS[form](rows_of(0, 6)))
        await replay.add({"n": 6, "text": text_of(6), "tokens": tokens_of(6).int()})
        await replay.add({"n": 7, "text": text_of(7), "tokens": tokens_of(7).tolist()})
        batch = await all_rows(replay)
        assert batch["n"].tolist() == list(range(8))
        assert_right(batch)


async def test_a_padded_batch_is_written_on_without_its_padding():
    async with (
        buffer(20, sampler=hr.Fifo(), ragged=["tokens"]) as first,
        buffer(20, sampler=hr.Fifo(), ragged=["tokens"]) as second,
    ):
        for start in range(0, 48, 8):
            await first.extend(rows_of(start, start + 8))
            await second.extend((await first.sample(8, jagged=start == 8)).exclude("index"))
            assert_right(batch := await second.sample(8))
            assert batch["n"].tolist() == list(range(start, start + 8))


async def test_windows_have_each_steps_values_and_empty_padding():
    steps = rollout(2, 0, 6, length=3)
    steps["task"] = [[f"{env}.{t}" for t in range(6)] for env in range(2)]
    steps["next", "task"] = [[f"{env}.{t + 1}" for t in range(6)] for env in range(2)]
    members = [
        lazy_stack([step.set("points", torch.ones(t, 2).bfloat16()) for t, step in enumerate(env)])
        for env in steps
    ]
    async with buffer(20, ragged=["points"]) as replay:
        await replay.extend(lazy_stack(members))
        batch = await replay.get([1, 9], sequence_length=3, boundary="pad")
        assert batch.get("task").tolist() == [["0.1", "0.2", ""], ["1.3", "1.4", "1.5"]]
        assert batch["length", "points"].tolist() == [[1, 2, 0], [3, 4, 5]]
        assert torch.equal(batch["points"].sum(2)[..., 0], batch["length", "points"].bfloat16())
        ahead = await replay.get([0], n_step=2, gamma=0.5, keys=["next", ("length", "points")])
        assert list(ahead["next", "task"]) == ["0.2"]
        count = TensorDictModule(lambda task: torch.tensor(list(map(len, task))), ["task"], ["n"])
        assert count(await replay.sample(2))["n"].tolist() == [3, 3]
        with pytest.raises(hr.OptionError, match="jagged"):
            await replay.sample(2, sequence_length=2, jagged=True)


async def test_offsets_give_text_ragged_and_compressed_keys_their_steps():
    steps = game(6, length=3).update({"text": list(map(text_of, range(6)))})
    rows = dict(steps.items()) | {"tokens": list(map(tokens_of, range(6)))}
    async with buffer(9, ragged=["tokens"], compress=True, frame_stack=4) as replay:
        await replay.extend(rows)
        offsets = {"text": [-1, 0], "tokens": [0, 1], "observation": [-1, 0]}
        batch = await replay.get([2, 3], offsets=offsets)
    assert batch.get("text").tolist() == [["", ""], ["pick up", "pick up"]]
    assert batch["length", "tokens"].tolist() == [[1, 1], [9000, 40]]
    assert torch.equal(batch["tokens"][1, 1, :40], tokens_of(4))
    assert torch.equal(batch["observation"], steps["observation"][torch.tensor([[1, 2], [3, 3]])])


@pytest.mark.parametrize("jagged", [False, True])
async def test_rows_and_batches_survive_the_packing_for_other_machines(jagged):
    async with buffer(9, ragged=["tokens"]) as replay:
        client = replay._service.client
        rows = as_rows(rows_of(0, 12), expected=expected_by(client.config.spec, None))
        sent = pickle.loads(pickle.dumps(rows.take(np.arange(3, 12))))
        await client.write(sent, Deadline("A writer"), counted=True)
        collator = replay._collator(replay._service, jagged=jagged)
        batch = await client.get(collator.request, np.arange(9), None, Deadline("get()"))
        body, large = pack(batch)
        assert_right(collator.collate(unpack(body, map(bytes, large))))


async def test_text_that_consecutive_rows_repeat_is_stored_once():
    async with buffer(1000) as replay:
        for _ in range(100):
            await replay.extend({"task": ["x" * 100_000] * 10})
        assert (await replay.stats()).nbytes < 3e6


@pytest.mark.parametrize("jagged", [False, True])
async def test_a_mix_joins_text_and_ragged_rows(jagged):
    async with buffer(9, ragged=["tokens"]) as short, buffer(9, ragged=["tokens"]) as long:
        await short.extend(rows_of(0, 3))
        await long.extend(rows_of(3, 5))
        for share in (1, 1e-6):  # With the second, one buffer gives no row.
            assert_right(await hr.mix({short: 1, long: share}).sample(16, jagged=jagged))


async def test_a_heap_that_cannot_grow_refuses_the_write_and_loses_no_row(monkeypatch):
    async with buffer(1000, ragged=["tokens"]) as replay:
        await replay.extend(rows_of(0, 10))
        fill_memory(monkeypatch)
        with pytest.raises(hr.CapacityError, match=r"outgrown.*No row was lost.*Not enough memory"):
            await replay.extend(rows_of(10, 500))
        assert_right(batch := await all_rows(replay))
        assert len(batch) == 10


async def test_a_reader_that_is_overtaken_gives_no_torn_bytes_to_the_codec(monkeypatch):
    async with buffer(200, frame_stack=4, compress=True) as replay:
        await replay.extend(frames(20, length=20))
        rings, copy = replay._service.client.table.rings, heap._copy

        def overtaken(*arguments):
            rings.by_shard[0].clear()
            (copied := copy(*arguments)).owner[:] = 255
            return copied

        monkeypatch.setattr(heap, "_copy", overtaken)
        assert not rings.gathers.to(None)(np.arange(9))["observation",].any()


REFUSED = {
    "undeclared": ({}, {"x": [torch.ones(1), torch.ones(2)]}, "ragged="),
    "absent": ({"ragged": ["y"]}, {"x": [1]}, "ragged= needs the key 'y'"),
    "no axis": ({"ragged": ["x"]}, {"x": torch.ones(2)}, "needs an axis"),
    "items": ({"ragged": ["x"]}, {"x": [torch.ones(1, 2), torch.ones(1, 3)]}, "first axis"),
    "length": ({"ragged": ["x"]}, {"x": [[1]], "length": [1]}, "Rename"),
    "too long": ({"ragged": ["x"]}, {"x": [[1]], ("length", "x"): [2]}, "not padding"),
    "not all text": ({}, {"x": ["a", None]}, "NoneType, but only text and numbers"),
    "chat": ({}, {"x": [[{"role": "user"}]]}, "holds dict.*JSON"),
    "surrogate": ({}, {"x": ["\ud800"]}, "'x'.*Unicode"),
    "large": (
        {"ragged": ["x"]},
        {"x": [torch.zeros(1, dtype=torch.uint8).expand(checks.MAX_VALUE_BYTES + 1)]},
        "'x'.*limit of 134,217,728",
    ),
    "no image": ({"compress": {"x": "jpeg"}}, {"x": torch.ones(1, 8, 8)}, "uint8"),
    "no camera": ({"compress": {"y": "jpeg"}}, {"x": [1]}, "compress= needs the key 'y'"),
}


@pytest.mark.parametrize("case", REFUSED)
async def test_rows_that_cannot_be_stored_are_refused_and_fix_no_schema(case):
    options, rows, message = REFUSED[case]
    async with buffer(4, **options) as replay:
        with pytest.raises(hr.SchemaError, match=message):
            await replay.extend(rows)
        assert (await replay.stats()).nbytes == 0


async def test_a_later_write_of_another_length_is_told_of_ragged():
    async with buffer(4) as replay:
        await replay.extend({"x": torch.ones(1, 2, 3)})
        with pytest.raises(hr.SchemaError, match="ragged="):
            await replay.extend({"x": torch.ones(1, 5, 3)})
        with pytest.raises(hr.SchemaError, match=r"convert the data to it\.$"):
            await replay.extend({"x": torch.ones(1, 2, 4)})


async def test_only_keys_outside_the_heap_can_be_updated():
    async with buffer(4, ragged=["tokens"]) as replay:
        await replay.extend(rows_of(0, 2))
        for key in ("text", "tokens"):
            with pytest.raises(hr.SchemaError, match=f"can't rewrite '{key}'"):
                await replay.update([0, 1], {key: rows_of(2, 4)[key]})
        await replay.update([0], {"n": [5]})
        assert (await replay.get([0]))["n"].item() == 5


def game(count, **options):
    rows = frames(count, **options)
    for key in ("observation", ("next", "observation")):  # Large areas of one shade, as in a game.
        rows[key] = rows[key][..., :4, :4].repeat_interleave(16, -1).repeat_interleave(16, -2)
    return rows


@pytest.mark.parametrize("options", [{}, {"frame_stack": 4}, {"compact": True}], ids=str)
async def test_compressed_samples_equal_plain_ones(options, tmp_path):
    steps = torch.stack([game(150, length=20, env=env, padding="zero") for env in range(2)])
    async with (
        buffer(100, shards=2) as plain,
        buffer(100, shards=2, compress=True, directory=tmp_path, **options) as packed,
    ):
        for some in steps.split([1, 30, 7, 112], 1):
            for replay in (plain, packed):
                await replay.extend(some)
            for form in (
                {},
                {"n_step": 3, "gamma": 0.5},
                {"sequence_length": 5, "boundary": "pad"},
            ):
                index = (await plain.sample(16))["index"]
                assert_same(await packed.get(index, **form), await plain.get(index, **form))
    assert not list(tmp_path.iterdir())


def pictures(count, shape):
    ramp = torch.linspace(0, 100, shape[-1] * shape[-2]).view(shape[-2:])
    planes = ramp + torch.rand(count, *shape[:-2], 1, 1, generator=torch.manual_seed(0)) * 150
    return planes.to(torch.uint8)


@pytest.mark.parametrize("form", ["last", "first", "grey"])
async def test_jpeg_is_close_and_a_checkpoint_loses_no_more(form, tmp_path):
    images = pictures(300, (48, 64) if form == "grey" else (3, 48, 64))
    images = images.movedim(1, -1) if form == "last" else images
    options = {"compress": {"cameras": "jpeg"}}
    async with buffer(300, **options) as replay:
        await replay.extend({("cameras", "top"): images, "exact": images[:, 0]})
        stored = await all_rows(replay)
        await replay.save(tmp_path / "saved")
    assert 0 < (stored["cameras", "top"].float() - images).abs().mean() < 2
    assert torch.equal(stored["exact"], images[:, 0])
    for other in (options, {}, {"compress": True}):
        async with buffer(300, **other) as replay:
            await replay.restore(tmp_path / "saved")
            assert_same(await all_rows(replay), stored, but=["index"])


async def test_a_checkpoint_stays_compressed_and_restores_into_any_storage(tmp_path):
    kinds = [{}, {"frame_stack": 4}, {"compress": True}, {"compress": True, "frame_stack": 4}]
    steps, sizes = game(60, length=20), []
    for saved in kinds:
        async with buffer(60, **saved) as replay:
            await replay.extend(steps)
            expected = await all_rows(replay)
            await replay.save(path := tmp_path / str(len(sizes)))
        sizes.append(path.stat().st_size)
    for path, options in itertools.product(tmp_path.iterdir(), kinds[::3]):
        async with buffer(60, **options) as replay:
            await replay.restore(path)
            assert_same(await all_rows(replay), expected, but=["index"])
    assert sizes[3] < sizes[2] < sizes[1] < sizes[0]
    assert sizes[3] < sizes[1] / 8


async def test_text_and_ragged_rows_restore_into_other_shards(tmp_path):
    async with buffer(30, shards=2, ragged=["tokens"]) as replay, buffer(40, shards=3) as other:
        await replay.extend(rows_of(0, 50))
        await replay.save(tmp_path / "saved")
        await other.restore(tmp_path / "saved")
        await other.extend(rows_of(50, 52))  # The schema says which keys are ragged.
        assert_right(batch := await all_rows(other))
        assert sorted(batch["n"].tolist()) == list(range(20, 52))


def format_3_rows():
    """What the stored checkpoint was given, with ragged=["tokens"], frame_stack=2 and
    compress={"observation": True, "camera": "jpeg"}.
    """
    stacks = torch.arange(6).to(torch.uint8).view(6, 1, 1).expand(6, 8, 8).unfold(0, 2, 1)
    stacks = stacks.movedim(-1, 1)
    return {
        "n": torch.tensor([0, 1, 2, 7]),
        "text": list(map(text_of, (0, 1, 2, 7))),
        "tokens": list(map(tokens_of, (0, 1, 2, 7))),
        "observation": stacks[:-1],
        ("next", "observation"): stacks[1:],
        "camera": torch.full((4, 8, 8, 3), 128, dtype=torch.uint8),
    }


async def test_the_stored_checkpoint_of_format_3_opens():
    async with buffer(4) as replay:
        await replay.restore(FORMAT_3)
        assert_right(batch := await all_rows(replay))
    for key in ("n", "observation", ("next", "observation"), "camera"):
        assert torch.equal(batch[key], format_3_rows()[key])
