"""Datasets on disk: a file for each format, and the streams into and out of a buffer."""
