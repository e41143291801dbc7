"""Placing actors and calling them, on Ray or in the caller's process."""
