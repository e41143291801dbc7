"""A forked child is refused its parent's actors at once, harms none, and may start its own."""

import pytest

from tests.faults import outputs, program

FORKS = """
    import asyncio, os, signal, sys, warnings
    import headrace as hr

    warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about forking threads.

    class Echo:
        async def echo(self, value):
            return value

    def echo(actor, value):
        return asyncio.run(actor.call(Echo.echo, value))

    def start(runtime):
        runtime.acquire()
        return asyncio.run(runtime.spawn("agent", Echo, name="echo"))

    def refused(work):
        try:
            work()
        except hr.OptionError as error:
            return "fork" in str(error)

    def in_child(work):
        if (child := os.fork()) == 0:
            signal.alarm(100)  # A child that hangs must not outlive the test.
            work()
            sys.exit()  # With the exit hooks that it inherited.
        assert os.waitpid(child, 0)[1] == 0

    def inherit():
        assert refused(lambda: echo(actor, 1))
        if not runtime.shares_process:
            assert refused(runtime.acquire)
            assert refused(lambda: asyncio.run(runtime.spawn("agent", Echo)))
            assert refused(lambda: asyncio.run(runtime.find("echo")))
        actor.kill()
        runtime.release()
        print(echo(start(hr.Inline()), "child"))

    def own_cluster():
        with hr.Ray("local") as own:
            print(echo(start(own), "own"))
            own.release()

    runtime = hr.Ray("local") if "ray" in sys.argv else hr.Inline()
    if "ray" in sys.argv:
        import ray
        in_child(own_cluster)
    actor = start(runtime)
    in_child(inherit)
    print(echo(actor, "parent"))
    runtime.release()
    if "ray" in sys.argv:
        in_child(lambda: print(refused(runtime.acquire)))
"""


@pytest.mark.parametrize(
    ("runtime", "lines"),
    [
        ("inline", "child\nparent\n"),
        pytest.param("ray", "own\nchild\nparent\nTrue\n", marks=pytest.mark.slow),
    ],
    ids=["inline", "ray"],
)
def test_a_forked_child_uses_only_actors_of_its_own(runtime, lines):
    with program(FORKS, runtime) as parent:
        assert outputs(parent) == (lines, "")
        assert parent.returncode == 0
