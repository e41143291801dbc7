"""Where a ring keeps its keys' values, and how they are gathered."""
