import numpy as np
import pytest

import headrace as hr
from headrace.learners import atari


def play(name, **arguments):
    """Random steps of one short game and a little more, and the episodes that were scored."""
    limit = {"max_num_frames_per_episode": 1_600, "img_height": 8, "img_width": 8}
    with hr.sync.Pipeline(
        lambda: atari.make(name, 1, limit | arguments),
        num_collectors=1,
        rollout_length=420,
        total_steps=420,
        runtime=hr.Inline(),
    ) as pipe:
        (rows,) = next(pipe.rollouts())
        return rows["next"], list(pipe.episodes())


@pytest.mark.parametrize(
    ("name", "lives_end_episodes"), [("ALE/MsPacman-v5", False), ("MsPacmanNoFrameskip-v4", True)]
)
def test_rewards_are_clipped_and_a_score_is_a_whole_games(name, lives_end_episodes):
    clipped, (game,) = play(name)
    raw, _ = play(name, reward_clipping=False)
    assert clipped["reward"].max() == 1
    assert game.episode_return == raw["reward"][: game.length].sum() > clipped["reward"].sum()
    assert (clipped["done"].sum() > 1) == lives_end_episodes


def test_the_id_chooses_the_protocol(monkeypatch):
    import ale_py

    made, interface = [], ale_py.ALEVectorInterface
    monkeypatch.setattr(ale_py, "ALEVectorInterface", lambda **o: made.append(o) or interface(**o))
    for name in ("ale_py:ALE/Pong-v5", "PongNoFrameskip-v4"):
        assert atari.is_atari(name)
        assert atari.make(name, 1, {}).single_observation_space.shape == (4, 84, 84)
    keys = "repeat_action_probability", "noop_max", "use_fire_reset", "frame_skip"
    assert [[o[key] for key in keys] for o in made] == [[0.25, 0, False, 4], [0, 30, True, 4]]


@pytest.mark.parametrize(
    ("arguments", "shape"), [({"obs_type": "ram"}, (1, 128)), ({"difficulty": 1}, (1, 4, 84, 84))]
)
def test_what_the_vector_env_lacks_is_played_on_single_envs(arguments, shape):
    envs = atari.make("PongNoFrameskip-v4", 1, arguments)
    frame = envs.reset(seed=0)[1]["episode_frame_number"]
    observations, *_, info = envs.step(np.zeros(1, int))
    assert (observations.shape, info["episode_frame_number"]) == (shape, frame + 4)
