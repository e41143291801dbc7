"""`headrace serve`: a pipeline, or a buffer alone, whose learners are other programs."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path

import headrace as hr
from headrace.cli.command import Command, PipelineCommand, Refresh, build_buffer, runtime_of
from headrace.cli.config import Given, hints_of
from headrace.cli.factories import EnvFactory, PolicyFactory, describe
from headrace.cli.folder import checkpoint_to_resume, own_folder
from headrace.cli.options import BufferOptions, ServeOptions
from headrace.cli.terminal import Result, note
from headrace.cli.view import LINE_INTERVAL

# The options that have a meaning with no env, beside the buffer's.
_WITHOUT_ENV = {
    *("config", "env", "seed", "name", "address", "runtime", "json", "verbose"),
    *("run_dir", "resume", "checkpoint_interval"),
    *("min_size", "samples_per_insert", "queue", "ragged", "max_staleness"),
}


def serve(given: Given) -> int:
    """Serve until a signal comes, and return the exit status."""
    options = ServeOptions(**given.options)
    command = BufferCommand(options) if options.env == "none" else ServeCommand(given)
    return command.execute()


def _buffer(options: ServeOptions, cwd: Path, **more: object) -> hr.ReplayBuffer:
    if options.queue:
        more["sampler"] = hr.Fifo()
    more["ragged"] = [tuple(key.split("/")) for key in options.ragged]
    more["max_staleness"] = options.max_staleness
    rate = options.samples_per_insert
    return build_buffer(options, cwd, min_size=options.min_size, samples_per_insert=rate, **more)


class ServeCommand(PipelineCommand[ServeOptions]):
    """Collects into a buffer, and saves if there is a run folder."""

    name = "serve"

    def __init__(self, given: Given) -> None:
        super().__init__(ServeOptions(**given.options))
        self._given = given

    def prepare(self) -> None:
        make_env = EnvFactory.of(self.options, self.cwd, self._given.old_format)
        env, factory = describe(make_env, self.options.seed), None
        defaults = env.buffer_defaults(self._given)
        self.options = options = ServeOptions(**defaults | self._given.options)
        self.record = vars(options) | {"env_kwargs": make_env.arguments_as_json()}
        if options.policy is not None:
            spaces = env.observation_space, env.action_space
            factory = PolicyFactory(options.policy, str(self.cwd), *spaces)
            factory(hr.Context(0, 1, options.seed))
        self.pipe = self.build_pipeline(
            dataclasses.replace(make_env, count=options.envs_per_collector),
            policy_factory=factory,
            buffer=_buffer(options, self.cwd),
            random_steps=options.random_steps,
            max_policy_lag=options.max_policy_lag,
            acting=options.acting(hr.Acting()),
            recording=options.recording(hr.Recording()),
        )
        self.title = f"Serving {options.env} as {options.name}"
        if options.run_dir:
            self.folder = self.undo.enter_context(own_folder(options, self.cwd))

    async def work(self) -> None:
        await self.pipe.join()
        await super().work()  # The budget is collected, and learners go on sampling it.

    async def save(self) -> None:
        if self.folder:
            await self.pipe.save(self.folder.checkpoint)

    def result(self, stats: hr.PipelineStats) -> Result:
        return {"name": self.options.name, "sampled": stats.buffer and stats.buffer.sampled}


class BufferCommand(Command[ServeOptions]):
    """`--env none`: holds a buffer that other programs write to."""

    name = "serve"

    def prepare(self) -> None:
        options, used = self.options, _WITHOUT_ENV | hints_of(BufferOptions).keys()
        for name, value in vars(options).items():
            if name not in used and value != getattr(ServeOptions, name):
                raise hr.OptionError(f"With --env none nothing is collected, so leave out {name}.")
        self.record = {name: value for name, value in vars(options).items() if name in used}
        self._buffer = _buffer(options, self.cwd, name=options.name, runtime=runtime_of(options))
        if options.run_dir:
            self.folder = self.undo.enter_context(own_folder(options, self.cwd))

    async def start(self) -> None:
        self.undo.push_async_callback(self._buffer.close)
        await self._buffer.start()
        if checkpoint := checkpoint_to_resume(self.options, self.cwd):
            await self._buffer.restore(checkpoint)
        if self.folder:
            self.folder.record_launch(self.record)

    @contextlib.contextmanager
    def view(self) -> Iterator[Refresh]:
        shown = time.monotonic()

        async def print_when_due() -> None:
            nonlocal shown
            if time.monotonic() - shown >= LINE_INTERVAL:
                shown, stats = time.monotonic(), await self._buffer.stats()
                note(f"rows {stats.size:,}  inserted {stats.inserted:,}  sampled {stats.sampled:,}")

        note(f"Serving a buffer as {self.options.name}")
        yield print_when_due

    async def save(self) -> None:
        if self.folder:
            await self._buffer.save(self.folder.checkpoint)

    async def finish(self) -> Result:
        await self.save()
        return {"name": self.options.name, **dataclasses.asdict(await self._buffer.stats())}
