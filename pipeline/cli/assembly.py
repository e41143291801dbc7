"""From options to a pipeline."""

from typing import Any

import headrace as hr
from headrace.cli.factories import ATARI_FRAMES, EnvFactory
from headrace.cli.folder import checkpoint_to_resume
from headrace.cli.options import RunOptions, ServeOptions


def build_pipeline(
    options: RunOptions | ServeOptions,
    *,
    min_size: int,
    samples_per_insert: float | None,
    **pipeline_options: Any,
) -> hr.Pipeline:
    """Apply the options that `run` and `serve` share. The arguments hold the rest."""
    env = EnvFactory(options.env)
    stacked_frames = ATARI_FRAMES if env.is_atari and options.compact is not False else 1
    frame_stack = options.frame_stack or stacked_frames
    prioritized = hr.Prioritized(alpha=options.alpha, beta=options.beta)
    buffer = hr.ReplayBuffer(
        options.capacity,
        shards=options.shards,
        sampler=prioritized if options.prioritized else hr.Uniform(),
        min_size=min_size,
        seed=options.seed,
        samples_per_insert=samples_per_insert,
        device=options.buffer_device,
        directory=options.buffer_directory,
        compact=frame_stack > 1 if options.compact is None else options.compact,
        frame_stack=frame_stack,
    )
    return hr.Pipeline(
        env,
        buffer=buffer,
        num_collectors=options.num_collectors,
        inference=options.inference,
        total_steps=options.total_steps,
        seed=options.seed,
        acting=hr.Acting(device=options.policy_device),
        max_restarts=options.max_restarts,
        step_timeout=options.step_timeout,
        restore_from=checkpoint_to_resume(options),
        name=options.name,
        runtime=hr.Inline() if options.runtime == "inline" else hr.Ray(address=options.address),
        **pipeline_options,
    )
