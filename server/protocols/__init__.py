"""For each API, its request, and a writer of its replies from the one stream of deltas."""
