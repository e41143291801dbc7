"""The order of copies and counters, on a stream that copies only when it is waited for."""

import numpy as np
import pytest
import torch

from headrace.storage.columns import cuda
from headrace.storage.columns.device import DeviceGather
from headrace.storage.errors import DeviceError
from headrace.storage.ring.ring import Ring
from headrace.storage.schema import Field
from tests.buffers import LateStream
from tests.storage.rings import NEXT, SEEN, WIDE, counting, draw, new_ring, steps_in, table_of


@pytest.fixture(params=[False, True], ids=["plain", "compact"])
def ring(request, monkeypatch):
    monkeypatch.setattr(cuda, "Stream", LateStream)
    ring = new_ring(8, devices=("cpu",), compact=request.param)
    ring.write(counting(0, 8))
    return ring


def test_tail_moves_before_a_copy_is_queued_and_head_after_it_has_landed(ring, monkeypatch):
    queued_at_move, move = [], Ring._advance

    def note(self, counter, serial):
        queued_at_move.append(len(ring.fixed.stream.queued))
        move(self, counter, serial)

    def landing():
        counters.append((ring.tail, ring.head))

    counters, stream = [], ring.fixed.stream
    monkeypatch.setattr(Ring, "_advance", note)
    stream.run = lambda work: stream.queued.extend([work, landing])
    ring.write(counting(8, 11))
    assert queued_at_move == [0, 0]
    reads = len(ring.layout.frames)  # Of the frames to compare with, before anything changes.
    assert set(counters[reads:]) == {(3, 8)}


def test_the_source_may_be_reused_once_a_write_returns(ring):
    write = counting(8, 14)
    ring.write(write)
    for leaf in write.rows.leaves.values():
        leaf.owner[...] = -1
    assert steps_in(ring) == list(range(6, 14))


def test_these_checks_notice_a_write_that_does_not_wait(ring, monkeypatch):
    monkeypatch.setattr(ring.fixed, "finish", lambda: None)
    with pytest.raises(AssertionError):
        test_the_source_may_be_reused_once_a_write_returns(ring)


def test_a_reader_checks_tail_only_after_its_copies_have_landed(ring):
    stream = ring.fixed.stream

    def overtaken():
        del stream.wait
        copies, stream.queued = stream.queued, type(stream.queued)()
        ring.write(counting(8, 12))
        stream.queued = copies
        stream.wait()

    stream.wait = overtaken
    items = draw(ring, 64).on_host()
    assert items.ids.min() == 4
    assert (items.leaves[SEEN] == items.ids).all()
    assert (items.leaves[NEXT] == items.ids + 1).all()
    assert (items.leaves[WIDE] == items.ids[:, None]).all()


@pytest.mark.parametrize("stream", [cuda.Stream, LateStream])
def test_staging_memory_is_reused_only_after_its_transfer(stream, monkeypatch):
    monkeypatch.setattr(cuda, "Stream", stream)
    staging, schema = cuda.Staging(torch.device("cpu")), {("half",): Field((), "bfloat16")}
    summed = staging.send({("reward",): np.float32([0.5])}, {("reward",): Field((), "int32")})
    assert summed["reward",].item() == 0.5  # n-step returns of integer rewards are floats.
    half = torch.tensor([1.5, 2.5]).bfloat16()
    arrays = {("odd",): np.ones(3, bool), ("half",): half.view(torch.uint16).numpy()}
    first = staging.send(arrays, schema)
    second = staging.send({("odd",): np.zeros((2, 2))[:, 0]}, schema)
    assert first["odd",].tolist() == [True] * 3
    assert torch.equal(first["half",], half)
    assert second["odd",].tolist() == [0.0, 0.0]


class Gpu:
    """What the reader takes for a GPU. Tests let the CPU do its work."""

    type = "cuda"


def test_a_gather_over_mapped_host_memory_reads_the_packed_records(monkeypatch):
    monkeypatch.setattr(cuda, "pin_and_map", lambda segment, _: torch.from_numpy(segment.bytes))
    ring = new_ring(8)
    gather = DeviceGather.over(ring.layout, {0: ring}, torch.device("cpu"))
    ring.write(counting(0, 11))
    leaves = gather(np.array([[7, 8], [10, -1]]))
    assert leaves[SEEN].tolist() == leaves[WIDE][..., -1].tolist() == [[7, 8], [10, 0]]
    assert leaves[NEXT].tolist() == [[8, 9], [11, 0]]


def test_where_pinning_fails_the_host_gathers_unless_pinning_was_demanded(monkeypatch, caplog):
    def refuse(segment, device):
        raise DeviceError("CUDA could not pin.")

    monkeypatch.setattr(cuda, "pin_and_map", refuse)
    ring = new_ring(8)
    ring.write(counting(5, 6))
    assert draw(ring, 2, device=Gpu()).leaves[SEEN].tolist() == [5, 5]
    assert "staging buffer" in caplog.text
    (ring := new_ring(8, pin_memory=True)).write(counting(5, 6))
    with pytest.raises(DeviceError):
        draw(ring, 2, device=Gpu())


def test_a_gather_of_nothing_but_padding_gives_zeros(ring):
    leaves = table_of(ring).rings.gathers.to(None)(np.full((2, 1), -1))
    assert leaves[SEEN].tolist() == leaves[WIDE][..., -1].tolist() == [[0], [0]]
