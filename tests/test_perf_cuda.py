"""The benchmarks that need a GPU set up, and pass their own checks, on stand-in cards."""

from contextlib import ExitStack

import pytest
import torch

from perf.benchmark import Plan
from perf.suites import cuda
from tests.cards import cards as cards


@pytest.mark.slow
@pytest.mark.usefixtures("cards")
def test_each_contender_of_the_cuda_suite_does_its_rows_work(tmp_path, monkeypatch):
    monkeypatch.setattr(cuda, "BURST", 1)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor, raising=False)
    for row in cuda.rows(Plan("smoke", 1, 0.0, tmp_path), ExitStack()):
        for start in row.contenders.values():
            with ExitStack() as stack:
                assert start(stack)(0.0) > 0
