"""A forked child works with random numbers of its own, or is told at once that it is a fork."""

import json

import pytest

from tests.faults import outputs, program

CHILD = """
    import json, multiprocessing, sys, warnings
    import torch
    import headrace as hr
    from tests.envs import Counter

    torch.set_num_threads(1)
    fork, results = multiprocessing.get_context("fork"), {}

    def in_a_fork(name, work):
        ours, theirs = fork.Pipe()

        def run():
            try:
                theirs.send(work())
            except hr.HeadraceError as error:
                theirs.send(str(error))

        (child := fork.Process(target=run)).start()
        results[name] = ours.recv() if ours.poll(30) else "It hung."
        child.kill()
        child.join()

    class Batches(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield buffer.sample(8)["x"]
            yield next(buffer.batches(8))["x"]

    for sampler in (hr.Uniform(), hr.Prioritized(), hr.WithoutReplacement()):
        with hr.sync.ReplayBuffer(1000, sampler=sampler, seed=0, runtime=hr.Inline()) as buffer:
            buffer.extend({"x": torch.arange(1000)})
            buffer.sample(8)
            loader = torch.utils.data.DataLoader(
                Batches(), None, num_workers=2, multiprocessing_context="fork", timeout=30
            )
            batches = [*loader, *loader, buffer.sample(8)["x"]]
            results[type(sampler).__name__] = [batch.tolist() for batch in batches]

    def own_pipeline():
        with hr.sync.Pipeline(Counter, runtime=hr.Inline(), rollout_length=2) as own:
            return next(own.rollouts()).numel()

    buffer = hr.sync.ReplayBuffer(10_000, sampler=hr.Prioritized(1.0), samples_per_insert=1)
    empty = hr.sync.ReplayBuffer(10, runtime=hr.Inline())
    with empty, hr.sync.Pipeline(Counter, buffer=buffer, name="x", runtime=hr.Inline()) as pipe:
        begun = pipe.batches(4)
        rows, path = next(begun).exclude("index", "priority_weight"), sys.argv[1]
        pipe.save(path)
        for call in json.load(sys.stdin):
            in_a_fork(call, lambda: [eval(call), None][1])
        results["parent"] = [len(next(begun)) for _ in range(600)][-1], pipe.stats().state
    print(json.dumps(results))
"""
WORKING = [
    "pipe.sample(4, sequence_length=2)",
    "next(pipe.batches(4))",
    "pipe.update_priority(pipe.sample(4)['index'], torch.ones(4))",
    "pipe.update_policy({})",
    "pipe.weights()",
    "pipe.resume()",
    "buffer.extend(rows, count=False)",
    "buffer.stats()",
    "own_pipeline()",
    "begun.close()",
    "buffer.close()",
    "pipe.close()",
]
REFUSED = [
    "next(begun)",
    "pipe.stats()",
    "pipe.pause()",
    "pipe.join()",
    "next(pipe.episodes())",
    "pipe.save(path)",
    "pipe.call('observe')",
    "pipe.set_attr('length', 4)",
    "buffer.save(path)",
    "buffer.restore(path)",
    "empty.extend(rows)",
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    with program(CHILD, tmp_path_factory.mktemp("fork") / "saved") as child:
        output, errors = outputs(child, json.dumps(WORKING + REFUSED))
    assert child.returncode == 0, errors
    return json.loads(output)


@pytest.mark.parametrize("sampler", ["Uniform", "Prioritized", "WithoutReplacement"])
def test_a_data_loaders_workers_draw_other_batches_in_each_epoch(sampler, results):
    assert len(set(map(tuple, results[sampler]))) == 9


@pytest.mark.parametrize("call", WORKING)
def test_what_needs_only_shared_memory_works_in_a_fork(call, results):
    assert results[call] is None


@pytest.mark.parametrize("call", REFUSED)
def test_what_needs_the_parents_threads_names_the_fork(call, results):
    assert "fork" in str(results[call])


def test_the_parent_goes_on_whatever_its_children_closed(results):
    assert results["parent"] == [4, "running"]
