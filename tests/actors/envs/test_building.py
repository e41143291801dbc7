import threading
import time

import gymnasium as gym

import headrace as hr
from headrace.actors.envs import env_set


async def test_inline_collectors_never_run_their_factories_at_once():
    inside, most = [], []

    def make():
        inside.append(None)
        time.sleep(0.02)  # Lets the other threads in, if they may.
        most.append(len(inside))
        inside.pop()
        return gym.make("CartPole-v1")

    async with hr.Pipeline(make, num_collectors=3, envs_per_collector=2, runtime=hr.Inline()):
        assert most == [1] * 6


def test_a_factory_that_hangs_loses_its_turn(monkeypatch):
    monkeypatch.setattr(env_set, "LONGEST_TURN", 0.05)
    built = threading.Event()

    def build():
        with env_set._turn_to_build():
            built.set()

    with env_set._turn_to_build():
        threading.Thread(target=build, daemon=True).start()
        assert built.wait(60)
