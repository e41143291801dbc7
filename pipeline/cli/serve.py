"""`headrace serve`: a pipeline, or a buffer alone, whose learners are other programs."""

import asyncio
import dataclasses
import time
from pathlib import Path

import headrace as hr
from headrace.cli.command import Command, build_buffer, runtime_of
from headrace.cli.config import Given, hints_of
from headrace.cli.factories import EnvFactory, PolicyFactory, describe
from headrace.cli.folder import RunFolder, checkpoint_to_resume, own_folder
from headrace.cli.options import BufferOptions, ServeOptions
from headrace.cli.terminal import (
    Interruption,
    Result,
    log_to_stderr,
    note,
    print_result,
    stdout_to_stderr,
)

_LINE_INTERVAL = 5.0
# The options that have a meaning with no env, beside the buffer's.
_WITHOUT_ENV = {
    *("config", "env", "seed", "name", "address", "runtime", "json", "verbose"),
    *("run_dir", "resume", "checkpoint_interval"),
    *("min_size", "samples_per_insert", "queue", "ragged", "max_staleness"),
}


def serve(given: Given) -> int:
    """Serve until a signal comes, and return the exit status."""
    options = ServeOptions(**given.options)
    return (
        BufferCommand(options).execute() if options.env == "none" else ServeCommand(given).execute()
    )


def _buffer(options: ServeOptions, cwd: Path, **more: object) -> hr.ReplayBuffer:
    if options.queue:
        more["sampler"] = hr.Fifo()
    more["ragged"] = [tuple(key.split("/")) for key in options.ragged]
    more["max_staleness"] = options.max_staleness
    rate = options.samples_per_insert
    return build_buffer(options, cwd, min_size=options.min_size, samples_per_insert=rate, **more)


class ServeCommand(Command[ServeOptions]):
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
        await asyncio.Event().wait()  # The budget is collected, and learners go on sampling it.

    async def save(self) -> None:
        if self.folder:
            await self.pipe.save(self.folder.checkpoint)

    def result(self, stats: hr.PipelineStats) -> Result:
        return {"name": self.options.name, "sampled": stats.buffer and stats.buffer.sampled}


class BufferCommand:
    """`--env none`: holds a buffer that other programs write to, and saves it as `serve` does."""

    def __init__(self, options: ServeOptions) -> None:
        used = _WITHOUT_ENV | hints_of(BufferOptions).keys()
        for name, value in vars(options).items():
            if name not in used and value != getattr(ServeOptions, name):
                raise hr.OptionError(f"With --env none nothing is collected, so leave out {name}.")
        self._options, self._cwd = options, Path.cwd()
        self._record = {name: value for name, value in vars(options).items() if name in used}
        self._buffer = _buffer(options, self._cwd, name=options.name, runtime=runtime_of(options))

    def execute(self) -> int:
        options, interruption = self._options, Interruption()
        with log_to_stderr(options.verbose), stdout_to_stderr(options.json):
            if options.run_dir:
                with own_folder(options, self._cwd) as folder:
                    stats = asyncio.run(self._serve(folder, interruption))
            else:
                stats = asyncio.run(self._serve(None, interruption))
        if stats is not None:
            print_result({"name": options.name, **dataclasses.asdict(stats)}, as_json=options.json)
        return interruption.status

    async def _serve(
        self, folder: RunFolder | None, interruption: Interruption
    ) -> hr.BufferStats | None:
        """Returns None if a signal cut the start or the last save short."""
        try:
            await interruption.guard(self._start(folder))
            if interruption.signal:
                return None
            await interruption.guard(self._watch(folder))
            return await interruption.guard(self._finish(folder), patient=True)
        finally:
            await self._buffer.close()

    async def _start(self, folder: RunFolder | None) -> None:
        checkpoint = checkpoint_to_resume(self._options, self._cwd)
        await self._buffer.start()
        if checkpoint:
            await self._buffer.restore(checkpoint)
        if folder:
            folder.record_launch(self._record)
        note(f"Serving a buffer as {self._options.name}")

    async def _watch(self, folder: RunFolder | None) -> None:
        interval, saved = self._options.checkpoint_interval, time.monotonic()
        while True:
            await asyncio.sleep(min(_LINE_INTERVAL, interval))
            stats = await self._buffer.stats()
            note(f"rows {stats.size:,}  inserted {stats.inserted:,}  sampled {stats.sampled:,}")
            if folder and time.monotonic() - saved >= interval:
                await self._buffer.save(folder.checkpoint)
                saved = time.monotonic()

    async def _finish(self, folder: RunFolder | None) -> hr.BufferStats:
        if folder:
            await self._buffer.save(folder.checkpoint)
        return await self._buffer.stats()
