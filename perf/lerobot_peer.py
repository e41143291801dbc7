"""LeRobot's side of the `robots` suite. It runs in an environment of its own, without Headrace.

    python lerobot_peer.py write FOLDER FRAMES
    python lerobot_peer.py sample FOLDER BACKEND WORKERS BATCH

`sample` answers each line of input, a number of seconds, with the seconds that a batch took.
"""

import os
import sys
import time
from pathlib import Path

import numpy as np

FPS, EPISODE = 30, 150
HEIGHT, WIDTH = 480, 640
CAMERAS = ("observation.images.top", "observation.images.wrist")
OFFSETS = {**dict.fromkeys(CAMERAS, (-1, 0)), "observation.state": (-1, 0), "action": range(16)}
MARK = 32  # The side of the grey square whose brightness tells a frame's step.


def scene(random: np.random.Generator) -> np.ndarray:
    """A texture with detail at several scales, larger than a frame, for a camera to pan over."""
    from PIL import Image

    size, layers = (WIDTH + EPISODE, HEIGHT + EPISODE), []
    for cells, weight in ((6, 0.6), (40, 0.3), (250, 0.1)):
        coarse = Image.fromarray(random.integers(256, size=(cells, cells, 3), dtype=np.uint8))
        layers.append(weight * np.asarray(coarse.resize(size, Image.Resampling.BICUBIC)))
    return sum(layers).astype(np.uint8)


def write(folder: str, frames: str) -> None:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    camera = {
        "dtype": "video",
        "shape": (HEIGHT, WIDTH, 3),
        "names": ["height", "width", "channels"],
    }
    joints = {"dtype": "float32", "shape": (14,), "names": None}
    features = {**dict.fromkeys(CAMERAS, camera), "observation.state": joints, "action": joints}
    dataset = LeRobotDataset.create(
        "local/arm", FPS, features, Path(folder), image_writer_threads=2
    )
    random = np.random.default_rng(0)
    for first in range(0, int(frames), EPISODE):
        scenes = {name: scene(random) for name in CAMERAS}
        for step in range(min(EPISODE, int(frames) - first)):
            frame = {
                n: s[step : step + HEIGHT, step : step + WIDTH].copy() for n, s in scenes.items()
            }
            for image in frame.values():
                image[:MARK, :MARK] = mark_of(step)
            values = np.full(14, step, np.float32)
            dataset.add_frame(
                frame | {"observation.state": values, "action": values, "task": "stack"}
            )
        dataset.save_episode()
    dataset.finalize()


def mark_of(step):
    return 32 + 24 * (step % 8)


def is_right(images: np.ndarray, states: np.ndarray, actions: np.ndarray) -> bool:
    """Whether a batch has consecutive steps. Its `images` have channels last, from 0 to 255."""
    steps = states[..., 0]
    marks = images[:, :, 4 : MARK - 4, 4 : MARK - 4].mean((2, 3, 4))
    return bool(
        images.shape[1:] == (2, HEIGHT, WIDTH, 3)
        and (abs(marks - mark_of(steps)) < 8).all()
        and (steps[:, 0] == np.maximum(steps[:, 1] - 1, 0)).all()
        and (actions[..., 0] == np.minimum(steps[:, 1:] + np.arange(16), actions[:, -1:, 0])).all()
    )


def sample(folder: str, backend: str, workers: str, batch: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What the libraries print is no answer.
    import torch
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    torch.set_num_threads(1)
    deltas = {name: [step / FPS for step in steps] for name, steps in OFFSETS.items()}
    dataset = LeRobotDataset("local/arm", folder, delta_timestamps=deltas, video_backend=backend)
    # A pass is short, and ends before its value is given, so no worker runs in another's turn.
    count = 4 * max(int(workers), 1)
    loader = torch.utils.data.DataLoader(
        dataset,
        int(batch),
        sampler=torch.utils.data.RandomSampler(dataset, True, count * int(batch)),
        num_workers=int(workers),
        persistent_workers=int(workers) > 0,
    )
    for drawn in loader:
        for camera in CAMERAS:
            images = drawn[camera].movedim(2, -1).numpy() * 255
            assert is_right(images, drawn["observation.state"].numpy(), drawn["action"].numpy())
    print("ready", file=answers)
    for seconds in sys.stdin:
        start, batches = time.perf_counter(), 0
        while not batches or time.perf_counter() - start < float(seconds):
            batches += sum(1 for _ in loader)
        print((time.perf_counter() - start) / batches, file=answers)


if __name__ == "__main__":
    {"write": write, "sample": sample}[sys.argv[1]](*sys.argv[2:])
