"""Datasets on disk, and the streams into and out of a buffer.

Each format's file only describes a dataset, as a `dataset.Dataset`. `steps` reads and checks the
rows that a description names, and `load` writes them. A new format is one file with a `describe`,
and a branch in `load.describe`.
"""
