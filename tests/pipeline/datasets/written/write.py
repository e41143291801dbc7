"""Writes the datasets beside it with their own libraries, and what LeRobot samples from its one.

It needs lerobot 0.4.4 and imitation 1.0.1, which the tests don't:

    python write.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import torch
from imitation.data import serialize, types
from lerobot.datasets.lerobot_dataset import LeRobotDataset

FPS, LENGTHS = 10, (7, 4, 9, 2)
TASKS = ("pick up the cube", "pose la tasse à gauche")
OFFSETS = {"observation.images.top": [-1, 0], "observation.state": [-2, 0], "action": range(4)}
FEATURES = {
    "observation.images.top": ("video", (64, 96, 3)),
    "observation.images.wrist": ("image", (8, 12, 3)),
    "observation.state": ("float32", (2,)),
    "observation.touch": ("float32", (2, 3)),
    "action": ("float32", (2,)),
    "next.reward": ("float32", (1,)),
    "next.done": ("bool", (1,)),
}


def frame(episode, step):
    top = np.full((64, 96, 3), (40 * episode, 25 * step, 128), np.uint8)
    top[:32, 8 * step : 8 * step + 16] = 255
    return {
        "observation.images.top": top,
        "observation.images.wrist": np.full((8, 12, 3), (episode, step, 7), np.uint8),
        "observation.state": np.float32([episode, step]),
        "observation.touch": np.float32(np.arange(6).reshape(2, 3) + step),
        "action": np.float32([step, -episode]),
        "next.reward": np.float32([step / 2]),
        "next.done": np.array([episode != 2 and step >= LENGTHS[episode] - 2]),
        "task": TASKS[episode % 2],
    }


def write_lerobot(root):
    features = {
        name: {
            "dtype": dtype,
            "shape": shape,
            "names": ["height", "width", "channels"] if len(shape) == 3 else None,
        }
        for name, (dtype, shape) in FEATURES.items()
    }
    dataset = LeRobotDataset.create("local/arm", FPS, features, root)
    for episode, length in enumerate(LENGTHS):
        if episode == 2:  # A second recording starts new files.
            dataset.finalize()
            dataset = LeRobotDataset("local/arm", root)
        for step in range(length):
            dataset.add_frame(frame(episode, step))
        dataset.save_episode()
    dataset.finalize()


def write_samples(root, path):
    deltas = {name: [step / FPS for step in steps] for name, steps in OFFSETS.items()}
    dataset = LeRobotDataset("local/arm", root, delta_timestamps=deltas, video_backend="pyav")
    batch = torch.utils.data.default_collate([dataset[row] for row in range(len(dataset))])
    for name in dataset.meta.camera_keys:
        batch[name] = (batch[name] * 255).round().byte()
    np.savez_compressed(path, **{name: np.asarray(values) for name, values in batch.items()})


def write_imitation(path):
    episodes = [
        types.TrajectoryWithRew(
            obs=np.float32([(episode, step) for step in range(length + 1)]),
            acts=np.arange(length) % 2,
            infos=None,
            terminal=True,
            rews=np.arange(length) + 0.5,
        )
        for episode, length in enumerate((5, 8, 1, 8, 3, 8))
    ]
    serialize.save(path, episodes)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    write_imitation(folder / "imitation")
    write_lerobot(folder / "lerobot")
    write_samples(folder / "lerobot", folder / "lerobot-samples.npz")
