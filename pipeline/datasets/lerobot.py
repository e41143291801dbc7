"""LeRobot v3: Parquet files of steps and a video for each camera, with many episodes in a file.

One Parquet file is held at a time. Videos are decoded in order, since a seek costs several frames.
"""

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from headrace.datasets.dataset import (
    Dataset,
    LoadOptions,
    Span,
    check_outcomes_are_known,
    choose_arrays,
    choose_split,
)
from headrace.datasets.files import Images, LazyArrays, SavedArray, from_arrow
from headrace.storage.errors import DatasetError
from headrace.storage.extras import require
from headrace.storage.schema import DTYPES, Array, Field, Key

INFO = "meta/info.json"
_BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_SEEK_BEYOND = 2.0  # Seconds of video that are quicker to seek past than to decode.


def describe(root: Path, options: LoadOptions, stack: contextlib.ExitStack) -> Dataset:
    info = json.loads((root / INFO).read_bytes())
    if not str(version := info.get("codebase_version")).startswith("v3."):
        raise DatasetError(
            f"it is in LeRobot's format {version}, and only v3 is read. Convert v2.1 with "
            "python -m lerobot.datasets.v30.convert_dataset_v21_to_v30."
        )
    features = info["features"]
    available = [*features, "task"]
    names = choose_arrays(available, _usual_names(available), _spelled_out(options.keys, available))
    if options.wants_next:
        check_outcomes_are_known(names, options)
    reader = _LeRobotFiles(root, info, stack)
    episodes = reader.episodes()
    if options.split is not None:
        start, stop = map(int, choose_split(info.get("splits", {}), options.split).split(":"))
        episodes = episodes[start:stop]
    if not episodes:
        raise DatasetError("it has no episodes.")
    cameras = [name for name in names.values() if name in reader.cameras]
    for episode in episodes:  # A missing file is named now, and not after hours of decoding.
        for camera in (None, *cameras):
            reader.path(episode, camera)

    def spans() -> Iterator[Span]:
        for episode in episodes:
            arrays = LazyArrays(available, functools.partial(reader.array, episode))
            yield Span(arrays, f"episode {episode['episode_index']}: ")

    return Dataset(
        "LeRobot",
        sum(episode["length"] for episode in episodes),
        next(spans()).arrays,
        names,
        spans,
        declared={
            name: Field(tuple(feature["shape"]), feature["dtype"])
            for name, feature in features.items()
            if feature["dtype"] in DTYPES and name not in _BOOKKEEPING
        },
        lasting=["next.done"],
        for_imitation=True,
    )


def _usual_names(names: list[str]) -> dict[str, Key]:
    """Dots nest. A key can't be a tensor and a group, so `action.x` beside `action` stays flat."""

    def key(name: str) -> Key:
        return (
            (name,) if any(name.startswith(f"{other}.") for other in names) else (*name.split("."),)
        )

    return {name: key(name) for name in names if name not in _BOOKKEEPING}


def _spelled_out(keys: Mapping[str, Key | None], names: list[str]) -> dict[str, Key | None]:
    """The caller's `keys`, with each group, such as `observation.images`, as its members."""
    spelled: dict[str, Key | None] = {}
    for group, key in sorted(keys.items()):  # A group comes before its members, so they win.
        members = [] if group in names else [n for n in names if n.startswith(f"{group}.")]
        for name in members or [group]:
            spelled[name] = key and key + tuple(name.removeprefix(group).split(".")[1:])
    return spelled


