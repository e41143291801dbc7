"""An actor loads a whole version of the weights, or none."""

import numpy as np
import pytest

from headrace.actors.policy.weights import ROUNDS, ROUNDS_LIMIT, WeightStore
from headrace.storage.schema import Field

FIELDS = {"weight": Field((3,), "float32"), "steps": Field((), "int64")}


def started():
    store = WeightStore(FIELDS)
    assert store.publish({}) == 0
    return store


def read(home, after=-1):
    version, weights = WeightStore.open(home.address).copy(after)
    return version, {name: array.tolist() for name, array in weights.items()}


def test_a_reader_gets_only_the_keys_set_since_its_version():
    home = started()
    assert read(home) == (0, {})
    assert home.publish({"weight": np.ones(3)}) == 1
    assert home.publish({"steps": np.array(5)}) == 2
    assert read(home) == (2, {"weight": [1, 1, 1], "steps": 5})
    assert read(home, 1) == (2, {"steps": 5})
    assert read(home, 2) == (2, {})


@pytest.mark.parametrize(("publishes", "version"), [(1, 1), (2, 3)])
def test_publishing_in_the_middle_of_a_load_tears_nothing(publishes, version):
    home, loaded = started(), {}
    home.publish({"weight": np.ones(3), "steps": np.array(1)})

    def use(weights):
        interrupted = not loaded
        loaded["weight"] = weights["weight"].tolist()
        for n in range(2, 2 + publishes * interrupted):
            home.publish({"weight": np.full(3, n), "steps": np.array(n)})
        loaded["steps"] = int(weights["steps"])

    assert home.load(-1, use) == version
    assert loaded == {"weight": [version] * 3, "steps": version}


def test_a_publish_that_stops_halfway_leaves_the_old_version_whole():
    home = started()
    home.publish({"weight": np.ones(3), "steps": np.array(1)})
    with pytest.raises(ValueError, match=r"broadcast|sequence"):
        home.publish({"weight": np.zeros(3), "steps": np.zeros(2)})
    assert read(home) == (1, {"weight": [1, 1, 1], "steps": 1})
    assert home.publish({}) == 2
    assert read(home) == (2, {"weight": [1, 1, 1], "steps": 1})


def test_each_update_adds_a_round_up_to_the_limit():
    home = WeightStore({})
    home.set(ROUNDS, 1)
    home.set(ROUNDS_LIMIT, 3)
    rounds = []
    for _ in range(3):
        home.publish({})
        rounds.append(home.words[ROUNDS])
    assert rounds == [2, 3, 3]
