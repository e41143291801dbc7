"""The envs of a collector: building them, and one adapter for each library."""
