"""Running the policy, and carrying its weights to the actors."""
