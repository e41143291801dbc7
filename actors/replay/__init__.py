"""The buffer across processes and machines."""
