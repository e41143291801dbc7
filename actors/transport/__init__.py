"""Moving arrays between actors."""
