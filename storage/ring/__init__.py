"""One shard's rows, their links and their priorities."""
