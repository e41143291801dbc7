"""Trains to published scores, with Headrace and with Stable-Baselines3."""
