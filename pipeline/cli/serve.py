"""`headrace serve`: a pipeline whose learners are other programs."""

import asyncio
import contextlib

import headrace as hr
from headrace.cli.command import Command
from headrace.cli.factories import PolicyFactory, spaces_of
from headrace.cli.folder import own_folder
from headrace.cli.options import ServeOptions
from headrace.cli.terminal import Result


class ServeCommand(Command[ServeOptions]):
    """Serves until a signal comes, and saves if there is a run folder."""

    name = "serve"

    def prepare(self) -> None:
        options, factory = self.options, None
        with contextlib.closing(self.make_env(self.context)) as env:
            spaces = spaces_of(env)
        if options.policy is not None:
            factory = PolicyFactory(options.policy, str(self.cwd), *spaces)
            factory(self.context)
        self.pipe = self.build_pipeline(
            policy_factory=factory,
            buffer=self.build_buffer(options.min_size),
            random_steps=options.random_steps,
            max_policy_lag=options.max_policy_lag,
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
