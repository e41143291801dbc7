"""Stepping envs, and recording their steps as rollouts."""
