"""The checkpoint's file format."""
