"""`headrace serve`: a pipeline whose learners are other programs."""

import asyncio
import contextlib

import headrace as hr
from headrace.cli.assembly import build_pipeline
from headrace.cli.factories import EnvFactory, PolicyFactory, driver_context, spaces_of
from headrace.cli.folder import create_folder
from headrace.cli.monitor import Monitor
from headrace.cli.options import ServeOptions
from headrace.cli.progress import Progress
from headrace.cli.terminal import Interruption, Result, note


async def collect(options: ServeOptions, interruption: Interruption) -> Result | None:
    """Serve until a signal comes, and save if there is a run folder."""
    pipe = build_pipeline(
        options,
        min_size=options.min_size,
        samples_per_insert=options.samples_per_insert,
        policy_factory=_checked_policy_factory(options),
        envs_per_collector=options.envs_per_collector,
        rollout_length=options.rollout_length,
        random_steps=options.random_steps,
        max_policy_lag=options.max_policy_lag,
    )
    folder = create_folder(options.run_dir, options) if options.run_dir else None

    async def save() -> None:
        if folder:
            await pipe.save(folder.checkpoint)

    try:
        await interruption.guard(pipe.start())
        if interruption.signal:
            return None
        if folder:
            folder.save_options(options)
        first = await pipe.stats()
        monitor = Monitor(pipe, Progress(first), folder)
        title = f"Serving {options.env} as {options.name}"
        await interruption.guard(
            monitor.watch(_until_failure(pipe), title, save, options.checkpoint_interval)
        )
        await pipe.pause()
        last = await pipe.stats()
        await save()
    finally:
        await pipe.close()

    if folder:
        note(f"Saved. To go on: headrace serve --resume {folder.path}")
    return {
        "env": options.env,
        "name": options.name,
        "steps": last.steps,
        "steps_per_second": (last.steps - (first.steps if options.resume else 0)) / last.elapsed,
        "sampled": last.buffer and last.buffer.sampled,
        "seconds": last.elapsed,
        "run_dir": folder and str(folder.path),
    }


def _checked_policy_factory(options: ServeOptions) -> PolicyFactory | None:
    """Try the env and the policy here, where a mistake is found before a cluster starts."""
    context = driver_context(options.seed)
    with contextlib.closing(EnvFactory(options.env)(context)) as env:
        spaces = spaces_of(env)
    if options.policy is None:
        return None
    factory = PolicyFactory(options.policy, *spaces)
    factory(context)
    return factory


async def _until_failure(pipe: hr.Pipeline) -> None:
    await pipe.join()
    await asyncio.Event().wait()  # The budget is collected, and learners go on sampling it.
