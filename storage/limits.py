"""The largest inputs that Headrace takes. Past them a call is refused before it allocates."""

SHARDS = 1024  # A row id has ten bits for the shard.
COLLECTORS = 4096
ENVS_PER_COLLECTOR = 65_536
ROLLOUT_STEPS = 1 << 28  # Of all of a collector's envs, in one rollout.
POLICY_LAG = 1_000_000_000
BATCH_ROWS = 1 << 28  # A sequence counts as its length.
N_STEP = 100_000_000
PREFETCH = 4096
SAMPLES_PER_INSERT = 1e9
WRITERS = 1 << 26  # That a checkpoint carries over. A writer's number tops its episodes' ids.
KEY_DEPTH = 64
EVALUATION_EPISODES = 10_000_000
EXTRA_VALUES = 1_000_000  # In a checkpoint's `extra`. A tensor counts as one.
