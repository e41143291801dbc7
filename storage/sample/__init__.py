"""Samplers choose rows, windows form items from them, and the reader gathers those."""
