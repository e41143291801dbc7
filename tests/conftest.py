import os

import pytest
import torch
from hypothesis import settings

import headrace as hr

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
# No test, nor a program that it starts, may join a cluster that runs on this machine.
os.environ["RAY_ADDRESS"] = "local"


@pytest.fixture(scope="module")
def ray_runtime():
    """A private cluster for one test file. It listens on loopback and contacts nothing."""
    with hr.Ray(address="local") as runtime:
        yield runtime


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU and a CUDA build"))
