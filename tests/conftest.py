import contextlib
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

# Files and tests that count as marked `slow`: they start programs of their own, or kill actors.
SLOW = {
    "test_cluster.py",
    "test_users_cluster.py",
    "test_a_killed_driver_leaves_no_process_memory_or_folder",
    "test_a_learner_whose_owner_is_killed_gets_closed_error_and_goes_on",
    "test_a_shortfall_is_reported_with_what_was_asked_and_what_is_free",
    "test_actors_that_are_killed_or_stopped_lose_and_repeat_no_row",
    "test_an_env_that_ends_its_process_is_restarted_and_then_named",
    "test_an_option_that_ray_does_not_know_is_named",
    "test_cartpole_is_solved_with_one_object_on_stdout_and_no_noise",
    "test_connecting_leaves_the_callers_process_as_it_was",
    "test_ctrl_c_closes_every_slow_env_and_leaves_nothing",
    "test_other_programs_learn_and_publish_and_may_exit_or_be_killed",
    "test_sigterm_saves_a_users_run_and_it_resumes",
    "test_the_smoke_run_writes_a_table_a_chart_and_pyperf_json",
    "test_two_cpus_run_four_collectors_and_two_shards",
    "test_two_learners_and_status_attach_to_a_served_pipeline",
}

_shared_cluster = contextlib.ExitStack()


@pytest.fixture(scope="module")
def ray_runtime():
    """A private cluster, which contacts nothing. Tests that ask for it run in a row, on one."""
    _shared_cluster.enter_context(hr.Ray("local"))
    with hr.Ray("local") as runtime:
        yield runtime


def _on_ray(item):
    return "ray_runtime" in getattr(item, "fixturenames", ())


def pytest_runtest_teardown(nextitem):
    if not _on_ray(nextitem):
        _shared_cluster.close()


@pytest.hookimpl(tryfirst=True)  # Before -m and xdist read the marks.
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not _on_ray(item))
    for item in items:
        item.add_marker(pytest.mark.xdist_group("ray" if _on_ray(item) else item.path.stem))
        if SLOW & {item.path.name, item.originalname}:
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU and a CUDA build"))
