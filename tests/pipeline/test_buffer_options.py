"""A wrong option or argument gets an error that names it."""

import pytest

import headrace as hr
from tests.buffers import buffer, numbered


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 0}, "capacity"),
        ({"capacity": 2.5}, "capacity"),
        ({"min_size": 9}, "min_size=9 is above capacity=8"),
        ({"shards": 9}, "shards=9"),
        ({"sampler": hr.Uniform}, "sampler"),
        ({"samples_per_insert": 0}, "samples_per_insert"),
        ({"seed": -1}, "seed"),
        ({"frame_stack": 0}, "frame_stack"),
        ({"compact": "yes"}, "compact"),
        ({"store_keys": "action"}, "store_keys"),
        ({"store_keys": [3]}, "store_keys"),
        ({"directory": 3}, "directory"),
        ({"directory": "rows", "pin_memory": True}, "directory"),
        ({"device": ["cpu"] * 3}, "3 devices for shards=1"),
        ({"transform": 3}, "transform"),
        ({"transform": len, "transform_factory": len}, "not both"),
        ({"runtime": "ray"}, "runtime"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(hr.OptionError, match=message):
        hr.ReplayBuffer(**{"capacity": 8, **options})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": [1]}, "batch_size"),
        ({"n_step": 3}, "needs gamma"),
        ({"gamma": 1.5}, "gamma"),
        ({"boundary": "pad"}, "sequence_length"),
        ({"sequence_length": 2, "boundary": "wrap"}, "boundary"),
        ({"sequence_length": 9}, "can never be met"),
        ({"beta": 0.5}, "Prioritized"),
        ({"timeout": -1}, "timeout"),
    ],
)
async def test_a_wrong_argument_of_sample_is_named(arguments, message):
    async with buffer(8) as replay:
        await replay.extend(numbered(0, 4))
        with pytest.raises(hr.OptionError, match=message):
            await replay.sample(**{"batch_size": 1, **arguments})


async def test_priorities_need_the_prioritized_sampler():
    with pytest.raises(hr.OptionError, match="alpha"):
        hr.Prioritized(alpha=-1)
    async with buffer(8) as replay:
        with pytest.raises(hr.OptionError, match="Prioritized"):
            await replay.update_priority([0], [1.0])
