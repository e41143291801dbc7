"""Starting a pipeline's actors, watching them, and restarting them."""
