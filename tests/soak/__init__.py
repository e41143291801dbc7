"""Kill and stop actors and learners at random, and check that no row is false, lost or repeated."""
