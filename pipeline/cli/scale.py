"""`headrace scale`: changing the number of collectors of another program's pipeline."""

import asyncio

import headrace as hr
from headrace.cli.terminal import print_result, stdout_to_stderr
from headrace.storage import checks


def change(name: str, count: int, address: str | None, *, as_json: bool) -> None:
    """Scale the pipeline, and print how many of its collectors run, and how many are pending."""
    checks.whole("N", count, limit=checks.MAX_COLLECTORS)
    with stdout_to_stderr(as_json):
        stats = asyncio.run(_scale(name, count, address))
    running = sum(actor.role == "collector" for actor in stats.actors)
    pending = sum(actor.role == "collector" for actor in stats.pending)
    print_result({"name": name, "collectors": running, "pending": pending}, as_json=as_json)


async def _scale(name: str, count: int, address: str | None) -> hr.PipelineStats:
    async with await hr.connect(name, address=address) as attached:
        if isinstance(attached, hr.ReplayBuffer):
            raise hr.OptionError(f"{name!r} is a buffer, which has no collectors. Name a pipeline.")
        await attached.scale(count)
        return await attached.stats()
