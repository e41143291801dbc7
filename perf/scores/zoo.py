"""RL Baselines3 Zoo 2.9's settings, under Stable-Baselines3's names."""

from typing import Any

_WIDE = {"policy_kwargs": {"net_arch": [256, 256]}}

ZOO: dict[str, dict[str, Any]] = {
    "dqn_cartpole": dict(
        _WIDE,
        learning_rate=2.3e-3,
        batch_size=64,
        buffer_size=100_000,
        learning_starts=1_000,
        gamma=0.99,
        target_update_interval=10,
        train_freq=256,
        gradient_steps=128,
        exploration_fraction=0.16,
        exploration_final_eps=0.04,
    ),
    "dqn_acrobot": dict(
        _WIDE,
        learning_rate=6.3e-4,
        batch_size=128,
        buffer_size=50_000,
        learning_starts=0,
        gamma=0.99,
        target_update_interval=250,
        train_freq=4,
        gradient_steps=-1,
        exploration_fraction=0.12,
        exploration_final_eps=0.1,
    ),
    "dqn_mountaincar": dict(
        _WIDE,
        learning_rate=4e-3,
        batch_size=128,
        buffer_size=10_000,
        learning_starts=1_000,
        gamma=0.98,
        target_update_interval=600,
        train_freq=16,
        gradient_steps=8,
        exploration_fraction=0.2,
        exploration_final_eps=0.07,
    ),
    "sac_pendulum": {"learning_rate": 1e-3},
    "ppo_cartpole": {
        "n_envs": 8,
        "n_steps": 32,
        "batch_size": 256,
        "gae_lambda": 0.8,
        "gamma": 0.98,
        "n_epochs": 20,
        "ent_coef": 0.0,
        "learning_rate": "1e-3, annealed",
        "clip_range": "0.2, annealed",
    },
}
