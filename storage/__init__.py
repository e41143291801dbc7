"""Rows in shared memory: schema, rings, samplers, checkpoints and devices. No Ray, no Gymnasium."""
