"""Trains to RL Baselines3 Zoo's published scores, with Headrace and with Stable-Baselines3."""
