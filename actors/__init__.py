"""The actors, the queues between them, and the two runtimes that place them."""
