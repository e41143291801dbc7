"""Every use of PyTorch, tensordict and CUDA in storage. Shards on the host import none of it."""
