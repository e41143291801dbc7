"""Filming an env. The actor encodes the video, and the caller, maybe elsewhere, writes the file."""

import contextlib
import inspect
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from headrace.actors.envs import steering
from headrace.actors.envs.layers import attribute, every_layer
from headrace.actors.envs.spaces import on_host
from headrace.storage.errors import OptionError
from headrace.storage.extras import require

# Each suffix's codec and pixel format.
FORMATS = {
    ".mp4": ("libx264", "yuv420p"),
    ".webm": ("libvpx-vp9", "yuv420p"),
    ".gif": ("gif", "rgb8"),
}
_MODE = "rgb_array"
_RENDER = steering.EnvRequest("render", lambda: ((), {}), sets=False)


def import_ffmpeg() -> Any:
    return require("imageio_ffmpeg", "video", "video=")


def _cannot_render(cause: object) -> OptionError:
    return OptionError(
        f"video= needs an env whose render() returns an RGB image, but {cause}. Pass as env= a "
        f"factory that builds it with render_mode={_MODE!r}."
    )


class Video(contextlib.ExitStack):
    """Frames are encoded as they come. Use it in a `with` block, which deletes its files."""

    def __init__(self, suffix: str) -> None:
        super().__init__()
        self._suffix = suffix
        self._shape: tuple[int, ...] | None = None

    def film(self, env: Any) -> None:
        """Take the next frames from `env`, or from the first env in it."""
        self._env = env
        for layer in every_layer(env):
            passed_on = isinstance(inspect.getattr_static(layer, "render_mode", None), property)
            modes = (attribute(layer, "metadata") or {}).get("render_modes", ())
            if _MODE in modes and not passed_on:
                layer.render_mode = _MODE

    def add_frame(self, envs: int) -> None:
        """`envs` is how many the env holds."""
        try:
            frame = steering.call_each(_RENDER, [self._env], envs)[0]
        except (AttributeError, NotImplementedError) as error:
            raise _cannot_render(f"it raised {error!r}") from error
        except Exception as error:
            if "mujoco" in sys.modules:
                error.add_note(
                    "With no display, MuJoCo needs MUJOCO_GL=egl or osmesa, and that library."
                )
            raise
        frame = np.asarray(on_host(frame))
        frame = frame[0] if frame.ndim == 4 else frame
        if frame.ndim != 3 or frame.shape[2] not in (3, 4) or frame.dtype != np.uint8:
            given = f"{frame.dtype} {list(frame.shape)}" if frame.ndim else f"{frame.item()!r:.40}"
            raise _cannot_render(f"it returned {given}")
        if self._shape is None:
            self._open(frame.shape)
        if frame.shape != self._shape:
            raise _cannot_render(f"its size changed from {self._shape} to {frame.shape}")
        self._writer.send(np.ascontiguousarray(frame[..., :3]))

    def _open(self, shape: tuple[int, ...]) -> None:
        folder = self.enter_context(tempfile.TemporaryDirectory(prefix="headrace-"))
        self._shape, self._file = shape, Path(folder, f"video{self._suffix}")
        codec, pixels = FORMATS[self._suffix]
        self._writer = import_ffmpeg().write_frames(
            str(self._file),
            (shape[1], shape[0]),
            fps=(attribute(self._env, "metadata") or {}).get("render_fps") or 30,
            codec=codec,
            pix_fmt_out=pixels,
            macro_block_size=1,
            ffmpeg_log_level="error",
            output_params=["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2"],  # yuv420p needs even sizes.
        )
        self.callback(self._writer.close)
        self._writer.send(None)

    def encoded(self) -> bytes:
        self._writer.close()
        return self._file.read_bytes()
