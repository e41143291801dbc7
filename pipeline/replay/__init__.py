"""A buffer in the program that uses it: its options, batches and checkpoints."""
