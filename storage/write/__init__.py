"""Which rows go to which shard, and which row follows which."""
