"""Every call into Linux: shared memory, its locks, and waking other processes."""