class _LeRobotFiles:
    """Opens an episode's arrays. An episode is its row of `meta/episodes`."""

    def __init__(self, root: Path, info: Mapping[str, Any], stack: contextlib.ExitStack) -> None:
        self._root, self._info = root, info
        self._parquet = require("pyarrow.parquet", "datasets", "A LeRobot dataset")
        self.cameras = {
            name: stack.enter_context(contextlib.closing(_VideoDecoder(info["fps"])))
            for name, feature in info["features"].items()
            if feature["dtype"] == "video"
        }
        tasks = self._read(root / "meta/tasks.parquet")
        (text,) = set(tasks.column_names) - {"task_index"}  # pandas names it, as it is the index.
        self._tasks = dict(
            zip(tasks["task_index"].to_pylist(), tasks[text].to_pylist(), strict=True)
        )
        self._open_path: Path | None = None
        self._columns: dict[str, Any] = {}
        self._first_rows: dict[int, int] = {}

    def episodes(self) -> list[dict[str, Any]]:
        wanted = ["episode_index", "length", "data/chunk_index", "data/file_index"]
        for camera in self.cameras:
            wanted += [
                f"videos/{camera}/{n}" for n in ("chunk_index", "file_index", "from_timestamp")
            ]
        files = self._root.glob("meta/episodes/*/*.parquet")
        rows = [row for path in files for row in self._read(path, wanted).to_pylist()]
        if len(rows) != self._info["total_episodes"]:
            raise DatasetError(
                f"{INFO} counts {self._info['total_episodes']:,} episodes, but meta/episodes lists "
                f"{len(rows):,}. Its download is incomplete, or its writer never called finalize()."
            )
        return sorted(rows, key=lambda row: row["episode_index"])

    def path(self, episode: Mapping[str, Any], camera: str | None) -> Path:
        """The file that has the episode's video from this camera, or else its steps."""
        group, pattern = (f"videos/{camera}", "video_path") if camera else ("data", "data_path")
        place = {name: episode[f"{group}/{name}"] for name in ("chunk_index", "file_index")}
        name: str = self._info[pattern].format(video_key=camera, **place)
        if not (self._root / name).is_file():
            remedy = f", or leave that camera out with keys={{{camera!r}: None}}" if camera else ""
            raise DatasetError(f"{name} is missing. Download it{remedy}.")
        return self._root / name

    def array(self, episode: Mapping[str, Any], name: str) -> SavedArray:
        if name in self.cameras:
            times = from_arrow(self._column(episode, "timestamp"), "timestamp").astype(np.float64)
            times = times.ravel() + episode[f"videos/{name}/from_timestamp"]
            return _VideoClip(self.cameras[name], self.path(episode, name), times)
        if name == "task":
            numbers = from_arrow(self._column(episode, "task_index"), "task_index").ravel().tolist()
            if unknown := set(numbers) - self._tasks.keys():
                raise DatasetError(f"meta/tasks.parquet lacks task {min(unknown)}.")
            return np.array([self._tasks[number] for number in numbers], str)
        column = self._column(episode, name)
        if self._info["features"][name]["dtype"] == "image":
            return Images(column.field("bytes").to_numpy(zero_copy_only=False))
        return from_arrow(column, name)

    def _column(self, episode: Mapping[str, Any], name: str) -> Any:
        path, number, length = self.path(episode, None), episode["episode_index"], episode["length"]
        if path != self._open_path:
            self._columns = {n: self._read(path, [n])[n] for n in ("episode_index", "frame_index")}
            numbers, rows = np.unique(self._columns["episode_index"], return_index=True)
            self._open_path, self._first_rows = path, dict(zip(numbers, rows, strict=True))
        if name not in self._columns:
            self._columns[name] = self._read(path, [name])[name]
        first = self._first_rows.get(number, len(self._columns[name]))
        frames = self._columns["frame_index"].slice(first, length)
        if not np.array_equal(frames, np.arange(length)):
            raise DatasetError(
                f"{path.relative_to(self._root)} doesn't have the {length:,} frames of episode "
                f"{number} in order."
            )
        return self._columns[name].slice(first, length).combine_chunks()

    def _read(self, path: Path, columns: list[str] | None = None) -> Any:
        try:
            with self._parquet.ParquetFile(path) as file:
                absent = set(columns or ()) - set(file.schema_arrow.names)
                table = file.read(columns, use_threads=False)
        except (OSError, ValueError) as error:
            raise DatasetError(f"{path.relative_to(self._root)} can't be read. {error}") from error
        if absent:
            raise DatasetError(f"{path.relative_to(self._root)} has no column {min(absent)!r}.")
        return table


class _VideoDecoder:
    """One camera's. It stays where it is in its file, so consecutive episodes need no seek."""

    def __init__(self, fps: float) -> None:
        self._tolerance = 0.5 / fps
        self._path: Path | None = None
        self._container: Any = None
        self._time = -np.inf  # That of the latest frame.

    def close(self) -> None:
        if self._container is not None:
            self._container.close()
        self._path = self._container = None

    def frame(self, path: Path, time: float) -> Array:
        """The RGB frame at this time, `[height, width, 3]`."""
        av = require("av", "datasets", "A LeRobot dataset with videos")
        try:
            if path != self._path:
                self._open(av, path)
            stream = self._container.streams.video[0]
            if not -self._tolerance < time - self._time < _SEEK_BEYOND:
                self._container.seek(int(time / stream.time_base), stream=stream)
                self._frames, self._time = self._container.decode(stream), -np.inf
            while self._time < time - self._tolerance:
                self._frame = next(self._frames)
                self._time = self._frame.time
            if self._time < time + self._tolerance and not self._frame.is_corrupt:
                return np.asarray(
                    self._converter.reformat(self._frame, format="rgb24").to_ndarray()
                )
            cause = "it skips that frame"
        except StopIteration:
            cause = "it ends before that"
        except (av.FFmpegError, IndexError) as error:
            cause = getattr(error, "strerror", None) or "it has no video stream"
        raise DatasetError(
            f"the video {str(path)!r} has no whole frame at {time:.3f} s: {cause}. Download it "
            "again, or leave its camera out with keys=."
        )

    def _open(self, av: Any, path: Path) -> None:
        self.close()
        self._container = av.open(str(path), format="mp4")
        stream = self._container.streams.video[0]
        stream.thread_type = "AUTO"
        stream.codec_context.options = {"err_detect": "explode"}  # Or damage is painted over.
        self._converter = av.video.reformatter.VideoReformatter()
        self._path, self._time = path, -np.inf


class _VideoClip:
    """One episode's frames from one camera."""

    def __init__(self, decoder: _VideoDecoder, path: Path, times: Array) -> None:
        self._decoder, self._path, self._times = decoder, path, times
        self.shape = (len(times), *decoder.frame(path, times[0]).shape)
        self.dtype = np.dtype(np.uint8)

    def __getitem__(self, rows: slice) -> Array:
        return np.stack([self._decoder.frame(self._path, time) for time in self._times[rows]])
