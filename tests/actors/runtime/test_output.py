"""What an env or a policy prints on Ray reaches the user as it was printed."""

import asyncio
import contextlib
import io
import os
import sys
import time

import pytest

import headrace as hr
from tests.faults import outputs, program, until


def talker():
    class Talker:  # Local, so that it is pickled whole, and its actor imports no test.
        async def say(self, text):
            print(text)
            print("warned", file=sys.stderr)

        async def say_from_c(self):
            os.write(1, b"native \xff\n")

        async def hang(self):
            print("stuck")
            time.sleep(600)

    return Talker


Talker = talker()


async def test_an_actors_text_is_shown_whole_even_while_it_hangs(ray_runtime, capsys):
    actor, shown = await ray_runtime.spawn("collector", Talker), io.StringIO()
    text = "[bold]é[/red] " * 200_000
    with contextlib.redirect_stdout(shown):
        await actor.call(Talker.say, text)
        await actor.call(Talker.say_from_c)
        hanging = asyncio.ensure_future(actor.call(Talker.hang))
        await until(lambda: shown.getvalue().endswith("stuck\n"))
        actor.kill()
        with pytest.raises(hr.WorkerError):
            await hanging
    assert shown.getvalue() == f"{text}\nnative \ufffd\nstuck\n"
    assert capsys.readouterr() == ("", "warned\n")


async def test_an_envs_prints_are_shown_from_its_first_to_its_last(ray_runtime, capsys):
    def make():
        import gymnasium as gym

        class Chatty(gym.Wrapper):
            def step(self, action):
                print("step")
                return super().step(action)

            def close(self):
                print("closed")

        print("made")
        return Chatty(gym.make("CartPole-v1"))

    options = {"envs_per_collector": 1, "total_steps": 8, "rollout_length": 8}
    async with hr.Pipeline([make], runtime=ray_runtime, **options) as pipe:
        assert len([rollout async for rollout in pipe.rollouts()]) == 1
    assert capsys.readouterr() == ("made\n" + "step\n" * 8 + "closed\n", "")


@pytest.mark.slow
def test_ray_says_nothing_of_actors_that_die():
    source = """
        import asyncio, contextlib, os
        import headrace as hr

        class Doomed:
            async def die(self):
                os._exit(1)

        async def kill_one(runtime):
            with contextlib.suppress(hr.WorkerError):
                await (await runtime.spawn("collector", Doomed)).call(Doomed.die)

        async def main():
            async with hr.Ray("local") as runtime:
                await asyncio.gather(*(kill_one(runtime) for _ in range(3)))
                await kill_one(runtime)

        asyncio.run(main())
    """
    with program(source) as owner:
        assert outputs(owner) == ("", "")
