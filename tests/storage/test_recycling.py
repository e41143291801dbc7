import numpy as np
import torch

from headrace.storage.recycling import Recycler

SHAPE = (1 << 10, 1 << 9)


def address(array):
    return array.ctypes.data


def test_a_block_is_used_again_only_when_no_view_or_tensor_is_left():
    recycler = Recycler()
    first = recycler.empty(SHAPE, np.float32)
    first[:], place = 7, address(first)
    tensor = torch.from_numpy(first[3:].view(np.int32)).view(torch.float32)[0]
    del first
    second = recycler.empty(SHAPE, np.float32)
    second[:] = 8
    assert tensor.eq(7).all()
    del tensor
    filler = np.ones(SHAPE, np.float32)  # It would get the block, if that had been freed.
    assert address(recycler.empty(SHAPE, np.float32)) == place != address(filler)


def test_blocks_that_fit_no_request_do_not_pile_up():
    recycler = Recycler()
    for power in range(4):
        recycler.empty((3**power << 20,), np.uint8)
    assert len(recycler._spare) == 1
